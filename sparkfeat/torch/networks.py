"""Ready networks for a table, which a run can build again without their code.

`TabularMLP` is a `FeatureEmbedding` and a stack of layers. `TabularEnsemble` makes several members of it that share
nearly all their weights. That is TabM-mini, from Gorishniy, Kotelnikov and Babenko, "TabM: Advancing Tabular Deep
Learning with Parameter-Efficient Ensembling" (2025).
"""

import copy
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkfeat.errors import SparkfeatError, fraction, listed, whole_number
from sparkfeat.features.base import Fit
from sparkfeat.features.label import class_counts
from sparkfeat.features.outputs import Target
from sparkfeat.fitted.embeddings import DROPOUT, ENSEMBLE_HIDDEN, HIDDEN, MEMBERS, former_ids, free_ids, require_memory
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitted.layout import WEIGHT, Y
from sparkfeat.torch.embedding import FeatureEmbedding
from sparkfeat.torch.layers import read_tensor, require_shape
from sparkfeat.torch.outputs import label_loss
from sparkfeat.torch.unseen import grown_guard, guard_of, set_guard
from sparkfeat.vocabulary.memory import NULL_ID

Outputs = Tensor | dict[str, Tensor]

_MAX_MEMBERS = 1_024
_FREE_CLASS_SHIFT = -30.0  # Of a logit. It leaves the class a probability that float32 cannot add to 1.


