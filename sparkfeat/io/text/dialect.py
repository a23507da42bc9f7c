"""Works out from the start of a CSV file how it is laid out."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparkfeat.errors import SparkfeatError, listed, suggest
from sparkfeat.io.paths import Location
from sparkfeat.io.text.heads import HEAD_BYTES, read_head
from sparkfeat.io.text.options import TextOptions

_SEPARATORS = (",", ";", "\t", "|", "::")
_STAND_IN = "\ue000"  # For a separator of several characters, which the csv module does not take.
_TITLE_ROWS = 50
_NUMBER = re.compile(r"-?[\d.,]+")

Row = tuple[str, ...]


@dataclass(frozen=True)
class Dialect:
    encoding: str
    sep: str
    escape: str
    line_end: str
    names: Row  # Of the columns.
    width: int  # The cells in a row. Those past `names` come from a trailing separator, and must be empty.
    above: tuple[Row, ...]  # The lines of the title and then the header, without their trailing empty cells.
    recurring: Row = field(default=(), compare=False)  # The names that are also values in their own column.


def find_dialect(path: Location, wanted: Collection[str], options: TextOptions) -> Dialect | None:
    """`wanted` are names that the header may have. None stands for a file with nothing in it."""
    text, encoding, is_whole = read_head(path, options.encoding)
    if not text.strip():
        return None
    declared = re.match(r"sep=(.)\r?\n", text)  # Excel writes this line.
    known = options.sep or (declared and declared[1])
    separators = [known] if known else _SEPARATORS
    folded = set(map(fold, wanted))
    attempts = (_Attempt(text, is_whole, sep, folded, options) for sep in separators)
    best = max(attempts, key=lambda attempt: attempt.score)
    if options.columns is not None:
        names = tuple(options.columns)
        first_row = list(map(fold, stripped(best.rows[0]))) if best.rows else []
        by_folded = {fold(name): name for name in names}
        has_header = first_row == list(map(fold, names))
        # A header may have fewer of the columns, as where the label is absent, or have them in another order.
        if not has_header and 1 < len(first_row) == len(by_folded.keys() & first_row):
            names, has_header = tuple(by_folded[name] for name in first_row), True
        above, body = (best.rows[:1], best.rows[1:]) if has_header else ([], best.rows)
    elif best.rows:
        above, body = best.rows[: best.header + 1], best.rows[best.header + 1 :]
        names = above[-1]
    else:
        raise SparkfeatError(
            f"{path} has no whole line in its first {HEAD_BYTES >> 10} KiB. Check that it is CSV, or set format=."
        )
    body = [row for row in body if any(row)]
    # Empty names at the end of the header are columns only if most rows fill them.
    lengths = sorted(min(len(stripped(row)), len(names)) for row in body) or [0]
    used = max(len(stripped(names)), lengths[(len(lengths) - 1) // 2])
    widths = Counter(len(row) for row in body if len(stripped(row)) <= used <= len(row))
    # One long row that ends in an empty cell may be a shifted row. So the trailing separator must be the rule.
    width = widths.most_common(1)[0][0] if widths else used
    for row in above[:-1]:
        if len(stripped(row)) == used > 1 and any(map(_NUMBER.fullmatch, row)):
            raise SparkfeatError(f"{path} has a row of values above its header: {best.sep.join(row)!r}. Move it.")
    line_end = "\r" if re.match(r"[^\r\n]*\r(?!\n)", text) else "\n"
    named = match_names(names[:used], wanted, path)
    values = [row for row in body[:_TITLE_ROWS] if len(row) >= used and row != names]
    recurring = tuple(name for n, name in enumerate(named) if names[n] and any(row[n] == names[n] for row in values))
    return Dialect(encoding, best.sep, best.escape, line_end, named, width, tuple(map(stripped, above)), recurring)


def fold(name: str) -> str:
    return " ".join(name.split()).casefold()


def stripped(row: Sequence[str]) -> Row:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return tuple(cells)


def match_names(names: Sequence[str], wanted: Collection[str], where: object) -> Row:
    """Gives a column the wanted spelling if only case and spaces differ. A nameless or repeated one is numbered."""
    found = [name if name in wanted else name.strip() for name in names]
    for name in wanted:
        places = [n for n, other in enumerate(found) if other == name]
        places = places or [n for n, other in enumerate(found) if fold(other) == fold(name) and other not in wanted]
        if len(places) > 1:
            raise SparkfeatError(f"Column {name!r} is in {where} {len(places)} times. Rename or drop one.")
        for place in places:
            found[place] = name
    counts = Counter(name.lower() for name in found)
    is_plain = [name in wanted or (name and counts[name.lower()] == 1) for name in found]
    return tuple(name if is_plain[n] else f"{name}_c{n}" for n, name in enumerate(found))


def require_names(required: Collection[str], names: Sequence[str], path: Location) -> None:
    missing = [name for name in required if name not in names]
    if missing and len(missing) == len(required):
        raise SparkfeatError(
            f"Column {missing[0]!r} is not in {path}, whose header reads as {listed(names)}. If the file has no "
            "header, give columns=[...]. If the names run together, set sep=. Otherwise mend the names."
        )
    if missing:
        raise SparkfeatError(f"Column {missing[0]!r} is not in {path}. {suggest(missing[0], names)}")


class _Attempt:
    """The rows under one separator."""

    def __init__(self, text: str, is_whole: bool, sep: str, wanted: set[str], options: TextOptions) -> None:
        # Most programs double a quote inside quotes. Spark puts a backslash before it.
        escapes = [options.escape] if options.escape else [options.quote or "\\", "\\"]
        parsed = {escape: list(_rows(text, sep, options.quote, escape)) for escape in escapes}
        self.sep, self.escape = sep, min(parsed, key=lambda escape: parsed[escape].count(None))
        self.rows = [row for row in parsed[self.escape][: None if is_whole else -1] if row is not None]
        widths = Counter(map(len, self.rows))
        width, count = widths.most_common(1)[0] if widths else (0, 0)
        top = self.rows[:_TITLE_ROWS]
        hits = [len(wanted.intersection(map(fold, row))) for row in top]
        if any(hits):
            self.header = hits.index(max(hits))
        else:  # A title fills one cell, or has another width.
            filled = [len(row) == width and sum(map(bool, row)) > (width > 1) for row in top]
            self.header = filled.index(True) if any(filled) else 0
        if options.columns is not None:
            fitting = sum(len(stripped(row)) <= len(options.columns) <= len(row) for row in self.rows)
            # Where two separators fit, as in `0,5;1`, the likelier one cuts out more numbers, or else comes first.
            numbers = sum(bool(_NUMBER.fullmatch(cell)) for row in top for cell in row)
            self.score: tuple[int, ...] = (fitting, numbers, -len(top[0][0]) if top else 0)
        else:
            self.score = (max(hits, default=0), bool(top) and len(top[self.header]) > 1, count, width)


def _rows(text: str, sep: str, quote: str, escape: str) -> Iterator[Row | None]:
    """As `split_lines`, with any escape, and with spaces after a closing quote."""
    if quote and escape != quote:
        text = re.sub(f"{re.escape(escape)}(.)", lambda m: quote * 2 if m[1] == quote else m[0], text, flags=re.DOTALL)
    if quote and sep != " ":
        text = re.sub(f"{re.escape(quote)} +(?={re.escape(sep)}|\r|$)", quote, text, flags=re.MULTILINE)
    return split_lines(io.StringIO(text, newline=""), sep, quote)


def split_lines(lines: Iterable[str], sep: str, quote: str) -> Iterator[Row | None]:
    """The rows that are not blank lines. None is one whose quotes are wrong."""
    delimiter = sep if len(sep) == 1 else _STAND_IN
    lines = (line.replace(sep, delimiter) for line in lines)
    quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=delimiter, quotechar=quote or None, quoting=quoting, skipinitialspace=True, strict=True
    )
    while True:
        try:
            row = tuple(cell.replace(delimiter, sep).strip() for cell in next(reader))
        except StopIteration:
            return
        except csv.Error:
            yield None
        else:
            if row not in ((), ("",)):
                yield row
