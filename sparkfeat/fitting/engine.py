"""What fitting needs from whatever holds the data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sparkfeat.fitting.exchange import Packets
from sparkfeat.fitting.plan import Gathered, Plan
from sparkfeat.io.delta.versions import Snapshot


class Engine(ABC):
    """A table, and a way to run over it. `fit_features`, `update_features` and `compare_features` take any engine."""

    snapshot: Snapshot | None = None  # The version that it reads, if the table is in Delta.

    @property
    @abstractmethod
    def columns(self) -> list[str]:
        """The names of the table's columns, and of the struct fields that it can read."""

    @abstractmethod
    def column_types(self, columns: Sequence[str]) -> dict[str, str]:
        """The type name of each column. It refuses a column that the table lacks."""

    @abstractmethod
    def gather(self, plan: Plan) -> Gathered:
        """Makes one pass over `plan.columns`, by scheduling the steps of `sparkfeat.fitting.exchange`."""

    @abstractmethod
    def run_tasks(self, work: Callable[[int], Any], count: int, size: int) -> list[Any]:
        """The JSON value that `work` gives for each number below `count`, in any order. It reads `size` bytes."""

    @abstractmethod
    def run_shuffle(
        self,
        send: Callable[[Iterable[int]], Packets],
        receive: Callable[[Packets], Iterable[Any]],
        count: int,
        size: int,
    ) -> list[Any]:
        """Like `run_tasks`, in two steps. `receive` gets all the packets of a share next to each other."""

    def reading(self, columns: Sequence[str]) -> dict[str, Any]:
        """How these columns were read, if they came from text files."""
        return {}
