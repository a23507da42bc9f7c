"""Packs many columns into a few for the trip from the JVM to Python.

For every row, Spark's Arrow writer measures and visits each column again, which costs more than the values do.
So numbers of one type travel as an array, and texts travel concatenated, beside an array of their lengths.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparkfeat.spark.schema import numbered, numbered_paths, sql_name

_TEXT = T.StringType()  # Collated text is not equal to it.
_PACKED = (_TEXT, T.DoubleType(), T.FloatType(), T.LongType(), T.IntegerType(), T.BooleanType())
_MIN_PACK_COLUMNS = 4
_MAX_PACK_COLUMNS = 32  # With more, Spark's generated code grows too long to compile well.

Reader = Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]


class Packing:
    """Plans how some columns travel. `expressions` are SQL over `numbered(df)`, and `unpack` undoes them."""

    def __init__(self, df: DataFrame, names: Sequence[str]) -> None:
        paths = numbered_paths(df)
        aliases = {name: sql_name(*paths[name][0]) for name in names}
        types = {name: paths[name][1] for name in names}
        self._names = list(names)
        self._packs: list[tuple[list[str], bool]] = []  # The columns, and whether they are text.
        self.expressions: list[str] = []
        for type_ in _PACKED:
            is_text = type_ == _TEXT
            same_type = [name for name in names if types[name] == type_]
            for start in range(0, len(same_type) - _MIN_PACK_COLUMNS + 1, _MAX_PACK_COLUMNS):
                pack = same_type[start : start + _MAX_PACK_COLUMNS]
                self._packs.append((pack, is_text))
                columns = [aliases[name] for name in pack]
                if is_text:
                    self.expressions.append(f"concat_ws('', {', '.join(columns)})")
                    columns = [f"octet_length({column})" for column in columns]
                self.expressions.append(f"array({', '.join(columns)})")
        packed_names = {name for pack, _ in self._packs for name in pack}
        self._unpacked = [name for name in names if name not in packed_names]
        self.expressions += [aliases[name] for name in self._unpacked]

    def unpack(self, arrays: Iterable[pa.Array]) -> list[pa.Array]:
        """Turns the results of `expressions` back into the named columns, in their order."""
        arrays = iter(arrays)
        columns: dict[str, pa.Array] = {}
        for names, is_text in self._packs:
            if is_text:
                texts, lengths = next(arrays), next(arrays)
                cells = _split_texts(texts, lengths.flatten())
            else:
                cells = next(arrays).flatten()
            # The cells come row by row. Transpose them, so that each column is one slice.
            rows = len(cells) // len(names)
            by_column = cells.take(_transposition(rows, len(names)))
            for number, name in enumerate(names):
                columns[name] = by_column.slice(number * rows, rows)
        columns.update(zip(self._unpacked, arrays, strict=True))
        return [columns[name] for name in self._names]


def packed(df: DataFrame, names: Sequence[str]) -> tuple[DataFrame, Reader]:
    """Returns the DataFrame to call `mapInArrow` on, and a function that unpacks its batches into the named columns."""
    packing = Packing(df, names)

    def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return (pa.record_batch(packing.unpack(batch.columns), names=list(names)) for batch in batches)

    selected = [f"{expression} AS c{number}" for number, expression in enumerate(packing.expressions)]
    return numbered(df).selectExpr(*selected), read


@functools.lru_cache(maxsize=4)  # Spark's batches are nearly all of one size.
def _transposition(rows: int, columns: int) -> pa.Array:
    return pa.array(np.arange(rows * columns).reshape(rows, columns).T.ravel())


def _split_texts(joined: pa.Array, lengths: pa.Array) -> pa.Array:
    """Splits concatenated texts by their lengths in bytes, without a copy. A null length gives a null text."""
    dtype = np.dtype(np.int64 if pa.types.is_large_string(joined.type) else np.int32)
    _, bounds, content = joined.buffers()
    start, end = np.frombuffer(bounds, dtype)[[joined.offset, joined.offset + len(joined)]]
    offsets = np.concatenate([[start], lengths.fill_null(0).to_numpy()]).cumsum(dtype=dtype)
    assert offsets[-1] == end, "Spark gave texts that differ from their lengths."
    validity = lengths.is_valid().buffers()[1]
    return pa.Array.from_buffers(joined.type, len(lengths), [validity, pa.py_buffer(offsets), content])
