"""A real Redis for the tests, on a free port of 127.0.0.1."""

import shutil
import socket
import subprocess
import time

import pytest
import redis

MISSING = "The tests of the event store need Redis. Run `apt-get install redis-server`, or `brew install redis`."


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class RedisServer:
    """By default it keeps nothing on disk. `options` are those of redis-server, as in `appendonly="yes"`."""

    def __init__(self, folder, password=None, **options):
        self.port = free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"
        self.client = redis.Redis("127.0.0.1", self.port, password=password, retry=None)
        options = {"bind": "127.0.0.1", "port": self.port, "dir": folder, "save": ""} | options
        options |= {"requirepass": password} if password else {}
        self._command = ["redis-server", *(str(part) for name in options for part in (f"--{name}", options[name]))]

    def start(self):
        if not shutil.which("redis-server"):
            pytest.fail(MISSING, pytrace=False)
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 30
        while True:
            try:
                self.client.ping()
                return self
            except redis.RedisError:
                assert self.process.poll() is None, "redis-server has ended"
                assert time.monotonic() < deadline, "redis-server does not answer"
                time.sleep(0.02)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.start()

    __enter__ = start

    def __exit__(self, *_):
        self.kill()
