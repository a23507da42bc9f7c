"""Counts keys, and chooses a vocabulary from them.

A fit gathers `CountKeys`, and `TopKeys` selects the commonest. Any later pass gathers `CountNewKeys`, whose selection
first sets aside the keys that the fitted vocabulary knows. `CountGivenKeys` does that for a vocabulary that the
declaration lists. Keys get their ids in the order of `commonest_first`, or of `order_by_value` for classes.

Some members may be *histories*: lists that repeat what other rows hold. `event_counts` leaves those out, and it decides
which keys stay. The order of the ids follows all the members' counts, unless `max_size` has to cut that order.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.keys import KEY_TYPE
from sparkfeat.errors import SparkfeatError
from sparkfeat.statistics.base import Accumulator, KeyedAccumulator, KeyedStatistic, Selection
from sparkfeat.vocabulary.memory import ABSENT, FIRST_UNKNOWN_ID, Vocabulary, packed_keys

_FEW_KEYS = 1000  # So many are sorted by plain comparison.
_FIRST_BYTES = np.array([(1 << 64) - (1 << 64 - 8 * count) for count in range(9)], np.uint64)  # Masks, by their count.

_NUMBER = re.compile(rb"[+-]?\d+(\.\d+)?")
_TOTALS = _OBSERVED, _COUNTED, _DISTINCT = range(3)  # Of all values, of those that are not null, and of their keys.

MAX_KEYS = 10_000_000  # Of all the vocabularies in memory together, like the next.
MAX_KEY_BYTES = 256 << 20


@dataclass(frozen=True)
class CountKeys(KeyedStatistic):
    """Counts each key, and keeps the commonest. Features that name one vocabulary pool their counts.

    It takes the distinct keys and the rows' codes, as `read_keys` gives them.
    """

    vocabulary: str
    min_count: int = 1
    max_size: int | None = None
    sort_by_value: bool = False  # Otherwise the commonest key is first.
    oov_buckets: int = 0  # It changes no count. It is here because features that share ids must agree on it.
    is_given: bool = False  # Whether the declaration lists the keys, so that the data only counts them.
    follows: bool = False  # Whether it takes its options from the other features that name the vocabulary.
    histories: tuple[int, ...] = ()  # The members that are histories. It is set for one pass, and never stored.

    @property
    def first_id(self) -> int:
        """The id of the vocabulary's first key. The classes of a label have no reserved ids before them."""
        return FIRST_UNKNOWN_ID + self.oov_buckets if self.oov_buckets else 0

    @property
    def can_be_mapped(self) -> bool:
        """Whether it is a vocabulary of ids that the data decides. Classes, groups and given values stay in memory."""
        return self.oov_buckets > 0 and self.max_size != 0 and not self.is_given

    def accumulator(self, members: int) -> "_KeyCounts":
        return _KeyCounts(members, tells_keys_apart=self.max_size != 0)

    def selection(self, members: int) -> "TopKeys":
        return TopKeys(
            self.vocabulary,
            members,
            self.min_count,
            self.max_size,
            histories=self.histories,
            sort_by_value=self.sort_by_value,
        )


class _KeyCounts(KeyedAccumulator):
    """Its Arrow form has `key` and a count for each member. Null is a key too."""

    def __init__(self, members: int, tells_keys_apart: bool) -> None:
        super().__init__(counts_schema(members))
        self._members = members
        self._tells_keys_apart = tells_keys_apart

    def update(self, member: int, values: tuple[pa.Array, np.ndarray]) -> None:
        keys, codes = values
        counts = np.bincount(codes, minlength=len(keys))
        if not self._tells_keys_apart:  # Pure hashing needs only the totals, so every key counts as the empty one.
            nulls = counts[null_mask(keys)].sum()
            keys = pa.array([None, b""])
            counts = np.array([nulls, len(codes) - nulls])
        if not counts.all():
            keys = keys.filter(pa.array(counts > 0))
            counts = counts[counts > 0]
        columns = [np.zeros(len(keys), np.int64)] * self._members
        columns[member] = counts
        self._tables.append(pa.table([keys.cast(pa.binary()), *columns], schema=self._schema))


