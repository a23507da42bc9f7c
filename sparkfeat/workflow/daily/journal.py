"""What `sparkfeat run` has done in an output folder, by which it does no work twice and keeps no stale result.

For each step, `steps.json` has a digest of all that decided it, and a digest of the files that it made. A step is
skipped only if both are the same now. It is noted after its work, so a kill leaves it to be done.

A table counts by the rows that the job reads from it. So a table that has gained later days is unchanged for the window
of an earlier one. Those rows are read for their digest only if the table's files have changed, or cannot tell.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from sparkfeat.storage.digests import change_stamp, file_digest, json_digest
from sparkfeat.storage.files import Format, read_if_there, write_whole
from sparkfeat.storage.paths import Location
from sparkfeat.workflow.jobs.origins import files_of
from sparkfeat.workflow.tables import Table

logger = logging.getLogger("sparkfeat")

FORMAT = Format("sparkfeat.steps", 1)
DOCUMENT = "steps.json"


class Journal:
    def __init__(self, output: Location, is_discarded: bool = False) -> None:
        self._path = output / DOCUMENT
        content = None if is_discarded else read_if_there(self._path)
        stored = FORMAT.parse(content, self._path) if content is not None else {}
        self._steps: dict[str, dict[str, Any]] = stored.get("steps", {})
        self._tables: dict[str, dict[str, Any]] = stored.get("tables", {})
        self._read: dict[str, str] = {}  # The digests of the rows that this process has looked at.

    def exists(self) -> bool:
        return self._path.is_file()

    def once(self, step: str, inputs: Any, files: Sequence[Location], work: Callable[[], Any]) -> Any:
        """Does the work, unless it is done. Returns its result, which must be a JSON value.

        Args:
            inputs: All that decides the work.
            files: What it writes. Of a folder, give the manifest.
        """
        noted = self._steps.get(step)
        if noted and noted["inputs"] == digest_of(inputs) and noted["files"] == content_of(files):
            logger.info("Already done: %s", step)
            return noted["result"]
        result = work()
        self._steps[step] = {"inputs": digest_of(inputs), "files": content_of(files), "result": result}
        self._write()
        return result

    def rows(self, table: Table, how: Any, read_digest: Callable[[], str]) -> str:
        """A digest of a pinned table's rows.

        Args:
            how: All else that decides what `read_digest` gives, such as the columns.
        """
        key = digest_of([_description(table), how])
        if key not in self._read:
            stamp, noted = _stamp(table), self._tables.get(key)  # Before the rows, so that a change in between shows.
            if not (stamp and noted and noted["stamp"] == stamp):
                self._tables[key] = {"stamp": stamp, "rows": json_digest([key, read_digest()])}
                self._write()
            self._read[key] = self._tables[key]["rows"]
        return self._read[key]

    def _write(self) -> None:
        write_whole(self._path, FORMAT.dump({"steps": self._steps, "tables": self._tables}))


def digest_of(value: Any) -> str:
    """Of JSON values, structs and paths."""
    return json_digest(msgspec.to_builtins(value, enc_hook=str, str_keys=True))


def content_of(files: Sequence[Location]) -> str:
    return json_digest([file_digest(file) if file.is_file() else None for file in files])


def _description(table: Table) -> list[Any]:
    written = table.as_written
    return [written.name, written.options, table.derivation, list(map(_description, table.looked_up))]


def _stamp(table: Table) -> str | None:
    """It changes whenever the table or its events do. None if that cannot be known without reading them."""
    stamps: list[Any] = list(map(_stamp, table.looked_up))
    if "sql" in table.options or not table.has_files:  # A query may read other tables, or the clock.
        return None
    if table.pin:
        stamps.append([table.pin.snapshot.table, table.pin.digest])
    else:
        files = files_of(table)
        stamps += [list(map(str, files)), *map(change_stamp, files)]
    return None if None in stamps else json_digest(stamps)
