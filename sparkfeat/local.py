"""`fit`, `update`, `refit` and `compare` without Spark, and `LocalEngine`, on which they run.

The engine runs the steps that Spark runs, on threads, so the result is the same to the last bit. Arrow and NumPy
release the interpreter while they compute, so threads do use the cores.
"""

import itertools
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import IO, Any, TypeVar

import pyarrow as pa

from sparkfeat.columns.arrays import name_list
from sparkfeat.drift.measure import THRESHOLD, compare_features
from sparkfeat.drift.report import DriftReport
from sparkfeat.features.base import Feature, fit_columns
from sparkfeat.features.specs import check_features
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitting.fit import columns_to_refit, columns_to_update, fit_features, refit_features, update_features
from sparkfeat.fitting.plan import (
    PACKET_SCHEMA,
    Engine,
    Gathered,
    Plan,
    Receive,
    Send,
    collect_packets,
    reduce_packets,
    require_no_error,
    scan_rows,
)
from sparkfeat.sources.base import Batches, Source
from sparkfeat.sources.files import thread_count
from sparkfeat.sources.open import open_source
from sparkfeat.storage.paths import PathLike

Item = TypeVar("Item")
Result = TypeVar("Result")


_PARTITIONS = 64
_MEMORY_BYTES = 256 << 20  # Packets beyond this go to a temporary file.


def fit(
    features: Sequence[Feature], data: Any, *, storage_dir: PathLike | None = None, **options: Any
) -> FittedFeatures:
    """Fits vocabularies and statistics on this machine's cores. It needs neither Spark nor Java.

    The result has the fingerprint that Spark's `FeatureEncoder` gives for the same rows. Files and lazy tables are
    streamed, so they may be larger than memory.

    Args:
        features: The declarations, such as `[Categorical("origin"), Numeric("distance")]`.
        data: A DataFrame of pandas or polars, a polars LazyFrame, an Arrow table or dataset, a dict of lists or a list
            of dicts. Or the path of Parquet, CSV, JSON or TFRecord: a file, a folder or a glob pattern. Or the folder
            of a Delta table.
        storage_dir: A folder in which to keep the vocabularies of ids, as files that are mapped into memory. They may
            then be larger than memory. The ids are the same.
        options: Those of `read_input` about values, such as `decimal` and `null_values`, for numbers and dates that
            are text. For a path, also `format`, and for CSV and JSON the others, such as `sep`. For Delta,
            `version` or `timestamp`.

    Returns:
        The fitted features, ready to encode.

    Example:
        >>> import pandas as pd
        >>> import sparkfeat as sf
        >>> sales = pd.DataFrame({"shop": ["a", "b", "a"], "price": [1.0, 2.0, 3.0]})
        >>> batch = sf.fit([sf.Categorical("shop"), sf.Numeric("price")], sales).encode(sales)
        >>> batch["x_cat"].tolist(), batch["x_num"].tolist()
        ([[3], [4], [3]], [[-1.0], [0.0], [1.0]])
    """
    check_features(features)
    table = open_source(data, features, fit_columns(features), options, keeps_text=False)
    return fit_features(features, LocalEngine(table), storage_dir)


def update(
    fitted: FittedFeatures,
    data: Any,
    only: Iterable[str] | None = None,
    *,
    storage_dir: PathLike | None = None,
    **options: Any,
) -> FittedFeatures:
    """Adds the new values of `data` to the vocabularies. Every known value keeps its id.

    It is for rows that are all new, since it adds to the counts. For a sliding window, use `refit`. `min_count` applies
    to the counts in `data`. Scaling, bins, classes, target encodings and group statistics stay as they are.

    Args:
        fitted: The features so far. They do not change.
        data: As in `fit`. Text files are read as they were for the fit.
        only: The names of the features to read, such as those of a catalogue. The features that share their
            vocabularies get the new ids too. A vocabulary that `values` gave grows only if it is named here.
        storage_dir: As in `fit`. By default it is the folder that the fit had, if it had one.
        options: As in `fit`.

    Returns:
        New fitted features. `FeatureEmbedding.grow` extends a trained module to them.

    Example:
        >>> import sparkfeat as sf
        >>> fitted = sf.fit([sf.Categorical("shop")], {"shop": ["b"]})
        >>> sf.update(fitted, {"shop": ["a", "a"]}).decode("shop", [3, 4]).tolist()
        ['b', 'a']
    """
    only = None if only is None else name_list(only)
    columns = columns_to_update(require_fitted(fitted), only)
    return update_features(fitted, LocalEngine(open_source(data, fitted, columns, options)), only, storage_dir)


def refit(
    fitted: FittedFeatures, data: Any, *, keep_for: int = 0, storage_dir: PathLike | None = None, **options: Any
) -> FittedFeatures:
    """Fits the features again on `data`, such as today's window of days, so that a trained model can go on with them.

    Counts, target encodings, group statistics and the baseline for drift become those of `data`. Scaling, bins and
    classes stay. A value that `data` still has keeps its id, also below `min_count`. One that has gone frees its id,
    and is then unknown. New values take the free ids before any table grows.

    Args:
        fitted: The features so far. They do not change.
        data: As in `fit`, with all the columns that the fit read. Text files are read as they were for the fit.
        keep_for: A value frees its id once it has been absent from more than so many refits in a row. One that is not
            among the `max_size` commonest counts as absent. A vocabulary that `values` gave never changes.
        storage_dir: As in `fit`. By default it is the folder that the fit had, if it had one.
        options: As in `fit`.

    Returns:
        New fitted features. `FeatureEmbedding.grow` takes a trained module to them.

    Example:
        >>> import sparkfeat as sf
        >>> monday = sf.fit([sf.Categorical("item")], {"item": ["a", "a", "b"]})
        >>> tuesday = sf.refit(monday, {"item": ["b", "c", "c"]})
        >>> tuesday.decode("item", [3, 4]).tolist(), tuesday.counts("item")[3:].tolist()  # "c" has the id of "a"
        (['c', 'b'], [2, 1])
    """
    columns = columns_to_refit(require_fitted(fitted))
    return refit_features(fitted, LocalEngine(open_source(data, fitted, columns, options)), keep_for, storage_dir)


