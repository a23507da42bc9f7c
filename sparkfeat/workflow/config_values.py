"""Fills `${name}` in a configuration with the values of `--set`.

The file is parsed first, and only its scalars are filled. So no value can add a key or end a string.

    With --set day=2026-01-08     gives
    ${day}                        2026-01-08
    ${day-7d}                     2026-01-01
    ${day-7d:%Y%m%d}              20260101
    $${day}                       ${day}

SQL has strings of its own. There a value becomes a literal, or a part of the literal that it stands in.
"""

import contextlib
import datetime
import re
from collections.abc import Iterable, Iterator, Mapping

from sparkfeat.errors import SparkfeatError, suggest
from sparkfeat.events.durations import microseconds

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_OFFSET = re.compile(r" *([-+]) *(\w+)")
_EXPRESSION = re.compile(rf"(?P<name>{_NAME})(?P<offsets>(?:{_OFFSET.pattern})*)(?::(?P<format>.+))?")
_PLACEHOLDER = re.compile(r"\$\$\{|\$\{(?P<expression>[^{}]*)\}|\$\{")

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_WORD = re.compile(r"\w*", re.ASCII)
_HARMLESS = re.compile(r"(?!.*--)[\w.:+-]*", re.ASCII)  # It ends no string and starts no comment, in any SQL.
_OTHER_SQL = ("query", "dbtable", "preparequery", "sessioninitstatement")  # Options that JDBC hands to a database.
_SQL_OPENING = re.compile(r"""(?<!\w)[rR]['"]|['"`]|--|/\*""")
_HOLE = "\0"  # It stands for a placeholder while SQL is scanned.


