"""The embedding tables: how wide each is, and one look-up for all those of a width."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sparkfeat.errors import SparkfeatError, suggest
from sparkfeat.fitted.features import FittedFeatures, id_out_of_range
from sparkfeat.fitting.update import former_ids
from sparkfeat.modeling.embeddings import INITIAL_DEVIATION, Dim, require_memory, table_bytes, table_widths
from sparkfeat.vocabulary import FIRST_UNKNOWN_ID


@dataclass(frozen=True)
class Table:
    """Some rows of the one `nn.Embedding` that holds every table of this width."""

    width: int
    start: int
    rows: int
    reserved: int


class Tables(nn.Module):
    _bounds: Tensor  # [3, features]: each table's rows, start and reserved ids, in the order of `plan`.

    def __init__(self, fitted: FittedFeatures, dim: Dim, sparse: bool, dropout: float) -> None:
        super().__init__()
        self.plan, self.sparse, self.dropout = _plan(fitted, dim), sparse, dropout
        if torch.empty(0).device.type == "cpu":  # On the meta device, nothing is allocated.
            require_memory(table_bytes(fitted, dim))
        tables = list(self.plan.values())
        rows = {table.width: table.start + table.rows for table in sorted(tables, key=lambda one: one.start)}
        self.by_width = nn.ModuleDict({str(w): nn.Embedding(n, w, sparse=sparse) for w, n in sorted(rows.items())})
        bounds = [[t.rows for t in tables], [t.start for t in tables], [t.reserved for t in tables]]
        self.register_buffer("_bounds", torch.tensor(bounds, dtype=torch.int64), persistent=False)
        with torch.no_grad():
            for weight in self.parameters():
                weight.normal_(std=INITIAL_DEVIATION)
            for name, table in self.plan.items():
                self.weights(name)[: table.reserved] = 0

    def weights(self, name: str) -> Tensor:
        if name not in self.plan:
            raise SparkfeatError(f"No feature with an embedding is called {name!r}. {suggest(name, self.plan)}")
        table = self.plan[name]
        return self.get_parameter(f"by_width.{table.width}.weight")[table.start : table.start + table.rows]

    def grown(self, fitted: FittedFeatures) -> "Tables":
        """The tables of features that descend from ours. A new row is a copy of the one that its value shared."""
        tables = Tables(fitted, {name: table.width for name, table in self.plan.items()}, self.sparse, self.dropout)
        for old, new in zip(self.parameters(), tables.by_width.values(), strict=True):
            new.to(old).requires_grad_(old.requires_grad)
        with torch.no_grad():
            for ids in {ids.table: ids for ids in fitted.layout.embedded}.values():
                trained = self.weights(ids.name)
                former = torch.from_numpy(former_ids(fitted, ids.table, len(trained))).long()
                tables.weights(ids.name)[: len(trained)] = trained
                tables.weights(ids.name)[len(trained) :] = trained[former]
        return tables.to(self._bounds.device).train(self.training)

    def forward(self, ids: Tensor, names: Sequence[str]) -> list[Tensor]:
        """From ids [rows, len(names)] to tensors [rows, some width] that join in that order.

        The names must be neighbours in `plan`.
        """
        first = list(self.plan).index(names[0])
        rows = self._rows(ids, names, *self._bounds[:, first : first + len(names)])
        widths = [str(self.plan[name].width) for name in names]
        if len(set(widths)) == 1:
            return [self.by_width[widths[0]](rows).flatten(1)]
        found: dict[int, Tensor] = {}
        for width in dict.fromkeys(widths):
            columns = [column for column, other in enumerate(widths) if other == width]
            found.update(zip(columns, self.by_width[width](rows[:, columns]).unbind(1), strict=True))
        return [found[column] for column in range(len(names))]

    def _rows(self, ids: Tensor, names: Sequence[str], limits: Tensor, starts: Tensor, reserved: Tensor) -> Tensor:
        if ids.is_floating_point():
            raise SparkfeatError(f"Feature {names[0]!r} needs integer ids, but got {ids.dtype}. Do not cast them.")
        # In a shared nn.Embedding, an id past its table would otherwise read a neighbour's row.
        outside = (ids < 0) | (ids >= limits)
        in_graph = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if not in_graph and outside.any():
            row, column = outside.nonzero()[0].tolist()
            raise id_out_of_range(names[column], int(ids[row, column]), int(limits[column]))
        if self.training and self.dropout:
            unknown = reserved - FIRST_UNKNOWN_ID
            dropped = (torch.rand(ids.shape, device=ids.device) < self.dropout) & (ids >= reserved) & (unknown > 0)
            ids = torch.where(dropped, FIRST_UNKNOWN_ID + ids % unknown.clamp(min=1), ids)
        if in_graph:  # A graph cannot raise, but the look-up of a row that is not there does.
            return (ids + starts).masked_fill(outside, 1 << 62)
        return ids + starts


def _plan(fitted: FittedFeatures, dim: Dim) -> dict[str, Table]:
    """The table of each feature. Features that share a vocabulary get the same one."""
    widths = table_widths(fitted, dim)
    tables: dict[str, Table] = {}
    used: dict[int, int] = {}
    for ids in fitted.layout.embedded:
        if ids.table not in tables:
            width = widths[ids.table]
            tables[ids.table] = Table(width, used.get(width, 0), ids.cardinality, ids.reserved)
            used[width] = used.get(width, 0) + ids.cardinality
    return {ids.name: tables[ids.table] for ids in fitted.layout.embedded}
