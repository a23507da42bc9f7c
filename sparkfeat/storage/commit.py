"""The commit protocol: replaces a saved folder so that neither a kill nor another writer can break it.

A saved folder is one JSON document and the files that it lists. A reader opens only those. New content always gets a
new file name, so the single step that changes what a reader sees is the move of the new document over the old. Object
stores have no locks and cannot rename a folder, and the protocol needs neither.

Say that `list.json` lists `a`, and a write is to replace it with one that lists `b`. The write has a pending folder
with a random name, `_pending-1/` here, which Spark and pyarrow ignore.

    Step                          On disk afterwards                                      A reader gets
    0. before                     list.json(a)  a                                         a
    1. announce a and b           list.json(a)  a     _pending-1/_open(a, b)              a
    2. write the files            list.json(a)  a  b  _pending-1/_open                    a
    3. draft the document         list.json(a)  a  b  _pending-1/{_open, list.json(b)}    a
    4. move it over the old one   list.json(b)  a  b  _pending-1/_open                    b
    5. clean up                   list.json(b)     b                                      b

Step 5 deletes the announced files that the current document does not list, and then the pending folder. It also runs
after an error, when it deletes `b`. A file that nobody announced is never deleted.

A kill leaves one of these rows on disk, and a reader gets all of `a` or all of `b`. The next write to commit takes
over the announcement in `_pending-1/`, so its own step 5 leaves just its document and its files.

Of two writes that overlap, the first to commit wins and the other raises. Between steps 3 and 4, each deletes the
other's draft and then checks that the document is still the old one. If both pass the check, one of them has deleted
the other's draft before that could move, so at most one moves. A write that lost only its draft tries again.
Where a move is a copy, as on S3, it may have begun already, so a write that deleted a draft waits before it checks.

`replace_files` does all this for files in memory. `FolderWrite` is for the parts that Spark's tasks write.
"""

import contextlib
import json
import random
import re
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from sparkfeat.errors import SparkfeatError
from sparkfeat.storage.files import (
    Content,
    Format,
    changed_at,
    move,
    read_if_there,
    reason,
    remove,
    remove_if_empty,
    write_whole,
)
from sparkfeat.storage.paths import Location
from sparkfeat.storage.stores import retried

_PENDING = re.compile(r"_pending-([0-9a-f]{16})")
ANNOUNCEMENT = "_open"

_PLAIN_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{32}\.tmp")  # What a killed `write_whole` leaves.
_PAUSE = (0.5, 1.5)  # In seconds: long enough for another write to finish moving its document, where that is a copy.
_MOVE_THREADS = 16  # In an object store a move is a copy, which takes a while.
_COMMIT_ATTEMPTS = 20
_READ_ATTEMPTS = 100

T = TypeVar("T")

_FilesOf = Callable[[Mapping[str, Any]], Iterable[str]]  # From a document to the files that it lists.


class Replacement:
    """One replacement of a document. Use it as a context: inside it, `announce` files, write them, and `commit`."""

    def __init__(self, document: Location, format_: Format, files_of: _FilesOf) -> None:
        self.root = document.parent
        self.id = uuid.uuid4().hex[:16]
        self.pending = self.root / f"_pending-{self.id}"
        self._document = document
        self._files_of = files_of
        if self.root.is_file():
            raise SparkfeatError(f"{self.root} is a file. Give a new or empty folder.")
        self.before = read_if_there(document)  # The old document, or None.
        if self.before and not format_.wrote(self.before):
            raise SparkfeatError(
                f"{document} is not a {format_.name} file, and is never replaced. Move it, or give another folder."
            )
        self._listed_before = self._listed(self.before)
        self._announced: list[str] = []
        self._superseded: list[Location] = []  # The pending folders of killed writes, and of those that lost to it.
        self._is_committed = False

    def __enter__(self) -> Self:
        self.announce([])
        return self

    def __exit__(self, _: object, error: BaseException | None, trace: object) -> None:
        current = read_if_there(self._document)
        # A task that Spark gave up on may still be writing here. The next write clears what is left.
        with contextlib.suppress(OSError):
            self._clear(self._listed(current))
        if isinstance(error, Exception) and not self._is_committed and current != self.before:
            raise self._lost() from error

    def announce(self, names: Iterable[str]) -> None:
        """Names the files to delete if the final document does not list them (step 1)."""
        self._announced = sorted({*self._announced, *names, *self._listed_before})
        announcement = {"document": self._document.name, "files": self._announced}
        write_whole(self.pending / ANNOUNCEMENT, json.dumps(announcement).encode())

    def commit(self, content: bytes) -> None:
        """Puts `content` in the document's place (steps 3 and 4), or raises if another write did so first."""
        draft = self.pending / self._document.name
        for _ in range(_COMMIT_ATTEMPTS):
            write_whole(draft, content)
            others = self._other_writes()
            deleted = [_unlinked(other / draft.name) for other in others]
            if any(deleted):
                time.sleep(random.SystemRandom().uniform(*_PAUSE))
            if read_if_there(self._document) != self.before:
                break
            with contextlib.suppress(FileNotFoundError):
                self._move(draft, content)
                self._is_committed = True
                self._superseded = others
                return
        raise self._lost()

    def _other_writes(self) -> list[Location]:
        """The pending folders of the other writes of this document, running or killed."""
        children = self.root.iterdir() if self.root.exists() else []
        pending_folders = [path for path in children if _PENDING.fullmatch(path.name) and path != self.pending]
        return [path for path in pending_folders if _announcement(path).get("document") in (None, self._document.name)]

    def _files_of_write(self, pending: Location) -> set[str]:
        """The names of the files that the write with this pending folder announced."""
        return _plain_names(_announcement(pending).get("files", ()))

    def _move(self, draft: Location, content: bytes) -> None:
        def attempt() -> None:
            try:
                move(draft, self._document)
            except OSError:
                if read_if_there(self._document) != content:  # Where it is a copy, its first half may have worked.
                    raise

        try:
            retried(attempt, self._document, "write")
        except PermissionError as error:
            raise SparkfeatError(f"Cannot write {self._document}: {reason(error)}. Choose another folder.") from None

    def _clear(self, listed: set[str]) -> None:
        """Deletes the announced files that are not `listed`, and then the pending folders (step 5)."""
        running = [other for other in self._other_writes() if other not in self._superseded]
        announced = set(self._announced).union(*map(self._files_of_write, self._superseded))
        # Names come from content, so a write that is still running may need the same file.
        unlisted = announced - listed - set().union(*map(self._files_of_write, running))
        for name in sorted(unlisted, key=lambda name: "/" in name):
            (self.root / name).unlink(missing_ok=True)
        if self._superseded:
            file_names = {name.rpartition("/")[2] for name in announced}
            for folder in {name.rpartition("/")[0] for name in announced}:
                _remove_drafts(self.root / folder, file_names)
        for folder in {name.partition("/")[0] for name in unlisted if "/" in name}:
            remove_if_empty(self.root / folder)
        # These go last, because they tell a reader to trust no part that the document leaves out.
        for pending in [self.pending, *self._superseded]:
            if pending.exists():
                remove(pending)

    def _listed(self, content: bytes | None) -> set[str]:
        """The names of the files that a document lists. A damaged document lists nothing."""
        try:
            return _plain_names(self._files_of(json.loads(content or b"")))
        except (ValueError, KeyError, TypeError):
            return set()

    def _lost(self) -> SparkfeatError:
        return SparkfeatError(
            f"Another write to {self.root} finished while this one ran. Its result is whole, and this one's was "
            "dropped. Give each write its own folder, or run this one again."
        )


