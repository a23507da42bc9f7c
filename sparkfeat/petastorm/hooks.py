"""Small wrappers around Petastorm's own functions, for faults that it has on every stack."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql.functions import when

from sparkfeat.batch.layout import X_CAT, X_NUM
from sparkfeat.errors import SparkfeatError
from sparkfeat.petastorm.files import in_gregorian_calendar, with_table_files
from sparkfeat.petastorm.ordered import shuffle_by_seed, start_reader


class KeptColumnError(SparkfeatError, TypeError):
    """Also a TypeError, which is what Petastorm raises by itself."""


@functools.cache
def mend_converter() -> None:
    converter = importlib.import_module("petastorm.spark.spark_dataset_converter")
    _wrap(converter, "_convert_vector", _keeping_null_vectors)
    _wrap(converter, "_convert_vector", _with_plain_names)
    _wrap(converter, "_convert_precision", _with_plain_names)


@functools.cache
def mend_readers() -> None:
    reader, worker = (importlib.import_module(f"petastorm.{name}") for name in ("reader", "arrow_reader_worker"))
    _wrap(reader.Reader, "__init__", start_reader)
    _wrap(reader, "infer_or_load_unischema", with_table_files)
    _wrap(worker.ArrowReaderWorker, "_read_with_shuffle_row_drop", in_gregorian_calendar)
    _wrap(importlib.import_module("petastorm.unischema"), "_numpy_and_codec_from_arrow_type", _with_unsigned)


@functools.cache
def mend_torch_loaders() -> None:
    if importlib.util.find_spec("torch"):
        loaders = importlib.import_module("petastorm.pytorch")
        _wrap(loaders, "_sanitize_pytorch_types", _explaining_text)
        _wrap(loaders.DataLoader, "_iter_impl", _starting_empty)
        for loader in (loaders.DataLoader, loaders.BatchedDataLoader):
            _wrap(loader, "_iter_impl", shuffle_by_seed)


def _with_plain_names(original: Callable[..., Any], df: Any, *args: Any) -> Any:
    """The converter looks columns up as `df[name]`, which fails for a name with a dot or a backtick."""
    if not any("." in name or "`" in name for name in df.columns):
        return original(df, *args)
    numbered = df.toDF(*(f"p{position}" for position in range(len(df.columns))))
    return original(numbered, *args).toDF(*df.columns)


def _keeping_null_vectors(original: Callable[..., Any], df: Any, dtype: str) -> Any:
    """`vector_to_array` fails on a null."""
    for field in df.schema:
        if isinstance(field.dataType, VectorUDT):
            column = df[field.name]
            df = df.withColumn(field.name, when(column.isNotNull(), vector_to_array(column, dtype)))
    return original(df, dtype)


def _with_unsigned(original: Callable[..., Any], type_: pa.DataType) -> Any:
    """Petastorm drops a column of a type that it does not know."""
    return type_.to_pandas_dtype() if pa.types.is_unsigned_integer(type_) else original(type_)


def _starting_empty(original: Callable[..., Any], loader: Any) -> Any:
    """`DataLoader` holds on to a pass's last short batch, and would give those rows again in the next pass."""
    loader._batch_acc = []
    return original(loader)


def _explaining_text(original: Callable[..., None], row: dict[str, Any]) -> None:
    """The torch loaders refuse text and dates with a message that names no way out."""
    if X_CAT in row or X_NUM in row:  # Other batches are not ours to judge.
        for name, value in row.items():
            if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
                raise KeptColumnError(
                    f"Kept column {name!r} holds values such as {value[:1].tolist()}, and Petastorm's torch loaders "
                    "carry only numbers. Iterate over make_batch_reader itself, or use sparkfeat.torch.Loader, "
                    "which gives them as NumPy arrays."
                )
    original(row)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **options: wrapper(original, *args, **options)))
