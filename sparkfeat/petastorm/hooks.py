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
from sparkfeat.petastorm.files import (
    in_gregorian_calendar,
    with_cache_by_content,
    with_partitions_as_written,
    with_struct_fields,
    with_table_files,
)
from sparkfeat.petastorm.ordered import shuffle_by_seed, start_reader


class KeptColumnError(SparkfeatError, TypeError):
    """Also a TypeError, which is what Petastorm raises by itself."""


@functools.cache
def patch_converter() -> None:
    """Makes `make_spark_converter` take null Vectors, and column names with dots and backticks."""
    converter = importlib.import_module("petastorm.spark.spark_dataset_converter")
    _wrap(converter, "_convert_vector", _keeping_null_vectors)
    _wrap(converter, "_convert_vector", _with_plain_names)
    _wrap(converter, "_convert_precision", _with_plain_names)


@functools.cache
def patch_readers() -> None:
    """Makes the readers obey a seed, and read the same files and values as every other route."""
    reader = importlib.import_module("petastorm.reader")
    worker = importlib.import_module("petastorm.arrow_reader_worker")
    unischema = importlib.import_module("petastorm.unischema")
    _wrap(reader.Reader, "__init__", start_reader)
    _wrap(reader, "infer_or_load_unischema", with_table_files)
    for wrapper in (in_gregorian_calendar, with_struct_fields, with_partitions_as_written):
        _wrap(worker.ArrowReaderWorker, "_read_with_shuffle_row_drop", wrapper)
    _wrap(worker.ArrowReaderWorker, "__init__", with_cache_by_content)
    _wrap(unischema, "_numpy_and_codec_from_arrow_type", _with_unsigned)


@functools.cache
def patch_torch_loaders() -> None:
    """Makes the torch loaders obey a seed, repeat no rows, and explain a column that they cannot carry."""
    if importlib.util.find_spec("torch"):
        loaders = importlib.import_module("petastorm.pytorch")
        _wrap(loaders, "_sanitize_pytorch_types", _explaining_text)
        _wrap(loaders.DataLoader, "_iter_impl", _starting_empty)
        for loader in (loaders.DataLoader, loaders.BatchedDataLoader):
            _wrap(loader, "_iter_impl", shuffle_by_seed)


def _with_plain_names(original: Callable[..., Any], df: Any, *args: Any) -> Any:
    """Renames the columns during a call, because the converter's `df[name]` fails on a dot or a backtick."""
    if not any("." in name or "`" in name for name in df.columns):
        return original(df, *args)
    numbered = df.toDF(*(f"p{position}" for position in range(len(df.columns))))
    return original(numbered, *args).toDF(*df.columns)


def _keeping_null_vectors(original: Callable[..., Any], df: Any, dtype: str) -> Any:
    """Converts the Vectors first and skips the nulls, on which the converter's `vector_to_array` fails."""
    for field in df.schema:
        if isinstance(field.dataType, VectorUDT):
            column = df[field.name]
            df = df.withColumn(field.name, when(column.isNotNull(), vector_to_array(column, dtype)))
    return original(df, dtype)


def _with_unsigned(original: Callable[..., Any], type_: pa.DataType) -> Any:
    """Gives the dtype of unsigned integers, because Petastorm drops a column of a type that it does not know."""
    return type_.to_pandas_dtype() if pa.types.is_unsigned_integer(type_) else original(type_)


def _starting_empty(original: Callable[..., Any], loader: Any) -> Any:
    """Clears the last short batch of the pass before, which `DataLoader` would give again."""
    loader._batch_acc = []
    return original(loader)


def _explaining_text(original: Callable[..., None], row: dict[str, Any]) -> None:
    """Refuses kept text and dates before the torch loaders do, with a message that names a way out."""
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
    """Replaces `owner.name` with a function that calls `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **options: Any) -> Any:
        return wrapper(original, *args, **options)

    setattr(owner, name, wrapped)
