"""`Tally`: the sums that the metrics of one label are made from. Tallies of any rows can be merged.

`count` adds scored rows. Each of `steps` then turns some tables of sums into smaller ones, and `figures.py` divides
what is left. On one machine a single tally goes through all that. On Spark the tables are shuffled before each step,
by the keys that `TABLES` says must meet.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sparkfeat.features.outputs import Target
from sparkfeat.metrics.keys import NO_GROUP, OVERALL, Keys
from sparkfeat.metrics.ranking import curve_sums, group_sums, range_of_numbers, range_of_probabilities, weights_above
from sparkfeat.metrics.scored import Scored
from sparkfeat.metrics.sums import Sums, add_up, take

GROUPED_TASKS = ("binary", "regression")

_CALIBRATION_EDGES = np.linspace(0, 1, 11)[1:-1]
_PLOT_BITS = 5
_UNMERGED_ROWS = 1 << 20


class Table(NamedTuple):
    keys: tuple[str, ...]
    meeting: int  # Rows that agree in so many of the first keys must be in one tally for the step that reads them.


TABLES = {
    "totals": Table(("slice",), 1),
    "bins": Table(("slice", "bin"), 1),  # For the calibration error.
    "plot": Table(("slice", "bin"), 1),  # Finer bins, of the overall slice alone.
    "classes": Table(("slice", "class"), 1),  # For F1.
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
        self._parts: dict[str, list[Sums]] = {}

    def add(self, name: str, sums: Sums) -> None:
        """Parts are merged once they outweigh the first, so that memory follows the number of distinct keys."""
        if not len(sums["slice"]):
            return
        parts = self._parts.setdefault(name, [])
        parts.append(sums)
        rows = [len(part["slice"]) for part in parts]
        if sum(rows[1:]) > max(rows[0], _UNMERGED_ROWS):
            self._parts[name] = [add_up(parts, TABLES[name].keys)]

    def pop(self, name: str) -> Sums:
        """Takes a table out, merged and sorted. It is empty if no row has counted for it."""
        return add_up(self._parts.pop(name), TABLES[name].keys) if name in self._parts else {}

    def pop_all(self) -> dict[str, Sums]:
        return {name: self.pop(name) for name in list(self._parts)}

    def count(self, scored: Scored) -> None:
        """Adds the rows to their slices, and to the overall one."""
        task = self.target.task
        slices = np.full(len(scored.weight), OVERALL, np.int64) if scored.slice is None else scored.slice
        self._count("totals", {"slice": slices, **self._totals(scored)})
        if self.has_groups:
            assert scored.group is not None
            members = {"slice": slices, "group": scored.group, "score": scored.score, "label": scored.label}
            members |= {"rows": np.ones(len(slices)), "weight": scored.weight}
            self._count("members", take(members, (scored.weight > 0) & (scored.group != NO_GROUP)))

        if task == "regression":
            standardised = (scored.score - self.target.centre) / self.target.spread
            self._count_plot(range_of_numbers(standardised, _PLOT_BITS), scored.score, scored.label, scored.weight)
        elif task == "multiclass":
            self._count_likeliest(slices, scored)
        else:
            self._count_flags(slices, scored)

    @property
    def steps(self) -> list[Callable[["Tally"], None]]:
        if self.target.task in ("binary", "multilabel"):
            return [Tally._reduce_groups_and_ranges, Tally._reduce_scores]
        return [Tally._reduce_groups_and_ranges] if self.has_groups else []

    def _reduce_groups_and_ranges(self) -> None:
        if members := self.pop("members"):
            self.add("groups", group_sums(members, self.k))
        if ranges := self.pop("ranges"):
            self.add("above", weights_above(ranges))

    def _reduce_scores(self) -> None:
        if scores := self.pop("scores"):
            self.add("curves", curve_sums(scores, self.pop("above")))

    def _totals(self, scored: Scored) -> Sums:
        label, score = scored.label, scored.score
        if self.target.task == "regression":
            deviation = label - self.target.centre  # Squares about 0 would lose the variance of large values.
            terms = {"absolute_error": np.abs(score - label)}
            terms |= {"deviation": deviation, "squared_deviation": deviation**2, "is_negative": label < 0}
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

    def _count_likeliest(self, slices: np.ndarray, scored: Scored) -> None:
        assert scored.likeliest is not None
        is_right, weight = scored.likeliest == scored.label, scored.weight
        self._count_calibration(slices, scored.score, is_right, weight)
        for classes in (scored.label, scored.likeliest):  # A right row adds to one class twice, as F1 has it.
            keys = {"slice": slices, "class": classes.astype(np.int64)}
            self._count("classes", keys | {"right": weight * is_right, "weight": weight})

    def _count_flags(self, slices: np.ndarray, scored: Scored) -> None:
        """Each class of a multilabel row counts as a binary row."""
        width = self.target.width
        keys = {"slice": np.repeat(slices, width), "class": np.tile(np.arange(width, dtype=np.int64), len(slices))}
        score, label, weight = scored.score.ravel(), scored.label.ravel(), np.repeat(scored.weight, width)
        self._count_calibration(keys["slice"], score, label, weight)
        if self.target.task == "multilabel":
            is_predicted = score >= 0.5
            sums = {"right": 2 * weight * label * is_predicted, "weight": weight * (label + is_predicted)}
            self._count("classes", keys | sums)
        keys["range"] = range_of_probabilities(score)
        sums = {"positive": weight * label, "negative": weight * (1 - label)}
        for scores in self._count("scores", take(keys | sums | {"score": score}, weight > 0)):
            self.add("ranges", add_up([{name: scores[name] for name in keys | sums}], TABLES["ranges"].keys))

    def _count_calibration(self, slices: np.ndarray, score: np.ndarray, label: np.ndarray, weight: np.ndarray) -> None:
        bins = np.searchsorted(_CALIBRATION_EDGES, score).astype(np.int64)
        self._count("bins", {"slice": slices, "bin": bins, "weight": weight, "excess": weight * (score - label)})
        self._count_plot(range_of_probabilities(score, _PLOT_BITS), score, label, weight)

    def _count_plot(self, bins: np.ndarray, score: np.ndarray, label: np.ndarray, weight: np.ndarray) -> None:
        sums = {"weight": weight, "score": weight * score, "label": weight * label}
        self._count("plot", {"slice": np.full_like(bins, OVERALL), "bin": bins, **sums})

    def _count(self, name: str, rows: Sums) -> list[Sums]:
        """Returns the parts that it has added."""
        keys = TABLES[name].keys
        parts = [add_up([rows], keys)]
        slices = parts[0]["slice"]
        if (slices != OVERALL).any():
            parts.append(add_up([parts[0] | {"slice": np.full_like(slices, OVERALL)}], keys))
        for part in parts:
            self.add(name, part)
        return parts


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
        return Tallies({label: Tally(own.target, own.k, own.has_groups) for label, own in self.by_label.items()})
