"""The part of `sparkfeat init` for several tables: their flags, a split by time, and the inferred event features."""

import datetime
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.times import DAY
from sparkfeat.columns.types import PER_SECOND, family
from sparkfeat.errors import SparkfeatError, suggest
from sparkfeat.events.durations import SECOND
from sparkfeat.events.entries import EventTable
from sparkfeat.events.plan import ALWAYS
from sparkfeat.events.tables import Columns
from sparkfeat.inference.events.inputs import Question, Scan, open_locally
from sparkfeat.inference.events.proposal import InferredEvents, check_tables, join_sample, propose_events
from sparkfeat.inference.events.sampling import RowFilter, draw_rows, times_of
from sparkfeat.sources.open import READING_OPTIONS
from sparkfeat.storage.paths import locate

_TABLE_OPTIONS = ("name", "time", "known_at", "id")
_HELD_OUT = 0.15  # Of the rows, for the test and again for validation.
_ROUND_TIMES = [DAY * SECOND, 3600 * SECOND, 60 * SECOND, SECOND, 1]
_EPOCH = datetime.datetime(1970, 1, 1)


@dataclass(frozen=True)
class OverTime:
    """What `init` has found."""

    events: InferredEvents
    split: dict[str, Any]  # The keys of `split`. It is empty if the rows' times are too few to cut.
    joined: pa.Table  # A sample of the rows before the test, with the new columns.
    train_rows: int
    left_out: dict[str, str]  # Why a column of the rows is not in `joined`.
    null_labels: int  # How many of all the rows have no label. None of them is in `joined`.


def parse_table(words: Sequence[str]) -> tuple[EventTable, str, dict[str, Any]]:
    """The table, its path and its reading options, from words such as `orders.csv time=ordered day_first=true`."""
    path, *settings = words
    options = {"name": re.sub(r"\W+", "_", locate(path).name.partition(".")[0]).strip("_") or "table"}
    options |= parse_options("--table", settings, _TABLE_OPTIONS)
    own = {name: options.pop(name) for name in _TABLE_OPTIONS if name in options}
    return EventTable(**own), path, options


def parse_options(flag: str, settings: Sequence[str], further: Sequence[str] = ()) -> dict[str, Any]:
    """Reading options, and the `further` ones, from words such as `day_first=true` and `null_values=NA,-`."""
    known = [*further, *(name for name in READING_OPTIONS if name != "types")]
    options: dict[str, Any] = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        if name not in known or not value:
            raise SparkfeatError(f"{flag} takes options as NAME=VALUE, but got {setting!r}. {suggest(name, known)}")
        if name in ("columns", "null_values"):
            options[name] = [item.strip() for item in value.split(",")]
        elif name in ("day_first", "trim"):
            options[name] = {"true": True, "false": False}.get(value.lower(), value)
        else:
            options[name] = int(value) if name == "version" and value.isdecimal() else value
    return options


def parse_keys(flags: Sequence[str], tables: Sequence[str]) -> dict[str, Any]:
    """Each flag is `user`, `user=buyer` or `user=orders.buyer`."""
    keys: dict[str, Any] = {}
    for flag in flags:
        own, _, theirs = flag.partition("=")
        table, dot, column = theirs.partition(".")
        names = keys.get(own) or ({} if dot and table in tables else [])
        if theirs and isinstance(names, dict) != bool(dot and table in tables):
            raise SparkfeatError(
                f"--key names a table for {own!r} only in some flags. Write each as {own}=TABLE.COLUMN."
            )
        keys[own] = names | {table: column} if theirs and isinstance(names, dict) else names
        if theirs and isinstance(names, list):
            names.append(theirs)
    return keys


def in_flags(message: str) -> str:
    """An error of `infer_events`, with its way out as the command line has it."""
    message = re.sub(r"keys=\{'([^']*)': 'that_name'\}", r"--key \1=THAT_NAME", message)
    message = message.replace("options={'rows': {...}}", "--read NAME=VALUE")
    message = re.sub(r"options=\{.*: \{\.\.\.\}\}", "that table's --table, as NAME=VALUE", message)
    return message.replace("its EventTable", "its --table").replace("give time_unit,", "give --time-unit,")


