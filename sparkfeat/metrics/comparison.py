"""`Comparison`: how a run differs from an earlier one on the same rows, and whether it may replace that."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from sparkfeat.markup import document, printable, render
from sparkfeat.metrics.bootstrap import CONFIDENCE, RESAMPLES, t_quantile
from sparkfeat.metrics.figures import ERRORS
from sparkfeat.metrics.report import ALL, SHOWN_SLICES, json_value, show_figure, show_name, slice_names, table_text

MIN_BLOCKS = 20  # Fewer groups or rows decide nothing.

# Losses, as shares of the earlier run's figure.
_NEGLIGIBLE = 0.001
_LARGE = 0.1  # It does not pass, even if it may be chance.
_LARGE_IN_A_SLICE = 0.05

_MIN_BLOCKS_OF_A_SLICE = 30
_FALSE_ALARMS = 0.005  # The chance that any of the slices of two equally good runs is found worse.


class Difference(NamedTuple):
    """One metric in one slice. What cannot be measured is NaN."""

    metric: str
    run: float
    against: float
    difference: float  # `run` less `against`.
    low: float  # The ends of its confidence interval.
    high: float
    standard_error: float

    @property
    def sign(self) -> int:
        """What makes a difference into a loss."""
        return 1 if self.metric in ERRORS else -1

    def loses(self, share: float) -> bool:
        return self.sign * self.difference > share * abs(self.against)

    @property
    def direction(self) -> str:
        """It is "worse" or "better" if the whole interval says so, and the difference matters."""
        if abs(self.difference) > _NEGLIGIBLE * abs(self.against) and (self.low > 0 or self.high < 0):
            return "worse" if self.loses(0) else "better"
        return ""

    @property
    def interval(self) -> str:
        return "none" if math.isnan(self.low) else f"{_signed(self.low)} to {_signed(self.high)}"

    def __str__(self) -> str:
        figures = f"{show_figure(self.run)} against {show_figure(self.against)}"
        return f"{figures} ({_signed(self.difference)}, {CONFIDENCE:.0%} interval {self.interval})"


@dataclass(frozen=True)
class Slice:
    values: tuple[Any, ...]  # Of `by`. It is empty for all rows.
    rows: int
    blocks: int  # How many were resampled. For a few groups or rows, that is about their number.
    metrics: dict[str, Difference]  # By `METRIC`, or with several labels `METRIC_LABEL`.


@dataclass(frozen=True)
class Comparison:
    """`docs/reference/metrics.md` has the rules of the verdict."""

    deciding: list[str]  # The metrics that the verdict rests on.
    group: list[str]
    by: list[str]
    k: int
    overall: Slice
    slices: list[Slice]
    skill: dict[str, Sequence[int | None]]  # By label, for this run and the earlier one, as in `bootstrap._skill`.
    sources: Mapping[str, Any] = field(default_factory=dict)  # What was compared, as JSON values.
    trusts_earlier: bool = False  # Whether the earlier run is known to have been good, as one that is served is.

    @property
    def outcome(self) -> str:
        """One of "better", "no worse", "worse" or "undecided"."""
        return self._judgement[0]

    @property
    def is_worse(self) -> bool:
        """Whether the earlier run should stay. It should also when the rows cannot decide."""
        return self.outcome in ("worse", "undecided")

    @property
    def verdict(self) -> str:
        outcome, reason = self._judgement
        return printable(f"{outcome.capitalize()}: {reason}")

    def to_json(self) -> str:
        def figures(own: Slice) -> dict[str, Any]:
            metrics = {
                name: dict(zip(found._fields[1:], map(json_value, found[1:]), strict=True))
                for name, found in own.metrics.items()
            }
            return {"rows": own.rows, "blocks": own.blocks, "metrics": metrics}

        slices = [
            {"by": dict(zip(self.by, map(json_value, own.values), strict=True)), "is_worse": bool(lost), **figures(own)}
            for own, lost in zip(self.slices, self._lost_by_slice, strict=True)
        ]
        verdict = {"is_worse": self.is_worse, "outcome": self.outcome, "verdict": self.verdict}
        settings = {"deciding": self.deciding, "group": self.group, "by": self.by, "k": self.k}
        settings |= {"confidence": CONFIDENCE, "resamples": RESAMPLES}
        return json.dumps(
            {**verdict, **self.sources, **settings, ALL: figures(self.overall), "slices": slices}, indent=2
        )

    def to_html(self) -> str:
        body = render(
            "comparison.html",
            verdict=self.verdict,
            is_worse=self.is_worse,
            sources={name: value for name, value in self.sources.items() if not name.endswith("digest")},
            method=self._method,
            tables=list(self._tables()),
            more=self._left_out,
        )
        return document("Comparison", body)

    def to_text(self) -> str:
        tables = [table_text(lines, self._left_out if number else 0) for number, lines in enumerate(self._tables())]
        return "\n\n".join([*tables, printable(self._method), self.verdict])

    @cached_property
    def _judgement(self) -> tuple[str, str]:
        """The outcome and its reason. The first rule that applies decides."""
        deciding = {name: self.overall.metrics[name] for name in self.deciding}
        samples = "groups" if self.group else "rows"
        if self.overall.blocks < MIN_BLOCKS:
            count = self.overall.blocks
            return "undecided", f"about {count} {samples} are too few to compare. Give well over {MIN_BLOCKS}."
        for name, found in deciding.items():
            if math.isnan(found.low):
                return "undecided", f"these rows give no interval for {name}. Give more, with labels that differ."
            if found.direction == "worse":
                return "worse", f"{name} is {found}."
        for own, slice_name, lost in zip(self.slices, self._names[1:], self._lost_by_slice, strict=True):
            if lost:
                return "worse", f"where {', '.join(self.by)} is {slice_name:.80}, {lost} is {own.metrics[lost]}."
        for label, (skill, earlier_skill) in self.skill.items():
            if skill is None:
                return "undecided", f"nearly all {samples} have one value of {label!r}. Check it, or give more."
            if earlier_skill == -1 and self.trusts_earlier:
                return "undecided", f"the served model does worse than chance on {label!r}. Check if it is flipped."
            if skill < 1:
                who = "the run is not" if earlier_skill == 1 else "neither run is"
                return "undecided", f"{who} shown to predict {label!r} better than its base rate. Check the labels."
        for name, found in deciding.items():
            if found.loses(_LARGE):
                return "undecided", f"{name} is {found}, which is too much to pass as chance. Give more {samples}."

        reason = "; ".join(f"{name} is {found}" for name, found in deciding.items()) + "."
        if any(earlier_skill == -1 for _, earlier_skill in self.skill.values()):
            reason += " The earlier run does worse than chance. Check that these labels mean what its own did."
        return "better" if any(found.direction for found in deciding.values()) else "no worse", reason

    @cached_property
    def _lost_by_slice(self) -> list[str | None]:
        """For each slice, a deciding metric in which it is worse. Bonferroni's rule allows for how many are tried."""
        tried = sum(own.blocks >= _MIN_BLOCKS_OF_A_SLICE for own in self.slices) * len(self.deciding)

        def is_lost(own: Slice, found: Difference) -> bool:
            if own.blocks < _MIN_BLOCKS_OF_A_SLICE or not found.loses(_LARGE_IN_A_SLICE):
                return False
            return abs(found.difference) > t_quantile(1 - _FALSE_ALARMS / tried, own.blocks) * found.standard_error

        return [next((name for name in self.deciding if is_lost(own, own.metrics[name])), None) for own in self.slices]

    @property
    def _names(self) -> list[str]:
        return list(map(show_name, slice_names(self.by, [own.values for own in self.slices])))

    @property
    def _method(self) -> str:
        samples = f"the groups of {', '.join(self.group)}" if self.group else "the rows"
        return f"{self.overall.rows:,} rows. Each interval is from {RESAMPLES:,} paired resamples of {samples}."

    @property
    def _left_out(self) -> int:
        return max(len(self.slices) - SHOWN_SLICES, 0)

    def _tables(self) -> Iterator[list[list[str]]]:
        """Every metric of all rows, and then the deciding ones by slice. Each has a header, and ends in a remark."""
        header = ["run", "against", "difference", f"{CONFIDENCE:.0%} interval", ""]
        overall = self.overall.metrics.items()
        yield [["metric", *header], *([name, *_cells(found), found.direction] for name, found in overall)]
        if not self.slices:
            return
        slices = zip(self._names[1:], self.slices, self._lost_by_slice, strict=True)
        lines = [[", ".join(self.by), "rows", "metric", *header]]
        for slice_name, own, lost in sorted(slices, key=lambda parts: not parts[2])[:SHOWN_SLICES]:
            for name in self.deciding:
                lines.append([slice_name, f"{own.rows:,}", name, *_cells(own.metrics[name]), "worse" * (name == lost)])
        yield lines


def _cells(found: Difference) -> list[str]:
    return [show_figure(found.run), show_figure(found.against), _signed(found.difference), found.interval]


def _signed(number: float) -> str:
    return "+" * (number > 0) + show_figure(number)
