"""Writes a folder of parts so that no kill and no retried task can leave wrong rows in it.

Tasks write parts into a pending folder, which Spark and pyarrow pass over, and report them. Only the parts of
tasks that succeeded are reported, and only those move into place. The manifest is replaced last.
"""

import contextlib
import re
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, Self

from sparkfeat.errors import SparkfeatError
from sparkfeat.files import move, remove, write_whole
from sparkfeat.paths import Location

_MARK = "_open"  # An object store has no empty folders.
_MOVERS = 16  # There a move is a copy, which takes a while.


class FolderWrite:
    """What the driver does. Use it as a context, and inside it call `place` and then write the manifest."""

    manifest: ClassVar[str]
    suffixes: ClassVar[str]  # Of the parts, as a pattern.
    holds: ClassVar[str]  # What to call the content in an error.

    def __init__(self, root: Location, overwrite: bool) -> None:
        self.root, self.id = root, uuid.uuid4().hex[:16]
        self.pending = root / f"_pending-{self.id}"
        if root.is_file():
            raise SparkfeatError(f"{root} is a file. Give a new or empty folder.")
        found = [path.name for path in root.iterdir()] if root.exists() else []
        if foreign := [name for name in found if not self._is_ours(name) and not name.startswith(".")]:
            raise SparkfeatError(
                f"{root} holds {min(foreign)}, which is no part of a sparkfeat {self.holds} and is never replaced. "
                "Give a new or empty folder."
            )
        if self.manifest in found and not overwrite:
            raise SparkfeatError(f"There is a {self.holds} in {root} already. To replace it, pass overwrite=True.")

    def __enter__(self) -> Self:
        write_whole(self.pending / _MARK, b"")
        return self

    def __exit__(self, *_: object) -> None:
        manifest = self.root / self.manifest
        committed = manifest.exists() and self.id.encode() in manifest.read_bytes()
        found: list[Location] = list(self.root.iterdir())
        # Pending folders go last, because they tell a reader to trust no part that the manifest leaves out.
        for path in sorted(found, key=lambda one: one.name.startswith("_pending-")):
            if path == self.pending or (
                self._is_ours(path.name) and path != manifest and (self.id in path.name) != committed
            ):
                _remove(path)

    def place(self, names: Sequence[str]) -> list[str]:
        """Moves pending parts into the folder, and returns their names there."""
        placed = [f"part-{n:05d}-{self.id}.{name.partition('.')[2]}" for n, name in enumerate(names)]
        with ThreadPoolExecutor(_MOVERS) as pool:
            list(pool.map(lambda name, final: move(self.pending / name, self.root / final), names, placed))
        return placed

    def _is_ours(self, name: str) -> bool:
        manifest, id_ = re.escape(self.manifest), "[0-9a-f]{16}"
        pattern = rf"{manifest}|\.{manifest}\.\w+\.tmp|_(pending|features)-{id_}|part-\d+-{id_}\.({self.suffixes})"
        return re.fullmatch(pattern, name) is not None


def new_part(pending: Location, suffix: str) -> Location:
    """Where a task may write."""
    if not (pending / _MARK).is_file():
        raise SparkfeatError(
            f"An executor cannot see {pending.parent}. Write to a folder that every machine can reach."
        )
    return pending / f"{uuid.uuid4().hex}.{suffix}"


def _remove(path: Location) -> None:
    # A task that Spark gave up on may still be writing here. The next write clears what is left.
    with contextlib.suppress(OSError):
        remove(path)
