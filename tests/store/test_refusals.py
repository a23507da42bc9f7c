"""A store never answers from nothing: each of these is an error that says what is wrong, and shows no password."""

import contextlib
import json
import logging
import os
import pickle
import signal
import sqlite3
import tempfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.errors import StoreError
from sparkfeat.storage.files import Format
from sparkfeat.store import databases, transactions
from sparkfeat.store.state import FORMAT, STATE
from tests.redis_server import RedisServer, free_port
from tests.store.checks import ORDERS, ROWS, expected, filled, orders, spending

SECRET = "s3cr3t"


def assert_refused(store, message, calls=("join", "add", "trim", "freshness")):
    arguments = {"join": [ROWS], "add": ["orders", orders(56, 57)], "trim": [0], "freshness": []}
    for call in calls:
        with pytest.raises(sf.SparkfeatError, match=message) as caught:
            getattr(store, call)(*arguments[call])
        assert_no_secret(caught.value)
    assert SECRET not in repr(store)


def assert_no_secret(error):
    while error is not None:
        assert SECRET not in f"{error} {error!r}"
        error = error.__cause__ or error.__context__


def put(location, name, value):
    databases.open_database(location, 3).update(lambda get: {name: value(get([name])[0])})


def test_a_store_that_was_never_filled(store_location):
    store = sf.EventStore(spending(), store_location)
    assert_refused(store, "never been given the table 'orders'", ["join", "trim"])
    assert store.freshness() == {"orders": None}


def test_a_reader_makes_no_file(tmp_path):
    store = sf.EventStore(spending(), tmp_path / "misspelt" / "events.db")
    assert_refused(store, "misspelt/events.db has never been given", ["join", "trim"])
    assert list(tmp_path.iterdir()) == []


def test_every_table_must_be_given_if_only_with_no_rows(store_location):
    brand = sf.AsOf(sf.EventTable("shops"), by="shop", columns=["brand"])
    store = sf.EventStore(sf.EventFeatures([*spending().entries, brand], time="at", time_unit="s"), store_location)
    store.add("orders", orders(0, 5))
    assert_refused(store, "never been given the table 'shops'", ["join"])
    store.add("shops", [])
    assert store.join(ROWS)["shops_brand"].to_pylist() == [None] * 3


@pytest.mark.parametrize("frame", [pd.DataFrame([]), pa.table({})], ids=["pandas", "arrow"])
def test_a_frame_of_no_records_is_a_table_with_no_rows(frame, tmp_path):
    store = sf.EventStore(spending(), tmp_path / "events.db")
    store.add("orders", frame)
    assert store.join(ROWS)["user_count_all"].to_pylist() == [0, 0, 0]


def test_a_first_add_that_was_cut_short_counts_only_once_it_is_made_again(store_location, monkeypatch):
    monkeypatch.setattr(transactions, "_TRANSACTION_EVENTS", 10)
    store = sf.EventStore(spending(), store_location)
    clashing = [*orders(0, 30).to_pylist(), orders(29, 30).to_pylist()[0] | {"amount": 0}]
    with pytest.raises(sf.SparkfeatError, match="differ in 'amount'"):
        store.add("orders", clashing)
    store.add("orders", orders(30, 31))  # A live event.
    for no_events in ([], orders(0, 1)[:0]):  # From a poll that found none.
        store.add("orders", no_events)
    assert_refused(store, "its first backfill has not ended", ["join"])
    store.add("orders", orders(0, 30))
    assert store.join(ROWS).to_pylist() == expected(31)


def test_another_declaration_neither_reads_nor_writes(store_location):
    store = filled(store_location)
    other = sf.EventStore(spending(windows=["9s"]), store_location)
    assert_refused(other, r"another declaration: under 'entries' it has .*'all'.*, where this one has .*'9s'")
    with_label = [*spending().entries, sf.Outcome(ORDERS, by="user", horizon="1d")]
    alike = sf.EventStore(sf.EventFeatures(with_label, time="at", time_unit="s", delay="0s"), store_location)
    assert store.join(ROWS).to_pylist() == alike.join(ROWS).to_pylist() == expected(10)