class TopKeys(Selection):
    """Selects the commonest keys, and keeps totals over all the keys.

    Each key arrives once, with its complete count. So a key that is not among the best `max_size` so far never will be,
    and can go. The selection sorts and cuts whenever it holds twice that many. With `max_size=2`, if one task has
    a:5 b:3 c:1 and another d:4 e:3 f:2, they pass on a, b and d, e, and the merge keeps a, d. Ties go by the keys'
    bytes, so the order of arrival plays no part.

    Its Arrow form has `key`, a count for each member, and `total`. A row with a `total` holds that total, and no key.

    Args:
        name: Of the vocabulary.
        min_count, max_size: They apply to the `event_counts` of the members.
        histories: The numbers of the members that are histories.
        sort_by_value: Order the keys by their value, and not by their count.
        round_robin: Keep the commonest keys of each member in turn, and not those of the members' sum.
        payload: The type of a further column of that name, which stays with each key.
    """

    def __init__(
        self,
        name: str,
        members: int,
        min_count: int = 1,
        max_size: int | None = None,
        *,
        histories: tuple[int, ...] = (),
        sort_by_value: bool = False,
        round_robin: bool = False,
        payload: pa.DataType | None = None,
    ) -> None:
        self.name = name
        self.count_columns = count_columns(members)
        self.key_bytes = 0  # Of the keys that it holds.
        self._min_count = min_count
        self._max_size = max_size
        self._histories = histories
        self._sort_by_value = sort_by_value
        self._takes_turns = round_robin
        self._schema = counts_schema(members)
        if payload is not None:
            self._schema = self._schema.append(pa.field("payload", payload))
        self._totals = np.zeros((len(_TOTALS), members), np.int64)
        self._tables: list[pa.Table] = []
        self._rows = 0

    def update(self, sums: pa.Table) -> None:
        present = sums.filter(sums["key"].is_valid()) if sums["key"].null_count else sums
        self._totals[_OBSERVED] += self._column_sums(sums)
        self._totals[_COUNTED] += self._column_sums(present)
        if self._max_size != 0:
            self._choose_from(present)

    def to_arrow(self) -> pa.Table:
        self.trim()
        columns = {field.name: pa.nulls(len(_TOTALS), field.type) for field in self._schema}
        totals = pa.table(columns | dict(zip(self.count_columns, self._totals.T, strict=True)), schema=self._schema)
        tables = [totals.append_column("total", pa.array(_TOTALS, pa.int8()))]
        tables += [table.append_column("total", pa.nulls(len(table), pa.int8())) for table in self._tables]
        return pa.concat_tables(tables)

    def merge(self, other: pa.Table) -> None:
        is_total = other["total"].is_valid()
        for row in other.filter(is_total).to_pylist():
            self._totals[row["total"]] += [row[name] for name in self.count_columns]
        self._keep(other.select(self._schema.names).filter(other["key"].is_valid()))

    def fields(self, member: int) -> dict[str, Any]:
        return self.totals(member) | {"vocabulary": self.vocabulary, "counts": self.counts(member)}

    def totals(self, member: int) -> dict[str, Any]:
        return {"observed": int(self._totals[_OBSERVED, member]), "counted": int(self._totals[_COUNTED, member])}

    def counts(self, member: int) -> np.ndarray:
        """How often one member had each key of the vocabulary."""
        return self._ordered[self.count_columns[member]].to_numpy()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Read it only after the last merge. The members share this one object."""
        return Vocabulary(self._ordered["key"].combine_chunks(), self.distinct)

    @property
    def distinct(self) -> int:
        """How many keys there were, before any were cut."""
        return int(self._totals[_DISTINCT, 0])

    def kept(self) -> pa.Table:
        """The keys that stay, with their counts, in no order."""
        self.trim()
        return pa.concat_tables([self._schema.empty_table(), *self._tables])

    @property
    def size(self) -> int:
        """How many keys the vocabulary will have at least."""
        return self._rows if self._max_size is None else min(self._rows, self._max_size)

    def trim(self) -> None:
        """Drops the keys that are past `max_size`."""
        if self._rows > self.size:
            top = self._top_k(self._histories)
            self._tables = []
            self._rows = self.key_bytes = 0
            self._keep(top)

    def left_out_of_order(self, distinct: int) -> tuple[int, ...]:
        """The members that play no part in the order of the ids, if the data has so many keys."""
        return self._histories if self._max_size is not None and distinct > self._max_size else ()

    def _choose_from(self, sums: pa.Table) -> None:
        self._totals[_DISTINCT] += len(sums)
        if self._min_count > 1:
            sums = sums.filter(pa.array(_pooled_counts(sums, self._histories) >= self._min_count))
        self._keep(sums)

    def _keep(self, sums: pa.Table) -> None:
        self._tables.append(sums)
        self._rows += len(sums)
        self.key_bytes += _text_bytes(sums["key"])
        if self._max_size is not None and self._rows > 2 * self._max_size:
            self.trim()

    def _column_sums(self, sums: pa.Table) -> list[int]:
        return [pc.sum(sums[name], min_count=0).as_py() for name in self.count_columns]

    def _top_k(self, histories: tuple[int, ...]) -> pa.Table:
        sums = pa.concat_tables(self._tables).combine_chunks()
        if self._takes_turns:
            order = _highest_first(sums["key"], -self._best_ranks(sums))
        else:
            order = commonest_first(sums, histories)
        return sums.take(order[: self.size])

    def _best_ranks(self, sums: pa.Table) -> np.ndarray:
        """For each key, the best rank that it has with any member."""
        orders = [pc.sort_indices(sums, [(name, "descending"), ("key", "ascending")]) for name in self.count_columns]
        return np.min([np.argsort(order) for order in orders], axis=0)

    @cached_property
    def _ordered(self) -> pa.Table:
        """The keys and their counts, in the order of their ids."""
        top = self._top_k(self.left_out_of_order(self.distinct)) if self._rows else self._schema.empty_table()
        if not self._sort_by_value:
            return top
        return top.take(pa.array(order_by_value(top["key"].to_pylist()), pa.int64()))


@dataclass(frozen=True, eq=False)
class CountNewKeys(KeyedStatistic):
    """Counts new data against a fitted vocabulary: the keys that it knows, and the commonest of those that it lacks.

    It stands in for the `CountKeys` of the fit, and takes the same values.
    """

    fitted: CountKeys
    known: Vocabulary | None
    type_: str  # Of the new column. It decides which spellings a key meets.
    any_spelling: bool
    min_count: int  # These three choose among the new keys, as in `TopKeys`.
    max_size: int | None
    round_robin: bool = False
    may_be_cut: bool = False  # Whether fewer than `max_size` may find room, as in a refit.

    def accumulator(self, members: int) -> Accumulator:
        return self.fitted.accumulator(members)

    def selection(self, members: int) -> "NewKeys":
        return NewKeys(self, members)

    def without_lookups(self) -> "CountNewKeys":
        return replace(self, known=None)


class NewKeys(TopKeys):
    """Its vocabulary has only the new keys. In its Arrow form, a known key has an `index` and no `key`."""

    def __init__(self, statistic: CountNewKeys, members: int) -> None:
        super().__init__(
            statistic.fitted.vocabulary,
            members,
            statistic.min_count,
            statistic.max_size,
            histories=statistic.fitted.histories,
            round_robin=statistic.round_robin,
        )
        self._statistic = statistic
        self._known_sums: list[pa.Table] = []  # With `index` and the counts.

    def to_arrow(self) -> pa.Table:
        new = super().to_arrow()
        new = new.append_column("index", pa.nulls(len(new), pa.int32()))
        return pa.concat_tables([new, *self._known_sums], promote_options="default")

    def merge(self, other: pa.Table) -> None:
        super().merge(other)
        self._known_sums.append(other.select([*self.count_columns, "index"]).drop_null())

    def left_out_of_order(self, distinct: int) -> tuple[int, ...]:
        if self._statistic.may_be_cut:
            return self._histories
        return super().left_out_of_order(distinct + 1)  # An update asks for one key more than it has room for.

    def new_sums(self) -> pa.Table:
        """`key` and the counts, in the order of the new keys' ids."""
        return self._ordered

    def known_sums(self) -> list[pa.Table]:
        """Tables of `index` and the counts. An index may have several rows."""
        return self._known_sums

    def known_counts(self, member: int, size: int) -> np.ndarray:
        """How often one member had each of the `size` keys of the fitted vocabulary."""
        counts = np.zeros(size, np.int64)
        for sums in self._known_sums:  # Several spellings may have one index.
            np.add.at(counts, sums["index"].to_numpy(), sums[self.count_columns[member]].to_numpy())
        return counts

    def _choose_from(self, sums: pa.Table) -> None:
        statistic = self._statistic
        assert statistic.known is not None, "The step that selects gets the whole plan."
        keys = sums["key"].cast(KEY_TYPE).combine_chunks()
        indices, _ = statistic.known.look_up(keys, statistic.type_, statistic.any_spelling)
        is_known = indices != ABSENT
        known = sums.select(self.count_columns).filter(pa.array(is_known))
        self._known_sums.append(known.append_column("index", pa.array(indices[is_known], pa.int32())))
        super()._choose_from(sums.filter(pa.array(~is_known)))


