"""Fits features and updates them, on any engine.

Each makes one pass with a `Plan`. `fit_features` gathers what the features declare, and has each feature turn its
`Statistics` into parameters. `gather_new_data` counts keys against the fitted vocabularies instead. That serves
`update_features`, and the comparison in `sparkfeat.drift`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import as_array
from sparkfeat.columns.keys import distinct_keys, key_value, require_matching_type
from sparkfeat.columns.numbers import require_one_width
from sparkfeat.columns.text import composed
from sparkfeat.columns.types import element, family
from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.features.base import Feature, Fit, fit_columns, input_columns
from sparkfeat.features.outcomes import refuse_marked_outcomes
from sparkfeat.features.specs import (
    check_features,
    given_vocabularies,
    histories_among,
    refuse_labels_as_inputs,
    settle_vocabularies,
    sharing,
)
from sparkfeat.features.target_encoded import TargetEncoded
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.reading import ColumnReader, StoredReading
from sparkfeat.fitted.storage import chosen_names
from sparkfeat.fitting.external_sort import Draft, Earlier, Storage, storage_in
from sparkfeat.fitting.plan import Engine, Gathered, Plan, Substitute
from sparkfeat.statistics.base import Statistic
from sparkfeat.statistics.keys import CountGivenKeys, CountKeys, CountNewKeys, NewKeys, require_room
from sparkfeat.statistics.measured import Statistics
from sparkfeat.statistics.numbers import NumberSummaries, SummariseNumbers, SummariseWithin
from sparkfeat.statistics.spill import Spills
from sparkfeat.storage.paths import PathLike
from sparkfeat.vocabulary.mapped import MappedCounts
from sparkfeat.vocabulary.memory import Vocabulary

Names = str | Iterable[str] | None


def fit_features(declared: Sequence[Feature], engine: Engine, storage_dir: PathLike | None = None) -> FittedFeatures:
    """Fits the features. With a `storage_dir`, the vocabularies of ids are written there, and mapped."""
    check_features(declared)
    refuse_labels_as_inputs(declared)
    refuse_marked_outcomes(declared, engine.outcomes())
    declared = [feature._with_others(declared) for feature in declared]
    columns = fit_columns(declared)
    types = engine.column_types(columns)
    features = [feature._for_fit(declared, types) for feature in declared]
    for feature in features:
        feature.check(*(types[name] for name in feature.columns))
        feature._check_learnt(*(types[name] for name in feature._learns_from))
        if isinstance(feature, TargetEncoded) and feature.fold_by is not None:
            why = f"Rows would then change their folds of {feature.name!r}, which needs no fold_by."
            engine.require_repeatable(feature.fold_by, why)

    reading = engine.reading(columns)
    stored = StoredReading.of(reading)
    reader = ColumnReader(stored, declared, types) if stored else None
    vocabularies = settle_vocabularies(features)
    with storage_in(storage_dir, engine) as storage:
        gathered = engine.gather(Plan(features, reader, _shared_counts(features, vocabularies, types, storage)))
        _require_fit_rows(features, gathered)
        mapped = _mapped_fields(features, vocabularies, gathered, storage)
    while further := _further_passes(features, gathered):
        _refine_quantiles(features, gathered, further, engine)

    fits = []
    for index, feature in enumerate(features):
        request = feature.request()
        counting = vocabularies[request.vocabulary] if isinstance(request, CountKeys) else None
        source_types = tuple(types[name] for name in feature.columns)
        statistics = Statistics(source_types, counting=counting, **gathered.fields(index), **mapped.get(index, {}))
        fits.append(replace(feature._make_fit(statistics), feature=declared[index], composes=True))
    fitted = FittedFeatures(fits, reading=reading)
    fitted._lineage = replace(fitted._lineage, snapshot=engine.snapshot, storage_dir=storage.name)
    return fitted


def _shared_counts(
    features: Sequence[Feature], vocabularies: Mapping[str, CountKeys], types: Mapping[str, str], storage: Storage
) -> Substitute:
    """Gives the features that share a vocabulary one statistic."""
    statistics: dict[str, Statistic] = {
        name: storage.statistic(_with_histories(counting, features, features))
        for name, counting in vocabularies.items()
    }
    type_of = _lookup_types(features, types)
    for name, values in given_vocabularies(features).items():
        keys = distinct_keys(f"The vocabulary {name!r}", composed(as_array(values, name)), name)
        given = Vocabulary(keys, len(keys))
        statistics[name] = CountGivenKeys(
            vocabularies[name], given, type_of[name], any_spelling=True, min_count=1, max_size=1
        )

    def substitute(index: int, statistic: Statistic) -> Statistic:
        return statistics[statistic.vocabulary] if isinstance(statistic, CountKeys) else statistic

    return substitute


def _with_histories(counting: CountKeys, features: Sequence[Feature], read: Sequence[Feature]) -> CountKeys:
    """Marks the members that are histories, for a pass that reads only some of the features."""
    members = sharing(read, counting.vocabulary)
    histories = histories_among(members, sharing(features, counting.vocabulary))
    return replace(counting, histories=histories)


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


def _further_passes(features: Sequence[Feature], gathered: Gathered) -> dict[int, SummariseWithin]:
    """By the feature's index, the ranges in which a dense cluster of values hides a quantile.

    That is rare. At most 500 buckets can be crowded, and a pass splits each into 32 or more, so 13 passes would single
    out every float.
    """
    further = {}
    for index in range(len(features)):
        for summaries, member in gathered.results(index, NumberSummaries):
            if statistic := summaries.further_pass(member):
                further[index] = statistic
    return further


def _refine_quantiles(
    features: Sequence[Feature], gathered: Gathered, further: dict[int, SummariseWithin], engine: Engine
) -> None:
    """Reads the columns of these features again."""
    indices = list(further)

    def substitute(number: int, statistic: Statistic) -> Statistic | None:
        return further[indices[number]] if isinstance(statistic, SummariseNumbers) else None

    refined = engine.gather(Plan([features[index] for index in indices], None, substitute))
    for number, index in enumerate(indices):
        [(summaries, member)] = gathered.results(index, NumberSummaries)
        [(finer, finer_member)] = refined.results(number, NumberSummaries)
        if not summaries.refine(member, finer.of(finer_member)):
            raise SparkfeatError(
                f"Column {features[index].columns[0]!r} changed between two passes over the "
                "data. Write the DataFrame to storage, and fit on that."
            )


def gather_new_data(
    fits: Sequence[Fit],
    engine: Engine,
    reader: ColumnReader | None,
    choose_keys: Callable[[CountNewKeys], Statistic],
    others: Callable[[Fit, Statistic], Statistic | None] | None = None,
    screens: bool = True,
) -> Gathered:
    """Makes a pass that counts keys against their fitted vocabularies.

    `choose_keys` changes which of the new keys are kept. `others` gives what to gather in place of any other statistic.
    """
    features = [fit.feature._for_drift(fit) for fit in fits]
    types = engine.column_types(input_columns(features))
    if reader:
        types = reader.types_after(types)
    for feature in features:
        feature.check(*(types[name] for name in feature.columns))
    new_keys = {name: choose_keys(statistic) for name, statistic in _new_key_counts(fits, types).items()}

    def substitute(index: int, statistic: Statistic) -> Statistic | None:
        if isinstance(statistic, CountKeys):
            return new_keys[statistic.vocabulary]
        return others(fits[index], statistic) if others else None

    gathered = engine.gather(Plan(features, reader, substitute, screens, fits[0].composes))
    if not gathered.rows:
        raise SparkfeatError("The new data has no rows. Check its path and its filters.")
    return gathered


def _new_key_counts(fits: Sequence[Fit], types: Mapping[str, str]) -> dict[str, CountNewKeys]:
    """One statistic for each vocabulary, by its name."""
    type_of = _lookup_types([fit.feature for fit in fits], types)
    statistics = {}
    for fit in fits:
        if counting := fit._counting:
            column, name = fit.feature.columns[0], counting.vocabulary
            require_matching_type(column, element(types[column]), element(fit.statistics.types[0]))
            statistics[name] = CountNewKeys(
                counting, fit._vocabulary, type_of[name], not fit.is_exact, counting.min_count, counting.max_size
            )
    return statistics


def _lookup_types(features: Sequence[Feature], types: Mapping[str, str]) -> dict[str, str]:
    """For each vocabulary, the type in which its keys are looked up. Numbers meet more spellings than text does."""
    found: dict[str, str] = {}
    for feature in features:
        request = feature.request()
        if not isinstance(request, CountKeys):
            continue
        type_ = element(types[feature.columns[0]])
        if request.vocabulary not in found or family(type_) != "text":
            found[request.vocabulary] = type_
    return found


def update_features(
    fitted: FittedFeatures, engine: Engine, only: Names = None, storage_dir: PathLike | None = None
) -> FittedFeatures:
    """Appends the new values to the vocabularies. No id that was given ever changes.

    Vocabularies of ids are written to `storage_dir`, or else to that of the fit, if it had one.
    """
    growing = _fits_to_update(fitted, only)
    if only is None:
        present = fitted._for_columns(engine.columns).fits
        growing = [fit for fit in growing if fit in present]
    if not growing:
        return fitted
    fitted._require_files()
    if storage_dir is None:
        storage_dir = fitted._lineage.storage_dir
    if storage_dir is None and fitted._mapped_files:
        raise SparkfeatError(
            "The fit's storage_dir had its own filesystem, which features do not keep. Give the update a storage_dir."
        )
    with storage_in(storage_dir, engine) as storage:

        def choose_keys(statistic: CountNewKeys) -> Statistic:
            counting = _with_histories(statistic.fitted, fitted.features, [fit.feature for fit in growing])
            return storage.statistic(_one_past_max_size(replace(statistic, fitted=counting)))

        gathered = gather_new_data(growing, engine, fitted._reader, choose_keys)
        grown = _grown_in_memory(fitted, growing, gathered) | _grown_in_storage(fitted, growing, gathered, storage)
    for index, fit in enumerate(growing):
        grown[fit] = _with_added_totals(grown[fit], gathered.fields(index))

    lineage = replace(fitted._lineage, snapshot=engine.snapshot, storage_dir=storage.name)
    if any(len(after._vocabulary) > len(before._vocabulary) for before, after in grown.items()):
        lineage = replace(lineage, ancestors=(*lineage.ancestors, fitted.fingerprint))
    return FittedFeatures([grown.get(fit, fit) for fit in fitted.fits], lineage, fitted.reading)


def columns_to_update(fitted: FittedFeatures, only: Names = None) -> list[str]:
    """An update reads no others."""
    return input_columns(fit.feature for fit in _fits_to_update(fitted, only))


def _fits_to_update(fitted: FittedFeatures, only: Names) -> list[Fit]:
    """A vocabulary that was given grows only if one of its features is named."""
    if only is None:
        return [fit for fit in fitted.fits if _can_grow(fit) and not (fit._counting and fit._counting.is_given)]
    names = chosen_names(only, [feature.name for feature in fitted.features])
    fits = [fit for fit in fitted.fits if fit.feature.name in names]
    for fit in fits:
        if not _can_grow(fit):
            raise SparkfeatError(
                f"Feature {fit.feature.name!r} has no vocabulary that an update could extend. Leave it out of only."
            )
    return fits


def _can_grow(fit: Fit) -> bool:
    """The classes of a label have no unknown id, and stay as they are."""
    counting = fit._counting
    return counting is not None and counting.oov_buckets > 0 and counting.max_size != 0


def _one_past_max_size(statistic: CountNewKeys) -> CountNewKeys:
    """Keeps one more new key than the vocabulary has room for. That key shows that some were left out."""
    if statistic.max_size is None:
        return statistic
    return replace(statistic, max_size=statistic.max_size - len(statistic.known or ()) + 1)


def _grown_in_memory(fitted: FittedFeatures, growing: Sequence[Fit], gathered: Gathered) -> dict[Fit, Fit]:
    """From each fit whose vocabulary is in memory, to the same with the new keys and counts."""
    vocabularies: dict[str, Vocabulary] = {}
    grown = {}
    for index, fit in enumerate(growing):
        for new_keys, member in gathered.results(index, NewKeys):
            if new_keys.name not in vocabularies:
                vocabularies[new_keys.name] = _extended(fit, new_keys.vocabulary)
            vocabulary = vocabularies[new_keys.name]
            known_counts = np.asarray(fit.statistics.counts) + new_keys.known_counts(member, len(fit._vocabulary))
            counts = np.append(known_counts, new_keys.counts(member))[: len(vocabulary)]
            grown[fit] = _with_counts(fit, vocabulary, counts)
    require_room(vocabularies)
    for name, vocabulary in vocabularies.items():
        for fit in _fits_sharing(fitted, name):
            if fit not in grown:  # It was not read, so it has seen none of the new keys.
                counts = np.asarray(fit.statistics.counts)
                grown[fit] = _with_counts(fit, vocabulary, np.pad(counts, (0, len(vocabulary) - len(counts))))
    return grown


def _grown_in_storage(
    fitted: FittedFeatures, growing: Sequence[Fit], gathered: Gathered, storage: Storage
) -> dict[Fit, Fit]:
    """Likewise for the vocabularies whose keys were spilled. It writes their new files."""
    spilled = {fit: result for index, fit in enumerate(growing) for result in gathered.results(index, Spills)}
    drafts = {}
    for fit, (spills, _) in spilled.items():
        assert fit._counting is not None
        sharers = _fits_sharing(fitted, fit._counting.vocabulary)
        counts = [sharer.statistics.counts for sharer in sharers if sharer.statistics.counts is not None]
        members = [spilled[sharer][1] if sharer in spilled else None for sharer in sharers]
        drafts[fit._counting] = Draft(spills, Earlier(fit._vocabulary, counts, members))

    grown = {}
    for name, (vocabulary, left_out) in storage.write(drafts).items():
        sharers = _fits_sharing(fitted, name)
        if left_out is not None:
            _warn_of_no_room(sharers[0], left_out)
        for fit, own_counts in zip(sharers, vocabulary.counts, strict=True):
            grown[fit] = _with_counts(fit, vocabulary, own_counts)
    return grown


def _extended(fit: Fit, new: Vocabulary) -> Vocabulary:
    """The fitted vocabulary, and after it as many new keys as `max_size` has room for."""
    request, known = fit._counting, fit._vocabulary
    assert request is not None
    room = len(new) if request.max_size is None else request.max_size - len(known)
    if len(new) > room:
        _warn_of_no_room(fit, new.keys[room].as_py())
    distinct = max(known.distinct, len(known) + new.distinct)  # Keys that were cut may have come again.
    return Vocabulary(pa.concat_arrays([known.keys, new.keys[:room]]), distinct)


def _warn_of_no_room(fit: Fit, left_out: bytes) -> None:
    request = fit._counting
    assert request is not None
    assert request.max_size is not None
    warn(
        f"Vocabulary {request.vocabulary!r} is at its max_size of {request.max_size:,}, so it took "
        f"{request.max_size - len(fit._vocabulary) or 'none'} of the new values. The others, such as "
        f"{key_value(left_out, 'string')!r:.80}, stay unknown. "
        "To give them ids, fit again with a larger max_size, which renumbers the values."
    )


def _with_counts(fit: Fit, vocabulary: Vocabulary, counts: np.ndarray | MappedCounts) -> Fit:
    return replace(fit, statistics=replace(fit.statistics, vocabulary=vocabulary, counts=counts))


def _with_added_totals(fit: Fit, added: Mapping[str, Any]) -> Fit:
    totals = {name: getattr(fit.statistics, name) + added[name] for name in ("rows", "nulls", "observed", "counted")}
    if fit.statistics.empty is not None:
        totals["empty"] = fit.statistics.empty + added["empty"]
    return replace(fit, statistics=replace(fit.statistics, **totals))


def _fits_sharing(fitted: FittedFeatures, name: str) -> list[Fit]:
    """The fits that share a vocabulary. Those that were not read must get the new ids too."""
    return [fit for fit in fitted.fits if fit._counting and fit._counting.vocabulary == name]
