"""The work of the job steps that needs a pass over a table, and how it is done without Spark."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkfeat.columns.arrays import read_columns, rechunk, roots_of
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import Rows
from sparkfeat.fitting.plan import Engine
from sparkfeat.loader.dataset import Part, commit_dataset, open_dataset, require_free_names, shuffled_here, write_parts
from sparkfeat.loader.rows import hold, kept_type
from sparkfeat.local import LocalEngine, on_threads
from sparkfeat.sources.base import Batches, Source
from sparkfeat.sources.delta import open_parquet_or_delta
from sparkfeat.sources.files import Features, text_partitions, thread_count
from sparkfeat.sources.open import local_format
from sparkfeat.sources.parquet import UniformTable
from sparkfeat.storage.digests import file_digests, stream_digest
from sparkfeat.storage.files import write_whole
from sparkfeat.storage.paths import Location
from sparkfeat.vocabulary.memory import ABSENT
from sparkfeat.workflow.config_schema import Retrieval
from sparkfeat.workflow.jobs.local_rows import DerivedSource, TableOpener
from sparkfeat.workflow.tables import Table

_PART_BYTES = 64 << 20


@dataclass(frozen=True)
class Model:
    """The saved network that predicts."""

    run: Location
    fitted: FittedFeatures
    network: Any  # As in `Predictor.load`.


def probability_column(fitted: FittedFeatures) -> str | None:
    """A label that shares a vocabulary has too many classes to write each one's probability in every row."""
    multiclass = [target for target in fitted.layout.targets.values() if target.task == "multiclass"]
    return "probability" if multiclass and not any(target.reserved for target in multiclass) else None


class Backend(ABC):
    """`LocalBackend` is below, and `SparkBackend` is in `spark.py`."""

    def file_digests(self, files: Sequence[Location]) -> list[str]:
        return file_digests(files)

    @abstractmethod
    def close(self) -> None:
        """Drops the joined rows that it keeps. It can still be used."""

    @abstractmethod
    def digest(self, table: Table, features: Features, columns: Sequence[str] | None) -> str:
        """Of the rows after they are joined and cut: of those of the columns that they have, or with None of all."""

    @abstractmethod
    def rows_digest(self, table: Table, fitted: FittedFeatures) -> str:
        """Of the rows of a table whose files Python cannot see, in any order, before it is joined or cut."""

    @abstractmethod
    def engine(self, table: Table, features: Features, columns: Sequence[str]) -> Engine:
        """For passes over these columns of the table."""

    @abstractmethod
    def rows(self, table: Table, fitted: FittedFeatures, columns: Sequence[str]) -> Any:
        """For one pass over these columns: a `Source`, or a Spark DataFrame."""

    @abstractmethod
    def write_dataset(
        self, table: Table, fitted: FittedFeatures, target: Location, shuffle: bool, origin: str, keep: Sequence[str]
    ) -> None:
        """Encodes the table, and replaces the dataset at `target`. With `shuffle`, the rows are in a random order."""

    @abstractmethod
    def write_predictions(self, table: Table, model: Model, folder: Location) -> int:
        """Writes every row and column with the model's predictions into a new folder. Returns the number of rows."""

    @abstractmethod
    def write_recommendations(self, table: Table, model: Model, retrieval: Retrieval, folder: Location) -> int:
        """Likewise, with the best items of a retriever."""


