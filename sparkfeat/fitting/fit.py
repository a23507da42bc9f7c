"""Fits features on any engine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparkfeat.columns.arrays import as_array
from sparkfeat.columns.listed import distinct_keys
from sparkfeat.columns.numbers import require_one_width
from sparkfeat.columns.unicode import composed
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature, fit_columns
from sparkfeat.features.combining import (
    check_features,
    given_vocabularies,
    refuse_labels_as_inputs,
    settle_vocabularies,
)
from sparkfeat.features.target_encoded import TargetEncoded
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitting.engine import Engine
from sparkfeat.fitting.new_data import lookup_types
from sparkfeat.fitting.plan import Gathered, Plan, Substitute
from sparkfeat.fitting.storing import Draft, Storage, storage_in
from sparkfeat.io.paths import PathLike
from sparkfeat.statistics.accumulator import Statistic
from sparkfeat.statistics.counts import CountKeys
from sparkfeat.statistics.given_keys import CountGivenKeys
from sparkfeat.statistics.model import Statistics
from sparkfeat.statistics.numbers import NumberSummaries, SummariseNumbers, SummariseWithin
from sparkfeat.statistics.spilled_keys import Spills


def fit_features(declared: Sequence[Feature], engine: Engine, storage_dir: PathLike | None = None) -> FittedFeatures:
    """With a `storage_dir`, the vocabularies of ids are written there, and mapped."""
    check_features(declared)
    refuse_labels_as_inputs(declared)
    declared = [feature.beside(declared) for feature in declared]
    columns = fit_columns(declared)
    types = engine.column_types(columns)
    features = [feature.for_fit(declared, types) for feature in declared]
    for feature in features:
        feature.check(*(types[name] for name in feature.columns))
        feature.check_learnt(*(types[name] for name in feature.learns_from))
        if isinstance(feature, TargetEncoded) and feature.fold_by is not None:
            why = f"Rows would then change their folds of {feature.name!r}, which needs no fold_by."
            engine.require_repeatable(feature.fold_by, why)

    reading = engine.reading(columns)
    vocabularies = settle_vocabularies(features)
    with storage_in(storage_dir, engine) as storage:
        gathered = engine.gather(Plan(features, reading, _counting(features, vocabularies, types, storage)))
        _require_fit_rows(features, gathered)
        mapped = _mapped_fields(features, vocabularies, gathered, storage)
    while closer_looks := _closer_looks(features, gathered):
        _refine_quantiles(features, gathered, closer_looks, engine)

    fits = []
    for index, feature in enumerate(features):
        request = feature.request()
        counting = vocabularies[request.vocabulary] if isinstance(request, CountKeys) else None
        source_types = tuple(types[name] for name in feature.columns)
        statistics = Statistics(source_types, counting=counting, **gathered.fields(index), **mapped.get(index, {}))
        fits.append(replace(feature.fitted(statistics), feature=declared[index], composes=True))
    fitted = FittedFeatures(fits, reading=reading)
    fitted.lineage = replace(fitted.lineage, snapshot=engine.snapshot, storage_dir=storage.name)
    return fitted


def _require_fit_rows(features: Sequence[Feature], gathered: Gathered) -> None:
    if not gathered.rows:
        raise SparkfeatError("The data has no rows to fit on. Check its path and its filters.")
    for index, feature in enumerate(features):
        for summaries, member in gathered.results(index, NumberSummaries):
            require_one_width(feature.columns[0], summaries.widths(member))


def _mapped_fields(
    features: Sequence[Feature], vocabularies: Mapping[str, CountKeys], gathered: Gathered, storage: Storage
) -> dict[int, dict[str, Any]]:
    """Writes the vocabularies whose keys were spilled. By a feature's index, it returns its fields of `Statistics`."""
    drafts, members = {}, {}
    for index, feature in enumerate(features):
        for spills, member in gathered.results(index, Spills):
            request = feature.request()
            assert isinstance(request, CountKeys)
            drafts[vocabularies[request.vocabulary]] = Draft.first(spills)
            members[index] = (request.vocabulary, member)
    stored = storage.write(drafts)
    return {
        index: {"vocabulary": stored[name].vocabulary, "counts": stored[name].vocabulary.counts[member]}
        for index, (name, member) in members.items()
    }


def _counting(
    features: Sequence[Feature], vocabularies: Mapping[str, CountKeys], types: Mapping[str, str], storage: Storage
) -> Substitute:
    """Gives the features that share a vocabulary one statistic."""
    statistics: dict[str, Statistic] = {name: storage.statistic(counting) for name, counting in vocabularies.items()}
    type_of = lookup_types(features, types)
    for name, values in given_vocabularies(features).items():
        keys = distinct_keys(f"The vocabulary {name!r}", composed(as_array(values, name)), name)
        statistics[name] = CountGivenKeys.of(vocabularies[name], keys, type_of[name])

    def substitute(index: int, statistic: Statistic) -> Statistic:
        return statistics[statistic.vocabulary] if isinstance(statistic, CountKeys) else statistic

    return substitute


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