class TabularMLP(nn.Module):
    """A ready network for a table: a `FeatureEmbedding`, ReLU layers, and a head for each label.

    `load_run` builds it again without being given its class.

    Args:
        fitted: Fitted features with one or more `Label`s, none of them in a `Sequence`.
        hidden: The width of each hidden layer. With an empty list, the model is linear in the embeddings.
        dropout: The dropout rate after each hidden layer.
        **embedding: The options of `FeatureEmbedding`, such as `dim` and `sparse`.

    Attributes:
        embedding: The `FeatureEmbedding`.
        layers: The hidden layers and then the heads, side by side in one linear layer, as an `nn.Sequential`.
        task: The label's task, such as "binary". It is None if there are several labels.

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
        if not layout.targets:
            raise SparkfeatError("TabularMLP needs a label to predict. Fit the features with a Label.")
        for name, target in layout.targets.items():
            if target.per_step:
                raise SparkfeatError(
                    f"TabularMLP predicts one label a row, but {name!r} is a Sequence. "
                    "Build a network on FeatureEmbedding.steps."
                )
        if not isinstance(hidden, list | tuple):
            raise SparkfeatError(f"hidden must be a list of widths, but is {hidden!r}.")
        dropout = fraction("dropout", dropout)
        self._targets = layout.targets
        self._label_keys = layout.label_keys
        self._is_weighted = layout.weights is not None
        self.task = None if layout.names_labels else next(iter(layout.targets.values())).task
        self.embedding = FeatureEmbedding(fitted, **embedding)
        hidden = [whole_number("A hidden width", width, 1) for width in hidden]
        widths = [self.embedding.output_dim, *hidden]
        head_width = sum(target.width for target in self._targets.values())
        if self.embedding.fingerprint.is_cpu:
            sizes = {
                f"the hidden layer of width {outputs:,}": 4 * inputs * outputs for inputs, outputs in pairwise(widths)
            }
            require_memory(sizes | {f"the head of {head_width:,} outputs": 4 * widths[-1] * head_width})
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)]
        self.layers = nn.Sequential(*layers, nn.Linear(widths[-1], head_width))
        # For `save_run`: the arguments that build this module again, as JSON values.
        self._options = {"hidden": hidden, "dropout": dropout, **self.embedding._options}

    def forward(self, batch: Mapping[str, Any]) -> Any:
        """Runs the network on a batch. Call it as `network(batch)`.

        Args:
            batch: An encoded batch, as tensors or NumPy arrays. It need not have `y`.

        Returns:
            Logits [rows] for a binary label, logits [rows, classes] for a multiclass or multilabel one, or
            standardised values [rows] for regression. With several labels, a dict of those by the label's name.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import TabularMLP
            >>> data = {"price": [1.0, 2.0, 3.0, 4.0], "size": ["S", "M", "L", "L"]}
            >>> fitted = sf.fit([sf.Numeric("price"), sf.Label("size", task="multiclass")], data)
            >>> tuple(TabularMLP(fitted)(fitted.encode(data)).shape)
            (4, 3)
        """
        return self._as_outputs(self.layers(self.embedding(batch)))

    def grow(self, fitted: FittedFeatures) -> Self:
        """Returns a copy for features that have been updated or refitted. See `FeatureEmbedding.grow`.

        A label that shares a vocabulary gets a class for each new value, and so its probabilities change a little:
        together the new classes start as likely as the null id, which is never a label. A free id is far less likely.

        Args:
            fitted: Features that come from this network's own through any number of updates and refits.

        Returns:
            A new network that otherwise computes the same until it trains. Build the optimiser again for it.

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
        grown = copy.deepcopy(self, {id(self.embedding): self.embedding.grow(fitted)})
        grown._targets = fitted.layout.targets
        grown._label_keys = fitted.layout.label_keys
        former = former_ids(fitted, self.embedding._records)
        if guard := guard_of(grown):
            set_guard(grown, grown_guard(guard, fitted.layout, former))
        if not any(target.reserved for target in self._targets.values()):
            return grown

        rows, shifts = [], []  # For each row of the new head, the row that it copies, and what is added to its bias.
        start = 0
        for name, before in self._targets.items():
            own_rows, own_shifts = _grown_classes(fitted._label_fit(name), grown._targets[name], former)
            rows.append(start + own_rows)
            shifts.append(own_shifts)
            start += before.width
        head = cast(nn.Linear, grown.layers[-1])
        sources = torch.from_numpy(np.concatenate(rows)).to(head.weight.device)
        head.out_features = len(sources)
        head.weight = nn.Parameter(head.weight.detach()[sources], head.weight.requires_grad)
        added_bias = head.bias.new_tensor(np.concatenate(shifts)).view(-1, *[1] * (head.bias.ndim - 1))
        head.bias = nn.Parameter(head.bias.detach()[sources] + added_bias, head.bias.requires_grad)
        return grown

    def loss(self, outputs: Outputs, y: Tensor | Mapping[str, Any], weight: Tensor | None = None) -> Tensor:
        """Computes the loss: the cross-entropy, or the squared error for regression. Several labels' are added up.

        Args:
            outputs: What the network gave for a batch.
            y: That batch, whose labels and `weight` are used. Or, for one label, its `y` as a tensor, in which
                case only the argument `weight` counts.
            weight: [rows], in place of the batch's.

        Returns:
            The weighted mean over the rows, as a scalar tensor. A multilabel loss is also the mean over the classes.

        Example:
            >>> import torch
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import TabularMLP
            >>> data = {"shop": ["a", "a", "b"], "bought": [0, 0, 1]}
            >>> fitted = sf.fit([sf.Categorical("shop"), sf.Label("bought", task="binary")], data)
            >>> network = TabularMLP(fitted)
            >>> batch = fitted.encode(data)
            >>> network.loss(network(batch), batch).backward()
            >>> round(network.loss(torch.zeros(3), torch.from_numpy(batch["y"])).item(), 3)  # A logit of 0 costs log(2)
            0.693
        """
        if isinstance(y, Tensor) and self.task is None:
            raise SparkfeatError(f"The network has the labels {listed(self._targets)}, so give loss the whole batch.")
        batch = {Y: y} if isinstance(y, Tensor) else y
        has_weight = self._is_weighted and WEIGHT in getattr(batch, "_fields", batch)
        if weight is None and has_weight:
            weight = read_tensor(batch, WEIGHT)
        if weight is not None:
            weight = torch.as_tensor(weight)
            require_shape(WEIGHT, weight, ())
        heads = {next(iter(self._targets)): outputs} if isinstance(outputs, Tensor) else outputs
        losses = []
        for name, head in heads.items():
            labels = read_tensor(batch, self._label_keys[name])
            losses.append(self._label_loss(self._targets[name], head, labels, weight))
        return sum(losses[1:], losses[0])

    def _as_outputs(self, joined: Tensor) -> Outputs:
        """Cuts the last axis into the labels' heads."""
        heads = joined.split([target.width for target in self._targets.values()], dim=-1)
        outputs = {}
        for (name, target), head in zip(self._targets.items(), heads, strict=True):
            outputs[name] = head.squeeze(joined.ndim - 1) if target.task in ("binary", "regression") else head
        return outputs if self.task is None else outputs.popitem()[1]

    def _label_loss(self, target: Target, head: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        return label_loss(target.task, head, y, weight)


class TabularEnsemble(TabularMLP):
    """An ensemble of `TabularMLP`s that share their embeddings and hidden layers. It overfits less than one does.

    Each member scales the features in its own way, and has its own heads. It is the network that
    `sparkfeat.workflow.train` trains, and has the attributes and the methods of `TabularMLP`.

    Args:
        fitted: Fitted features with one or more `Label`s, none of them in a `Sequence`.
        members: How many there are.
        members_per_row: How many of them a row trains in a step, which takes up to that many times as long as that of
            one member. The members take turns by the rows' positions in the batch. By default a row trains all.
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
        members_per_row: int | None = None,
        hidden: Sequence[int] = ENSEMBLE_HIDDEN,
        dropout: float = DROPOUT,
        numeric: str | None = "fine",
        **embedding: Any,
    ) -> None:
        members = whole_number("members", members, 1, _MAX_MEMBERS)
        super().__init__(fitted, hidden=hidden, dropout=dropout, numeric=numeric, **embedding)
        self._options["members"] = members
        self._per_row = members
        if members_per_row is not None:
            self._per_row = min(whole_number("members_per_row", members_per_row, 1), members)
        widths = self.embedding._token_widths
        token_of_column = [token for token, width in enumerate(widths) for _ in range(width)]
        self.scales = nn.Parameter(torch.randn(members, len(widths))[:, token_of_column])
        for index, layer in enumerate(self.layers):
            if isinstance(layer, nn.Dropout):
                self.layers[index] = _SharedDropout(layer.p)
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
            In evaluation mode, the mean of the members' outputs, in the shapes of `TabularMLP`. In training mode, those
            of each row's own members, on a first axis. `loss` takes either, and trains each to be right by itself.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import TabularEnsemble
            >>> data = {"price": [1.0, 2.0, 3.0], "bought": [0, 0, 1]}
            >>> fitted = sf.fit([sf.Numeric("price"), sf.Label("bought", task="binary")], data)
            >>> network, batch = TabularEnsemble(fitted, members=4), fitted.encode(data)
            >>> tuple(network.train()(batch).shape), tuple(network.eval()(batch).shape)
            ((4, 3), (3,))
        """
        embedded = self.embedding(batch)
        members = len(self.scales)
        if not self.training or self._per_row == members:
            joined = self.layers(embedded * self.scales[:, None])  # [members, rows, outputs]
            return self._as_outputs(joined if self.training else joined.mean(0))

        rows, turns = (torch.arange(count, device=embedded.device) for count in (len(embedded), self._per_row))
        own_members = (rows + turns[:, None] * (members // self._per_row)) % members  # [per_row, rows]
        is_own = functional.one_hot(own_members, members).to(embedded.dtype)
        hidden = embedded * (is_own @ self.scales)
        *layers, heads = self.layers
        for layer in layers:
            hidden = layer(hidden)
        return self._as_outputs(heads(hidden, is_own))

    @torch.no_grad()
    def _start_at_base_rates(self, fitted: FittedFeatures) -> None:
        """Otherwise the first steps would bend every weight to say that a class is rare."""
        biases = cast(_Heads, self.layers[-1]).bias.split([target.width for target in self._targets.values()])
        for bias, (name, target) in zip(biases, self._targets.items(), strict=True):
            if target.task == "binary" and (counts := class_counts(fitted._label_fit(name))):
                bias.fill_(math.log((counts[1] + 1) / (counts[0] + 1)))

    def _label_loss(self, target: Target, head: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        """The members' outputs count as so many more rows."""
        axes_of_one = 2 if target.task in ("multiclass", "multilabel") else 1
        if head.ndim == axes_of_one:
            return label_loss(target.task, head, y, weight)
        members = len(head)
        repeated_weight = None if weight is None else weight.repeat(members)
        return label_loss(target.task, head.flatten(0, 1), torch.cat([y] * members), repeated_weight)


def _grown_classes(fit: Fit, target: Target, former: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For each output of a label, the earlier output that it copies, and what is added to its bias."""
    shifts = np.zeros(target.width)
    if not target.reserved:
        return np.arange(target.width), shifts
    assert fit._counting is not None
    sources = former[fit._counting.vocabulary]
    is_new = (sources < target.reserved) & (np.arange(target.width) >= target.reserved)
    free = free_ids(fit)
    shifts[is_new] = -math.log(max(int(is_new.sum()) - len(free), 1))
    shifts[free] = _FREE_CLASS_SHIFT
    return np.where(is_new, NULL_ID, sources), shifts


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

    def forward(self, values: Tensor, is_own: Tensor | None = None) -> Tensor:
        """The first axis of `values` is that of the members, unless the one-hot `is_own` says whose each vector is."""
        if is_own is None:
            return values @ self.weight.permute(1, 2, 0) + self.bias.transpose(0, 1)[:, None]
        of_all = functional.linear(values, self.weight.flatten(0, 1), self.bias.flatten())
        return (of_all.unflatten(2, self.bias.shape) * is_own[:, :, None]).sum(3)
