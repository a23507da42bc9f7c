"""Text that a reader which guesses types, such as `pd.read_csv`, turns into something that cannot be turned back."""

from collections.abc import Sequence

import numpy as np

from sparkfeat.columns.hashing import murmur3
from sparkfeat.columns.spellings import NULL_TEXTS
from sparkfeat.columns.types import element, family
from sparkfeat.errors import listed
from sparkfeat.features.base import Fit
from sparkfeat.statistics.spellings import NoteSpellings
from sparkfeat.vocabulary import ABSENT, Vocabulary, places_in_steps


def null_text(fit: Fit, column: str) -> str | None:
    """A value of one of the feature's columns that pandas would read as missing."""
    if column in fit.statistics.null_texts:
        return fit.statistics.null_texts[column]
    if fit.statistics.counts is None or fit.statistics.types[0] != "string":
        return None
    if NoteSpellings() in fit.feature.needs():  # The fit looked at the whole texts. The keys may be their tokens.
        return None
    return next((text for text in NULL_TEXTS if text in fit.statistics.count_summary.null_texts), None)


def null_text_message(columns: Sequence[str], text: str) -> str:
    subject = f"Column {columns[0]!r} was" if len(columns) == 1 else f"Columns {listed(columns)} were"
    return (
        f"{subject} fitted with the text {text!r} as a value. pandas reads that text as null, which has "
        f"another id. If it means that a value is missing, fit with null_values=[{text!r}]. Otherwise read the rows "
        f"to serve with keep_default_na=False and na_values=[''], and list {text!r} only for columns of numbers."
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
    if fit.statistics.vocabulary and not fit.is_exact and (pair := _twin_keys(fit.vocabulary)):
        return (
            f"Column {column!r} was fitted with {pair[0]!r} and {pair[1]!r} as two values, {now}, "
            f"which cannot tell them apart. {way_out}"
        )
    return None


def _twin_keys(vocabulary: Vocabulary) -> list[str]:
    """Two keys that are one value once they are typed, or none."""
    respelled, places = vocabulary.respellings(is_typed=True)
    for own in places_in_steps(len(respelled)):
        keys = respelled.take(own)
        hashes = murmur3(keys)
        others = vocabulary.find(keys, hashes)
        others = np.where(others == ABSENT, places[respelled.find(keys, hashes)], others)
        twins = np.flatnonzero(others != places[own])
        if len(twins):
            pair = vocabulary.take(np.array([others[twins[0]], places[own[twins[0]]]]))
            return [key.decode(errors="replace") for key in pair.to_pylist()]
    return []
