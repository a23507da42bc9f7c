"""The query that `read_input` runs over what it read."""

import re
import uuid
from collections.abc import Collection

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StringType

from sparkfeat.errors import warn


def query(spark: SparkSession, df: DataFrame, sql: str) -> DataFrame:
    view = f"sparkfeat_{uuid.uuid4().hex}"
    df.createTempView(view)  # It stays, because Connect looks it up only when the result is used.
    return spark.sql(f"WITH input AS (SELECT * FROM {view}) SELECT * FROM (\n{sql.strip().rstrip(';')}\n)")


def warn_of_sums_on_text(df: DataFrame, sql: str, settled: Collection[str]) -> None:
    """Spark would compare it as text, or cast `0.5` to 0 and `NA` to null, and rows would go with no error."""
    for name in [one.name for one in df.schema if one.dataType == StringType() and one.name not in settled]:
        use = rf"(?<![\w']){re.escape(name)}`?\s*(<(?!>)|>|between\b|([-+*/%=]|!=|<>)\s*-?\d)"
        if re.search(use, sql, re.IGNORECASE):
            warn(
                f"The SQL step computes with or compares column {name!r}, which is read as text. "
                f"Set types={{{name!r}: 'number'}} or 'time', or 'text' if that is what you mean."
            )
