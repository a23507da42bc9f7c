"""Names one version of a Delta table. A path can do that as it does in Spark: `events@v3`, or with a time."""

import contextlib
import datetime
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sparkfeat.errors import SparkfeatError, whole_number
from sparkfeat.storage.paths import Location

LOG = "_delta_log"
# The options that choose a version, in lower case. The longer names are those of Spark's reader.
_OPTIONS = ("version", "versionasof", "timestamp", "timestampasof")
_SUFFIX = re.compile(r"(?P<folder>.+)@(?:[vV](?P<version>\d+)|(?P<time>\d{17}))", re.ASCII | re.DOTALL)
_TIME_FORMAT = "%Y%m%d%H%M%S%f"

Time = str | datetime.date


@dataclass(frozen=True)
class Snapshot:
    """One version of one table. The field names are stored."""

    table: str  # The id in its log. It stays when the folder moves, and changes when the table is made anew.
    version: int

    @classmethod
    def of(cls, stored: Mapping[str, Any] | None) -> "Snapshot | None":
        return cls(stored["table"], stored["version"]) if stored else None


@dataclass(frozen=True)
class Choice:
    """A table's folder, and which of its versions is meant. With neither a number nor a time, that is the latest."""

    folder: Location
    version: int | None = None
    time: datetime.datetime | None = None

    @property
    def is_latest(self) -> bool:
        return self.version is None and self.time is None


def delta_choice(path: Location) -> Choice | None:
    """The table and the version that a path names, or None if it is no Delta table."""
    if (path / LOG).is_dir():
        return Choice(path)
    suffix = _SUFFIX.fullmatch(path.name)
    if not suffix or not (path.with_name(suffix["folder"]) / LOG).is_dir():
        return None
    folder = path.with_name(suffix["folder"])
    if suffix["version"]:
        return Choice(folder, version=int(suffix["version"]))
    try:
        time = datetime.datetime.strptime(suffix["time"], _TIME_FORMAT)
    except ValueError:
        raise SparkfeatError(f"{path} ends in no time. Write it as @yyyyMMddHHmmssSSS, or a version as @v3.") from None
    return Choice(folder, time=time.replace(tzinfo=datetime.UTC))


def require_delta(path: Location) -> Choice:
    choice = delta_choice(path)
    if choice is None:
        raise SparkfeatError(f"{path} has no {LOG}, so it is no Delta table. Give the table's own folder.")
    return choice


def at_version(folder: Location, version: int) -> Location:
    """The path `folder@v3`."""
    return folder.with_name(f"{folder.name}@v{version}")


def as_of(path: Location, version: int | None = None, timestamp: Time | None = None) -> Location:
    """The path that names this version of the table, or the one that it had at this time."""
    if version is None and timestamp is None:
        return path
    choice = delta_choice(path)
    if choice is None:
        raise SparkfeatError(f"{path} is no Delta table, so it has no versions. Leave out version and timestamp.")
    if not choice.is_latest or (version is not None and timestamp is not None):
        raise SparkfeatError(f"The version of {path} is chosen twice. Give one of version, timestamp and an @ ending.")
    if timestamp is None:
        return at_version(path, whole_number("version", version, 0))
    to_milliseconds = _in_utc(timestamp).strftime(_TIME_FORMAT)[:-3]
    return path.with_name(f"{path.name}@{to_milliseconds.zfill(17)}")


def with_chosen_version(path: Location, options: Mapping[str, Any]) -> tuple[Location, dict[str, Any]]:
    """Moves the options that choose a version of a Delta table into its path. Returns that, and the other options."""
    names = [name for name in options if name.lower() in _OPTIONS]
    others = {name: value for name, value in options.items() if name not in names}
    if not names or (options.get("format") not in (None, "delta") and not delta_choice(path)):
        return path, dict(options)
    for name in names:
        value = options[name]
        if name.lower().startswith("timestamp"):
            path = as_of(path, timestamp=value)
        else:
            path = as_of(path, version=int(value) if isinstance(value, str) and value.isdecimal() else value)
    return path, others


def _in_utc(timestamp: Any) -> datetime.datetime:
    """A time with no zone is UTC."""
    with contextlib.suppress(ValueError):
        text = timestamp.isoformat() if isinstance(timestamp, datetime.date) else timestamp
        if isinstance(text, str):
            time = datetime.datetime.fromisoformat(text)
            return time.astimezone(datetime.UTC) if time.tzinfo else time
    raise SparkfeatError(f"timestamp must be a time such as '2024-07-01T16:00:00Z', but is {timestamp!r}.")
