"""Sums a label or a number for each key, for `TargetEncoded` and `GroupStats`, and keeps the commonest keys.

The result is a `GroupSums`, which also says what a part is. The sums are integers, so they merge like counts of keys.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.errors import SparkfeatError
from sparkfeat.statistics.base import KeyedAccumulator, KeyedStatistic
from sparkfeat.statistics.exact_sums import CLASS, FINITE, MISSING, SQUARES, SUM, GroupSums, digits, square_parts
from sparkfeat.statistics.keys import TopKeys

_MAX_SUM_BYTES = 2 << 30
_EXTREMES = ["least", "greatest"]  # The columns that `sum_by` does not add up.

_NEGLIGIBLE = 2.0**-200  # Far below float32. Taking less for 0 keeps the exact sums short.
_EXACT_ROWS = 1 << 23  # So many digits add up exactly in the doubles of `bincount`.


class GroupedRows(NamedTuple):
    """What a feature measures in a batch. It gives `classes`, `numbers` or neither."""

    keys: pa.Array
    codes: np.ndarray  # [rows]: each row's index in `keys`.
    folds: np.ndarray | int = 0
    classes: tuple[pa.Array, np.ndarray] | None = None  # As `read_keys` gives them, with no null.
    numbers: np.ndarray | None = None  # Within the range of float32, or not finite.


@dataclass(frozen=True)
class SumByGroup(KeyedStatistic):
    """Takes `GroupedRows`. No two features share one, since it has the feature's name."""

    name: str
    folds: int
    min_count: int
    max_size: int | None
    has_extremes: bool = False

    @property
    def fold_columns(self) -> list[str]:
        return [f"fold_{fold}" for fold in range(self.folds)]

    @property
    def schema(self) -> pa.Schema:
        """The null key stands for all the rows."""
        extremes = dict.fromkeys(_EXTREMES if self.has_extremes else [], pa.float64())
        sums = dict.fromkeys(self.fold_columns, pa.int64())
        return pa.schema({"key": pa.binary(), "part": pa.binary()} | sums | extremes)

    def accumulator(self, members: int) -> "_PartialSums":
        return _PartialSums(self)

    def selection(self, members: int) -> "_TopGroups":
        return _TopGroups(self)


class _PartialSums(KeyedAccumulator):
    def __init__(self, statistic: SumByGroup) -> None:
        super().__init__(statistic.schema)
        self._statistic = statistic

    def update(self, member: int, values: GroupedRows) -> None:
        assert len(values.codes) <= _EXACT_ROWS, "A plan cuts the rows into smaller chunks."
        keys = pa.concat_arrays([values.keys.cast(pa.binary()), pa.nulls(1, pa.binary())])
        folds = self._statistic.folds
        cells = values.codes.astype(np.int64) * folds + values.folds
        for part, rows, weights in _parts(values):
            sums = np.bincount(cells[rows], weights, len(keys) * folds).astype(np.int64).reshape(-1, folds)
            sums[-1] = sums.sum(axis=0)
            used = np.flatnonzero(sums.any(axis=1))
            columns = [keys.take(used), pa.repeat(pa.scalar(part, pa.binary()), len(used)), *sums[used].T]
            if self._statistic.has_extremes and part == FINITE and values.numbers is not None:
                columns += [found[used] for found in _extremes(values.codes[rows], values.numbers[rows], len(keys))]
            elif self._statistic.has_extremes:
                columns += [pa.nulls(len(used), pa.float64())] * 2
            self._tables.append(pa.table(columns, schema=self._schema))


