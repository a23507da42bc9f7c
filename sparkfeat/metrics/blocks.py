"""`BlockTally`: a `Tally` that also keeps its sums by block, so that they can be resampled without the rows.

Each group is hashed to one of `BLOCKS` blocks. The blocks are then independent samples, as the groups are, and there
are few of them however large the table is. Two runs that count the same rows have the same rows in each block, which
is what pairs them.

A row with no group is a sample by itself. It has no name that is the same in any order, so its id is a hash of all
that the runs read of it. Rows with one id cannot be told apart, but are separate samples. So they are brought together
and numbered: the 3 copies of the id 7 go to the blocks of (7, 0), (7, 1) and (7, 2).
"""

from collections.abc import Callable

import numpy as np

from sparkfeat.features.outputs import Target
from sparkfeat.metrics.keys import NO_GROUP, OVERALL, mixed
from sparkfeat.metrics.scored import RETRIEVAL, Scored
from sparkfeat.metrics.sums import Sums, for_each_row, run_starts
from sparkfeat.metrics.tally import TABLES, Table, Tally

BLOCKS = 1024  # With so many, a standard error is known to about 2%.
MAX_CLASSES = 2000  # With more, F1 is not resampled.

# The tables that are kept by block, with the keys that follow the slice and the block.
FURTHER_KEYS = {
    "totals": (),
    "groups": (),
    "bins": ("bin",),
    "classes": ("class",),
    "ranks": ("rank",),
    "scores": ("class", "range"),
}

_COARSER_BITS = 2  # A block has so many bits fewer of a score's range.
_RANK_BITS = 8  # Of a greater rank, a block has only the leading bits.
_CHUNK_SCORES = 1 << 18


class BlockTally(Tally):
    """Its first step gives each row with no group a block, and its second sends a slice's blocks to one place."""

    def __init__(self, target: Target, k: int, has_groups: bool) -> None:
        super().__init__(target, k, has_groups)
        # All but the number of copies is a key. So scores that differ in their last digit are kept as they are.
        self.tables = TABLES | {"copies": Table(("row", "slice", *self._copied_columns()), 1)}
        for name, further in FURTHER_KEYS.items():
            self.tables[f"{name} by block"] = Table(("slice", "block", *further), 2)
            self.tables[f"{name} by slice"] = Table(("slice", "block", *further), 1)

    def count(self, scored: Scored) -> None:
        super().count(scored)
        rows = len(scored.weight)
        groups = np.full(rows, NO_GROUP, np.int64) if scored.group is None else scored.group
        grouped = scored.take((groups != NO_GROUP) & (scored.weight > 0))
        if grouped.group is not None:
            self._count_blocks(_blocks(grouped.group), grouped)
        alone = scored.take((groups == NO_GROUP) & (scored.weight > 0))
        if len(alone.weight):
            self.add("copies", self._as_copies(alone))

    @property
    def steps(self) -> list[Callable[..., None]]:
        return [BlockTally._spread_copies, BlockTally._gather_slices]

    def pop_blocks(self) -> dict[str, Sums]:
        """After the steps. What is left is that of a `Tally`."""
        return {name: table for name in FURTHER_KEYS if (table := self.pop(f"{name} by slice"))}

    def _spread_copies(self) -> None:
        self._reduce_groups_and_ranges()
        if not (table := self.pop("copies")):
            return
        stops = np.cumsum(table["copies"]).astype(np.int64)  # As if each copy were a row of its own.
        starts = run_starts(table, ["row"])
        first_copies = for_each_row(np.append(0, stops)[starts], starts, len(stops))
        distinct, chunk = self._from_copies(table), _CHUNK_SCORES // self._width + 1
        for start in range(0, stops[-1], chunk):
            copies = np.arange(start, min(start + chunk, stops[-1]))
            rows = np.searchsorted(stops, copies, side="right")
            self._count_blocks(_blocks(table["row"][rows], copies - first_copies[rows]), distinct.take(rows))

    def _gather_slices(self) -> None:
        self._reduce_scores()
        for name in FURTHER_KEYS:
            if table := self.pop(f"{name} by block"):
                self.add(f"{name} by slice", table)

    def _add_groups(self, ids: np.ndarray, sums: Sums) -> None:
        super()._add_groups(ids, sums)
        self.add("groups by block", sums | {"block": _blocks(ids)})

    def _count_blocks(self, blocks: np.ndarray, scored: Scored) -> None:
        slices = np.full_like(blocks, OVERALL) if scored.slice is None else scored.slice
        for name, terms in self._terms({"slice": slices, "block": blocks}, scored):
            if name == "totals":
                terms.pop("ungrouped_rows", None)
            if name == "scores":
                del terms["score"]
                terms["range"] = terms["range"] >> _COARSER_BITS
            if name == "ranks":
                dropped_bits = np.maximum(np.frexp(terms["rank"])[1] - _RANK_BITS, 0)
                terms["rank"] = terms["rank"] >> dropped_bits << dropped_bits
            if name in FURTHER_KEYS and (name != "classes" or self.target.classes <= MAX_CLASSES):
                self._count(f"{name} by block", terms)

    @property
    def _width(self) -> int:
        """How many labels and scores a row has."""
        return self.target.classes if self.target.task == "multilabel" else 1

    def _copied_columns(self) -> dict[str, tuple[str, int]]:
        """For each column of the table of copies, the field of `Scored` and the position in it."""
        further = {"regression": [], "multiclass": ["log_loss", "likeliest", "rank"], RETRIEVAL: ["rank"]}
        columns = {name: (name, 0) for name in ["weight", *further.get(self.target.task, ["log_loss"])]}
        return columns | {f"{name} {at}": (name, at) for name in ("label", "score") for at in range(self._width)}

    def _as_copies(self, scored: Scored) -> Sums:
        assert scored.row is not None
        rows = len(scored.row)
        table = {"row": scored.row, "slice": np.full(rows, OVERALL) if scored.slice is None else scored.slice}
        for column, (name, position) in self._copied_columns().items():
            values = getattr(scored, name).reshape(rows, -1)[:, position]
            table[column] = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
        return table | {"copies": np.ones(rows)}

    def _from_copies(self, table: Sums) -> Scored:
        fields = {name: table[column] for column, (name, _) in self._copied_columns().items()}
        if self.target.task == "multilabel":
            for name in ("label", "score"):
                fields[name] = np.stack([table[f"{name} {at}"] for at in range(self._width)], axis=1)
        return Scored(**fields, slice=table["slice"])


def _blocks(*ids: np.ndarray) -> np.ndarray:
    """The last column stirs the low bits of the others."""
    return (mixed([*ids, np.ones_like(ids[0])]) % np.uint64(BLOCKS)).astype(np.int64)
