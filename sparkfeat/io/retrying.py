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

_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_OF_A_MOUNT = (errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ESTALE, errno.ENOTCONN)


def may_pass(error: BaseException, path: object) -> bool:
    """pyarrow gives a store's failures no errno, so there all but the lasting ones count."""
    if not isinstance(error, OSError) or isinstance(error, _LASTING):
        return False
    return not isinstance(path, Path) or error.errno in _OF_A_MOUNT or isinstance(error, ConnectionError | TimeoutError)


def retried(action: Callable[[], T], path: object, verb: str = "read") -> T:
    for attempt in itertools.count():
        try:
            return action()
        except OSError as error:
            _wait_or_raise(error, path, verb, attempt)
    raise AssertionError("The last attempt raises.")


def resumed(start: Callable[[], Iterator[T]], path: object) -> Generator[T, None, None]:
    """The items of `start()`, each once. After a failure it starts again, and passes over those that it gave."""
    given = attempt = 0
    while True:
        try:
            items = itertools.islice(start(), given, None)
            while ready := list(itertools.islice(items, 1)):
                given, attempt = given + 1, 0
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
