"""Fits features, updates them and refits them, on any engine.

Each makes one pass with a `Plan`. `fit_features` gathers what the features declare, and has each feature turn its
`Statistics` into parameters. `gather_new_data` counts keys against the fitted vocabularies instead. That serves
`update_features`, which adds to the counts, `refit_features`, which replaces all the statistics, and the comparison in
`sparkfeat.drift`. `sparkfeat.fitting.numbering` says which key then gets which id.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparkfeat.columns.arrays import as_array
from sparkfeat.columns.keys import distinct_keys, key_value, require_matching_type
from sparkfeat.columns.numbers import other_width, require_one_width
from sparkfeat.columns.text import composed
from sparkfeat.columns.types import element, family
from sparkfeat.errors import SparkfeatError, warn, whole_number
from sparkfeat.features.base import REUSED_IDS, Feature, Fit, fit_columns, input_columns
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
from sparkfeat.fitted.storage import chosen_names, identity, short_digest
from sparkfeat.fitting.external_sort import Draft, Storage, storage_in
from sparkfeat.fitting.numbering import Found, Numbering, Outcome
from sparkfeat.fitting.plan import Engine, Gathered, Plan, Substitute
from sparkfeat.statistics.base import Statistic
from sparkfeat.statistics.keys import CountGivenKeys, CountKeys, CountNewKeys, NewKeys, require_room
from sparkfeat.statistics.measured import NO_DISTRIBUTION, Statistics
from sparkfeat.statistics.numbers import NumberSummaries, SummariseNumbers, SummariseWithin
from sparkfeat.statistics.spill import Spills
from sparkfeat.storage.paths import PathLike
from sparkfeat.vocabulary.mapped import MappedCounts
from sparkfeat.vocabulary.memory import Vocabulary

Names = str | Iterable[str] | None
# From the fits that share a vocabulary, their numbers in a pass and the vocabulary's options.
_Rules = Callable[[Sequence[Fit], Sequence[int | None], CountKeys], Numbering]

_MAX_KEEP_FOR = 1_000_000_000  # Absences are counted in int32.


def fit_features(declared: Sequence[Feature], engine: Engine, storage_dir: PathLike | None = None) -> FittedFeatures:
    """Fits the features. With a `storage_dir`, the vocabularies of ids are written there, and mapped."""
    check_features(declared)
    refuse_labels_as_inputs(declared)
    refuse_marked_outcomes(declared, engine.outcomes())
    declared = [feature._with_others(declared) for feature in declared]
    columns = fit_columns(declared)
    types = engine.column_types(columns)
    features = [feature._for_fit(declared, types) for feature in declared]
    _check_columns(features, types, engine)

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


def _check_columns(features: Sequence[Feature], types: Mapping[str, str], engine: Engine) -> None:
    for feature in features:
        feature.check(*(types[name] for name in feature.columns))
        feature._check_learnt(*(types[name] for name in feature._learns_from))
        if isinstance(feature, TargetEncoded) and feature.fold_by is not None:
            why = f"Rows would then change their folds of {feature.name!r}, which needs no fold_by."
            engine.require_repeatable(feature.fold_by, why)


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
            counting = vocabularies[request.vocabulary]
            drafts[counting] = Draft.first(spills, counting.max_size)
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
    features: Sequence[Feature] | None = None,
) -> Gathered:
    """Makes a pass that counts keys against their fitted vocabularies.

    `choose_keys` changes which of the new keys are kept. `others` gives what to gather in place of any other statistic.
    `features` do the measuring, one for each fit. By default they are those of a comparison.
    """
    features = features or [fit.feature._for_drift(fit) for fit in fits]
    types = _types_as_read(input_columns(features), engine, reader)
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


def _types_as_read(columns: Sequence[str], engine: Engine, reader: ColumnReader | None) -> dict[str, str]:
    types = engine.column_types(columns)
    return reader.types_after(types) if reader else types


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
    """Gives the new values ids, and adds to the counts. No value loses its id.

    Vocabularies of ids are written to `storage_dir`, or else to that of the fit, if it had one.
    """
    growing = _fits_to_update(fitted, only)
    if only is None:
        present = fitted._for_columns(engine.columns).fits
        growing = [fit for fit in growing if fit in present]
    if not growing:
        return fitted

    def numbering(sharers: Sequence[Fit], members: Sequence[int | None], counting: CountKeys) -> Numbering:
        counts = [fit.statistics.counts for fit in sharers if fit.statistics.counts is not None]
        return Numbering(sharers[0]._vocabulary, members, counting.max_size, earlier_counts=counts)

    with storage_in(_next_storage_dir(fitted, storage_dir, "update"), engine) as storage:

        def choose_keys(statistic: CountNewKeys) -> Statistic:
            counting = _with_histories(statistic.fitted, fitted.features, [fit.feature for fit in growing])
            return storage.statistic(_one_past_max_size(replace(statistic, fitted=counting)))

        gathered = gather_new_data(growing, engine, fitted._reader, choose_keys)
        grown, outcomes = _renumbered(fitted, growing, gathered, storage, numbering)
    for counting, outcome in outcomes.items():
        _warn_if_no_room(counting, outcome)
    for index, fit in enumerate(growing):
        grown[fit] = _with_added_totals(grown[fit], gathered.fields(index))
    return _descendant(fitted, [grown.get(fit, fit) for fit in fitted.fits], engine, storage, is_refitted=False)


def refit_features(
    fitted: FittedFeatures, engine: Engine, keep_for: int = 0, storage_dir: PathLike | None = None, only: Names = None
) -> FittedFeatures:
    """Measures every feature anew, and frees the ids of the values that have gone. `storage_dir` is as for an update.

    With `only`, just the vocabularies of the named features take and free ids, and a given one among them only takes.
    All the features are read all the same, since any that shares a vocabulary may keep a value alive.
    """
    keep_for = whole_number("keep_for", keep_for, 0, _MAX_KEEP_FOR)
    changing = {fit._counting for fit in _fits_to_update(fitted, only)}
    refuse_marked_outcomes(fitted.features, engine.outcomes())
    types = _types_as_read(columns_to_refit(fitted), engine, fitted._reader)
    features = [fit.feature._for_refit(fit, fitted.features, types) for fit in fitted.fits]
    _check_columns(features, types, engine)

    def numbering(sharers: Sequence[Fit], members: Sequence[int | None], counting: CountKeys) -> Numbering:
        earlier = sharers[0]._vocabulary
        if counting not in changing:  # Of these only a label takes new keys, and refuses those that are no classes.
            return Numbering(earlier, members, max_size=None, takes_keys=not counting.oov_buckets)
        histories = _with_histories(counting, features, features).histories
        own_keep_for = None if counting.is_given else keep_for
        return Numbering(earlier, members, counting.max_size, keep_for=own_keep_for, histories=histories)

    with storage_in(_next_storage_dir(fitted, storage_dir, "refit"), engine) as storage:

        def choose_keys(statistic: CountNewKeys) -> Statistic:
            counting = _with_histories(statistic.fitted, features, features)
            if counting.oov_buckets and counting.max_size != 0 and statistic.fitted not in changing:
                statistic = replace(statistic, max_size=1)  # It takes none, but with 0 no key would be counted.
            return storage.statistic(replace(statistic, fitted=counting, may_be_cut=counting.max_size is not None))

        gathered = gather_new_data(
            fitted.fits, engine, fitted._reader, choose_keys, lambda fit, statistic: statistic, features=features
        )
        renumbered, _ = _renumbered(fitted, fitted.fits, gathered, storage, numbering)

    fits = []
    for index, (fit, feature) in enumerate(zip(fitted.fits, features, strict=True)):
        statistics = _measured_anew(fit, gathered, index)
        if numbered := renumbered.get(fit):
            statistics = replace(statistics, vocabulary=numbered._vocabulary, counts=numbered.statistics.counts)
            fit = replace(fit, parameters=numbered.parameters)
        fits.append(feature._refit(fit, statistics))
    return _descendant(fitted, fits, engine, storage, is_refitted=True)


def columns_to_refit(fitted: FittedFeatures) -> list[str]:
    """Those of the first fit."""
    return fit_columns(fitted.features)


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
    if statistic.max_size is None or statistic.known is None:
        return statistic
    return replace(statistic, max_size=statistic.max_size - statistic.known.key_count + 1)


def _next_storage_dir(fitted: FittedFeatures, given: PathLike | None, step: str) -> PathLike | None:
    fitted._require_files()
    folder = fitted._lineage.storage_dir if given is None else given
    if folder is None and fitted._mapped_files:
        raise SparkfeatError(
            f"The fit's storage_dir had its own filesystem, which features do not keep. Give the {step} a storage_dir."
        )
    return folder


def _renumbered(
    fitted: FittedFeatures, read: Sequence[Fit], gathered: Gathered, storage: Storage, numbering_of: _Rules
) -> tuple[dict[Fit, Fit], dict[CountKeys, Outcome]]:
    """From each fit whose vocabulary the pass counted, to the same with the new vocabulary and counts."""
    selections: dict[CountKeys, NewKeys | Spills] = {}
    members: dict[Fit, int] = {}
    for index, fit in enumerate(read):
        results: list[tuple[NewKeys | Spills, int]] = [
            *gathered.results(index, NewKeys),
            *gathered.results(index, Spills),
        ]
        for selection, members[fit] in results:
            assert fit._counting is not None
            selections[fit._counting] = selection

    sharers = {counting: _fits_sharing(fitted, counting.vocabulary) for counting in selections}
    numbered: dict[CountKeys, tuple[Vocabulary, Sequence[np.ndarray | MappedCounts], Outcome]] = {}
    drafts = {}
    for counting, selection in selections.items():
        numbering = numbering_of(sharers[counting], list(map(members.get, sharers[counting])), counting)
        if isinstance(selection, Spills):
            drafts[counting] = Draft(selection, numbering)
        else:
            numbered[counting] = numbering.in_memory(_found_by(selection))
    require_room({counting.vocabulary: vocabulary for counting, (vocabulary, _, _) in numbered.items()})
    for counting, (mapped, outcome) in zip(drafts, storage.write(drafts).values(), strict=True):
        numbered[counting] = (mapped, mapped.counts, outcome)

    fits = {}
    for counting, (vocabulary, counts, outcome) in numbered.items():
        mark = {REUSED_IDS: vocabulary.digest[:16]} if outcome.reused else {}
        for fit, own_counts in zip(sharers[counting], counts, strict=True):
            statistics = replace(fit.statistics, vocabulary=vocabulary, counts=own_counts)
            fits[fit] = replace(fit, statistics=statistics, parameters=fit.parameters | mark)
    return fits, {counting: outcome for counting, (_, _, outcome) in numbered.items()}


def _found_by(selection: NewKeys) -> Found:
    return Found(selection.known_sums(), lambda: [selection.new_sums()], selection.distinct)


def _warn_if_no_room(counting: CountKeys, outcome: Outcome) -> None:
    if outcome.left_out is not None:
        warn(
            f"Vocabulary {counting.vocabulary!r} is at its max_size of {counting.max_size:,}, so it took "
            f"{outcome.taken or 'none'} of the new values. The others, such as "
            f"{key_value(bytes.fromhex(outcome.left_out), 'string')!r:.80}, stay unknown. "
            "To give them ids, fit again with a larger max_size, which renumbers the values."
        )


def _measured_anew(fit: Fit, gathered: Gathered, index: int) -> Statistics:
    """The statistics of a refit's data, with those of the earlier ones that decide how values are read and scaled."""
    before = fit.statistics
    for summaries, member in gathered.results(index, NumberSummaries):
        column, widths, fitted_width = fit.feature.columns[0], summaries.widths(member), len(before.distributions) or 1
        require_one_width(column, widths)
        if widths - {fitted_width}:
            raise other_width(column, fitted_width, max(widths))
    after = Statistics(before.types, counting=before.counting, **gathered.fields(index))
    after = replace(
        after,
        spelled_numbers=after.spelled_numbers | before.spelled_numbers,
        null_texts=after.null_texts | before.null_texts,
    )
    if not gathered.results(index, NumberSummaries):
        return after
    # Arrays that are all null have no positions of their own.
    distributions = after.distributions or (NO_DISTRIBUTION,) * len(before.distributions)
    return replace(after, distributions=distributions, first_distributions=fit._for_kind.statistics.distributions)


