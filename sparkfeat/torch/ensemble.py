"""Several networks that share nearly all their weights.

After Gorishniy, Kotelnikov and Babenko, "TabM: Advancing Tabular Deep Learning with Parameter-Efficient Ensembling"
(2025), in the form that they call TabM-mini.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkfeat.batch.outputs import Target
from sparkfeat.errors import whole_number
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.modeling.embeddings import DROPOUT, ENSEMBLE_HIDDEN, MEMBERS, require_memory
from sparkfeat.torch.losses import label_loss
from sparkfeat.torch.mlp import TabularMLP

_MAX_MEMBERS = 1_024


class TabularEnsemble(TabularMLP):
    """An ensemble of `TabularMLP`s that share their embeddings and hidden layers. It overfits less than one does.

    Each member scales the features in its own way, and has its own heads. It is the network that
    `sparkfeat.workflow.train` trains, and has the attributes and the methods of `TabularMLP`.

    Args:
        fitted: Fitted features with one or more `Label`s, none of them in a `Sequence`.
        members: How many there are. A step of training takes up to that many times as long.
        hidden: The width of each hidden layer.
        dropout: The dropout rate after each hidden layer.
        numeric: As in `FeatureEmbedding`.
        **embedding: The other options of `FeatureEmbedding`.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.torch import TabularEnsemble
        >>> data = {"price": [1.0, 2.0, 3.0], "bought": [0, 0, 1]}
        >>> fitted = sf.fit([sf.Numeric("price"), sf.Label("bought", task="binary")], data)
        >>> network, batch = TabularEnsemble(fitted), fitted.encode(data)
        >>> network.loss(network(batch), batch).backward()
    """

    def __init__(
        self,
        fitted: FittedFeatures,
        *,
        members: int = MEMBERS,
        hidden: Sequence[int] = ENSEMBLE_HIDDEN,
        dropout: float = DROPOUT,
        numeric: str | None = "fine",
        **embedding: Any,
    ) -> None:
        members = whole_number("members", members, 1, _MAX_MEMBERS)
        super().__init__(fitted, hidden=hidden, dropout=dropout, numeric=numeric, **embedding)
        self._options["members"] = members
        widths = self.embedding.token_widths
        token_of_column = [token for token, width in enumerate(widths) for _ in range(width)]
        self.scales = nn.Parameter(torch.randn(members, len(widths))[:, token_of_column])
        for place, layer in enumerate(self.layers):
            if isinstance(layer, nn.Dropout):
                self.layers[place] = _SharedDropout(layer.p)
        head = cast(nn.Linear, self.layers[-1])
        if head.weight.is_cpu:
            require_memory(
                {f"the {members:,} heads of {head.out_features:,} outputs": 4 * members * head.weight.numel()}
            )
        self.layers[-1] = _Heads(members, head.in_features, head.out_features)

    def forward(self, batch: Mapping[str, Any]) -> Any:
        """Runs the members on a batch. Call it as `network(batch)`.

        Args:
            batch: An encoded batch, as tensors or NumPy arrays. It need not have `y`.

        Returns:
            In evaluation mode, the mean of the members' outputs, in the shapes of `TabularMLP`. In training mode, every
            member's own, on a first axis. `loss` takes either, and trains each member to be right by itself.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import TabularEnsemble
            >>> data = {"price": [1.0, 2.0, 3.0], "bought": [0, 0, 1]}
            >>> fitted = sf.fit([sf.Numeric("price"), sf.Label("bought", task="binary")], data)
            >>> network, batch = TabularEnsemble(fitted, members=4), fitted.encode(data)
            >>> tuple(network.train()(batch).shape), tuple(network.eval()(batch).shape)
            ((4, 3), (3,))
        """
        joined = self.layers(self.embedding(batch) * self.scales[:, None])  # [members, rows, outputs]
        return self._as_outputs(joined if self.training else joined.mean(0))

    def _label_loss(self, target: Target, head: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        """The members' outputs count as so many more rows."""
        axes_of_one = 2 if target.task in ("multiclass", "multilabel") else 1
        if head.ndim == axes_of_one:
            return label_loss(target.task, head, y, weight)
        members = len(head)
        repeated_weight = None if weight is None else weight.repeat(members)
        return label_loss(target.task, head.flatten(0, 1), torch.cat([y] * members), repeated_weight)


class _SharedDropout(nn.Dropout):
    """Drops the same units of a row in every member. On a CPU, a mask for each would cost as much as the layers."""

    def forward(self, values: Tensor) -> Tensor:
        return values * functional.dropout(torch.ones_like(values[0]), self.p) if self.training else values


class _Heads(nn.Module):
    """A linear layer for each member. As in `nn.Linear`, the first axis of the weights is that of the outputs."""

    def __init__(self, members: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.out_features = out_features
        bound = in_features**-0.5
        self.weight = nn.Parameter(torch.empty(out_features, members, in_features).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(out_features, members))

    def forward(self, values: Tensor) -> Tensor:
        return values @ self.weight.permute(1, 2, 0) + self.bias.transpose(0, 1)[:, None]
