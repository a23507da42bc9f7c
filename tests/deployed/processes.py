"""Starts real servers and commands on the loopback interface, and ends them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pyspark

SPARK_HOME = Path(pyspark.__file__).parent


def environment(**more):
    """Without what ties a process to the tests' own Spark session."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PYSPARK_GATEWAY")}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    given = kept | {"SPARK_HOME": SPARK_HOME, "PATH": path} | more
    return {name: str(value) for name, value in given.items() if value is not None}


def run(*command, cwd=None, **more):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=environment(**more), timeout=900
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout + done.stderr


@contextlib.contextmanager
def serving(command, log, port, **more):
    """In a process group of its own, so that its children end with it."""
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=output,
            stderr=output,
            cwd=log.parent,
            env=environment(**more),
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 180
        while not _listens(port):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
