"""The processes of one training run: one alone, or those that torchrun started."""

import contextlib
import gc
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.distributed.nn  # DDP would import it once a group exists, and it would then hold that group forever.

from sparkfeat.errors import SparkfeatError
from sparkfeat.storage.stores import INTERFACE_VARIABLES, on_databricks

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that train together. Rank 0 leads: it logs and writes the files."""

    rank: int
    world_size: int
    device: torch.device

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value to every rank. The ranks wait for each other here."""
        if self.world_size == 1:
            return [value]
        values = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank does the work. Each gets all the results, or the first refusal, so that none is left waiting."""
        if self.world_size == 1:
            return [work()]
        result, refusal = None, None
        try:
            result = work()
        except SparkfeatError as error:
            refusal = str(error)
        results, refusals = zip(*self.gather((result, refusal)), strict=True)
        for refusal in filter(None, refusals):
            raise SparkfeatError(refusal)
        return list(results)

    def on_leader(self, work: Callable[[], T]) -> T:
        """Only the leader does the work. Every rank gets its result, or its refusal."""
        return cast(T, self.on_each(lambda: work() if self.leads else None)[0])

    def gradient_group(self, is_sparse: bool) -> Any:
        """The process group that sums the gradients, or None for the default. NCCL cannot sum sparse ones."""
        return dist.new_group(backend="gloo") if is_sparse else None


@contextlib.contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    """Joins the other processes for the length of the block. A process group that exists already is left running."""
    device = _choose_device(device_name)
    starts_group = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized()
    if starts_group:
        missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
        if missing:
            raise SparkfeatError(f"WORLD_SIZE is set, but {missing[0]} is not. Start with torchrun, or unset it.")
        _start_group(device)
    try:
        if dist.is_initialized():
            yield Ranks(dist.get_rank(), dist.get_world_size(), device)
        else:
            yield Ranks(0, 1, device)
    finally:
        if starts_group:
            # Gloo's threads run until the last reference to the group is gone, and can crash Python as it exits.
            gc.collect()
            dist.destroy_process_group()


def _start_group(device: torch.device) -> None:
    if on_databricks():
        _choose_interfaces()
    try:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise SparkfeatError(
            f"Rank {os.environ['RANK']} cannot join the others at {os.environ['MASTER_ADDR']}: {cause}. "
            "Check that all have started, and set GLOO_SOCKET_IFNAME to the network interface between the machines, "
            f"one of {', '.join(_interfaces())}. Training on GPUs needs it too, beside NCCL_SOCKET_IFNAME."
        ) from error


def _choose_interfaces() -> None:
    """Names a network interface, because on Databricks Gloo would use the loopback. It ignores NCCL's setting."""
    present = _interfaces()
    # NCCL also takes prefixes and exclusions, where Gloo takes only whole names.
    nccl_interface = os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=").partition(",")[0]
    usable = [name for name in (nccl_interface, "eth0") if name in present]
    if usable:
        for variable in INTERFACE_VARIABLES:
            os.environ.setdefault(variable, usable[0])


def _interfaces() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def _choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise SparkfeatError(
            f"This process needs GPU {index}, but torch finds {torch.cuda.device_count()} GPUs. "
            "Start one process for each GPU, or set train.device to cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
