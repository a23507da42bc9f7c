"""What both engines share when they cut a table by time: the bounds as numbers, and the messages."""

import datetime
import logging

from sparkfeat.columns.types import family
from sparkfeat.errors import SparkfeatError
from sparkfeat.workflow.tables import Period, Table, as_moment

logger = logging.getLogger("sparkfeat")

DATE_LENGTH = len("2024-07-01")

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def position(bound: str | float) -> float:
    """A time as microseconds from 1970. A number stays as it is."""
    return (as_moment(bound) - _EPOCH) // datetime.timedelta(microseconds=1) if isinstance(bound, str) else bound


def require_kind(period: Period, column: str, type_: str) -> None:
    """Text is taken for ISO 8601 times."""
    kind = "time" if type_ == "string" else family(type_)
    if kind != period.kind:
        raise SparkfeatError(
            f"split has {period.kind}s as its bounds, but column {column!r} holds {type_}. "
            "Give bounds like the column's values."
        )


def null_time(column: str) -> str:
    return f"Column {column!r} has a null, so its row is in no split. Fill it, or filter it out with sql."


def no_time(column: str, text: str) -> str:
    return f"Column {column!r} holds '{text}', which is no ISO 8601 time such as 2024-07-01T09:00. Give it that form."


def report_left_out(table: Table, rows: int, kept: int) -> None:
    """`rows` are in the table's period, and `kept` of them have a label that is known in time."""
    if table.period and not rows:
        raise SparkfeatError(
            f"There are no rows in {table.description}. Check the bounds of split, and that those rows have arrived."
        )
    if kept == rows:
        return
    stop = table.period.stop if table.period else None
    why = "is not known" if stop is None else f"is not known before {stop}"
    if not kept:
        raise SparkfeatError(
            f"All {rows:,} rows of {table.description} have a label that {why}. Give the split a period that is "
            "longer than a label takes, and events that go on until the horizon ends."
        )
    logger.info(
        "Left out %s of the %s rows of %s, whose label %s", f"{rows - kept:,}", f"{rows:,}", table.description, why
    )
