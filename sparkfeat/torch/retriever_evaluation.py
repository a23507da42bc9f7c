"""`Retriever.evaluate`: finds the rank of each row's own item, and hands the ranks to `sparkfeat.metrics`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.columns.types import type_name
from sparkfeat.features.outputs import Target
from sparkfeat.features.specs import classes_of
from sparkfeat.metrics.figures import finish
from sparkfeat.metrics.keys import require_key_types
from sparkfeat.metrics.report import Evaluation
from sparkfeat.metrics.scored import RETRIEVAL, Scored
from sparkfeat.metrics.tally import Tallies, Tally
from sparkfeat.sources.open import open_source, refuse_options
from sparkfeat.torch.catalogue import no_item
from sparkfeat.torch.evaluation import (
    ScoredRows,
    checked_columns,
    measure_on_spark,
    reading_only,
    slice_types,
    with_keys,
)
from sparkfeat.torch.lookup import Columns, explaining_derived
from sparkfeat.vocabulary.memory import ABSENT

GIVE_A_STORE = "give store= to Retriever.load, or join the rows first with retriever.events.join(rows, tables)"

_Retriever = Any  # Its module imports this one.


@dataclass(frozen=True)
class RankQuestion:
    """What to measure, and which columns that takes."""

    item: str
    exclude: str | None
    by: list[str]
    k: int
    weight: str | None = None  # The column of the fitted `Weight`. `evaluate` drops it if the rows lack it.

    @property
    def further_columns(self) -> list[str]:
        """What is read beside the query."""
        return list(dict.fromkeys([self.item, *filter(None, [self.exclude, self.weight]), *self.by]))

    def columns(self, retriever: _Retriever) -> list[str]:
        """All that is read, less what a store adds."""
        queries = retriever._queries
        if not queries._lookup:
            return list(dict.fromkeys([*queries._inputs._input_columns, *self.further_columns]))
        stored = [name for name in self.further_columns if name not in retriever.events.columns]
        return list(dict.fromkeys([*queries._lookup.request_columns, *stored]))

    def target(self, retriever: _Retriever) -> Target:
        return Target(RETRIEVAL, len(retriever._items), name=self.item)

    def tallies(self, retriever: _Retriever) -> Tallies:
        return Tallies({self.item: Tally(self.target(retriever), self.k, has_groups=False)})


def evaluate(retriever: _Retriever, rows: Any, question: RankQuestion, options: Mapping[str, Any]) -> Evaluation:
    if hasattr(rows, "mapInArrow"):
        refuse_options([name for name in options if options[name] is not None], "is not for a Spark DataFrame")
        return _evaluate_on_spark(retriever, rows, question)
    if question.weight:
        rows = rows.read_all() if isinstance(rows, pa.RecordBatchReader) else rows  # It can be read only once.
        names = question.columns(retriever)
        if question.weight not in open_source(rows, reading_only(retriever.fitted, names), names, options).columns:
            question = replace(question, weight=None)
    tallies, types = question.tallies(retriever), dict.fromkeys(question.by, "null")
    for columns in _chunks(retriever, rows, question, options):
        types |= {name: type_name(columns[name].type) for name in types if types[name] == "null"}
        require_key_types({name: type_ for name, type_ in types.items() if type_ != "null"})
        tallies.count(*_score_chunk(retriever, question, columns))
    types = {name: retriever.fitted._source_types.get(name, type_) for name, type_ in types.items()}
    by = slice_types(types, tallies, retriever.fitted, rows, options)
    return Evaluation.of({question.item: [finish(tallies.by_label[question.item])]}, tallies.keys, by, [], question.k)


def score_ranks(retriever: _Retriever, question: RankQuestion, columns: Columns) -> dict[str, Scored]:
    items = columns[question.item]
    if null_mask(items).any():
        raise no_item(question.item)
    best, _ = retriever._best(columns, question.k, question.exclude)
    scored = Scored.of_ranks(ranks_of(best, retriever._items.find(items, question.item)))
    if question.weight:
        given = {question.weight: columns[question.weight]}
        encoder = reading_only(retriever.fitted, given)._encoder
        encoder.encode_columns(given)  # It refuses a null or negative weight, but rounds the others to float32.
        weight = read_numbers(encoder._cleaned(given)[question.weight], question.weight)
        scored = replace(scored, weight=weight.astype(np.float64))
    return {question.item: scored}


def ranks_of(best: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The rank of each row's own item [rows] among its best ones [rows, k], from 1. It is 0 for one that was missed."""
    is_hit = (best == wanted[:, None]) & (best != ABSENT)
    return np.where(is_hit.any(axis=1), is_hit.argmax(axis=1) + 1, 0)


def _chunks(retriever: _Retriever, rows: Any, question: RankQuestion, options: Mapping[str, Any]) -> Iterator[Columns]:
    chunks = retriever._chunks(rows, question.further_columns, question.k, options)
    return (columns for columns in chunks if len(columns[question.item]))


def _score_chunk(retriever: _Retriever, question: RankQuestion, columns: Columns) -> ScoredRows:
    return with_keys(score_ranks(retriever, question, columns), columns, [], question.by)


def _evaluate_on_spark(retriever: _Retriever, df: Any, question: RankQuestion) -> Evaluation:
    from sparkfeat.spark.schema import is_connect, readable_names
    from sparkfeat.spark.tasks import Payload, task_monitor

    fitted, queries = retriever.fitted, retriever._queries
    if question.weight not in [*readable_names(df), *fitted._names_among(readable_names(df))]:
        question = replace(question, weight=None)
    if queries._lookup:
        queries._lookup.require_unjoined(df.columns)
    with explaining_derived(queries._derived, GIVE_A_STORE):
        names, types = checked_columns(df, fitted, question.columns(retriever))
    require_key_types({name: types[name] for name in question.by if name in types})
    payload = Payload(retriever._builder(is_connect(df)), df, classes_of(fitted.features))
    monitor = task_monitor(queries._inputs, df)

    def score_task(in_worker: _Retriever, batches: Iterable[pa.RecordBatch]) -> Iterator[ScoredRows]:
        in_worker._queries._monitor = monitor
        for batch in batches:
            for columns in _chunks(in_worker, dict(zip(names, batch.columns, strict=True)), question, {}):
                yield _score_chunk(in_worker, question, columns)

    figures, keys = measure_on_spark(df, names, payload, score_task, question.tallies(retriever))
    by = {name: (fitted._source_types | types).get(name, "string") for name in question.by}
    return Evaluation.of(figures, keys, by, [], question.k)
