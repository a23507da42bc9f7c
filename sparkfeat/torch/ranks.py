"""Finds which of the training processes this one is."""

import logging
import os
from collections import Counter
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from sparkfeat.errors import SparkfeatError, whole_number

logger = logging.getLogger("sparkfeat")

_PROPOSALS: Counter[str] = Counter()


class RankFinder:
    """What was not given is looked up each time, since a trainer may start its processes after a loader is built."""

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
