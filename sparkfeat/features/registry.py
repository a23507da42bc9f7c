"""The registry through which stored features find their kind."""

import importlib.metadata
from typing import Any

from sparkfeat.errors import SparkfeatError, suggest

PLUGIN_GROUP = "sparkfeat.kinds"

KINDS: dict[str, Any] = {}  # The class of each kind.


def register(cls: Any) -> None:
    other = KINDS.get(cls.kind, cls)
    # The same class may come again: from a notebook cell run twice, or with a task to a Spark worker.
    if other.__name__ != cls.__name__:
        raise SparkfeatError(f"The kind {cls.kind!r} belongs to {other.__name__}. Choose another.")
    KINDS[cls.kind] = cls


def class_of(kind: str) -> Any:
    if kind not in KINDS:
        for plugin in importlib.metadata.entry_points(group=PLUGIN_GROUP, name=kind):
            plugin.load()
    if kind not in KINDS:
        raise SparkfeatError(
            f"There is no feature kind {kind!r}. {suggest(kind, KINDS)} "
            "For a kind from another package, import its module first."
        )
    return KINDS[kind]


def is_outside(cls: type) -> bool:
    """Whether a kind comes from another package, a script or a notebook."""
    return not cls.__module__.startswith("sparkfeat.")
