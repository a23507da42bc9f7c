"""Scores two models on the same rows in one pass, here or on Spark's executors, for a `Comparison`.

Each model reads its inputs from columns of its own choice. The labels, weights, groups and slices are read once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError, listed, suggest
from sparkfeat.features.outputs import Target
from sparkfeat.metrics.blocks import BlockTally
from sparkfeat.metrics.bootstrap import compare_slices
from sparkfeat.metrics.comparison import Comparison, Difference, Slice
from sparkfeat.metrics.figures import metrics_of
from sparkfeat.metrics.keys import NO_GROUP, OVERALL, Keys, require_key_types, row_ids
from sparkfeat.metrics.report import NO_ROWS, slice_values
from sparkfeat.metrics.scored import RETRIEVAL, Scored
from sparkfeat.metrics.tally import Tallies
from sparkfeat.torch import evaluation
from sparkfeat.torch.evaluation import Question, ScoredRows
from sparkfeat.torch.lookup import Columns
from sparkfeat.torch.predictor import Predictor
from sparkfeat.torch.retriever import Retriever
from sparkfeat.torch.retriever_evaluation import RankQuestion, score_ranks

_LOSSES = {"regression": "rmse", RETRIEVAL: "ndcg"}  # For the other tasks it is log_loss.
_RANKED_RESULTS = 1 << 21  # A retriever's rows at a time, times k.
# With other values in a shared vocabulary, the other metrics are of other classes.
_WHATEVER_THE_CLASSES = ("top_k_accuracy", "accuracy")
_SIDES = ("run", "against")


@dataclass(frozen=True)
class Side(ABC):
    """One of the two models, and what it is asked."""

    model: Any
    question: Any
    renamed: Mapping[str, str] = field(default_factory=dict)  # The columns that the rows have under other names.

    @staticmethod
    def of(model: Predictor | Retriever, question: Question | RankQuestion) -> "Side":
        return (_RetrieverSide if isinstance(model, Retriever) else _PredictorSide)(model, question)

    @property
    def names(self) -> dict[str, str]:
        """The name in the rows of each column that it reads."""
        return {name: self.renamed.get(name, name) for name in replace(self.question, by=[]).columns(self.model)}

    def reading(self, renamed: Mapping[str, str]) -> "Side":
        """The same, with some of its inputs under other names."""
        return replace(self, renamed=renamed)

    @property
    @abstractmethod
    def predictor(self) -> Predictor:
        """What encodes the inputs."""

    @property
    @abstractmethod
    def targets(self) -> dict[str, Target]: ...

    @property
    @abstractmethod
    def label_columns(self) -> dict[str, str]: ...

    @property
    def rows_at_a_time(self) -> int:
        return self.predictor._batch_rows

    @abstractmethod
    def score(self, columns: Columns, rows_before: int) -> dict[str, Scored]: ...

    @abstractmethod
    def builder(self, is_connect: bool) -> Callable[[], Any]:
        """What makes the model in a worker."""


class _PredictorSide(Side):
    @property
    def predictor(self) -> Predictor:
        return self.model

    @property
    def targets(self) -> dict[str, Target]:
        return {name: self.model.fitted.layout.targets[name] for name in self.question.labels}

    @property
    def label_columns(self) -> dict[str, str]:
        return {name: self.model.fitted._optional_columns[name] for name in self.question.labels}

    def score(self, columns: Columns, rows_before: int) -> dict[str, Scored]:
        return evaluation.score_labels(self.model, self.question, columns, rows_before)

    def builder(self, is_connect: bool) -> Callable[[], Any]:
        return evaluation.builder(self.model, is_connect)


class _RetrieverSide(Side):
    def reading(self, renamed: Mapping[str, str]) -> Side:
        """Both must leave the same items out, even if an input of that name has another meaning."""
        exclude = self.question.exclude
        if exclude not in renamed:
            return super().reading(renamed)
        alias = f"{exclude} of the configuration"
        return replace(self, question=replace(self.question, exclude=alias), renamed={**renamed, alias: exclude})

    @property
    def predictor(self) -> Predictor:
        return self.model._queries

    @property
    def targets(self) -> dict[str, Target]:
        return {self.question.item: self.question.target(self.model)}

    @property
    def label_columns(self) -> dict[str, str]:
        return {self.question.item: self.question.item}

    @property
    def rows_at_a_time(self) -> int:
        return min(super().rows_at_a_time, _RANKED_RESULTS // self.question.k)

    def score(self, columns: Columns, rows_before: int) -> dict[str, Scored]:
        return score_ranks(self.model, self.question, columns)

    def builder(self, is_connect: bool) -> Callable[[], Any]:
        return self.model._builder(is_connect)


class Pair:
    """Two models that predict the same thing. The weights of the rows are those of the first."""

    def __init__(self, sides: Sequence[Side], group: list[str], metric: str | None) -> None:
        self.group, self.by, self.k = group, sides[0].question.by, sides[0].question.k
        self._given_metric = metric
        _require_same_labels(*sides)
        self._other_classes = [label for label in sides[0].targets if not _has_same_classes(label, *sides)]
        self.sides: list[Side] = list(sides)
        self.sides[1] = replace(sides[1], question=replace(sides[1].question, weight=None))
        if isinstance(sides[0], _PredictorSide):
            self.sides = [replace(side, question=replace(side.question, group=[])) for side in self.sides]
        self._deciding()  # A wrong metric is refused before any row is read.

    @property
    def columns(self) -> list[str]:
        """All that is read of the rows."""
        read = [name for side in self.sides for name in side.names.values()]
        return list(dict.fromkeys([*read, *self.group, *self.by]))

    def compare(self, rows: Any) -> Comparison:
        """`rows` is a `Source` or a Spark DataFrame."""
        on_spark = hasattr(rows, "mapInArrow")
        reports, keys, types = self._on_spark(rows) if on_spark else self._here(rows)
        found = {(part["slice"], label): part for report in reports for label in report for part in report[label]}
        if not found:
            raise SparkfeatError(NO_ROWS)
        labels, metrics = list(self.sides[0].targets), self._metrics()

        def slice_of(id_: int, values: tuple[Any, ...]) -> Slice:
            differences = {
                name: Difference(metric, *found[id_, label]["metrics"][metric])
                for name, (label, metric) in metrics.items()
            }
            return Slice(values, found[id_, labels[0]]["rows"], found[id_, labels[0]]["blocks"], differences)

        by_types = [(self.sides[0].model.fitted._source_types | types)[name] for name in self.by]
        slices = [slice_of(id_, values) for id_, values in slice_values(keys, by_types).items()]
        skill = {label: found[OVERALL, label].get("skill", [None, None]) for label in labels}
        return Comparison(self._deciding(), self.group, self.by, self.k, slice_of(OVERALL, ()), slices, skill)

    def _tallies(self) -> Tallies:
        return Tallies(
            {
                f"{role} {label}": BlockTally(target, self.k, bool(self.group))
                for role, side in zip(_SIDES, self.sides, strict=True)
                for label, target in side.targets.items()
            }
        )

    def _metrics(self) -> dict[str, tuple[str, str]]:
        """The label and the metric of each name."""
        labels, tallies = self.sides[0].targets, self._tallies().by_label
        return {
            metric if len(labels) == 1 else f"{metric}_{label}": (label, metric)
            for label in labels
            for metric in (
                _WHATEVER_THE_CLASSES if label in self._other_classes else metrics_of(tallies[f"run {label}"])
            )
        }

    def _deciding(self) -> list[str]:
        """The metric that was given, or else each label's loss."""
        metrics, given = self._metrics(), self._given_metric
        if given in (None, "loss"):
            losses = {label: _LOSSES.get(target.task, "log_loss") for label, target in self.sides[0].targets.items()}
            losses |= dict.fromkeys(self._other_classes, _WHATEVER_THE_CLASSES[0])
            return [name for name, (label, metric) in metrics.items() if losses[label] == metric]
        if given not in metrics:
            needs_group = " group_auc and ndcg need evaluate.group." if not self.group else ""
            raise SparkfeatError(f"These runs have no metric {given!r:.80}. {suggest(given, metrics)}{needs_group}")
        return [str(given)]

    def _narrow(self, present: Sequence[str]) -> None:
        """Leaves out a weight that the rows lack. Every label must be there, since each is judged."""
        side = self.sides[0]
        fitted, weight = side.model.fitted, side.question.weight
        if isinstance(side, _PredictorSide):
            for label in side.question.labels:
                weight = replace(side.question, labels=[label]).among(fitted, present).weight
        elif weight not in [*present, *fitted._names_among(present)]:
            weight = None
        self.sides[0] = replace(side, question=replace(side.question, weight=weight))

    def _here(self, source: Any) -> tuple[list[Any], dict[int, Keys], dict[str, str]]:
        self._narrow(source.columns)
        types = source.column_types(self.columns)
        for side in self.sides:
            evaluation.checked_features(side.model.fitted, {name: types[own] for name, own in side.names.items()})
        require_key_types({name: types[name] for name in [*self.group, *self.by]})
        tallies = self._tallies()
        for scored in _score(self.sides, self.group, self.by, source.batches(self.columns), self.columns):
            tallies.count(*scored)
        for tally in tallies.by_label.values():
            for step in tally.steps:
                step(tally)
        return [_report(tallies)], tallies.keys, types

    def _on_spark(self, df: Any) -> tuple[list[Any], dict[int, Keys], dict[str, str]]:
        from sparkfeat.spark.schema import column_types, is_connect, readable_names
        from sparkfeat.spark.tasks import Payload, task_monitor

        self._narrow(readable_names(df))
        for number, side in enumerate(self.sides):
            names, _ = evaluation.checked_columns(df, side.model.fitted, list(side.names), side.renamed)
            self.sides[number] = replace(side, renamed=names)
        types = column_types(df, [*self.group, *self.by])
        require_key_types(types)

        builders = [side.builder(is_connect(df)) for side in self.sides]
        classes = set().union(*(evaluation.shipped_classes(side.predictor) for side in self.sides))
        classes |= {type(feature) for side in self.sides for feature in side.model.fitted.features}
        payload = Payload(partial(_build_all, builders), df, classes)
        monitors = [task_monitor(side.predictor._inputs, df) for side in self.sides]
        bare = [replace(side, model=None) for side in self.sides]
        group, by, columns = self.group, self.by, self.columns  # The task must not hold `self`, and so the models.

        def score_task(models: list[Any], batches: Iterable[pa.RecordBatch]) -> Iterator[ScoredRows]:
            sides = [replace(side, model=model) for side, model in zip(bare, models, strict=True)]
            for side, monitor in zip(sides, monitors, strict=True):
                side.predictor._monitor = monitor
            return _score(sides, group, by, batches, columns)

        names = dict(zip(columns, columns, strict=True))
        return *evaluation.count_on_spark(df, names, payload, score_task, self._tallies(), _report), types


