"""Sets up a training and runs it. `train` checks a caller's arguments, and then calls `run_training`, as the job does.

A run is checked against the checkpoint in its folder before it writes anything there but `prepared/`. So a refused run
leaves that checkpoint and its model as they were.
"""

import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch
from msgspec.structs import asdict
from torch import nn
from tqdm import tqdm

from sparkfeat.errors import SparkfeatError, suggest, true_or_false
from sparkfeat.events.features import EventFeatures
from sparkfeat.features import TargetEncoded
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.sources.base import joined_columns
from sparkfeat.sources.delta_log import read_contents
from sparkfeat.sources.open import READING_OPTIONS, is_path, refuse_options
from sparkfeat.sources.parsed import VALUE_OPTIONS
from sparkfeat.storage.delta_versions import at_version, delta_choice
from sparkfeat.storage.paths import Location, PathLike, locate
from sparkfeat.torch import Predictor
from sparkfeat.torch.runs import Network, require_usable_events
from sparkfeat.workflow.config_schema import Place, Training, Vectors, default_holdout, defaults_by_data, given_options
from sparkfeat.workflow.training.checkpoint import Checkpoint, Plan
from sparkfeat.workflow.training.loop import Run
from sparkfeat.workflow.training.networks import NETWORK_OPTIONS, initial_network, shape_of_run
from sparkfeat.workflow.training.ranks import Ranks, join_ranks
from sparkfeat.workflow.training.report import curves_html, show_scores
from sparkfeat.workflow.training.splits import (
    PetastormFeed,
    Split,
    copy_rows,
    is_raw_path,
    needs_mixing,
    open_split,
    require_petastorm,
)

if TYPE_CHECKING:
    from sparkfeat.workflow.training.tracking import Tracker

logger = logging.getLogger("sparkfeat")


def train(
    fitted: FittedFeatures,
    train: Any,
    validation: Any,
    *,
    output: PathLike,
    test: Any = None,
    events: EventFeatures | None = None,
    network: Network | None = None,
    restart: bool = False,
    progress: bool = True,
    **options: Any,
) -> Predictor:
    """Trains a network until its validation loss stops falling, and saves the best epoch as a run.

    It writes checkpoints as `sparkfeat train` does. Called again with the same arguments, it goes on from the last one.
    If the rows, the features, `events`, the options or the network's code have changed, it refuses.

    Args:
        fitted: Features with a `Label`, fitted on the training rows, or the `FeatureEncoderModel` that holds them.
        train: The training rows: a table or a path as in `sparkfeat.fit`, a Spark DataFrame, or a folder that
            `write_dataset` wrote. A Spark DataFrame, CSV or JSON is first encoded into `output`.
        validation: Held-out rows, likewise. It may be None if `holdout` or `epochs` is given.
        output: The run's folder, which `Predictor.load`, `Scorer` and `sparkfeat.mlflow` open. For a Spark DataFrame,
            the executors must reach it.
        test: Rows to score once, with the best epoch's weights.
        events: The features over time that were joined to the rows of each split. The run keeps them, as
            `predictor.events`. They must pass their `check` of `fitted`. A run that has none may gain them.
        network: Your own module, which is trained in place, or a class or function that builds it from `fitted`. It
            takes a batch, and gives what `Predictor` expects. If it has a method `loss(outputs, batch)`, that is
            minimised. By default it is a `TabularEnsemble`.
        restart: Train from the start, and replace the checkpoint and any model in `output`. A module keeps the weights
            it has.
        progress: Show each epoch's scores on standard error, and in a notebook or a terminal a bar.
        **options: The keys under `train` in a configuration, such as `epochs`, `hidden` and `seed`. The defaults are
            the same, except that your own network gets no `table_decay`. Also the reading options of `sparkfeat.fit`,
            such as `sep` and `version`, for every split that is the path of a raw table. Those about values, such as
            `null_values`, also apply to a table in memory.

    Returns:
        A `Predictor`, which a notebook shows with its learning curves. Its `metrics` are those of `metrics.json`.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.workflow import train
        >>> rows = {"price": [1.0, 2.0, 8.0, 9.0] * 25, "bought": [1, 1, 0, 0] * 25}
        >>> fitted = sf.fit([sf.Numeric("price"), sf.Label("bought", task="binary")], rows)
        >>> predictor = train(fitted, rows, rows, output="run", epochs=5, progress=False)
        >>> predictor.metrics["validation_auc"], predictor.predict([{"price": 1.5}]).round().tolist()
        (1.0, [1.0])
    """
    fitted = require_fitted(getattr(fitted, "fitted", fitted))
    held_out = {"validation": validation, "test": test}
    data = {"train": train} | {name: table for name, table in held_out.items() if table is not None}
    training, reading = _divided(options)
    _refuse_unused(reading, data)
    module, metrics = run_training(
        fitted,
        data,
        locate(output),
        _checked_options(training, has_network=network is not None, has_validation=validation is not None),
        is_job=False,
        restart=true_or_false("restart", restart),
        reading=reading,
        progress=true_or_false("progress", progress),
        network=network,
        events=events,
    )
    return _TrainedPredictor(module, fitted, events, metrics)


