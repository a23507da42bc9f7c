"""`Retriever`: from raw queries to the best items of a catalogue, with no Spark.

The items' vectors are computed once, and stored with the run. A request runs only the query's tower, and `top_k`.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch

from sparkfeat.columns.arrays import is_table, null_mask, read_columns
from sparkfeat.columns.sequences import read_steps
from sparkfeat.columns.types import element, type_name
from sparkfeat.errors import SparkfeatError, some_text, whole_number
from sparkfeat.events.features import EventFeatures
from sparkfeat.features.weight import Weight
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.loader.raw import open_rows
from sparkfeat.metrics.figures import METRICS
from sparkfeat.metrics.keys import key_columns
from sparkfeat.metrics.ranking import gains_at
from sparkfeat.metrics.scored import RETRIEVAL
from sparkfeat.sources.open import open_source
from sparkfeat.storage.files import as_stream
from sparkfeat.storage.paths import Location, PathLike, locate
from sparkfeat.store.store import EventStore
from sparkfeat.torch.catalogue import REPEATED_ITEM, Catalogue, Items, merged, parts_of
from sparkfeat.torch.evaluation import SHIPPED_BYTES
from sparkfeat.torch.lookup import Columns, explaining_derived
from sparkfeat.torch.outputs import NO_LABEL
from sparkfeat.torch.predictor import Predictor
from sparkfeat.torch.probe import evaluation_mode
from sparkfeat.torch.retriever_evaluation import GIVE_A_STORE, RankQuestion, evaluate, ranks_of
from sparkfeat.torch.runs import read_run, write_run
from sparkfeat.torch.top_k import top_k
from sparkfeat.torch.towers import TwoTowers
from sparkfeat.vocabulary.memory import ABSENT

if TYPE_CHECKING:
    import pandas as pd

MAX_K = 100_000

_CHUNK_ROWS = 8_192
_CHUNK_RESULTS = 1 << 21  # With a large k, a chunk has fewer rows.
_CHUNK_BYTES = 16 << 20


class Retriever:
    """Recommends the best items of a catalogue for raw queries. It needs neither Spark nor Java.

    `sparkfeat.workflow.train_retriever` returns one, and `Retriever.load` opens its run. Threads may share it.

    Attributes:
        fitted: The fitted features of the query and the item.
        events: The features over time that were joined to the training rows, or None.
        store: The `EventStore` that serves those, or None.
        item_vectors: float32 [items, dim], in the order of `items`. Each has the length 1.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.workflow import train_retriever
        >>> rows = {"user": ["ann", "bob"] * 50, "item": ["tea", "jam"] * 50}
        >>> fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item")], rows)
        >>> retriever = train_retriever(fitted, rows, rows, query=["user"], item=["item"], output="run", progress=False)
        >>> retriever.recommend([{"user": "ann"}], k=2).tolist()
        [['tea', 'jam']]
    """

    def __init__(
        self,
        _towers: TwoTowers,
        _fitted: FittedFeatures,
        _items: Items,
        _vectors: np.ndarray,
        _events: EventFeatures | None = None,
        _store: EventStore | PathLike | None = None,
    ) -> None:
        self.fitted = _fitted
        self.events = _events
        self.item_vectors = _vectors
        self._towers = _towers.eval()
        self._items = _items
        self._run: tuple[Location, str] | None = None  # The folder and the digest of `load`.
        self._queries = Predictor(
            _towers.query, _fitted.select(_towers._options["query"]), events=_events, store=_store
        )
        self.store = self._queries.store

    @classmethod
    def load(cls, folder: PathLike, *, store: EventStore | PathLike | None = None) -> "Retriever":
        """Opens a saved run.

        Args:
            folder: What `train_retriever`, `save` or a retrieval job wrote.
            store: As in `Predictor.load`. A query then brings only the keys, the time and its own columns.

        Returns:
            A retriever with the run's towers and catalogue.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import Retriever
            >>> from sparkfeat.workflow import train_retriever
            >>> rows = {"user": ["ann", "bob"] * 50, "item": ["tea", "jam"] * 50}
            >>> fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item")], rows)
            >>> _ = train_retriever(fitted, rows, rows, query=["user"], item=["item"], output="run", progress=False)
            >>> Retriever.load("run").recommend([{"user": "bob"}], k=1).tolist()
            [['jam']]
        """
        return read_retriever(folder, store)[0]

    def save(self, folder: PathLike) -> None:
        """Saves the towers with the present catalogue, as `save_run` does a network.

        Args:
            folder: The run's folder, as a path or a URL.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import Retriever
            >>> from sparkfeat.workflow import train_retriever
            >>> rows = {"user": ["ann", "bob"] * 50, "item": ["tea", "jam"] * 50}
            >>> fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item")], rows)
            >>> towers = {"query": ["user"], "item": ["item"]}
            >>> retriever = train_retriever(fitted, rows, rows, **towers, output="run", progress=False)
            >>> retriever.with_catalogue({"item": ["jam"]}).save("in-stock")
            >>> Retriever.load("in-stock").items.tolist()
            ['jam']
        """
        stream = as_stream(pa.table({self._items.column: self._items.values}))
        catalogue = {
            "items": torch.from_numpy(np.array(stream, np.uint8)),
            "vectors": torch.from_numpy(self.item_vectors),
        }
        write_run(folder, self._towers, self.fitted, self.events, catalogue)

    @property
    def items(self) -> np.ndarray:
        """The catalogue's own values, as objects [items], in the order of `item_vectors`.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.workflow import train_retriever
            >>> rows = {"user": ["ann", "bob"] * 50, "item": ["tea", "jam"] * 50}
            >>> fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item")], rows)
            >>> towers = {"query": ["user"], "item": ["item"]}
            >>> retriever = train_retriever(fitted, rows, rows, **towers, output="run", progress=False)
            >>> retriever.items.tolist(), retriever.item_vectors.shape
            (['jam', 'tea'], (2, 64))
        """
        return np.array(self._items.values.to_pylist(), object)

    def with_catalogue(self, catalogue: Any, **options: Any) -> "Retriever":
        """Returns a retriever for other items, with no training. A new item gets its vector from its attributes.

        Args:
            catalogue: A table or a path, as in `sparkfeat.fit`, with the columns of the item's features.
            options: The reading options of `sparkfeat.fit`.

        Returns:
            A retriever that shares the towers with this one.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.workflow import train_retriever
            >>> rows = {"user": ["ann", "bob"] * 50, "item": ["tea", "jam"] * 50, "kind": ["drink", "food"] * 50}
            >>> fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item"), sf.Categorical("kind")], rows)
            >>> towers = {"query": ["user"], "item": ["item", "kind"]}
            >>> retriever = train_retriever(fitted, rows, rows, **towers, output="run", progress=False)
            >>> new = retriever.with_catalogue({"item": ["bread", "milk"], "kind": ["food", "drink"]})
            >>> new.recommend([{"user": "ann"}], k=1).tolist()
            [['milk']]
        """
        fitted = self.fitted.select(self._towers._options["item"])
        source = open_rows(catalogue, fitted, [self._items.column], **options)
        chunks = source.read_groups(range(len(source.extents)), _CHUNK_BYTES)
        found = merged(parts_of(source, chunks, fitted.layout), REPEATED_ITEM)
        if found is None:
            raise SparkfeatError("The catalogue has no rows. Check its path, and how it was filtered.")
        found = found.typed_as(self._items.type)
        vectors = item_vectors(self._towers, found)
        return Retriever(self._towers, self.fitted, found.items, vectors, self.events, self.store)

    def query_vectors(self, rows: Any, **options: Any) -> np.ndarray:
        """Computes the vector of each query, as for a search in an approximate index of `item_vectors`.

        Args:
            rows: The queries, as for `recommend`.
            options: As for `recommend`.

        Returns:
            float32 [rows, dim]. Each has the length 1, and an item's score is its dot product with it.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.workflow import train_retriever
            >>> rows = {"user": ["ann", "bob"] * 50, "item": ["tea", "jam"] * 50}
            >>> fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item")], rows)
            >>> towers = {"query": ["user"], "item": ["item"]}
            >>> retriever = train_retriever(fitted, rows, rows, **towers, output="run", progress=False)
            >>> scores = retriever.query_vectors([{"user": "ann"}]) @ retriever.item_vectors.T
            >>> retriever.items[scores.argmax()]
            'tea'
        """
        return np.concatenate([self._vectors(columns) for columns in self._chunks(rows, [], 1, options)])

    def recommend(self, rows: Any, k: int, exclude: str | None = None, **options: Any) -> np.ndarray:
        """Finds the exact best items for each query.

        Args:
            rows: A table or a path, as in `sparkfeat.fit`, with the columns of the query's features. With a store, it
                has the keys and the time in place of the features over time.
            k: How many items each query gets, up to 100,000.
            exclude: A column with a list of the items that a query must not get, such as its history. All of a list
                counts, whatever a feature's `max_length` is. With a store, it may be one of the features over time.
            options: The reading options of `sparkfeat.fit`.

        Returns:
            The items' own values, as objects [rows, k], best first. If a query has fewer than k items left, None fills
            the end of its row.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.workflow import train_retriever
            >>> rows = {"user": ["ann", "bob"] * 50, "item": ["tea", "jam"] * 50}
            >>> fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item")], rows)
            >>> towers = {"query": ["user"], "item": ["item"]}
            >>> retriever = train_retriever(fitted, rows, rows, **towers, output="run", progress=False)
            >>> retriever.recommend([{"user": "ann", "had": ["tea"]}], k=2, exclude="had").tolist()
            [['jam', None]]
        """
        k, lists = whole_number("k", k, 1, MAX_K), _optional("exclude", exclude)
        best = (self._best(columns, k, exclude)[0] for columns in self._chunks(rows, lists, k, options))
        return np.concatenate([self._items.objects(indices) for indices in best])

    def evaluate(
        self,
        rows: Any,
        k: int = 10,
        exclude: str | None = None,
        *,
        by: str | Sequence[str] | None = None,
        **options: Any,
    ) -> "pd.DataFrame":
        """Measures where each row's own item comes among all the items of the catalogue.

        A Spark DataFrame is searched and measured on the executors, in one action, and they need torch.

        Args:
            rows: Queries as for `recommend`, or a Spark DataFrame, each with the column of its item. An item that is
                not in the catalogue, or that is excluded, counts as missed.
            k: How many items each query gets.
            exclude: As for `recommend`.
            by: One or more columns whose values make slices, as in `Predictor.evaluate`.
            options: As for `recommend`.

        Returns:
            A pandas DataFrame with the row `all`, and one for each value of `by`. Its columns are `rows`, and the means
            of `recall`, `ndcg` and `mrr`, which are 1, 1 / log2(1 + rank) and 1 / rank for an item among the first k,
            and otherwise 0. They are weighted if the rows have the column of the fitted `Weight`.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.workflow import train_retriever
            >>> rows = {"user": ["ann", "bob"] * 50, "item": ["tea", "jam"] * 50}
            >>> fitted = sf.fit([sf.Categorical("user"), sf.Categorical("item")], rows)
            >>> towers = {"query": ["user"], "item": ["item"]}
            >>> retriever = train_retriever(fitted, rows, rows, **towers, output="run", progress=False)
            >>> table = retriever.evaluate({"user": ["ann", "ann"], "item": ["tea", "jam"]}, k=2)
            >>> table.loc["all", ["recall", "mrr"]].tolist()
            [1.0, 0.75]
        """
        from sparkfeat.torch.evaluation_frame import as_frame  # It imports pandas, which serving can do without.

        return as_frame(evaluate(self, rows, self._question(k, exclude, by), options))

    def __repr__(self) -> str:
        return f"<Retriever of {len(self._items):,} items>"

    def _question(self, k: Any, exclude: Any, by: Any) -> RankQuestion:
        _optional("exclude", exclude)
        weight = next((feature.columns[0] for feature in self.fitted.features if isinstance(feature, Weight)), None)
        return RankQuestion(self._items.column, exclude, key_columns("by", by), whole_number("k", k, 1, MAX_K), weight)

    def _builder(self, is_connect: bool) -> Callable[[], "Retriever"]:
        """What makes the retriever in a worker. It travels whole, unless it is large and in a saved run."""
        towers, items = self._towers, Items(self._items.values, self._items.column)
        size = self.item_vectors.nbytes + sum(tensor.nbytes for tensor in towers.parameters())
        if size > SHIPPED_BYTES and self._run:
            return partial(_load_unchanged, *self._run, self.store)
        if size > SHIPPED_BYTES and is_connect:
            raise SparkfeatError(
                f"The retriever takes {size >> 20:,} MiB, and Spark Connect is sent at most {SHIPPED_BYTES >> 20}. "
                "Save it where the executors can read it, and evaluate Retriever.load of that folder."
            )
        if towers.item.bias.device.type != "cpu":
            towers = copy.deepcopy(towers).cpu()
        return partial(Retriever, towers, self.fitted, items, self.item_vectors, self.events, self.store)

    def _chunks(self, data: Any, more: Sequence[str], k: int, options: Mapping[str, Any]) -> Iterator[Columns]:
        """The query's columns and `more`, some rows at a time. No rows give one chunk."""
        if hasattr(data, "mapInArrow"):
            raise SparkfeatError(
                "The rows are a Spark DataFrame. Recommend for it with sparkfeat.workflow.Recommender(run, k), or give "
                "its path or toPandas()."
            )
        rows = min(_CHUNK_ROWS, _CHUNK_RESULTS // k)
        if self._queries._lookup:
            yield from self._queries._lookup.joined_chunks(data, options, rows, more)
            return
        inputs = self._queries._inputs
        names = list(dict.fromkeys([*inputs._input_columns, *more]))
        with explaining_derived(self._queries._derived, GIVE_A_STORE):
            if is_table(data) and not options:
                parts: Any = [self.fitted._read_table(data, names)]
            else:
                source = open_source(data, self.fitted.select(self._reading(names)), names, options)
                source.require_encodable(inputs)
                source.column_types(more)  # It refuses a missing one, and knows all the columns that the table has.
                batches = source.batches(names)
                first = next(batches, dict.fromkeys(names, ()))
                parts = (read_columns(batch, names) for batch in itertools.chain([first], batches))
        for part in parts:
            for start in range(0, max(len(part[names[0]]), 1), rows):
                yield {name: values.slice(start, rows) for name, values in part.items()}

    def _reading(self, columns: Sequence[str]) -> list[str]:
        """The features that read only these columns."""
        return [feature.name for feature in self.fitted.features if set(feature.columns) <= set(columns)]

    def _vectors(self, columns: Columns) -> np.ndarray:
        batches = self._queries._encoded(columns, self._queries._monitor)
        return self._queries._results_of(batches, with_probabilities=False)[NO_LABEL].prediction.astype(np.float32)

    def _best(self, columns: Columns, k: int, exclude: str | None) -> tuple[np.ndarray, np.ndarray]:
        """The indices and the scores of `top_k`, for a chunk."""
        excluded = None if exclude is None else self._excluded(columns[exclude], exclude)
        return top_k(self._vectors(columns), self.item_vectors, k, excluded)

    def _excluded(self, lists: pa.Array, column: str) -> tuple[np.ndarray, np.ndarray]:
        if not null_mask(lists).all():
            require_lists("exclude", column, type_name(lists.type))
        values, lengths = read_steps(lists, column, None)
        indices = self._items.find(values, column)
        rows = np.repeat(np.arange(len(lengths)), lengths)
        return rows[indices != ABSENT], indices[indices != ABSENT]


RANK_METRICS = METRICS[RETRIEVAL]


def _optional(argument: str, column: str | None) -> list[str]:
    return [] if column is None else [some_text(argument, column)]


def rank_gains(best: np.ndarray, wanted: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric for each row, from the indices of its best items [rows, k] and of its own item [rows]."""
    return gains_at(ranks_of(best, wanted))


def require_lists(argument: str, column: str, type_: str) -> None:
    if element(type_) == type_ != "null":
        raise SparkfeatError(
            f"{argument} must name a column of lists, but {column!r} holds {type_}. Collect each query's items in one."
        )


def _load_unchanged(folder: Location, digest: str, store: EventStore | None) -> Retriever:
    retriever, found = read_retriever(folder, store, is_shared=True)
    if found != digest:
        raise SparkfeatError(f"The model in {folder} has changed since it was loaded. Load it again.")
    return retriever


def item_vectors(towers: TwoTowers, catalogue: Catalogue) -> np.ndarray:
    """float32 [items, dim]."""
    device = towers.item.bias.device
    vectors = np.empty((len(catalogue.items), towers._options["dim"]), np.float32)
    with evaluation_mode(towers.item), torch.inference_mode():
        for start in range(0, len(vectors), _CHUNK_ROWS):
            indices = np.arange(start, min(start + _CHUNK_ROWS, len(vectors)))
            vectors[indices] = towers.item(catalogue.batch(indices, device)).cpu().numpy()
    if not np.isfinite(vectors).all():
        [value] = catalogue.items.objects(np.flatnonzero(~np.isfinite(vectors).all(axis=1))[:1])
        raise SparkfeatError(f"The vector of item {value!r:.80} is not finite. Check it for an extreme number.")
    return vectors


def read_retriever(
    folder: PathLike, store: EventStore | PathLike | None = None, is_shared: bool = False
) -> tuple[Retriever, str]:
    """As `Retriever.load`, with the digest of the very model that was read. `is_shared` is as in `read_run`."""
    run = read_run(folder, is_shared=is_shared)
    if run.catalogue is None or not isinstance(run.network, TwoTowers):
        raise SparkfeatError(
            f"{folder} holds no retriever. Open it with Predictor.load, or give a run of train_retriever."
        )
    stored = pa.ipc.open_stream(pa.py_buffer(run.catalogue["items"].numpy())).read_all()
    items = Items(stored.column(0).combine_chunks(), stored.column_names[0])
    retriever = Retriever(run.network, run.fitted, items, run.catalogue["vectors"].numpy(), run.events, store)
    retriever._run = locate(folder), run.digest
    return retriever, run.digest
