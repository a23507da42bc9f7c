"""`Evaluation`: the figures of each slice under its name, as text, JSON and a page."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparkfeat.columns.arrays import is_missing
from sparkfeat.columns.keys import key_value
from sparkfeat.errors import SparkfeatError, listed, warn
from sparkfeat.fitted.describe import show_numbers
from sparkfeat.markup import document, printable, render
from sparkfeat.metrics.figures import COUNTS, Figures
from sparkfeat.metrics.keys import OVERALL, Keys

ALL = "all"
NO_ROWS = "The data has no rows to measure. Check its path, and how it was filtered."

Points = list[list[float]]

SHOWN_SLICES = 100
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 346, 10, 260  # The edges of a plot, in the coordinates of templates/evaluation.html.


@dataclass(frozen=True)
class Evaluation:
    by: list[str]
    group: list[str]
    k: int
    slices: list[tuple[Any, ...]]  # The values of `by`, ascending and with nulls last.
    columns: dict[str, list[float]]  # Each has the figure of all rows, and then that of each slice.
    calibration: dict[str, Points]  # By label.

    @classmethod
    def of(
        cls,
        figures: Mapping[str, Sequence[Figures]],
        keys: Mapping[int, Keys],
        by: Mapping[str, str],
        group: list[str],
        k: int,
    ) -> "Evaluation":
        """`figures` are each label's, in parts that have different slices. `by` has the type of each column."""
        values = slice_values(keys, list(by.values()))
        columns: dict[str, list[float]] = {}
        calibration = {}
        ungrouped_rows = 0
        for label, all_parts in figures.items():
            parts = [part for part in all_parts if part.slices]
            if not parts:
                raise SparkfeatError(NO_ROWS)
            ids = [id_ for part in parts for id_ in part.slices]
            for name in parts[0].columns:
                found = dict(zip(ids, (value for part in parts for value in part.columns[name]), strict=True))
                column = name if len(figures) == 1 or name in COUNTS else f"{name}_{label}"
                columns[column] = [int(found[id_]) if name in COUNTS else found[id_] for id_ in [OVERALL, *values]]
            if points := [point for part in parts for point in part.calibration]:
                calibration[label] = points
            elif "recall" not in columns:  # A retriever has no calibration.
                raise SparkfeatError("Every row of the data has the weight 0, so none counts. Give other rows.")
            ungrouped_rows = max(ungrouped_rows, *(part.ungrouped_rows for part in parts))
        if ungrouped_rows:
            warn(
                f"{ungrouped_rows:,} of {columns['rows'][0]:,} rows have a null in {listed(group)}, so they are in no "
                "group. They count for every metric but group_auc and ndcg."
            )
        return cls(list(by), group, k, list(values.values()), columns, calibration)

    @property
    def names(self) -> list[Any]:
        """What each row is called: a value, or a tuple for several columns."""
        return slice_names(self.by, self.slices)

    def to_json(self) -> str:
        rows = [dict(zip(self.columns, map(json_value, row), strict=True)) for row in self._rows]
        slices = [
            {"by": dict(zip(self.by, map(json_value, values), strict=True)), **row}
            for values, row in zip(self.slices, rows[1:], strict=True)
        ]
        settings = {"group": self.group, "by": self.by, "k": self.k}
        return json.dumps({**settings, ALL: rows[0], "slices": slices, "calibration": self.calibration}, indent=2)

    def to_html(self) -> str:
        body = table_html(", ".join(self.by), self.names, list(self.columns), self._rows, self.calibration)
        return document("Evaluation", body)

    def to_text(self) -> str:
        lines = [[", ".join(self.by), *self.columns], *_cells(self.names, self._rows)]
        return table_text(lines, len(self.names) + 1 - len(lines))

    @property
    def _rows(self) -> list[tuple[float, ...]]:
        return list(zip(*self.columns.values(), strict=True))


def table_html(
    title: str, names: Sequence[Any], columns: Sequence[Any], rows: Sequence[Any], calibration: Mapping[str, Points]
) -> str:
    """A table of figures, and a calibration plot for each label."""
    cells = _cells(names, rows)
    plots = {label: _plot(points) for label, points in calibration.items()}
    return render("evaluation.html", header=[title, *columns], rows=cells, more=len(names) - len(cells), plots=plots)


def table_text(lines: Sequence[Sequence[str]], left_out: int) -> str:
    """The first column is aligned left, and the others right. `left_out` is a number of slices."""
    lines = [list(map(printable, cells)) for cells in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    texts = ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip() for name, *cells in lines]
    return "\n".join([*texts, f"and {left_out:,} more slices"] if left_out else texts)


def slice_values(keys: Mapping[int, Keys], types: Sequence[str]) -> dict[int, tuple[Any, ...]]:
    """What each id stands for, ascending and with nulls last."""
    values = {
        id_: tuple(None if key is None else key_value(key, type_) for key, type_ in zip(own, types, strict=True))
        for id_, own in keys.items()
    }
    return dict(sorted(values.items(), key=lambda item: list(map(_sort_key, item[1]))))


def slice_names(by: Sequence[str], slices: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Of all rows, and then of each slice."""
    levels = [_level(name, [values[index] for values in slices]) for index, name in enumerate(by)]
    if len(levels) > 1:
        return list(zip(*levels, strict=True))
    return levels[0] if levels else [ALL]


def _level(column: str, values: list[Any]) -> list[Any]:
    """The overall row comes first. A value that is `all` itself becomes `COLUMN=all`."""
    other_name = ALL
    while other_name in values:
        other_name = f"{column}={other_name}"
    return [ALL, *(other_name if value == ALL else value for value in values)]


def _sort_key(value: Any) -> tuple[bool, str, Any]:
    return value is None, type(value).__name__, value


def json_value(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _cells(names: Sequence[Any], rows: Sequence[Any]) -> list[list[str]]:
    shown = zip(names[: 1 + SHOWN_SLICES], rows, strict=False)
    return [[show_name(name), *map(show_figure, row)] for name, row in shown]


def show_name(name: Any) -> str:
    if isinstance(name, tuple):
        return ", ".join(map(show_name, name))
    return "(null)" if name is None or is_missing(name) else str(name)


def show_figure(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2e}" if 0 < abs(value) < 0.001 else f"{value:,.4f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _plot(points: Points) -> dict[str, Any]:
    """Both axes have one scale, so a calibrated model lies on the diagonal."""
    least, greatest = float(np.min(points)), float(np.max(points))
    margin = (greatest - least) / 20 or 0.01
    bounds = [least - margin, greatest + margin]

    def x(value: float) -> float:
        return round(float(np.interp(value, bounds, [_LEFT, _RIGHT])), 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, bounds, [_BOTTOM, _TOP])), 1)

    levels = np.unique(np.linspace(least, greatest, 4)).tolist()
    ticks = list(zip(map(x, levels), map(y, levels), show_numbers(levels), strict=True))
    return {"points": [(x(predicted), y(observed)) for predicted, observed in points], "ticks": ticks}
