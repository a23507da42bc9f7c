"""Teaches a network what to do with inputs that no training row has.

Training hides a few ids: it puts their table's *stand-in* in their place, whose row so learns to mean "not known".
Every id that training never meets must then act as the stand-in does. In a `FeatureEmbedding` the stand-in is the
padding id, and its row is copied into theirs. Of a table that the user has built, nothing says which row is which id's,
so there a guard turns such ids into the stand-in. In any network, the guard keeps constant columns constant.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkfeat.features.outputs import Ids, Numbers
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import X_CAT, X_NUM, Layout, Rows
from sparkfeat.torch.tables import Tables
from sparkfeat.torch.unseen import Guard, guard_of
from sparkfeat.vocabulary.memory import NULL_ID, PADDING_ID
from sparkfeat.workflow.training.ranks import Ranks


class IdMasking:
    """Hides a share of the ids in each batch. A sequence is hidden as a whole."""

    def __init__(self, layout: Layout, guard: Guard, rate: float, device: torch.device) -> None:
        self._rules: dict[str, tuple[Tensor, Tensor]] = {}  # By batch key, each column's rate and stand-in.
        if not rate:
            return
        for key, outputs in _id_outputs(layout).items():
            rates = torch.full((len(outputs),) if key == X_CAT else (), rate, device=device)
            if key in guard["constants"]:  # The guard keeps those as they are, so they are never unknown.
                rates = rates * ~guard["constants"][key]["columns"].to(device)
            stand_ins = guard["ids"][key]["stand_ins"] if key in guard["ids"] else torch.tensor(PADDING_ID)
            self._rules[key] = rates, stand_ins.to(device)

    def masked(self, batch: dict[str, Any]) -> dict[str, Any]:
        masked = dict(batch)
        for key, (rates, stand_ins) in self._rules.items():
            ids = batch[key].to(rates.device)
            is_hidden = torch.rand((len(ids), *rates.shape), device=rates.device) < rates
            if key != X_CAT:
                is_hidden = is_hidden.view(-1, *[1] * (ids.ndim - 1)) & (ids != PADDING_ID)
            masked[key] = torch.where(is_hidden, stand_ins.to(ids.dtype), ids)
        return masked


class BlankRows:
    """The rows of a network's `FeatureEmbedding`s that nothing has taught: neither this training, nor anything before.

    Attributes:
        at_start: For each table, which of its rows were blank when the run began. A checkpoint holds them.
    """

    def __init__(self, network: nn.Module, is_trained: bool) -> None:
        self._tables: list[tuple[Tensor, slice]] = []  # The parameter that holds each, and its place in that.
        self.at_start: list[Tensor] = []
        for tables in _feature_tables(network):
            for name in tables.plan:
                weight, span = tables.place(name)
                if not any(weight is other and span == other_span for other, other_span in self._tables):
                    self._tables.append((weight, span))
                    self.at_start.append(tables.blank_rows(name, is_trained))

    @torch.no_grad()
    def fill(self, optimisers: list[torch.optim.Optimizer]) -> None:
        """Copies each table's stand-in into its blank rows. Adam's second moment is zero until a row has a gradient."""
        states = {weight: state for optimiser in optimisers for weight, state in optimiser.state.items()}
        for (weight, span), was_blank in zip(self._tables, self.at_start, strict=True):
            if "exp_avg_sq" in states.get(weight, {}):
                is_blank = was_blank.to(weight.device) & ~states[weight]["exp_avg_sq"][span].any(dim=1)
                table = weight[span]
                table[is_blank] = table[PADDING_ID].clone()


def find_guard(
    network: nn.Module,
    fitted: FittedFeatures,
    chunks: Iterable[Rows],
    ranks: Ranks,
    guards_ids: bool,
    knows_other_rows: bool,
) -> Guard:
    """Reads the training rows, and returns the guard for a network that is about to train on them.

    Args:
        chunks: This rank's share of those rows.
        guards_ids: Whether ids are masked in training, without which no stand-in would mean anything.
        knows_other_rows: Whether the network may have been trained on more of the rows that the features were fitted
            on. What it learnt there must stay. A network that has a guard already says exactly what that is.
    """
    earlier = guard_of(network)
    own_tables = _own_tables(network)
    reads_ids_itself = bool(own_tables) or not _feature_tables(network)
    survey = _Survey(fitted.layout, notes_ids=guards_ids and reads_ids_itself)
    for rows in chunks:
        survey.add(rows)
        if survey.is_complete:
            break
    for other in ranks.gather(survey):
        survey.merge(other)

    constants = {}
    for key, (is_constant, values) in survey.constants().items():
        rule = {"columns": torch.tensor(is_constant), "values": torch.tensor(values)}
        if earlier:
            before = earlier["constants"].get(key)
            rule["columns"] &= bool(before) and before["columns"].cpu() & (before["values"].cpu() == rule["values"])
        elif knows_other_rows:
            rule["columns"] &= ~torch.tensor(_varies_in_fit(fitted.layout, key)).view(rule["columns"].shape)
        if rule["columns"].any():
            constants[key] = rule
    if not survey.seen:
        return {"constants": constants, "ids": {}}

    may_have_vectors = _lists_values(fitted) or not all(table.weight.requires_grad for table in own_tables)
    keeps_vocabularies = may_have_vectors or (knows_other_rows and not earlier)
    return {"constants": constants, **_id_rules(fitted.layout, survey.seen, keeps_vocabularies, earlier)}


@dataclass
class _Range:
    """The least and the greatest value of each column of a batch key."""

    low: np.ndarray
    high: np.ndarray

    def widen(self, low: Any, high: Any) -> None:
        self.low = np.minimum(self.low, low)
        self.high = np.maximum(self.high, high)

    @property
    def is_empty(self) -> bool:
        return bool((self.low > self.high).all())

    def is_constant(self, of_numbers: bool) -> np.ndarray:
        """Numbers that differ by rounding alone count as constant."""
        tolerance = 1e-6 * np.abs(self.high) + 1e-12 if of_numbers else 0
        return np.asarray(self.high - self.low <= tolerance)


class _Survey:
    """The range of each input column in some rows and, if it is asked for, the ids of each table that they have."""

    def __init__(self, layout: Layout, notes_ids: bool) -> None:
        self._layout = layout
        self._sequences = {padder.key: padder for padder in layout.input_sequences.values()}
        shapes: dict[str, tuple[int, ...]] = {key: (len(names),) for key, names in layout.column_names.items() if names}
        shapes |= {key: padder.steps.step_shape for key, padder in self._sequences.items()}
        self._ranges = {key: _Range(np.full(shape, np.inf), np.full(shape, -np.inf)) for key, shape in shapes.items()}
        self._id_keys = set(_id_outputs(layout))
        self.seen = {ids.table: np.zeros(ids.cardinality, bool) for ids in layout.embedded if notes_ids}

    def add(self, rows: Rows) -> None:
        for key, range_ in self._ranges.items():
            if key not in self._sequences:
                range_.widen([column.min() for column in rows[key]], [column.max() for column in rows[key]])
            elif len(steps := self._steps(rows, key)):
                range_.widen(steps.min(axis=0), steps.max(axis=0))
        for key, outputs in _id_outputs(self._layout).items() if self.seen else ():
            columns = rows[key] if key == X_CAT else [self._steps(rows, key)]
            for ids, column in zip(outputs, columns, strict=True):
                self.seen[ids.table][column] = True

    def merge(self, other: "_Survey") -> None:
        for key, range_ in self._ranges.items():
            range_.widen(other._ranges[key].low, other._ranges[key].high)
        for table, seen in self.seen.items():
            seen |= other.seen[table]

    @property
    def is_complete(self) -> bool:
        """Whether more rows could tell nothing more. As a rule, the first few show that every column varies."""
        return not self.seen and not any(is_constant.any() for is_constant, _ in self.constants().values())

    def constants(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """By batch key, which columns are constant, and their values. A sequence that was always empty stays so."""
        constants = {}
        for key, range_ in self._ranges.items():
            of_numbers = key not in self._id_keys
            dtype = np.float32 if of_numbers else np.int64
            if key in self._sequences and range_.is_empty:
                constants[key] = np.ones(range_.low.shape, bool), np.zeros(range_.low.shape, dtype)
                constants[self._sequences[key].length_key] = np.array(True), np.array(0, np.int64)
            elif of_numbers or key == X_CAT:
                constants[key] = range_.is_constant(of_numbers), np.asarray(range_.low, dtype)
        return constants

    def _steps(self, rows: Rows, key: str) -> np.ndarray:
        lists: Any = rows[key]
        return np.asarray(lists.flatten().to_numpy()).reshape(-1, *self._sequences[key].steps.step_shape)


def _id_rules(layout: Layout, seen: dict[str, np.ndarray], keeps_vocabularies: bool, earlier: Guard | None) -> Guard:
    """The `ids` and `seen` of a guard. A stand-in is the null id, or the padding id if training rows have nulls."""
    starts = dict(zip(seen, np.cumsum([0, *map(len, seen.values())]).tolist(), strict=False))
    joined = torch.from_numpy(np.concatenate(list(seen.values())))
    if earlier and "seen" in earlier:
        joined |= earlier["seen"].cpu()
    rules = {}
    for key, outputs in _id_outputs(layout).items():
        columns = {
            "starts": [starts[ids.table] for ids in outputs],
            "sizes": [ids.cardinality for ids in outputs],
            "stand_ins": [PADDING_ID if seen[ids.table][NULL_ID] else NULL_ID for ids in outputs],
        }
        rules[key] = {name: torch.tensor(values if key == X_CAT else values[0]) for name, values in columns.items()}
    for ids in layout.embedded:
        table = joined[starts[ids.table] : starts[ids.table] + ids.cardinality]
        table[[PADDING_ID, NULL_ID]] = True
        if keeps_vocabularies:
            table[ids.reserved :] = True
    return {"ids": rules, "seen": joined}


def _id_outputs(layout: Layout) -> dict[str, list[Ids]]:
    """By batch key."""
    outputs = {X_CAT: layout.ids} if layout.ids else {}
    for padder in layout.input_sequences.values():
        if isinstance(padder.steps.element, Ids):
            outputs[padder.key] = [padder.steps.element]
    return outputs


def _feature_tables(network: nn.Module) -> list[Tables]:
    return [module for module in network.modules() if isinstance(module, Tables)]


def _own_tables(network: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    """The embedding tables that are no part of a `FeatureEmbedding`."""
    ours = {table for tables in _feature_tables(network) for table in tables.modules()}
    return [
        table for table in network.modules() if isinstance(table, nn.Embedding | nn.EmbeddingBag) and table not in ours
    ]


def _lists_values(fitted: FittedFeatures) -> bool:
    """A vocabulary is listed by hand to match vectors that were trained elsewhere, among other reasons."""
    return any(feature._given_values is not None for feature in fitted.features if feature._is_input)


def _varies_in_fit(layout: Layout, key: str) -> list[bool]:
    """For each column of a batch key, whether the fit may have seen more than one value in it."""
    if key == X_CAT:
        return [ids.cardinality - ids.reserved != 1 for ids in layout.ids]
    if key == X_NUM:
        return [varies for output in layout.outputs if isinstance(output, Numbers) for varies in _vary(output)]
    for padder in layout.input_sequences.values():
        element = padder.steps.element
        if key == padder.key and isinstance(element, Numbers):
            return list(_vary(element))
        if key == padder.key:
            return [True] * int(np.prod(padder.steps.step_shape))
    return [True]  # A sequence's length.


def _vary(numbers: Numbers) -> Iterator[bool]:
    """A flag's grid is (0, 1) whether it fired or not, and so says nothing."""
    for grid in numbers.grids or [()] * len(numbers.names):
        yield len(grid) > 2 and grid[0] != grid[-1]