def test_a_newer_format(store_location):
    store = filled(store_location)
    put(store_location, STATE, lambda _: Format(FORMAT.name, FORMAT.version + 1).dump({}))
    assert_refused(store, f"has format version {FORMAT.version + 1}.*Upgrade")


def test_a_damaged_state(store_location):
    store = filled(store_location)
    put(store_location, STATE, lambda content: json.dumps(json.loads(content) | {"writes": 99}).encode())
    assert_refused(store, "is damaged: its content does not match its checksum")


@pytest.mark.parametrize("damage", [lambda value: value[:-1] + b"\2", lambda value: value[:-9], lambda _: b""])
def test_a_damaged_value(damage, store_location):
    store = filled(store_location)
    put(store_location, b"t0:u2", damage)
    assert_refused(store, "is damaged", ["join", "add", "trim"])


def test_a_missing_block(store_location, monkeypatch):
    monkeypatch.setattr("sparkfeat.store.writing._SHORT_TAIL", 2)
    store = sf.EventStore(spending(functions=["distinct"]), store_location)
    store.add("orders", orders(0, 50))
    for names in list(databases.open_database(store_location, 3).names(b"b")):
        for name in names:
            put(store_location, name, lambda _: None)
    assert_refused(store, "is damaged: a block is missing", ["join", "add"])


