"""Which rows a run's weights have been trained on, and which rows a warm start therefore trains and validates on.

On a sliding window most rows were there the day before. Another pass over those teaches a network only to recall them,
and as validation rows they would flatter it. So each run keeps two hashes of each of its rows: one of the encoded
inputs, and one of the labels. They leave out what a refit changes: target encodings, group statistics and weights.
A warm start first turns its ids back into those of the earlier run. It trains on the new rows, on the old rows of
values that have only now got an id, and on a sample of the others, without which it would follow the last day too
closely.

Equal inputs need not be the same row. In a table of a few columns, a new row often looks like an old one. So a row may
be skipped only if its inputs occur once in both runs, with the same label:

    earlier    a:1  b:0  c:1  c:0
    present         b:0  c:1  c:0  c:1  d:1  a:0
    trained on           c:1  c:0  c:1  d:1  a:0

A new row may still equal one that has left the window. To skip it would bias the labels, since only those that agree
are skipped. The chance that a new row meets a single earlier one is about the share of earlier rows that come in pairs
(Good and Turing's estimate). Where that could matter, no row is skipped.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch

from sparkfeat.features.grouped import GroupedFeature
from sparkfeat.features.outputs import Ids, Numbers, Steps, Target
from sparkfeat.fitted.layout import X_CAT, X_NUM, Rows, count_rows
from sparkfeat.fitted.runs import model_digest
from sparkfeat.loader.rows import EncodedRows
from sparkfeat.metrics.keys import row_ids
from sparkfeat.storage.files import Format
from sparkfeat.storage.paths import Location
from sparkfeat.torch.state import discard_state, read_document, read_state, write_state

FORMAT = Format("sparkfeat.known-rows", 1)
MOST_ROWS = 20_000_000  # A larger table is not hashed, since one process sorts the hashes.

KNOWN_ROWS = "known-rows/known-rows.json"
_CHUNK_BYTES = 16 << 20
_COMMON = 100  # Inputs that occur so often say next to nothing about any one of their rows.
_LEAST_NEW = 100  # With fewer new rows, a warm start goes on with all the rows.
_LEAST_SCORED = 20
_MOST_REPLAYED = 0.2  # Of the old rows, one is trained on again for each new row, up to this share.
_MOST_MISTAKEN = 0.05  # The share of the new rows that may be expected to pass for old ones.


@dataclass(frozen=True)
class RowHashes:
    """One entry for each of some rows."""

    inputs: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))

    @classmethod
    def of(cls, source: EncodedRows) -> "RowHashes":
        chunks = source.read_groups(range(len(source.extents)), _CHUNK_BYTES)
        return cls.joined(_hashes(rows, source, {}) for rows in chunks)

    @classmethod
    def joined(cls, parts: Iterable["RowHashes"]) -> "RowHashes":
        parts = [cls(), *parts]
        return cls(np.concatenate([part.inputs for part in parts]), np.concatenate([part.labels for part in parts]))

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, rows: np.ndarray) -> "RowHashes":
        return RowHashes(self.inputs[rows], self.labels[rows])

    def find(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of the inputs, how many rows have it and, if any does, the labels of the first."""
        distinct, firsts, counts = self._distinct
        positions = np.searchsorted(distinct, inputs).clip(max=len(distinct) - 1)
        return np.where(distinct[positions] == inputs, counts[positions], 0), self.labels[firsts[positions]]

    @property
    def share_in_pairs(self) -> float:
        return 2 * np.count_nonzero(self._distinct[2] == 2) / len(self)

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return np.unique(self.inputs, return_index=True, return_counts=True)