def infer_over_time(data: str, question: Question) -> OverTime:
    """The test rows play no part in any choice."""
    rows, tables = open_locally(question, data)
    check_tables(question, rows, tables)
    known_at = _label_clock(question, rows, tables)
    columns, total = draw_rows(rows, RowFilter(question.time, question.time_unit, question.label), favours_rare=False)
    times = times_of(columns, [question.time], question.time_unit)
    known = times if known_at is None else times_of(columns, [known_at], question.time_unit)
    if known_at is not None and rows.types[known_at] == "date":
        known = known + DAY * SECOND - 1
    bounds = _bounds(times, np.where(known > ALWAYS // 2, known, -ALWAYS))

    events, sample = propose_events(question, rows, tables, bounds[-1] if bounds else -ALWAYS)
    split: dict[str, Any] = {}
    if bounds:
        validation_from, test_from = (
            _written(bound, rows.types[question.time], question.time_unit) for bound in bounds
        )
        split = {"column": question.time, "validation_from": validation_from, "test_from": test_from}
        split |= {"known_at": known_at} if known_at else {}
        total = round(total * np.mean(known < bounds[0]))
    left_out = {name: "it holds no single values; declare it yourself" for name in rows.names if name not in rows.types}
    left_out |= dict.fromkeys(rows.outcomes - {question.label}, "it is an Outcome, and so sees the future")
    if known_at:
        left_out[known_at] = "it says when the label became known"
    own = {name: values for name, values in sample.rows.columns.items() if name not in left_out}
    joined = pa.table(own | join_sample(events, sample))
    return OverTime(events, split, joined, total, left_out, _count_nulls(rows, question.label))


def _count_nulls(rows: Scan, column: str) -> int:
    def count(batches: Iterable[Columns]) -> Columns:
        return {"nulls": pa.array([sum(int(null_mask(batch[column]).sum()) for batch in batches)])}

    return sum(part["nulls"][0].as_py() for part in rows.run(count))


def _label_clock(question: Question, rows: Scan, tables: Mapping[EventTable, Scan]) -> str | None:
    """The rows' column that says when their label became known, if a table with the label names one."""
    for table, scan in tables.items():
        if question.label in scan.types and table.known_at in rows.types and table.known_at != question.time:
            return table.known_at
    return None


def _bounds(times: np.ndarray, known: np.ndarray) -> list[int]:
    """Where validation and the test begin, if each split then has rows whose labels are known before the next."""
    if not len(times):
        return []
    test_from = _round_bound(times, 1 - _HELD_OUT)
    usable = times[(known < test_from) & (times < test_from)]
    if not len(usable):
        return []
    validation_from = _round_bound(usable, 1 - _HELD_OUT / (1 - _HELD_OUT))
    return [validation_from, test_from] if ((known < validation_from) & (times < validation_from)).any() else []


def _round_bound(ascending: np.ndarray, share: float) -> int:
    """The roundest time that has about this share of the rows before it."""
    exact = int(ascending[int(share * len(ascending))])
    before = np.searchsorted(ascending, exact)
    rounded = (exact - exact % step for step in _ROUND_TIMES)
    return next(time for time in rounded if before - np.searchsorted(ascending, time) <= 0.03 * len(ascending))


def _written(bound: int, type_: str, unit: str | None) -> str | float:
    """As the column has it."""
    if family(type_) == "number":
        whole, rest = divmod(bound * PER_SECOND[str(unit)], SECOND)
        return whole + rest / SECOND if rest else whole
    text = (_EPOCH + datetime.timedelta(microseconds=bound)).isoformat()
    return f"{text}Z" if type_ == "timestamp" else text.removesuffix("T00:00:00")
