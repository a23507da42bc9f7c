"""deltalake cannot run in a process that was forked from one that had used it, as a notebook's ranks are."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

from sparkfeat.errors import SparkfeatError

Argument = TypeVar("Argument")
Result = TypeVar("Result")

_was_forked = False


def outside_fork(function: Callable[[Argument], Result], argument: Argument) -> Result:
    """Calls a module's function here, or in a new Python if deltalake would fail here."""
    if not _was_forked:
        return function(argument)
    command = [sys.executable, "-c", f"import {__name__} as forks; forks.answer()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    request = pickle.dumps((function, argument))
    done = subprocess.run(command, input=request, stdout=subprocess.PIPE, env=environment, check=True)
    result = pickle.loads(done.stdout)
    if isinstance(result, SparkfeatError):
        raise result
    return result


def answer() -> None:
    """What the new Python runs."""
    function, argument = pickle.load(sys.stdin.buffer)
    try:
        result = function(argument)
    except SparkfeatError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)


def _note_fork() -> None:
    global _was_forked
    _was_forked = "deltalake" in sys.modules


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_note_fork)
