"""`Tally`: the sums that the metrics of one label are made from. Tallies of any rows can be merged.

`count` adds scored rows. Each of `steps` then turns some tables of sums into smaller ones, and `figures.py` divides
what is left. On one machine a single tally goes through all that. On Spark the tables are shuffled before each step,
by the keys that its `tables` say must meet.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from sparkfeat.features.outputs import Target
from sparkfeat.metrics.keys import NO_GROUP, OVERALL, Keys
from sparkfeat.metrics.ranking import curve_sums, group_sums, range_of_numbers, range_of_probabilities, weights_above
from sparkfeat.metrics.scored import RETRIEVAL, Scored
from sparkfeat.metrics.sums import Sums, add_up, take

GROUPED_TASKS = ("binary", "regression")

_CALIBRATION_EDGES = np.linspace(0, 1, 11)[1:-1]
_PLOT_BITS = 5
_UNMERGED_ROWS = 1 << 20

Terms = Iterator[tuple[str, Sums]]  # The name of a table, and rows to add to it.


class Table(NamedTuple):
    keys: tuple[str, ...]
    meeting: int  # Rows that agree in so many of the first keys must be in one tally for the step that reads them.


TABLES = {
    "totals": Table(("slice",), 1),
    "bins": Table(("slice", "bin"), 1),  # For the calibration error.
    "plot": Table(("slice", "bin"), 1),  # Finer bins, of the overall slice alone.
    "classes": Table(("slice", "class"), 1),  # For F1.
    "ranks": Table(("slice", "rank"), 1),  # Of a retriever's rows.
    "scores": Table(("slice", "class", "range", "score"), 3),
    "ranges": Table(("slice", "class", "range"), 2),
    "above": Table(("slice", "class", "range"), 3),
    "curves": Table(("slice", "class"), 1),
    "members": Table(("slice", "group", "score", "label"), 2),
    "groups": Table(("slice",), 1),
}


class Tally:
    def __init__(self, target: Target, k: int, has_groups: bool) -> None:
        self.target = target
        self.k = k
        self.has_groups = has_groups and target.task in GROUPED_TASKS
        self.tables = TABLES
        self._parts: dict[str, list[Sums]] = {}

    def emptied(self) -> Self:
        return type(self)(self.target, self.k, self.has_groups)

    def add(self, name: str, sums: Sums) -> None:
        """Parts are merged once they outweigh the first, so that memory follows the number of distinct keys."""
        if not len(sums["slice"]):
            return
        parts = self._parts.setdefault(name, [])
        parts.append(sums)
        rows = [len(part["slice"]) for part in parts]
        if sum(rows[1:]) > max(rows[0], _UNMERGED_ROWS):
            self._parts[name] = [add_up(parts, self.tables[name].keys)]

    def pop(self, name: str) -> Sums:
        """Takes a table out, merged and sorted. It is empty if no row has counted for it."""
        return add_up(self._parts.pop(name), self.tables[name].keys) if name in self._parts else {}

    def pop_all(self) -> dict[str, Sums]:
        return {name: self.pop(name) for name in list(self._parts)}

    def count(self, scored: Scored) -> None:
        """Adds the rows to their slices, and to the overall one."""
        slices = np.full(len(scored.weight), OVERALL, np.int64) if scored.slice is None else scored.slice
        for name, terms in self._terms({"slice": slices}, scored):
            for part in self._count(name, terms):
                if name == "scores":
                    ranges = {column: values for column, values in part.items() if column != "score"}
                    self.add("ranges", add_up([ranges], TABLES["ranges"].keys))
        if self.has_groups:
            assert scored.group is not None
            members = {"slice": slices, "group": scored.group, "score": scored.score, "label": scored.label}
            members |= {"rows": np.ones(len(slices)), "weight": scored.weight}
            self._count("members", take(members, (scored.weight > 0) & (scored.group != NO_GROUP)))

    @property
    def steps(self) -> list[Callable[["Tally"], None]]:
        if self.target.task in ("binary", "multilabel"):
            return [Tally._reduce_groups_and_ranges, Tally._reduce_scores]
        return [Tally._reduce_groups_and_ranges] if self.has_groups else []

    def _reduce_groups_and_ranges(self) -> None:
        if members := self.pop("members"):
            sums = group_sums(members, self.k)
            self._add_groups(sums.pop("group"), sums)
        if ranges := self.pop("ranges"):
            self.add("above", weights_above(ranges))

    def _reduce_scores(self) -> None:
        if scores := self.pop("scores"):
            self.add("curves", curve_sums(scores, self.pop("above")))

    def _add_groups(self, ids: np.ndarray, sums: Sums) -> None:
        self.add("groups", sums)

    def _terms(self, keys: Sums, scored: Scored) -> Terms:
        """What the rows add to each table. `keys` are the columns that all those tables begin with."""
        task = self.target.task
        if task == RETRIEVAL:
            assert scored.rank is not None
            yield "totals", keys | {"rows": np.ones(len(scored.weight)), "weight": scored.weight}
            yield "ranks", keys | {"rank": scored.rank, "weight": scored.weight}
            return
        yield "totals", keys | self._totals(scored)
        if task == "regression":
            standardised = (scored.score - self.target.centre) / self.target.spread
            yield _plot_terms(range_of_numbers(standardised, _PLOT_BITS), scored.score, scored.label, scored.weight)
        elif task == "multiclass":
            yield from _terms_of_likeliest(keys, scored)
        else:
            yield from _terms_of_flags(keys, scored, self.target)

    def _totals(self, scored: Scored) -> Sums:
        label, score = scored.label, scored.score
        if self.target.task == "regression":
            deviation = label - self.target.centre  # Squares about 0 would lose the variance of large values.
            terms = {"absolute_error": np.abs(score - label)}
            terms |= {"deviation": deviation, "squared_deviation": deviation**2, "is_negative": label < 0}
            terms["product"] = deviation * (score - self.target.centre)
        else:
            assert scored.log_loss is not None
            terms = {"log_loss": scored.log_loss}
        if scored.rank is not None:
            terms |= {"is_right": scored.likeliest == label, "is_in_top_k": scored.rank < self.k}
        if self.target.task in GROUPED_TASKS:
            terms |= {"label": label, "score": score, "squared_error": (score - label) ** 2}
        totals = {name: scored.weight * values for name, values in terms.items()}
        if self.has_groups:
            totals["ungrouped_rows"] = scored.group == NO_GROUP
        return totals | {"rows": np.ones(len(label)), "weight": scored.weight}

    def _count(self, name: str, rows: Sums) -> list[Sums]:
        """Returns the parts that it has added."""
        keys = self.tables[name].keys
        parts = [add_up([rows], keys)]
        slices = parts[0]["slice"]
        if (slices != OVERALL).any():
            parts.append(add_up([parts[0] | {"slice": np.full_like(slices, OVERALL)}], keys))
        for part in parts:
            self.add(name, part)
        return parts


def _terms_of_likeliest(keys: Sums, scored: Scored) -> Terms:
    assert scored.likeliest is not None
    is_right, weight = scored.likeliest == scored.label, scored.weight
    yield from _calibration_terms(keys, scored.score, is_right, weight)
    for classes, true in [(scored.label, weight), (scored.likeliest, 0 * weight)]:
        # A right row adds to one class twice, as F1 has it.
        sums = {"right": weight * is_right, "weight": weight, "true": true}
        yield "classes", keys | {"class": classes.astype(np.int64)} | sums


def _terms_of_flags(keys: Sums, scored: Scored, target: Target) -> Terms:
    """Each class of a multilabel row counts as a binary row."""
    keys = {name: np.repeat(values, target.width) for name, values in keys.items()}
    score, label, weight = scored.score.ravel(), scored.label.ravel(), np.repeat(scored.weight, target.width)
    yield from _calibration_terms(keys, score, label, weight)
    keys["class"] = np.tile(np.arange(target.width, dtype=np.int64), len(scored.weight))
    if target.task == "multilabel":
        is_predicted = score >= 0.5
        yield "classes", keys | {"right": 2 * weight * label * is_predicted, "weight": weight * (label + is_predicted)}
    keys |= {"range": range_of_probabilities(score), "score": score}
    yield "scores", take(keys | {"positive": weight * label, "negative": weight * (1 - label)}, weight > 0)


def _calibration_terms(keys: Sums, score: np.ndarray, label: np.ndarray, weight: np.ndarray) -> Terms:
    bins = np.searchsorted(_CALIBRATION_EDGES, score).astype(np.int64)
    yield "bins", keys | {"bin": bins, "weight": weight, "excess": weight * (score - label)}
    yield _plot_terms(range_of_probabilities(score, _PLOT_BITS), score, label, weight)


def _plot_terms(bins: np.ndarray, score: np.ndarray, label: np.ndarray, weight: np.ndarray) -> tuple[str, Sums]:
    sums = {"weight": weight, "score": weight * score, "label": weight * label}
    return "plot", {"slice": np.full_like(bins, OVERALL), "bin": bins, **sums}


@dataclass
class Tallies:
    """The tally of each label, for the same rows."""

    by_label: dict[str, Tally]
    keys: dict[int, Keys] = field(default_factory=dict)  # What the id of each slice stands for.

    def count(self, by_label: Mapping[str, Scored], keys: Mapping[int, Keys]) -> None:
        self.keys.update(keys)
        for label, scored in by_label.items():
            self.by_label[label].count(scored)

    def emptied(self) -> "Tallies":
        return Tallies({label: own.emptied() for label, own in self.by_label.items()})
