"""The network that the jobs train."""

import copy
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

from torch import Tensor, nn
from torch.nn import functional

from sparkfeat.errors import SparkfeatError, number_below, whole_number
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.modeling.embeddings import DROPOUT, HIDDEN, require_memory
from sparkfeat.torch.embedding import FeatureEmbedding


class TabularMLP(nn.Module):
    """A `FeatureEmbedding`, some ReLU layers, and a head for the fitted label's task.

    It gives logits [rows] (binary), logits [rows, classes] (multiclass) or standardised values [rows].

    Args:
        hidden: The width of each hidden layer. With none, the model is linear in the embeddings.
        embedding: The options of `FeatureEmbedding`.
    """

    def __init__(
        self, fitted: FittedFeatures, *, hidden: Sequence[int] = HIDDEN, dropout: float = DROPOUT, **embedding: Any
    ) -> None:
        super().__init__()
        layout = require_fitted(fitted).layout
        if layout.target is None:
            raise SparkfeatError("TabularMLP needs a label to predict. Fit the features with a Label.")
        if layout.target not in layout.outputs:
            raise SparkfeatError(
                f"TabularMLP predicts one label a row, but {next(f.name for f in fitted.features if f.is_label)!r} "
                "is a Sequence. Build a network on FeatureEmbedding.steps."
            )
        if not isinstance(hidden, list | tuple):
            raise SparkfeatError(f"hidden must be a list of widths, but is {hidden!r}.")
        dropout = number_below("dropout", dropout)
        self.task = layout.target.task
        self.embedding = FeatureEmbedding(fitted, **embedding)
        widths = [self.embedding.output_dim, *(whole_number("A hidden width", width, 1) for width in hidden)]
        if self.embedding.fingerprint.device.type == "cpu":
            require_memory(
                {f"the hidden layer of width {after:,}": 4 * before * after for before, after in pairwise(widths)}
            )
        layers: list[nn.Module] = []
        for before, after in pairwise(widths):
            layers += [nn.Linear(before, after), nn.ReLU(), nn.Dropout(dropout)]
        head = nn.Linear(widths[-1], layout.target.classes if self.task == "multiclass" else 1)
        self.layers = nn.Sequential(*layers, head)
        self._options = {"hidden": widths[1:], "dropout": dropout, **self.embedding._options}

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        outputs = self.layers(self.embedding(batch))
        return outputs if self.task == "multiclass" else outputs.squeeze(1)

    def grow(self, fitted: FittedFeatures) -> Self:
        """A copy with a grown embedding: see `FeatureEmbedding.grow`."""
        return copy.deepcopy(self, {id(self.embedding): self.embedding.grow(fitted)})

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The mean cross-entropy, or the mean squared error for regression."""
        if self.task == "binary":
            return functional.binary_cross_entropy_with_logits(outputs, y)
        if self.task == "multiclass":
            return functional.cross_entropy(outputs, y)
        return functional.mse_loss(outputs, y)
