"""`train`: a run whose data, network and options are a function's arguments."""

import hashlib
import os
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import nn
from tqdm import tqdm

from sparkfeat.errors import SparkfeatError, true_or_false
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.markup import render
from sparkfeat.sources.base import joined_columns
from sparkfeat.sources.delta_log import read_contents
from sparkfeat.storage.delta_versions import at_version, delta_choice
from sparkfeat.storage.paths import PathLike, locate
from sparkfeat.torch import Predictor
from sparkfeat.torch.runs import Network, require_built_from
from sparkfeat.workflow.config_schema import Place, Training, given_options
from sparkfeat.workflow.training.checkpoint import EARLIER_DEFAULTS, Checkpoint
from sparkfeat.workflow.training.loop import Run, Setup
from sparkfeat.workflow.training.optimisers import NETWORK_OPTIONS, build_network, require_room_to_train
from sparkfeat.workflow.training.ranks import Ranks, join_ranks
from sparkfeat.workflow.training.report import learning_curves, show_scores
from sparkfeat.workflow.training.setup import Start
from sparkfeat.workflow.training.splits import checked_split, is_path

# The predictor that `train` returns. It knows how its training went, and shows that in a notebook.


class _TrainedPredictor(Predictor):
    def __init__(self, network: nn.Module, fitted: FittedFeatures, metrics: dict[str, Any]) -> None:
        super().__init__(network, fitted)
        self.metrics = metrics

    @classmethod
    def load(cls, *args: Any, **options: Any) -> Any:
        return Predictor.load(*args, **options)

    def __repr__(self) -> str:
        return f"<Predictor of epoch {self.metrics['best_epoch']}: {show_scores(self.metrics)}>"

    def _repr_html_(self) -> str:
        history, best_epoch = self.metrics["history"], self.metrics["best_epoch"]
        return render(
            "training.html",
            best_epoch=best_epoch,
            epochs=len(history),
            scores={name.replace("_", " "): value for name, value in self.metrics.items() if isinstance(value, float)},
            plots=learning_curves(history, best_epoch),
        )

    def _sample(self, data: Any, most: int, seed: int, options: Mapping[str, Any]) -> pa.Table:
        """It takes a Spark DataFrame too, as `train` does."""
        if not hasattr(data, "mapInArrow"):
            return super()._sample(data, most, seed, options)
        from sparkfeat.spark.schema import column_types, readable_names
        from sparkfeat.spark.tasks import collect_batches, sampled

        columns = self._labelled_columns(readable_names(data))
        self.fitted._check(column_types(data, columns))
        return pa.table(joined_columns(collect_batches(sampled(data, data.count(), most, seed), columns), columns))


_RESTART_HINT = "pass restart=True, or choose another output"
# Where this function's defaults differed from a configuration's, up to version 2 of the checkpoints.
_EARLIER_DEFAULTS = {"learning_rate": 0.008, "averaging": 0.99, "hidden": [128, 128], "numeric": "fine"}
_BY_DATA = ("epochs", "patience", "batch_size", "table_decay", "members", "sparse")


