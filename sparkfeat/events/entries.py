"""`EventTable`, and the four kinds of entry that look events up in one: `Window`, `Recent`, `AsOf` and `Outcome`.

They are plain data. Each checks its own arguments, and names the columns that it adds.
"""

import datetime
import itertools
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from sparkfeat.errors import SparkfeatError, listed, some_text, suggest, whole_number
from sparkfeat.events.durations import microseconds

FUNCTIONS = (
    "count",
    "sum",
    "mean",
    "std",
    "min",
    "max",
    "last",
    "distinct",
    "time_since_last",
    "decayed_sum",
    "decayed_mean",
    "ratio",
)
DECAYED = ("decayed_sum", "decayed_mean")
NEED_NUMBERS = ("sum", "mean", "std", "min", "max", "ratio", *DECAYED)
NEED_TIMES = ("time_since_last", *DECAYED)
MAX_LENGTH = 1_000_000

# Those of `RollingAggregator`, by each of their spellings there.
ROLLING_FUNCTIONS = {name: name for name in ("count", "sum", "mean", "min", "max", "time_since_last")}
ROLLING_FUNCTIONS |= {"minimum": "min", "maximum": "max"}

_NEED_NO_COLUMN = ("count", "time_since_last")
_OUTCOME_FUNCTIONS = tuple(name for name in FUNCTIONS if name not in (*NEED_TIMES, "ratio"))
_MAX_LATEST = 1_000_000_000


class Output(NamedTuple):
    """A column that an entry adds."""

    name: str
    type: str | None  # "int64" or "float64". None stands for the type of the table's column `source`.
    source: str | None = None
    is_list: bool = False


@dataclass(frozen=True, repr=False)
class EventTable:
    """Names a table of events, or of the versions of a dimension, and says when each of its rows became known.

    It holds no data. `EventFeatures.join` and `EventJoiner` are given that.

    Args:
        name: What the table is called, in the mapping of tables and in errors.
        time: The column that says when each event happened, or when each version began. With no time at all, the
            rows were always known.
        known_at: The column that says when each became known, such as the time at which a payment was confirmed. By
            default it is `time`. A date beside finer times is known at the end of its day.
        id: A column that tells events apart. It orders those of one time, and an event that comes twice with the same
            id and time counts once.

    Example:
        >>> import sparkfeat as sf
        >>> sf.EventTable("orders", time="ordered", known_at="paid", id="order_id")
        sf.EventTable('orders', time='ordered', known_at='paid', id='order_id')
    """

    name: str
    time: str | None = None
    known_at: str | None = None
    id: str | None = None

    def __post_init__(self) -> None:
        some_text("An EventTable's name", self.name)
        for option in ("time", "known_at", "id"):
            if getattr(self, option) is not None:
                some_text(f"{option} of the table {self.name!r}", getattr(self, option))

    def __repr__(self) -> str:
        given = [f"{name}={value!r}" for name, value in _given_options(self).items() if name != "name"]
        return f"sf.EventTable({', '.join([repr(self.name), *given])})"

    @property
    def _time_columns(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.time, self.known_at])))


