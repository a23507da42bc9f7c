"""Fitted features for people to read: as text for `sparkfeat inspect`, and as a table in a notebook."""

from collections.abc import Iterator, Sequence

import numpy as np

from sparkfeat.batch.layout import Layout
from sparkfeat.columns.types import element
from sparkfeat.features.base import Fit
from sparkfeat.markup import joined, styled, table, tag
from sparkfeat.statistics.model import Distribution

_VALUES_SHOWN = 5
_POSITIONS_SHOWN = 20


def as_text(fits: Sequence[Fit], fingerprint: str) -> str:
    lines = [f"{headline(fits)} Fingerprint {fingerprint[:12]}."]
    for fit in fits:
        name, kind, types, nulls = _facts(fit)
        lines += ["", f"{name}: {kind}, {types}, {nulls} null", *(f"  {line}" for line in _details(fit))]
    return "\n".join(lines)


def as_html(fits: Sequence[Fit], fingerprint: str) -> str:
    rows = [[*_facts(fit), joined(*(tag("div", line) for line in _details(fit)))] for fit in fits]
    title = tag("p", f"{headline(fits)} Fingerprint {fingerprint[:12]}.")
    return styled(title, table(["Feature", "Kind", "Type", "Null", "Fitted"], rows))


def position_name(fit: Fit, position: int) -> str:
    """As in `numeric_names`."""
    return f"{fit.feature.name}[{position}]" if fit.parameters.get("array") else fit.feature.name


def show_value(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def show_numbers(numbers: Sequence[float]) -> list[str]:
    """With four digits, or as many more as it takes to tell them apart."""
    for digits in range(4, 18):
        texts = [f"{float(f'{number:.{digits}g}'):.{max(digits, 10)}g}" for number in numbers]
        if len(set(texts)) == len(set(numbers)):
            break
    return texts


def headline(fits: Sequence[Fit]) -> str:
    first, last = min(fit.statistics.rows for fit in fits), max(fit.statistics.rows for fit in fits)
    updated = f" and updated with {last - first:,} more" if last > first else ""
    return f"{len(fits)} features, fitted on {first:,} rows{updated}."


def _facts(fit: Fit) -> list[object]:
    statistics = fit.statistics
    return [
        fit.feature.name,
        fit.feature.kind,
        ", ".join(statistics.types),
        f"{statistics.nulls / statistics.rows:.1%}",
    ]


def _details(fit: Fit) -> Iterator[str]:
    feature, statistics = fit.feature, fit.statistics
    for ids in Layout(feature.outputs(fit)).embedded:
        yield f"{ids.cardinality:,} ids" + (f" for {ids.name}" if ids.name != feature.name else "")
    if statistics.counts is not None:
        yield from _describe_counts(fit, statistics.counts)
    several = len(statistics.distributions) > 1
    after = f" (after {feature.measured_after})" if feature.measured_after else ""
    for position, distribution in enumerate(statistics.distributions[:_POSITIONS_SHOWN]):
        yield f"{f'[{position}] ' if several else ''}{_describe_numbers(distribution)}{after}"
    if (more := len(statistics.distributions) - _POSITIONS_SHOWN) > 0:
        yield f"and {more:,} more positions"


def _describe_counts(fit: Fit, counts: np.ndarray) -> Iterator[str]:
    vocabulary, counted = fit.vocabulary, max(fit.statistics.counted, 1)
    if not len(vocabulary):
        yield "no values kept"
        return
    cut = (fit.statistics.counted - counts.sum()) / counted
    yield f"{len(vocabulary):,} of {vocabulary.distinct:,} values kept; {cut:.1%} of those seen are unknown"
    places = np.argsort(-counts, kind="stable")[:_VALUES_SHOWN]
    places = places[counts[places] > 0]
    values = vocabulary.values(places, element(fit.statistics.types[0]))
    shown = [f"{_quoted(value)} {count / counted:.1%}" for value, count in zip(values, counts[places], strict=True)]
    yield f"commonest: {', '.join(shown) or 'none'}"


def _describe_numbers(distribution: Distribution) -> str:
    if not distribution.count:
        return "no finite values"
    grid = distribution.grid
    figures = {"mean": distribution.mean, "deviation": distribution.deviation}
    figures |= {"min": grid[0], "median": grid[len(grid) // 2], "max": grid[-1]}
    return ", ".join(f"{name} {figure:.6g}" for name, figure in figures.items())


def _quoted(value: object) -> str:
    """Text is quoted, so that its spaces show and its control characters do nothing to the terminal."""
    if isinstance(value, str | bytes):
        return repr(value[:40]) + ("..." if len(value) > 40 else "")
    return str(value)