def _require_same_labels(new: Side, earlier: Side) -> None:
    described = [
        {name: (side.label_columns[name], target.task) for name, target in side.targets.items()}
        for side in (new, earlier)
    ]
    if described[0] != described[1]:
        now, before = (
            ", ".join(f"{name!r} ({task} of {column!r})" for name, (column, task) in own.items()) for own in described
        )
        raise SparkfeatError(
            f"The run predicts {now}, but the earlier one {before}, so their metrics cannot be compared. "
            "Give a run with the same labels."
        )


def _has_same_classes(label: str, new: Side, earlier: Side) -> bool:
    """Only a shared vocabulary may have others. A value that is not in it is then a miss."""
    targets = [side.targets[label] for side in (new, earlier)]
    if targets[0].task in ("regression", RETRIEVAL):
        return True
    if targets[0].reserved and targets[1].reserved:
        vocabularies = [side.model.fitted._label_fit(label)._vocabulary.keys for side in (new, earlier)]
        return targets[0] == targets[1] and bool(vocabularies[0].equals(vocabularies[1]))
    by_name = [side.model.classes for side in (new, earlier)]
    now, before = ((own[label] if isinstance(own, dict) else own).tolist() for own in by_name)
    if now != before and list(map(str, now)) != list(map(str, before)):
        raise SparkfeatError(
            f"Label {label!r} has the classes {listed(now)} in the run, but {listed(before)} in the earlier one, so "
            "their metrics cannot be compared. List the same classes in both, with the label's option classes."
        )
    return True


