"""Works out from the start of a CSV file how it is laid out."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from sparkfeat.errors import SparkfeatError, listed, suggest
from sparkfeat.io.paths import Location
from sparkfeat.io.text.heads import HEAD_BYTES, read_head
from sparkfeat.io.text.options import TextOptions
from sparkfeat.io.text.pieces import with_line_feeds
from sparkfeat.io.text.records import Syntax

_SEPARATORS = (",", ";", "\t", "|", "::")
_TITLE_ROWS = 50
_NUMBER = re.compile(r"-?[\d.,]+")

Row = tuple[str, ...]


@dataclass(frozen=True)
class Dialect:
    encoding: str
    sep: str
    escape: str
    names: Row  # Of the columns.
    width: int  # The cells in a row. Those past `names` come from a trailing separator, and must be empty.
    above: tuple[Row, ...]  # The lines of the title and then the header, without their trailing empty cells.
    recurring: Row = field(default=(), compare=False)  # The names that are also values in their own column.


def find_dialect(path: Location, wanted: Collection[str], options: TextOptions) -> Dialect | None:
    """`wanted` are names that the header may have. None stands for a file with nothing in it."""
    head = read_head(path, options.encoding)
    if not head.text.strip():
        return None
    text = with_line_feeds(head.text)
    text = text + "\n" if head.is_whole else text[: text.rfind("\n") + 1]
    declared = re.match(r"sep=(.)\n", text)  # Excel writes this line.
    known = options.sep or (declared and declared[1])
    folded = set(map(fold, wanted))
    attempts = [_Attempt(text, sep, folded, options) for sep in ([known] if known else _SEPARATORS)]
    best = max(attempts, key=lambda attempt: attempt.score)

    if options.columns is not None:
        names, lines_above = _given_names(tuple(options.columns), best.rows)
    elif best.rows:
        names, lines_above = best.rows[best.header], best.header + 1
    else:
        raise SparkfeatError(
            f"{path} has no whole line in its first {HEAD_BYTES >> 10} KiB. Check that it is CSV, or set format=."
        )
    above = tuple(map(stripped, best.rows[:lines_above]))
    body = [row for row in best.rows[lines_above:] if any(row)]
    columns, width = _widths(names, body)
    for row in above[:-1]:
        if len(row) == columns > 1 and any(map(_NUMBER.fullmatch, row)):
            raise SparkfeatError(f"{path} has a row of values above its header: {best.sep.join(row)!r}. Move it.")

    matched = match_names(names[:columns], wanted, path)
    values = [row for row in body[:_TITLE_ROWS] if len(row) >= columns and row != names]
    recurring = []
    for position, name in enumerate(names[:columns]):
        if name and any(row[position] == name for row in values):
            recurring.append(matched[position])
    return Dialect(head.encoding, best.sep, best.escape, matched, width, above, tuple(recurring))


def _given_names(names: Row, rows: list[Row]) -> tuple[Row, int]:
    """The names of the file's columns, and 1 if its first row is a header after all."""
    first_row = list(map(fold, stripped(rows[0]))) if rows else []
    by_folded = {fold(name): name for name in names}
    if first_row == list(map(fold, names)):
        return names, 1
    # A header may have fewer of the columns, as where the label is absent, or have them in another order.
    if 1 < len(first_row) == len(by_folded.keys() & first_row):
        return tuple(by_folded[name] for name in first_row), 1
    return names, 0


def _widths(names: Row, body: list[Row]) -> tuple[int, int]:
    """The number of columns, and that of the cells in a row."""
    # Empty names at the end of the header are columns only if most rows fill them.
    lengths = sorted(min(len(stripped(row)), len(names)) for row in body) or [0]
    columns = max(len(stripped(names)), lengths[(len(lengths) - 1) // 2])
    # One long row that ends in an empty cell may be a shifted row. So a trailing separator must be the rule.
    widths = Counter(len(row) for row in body if len(stripped(row)) <= columns <= len(row))
    return columns, widths.most_common(1)[0][0] if widths else columns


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
    """The rows under one separator. The attempt with the highest score has the right one."""

    def __init__(self, text: str, sep: str, wanted: set[str], options: TextOptions) -> None:
        # Most programs double a quote inside quotes. Spark puts a backslash before it.
        escapes = [options.escape] if options.escape else [options.quote or "\\", "\\"]
        cuts = {escape: Syntax(sep, options.quote, escape, options.trim).cut(text) for escape in escapes}
        self.sep = sep
        self.escape = min(cuts, key=lambda escape: len(cuts[escape].strays) + bool(cuts[escape].rest))
        self.rows = [row for row in cuts[self.escape].records.to_texts() if row != ("",)]

        widths = Counter(map(len, self.rows))
        width, rows_of_width = widths.most_common(1)[0] if widths else (0, 0)
        top = self.rows[:_TITLE_ROWS]
        hits = [len(wanted.intersection(map(fold, row))) for row in top]
        if any(hits):
            self.header = hits.index(max(hits))
        else:  # A title fills one cell, or has another width.
            is_full = [len(row) == width and sum(map(bool, row)) > (width > 1) for row in top]
            self.header = is_full.index(True) if any(is_full) else 0

        if options.columns is not None:
            fitting = sum(len(stripped(row)) <= len(options.columns) <= len(row) for row in self.rows)
            # Where two separators fit, as in `0,5;1`, the likelier one cuts out more numbers, or else comes first.
            numbers = sum(bool(_NUMBER.fullmatch(cell)) for row in top for cell in row)
            self.score: tuple[int, ...] = (fitting, numbers, -len(top[0][0]) if top else 0)
        else:
            cuts_header = bool(top) and len(top[self.header]) > 1
            self.score = (max(hits, default=0), cuts_header, rows_of_width, width)