@dataclass(frozen=True, eq=False)
class CountGivenKeys(CountNewKeys):
    """Stands in for a `CountKeys` in a first fit. Keys that are not given are counted only in total."""

    def selection(self, members: int) -> "_GivenKeys":
        return _GivenKeys(self, members)


class _GivenKeys(NewKeys):
    def fields(self, member: int) -> dict[str, Any]:
        counts = self.known_counts(member, len(self._given))
        return self.totals(member) | {"vocabulary": self._given, "counts": counts}

    @cached_property
    def _given(self) -> Vocabulary:
        given = self._statistic.known
        assert given is not None, "The caller collects with the whole plan."
        return Vocabulary(given.keys, len(given) + self.distinct)


def count_columns(members: int) -> list[str]:
    return [f"count_{member}" for member in range(members)]


def counts_schema(members: int) -> pa.Schema:
    return pa.schema({"key": pa.binary()} | dict.fromkeys(count_columns(members), pa.int64()))


def event_counts(counts: Sequence[np.ndarray], histories: Sequence[int]) -> np.ndarray:
    """How often each key happened, from each member's counts.

    An item that was bought once is in all the later histories of its buyer, so histories add nothing. A key that only
    they have, such as a buyer's first item, happened at least once:

        item     2  1  0  0
        history  9 30  4  0
        events   2  1  1  0
    """
    events = np.zeros(len(counts[0]), np.int64)
    for member, own in enumerate(counts):
        if member not in histories:
            events += own
    for member in histories:
        np.maximum(events, counts[member] > 0, out=events)
    return events