@dataclass(frozen=True)
class Choice:
    """What a warm start does with its rows. Each array has the sorted numbers of some rows of a split.

    Attributes:
        skipped: The training rows that need no other pass.
        held_out: The training rows that are for validation instead.
        unscored: The validation rows that the earlier run was trained on.
        known_trained, known_others: The rows that the earlier weights know, among those that are trained on again,
            and among the others. They are hashed with the present ids.
    """

    skipped: np.ndarray
    held_out: np.ndarray
    unscored: np.ndarray
    known_trained: RowHashes
    known_others: RowHashes

    @property
    def digest(self) -> str:
        return hashlib.sha256(
            b"|".join(map(np.ndarray.tobytes, (self.skipped, self.held_out, self.unscored)))
        ).hexdigest()


def read_known_rows(run: Location, model: str) -> RowHashes | None:
    """None if the run has no record for the model with this digest."""
    if _recorded_model(run) != model:
        return None
    state = read_state(run / KNOWN_ROWS, FORMAT)
    return RowHashes(state["inputs"].numpy(), state["labels"].numpy())


def write_known_rows(run: Location, trained: EncodedRows | None, choice: Choice | None) -> None:
    """Records the rows of the model in `run`: those that it knew before, and those that it was `trained` on, if any."""
    model = model_digest(run)
    if _recorded_model(run) == model:
        return
    inherited = choice.known_others if choice else RowHashes()
    if trained and len(inherited) + _row_count(trained) > MOST_ROWS:
        discard_state(run / KNOWN_ROWS, FORMAT)
        return
    own = RowHashes.of(trained) if trained else choice.known_trained if choice else RowHashes()
    known = RowHashes.joined([inherited, own])
    state = {"model": model, "inputs": torch.from_numpy(known.inputs), "labels": torch.from_numpy(known.labels)}
    write_state(run / KNOWN_ROWS, FORMAT, state)


def choose_rows(
    known: RowHashes | None,
    former: Mapping[str, np.ndarray],
    train: EncodedRows,
    validation: EncodedRows | None,
    holdout: float,
) -> Choice | None:
    """None if it cannot tell which rows the earlier run knows. No row is held out if too few are new to that run."""
    if not known or any(source and _row_count(source) > MOST_ROWS for source in (train, validation)):
        return None
    rows = _Match(known, train, former)
    is_held_out = _held_out(rows.is_fair, holdout)
    new_rows = int(np.count_nonzero(rows.is_new & ~is_held_out))
    is_learnt = rows.is_repeat & ~rows.has_new_ids
    is_skipped = is_learnt & ~_sample(is_learnt, min(new_rows, int(_MOST_REPLAYED * is_learnt.sum())))
    if new_rows < _LEAST_NEW or known.share_in_pairs * rows.is_new.mean() > _MOST_MISTAKEN:
        is_skipped[:] = False
    is_trained = ~(is_skipped | is_held_out)
    known_others = [rows.inherited(~is_trained)]

    is_unscored = np.zeros(0, bool)
    if validation:
        scored = _Match(known, validation, former)
        is_apart = rows.present.find(scored.present.inputs)[0] == 0  # To validate on training rows is a choice.
        known_others.append(scored.inherited(is_apart))
        is_unscored = is_apart & ~scored.is_fair
        is_chance = (scored.is_repeat & is_apart).mean() <= 2 * known.share_in_pairs + 0.02
        if is_chance or np.count_nonzero(~is_unscored) < _LEAST_SCORED:
            is_unscored[:] = False
    return Choice(
        skipped=np.flatnonzero(is_skipped),
        held_out=np.flatnonzero(is_held_out),
        unscored=np.flatnonzero(is_unscored),
        known_trained=rows.inherited(is_trained),
        known_others=RowHashes.joined(known_others),
    )


