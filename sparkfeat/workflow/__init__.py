"""Configuration, job steps and the command line: the only place where the adapters meet."""

from typing import TYPE_CHECKING, Any

from sparkfeat.errors import require_extra

if TYPE_CHECKING:
    from sparkfeat.workflow.scorer import Scorer

__all__ = ["Scorer"]


def __getattr__(name: str) -> Any:
    """`Scorer` needs Spark and torch, and the command line must start without them."""
    if name != "Scorer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("spark,torch", "pyspark", "torch", "safetensors")
    from sparkfeat.workflow.scorer import Scorer

    return Scorer
