"""What `sparkfeat inspect` prints."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sparkfeat import storage
from sparkfeat.data.dataset import MANIFEST, Dataset
from sparkfeat.features.base import Fit
from sparkfeat.fitted import FittedFeatures
from sparkfeat.layout import Layout
from sparkfeat.statistics.model import Distribution
from sparkfeat.types import element

_VALUES_SHOWN = 5
_POSITIONS_SHOWN = 20


def find_fitted(folder: Path) -> FittedFeatures:
    """The features in their own folder, in a run's folder or in a dataset's."""
    if (folder / MANIFEST).is_file():
        return Dataset(folder, None, ()).all_features
    return FittedFeatures.load(folder / "features" if (folder / "features" / storage.MANIFEST).exists() else folder)


def describe(fitted: FittedFeatures) -> Iterator[str]:
    rows = fitted.fits[0].statistics.rows
    yield f"{len(fitted.fits)} features, fitted on {rows:,} rows. Fingerprint {fitted.fingerprint[:12]}."
    for fit in fitted.fits:
        feature, statistics = fit.feature, fit.statistics
        yield ""
        yield f"{feature.name}: {feature.kind}, {', '.join(statistics.types)}, {statistics.nulls / rows:.1%} null"
        for ids in Layout(feature.outputs(fit)).embedded:
            yield f"  {ids.cardinality:,} ids" + (f" for {ids.name}" if ids.name != feature.name else "")
        if statistics.counts is not None:
            yield from _describe_counts(fit, statistics.counts)
        several = len(statistics.distributions) > 1
        for position, distribution in enumerate(statistics.distributions[:_POSITIONS_SHOWN]):
            yield f"  {f'[{position}] ' if several else ''}{_describe_numbers(distribution)}"
        if (more := len(statistics.distributions) - _POSITIONS_SHOWN) > 0:
            yield f"  and {more:,} more positions"


def _describe_counts(fit: Fit, counts: np.ndarray) -> Iterator[str]:
    vocabulary, counted = fit.vocabulary, max(fit.statistics.counted, 1)
    if not len(vocabulary):
        yield "  no values kept"
        return
    cut = (fit.statistics.counted - counts.sum()) / counted
    yield f"  {len(vocabulary):,} of {vocabulary.distinct:,} values kept; {cut:.1%} of those seen are unknown"
    places = np.argsort(-counts, kind="stable")[:_VALUES_SHOWN]
    places = places[counts[places] > 0]
    values = vocabulary.values(places, element(fit.statistics.types[0]))
    shown = [f"{_show(value)} {count / counted:.1%}" for value, count in zip(values, counts[places], strict=True)]
    yield f"  commonest: {', '.join(shown) or 'none'}"


def _describe_numbers(distribution: Distribution) -> str:
    if not distribution.count:
        return "no finite values"
    grid = distribution.grid
    figures = {"mean": distribution.mean, "deviation": distribution.deviation}
    figures |= {"min": grid[0], "median": grid[len(grid) // 2], "max": grid[-1]}
    return ", ".join(f"{name} {figure:.6g}" for name, figure in figures.items())


def _show(value: object) -> str:
    """Text is quoted, so that its spaces show and its control characters do nothing to the terminal."""
    if isinstance(value, str | bytes):
        return repr(value[:40]) + ("..." if len(value) > 40 else "")
    return str(value)
