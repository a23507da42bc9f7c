"""`Loader`: the batches of `sparkfeat.loader` as tensors, with its ranks, its state and what trainers expect of it."""

import contextlib
import logging
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from sparkfeat.errors import SparkfeatError, true_or_false, warn
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.loader.batches import CACHE_MB, MEMORY_MB, Batch, Batches
from sparkfeat.loader.cache import Cache, CacheFolder, MemoryCache
from sparkfeat.loader.plan import Options, Position, dump_state, parse_state
from sparkfeat.loader.raw import open_rows
from sparkfeat.loader.rows import EncodedRows
from sparkfeat.storage.delta_versions import Snapshot, Time
from sparkfeat.storage.digests import json_digest
from sparkfeat.storage.paths import PathLike
from sparkfeat.torch.distributed import (
    RankFinder,
    SharedProgress,
    claim_rows,
    first_proposal,
    refuse_second_batching,
    refuse_second_sharing,
    unknown_position,
)

logger = logging.getLogger("sparkfeat")

_Tensors = dict[str, Any]


class Loader(IterableDataset[dict[str, Any]]):
    """Batches of tensors from a dataset, from raw files or from a table in memory.

    Use it in place of a DataLoader, in your own loop or under a trainer. Inside one, give that `batch_size=None`.
    Each pass is one epoch, in which the ranks together see every row once and each takes `len(loader)` steps. Passes
    count up from epoch 0 until you call `set_epoch`.

    A batch is a dict: `x_cat` int64 [rows, C], `x_num` float32 [rows, N], `y` [rows], two keys for each sequence, and
    the kept columns.

    Args:
        path: A folder that `write_dataset` wrote. Or, with `fitted`, raw rows: a table or a path, as in
            `sparkfeat.fit`. CSV, JSON, an Arrow dataset and any table with an option such as `null_values` are read
            once, into a temporary file.
        fitted: What encodes raw rows. A dataset holds its own.
        batch_size: The rows in a batch, on each rank.
        shuffle: Mix rows across files, in an order that `seed` and the epoch decide.
        seed: For the shuffle.
        rank: This process's number. By default it comes from torch.distributed, or else from RANK, when a pass
            starts.
        world_size: The number of processes, found in the same way. 1 reads every row here.
        drop_last: Give full batches only.
        keep: Columns to pass through: numbers as tensors, anything else as NumPy arrays.
        memory_mb: The budget for rows in memory. A shuffle window is a quarter of it.
        threads: How many threads read ahead. By default there is one a core, up to 4. They never change the order.
        pin_memory: Deliver tensors in page-locked memory, so that copies to a GPU overlap with its work. With a
            GPU as `device`, each batch is copied one step ahead.
        device: Where to deliver the tensors.
        cache_dir: A local folder in which the first epoch keeps the encoded rows for later ones. It never changes the
            batches. Ranks, loaders and runs may share it.
        cache_mb: The most that the cache in `cache_dir` may take on disk.
        version: The version of a Delta table to read. By default it is the latest when the loader is built, or that
            of a state that it loads. Later commits change nothing, and the ranks of torch.distributed agree on one.
        timestamp: Read the version that a Delta table had at this time. With no zone, it is UTC.
        options: The other reading options of `sparkfeat.fit`, such as `sep`. Text is read as it was for the fit.

    Attributes:
        fitted: The fitted features that encode the rows, also those that a dataset holds.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.torch import Loader
        >>> rows = {"shop": ["a", "b", "a"]}
        >>> loader = Loader(rows, sf.fit([sf.Categorical("shop")], rows), batch_size=2)
        >>> [batch["x_cat"].tolist() for batch in loader]
        [[[3], [4]], [[3]]]
    """

    def __init__(
        self,
        path: PathLike | Any,
        fitted: FittedFeatures | None = None,
        *,
        batch_size: int = 1024,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        keep: Iterable[str] = (),
        memory_mb: int = MEMORY_MB,
        threads: int | None = None,
        pin_memory: bool = False,
        device: str | torch.device | None = None,
        cache_dir: PathLike | None = None,
        cache_mb: int = CACHE_MB,
        version: int | None = None,
        timestamp: Time | None = None,
        **options: Any,
    ) -> None:
        self._ranks = RankFinder(rank, world_size, shuffle)
        self._options = Options(batch_size, shuffle, seed, drop_last, memory_mb)
        self._threads = threads
        self._cache_folder = None if cache_dir is None else CacheFolder(cache_dir, cache_mb)
        self._use(open_rows(path, fitted, keep, version=version, timestamp=timestamp, **options))
        self._must_agree = self._source.follows_latest
        self._agree_on_version()
        self._batches.warn_if_empty(self.world_size)
        self._progress = SharedProgress()
        self._device = None if device is None else torch.device(device)
        self._pin = true_or_false("pin_memory", pin_memory) and torch.cuda.is_available()
        if pin_memory and not self._pin:
            warn("pin_memory is on, but there is no CUDA device, so nothing is pinned.")
        self._saved_world_size: int | None = None  # That of a state that was loaded.
        self._resumed_epoch: int | None = None  # The epoch at whose start that state stood, if it did.
        self._is_set_in_worker = False
        self._is_workers_own = get_worker_info() is not None
        self._given_share = rank, world_size

    @property
    def fitted(self) -> FittedFeatures:
        # A dataset loads its vocabularies only here.
        return self._source.all_features

    @property
    def data_version(self) -> int | None:
        """The version of the Delta table that the rows are from, also through a dataset. It is None for other data.

        Example:
            >>> import pyarrow as pa
            >>> from deltalake import write_deltalake
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import Loader
            >>> write_deltalake("sales", pa.table({"shop": ["a"]}))
            >>> loader = Loader("sales", sf.fit([sf.Categorical("shop")], "sales"))
            >>> write_deltalake("sales", pa.table({"shop": ["b"]}), mode="append")
            >>> loader.data_version, [batch["x_cat"].tolist() for batch in loader]
            (0, [[[3]]])
        """
        return self._source.snapshot.version if self._source.snapshot else None

    @property
    def rank(self) -> int:
        return self._ranks.rank()

    @property
    def world_size(self) -> int:
        return self._ranks.world_size()

    @property
    def batch_sampler(self) -> SimpleNamespace:
        # Lightning sets the epoch through `batch_sampler.sampler.set_epoch`, and reads the batch size here.
        return SimpleNamespace(
            sampler=SimpleNamespace(set_epoch=self._set_trainers_epoch),
            batch_size=self._options.batch_size,
        )

    def __len__(self) -> int:
        """The batches in a whole epoch, which is the same on every rank."""
        self._agree_on_version()
        return self._batches.steps(self.world_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        refuse_second_batching(self)
        refuse_second_sharing(self.world_size)
        self._agree_on_version()
        if not self._is_workers_copy:
            return self._own_pass()
        if self._pin or (self._device is not None and self._device.type != "cpu"):
            raise SparkfeatError("A DataLoader's worker cannot use a GPU. Leave out device and pin_memory.")
        version = self._progress.data_version() if self._source.follows_latest else None
        if version is not None and version != self.data_version:
            self._use(self._source.at_version(version))
        start = None
        if self._is_set_in_worker:
            with self._progress.own() as progress:
                start = progress.start_pass(self.world_size)
        return self._workers_part(*self._progress.join_pass(self.world_size, start))

    def __getitem__(self, index: object) -> NoReturn:
        raise SparkfeatError("A Loader has no rows by index. Iterate over it, in place of a DataLoader.")

    def set_epoch(self, epoch: int) -> None:
        """Makes every later pass give this epoch's order. A position that was restored within it still holds.

        Args:
            epoch: From 0.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import Loader
            >>> rows = {"n": list(range(6))}
            >>> loader = Loader(rows, sf.fit([sf.Numeric("n")], rows), batch_size=2, shuffle=True, keep=["n"])
            >>> loader.set_epoch(3)
            >>> [batch["n"].tolist() for batch in loader] == [batch["n"].tolist() for batch in loader]
            True
        """
        refuse_second_sharing(self.world_size)
        self._agree_on_version()
        self._is_set_in_worker = self._is_workers_copy
        with self._progress.own() as progress:
            progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was given, as JSON values. It is the same on every rank.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import Loader
            >>> rows = {"n": list(range(6))}
            >>> loader = Loader(rows, sf.fit([sf.Numeric("n")], rows), batch_size=2, keep=["n"])
            >>> first = next(iter(loader))
            >>> loader.state_dict()["step"]
            1
        """
        with self._progress.own() as progress:
            reached = progress.reached
        if reached is None or self._is_workers_copy:
            raise unknown_position()
        return dump_state(reached.on(self.world_size), self._batches.identity)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass give exactly the rows that remained: on the same ranks, in the same batches.

        A state from an epoch's last step starts the next epoch, unless `set_epoch` asks for the finished one.

        Args:
            state: From `state_dict`, of any rank. The number of ranks may have changed. It is refused if the data,
                the features or another option that decides the batches has. A Delta table is read at the state's
                version.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import Loader
            >>> rows = {"n": list(range(6))}
            >>> loader = Loader(rows, sf.fit([sf.Numeric("n")], rows), batch_size=2, keep=["n"])
            >>> first = next(iter(loader))
            >>> loader.load_state_dict(loader.state_dict())
            >>> [batch["n"].tolist() for batch in loader]
            [[2, 3], [4, 5]]
        """
        if self._is_workers_copy:
            raise unknown_position()
        self._agree_on_version()
        present = self._source
        try:
            self._use_version_of(state)
            position = parse_state(state, self._batches.identity, self._batches.epochs)
        except SparkfeatError:
            if self._source is not present:
                self._use(present)
            raise
        with self._progress.own() as progress:
            progress.restore(position.on(self.world_size))
            progress.data_version = self.data_version
        self._saved_world_size = state["world_size"]
        self._resumed_epoch = position.epoch + 1 if position.is_last else None

    @property
    def _is_workers_copy(self) -> bool:
        return get_worker_info() is not None and not self._is_workers_own

    def _use(self, source: EncodedRows) -> None:
        self._source = source
        self._batches = Batches(source, self._options, self._threads)
        self._cache: Cache | MemoryCache | None = Cache(source, self._cache_folder) if self._cache_folder else None

    def _remember_rows(self) -> None:
        """Encodes the rows only once, if they take a small part of the budget. It is for many short epochs."""
        size = sum(extent.rows * extent.row_bytes for extent in self._source.extents)
        if self._cache is None and size <= self._batches.epochs.window_bytes // 2:
            self._cache = MemoryCache(self._source)

    def _agree_on_version(self) -> None:
        """Each rank opens a table at another moment, and a commit may fall between."""
        snapshot = self._source.snapshot
        if self._must_agree and snapshot and self._ranks.shares_with_group:
            self._must_agree = False
            version = first_proposal(f"version/{snapshot.table}", snapshot.version)
            if version != snapshot.version:
                self._use(self._source.at_version(version))

    def _use_version_of(self, state: Any) -> None:
        own = self._source.snapshot
        saved = Snapshot.of(state.get("snapshot")) if isinstance(state, Mapping) else None
        if self._source.follows_latest and own and saved and saved.table == own.table and saved != own:
            logger.warning(
                "Loader reads version %d of its table, as its state says, not %d.", saved.version, own.version
            )
            self._use(self._source.at_version(saved.version))

    def _set_trainers_epoch(self, epoch: int) -> None:
        with self._progress.own() as progress:
            upcoming, reached = progress.upcoming, progress.reached
        saved, self._saved_world_size = self._saved_world_size, None
        if saved not in (None, self.world_size) and self._would_be_cut_short(upcoming.on(self.world_size)):
            raise SparkfeatError(
                f"The checkpoint was saved within an epoch on {saved} ranks, and there are now {self.world_size}. "
                "Lightning goes on counting the old steps, so it would end an epoch before its last rows. "
                "Resume on the old number of ranks, or from a checkpoint that was saved at the end of an epoch."
            )
        if reached and reached.epoch == self._resumed_epoch == epoch - 1 and reached.step == 1 and not reached.is_last:
            # With max_steps, Lightning resumes from an epoch's end as if one step of that epoch remained.
            raise SparkfeatError(
                f"Lightning left epoch {reached.epoch} after one step, so its other rows would not be trained on. It "
                "does so when max_steps is set and the checkpoint is from an epoch's end. Resume from a checkpoint of "
                "every_n_train_steps, or use max_epochs."
            )
        self.set_epoch(epoch)

    def _would_be_cut_short(self, start: Position) -> bool:
        """Whether Lightning would end an epoch early, when it resumes at `start` on another number of ranks.

        It ends an epoch after `len(self)` steps, among which it counts those that the old ranks took. From an epoch's
        last step, it carries that count into the next epoch.
        """
        taken = sum(phase.steps for phase in start.phases)
        return start.is_last or taken + self._batches.steps_after(start).stop > len(self)

    def _workers_part(self, start: Position, has_batches: bool) -> Iterator[_Tensors]:
        """A DataLoader asks its workers in turn, so the batches come in their own order."""
        worker = get_worker_info()
        assert worker is not None
        if not has_batches:
            return
        steps = self._batches.steps_after(start)
        yield from _deliver(self._read(start, steps[worker.id :: worker.num_workers]), None, pin=False)
        if worker.dataset is not self:  # Otherwise every worker is sure to come.
            left = [step for absent in self._progress.take_over() for step in steps[absent :: worker.num_workers]]
            yield from _deliver(self._read(start, sorted(left)), None, pin=False)

    def _claim_rows(self) -> bool:
        """For a loader that was built in a worker: whether this worker gives the rows, which others may have too."""
        worker = get_worker_info()
        assert worker is not None
        # For a dataset with an index, the DataLoader gives each item to one worker.
        if worker.num_workers == 1 or not isinstance(worker.dataset, IterableDataset) or self._given_share == (None, 1):
            return True
        if claim_rows(json_digest([self._source.address, self.rank, self.world_size])):
            return True
        if self._given_share == (None, None):
            return False
        raise SparkfeatError(
            f"Two of a DataLoader's workers built a Loader of the same data with rank={self.rank} and world_size="
            f"{self.world_size}, so its rows would come twice. Leave both out, build the Loader outside the workers, "
            "or give rank * worker.num_workers + worker.id and world_size * worker.num_workers."
        )

    def _own_pass(self) -> Iterator[_Tensors]:
        """It starts at the first batch and not at `iter`, which Lightning calls before it sets the epoch."""
        with self._progress.own() as progress:
            start = progress.start_pass(self.world_size)
        steps = self._batches.steps_after(start)
        if self._is_workers_own and not self._claim_rows():
            steps = range(0)
        with contextlib.closing(self._read(start, steps)) as batches:
            for step, batch in enumerate(_deliver(batches, self._device, self._pin), steps.start + 1):
                progress.reached = Position(start.epoch, step, start.world_size, start.phases, step == steps.stop)
                yield batch
        progress.reached = Position(start.epoch + 1)

    def _read(self, start: Position, steps: Sequence[int]) -> Generator[Batch, None, None]:
        return self._batches.read(start, self.rank, steps, self._cache.start_pass() if self._cache else None)


def _deliver(batches: Iterable[Batch], device: torch.device | None, pin: bool) -> Iterator[_Tensors]:
    """With pinned memory and a GPU, the next batch is copied while the model works on this one."""
    if pin and device is not None and device.type == "cuda":
        return _copied_ahead(batches, device)
    return (_tensors(batch, device, pin) for batch in batches)


def _copied_ahead(batches: Iterable[Batch], device: torch.device) -> Iterator[_Tensors]:
    stream = torch.cuda.Stream(device)
    waiting = None
    for batch in batches:
        with torch.cuda.stream(stream):
            copying = _tensors(batch, device, pin=True), stream.record_event()
        if waiting:
            yield _arrived(*waiting, device)
        waiting = copying
    if waiting:
        yield _arrived(*waiting, device)


def _arrived(batch: _Tensors, copied: torch.cuda.Event, device: torch.device) -> _Tensors:
    """Makes the model's stream wait for the copy. The host does not wait."""
    stream = torch.cuda.current_stream(device)
    stream.wait_event(copied)
    for values in batch.values():
        if isinstance(values, Tensor):
            values.record_stream(stream)  # Or the next copy could get its memory while the model still reads it.
    return batch


def _tensors(batch: Batch, device: torch.device | None, pin: bool) -> _Tensors:
    return {key: _tensor(values, device, pin) for key, values in batch.items()}


def _tensor(values: np.ndarray, device: torch.device | None, pin: bool) -> Tensor | np.ndarray:
    if values.dtype.kind not in "biuf":
        return values
    tensor = torch.from_numpy(values)
    if pin:
        tensor = tensor.pin_memory()
    return tensor if device is None else tensor.to(device, non_blocking=pin)
