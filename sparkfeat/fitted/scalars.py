"""Encodes one Python value in plain Python, where the set-up of work on arrays would cost a hundred times the work.

Each encoder takes only the ordinary values. For any other it gives None, and the kind's own `encode` is asked.
"""

import bisect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sparkfeat.columns.hashing import hash_one
from sparkfeat.columns.numbers import FLOAT32_MAX
from sparkfeat.columns.spellings import may_have_plainer_spelling
from sparkfeat.columns.types import family
from sparkfeat.columns.unicode import compose
from sparkfeat.features.recipes import NORMAL_SCORES, NORMAL_SHARES, Bin, LookUp, Scale
from sparkfeat.vocabulary import ABSENT, FIRST_UNKNOWN_ID, NULL_ID

IdEncoder = Callable[[Any], int | None]
NumberEncoder = Callable[[Any], tuple[float, ...] | None]

_REMEMBERED_IDS = 4096  # For each feature. A dict of a whole vocabulary would take six times its memory.
_REMEMBERED_LENGTH = 128
_EXACT_INTEGERS = 2**53


def key_encoder(recipe: LookUp, fitted_type: str) -> IdEncoder:
    """It takes None, and values of the Python type that the fitted column would give."""
    own_type: Any = {"text": str, "number": int, "bool": bool}.get(family(fitted_type) or "")
    remembered: dict[Any, int] = {}

    def encode(value: Any) -> int | None:
        if type(value) is not own_type:
            return NULL_ID if value is None else None
        id_ = remembered.get(value)
        if id_ is None:
            key = _key_of(compose(value) if recipe.composes and own_type is str else value)
            if key is None:
                return None
            id_ = _id_of(key, recipe, is_typed=own_type is not str)
            if len(remembered) >= _REMEMBERED_IDS:
                remembered.clear()
            if id_ is not None and len(key) <= _REMEMBERED_LENGTH:
                remembered[value] = id_
        return id_

    return encode


def bin_encoder(recipe: Bin) -> IdEncoder:
    edges = recipe.edges.tolist()

    def encode(value: Any) -> int | None:
        number = _number_of(value, recipe.rounds_to_float32)
        if number is None:
            return None
        return NULL_ID if math.isnan(number) else FIRST_UNKNOWN_ID + bisect.bisect_right(edges, number)

    return encode


def number_encoder(recipe: Scale) -> NumberEncoder:
    """For a column of single numbers. It gives the scaled number, and the flag if there is one."""
    (fill,), (centre,), (spread,) = recipe.fill, recipe.centre, recipe.spread
    low, high = recipe.clip or (None, None)
    knots = np.array(recipe.knots[0]) if recipe.knots else None

    def encode(value: Any) -> tuple[float, ...] | None:
        number = _number_of(value, recipe.rounds_to_float32)
        if number is None:
            return None
        is_missing = not math.isfinite(number)
        if is_missing:
            number = fill
        else:
            if low is not None and number < low:
                number = low
            if high is not None and number > high:
                number = high
            if recipe.log:  # NumPy's logarithm, since that of `math` can differ in the last digit.
                number = math.copysign(np.log1p(abs(number)), number)
        number = (number - centre) / spread
        if knots is not None:
            number = float(np.interp(np.interp(number, *knots), NORMAL_SHARES, NORMAL_SCORES))
        if abs(number) > FLOAT32_MAX:
            return None
        return (number, float(is_missing)) if recipe.missing_flag else (number,)

    return encode


def _key_of(value: str | int) -> bytes | None:
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeError:
            return None
    return str(value).lower().encode() if -(2**63) <= value < 2**63 else None


def _id_of(key: bytes, recipe: LookUp, is_typed: bool) -> int | None:
    """As `Vocabulary.look_up`, but for an unknown key that would be respelled."""
    hash_ = hash_one(key)
    place = recipe.vocabulary.find_one(key, hash_)
    if place == ABSENT and not recipe.is_exact:
        if may_have_plainer_spelling(key):
            return None
        respelled, places = recipe.vocabulary.respellings(is_typed)
        if len(places) and (found := respelled.find_one(key, hash_)) != ABSENT:
            place = int(places[found])
    return FIRST_UNKNOWN_ID + (hash_ % recipe.buckets if place == ABSENT else recipe.buckets + place)


def _number_of(value: Any, rounds_to_float32: bool) -> float | None:
    """NaN for null."""
    if type(value) is float:
        number = value
    elif value is None:
        return math.nan
    elif isinstance(value, float) or (isinstance(value, int) and abs(value) <= _EXACT_INTEGERS):
        number = float(value)
    else:
        return None
    if not rounds_to_float32:
        return number
    return None if abs(number) > FLOAT32_MAX else float(np.float32(number))
