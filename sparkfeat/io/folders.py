"""Writes a folder of parts so that no kill and no retried task can leave wrong rows in it.

Tasks write parts into the pending folder, and report them. Only the parts of tasks that succeeded are reported, and
only those move into place. The manifest is replaced last.
"""

import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.documents import Format
from sparkfeat.io.files import move
from sparkfeat.io.paths import Location
from sparkfeat.io.replacing import ANNOUNCEMENT, PENDING, FilesOf, Replacement
from sparkfeat.io.retrying import retried

_MOVERS = 16  # In an object store a move is a copy, which takes a while.


class FolderWrite(Replacement):
    """The driver's side of the write. Use it as a context, and inside it call `place` and then `commit`."""

    def require_free(self, holds: str, overwrite: bool) -> None:
        """Refuses a folder with files of others, which readers would take for rows. `holds` names the content."""
        present = {path.name for path in self.root.iterdir()} if self.root.exists() else set()
        listed = self.listed_before.union(*map(self.files_of_write, self.other_writes()))
        ours = {self._document.name, *(name.partition("/")[0] for name in listed)}
        foreign = [name for name in present - ours if not name.startswith(".") and not PENDING.fullmatch(name)]
        if foreign:
            raise SparkfeatError(
                f"{self.root} holds {min(foreign)}, which is no part of a sparkfeat {holds} and is never replaced. "
                "Give a new or empty folder."
            )
        if self.before is not None and not overwrite:
            raise SparkfeatError(f"There is a {holds} in {self.root} already. To replace it, pass overwrite=True.")

    def place(self, parts: Sequence[Location]) -> list[str]:
        """Moves pending parts into the folder, and returns their names there."""
        suffixes = [part.name.partition(".")[2] for part in parts]
        names = [f"part-{number:05d}-{self.id}.{suffix}" for number, suffix in enumerate(suffixes)]
        self.announce(names)
        with ThreadPoolExecutor(_MOVERS) as pool:
            list(pool.map(_move, parts, (self.root / name for name in names)))
        return names


def open_folder(manifest: Location, format_: Format, files_of: FilesOf, holds: str, overwrite: bool) -> FolderWrite:
    """Prepares a write to the manifest's folder, once it is known to be free."""
    write = FolderWrite(manifest, format_, files_of)
    write.require_free(holds, overwrite)
    return write


def new_part(pending: Location, suffix: str) -> Location:
    """Returns a new path in the pending folder, for a task to write to."""
    if not (pending / ANNOUNCEMENT).is_file():
        raise SparkfeatError(
            f"An executor cannot see {pending.parent}. Write to a folder that every machine can reach."
        )
    return pending / f"{uuid.uuid4().hex}.{suffix}"


def _move(part: Location, target: Location) -> None:
    try:
        retried(lambda: move(part, target), target, "write")
    except FileNotFoundError:
        if not target.exists():  # If it exists, an attempt that seemed to fail did move it.
            raise
