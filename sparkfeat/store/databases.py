"""SQLite and Redis, each as a map from names to bytes that is read and changed atomically. That is all a store needs.

Names and values are always bound as parameters, so no key of a user's is ever read as SQL or as a pattern.
"""

import contextlib
import os
import re
import sqlite3
import threading
import time
import uuid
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
    scheme = re.match(r"([a-zA-Z][a-zA-Z0-9+.-]+)://", location) if isinstance(location, str) else None
    if scheme and scheme[1].lower() in _REDIS_SCHEMES:
        return Redis(str(location), timeout)
    # The rest of a URL is not shown, since it may hold a password.
    if scheme and scheme[1] != "file":
        raise SparkfeatError(f"A store is a local file or a redis:// URL, but its location starts with {scheme[0]}.")
    if isinstance(location, str) and not scheme and re.search(r":.*@.*:\d+", location):
        raise SparkfeatError("The store's location looks like a server's address. Start it with redis://.")
    return Sqlite(local_path(location), timeout)


class Sqlite(Database):
    """One table in a file. With a write-ahead log, readers go on while a writer works."""

    def __init__(self, path: Path, timeout: float) -> None:
        self.path = path
        self.name = str(path)
        self._timeout = timeout
        self._local = threading.local()

    def get(self, names: Sequence[bytes]) -> list[bytes | None]:
        with self._errors():
            connection = self._connection(creates=False)
            if connection is None:
                return [None] * len(names)
            if len(names) <= _NAMES_PER_QUERY:
                return _select(connection, names)
            with connection:
                connection.execute("BEGIN")
                return _select(connection, names)

    def update(self, change: Callable[[Get], Changes]) -> None:
        with self._errors(), self._writing() as connection, connection:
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
            with self._errors():
                connection = self._connection(creates=False)
                page = (
                    [name for (name,) in connection.execute(query, (start, stop, _NAMES_PER_PAGE))]
                    if connection
                    else []
                )
            if not page:
                return
            yield page
            start = page[-1] + b"\0"

    def clear(self) -> None:
        with self._errors(), self._writing() as connection:
            connection.execute("DELETE FROM sparkfeat")
        self.shrink()

    def shrink(self) -> None:
        with self._errors(), self._writing() as connection:
            connection.executescript("PRAGMA incremental_vacuum")
            connection.execute(f"PRAGMA busy_timeout = {int(self._timeout * 1000)}")
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        connection = self._connection(creates=True)
        assert connection is not None
        connection.execute(f"PRAGMA busy_timeout = {_TURN_SECONDS * 1000}")
        try:
            yield connection
        finally:
            connection.execute(f"PRAGMA busy_timeout = {int(self._timeout * 1000)}")

    def _connection(self, creates: bool) -> sqlite3.Connection | None:
        """This thread's own, or None if there is no store yet. A fork or a replaced file needs a new one."""
        if not self.path.exists():
            if not creates:
                return None
            self._create()
        owner = (os.getpid(), self.path.stat().st_ino)
        if getattr(self._local, "owner", None) != owner:
            connection = sqlite3.connect(f"{self.path.as_uri()}?mode=rw", self._timeout, isolation_level=None, uri=True)
            tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            if "sparkfeat" not in tables:
                if tables or not creates:
                    connection.close()
                if tables:
                    raise SparkfeatError(
                        f"{self.path} is another program's database. Give the store a file of its own."
                    )
                if not creates:
                    return None
                _set_up(connection)
            self._local.connection, self._local.owner = connection, owner
        return self._local.connection

    def _create(self) -> None:
        """The file appears whole, because SQLite does not wait for a rival that is changing its journal mode."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f".{self.path.name}.{uuid.uuid4().hex}")
        try:
            with contextlib.closing(sqlite3.connect(draft, isolation_level=None)) as connection:
                _set_up(connection)
            with contextlib.suppress(FileExistsError):
                os.link(draft, self.path)
        finally:
            draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(
                f"Cannot use the event store {self.path}: {error}. It must be a SQLite file that sparkfeat wrote, "
                "in a folder on a local disk that this process may write to."
            ) from None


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
            address = parts._replace(fragment="").geturl() if parts.fragment else url
            timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
            self._client: Any = redis.Redis.from_url(address, retry=Retry(NoBackoff(), 0), **timeouts)
            has_loose_password = "@" in parts.path + parts.query + parts.fragment
        except (ValueError, TypeError):
            has_loose_password = True
        if has_loose_password:  # Any part of the URL may then be some of it.
            raise SparkfeatError(
                "The store's URL is not of the form redis://USER:PASSWORD@HOST:PORT/DB#NAME. "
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
        with self._errors(), self._turn():
            while not self._try(change):
                pass

    def _try(self, change: Callable[[Get], Changes]) -> bool:
        with self._client.pipeline() as transaction:
            transaction.watch(self._hash)
            changes = change(lambda names: transaction.hmget(self._hash, names) if names else [])
            transaction.multi()
            # The write goes first: a server that is out of memory then refuses the whole transaction.
            if written := {name: value for name, value in changes.items() if value is not None}:
                transaction.hset(self._hash, mapping=written)
            if deleted := [name for name, value in changes.items() if value is None]:
                transaction.hdel(self._hash, *deleted)
            try:
                transaction.execute()
            except self._redis.WatchError:
                return False
        return True

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        token, deadline = uuid.uuid4().hex.encode(), time.monotonic() + _TURN_SECONDS
        while not self._client.set(self._lease, token, nx=True, px=_LEASE_MILLISECONDS):
            if time.monotonic() > deadline:
                raise StoreError(f"Other writers have kept the event store {self.name} busy for too long. Try again.")
            time.sleep(0.002)
        try:
            yield
        finally:
            with contextlib.suppress(self._redis.RedisError):  # The lease ends by itself too.
                if self._client.get(self._lease) == token:
                    self._client.delete(self._lease)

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
            raise StoreError(
                f"The event store {self.name} is unreachable, or refuses: {str(error).rstrip('.')}. "
                "Check that Redis is running there, and the URL's password."
            ) from None
