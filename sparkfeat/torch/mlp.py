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
    """A ready network for a table: a `FeatureEmbedding`, ReLU layers, and a head for the label's task.

    It is the network that `sparkfeat train` trains, and `load_run` builds it again without being given its class.

    Args:
        fitted: Fitted features with a `Label` that has one value for each row.
        hidden: The width of each hidden layer. With an empty list, the model is linear in the embeddings.
        dropout: The dropout rate after each hidden layer.
        **embedding: The options of `FeatureEmbedding`, such as `dim` and `sparse`.

    Attributes:
        embedding: The `FeatureEmbedding`.
        layers: The hidden layers and the head, as an `nn.Sequential`.
        task: The label's task: "binary", "multiclass" or "regression".

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.torch import TabularMLP
        >>> data = {"shop": ["a", "a", "b"], "bought": [0, 0, 1]}
        >>> fitted = sf.fit([sf.Categorical("shop"), sf.Label("bought", task="binary")], data)
        >>> network = TabularMLP(fitted, hidden=[64, 32], dim=8)
        >>> tuple(network(fitted.encode(data)).shape)  # One logit for each row
        (3,)
    """

    def __init__(
        self, fitted: FittedFeatures, *, hidden: Sequence[int] = HIDDEN, dropout: float = DROPOUT, **embedding: Any
    ) -> None:
        super().__init__()
        layout = require_fitted(fitted).layout
        if layout.target is None:
            raise SparkfeatError("TabularMLP needs a label to predict. Fit the features with a Label.")
        if layout.target not in layout.outputs:
            label = next(feature for feature in fitted.features if feature.is_label)
            raise SparkfeatError(
                f"TabularMLP predicts one label a row, but {label.name!r} is a Sequence. "
                "Build a network on FeatureEmbedding.steps."
            )
        if not isinstance(hidden, list | tuple):
            raise SparkfeatError(f"hidden must be a list of widths, but is {hidden!r}.")
        dropout = number_below("dropout", dropout)
        self.task = layout.target.task
        self.embedding = FeatureEmbedding(fitted, **embedding)
        hidden = [whole_number("A hidden width", width, 1) for width in hidden]
        widths = [self.embedding.output_dim, *hidden]
        if self.embedding.fingerprint.device.type == "cpu":
            sizes = {
                f"the hidden layer of width {outputs:,}": 4 * inputs * outputs for inputs, outputs in pairwise(widths)
            }
            require_memory(sizes)
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)]
        head = nn.Linear(widths[-1], layout.target.classes if self.task == "multiclass" else 1)
        self.layers = nn.Sequential(*layers, head)
        self._options = {"hidden": hidden, "dropout": dropout, **self.embedding.options}

    @property
    def options(self) -> dict[str, Any]:
        # For `save_run`: the arguments that build this module again, as JSON values.
        return self._options

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        """Runs the network on a batch. Call it as `network(batch)`.

        Args:
            batch: An encoded batch, as tensors or NumPy arrays. It need not have `y`.

        Returns:
            Logits [rows] for a binary label, logits [rows, classes] for a multiclass one, or standardised values
            [rows] for regression.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import TabularMLP
            >>> data = {"price": [1.0, 2.0, 3.0, 4.0], "size": ["S", "M", "L", "L"]}
            >>> fitted = sf.fit([sf.Numeric("price"), sf.Label("size", task="multiclass")], data)
            >>> tuple(TabularMLP(fitted)(fitted.encode(data)).shape)
            (4, 3)
        """
        outputs = self.layers(self.embedding(batch))
        return outputs if self.task == "multiclass" else outputs.squeeze(1)

    def grow(self, fitted: FittedFeatures) -> Self:
        """Returns a copy whose tables have rows for the values that an update added. See `FeatureEmbedding.grow`.

        Args:
            fitted: Features that come from this network's own through any number of updates.

        Returns:
            A new network that predicts the same until it trains. Build the optimiser again for it.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import TabularMLP
            >>> data = {"shop": ["a", "a", "b"], "bought": [0, 0, 1]}
            >>> fitted = sf.fit([sf.Categorical("shop"), sf.Label("bought", task="binary")], data)
            >>> network = TabularMLP(fitted)
            >>> updated = sf.update(fitted, {"shop": ["c"]})
            >>> grown = network.grow(updated)
            >>> len(network.embedding.table("shop")), len(grown.embedding.table("shop"))
            (5, 6)
        """
        return copy.deepcopy(self, {id(self.embedding): self.embedding.grow(fitted)})

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Computes the loss for the label's task: the cross-entropy, or the squared error for regression.

        Args:
            outputs: What the network gave for a batch.
            y: That batch's `y`, as a tensor [rows].

        Returns:
            The mean over the rows, as a scalar tensor.

        Example:
            >>> import torch
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import TabularMLP
            >>> data = {"shop": ["a", "a", "b"], "bought": [0, 0, 1]}
            >>> fitted = sf.fit([sf.Categorical("shop"), sf.Label("bought", task="binary")], data)
            >>> network = TabularMLP(fitted)
            >>> batch = fitted.encode(data)
            >>> y = torch.from_numpy(batch["y"])
            >>> network.loss(network(batch), y).backward()
            >>> round(network.loss(torch.zeros(3), y).item(), 3)  # A logit of 0 costs log(2)
            0.693
        """
        if self.task == "binary":
            return functional.binary_cross_entropy_with_logits(outputs, y)
        if self.task == "multiclass":
            return functional.cross_entropy(outputs, y)
        return functional.mse_loss(outputs, y)
