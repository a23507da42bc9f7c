"""Counts of keys that go to spill files as soon as they are summed, so that no process holds them all.

It is the first step of `sparkfeat.fitting.external_sort`. The caller receives only the names of the files, and a sample
of their keys.
"""

import contextlib
import json
import uuid
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.errors import SparkfeatError
from sparkfeat.statistics.base import Accumulator, KeyedStatistic, Selection
from sparkfeat.statistics.keys import CountKeys, CountNewKeys, NewKeys, counts_schema
from sparkfeat.storage.commit import ANNOUNCEMENT, new_part
from sparkfeat.storage.files import as_stream, read_if_there, remove, write_whole
from sparkfeat.storage.paths import Location

_BYTES_PER_SAMPLE = 32 << 10
_LEAST_SAMPLES = 16
_SAMPLED_KEY_BYTES = 256  # The start of a key is enough to cut the order into ranges.


@dataclass(frozen=True, eq=False)
class SpillKeys(KeyedStatistic):
    """Stands in for another count of keys, and takes the same values."""

    counting: CountKeys | CountNewKeys
    scratch: "Scratch"

    def accumulator(self, members: int) -> Accumulator:
        return self.counting.accumulator(members)

    def selection(self, members: int) -> "Spills":
        return Spills(self, members)

    def without_lookups(self) -> "SpillKeys":
        return replace(self, counting=self.counting.without_lookups())


@dataclass(frozen=True)
class _Spill:
    """One spill file, and the totals of the keys from which it was chosen."""

    table: str  # In the scratch folder, with `key` and the counts of the keys that may stay.
    rows: int
    size: int  # In bytes.
    known_tables: list[str]  # In an update, with `index` and the counts of the keys that have ids already.
    distinct: int
    totals: list[dict[str, int]]  # For each member.


class Spills(Selection):
    """In its Arrow form, a row is a `spill` as JSON, or else one of a sample of the spilled rows."""

    def __init__(self, statistic: SpillKeys, members: int) -> None:
        self.members = members
        self.spills: list[_Spill] = []
        self._statistic = statistic
        self._schema = counts_schema(members)
        self._samples = [self._schema.empty_table()]

    @property
    def sample(self) -> pa.Table:
        return pa.concat_tables(self._samples).combine_chunks()

    @property
    def left_out_of_order(self) -> tuple[int, ...]:
        """The members that play no part in the order of the ids."""
        distinct = sum(spill.distinct for spill in self.spills)
        return self._statistic.counting.selection(self.members).left_out_of_order(distinct)

    def update(self, sums: pa.Table) -> None:
        scratch = self._statistic.scratch
        chosen = self._statistic.counting.selection(self.members)
        chosen.update(sums)
        kept = chosen.kept()
        known = chosen.known_sums() if isinstance(chosen, NewKeys) else []
        known_tables = [scratch.write(table) for table in known if len(table)]
        totals = list(map(chosen.totals, range(self.members)))
        self.spills.append(_Spill(scratch.write(kept), len(kept), kept.nbytes, known_tables, chosen.distinct, totals))
        self._samples.append(_sample_of(kept))

    def to_arrow(self) -> pa.Table:
        spills = pa.table({"spill": pa.array([json.dumps(asdict(spill)) for spill in self.spills], pa.string())})
        return pa.concat_tables([self.sample, spills], promote_options="default")

    def merge(self, other: pa.Table) -> None:
        self.spills += [_Spill(**json.loads(text)) for text in other["spill"].drop_null().to_pylist()]
        self._samples.append(other.select(self._schema.names).drop_null())

    def fields(self, member: int) -> dict[str, Any]:
        return {name: sum(spill.totals[member][name] for spill in self.spills) for name in ("observed", "counted")}


def _sample_of(sums: pa.Table) -> pa.Table:
    count = min(len(sums), max(sums.nbytes // _BYTES_PER_SAMPLE, _LEAST_SAMPLES))
    sample = sums.take(np.linspace(0, len(sums) - 1, count).astype(np.int64))
    return sample.set_column(0, "key", pc.binary_slice(sample["key"], 0, _SAMPLED_KEY_BYTES))


@dataclass(frozen=True)
class Scratch:
    """A folder in which the tasks of a fit leave tables for one another.

    A table is found only by the name that its task reports, so what a failed task wrote is never read.
    """

    folder: Location

    @property
    def root(self) -> Location:
        """Where the finished files go."""
        return self.folder.parent

    def write(self, table: pa.Table) -> str:
        """Returns the table's name, which holds its checksum."""
        content = as_stream(table.combine_chunks(), "lz4").to_pybytes()
        path = new_part(self.folder, _suffix(content))
        write_whole(path, content)
        return path.name

    def read(self, name: str) -> pa.Table:
        content = read_if_there(self.folder / name)
        if content is None or not name.endswith(_suffix(content)):
            raise SparkfeatError(
                f"{self.folder / name}, which this fit wrote, is missing or damaged. "
                "Give a folder that every machine shares, leave it alone while a fit runs, and fit again."
            )
        return pa.ipc.open_stream(content).read_all()


@contextlib.contextmanager
def scratch_in(root: Location) -> Iterator[Scratch]:
    """Makes a scratch folder inside `root`, and deletes it afterwards."""
    if root.is_file():
        raise SparkfeatError(f"{root} is a file. Give a folder for the vocabularies.")
    folder = root / f"_pending-{uuid.uuid4().hex[:16]}"
    try:
        write_whole(folder / ANNOUNCEMENT, json.dumps({"document": "vocabularies"}).encode())
    except SparkfeatError as error:
        raise type(error)(f"{error} For vocabularies, give it as storage_dir, or as a stage's storageDir.") from None
    try:
        yield Scratch(folder)
    finally:
        with contextlib.suppress(OSError):  # A task that Spark gave up on may still be writing here.
            remove(folder)


def _suffix(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}.arrows"
