"""How often the fit saw each id."""

from collections.abc import Sequence

import numpy as np

from sparkfeat.errors import SparkfeatError, suggest
from sparkfeat.features.base import Fit
from sparkfeat.vocabulary import FIRST_UNKNOWN_ID, NULL_ID


def counts_by_id(fits: Sequence[Fit], name: str) -> np.ndarray:
    """`name` is that of a feature, or else of a vocabulary, whose features' counts are added up."""
    groups: dict[str, list[Fit]] = {}
    for fit in fits:
        if fit.counting and fit.counting.oov_buckets and fit.counting.max_size != 0:
            groups.setdefault(fit.counting.vocabulary, []).append(fit)
    groups |= {fit.feature.name: [fit] for sharers in groups.values() for fit in sharers}
    if name not in groups:
        raise SparkfeatError(
            f"{name!r} is no feature with a vocabulary of ids, so the fit has no counts for it. {suggest(name, groups)}"
        )
    return np.sum([_counts_of_one(fit) for fit in groups[name]], axis=0)


def _counts_of_one(fit: Fit) -> np.ndarray:
    statistics, counting = fit.statistics, fit.counting
    assert counting is not None
    counts = np.append(np.zeros(counting.first_id, np.int64), np.asarray(statistics.counts))
    # The fit keeps only the total of the unknown values, so their ids get equal parts of it.
    each, rest = divmod(statistics.counted - counts.sum(), counting.oov_buckets)
    counts[FIRST_UNKNOWN_ID : counting.first_id] = each
    counts[FIRST_UNKNOWN_ID : FIRST_UNKNOWN_ID + rest] += 1
    counts[NULL_ID] = statistics.observed - statistics.counted
    return counts
