"""Fits features on any engine."""

from collections.abc import Sequence

from sparkfeat.columns.numbers import require_one_width
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature, Fit, check_features, input_columns
from sparkfeat.fitted import FittedFeatures
from sparkfeat.fitting.engine import Engine
from sparkfeat.fitting.plan import Gathered, Plan
from sparkfeat.statistics.accumulator import Statistic
from sparkfeat.statistics.model import Statistics
from sparkfeat.statistics.numbers import NumberSummaries, SummariseNumbers, SummariseWithin


def fit_features(features: Sequence[Feature], engine: Engine) -> FittedFeatures:
    check_features(features)
    columns = input_columns(features)
    types = engine.column_types(columns)
    for feature in features:
        feature.check(*(types[name] for name in feature.columns))

    reading = engine.reading(columns)
    gathered = engine.gather(Plan(features, reading))
    if not gathered.rows:
        raise SparkfeatError("The data has no rows to fit on. Check its path and its filters.")
    for index, feature in enumerate(features):
        for summaries, member in gathered.results(index, NumberSummaries):
            require_one_width(feature.columns[0], summaries.widths(member))
    while closer_looks := _closer_looks(features, gathered):
        _refine_quantiles(features, gathered, closer_looks, engine)

    fits = []
    for index, feature in enumerate(features):
        statistics = Statistics(tuple(types[name] for name in feature.columns), **gathered.fields(index))
        fits.append(Fit(feature, statistics, feature.fit(statistics)))
    return FittedFeatures(fits, reading=reading)


def _closer_looks(features: Sequence[Feature], gathered: Gathered) -> dict[int, SummariseWithin]:
    """By the feature's index, the ranges in which a dense cluster of values hides a quantile.

    That is rare. At most 500 buckets can be crowded, and a pass splits each into 32 or more, so 13 passes would single
    out every float.
    """
    looks = {}
    for index in range(len(features)):
        for summaries, member in gathered.results(index, NumberSummaries):
            if look := summaries.closer_look(member):
                looks[index] = look
    return looks


def _refine_quantiles(
    features: Sequence[Feature], gathered: Gathered, looks: dict[int, SummariseWithin], engine: Engine
) -> None:
    """Reads the columns of these features again."""
    indexes = list(looks)

    def substitute(number: int, statistic: Statistic) -> Statistic | None:
        return looks[indexes[number]] if isinstance(statistic, SummariseNumbers) else None

    closer = engine.gather(Plan([features[index] for index in indexes], {}, substitute))
    for number, index in enumerate(indexes):
        [(summaries, member)] = gathered.results(index, NumberSummaries)
        [(finer, finer_member)] = closer.results(number, NumberSummaries)
        if not summaries.refine(member, finer.of(finer_member)):
            raise SparkfeatError(
                f"Column {features[index].columns[0]!r} changed between two passes over the "
                "data. Write the DataFrame to storage, and fit on that."
            )
