"""Appends the values of new data to fitted vocabularies. No id that was given ever changes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.keys import key_value
from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.features.base import Fit, input_columns
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.subsets import chosen_names
from sparkfeat.fitting.engine import Engine
from sparkfeat.fitting.new_data import gather_new_data
from sparkfeat.fitting.numbering import Earlier
from sparkfeat.fitting.plan import Gathered
from sparkfeat.fitting.storing import Draft, Storage, storage_in
from sparkfeat.io.paths import PathLike
from sparkfeat.mapped.counts import MappedCounts
from sparkfeat.statistics.new_keys import CountNewKeys, NewKeys
from sparkfeat.statistics.spilled_keys import Spills
from sparkfeat.statistics.top_keys import require_room
from sparkfeat.vocabulary import Vocabulary

Names = str | Iterable[str] | None


def columns_to_update(fitted: FittedFeatures, only: Names = None) -> list[str]:
    """An update reads no others."""
    return input_columns(fit.feature for fit in _fits_to_update(fitted, only))


def update_features(
    fitted: FittedFeatures, engine: Engine, only: Names = None, storage_dir: PathLike | None = None
) -> FittedFeatures:
    """Vocabularies of ids are written to `storage_dir`, or else to that of the fit, if it had one."""
    growing = _fits_to_update(fitted, only)
    if only is None:
        present = fitted.for_columns(engine.columns).fits
        growing = [fit for fit in growing if fit in present]
    if not growing:
        return fitted
    fitted.require_files()
    if storage_dir is None:
        storage_dir = fitted.lineage.storage_dir
    if storage_dir is None and fitted.mapped_files:
        raise SparkfeatError(
            "The fit's storage_dir had its own filesystem, which features do not keep. Give the update a storage_dir."
        )
    with storage_in(storage_dir, engine) as storage:
        gathered = gather_new_data(
            growing, engine, fitted.reading, lambda statistic: storage.statistic(_one_past_the_room(statistic))
        )
        grown = _grown_in_memory(fitted, growing, gathered) | _grown_in_storage(fitted, growing, gathered, storage)
    for index, fit in enumerate(growing):
        grown[fit] = _with_added_totals(grown[fit], gathered.fields(index))

    lineage = replace(fitted.lineage, snapshot=engine.snapshot, storage_dir=storage.name)
    if any(len(after.vocabulary) > len(before.vocabulary) for before, after in grown.items()):
        lineage = replace(lineage, ancestors=(*lineage.ancestors, fitted.fingerprint))
    return FittedFeatures([grown.get(fit, fit) for fit in fitted.fits], lineage, fitted.reading)


def _fits_to_update(fitted: FittedFeatures, only: Names) -> list[Fit]:
    """A vocabulary that was given grows only if one of its features is named."""
    if only is None:
        return [fit for fit in fitted.fits if _can_grow(fit) and not (fit.counting and fit.counting.is_given)]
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
    counting = fit.counting
    return counting is not None and counting.oov_buckets > 0 and counting.max_size != 0


def _resized(fit: Fit, vocabulary: Vocabulary) -> Fit:
    """The fit with its vocabulary extended by keys that it has not seen."""
    counts = np.asarray(fit.statistics.counts)
    return _with_counts(fit, vocabulary, np.pad(counts, (0, len(vocabulary) - len(counts))))


def _with_counts(fit: Fit, vocabulary: Vocabulary, counts: np.ndarray | MappedCounts) -> Fit:
    return replace(fit, statistics=replace(fit.statistics, vocabulary=vocabulary, counts=counts))


def _with_added_totals(fit: Fit, added: Mapping[str, Any]) -> Fit:
    totals = {name: getattr(fit.statistics, name) + added[name] for name in ("rows", "nulls", "observed", "counted")}
    if fit.statistics.empty is not None:
        totals["empty"] = fit.statistics.empty + added["empty"]
    return replace(fit, statistics=replace(fit.statistics, **totals))


def _one_past_the_room(statistic: CountNewKeys) -> CountNewKeys:
    """The extra key shows that some were turned away."""
    if statistic.max_size is None:
        return statistic
    return replace(statistic, max_size=statistic.max_size - len(statistic.known or ()) + 1)


def _sharers(fitted: FittedFeatures, name: str) -> list[Fit]:
    """Those that were not read must get the new ids too."""
    return [fit for fit in fitted.fits if fit.counting and fit.counting.vocabulary == name]


def _grown_in_memory(fitted: FittedFeatures, growing: Sequence[Fit], gathered: Gathered) -> dict[Fit, Fit]:
    vocabularies: dict[str, Vocabulary] = {}
    grown = {}
    for index, fit in enumerate(growing):
        for new_keys, member in gathered.results(index, NewKeys):
            if new_keys.name not in vocabularies:
                vocabularies[new_keys.name] = _extended(fit, new_keys.vocabulary)
            vocabulary = vocabularies[new_keys.name]
            known_counts = np.asarray(fit.statistics.counts) + new_keys.known_counts(member, len(fit.vocabulary))
            counts = np.append(known_counts, new_keys.counts(member))[: len(vocabulary)]
            grown[fit] = _with_counts(fit, vocabulary, counts)
    require_room(vocabularies)
    for name, vocabulary in vocabularies.items():
        grown |= {fit: _resized(fit, vocabulary) for fit in _sharers(fitted, name) if fit not in grown}
    return grown


def _grown_in_storage(
    fitted: FittedFeatures, growing: Sequence[Fit], gathered: Gathered, storage: Storage
) -> dict[Fit, Fit]:
    spilled = {fit: result for index, fit in enumerate(growing) for result in gathered.results(index, Spills)}
    drafts = {}
    for fit, (spills, _) in spilled.items():
        assert fit.counting is not None
        sharers = _sharers(fitted, fit.counting.vocabulary)
        counts = [sharer.statistics.counts for sharer in sharers if sharer.statistics.counts is not None]
        members = [spilled[sharer][1] if sharer in spilled else None for sharer in sharers]
        drafts[fit.counting] = Draft(spills, Earlier(fit.vocabulary, counts, members))

    grown = {}
    for name, (vocabulary, left_out) in storage.write(drafts).items():
        sharers = _sharers(fitted, name)
        if left_out is not None:
            _warn_of_no_room(sharers[0], left_out)
        for fit, own_counts in zip(sharers, vocabulary.counts, strict=True):
            grown[fit] = _with_counts(fit, vocabulary, own_counts)
    return grown


def _extended(fit: Fit, new: Vocabulary) -> Vocabulary:
    """The fitted vocabulary, and after it as many new keys as `max_size` has room for."""
    request, known = fit.counting, fit.vocabulary
    assert request is not None
    room = len(new) if request.max_size is None else request.max_size - len(known)
    if len(new) > room:
        _warn_of_no_room(fit, new.keys[room].as_py())
    distinct = max(known.distinct, len(known) + new.distinct)  # Keys that were cut may have come again.
    return Vocabulary(pa.concat_arrays([known.keys, new.keys[:room]]), distinct)


def _warn_of_no_room(fit: Fit, left_out: bytes) -> None:
    request = fit.counting
    assert request is not None
    assert request.max_size is not None
    warn(
        f"Vocabulary {request.vocabulary!r} is at its max_size of {request.max_size:,}, so it took "
        f"{request.max_size - len(fit.vocabulary) or 'none'} of the new values. The others, such as "
        f"{key_value(left_out, 'string')!r:.80}, stay unknown. "
        "To give them ids, fit again with a larger max_size, which renumbers the values."
    )
