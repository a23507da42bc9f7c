"""The folder that `sparkfeat predict` writes: Parquet parts, and a manifest that lists them."""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow.parquet as pq

from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.fitted import FittedFeatures
from sparkfeat.io.documents import Format
from sparkfeat.io.files import move, open_arrow, write_whole
from sparkfeat.io.folders import FolderWrite
from sparkfeat.io.listing import match_files
from sparkfeat.io.paths import Location

FORMAT = Format("sparkfeat.predictions", 1)
MANIFEST = "_predictions.json"

_SUCCESS = "_SUCCESS"
_SPARK_PART = re.compile(r"part-\d+-.*-c\d+(\.\w+)?\.parquet")


@dataclass(frozen=True)
class Model:
    """The saved network that predicts."""

    run: Location
    fitted: FittedFeatures
    network: Any  # As in `Predictor.load`.


def probability_column(fitted: FittedFeatures) -> str | None:
    """A label that shares a vocabulary has too many classes to write each one's probability in every row."""
    multiclass = [target for target in fitted.layout.targets.values() if target.task == "multiclass"]
    return "probability" if multiclass and not any(target.reserved for target in multiclass) else None


def replace_predictions(folder: Location, write_parts: Callable[[Location], int]) -> int:
    """The earlier predictions stay until the new ones are all written, and no other file is touched.

    `write_parts` writes Parquet into a new folder, and returns the number of rows. So does this.
    """
    write = FolderWrite(folder / MANIFEST, FORMAT, lambda manifest: manifest["files"])
    unlisted = _unlisted_predictions(folder) if write.before is None else []
    with write:
        draft = write.pending / "rows"
        rows = write_parts(draft)
        (folder / _SUCCESS).unlink(missing_ok=True)  # For a moment, the folder will hold both sets of rows.
        names = write.place(match_files(draft))
        write.commit(FORMAT.dump({"rows": rows, "files": names}))
    _set_aside(unlisted, folder)
    write_whole(folder / _SUCCESS, b"")
    return rows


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