def commonest_first(sums: pa.Table, histories: Sequence[int] = ()) -> np.ndarray:
    """The order of the rows of a table that has `key` and the members' counts."""
    return _highest_first(sums["key"], _pooled_counts(sums, histories))


def order_by_value(keys: Sequence[bytes]) -> list[int]:
    """The indices of the keys in ascending order, which is numerical if all are numbers."""
    sortable: Sequence[Any] = keys
    if all(map(_NUMBER.fullmatch, keys)):
        sortable = [(Decimal(key.decode()), key) for key in keys]
    return sorted(range(len(keys)), key=sortable.__getitem__)


def _pooled_counts(sums: pa.Table, histories: Sequence[int]) -> np.ndarray:
    counts = [sums[name].to_numpy() for name in sums.column_names if name.startswith("count_")]
    return event_counts(counts, histories)


def _highest_first(keys: pa.ChunkedArray, scores: np.ndarray) -> np.ndarray:
    """The order of the keys by their scores. Ties go by the keys' bytes."""
    if len(keys) <= _FEW_KEYS:
        return _by_comparing(keys, scores)
    # Numbers sort several times quicker than bytes, so only the keys that the numbers leave tied are compared.
    prefixes = _prefixes(keys.cast(KEY_TYPE).combine_chunks())
    order = np.argsort(prefixes)
    order = order[np.argsort(-scores[order], kind="stable")]
    ties_with_next = (np.diff(prefixes[order]) == 0) & (np.diff(scores[order]) == 0)
    is_tied = np.append(ties_with_next, False) | np.append(False, ties_with_next)
    tied = order[is_tied]
    order[is_tied] = tied[_by_comparing(keys.take(tied), scores[tied])]
    return order


