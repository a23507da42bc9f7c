"""A table that a configuration names, and whether it can be read without Spark's own readers."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from sparkfeat.io.formats import WITHOUT_FILES, find_format, format_name
from sparkfeat.io.listing import TableFormatError, expand
from sparkfeat.io.paths import Location, locate
from sparkfeat.workflow.config_schema import Stage


@dataclass(frozen=True)
class Period:
    """The rows with `start <= column < stop`. A bound is ISO 8601 text, a number, or None for no bound."""

    column: str
    start: str | float | None
    stop: str | float | None


@dataclass(frozen=True)
class Table:
    name: str  # A path, a URL or the name of a catalog table, as it was written.
    options: dict[str, Any]  # For `read_input`.
    period: Period | None = None
    stages: tuple[Stage, ...] = ()  # They add columns from `events`.
    events: "Table | None" = None

    @property
    def derivation(self) -> dict[str, Any] | None:
        """Its stages and its period, as JSON values. Options that are not set are left out."""
        if not self.is_derived:
            return None
        stages = [{name: value for name, value in asdict(stage).items() if value is not None} for stage in self.stages]
        return {"stages": stages, "period": asdict(self.period) if self.period else None}

    def __str__(self) -> str:
        return self.name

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
        return may_look and (self.path.exists() or bool(expand(self.path)))

    @property
    def plain_format(self) -> str | None:
        """The format, Parquet or TFRecord, if the files as they stand are the table."""
        if self.options or self.is_derived or not self.has_files:
            return None
        try:
            found = find_format(self.path)
        except TableFormatError:
            return None
        return found if found in ("parquet", "tfrecord") else None
