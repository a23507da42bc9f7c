"""`write_events`: fills an `EventStore` from Spark's executors, once or for each micro-batch of a stream.

Spark may run a task or a micro-batch again, so an event must be stored the same way each time. One with an id is. One
with none gets a *copy* number, which the store keeps beside it: a hash of its values, plus how many equal events come
before it. So `a a b` become `h(a), h(a) + 1, h(b)` in whichever order Spark reads them.

In a stream, the hash also covers the query and the micro-batch, since an equal event in a later batch is a new one.
Nothing says whether an event that came both in a stream and in a backfill is one or two, so that is refused. To tell
them apart, a backfill's numbers are negative, and all others positive.
"""

import copy
import socket
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.errors import PySparkRuntimeError
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.streaming import StreamingQuery

from sparkfeat.errors import SparkfeatError, one_of
from sparkfeat.events.entries import EventTable
from sparkfeat.events.plan import require_needed
from sparkfeat.events.tables import LocalTable, open_table, type_named
from sparkfeat.events.untyped import Untyped
from sparkfeat.sources.open import is_path
from sparkfeat.spark.event_columns import Columns
from sparkfeat.spark.event_joiner import open_events
from sparkfeat.spark.schema import exact_json, readable_names, require_dataframe
from sparkfeat.spark.tasks import collect_reports
from sparkfeat.storage.files import Format, read_if_there, write_whole
from sparkfeat.storage.paths import Location, PathLike, locate, spark_url
from sparkfeat.store.client import Client
from sparkfeat.store.databases import Sqlite
from sparkfeat.store.feeds import COPY
from sparkfeat.store.state import STATE, State
from sparkfeat.store.store import EventStore
from sparkfeat.store.transactions import in_chunks, write_chunk

FORMAT = Format("sparkfeat.event-stream", 1)
_PROGRESS_FILE = "sparkfeat.json"

_BACKFILL_TASKS = 8  # Writers take turns, so more would only wait. A micro-batch has one.
_TRIGGERS = ("processingTime", "availableNow", "once")


def write_events(
    store: EventStore,
    name: str | EventTable,
    df: DataFrame | PathLike,
    *,
    checkpoint: PathLike | None = None,
    trigger: Mapping[str, Any] | None = None,
    **options: Any,
) -> StreamingQuery | None:
    """Adds events to one table of a store, from Spark's executors. A streaming DataFrame is followed.

    A retried task, a replayed micro-batch and a backfill that is run again count nothing twice. Equal events with no
    `id` count as often as they occur in the backfill or in the stream. But if one comes both ways, it may be one event
    or two, and is refused. So is a stream that begins with such an event which the store has already. With an `id`,
    they may overlap freely.

    The table counts as given once a backfill or a micro-batch has ended. So if a stream lacks the past, begin the
    backfill first: requests are then refused until it ends.

    Args:
        store: The executors must reach it. A SQLite file will do only if they run on this machine.
        name: The table, or its name.
        df: A DataFrame, which may be streaming, a path as in `read_input`, or a catalog table's name.
        checkpoint: For a stream, a folder of its own. If the query fails, as it does when the store is unreachable,
            the same call goes on from there. It refuses a store that has been emptied or has lost writes since.
        trigger: For a stream, the argument of Spark's `trigger`, as in `{"processingTime": "10 seconds"}` or
            `{"availableNow": True}`. By default, each micro-batch starts as soon as it can.
        options: The options of `read_input`, for a path or a name.

    Returns:
        The running query for a stream, and otherwise None.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.spark import write_events
        >>> orders = sf.Window(sf.EventTable("orders", time="day"), by="user", functions=["count"], windows=["7d"])
        >>> store = sf.EventStore(sf.EventFeatures([orders], time="day"), "events.db")
        >>> write_events(store, "orders", spark.sql("SELECT 'ann' AS user, DATE '2024-07-01' AS day FROM range(2)"))
        >>> store.join({"user": "ann", "day": "2024-07-02"})["orders_by_user_count_7d"].to_pylist()
        [2]
    """
    if not isinstance(store, EventStore):
        raise SparkfeatError(
            f"store must be an EventStore, but is a {type(store).__name__}. Give sf.EventStore(events, location)."
        )
    table = store._table(name)
    if table is None:
        if getattr(df, "isStreaming", False):
            raise SparkfeatError("Only outcomes read this table, and no store serves those. Start no stream for it.")
        return None
    spark = _active_session() if is_path(df) else require_dataframe(df).sparkSession
    df = open_events(spark, df, table, store._plan.table_needs(table), options)
    writer = _Writer(store._client, table, socket.gethostname(), is_live=df.isStreaming)
    if df.isStreaming:
        return _follow(writer, df, checkpoint, trigger)
    if checkpoint is not None or trigger is not None:
        raise SparkfeatError(
            "checkpoint and trigger are for a streaming DataFrame, but this one is a batch. Leave them out, or read "
            "it with spark.readStream."
        )
    writer.state()  # An unreachable store is refused before any job.
    events = _Events(df, writer)
    writer.write(events, token=None)
    return None


