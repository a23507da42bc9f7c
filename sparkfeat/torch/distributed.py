"""How a loader shares its rows with other processes: the ranks of a training, and the workers of a DataLoader.

A worker has a copy of the loader, which its process throws away or never updates. So once there are workers, the
progress is in a small file, where the first worker of a pass starts it and the others find it.

Loaders that are built in the workers know nothing of each other. There the first worker to ask for some rows gives them
all, and the others give none. So workers that have the same data give each row once, as do those with their own.
"""

import contextlib
import functools
import inspect
import logging
import multiprocessing
import multiprocessing.util
import os
import shutil
import string
import tempfile
import traceback
import uuid
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import torch.distributed as dist
from filelock import FileLock
from torch.utils.data import default_collate, get_worker_info

from sparkfeat.errors import SparkfeatError, whole_number
from sparkfeat.loader.plan import Position, Progress
from sparkfeat.storage.digests import json_digest
from sparkfeat.storage.files import write_whole

if TYPE_CHECKING:
    from torch.utils.data._utils.worker import WorkerInfo

logger = logging.getLogger("sparkfeat")

_KEPT_PASSES = 16
_PROPOSALS: Counter[str] = Counter()


class RankFinder:
    """Finds which of the training processes this one is.

    What was not given is looked up each time, since a trainer may start its processes after a loader is built.
    """

    def __init__(self, rank: int | None, world_size: int | None, is_shuffled: bool) -> None:
        self._rank = None if rank is None else whole_number("rank", rank, 0)
        self._world_size = None if world_size is None else whole_number("world_size", world_size, 1)
        self._of_parent: tuple[int, int] | None = None
        self._logged: tuple[int, int] | None = None
        # One process may score alone after a trainer has left its group running.
        self._group_may_surprise = not is_shuffled and not _in_group()
        if rank is not None or world_size is not None:
            self.rank()

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader's spawned worker has no process group, so it takes the place of the process that started it."""
        return vars(self) | {"_of_parent": _in_group()}

    def world_size(self) -> int:
        if self._world_size == 1 or (self._world_size and self._rank is not None):
            return self._world_size
        if group := self._group():
            origin, found = "torch.distributed", group[1]
        elif "WORLD_SIZE" in os.environ:
            origin, found = "the environment", whole_number("WORLD_SIZE", _from_environment("WORLD_SIZE"), 1)
        elif self._world_size is None and not self._rank:
            return 1
        else:
            raise SparkfeatError(
                f"rank and world_size go together, but are {self._rank} and {self._world_size}. Give both, or neither."
            )
        if self._world_size not in (None, found):
            raise SparkfeatError(f"world_size is {self._world_size}, but {origin} says {found}. Give rank too.")
        return found

    def rank(self) -> int:
        world_size = self.world_size()
        group = self._group()
        if self._rank is not None or world_size == 1:
            rank = self._rank or 0
        else:
            rank = group[0] if group else _from_environment("RANK")
        whole_number("rank", rank, 0, world_size - 1)
        is_given = self._rank is not None and self._world_size is not None
        if world_size > 1 and not is_given and self._logged != (rank, world_size):
            self._logged = rank, world_size
            # A variable left over in a shell would quietly hide rows, so that case shows at the default log level.
            level = logging.INFO if group and not self._group_may_surprise else logging.WARNING
            origin = "torch.distributed" if group else "the environment"
            message = "Loader reads the share of rank %d of %d, from %s. Pass world_size=1 to read every row."
            logger.log(level, message, rank, world_size, origin)
        return rank

    @property
    def shares_with_group(self) -> bool:
        """Whether the processes of torch.distributed share the rows, and this is one of them and no worker."""
        group = _in_group()
        return group is not None and not get_worker_info() and self.world_size() == group[1] > 1

    def _group(self) -> tuple[int, int] | None:
        return _in_group() or (self._of_parent if get_worker_info() else None)


def first_proposal(topic: str, value: int) -> int:
    """The value of the first rank to make its n-th proposal on this topic. No rank waits for another."""
    _PROPOSALS[topic] += 1
    store = dist.distributed_c10d._get_default_store()
    return int(store.compare_set(f"sparkfeat/{topic}/{_PROPOSALS[topic]}", "", str(value)))


def _in_group() -> tuple[int, int] | None:
    """The rank and the world size that torch.distributed has."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def _from_environment(name: str) -> int:
    text = os.environ.get(name, "")
    if not text.isdecimal():
        raise SparkfeatError(
            f"The environment's {name} must be a whole number, but is {text!r}. Pass rank and world_size."
        )
    return int(text)


def _calling_fetchers() -> Iterator[Any]:
    """The objects through which DataLoaders are now reading their datasets, one for each pass.

    A DataLoader tells its dataset nothing about itself, so this reads the stack.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch" and "self" in frame.f_locals:
            yield frame.f_locals["self"]


def refuse_second_batching(loader: object) -> None:
    for fetcher in _calling_fetchers():
        if getattr(fetcher, "dataset", None) is loader and getattr(fetcher, "collate_fn", None) is default_collate:
            raise SparkfeatError(
                "A Loader gives whole batches. Use it in place of a DataLoader, or give that batch_size=None."
            )


