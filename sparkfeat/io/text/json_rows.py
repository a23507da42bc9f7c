"""The objects of one JSON file as typed columns."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.text.evidence import Evidence
from sparkfeat.io.text.json_types import common_fields, fields_of, to_array
from sparkfeat.io.text.pieces import Piece, text_blocks

_BATCH_ROWS = 50_000
_QUOTED_NUMBERS = ("NaN", "Infinity", "+Infinity", "-Infinity")  # Spark writes them so.
_STRING = re.compile(r"""["](?:[^"\\]|\\.)*"|'((?:[^'\\]|\\.)*)[']""")

Object = dict[str, Any]


@dataclass(frozen=True)
class JsonRows:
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
            fields = list(pa.schema(common_fields([*fields, *pa.schema(fields_of(objects))])))
        return pa.schema(fields)

    def read(self, piece: Piece, evidence: Evidence, tail: object = None) -> Iterator[pa.RecordBatch]:
        for objects in self._objects(piece, evidence):
            columns = []
            for column in self.schema:
                values = [fields.get(self.keys[column.name]) for fields in objects]
                if column.name in self.arrays:
                    values = [None if value == [] else value for value in values]
                try:
                    columns.append(to_array(values, column.type))
                except (ValueError, TypeError, AttributeError, OverflowError) as error:
                    raise SparkfeatError(
                        f"{evidence.file}: column {column.name!r} cannot be read as {column.type} ({error}). "
                        "If the file has changed, read it again."
                    ) from None
            yield pa.record_batch(columns, schema=self.schema)

    def _objects(self, piece: Piece, evidence: Evidence) -> Iterator[list[Object]]:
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

    def _unquote_numbers(self, fields: Object) -> None:
        for key, value in fields.items():
            if type(value) is list and key.casefold() in self.number_lists:
                fields[key] = _with_numbers(value)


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
    if type(value) is list:
        return list(map(_with_numbers, value))
    return float(value) if value in _QUOTED_NUMBERS else value
