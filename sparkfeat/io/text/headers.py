"""Tells a header from the first row of a file that has none, and lays out later files as those of the fit."""

import re
from collections.abc import Collection
from dataclasses import replace

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.paths import Location
from sparkfeat.io.text.dialect import Dialect, find_dialect
from sparkfeat.io.text.options import TextOptions

_VALUE = re.compile(r"[-+]?\d[\d.,:/ T-]*")  # A number, a date or a time.


def named_columns(dialect: Dialect, wanted: Collection[str], sql: str = "") -> list[str]:
    """The names in the header that a feature or the query uses."""

    def is_in_query(name: str) -> bool:
        pattern = f"`{re.escape(name)}`" if _VALUE.fullmatch(name) else rf"(?<![\w']){re.escape(name)}(?![\w'])"
        return bool(sql and re.search(pattern, sql, re.IGNORECASE))

    return [name for name in dialect.names if name in wanted or is_in_query(name)]


def header_is_data(dialect: Dialect, wanted: Collection[str], sql: str = "") -> bool:
    """Whether the row that was taken for the header looks like one of values."""
    if not dialect.above:
        return False
    named = named_columns(dialect, wanted, sql)
    values = [cell for cell in dialect.above[-1] if _VALUE.fullmatch(cell)]
    if not named:
        return bool(values or dialect.recurring)
    words = [name for name in dialect.names if not _VALUE.fullmatch(name)]
    if any(name in named and name not in dialect.recurring for name in words):
        return False
    if words and not dialect.recurring:  # Names that are numbers stand beside others, as in `country,2019,2024`.
        return False
    return bool(values) and not (set(values) <= set(named) or _count_up(values))


def find_later_dialect(
    path: Location, wanted: Collection[str], options: TextOptions, fitted: TextOptions, sql: str
) -> Dialect | None:
    """As `find_dialect`. The fit's options fill in only for a file that shows no header without them."""
    layout = {name: getattr(options, name) or getattr(fitted, name) for name in ("sep", "escape", "columns")}
    encoded = replace(options, encoding=options.encoding or fitted.encoding)
    attempts: list[TextOptions] = []
    for attempt in (options, replace(options, **layout), encoded, replace(encoded, **layout)):
        if attempt not in attempts:
            attempts.append(attempt)
    dialects, errors = [], []
    for attempt in attempts:
        try:
            dialect = find_dialect(path, wanted, attempt)
        except SparkfeatError as error:
            errors.append(error)
            continue
        if dialect is None or attempt.columns is not None:
            return dialect
        if named_columns(dialect, wanted, sql) and not header_is_data(dialect, wanted, sql):
            return dialect
        dialects.append(dialect)
    if not dialects:
        raise errors[-1]
    return dialects[0]


def _count_up(cells: list[str]) -> bool:
    """Years are names, and so are the 0, 1, 2 that pandas gives to columns that have none."""
    if not all(cell.isdigit() for cell in cells):
        return False
    numbers = list(map(int, cells))
    return len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
