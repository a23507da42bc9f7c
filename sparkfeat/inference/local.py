"""`infer_features`, without Spark."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sparkfeat.columns.arrays import is_pandas
from sparkfeat.errors import SparkfeatError
from sparkfeat.inference.csv_groups import csv_groups
from sparkfeat.inference.groups import Group, parquet_groups, table_group, tfrecord_groups
from sparkfeat.inference.proposal import InferredFeatures, check_label, propose
from sparkfeat.inference.sample import Sample, sample_groups
from sparkfeat.io.delta.versions import with_chosen_version
from sparkfeat.io.paths import Location, locate
from sparkfeat.io.remote import RemotePath
from sparkfeat.io.text.options import TextOptions
from sparkfeat.local.opening import local_format, open_table

_THE_DATA = "the data"


def infer_features(data: Any, *, label: str | None = None, **options: Any) -> InferredFeatures:
    """Proposes a feature for each column, from its type, its name and a random sample of up to 100,000 rows.

    It leaves out a row id, and a column that gives the label away, and warns of each.

    Args:
        data: A table or a path, as in `fit`. For a Spark DataFrame, use `sparkfeat.spark.infer_features`.
        label: The column to predict. Its task follows from all its values.
        options: As in `fit`.

    Returns:
        A list of features, ready for `fit`. It prints as Python to paste and edit, with the reason for each choice and
        for each column that was left out. `reasons` and `left_out` have those by the column's name.

    Example:
        >>> import sparkfeat as sf
        >>> rows = {"store": [7, 9, 7], "clicks": [0, 4, 1], "country": ["NL"] * 3, "bought": [0, 1, 0]}
        >>> sf.infer_features(rows, label="bought")
        [
            sf.Categorical('store'),  # int64, 2 distinct, named as a code
            sf.Numeric('clicks', scale='quantile'),  # int64, named as an amount
            sf.Label('bought', task='binary'),  # 2 distinct, the positive class is 1
            # Left out:
            #   'country': it has one value
        ]
    """
    check_label(label)
    return propose(sample_table(data, label, options), label)


def sample_table(data: Any, label: str | None, options: Mapping[str, Any]) -> Sample:
    if isinstance(data, str | os.PathLike | RemotePath):
        root = locate(data)
        return sample_groups(_file_groups(root, label, options), str(root), label, {})
    if hasattr(data, "mapInArrow"):
        raise SparkfeatError("The data is a Spark DataFrame. Use sparkfeat.spark.infer_features for it.")

    table = open_table(data, [], None, options)
    dtypes = dict(data.dtypes) if is_pandas(data, "DataFrame") else {}
    readable, left_out = [], {}
    for name in table.columns:
        try:
            if not isinstance(name, str):
                raise SparkfeatError("Its name is not text. Rename it.")
            if _holds_intervals(dtypes.get(name)):
                raise SparkfeatError("It holds intervals. Cast it with astype(str).")
            table.column_types([name])
            readable.append(name)
        except SparkfeatError as error:
            left_out[str(name)] = str(error).rstrip(".")
    if not readable and left_out:
        name, reason = left_out.popitem()
        raise SparkfeatError(f"No column of the data can be read, such as {name!r}. {reason}.")
    groups = [table_group(table, readable, _THE_DATA)] if readable else []
    categories = frozenset(name for name, dtype in dtypes.items() if dtype.name == "category")
    return replace(sample_groups(groups, _THE_DATA, label, left_out), categories=categories)


def _holds_intervals(dtype: Any) -> bool:
    """As a column from `pandas.cut` does."""
    values = dtype.categories.dtype if hasattr(dtype, "categories") else dtype
    return str(values).startswith("interval")


def _file_groups(root: Location, label: str | None, options: Mapping[str, Any]) -> list[Group]:
    root, options = with_chosen_version(root, options)
    format_ = local_format(root, options)
    options = {name: value for name, value in options.items() if name != "format" and value is not None}
    if format_ == "csv":
        return csv_groups(root, label, TextOptions.of(options))
    if format_ == "json":
        table = open_table(root, [], None, {"format": format_, **options})
        return [table_group(table, table.columns, str(root))]
    if options:
        raise SparkfeatError(f"The option {min(options)!r} is for CSV or JSON, but {root} is {format_}. Leave it out.")
    return list(tfrecord_groups(root) if format_ == "tfrecord" else parquet_groups(root))