def train(
    fitted: FittedFeatures,
    train: Any,
    validation: Any,
    *,
    output: PathLike,
    test: Any = None,
    network: Network | None = None,
    restart: bool = False,
    progress: bool = True,
    **options: Any,
) -> Predictor:
    """Trains a network until its validation loss stops falling, and saves the best epoch as a run.

    It writes checkpoints as `sparkfeat train` does. Called again with the same arguments, it goes on from the last one.
    If the rows, the features, the options or the network's code have changed, it refuses.

    Args:
        fitted: Features with a `Label`, fitted on the training rows, or the `FeatureEncoderModel` that holds them.
        train: The training rows: a table or a path as in `sparkfeat.fit`, a Spark DataFrame, or a folder that
            `write_dataset` wrote. A Spark DataFrame, CSV or JSON is first encoded into `output`.
        validation: Held-out rows, likewise. It may be None if `holdout` or `epochs` is given.
        output: The run's folder, which `Predictor.load`, `Scorer` and `sparkfeat.mlflow` open. For a Spark DataFrame,
            the executors must reach it.
        test: Rows to score once, with the best epoch's weights.
        network: Your own module, which is trained in place, or a class or function that builds it from `fitted`. It
            takes a batch, and gives what `Predictor` expects. If it has a method `loss(outputs, batch)`, that is
            minimised. By default it is a `TabularEnsemble`.
        restart: Train from the start, and replace the checkpoint and any model in `output`. A module keeps the weights
            it has.
        progress: Show each epoch's scores on standard error, and in a notebook or a terminal a bar.
        **options: The keys under `train` in a configuration, such as `epochs`, `hidden` and `seed`. The defaults are
            the same, except that your own network gets no `table_decay`.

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
    _require_trainable(fitted)
    options = _checked_options(options, has_network=network is not None, has_validation=validation is not None)
    true_or_false("restart", restart)
    true_or_false("progress", progress)
    root = locate(output)
    if root.is_file():
        raise SparkfeatError(f"output must be a folder, but {root} is a file. Choose another.")

    given = {"validation": validation, "test": test}
    tables = {name: data for name, data in given.items() if data is not None} | {"train": train}
    say = partial(tqdm.write, file=sys.stderr) if progress else lambda _: None
    # The steps seed torch's generator, which is the caller's too.
    with join_ranks(options.get("device", Training.device)) as ranks, torch.random.fork_rng(devices=[]):
        checkpoint = Checkpoint(root, restart, _RESTART_HINT)
        tables |= ranks.on_leader(lambda: _pinned_delta_tables(tables, checkpoint))
        splits = {name: checked_split(name, data, fitted, root) for name, data in tables.items()}
        start = Start(fitted, splits, root, checkpoint, ranks)
        defaults = start.defaults(options, holds_out=False)
        if network is not None:
            defaults["table_decay"] = 0.0  # It would wear away any vectors that the user has loaded.
        earlier_defaults = EARLIER_DEFAULTS | _EARLIER_DEFAULTS | {name: defaults[name] for name in _BY_DATA}
        training = start.settle(options, defaults, earlier_defaults)

        torch.manual_seed(training.seed)
        module = _initial_network(network, fitted, training, ranks)
        feeds = start.open_feeds({"network": None if network is None else _identity(module)}, say)
        _require_rows_to_normalise(module, feeds.training_rows.rows, training.batch_size)
        has_all_rows = splits["train"].rows >= max(fit.statistics.rows for fit in fitted.fits)
        setup = Setup(
            start,
            module,
            feeds,
            say,
            hides_bar=not (progress and ("ipykernel" in sys.modules or sys.stderr.isatty())),
            knows_other_rows=module is network and not has_all_rows,
            is_users_module=module is network,
        )
        metrics = Run(setup, ranks).run({})
    return _TrainedPredictor(module, fitted, metrics)


def _require_trainable(fitted: FittedFeatures) -> None:
    targets = fitted.layout.targets
    if not targets:
        raise SparkfeatError(
            "The features have no label to predict. Give infer_features a label=, or add a Label, and fit again."
        )
    for name, target in targets.items():
        if target.per_step:
            raise SparkfeatError(f"train predicts one label a row, but {name!r} is a Sequence. Write your own loop.")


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


def _pinned_delta_tables(tables: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """For each split that is the latest version of a Delta table, a path that names the version to read."""
    pinned = {}
    for name, data in tables.items():
        if is_path(data) and (choice := delta_choice(locate(data))) and choice.is_latest:
            snapshot = checkpoint.version_to_read(name, choice.folder, read_contents(choice).snapshot)
            pinned[name] = at_version(choice.folder, snapshot.version)
    return pinned


def _initial_network(network: Network | None, fitted: FittedFeatures, training: Training, ranks: Ranks) -> nn.Module:
    if network is None:
        require_room_to_train(fitted, training, ranks.device)
        return build_network(fitted, training).to(ranks.device)
    module = network(fitted) if callable(network) and not isinstance(network, nn.Module) else network
    if not isinstance(module, nn.Module):
        raise SparkfeatError(f"network must be an nn.Module, or build one, but is a {type(module).__name__}.")
    if not any(weight.requires_grad for weight in module.parameters()):
        raise SparkfeatError("The network has no weights to train. Keep its layers in attributes or an nn.ModuleList.")
    if any(isinstance(weight, nn.UninitializedParameter) for weight in module.parameters()):
        raise SparkfeatError("The network has lazy layers. Call it on one batch first, or give them their sizes.")
    require_built_from(module, fitted)
    return module.to(ranks.device)


def _require_rows_to_normalise(network: nn.Module, rows: int, batch_size: int) -> None:
    if rows % batch_size == 1 and any(isinstance(layer, nn.BatchNorm1d) for layer in network.modules()):
        raise SparkfeatError(
            f"With {rows:,} rows and batch_size={batch_size}, the last batch has one row, which BatchNorm1d refuses. "
            "Give another batch_size."
        )


def _identity(network: nn.Module) -> str:
    """Tells networks apart by their layers and shapes, so that a changed one does not pass for trained."""
    layers = [(name, type(layer).__name__, getattr(layer, "p", None)) for name, layer in network.named_modules()]
    shapes = [(name, list(weight.shape)) for name, weight in network.named_parameters()]
    return f"{type(network).__name__}-{hashlib.sha256(repr([layers, shapes]).encode()).hexdigest()[:8]}"