class Values:
    """The values of `--set`, by name. It notes which of them the file uses."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        self._used: set[str] = set()

    def fill(self, text: str, key: str) -> str:
        """The scalar of this key, with its placeholders filled."""
        if key == "sql":
            return self._fill_sql(text)
        if key.lower() in _OTHER_SQL:
            return _PLACEHOLDER.sub(lambda found: _harmless(self._value(found), found, key), text)
        return _PLACEHOLDER.sub(self._value, text)

    def require_all_used(self) -> None:
        for name in self._given:
            if name not in self._used:
                hint = suggest(name, sorted(self._used)) if self._used else "Leave it out."
                raise SparkfeatError(f"--set gives {name!r}, but the file has no ${{{name}}}. {hint}")

    def _value(self, placeholder: re.Match[str]) -> str:
        if placeholder[0] == "$${":
            return "${"
        parts = _EXPRESSION.fullmatch((placeholder["expression"] or "").strip())
        if parts is None or "%" not in (parts["format"] or "%"):
            raise SparkfeatError(
                f"{placeholder[0]} is not like ${{day}}, ${{day-7d}} or ${{day-7d:%Y%m%d}}. "
                "For the characters themselves, write $${."
            )
        name = parts["name"]
        if name not in self._given:
            unused = [other for other in self._given if other not in self._used]
            given = f", which gives only {', '.join(self._given)}" if unused else ""
            raise SparkfeatError(f"{placeholder[0]} has no value in --set{given}. Add --set {name}=VALUE.")
        self._used.add(name)
        if not (parts["offsets"] or parts["format"]):
            return self._given[name]
        return _moved(self._given[name], parts["offsets"], parts["format"], placeholder[0])

    def _fill_sql(self, sql: str) -> str:
        scanned = _PLACEHOLDER.sub(lambda found: _HOLE * len(found[0]), sql)
        spans = list(_quoted_spans(scanned))

        def in_sql(found: re.Match[str]) -> str:
            value = self._value(found)
            opening = next((opening for opening, start, stop in spans if start < found.start() < stop), None)
            before, after = scanned[: found.start()], scanned[found.end() :]
            if opening in ("'", '"'):
                if (len(before) - len(before.rstrip("\\"))) % 2:
                    raise SparkfeatError(f"In sql, {found[0]} follows a backslash. Double that, or take it out.")
                return _escaped(value)
            if found[0] == "$${":
                return value
            if opening is not None:
                return _harmless(value, found, "a comment, a raw string or a quoted name")
            if re.search(r"\w\Z", before) or re.match(r"\w", after):
                if not _WORD.fullmatch(value):
                    raise SparkfeatError(
                        f"In sql, {found[0]} is part of a name, but is {value!r}. Give only letters, digits and _."
                    )
                return value
            return f" {value} " if _NUMBER.fullmatch(value) else f" '{_escaped(value)}' "

        return _PLACEHOLDER.sub(in_sql, sql)


def parse_settings(settings: Iterable[str]) -> dict[str, str]:
    """The values that the arguments of `--set` give."""
    values: dict[str, str] = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        if not (re.fullmatch(_NAME, name) and value):  # A scheduler's unset variable is empty.
            raise SparkfeatError(f"--set needs a name and a value, as in day=2026-01-31, but got {setting!r}.")
        if values.setdefault(name, value) != value:
            raise SparkfeatError(f"--set gives {name!r} twice: {values[name]!r} and {value!r}. Give one.")
    return values


def literal(text: str) -> str:
    """What to write in a configuration for this text."""
    return text.replace("${", "$${")


def _moved(text: str, offsets: str, format_: str | None, placeholder: str) -> str:
    """With no format, a date keeps its form, unless it is moved by a part of a day."""
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise SparkfeatError(
            f"{placeholder} needs a date or a time, such as 2026-01-31, 20260131 or 2026-01-31T06:00Z, "
            f"but got {text!r}."
        ) from None
    try:
        for sign, duration in _OFFSET.findall(offsets):
            length = datetime.timedelta(microseconds=microseconds(f"The offset in {placeholder}", duration))
            moment += length if sign == "+" else -length
    except OverflowError:
        raise SparkfeatError(f"{placeholder} is outside the years 1 to 9999. Give a shorter offset.") from None
    if format_:
        return moment.strftime(format_)
    with contextlib.suppress(ValueError):
        datetime.date.fromisoformat(text)
        if moment.time() == datetime.time():
            return moment.date().isoformat().replace("-", "" if text.isdigit() else "-")
    return moment.isoformat()


def _escaped(value: str) -> str:
    """For a string of Spark SQL. Spark fills `${...}` itself, even in a string, but before it reads the escapes."""
    return re.sub(r"""['"\\${}\x00-\x1f]""", lambda found: f"\\u{ord(found[0]):04x}", value)


def _harmless(value: str, placeholder: re.Match[str], where: str) -> str:
    if placeholder[0] != "$${" and not _HARMLESS.fullmatch(value):
        raise SparkfeatError(
            f"{placeholder[0]} stands in {where}, where a value cannot be escaped, and is {value!r}. "
            "Give only letters, digits and any of _ . : + -, or move it to a plain string under sql."
        )
    return value


def _quoted_spans(sql: str) -> Iterator[tuple[str, int, int]]:
    """The opening characters, the start and the stop of each string, quoted name and comment."""
    stop = 0
    while opening := _SQL_OPENING.search(sql, stop):
        stop = _end_of(opening[0], sql, opening.end())
        yield opening[0], opening.start(), stop


def _end_of(opening: str, sql: str, start: int) -> int:
    if opening == "/*":  # These comments nest.
        depth = 1
        for mark in re.compile(r"/\*|\*/").finditer(sql, start):
            depth += 1 if mark[0] == "/*" else -1
            if not depth:
                return mark.end()
        return len(sql)
    if opening == "--":
        rest = r"(\\\n|[^\r\n])*"
    elif opening in ("'", '"'):
        rest = rf"(\\.|[^\\{opening}])*{opening}"
    else:
        rest = f"[^{opening[-1]}]*{opening[-1]}"
    found = re.compile(rest, re.DOTALL).match(sql, start)
    return found.end() if found else len(sql)
