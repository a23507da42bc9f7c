"""CSV files as groups of rows, with the types that their values suggest."""

import itertools
from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.errors import SparkfeatError, listed, suggest
from sparkfeat.io.listing import match_files
from sparkfeat.io.paths import Location
from sparkfeat.io.text.csv_rows import CsvRows
from sparkfeat.io.text.dialect import Dialect, find_dialect
from sparkfeat.io.text.evidence import Evidence
from sparkfeat.io.text.faults import refuse_unreadable
from sparkfeat.io.text.headers import header_is_data
from sparkfeat.io.text.options import TextOptions
from sparkfeat.io.text.pieces import LocalFetcher
from sparkfeat.io.text.readings import Reading, present, readings
from sparkfeat.workflow.init.groups import Batches, Group

_NO_HEADER = "If it has no header, name its columns with --columns a,b,c."


def csv_groups(root: Location, label: str, names: list[str] | None = None) -> list[Group]:
    """A file is one group. Rows of the wrong length are passed over here, and `fit` refuses them."""
    candidates: dict[str, list[Reading]] = {}  # For each column, the best first. Text has none.

    def typed(name: str, texts: pa.Array) -> pa.Array:
        if not candidates.get(name):
            return texts
        best_reading = candidates[name][0]
        return best_reading(present(texts))

    def narrow(name: str, texts: pa.Array) -> None:
        if candidates.get(name) == []:  # It is known to be text.
            return
        values = present(texts).drop_null()
        if len(values):
            candidates[name] = _narrowed(candidates.get(name), values)

    def read(path: Location, dialect: Dialect, columns: list[str]) -> Batches:
        for batch in _texts(path, dialect):
            yield {name: typed(name, batch[name]) for name in columns}

    if names is not None and ("" in names or len(set(names)) < len(names)):
        raise SparkfeatError(f"--columns must give each column a name of its own, but gives {listed(names)}.")
    groups = []
    for path in match_files(root):
        if dialect := find_dialect(path, [label], TextOptions(columns=names)):
            _check_header(path, dialect, label)
            rows = size = 0
            for batch in _texts(path, dialect):
                rows += batch.num_rows
                size += batch.nbytes
                for name in dialect.names:
                    narrow(name, batch[name])
            if rows:
                groups.append(Group(path, rows, size, list(dialect.names), partial(read, path, dialect)))
            elif not dialect.above:
                raise SparkfeatError(
                    f"No row of {path} has the {len(dialect.names)} values that --columns names. Name every column."
                )
    return groups


def _check_header(path: Location, dialect: Dialect, label: str) -> None:
    if header_is_data(dialect, [label]):
        raise SparkfeatError(f"{path} starts with {listed(dialect.above[-1])}, which look like values. {_NO_HEADER}")
    if dialect.above and label not in dialect.names:
        raise SparkfeatError(f"Column {label!r} is not in {path}. {suggest(label, dialect.names)} {_NO_HEADER}")


def _texts(path: Location, dialect: Dialect) -> Iterator[pa.RecordBatch]:
    evidence = Evidence(str(path))
    yield from CsvRows(dialect, TextOptions()).read(LocalFetcher([path], threads=1).piece(0), evidence)
    refuse_unreadable(evidence, dialect.encoding)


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