def compare(
    fitted: FittedFeatures, data: Any, *, threshold: float = THRESHOLD, ignore: Sequence[str] = (), **options: Any
) -> DriftReport:
    """Measures how `data` differs from the data of the fit.

    Args:
        fitted: The features, which hold the fit's statistics.
        data: As in `fit`. It needs no label. Text files are read as they were for the fit.
        threshold: A feature has drifted if its population stability index is above this.
        ignore: The names of features that the report shows, but never counts as drifted.
        options: As in `fit`.

    Returns:
        A report, which shows as plots in a notebook.

    Example:
        >>> import sparkfeat as sf
        >>> fitted = sf.fit([sf.Numeric("price")], {"price": list(range(100))})
        >>> sf.compare(fitted, {"price": list(range(500, 600))}).drifted
        ['price']
    """
    table = open_source(data, fitted, require_fitted(fitted)._input_columns, options)
    return compare_features(fitted, LocalEngine(table), threshold, ignore)


class LocalEngine(Engine):
    def __init__(self, source: Source, threads: int | None = None) -> None:
        self._source = source
        self.snapshot = source.snapshot
        self._threads = threads or thread_count()

    @property
    def columns(self) -> list[str]:
        return self._source.columns

    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        return self._source.column_types(columns)

    def gather(self, plan: Plan) -> Gathered:
        with tempfile.SpooledTemporaryFile(_MEMORY_BYTES) as file:
            shuffle = _Shuffle(file)

            def scan(batches: Batches) -> None:
                for packets in scan_rows(plan, batches, _PARTITIONS):
                    shuffle.write(packets)

            parts = self._source.parts(plan.columns, self._threads)
            on_threads(scan, parts)
            reducers = len(parts)  # A small table has one part, and needs no thread.
            groups = [shuffle.read(range(first, _PARTITIONS, reducers)) for first in range(reducers)]
            reduced = _joined_results(lambda packets: reduce_packets(plan, packets), groups)
        return collect_packets(plan, reduced)

    def run_tasks(self, work: Callable[[int], Any], count: int, size: int) -> list[Any]:
        return _joined_results(lambda numbers: map(work, numbers), self._dealt(range(count)))

    def run_shuffle(self, send: Send, receive: Receive, count: int, size: int) -> list[Any]:
        with tempfile.SpooledTemporaryFile(_MEMORY_BYTES) as file:
            shuffle = _Shuffle(file)
            _joined_results(lambda numbers: map(shuffle.write, send(numbers)), self._dealt(range(count)))
            return _joined_results(receive, list(map(shuffle.read, self._dealt(shuffle.partitions))))

    def reading(self, columns: Sequence[str]) -> dict[str, Any]:
        return self._source.reading()

    def outcomes(self) -> set[str]:
        return self._source.outcomes()

    def _dealt(self, numbers: Sequence[int]) -> list[Sequence[int]]:
        """Some of the numbers for each thread."""
        return [numbers[first :: self._threads] for first in range(min(self._threads, len(numbers)))]


def on_threads(work: Callable[[Iterable[Item]], Result], parts: Sequence[Iterable[Item]]) -> list[Result]:
    """The result of `work` for each part. After an error or Ctrl-C, the other parts end at their next item."""
    if len(parts) <= 1:
        return list(map(work, parts))
    stopped = threading.Event()
    with ThreadPoolExecutor(len(parts), "sparkfeat") as pool:
        tasks = [pool.submit(work, itertools.takewhile(lambda _: not stopped.is_set(), part)) for part in parts]
        try:
            wait(tasks, return_when=FIRST_EXCEPTION)
        finally:
            stopped.set()
        return [task.result() for task in tasks]


def _joined_results(work: Callable[[Any], Iterable[Any]], parts: Sequence[Iterable[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(on_threads(lambda part: list(work(part)), parts)))


class _Shuffle:
    """Keeps packets in one file, and gives them back by partition."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._places: dict[int, list[tuple[int, int]]] = defaultdict(list)  # The offset and size of each packet.

    @property
    def partitions(self) -> list[int]:
        return sorted(self._places)

    def write(self, packets: pa.RecordBatch) -> None:
        require_no_error(packets)
        with self._lock:
            for partition, content in zip(packets["partition"].to_pylist(), packets["content"], strict=True):
                offset = self._file.seek(0, os.SEEK_END)
                self._places[partition].append((offset, self._file.write(content.as_buffer())))

    def read(self, partitions: Iterable[int]) -> Iterator[pa.RecordBatch]:
        for partition in partitions:
            for offset, size in self._places.get(partition, ()):
                with self._lock:
                    self._file.seek(offset)
                    content = self._file.read(size)
                yield pa.record_batch([[partition], [content], [None]], schema=PACKET_SCHEMA)
