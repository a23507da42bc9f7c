"""A table that a configuration names, and whether it can be read without Spark's own readers.

A `Table` is only a description, which may name a catalog table or a query. A job first *pins* it: it puts the version
of a Delta table into the name, as in `sales@v7`, so that all its passes read the same rows.
"""

import datetime
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from sparkfeat.columns.arrays import holds
from sparkfeat.columns.parsing import TextOptions
from sparkfeat.events.durations import microseconds
from sparkfeat.events.entries import EventTable, Outcome
from sparkfeat.events.features import EventFeatures
from sparkfeat.events.plan import Needs, Plan
from sparkfeat.features.base import Feature
from sparkfeat.features.specs import list_columns, text_types
from sparkfeat.sources.delta_log import UnreadableTableError, can_read_logs, read_contents
from sparkfeat.sources.open import WITHOUT_FILES, find_format, format_name
from sparkfeat.storage.delta_versions import (
    Choice,
    Snapshot,
    at_version,
    delta_choice,
    require_delta,
    with_chosen_version,
)
from sparkfeat.storage.listing import TableFormatError, expand
from sparkfeat.storage.paths import Location, locate, overlap
from sparkfeat.workflow.config_schema import Stage

_VERSION = r"@v?\d+$"  # In the name of a Delta table.


@dataclass(frozen=True)
class Period:
    """The rows with `start <= column < stop`. A bound is ISO 8601 text, a number, or None for no bound."""

    column: str
    start: str | float | None
    stop: str | float | None

    @property
    def kind(self) -> str:
        return "time" if isinstance(self.start or self.stop, str) else "number"

    def needs(self, limit: "Limit") -> bool:
        """Whether the limit can leave out a row of this period."""
        return limit.column != self.column or limit.before != self.stop


@dataclass(frozen=True)
class Limit:
    """Keeps the rows whose label is known in time: those with `column < before`, or with no bound, with any value."""

    column: str
    before: str | float | None
    is_known_at: bool  # If so, a date stands for the end of its day.


@dataclass(frozen=True)
class Join:
    """Event features, and where their tables are."""

    events: EventFeatures
    tables: "dict[str, Table]"  # By name.
    labels: tuple[Outcome, ...] = ()  # Those that features read. A row with a null in one is left out.
    binary: tuple[str, ...] = ()  # The counts among them that become 1 if any event follows.

    @property
    def counts_of_sums(self) -> dict[str, Outcome]:
        """A label that sums no events is 0. Their count tells that from a table that ends too soon."""
        sums = [outcome for outcome in self.labels if outcome.function == "sum"]
        return {one.name: replace(one, function="count", column=None, name=f"{one.name}__events") for one in sums}

    @property
    def plan(self) -> Plan:
        return replace(self.events._plan, entries=(*self.events.entries, *self.counts_of_sums.values()))

    def with_tables(self, change: "Callable[[Table], Table]") -> "Join":
        return replace(self, tables={name: change(table) for name, table in self.tables.items()})

    def without_outcomes(self) -> "Join | None":
        """For new rows, whose future is unknown."""
        events = without_outcomes(self.events)
        return Join(events, {table.name: self.tables[table.name] for table in events.tables}) if events else None

    def text_types(self, table: EventTable, features: Sequence[Feature]) -> dict[str, str]:
        """For a table in CSV or JSON: the columns that the features need as numbers or times."""
        _, lists_of_numbers, _ = list_columns(features)
        wanted = text_types(features) | dict.fromkeys(lists_of_numbers, "number")
        outputs = [output for entry in self.events.entries if entry.table == table for output in entry._outputs]
        parsed = parsed_types(wanted)
        return {output.source: parsed[output.name] for output in outputs if output.source and output.name in parsed}


@dataclass(frozen=True)
class Pin:
    """The version of a Delta table that `Table.pinned` has put into a name."""

    snapshot: Snapshot
    digest: str  # Of its list of files.
    written: "Table"  # What it was made from.


