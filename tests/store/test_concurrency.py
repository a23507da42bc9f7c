"""Readers and writers at once, in threads and in processes, some of which are killed."""

import contextlib
import functools
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import sparkfeat as sf
from sparkfeat.errors import StoreError
from sparkfeat.store import databases, writing
from tests.redis_server import RedisServer
from tests.store.checks import ROWS, expected, filled, orders, spending

STEP = 7  # Orders in each `add`.
after = functools.cache(lambda adds: expected(STEP * adds))


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(writing, "_SHORT_TAIL", 2)


def add(store, number):
    store.add("orders", orders(STEP * number, STEP * (number + 1)))


def adds_behind(answer):
    """How many adds an answer is of. It must be exactly that of so many, in every column."""
    adds, rest = divmod(answer[0]["shop_count_all"] + answer[1]["shop_count_all"], STEP)
    assert not rest
    assert answer == after(adds)
    return adds


@pytest.mark.parametrize("read", range(1, 6))
def test_a_request_is_of_one_moment_whichever_of_its_reads_a_write_follows(read, store_location, monkeypatch):
    writer, reader = filled(store_location, 9 * STEP), sf.EventStore(spending(), store_location)
    get, reads = reader._client.database.get, []

    def get_and_then_write(names):
        found = get(names)
        reads.append(names)
        if len(reads) in (read, read + 2):
            add(writer, 9 + (len(reads) > read))
        return found

    monkeypatch.setattr(reader._client.database, "get", get_and_then_write)
    assert adds_behind(reader.join(ROWS).to_pylist()) >= 9


def test_writers_that_begin_a_store_at_once_lose_nothing(store_location):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda number: add(sf.EventStore(spending(), store_location), number), range(12)))
    assert sf.EventStore(spending(), store_location).join(ROWS).to_pylist() == after(12)


@pytest.mark.parametrize("is_confused", [False, True])
def test_a_transaction_that_outlasts_its_lease_starts_again(is_confused, redis_server, monkeypatch):
    monkeypatch.setattr(databases, "_LEASE_MILLISECONDS", 1)
    slow, quick = (databases.open_database(f"{redis_server.url}#lease{is_confused}", 3) for _ in range(2))

    def append(get):
        [value] = get([b"name"])
        if value is None:
            quick.update(lambda _: {b"name": b"quick"})
            if is_confused:
                raise sf.SparkfeatError("A block is missing.")
        return {b"name": (value or b"") + b" slow"}

    slow.update(append)
    assert slow.get([b"name"]) == [b"quick slow"]


FORKING = """
import os, sys
from tests.store.checks import *
store = filled(sys.argv[1], 5)
parent_has_ended, _held_by_parent = os.pipe()
child_has_read, _held_by_child = os.pipe()
if os.fork():
    os.close(_held_by_child)
    os.read(child_has_read, 1)
    sys.exit()
os.close(_held_by_parent)
assert store.join(ROWS).to_pylist() == expected(5)
os.close(_held_by_child)
os.read(parent_has_ended, 1)
print(flush=True)
input()
print(store.join(ROWS).to_pylist() == expected(9), flush=True)
os._exit(0)
"""


def python(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, **pipes, text=True, cwd=Path(__file__).parents[2])


@pytest.mark.slow
def test_a_fork_sees_new_events_after_its_parent_has_ended(store_location):
    with python(FORKING, store_location) as process:
        process.stdout.readline()
        filled(store_location, 9)
        assert process.communicate("\n", timeout=60)[0] == "True\n"


# For each line, it forks a writer that adds from that number on and is killed so many seconds after its second.
KILLING = f"""
import itertools, os, sys, time
from sparkfeat.store import databases, writing
from tests.store.checks import *
writing._SHORT_TAIL, databases._LEASE_MILLISECONDS = 2, 100
store = filled(sys.argv[1], {STEP})
print(flush=True)
for line in sys.stdin:
    first, seconds = line.split()
    is_under_way, say_so = os.pipe()
    if not (writer := os.fork()):
        for number in itertools.count(int(first)):
            store.add("orders", orders({STEP} * number, {STEP} * (number + 1)))
            if number == int(first) + 1:
                os.close(say_so)
    os.close(say_so)
    os.read(is_under_way, 1)
    time.sleep(float(seconds))
    os.kill(writer, 9)
    print(os.waitstatus_to_exitcode(os.waitpid(writer, 0)[1]), flush=True)
"""


