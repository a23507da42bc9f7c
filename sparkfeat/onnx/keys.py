"""The recipes that look keys up or hash them: categories, crosses, and the groups of a target encoding.

A key is text, as in `columns.keys`. A vocabulary becomes a `LabelEncoder` node from each key, and from its other
spellings, to its index. Hashes come from onnxruntime's `MurmurHash3`.
"""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.columns.types import family
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.folds import NULL_HASH, NUMBER_SCALE, PRIME, mix
from sparkfeat.features.recipes import HashTogether, LookUp, LookUpGroup
from sparkfeat.onnx.builder import DOUBLE, FLOAT, INT64, STRING, Value
from sparkfeat.onnx.inputs import (
    GARBLED,
    MAX_CROSSED_BYTES,
    Column,
    Inputs,
    byte_length,
    hashed,
    is_too_long,
    matches,
    plain,
    typed,
)
from sparkfeat.onnx.times import utc_seconds
from sparkfeat.statistics.keys import MAX_KEYS
from sparkfeat.vocabulary.memory import ABSENT, FIRST_UNKNOWN_ID, NULL_ID, Vocabulary

_NULL_PART = "\\N"  # In a group's key.
_PART = re.compile(r"((?:[^\\|]|\\.)*)\|", re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


def look_up(recipe: LookUp, column: Column) -> Value:
    keys = column.keys
    spelled = keys if recipe.is_exact or not column.is_text else plain(keys)
    indices = _indices(recipe.vocabulary, column, keys, spelled, recipe.is_exact)
    is_unknown = indices.equals(ABSENT)
    unknown: Value | int = FIRST_UNKNOWN_ID
    if recipe.buckets > 1:
        unknown = hashed(spelled) % recipe.buckets + FIRST_UNKNOWN_ID
        if spelled is not keys:
            _refuse_garbled(is_unknown.where(keys, ""), column)
    return column.is_null.where(NULL_ID, is_unknown.where(unknown, indices + (FIRST_UNKNOWN_ID + recipe.buckets)))


def hash_together(recipe: HashTogether, columns: Sequence[Column]) -> Value:
    parts = []
    for column in columns:
        keys = column.keys if recipe.is_exact else _plain_keys(column)
        message = f"Column {column.name!r} is crossed, and has a value of over {MAX_CROSSED_BYTES:,} bytes"
        keys.graph.refuse(is_too_long(keys), f"{message}. Cross a hash of it")
        lengths = keys.graph.shared("length", byte_length, keys, INT64)
        parts.append(column.is_null.where("-", lengths.cast(STRING) + ":" + keys))
    return hashed(sum(parts[1:], parts[0])) % recipe.buckets + FIRST_UNKNOWN_ID


def look_up_group(recipe: LookUpGroup, columns: Sequence[Column], folds: Value | int) -> Value:
    """float32 [n, outputs]."""
    group_count, fold_count, outputs = recipe.table.shape
    indices = _group_of_one(recipe.groups, columns[0]) if len(columns) == 1 else _group_of_many(recipe.groups, columns)
    return (indices % group_count * fold_count + folds).look_up(recipe.table.reshape(-1, outputs))


def folds_of(recipe: LookUpGroup, inputs: Inputs) -> Value | int:
    """Each row's column of the table, as in `columns.folds`. Group statistics have only one."""
    all_folds = recipe.table.shape[1] - 1
    if recipe.fold_by:
        column = inputs.column(recipe.fold_by)
        return column.is_null.where(all_folds, _key_hashes(column) % all_folds)
    if not recipe.fold_inputs:
        return 0
    state: Value | int = 0
    for name, reading in recipe.fold_inputs:
        hashes = _input_hashes(inputs, name, reading)  # It declares the column, even if it is a constant.
        state = mix(state, recipe.constants.get(name, hashes))
    return state % all_folds


def _input_hashes(inputs: Inputs, name: str, reading: str) -> Value:
    if reading != "number":
        column = inputs.column(name)
        hashes = _key_hashes(column) if reading == "key" else utc_seconds(column)
        return column.is_null.where(NULL_HASH, hashes % PRIME)
    numbers = inputs.matrix(name).cast(FLOAT).cast(DOUBLE)
    is_finite = numbers.apply("Abs") < np.inf
    scaled = is_finite.where(numbers, 0) * NUMBER_SCALE
    whole = scaled.apply("Mod", float(PRIME), fmod=1).apply("Floor")  # Their sum is exact in float64.
    has_number = is_finite.cast(DOUBLE).apply("ReduceSum", [1], keepdims=0) > 0
    return has_number.where(whole.apply("ReduceSum", [1], keepdims=0).cast(INT64) % PRIME, NULL_HASH)


def _key_hashes(column: Column) -> Value:
    keys = column.keys
    if column.is_text:
        _refuse_garbled(keys, column)
        keys = typed(keys, column.name)
    return hashed(keys)


def _indices(vocabulary: Vocabulary, column: Column, keys: Value, spelled: Value, is_exact: bool) -> Value:
    """The index of each key, or else that of its plain spelling, or ABSENT."""
    is_typed = family(column.fitted_type) in ("number", "bool", "time") and not column.is_text

    def find(wanted: Value) -> Value:
        return _mapped(wanted, _spellings(vocabulary, is_typed, is_exact))

    graph, shared_key = keys.graph, (id(vocabulary), is_typed, is_exact)
    indices = graph.shared(shared_key, find, keys, INT64)
    if spelled is keys:
        return indices
    return indices.equals(ABSENT).where(graph.shared(shared_key, find, spelled, INT64), indices)


def _spellings(vocabulary: Vocabulary, is_typed: bool, is_exact: bool) -> dict[str, int]:
    """The index of each key, and of each other text for which `look_up` finds one but `plain` would not."""
    if len(vocabulary) > MAX_KEYS:
        raise SparkfeatError(
            f"A graph of raw values may hold a vocabulary of {MAX_KEYS:,} values, but one has {len(vocabulary):,}. "
            "Export with raw=False, and give the graph the result of encode."
        )
    indices = dict(zip(vocabulary.keys.to_pylist(), itertools.count(), strict=False))
    indices.pop(None, None)  # The key at a free index.
    if not is_exact:
        others = vocabulary.respellings(is_typed).keys.keys.to_pylist()
        others += [key.decode("latin-1").encode() for key in [*indices, *others] if not key.isascii()]  # Garbled.
        found, _ = vocabulary.look_up(pa.array(others, KEY_TYPE), "int64" if is_typed else "string", True)
        indices |= {key: index for key, index in zip(others, found.tolist(), strict=True) if index != ABSENT}
    return {key.decode(errors="backslashreplace"): index for key, index in indices.items()}


def _mapped(keys: Value, indices: Mapping[str, int]) -> Value:
    if not indices:
        return keys.graph.filled([keys.size()], ABSENT)
    table = {"keys_strings": list(indices), "values_int64s": list(indices.values()), "default_int64": ABSENT}
    return keys.apply("LabelEncoder", gives=INT64, domain="ai.onnx.ml", **table)


def _group_of_one(groups: Vocabulary, column: Column) -> Value:
    """The graph cannot escape a backslash, so the groups' keys are unescaped."""
    spellings = _spellings(groups, is_typed=not column.is_text, is_exact=False)
    null_index = spellings.pop(_NULL_PART, ABSENT)
    table = {_ESCAPE.sub(r"\1", key): index for key, index in spellings.items()}
    graph, keys = column.values.graph, column.keys
    indices = graph.shared(id(groups), lambda wanted: _mapped(wanted, table), keys, INT64)
    if column.is_text:
        plain_indices = graph.shared(id(groups), lambda wanted: _mapped(wanted, table), plain(keys), INT64)
        indices = indices.equals(ABSENT).where(plain_indices, indices)
    return column.is_null.where(null_index, indices)


def _group_of_many(groups: Vocabulary, columns: Sequence[Column]) -> Value:
    """The parts are joined by a character that no group has, so a value with it is rightly unknown."""
    stored = [key.decode(errors="backslashreplace") for key in groups.keys.to_pylist()]
    letters = set(itertools.chain("=", *stored))
    separator = next(chr(code) for code in itertools.count(1) if chr(code) not in letters)
    table = {}
    for index, key in enumerate(stored):
        stored_parts = _PART.findall(f"{key}|")
        unescaped = ["" if part == _NULL_PART else "=" + _ESCAPE.sub(r"\1", part) for part in stored_parts]
        table[separator.join(unescaped)] = index
    joined, *parts = [column.is_null.where("", "=" + _plain_keys(column)) for column in columns]
    for part in parts:
        joined = joined + separator + part
    return _mapped(joined, table)


def _plain_keys(column: Column) -> Value:
    keys = column.keys
    if not column.is_text:
        return keys
    _refuse_garbled(keys, column)
    return plain(keys)


def _refuse_garbled(keys: Value, column: Column) -> None:
    message = f"Column {column.name!r} holds UTF-8 that was read as Latin-1. Mend its encoding"
    keys.graph.refuse(matches(keys, GARBLED), message)
