"""The query that `read_input` runs over what it read."""

import re
import uuid
from collections.abc import Collection

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StringType

from sparkfeat.errors import warn


def query(spark: SparkSession, df: DataFrame, sql: str) -> DataFrame:
    """Runs `sql`, in which `df` is the table `input`."""
    view = f"sparkfeat_{uuid.uuid4().hex}"
    df.createTempView(view)  # It stays, because Connect looks it up only when the result is used.
    statement = sql.strip().rstrip(";")
    return spark.sql(f"WITH input AS (SELECT * FROM {view}) SELECT * FROM (\n{statement}\n)")


def warn_of_sums_on_text(df: DataFrame, sql: str, settled: Collection[str]) -> None:
    """Warns if the query computes with or compares a text column that is not among `settled`.

    Spark would compare it as text, or cast `0.5` to 0 and `NA` to null, and rows would be lost with no error.
    """
    text_columns = [field.name for field in df.schema if field.dataType == StringType()]
    for name in text_columns:
        if name in settled:
            continue
        used_as_number = rf"(?<![\w']){re.escape(name)}`?\s*(<(?!>)|>|between\b|([-+*/%=]|!=|<>)\s*-?\d)"
        if re.search(used_as_number, sql, re.IGNORECASE):
            warn(
                f"The SQL step computes with or compares column {name!r}, which is read as text. "
                f"Set types={{{name!r}: 'number'}} or 'time', or 'text' if that is what you mean."
            )
