"""CSV and JSON on Spark. Spark fetches the lines, with its own connectors, and the executors do the rest in Python."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.paths import Location, spark_pattern
from sparkfeat.io.text.conversion import Conversion
from sparkfeat.io.text.pieces import Piece
from sparkfeat.spark.execution.tasks import collect_reports


class SparkFetcher:
    """Spark cuts large files into pieces, at the ends of lines."""

    def __init__(self, spark: SparkSession, files: Sequence[Location]) -> None:
        self._spark = spark
        self._paths = list(map(spark_pattern, files))
        self._pieces = _PiecesOfLines(files)
        self._keeps_whole = False
        self._line_end: str | None = None  # By default, a line ends with CR, LF or both.

    def map(self, work: Callable[[Piece], Any]) -> list[Any]:
        pieces = self._pieces
        return collect_reports(self._lines(), lambda batches: map(work, pieces(batches)))

    def keep_whole(self, has_wide_characters: bool = False) -> None:
        self._keeps_whole = True
        if has_wide_characters:
            self._line_end = "\n"

    def dataframe(self, conversion: Conversion) -> DataFrame:
        pieces = self._pieces
        names = conversion.schema.names
        numbered = pa.schema((f"c{number}", type_) for number, type_ in enumerate(conversion.schema.types))

        def convert(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for piece in pieces(batches):
                for batch in conversion.convert(piece):
                    yield pa.record_batch(batch.columns, schema=numbered)

        return self._lines().mapInArrow(convert, from_arrow_schema(numbered)).toDF(*names)

    def _lines(self) -> DataFrame:
        """The recursive lookup keeps Spark from making columns of the folders' names."""
        lines = self._spark.read.text(self._paths, lineSep=self._line_end, recursiveFileLookup=True)
        lines = lines.selectExpr("binary(value) line", "_metadata.file_path url", "_metadata.file_block_start start")
        if not self._keeps_whole:
            return lines
        # Spark has no option to leave a text file uncut, so its pieces are brought together again.
        numbered = lines.selectExpr("*", "monotonically_increasing_id() number")
        in_order = numbered.repartition("url").sortWithinPartitions("url", "start", "number")
        return in_order.selectExpr("line", "url", "bigint(0) start")


class _PiecesOfLines:
    """Spark's URL for a file may start differently from Python's path, so a file is known by how its path ends."""

    def __init__(self, files: Sequence[Location]) -> None:
        for depth in itertools.count(1):
            self._indexes = {tuple(file.parts[-depth:]): index for index, file in enumerate(files)}
            if len(self._indexes) == len(files):
                break

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Piece]:
        runs = (run for batch in batches for run in _runs(batch))
        for (url, start), chunks in itertools.groupby(runs, lambda run: run[:2]):
            yield Piece(self._index(url), start, (chunk for _, _, chunk in chunks))

    def _index(self, url: str) -> int:
        parts = tuple(map(unquote, url.split("/")))
        for first in range(len(parts)):
            for ending in (parts[first:], ("/", *parts[first:])):
                if ending in self._indexes:
                    return self._indexes[ending]
        raise SparkfeatError(f"Spark reads {url}, which Python did not list. Give a place that both reach.")


def _runs(batch: pa.RecordBatch) -> Iterator[tuple[str, int, bytes]]:
    """The URL, the start and the text of each run of lines that come from one piece."""
    lines, urls, starts = batch.columns
    file_numbers = urls.dictionary_encode().indices.to_numpy()
    is_first = (np.diff(file_numbers, prepend=-1) != 0) | (np.diff(starts.to_numpy(), prepend=-1) != 0)
    for first, end in itertools.pairwise([*np.flatnonzero(is_first).tolist(), len(lines)]):
        yield urls[first].as_py(), starts[first].as_py(), b"\n".join([*lines[first:end].to_pylist(), b""])
