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
    """One table's place in the `nn.Embedding` that holds every table of its width."""

    width: int
    start: int
    rows: int
    reserved: int


class Tables(nn.Module):
    """Holds all the tables, in one `nn.Embedding` for each width. `plan` has each feature's `Table`."""

    _bounds: Tensor  # [3, features]: each table's rows, start and reserved ids, in the order of `plan`.

    def __init__(self, fitted: FittedFeatures, dim: Dim, sparse: bool, dropout: float) -> None:
        super().__init__()
        self.plan = _plan(fitted, dim)
        self.sparse = sparse
        self.dropout = dropout
        if torch.empty(0).device.type == "cpu":  # On the meta device, nothing is allocated.
            require_memory(table_bytes(fitted, dim))
        tables = list(self.plan.values())
        self.by_width = nn.ModuleDict()
        for width in sorted({table.width for table in tables}):
            rows = max(table.start + table.rows for table in tables if table.width == width)
            self.by_width[str(width)] = nn.Embedding(rows, width, sparse=sparse)
        bounds = [
            [table.rows for table in tables],
            [table.start for table in tables],
            [table.reserved for table in tables],
        ]
        self.register_buffer("_bounds", torch.tensor(bounds, dtype=torch.int64), persistent=False)
        with torch.no_grad():
            for weight in self.parameters():
                weight.normal_(std=INITIAL_DEVIATION)
            for name, table in self.plan.items():
                self.weights(name)[: table.reserved] = 0

    def weights(self, name: str) -> Tensor:
        """Returns a view of one feature's table, [cardinality, width]."""
        if name not in self.plan:
            raise SparkfeatError(f"No feature with an embedding is called {name!r}. {suggest(name, self.plan)}")
        table = self.plan[name]
        return self.get_parameter(f"by_width.{table.width}.weight")[table.start : table.start + table.rows]

    def grown(self, fitted: FittedFeatures) -> "Tables":
        """Returns the tables for updated features. A new row is a copy of the row that its value had while unknown."""
        widths = {name: table.width for name, table in self.plan.items()}
        tables = Tables(fitted, widths, self.sparse, self.dropout)
        for old, new in zip(self.parameters(), tables.by_width.values(), strict=True):
            new.to(old).requires_grad_(old.requires_grad)
        ids_by_table = {ids.table: ids for ids in fitted.layout.embedded}
        with torch.no_grad():
            for ids in ids_by_table.values():
                trained = self.weights(ids.name)
                former = torch.from_numpy(former_ids(fitted, ids.table, len(trained))).long()
                tables.weights(ids.name)[: len(trained)] = trained
                tables.weights(ids.name)[len(trained) :] = trained[former]
        return tables.to(self._bounds.device).train(self.training)

    def forward(self, ids: Tensor, names: Sequence[str]) -> list[Tensor]:
        """Looks up ids [rows, len(names)]. Returns tensors [rows, some width] to concatenate in the order given.

        The names must be consecutive in `plan`.
        """
        first = list(self.plan).index(names[0])
        limits, starts, reserved = self._bounds[:, first : first + len(names)]
        rows = self._rows(ids, names, limits, starts, reserved)
        widths = [str(self.plan[name].width) for name in names]
        if len(set(widths)) == 1:
            return [self.by_width[widths[0]](rows).flatten(1)]
        by_column: dict[int, Tensor] = {}
        for width in dict.fromkeys(widths):
            columns = [column for column, other in enumerate(widths) if other == width]
            vectors = self.by_width[width](rows[:, columns])  # [rows, len(columns), width]
            by_column.update(zip(columns, vectors.unbind(1), strict=True))
        return [by_column[column] for column in range(len(names))]

    def _rows(self, ids: Tensor, names: Sequence[str], limits: Tensor, starts: Tensor, reserved: Tensor) -> Tensor:
        """Checks the ids, applies id dropout, and turns them into rows of the shared `nn.Embedding`."""
        if ids.is_floating_point():
            raise SparkfeatError(f"Feature {names[0]!r} needs integer ids, but got {ids.dtype}. Do not cast them.")
        # In a shared nn.Embedding, an id past its table would otherwise read a neighbour's row.
        outside = (ids < 0) | (ids >= limits)
        in_graph = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if not in_graph and outside.any():
            row, column = outside.nonzero()[0].tolist()
            raise id_out_of_range(names[column], int(ids[row, column]), int(limits[column]))
        if self.training and self.dropout:
            oov_buckets = reserved - FIRST_UNKNOWN_ID
            drawn = torch.rand(ids.shape, device=ids.device) < self.dropout
            dropped = drawn & (ids >= reserved) & (oov_buckets > 0)
            ids = torch.where(dropped, FIRST_UNKNOWN_ID + ids % oov_buckets.clamp(min=1), ids)
        if in_graph:  # A graph cannot raise, but the look-up of a row that is not there does.
            return (ids + starts).masked_fill(outside, 1 << 62)
        return ids + starts


def _plan(fitted: FittedFeatures, dim: Dim) -> dict[str, Table]:
    """Returns the table of each feature. Features that share a vocabulary get the same one."""
    widths = table_widths(fitted, dim)
    tables: dict[str, Table] = {}
    rows_by_width: dict[int, int] = {}
    for ids in fitted.layout.embedded:
        if ids.table not in tables:
            width = widths[ids.table]
            start = rows_by_width.get(width, 0)
            tables[ids.table] = Table(width, start, ids.cardinality, ids.reserved)
            rows_by_width[width] = start + ids.cardinality
    return {ids.name: tables[ids.table] for ids in fitted.layout.embedded}
