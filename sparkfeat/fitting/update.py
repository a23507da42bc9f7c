"""Appends the values of new data to fitted vocabularies. No id that was given ever changes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from sparkfeat.columns.hashing import murmur3
from sparkfeat.columns.keys import key_value
from sparkfeat.columns.spellings import plain_keys
from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.features.base import Fit, input_columns
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitted.subsets import chosen_names, fingerprint_of, identity
from sparkfeat.fitting.engine import Engine
from sparkfeat.fitting.new_data import gather_new_data
from sparkfeat.fitting.plan import Gathered
from sparkfeat.statistics.new_keys import CountNewKeys, NewKeys
from sparkfeat.statistics.top_keys import require_room
from sparkfeat.vocabulary import Vocabulary, unknown_ids

Names = str | Iterable[str] | None


def columns_to_update(fitted: FittedFeatures, only: Names = None) -> list[str]:
    """An update reads no others."""
    return input_columns(fit.feature for fit in _fits_to_update(fitted, only))


def update_features(fitted: FittedFeatures, engine: Engine, only: Names = None) -> FittedFeatures:
    growing = _fits_to_update(fitted, only)
    if only is None:
        present = fitted.for_columns(engine.columns).fits
        growing = [fit for fit in growing if fit in present]
    if not growing:
        return fitted
    gathered = gather_new_data(growing, engine, fitted.reading, _one_past_the_room)

    vocabularies: dict[str, Vocabulary] = {}
    grown = {}
    for index, fit in enumerate(growing):
        [(new_keys, _)] = gathered.results(index, NewKeys)
        if new_keys.name not in vocabularies:
            vocabularies[new_keys.name] = _extended(fit, new_keys.vocabulary)
        grown[fit] = _grown(fit, vocabularies[new_keys.name], gathered, index)
    require_room(vocabularies)
    for fit in fitted.fits:  # A feature that was not read must still have the ids of those that it shares with.
        if fit not in grown and fit.counting and fit.counting.vocabulary in vocabularies:
            grown[fit] = _resized(fit, vocabularies[fit.counting.vocabulary])

    lineage = replace(fitted.lineage, snapshot=engine.snapshot)
    if any(len(after.vocabulary) > len(before.vocabulary) for before, after in grown.items()):
        lineage = replace(lineage, ancestors=(*lineage.ancestors, fitted.fingerprint))
    return FittedFeatures([grown.get(fit, fit) for fit in fitted.fits], lineage, fitted.reading)


def require_descendant(fitted: FittedFeatures, fingerprint: str, sizes: Mapping[str, int]) -> None:
    """`sizes` are those of the earlier vocabularies, by feature. A subset has no list of ancestors, and needs them."""
    if fingerprint in (require_fitted(fitted).fingerprint, *fitted.lineage.ancestors):
        return
    if fitted.is_updated and _earlier_fingerprint(fitted, sizes) == fingerprint:
        return
    raise SparkfeatError(
        f"These fitted features (fingerprint {fitted.fingerprint[:12]}) do not descend from those that built the "
        f"model ({fingerprint[:12]}), so their ids stand for other values. Make them with update, not with fit."
    )


def former_ids(fitted: FittedFeatures, table: str, cardinality: int) -> np.ndarray:
    """For each id of a table from `cardinality` on, the id that its value had while it was unknown."""
    for fit in fitted.fits:
        counting = fit.counting
        if counting and counting.vocabulary == table:
            keys = fit.vocabulary.keys[cardinality - counting.first_id :]
            hashed = keys if fit.is_exact else plain_keys(keys)
            return unknown_ids(murmur3(hashed), counting.oov_buckets)
    return np.zeros(0, np.int32)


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


def _earlier_fingerprint(fitted: FittedFeatures, sizes: Mapping[str, int]) -> str:
    """That of these features when their vocabularies had these sizes."""
    fits = []
    for fit in fitted.fits:
        size = sizes.get(fit.feature.name)
        is_resized = size is not None and fit.counting is not None
        fits.append(_resized(fit, Vocabulary(fit.vocabulary.keys[:size], 0)) if is_resized else fit)
    return fingerprint_of(map(identity, fits))


def _resized(fit: Fit, vocabulary: Vocabulary) -> Fit:
    """The fit with a vocabulary that is its own, but longer or shorter."""
    counts = np.asarray(fit.statistics.counts)[: len(vocabulary)]
    counts = np.pad(counts, (0, len(vocabulary) - len(counts)))
    return replace(fit, statistics=replace(fit.statistics, vocabulary=vocabulary, counts=counts))


def _one_past_the_room(statistic: CountNewKeys) -> CountNewKeys:
    """The extra key shows that some were turned away."""
    if statistic.max_size is None:
        return statistic
    return replace(statistic, max_size=statistic.max_size - len(statistic.known or ()) + 1)


def _extended(fit: Fit, new: Vocabulary) -> Vocabulary:
    """The fitted vocabulary, and after it as many new keys as `max_size` has room for."""
    request, known = fit.counting, fit.vocabulary
    assert request is not None
    room = len(new) if request.max_size is None else request.max_size - len(known)
    if len(new) > room:
        example = key_value(new.keys[room].as_py(), "string")
        warn(
            f"Vocabulary {request.vocabulary!r} is at its max_size of {request.max_size:,}, so it took "
            f"{room or 'none'} of the new values. The others, such as {example!r:.80}, stay unknown. "
            "To give them ids, fit again with a larger max_size, which renumbers the values."
        )
    distinct = max(known.distinct, len(known) + new.distinct)  # Keys that were cut may have come again.
    return Vocabulary(pa.concat_arrays([known.keys, new.keys[:room]]), distinct)


def _grown(fit: Fit, vocabulary: Vocabulary, gathered: Gathered, index: int) -> Fit:
    """The fit with the extended vocabulary, and with the counts of the new data added to its own."""
    [(new_keys, member)] = gathered.results(index, NewKeys)
    before, added = fit.statistics, gathered.fields(index)
    known_counts = before.counts + new_keys.known_counts(member, len(fit.vocabulary))
    statistics = replace(
        before,
        rows=before.rows + added["rows"],
        nulls=before.nulls + added["nulls"],
        observed=before.observed + added["observed"],
        counted=before.counted + added["counted"],
        vocabulary=vocabulary,
        counts=np.append(known_counts, new_keys.counts(member))[: len(vocabulary)],
    )
    return replace(fit, statistics=statistics)
