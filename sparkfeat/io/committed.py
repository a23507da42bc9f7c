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
_NAME_WITH_WRITE_ID = re.compile(r"[^_].*-tid-([a-z0-9]+)-.*")


def uncommitted(files: Sequence[Location]) -> set[str]:
    """Among all the files of one folder, the names of those that were replaced or never committed."""
    writes: dict[str, str] = {}  # The id of the write that made each file.
    for file in files:
        if match := _NAME_WITH_WRITE_ID.fullmatch(file.name):
            writes[file.name] = match[1]
    started = {file.name.removeprefix(_STARTED) for file in files if file.name.startswith(_STARTED)}
    markers = [file for file in files if file.name.startswith(_COMMITTED)]
    added: dict[str, set[str]] = {}
    left_out: set[str] = set()
    for marker in markers:
        if changes := _read_marker(marker, must_parse=bool(writes)):
            added_names, removed_names = changes
            added[marker.name.removeprefix(_COMMITTED)] = added_names
            left_out |= removed_names
    for name, write in writes.items():
        # With neither marker, the write is so old that its markers were cleared.
        is_committed = name in added[write] if write in added else write not in started
        if not is_committed:
            left_out.add(name)
    return left_out


def _read_marker(marker: Location, must_parse: bool) -> tuple[set[str], set[str]] | None:
    """Returns the names of the added and the removed files, or None for the empty marker of a cancelled write."""
    content = read_if_there(marker)
    if not content:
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
