"""Reads the objects of a JSON file as typed columns. The file has one on each line, or is one array of them.

It takes two passes. The first infers each key's type, and `common_fields` merges the types of all pieces. The second
converts the values. A key with numbers in some rows and text in others is text, where pyarrow's reader would fail.
"""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.sources.text.chunks import Evidence, Piece, text_blocks

_BATCH_ROWS = 50_000
_LONG_INTEGER = pa.decimal128(38, 0)
_NUMBERS = [pa.int64(), _LONG_INTEGER, pa.float64()]  # Each holds the ones before it.
_QUOTED_NUMBERS = ("NaN", "Infinity", "+Infinity", "-Infinity")
_STRING = re.compile(r"""["](?:[^"\\]|\\.)*"|'((?:[^'\\]|\\.)*)[']""")

_Object = dict[str, Any]


@dataclass(frozen=True)
class JsonRows:
    """Reads one file. `infer` needs no schema, and `read` has the one that all the files' inferred types give."""

    encoding: str
    is_array: bool  # Otherwise the file has an object on each line.
    number_lists: Collection[str] = ()  # The columns whose lists must hold numbers.
    arrays: Collection[str] = ()  # The columns whose lists have one length, so that an empty list is a missing value.
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    keys: Mapping[str, str] = field(default_factory=dict)  # The name in the file of each column of the schema.

    def infer(self, piece: Piece, file: str) -> pa.Schema:
        """The type of each key, by its name in the file."""
        fields: list[pa.Field] = []
        for objects in self._objects(piece, Evidence(file)):
            fields = list(pa.schema(common_fields([*fields, *pa.schema(_fields_of(objects))])))
        return pa.schema(fields)

    def read(self, piece: Piece, evidence: Evidence, tail: object = None) -> Iterator[pa.RecordBatch]:
        for objects in self._objects(piece, evidence):
            columns = []
            for column in self.schema:
                values = [fields.get(self.keys[column.name]) for fields in objects]
                if column.name in self.arrays:
                    values = [None if value == [] else value for value in values]
                try:
                    columns.append(_to_array(values, column.type))
                except (ValueError, TypeError, AttributeError, OverflowError) as error:
                    raise SparkfeatError(
                        f"{evidence.file}: column {column.name!r} cannot be read as {column.type} ({error}). "
                        "If the file has changed, read it again."
                    ) from None
            yield pa.record_batch(columns, schema=self.schema)

    def _objects(self, piece: Piece, evidence: Evidence) -> Iterator[list[_Object]]:
        blocks = text_blocks(piece, self.encoding, evidence.file)
        for values in self._in_array("".join(blocks), evidence) if self.is_array else self._on_lines(blocks, evidence):
            objects = [value for value in values if type(value) is dict]
            if len(objects) < len(values):
                odd = next(value for value in values if type(value) is not dict)
                evidence.note(("malformed",), odd, len(values) - len(objects))
            for fields in objects if self.number_lists else ():
                self._unquote_numbers(fields)
            yield objects

    def _on_lines(self, blocks: Iterator[str], evidence: Evidence) -> Iterator[list[Any]]:
        """A line that does not parse is given as its text."""
        for block in blocks:
            values = []
            for line in filter(str.strip, block.split("\n")):
                try:
                    values.append(_parse(line))
                except ValueError as error:
                    if "Extra data" in str(error) and re.search(r"\}\s*,?\s*\{", line):
                        raise SparkfeatError(
                            f"{evidence.file} has several objects on one line: {line[:200]!r}. Give each its own line."
                        ) from None
                    values.append(line)
            yield values

    def _in_array(self, text: str, evidence: Evidence) -> Iterator[list[Any]]:
        try:
            values = _parse(text)
        except ValueError as error:
            raise SparkfeatError(
                f"{evidence.file} must hold one JSON array, or else one object a line, but does not parse as JSON "
                f"({error}). Mend it."
            ) from None
        for start in range(0, len(values), _BATCH_ROWS):
            yield values[start : start + _BATCH_ROWS]

    def _unquote_numbers(self, fields: _Object) -> None:
        for key, value in fields.items():
            if type(value) is list and key.casefold() in self.number_lists:
                fields[key] = _with_numbers(value)


