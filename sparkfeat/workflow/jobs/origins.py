"""Whether prepared data comes from a table as it is now. A dataset's manifest holds the `origin` that tells."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sparkfeat.errors import warn
from sparkfeat.fitted import FittedFeatures
from sparkfeat.io.delta.log import can_read_logs
from sparkfeat.io.delta.versions import Snapshot, delta_choice
from sparkfeat.io.files import changed_at, size_of
from sparkfeat.io.listing import TableFormatError, folders_between, log_files, match_files
from sparkfeat.io.paths import Location
from sparkfeat.io.retrying import retried
from sparkfeat.loader.opening import open_source
from sparkfeat.workflow.tables import Pin, Table

Checksums = Callable[[Sequence[Location]], list[str]]


def checksum(file: Location) -> str:
    def read() -> str:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]

    return retried(read, file)


def origin_of(table: Table, fitted: FittedFeatures, checksums: Checksums) -> str:
    """Take it before the rows are read, so that a change in between shows."""
    written = table.as_written
    names = [written.name, *([str(written.path)] if written.is_path else [])]
    origin: dict[str, Any] = {"reading": _reading(written, fitted), "names": list(map(_digest, names))}
    if table.pin:
        origin |= {"snapshot": asdict(table.pin.snapshot), "files": table.pin.digest}
    elif table.has_files:
        files = _files(table)
        origin |= {"stamps": _stamps(table, files), "content": _content(table, files, checksums(files))}
    if table.events:
        origin["events"] = origin_of(table.events, fitted, checksums)
    return json.dumps(origin)


def is_origin(table: Table, origin: str | None, fitted: FittedFeatures, manifest: Location) -> bool:
    """The files are read only if their sizes or times have changed. They need not be on the machine that trains."""
    pinned, table = table, table.as_written
    if not (origin or "").startswith("{"):
        if pinned.plain_format == "delta" and origin == open_source(pinned.path, fitted, ()).digest:
            return True  # `write_dataset` read this version.
        return not table.is_derived and _is_origin_by_footers(table, origin, fitted, manifest)
    stored = json.loads(origin or "")
    if stored["reading"] != _reading(table, fitted):
        return False
    if pinned.events and not is_origin(pinned.events, stored["events"], fitted, manifest):
        return False
    if "snapshot" in stored and table.has_files and can_read_logs():
        return pinned.pin is not None and _is_same_table(pinned.pin, stored, manifest)
    if not table.has_files or "content" not in stored:
        return _digest(table.name) in stored["names"] and _taken_on_trust(table, manifest)
    files = _files(table)
    if stored["stamps"] == _stamps(table, files) and all(map(changed_at, files)):  # Some stores keep no times.
        return True
    return stored["content"] == _content(table, files, list(map(checksum, files)))


def _is_same_table(pin: Pin, origin: dict[str, Any], manifest: Location) -> bool:
    """A Delta table may get a commit every minute, so its prepared rows stand. A version that was chosen must match."""
    table, present, prepared = pin.written, pin.snapshot, Snapshot(**origin["snapshot"])
    if present == prepared:
        return pin.digest == origin["files"]
    has_name = _digest(table.name) in origin["names"] or _digest(str(table.path)) in origin["names"]
    if present.table != prepared.table or not has_name or not (table.delta_choice and table.delta_choice.is_latest):
        return False
    warn(
        f"{manifest.parent} has the rows of version {prepared.version} of {table}, which is now at version "
        f"{present.version}. To train on that, run `sparkfeat prepare` again."
    )
    return True


def _is_origin_by_footers(table: Table, origin: str | None, fitted: FittedFeatures, manifest: Location) -> bool:
    """For what `write_dataset` stores, and what `prepare` stored in earlier releases.

    That is a digest of the footers or of the files' times, and then those of the names. Rows can change under the same
    footer, so no file may be newer than the manifest.
    """
    content, *names = (origin or "").split(" ")
    options = _digest([table.options, None if table.is_path else table.name]) if table.options else ""
    if not table.has_files:
        has_name = not names or _digest(table.name) in names
        return content.startswith(options) and has_name and _taken_on_trust(table, manifest)
    if table.plain_format:
        is_older = all(changed_at(file) <= changed_at(manifest) for file in match_files(table.path))
        return is_older and content == open_source(table.path, fitted, ()).earlier_digest
    return content == options + _digest([(file.name, size_of(file), changed_at(file)) for file in _files(table)])


def _taken_on_trust(table: Table, manifest: Location) -> bool:
    warn(
        f"The files of {table} cannot be seen from here, so {manifest.parent} is taken to be up to date. "
        "If the table's rows have changed, run `sparkfeat prepare` again."
    )
    return True


def _files(table: Table) -> list[Location]:
    if choice := delta_choice(table.path):
        return log_files(choice.folder)
    try:
        return match_files(table.path)
    except TableFormatError as error:  # Its data files never change, and each commit adds to its log.
        return log_files(error.folder or table.path)


def _reading(table: Table, fitted: FittedFeatures) -> str:
    derivation = [asdict(step) for step in [*table.stages, table.period] if step]
    return _digest([table.options, fitted.reading, *derivation])


def _stamps(table: Table, files: Sequence[Location]) -> str:
    """A program can set a local file's time of change back, but not the time of that."""
    status_times = [file.stat().st_ctime_ns if isinstance(file, Path) else 0 for file in files]
    return _digest([_names(table, files), list(map(size_of, files)), list(map(changed_at, files)), status_times])


def _content(table: Table, files: Sequence[Location], checksums: list[str]) -> str:
    return _digest([_names(table, files), checksums])


def _names(table: Table, files: Sequence[Location]) -> list[tuple[str, ...]]:
    """With their folders, which hold the values of partition columns."""
    return [(*folders_between(table.path, file), file.name) for file in files]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
