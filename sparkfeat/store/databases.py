"""SQLite and Redis, each as a map from names to bytes that is read and changed atomically. That is all a store needs.

Names and values are always bound as parameters, so no key of a user's is ever read as SQL or as a pattern.
"""

import contextlib
import os
import re
import sqlite3
import time
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sparkfeat.errors import SparkfeatError, StoreError, require_extra
from sparkfeat.storage.paths import PathLike, local_path

Get = Callable[[Sequence[bytes]], list[bytes | None]]
Changes = Mapping[bytes, bytes | None]  # None deletes an entry.

_TURN_SECONDS = 600  # The longest that a writer waits for the others.
_LEASE_MILLISECONDS = 5_000  # How long a killed writer holds the others up, on Redis.
_NAMES_PER_QUERY = 900  # Old builds of SQLite take 999 parameters.
_NAMES_PER_PAGE = 2_000
_REDIS_SCHEMES = ("redis", "rediss", "unix")
_ADDRESS = re.compile(r"^[^/]*:.*@|^\W*(rediss?|unix):|^[\w.-]+:\d+(/\d+)?($|[,;?#])|password=", re.IGNORECASE)
_ATTEMPTS = 8
_MOST_CONNECTIONS = 10_000  # Redis's own default. One is made for each thread that is reading.


class Database(ABC):
    name: str  # For messages. It has no password.

    @abstractmethod
    def get(self, names: Sequence[bytes]) -> list[bytes | None]:
        """The entries as they all were at one moment. It never waits for a writer."""

    @abstractmethod
    def update(self, change: Callable[[Get], Changes]) -> None:
        """Makes all the changes or none, with no other writer in between. `change` may be called again."""

    @abstractmethod
    def names(self, prefix: bytes) -> Iterator[list[bytes]]:
        """Pages of the names that start with these letters and digits."""

    @abstractmethod
    def clear(self) -> None: ...

    def shrink(self) -> None:  # noqa: B027
        """Gives back the space of deleted entries, where that takes a step of its own."""


def open_database(location: PathLike, timeout: float) -> Database:
    """It connects to nothing yet."""
    if not isinstance(location, str | os.PathLike):
        raise SparkfeatError(
            f"The store's location must be a local file or a redis:// URL as text, but is a {type(location).__name__}."
        )
    if location == ":memory:":
        raise SparkfeatError("A store cannot be in ':memory:'. Give a file in a temporary folder, or a redis:// URL.")
    scheme = re.match(r"([a-zA-Z][a-zA-Z0-9+.-]+)://", location) if isinstance(location, str) else None
    if scheme and scheme[1].lower() in _REDIS_SCHEMES:
        return Redis(str(location), timeout)
    # The rest of a URL is not shown, since it may hold a password.
    if scheme and scheme[1] != "file":
        raise SparkfeatError(f"A store is a local file or a redis:// URL, but its location starts with {scheme[0]}.")
    if isinstance(location, str | Path) and not scheme and _ADDRESS.search(str(location)):
        raise SparkfeatError("The store's location looks like a server's address. Give text that starts with redis://.")
    return Sqlite(local_path(location), timeout)


