"""CSV files as groups of rows, with the types that their values suggest."""

import itertools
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


def csv_groups(root: Location, label: str) -> list[Group]:
    """A file is one group. Rows of the wrong length are passed over here, and `fit` refuses them."""
    candidates: dict[str, list[Reading]] = {}  # For each column, the best first. Text has none.

    def read(path: Location, dialect: Dialect, columns: list[str]) -> Batches:
        for batch in _texts(path, dialect):
            yield {
                name: how[0](present(batch[name])) if (how := candidates.get(name)) else batch[name] for name in columns
            }

    groups = []
    for path in match_files(root):
        if dialect := find_dialect(path, [label], TextOptions()):
            rows = size = 0
            for batch in _texts(path, dialect):
                rows, size = rows + batch.num_rows, size + batch.nbytes
                for name in dialect.names:
                    if candidates.get(name) != [] and len(values := present(batch[name]).drop_null()):
                        candidates[name] = _narrowed(candidates.get(name), values)
            if rows:
                groups.append(Group(path, rows, size, list(dialect.names), partial(read, path, dialect)))
    return groups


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
                cells = [pc.if_else(pc.equal(one, ""), None, one) for one in cells]
                yield pa.record_batch(cells, names=names).filter(pc.coalesce(*cells).is_valid())
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise SparkfeatError(f"Cannot read {path} as CSV: {reason(error)}. Save it as UTF-8, with a header.") from None


def _narrowed(candidates: list[Reading] | None, values: pa.Array) -> list[Reading]:
    """The readings from the first that takes all these values. Codes such as `007` are text.

    If none does, earlier rows stand: a stray word does not make categories of numbers, and `fit` refuses it.
    """
    if pc.any(pc.match_substring_regex(values, r"^0\d+$|(?i)^(true|false)$")).as_py():
        return []
    options = TextOptions()
    tried = candidates or [_integers, *readings("number", options).values(), *readings("time", options).values()]
    return list(itertools.dropwhile(lambda read: read(values).null_count, tried)) or candidates or []


def _integers(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(texts, r"^-?\d{1,18}$"), texts, None).cast(pa.int64())
