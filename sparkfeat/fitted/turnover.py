"""Tells the ordinary coming and going of ids from a fault, for the drift report and for the warnings in serving.

Tomorrow always has users that the fit never saw, and other users are active than today. So in a column of ids, unknown
values are a fault only if there are too many, or if they are known ones in another spelling.

How many are too many depends on the fit's counts. Where ids come and go, or some are far more active than others, the
counts are uneven, and most of a day's rows may be of new ids. Even counts show a closed set, such as a shop's tills.
"""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sparkfeat.columns.keys import read_keys
from sparkfeat.features.base import Fit
from sparkfeat.features.text import Text
from sparkfeat.vocabulary.memory import ABSENT

MANY_IDS = 100  # A column of so many values is taken for ids.

_NEW_WHERE_EVEN, _NEW_WHERE_UNEVEN = 0.4, 0.9
_LITTLE_CUT = 0.05
_POISSON_ERRORS = 6  # By so many, no count of equally active ids is above the mean.


def holds_ids(fit: Fit, distinct: float) -> bool:
    """Words do not come and go."""
    return distinct >= MANY_IDS and not isinstance(fit.feature, Text)


def most_new(by_chance: float, cut: float, greatest: float, mean: float) -> float:
    """The greatest share of unknown values that is ordinary.

    Args:
        by_chance: The share that a fresh sample of the fitted data would have.
        cut: The share that the fit left out as too rare. The counts that are left then look even, whatever they were.
        greatest: The fit's count of its commonest id.
        mean: Its mean count of an id.
    """
    is_even = cut < _LITTLE_CUT and greatest <= mean + _POISSON_ERRORS * math.sqrt(mean) + 3
    return by_chance + (1 - by_chance) * (_NEW_WHERE_EVEN if is_even else _NEW_WHERE_UNEVEN)


def are_respelled(fit: Fit, texts: Sequence[str]) -> np.ndarray:
    """Whether the fit knows each unknown text in another case, or without its spaces, quotes or leading zeros."""
    owners, spellings = [], []
    for index, text in enumerate(texts):
        bare = text.strip().strip("'\"")
        others = {bare, bare.lower(), bare.upper(), bare.title(), bare.lstrip("0"), bare.removesuffix(".0")} - {text}
        owners += [index] * len(others)
        spellings += [other.encode(errors="replace").decode() for other in others]
    found = np.zeros(len(texts), bool)
    if spellings:
        keys, codes = read_keys(pa.array(spellings), fit.feature.name)
        indices, _ = fit._vocabulary.look_up(keys, "string", any_spelling=False)
        found[np.array(owners)[indices[codes] != ABSENT]] = True
    return found
