"""Works out how each of a table's text files is laid out, and refuses files that lack a needed column."""

import base64
import codecs
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import pyarrow as pa

from sparkfeat.columns.fields import holds, schema_names
from sparkfeat.errors import SparkfeatError, listed, require_columns
from sparkfeat.io.paths import Location
from sparkfeat.io.text.csv_rows import CsvRows
from sparkfeat.io.text.dialect import Dialect, find_dialect, match_names, require_names
from sparkfeat.io.text.headers import find_later_dialect, header_is_data, named_columns
from sparkfeat.io.text.heads import read_head
from sparkfeat.io.text.json_rows import JsonRows
from sparkfeat.io.text.json_types import common_fields, without_nulls
from sparkfeat.io.text.options import TextOptions
from sparkfeat.io.text.pieces import Fetcher, Piece
from sparkfeat.io.text.stored import StoredReading

_REQUESTS = 8


@dataclass(frozen=True)
class Needs:
    """What the reader of a table wants from it."""

    types: Mapping[str, str]  # "text", "number" or "time", for every column that is known to be of use.
    required: Sequence[str] = ()
    keys: Sequence[str] = ()  # The columns to read in one spelling.
    sequences: Sequence[str] = ()  # The columns that must hold lists.
    number_lists: Sequence[str] = ()  # Those whose lists must hold numbers.
    arrays: Sequence[str] = ()  # Those that may hold arrays of one length.
    fitted_as: Mapping[str, str] = field(default_factory=dict)  # "number" or "bool", for keys that were fitted so.
    sql: str = ""  # The query that will run on the result.


def csv_files(
    files: Sequence[Location], partitions: list[str], needs: Needs, options: TextOptions, fit: StoredReading | None
) -> list[CsvRows | None]:
    """None stands for a file with nothing in it."""

    def dialect_of(file: Location) -> Dialect | None:
        if fit is None:
            return find_dialect(file, needs.types, options)
        return find_later_dialect(file, needs.types, options, fit.text_options, needs.sql)

    with ThreadPoolExecutor(_REQUESTS) as pool:
        dialects = list(pool.map(dialect_of, files))
    examples = {dialect: file for dialect, file in zip(dialects, files, strict=True) if dialect}
    needed = {*needs.required, *(name for dialect in examples for name in dialect.names)} - set(partitions)
    for dialect, file in examples.items():
        require_names([name for name in needs.types if name in needed], dialect.names, file)
        _require_header(dialect, file, needs)
    return [CsvRows(dialect, _options_for(dialect, options, fit)) if dialect else None for dialect in dialects]


def json_files(
    root: Location,
    files: Sequence[Location],
    partitions: list[str],
    needs: Needs,
    options: TextOptions,
    fetcher: Fetcher,
) -> list[JsonRows | None]:
    """It reads all the files once, to find their types."""
    with ThreadPoolExecutor(_REQUESTS) as pool:
        layouts = list(pool.map(lambda file: _json_layout(file, needs, options), files))
    if any(layout.is_array for layout in layouts):
        fetcher.keep_whole(any(layout.encoding.startswith("utf-16") for layout in layouts))
    names = list(map(str, files))

    def infer(piece: Piece) -> str:
        schema = layouts[piece.file].infer(piece, names[piece.file])
        return base64.b64encode(schema.serialize()).decode()

    schemas = [pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text))) for text in set(fetcher.map(infer))]
    types = common_fields(column for schema in schemas for column in schema if column.name not in partitions)
    if not types:
        start = read_head(files[0], options.encoding).text[:80]
        raise SparkfeatError(f"{root} holds no JSON object. It starts with {start!r}. Check the format.")
    keys = dict(zip(match_names(list(types), needs.types, root), types, strict=True))
    schema = pa.schema({name: _json_type(name, types[key], needs) for name, key in keys.items()})
    require_columns(needs.required, [*schema_names(schema), *partitions], str(root))
    return [replace(layout, schema=schema, keys=keys) for layout in layouts]


def _require_header(dialect: Dialect, file: Location, needs: Needs) -> None:
    if header_is_data(dialect, needs.types, needs.sql):
        raise SparkfeatError(
            f"{file} seems to have no header: it starts with {listed(dialect.above[-1])}. "
            "Give columns=[...]. If that row is the header, give its names."
        )
    if needs.sql and dialect.above and not named_columns(dialect, needs.types, needs.sql):
        raise SparkfeatError(
            f"{file} starts with {listed(dialect.above[-1])}, which no feature and no query uses as names, so that row "
            "may be data. Give columns=[...]. If it is the header, give its names."
        )


def _options_for(dialect: Dialect, options: TextOptions, fit: StoredReading | None) -> TextOptions:
    """With a named encoding, a U+FFFD in the file is a character like any other. So it is with the fit's."""
    fitted = fit.text_options.encoding if fit else None
    return replace(options, encoding=fitted) if fitted and codecs.lookup(fitted).name == dialect.encoding else options


def _json_layout(file: Location, needs: Needs, options: TextOptions) -> JsonRows:
    head = read_head(file, options.encoding)
    is_array = head.text.lstrip().startswith("[")
    if head.encoding != "utf-8" and not is_array:
        raise SparkfeatError(f"{file} is in {head.encoding}, but JSON Lines must be in UTF-8. Save it as that.")
    return JsonRows(head.encoding, is_array, {name.casefold() for name in needs.number_lists}, needs.arrays)


def _json_type(name: str, inferred: pa.DataType, needs: Needs) -> pa.DataType:
    """The features decide where no value shows a type."""
    if pa.types.is_struct(inferred) and inferred.num_fields:
        return pa.struct({child.name: _field_type(f"{name}.{child.name}", child.type, needs) for child in inferred})
    if inferred in (pa.null(), pa.struct([])) and name not in needs.types:
        # A struct that is null in every row has the fields that the features read.
        rests = [other.removeprefix(f"{name}.") for other in needs.required if holds(name, other)]
        if rests:
            return pa.struct({rest: _field_type(f"{name}.{rest}", pa.null(), needs) for rest in rests})
    if name in needs.sequences and pa.types.is_null(inferred):
        inferred = pa.list_(pa.null())
    holds_numbers = name in needs.number_lists and pa.types.is_list(inferred)
    return without_nulls(inferred, pa.float64() if holds_numbers else pa.string())


def _field_type(name: str, inferred: pa.DataType, needs: Needs) -> pa.DataType:
    """Text in a struct is never parsed as a number, as that of a column is."""
    if pa.types.is_null(inferred) and needs.types.get(name) == "number":
        return pa.float64()
    return _json_type(name, inferred, needs)
