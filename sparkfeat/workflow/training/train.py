"""`train`: it checks a caller's arguments, and gives them to `run_training`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch import nn

from sparkfeat.errors import SparkfeatError, suggest, true_or_false
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.sources.base import joined_columns
from sparkfeat.sources.open import READING_OPTIONS, refuse_options
from sparkfeat.storage.paths import PathLike, locate
from sparkfeat.torch import Predictor
from sparkfeat.torch.runs import Network
from sparkfeat.workflow.config_schema import Place, Training, given_options
from sparkfeat.workflow.training.networks import NETWORK_OPTIONS
from sparkfeat.workflow.training.report import curves_html, show_scores
from sparkfeat.workflow.training.setup import run_training
from sparkfeat.workflow.training.splits import is_raw_path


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
            the same, except that your own network gets no `table_decay`. Also the reading options of `sparkfeat.fit`,
            such as `sep`, `bad_rows` and `version`, which apply to each split that is the path of a raw table.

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
    if not any(map(is_raw_path, data.values())):
        refuse_options(reading, "is for files, but no split is the path of a raw table")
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
    )
    return _TrainedPredictor(module, fitted, metrics)


def _divided(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The training options, and the reading options that are not None."""
    known = [*Training.__struct_fields__, *READING_OPTIONS]
    for name in options:
        if name not in known:
            raise SparkfeatError(f"There is no option {name!r}. {suggest(name, known)}")
    training = {name: value for name, value in options.items() if name not in READING_OPTIONS}
    reading = {name: value for name, value in options.items() if name in READING_OPTIONS and value is not None}
    return training, reading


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


class _TrainedPredictor(Predictor):
    """A predictor that knows how its training went, and shows that in a notebook."""

    def __init__(self, network: nn.Module, fitted: FittedFeatures, metrics: dict[str, Any]) -> None:
        super().__init__(network, fitted)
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
