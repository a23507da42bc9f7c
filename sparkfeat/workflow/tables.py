"""A table that a configuration names, and whether it can be read without Spark's own readers.

A `Table` is only a description, which may name a catalog table or a query. A job first *pins* it: it puts the version
of a Delta table into the name, as in `sales@v7`, so that all its passes read the same rows.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from sparkfeat.events.durations import microseconds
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
from sparkfeat.storage.paths import Location, locate
from sparkfeat.workflow.config_schema import Stage


@dataclass(frozen=True)
class Period:
    """The rows with `start <= column < stop`. A bound is ISO 8601 text, a number, or None for no bound."""

    column: str
    start: str | float | None
    stop: str | float | None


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

    @property
    def snapshot(self) -> Snapshot | None:
        return self.pin.snapshot if self.pin else None

    @property
    def as_written(self) -> "Table":
        return self.pin.written if self.pin else self

    @property
    def derivation(self) -> dict[str, Any] | None:
        """Its stages and its period, as JSON values. Options that are not set are left out."""
        if not self.is_derived:
            return None
        options = map(msgspec.structs.asdict, self.stages)
        stages = [{name: value for name, value in stage.items() if value is not None} for stage in options]
        return {"stages": stages, "period": asdict(self.period) if self.period else None}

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
        table = replace(self, events=self.events and self.events.pinned(latest))
        if (choice := self.delta_choice) is None:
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
        return replace(self, name=name, events=self.events and self.events.with_absolute_paths())

    @property
    def is_derived(self) -> bool:
        """Whether Spark must cut it by time, or add columns."""
        return bool(self.period or self.stages)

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
    stages = [dict(stage) for stage in derivation["stages"]]
    for stage in stages:
        if "delay" in stage and microseconds("delay", stage["delay"]) == 0:
            del stage["delay"]
    return derivation | {"stages": stages}
