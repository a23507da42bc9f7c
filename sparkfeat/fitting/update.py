"""Appends the values of new data to fitted vocabularies. No id that was given ever changes."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from sparkfeat.columns.hashing import murmur3
from sparkfeat.columns.keys import KEY_TYPE, key_value
from sparkfeat.columns.spellings import plain_keys
from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.features.base import Feature, input_columns
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitting.resurvey import Resurvey
from sparkfeat.fitting.survey import Engine, Tally
from sparkfeat.statistics.model import CountKeys
from sparkfeat.statistics.shortlist import require_room
from sparkfeat.vocabulary import Vocabulary, unknown_ids


def columns_to_update(fitted: FittedFeatures) -> list[str]:
    """An update reads no others."""
    return input_columns(filter(_can_grow, fitted.features))


def update_features(fitted: FittedFeatures, types: Mapping[str, str], engine: Engine) -> FittedFeatures:
    growing = [fit for fit in fitted.fits if _can_grow(fit.feature)]
    if not growing:
        return fitted
    survey = Resurvey(growing, types, _one_past_the_room)
    tally = survey.run(engine)
    appended = [_admitted(survey, tally, slot) for slot in range(len(survey.known))]
    vocabularies = [
        Vocabulary(
            pa.concat_arrays([known.keys, new["key"].cast(KEY_TYPE).combine_chunks()]),
            max(known.distinct, len(known) + tally.notes["distinct", slot]),  # Keys that were cut may come again.
        )
        for slot, (known, new) in enumerate(zip(survey.known, appended, strict=True))
    ]
    require_room({r.vocabulary: v.keys for r, v in zip(survey.fitted_requests, vocabularies, strict=True)})

    grown = {}
    for index, fit in enumerate(growing):
        (slot, column), before = survey.seats[index], fit.statistics
        assert before.counts is not None
        statistics = replace(
            before,
            rows=before.rows + tally.notes["rows",],
            **{name: getattr(before, name) + tally.notes[name, index] for name in ("nulls", "observed", "counted")},
            vocabulary=vocabularies[slot],
            counts=np.append(before.counts + survey.known_counts(tally, index), appended[slot][column].to_numpy()),
        )
        grown[fit] = replace(fit, statistics=statistics)
    ancestors = fitted.lineage.ancestors + (fitted.fingerprint,) * any(map(len, appended))
    fits = [grown.get(fit, fit) for fit in fitted.fits]
    return FittedFeatures(fits, replace(fitted.lineage, ancestors=ancestors), fitted.reading)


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


def _one_past_the_room(request: CountKeys, size: int) -> CountKeys:
    """The extra key shows that some were turned away."""
    return request if request.max_size is None else replace(request, max_size=request.max_size - size + 1)


def _admitted(survey: Resurvey, tally: Tally, slot: int) -> pa.Table:
    request, new = survey.fitted_requests[slot], survey.new_keys(tally, slot)
    if request.max_size is None or len(new) <= (room := request.max_size - len(survey.known[slot])):
        return new
    warn(
        f"Vocabulary {request.vocabulary!r} is at its max_size of {request.max_size:,}, so it took {room or 'none'} "
        f"of the new values. The others, such as {key_value(new['key'][room].as_py(), 'string')!r:.80}, stay unknown. "
        "To give them ids, fit again with a larger max_size, which renumbers the values."
    )
    return new[:room]