class _Match:
    """The rows of a split beside those of an earlier run.

    Attributes:
        is_repeat: Whether a row is the very one that the earlier run had.
        is_new: Whether the earlier run had no such inputs, or had them once, with another label.
        has_new_ids: Whether it has a value that was unknown then, such as one that has only now reached `min_count`.
        is_fair: Whether the earlier weights cannot know a row's label by heart.
    """

    def __init__(self, known: RowHashes, source: EncodedRows, former: Mapping[str, np.ndarray]) -> None:
        present, as_earlier = [], []
        for rows in source.read_groups(range(len(source.extents)), _CHUNK_BYTES):
            present.append(_hashes(rows, source, {}))
            as_earlier.append(_hashes(rows, source, former))
        self.present, hashes = RowHashes.joined(present), RowHashes.joined(as_earlier)

        counts, labels = known.find(hashes.inputs)
        own_counts, _ = hashes.find(hashes.inputs)
        is_relabelled = (counts == 1) & (labels != hashes.labels)
        self.is_repeat = (counts == 1) & (own_counts == 1) & ~is_relabelled
        self.is_new = (counts == 0) | is_relabelled
        self.has_new_ids = self.present.inputs != hashes.inputs
        self.is_fair = (counts == 0) | (counts >= _COMMON)
        self._is_known = counts > 0
        self._known_labels = np.where(is_relabelled, labels, self.present.labels)

    def inherited(self, is_wanted: np.ndarray) -> RowHashes:
        """Those of the wanted rows that the earlier run had, with the labels that they had then."""
        return RowHashes(self.present.inputs, self._known_labels).take(is_wanted & self._is_known)


def _held_out(is_fair: np.ndarray, holdout: float) -> np.ndarray:
    """At most half of the fair rows, since the others are all that there is to learn from."""
    fair_rows = int(is_fair.sum())
    count = min(math.ceil(round(holdout * len(is_fair), 6)), fair_rows // 2)
    return _sample(is_fair, count if fair_rows >= _LEAST_SCORED else 0)


def _sample(is_candidate: np.ndarray, count: int) -> np.ndarray:
    """A mask of some of the candidates, which is the same for every seed and every resumed run."""
    is_drawn = np.zeros(len(is_candidate), bool)
    is_drawn[np.random.default_rng(0).choice(np.flatnonzero(is_candidate), count, replace=False)] = True
    return is_drawn


def _hashes(rows: Rows, source: EncodedRows, former: Mapping[str, np.ndarray]) -> RowHashes:
    """`former` turns the ids into those of an earlier run, as in `former_ids`."""
    layout = source.layout
    matrices = {key: iter(rows.get(key, ())) for key in (X_CAT, X_NUM)}
    inputs, labels = [], []
    for fit in source.fitted.fits:
        for output in fit._outputs:
            element = output.element if isinstance(output, Steps) else output
            key = layout.key_of(output)
            if isinstance(output, Ids | Numbers):
                width = len(output.names) if isinstance(output, Numbers) else 1
                columns = [next(matrices[key]) for _ in range(width)]
            else:
                columns = [rows[key]] if isinstance(output, Steps) else rows[key]

            if isinstance(element, Target):
                table = fit._counting.vocabulary if fit._counting and element.reserved else ""
                labels += [_with_former_ids(column, former.get(table)) for column in columns]
            elif isinstance(element, Ids):
                inputs += [_with_former_ids(column, former.get(element.table)) for column in columns]
            elif isinstance(element, Numbers) and not isinstance(fit.feature, GroupedFeature):
                inputs += columns
    count = count_rows(rows)
    return RowHashes(row_ids(inputs, count), row_ids(labels, count).astype(np.int32))


def _with_former_ids(column: np.ndarray | pa.Array, former: np.ndarray | None) -> np.ndarray | pa.Array:
    if former is None:
        return column
    if isinstance(column, np.ndarray):
        return former[column]
    offsets = column.offsets.to_numpy()
    return pa.LargeListArray.from_arrays(offsets - offsets[0], former[column.flatten().to_numpy()])


def _row_count(source: EncodedRows) -> int:
    return sum(extent.rows for extent in source.extents)


def _recorded_model(run: Location) -> str | None:
    path = run / KNOWN_ROWS
    return read_document(path, FORMAT)["state"]["model"] if path.exists() else None
