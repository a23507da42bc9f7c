"""What the job steps need from Spark or from the local engine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitting.engine import Engine
from sparkfeat.fitting.inputs import Features
from sparkfeat.io.digests import file_digests
from sparkfeat.io.paths import Location
from sparkfeat.workflow.jobs.predictions import Model
from sparkfeat.workflow.tables import Table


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