def _active_session() -> SparkSession:
    try:
        return SparkSession.active()
    except PySparkRuntimeError:
        raise SparkfeatError("There is no Spark session to read the table with. Start one, or use store.add.") from None


class _Events:
    """The columns of a batch DataFrame that the declaration reads, with the values that `EventJoiner` takes."""

    def __init__(self, df: DataFrame, writer: "_Writer") -> None:
        table, plan = writer.table, writer.client.plan
        needs = plan.table_needs(table)
        require_needed(needs, readable_names(df), f"the table {table.name!r}")
        self.names = sorted(needs)
        self._table = table
        self._keys = list(next(entry for entry in plan.entries if entry.table == table).by.values())
        self._columns = Columns(df, self.names)
        for name in table._time_columns if plan.unit is None else ():
            self._columns.parse_times(name, f"{name!r} of the table {table.name!r}")
        self.untyped = frozenset(name for name, type_ in self._columns.types.items() if isinstance(type_, Untyped))

    def none(self) -> pa.Table:
        """No rows, in their types."""
        return pa.table({name: pa.nulls(0, type_named(self._columns.types[name])) for name in self.names})

    def arranged(self, token: str | None, only_without_id: bool) -> DataFrame:
        """The columns and then their hash, by key and time, as transactions are quickest. Equal events are adjacent."""
        table, columns = self._table, self._columns
        aliases = {name: f"c{number}" for number, name in enumerate(self.names)}
        hashes = F.xxhash64(F.lit(token or ""), *(part for name in self.names for part in self._hashed(name)))
        df = columns.numbered
        if table.id is not None:
            has_no_id = columns.value(table.id).isNull()
            hashes = F.when(has_no_id, hashes).otherwise(0)
            df = df.where(has_no_id) if only_without_id else df
        df = df.select(*(columns.value(name).alias(alias) for name, alias in aliases.items()), hashes.alias("hash"))
        keys = [aliases[name] for name in self._keys]
        clock = [aliases[name] for name in filter(None, [table.known_at or table.time])]
        return df.repartition(1 if token else _BACKFILL_TASKS, *keys).sortWithinPartitions(*keys, *clock, "hash")

    def _hashed(self, name: str) -> list[Column]:
        """Spark's hash skips a null, takes no map, and depends on a number's width."""
        value, type_ = self._columns.value(name), self._columns.spark_type(name)
        if isinstance(type_, T.ArrayType | T.MapType | T.StructType):
            value = exact_json(value)
        elif isinstance(type_, T.IntegralType):
            value = value.cast("long")
        elif isinstance(type_, T.FloatType):
            value = value.cast("double")
        return [value.isNull(), value]


@dataclass(frozen=True)
class _Writer:
    """Writes one table."""

    client: Client
    table: EventTable
    host: str  # Where `write_events` was called.
    is_live: bool  # Whether it follows a stream.

    def state(self) -> State | None:
        """None if there is no store. It makes none."""
        if isinstance(self.client.database, Sqlite) and socket.gethostname() != self.host:
            raise SparkfeatError(
                f"{self.client.where} is a SQLite file on {self.host}, but Spark runs on {socket.gethostname()}, and "
                "machines cannot share one safely. Use a redis:// store, or give the table's files to store.add."
            )
        seen = self.client.writes_seen()
        return self.client.checked_state(self.client.database.get([STATE])[0], seen)

    def declare(self, events: _Events, ends: bool = False) -> State:
        """A transaction with no event. It checks the types, and makes the store if there is none."""
        empty = replace(open_table(events.none(), self.table, self.client.plan), untyped=events.untyped)
        return write_chunk(self.client, self.table, empty, np.zeros(0, np.int64), ends, self.is_live)[-1]

    def write(self, events: _Events, token: str | None) -> State:
        """`token` names a micro-batch, and is None for a backfill."""
        before = self.declare(events)
        task = _Task(self, before.id, events.names, events.untyped, is_trial=False)
        reports = collect_reports(events.arranged(token, only_without_id=False), task)
        # No task sees what another wrote, so only here can a store be found to have lost some of it meanwhile.
        least = before.writes + 1 + sum(report["transactions"] for report in reports)
        self.client.note_writes(before.id, max([least, *(report["writes"] for report in reports)]))
        return self.declare(events, ends=True)

    def require_new(self, events: _Events, token: str) -> None:
        """Refuses an event with no id that the store has already. It adds none."""
        task = _Task(self, self.declare(events).id, events.names, events.untyped, is_trial=True)
        collect_reports(events.arranged(token, only_without_id=True), task)