class _TopGroups(TopKeys):
    """Each key's rows of sums are its payload. Those of all the rows travel in a row that has no key and no total."""

    def __init__(self, statistic: SumByGroup) -> None:
        payload = pa.large_list(pa.struct(list(statistic.schema)[1:]))
        super().__init__(statistic.name, 1, statistic.min_count, statistic.max_size, payload=payload)
        self._statistic = statistic
        self._overall: list[pa.Table] = []

    def update(self, sums: pa.Table) -> None:
        keys = pc.dictionary_encode(sums["key"].combine_chunks(), null_encoding="encode")
        codes = keys.indices.to_numpy()
        is_count = pc.starts_with(sums["part"], CLASS.decode()).to_numpy()
        row_counts = sum(sums[name].to_numpy() for name in self._statistic.fold_columns) * is_count
        counts = np.bincount(codes, row_counts).astype(np.int64)
        parts = sums.drop_columns("key").take(np.argsort(codes, kind="stable")).combine_chunks()
        structs = pa.StructArray.from_arrays([column.chunk(0) for column in parts.columns], parts.column_names)
        payload = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(np.bincount(codes))), structs)

        by_key = pa.table([keys.dictionary, counts, payload], schema=self._schema)
        self._overall.append(by_key.filter(keys.dictionary.is_null()))
        super().update(by_key.filter(keys.dictionary.is_valid()))
        self._require_room()

    def to_arrow(self) -> pa.Table:
        overall = [table.append_column("total", pa.nulls(len(table), pa.int8())) for table in self._overall]
        return pa.concat_tables([super().to_arrow(), *overall])

    def merge(self, other: pa.Table) -> None:
        super().merge(other)
        is_overall = pc.and_(other["key"].is_null(), other["total"].is_null())
        self._overall.append(other.select(self._schema.names).filter(is_overall))
        self._require_room()

    def fields(self, member: int) -> dict[str, Any]:
        lists = pa.concat_tables([self._ordered, *self._overall])["payload"].combine_chunks()
        rows = lists.flatten()
        parts = rows.field("part").dictionary_encode()
        sums = np.column_stack([rows.field(name).to_numpy() for name in self._statistic.fold_columns])
        extremes = None
        if self._statistic.has_extremes:
            extremes = np.column_stack([rows.field(name).to_numpy(zero_copy_only=False) for name in _EXTREMES])
        groups = pc.list_parent_indices(lists).to_numpy()
        group_sums = GroupSums(groups, parts.indices.to_numpy(), parts.dictionary.to_pylist(), sums, extremes)
        return super().fields(member) | {"group_sums": group_sums}

    def _require_room(self) -> None:
        if self._bytes() > _MAX_SUM_BYTES:
            self.trim()
        if self._bytes() > _MAX_SUM_BYTES:
            raise SparkfeatError(
                f"The sums for the groups of {self.name!r} take over {_MAX_SUM_BYTES >> 30} GiB. "
                "Set its max_size or min_count."
            )

    def _bytes(self) -> int:
        return sum(table.get_total_buffer_size() for table in self._tables)


def _parts(measured: GroupedRows) -> Iterator[tuple[bytes, np.ndarray | slice, np.ndarray | None]]:
    """Each part, with the rows that add to it and what they add. None stands for 1 each."""
    if measured.classes is not None:
        keys, codes = measured.classes
        for code, key in enumerate(keys.to_pylist()):
            yield CLASS + key, np.flatnonzero(codes == code), None
        return
    if measured.numbers is None:
        yield MISSING, slice(None), None
        return
    is_finite = np.isfinite(measured.numbers)
    yield MISSING, np.flatnonzero(~is_finite), None
    yield FINITE, np.flatnonzero(is_finite), None
    numbers = np.where(is_finite & (np.abs(measured.numbers) > _NEGLIGIBLE), measured.numbers, 0)
    for prefix, values in [(SUM, numbers), *((SQUARES, part) for part in square_parts(numbers))]:
        for power, digit in digits(values):
            yield b"%s%d" % (prefix, power), slice(None), digit


def _extremes(codes: np.ndarray, numbers: np.ndarray, size: int) -> list[np.ndarray]:
    """The least and the greatest number of each code, as [size]. The last item has those of all."""
    numbers = numbers + 0.0  # So that -0 and 0 are one value, whichever comes first.
    table = pa.table({"code": codes, "number": numbers})
    found = table.group_by("code", use_threads=False).aggregate([("number", "min"), ("number", "max")])
    least, greatest = np.zeros((2, size))
    least[found["code"].to_numpy()] = found["number_min"].to_numpy()
    greatest[found["code"].to_numpy()] = found["number_max"].to_numpy()
    least[-1], greatest[-1] = numbers.min(initial=np.inf), numbers.max(initial=-np.inf)
    return [least, greatest]