def test_a_file_that_is_no_store_is_left_as_it_is(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE accounts (name)")
    (tmp_path / "notes.txt").write_text("Some notes. " * 99)
    filled(tmp_path / "whole.db")._client.database.close_idle()
    (tmp_path / "cut.db").write_bytes((tmp_path / "whole.db").read_bytes()[:5000])
    for name, message in [("other.db", "another program's"), ("notes.txt", "not a database"), ("cut.db", "malformed")]:
        before, store = (tmp_path / name).read_bytes(), sf.EventStore(spending(), tmp_path / name)
        assert_refused(store, message)
        with pytest.raises(sf.SparkfeatError, match=message):
            store.clear()
        assert (tmp_path / name).read_bytes() == before
    assert_refused(sf.EventStore(spending(), tmp_path), "Cannot use the event store")


def test_a_folder_that_cannot_be_written():
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as folder:
        store = filled(Path(folder, "events.db"))
        store.join(ROWS)
        store._client.database.close_idle()
        Path(folder).chmod(0o555)
        os.seteuid(user or 65534)  # Nothing is read-only to root.
        try:
            assert_refused(store, "that this process may write to")
            assert_refused(sf.EventStore(spending(), Path(folder, "new.db")), "Permission denied|unable to", ["add"])
        finally:
            os.seteuid(user)


def test_a_deleted_file_is_not_brought_back_by_its_log(tmp_path):
    path = tmp_path / "events.db"
    old = filled(path, 30)  # Its open connection keeps the log there.
    path.unlink()
    assert_refused(old, "has been emptied", ["join"])
    assert_refused(old, "has been emptied", ["add"])
    assert filled(path, 5).join(ROWS).to_pylist() == expected(5)


def test_after_a_clear_readers_go_on_and_earlier_writers_stop(store_location):
    writer, reader = filled(store_location), sf.EventStore(spending(), store_location)
    sent = pickle.loads(pickle.dumps(writer))  # As to an executor.
    reader.join(ROWS)
    sf.EventStore(spending(windows=[1]), store_location).clear()
    assert_refused(reader, "never been given", ["join"])
    filled(store_location, 5)
    assert_refused(writer, "has been emptied", ["add"])
    assert_refused(sent, "has been emptied", ["add"])
    assert reader.join(ROWS).to_pylist() == expected(5)


def test_a_redis_that_is_not_there():
    port = free_port()
    store = sf.EventStore(spending(), f"redis://ann:{SECRET}@127.0.0.1:{port}/0#shop")
    assert_refused(store, f"The event store redis://127.0.0.1:{port}/0#shop is unreachable")


def test_a_redis_that_hangs(tmp_path):
    with RedisServer(tmp_path, SECRET) as server:
        filled(server.url)
        store = sf.EventStore(spending(), server.url, timeout=0.05)
        server.process.send_signal(signal.SIGSTOP)
        assert_refused(store, "is unreachable.*Timeout")


def test_a_redis_that_ends_during_a_transaction(tmp_path):
    with RedisServer(tmp_path, SECRET) as server:
        database = databases.open_database(server.url, 3)
        with pytest.raises(StoreError, match=r"is unreachable.*Connection") as caught:
            database.update(lambda _: server.kill() or {b"name": b"value"})
        assert_no_secret(caught.value)


def test_a_redis_that_comes_back_empty(tmp_path):
    with RedisServer(tmp_path) as server:
        writer, reader = filled(server.url), sf.EventStore(spending(), server.url)
        reader.join(ROWS)
        server.restart()
        for store in (writer, reader):
            assert_refused(store, r"has been emptied.*Call clear\(\)", ["join", "add", "trim"])
        sf.EventStore(spending(), server.url).add("orders", orders(10, 11))  # A writer that has restarted too.
        assert_refused(reader, "has been emptied")
        writer.clear()
        writer.add("orders", orders(0, 11))
        assert reader.join(ROWS).to_pylist() == expected(11)


def test_a_redis_that_comes_back_from_an_older_snapshot(tmp_path):
    with RedisServer(tmp_path) as server:
        writer = filled(server.url)
        server.client.save()
        writer.add("orders", orders(10, 20))
        server.restart()
        assert_refused(writer, "has lost writes")
        assert_refused(sf.EventStore(spending(), server.url), "has lost writes")
        writer.clear()
        writer.add("orders", orders(0, 20))
        assert writer.join(ROWS).to_pylist() == expected(20)


def test_a_redis_that_is_out_of_memory_goes_on_serving(tmp_path):
    with RedisServer(tmp_path) as server:
        store = filled(server.url)
        server.client.config_set("maxmemory", server.client.info()["used_memory"] + 300_000)
        with pytest.raises(StoreError, match="Raise its maxmemory") as caught:
            store.add("orders", orders(10, 30_000))
        assert len(str(caught.value)) < 300
        assert store.join(ROWS).to_pylist() == expected(10)


def test_a_wrong_password_is_shown_nowhere(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    with RedisServer(tmp_path, SECRET) as server:
        assert SECRET not in repr(filled(server.url))
        for url in [server.url.replace(SECRET, f"{SECRET}x"), f"redis://127.0.0.1:{server.port}?password={SECRET}x"]:
            assert_refused(sf.EventStore(spending(), url), "invalid username-password.*the URL's password")
        assert_refused(sf.EventStore(spending(), f"redis://127.0.0.1:{server.port}"), "the URL's password")
    assert SECRET not in caplog.text


def test_a_password_that_the_server_echoes_is_not_shown(tmp_path):
    (tmp_path / "redis.conf").write_text('rename-command AUTH ""\n')
    with RedisServer(tmp_path, include=tmp_path / "redis.conf") as server:
        store = sf.EventStore(spending(), f"redis://:{SECRET}@127.0.0.1:{server.port}?protocol=2")
        assert_refused(store, "unknown command")


@pytest.mark.parametrize(
    "location",
    [
        f"redis://:a/{SECRET}@127.0.0.1:1/0",
        f"redis://:a#{SECRET}@127.0.0.1:1/0",
        f"redis://:{SECRET}",
        f"redis://127.0.0.1:1?pasword={SECRET}",
        f"reddis://:{SECRET}@127.0.0.1",
        f" redis://:{SECRET}@127.0.0.1",
        f":{SECRET}@127.0.0.1",
        Path(f"redis://:{SECRET}@127.0.0.1"),
        "127.0.0.1:1",
        f"127.0.0.1:1,password={SECRET},ssl=True",
        f"redis://127.0.0.1:1/0,password={SECRET}",
        f"redis://:{SECRET}@127.0.0.1:1/shop",
        f"redis://:{SECRET}@127.0.0.1:1".encode(),
        [f"redis://:{SECRET}@127.0.0.1:1"],
        ":memory:",
    ],
    ids=str,
)
def test_a_mistyped_url_is_neither_shown_nor_taken_for_a_file(location):
    with pytest.raises(sf.SparkfeatError, match="redis://") as caught:
        sf.EventStore(spending(), location)
    assert_no_secret(caught.value)