class LocalBackend(Backend):
    """It works in this process, and needs neither Spark nor Java."""

    def __init__(self) -> None:
        self._open = TableOpener().open

    def close(self) -> None:
        self._open = TableOpener().open

    def digest(self, table: Table, features: Features, columns: Sequence[str] | None) -> str:
        source = self._open(table, features, columns)
        if columns is None:
            assert isinstance(features, FittedFeatures)
            return stream_digest(_every_column(table, source, features))
        return stream_digest(source.batches([name for name in columns if roots_of([name], source.columns)]))

    def engine(self, table: Table, features: Features, columns: Sequence[str]) -> Engine:
        return LocalEngine(self._open(table, features, columns))

    def rows(self, table: Table, fitted: FittedFeatures, columns: Sequence[str]) -> Source:
        return self._open(table, fitted, columns)

    def rows_digest(self, table: Table, fitted: FittedFeatures) -> str:
        self._open(table, fitted, None)  # It says what is wrong with the path.
        raise SparkfeatError(f"There are no files at {table}. Check the path, or use `engine: spark`.")

    def write_dataset(
        self, table: Table, fitted: FittedFeatures, target: Location, shuffle: bool, origin: str, keep: Sequence[str]
    ) -> None:
        source = self._open(table, fitted, list(dict.fromkeys([*fitted._input_columns, *keep])))
        encode_table(source, fitted, target, shuffle, origin, keep)

    def write_predictions(self, table: Table, model: Model, folder: Location) -> int:
        from sparkfeat.torch import Predictor
        from sparkfeat.torch.result_columns import score_columns

        predictor, fitted = Predictor.load(model.run, model.network), model.fitted
        added = list(filter(None, ["prediction", probability_column(fitted)]))

        def score(part: pa.Table) -> list[pa.Array]:
            return score_columns(predictor, read_columns(part, fitted._inputs._input_columns), len(added) > 1)

        return self._write_with(table, fitted, added, score, folder)

    def write_recommendations(self, table: Table, model: Model, retrieval: Retrieval, folder: Location) -> int:
        from sparkfeat.torch import Retriever

        retriever = Retriever.load(model.run)
        lists = pa.list_(retriever._items.values.type)

        def recommend(part: pa.Table) -> list[pa.Array]:
            k = min(retrieval.k, len(retriever.item_vectors))
            chunks = retriever._chunks(part, [retrieval.exclude] if retrieval.exclude else [], k, {})
            best = np.concatenate([retriever._best(chunk, k, retrieval.exclude)[0] for chunk in chunks])
            offsets = np.append(0, np.cumsum((best != ABSENT).sum(axis=1)))
            return [pa.ListArray.from_arrays(offsets, retriever._items.values.take(best[best != ABSENT]), lists)]

        queries = retriever._queries._inputs
        return self._write_with(table, queries, ["recommendations"], recommend, folder, row_bytes=8 * retrieval.k)

    def _write_with(
        self,
        table: Table,
        fitted: FittedFeatures,
        added: Sequence[str],
        compute: Callable[[pa.Table], Sequence[pa.Array]],
        folder: Location,
        row_bytes: int = 1,
    ) -> int:
        """Writes the table with the `added` columns, which `compute` gives for some rows. `row_bytes` is their size."""
        rows = 0
        batches = _every_column(table, self._open(table, fitted, None), fitted)
        for number, part in enumerate(rechunk(batches, _PART_BYTES, row_bytes)):
            taken = [name for name in part.column_names if name.lower() in added]
            if taken:
                raise SparkfeatError(f"Output column {taken[0]!r} is in {table} already. Drop it, or rename it.")
            for name, values in zip(added, compute(part), strict=True):
                part = part.append_column(name, values)
            pq.write_table(part, sink := pa.BufferOutputStream())
            write_whole(folder / f"part-{number:05d}.snappy.parquet", sink.getvalue().to_pybytes())
            rows += part.num_rows
        if not rows:
            raise SparkfeatError(f"{table} has no rows to score. Check the path.")
        return rows


def encode_table(
    source: Source,
    fitted: FittedFeatures,
    target: Location,
    shuffle: bool,
    origin: str | None,
    keep: Sequence[str] = (),
) -> None:
    """Replaces the dataset at `target`. Without `shuffle`, it has the rows in the source's order."""
    write = open_dataset(target, overwrite=True)
    kept = fitted.layout.kept_keys(keep)
    require_free_names(fitted.layout, kept)
    chosen = fitted._for_columns(source.columns)
    chosen._check(source.column_types(chosen._input_columns))

    def encode(batches: Batches) -> list[Part]:
        chunks = rechunk(batches, _PART_BYTES, chosen.layout.row_bytes)
        encoded = (chosen._encode_rows(chunk, fitted._monitor) | _kept_rows(chunk, kept) for chunk in chunks)
        return list(write_parts(write.pending, chosen.layout, encoded))

    with write:
        threads = thread_count() if source.has_ordered_parts else 1
        by_thread = on_threads(encode, source.parts(list(dict.fromkeys([*chosen._input_columns, *kept])), threads))
        parts = list(itertools.chain.from_iterable(by_thread))
        if shuffle:
            parts = shuffled_here(write.pending, parts, chosen.layout.row_bytes)
        commit_dataset(write, parts, fitted, chosen, kept, origin, shuffle, source.snapshot)


def _kept_rows(chunk: pa.Table, kept: dict[str, str]) -> Rows:
    """`kept` has the batch key of each column."""
    columns = read_columns(chunk, list(kept)) if kept else {}
    return {kept[name]: hold(values, name, kept_type(name, [values.type])) for name, values in columns.items()}


def _every_column(table: Table, source: Source, fitted: FittedFeatures) -> Iterator[pa.RecordBatch]:
    """As `read_input` gives them, and then the added ones."""
    if isinstance(source, DerivedSource):
        return source.derive(_every_column(replace(table.uncut, join=None, pin=table.pin), source.stored, fitted))
    if local_format(table.path, table.options) != "parquet" and table.plain_format != "delta":
        return source.batches(source.columns)
    stored = open_parquet_or_delta(table.path, None, fitted._input_columns)
    texts = text_partitions(table.path, stored.partitioned_files, fitted)
    uniform = UniformTable(stored, texts, fitted._input_columns)
    return itertools.chain.from_iterable(map(uniform.read, range(len(stored.groups))))