@dataclass(frozen=True, repr=False)
class Entry(ABC):
    """What the kinds of entry share. Once it is built, `by` and `where` are dicts, and `name` is set."""

    kind: ClassVar[str]
    _skips_nulls: ClassVar[bool] = False  # Whether an event with a null value is no event at all.

    table: EventTable
    by: Any
    _: KW_ONLY
    where: Any = None
    name: Any = None

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        """The kinds have `column` or `columns`, and `function` or `functions`. Python's error would not say which."""
        known = [option.name for option in fields(cls)]
        for name in options:
            if name not in known:
                raise SparkfeatError(f"{cls.__name__} has no option {name!r}. {suggest(name, known)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if not isinstance(self.table, EventTable):
            raise SparkfeatError(
                f"The table of a {type(self).__name__} must be an EventTable, such as "
                f"sf.EventTable('orders', time='ordered'), but is {self.table!r:.80}."
            )
        self._set(by=_key_pairs(self.by), where=_conditions(self.where))
        self._check()
        self._set(name=self._default_name() if self.name is None else some_text("name", self.name))

    def __repr__(self) -> str:
        return self._as_python(repr(self.table))

    def __hash__(self) -> int:
        return hash((self.kind, self.table, self.name))

    def _as_python(self, table: str) -> str:
        options = [f"{name}={value!r}" for name, value in self._options().items()]
        return f"sf.{type(self).__name__}({', '.join([table, *options])})"

    def _options(self) -> dict[str, Any]:
        """The arguments after the table, as JSON values."""
        given = _given_options(self)
        del given["table"]
        given = {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}
        if all(own == theirs for own, theirs in self.by.items()):
            given["by"] = list(self.by) if len(self.by) > 1 else next(iter(self.by))
        if given.pop("where", None):
            given["where"] = {name: list(values) if values[1:] else values[0] for name, values in self.where.items()}
        given["name"] = given.pop("name")  # It goes last.
        return given

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    @property
    def _label(self) -> str:
        """What an error calls it."""
        return f"{type(self).__name__} {self.name!r}"

    @property
    def _row_columns(self) -> list[str]:
        """The columns that it reads from the rows, besides their time."""
        return list(self.by)

    @property
    def _number_columns(self) -> list[str]:
        """The columns of its table that must hold numbers."""
        return []

    @property
    def _measures_time(self) -> bool:
        """Whether it needs more of the times than their order."""
        return False

    @property
    @abstractmethod
    def _value_columns(self) -> list[str]:
        """The columns of its table whose values it gives or aggregates."""

    @property
    @abstractmethod
    def _outputs(self) -> list[Output]: ...

    @abstractmethod
    def _check(self) -> None:
        """Checks the arguments of its own kind, and puts them in one form."""

    @abstractmethod
    def _default_name(self) -> str: ...


@dataclass(frozen=True, repr=False, kw_only=True)
class Window(Entry):
    """Aggregates of the events that were known before each row, as the columns `NAME_FUNCTION_WINDOW`.

    A row sees an event of its key if `time - delay - window <= known_at < time - delay`. Null, NaN and infinite values
    are left out. An empty window has a `count` and a `distinct` of 0, and otherwise nulls.

    Args:
        table: The events.
        by: The keys that a row and its events share: a column, a list, or a mapping from the rows' columns to the
            table's. It may name a column that an earlier entry added.
        functions: Any of "count", "sum", "mean", "std" (of a sample), "min", "max", "last", "distinct",
            "time_since_last" (in seconds), "decayed_sum", "decayed_mean" and "ratio", which is the row's own value of
            `column` over the window's mean.
        windows: Each is a duration such as "90m" or "7d", a whole number for the latest so many events, or "all".
        column: The column of the table to aggregate. With none, "count" and "time_since_last" are of the events.
        half_life: For the decayed functions, the age at which an event has half its weight, such as "3d".
        where: For each column of the table, a value or a list of values that an event must have.
        name: The start of the new columns' names. By default it is `COLUMN_by_KEYS`, or `TABLE_by_KEYS`.

    Example:
        >>> import sparkfeat as sf
        >>> orders = sf.EventTable("orders", time="day")
        >>> spent = sf.Window(orders, by="user", column="price", functions=["sum"], windows=["2d", "all"], name="spent")
        >>> data = {"user": ["ann"] * 3, "day": ["2024-07-01", "2024-07-02", "2024-07-04"], "price": [4, 2, 9]}
        >>> joined = sf.EventFeatures([spent], time="day").join(data, {"orders": data})
        >>> joined["spent_sum_2d"].to_pylist(), joined["spent_sum_all"].to_pylist()
        ([None, 4.0, 2.0], [None, 4.0, 6.0])
    """

    kind = "window"

    column: str | None = None
    functions: Sequence[str]
    windows: Sequence[str | int]
    half_life: str | None = None

    __hash__ = Entry.__hash__

    def _check(self) -> None:
        self._set(functions=_distinct_items("functions", self.functions, _function))
        self._set(windows=_distinct_items("windows", self.windows, _window))
        _require_column(self.column, self.functions)
        decayed = [name for name in self.functions if name in DECAYED]
        if decayed and self.half_life is None:
            raise SparkfeatError(f"The function {decayed[0]!r} needs a half_life, such as half_life='3d'.")
        if self.half_life is not None:
            microseconds("half_life", self.half_life, least=1)
            if not decayed:
                raise SparkfeatError(f"half_life is only for {listed(DECAYED)}. Add one of them, or leave it out.")
        if self._measures_time and not self.table._time_columns:
            raise SparkfeatError(
                f"The table {self.table.name!r} has no time, so it has no durations, ages or decay. "
                "Give its EventTable a time, or take the window 'all'."
            )

    def _default_name(self) -> str:
        return f"{self.column or self.table.name}_by_{'_'.join(self.by)}"

    @property
    def _row_columns(self) -> list[str]:
        return [*self.by, *(self._value_columns if "ratio" in self.functions else ())]

    @property
    def _value_columns(self) -> list[str]:
        return [self.column] if self.column else []

    @property
    def _number_columns(self) -> list[str]:
        return self._value_columns if set(self.functions) & set(NEED_NUMBERS) else []

    @property
    def _measures_time(self) -> bool:
        has_duration = any(isinstance(window, str) and window != "all" for window in self.windows)
        return has_duration or bool(set(self.functions) & set(NEED_TIMES))

    @property
    def _outputs(self) -> list[Output]:
        pairs = itertools.product(self.functions, self.windows)
        return [_aggregate(f"{self.name}_{function}_{window}", function, self.column) for function, window in pairs]


@dataclass(frozen=True, repr=False, kw_only=True)
class Recent(Entry):
    """The latest events that were known before each row, as lists for a `Sequence`.

    It adds `NAME_COLUMN` for each column, and `NAME_age`: the seconds from each event's `known_at` to the row's time.
    The lists go from oldest to newest, and stay in step, because nulls are kept.

    Args:
        table: The events.
        by: As in `Window`.
        columns: The columns of the table to list.
        max_length: The most events in a list.
        where: As in `Window`.
        name: The start of the new columns' names. By default it is the table's name.

    Example:
        >>> import sparkfeat as sf
        >>> clicks = sf.EventTable("clicks", time="at")
        >>> recent = sf.Recent(clicks, by="user", columns=["item"], max_length=2, name="last")
        >>> data = {"user": ["ann"] * 4, "at": [0, 10, 30, 60], "item": ["tea", "jam", None, "oil"]}
        >>> joined = sf.EventFeatures([recent], time="at", time_unit="s").join(data, {"clicks": data})
        >>> joined["last_item"][3].as_py(), joined["last_age"][3].as_py()
        (['jam', None], [50.0, 30.0])
    """

    kind = "recent"

    columns: Sequence[str]
    max_length: int

    __hash__ = Entry.__hash__

    def _check(self) -> None:
        self._set(columns=_distinct_items("columns", self.columns, some_text))
        self._set(max_length=whole_number("max_length", self.max_length, 1, MAX_LENGTH))
        if not self.table._time_columns:
            raise SparkfeatError(
                f"The table {self.table.name!r} has no time, so none of its rows is recent. Give its EventTable a time."
            )

    def _default_name(self) -> str:
        return self.table.name

    @property
    def _value_columns(self) -> list[str]:
        return list(self.columns)

    @property
    def _measures_time(self) -> bool:
        return True

    @property
    def _outputs(self) -> list[Output]:
        lists = [Output(f"{self.name}_{column}", None, column, is_list=True) for column in self.columns]
        return [*lists, Output(f"{self.name}_age", "float64", is_list=True)]


@dataclass(frozen=True, repr=False, kw_only=True)
class AsOf(Entry):
    """The version of a dimension that held at each row's time, as the columns `NAME_COLUMN`.

    That is the latest version with `known_at <= time - delay`. It is taken whole, so a value that was cleared to null
    is null. Two different versions of one key and time are refused, unless the table's `id` orders them.

    Args:
        table: The versions. It cannot be the rows' own table, where each row would find itself.
        by: As in `Window`.
        columns: The columns of the table to add.
        where: As in `Window`.
        name: The start of the new columns' names. By default it is the table's name.

    Example:
        >>> import sparkfeat as sf
        >>> now = sf.AsOf(sf.EventTable("prices", time="since"), by="item", columns=["price"], name="now")
        >>> prices = {"item": ["tea", "tea"], "since": ["2024-01-01", "2024-07-01"], "price": [4.0, 5.0]}
        >>> rows = {"item": ["tea", "tea", "jam"], "day": ["2024-06-30", "2024-07-01", "2024-07-01"]}
        >>> sf.EventFeatures([now], time="day").join(rows, {"prices": prices})["now_price"].to_pylist()
        [4.0, 5.0, None]
    """

    kind = "as_of"

    columns: Sequence[str]

    __hash__ = Entry.__hash__

    def _check(self) -> None:
        self._set(columns=_distinct_items("columns", self.columns, some_text))

    def _default_name(self) -> str:
        return self.table.name

    @property
    def _value_columns(self) -> list[str]:
        return list(self.columns)

    @property
    def _outputs(self) -> list[Output]:
        return [Output(f"{self.name}_{column}", None, column) for column in self.columns]


@dataclass(frozen=True, repr=False, kw_only=True)
class Outcome(Entry):
    """An aggregate of the events that follow each row. It looks ahead, so it can feed only a `Label` or a `Weight`.

    It takes the events with `time < event time <= time + horizon`, whenever they became known, and has no delay. It is
    null where the table's last event is before the end of the horizon.

    Args:
        table: The events.
        by: As in `Window`.
        function: "count", "sum", "mean", "std", "min", "max", "last" or "distinct".
        horizon: How far to look ahead, such as "30d".
        column: The column of the table to aggregate. With none, "count" counts the events.
        where: As in `Window`.
        name: The name of the new column. By default it is `COLUMN_FUNCTION_next_HORIZON`, or starts with the table's.

    Example:
        >>> import sparkfeat as sf
        >>> orders = sf.EventTable("orders", time="day")
        >>> soon = sf.Outcome(orders, by="user", function="count", horizon="2d", name="orders_soon")
        >>> data = {"user": ["ann"] * 3, "day": ["2024-07-01", "2024-07-02", "2024-07-05"]}
        >>> sf.EventFeatures([soon], time="day").join(data, {"orders": data})["orders_soon"].to_pylist()
        [1, 0, None]
    """

    kind = "outcome"

    column: str | None = None
    function: str = "count"
    horizon: str

    __hash__ = Entry.__hash__

    def _check(self) -> None:
        if isinstance(self.function, list | tuple):
            raise SparkfeatError(
                f"An Outcome has one function, such as 'count', but got {self.function!r:.80}. Add an entry for each."
            )
        _function("function", self.function, _OUTCOME_FUNCTIONS)
        _require_column(self.column, [self.function])
        microseconds("horizon", self.horizon, least=1)
        if self.table.time is None:
            raise SparkfeatError(
                f"The table {self.table.name!r} has no time, so none of its rows follows another. "
                "Give its EventTable a time."
            )

    def _default_name(self) -> str:
        return f"{self.column or self.table.name}_{self.function}_next_{self.horizon}"

    @property
    def _value_columns(self) -> list[str]:
        return [self.column] if self.column else []

    @property
    def _number_columns(self) -> list[str]:
        return self._value_columns if self.function in NEED_NUMBERS else []

    @property
    def _measures_time(self) -> bool:
        return True

    @property
    def _outputs(self) -> list[Output]:
        return [_aggregate(self.name, self.function, self.column)]


KINDS: dict[str, type[Entry]] = {cls.kind: cls for cls in (Window, Recent, AsOf, Outcome)}


def _given_options(declaration: Any) -> dict[str, Any]:
    values = {option.name: getattr(declaration, option.name) for option in fields(declaration)}
    return {name: value for name, value in values.items() if value is not None}


def _aggregate(name: str, function: str, column: str | None) -> Output:
    if function == "last":
        return Output(name, None, column)
    return Output(name, "int64" if function in ("count", "distinct") else "float64")


def _distinct_items(what: str, given: Any, check: Callable[[str, Any], Any]) -> tuple[Any, ...]:
    """A single item stands for a list of one."""
    items = [given] if isinstance(given, str | numbers.Integral | datetime.timedelta) else given
    if not isinstance(items, list | tuple) or not items:
        raise SparkfeatError(f"{what} must be a list that is not empty, but is {given!r:.80}.")
    checked = tuple(check(f"Each of {what}", item) for item in items)
    for item in checked:
        if checked.count(item) > 1:
            raise SparkfeatError(f"{what} has {item!r} twice, which would give two columns of one name. Give it once.")
    return checked


def _function(what: str, name: Any, choices: Sequence[str] = FUNCTIONS) -> str:
    if not isinstance(name, str) or name not in choices:
        hint = suggest(name, choices)
        hint = f" {hint}" if hint.startswith("Did") else ""
        raise SparkfeatError(f"{what} must be one of {listed(choices, most=20)}, but is {name!r}.{hint}")
    return name


def _window(what: str, window: Any) -> str | int:
    if isinstance(window, numbers.Integral):
        return whole_number("A window of the latest events", window, 1, _MAX_LATEST)
    if window != "all":
        try:
            microseconds(what, window, least=1)
        except SparkfeatError as error:
            raise SparkfeatError(f"{error} It may also be a number of events, such as 10, or 'all'.") from None
    return str(window)


def _require_column(column: Any, functions: Sequence[str]) -> None:
    if column is not None:
        some_text("column", column)
    elif needy := [name for name in functions if name not in _NEED_NO_COLUMN]:
        raise SparkfeatError(f"The function {needy[0]!r} needs a column of the table. Give column=.")


def _key_pairs(by: Any) -> dict[str, str]:
    """For each key column of the rows, that of the table."""
    if not isinstance(by, Mapping):
        by = {name: name for name in _distinct_items("by", by, some_text)}
    if not by:
        raise SparkfeatError("by must name at least one column. For all the events together, add a constant column.")
    return {some_text("Each key of by", own): some_text("Each value of by", theirs) for own, theirs in by.items()}


def _conditions(where: Any) -> dict[str, tuple[Any, ...]]:
    if where is None:
        return {}
    if not isinstance(where, Mapping):
        raise SparkfeatError(f"where must map columns to values, as in {{'kind': 'buy'}}, but is {where!r:.80}.")
    conditions = {}
    for column, wanted in where.items():
        some_text("Each key of where", column)
        if isinstance(wanted, set | frozenset):
            wanted = sorted(wanted, key=repr)
        values = wanted if isinstance(wanted, list | tuple | np.ndarray) else [wanted]
        if not len(values):
            raise SparkfeatError(f"where has no value for {column!r}, so no event would match. Give one.")
        conditions[column] = tuple(_plain_value(column, value) for value in values)
    return conditions


def _plain_value(column: str, value: Any) -> Any:
    """A value of `where`, as JSON holds it. None matches a null."""
    if isinstance(value, np.datetime64) and np.datetime_data(value.dtype)[0] == "ns":
        value = value.astype("datetime64[us]")  # Its item would be an integer.
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise SparkfeatError(
        f"where has {value!r:.80} for {column!r}, but takes text, finite numbers, booleans, dates and None. "
        "For another condition, add a column of booleans to the table."
    )