class Sqlite(Database):
    """One table in a file. With a write-ahead log, readers go on while a writer works."""

    def __init__(self, path: Path, timeout: float) -> None:
        self.path = path
        self.name = str(path)
        self._timeout = timeout
        self._idle: list[tuple[int, sqlite3.Connection]] = []  # Each with the inode of the file that it opened.
        _FILES.add(self)

    def get(self, names: Sequence[bytes]) -> list[bytes | None]:
        with self._connection(creates=False) as connection:
            if connection is None:
                return [None] * len(names)
            if len(names) <= _NAMES_PER_QUERY:
                return _select(connection, names)
            with connection:
                connection.execute("BEGIN")
                return _select(connection, names)

    def update(self, change: Callable[[Get], Changes]) -> None:
        with self._writing() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            changes = sorted(change(lambda names: _select(connection, names)).items())
            deleted = [(name,) for name, value in changes if value is None]
            connection.executemany("DELETE FROM sparkfeat WHERE name = ?", deleted)
            connection.executemany(
                "INSERT INTO sparkfeat VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value",
                [(name, value) for name, value in changes if value is not None],
            )

    def names(self, prefix: bytes) -> Iterator[list[bytes]]:
        query = "SELECT name FROM sparkfeat WHERE name >= ? AND name < ? ORDER BY name LIMIT ?"
        start, stop = prefix, prefix[:-1] + bytes([prefix[-1] + 1])
        while True:
            with self._connection(creates=False) as connection:
                found = connection.execute(query, (start, stop, _NAMES_PER_PAGE)) if connection else []
                page = [name for (name,) in found]
            if not page:
                return
            yield page
            start = page[-1] + b"\0"

    def clear(self) -> None:
        with self._writing() as connection:
            connection.execute("DELETE FROM sparkfeat")
        self.shrink()

    def shrink(self) -> None:
        with self._writing() as connection:
            connection.executescript("PRAGMA incremental_vacuum")
            connection.execute(f"PRAGMA busy_timeout = {int(self._timeout * 1000)}")
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop()[1].close()

    __del__ = close_idle

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._connection(creates=True) as connection:
            assert connection is not None
            connection.execute(f"PRAGMA busy_timeout = {_TURN_SECONDS * 1000}")
            try:
                yield connection
            finally:
                connection.execute(f"PRAGMA busy_timeout = {int(self._timeout * 1000)}")

    @contextlib.contextmanager
    def _connection(self, creates: bool) -> Iterator[sqlite3.Connection | None]:
        """Lends one that no other thread is using, or None if there is no store yet."""
        with self._errors():
            if creates and not self.path.exists():
                self._create()
            try:
                inode = self.path.stat().st_ino
            except FileNotFoundError:
                inode = None
            connection = None if inode is None else self._idle_for(inode) or self._open(creates)
            try:
                yield connection
            finally:
                if connection and inode is not None:
                    self._idle.append((inode, connection))

    def _idle_for(self, inode: int) -> sqlite3.Connection | None:
        with contextlib.suppress(IndexError):
            while True:
                opened, connection = self._idle.pop()
                if opened == inode:
                    return connection
                connection.close()  # The file has been replaced.
        return None

    def _open(self, creates: bool) -> sqlite3.Connection | None:
        uri = f"{self.path.as_uri()}?mode=rw"
        connection = sqlite3.connect(uri, self._timeout, isolation_level=None, check_same_thread=False, uri=True)
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(connection.close)
            tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            if "sparkfeat" not in tables:
                if tables:
                    raise SparkfeatError(
                        f"{self.path} is another program's database. Give the store a file of its own."
                    )
                if not creates:
                    return None
                _set_up(connection)
            unless_kept.pop_all()
        return connection

    def _create(self) -> None:
        """The file appears whole, because SQLite does not wait for a rival that is changing its journal mode."""
        import fcntl  # Windows has none, and must still import sparkfeat.

        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex}")
        with contextlib.ExitStack() as stack:
            folder = os.open(self.path.parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # A fork may have copied the descriptor.
            if self.path.exists():
                return
            for suffix in ("-wal", "-shm"):  # SQLite would apply the log of a deleted store to the new one.
                Path(f"{self.path}{suffix}").unlink(missing_ok=True)
            stack.callback(draft.unlink, missing_ok=True)
            with contextlib.closing(sqlite3.connect(draft, isolation_level=None)) as connection:
                _set_up(connection)
            draft.rename(self.path)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(
                f"Cannot use the event store {self.path}: {error}. It must be a SQLite file that sparkfeat wrote, "
                "in a folder on a local disk that this process may write to."
            ) from None


def _close_files() -> None:
    """A child does not inherit SQLite's locks, but would believe that it has them, and go on with a deleted log."""
    for file in list(_FILES):
        file.close_idle()


_FILES: weakref.WeakSet[Sqlite] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_files)


def _set_up(connection: sqlite3.Connection) -> None:
    connection.executescript("""
        PRAGMA auto_vacuum = INCREMENTAL;
        PRAGMA journal_mode = WAL;
        CREATE TABLE IF NOT EXISTS sparkfeat (name BLOB PRIMARY KEY, value BLOB NOT NULL);
    """)


def _select(connection: sqlite3.Connection, names: Sequence[bytes]) -> list[bytes | None]:
    found: dict[bytes, bytes] = {}
    for start in range(0, len(names), _NAMES_PER_QUERY):
        some = names[start : start + _NAMES_PER_QUERY]
        marks = ",".join("?" * len(some))
        found.update(connection.execute(f"SELECT name, value FROM sparkfeat WHERE name IN ({marks})", some))
    return list(map(found.get, names))


