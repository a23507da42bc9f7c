"""The module that turns a batch into a network's input."""

import copy
import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkfeat.batch.layout import X_CAT, X_NUM
from sparkfeat.batch.outputs import Numbers
from sparkfeat.errors import SparkfeatError, number_below, one_of, suggest, true_or_false, whole_number
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitting.update import require_descendant
from sparkfeat.modeling.embeddings import Dim, other_weights, pooling_by_name
from sparkfeat.torch.numbers import NUMERIC_EMBEDDINGS
from sparkfeat.torch.tables import Tables

_NUMERIC_DIM = 8


class FeatureEmbedding(nn.Module):
    """Turns a batch into float32 [rows, output_dim].

    The order is: the embeddings of `x_cat`, the pooled sequences of ids, `x_num`, the pooled sequences of numbers.
    The rows for null and unknown values start at zero, so a value that training never saw adds nothing.

    Args:
        dim: The width of the tables: one number, a mapping from a feature's or a vocabulary's name, or a
            function of the cardinality. By default, twice its fourth root, rounded up to a power of two.
        sparse: Give the tables sparse gradients, for `SparseAdam`.
        numeric: Embed each number too: "linear", "piecewise" or "periodic". The width is `dim` if that is one
            number, and 8 otherwise.
        pooling: "mean", "sum" or "max", or a mapping from a sequence's name. An empty sequence gives zeros.
        id_dropout: In training, the chance that a known value is taken as unknown, so that its row learns.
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
        self._names, self._numeric_columns = fitted.categorical_names, len(layout.numeric_names)
        self._sequences = layout.input_sequences
        self._pooling = pooling_by_name(pooling, self._sequences)
        self.register_buffer("fingerprint", _fingerprint(fitted))
        self.tables = Tables(fitted, dim, true_or_false("sparse", sparse), number_below("id_dropout", id_dropout))

        outputs = [*layout.outputs, *(padder.steps.element for padder in self._sequences.values())]
        grids = [grid for o in outputs if isinstance(o, Numbers) for grid in o.grids or [()] * len(o.names)]
        self.numbers: nn.Module | None = None
        numeric_dim = 1
        if numeric is not None:
            module = NUMERIC_EMBEDDINGS[one_of("numeric", numeric, NUMERIC_EMBEDDINGS)]
            is_number = not (dim is None or isinstance(dim, Mapping) or callable(dim))
            numeric_dim = whole_number("dim", dim, 1) if is_number else _NUMERIC_DIM
            self.numbers = module(grids, numeric_dim) if grids else None

        repeats = {name: math.prod(padder.steps.step_shape) for name, padder in self._sequences.items()}
        self._widths = [table.width for name, table in self.tables.plan.items() for _ in range(repeats.get(name, 1))]
        self._widths += [numeric_dim] * len(grids)
        self.output_dim = sum(self._widths)
        if not self.output_dim:
            raise SparkfeatError("These features have only a label. Fit them with some inputs too.")
        # What builds this module again, as JSON values.
        widths = {name: table.width for name, table in self.tables.plan.items()}
        self._options: dict[str, Any] = {"sparse": sparse, "numeric": numeric, "pooling": self._pooling}
        self._options |= {"id_dropout": self.tables.dropout, "dim": numeric_dim if numeric and is_number else widths}

    def table(self, name: str) -> Tensor:
        """A view of one feature's weights, [cardinality, width]."""
        return self.tables.weights(name)

    def grow(self, fitted: FittedFeatures) -> Self:
        """A new module for the features that `update` gave, with the same outputs as this one until it trains.

        Each new row starts from the row that its value had while it was unknown. Build the optimiser again.
        """
        require_descendant(fitted, bytes(self.fingerprint.tolist()).hex())
        grown = copy.deepcopy(self, {id(self.tables): self.tables.grown(fitted)})
        grown.fingerprint.copy_(_fingerprint(fitted))
        return grown

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        parts = self.tables(self._read(batch, X_CAT, len(self._names)), self._names) if self._names else []
        numbers = [self._read(batch, X_NUM, self._numeric_columns)] if self._numeric_columns else []
        for name, pooling in self._pooling.items():
            (parts if name in self.tables.plan else numbers).append(_pool(*self.steps(batch, name), pooling))
        weight = next(self.parameters(), None)
        numbers = numbers if weight is None else [one.to(weight.dtype) for one in numbers]
        if self.numbers is not None:
            numbers = [self.numbers(torch.cat(numbers, dim=1)).flatten(1)]
        return torch.cat([*parts, *numbers], dim=1)

    def tokens(self, batch: Mapping[str, Any]) -> Tensor:
        """The same values as [rows, features, dim], for a transformer."""
        if len(set(self._widths)) > 1:
            raise SparkfeatError(
                f"Tokens must have one width, but these have {sorted(set(self._widths))}. "
                "Build the module with one number for dim, and with numeric= if there are numbers."
            )
        return self(batch).unflatten(1, (len(self._widths), self._widths[0]))

    def steps(self, batch: Mapping[str, Any], name: str) -> tuple[Tensor, Tensor]:
        """A sequence before pooling: values [rows, L, size], zero where the mask [rows, L] is False."""
        if name not in self._sequences:
            raise SparkfeatError(f"No input sequence is called {name!r}. {suggest(name, self._sequences)}")
        padder = self._sequences[name]
        values = self._read(batch, padder.key, None, *padder.steps.step_shape)
        if torch.jit.is_tracing():  # The ONNX exporter before torch 2.6 cannot reshape to no steps.
            values = functional.pad(values, (0, 0) * (values.ndim - 2) + (0, 1))
        rows, length, size = *values.shape[:2], math.prod(padder.steps.step_shape)
        if name in self.tables.plan:
            (values,) = self.tables(values.reshape(-1, 1), [name])
            size *= self.tables.plan[name].width
        mask = torch.arange(length, device=values.device) < self._read(batch, padder.length_key)[:, None]
        return values.reshape(rows, length, size).masked_fill(~mask[..., None], 0), mask

    def _read(self, batch: Any, key: str, *shape: int | None) -> Tensor:
        batch = batch._asdict() if hasattr(batch, "_asdict") else batch  # As a Petastorm reader gives it.
        if not isinstance(batch, Mapping) or key not in batch:
            found = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
            raise SparkfeatError(f"The batch must be a dict with the key {key!r}, but {found}. Encode it first.")
        values = batch[key] if isinstance(batch[key], Tensor) else torch.tensor(batch[key])
        sizes = zip(shape, values.shape[1:], strict=False)
        if values.ndim != 1 + len(shape) or any(wanted is not None and wanted != size for wanted, size in sizes):
            wanted = ", ".join(["rows", *(str(size or "L") for size in shape)])
            raise SparkfeatError(
                f"{key} must have the shape [{wanted}], but has {list(values.shape)}. "
                "Encode with the fitted features that built this model."
            )
        return values.to(self.fingerprint.device)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        stored = state_dict.get(f"{prefix}fingerprint")
        if stored is not None and stored.tolist() != self.fingerprint.tolist():
            raise other_weights(bytes(stored.byte().tolist()).hex(), bytes(self.fingerprint.tolist()).hex())
        super()._load_from_state_dict(state_dict, prefix, *args)


def _fingerprint(fitted: FittedFeatures) -> Tensor:
    return torch.tensor(list(bytes.fromhex(fitted.fingerprint)), dtype=torch.uint8)


def _pool(values: Tensor, mask: Tensor, pooling: str) -> Tensor:
    counts = mask.sum(1, keepdim=True)
    if pooling == "max":  # One more step, because a batch of empty sequences has none to take the maximum of.
        values = functional.pad(values.masked_fill(~mask[..., None], -math.inf), (0, 0, 0, 1), value=-math.inf)
        return values.amax(1).masked_fill(counts == 0, 0)
    return values.sum(1) / counts.clamp(min=1) if pooling == "mean" else values.sum(1)
