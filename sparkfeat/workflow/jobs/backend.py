"""What the job steps need from Spark or from the local engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitting.plan import Engine
from sparkfeat.sources.files import Features
from sparkfeat.storage.digests import file_digests
from sparkfeat.storage.paths import Location
from sparkfeat.workflow.tables import Table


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


class Backend(ABC):
    """The work of the steps that needs a pass over a table. `local.py` and `spark.py` each have one."""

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
