"""The module that turns a batch into a network's input."""

import copy
import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkfeat.batch.layout import X_CAT, X_NUM, Layout
from sparkfeat.batch.outputs import Numbers
from sparkfeat.errors import SparkfeatError, number_below, one_of, suggest, true_or_false, whole_number
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitting.update import require_descendant
from sparkfeat.modeling.embeddings import Dim, other_weights, pooling_by_name
from sparkfeat.torch.numbers import NUMERIC_EMBEDDINGS, Grids
from sparkfeat.torch.tables import Tables

_NUMERIC_DIM = 8


class FeatureEmbedding(nn.Module):
    """Embeds the ids of a batch and joins them with its numbers, as the input of a network.

    The tables are sized from the fitted cardinalities. The rows for null and unknown values start at zero, so a
    value that training never saw adds nothing. `load_state_dict` refuses weights that were trained with other
    fitted features.

    Args:
        fitted: The fitted features that encode the batches.
        dim: The width of the tables: one number, a mapping from a feature's or a vocabulary's name, or a
            function of the cardinality. A table with no given width gets twice the fourth root of its
            cardinality, rounded up to a power of two, and at most 64.
        sparse: Whether the tables get sparse gradients, for `SparseAdam`.
        numeric: How to embed each number: "linear" (a learnt multiple plus a learnt vector), "piecewise" (a learnt
            function that is linear between the fitted quantiles) or "periodic" (sines and cosines at learnt
            frequencies). The width is `dim` if that is one number, and 8 otherwise. None leaves numbers as they are.
        pooling: How to reduce a sequence's real steps: "mean", "sum" or "max", or a mapping from a sequence's name
            to one of those. An empty sequence gives zeros.
        id_dropout: In training, the chance that a known value is taken as unknown, so that the unknown rows learn.

    Attributes:
        output_dim: The width of the output, which is float32 [rows, output_dim].
        tables: The module that holds the embedding tables.
        numbers: The module that embeds the numbers, or None.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.torch import FeatureEmbedding
        >>> data = {"shop": ["a", "a", "b"], "price": [1.0, 2.0, 3.0]}
        >>> fitted = sf.fit([sf.Categorical("shop"), sf.Numeric("price")], data)
        >>> embed = FeatureEmbedding(fitted, dim=4)
        >>> embed.output_dim  # Four for the shop, and one for the price
        5
        >>> tuple(embed(fitted.encode(data)).shape)
        (3, 5)
    """

    fingerprint: Tensor

    def __init__(
        self,
        fitted: FittedFeatures,
        *,
        dim: Dim = None,
        sparse: bool = False,
        numeric: str | None = None,
        pooling: str | Mapping[str, str] = "mean",
        id_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        layout = require_fitted(fitted).layout
        self._names = fitted.categorical_names
        self._numeric_columns = len(layout.numeric_names)
        self._sequences = layout.input_sequences
        self._pooling = pooling_by_name(pooling, self._sequences)
        self.register_buffer("fingerprint", _fingerprint(fitted))
        self.tables = Tables(fitted, dim, true_or_false("sparse", sparse), number_below("id_dropout", id_dropout))

        grids = _quantile_grids(layout)
        dim_is_number = not (dim is None or isinstance(dim, Mapping) or callable(dim))
        self.numbers: nn.Module | None = None
        numeric_dim = 1
        if numeric is not None:
            module = NUMERIC_EMBEDDINGS[one_of("numeric", numeric, NUMERIC_EMBEDDINGS)]
            numeric_dim = whole_number("dim", dim, 1) if dim_is_number else _NUMERIC_DIM
            self.numbers = module(grids, numeric_dim) if grids else None

        table_widths = {name: table.width for name, table in self.tables.plan.items()}
        ids_per_step = {name: math.prod(padder.steps.step_shape) for name, padder in self._sequences.items()}
        self._widths: list[int] = []  # Of each token, in the order of the output.
        for name, width in table_widths.items():
            self._widths += [width] * ids_per_step.get(name, 1)
        self._widths += [numeric_dim] * len(grids)
        self.output_dim = sum(self._widths)
        if not self.output_dim:
            raise SparkfeatError("These features have only a label. Fit them with some inputs too.")

        self._options: dict[str, Any] = {
            "sparse": sparse,
            "numeric": numeric,
            "pooling": self._pooling,
            "id_dropout": self.tables.dropout,
            "dim": numeric_dim if numeric and dim_is_number else table_widths,
        }

    @property
    def options(self) -> dict[str, Any]:
        # For `save_run`: the arguments that build this module again, as JSON values.
        return self._options

    def table(self, name: str) -> Tensor:
        """Returns the embedding table of one feature.

        Args:
            name: A key of `fitted.cardinalities`.

        Returns:
            A view of the weights, [cardinality, width]. Row `i` is the vector of id `i`.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import FeatureEmbedding
            >>> fitted = sf.fit([sf.Categorical("shop")], {"shop": ["a", "a", "b"]})
            >>> table = FeatureEmbedding(fitted, dim=4).table("shop")
            >>> tuple(table.shape)  # Padding, null, unknown, "a" and "b"
            (5, 4)
        """
        return self.tables.weights(name)

    def grow(self, fitted: FittedFeatures) -> Self:
        """Returns a copy whose tables have rows for the values that an update added.

        Trained rows are kept. Each new row is a copy of the row that its value had while it was unknown, so no
        output changes until training goes on. Put the result in place of this module, and build the optimiser again.

        Args:
            fitted: Features that come from this module's own through any number of updates.

        Returns:
            A new module with the same `output_dim`. This one is not changed.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import FeatureEmbedding
            >>> fitted = sf.fit([sf.Categorical("shop")], {"shop": ["a", "a", "b"]})
            >>> embed = FeatureEmbedding(fitted, dim=4)
            >>> updated = sf.update(fitted, {"shop": ["c"]})
            >>> grown = embed.grow(updated)
            >>> len(embed.table("shop")), len(grown.table("shop"))
            (5, 6)
        """
        require_descendant(fitted, hex_fingerprint(self.fingerprint))
        # An entry in deepcopy's memo puts the grown tables in place of a copy of the old ones.
        grown = copy.deepcopy(self, {id(self.tables): self.tables.grown(fitted)})
        grown.fingerprint.copy_(_fingerprint(fitted))
        return grown

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        """Embeds a batch. Call it as `embed(batch)`.

        Args:
            batch: An encoded batch, as tensors or NumPy arrays. An id outside its table is an error.

        Returns:
            float32 [rows, output_dim]. The order is: the embeddings of `x_cat`, the pooled sequences of ids,
            `x_num`, and the pooled sequences of numbers.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import FeatureEmbedding
            >>> data = {"shop": ["a", "a", "b"], "price": [1.0, 2.0, 3.0]}
            >>> fitted = sf.fit([sf.Categorical("shop"), sf.Numeric("price")], data)
            >>> embed = FeatureEmbedding(fitted, dim=2)
            >>> embed(fitted.encode([{"shop": "new", "price": 3.0}])).tolist()  # An unknown value starts at zero
            [[0.0, 0.0, 1.0]]
        """
        embedded = self.tables(self._read(batch, X_CAT, len(self._names)), self._names) if self._names else []
        numbers = [self._read(batch, X_NUM, self._numeric_columns)] if self._numeric_columns else []
        for name, pooling in self._pooling.items():
            pooled = _pool(*self.steps(batch, name), pooling)
            if name in self.tables.plan:
                embedded.append(pooled)
            else:
                numbers.append(pooled)
        weight = next(self.parameters(), None)
        if weight is not None:
            numbers = [values.to(weight.dtype) for values in numbers]
        if self.numbers is not None:
            numbers = [self.numbers(torch.cat(numbers, dim=1)).flatten(1)]
        return torch.cat([*embedded, *numbers], dim=1)

    def tokens(self, batch: Mapping[str, Any]) -> Tensor:
        """Embeds a batch as one token for each feature, for a transformer.

        All widths must be equal, so build the module with one number for `dim`, and with `numeric` if there are
        numbers.

        Args:
            batch: An encoded batch.

        Returns:
            The values of `forward`, as [rows, features, dim].

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import FeatureEmbedding
            >>> data = {"shop": ["a", "a", "b"], "price": [1.0, 2.0, 3.0]}
            >>> fitted = sf.fit([sf.Categorical("shop"), sf.Numeric("price")], data)
            >>> embed = FeatureEmbedding(fitted, dim=16, numeric="linear")
            >>> tuple(embed.tokens(fitted.encode(data)).shape)
            (3, 2, 16)
        """
        if len(set(self._widths)) > 1:
            raise SparkfeatError(
                f"Tokens must have one width, but these have {sorted(set(self._widths))}. "
                "Build the module with one number for dim, and with numeric= if there are numbers."
            )
        return self(batch).unflatten(1, (len(self._widths), self._widths[0]))

    def steps(self, batch: Mapping[str, Any], name: str) -> tuple[Tensor, Tensor]:
        """Embeds one sequence without pooling it, for an RNN or a transformer.

        Args:
            batch: An encoded batch.
            name: The name of a `Sequence` feature that is no label.

        Returns:
            The values [rows, L, size] and a bool mask [rows, L]. On padding, the mask is False and the values are
            zero. Ids are embedded, and numbers are left as the batch has them.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import FeatureEmbedding
            >>> data = {"seen": [["tea", "jam", "tea"], ["jam"]]}
            >>> fitted = sf.fit([sf.Sequence(sf.Categorical("seen"))], data)
            >>> values, mask = FeatureEmbedding(fitted, dim=4).steps(fitted.encode(data), "seen")
            >>> tuple(values.shape)
            (2, 3, 4)
            >>> mask.tolist()
            [[True, True, True], [True, False, False]]
        """
        if name not in self._sequences:
            raise SparkfeatError(f"No input sequence is called {name!r}. {suggest(name, self._sequences)}")
        padder = self._sequences[name]
        values = self._read(batch, padder.key, None, *padder.steps.step_shape)
        if torch.jit.is_tracing():  # The ONNX exporter before torch 2.6 cannot reshape to no steps.
            values = functional.pad(values, (0, 0) * (values.ndim - 2) + (0, 1))
        rows, length = values.shape[:2]
        size = math.prod(padder.steps.step_shape)
        if name in self.tables.plan:
            (values,) = self.tables(values.reshape(-1, 1), [name])
            size *= self.tables.plan[name].width
        lengths = self._read(batch, padder.length_key)
        mask = torch.arange(length, device=values.device) < lengths[:, None]
        return values.reshape(rows, length, size).masked_fill(~mask[..., None], 0), mask

    def _read(self, batch: Any, key: str, *shape: int | None) -> Tensor:
        """Returns `batch[key]` on this module's device. `shape` is that of one row, with None for any size."""
        if hasattr(batch, "_asdict"):  # A Petastorm reader gives named tuples.
            batch = batch._asdict()
        if not isinstance(batch, Mapping) or key not in batch:
            received = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
            raise SparkfeatError(f"The batch must be a dict with the key {key!r}, but {received}. Encode it first.")
        values = batch[key] if isinstance(batch[key], Tensor) else torch.tensor(batch[key])
        sizes = zip(shape, values.shape[1:], strict=False)
        has_wrong_size = any(expected is not None and expected != size for expected, size in sizes)
        if values.ndim != 1 + len(shape) or has_wrong_size:
            axes = ", ".join(["rows", *(str(size or "L") for size in shape)])
            raise SparkfeatError(
                f"{key} must have the shape [{axes}], but has {list(values.shape)}. "
                "Encode with the fitted features that built this model."
            )
        return values.to(self.fingerprint.device)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        stored = state_dict.get(f"{prefix}fingerprint")
        if stored is not None and stored.tolist() != self.fingerprint.tolist():
            raise other_weights(hex_fingerprint(stored.byte()), hex_fingerprint(self.fingerprint))
        super()._load_from_state_dict(state_dict, prefix, *args)


def hex_fingerprint(buffer: Tensor) -> str:
    """Turns a module's `fingerprint` buffer back into the text of `FittedFeatures.fingerprint`."""
    return bytes(buffer.tolist()).hex()


def _fingerprint(fitted: FittedFeatures) -> Tensor:
    return torch.tensor(list(bytes.fromhex(fitted.fingerprint)), dtype=torch.uint8)


def _quantile_grids(layout: Layout) -> Grids:
    """Returns the quantiles of each number: those of `x_num`, then those of the sequences. Some may be empty."""
    elements = [padder.steps.element for padder in layout.input_sequences.values()]
    grids: list[Any] = []
    for output in [*layout.outputs, *elements]:
        if isinstance(output, Numbers):
            grids += output.grids or [()] * len(output.names)
    return grids


def _pool(values: Tensor, mask: Tensor, pooling: str) -> Tensor:
    """Reduces [rows, L, size] to [rows, size] over the real steps. The padding must be zero."""
    counts = mask.sum(1, keepdim=True)
    if pooling == "max":
        values = values.masked_fill(~mask[..., None], -math.inf)
        # Add a step, because a batch of empty sequences has none to take the maximum of.
        values = functional.pad(values, (0, 0, 0, 1), value=-math.inf)
        return values.amax(1).masked_fill(counts == 0, 0)
    sums = values.sum(1)
    return sums / counts.clamp(min=1) if pooling == "mean" else sums