def _descendant(
    fitted: FittedFeatures, fits: Sequence[Fit], engine: Engine, storage: Storage, is_refitted: bool
) -> FittedFeatures:
    """Features of the new fits, which know that they come from `fitted`."""
    lineage = replace(fitted._lineage, snapshot=engine.snapshot, storage_dir=storage.name, is_refitted=is_refitted)
    changed = {
        fit.feature.name: [*lineage.earlier_identities.get(fit.feature.name, ()), short_digest(before)]
        for fit, before in zip(fits, fitted._identities, strict=True)
        if identity(fit) != before
    }
    if changed:
        ancestors = (*lineage.ancestors, fitted.fingerprint)
        lineage = replace(lineage, ancestors=ancestors, earlier_identities=lineage.earlier_identities | changed)
    return FittedFeatures(fits, lineage, fitted.reading)


def _with_added_totals(fit: Fit, added: Mapping[str, Any]) -> Fit:
    totals = {name: getattr(fit.statistics, name) + added[name] for name in ("rows", "nulls", "observed", "counted")}
    if fit.statistics.empty is not None:
        totals["empty"] = fit.statistics.empty + added["empty"]
    return replace(fit, statistics=replace(fit.statistics, **totals))


def _fits_sharing(fitted: FittedFeatures, name: str) -> list[Fit]:
    """The fits that share a vocabulary. Those that were not read must get the new ids too."""
    return [fit for fit in fitted.fits if fit._counting and fit._counting.vocabulary == name]