def common_fields(fields: Iterable[pa.Field]) -> dict[str, pa.DataType]:
    types: dict[str, pa.DataType] = {}
    for member in fields:
        types[member.name] = _common_type(types.get(member.name, pa.null()), member.type)
    return dict(sorted(types.items()))


def fill_null_types(type_: pa.DataType, default: pa.DataType) -> pa.DataType:
    """The type with `default` wherever no value showed one."""
    if pa.types.is_list(type_):
        return pa.list_(fill_null_types(type_.value_type, default))
    if pa.types.is_struct(type_) and type_.num_fields:
        return pa.struct({field.name: fill_null_types(field.type, default) for field in type_})
    if pa.types.is_struct(type_):
        return pa.string()
    return default if pa.types.is_null(type_) else type_


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        with contextlib.suppress(ValueError):  # Spark also takes text in single quotes.
            return json.loads(_STRING.sub(_in_double_quotes, text))
        raise error from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _in_double_quotes(string: re.Match[str]) -> str:
    if string[1] is None:
        return string[0]
    return '"' + re.sub(r'(?<!\\)"', r'\\"', string[1].replace("\\'", "'")) + '"'


def _with_numbers(value: Any) -> Any:
    """Spark writes the numbers that JSON lacks in quotes."""
    if type(value) is list:
        return list(map(_with_numbers, value))
    return float(value) if value in _QUOTED_NUMBERS else value


def _fields_of(objects: Sequence[dict[str, Any]]) -> dict[str, pa.DataType]:
    names = sorted(set(itertools.chain.from_iterable(objects)))
    return {name: _type_of([fields.get(name) for fields in objects]) for name in names}


def _type_of(values: Sequence[Any]) -> pa.DataType:
    """As Spark would infer it. A bare NaN has no type, so that it does not make doubles of integer ids."""
    present = [value for value in values if value is not None and value == value]
    classes = set(map(type, present))
    if not classes:
        return pa.null()
    if classes == {bool}:
        return pa.bool_()
    if classes == {int}:
        size = max(max(present), ~min(present))
        return pa.int64() if size < 2**63 else _LONG_INTEGER if size < 10**38 else pa.float64()
    if classes <= {int, float}:
        return pa.float64()
    if classes == {list}:
        return pa.list_(_type_of(list(itertools.chain.from_iterable(present))))
    if classes == {dict}:
        return pa.struct(_fields_of(present))
    return pa.string()


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Text holds whatever nothing else can."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if first in _NUMBERS and second in _NUMBERS:
        return max(first, second, key=_NUMBERS.index)
    if pa.types.is_list(first) and pa.types.is_list(second):
        return pa.list_(_common_type(first.value_type, second.value_type))
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        return pa.struct(common_fields([*first, *second]))
    return pa.string()


def _to_array(values: Sequence[Any], type_: pa.DataType) -> pa.Array:
    if pa.types.is_float64(type_):
        return pa.array([value if value is None else _as_float(value) for value in values], type_)
    values = [value if value == value else None for value in values]
    if pa.types.is_string(type_):
        return pa.array([value if value is None or type(value) is str else _as_text(value) for value in values], type_)
    if not pa.types.is_nested(type_):
        return pa.array(values, type_)
    is_null = pa.array([value is None for value in values], pa.bool_())
    if pa.types.is_struct(type_):
        objects = [value or {} for value in values]
        children = [_to_array([fields.get(field.name) for fields in objects], field.type) for field in type_]
        return pa.StructArray.from_arrays(children, fields=list(type_), mask=is_null)
    lists = [value or [] for value in values]
    offsets = pa.array(np.cumsum([0, *map(len, lists)]), pa.int32())
    elements = _to_array(list(itertools.chain.from_iterable(lists)), type_.value_type)
    return pa.ListArray.from_arrays(offsets, elements, mask=is_null)


def _as_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
