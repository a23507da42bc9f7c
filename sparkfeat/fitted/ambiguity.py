"""Text that a reader which guesses types, such as `pd.read_csv`, turns into something that cannot be turned back."""

import pyarrow as pa

from sparkfeat.columns.hashing import murmur3
from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.columns.types import element, family
from sparkfeat.features.base import Fit
from sparkfeat.vocabulary import ABSENT, Vocabulary

# What pandas reads as missing by default, besides the empty text.
_NULL_TEXTS = ["NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NULL", "null", "None", "NaN", "nan"]
_NULL_TEXTS += ["-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"]


def null_text(fit: Fit) -> str | None:
    """A value of the feature's column that pandas would read as missing."""
    counts = fit.statistics.counts
    if counts is None or fit.statistics.types[0] != "string":
        return None
    keys = pa.array(_NULL_TEXTS, KEY_TYPE)
    places = fit.vocabulary.find(keys, murmur3(keys))
    found = (text for text, place in zip(_NULL_TEXTS, places, strict=True) if place != ABSENT and counts[place])
    return next(found, None)


def null_text_message(column: str, text: str) -> str:
    return (
        f"Column {column!r} was fitted with the text {text!r} as a value. pandas reads that text as null, which has "
        f"another id. If it means that a value is missing, fit with null_values=[{text!r}]. Otherwise read the rows "
        "to serve with keep_default_na=False and na_values=['']."
    )


def lost_spelling(fit: Fit, column: str, found_type: str) -> str | None:
    """A message if the column was text in the fit, and its type now cannot say which text a value was."""
    fitted_type = fit.statistics.types[fit.feature.columns.index(column)]
    if element(fitted_type) != "string" or family(element(found_type)) not in ("number", "bool"):
        return None
    now = f"but now holds {found_type}"
    way_out = f"Read it as text, as with dtype={{{column!r}: str}}."
    if spelled := fit.statistics.spelled_numbers.get(column):
        return f"Column {column!r} was hashed as text such as {spelled!r}, {now}, which hashes differently. {way_out}"
    if fit.statistics.vocabulary and not fit.is_exact and (pair := _one_value(fit.vocabulary)):
        return (
            f"Column {column!r} was fitted with {pair[0]!r} and {pair[1]!r} as two values, {now}, "
            f"which cannot tell them apart. {way_out}"
        )
    return None


def _one_value(vocabulary: Vocabulary) -> list[str]:
    """Two keys that are one value once they are typed, or none."""
    respelled, places = vocabulary.respellings(is_typed=True)
    hashes = murmur3(respelled.keys)
    others = vocabulary.find(respelled.keys, hashes)
    is_absent = others == ABSENT
    others[is_absent] = places[respelled.find(respelled.keys, hashes)][is_absent]
    for twin in (others != places).nonzero()[0][:1]:
        return [vocabulary.keys[int(place)].as_py().decode(errors="replace") for place in (others[twin], places[twin])]
    return []