def _by_comparing(keys: pa.ChunkedArray, scores: np.ndarray) -> np.ndarray:
    table = pa.table({"score": scores, "key": keys})
    return pc.sort_indices(table, [("score", "descending"), ("key", "ascending")]).to_numpy().astype(np.int64)


def _prefixes(keys: pa.Array) -> np.ndarray:
    """The eight bytes of each key that follow what all have in common, as a number that sorts as they do."""
    least, greatest = pc.min_max(keys).as_py().values()
    common = sum(itertools.takewhile(bool, map(int.__eq__, least, greatest)))
    lengths, text = packed_keys(keys)
    padded = np.append(text, np.zeros(8, np.uint8))
    words: np.ndarray = np.ndarray((len(text) + 1,), ">u8", padded, strides=(1,))  # Element i starts at byte i.
    starts = np.cumsum(lengths, dtype=np.int64) - lengths + common
    return words[starts] & _FIRST_BYTES[np.minimum(lengths - common, 8)]


def require_within_limits(selections: Sequence[TopKeys]) -> None:
    """Refuses vocabularies that are too large together, while they are still being chosen."""
    if sum(selection.key_bytes for selection in selections) > MAX_KEY_BYTES:
        for selection in selections:
            selection.trim()
    sizes = {selection.name: selection.size for selection in selections}
    _require_small(sizes, {selection.name: selection.key_bytes for selection in selections})


def require_room(vocabularies: Mapping[str, Vocabulary]) -> None:
    """The same limits, for finished vocabularies."""
    sizes = {name: len(vocabulary) for name, vocabulary in vocabularies.items()}
    _require_small(sizes, {name: _text_bytes(vocabulary.keys) for name, vocabulary in vocabularies.items()})


def _require_small(sizes: Mapping[str, int], key_bytes: Mapping[str, int]) -> None:
    """Each has a figure for every vocabulary, by its name."""
    if sum(sizes.values()) > MAX_KEYS:
        limit, largest = f"{MAX_KEYS:,} values", max(sizes, key=sizes.__getitem__)
    elif sum(key_bytes.values()) > MAX_KEY_BYTES:
        limit, largest = f"{MAX_KEY_BYTES >> 20} MiB of text", max(key_bytes, key=key_bytes.__getitem__)
    else:
        return
    raise SparkfeatError(
        f"The vocabularies together may hold {limit}, and the data has more. The largest is {largest!r}. "
        "Set its max_size or min_count, or hash it with max_size=0 and many oov_buckets. To keep every id, give a "
        "folder for the vocabularies: storageDir on Spark, and storage_dir in sparkfeat.fit or a configuration."
    )


def _text_bytes(keys: pa.Array) -> int:
    return int(pc.sum(pc.binary_length(keys), min_count=0).as_py())