class Redis(Database):
    """One hash. Redis loses or evicts a hash only as a whole, so no key's events can go missing on their own.

    A writer's transaction fails if the hash has changed since its first read. That alone keeps the data right. Writers
    also take turns by a lease, so that a long transaction is not undone again and again by short ones.
    """

    def __init__(self, url: str, timeout: float) -> None:
        require_extra("redis", "redis")
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        self._redis = redis
        try:
            parts = urlsplit(url)
            options = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": Retry(NoBackoff(), 0)}
            self._client: Any = redis.Redis.from_url(
                url.partition("#")[0], max_connections=_MOST_CONNECTIONS, **options
            )
            pool = self._client.connection_pool
            pool.connection_kwargs["decode_responses"] = False
            pool.connection_class(**pool.connection_kwargs)  # It refuses an unknown option, and does not connect.
            # redis-py takes a path that is no number for database 0.
            has_database = parts.scheme == "unix" or re.fullmatch(r"/?\d*/?", parts.path)
            is_malformed = not has_database or "@" in parts.path + parts.query + parts.fragment
        except (ValueError, TypeError, redis.RedisError):
            is_malformed = True
        if is_malformed:  # Any part of the URL may then be some of the password.
            raise SparkfeatError(
                "The store's URL is not of the form redis://USER:PASSWORD@HOST:PORT/DB#NAME, where DB is a number. "
                "In a password, write characters such as / and # as %2F and %23."
            )
        fragment = f"#{parts.fragment}" if parts.fragment else ""
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}{fragment}"
        self._hash = f"sparkfeat:{parts.fragment or 'events'}"
        self._lease = f"sparkfeat-writer:{parts.fragment or 'events'}"

    def get(self, names: Sequence[bytes]) -> list[bytes | None]:
        with self._errors():
            return self._client.hmget(self._hash, names)

    def update(self, change: Callable[[Get], Changes]) -> None:
        with self._errors():
            for attempt in range(_ATTEMPTS):  # A transaction that outlasted its lease gets a longer one.
                with self._turn(_LEASE_MILLISECONDS << attempt):
                    if self._try(change):
                        return
        raise self._busy()

    def _try(self, change: Callable[[Get], Changes]) -> bool:
        """False if another writer came between."""
        with self._client.pipeline() as transaction:
            transaction.watch(self._hash)
            try:
                changes = change(lambda names: transaction.hmget(self._hash, names) if names else [])
            except (SparkfeatError, IndexError):  # What it read may have been of different moments.
                if self._commit(transaction, {}):
                    raise
                return False
            return self._commit(transaction, changes)

    def _commit(self, transaction: Any, changes: Changes) -> bool:
        transaction.multi()
        # The write goes first: a server that is out of memory then refuses the whole transaction.
        if written := {name: value for name, value in changes.items() if value is not None}:
            transaction.hset(self._hash, mapping=written)
        if deleted := [name for name, value in changes.items() if value is None]:
            transaction.hdel(self._hash, *deleted)
        transaction.exists(self._hash)  # redis-py sends no empty transaction.
        try:
            transaction.execute()
        except self._redis.WatchError as error:
            if self._is_broken(error):
                raise
            return False
        return True

    def _is_broken(self, error: BaseException) -> bool:
        """redis-py turns a connection that is lost in a transaction into the error of a conflict."""
        is_conflict = isinstance(error, self._redis.WatchError)
        cause = error.__context__ if is_conflict else error
        return isinstance(cause, self._redis.ConnectionError | self._redis.TimeoutError)

    @contextlib.contextmanager
    def _turn(self, milliseconds: int) -> Iterator[None]:
        token, deadline = uuid.uuid4().hex.encode(), time.monotonic() + _TURN_SECONDS
        while not self._client.set(self._lease, token, nx=True, px=milliseconds):
            if time.monotonic() > deadline:
                raise self._busy()
            time.sleep(0.002)
        is_broken = False
        try:
            yield
        except self._redis.RedisError as error:
            is_broken = self._is_broken(error)
            raise
        finally:
            with contextlib.suppress(self._redis.RedisError):  # The lease ends by itself too.
                if not is_broken and self._client.get(self._lease) == token:
                    self._client.delete(self._lease)

    def _busy(self) -> StoreError:
        return StoreError(f"Other writers have kept the event store {self.name} busy for too long. Try again.")

    def names(self, prefix: bytes) -> Iterator[list[bytes]]:
        cursor = None
        while cursor != 0:
            with self._errors():
                cursor, page = self._client.hscan(self._hash, cursor or 0, prefix + b"*", _NAMES_PER_PAGE)
            if page:
                yield list(page)

    def clear(self) -> None:
        with self._errors():
            self._client.unlink(self._hash)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (self._redis.RedisError, OSError) as error:
            cause = error.__context__ if self._is_broken(error) and isinstance(error, self._redis.WatchError) else error
            # An error may quote its command, with the events or the password.
            reason = str(cause).rpartition("caused error: ")[2].partition(", with args")[0].rstrip(".")
            error.args, error.__cause__, error.__context__ = (reason,), None, None
            way_out = "Check that Redis is running there, and the URL's password."
            if "maxmemory" in reason:
                way_out = "Raise its maxmemory, and then trim the store."
            raise StoreError(f"The event store {self.name} is unreachable, or refuses: {reason}. {way_out}") from None
