"""Two small wrappers around Petastorm's own functions, for faults that it has on every stack."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from sparkfeat.errors import SparkfeatError
from sparkfeat.layout import X_CAT, X_NUM


def allow_any_column_name() -> None:
    """The converter looks columns up as `df[name]`, which fails for a name with a dot or a backtick."""

    def convert(original: Callable[..., Any], df: Any, *args: Any, **kwargs: Any) -> Any:
        if not any("." in name or "`" in name for name in df.columns):
            return original(df, *args, **kwargs)
        numbered = df.toDF(*(f"p{position}" for position in range(len(df.columns))))
        return original(numbered, *args, **kwargs).toDF(*df.columns)

    for name in ("_convert_vector", "_convert_precision"):
        _wrap("petastorm.spark.spark_dataset_converter", name, convert)


def explain_kept_text() -> None:
    """The torch loaders refuse text and dates with a message that names no way out."""

    def sanitize(original: Callable[..., None], row: dict[str, Any]) -> None:
        if X_CAT in row or X_NUM in row:  # Other batches are not ours to judge.
            for name, value in row.items():
                _require_tensor_type(name, value)
        original(row)

    if importlib.util.find_spec("torch"):
        _wrap("petastorm.pytorch", "_sanitize_pytorch_types", sanitize)


class KeptColumnError(SparkfeatError, TypeError):
    """Also a TypeError, which is what Petastorm raises by itself."""


def _require_tensor_type(name: str, value: Any) -> None:
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
        raise KeptColumnError(
            f"Kept column {name!r} holds values such as {value[:1].tolist()}, and Petastorm's torch loaders "
            "carry only numbers. Iterate over make_batch_reader itself, or use sparkfeat.torch.Loader, "
            "which gives them as NumPy arrays."
        )


def _wrap(module_name: str, name: str, wrapper: Callable[..., Any]) -> None:
    module = importlib.import_module(module_name)
    original = getattr(module, name)
    if not isinstance(original, functools.partial):
        setattr(module, name, functools.partial(wrapper, original))