@dataclass(frozen=True)
class _Task:
    """Writes one partition of `_Events.arranged`."""

    writer: _Writer
    store_id: str
    names: list[str]
    untyped: frozenset[str]
    is_trial: bool

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, int]]:
        client, table, state = self.writer.client, self.writer.table, self.writer.state()
        if state is None or state.id != self.store_id:
            raise SparkfeatError(
                f"{client.where} is not the same for an executor on {socket.gethostname()} as for the driver, or has "
                "just been emptied. Give a redis:// URL that means the same server on every machine."
            )
        is_live = self.writer.is_live
        rivals = (-1, 1) if self.is_trial else (-1,) if is_live else (1,)
        transactions = 0
        for chunk in in_chunks(self._with_copies(batches)):
            events = replace(chunk, columns={name: chunk.columns[name] for name in chunk.columns if name != COPY})
            copies = chunk.columns[COPY].to_numpy()
            states = write_chunk(client, table, events, copies, False, is_live, rivals=rivals, is_trial=self.is_trial)
            transactions += len(states)
        yield {"transactions": transactions, "writes": client.writes_seen()[self.store_id]}

    def _with_copies(self, batches: Iterable[pa.RecordBatch]) -> Iterator[LocalTable]:
        last_hash, repeats = None, 0  # A run of equal events may go on in the next batch.
        for batch in filter(len, batches):
            hashes, indices = batch.columns[-1].to_numpy(), np.arange(len(batch))
            starts_run = np.append(hashes[0] != last_hash, hashes[1:] != hashes[:-1])
            earlier = indices - np.maximum.accumulate(np.where(starts_run, indices, -repeats))
            last_hash, repeats = hashes[-1], int(earlier[-1]) + 1
            copies = 1 + (hashes + earlier) % 2**62
            values = pa.table(batch.columns[:-1], names=self.names)
            events = open_table(values, self.writer.table, self.writer.client.plan)
            columns = {**events.columns, COPY: pa.array(copies if self.writer.is_live else -copies)}
            yield replace(events, columns=columns, untyped=self.untyped)


@dataclass(frozen=True)
class _Progress:
    """What a query keeps in its checkpoint, beside Spark's files."""

    table: str
    store: str  # Its id.
    writes: int  # How many transactions it has had at least.
    query: str  # A random name.
    has_begun: bool = False  # Whether it may have written an event.

    def save(self, checkpoint: Location) -> "_Progress":
        write_whole(checkpoint / _PROGRESS_FILE, FORMAT.dump(asdict(self)))
        return self


def _follow(writer: _Writer, df: DataFrame, checkpoint: PathLike | None, trigger: Any) -> StreamingQuery:
    if checkpoint is None:
        raise SparkfeatError("A streaming DataFrame needs checkpoint=, a folder in which its query keeps its progress.")
    folder, stream = locate(checkpoint), df.writeStream
    if trigger is not None:
        if not isinstance(trigger, Mapping) or len(trigger) != 1:
            raise SparkfeatError(
                f"trigger must be such as {{'processingTime': '10 seconds'}} or {{'availableNow': True}}, but is "
                f"{trigger!r:.80}."
            )
        one_of("The key of trigger", next(iter(trigger)), _TRIGGERS)
        stream = stream.trigger(**trigger)
    stream = stream.option("checkpointLocation", spark_url(folder))
    _checked_progress(writer, folder)
    writer.declare(_Events(df.sparkSession.createDataFrame([], df.schema), writer))
    own = replace(writer, client=copy.copy(writer.client))  # It stays tied to this store, even after a `clear`.

    def write_batch(batch: DataFrame, number: int) -> None:
        _write_micro_batch(own, folder, batch, number)

    return stream.foreachBatch(write_batch).start()


def _write_micro_batch(writer: _Writer, checkpoint: Location, batch: DataFrame, number: int) -> None:
    """On Spark Connect it runs on the server, so all that lasts is in the checkpoint."""
    progress = _checked_progress(writer, checkpoint)
    if progress is None and number > 0:
        raise SparkfeatError(
            f"The checkpoint {checkpoint} has no {_PROGRESS_FILE}, so it is another query's, and the store may lack "
            "its earlier events. Give a new folder."
        )
    events = _Events(batch, writer)
    state = writer.declare(events)
    progress = progress or _Progress(writer.table.name, state.id, state.writes, uuid.uuid4().hex)
    token = f"{progress.query}:{number}"
    if not progress.has_begun and not batch.isEmpty():
        writer.require_new(events, token)
        progress = replace(progress, has_begun=True).save(checkpoint)
    state = writer.write(events, token)
    replace(progress, writes=state.writes).save(checkpoint)


def _checked_progress(writer: _Writer, checkpoint: Location) -> _Progress | None:
    """None for a new query. It refuses a store that lacks what the query has written."""
    state, content = writer.state(), read_if_there(checkpoint / _PROGRESS_FILE)
    if content is None:
        return None
    document = FORMAT.parse(content, checkpoint / _PROGRESS_FILE)
    progress = _Progress(**{name: document[name] for name in _Progress.__dataclass_fields__})
    if progress.table != writer.table.name:
        raise SparkfeatError(
            f"The checkpoint {checkpoint} is that of the table {progress.table!r}. Give {writer.table.name!r} a folder "
            "of its own."
        )
    if state is None or state.id != progress.store:
        raise SparkfeatError(
            f"{writer.client.where} is not the one that the checkpoint {checkpoint} has filled, or has been emptied "
            "since, so it would get only the newer events. Fill it again, and give the stream a new checkpoint."
        )
    writer.client.note_writes(progress.store, progress.writes)  # The next transaction refuses fewer.
    return progress
