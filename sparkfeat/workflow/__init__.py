"""`train` and `train_retriever` for a notebook, the Spark stages `Scorer` and `Recommender`, and the jobs."""

from typing import TYPE_CHECKING, Any

from sparkfeat.errors import require_extra

if TYPE_CHECKING:
    from sparkfeat.workflow.recommender import Recommender
    from sparkfeat.workflow.scorer import Scorer
    from sparkfeat.workflow.training.train import train
    from sparkfeat.workflow.training.train_retriever import train_retriever

__all__ = ["Recommender", "Scorer", "train", "train_retriever"]


def __getattr__(name: str) -> Any:
    """These need torch, and the stages Spark too. The command line must start without them."""
    if name == "train":
        require_extra("torch", "torch", "safetensors")
        from sparkfeat.workflow.training.train import train

        return train
    if name == "train_retriever":
        require_extra("torch", "torch", "safetensors")
        from sparkfeat.workflow.training.train_retriever import train_retriever

        return train_retriever
    if name == "Scorer":
        require_extra("spark,torch", "pyspark", "torch", "safetensors")
        from sparkfeat.workflow.scorer import Scorer

        return Scorer
    if name == "Recommender":
        require_extra("spark,torch", "pyspark", "torch", "safetensors")
        from sparkfeat.workflow.recommender import Recommender

        return Recommender
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
