"""Lengths of time as people write them, such as `10m`."""

import re
from typing import Any

from sparkfeat.errors import SparkfeatError

SECOND = 10**6

_UNITS = {"us": 1, "ms": 1000, "s": SECOND, "m": 60 * SECOND, "h": 3600 * SECOND, "d": 86_400 * SECOND}
_UNITS["w"] = 7 * _UNITS["d"]
_LONGEST = 3_650_000 * _UNITS["d"]


def microseconds(what: str, text: Any, least: int = 0) -> int:
    """A day is always 24 hours. `what` names the duration in an error."""
    parts = re.fullmatch(rf"([0-9]{{1,20}})({'|'.join(_UNITS)})", text) if isinstance(text, str) else None
    if parts is None:
        raise SparkfeatError(
            f"{what} must be a whole number and one of the units {', '.join(_UNITS)}, as in '10m', but is {text!r}."
        )
    length = int(parts[1]) * _UNITS[parts[2]]
    if not least <= length <= _LONGEST:
        raise SparkfeatError(f"{what} must be {'above 0 and ' * least}at most 10,000 years, but is {text!r}.")
    return length
