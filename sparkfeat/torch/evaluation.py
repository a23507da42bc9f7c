"""`Predictor.evaluate`: scores labelled rows, here or on Spark's executors, and hands them to `sparkfeat.metrics`."""

import copy
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from sparkfeat.columns.arrays import read_columns
from sparkfeat.columns.numbers import read_numbers
from sparkfeat.errors import SparkfeatError, listed, suggest, whole_number
from sparkfeat.features.specs import classes_of
from sparkfeat.features.weight import Weight
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.metrics.figures import Figures, figures_of, finish
from sparkfeat.metrics.keys import Keys, group_ids, key_columns, require_key_types, slice_ids
from sparkfeat.metrics.report import Evaluation
from sparkfeat.metrics.scored import Scored
from sparkfeat.metrics.tally import GROUPED_TASKS, Tallies, Tally
from sparkfeat.sources.open import is_path, local_format, open_source, refuse_options
from sparkfeat.storage.listing import are_plain_integers
from sparkfeat.storage.paths import locate
from sparkfeat.torch.lookup import Columns, explaining_derived
from sparkfeat.torch.outputs import outputs_by_label, require_finite

_Predictor = Any  # Its module imports this one.

_COUNTED_SCORES = 1 << 18  # So many are counted together.
SHIPPED_BYTES = 100 << 20  # Of weights. A Connect message stops at 128 MiB.


class ScoredRows(NamedTuple):
    by_label: dict[str, Scored]
    keys: dict[int, Keys]  # Of their slices.


_ScoreTask = Callable[[Any, Iterable[pa.RecordBatch]], Iterable[ScoredRows]]  # It takes the model, and a task's rows.


@dataclass(frozen=True)
class Question:
    """What to measure, and which columns that takes."""

    labels: list[str]
    weight: str | None  # The feature's name, if the rows have its column.
    group: list[str]
    by: list[str]
    k: int

    @classmethod
    def checked(cls, fitted: FittedFeatures, group: Any, by: Any, k: Any, label: Any) -> "Question":
        """For rows that have every column. `among` narrows it."""
        targets = fitted.layout.targets
        if label is not None and (not isinstance(label, str) or label not in targets):
            raise SparkfeatError(f"No label is called {label!r:.80}. {suggest(label, targets)}")
        labels = [name for name, target in targets.items() if label in (None, name) and not target.per_step]
        if not labels:
            raise SparkfeatError("evaluate needs a model whose label has one value a row. Measure what predict gives.")
        weight = next((feature.name for feature in fitted.features if isinstance(feature, Weight)), None)
        return cls(labels, weight, key_columns("group", group), key_columns("by", by), whole_number("k", k, 1))

    def among(self, fitted: FittedFeatures, present: Sequence[str]) -> "Question":
        """Without the labels and the weight that the rows lack."""
        columns = fitted._optional_columns
        labels = [name for name in self.labels if columns[name] in present]
        if not labels:
            missing = columns[self.labels[0]]
            raise SparkfeatError(f"Label column {missing!r} is not in the data. evaluate needs it, so add it.")
        if self.group and not can_rank(fitted, labels):
            raise SparkfeatError(
                f"group ranks rows by one number each, which needs a binary or regression label, but {listed(labels)} "
                "has classes. Leave group out, or give it as by."
            )
        return replace(self, labels=labels, weight=self.weight if columns.get(self.weight or "") in present else None)

    def truth(self, fitted: FittedFeatures) -> FittedFeatures:
        """The labels and the weight."""
        return fitted._without(f.name for f in fitted.features if f.name not in (*self.labels, self.weight))

    def stored_keys(self, predictor: _Predictor) -> list[str]:
        """The columns of `group` and `by`, less those that the predictor's store adds."""
        added = predictor._derived if predictor._lookup else []
        return [name for name in dict.fromkeys([*self.group, *self.by]) if name not in added]

    def columns(self, predictor: _Predictor) -> list[str]:
        """All that is read."""
        inputs = predictor._lookup.request_columns if predictor._lookup else predictor._inputs._input_columns
        truth = self.truth(predictor.fitted)._input_columns
        return list(dict.fromkeys([*inputs, *truth, *self.stored_keys(predictor)]))

    def tallies(self, fitted: FittedFeatures) -> Tallies:
        return Tallies({name: Tally(fitted.layout.targets[name], self.k, bool(self.group)) for name in self.labels})


