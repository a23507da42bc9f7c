"""Takes many columns out of the JVM as a few.

For every row, Spark's Arrow writer measures and visits each column again, which costs more than the values do.
So numbers of one type travel as an array, and texts end to end beside an array of their lengths.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparkfeat.spark.schema import numbered

_TEXT = T.StringType()  # Collated text is not equal to it.
_PACKED = (_TEXT, T.DoubleType(), T.FloatType(), T.LongType(), T.IntegerType(), T.BooleanType())
_FEWEST, _MOST = 4, 32  # Columns in a pack. With more, Spark's generated code grows too long to compile well.

Reader = Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]


class Packing:
    """`expressions` are SQL over `numbered(df)`. From their results, `unpack` gives the named columns."""

    def __init__(self, df: DataFrame, names: Sequence[str]) -> None:
        fields = {field.name: (f"p{position}", field.dataType) for position, field in enumerate(df.schema)}
        self._names = list(names)
        self._packs: list[tuple[list[str], bool]] = []  # The columns, and whether they are text.
        self.expressions: list[str] = []
        for type_ in _PACKED:
            alike = [name for name in names if fields[name][1] == type_]
            for start in range(0, len(alike) - _FEWEST + 1, _MOST):
                self._packs.append((pack := alike[start : start + _MOST], type_ == _TEXT))
                columns = [fields[name][0] for name in pack]
                if type_ == _TEXT:
                    self.expressions.append(f"concat_ws('', {', '.join(columns)})")
                    columns = [f"octet_length({column})" for column in columns]
                self.expressions.append(f"array({', '.join(columns)})")
        packed = {name for pack, _ in self._packs for name in pack}
        self._loose = [name for name in names if name not in packed]
        self.expressions += [fields[name][0] for name in self._loose]

    def unpack(self, arrays: Iterable[pa.Array]) -> list[pa.Array]:
        arrays = iter(arrays)
        found: dict[str, pa.Array] = {}
        for names, is_text in self._packs:
            cells = _cut(next(arrays), next(arrays).flatten()) if is_text else next(arrays).flatten()
            rows = len(cells) // len(names)
            by_column = cells.take(np.arange(len(cells)).reshape(rows, len(names)).T.ravel())
            found |= {name: by_column.slice(number * rows, rows) for number, name in enumerate(names)}
        found |= dict(zip(self._loose, arrays, strict=True))
        return [found[name] for name in self._names]


def packed(df: DataFrame, names: Sequence[str]) -> tuple[DataFrame, Reader]:
    """What to call `mapInArrow` on, and what turns its batches into those of the named columns."""
    packing = Packing(df, names)

    def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return (pa.record_batch(packing.unpack(batch.columns), names=list(names)) for batch in batches)

    return numbered(df).selectExpr(*(f"{one} AS c{n}" for n, one in enumerate(packing.expressions))), read


def _cut(joined: pa.Array, lengths: pa.Array) -> pa.Array:
    """The texts that `joined` has end to end, without a copy. A null length is a null text."""
    dtype = np.dtype(np.int64 if pa.types.is_large_string(joined.type) else np.int32)
    _, bounds, content = joined.buffers()
    start, end = np.frombuffer(bounds, dtype)[[joined.offset, joined.offset + len(joined)]]
    offsets = np.concatenate([[start], lengths.fill_null(0).to_numpy()]).cumsum(dtype=dtype)
    assert offsets[-1] == end, "Spark gave texts that differ from their lengths."
    buffers = [lengths.is_valid().buffers()[1], pa.py_buffer(offsets), content]
    return pa.Array.from_buffers(joined.type, len(lengths), buffers)
