"""Fitted features for people to read: as text for `sparkfeat inspect`, and as a table in a notebook."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sparkfeat.columns.keys import key_value
from sparkfeat.columns.types import element
from sparkfeat.features.base import Fit
from sparkfeat.fitted.layout import Layout
from sparkfeat.markup import render
from sparkfeat.statistics.measured import Distribution

_POSITIONS_SHOWN = 20
_CHARACTERS_SHOWN = 40


@dataclass(frozen=True)
class _Summary:
    """What is shown of one feature."""

    name: str
    kind: str
    types: str
    null_share: str
    details: list[str]


def as_text(fits: Sequence[Fit], fingerprint: str) -> str:
    lines = [_title(fits, fingerprint)]
    for summary in map(_summarise, fits):
        lines.append("")
        lines.append(f"{summary.name}: {summary.kind}, {summary.types}, {summary.null_share} null")
        lines.extend(f"  {line}" for line in summary.details)
    return "\n".join(lines)


def as_html(fits: Sequence[Fit], fingerprint: str) -> str:
    return render("fitted.html", title=_title(fits, fingerprint), summaries=[_summarise(fit) for fit in fits])


def show_value(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def show_numbers(numbers: Sequence[float]) -> list[str]:
    """Rounds the numbers to four significant digits, or to as many more as it takes to tell them apart."""
    for digits in range(4, 18):
        rounded = [float(f"{number:.{digits}g}") for number in numbers]
        precision = max(digits, 10)  # So that 12,340 is written out, and not as 1.234e+04.
        texts = [f"{number:.{precision}g}" for number in rounded]
        if len(set(texts)) == len(set(numbers)):
            break
    return texts


def headline(fits: Sequence[Fit]) -> str:
    # An update adds rows only to the features that it can change, so the others still have the first fit's count.
    row_counts = [fit.statistics.rows for fit in fits]
    fitted_rows = min(row_counts)
    added_rows = max(row_counts) - fitted_rows
    updated = f" and updated with {added_rows:,} more" if added_rows else ""
    return f"{len(fits)} features, fitted on {fitted_rows:,} rows{updated}."


def _title(fits: Sequence[Fit], fingerprint: str) -> str:
    return f"{headline(fits)} Fingerprint {fingerprint[:12]}."


def _summarise(fit: Fit) -> _Summary:
    statistics = fit.statistics
    return _Summary(
        name=fit.feature.name,
        kind=fit.feature.kind,
        types=", ".join(statistics.types),
        null_share=f"{statistics.nulls / statistics.rows:.1%}",
        details=list(_details(fit)),
    )


def _details(fit: Fit) -> Iterator[str]:
    feature = fit.feature
    layout = Layout(fit._outputs)
    for ids in layout.embedded:
        output = "" if ids.name == feature.name else f" for {ids.name}"
        yield f"{ids.cardinality:,} ids{output}"
    target = next(iter(layout.targets.values()), None)
    if target and target.task == "binary":
        positive = feature.decode(fit, np.ones(1), feature.name)[0]
        yield f"the positive class is {_quoted(positive)}"
    if fit.statistics.counts is not None:
        yield from _describe_counts(fit)

    distributions = fit.statistics.distributions
    suffix = f" (after {feature._measured_after})" if feature._measured_after else ""
    for position, distribution in enumerate(distributions[:_POSITIONS_SHOWN]):
        prefix = f"[{position}] " if len(distributions) > 1 else ""
        yield prefix + _describe_numbers(distribution) + suffix
    if len(distributions) > _POSITIONS_SHOWN:
        yield f"and {len(distributions) - _POSITIONS_SHOWN:,} more positions"


def _describe_counts(fit: Fit) -> Iterator[str]:
    vocabulary, counts = fit._vocabulary, fit.statistics.count_summary
    if not vocabulary.key_count:
        yield "no values kept"
        return
    total = max(fit.statistics.counted, 1)
    unknown_share = (fit.statistics.counted - counts.total) / total
    kept = f"{vocabulary.key_count:,} of {vocabulary.distinct:,} values kept"
    yield f"{kept}; {unknown_share:.1%} of those seen are unknown"
    if free := len(vocabulary) - vocabulary.key_count:
        yield f"free ids: {free:,}"

    type_ = element(fit.statistics.types[0])
    shown = [f"{_quoted(key_value(key, type_))} {count / total:.1%}" for key, count in counts.commonest]
    yield f"commonest: {', '.join(shown) or 'none'}"


def _describe_numbers(distribution: Distribution) -> str:
    if not distribution.count:
        return "no finite values"
    grid = distribution.grid
    figures = {
        "mean": distribution.mean,
        "deviation": distribution.deviation,
        "min": grid[0],
        "median": grid[len(grid) // 2],
        "max": grid[-1],
    }
    return ", ".join(f"{name} {figure:.6g}" for name, figure in figures.items())


def _quoted(value: object) -> str:
    """Text is quoted, so that its spaces show and its control characters do nothing to the terminal."""
    if not isinstance(value, str | bytes):
        return str(value)
    ellipsis = "..." if len(value) > _CHARACTERS_SHOWN else ""
    return repr(value[:_CHARACTERS_SHOWN]) + ellipsis
