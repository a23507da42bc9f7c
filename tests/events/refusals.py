"""Bad input that both engines must refuse, with the same message."""

import datetime
from typing import NamedTuple

import pyarrow as pa

import sparkfeat as sf

_NOON = datetime.datetime(2024, 7, 1, 12)
_UTC_NOON = _NOON.replace(tzinfo=datetime.UTC)
_SECONDS = 1_700_000_000
_TABLE = sf.EventTable("t", time="at")
_SUM = sf.Window(_TABLE, "k", column="v", functions="sum", windows="7d", name="w")
_AS_OF = sf.AsOf(_TABLE, "k", columns="v")
_LATE_AS_OF = sf.AsOf(sf.EventTable("t", time="at", known_at="known"), "k", columns="v")
_KNOWN = [_NOON, _NOON.replace(hour=13)]


class Refusal(NamedTuple):
    events: sf.EventFeatures
    rows: pa.Table
    table: pa.Table
    message: str
    reads_values: bool  # If not, the types tell.


def _case(message, entry=_SUM, rows=(), table=(), unit=None, reads_values=False):
    """`rows` and `table` replace columns of good input, in which None drops one."""
    good = [{"k": [1, 2], "at": [_NOON] * 2}, {"k": [1, 2], "at": [_NOON] * 2, "v": [1.0, 2.0]}]
    changed = [columns | dict(changes) for columns, changes in zip(good, [rows, table], strict=True)]
    data = [pa.table({name: values for name, values in own.items() if values is not None}) for own in changed]
    return Refusal(sf.EventFeatures([entry], "at", time_unit=unit), *data, message, reads_values)


def _where(**where):
    return sf.Window(_TABLE, "k", functions="count", windows="7d", where=where)


def _bad_values(message, entry=_SUM, **changes):
    return _case(message, entry, **changes, reads_values=True)


REFUSALS = {
    "key types": _case("Key column 'k' holds int64 in the rows, but string in the table 't'", table={"k": ["1", "2"]}),
    "key of lists": _case("Key column 'k' of the rows must hold one value a row", rows={"k": [[1], [2]]}),
    "zone": _case("'at' of the rows holds times with a zone, but .* no zone", rows={"at": [_UTC_NOON] * 2}),
    "dates and zone": _case(
        "unknown when each day ends", rows={"at": [_UTC_NOON] * 2}, table={"at": [_NOON.date()] * 2}
    ),
    "numbers and times": _case("'at' of the table 't' holds numbers", table={"at": [1, 2]}, unit="s"),
    "no unit": _case("'at' of the rows must hold timestamps.*give time_unit", rows={"at": [1, 2]}),
    "float32 times": _case("float32. That type rounds", rows={"at": pa.array([1, 2], pa.float32())}, unit="s"),
    "no key": _case("Column 'k' is not in the rows", rows={"k": None}),
    "no column": _case("Column 'v' is not in the table 't'. Did you mean 'V'", table={"v": None, "V": [1, 2]}),
    "name taken": _case("Output column 'w_sum_7d' is there already", rows={"W_SUM_7D": [1, 2]}),
    "sum of dates": _case("'v' of the table 't' must hold numbers for 'sum'", table={"v": [_NOON] * 2}),
    "sum of words": _case("'v'.* must hold numbers", table={"v": ["tea", "jam"]}),
    "where text": _case("where has '1' for column 'v' of the table 't', which holds float64", _where(v="1")),
    "where number": _case("where has 1 for column 'v' .* string", _where(v=1), table={"v": ["1", "2"]}),
    "where fraction": _case("where has 1.5 for column 'k' .* int64", _where(k=1.5)),
    "inexact key": _bad_values("'k' of the rows holds numbers that float64 cannot tell", rows={"k": [1.0, 2.0**53]}),
    "two versions": _bad_values("two versions with k=1, at=.*nothing orders them", _AS_OF, table={"k": [1, 1]}),
    "versions of no row": _bad_values("two versions with k=9", _AS_OF, table={"k": [9, 9]}),
    "own copy": _bad_values("holds the rows themselves", _AS_OF, rows={"v": [1.0, 2.0]}),
    "own subset": _bad_values("holds the rows themselves", _AS_OF, rows={"k": [2], "at": [_NOON], "v": [2.0]}),
    "own copy, known later": _bad_values(
        "holds the rows themselves", _LATE_AS_OF, rows={"v": [1.0, 2.0], "known": _KNOWN}, table={"known": _KNOWN}
    ),
    "two units": _bad_values(
        "times are in different units", rows={"at": [_SECONDS * 1000] * 2}, table={"at": [_SECONDS] * 2}, unit="ms"
    ),
    "wrong unit": _bad_values(
        "Give time_unit='s'", rows={"at": [_SECONDS] * 2}, table={"at": [_SECONDS] * 2}, unit="ms"
    ),
    "past 9999": _bad_values("past the year 9999", rows={"at": [1, 2]}, table={"at": [1, 2**63 - 1]}, unit="s"),
    "infinite": _bad_values("past the year 9999", rows={"at": [1, 2]}, table={"at": [1, float("inf")]}, unit="s"),
    "huge order": _bad_values(r"below 2\^62", _AS_OF, rows={"at": [1, 2]}, table={"at": [1, -(2**63)]}),
    "mixed zones": _bad_values(
        "a time with no zone, and .* with a zone", table={"at": ["2024-07-01T09:00", "2024-07-01T09:00Z"]}
    ),
    "no such day": _bad_values("'at'.*'2024-06-31'", table={"at": ["2024-06-30", "2024-06-31"]}),
    "no time": _bad_values("'at'.*'soon'", table={"at": ["2024-06-30", "soon"]}),
}
