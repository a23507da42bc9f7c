"""Fits features, given an engine that can run a `Survey` over the data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature, Fit, check_features
from sparkfeat.fitted import FittedFeatures
from sparkfeat.fitting.survey import Engine, Survey, Tally
from sparkfeat.statistics.model import CountKeys, Statistics, SummariseNumbers
from sparkfeat.vocabulary import Vocabulary

RANK_ERROR = 0.002  # A quantile that a feature asks for is off by at most this share of the values.


def fit_features(features: Sequence[Feature], types: Mapping[str, str], engine: Engine) -> FittedFeatures:
    """`types` names the type of each input column."""
    check_features(features)
    for feature in features:
        feature.check(*(types[name] for name in feature.columns))

    survey = Survey(features)
    tally = survey.run(engine)
    if not tally.notes["rows",]:
        raise SparkfeatError("The data has no rows to fit on. Check its path and its filters.")
    widths = tally.widths()
    _sharpen_quantiles(survey, tally, engine)

    tables = [shortlist.ordered(survey.schema.empty_table()) for shortlist in tally.shortlists]
    vocabularies = [
        Vocabulary(table["key"].combine_chunks(), tally.notes["distinct", slot]) for slot, table in enumerate(tables)
    ]
    fits = []
    for index, feature in enumerate(features):
        statistics = Statistics(
            types=tuple(types[name] for name in feature.columns),
            rows=tally.notes["rows",],
            nulls=tally.notes["nulls", index],
            observed=tally.notes["observed", index],
            counted=tally.notes["counted", index],
            spelled_numbers=tally.spelled_numbers(index),
            hashes_other_spellings=tally.notes["respelled", index] > 0,
        )
        request = survey.requests[index]
        if isinstance(request, CountKeys):
            slot, column = survey.seats[index]
            counts = tables[slot][column].to_numpy()
            statistics = replace(statistics, vocabulary=vocabularies[slot], counts=counts)
        elif isinstance(request, SummariseNumbers):
            summaries = [tally.summaries[index, position] for position in range(widths.get(index, 0))]
            statistics = replace(statistics, distributions=tuple(s.distribution(request) for s in summaries))
        fits.append(Fit(feature, statistics, feature.fit(statistics)))
    return FittedFeatures(fits)


def _sharpen_quantiles(survey: Survey, tally: Tally, engine: Engine) -> None:
    """Reads the data again while a needed quantile could be off by more than RANK_ERROR.

    That takes a dense cluster among widely spread values, so it is rare. At most 500 buckets can be crowded,
    and a pass splits each into 32 or more, so 13 passes would single out every float.
    """
    needed = {
        index
        for index, request in survey.requests.items()
        if isinstance(request, SummariseNumbers) and request.quantiles
    }
    while True:
        histograms = {place: s.histogram for place, s in tally.summaries.items() if place[0] in needed}
        crowded = {place: mask for place, h in histograms.items() if (mask := h.crowded(RANK_ERROR)).any()}
        if not crowded:
            return
        focus = {place: (histograms[place].lows[m], histograms[place].highs[m]) for place, m in crowded.items()}
        closer = Survey(survey.features, focus).run(engine).summaries
        for place, mask in crowded.items():
            if place not in closer or closer[place].moments.count != histograms[place].counts[mask].sum():
                raise SparkfeatError(
                    f"Column {survey.features[place[0]].columns[0]!r} changed between two passes over the "
                    "data. Write the DataFrame to storage, and fit on that."
                )
            refined = histograms[place].refined(mask, closer[place].histogram)
            tally.summaries[place] = replace(tally.summaries[place], histogram=refined)
