"""Other spellings of a key: what pandas, spreadsheets and Spark make of a value when it passes through text.

`plain_keys` is part of the stored format, because a hashed feature hashes what it gives.
"""

import contextlib
import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask
from sparkfeat.columns.hashing import FEW_KEYS
from sparkfeat.columns.keys import KEY_TYPE, decimal_text

# What pandas reads as missing by default, besides the empty text.
NULL_TEXTS = ["NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NULL", "null", "None", "NaN", "nan"]
NULL_TEXTS += ["-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"]

WHOLE = r"(0|-?[1-9]\d*)\.0+"
BOOLEAN = r"True|TRUE|False|FALSE"
TIME = r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(\.\d+)?(?:Z|\+00:00)?"
_UTF8_AS_LATIN1 = r"\xc3[\x82-\xb4]\xc2[\x80-\xbf]"  # Spark reads the folder `city=M%C3%BCnchen` as `MÃ¼nchen`.
_HAS_PLAINER_SPELLING = rf"^(?:{WHOLE}|{BOOLEAN}|{TIME})$|{_UTF8_AS_LATIN1}"

NUMBER = r"^ *[+-]?(\d{1,40}\.?\d{0,400}|\.\d{1,400})([eE][+-]?\d{1,2})? *$"
PLAIN_NUMBER = r"^(0|-?[1-9]\d*|-?(0|[1-9]\d*)\.\d*[1-9])$"

_SEARCH_PLAINER_SPELLING = re.compile(_HAS_PLAINER_SPELLING.replace("$", r"\Z").encode()).search


def may_have_plainer_spelling(key: bytes) -> bool:
    return _SEARCH_PLAINER_SPELLING(key) is not None


def plain_keys(keys: pa.Array) -> pa.Array:
    """Respells `5.0` as `5`, `True` as `true` and a time as its key. Returns `keys` itself if none changes."""
    changing = _matches(keys, _HAS_PLAINER_SPELLING)
    if not changing.any():
        return keys
    plain = pc.replace_substring_regex(keys.filter(pa.array(changing)), rf"^{WHOLE}$", r"\1")
    others = _matches(plain, _HAS_PLAINER_SPELLING)
    if others.any():
        spelled = [_plain_key(key) for key in plain.filter(pa.array(others)).to_pylist()]
        plain = pc.replace_with_mask(plain, pa.array(others), pa.array(spelled, KEY_TYPE))
    return pc.replace_with_mask(keys, pa.array(changing), plain)


def are_numbers(keys: pa.Array) -> np.ndarray:
    """Which keys a reader that guesses types would take for numbers."""
    return _matches(keys, NUMBER)


def lose_spelling_as_numbers(keys: pa.Array) -> np.ndarray:
    """Which keys are numbers such as `007` and `1.50`, whose value has another key."""
    losing = are_numbers(keys)
    losing[losing] = ~_matches(plain_keys(keys.filter(pa.array(losing))), PLAIN_NUMBER)
    return losing


def typed_keys(keys: pa.Array) -> pa.Array:
    """Like `plain_keys`, but also respells each number as the key of its value: `007` as `7`."""
    losing = lose_spelling_as_numbers(keys)
    numbers = keys.filter(pa.array(losing))
    values = pc.replace_substring_regex(numbers, r"^0+(\d+)$", r"\1")  # Ids that are padded with zeros may be many.
    others = ~_matches(values, PLAIN_NUMBER)
    decimals = (Decimal(key.decode()) for key in numbers.filter(pa.array(others)).to_pylist())
    spelled = pa.array([decimal_text(number) if number else "0" for number in decimals], KEY_TYPE)
    values = pc.replace_with_mask(values, pa.array(others), spelled)
    return pc.replace_with_mask(plain_keys(keys), pa.array(losing), values)


def _plain_key(key: bytes) -> bytes:
    """Respells a boolean, a time, or UTF-8 that was misread as Latin-1."""
    text = key.decode("latin-1")
    if re.fullmatch(BOOLEAN, text):
        return key.lower()
    if time := re.fullmatch(TIME, text, re.ASCII):
        day, clock, fraction = time.groups("")
        fraction = fraction.rstrip("0").rstrip(".")
        return f"{day}T{clock}{fraction}".removesuffix("T00:00:00").encode()
    with contextlib.suppress(UnicodeError):
        return key.decode().encode("latin-1").decode().encode()
    return key


def _matches(keys: pa.Array, pattern: str) -> np.ndarray:
    """Which keys match the pattern. A null does not."""
    if len(keys) > FEW_KEYS:
        return as_mask(pc.match_substring_regex(keys, pattern))
    strict = pattern.replace("$", r"\Z").encode()  # Python's `$` also matches before a last line break.
    return np.array([key is not None and bool(re.search(strict, key)) for key in keys.to_pylist()], bool)