def _score(
    sides: Sequence[Side], group: list[str], by: list[str], batches: Iterable[pa.RecordBatch], names: list[str]
) -> Iterator[ScoredRows]:
    def score_part(columns: Columns, rows_before: int) -> ScoredRows:
        read = [{name: columns[own] for name, own in side.names.items()} for side in sides]
        new, earlier = (side.score(own, rows_before) for side, own in zip(sides, read, strict=True))
        by_label = {}
        for label, target in sides[0].targets.items():
            if not target.reserved and not np.array_equal(new[label].label, earlier[label].label):
                raise SparkfeatError(
                    f"The two runs read the label {label!r} as different values, so their metrics cannot be compared. "
                    "Store it in the type that both were fitted on."
                )
            by_label[f"run {label}"] = new[label]
            by_label[f"against {label}"] = replace(earlier[label], weight=new[label].weight)
        by_label, keys = evaluation.with_keys(by_label, columns, group, by)
        ids = _row_ids(sides, read, by_label)
        return ScoredRows({name: replace(scored, row=ids) for name, scored in by_label.items()}, keys)

    return evaluation.score_in_parts(batches, names, min(side.rows_at_a_time for side in sides), score_part)


def _row_ids(sides: Sequence[Side], read: Sequence[Columns], by_label: Mapping[str, Scored]) -> np.ndarray:
    """They hash the encoded inputs, since the last digits of a network's outputs depend on the rest of the batch."""
    first = next(iter(by_label.values()))
    if first.group is not None and (first.group != NO_GROUP).all():
        return first.group
    parts: list[Any] = [first.weight] if first.slice is None else [first.weight, first.slice]
    for side, columns in zip(sides, read, strict=True):
        inputs = side.predictor._inputs
        for encoded in inputs._encoder.encode_columns({name: columns[name] for name in inputs._input_columns}).values():
            parts += encoded if isinstance(encoded, list) else [encoded]
    # A retriever's label is its item, which shows only in the rank.
    parts += [scored.rank if isinstance(sides[0], _RetrieverSide) else scored.label for scored in by_label.values()]
    return row_ids(parts, len(first.weight))


def _report(tallies: Tallies) -> dict[str, list[dict[str, Any]]]:
    by_name: dict[str, Any] = tallies.by_label
    labels = [name.removeprefix("run ") for name in by_name if name.startswith("run ")]
    return {label: list(compare_slices(by_name[f"run {label}"], by_name[f"against {label}"])) for label in labels}


def _build_all(builders: Sequence[Callable[[], Any]]) -> list[Any]:
    return [build() for build in builders]
