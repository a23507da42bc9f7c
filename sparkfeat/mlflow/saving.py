"""Saves a run as an MLflow model, in a folder or on a tracking server."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mlflow.pyfunc
from mlflow.models.model import ModelInfo

from sparkfeat.errors import SparkfeatError, true_or_false
from sparkfeat.features.registry import is_outside
from sparkfeat.features.specs import classes_of
from sparkfeat.io.files import write_whole
from sparkfeat.io.paths import PathLike, local_path
from sparkfeat.mlflow import shipping
from sparkfeat.mlflow.serving import DOCUMENT, FORMAT
from sparkfeat.mlflow.signature import example_of, signature_of
from sparkfeat.torch.predictor import Predictor
from sparkfeat.torch.runs import load_run, save_run

Builder = str | Callable[..., Any]


def save_model(
    run: PathLike,
    path: PathLike,
    *,
    probabilities: bool = False,
    network: Builder | None = None,
    input_example: Any = None,
    code_paths: Sequence[str] = (),
    extra_pip_requirements: Sequence[str] = (),
) -> None:
    """Writes a run as an MLflow model that takes raw columns and gives what `Predictor.predict` does.

    The model has a signature, an example, its requirements and sparkfeat's code, and no pickle. With several labels it
    gives a DataFrame.

    Args:
        run: What `save_run` or `sparkfeat train` wrote.
        path: A local folder that is new or empty.
        probabilities: The model is to give what `Predictor.probabilities` does.
        network: For a network of your own, the class or function that builds it from the fitted features, or its name
            as in "towers:FilmTower". Its module or package goes into the model, as does that of a kind of your own.
        input_example: Raw rows, as a pandas DataFrame. By default it is one row of common values.
        code_paths: Further files or folders that your code imports.
        extra_pip_requirements: Further packages that it needs.

    Example:
        >>> import mlflow.pyfunc
        >>> import sparkfeat as sf
        >>> from sparkfeat.mlflow import save_model
        >>> from sparkfeat.torch import TabularMLP, save_run
        >>> data = {"shop": ["a", "a", "b"], "bought": [0, 0, 1]}
        >>> fitted = sf.fit([sf.Categorical("shop"), sf.Label("bought", task="binary")], data)
        >>> save_run("run", TabularMLP(fitted), fitted)
        >>> save_model("run", "served")
        >>> mlflow.pyfunc.load_model("served").predict([{"shop": "a"}, {"shop": None}]).shape
        (2,)
    """
    folder = local_path(path)
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise SparkfeatError(f"There is something at {folder} already. Give a new folder.")
    with _arguments(run, probabilities, network, input_example, code_paths, extra_pip_requirements) as arguments:
        mlflow.pyfunc.save_model(str(folder), **arguments)


def log_model(
    run: PathLike,
    name: str = "model",
    *,
    registered_model_name: str | None = None,
    probabilities: bool = False,
    network: Builder | None = None,
    input_example: Any = None,
    code_paths: Sequence[str] = (),
    extra_pip_requirements: Sequence[str] = (),
) -> ModelInfo:
    """Logs the model of `save_model` to MLflow's tracking store, under the active run if there is one.

    Args:
        run: What `save_run` or `sparkfeat train` wrote.
        name: What the logged model is called.
        registered_model_name: Also register it, as a new version of the model with this name.
        probabilities: As in `save_model`, like the arguments after it.

    Returns:
        MLflow's description of the model. Its `model_uri` loads it.

    Example:
        >>> import os
        >>> import mlflow
        >>> import sparkfeat as sf
        >>> from sparkfeat.mlflow import log_model
        >>> from sparkfeat.torch import TabularMLP, save_run
        >>> data = {"shop": ["a", "a", "b"], "bought": [0, 0, 1]}
        >>> fitted = sf.fit([sf.Categorical("shop"), sf.Label("bought", task="binary")], data)
        >>> save_run("run", TabularMLP(fitted), fitted)
        >>> mlflow.set_tracking_uri(f"sqlite:///{os.getcwd()}/mlflow.db")
        >>> int(log_model("run", registered_model_name="sales").registered_model_version)
        1
    """
    with _arguments(run, probabilities, network, input_example, code_paths, extra_pip_requirements) as arguments:
        return mlflow.pyfunc.log_model(name=name, registered_model_name=registered_model_name, **arguments)


@contextlib.contextmanager
def _arguments(
    run: PathLike,
    probabilities: bool,
    network: Builder | None,
    example: Any,
    code_paths: Sequence[str],
    requirements: Sequence[str],
) -> Iterator[dict[str, Any]]:
    """Those of MLflow's own functions. The files that they name last as long as the block."""
    network_name = None if network is None else shipping.name_of(network)
    builders = [shipping.resolve(network_name)] if network_name else []
    module, fitted = load_run(run, *builders)
    predictor = Predictor(module, fitted)
    has_classes = any(target.classes for target in fitted.layout.targets.values())
    if true_or_false("probabilities", probabilities) and not has_classes:
        raise SparkfeatError("Only a binary, multiclass or multilabel label has probabilities. Leave that out.")
    signature = signature_of(predictor, probabilities)
    kinds = list(filter(is_outside, classes_of(fitted.features)))
    modules = sorted({shipping.name_of(kind).partition(":")[0] for kind in kinds})
    if example is not None:
        predictor.predict(example)  # MLflow would only warn of a bad one.
    metadata = {"sparkfeat.fingerprint": fitted.fingerprint, "sparkfeat.data_version": fitted.data_version}

    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "run")
        save_run(data, module, fitted)
        write_whole(
            data / DOCUMENT, FORMAT.dump({"network": network_name, "modules": modules, "probabilities": probabilities})
        )
        own_code, own_requirements = shipping.gather_code([*builders, *kinds], Path(scratch))
        yield {
            "loader_module": "sparkfeat.mlflow",
            "data_path": str(data),
            "code_paths": [*own_code, *map(str, code_paths)],
            "pip_requirements": [*own_requirements, *requirements],
            "signature": signature,
            "input_example": example_of(fitted) if example is None else example,
            "metadata": metadata,
        }
