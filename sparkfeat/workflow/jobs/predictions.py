"""The folder that `sparkfeat predict` writes: Parquet parts, and a manifest that lists them."""

import re
import uuid

import pyarrow.parquet as pq
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.io.documents import Format
from sparkfeat.io.files import move, open_arrow, write_whole
from sparkfeat.io.folders import FolderWrite
from sparkfeat.io.listing import match_files
from sparkfeat.io.paths import Location, spark_pattern, spark_url
from sparkfeat.spark.schema import quoted

FORMAT = Format("sparkfeat.predictions", 1)
MANIFEST = "_predictions.json"

_SUCCESS = "_SUCCESS"
_SPARK_PART = re.compile(r"part-\d+-.*-c\d+(\.\w+)?\.parquet")


def write_predictions(df: DataFrame, folder: Location) -> int:
    """The earlier predictions stay until the new ones are all written, and no other file is touched.

    Returns the number of rows.
    """
    write = FolderWrite(folder / MANIFEST, FORMAT, lambda manifest: manifest["files"])
    unlisted = _unlisted_predictions(folder) if write.before is None else []
    with write:
        draft = write.pending / "rows"
        _without_void(df).write.parquet(spark_url(draft))
        if not draft.exists():
            raise SparkfeatError(
                f"Spark wrote to {draft}, but Python finds nothing there. Give a place that both reach."
            )
        rows = df.sparkSession.read.parquet(spark_pattern(draft)).count()
        (folder / _SUCCESS).unlink(missing_ok=True)  # For a moment, the folder will hold both sets of rows.
        names = write.place(match_files(draft))
        write.commit(FORMAT.dump({"rows": rows, "files": names}))
    _set_aside(unlisted, folder)
    write_whole(folder / _SUCCESS, b"")
    return rows


def _without_void(df: DataFrame) -> DataFrame:
    """A column of nulls may have no type, which Spark cannot write."""
    untyped = [field.name for field in df.schema if field.dataType == T.NullType()]
    return df.withColumns({name: quoted(name).cast("string") for name in untyped}) if untyped else df


def _unlisted_predictions(folder: Location) -> list[Location]:
    """Earlier releases wrote Spark's parts with no manifest. Any other table of Spark's there is refused."""
    parts = [path for path in folder.iterdir() if _SPARK_PART.fullmatch(path.name)] if folder.exists() else []
    for part in parts:
        with open_arrow(part) as file:
            if "prediction" not in pq.read_schema(file).names:
                raise SparkfeatError(f"{folder} holds {part.name}, which is no prediction. Move it, or give --output.")
    return parts


def _set_aside(parts: list[Location], folder: Location) -> None:
    if not parts:
        return
    aside = folder / f"_earlier-{uuid.uuid4().hex[:8]}"
    write_whole(aside / _SUCCESS, b"")
    for part in parts:
        move(part, aside / part.name)
    warn(f"{folder} held predictions that no manifest lists. They are now in {aside}: delete it if you can spare them.")
