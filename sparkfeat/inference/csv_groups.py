"""CSV files as groups of rows, with the types that their values suggest."""

import itertools
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.errors import SparkfeatError, listed, suggest
from sparkfeat.inference.groups import Batches, Group
from sparkfeat.io.listing import folders_between, match_files
from sparkfeat.io.partitions import partition_values
from sparkfeat.io.paths import Location
from sparkfeat.io.text.csv_rows import CsvRows
from sparkfeat.io.text.dialect import Dialect, find_dialect
from sparkfeat.io.text.evidence import Evidence
from sparkfeat.io.text.faults import refuse_unreadable
from sparkfeat.io.text.headers import header_is_data
from sparkfeat.io.text.options import TextOptions
from sparkfeat.io.text.pieces import LocalFetcher
from sparkfeat.io.text.readings import Reading, present, readings

_NO_HEADER = "If it has no header, name its columns with --columns a,b,c, or in Python with columns=[...]."


def csv_groups(root: Location, label: str | None, options: TextOptions) -> list[Group]:
    """A file is one group. Rows of the wrong length are passed over here, and `fit` refuses them."""
    names = options.columns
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
            candidates[name] = _narrowed(candidates.get(name), values, options)

    def read(path: Location, dialect: Dialect, columns: list[str]) -> Batches:
        for batch in _texts(root, path, dialect, options):
            yield {name: typed(name, batch[name]) for name in columns}

    if names is not None and ("" in names or len(set(names)) < len(names)):
        raise SparkfeatError(f"--columns must give each column a name of its own, but gives {listed(names)}.")
    groups = []
    for path in match_files(root):
        if dialect := find_dialect(path, [label] if label else [], options):
            _check_header(root, path, dialect, label)
            rows = size = 0
            for batch in _texts(root, path, dialect, options):
                rows += len(batch[dialect.names[0]])
                for name, texts in batch.items():
                    size += texts.nbytes
                    narrow(name, texts)
            if rows:
                groups.append(Group(str(path), rows, size, list(batch), partial(read, path, dialect)))
            elif not dialect.above:
                raise SparkfeatError(
                    f"No row of {path} has the {len(dialect.names)} values that --columns names. Name every column."
                )
    return groups


def _check_header(root: Location, path: Location, dialect: Dialect, label: str | None) -> None:
    if header_is_data(dialect, [label] if label else []):
        raise SparkfeatError(f"{path} starts with {listed(dialect.above[-1])}, which look like values. {_NO_HEADER}")
    names = [*dialect.names, *partition_values(folders_between(root, path))]
    if dialect.above and label and label not in names:
        raise SparkfeatError(f"Column {label!r} is not in {path}. {suggest(label, names)} {_NO_HEADER}")


def _texts(root: Location, path: Location, dialect: Dialect, options: TextOptions) -> Batches:
    """The columns of the file, and then those that its folders give."""
    evidence = Evidence(str(path))
    partitions = partition_values(folders_between(root, path))
    for batch in CsvRows(dialect, options).read(LocalFetcher([path], threads=1).piece(0), evidence):
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name, texts in columns.items() if options.null_values else ():
            columns[name] = pc.if_else(pc.is_in(texts, pa.array(options.null_values, texts.type)), None, texts)
        for name, text in partitions.items():
            columns.setdefault(name, pa.repeat(pa.scalar(text, pa.string()), batch.num_rows))
        yield columns
    refuse_unreadable(evidence, dialect.encoding)


def _narrowed(candidates: list[Reading] | None, values: pa.Array, options: TextOptions) -> list[Reading]:
    """The readings from the first that takes all these values. Codes such as `007` are text.

    If none does, earlier rows stand: a stray word does not make categories of numbers, and `fit` refuses it.
    """
    if pc.any(pc.match_substring_regex(values, r"^0\d+$|(?i)^(true|false)$")).as_py():
        return []
    tried = candidates or [_integers, *readings("number", options).values(), *readings("time", options).values()]
    return list(itertools.dropwhile(lambda read: read(values).null_count, tried)) or candidates or []


def _integers(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(texts, r"^-?\d{1,18}$"), texts, None).cast(pa.int64())
