"""`State`: the entry that describes a whole store. Every transaction rewrites it, and every request checks it.

It says which declaration the store was filled for, and of each table the types of its columns and how fresh it is.
"""

import functools
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sparkfeat.storage.files import Format

FORMAT = Format("sparkfeat.event-store", 1)
STATE = b"state"
CLEARED = b"cleared"  # All that `clear` leaves.


@dataclass(frozen=True)
class TableState:
    schema: str  # Arrow's, in base64.
    latest: int | None = None  # When its latest event became known, in microseconds.
    added_at: float | None = None  # When the last `add` ended, in seconds from 1970. None until one has.
    is_half_filled: bool = False  # Whether its first backfill is under way, or was cut short.


@dataclass(frozen=True)
class State:
    declaration: Mapping[str, Any]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # A store that is filled anew has another.
    writes: int = 0  # How many transactions it has had.
    has_lost_writes: bool = False
    follows_clear: bool = False  # Whether it was begun after a `clear`, and not in a database that was found empty.
    trimmed_before: int | None = None
    tables: Mapping[str, TableState] = field(default_factory=dict)

    @property
    def layout(self) -> tuple[Any, ...]:
        """What says how the other entries are read, and for which rows."""
        return self.id, self.trimmed_before, [table.schema for table in self.tables.values()]

    def is_given(self, name: str) -> bool:
        return name in self.tables and self.tables[name].added_at is not None

    def with_table(self, name: str, table: TableState) -> "State":
        return replace(self, tables={**self.tables, name: table})

    def next_bytes(self) -> bytes:
        """What a transaction stores."""
        tables = {name: asdict(table) for name, table in self.tables.items()}
        return FORMAT.dump(vars(self) | {"writes": self.writes + 1, "tables": tables})


@functools.lru_cache(maxsize=8)
def read_state(content: bytes, where: str) -> State:
    document = FORMAT.parse(content, where)
    tables = {name: TableState(**table) for name, table in document["tables"].items()}
    values: dict[str, Any] = {name: document[name] for name in State.__dataclass_fields__} | {"tables": tables}
    return State(**values)
