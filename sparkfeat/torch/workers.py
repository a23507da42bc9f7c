"""Keeps a loader's copies in a DataLoader's workers in step.

A worker has a copy of the loader, which its process throws away or never updates. So once there are workers, the
progress is in a small file, where the first worker of a pass starts it and the others find it.
"""

import contextlib
import multiprocessing
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock
from torch.utils.data import get_worker_info

from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.io.files import write_whole
from sparkfeat.loader.progress import Position, Progress

_KEPT_PASSES = 16


@dataclass
class _Pass:
    seed: int  # The DataLoader's, which its workers have in common.
    size: int  # How many workers it has.
    start: Position
    workers: list[int] = field(default_factory=list)  # Those that have joined it.
    is_read: bool = False  # Whether one of them has come to its end.


@dataclass
class _Record:
    progress: Progress
    passes: list[_Pass] = field(default_factory=list)


class SharedProgress:
    """One rank's progress, for its own process and its workers."""

    def __init__(self, progress: Progress | None = None) -> None:
        self._progress = progress or Progress()
        self._folder = Path(tempfile.gettempdir(), f"sparkfeat-loader-{uuid.uuid4().hex}")  # A worker makes it.
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A new process shares the folder. Any other copy goes its own way."""
        if get_spawning_popen():
            return super().__reduce_ex__(protocol)
        with self.own() as progress:
            return SharedProgress, (progress,)

    @contextlib.contextmanager
    def own(self) -> Iterator[Progress]:
        """Gives the progress to read or change. It is the same object every time."""
        file = self._folder / str(os.getpid())
        if not file.exists():
            yield self._progress
            return
        with self._editing(file) as record:
            if record.progress.reached is None:  # Workers have started a pass since this process last looked.
                vars(self._progress).update(vars(record.progress))
            record.progress = self._progress
            yield self._progress

    def join_pass(self, world_size: int) -> Position:
        """In a worker: where the pass starts that it takes part in."""
        worker = get_worker_info()
        assert worker is not None
        seed = worker.seed - worker.id
        with self._editing(self._file_of_parent()) as record:
            begun = [other for other in record.passes if other.seed == seed]
            if not begun or worker.id in begun[-1].workers:  # Persistent workers keep their seed.
                _warn_of_absent_workers(record.passes)
                begun.append(_Pass(seed, worker.num_workers, record.progress.start_pass(world_size)))
                record.passes = [*record.passes[-_KEPT_PASSES:], begun[-1]]
                record.progress.reached = None
            begun[-1].workers.append(worker.id)
            return begun[-1].start

    def data_version(self) -> int | None:
        """In a worker: the version that its parent has gone back to. A persistent worker may have another."""
        with self._editing(self._file_of_parent()) as record:
            return record.progress.data_version

    def leave_pass(self, start: Position) -> None:
        """In a worker that has given its last batch."""
        with self._editing(self._file_of_parent()) as record:
            for begun in record.passes:
                begun.is_read |= begun.start == start

    def _file_of_parent(self) -> Path:
        parent = multiprocessing.parent_process()
        assert parent is not None
        self._folder.mkdir(mode=0o700, exist_ok=True)
        return self._folder / str(parent.pid)

    @contextlib.contextmanager
    def _editing(self, file: Path) -> Iterator[_Record]:
        with FileLock(self._folder / "lock"):
            record = msgspec.json.decode(file.read_bytes(), type=_Record) if file.exists() else _Record(self._progress)
            yield record
            write_whole(file, msgspec.json.encode(record))


def unknown_position() -> SparkfeatError:
    return SparkfeatError(
        "A DataLoader's workers read ahead of the training, so the Loader does not know its position. To resume "
        "within an epoch, use num_workers=0 or no DataLoader. Between epochs, call set_epoch before state_dict."
    )


def _warn_of_absent_workers(passes: list[_Pass]) -> None:
    if passes and len(passes[-1].workers) < passes[-1].size and passes[-1].is_read:
        warn(
            "A Loader shares its batches among all of a DataLoader's workers, but only some of them read it, so rows "
            "were left out. To give each worker loaders of its own, build them in the worker, with rank and world_size."
        )


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked process has this finalizer too.
        shutil.rmtree(folder, ignore_errors=True)
