"""CSV files as groups of rows, with the types that their first rows suggest."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from sparkfeat.errors import SparkfeatError
from sparkfeat.files import reason
from sparkfeat.listing import match_files
from sparkfeat.paths import Location
from sparkfeat.text.dialect import Dialect, find_dialect
from sparkfeat.text.heads import open_stream
from sparkfeat.text.options import TextOptions
from sparkfeat.text.readings import Reading, present, readings
from sparkfeat.workflow.starter.groups import Batches, Group


def csv_groups(root: Location, label: str) -> Iterator[Group]:
    """A file is one group. Rows of the wrong length are passed over here, and `fit` refuses them."""
    chosen: dict[str, Reading | None] = {}

    def read(path: Location, dialect: Dialect, columns: list[str]) -> Batches:
        for batch in _texts(path, dialect):
            for name in columns:
                if name not in chosen:
                    chosen[name] = _reading(batch[name])
            yield {name: how(present(batch[name])) if (how := chosen[name]) else batch[name] for name in columns}

    for path in match_files(root):
        if dialect := find_dialect(path, [label], TextOptions()):
            rows, size = map(
                sum, zip((0, 0), *((one.num_rows, one.nbytes) for one in _texts(path, dialect)), strict=True)
            )
            if rows:
                yield Group(path, rows, size, list(dialect.names), partial(read, path, dialect))


def _texts(path: Location, dialect: Dialect) -> Iterator[pa.RecordBatch]:
    names = [*dialect.names, *(f"\0{number}" for number in range(len(dialect.names), dialect.width))]
    parse = csv.ParseOptions(delimiter=dialect.sep, newlines_in_values=True, invalid_row_handler=lambda row: "skip")
    parse.escape_char = dialect.escape if dialect.escape != '"' else False
    convert = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        with open_stream(path) as stream:
            options = csv.ReadOptions(
                use_threads=False, block_size=8 << 20, column_names=names, encoding=dialect.encoding
            )
            for number, batch in enumerate(csv.open_csv(stream, options, parse, convert)):
                start = 0
                if not number and (header := dialect.above[-1]):
                    top = pc.utf8_trim_whitespace(batch.column(len(header) - 1)[: len(dialect.above)])
                    start = pc.index(top, header[-1]).as_py() + 1
                cells = [pc.utf8_trim_whitespace(one[start:]) for one in batch.columns]
                yield pa.record_batch([pc.if_else(pc.equal(one, ""), None, one) for one in cells], names=names)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise SparkfeatError(f"Cannot read {path} as CSV: {reason(error)}. Save it as UTF-8, with a header.") from None


def _reading(texts: pa.Array) -> Reading | None:
    """None for text, which includes codes such as `007`."""
    values = present(texts).drop_null()
    if not len(values) or pc.any(pc.match_substring_regex(values, r"^0\d+$|(?i)^(true|false)$")).as_py():
        return None
    if pc.all(pc.match_substring_regex(values, r"^-?\d{1,18}$")).as_py():
        return lambda one: pc.if_else(pc.match_substring_regex(one, r"^-?\d{1,18}$"), one, None).cast(pa.int64())
    candidates = [*readings("number", TextOptions()).values(), *readings("time", TextOptions()).values()]
    return next((read for read in candidates if not read(values).null_count), None)