def can_rank(fitted: FittedFeatures, labels: Iterable[str]) -> bool:
    return any(fitted.layout.targets[name].task in GROUPED_TASKS for name in labels)


def evaluate(predictor: _Predictor, rows: Any, question: Question, options: Mapping[str, Any]) -> Evaluation:
    with explaining_derived([] if predictor._lookup else predictor._derived):
        if hasattr(rows, "mapInArrow"):
            refuse_options([name for name in options if options[name] is not None], "is not for a Spark DataFrame")
            return _evaluate_on_spark(predictor, rows, question)
        return _evaluate_here(predictor, rows, question, options)


def _evaluate_here(predictor: _Predictor, rows: Any, question: Question, options: Mapping[str, Any]) -> Evaluation:
    fitted = predictor.fitted
    if predictor._lookup:
        source = predictor._lookup.open(rows, fitted, options, question.stored_keys(predictor))
    else:
        source = open_source(rows, fitted, question.columns(predictor), options)
        source.require_encodable(predictor._inputs)
    question = question.among(fitted, source.columns)
    source.require_encodable(question.truth(fitted))
    types = source.column_types(question.stored_keys(predictor))
    require_key_types(types)

    tallies = question.tallies(fitted)
    for scored in score(predictor, question, source.batches(question.columns(predictor)), options):
        tallies.count(*scored)
    by = slice_types(
        {name: (fitted._source_types | types)[name] for name in question.by}, tallies, fitted, rows, options
    )
    figures = {label: [finish(tally)] for label, tally in tallies.by_label.items()}
    return Evaluation.of(figures, tallies.keys, by, question.group, question.k)


def slice_types(
    types: Mapping[str, str], tallies: Tallies, fitted: FittedFeatures, rows: Any, options: Mapping[str, Any]
) -> dict[str, str]:
    """The types that the columns of `by` are shown in. In CSV, one that no feature reads is text so far."""
    shown = dict(types)
    if is_path(rows) and local_format(locate(rows), options) == "csv":
        for position, name in enumerate(types):
            texts = [keys[position] for keys in tallies.keys.values()]
            is_open = name not in fitted._source_types and name not in (options.get("types") or {})
            if is_open and are_plain_integers([text.decode() for text in texts if text is not None]):
                shown[name] = "int64"
    return shown


def score(
    predictor: _Predictor, question: Question, batches: Iterable[pa.RecordBatch], options: Mapping[str, Any]
) -> Iterator[ScoredRows]:
    """Runs the network over batches of `question.columns`, and gives the scored rows in order, many at a time."""
    names = question.columns(predictor)

    def score_part(columns: Columns, rows_before: int) -> ScoredRows:
        if predictor._lookup:
            columns = predictor._lookup.joined(columns, options)
        by_label = score_labels(predictor, question, columns, rows_before)
        return with_keys(by_label, columns, question.group, question.by)

    return score_in_parts(batches, names, predictor._batch_rows, score_part)


def score_in_parts(
    batches: Iterable[pa.RecordBatch], names: list[str], rows: int, score_part: Callable[[Columns, int], ScoredRows]
) -> Iterator[ScoredRows]:
    """`score_part` takes the named columns of at most so many rows, and the number of rows before those."""
    parts: list[ScoredRows] = []
    rows_before = scores_held = 0
    for batch in batches:
        for start in range(0, batch.num_rows, rows):
            columns = read_columns(batch.slice(start, rows), names)
            parts.append(score_part(columns, rows_before))
            rows_before += len(columns[names[0]])
            scores_held += sum(scored.score.size for scored in parts[-1].by_label.values())
            if scores_held >= _COUNTED_SCORES:
                yield _concatenate(parts)
                parts, scores_held = [], 0
    if parts:
        yield _concatenate(parts)