def _divided(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The training options, and the reading options that are not None."""
    known = [*Training.__struct_fields__, *READING_OPTIONS]
    for name in options:
        if name not in known:
            raise SparkfeatError(f"There is no option {name!r}. {suggest(name, known)}")
    training = {name: value for name, value in options.items() if name not in READING_OPTIONS}
    reading = {name: value for name, value in options.items() if name in READING_OPTIONS and value is not None}
    return training, reading


def _refuse_unused(reading: Mapping[str, Any], data: Mapping[str, Any]) -> None:
    """A reading option that no split takes would be ignored."""
    if any(map(is_raw_path, data.values())):
        return
    refuse_options(reading.keys() - set(VALUE_OPTIONS), "is for files, but no split is the path of a raw table")
    if all(is_path(table) or hasattr(table, "mapInArrow") for table in data.values()):
        refuse_options(reading, "is for raw tables, but each split is a Spark DataFrame or an encoded dataset")


def _checked_options(given: dict[str, Any], has_network: bool, has_validation: bool) -> dict[str, Any]:
    plain = {name: os.fspath(value) if isinstance(value, Path) else value for name, value in given.items()}
    checked = given_options(plain, Place(None, None))
    if checked.get("loader", "sparkfeat") != "sparkfeat":
        raise SparkfeatError("train reads with sparkfeat's own loader. For Petastorm, use `sparkfeat train`.")
    if has_network and (unused := [name for name in checked if name in NETWORK_OPTIONS]):
        raise SparkfeatError(f"{unused[0]} is an option of the default network, but network is given. Leave it out.")
    if not (has_validation or checked.get("holdout") or "epochs" in checked):
        raise SparkfeatError(
            "There is no validation data to stop by. Give some held-out rows, a share such as holdout=0.2, or epochs=."
        )
    return checked


def run_training(
    fitted: FittedFeatures,
    data: Mapping[str, Any],
    output: Location,
    given: Mapping[str, Any],
    *,
    is_job: bool,
    restart: bool,
    reading: Mapping[str, Any],
    progress: bool = True,
    network: Network | None = None,
    events: EventFeatures | None = None,
    warm_start: Location | None = None,
    vectors: Sequence[Vectors] = (),
    tracker: "Tracker | None" = None,
    facts: Mapping[str, Any] | None = None,
) -> tuple[nn.Module, dict[str, Any]]:
    """Trains, or resumes. Returns the network with its best epoch's weights, and what it wrote as `metrics.json`.

    Args:
        data: A table or a path for `train`, and perhaps for `validation` and `test`.
        given: The training options that the user has set, checked.
        reading: The reading options, for each raw split. A table in memory gets only those about values.
        is_job: A job reports through the log, holds rows out by default, and accepts a label that has one value.
        facts: They are added to the metrics.

    The other arguments are those of `train`, or the keys of a configuration.
    """
    _require_trainable(fitted, output)
    require_usable_events(events, fitted)
    # The steps seed torch's generator, which is the caller's too.
    with join_ranks(given.get("device", "auto")) as ranks, torch.random.fork_rng(devices=[]):
        say = _reporter(is_job, is_silent=not (progress and ranks.leads))
        checkpoint = Checkpoint(output, restart, is_job)
        if len(set(ranks.gather(checkpoint.resumes))) > 1:
            raise checkpoint.refusal("Only some ranks can see it: put the output on a shared file system.")
        if given.get("loader") == "petastorm":
            require_petastorm(data["train"], ranks)

        tables = dict(data)
        if not reading.keys() & {"version", "timestamp"}:
            tables |= ranks.on_leader(lambda: _pinned_delta_tables(data, checkpoint))
        splits = {
            name: open_split(name, table, reading, fitted, events, output, ranks, checks_labels=not is_job)
            for name, table in tables.items()
        }

        defaults = _defaults(fitted, splits, given, holds_out=is_job)
        if warm_start is not None:
            defaults |= shape_of_run(warm_start)
        if network is not None:
            defaults["table_decay"] = 0.0  # It would wear away any vectors that the user has loaded.
        options, plan = _settle(given, defaults, splits, checkpoint, ranks)

        torch.manual_seed(options.seed)
        start = initial_network(fitted, options, ranks.device, splits["train"].rows, network, warm_start, vectors, say)
        ranks.on_leader(lambda: checkpoint.begin(options, plan, fitted.fingerprint, events, start.identity, splits))
        if tracker:
            tracker.describe(options, splits)

        if plan.copies_rows:
            splits |= _copies(splits["train"], options, output / "shuffled", ranks, say)
        rows = splits["train"]
        _require_rows_to_normalise(start.network, rows.rows, options.batch_size)
        uses_petastorm = options.loader == "petastorm" and not plan.copies_rows  # Only `Loader` reads encoded rows.
        # The run is not kept in a variable, because no reference to it may outlive the process group.
        metrics = Run(
            fitted=fitted,
            events=events,
            options=options,
            output=output,
            checkpoint=checkpoint,
            ranks=ranks,
            start=start,
            calls_own_loss=plan.calls_own_loss,
            source=rows.source,
            feed=PetastormFeed(rows, options) if uses_petastorm else rows.loader(options, ranks, shuffle=True),
            held_out={name: split.loader(options, ranks) for name, split in splits.items() if name != "train"},
            say=say,
            shows_bar=progress and ranks.leads and ("ipykernel" in sys.modules or sys.stderr.isatty()),
            tracker=tracker if ranks.leads else None,
        ).run(facts or {})
    return start.network, metrics


def _require_trainable(fitted: FittedFeatures, output: Location) -> None:
    targets = fitted.layout.targets
    if not targets:
        raise SparkfeatError(
            "The features have no label to predict. Give infer_features a label=, or add a Label, and fit again."
        )
    for name, target in targets.items():
        if target.per_step:
            raise SparkfeatError(f"train predicts one label a row, but {name!r} is a Sequence. Write your own loop.")
    if output.is_file():
        raise SparkfeatError(f"output must be a folder, but {output} is a file. Choose another.")


def _reporter(is_job: bool, is_silent: bool) -> Callable[[str], None]:
    """What shows a line of progress."""
    if is_silent:
        return lambda _: None
    return partial(logger.info, "%s") if is_job else partial(tqdm.write, file=sys.stderr)


def _pinned_delta_tables(data: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Location]:
    """For each split that is the latest version of a Delta table, a path that names the version to read."""
    pinned = {}
    versions: dict[Location, int] = {}  # Splits of one table read one version of it.
    for name, path in data.items():
        if is_path(path) and (choice := delta_choice(locate(path))) and choice.is_latest:
            folder = choice.folder.resolve()
            if folder not in versions:
                versions[folder] = checkpoint.version_to_read(name, choice.folder, read_contents(choice).snapshot)
            pinned[name] = at_version(choice.folder, versions[folder])
    return pinned


def _defaults(
    fitted: FittedFeatures, splits: Mapping[str, Split], given: Mapping[str, Any], holds_out: bool
) -> dict[str, Any]:
    """The default of every option, for these rows and features."""
    rows = splits["train"].rows
    ids = sum({ids.table: ids.cardinality for ids in fitted.layout.embedded}.values())
    outputs = sum(target.width for target in fitted.layout.targets.values())
    defaults = asdict(Training()) | defaults_by_data(rows, ids, outputs, given.get("sparse"))
    has_fixed_length = "epochs" in given and _target_encodings(fitted)  # `_settle` would refuse a holdout.
    if holds_out and "validation" not in splits and not has_fixed_length:
        defaults["holdout"] = default_holdout(rows)
    return defaults


def _settle(
    given: Mapping[str, Any],
    defaults: dict[str, Any],
    splits: Mapping[str, Split],
    checkpoint: Checkpoint,
    ranks: Ranks,
) -> tuple[Training, Plan]:
    """The run's options and its plan. A resumed run keeps the defaults and the plan that it began with."""
    if given.get("holdout") and "validation" in splits:
        raise SparkfeatError("holdout is for a run with no validation data, but there is some. Leave one out.")
    plan = checkpoint.stored_plan(defaults)
    options = Training(**(plan.defaults if plan else defaults) | dict(given))
    if options.holdout and (names := _target_encodings(splits["train"].fitted)):
        # The fit has put the held-out rows' labels into the others' inputs, from which a network can work them out.
        raise SparkfeatError(
            f"Feature {names[0]!r} was fitted on the labels of all the training rows, so none can be held out: they "
            "would score too well. Give validation rows that the fit did not see, or give epochs and no holdout."
        )
    if plan is None:
        copies_rows = bool(options.holdout) or ranks.on_leader(lambda: needs_mixing(splits["train"], options))
        plan = Plan(defaults, copies_rows, calls_own_loss=True)
    return options, plan


def _target_encodings(fitted: FittedFeatures) -> list[str]:
    return [feature.name for feature in fitted.features if isinstance(feature, TargetEncoded)]


def _copies(
    split: Split, options: Training, folder: Location, ranks: Ranks, say: Callable[[str], None]
) -> dict[str, Split]:
    paths = ranks.on_leader(lambda: copy_rows(split, options.holdout, folder))
    copies = {name: Split.of(path, split.fitted) for name, path in paths.items()}
    reader = ", which sparkfeat's own loader reads" if options.loader == "petastorm" else ""
    say(f"Training on a shuffled copy of the rows in {folder}{reader}")
    if "validation" in copies:
        say(f"There is no validation data, so {copies['validation'].rows:,} rows are held out")
    return copies


def _require_rows_to_normalise(network: nn.Module, rows: int, batch_size: int) -> None:
    if rows % batch_size == 1 and any(isinstance(layer, nn.BatchNorm1d) for layer in network.modules()):
        raise SparkfeatError(
            f"With {rows:,} rows and batch_size={batch_size}, the last batch has one row, which BatchNorm1d refuses. "
            "Give another batch_size."
        )


class _TrainedPredictor(Predictor):
    """A predictor that knows how its training went, and shows that in a notebook."""

    def __init__(
        self, network: nn.Module, fitted: FittedFeatures, events: EventFeatures | None, metrics: dict[str, Any]
    ) -> None:
        super().__init__(network, fitted, events=events)
        self.metrics = metrics

    @classmethod
    def load(cls, *args: Any, **options: Any) -> Any:
        return Predictor.load(*args, **options)

    def __repr__(self) -> str:
        return f"<Predictor of epoch {self.metrics['best_epoch']}: {show_scores(self.metrics)}>"

    def _repr_html_(self) -> str:
        return curves_html(self.metrics)

    def _sample(self, data: Any, most: int, seed: int, options: Mapping[str, Any]) -> pa.Table:
        """It takes a Spark DataFrame too, as `train` does."""
        if not hasattr(data, "mapInArrow"):
            return super()._sample(data, most, seed, options)
        from sparkfeat.spark.schema import column_types, readable_names
        from sparkfeat.spark.tasks import collect_batches, sampled

        columns = self._labelled_columns(readable_names(data))
        self.fitted._check(column_types(data, columns))
        return pa.table(joined_columns(collect_batches(sampled(data, data.count(), most, seed), columns), columns))
