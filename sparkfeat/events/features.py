"""`EventFeatures`: the whole declaration of features over time, and its printed and stored forms."""

import keyword
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields, replace
from typing import Any, Self

from sparkfeat.columns.types import PER_SECOND
from sparkfeat.errors import SparkfeatError, listed, one_of, some_text, suggest
from sparkfeat.events.durations import microseconds
from sparkfeat.events.entries import KINDS, Entry, EventTable, Outcome, Window
from sparkfeat.events.local import join_locally
from sparkfeat.events.plan import Plan, own_outcome_error
from sparkfeat.features.base import Feature
from sparkfeat.features.outcomes import input_reads, refuse_outcomes_as_inputs, refuse_outcomes_as_targets
from sparkfeat.features.specs import check_features
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.storage.files import Format, read_if_there, write_whole
from sparkfeat.storage.paths import PathLike, locate

FORMAT = Format("sparkfeat.events", 1)


@dataclass(frozen=True, repr=False)
class EventFeatures:
    """Features over time from many tables, declared once. Each row gets only what was known at its time.

    It is plain data, which prints as Python and saves as JSON. `join` computes it on this machine, and
    `sparkfeat.spark.EventJoiner` on Spark, with the same values.

    Args:
        entries: Any number of `Window`, `Recent`, `AsOf` and `Outcome`.
        time: The column of the rows that says when each is to be predicted. It holds timestamps, dates, ISO 8601 text,
            or with `time_unit` numbers. It may be left out if no table has a time.
        delay: A row sees only what was known this long before its time, such as "10m". By default there is none.
        time_unit: For times that are numbers, what they count from 1970 or from zero: "s", "ms", "us" or "ns".

    Example:
        >>> import sparkfeat as sf
        >>> orders = sf.EventTable("orders", time="ordered")
        >>> events = sf.EventFeatures([sf.Window(orders, by="user", functions=["count"], windows=["7d"])], time="at")
        >>> print(events)
        orders = sf.EventTable('orders', time='ordered')
        events = sf.EventFeatures(
            [
                sf.Window(orders, by='user', functions=['count'], windows=['7d'], name='orders_by_user'),
            ],
            time='at',
        )
    """

    entries: Sequence[Entry]
    time: str | None = None
    _: KW_ONLY
    delay: str | None = None
    time_unit: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.entries, list | tuple) or not self.entries:
            raise SparkfeatError(f"entries must be a list of at least one entry, but is {self.entries!r:.80}.")
        for entry in self.entries:
            if not isinstance(entry, Entry):
                raise SparkfeatError(f"Each entry must be a Window, Recent, AsOf or Outcome, but one is {entry!r:.80}.")
        object.__setattr__(self, "entries", tuple(self.entries))
        if self.time is not None:
            some_text("time", self.time)
        elif timed := [table.name for table in self.tables if table._time_columns]:
            raise SparkfeatError(f"The table {timed[0]!r} has a time, so the rows need one too. Give time=.")
        if self.delay is not None:
            microseconds("delay", self.delay)
        if self.time_unit is not None:
            one_of("time_unit", self.time_unit, PER_SECOND)
        self._require_distinct_names()
        self._require_inputs_from_the_past()

    @property
    def tables(self) -> list[EventTable]:
        """The tables that the entries read, each once.

        Example:
            >>> import sparkfeat as sf
            >>> sf.EventFeatures([sf.AsOf(sf.EventTable("items"), by="item", columns=["brand"])]).tables
            [sf.EventTable('items')]
        """
        return list(dict.fromkeys(entry.table for entry in self.entries))

    @property
    def columns(self) -> list[str]:
        """The names of the columns that the entries add, in order.

        Example:
            >>> import sparkfeat as sf
            >>> sf.EventFeatures([sf.AsOf(sf.EventTable("items"), by="item", columns=["brand", "size"])]).columns
            ['items_brand', 'items_size']
        """
        return [output.name for entry in self.entries for output in entry._outputs]

    @property
    def outcomes(self) -> list[str]:
        """Those of `columns` that look ahead, and so can feed only a `Label` or a `Weight`.

        Example:
            >>> import sparkfeat as sf
            >>> orders = sf.EventTable("orders", time="ordered")
            >>> sf.EventFeatures([sf.Outcome(orders, by="user", horizon="30d")], time="at").outcomes
            ['orders_count_next_30d']
        """
        return [entry.name for entry in self.entries if isinstance(entry, Outcome)]

    def join(self, rows: Any, tables: Mapping[Any, Any], *, options: Mapping[Any, Any] | None = None) -> Any:
        """Adds the features to the rows, on this machine's cores. It needs neither Spark nor Java.

        The rows, and the columns of each table that the entries read, must fit in memory.

        Args:
            rows: Anything that `sparkfeat.fit` takes. They need the time and the keys.
            tables: The data of each table, likewise, by its `EventTable` or its name.
            options: The reading options of `sparkfeat.fit` for each table that needs some, and under "rows" for the
                rows, as in `{"orders": {"day_first": True}}`.

        Returns:
            The rows with their order and their columns, and then the new columns. pandas gives pandas, polars gives
            polars, and anything else gives an Arrow table.

        Example:
            >>> import pandas as pd
            >>> import sparkfeat as sf
            >>> orders = sf.EventTable("orders", time="ordered")
            >>> recent = sf.Window(orders, by="user", functions=["count"], windows=["7d"], name="orders")
            >>> rows = pd.DataFrame({"user": ["ann", "bob"], "at": pd.Timestamp("2024-07-03 09:00")})
            >>> ordered = pd.DataFrame({"user": "ann", "ordered": pd.date_range("2024-07-01", periods=5)})
            >>> sf.EventFeatures([recent], time="at").join(rows, {"orders": ordered})
              user                  at  orders_count_7d
            0  ann 2024-07-03 09:00:00                3
            1  bob 2024-07-03 09:00:00                0
        """
        return join_locally(self._plan, rows, tables, options)

    def check(self, features: Sequence[Feature] | FittedFeatures) -> None:
        """Refuses features whose inputs would hold the future, or the row's own label. `train` and `save_run` call it.

        An `Outcome` can feed only a `Label` or a `Weight`, and a `TargetEncoded` may have it as its target only if it
        is a `Label` too. An input cannot read a column that was looked up by the row's label, or is its "ratio".

        Args:
            features: The features that are to read the joined rows, before or after the fit.

        Example:
            >>> import sparkfeat as sf
            >>> soon = sf.Outcome(sf.EventTable("orders", time="ordered"), by="user", horizon="30d", name="soon")
            >>> events = sf.EventFeatures([soon], time="at")
            >>> events.check([sf.Categorical("user"), sf.Label("soon", task="regression")])
            >>> try:
            ...     events.check([sf.Numeric("soon")])
            ... except sf.SparkfeatError as error:
            ...     print(str(error).partition(". ")[0])
            Feature 'soon' reads 'soon', which is an Outcome and so sees the future
        """
        if isinstance(features, FittedFeatures):
            features = features.features
        else:
            check_features(features)
        self._check_inputs(features)
        refuse_outcomes_as_targets(features, self.outcomes)

    def to_dict(self) -> dict[str, Any]:
        """The declaration as JSON values, in the form that it has under `events` in a job's YAML file.

        Example:
            >>> import sparkfeat as sf
            >>> events = sf.EventFeatures([sf.AsOf(sf.EventTable("items"), by="item", columns=["brand"])])
            >>> events.to_dict()["entries"]
            [{'kind': 'as_of', 'table': 'items', 'by': 'item', 'columns': ['brand'], 'name': 'items'}]
        """
        tables = {}
        for table in self.tables:
            columns = {"time": table.time, "known_at": table.known_at, "id": table.id}
            tables[table.name] = {option: name for option, name in columns.items() if name is not None}
        entries = [{"kind": entry.kind, "table": entry.table.name, **entry._options()} for entry in self.entries]
        return {**self._options(), "tables": tables, "entries": entries}

    @classmethod
    def from_dict(cls, declaration: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`.

        Args:
            declaration: What `to_dict` gave, or the same from YAML or JSON.

        Example:
            >>> import sparkfeat as sf
            >>> brand = {"kind": "as_of", "table": "items", "by": "item", "columns": ["brand"]}
            >>> sf.EventFeatures.from_dict({"tables": {"items": {}}, "entries": [brand]}).columns
            ['items_brand']
        """
        options = _checked_keys("The event features", declaration, cls, further=["tables"])
        described = options.pop("tables", None)
        if not isinstance(described, Mapping):
            raise SparkfeatError(f"tables must map each table's name to its columns, but is {described!r:.80}.")
        tables = {name: table_from_dict(name, columns) for name, columns in described.items()}
        if isinstance(options["entries"], list):
            options["entries"] = [entry_from_dict(entry, tables) for entry in options["entries"]]
        return cls(**options)

    def save(self, path: PathLike) -> None:
        """Writes the declaration as one JSON file.

        Args:
            path: The file, as a path or a URL. A declaration that is there is replaced, and any other file is refused.

        Example:
            >>> import sparkfeat as sf
            >>> events = sf.EventFeatures([sf.AsOf(sf.EventTable("items"), by="item", columns=["brand"])])
            >>> events.save("events.json")
            >>> sf.EventFeatures.load("events.json") == events
            True
        """
        file = locate(path)
        earlier = read_if_there(file)
        if earlier and not FORMAT.wrote(earlier):
            raise SparkfeatError(f"{file} holds something other than event features. Choose another path.")
        write_whole(file, FORMAT.dump({"events": self.to_dict()}))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads the file that `save` wrote.

        Args:
            path: The file, as a path or a URL.

        Example:
            >>> import sparkfeat as sf
            >>> sf.EventFeatures([sf.AsOf(sf.EventTable("items"), by="item", columns=["brand"])]).save("events.json")
            >>> sf.EventFeatures.load("events.json").columns
            ['items_brand']
        """
        file = locate(path)
        content = read_if_there(file)
        if content is None:
            raise SparkfeatError(f"There is no file {file}. Give the path that EventFeatures.save wrote.")
        return cls.from_dict(FORMAT.parse(content, file)["events"])

    def __repr__(self) -> str:
        """One expression."""
        return self._as_python({table: repr(table) for table in self.tables})

    def __str__(self) -> str:
        """A program, with a variable for each table."""
        variables = {}
        for number, table in enumerate(self.tables):
            is_free = not keyword.iskeyword(table.name) and table.name not in ("sf", "events")
            variables[table] = table.name if table.name.isidentifier() and is_free else f"table_{number}_"
        lines = [f"{variable} = {table!r}" for table, variable in variables.items()]
        return "\n".join([*lines, f"events = {self._as_python(variables)}"])

    def _as_python(self, tables: Mapping[EventTable, str]) -> str:
        lines = []
        for entry in self.entries:
            comment = self._comment(entry)
            lines.append(f"{entry._as_python(tables[entry.table])},{comment and f'  # {comment}'}")
        lines += [f"# {comment}" for comment in self._closing_comments()]
        entries = [f"        {line}" for line in lines]
        options = [f"    {name}={value!r}," for name, value in self._options().items()]
        return "\n".join(["sf.EventFeatures(", "    [", *entries, "    ],", *options, ")"])

    def _comment(self, entry: Entry) -> str:
        """Why an entry is there. Only inferred ones have comments."""
        return ""

    def _closing_comments(self) -> list[str]:
        return []

    def _options(self) -> dict[str, str]:
        options = {"time": self.time, "delay": self.delay, "time_unit": self.time_unit}
        return {name: value for name, value in options.items() if value is not None}

    @property
    def _plan(self) -> Plan:
        delay = microseconds("delay", self.delay or "0s")
        return Plan(tuple(self.entries), self.time, delay, self.time_unit, "time_unit")

    @property
    def _without_outcomes(self) -> Self:
        """What a prediction needs. There must be some other entry."""
        return replace(self, entries=[entry for entry in self.entries if not isinstance(entry, Outcome)])

    def _check_inputs(self, features: Sequence[Feature]) -> None:
        refuse_outcomes_as_inputs(features, self.outcomes)
        causes = self._made_from([feature.columns[0] for feature in features if feature._is_label])
        for feature, column in input_reads(features):
            if column in causes:
                raise SparkfeatError(
                    f"Feature {feature.name!r} reads {column!r}, which gives the row's own label away: "
                    f"{causes[column]}. Leave the feature out."
                )

    def _made_from(self, labels: Sequence[str]) -> dict[str, str]:
        """The added columns that depend on a row's own label, also through an earlier entry, each with how."""
        causes: dict[str, str] = {}
        for entry in self.entries:
            for column in entry._row_columns:
                is_key = column in entry.by
                if column in labels:
                    how = "looks its events up by" if is_key else "takes the ratio of"
                    cause = f"{entry._label} {how} the label {column!r}"
                elif column in causes:
                    cause = causes[column]
                else:
                    continue
                names = [output.name for output in entry._outputs]
                if isinstance(entry, Window) and not is_key:
                    names = [name for name in names if name.startswith(f"{entry.name}_ratio_")]
                causes |= dict.fromkeys(names, cause)
        return causes

    def _require_distinct_names(self) -> None:
        names = [table.name for table in self.tables]
        for name in names:
            if names.count(name) > 1:
                raise SparkfeatError(
                    f"Two different tables are called {name!r}. Give one another name. Both may get the same data."
                )
        makers: dict[str, int] = {}
        for position, entry in enumerate(self.entries):
            for output in entry._outputs:
                folded = output.name.lower()  # Spark takes `a` and `A` for one name.
                if folded in makers:
                    raise _same_name_error(output.name, self.entries, makers[folded], position)
                makers[folded] = position

    def _require_inputs_from_the_past(self) -> None:
        """An entry may read a column that an earlier one added, unless that one looks ahead."""
        positions = {output.name: index for index, entry in enumerate(self.entries) for output in entry._outputs}
        if self.time in positions:
            raise SparkfeatError(f"time is {self.time!r}, which an entry adds. Give a column of the rows.")
        for index, entry in enumerate(self.entries):
            for name in entry._row_columns:
                if name in self.outcomes and not isinstance(entry, Outcome):
                    raise own_outcome_error(entry, name)
                if positions.get(name, -1) >= index:
                    raise SparkfeatError(
                        f"{entry._label} reads {name!r}, which no earlier entry adds. "
                        f"Put it after {self.entries[positions[name]]._label}, or give that another name=."
                    )


def _same_name_error(column: str, entries: Sequence[Entry], first: int, second: int) -> SparkfeatError:
    """`first` and `second` are the positions of the entries that add the column."""
    one, other = entries[first], entries[second]
    if first == second:
        cause = f"both are of {one._label}. Rename the table's column."
    elif one == other:
        cause = f"entries[{first}] and entries[{second}] are the same {one._label}. Leave one out."
    elif one.name == one._default_name() == other.name:
        options = [entry._options() | {"table": entry.table} for entry in (one, other)]
        names = [name for name in options[0] | options[1] if options[0].get(name) != options[1].get(name)]
        cause = (
            f"entries[{first}] and entries[{second}] differ in {' and '.join(names)}, but have the same default name, "
            f"{one.name!r}. Give one of them a name=."
        )
    else:
        cause = (
            f"one of entries[{first}], {one._label}, and one of entries[{second}], {other._label}. "
            "Give one of them another name=."
        )
    return SparkfeatError(f"Two new columns are called {column!r}: {cause}")


def table_from_dict(name: str, columns: Any) -> EventTable:
    """One of the `tables` of `EventFeatures.to_dict`."""
    return EventTable(name, **_checked_keys(f"The table {name!r}", columns or {}, EventTable, without=["name"]))


def entry_from_dict(entry: Any, tables: Mapping[str, EventTable]) -> Entry:
    """One of the `entries` of `EventFeatures.to_dict`."""
    kind = entry.get("kind") if isinstance(entry, Mapping) else None
    if not isinstance(kind, str) or kind not in KINDS:
        raise SparkfeatError(f"An entry must be a mapping whose kind is one of {listed(KINDS)}, but is {entry!r:.200}.")
    options = _checked_keys(f"An entry of the kind {kind!r}", entry, KINDS[kind], further=["kind"])
    del options["kind"]
    name = options.pop("table")
    if not isinstance(name, str) or name not in tables:
        raise SparkfeatError(f"There is no table {name!r} among the tables. {suggest(name, tables)}")
    return KINDS[kind](tables[name], **options)


def _checked_keys(
    what: str, given: Any, cls: type, further: Sequence[str] = (), without: Sequence[str] = ()
) -> dict[str, Any]:
    """A copy of the mapping, if its keys are the arguments of `cls`."""
    options = [option for option in fields(cls) if option.name not in without]
    known = [*(option.name for option in options), *further]
    if not isinstance(given, Mapping):
        raise SparkfeatError(f"{what} must be a mapping of {', '.join(known)}, but is {given!r:.200}.")
    for name in given:
        if name not in known:
            raise SparkfeatError(f"{what} has no option {name!r}. {suggest(name, known)}")
    for option in options:
        if option.default is MISSING and option.name not in given:
            raise SparkfeatError(f"{what} needs the option {option.name!r}. Add it.")
    return dict(given)