@contextlib.contextmanager
def in_threads(*steps):
    """Repeats each step meanwhile, and then raises what it raised."""
    has_ended = threading.Event()

    def repeat(step):
        while not has_ended.is_set():
            step()

    with ThreadPoolExecutor(len(steps)) as pool:
        running = [pool.submit(repeat, step) for step in steps]
        try:
            yield running
        finally:
            has_ended.set()
            for future in running:
                future.result()


@pytest.mark.slow
def test_a_killed_writer_leaves_whole_events_and_readers_go_on(store_location):
    store, choose, adds, seen = sf.EventStore(spending(), store_location, timeout=60), random.Random(0), 1, []
    with python(KILLING, store_location) as killer:
        killer.stdout.readline()
        with in_threads(lambda: seen.append(adds_behind(store.join(ROWS).to_pylist()))):
            for _ in range(10):
                print(adds - 1, choose.uniform(0, 0.1), file=killer.stdin, flush=True)  # The last comes again.
                assert killer.stdout.readline() == "-9\n"
                adds = adds_behind(store.join(ROWS).to_pylist())
    assert seen == sorted(seen)
    assert adds > 10
    assert len(set(seen)) > 1
    store.add("orders", orders(0, STEP * (adds + 2)))
    assert store.join(ROWS).to_pylist() == after(adds + 2)


class Load:
    """A writer that repeats an add until it is acknowledged, and readers who check every answer."""

    def __init__(self, location):
        self.writer, self.shared = filled(location, STEP, timeout=60), sf.EventStore(spending(), location, timeout=60)
        self.acknowledged, self.answers, self.errors = 1, [], []

    def write(self):
        with self.noting_errors():
            add(self.writer, self.acknowledged)
            self.acknowledged += 1
            if self.acknowledged % 5 == 0:
                self.writer.trim(self.acknowledged % 500)

    def read(self, store):
        with self.noting_errors():
            earliest = self.acknowledged
            answer = store.join(ROWS).to_pylist()
            self.answers.append((earliest, answer, self.acknowledged + 1))

    @contextlib.contextmanager
    def noting_errors(self):
        try:
            yield
        except StoreError as error:
            self.errors.append(error)
            time.sleep(0.01)

    def run(self, interruption):
        readers = [functools.partial(self.read, store) for store in [self.shared, self.shared, self.writer]]
        with in_threads(self.write, *readers) as running:

            def wait_until(condition):
                deadline = time.monotonic() + 120
                while not condition() and not any(future.done() for future in running):
                    assert time.monotonic() < deadline, self.errors[-1:]
                    time.sleep(0.01)

            for round_ in range(4):
                if round_:
                    interruption(wait_until)
                adds, answers = self.acknowledged + 6, len(self.answers) + 20
                wait_until(lambda: self.acknowledged >= adds and len(self.answers) >= answers)  # noqa: B023
        for earliest, answer, latest in self.answers:
            assert earliest <= adds_behind(answer) <= latest


@pytest.mark.slow
def test_no_answer_under_load_is_wrong_or_an_error(store_location):
    load = Load(store_location)
    load.run(interruption=lambda _: None)
    assert load.errors == []


@pytest.mark.slow
def test_no_answer_under_load_is_wrong_though_redis_is_killed_and_restarted(tmp_path, monkeypatch):
    monkeypatch.setattr(databases, "_LEASE_MILLISECONDS", 300)  # A lease outlives a restart.
    with RedisServer(tmp_path, appendonly="yes", appendfsync="always") as server:
        load = Load(server.url)

        def restart(wait_until):
            errors = len(load.errors)
            server.kill()
            wait_until(lambda: len(load.errors) > errors + 4)
            server.start()

        load.run(restart)
    assert len(load.errors) > 12
    assert all("is unreachable" in str(error) for error in load.errors)
