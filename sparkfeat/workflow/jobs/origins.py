"""Whether prepared data comes from a table as it is now.

A dataset's manifest holds its `origin`: JSON with digests of the table's name, of how it was read, and of its content.
The content is a Delta table's version and list of files, the checksums of plain files, or else a digest of the rows.
A change that `is_origin` finds is refused. One that `has_moved_on` finds makes the train job prepare the rows again.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import msgspec

from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.loader.raw import open_rows
from sparkfeat.sources.delta_log import can_read_logs
from sparkfeat.storage.delta_versions import Snapshot, delta_choice
from sparkfeat.storage.digests import change_stamp, file_digests, json_digest
from sparkfeat.storage.files import changed_at, size_of
from sparkfeat.storage.listing import TableFormatError, folders_between, log_files, match_files
from sparkfeat.storage.paths import Location
from sparkfeat.workflow.jobs.backend import Backend
from sparkfeat.workflow.tables import Pin, Table, comparable


def origin_of(table: Table, fitted: FittedFeatures, backend: Backend) -> str:
    """Take it before the rows are read, so that a change in between shows."""
    written = table.as_written
    names = [written.name, *([str(written.path)] if written.is_path else [])]
    origin: dict[str, Any] = {"reading": _reading(written, fitted), "names": list(map(json_digest, names))}
    if table.pin:
        origin |= {"snapshot": asdict(table.pin.snapshot), "files": table.pin.digest}
    elif table.has_files:
        files = files_of(table)
        origin |= {"stamps": _stamps(table, files), "content": _content(table, files, backend.file_digests(files))}
    else:
        origin["rows"] = backend.rows_digest(table, fitted)
    if table.events:
        origin["events"] = origin_of(table.events, fitted, backend)
    if table.join:
        origin["tables"] = {name: origin_of(one, fitted, backend) for name, one in table.join.tables.items()}
    return json.dumps(origin)


def is_origin(table: Table, origin: str | None, fitted: FittedFeatures, manifest: Location) -> bool:
    """The files are read only if their sizes or times have changed. They need not be on the machine that trains.

    A Delta table's later commits and the rows of a catalog table are left to `has_moved_on`.
    """
    pinned, table = table, table.as_written
    if not (origin or "").startswith("{"):
        if pinned.plain_format == "delta" and origin == open_rows(pinned.path, fitted, ()).digest:
            return True  # `write_dataset` read this version.
        return not table.is_derived and _is_origin_by_footers(table, origin, fitted, manifest)
    stored = json.loads(origin or "")
    if stored["reading"] != _reading(table, fitted):
        return False
    if not all(is_origin(one, its_origin, fitted, manifest) for one, its_origin in _looked_up(pinned, stored)):
        return False
    if "snapshot" in stored and table.has_files and can_read_logs():
        return pinned.pin is not None and _is_same_table(pinned.pin, stored)
    if not table.has_files or "content" not in stored:
        return json_digest(table.name) in stored["names"]
    files = files_of(table)
    if stored["stamps"] and stored["stamps"] == _stamps(table, files):
        return True
    return stored["content"] == _content(table, files, file_digests(files))


def has_moved_on(table: Table, origin: str | None, rows_digest: Callable[[Table], str | None]) -> bool | None:
    """Whether a table that passes `is_origin`, or that of its events, has other rows by now. None if out of reach.

    Args:
        table: A pinned table.
        rows_digest: `Backend.rows_digest`, or None for a table that cannot be read from here.
    """
    stored = json.loads(origin) if origin and origin.startswith("{") else {}
    answers = [_own_rows_differ(table, stored, rows_digest)]
    answers += [has_moved_on(one, its_origin, rows_digest) for one, its_origin in _looked_up(table, stored)]
    if any(answers):
        return True
    return None if None in answers else False


def _looked_up(table: Table, stored: dict[str, Any]) -> list[tuple[Table, str | None]]:
    """Each table of events, with its stored origin."""
    if table.join:
        return [(one, stored.get("tables", {}).get(name)) for name, one in table.join.tables.items()]
    return [(table.events, stored.get("events"))] if table.events else []


def _own_rows_differ(table: Table, stored: dict[str, Any], rows_digest: Callable[[Table], str | None]) -> bool | None:
    if "snapshot" in stored:
        return table.pin.digest != stored["files"] if table.pin else None
    if table.as_written.has_files and ("content" in stored or not stored):
        return False  # `is_origin` has compared them.
    if "content" in stored:
        return None
    present = rows_digest(table)
    return None if present is None else present != stored.get("rows")  # An earlier release stored none.


def _is_same_table(pin: Pin, origin: dict[str, Any]) -> bool:
    """A version that was chosen must match."""
    table, present, prepared = pin.written, pin.snapshot, Snapshot(**origin["snapshot"])
    if present == prepared:
        return pin.digest == origin["files"]
    has_name = json_digest(table.name) in origin["names"] or json_digest(str(table.path)) in origin["names"]
    return present.table == prepared.table and has_name and bool(table.delta_choice and table.delta_choice.is_latest)


def _is_origin_by_footers(table: Table, origin: str | None, fitted: FittedFeatures, manifest: Location) -> bool:
    """For what `write_dataset` stores, and what `prepare` stored in earlier releases.

    That is a digest of the footers or of the files' times, and then those of the names. Rows can change under the same
    footer, so no file may be newer than the manifest.
    """
    content, *names = (origin or "").split(" ")
    options = json_digest([table.options, None if table.is_path else table.name]) if table.options else ""
    if not table.has_files:
        has_name = not names or json_digest(table.name) in names
        return content.startswith(options) and has_name
    if table.plain_format:
        is_older = all(changed_at(file) <= changed_at(manifest) for file in match_files(table.path))
        return is_older and content == open_rows(table.path, fitted, ()).earlier_digest
    return content == options + json_digest([(file.name, size_of(file), changed_at(file)) for file in files_of(table)])


def files_of(table: Table) -> list[Location]:
    """Those that change when the table does."""
    if choice := delta_choice(table.path):
        return log_files(choice.folder)
    try:
        return match_files(table.path)
    except TableFormatError as error:  # Its data files never change, and each commit adds to its log.
        return log_files(error.folder or table.path)


def _reading(table: Table, fitted: FittedFeatures) -> str:
    derivation = msgspec.to_builtins([step for step in [*table.stages, table.period, *table.limits] if step])
    if table.join:
        derivation.append(comparable(table.derivation))
    return json_digest([table.options, fitted.reading, *derivation])


def _stamps(table: Table, files: Sequence[Location]) -> str | None:
    """None if the files' times cannot tell of a change."""
    stamps = list(filter(None, map(change_stamp, files)))
    return json_digest([_names(table, files), *zip(*stamps, strict=True)]) if len(stamps) == len(files) else None


def _content(table: Table, files: Sequence[Location], checksums: list[str]) -> str:
    return json_digest([_names(table, files), checksums])


def _names(table: Table, files: Sequence[Location]) -> list[tuple[str, ...]]:
    """With their folders, which hold the values of partition columns."""
    return [(*folders_between(table.path, file), file.name) for file in files]
