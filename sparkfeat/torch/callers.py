"""What a loader must know of a DataLoader around it. That tells its dataset nothing, so this reads the stack."""

import inspect
import traceback
from collections.abc import Iterator
from typing import Any

from torch.utils.data import default_collate

from sparkfeat.errors import SparkfeatError


def calling_fetchers() -> Iterator[Any]:
    """The objects through which DataLoaders are now reading their datasets. A DataLoader makes one for each pass."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == "torch.utils.data._utils.fetch" and "self" in frame.f_locals:
            yield frame.f_locals["self"]


def refuse_second_batching(loader: object) -> None:
    for fetcher in calling_fetchers():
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