def refuse_second_sharing(world_size: int) -> None:
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(inspect.currentframe())}
    if world_size > 1 and "accelerate.data_loader" in modules:
        raise SparkfeatError(
            "This Loader is inside a DataLoader that Accelerate has prepared. Both would share the rows among the "
            "ranks, and some would be lost. Iterate over the Loader itself, with device=accelerator.device."
        )


@dataclass
class _Pass:
    team: str  # The DataLoader's workers.
    outer_pass: int  # Which of their passes it is part of.
    start: Position
    workers: list[int] = field(default_factory=list)  # Those that have joined it.
    is_closed: bool = False  # Whether a worker has taken on the batches of those that had not joined.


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

    def join_pass(self, world_size: int, start: Position | None) -> tuple[Position, bool]:
        """In a worker: where its pass starts, and whether its own batches are still to be given.

        `start` is given if the epoch was set in the worker.
        """
        number = _worker().id
        this = _this_worker()
        with self._editing(self._file_of_parent()) as record:
            this.notice_pass(other.outer_pass for other in record.passes if other.team == this.team)
            joined = next((other for other in record.passes if this.is_in(other) and number not in other.workers), None)
            if joined is None:
                joined = _Pass(this.team, this.outer_pass, start or record.progress.start_pass(world_size))
                record.passes = [*record.passes[-_KEPT_PASSES:], joined]
                if start is None:
                    record.progress.reached = None
            joined.workers.append(number)
            return start or joined.start, not joined.is_closed

    def take_over(self) -> list[int]:
        """In a worker that has given its own batches: the workers that have not come for theirs, which it now gives.

        A dataset may read a loader in only some of its workers. One that is merely late finds its batches taken.
        """
        worker = _worker()
        with self._editing(self._file_of_parent()) as record:
            joined = [other for other in record.passes if _this_worker().is_in(other) and worker.id in other.workers]
            if not joined or joined[-1].is_closed:
                return []
            joined[-1].is_closed = True
            return [number for number in range(worker.num_workers) if number not in joined[-1].workers]

    def data_version(self) -> int | None:
        """In a worker: the version that its parent has gone back to. A persistent worker may have another."""
        with self._editing(self._file_of_parent()) as record:
            return record.progress.data_version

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


def claim_rows(rows: str) -> bool:
    """In a worker: whether it is the first to ask for the rows of this name, in the DataLoader's present pass."""
    return _this_worker().claim(rows)


class _Worker:
    """This process, as one of a DataLoader's workers. Each has its own copy of the dataset, so they agree by files."""

    def __init__(self) -> None:
        worker = _worker()
        process = multiprocessing.current_process()
        # A DataLoader starts its workers one after another, so their processes are numbered in a row: "Process-7".
        first_process = int("0" + process.name[len(process.name.rstrip(string.digits)) :]) - worker.id
        parent = [os.getppid(), process.authkey.hex()]
        self.team = json_digest([parent, first_process, worker.seed - worker.id])[:32]
        self._folder = Path(tempfile.gettempdir(), f"sparkfeat-workers-{self.team}")
        self._fetcher: weakref.ref[Any] | None = None
        self.outer_pass = 0  # Persistent workers serve many.
        self._claims: set[str] = set()
        self._has_asked = False

    def notice_pass(self, begun: Iterable[int]) -> None:
        """Counts a new pass of the DataLoader. A worker that missed some catches up with those that others began."""
        fetcher = next(_calling_fetchers(), None)
        if fetcher is not None and (self._fetcher is None or self._fetcher() is not fetcher):
            self._fetcher = weakref.ref(fetcher)
            self.outer_pass = max([self.outer_pass + 1, *begun])

    def is_in(self, begun: _Pass) -> bool:
        return (begun.team, begun.outer_pass) == (self.team, self.outer_pass)

    def claim(self, rows: str) -> bool:
        if not self._has_asked:
            self._has_asked = True
            self._folder.mkdir(mode=0o700, exist_ok=True)
            multiprocessing.util.Finalize(None, self._leave, (_worker().id, _worker().num_workers), exitpriority=0)
        self.notice_pass(int(file.suffix[1:]) for file in self._folder.glob("*.*"))
        name = f"{rows}.{self.outer_pass}"
        with contextlib.suppress(FileExistsError):
            (self._folder / name).touch(exist_ok=False)
            self._claims.add(name)
        return name in self._claims

    def _leave(self, number: int, workers: int) -> None:
        """The last worker to end removes the folder. A slow one may need it after all others have ended."""
        with contextlib.suppress(OSError):
            (self._folder / f"left-{number}").touch()
            if len(list(self._folder.glob("left-*"))) == workers:
                shutil.rmtree(self._folder)


@functools.cache
def _this_worker() -> _Worker:
    return _Worker()


def _worker() -> "WorkerInfo":
    worker = get_worker_info()
    assert worker is not None
    return worker


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked process has this finalizer too.
        shutil.rmtree(folder, ignore_errors=True)
