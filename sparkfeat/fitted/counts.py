"""How often the fit saw each id, for one feature or for the features that share a vocabulary."""

from collections.abc import Sequence

import numpy as np

from sparkfeat.errors import SparkfeatError, suggest
from sparkfeat.features.base import Fit
from sparkfeat.features.specs import histories_among
from sparkfeat.statistics.keys import event_counts
from sparkfeat.vocabulary.memory import FIRST_UNKNOWN_ID, NULL_ID


def counts_by_id(fits: Sequence[Fit], name: str) -> np.ndarray:
    """`name` is that of a feature or of a vocabulary. If it is both, a vocabulary with histories goes first."""
    vocabularies: dict[str, list[Fit]] = {}
    for fit in fits:
        if fit._counting and fit._counting.oov_buckets and fit._counting.max_size != 0:
            vocabularies.setdefault(fit._counting.vocabulary, []).append(fit)
    features = {fit.feature.name: fit for sharers in vocabularies.values() for fit in sharers}
    if name not in vocabularies and name not in features:
        raise SparkfeatError(
            f"{name!r} is no feature with a vocabulary of ids, so the fit has no counts for it. "
            f"{suggest(name, {**vocabularies, **features})}"
        )
    sharers = [fit.feature for fit in vocabularies.get(name, [])]
    histories = histories_among(sharers, sharers)
    if name in features and not histories:
        return _counts_of_one(features[name])
    counts = [_counts_of_one(fit) for fit in vocabularies[name]]
    for member in histories:  # A null or an unknown value in a history is no event either.
        counts[member][: _first_id(vocabularies[name][member])] = 0
    return event_counts(counts, histories)


def _counts_of_one(fit: Fit) -> np.ndarray:
    statistics, first_id = fit.statistics, _first_id(fit)
    counts = np.append(np.zeros(first_id, np.int64), np.asarray(statistics.counts))
    # The fit keeps only the total of the unknown values, so their ids get equal parts of it.
    each, rest = divmod(statistics.counted - counts.sum(), first_id - FIRST_UNKNOWN_ID)
    counts[FIRST_UNKNOWN_ID:first_id] = each
    counts[FIRST_UNKNOWN_ID : FIRST_UNKNOWN_ID + rest] += 1
    counts[NULL_ID] = statistics.observed - statistics.counted
    return counts


def _first_id(fit: Fit) -> int:
    assert fit._counting is not None
    return fit._counting.first_id
