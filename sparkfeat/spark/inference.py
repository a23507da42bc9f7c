"""`infer_features` for a DataFrame. Only a sample reaches the driver."""

import pyarrow as pa
from pyspark.sql import DataFrame

from sparkfeat.columns.types import element, family
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.features import EventFeatures
from sparkfeat.inference.kinds import unreadable
from sparkfeat.inference.labels import MAX_CLASSES, require_single_values
from sparkfeat.inference.proposal import InferredFeatures, label_name, propose
from sparkfeat.inference.sample import MAX_SAMPLE_BYTES, MAX_SAMPLE_ROWS, Sample, no_rows
from sparkfeat.sources.base import joined
from sparkfeat.spark.schema import (
    column_types,
    fields_of,
    marked_outcomes,
    numbered,
    numbered_paths,
    quoted,
    readable_names,
    require_dataframe,
)
from sparkfeat.spark.tasks import collect_batches, sampled

_FIRST_ROWS = 1_000  # They show how large a row is.


def infer_features(
    data: DataFrame, *, label: str | None = None, events: EventFeatures | None = None, time: str | None = None
) -> InferredFeatures:
    """Proposes features for a DataFrame, by the rules of `sparkfeat.infer_features`.

    It runs the DataFrame up to four times: to count its rows, to size and to take the sample, and for the classes.

    Args:
        data: A Spark DataFrame.
        label: The column to predict. Its task follows from all its values.
        events: The features over time that `EventJoiner` added to the rows.
        time: The column by which the rows are split, if the model is to predict later rows.

    Returns:
        A list of features, ready for `FeatureEncoder`. It prints as Python to paste and edit, with its reasons.

    Example:
        >>> from sparkfeat.spark import infer_features
        >>> df = spark.sql("SELECT * FROM VALUES (7, 0, true), (9, 4, false) AS sales(store, clicks, bought)")
        >>> infer_features(df, label="bought")
        [
            sf.Categorical('store'),  # int32, 2 distinct, named as a code
            sf.Numeric('clicks', scale='quantile'),  # int32, named as an amount
            sf.Label('bought', task='binary'),  # 2 distinct, the positive class is True
        ]
    """
    label = label_name(label)
    if require_dataframe(data).isStreaming:
        raise SparkfeatError("A streaming DataFrame cannot be sampled. Give a table, or one of its batches.")
    if label is not None:
        require_single_values(label, column_types(data, [label])[label])
    return propose(_sample(data), label, events, time)


def _sample(df: DataFrame) -> Sample:
    structs = {".".join(path[:-1]) for path, _ in fields_of(df).values()}
    names = [name for name in readable_names(df) if name not in structs]
    types = column_types(df, names)
    left_out = {name: unreadable(type_) for name, type_ in types.items() if family(element(type_)) is None}
    readable = [name for name in names if name not in left_out]
    rows = df.count()
    if not rows:
        raise no_rows("the data")

    columns = _collect(df.limit(_FIRST_ROWS), readable) if readable else {}
    if readable and rows > _FIRST_ROWS:
        row_bytes = 1 + sum(values.nbytes for values in columns.values()) / _FIRST_ROWS
        wanted = max(_FIRST_ROWS, min(MAX_SAMPLE_ROWS, MAX_SAMPLE_BYTES / row_bytes))
        columns = _collect(sampled(df, rows, wanted, seed=0), readable)

    def scan(column: str) -> list[pa.Array]:
        path, _ = numbered_paths(df)[column]
        distinct = numbered(df).select(quoted(*path).alias("value")).distinct()
        return [_collect(distinct.limit(MAX_CLASSES + 3), ["value"])["value"]]  # Null and NaN are no classes.

    return Sample("the data", rows, columns, left_out, scan, outcomes=frozenset(marked_outcomes(df)))


def _collect(df: DataFrame, names: list[str]) -> dict[str, pa.Array]:
    batches = collect_batches(df, names)
    return {name: joined(name, [batch[name] for batch in batches]) for name in names}
