"""Appends the values of new data to fitted vocabularies. No id that was given ever changes."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from sparkfeat.columns.hashing import murmur3
from sparkfeat.columns.keys import key_value
from sparkfeat.columns.spellings import plain_keys
from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.features.base import Feature, Fit
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitting.engine import Engine
from sparkfeat.fitting.new_data import gather_new_data
from sparkfeat.fitting.plan import Gathered
from sparkfeat.statistics.counts import CountKeys
from sparkfeat.statistics.new_keys import CountNewKeys, NewKeys
from sparkfeat.statistics.top_keys import require_room
from sparkfeat.vocabulary import Vocabulary, unknown_ids


def features_to_update(fitted: FittedFeatures) -> list[Feature]:
    """An update reads the columns of no others."""
    return list(filter(_can_grow, fitted.features))


def update_features(fitted: FittedFeatures, engine: Engine) -> FittedFeatures:
    growing = [fit for fit in fitted.fits if _can_grow(fit.feature)]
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

    lineage = fitted.lineage
    if any(len(after.vocabulary) > len(before.vocabulary) for before, after in grown.items()):
        lineage = replace(lineage, ancestors=(*lineage.ancestors, fitted.fingerprint))
    return FittedFeatures([grown.get(fit, fit) for fit in fitted.fits], lineage, fitted.reading)


def require_descendant(fitted: FittedFeatures, fingerprint: str) -> None:
    if fingerprint not in (require_fitted(fitted).fingerprint, *fitted.lineage.ancestors):
        raise SparkfeatError(
            f"These fitted features (fingerprint {fitted.fingerprint[:12]}) do not descend from those that built the "
            f"model ({fingerprint[:12]}), so their ids stand for other values. Make them with update, not with fit."
        )


def former_ids(fitted: FittedFeatures, table: str, cardinality: int) -> np.ndarray:
    """For each id of a table from `cardinality` on, the id that its value had while it was unknown."""
    rows = next(ids.cardinality for ids in fitted.layout.embedded if ids.table == table)
    for fit in fitted.fits:
        request = fit.feature.request()
        if rows > cardinality and isinstance(request, CountKeys) and request.vocabulary == table:
            keys = fit.vocabulary.keys[cardinality - rows :]
            hashed = keys if fit.is_exact else plain_keys(keys)
            return unknown_ids(murmur3(hashed), request.oov_buckets)
    return np.zeros(0, np.int32)


def _can_grow(feature: Feature) -> bool:
    request = feature.request()
    return isinstance(request, CountKeys) and not feature.is_label and request.max_size != 0


def _one_past_the_room(statistic: CountNewKeys) -> CountNewKeys:
    """The extra key shows that some were turned away."""
    if statistic.max_size is None:
        return statistic
    return replace(statistic, max_size=statistic.max_size - len(statistic.known or ()) + 1)


def _extended(fit: Fit, new: Vocabulary) -> Vocabulary:
    """The fitted vocabulary, and after it as many new keys as `max_size` has room for."""
    request, known = fit.feature.request(), fit.vocabulary
    assert isinstance(request, CountKeys)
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
