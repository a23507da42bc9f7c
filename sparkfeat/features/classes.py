"""The classes of a label: which one a value is, and how they are shown."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import by_member, null_mask
from sparkfeat.columns.keys import key_value, read_keys
from sparkfeat.columns.numbers import as_float32
from sparkfeat.columns.spellings import are_numbers
from sparkfeat.columns.types import element, family, type_name
from sparkfeat.errors import SparkfeatError, listed
from sparkfeat.features.base import Fit
from sparkfeat.vocabulary import ABSENT, Vocabulary

SHOWN = 5  # Values kept for a binary label: enough to show what is wrong when there are more than two.


def classes_of_label(fit: Fit) -> Vocabulary:
    """The parameters list the classes only where they are not those of the vocabulary, in its order."""
    return _as_vocabulary(*fit.parameters["classes"]) if "classes" in fit.parameters else fit.vocabulary


def in_order(keys: Sequence[bytes], order: Sequence[str]) -> list[bytes]:
    """The keys in the column's own order, if it has one that covers them all."""
    ordered = [text.encode() for text in order if text.encode() in keys]
    return ordered if len(ordered) == len(keys) else list(keys)


def class_numbers(fit: Fit, values: pa.Array, column: str) -> np.ndarray:
    """The number of each value's class. It refuses a null, and a value that is no class."""
    if pa.types.is_union(values.type):  # The spellings that a value meets depend on its own type.
        return by_member(values, lambda member: pa.array(class_numbers(fit, member, column))).to_numpy()
    classes = classes_of_label(fit)
    fitted_type = element(fit.statistics.types[0])
    keys, codes = read_keys(values, column, fitted_type)
    if keys.null_count:
        refuse_missing(column, int(null_mask(keys)[codes].sum()))
    found_type = type_name(values.type)
    places, _ = classes.look_up(keys, found_type, not fit.is_exact)
    if "float32" in (fitted_type, found_type) and (places == ABSENT).any():
        places = np.where(places == ABSENT, _places_as_float32(keys, classes), places)
    numbers = places.take(codes)
    unseen = codes[numbers == ABSENT]
    if len(unseen):
        value = key_value(keys[int(unseen[0])].as_py(), fitted_type)
        raise SparkfeatError(
            f"Label {column!r} holds {value!r}, which is not among the fitted classes "
            f"({show_classes(classes, fitted_type)}). Filter such rows out, or fit on data that has it."
            + (" If it is an amount, use task='regression'." if family(element(fitted_type)) == "number" else "")
        )
    return numbers


def refuse_missing(column: str, count: int) -> None:
    if count:
        raise SparkfeatError(
            f"Label {column!r} has {count:,} null or non-finite value{'s' if count > 1 else ''}. "
            "Filter those rows out, or drop the column to encode without labels."
        )


def show_classes(classes: Vocabulary, fitted_type: str) -> str:
    shown = listed(classes.values(np.arange(min(len(classes), SHOWN)), element(fitted_type)))
    return shown + (", ..." if len(classes) > SHOWN else "")


@functools.lru_cache(maxsize=32)
def _as_vocabulary(*classes: str) -> Vocabulary:
    return Vocabulary(pa.array(classes), len(classes))


def _places_as_float32(keys: pa.Array, classes: Vocabulary) -> np.ndarray:
    """For each key, the one class that float32 cannot tell from it, or ABSENT. So 0.7 meets 0.699999988."""
    same = _fractions(keys)[:, None] == _fractions(classes.keys)
    return np.where(same.sum(axis=1) == 1, same.argmax(axis=1), ABSENT)


def _fractions(keys: pa.Array) -> np.ndarray:
    """NaN for what is no number, and for a whole number, whose key is exact in any type."""
    numbers = np.full(len(keys), np.nan)
    is_number = are_numbers(keys)
    numbers[is_number] = [float(key) for key in keys.filter(pa.array(is_number)).to_pylist()]
    return as_float32(np.where(numbers % 1 == 0, np.nan, numbers))