def with_keys(by_label: Mapping[str, Scored], columns: Columns, group: Sequence[str], by: Sequence[str]) -> ScoredRows:
    """Gives the rows their groups and slices."""
    groups = group_ids({name: columns[name] for name in group}) if group else None
    slices, keys = slice_ids({name: columns[name] for name in by}) if by else (None, {})
    return ScoredRows({name: replace(scored, slice=slices, group=groups) for name, scored in by_label.items()}, keys)


def score_labels(predictor: _Predictor, question: Question, columns: Columns, rows_before: int) -> dict[str, Scored]:
    truth = question.truth(predictor.fitted)
    given = {name: columns[name] for name in truth._input_columns}
    encoded = truth.layout.stack(truth._encoder.encode_columns(given))

    def unrounded(name: str) -> np.ndarray:
        """The encoded numbers are float32, in which a standardised 0 does not come back as 0."""
        column = truth._optional_columns[name]
        return read_numbers(truth._encoder._cleaned(given)[column], column).astype(np.float64)

    outputs = _outputs(predictor, columns, question.labels)
    weight = unrounded(question.weight) if question.weight else np.ones(len(outputs[question.labels[0]]))
    by_label = {}
    for name in question.labels:
        require_finite(outputs[name], rows_before)
        target = truth.layout.targets[name]
        label = unrounded(name) if target.task == "regression" else encoded[truth.layout.label_keys[name]]
        by_label[name] = Scored.of(target, outputs[name], label, weight)
    return by_label


def _outputs(predictor: _Predictor, columns: Mapping[str, pa.Array], labels: list[str]) -> dict[str, np.ndarray]:
    """The logits, since a probability that has been rounded to 0 or 1 has no log loss."""
    parts = []
    with predictor._evaluating(), torch.inference_mode():
        for batch in predictor._encoded(columns, predictor._monitor):
            tensors = {key: torch.from_numpy(values).to(predictor._device) for key, values in batch.items()}
            rows = len(next(iter(batch.values())))
            parts.append(outputs_by_label(predictor._scores.network(tensors), predictor.fitted.layout.targets, rows))
        return {name: torch.cat([part[name] for part in parts]).cpu().double().numpy() for name in labels}


def _concatenate(parts: Sequence[ScoredRows]) -> ScoredRows:
    by_label = {name: Scored.concatenate([part.by_label[name] for part in parts]) for name in parts[0].by_label}
    return ScoredRows(by_label, {id_: keys for part in parts for id_, keys in part.keys.items()})


def _evaluate_on_spark(predictor: _Predictor, df: Any, question: Question) -> Evaluation:
    from sparkfeat.spark.schema import is_connect, readable_names
    from sparkfeat.spark.tasks import Payload, task_monitor

    fitted = predictor.fitted
    question = question.among(fitted, [*readable_names(df), *fitted._names_among(readable_names(df))])
    if predictor._lookup:
        predictor._lookup.require_unjoined(df.columns)
    names, types = checked_columns(df, fitted, question.columns(predictor))
    require_key_types({name: types[name] for name in question.stored_keys(predictor)})
    payload = Payload(builder(predictor, is_connect(df)), df, shipped_classes(predictor))
    monitor = task_monitor(predictor._inputs, df)

    def score_task(in_worker: _Predictor, batches: Iterable[pa.RecordBatch]) -> Iterator[ScoredRows]:
        in_worker._monitor = monitor
        return score(in_worker, question, batches, {})

    figures, keys = measure_on_spark(df, names, payload, score_task, question.tallies(fitted))
    by = {name: (fitted._source_types | types)[name] for name in question.by}
    return Evaluation.of(figures, keys, by, question.group, question.k)


def checked_columns(
    df: Any, fitted: FittedFeatures, columns: Sequence[str], renamed: Mapping[str, str] | None = None
) -> tuple[dict[str, str], dict[str, str]]:
    """Each column's name in the DataFrame, unless `renamed` gives it, and its type. The features must read those."""
    from sparkfeat.spark.misreadings import refuse_misreadings
    from sparkfeat.spark.schema import column_types, readable_names

    if df.isStreaming:
        raise SparkfeatError("A streaming DataFrame has no end to measure up to. Give a table, or one of its batches.")
    present = fitted._names_among(readable_names(df)) | dict(renamed or {})
    names = {name: present.get(name, name) for name in columns}
    types_in_df = column_types(df, list(names.values()))
    types = {name: types_in_df[own] for name, own in names.items()}
    refuse_misreadings(df, checked_features(fitted, types), names)
    fitted._require_files()
    return names, types


