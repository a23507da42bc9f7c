"""Starts real servers and commands on the loopback interface, and ends them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import sysconfig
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


def python_without_checkout(folder):
    """With -S, Python finds the installed packages but not the link to this checkout."""
    python = folder / "python"
    packages = sysconfig.get_path("purelib")
    python.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{packages}" exec {sys.executable} -S "$@"\n')
    python.chmod(0o755)
    attempt = subprocess.run(
        [python, "-c", "import sparkfeat"], cwd=folder, env=environment(PYTHONPATH=None), capture_output=True
    )
    assert attempt.returncode
    return python


@contextlib.contextmanager
def started(command, log, **more):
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
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(is_ready, process, log):
    deadline = time.monotonic() + 600
    while not is_ready():
        assert process.poll() is None, log.read_text()[-6000:]
        assert time.monotonic() < deadline, log.read_text()[-6000:]
        time.sleep(0.1)


@contextlib.contextmanager
def serving(command, log, port, **more):
    with started(command, log, **more) as process:
        wait_until(lambda: _listens(port), process, log)
        yield


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
