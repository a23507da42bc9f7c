"""What fitting needs from whatever holds the data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa

from sparkfeat.fitting.exchange import PACKET_SCHEMA, Packets
from sparkfeat.fitting.plan import Gathered, Plan
from sparkfeat.io.delta.versions import Snapshot

Send = Callable[[Iterable[int]], Packets]  # From the numbers of some tasks to packets.
Receive = Callable[[Packets], Iterable[Any]]  # From packets to JSON values.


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

    # The next two serve a fit into a storage folder. An engine that keeps them as they are runs that work serially.

    def run_tasks(self, work: Callable[[int], Any], count: int, size: int) -> list[Any]:
        """The JSON value that `work` gives for each number below `count`, in any order. It reads `size` bytes."""
        return list(map(work, range(count)))

    def run_shuffle(self, send: Send, receive: Receive, count: int, size: int) -> list[Any]:
        """Like `run_tasks`, in two steps. `receive` gets all the packets of a share next to each other."""
        packets = pa.Table.from_batches(send(range(count)), PACKET_SCHEMA)
        return list(receive(packets.sort_by("share").to_batches()))

    def require_repeatable(self, column: str, why: str) -> None:  # noqa: B027
        """Refuses a column that the engine knows to be drawn anew at each read. `why` says who needs it to stay."""

    def reading(self, columns: Sequence[str]) -> dict[str, Any]:
        """How these columns were read, if they came from text files."""
        return {}
