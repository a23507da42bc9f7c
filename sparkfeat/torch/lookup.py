"""`StoreLookup`: adds a run's features over time to requests, from an `EventStore`."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sparkfeat.columns.arrays import column_names, holds, instants_without_zone, is_table, read_columns
from sparkfeat.columns.keys import of_one_type
from sparkfeat.columns.types import type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.events.entries import Recent
from sparkfeat.events.features import EventFeatures
from sparkfeat.events.tables import open_rows
from sparkfeat.features.numeric import Numeric
from sparkfeat.features.sequence import LengthCheck
from sparkfeat.features.sequence import Sequence as SequenceFeature
from sparkfeat.features.timestamp import Timestamp
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.reading import TABLE, ColumnReader, StoredReading
from sparkfeat.sources.base import Source
from sparkfeat.sources.open import open_source
from sparkfeat.storage.paths import PathLike
from sparkfeat.store.client import Client, declaration_of, difference
from sparkfeat.store.reading import added_columns
from sparkfeat.store.store import EventStore

Columns = dict[str, pa.Array]

_GIVE_A_STORE = "give store= to Predictor.load, or join the rows first with predictor.events.join(rows, tables)"
_FORMATS = {"time": ("date_format", "day_first"), "number": ("decimal",)}  # The reading options for each need.


class StoreLookup:
    """It reads nothing until it is given rows, and threads may share it.

    Attributes:
        store: The store, opened.
        request_columns: What the rows must bring, with the keys and the time.
    """

    def __init__(self, store: EventStore | PathLike, events: EventFeatures | None, inputs: FittedFeatures) -> None:
        if events is None or events.outcomes == events.columns:
            raise SparkfeatError(
                "The model reads no features over time, so there is nothing to look up in a store. Leave store= out, "
                "or give events= to train or save_run."
            )
        self.store = store if isinstance(store, EventStore) else EventStore(events, store)
        self._client = self.store._client
        _require_declaration(self._client, events)
        self._inputs = inputs
        self._needs = self._client.plan.row_needs()
        self._added = frozenset(self._client.plan.columns)
        self._derived = derived_inputs(events, inputs)
        self.request_columns = request_columns(events, inputs)
        self._reader = self._text_reader({})

    def require_unjoined(self, present: Iterable[Any]) -> None:
        for name in present:
            if name in self._added:
                raise SparkfeatError(
                    f"The rows have the column {name!r}, which this predictor looks up in its store. Drop it, or "
                    "predict joined rows with a predictor that has no store."
                )

    def read(self, data: Any, names: Sequence[str]) -> Columns:
        """Some of the `request_columns`, of a table in memory."""
        columns = self._inputs._read_table(data, names)
        for name in columns.keys() & self._needs.keys() & set(instants_without_zone(data)):
            columns[name] = columns[name].cast(pa.timestamp(columns[name].type.unit, "UTC"))
        return columns

    def open(
        self, data: Any, fitted: FittedFeatures, options: Mapping[str, Any], further: Sequence[str] = ()
    ) -> Source:
        """Any table or path of requests. `fitted` are the inputs, or all the features to read the labels too."""
        own = [name for name in fitted._input_columns if name not in self._derived]
        source = open_source(data, fitted, list(dict.fromkeys([*self.request_columns, *own, *further])), options)
        self.require_unjoined(source.columns)
        source.column_types(self.request_columns)
        waiting = [feature.name for feature in self._inputs.features if set(feature.columns) & set(self._derived)]
        if len(waiting) < len(self._inputs.features):
            source.require_encodable(self._inputs._without(waiting))
        return source

    def joined_chunks(
        self, data: Any, options: Mapping[str, Any], rows: int, further: Sequence[str] = ()
    ) -> Iterator[Columns]:
        """The requests with their features, so many rows at a time. No rows give one chunk.

        `further` names more columns, of the requests or of the store.
        """
        added = [name for name in further if name in self._added]
        names = list(dict.fromkeys([*self.request_columns, *(name for name in further if name not in added)]))
        parts: Iterable[Columns]
        if is_table(data) and not options:
            self.require_unjoined(column_names(data))
            parts = [self.read(data, names)]
        else:
            source = self.open(data, self._inputs, options, names)
            batches = source.batches(names)
            first = next(batches, dict.fromkeys(names, ()))
            parts = (read_columns(batch, names) for batch in itertools.chain([first], batches))
        for part in parts:
            for start in range(0, max(len(part[names[0]]), 1), rows):
                yield self.joined({name: values.slice(start, rows) for name, values in part.items()}, options, added)

    def joined(
        self, columns: Columns, options: Mapping[str, Any] | None = None, further: Sequence[str] = ()
    ) -> Columns:
        """The columns, with the derived ones that the features read and `further` ones. `options` are for reading."""
        needed = {name: columns[name] for name in self._needs}
        reader = self._text_reader(options) if options else self._reader
        if reader:
            texts = [name for name in reader.parsed_types if type_name(needed[name].type) == "string"]
            needed |= reader.read({name: needed[name] for name in texts})
        table = pa.table({name: of_one_type(values, name) for name, values in needed.items()})
        rows = open_rows(table, self._client.plan)
        # As for a feature, the text `7` is the id 7. JSON has no other way to send a long id or a date.
        rows = replace(rows, untyped=frozenset(name for name, type_ in rows.types.items() if type_ == "string"))
        return columns | read_columns(
            added_columns(self._client, rows), list(dict.fromkeys([*self._derived, *further]))
        )

    def added_from(self, columns: Iterable[str]) -> set[str]:
        """The derived columns whose values follow from these alone."""
        plan, known = self._client.plan, set(columns)
        for entry in plan.entries:
            clock = [plan.time] if entry.table._time_columns else []
            if known.issuperset([*entry._row_columns, *clock]):
                known.update(output.name for output in entry._outputs)
        return known & self._added

    def _text_reader(self, options: Mapping[str, Any]) -> ColumnReader | None:
        """Reads a time or a number that is text as the fit did, whether or not a feature reads it too."""
        fit = self._inputs._stored_reading or StoredReading(TABLE, {}, {})
        given = {name: value for name, value in options.items() if value is not None}
        formats = {}
        for name, need in self._needs.items():
            choices = [given, fit.columns.get(name, {}), fit.options]
            found = [{option: own[option]} for own in choices for option in _FORMATS.get(need, ()) if option in own]
            if found or (need in _FORMATS and name in fit.columns):
                formats[name] = {"unit": fit.unit_of(name)} | (found[0] if found else {})
        if not formats:
            return None
        date_format = {name: given[name] for name in given.keys() & {"date_format"}}
        reading = StoredReading(TABLE, fit.options | date_format, formats)
        times = [Timestamp(name, parts=["month"]) for name in formats if self._needs[name] == "time"]
        numbers = [Numeric(name) for name in formats if self._needs[name] == "number"]
        return ColumnReader(reading, [*times, *numbers], {})


def derived_inputs(events: EventFeatures, inputs: FittedFeatures) -> list[str]:
    """The columns that the features read and the declaration adds, or fields of those."""
    added = events.columns
    return [name for name in inputs._input_columns if name in added or any(holds(root, name) for root in added)]


def check_of_recent_lists(events: EventFeatures, inputs: FittedFeatures) -> LengthCheck | None:
    """Holds the lists of each `Recent` to one length. None if the features' own `in_step_with` does all of that."""
    linked = []
    for entry in events.entries:
        columns = [output.name for output in entry._outputs] if isinstance(entry, Recent) else []
        lists = [own for own in inputs.features if isinstance(own, SequenceFeature) and own.columns[0] in columns]
        leaders = [own for own in lists if own.in_step_with is None and own.width is None]
        if len(leaders) > 1:
            linked += [leaders[0], *(replace(own, in_step_with=leaders[0].name) for own in leaders[1:])]
    return LengthCheck(linked, inputs._source_types) if linked else None


def request_columns(events: EventFeatures, inputs: FittedFeatures) -> list[str]:
    """The keys, the time, and the rows' own columns that the features read."""
    derived = derived_inputs(events, inputs)
    own = [name for name in inputs._input_columns if name not in derived]
    return list(dict.fromkeys([*events._without_outcomes._plan.row_needs(), *own]))


@contextlib.contextmanager
def explaining_derived(derived: Sequence[str], way_out: str = _GIVE_A_STORE) -> Iterator[None]:
    """Around the reading of rows that were to be joined already. A reader knows nothing of derived columns."""
    try:
        yield
    except SparkfeatError as error:
        missing = [name for name in derived if str(error).startswith(f"Column {name!r} is not in")]
        if not missing:
            raise
        raise SparkfeatError(
            f"Column {missing[0]!r} is not in the data. It is one of the model's features over time: {way_out}."
        ) from None


def _require_declaration(client: Client, events: EventFeatures) -> None:
    wanted = declaration_of(events)
    if client.declaration != wanted:
        raise SparkfeatError(
            f"{client.where} has another declaration than the model: {difference(client.declaration, wanted)}. "
            "Fill a store for predictor.events."
        )
