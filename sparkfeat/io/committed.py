"""Databricks' commit markers, which say which files of a folder belong to its table.

A write names its files `...-tid-ID-...`, and puts `_started_ID` and then `_committed_ID` beside them. The second
lists the files that the write added, and those that it replaced, which stay for days.
"""

import json
import re
from collections.abc import Sequence

from sparkfeat.errors import NoTableError
from sparkfeat.io.files import read_if_there
from sparkfeat.io.paths import Location

_STARTED, _COMMITTED = "_started_", "_committed_"
_OF_A_WRITE = re.compile(r"[^_].*-tid-([a-z0-9]+)-.*")


def uncommitted(files: Sequence[Location]) -> set[str]:
    """Among all the files of one folder, the names of those that were replaced or never committed."""
    writes = {file.name: found[1] for file in files if (found := _OF_A_WRITE.fullmatch(file.name))}
    started = {file.name.removeprefix(_STARTED) for file in files if file.name.startswith(_STARTED)}
    added: dict[str, set[str]] = {}
    left_out: set[str] = set()
    for marker in [file for file in files if file.name.startswith(_COMMITTED)]:
        if changes := _read_marker(marker, must_parse=bool(writes)):
            added[marker.name.removeprefix(_COMMITTED)] = changes[0]
            left_out |= changes[1]
    for name, write in writes.items():
        # With neither marker, the write is so old that its markers were cleared.
        is_committed = name in added[write] if write in added else write not in started
        if not is_committed:
            left_out.add(name)
    return left_out


def _read_marker(marker: Location, must_parse: bool) -> tuple[set[str], set[str]] | None:
    """The added and the removed files. An empty marker is that of a cancelled write."""
    if not (content := read_if_there(marker)):
        return None
    try:
        changes = json.loads(content)
        return set(changes["added"]), set(changes["removed"])
    except (ValueError, KeyError, TypeError):
        if not must_parse:
            return None
        raise NoTableError(
            f"{marker} is damaged, so it is unknown which files beside it hold the table's rows. "
            "Restore it, or write the data again."
        ) from None