@dataclass(frozen=True)
class Table:
    name: str  # A path, a URL or the name of a catalog table, as it was written.
    options: dict[str, Any]  # For `read_input`.
    period: Period | None = None
    stages: tuple[Stage, ...] = ()  # They add columns from `events`.
    events: "Table | None" = None
    pin: Pin | None = None
    limits: tuple[Limit, ...] = ()
    join: Join | None = None

    @property
    def snapshot(self) -> Snapshot | None:
        return self.pin.snapshot if self.pin else None

    @property
    def as_written(self) -> "Table":
        return self.pin.written if self.pin else self

    @property
    def derivation(self) -> dict[str, Any] | None:
        """Its stages or event features, its period and its limits, as JSON values. What is not set is left out."""
        if not self.is_derived:
            return None
        options = map(msgspec.structs.asdict, self.stages)
        stages = [{name: value for name, value in stage.items() if value is not None} for stage in options]
        derivation: dict[str, Any] = {"stages": stages, "period": asdict(self.period) if self.period else None}
        if self.limits:
            derivation["limits"] = list(map(asdict, self.limits))
        if self.join:
            derivation["events"] = self.join.events.to_dict()
        return derivation

    @property
    def uncut(self) -> "Table":
        """What all the splits of a split by time have in common. Its name is pinned still."""
        return replace(self, period=None, limits=(), pin=None)

    @property
    def looked_up(self) -> "list[Table]":
        """The tables from which its rows get columns."""
        return list(self.join.tables.values()) if self.join else list(filter(None, [self.events]))

    @property
    def needs(self) -> Needs:
        """The stored columns that its event features, its period and its limits read."""
        plan = self.join.plan if self.join else None
        needs = plan.row_needs() if plan else {}
        if self.period:
            needs |= dict.fromkeys([self.period.column, *(limit.column for limit in self.limits)], self.period.kind)
        return needs

    def with_types(self, types: Mapping[str, str]) -> dict[str, Any]:
        """Its options, if it is CSV or JSON, with these types for the columns to which it gives none."""
        merged = {**types, **TextOptions.of({"types": self.options.get("types") or {}}).types}
        return self.options | {"types": merged} if merged else self.options

    def shares_rows_with(self, other: "Table") -> bool:
        """Whether both name one table, in any version, or one names a part of the other."""
        if not (self.is_path and other.is_path):
            return self.name.lower() == other.name.lower() and self.options.get("dbtable") == other.options.get(
                "dbtable"
            )
        first, second = (locate(re.sub(_VERSION, "", table.name) or table.name) for table in (self, other))
        return overlap(first, second)

    @property
    def description(self) -> str:
        start, stop = (self.period.start, self.period.stop) if self.period else (None, None)
        if stop is None:
            return str(self.as_written) if start is None else f"{self.as_written} from {start} on"
        return f"{self.as_written} before {stop}" if start is None else f"{self.as_written} from {start} until {stop}"

    def __str__(self) -> str:
        return self.name

    @property
    def delta_choice(self) -> Choice | None:
        """The Delta table and the version that are meant, if sparkfeat may read it in place of Spark."""
        if not (can_read_logs() and self.has_files and (in_name := delta_choice(self.path))):
            return None
        path, options = with_chosen_version(self.path, self.options)
        is_delta = format_name(options.pop("format", None)) in (None, "delta")
        # Spark reads these two in its session's zone, so they are left to it.
        has_sparks_time = in_name.time or "timestampasof" in map(str.lower, self.options)
        return require_delta(path) if is_delta and options.keys() <= {"sql"} and not has_sparks_time else None

    def pinned(self, latest: dict[Location, Snapshot]) -> "Table":
        """A copy that names one version of each Delta table, so that a commit during a job changes nothing.

        Args:
            latest: The version to take for the latest, by a table's folder. It gains the tables that it lacks.
        """
        table = self._with_looked_up(lambda table: table.pinned(latest))
        if self.pin or (choice := self.delta_choice) is None:
            return table
        folder = choice.folder.resolve()
        is_settled = choice.is_latest and folder in latest
        try:
            contents = read_contents(Choice(folder, latest[folder].version) if is_settled else choice)
        except UnreadableTableError:  # Spark's own reader may know its features. Without one, the job gives this error.
            return table
        if choice.is_latest:
            latest[folder] = contents.snapshot
        name = str(at_version(choice.folder, contents.snapshot.version))
        options = {"sql": self.options["sql"]} if "sql" in self.options else {}
        return replace(table, name=name, options=options, pin=Pin(contents.snapshot, contents.digest, self))

    def with_absolute_paths(self) -> "Table":
        name = str(self.path) if self.has_files else self.name
        return replace(self._with_looked_up(Table.with_absolute_paths), name=name)

    def _with_looked_up(self, change: "Callable[[Table], Table]") -> "Table":
        return replace(
            self, events=self.events and change(self.events), join=self.join and self.join.with_tables(change)
        )

    @property
    def is_derived(self) -> bool:
        """Whether a job must cut it by time, or add columns."""
        return bool(self.period or self.stages or self.join)

    @property
    def path(self) -> Location:
        return locate(self.name)

    @property
    def is_path(self) -> bool:
        return format_name(self.options.get("format")) not in WITHOUT_FILES

    @property
    def has_files(self) -> bool:
        """Whether Python finds any. For a store that Spark alone reads, it may lack the keys, and does not look."""
        is_ours = format_name(self.options.get("format")) in (None, "csv", "json", "tfrecord")
        may_look = self.is_path and (is_ours or isinstance(self.path, Path))
        return may_look and (self.path.exists() or bool(expand(self.path) or delta_choice(self.path)))

    @property
    def plain_format(self) -> str | None:
        """The format, Parquet, Delta or TFRecord, if the table is read as it is stored and with no reader of Spark."""
        if self.options or self.is_derived or not self.has_files:
            return None
        if self.snapshot:
            return "delta"
        try:
            found = find_format(self.path)
        except TableFormatError:
            return None
        return found if found in ("parquet", "tfrecord") else None


def comparable(derivation: dict[str, Any] | None) -> dict[str, Any] | None:
    """`Table.derivation` without delays of zero. They give the same rows as no delay, so a run may gain or lose one."""
    if derivation is None:
        return None
    changed: dict[str, Any] = {"stages": list(map(_without_zero_delay, derivation["stages"]))}
    if "events" in derivation:
        changed["events"] = _without_zero_delay(derivation["events"])
    return derivation | changed


def _without_zero_delay(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "delay" or microseconds("delay", value)}


def parsed_types(needs: Needs) -> dict[str, str]:
    """Those for which a text file must be parsed."""
    return {name: need for name, need in needs.items() if need in ("number", "time")}


def without_outcomes(events: EventFeatures) -> EventFeatures | None:
    entries = [entry for entry in events.entries if not isinstance(entry, Outcome)]
    return replace(events, entries=entries) if entries else None


def without_added(columns: Iterable[str], added: Sequence[str]) -> list[str]:
    """The columns that are neither added nor fields of an added one."""
    return [name for name in columns if not any(name == other or holds(other, name) for other in added)]


def as_moment(text: str) -> datetime.datetime:
    """A time with no zone is taken as it stands, which for a column with a zone is UTC."""
    moment = datetime.datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)
