"""The key of a categorical value: the bytes by which it is counted, looked up and hashed.

Each type's key text is part of the stored format. `1`, `1.0` and `"1"` all have the key `1`.
"""

import datetime
from collections.abc import Callable
from decimal import Context, Decimal
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import by_member
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.times import other_zone
from sparkfeat.columns.types import family, stem, type_name
from sparkfeat.errors import SparkfeatError

KEY_TYPE = pa.large_binary()

_TO_KEYS = partial(pc.get_function("cast").call, options=pc.CastOptions(KEY_TYPE))  # Half the cost of a call to cast.
PARSERS: dict[str, Callable[[str], Any]] = {
    "int": int,
    "uint": int,
    "float": float,
    "decimal": Decimal,
    "bool": {"true": True, "false": False}.__getitem__,
    "date": datetime.date.fromisoformat,
    "timestamp": lambda text: datetime.datetime.fromisoformat(text).replace(tzinfo=datetime.UTC),
    "timestamp_ntz": datetime.datetime.fromisoformat,
}


def require_key_type(column: str, name: str) -> None:
    """Refuses a type that is not a single value, such as a list."""
    if family(name) is None:
        raise SparkfeatError(
            f"Column {column!r} must hold one value a row (text, a number, a boolean or a date), "
            f"but holds {name}. Select one value from it, or for a list declare a Sequence."
        )


def require_matching_type(column: str, name: str, fitted_type: str) -> None:
    """Refuses a type whose keys cannot match those of the fitted type. Text and null match every type."""
    require_matching_zone(column, name, fitted_type)
    if len({family(name), family(fitted_type)} - {"text", "null"}) > 1:
        raise SparkfeatError(
            f"Column {column!r} was fitted as {fitted_type}, but now holds {name}, so no value would match. "
            "Cast it to the fitted type."
        )


def require_matching_zone(column: str, name: str, fitted_type: str) -> None:
    if {name, fitted_type} == {"timestamp", "timestamp_ntz"}:
        raise other_zone(column, fitted_type == "timestamp")


def refuse_fractions(values: pa.Array, column: str) -> None:
    """Refuses floats that are not whole, because a fraction's key depends on the width of its float."""
    value_type = getattr(values.type, "value_type", values.type)
    if not pa.types.is_floating(value_type):
        return
    numbers = read_numbers(values, column)
    not_whole = numbers[np.isinf(numbers) | (np.floor(numbers) < numbers)]
    if len(not_whole):
        raise SparkfeatError(
            f"Column {column!r} is read as categories, but holds {not_whole[0]}, which is not a whole number. "
            "Declare it Numeric, or Bucketized to put it in buckets."
        )


def read_keys(values: pa.Array, column: str, fitted_type: str = "null") -> tuple[pa.Array, np.ndarray]:
    """Returns `keys` and `codes` [rows], where row i has the key `keys[codes[i]]`.

    Rows share entries of `keys`, so that the work on a key is done about once. Null and NaN have a null key.
    """
    if pa.types.is_union(values.type):
        values = by_member(values, lambda member: _key_text(member, column, fitted_type))
    if pa.types.is_dictionary(values.type):
        # A dictionary may hold values that no row uses. Only text is sure to raise nothing for those.
        is_text = family(type_name(values.type)) == "text"
        if not is_text or len(values.dictionary) > len(values):
            values = values.dictionary_decode()
    if values.null_count == len(values):
        return pa.nulls(1, KEY_TYPE), np.zeros(len(values), np.int32)
    if len(values) == 1 and not pa.types.is_dictionary(values.type):
        return _key_text(values, column, fitted_type), np.zeros(1, np.int32)
    require_key_type(column, type_name(values.type))
    encoded = values.dictionary_encode()
    keys = _key_text(encoded.dictionary, column, fitted_type)
    codes = encoded.indices
    if codes.null_count:
        codes = codes.cast(pa.int32()).fill_null(len(keys))
        keys = pa.concat_arrays([keys, pa.nulls(1, KEY_TYPE)])
    return keys, codes.to_numpy()


def key_value(key: bytes, fitted_type: str) -> Any:
    """Turns a key back into a value of the fitted type, or into text if it is not the key of such a value."""
    if fitted_type == "binary":
        return key
    text = key.decode(errors="backslashreplace")
    try:
        parse = PARSERS.get(stem(fitted_type), str)
        value = parse(text)
        if isinstance(value, Decimal):
            places = int(fitted_type.rpartition(",")[2].rstrip(")"))
            return value.quantize(Decimal(1).scaleb(-places), context=Context(prec=80))
        if type(value) is int and str(value) != text:  # `007` is not the key of 7.
            return text
        return value
    except (ValueError, KeyError, ArithmeticError):
        return text


def _key_text(values: pa.Array, column: str, fitted_type: str) -> pa.Array:
    """Returns the key of each value."""
    name = type_name(values.type)
    require_key_type(column, name)
    require_matching_type(column, name, fitted_type)
    if family(name) in ("text", "null"):
        return _TO_KEYS([values])
    if family(name) == "time":
        text = _time_text(values)
    elif stem(name) == "float":
        text = _float_text(values, column)
    elif stem(name) == "decimal" and values.type.scale != 0:
        decimals = values.to_pylist()
        text = pa.array([None if value is None else decimal_text(value) for value in decimals], pa.string())
    else:
        text = values.cast(pa.string())
    return _TO_KEYS([text])


def _float_text(values: pa.Array, column: str) -> pa.Array:
    """Spells whole floats as integers and others as plain decimals. NaN becomes null."""
    numbers = values.to_numpy(zero_copy_only=False)
    exact_below = 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    magnitudes = np.abs(numbers)
    inexact = (magnitudes >= exact_below) & (magnitudes <= 2.0**64)
    if inexact.any():
        raise SparkfeatError(
            f"Column {column!r} holds {numbers[inexact][0]:.0f} as {numbers.dtype}, which cannot tell ids "
            "that large apart, so digits may be lost. Store the ids as text. (pandas and Petastorm turn "
            "integers into float64 when one is null.)"
        )
    is_whole = (magnitudes < exact_below) & (numbers == np.floor(numbers))
    text = pa.array(np.where(is_whole, numbers, 0).astype(np.int64), mask=~is_whole).cast(pa.string())
    is_decimal = ~is_whole & ~np.isnan(numbers)
    if not is_decimal.any():
        return text
    spelled = [decimal_text(Decimal(repr(number))) for number in numbers[is_decimal].tolist()]
    return pc.replace_with_mask(text, pa.array(is_decimal), pa.array(spelled))


def decimal_text(value: Decimal) -> str:
    """Spells a decimal with no exponent, and no trailing zeros after the point."""
    text = f"{value:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _time_text(values: pa.Array) -> pa.Array:
    """Spells times as ISO 8601 in UTC without trailing zeros, so that midnight has the key of its date."""
    if pa.types.is_timestamp(values.type):
        values = values.cast(pa.timestamp(values.type.unit))
    instants = values.to_numpy(zero_copy_only=False)
    text = pa.array(np.datetime_as_string(instants).tolist(), pa.string(), mask=np.isnat(instants))
    text = pc.replace_substring_regex(text, r"(\.\d*[1-9])0+$", r"\1")
    return pc.replace_substring_regex(text, r"(T00:00:00)?\.0+$|T00:00:00$", "")
