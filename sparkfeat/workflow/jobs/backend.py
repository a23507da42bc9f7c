"""What the job steps need from Spark or from the local engine."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitting.plan import Engine
from sparkfeat.sources.files import Features
from sparkfeat.storage.commit import FolderWrite
from sparkfeat.storage.digests import file_digests
from sparkfeat.storage.files import Format, write_whole
from sparkfeat.storage.listing import match_files
from sparkfeat.storage.paths import Location
from sparkfeat.workflow.tables import Table

# The folder that `sparkfeat predict` writes: Parquet parts, and a manifest that lists them.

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
    if write.before is None:
        _refuse_other_parts(folder)
    with write:
        draft = write.pending / "rows"
        rows = write_parts(draft)
        (folder / _SUCCESS).unlink(missing_ok=True)  # For a moment, the folder will hold both sets of rows.
        names = write.place(match_files(draft))
        write.commit(FORMAT.dump({"rows": rows, "files": names}))
    write_whole(folder / _SUCCESS, b"")
    return rows


def _refuse_other_parts(folder: Location) -> None:
    """Spark's parts that no manifest lists would be read together with the predictions."""
    for path in folder.iterdir() if folder.exists() else ():
        if _SPARK_PART.fullmatch(path.name):
            raise SparkfeatError(
                f"{folder} holds {path.name}, which {MANIFEST} does not list. Move it, or give --output."
            )


class Backend(ABC):
    def file_digests(self, files: Sequence[Location]) -> list[str]:
        return file_digests(files)

    @abstractmethod
    def rows_digest(self, table: Table, fitted: FittedFeatures) -> str:
        """Of the rows of a table whose files Python cannot see, in any order, without its stages and its period."""

    @abstractmethod
    def engine(self, table: Table, features: Features, columns: Sequence[str]) -> Engine:
        """For passes over these columns of the table."""

    @abstractmethod
    def write_dataset(self, table: Table, fitted: FittedFeatures, target: Location, shuffle: bool) -> None:
        """Encodes the table, and replaces the dataset at `target`. With `shuffle`, the rows are in a random order."""

    @abstractmethod
    def write_predictions(self, table: Table, model: Model, folder: Location) -> int:
        """Writes every row and column with the model's predictions into a new folder. Returns the number of rows."""
