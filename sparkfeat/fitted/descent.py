"""How updated features relate to those that they came from, for a model that is to grow with them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sparkfeat.columns.hashing import murmur3
from sparkfeat.columns.spellings import plain_keys
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Fit
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitted.subsets import fingerprint_of, identity
from sparkfeat.vocabulary import Vocabulary, unknown_ids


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
            keys = fit.vocabulary.take(np.arange(cardinality - counting.first_id, len(fit.vocabulary)))
            hashed = keys if fit.is_exact else plain_keys(keys)
            return unknown_ids(murmur3(hashed), counting.oov_buckets)
    return np.zeros(0, np.int32)


def _earlier_fingerprint(fitted: FittedFeatures, sizes: Mapping[str, int]) -> str:
    """That of these features when their vocabularies had these sizes."""
    fits = []
    for fit in fitted.fits:
        size = sizes.get(fit.feature.name)
        fits.append(_shortened(fit, size) if size is not None and fit.counting else fit)
    return fingerprint_of(map(identity, fits))


def _shortened(fit: Fit, size: int) -> Fit:
    vocabulary = Vocabulary(fit.vocabulary.keys[:size], 0)
    return replace(fit, statistics=replace(fit.statistics, vocabulary=vocabulary, counts=None))
