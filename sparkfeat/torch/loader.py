"""The loader's batches as tensors."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from sparkfeat.errors import SparkfeatError, true_or_false, warn
from sparkfeat.fitted import FittedFeatures
from sparkfeat.io.paths import PathLike
from sparkfeat.loader.batches import MEMORY_MB, Batches, Options
from sparkfeat.loader.opening import open_source

logger = logging.getLogger("sparkfeat")


class Loader:
    """Batches of tensors from a dataset, from raw files or from a table in memory.

    Use it in place of a DataLoader, not inside one. Each pass is one epoch, in which the ranks together see every
    row once and each takes `len(loader)` steps. Passes count up from epoch 0 until you call `set_epoch`.

    A batch is a dict: `x_cat` int64 [rows, C], `x_num` float32 [rows, N], `y` [rows], two keys for each sequence, and
    the kept columns.

    Args:
        path: A folder that `write_dataset` wrote. Or, with `fitted`, raw rows: the path of Parquet or TFRecord, or any
            table that `FittedFeatures.encode` takes.
        fitted: What encodes raw rows. A dataset holds its own.
        batch_size: The rows in a batch, on each rank.
        shuffle: Mix rows across files, in an order that `seed` and the epoch decide.
        seed: For the shuffle.
        rank: This process's number. By default it comes from torch.distributed, or else from RANK.
        world_size: The number of processes, found in the same way. 1 reads every row here.
        drop_last: Give full batches only.
        keep: Columns to pass through: numbers as tensors, anything else as NumPy arrays.
        memory_mb: The budget for rows in memory. A shuffle window is a quarter of it.
        threads: How many threads read ahead. By default there is one a core, up to 4. They never change the order.
        pin_memory: Deliver tensors in page-locked memory, so that copies to a GPU overlap with its work.
        device: Where to deliver the tensors.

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
    ) -> None:
        self.rank, self.world_size = _find_rank(rank, world_size)
        options = Options(batch_size, shuffle, seed, self.world_size, drop_last, memory_mb)
        source = open_source(path, fitted, keep)
        self.fitted: FittedFeatures = source.all_features
        self._batches = Batches(source, options, self.rank, threads)
        self._device = None if device is None else torch.device(device)
        self._pin = true_or_false("pin_memory", pin_memory) and torch.cuda.is_available()
        if pin_memory and not self._pin:
            warn("pin_memory is on, but there is no CUDA device, so nothing is pinned.")

    def __len__(self) -> int:
        """The batches in a whole epoch, which is the same on every rank."""
        return self._batches.shard.steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with contextlib.closing(iter(self._batches)) as batches:
            for batch in batches:
                yield {key: self._deliver(values) for key, values in batch.items()}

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
        self._batches.set_epoch(epoch)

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
        return self._batches.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass give exactly the batches that remained.

        Args:
            state: From `state_dict`. It is refused if the data, the features or an option that decides the batches
                has changed.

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
        self._batches.load_state_dict(state)

    def _deliver(self, values: np.ndarray) -> torch.Tensor | np.ndarray:
        if values.dtype.kind not in "biuf":
            return values
        tensor = torch.from_numpy(values)
        if self._pin:
            tensor = tensor.pin_memory()
        return tensor if self._device is None else tensor.to(self._device, non_blocking=self._pin)


def _find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if world_size == 1 or (rank is not None and world_size is not None):
        return rank or 0, world_size
    if dist.is_available() and dist.is_initialized():
        origin, found = "torch.distributed", (dist.get_rank(), dist.get_world_size())
    elif "WORLD_SIZE" in os.environ:
        origin, found = "the environment", (_from_environment("RANK", rank), _from_environment("WORLD_SIZE"))
    elif world_size is None and not rank:
        return 0, 1
    else:
        raise SparkfeatError(f"rank and world_size go together, but are {rank} and {world_size}. Give both.")
    if world_size not in (None, found[1]):
        raise SparkfeatError(f"world_size is {world_size}, but {origin} says {found[1]}. Give rank too.")
    rank = found[0] if rank is None else rank
    if found[1] > 1:
        # A variable left over in a shell would quietly hide rows, so that case shows at the default log level.
        level = logging.WARNING if origin == "the environment" else logging.INFO
        message = "Loader reads the share of rank %d of %d, from %s. Pass world_size=1 to read every row."
        logger.log(level, message, rank, found[1], origin)
    return rank, found[1]


def _from_environment(name: str, given: int | None = None) -> int:
    text = os.environ.get(name, "0" if os.environ["WORLD_SIZE"] == "1" else "")
    if given is None and not text.isdecimal():
        raise SparkfeatError(
            f"The environment's {name} must be a whole number, but is {text!r}. Pass rank and world_size."
        )
    return int(text) if given is None else given
