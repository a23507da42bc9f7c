"""Tries a read or a write again when a store fails in a way that may pass."""

import errno
import itertools
import logging
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TypeVar

from sparkfeat.errors import StoreError

logger = logging.getLogger("sparkfeat")

PAUSES = (0.2, 1.0, 3.0)  # In seconds, before each further attempt.

T = TypeVar("T")

_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_TRANSIENT_ERRNOS = (errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ESTALE, errno.ENOTCONN)


def may_pass(error: BaseException, path: object) -> bool:
    """Whether a failure may be transient. pyarrow gives no errno for a store, so there most failures count."""
    if not isinstance(error, OSError) or isinstance(error, _PERMANENT_ERRORS):
        return False
    if not isinstance(path, Path):
        return True
    return error.errno in _TRANSIENT_ERRNOS or isinstance(error, ConnectionError | TimeoutError)


def retried(action: Callable[[], T], path: object, verb: str = "read") -> T:
    """Calls `action`, and again after each transient failure. `path` and `verb` word the last error."""
    for attempt in itertools.count():
        try:
            return action()
        except OSError as error:
            _wait_or_raise(error, path, verb, attempt)
    raise AssertionError("The last attempt raises.")


def resumed(start: Callable[[], Iterator[T]], path: object) -> Generator[T, None, None]:
    """Yields each item of `start()` once. After a transient failure it starts again, and skips those it yielded."""
    yielded = attempt = 0
    while True:
        try:
            items = itertools.islice(start(), yielded, None)
            while ready := list(itertools.islice(items, 1)):
                yielded += 1
                attempt = 0
                yield ready.pop()  # No name holds it while the caller works.
            return
        except OSError as error:
            _wait_or_raise(error, path, "read", attempt)
            attempt += 1


def _wait_or_raise(error: OSError, path: object, verb: str, attempt: int) -> None:
    if not may_pass(error, path):
        raise error
    cause = " ".join(str(error).split()).rstrip(".")
    if attempt == len(PAUSES):
        raise StoreError(
            f"Cannot {verb} {path} in {attempt + 1} attempts: {cause}. Check the store, its keys and its endpoint, "
            "and that the file is whole."
        ) from error
    logger.info("Cannot %s %s (%s). Trying again", verb, path, cause)
    time.sleep(PAUSES[attempt])
