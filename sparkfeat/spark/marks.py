"""Carries how text was read from `read_input` to a fit, in the metadata of the features' columns."""

import json
from collections.abc import Collection
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparkfeat.columns.fields import roots_of
from sparkfeat.io.text.stored import StoredReading
from sparkfeat.spark.schema import numbered

_KEY = "sparkfeat.reading"
_BY_COLUMN = ("columns", "types")  # The options that grow with the table.
_SHARED_BYTES = 256 << 10


def with_reading(df: DataFrame, columns: Collection[str], reading: StoredReading) -> DataFrame:
    """Each of `columns` gets its own part of the reading, and the part that belongs to none of them.

    In a wide table that second part can be large, so only the first columns get all of it.
    """
    marked = set(roots_of(columns, df.columns))
    of_others = {name: settled for name, settled in reading.columns.items() if name not in marked}
    small_options = {name: value for name, value in reading.options.items() if name not in _BY_COLUMN}
    copies_left = max(1, _SHARED_BYTES // len(json.dumps([reading.options, of_others])))
    selected = []
    for position, field in enumerate(df.schema):
        metadata = dict(field.metadata)
        if field.name in marked:
            own = {field.name: reading.columns[field.name]} if field.name in reading.columns else {}
            options, settled = (reading.options, of_others | own) if copies_left > 0 else (small_options, own)
            metadata[_KEY] = json.dumps({"format": reading.format, "options": options, "columns": settled})
            copies_left -= 1
        selected.append(F.col(f"p{position}").alias(field.name, metadata=metadata))
    return numbered(df).select(*selected)


def reading_of(df: DataFrame, columns: Collection[str]) -> dict[str, Any]:
    """For `FittedFeatures.reading`. It is empty if none of the columns came from text."""
    wanted = set(roots_of(columns, df.columns))
    marks = [json.loads(field.metadata[_KEY]) for field in df.schema if field.name in wanted and _KEY in field.metadata]
    if not marks:
        return {}
    options: dict[str, Any] = {}
    settled: dict[str, Any] = {}
    for mark in marks:
        options |= mark["options"]
        settled |= mark["columns"]
    return {"format": marks[0]["format"], "options": options, "columns": settled}