def checked_features(fitted: FittedFeatures, types: Mapping[str, str]) -> FittedFeatures:
    """Those that read only these columns. They must be able to read such types."""
    read = reading_only(fitted, types)
    if types.keys() >= set(read._input_columns):
        read._check(types)
    return read


def reading_only(fitted: FittedFeatures, columns: Iterable[str]) -> FittedFeatures:
    """Without the features that read other columns, such as the attributes of a retriever's items."""
    present = set(columns)
    return fitted._without(feature.name for feature in fitted.features if not present >= set(feature.columns))


def measure_on_spark(
    df: Any, names: Mapping[str, str], payload: Any, score_task: _ScoreTask, empty: Tallies
) -> tuple[dict[str, list[Figures]], dict[int, Keys]]:
    """As `count_on_spark`, for the figures of each label."""
    reports, keys = count_on_spark(df, names, payload, score_task, empty, _report_figures)
    return {label: [Figures(**report[label]) for report in reports] for label in empty.by_label}, keys


def _report_figures(tallies: Tallies) -> dict[str, Any]:
    return {label: asdict(figures_of(tally)) for label, tally in tallies.by_label.items()}


def count_on_spark(
    df: Any,
    names: Mapping[str, str],
    payload: Any,
    score_task: _ScoreTask,
    empty: Tallies,
    report: Callable[[Tallies], Any],
) -> tuple[list[Any], dict[int, Keys]]:
    """`reduce_on_executors` of the rows that `score_task` scores.

    Args:
        names: The name in `df` of each column that the batches are to have.
        payload: The `Payload` of a function that builds the model. A worker calls it once.
    """
    from sparkfeat.spark.evaluation import reduce_on_executors
    from sparkfeat.spark.tasks import cached_in_worker

    key = (uuid.uuid4().hex,)

    def count(batches: Iterable[pa.RecordBatch]) -> Iterator[Tallies]:
        renamed = (pa.record_batch([batch[own] for own in names.values()], names=list(names)) for batch in batches)
        for scored in score_task(cached_in_worker(key, lambda: payload.open()()), renamed):
            tallies = empty.emptied()
            tallies.count(*scored)
            yield tallies

    return reduce_on_executors(df, list(dict.fromkeys(names.values())), count, empty, report)


def shipped_classes(predictor: _Predictor) -> set[type]:
    """Those whose code may have to travel to the executors."""
    return {*classes_of(predictor.fitted.features), *map(type, predictor._scores.network.modules())}


def builder(predictor: _Predictor, is_connect: bool) -> Callable[[], _Predictor]:
    """What makes the predictor in a worker. The weights travel with it, unless they are large and in a saved run."""
    network = predictor._scores.network
    size = sum(tensor.numel() * tensor.element_size() for tensor in [*network.parameters(), *network.buffers()])
    if size > SHIPPED_BYTES and predictor._run:
        return partial(_load_unchanged, predictor.load, predictor._run, predictor.store)
    if size > SHIPPED_BYTES and is_connect:
        raise SparkfeatError(
            f"The network's weights take {size >> 20:,} MiB, and Spark Connect is sent at most {SHIPPED_BYTES >> 20}. "
            "Write it with save_run where the executors can read it, and evaluate Predictor.load of that folder."
        )
    if predictor._device.type != "cpu":
        network = copy.deepcopy(network).cpu()
    return partial(predictor._plain, network, predictor.fitted, predictor.events, predictor.store)


def _load_unchanged(load: Callable[..., _Predictor], run: tuple[Any, str, Any], store: Any) -> _Predictor:
    folder, digest, network = run
    predictor = load(folder, network, store=store)
    if predictor._run[1] != digest:
        raise SparkfeatError(f"The model in {folder} has changed since it was loaded. Load it again.")
    return predictor