class FolderWrite(Replacement):
    """A replacement whose files are written by tasks. Inside the context, the driver calls `place` and then `commit`.

    Each attempt of a task writes to its own `new_part` in the pending folder. Only the parts of attempts that succeeded
    are reported to the driver, and only those are moved into place. So a retried task leaves no rows twice.
    """

    def require_free(self, holds: str, overwrite: bool) -> None:
        """Refuses a folder with files of others, which readers would take for rows. `holds` names the content."""
        present = {path.name for path in self.root.iterdir()} if self.root.exists() else set()
        listed = self._listed_before.union(*map(self._files_of_write, self._other_writes()))
        ours = {self._document.name, *(name.partition("/")[0] for name in listed)}
        foreign = [name for name in present - ours if not name.startswith(".") and not _PENDING.fullmatch(name)]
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
        with ThreadPoolExecutor(_MOVE_THREADS) as pool:
            list(pool.map(_move_part, parts, (self.root / name for name in names)))
        return names


def open_folder(manifest: Location, format_: Format, files_of: _FilesOf, holds: str, overwrite: bool) -> FolderWrite:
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


def replace_files(document: Location, format_: Format, files_of: _FilesOf, files: Mapping[str, Content]) -> None:
    """Replaces a document and the files that it lists. `files` has the content of each, by name in the folder."""
    content = files[document.name]
    assert isinstance(content, bytes)
    others = [name for name in files if name != document.name]
    replacement = Replacement(document, format_, files_of)
    try:
        with replacement:
            replacement.announce(others)
            for name in others:
                write_whole(document.parent / name, files[name])
            replacement.commit(content)
    except SparkfeatError:
        # Every rank of a training run may save the same thing, and then none has lost.
        current = read_if_there(document)
        if current != content or current == replacement.before:
            raise


def read_standing(document: Location, read: Callable[[], T]) -> T:
    """Calls `read`, which reads a document and its files, and calls it again if a write replaced them meanwhile.

    A write deletes the old files once its document is in place, so a reader of the old document may miss one. It cannot
    mix the two, because the files are named after their content. So it gets the old result or the new.
    """
    version = _version(document)
    for _ in range(_READ_ATTEMPTS):
        try:
            return read()
        except (SparkfeatError, OSError):
            before, version = version, _version(document)
            if version == before:
                raise
    raise SparkfeatError(
        f"{document.parent} was replaced during each of {_READ_ATTEMPTS} attempts to read it. "
        "Write it less often, or give each write its own folder."
    )


def _version(document: Location) -> tuple[int, bytes | None] | None:
    """Changes with each write: the time if the same content comes back, and the content if the clock is coarse."""
    try:
        return changed_at(document), read_if_there(document)
    except OSError:  # The read itself will say what is wrong.
        return None


def _announcement(pending: Location) -> dict[str, Any]:
    try:
        return dict(json.loads(read_if_there(pending / ANNOUNCEMENT) or b"{}"))
    except (ValueError, TypeError):
        return {}


def _plain_names(names: Iterable[str]) -> set[str]:
    """Keeps only the names that cannot lead out of the folder."""
    return set(filter(_PLAIN_NAME.fullmatch, names))


def _remove_drafts(folder: Location, names: set[str]) -> None:
    """Deletes what killed writes of the named files left in a folder."""
    if not folder.exists():
        return
    for path in folder.iterdir():
        draft = _DRAFT.fullmatch(path.name)
        if draft and draft[1] in names:
            path.unlink(missing_ok=True)


def _unlinked(path: Location) -> bool:
    """Deletes a file, and returns whether it was there."""
    was_there = path.exists()
    path.unlink(missing_ok=True)
    return was_there


def _move_part(part: Location, target: Location) -> None:
    try:
        retried(lambda: move(part, target), target, "write")
    except FileNotFoundError:
        if not target.exists():  # If it exists, an attempt that seemed to fail did move it.
            raise
