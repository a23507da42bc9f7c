"""The module that owns the embedding tables."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparkfeat.errors import SparkfeatError, suggest, true_or_false
from sparkfeat.fitted import FittedFeatures, id_out_of_range, require_fitted
from sparkfeat.layout import X_CAT, X_NUM
from sparkfeat.torch.tables import Dim, plan_tables

_INITIAL_DEVIATION = 0.02


class FeatureEmbedding(nn.Module):
    """Turns a batch into float32 [rows, output_dim]: each feature's embedding in turn, then the numbers.

    The rows for null and unknown values start at zero, so a value that training never saw adds nothing.

    Args:
        dim: The width of the tables: one number, a mapping from a feature's or a vocabulary's name, or a
            function of the cardinality. By default, twice its fourth root, rounded up to a power of two.
        sparse: Give the tables sparse gradients, for `torch.optim.SparseAdam`.
    """

    fingerprint: Tensor
    _limits: Tensor
    _starts: Tensor

    def __init__(self, fitted: FittedFeatures, *, dim: Dim = None, sparse: bool = False) -> None:
        super().__init__()
        self._plan = plan_tables(require_fitted(fitted), dim)
        self._names = fitted.categorical_names
        self._numbers = len(fitted.numeric_names)
        tables = [self._plan[name] for name in self._names]
        self.output_dim = sum(table.width for table in tables) + self._numbers
        if not self.output_dim:
            raise SparkfeatError("These features have only a label. Fit them with some inputs too.")

        # Tables of one width lie end to end in one nn.Embedding, so that one call looks them all up.
        rows = {table.width: table.start + table.rows for table in sorted(tables, key=lambda t: t.start)}
        sparse = true_or_false("sparse", sparse)
        self.tables = nn.ModuleDict({str(w): nn.Embedding(n, w, sparse=sparse) for w, n in sorted(rows.items())})
        self._columns = {str(w): [n for n, table in enumerate(tables) if table.width == w] for w in rows}
        self.register_buffer("_limits", torch.tensor([t.rows for t in tables], dtype=torch.int64), False)
        self.register_buffer("_starts", torch.tensor([t.start for t in tables], dtype=torch.int64), False)
        self.register_buffer("fingerprint", torch.tensor(list(bytes.fromhex(fitted.fingerprint))).byte())
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for weight in self.tables.parameters():
            weight.normal_(std=_INITIAL_DEVIATION)
        for name, table in self._plan.items():
            self.table(name)[: table.reserved] = 0

    def table(self, name: str) -> Tensor:
        """A view of one feature's weights, [cardinality, width]."""
        if name not in self._plan:
            raise SparkfeatError(f"No feature with an embedding is called {name!r}. {suggest(name, self._plan)}")
        table = self._plan[name]
        return self.get_parameter(f"tables.{table.width}.weight")[table.start : table.start + table.rows]

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        parts = self._embed(self._read(batch, X_CAT, len(self._names))) if self._names else []
        if self._numbers:
            numbers = self._read(batch, X_NUM, self._numbers)
            parts.append(numbers.to(parts[0].dtype) if parts else numbers)
        return torch.cat(parts, dim=1)

    def _embed(self, ids: Tensor) -> list[Tensor]:
        if ids.is_floating_point():
            raise SparkfeatError(f"x_cat must hold integer ids, but is {ids.dtype}. Do not cast it.")
        # In a shared nn.Embedding, an id past its table would otherwise read a neighbour's row.
        outside = (ids < 0) | (ids >= self._limits)
        if torch.compiler.is_compiling():
            ids = ids.masked_fill(outside, torch.iinfo(torch.int32).max)  # A graph cannot raise; the look-up does.
        elif outside.any():
            row, column = outside.nonzero()[0].tolist()
            raise id_out_of_range(self._names[column], int(ids[row, column]), int(self._limits[column]))
        rows = ids + self._starts
        if len(self.tables) == 1:
            return [table(rows).flatten(1) for table in self.tables.values()]
        found: dict[int, Tensor] = {}
        for width, columns in self._columns.items():
            found.update(zip(columns, self.tables[width](rows[:, columns]).unbind(1), strict=True))
        return [found[column] for column in range(len(self._names))]

    def _read(self, batch: Any, key: str, columns: int) -> Tensor:
        batch = batch._asdict() if hasattr(batch, "_asdict") else batch  # As a Petastorm reader gives it.
        if not isinstance(batch, Mapping) or key not in batch:
            found = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
            raise SparkfeatError(f"The batch must be a dict with the key {key!r}, but {found}. Encode it first.")
        values = batch[key]
        values = values if isinstance(values, Tensor) else torch.tensor(values)
        if values.ndim != 2 or values.shape[1] != columns:
            raise SparkfeatError(
                f"{key} must have the shape [rows, {columns}], but has {list(values.shape)}. "
                "Encode with the fitted features that built this model."
            )
        return values.to(self.fingerprint.device)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        stored = state_dict.get(f"{prefix}fingerprint")
        if stored is not None and stored.tolist() != self.fingerprint.tolist():
            raise SparkfeatError(
                f"The checkpoint was trained with other fitted features (fingerprint {_short(stored)}, not "
                f"{_short(self.fingerprint)}), so its rows stand for other values. Build the model from the "
                "features that were saved with it."
            )
        super()._load_from_state_dict(state_dict, prefix, *args)


def _short(fingerprint: Tensor) -> str:
    return bytes(fingerprint.byte().tolist()).hex()[:12]
