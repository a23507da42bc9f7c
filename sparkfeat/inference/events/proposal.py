"""`infer_events`, and its result: `EventFeatures` that print with their reasons."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError, listed, warn
from sparkfeat.events.entries import AsOf, Entry, EventTable, Recent, Window
from sparkfeat.events.features import EventFeatures
from sparkfeat.events.local import added_columns, require_one_unit
from sparkfeat.events.plan import ALWAYS
from sparkfeat.inference.events import leaks
from sparkfeat.inference.events.bins import Binner, target_of
from sparkfeat.inference.events.candidates import Candidate, list_candidates, write_entries
from sparkfeat.inference.events.inputs import Link, Question, Scan, find_links, open_locally
from sparkfeat.inference.events.roles import Role, find_roles
from sparkfeat.inference.events.sampling import EventSample, sample_events
from sparkfeat.inference.events.selection import Selector
from sparkfeat.inference.events.survey import Survey, survey_tables, warn_of_column
from sparkfeat.inference.labels import choose_label
from sparkfeat.inference.proposal import label_name
from sparkfeat.markup import printable

_KEY = "a key for a later entry"

_MOST_COLUMNS = 48
_MOST_LISTS = 3
_COLUMNS_PER_JOIN = 150
_MOST_HELD = 800  # Of the candidates' bins. Those that can gain least by themselves make room.


def infer_events(
    rows: Any,
    tables: Mapping[EventTable, Any],
    *,
    time: str,
    label: str,
    keys: Sequence[str] | Mapping[str, Any],
    delay: str | None = None,
    time_unit: str | None = None,
    options: Mapping[Any, Any] | None = None,
) -> "InferredEvents":
    """Proposes features over time from related tables, and keeps those that help to predict later rows.

    On a sample, it tries windows, ratios, filters, recent values and as-of attributes, by each key and by pairs of
    keys. It keeps up to a few dozen. It refuses a table that holds the label and has no `known_at`, and raises an
    error if nothing helps.

    Args:
        rows: The training rows, as anything that `fit` takes. For Spark, use `sparkfeat.spark.infer_events`.
        tables: Each `EventTable` with its data, likewise. The rows may be one of them.
        time: The column of the rows that says when each is to be predicted.
        label: The column to predict. Rows that have none are skipped.
        keys: The rows' columns to look up by. Where tables have other names for one, give a mapping, as in
            `{"user": "buyer"}`, or for each table, as in `{"user": {"users": "id"}}`.
        delay: As in `EventFeatures`.
        time_unit: As in `EventFeatures`.
        options: As in `EventFeatures.join`.

    Returns:
        `EventFeatures` that print as Python to paste and edit, with a reason for each entry. `reasons` has those by
        the new column's name, and `left_out` says why a table's column was not tried.

    Example:
        >>> import numpy as np
        >>> import sparkfeat as sf
        >>> random = np.random.default_rng(0)
        >>> plans = {"user": np.arange(200), "seats": random.integers(1, 50, 200), "age": random.integers(18, 80, 200)}
        >>> user = random.integers(0, 200, 1000)
        >>> rows = {"user": user, "at": np.arange(1000), "buys": random.random(1000) < plans["seats"][user] / 60}
        >>> tables = {sf.EventTable("plans"): plans}
        >>> sf.infer_events(rows, tables, time="at", label="buys", keys=["user"], time_unit="s").columns
        ['plans_seats']
    """
    question = Question.of(tables, time, label_name(label), keys, delay, time_unit, options)
    return propose_events(question, *open_locally(question, rows))[0]


class InferredEvents(EventFeatures):
    """It equals the plain `EventFeatures` with the same entries."""

    reasons: Mapping[str, str] = MappingProxyType({})
    left_out: Mapping[str, str] = MappingProxyType({})
    _shares: Mapping[str, float] = MappingProxyType({})
    _summary: str = ""

    __hash__ = EventFeatures.__hash__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, EventFeatures):
            return NotImplemented
        return (self.entries, self._options()) == (other.entries, other._options())

    def _comment(self, entry: Entry) -> str:
        names = [output.name for output in entry._outputs if output.name in self._shares]
        if not names:
            return _KEY if any(output.name in self.reasons for output in entry._outputs) else ""
        shares = [_percent(self._shares[name]) for name in names]
        if len(entry._outputs) > 1 and not isinstance(entry, Recent):
            shares = [f"{share} ({name[len(entry.name) + 1 :]})" for share, name in zip(shares, names, strict=True)]
        return printable(_reason(", ".join(shares), entry.table))

    def _closing_comments(self) -> list[str]:
        left_out = [f"  {name!r}: {printable(reason)}" for name, reason in self.left_out.items()]
        return [*filter(None, [self._summary]), *(["Left out:", *left_out] if left_out else [])]


class _Binned(NamedTuple):
    candidate: Candidate
    bins: np.ndarray
    gain: float


def propose_events(
    question: Question, rows: Scan, tables: Mapping[EventTable, Scan], stop: int = -ALWAYS
) -> tuple[InferredEvents, EventSample]:
    """The proposal, and the sample that it came from. Only the rows before the time `stop` count."""
    links = check_tables(question, rows, tables)
    sample = sample_events(question, rows, tables, links, stop)
    require_one_unit(_declared(question, _plain_entries(links))._plan, sample.rows, sample.tables)
    search = _Search(question, sample, leaks.labels_by_name(question, tables))
    for link in links:
        if link not in sample.reach:
            search.left_out[f"{link.table.name}.{link.theirs}"] = "its values have too many events for a sample"
    return search.run(), sample


def check_tables(question: Question, rows: Scan, tables: Mapping[EventTable, Scan]) -> list[Link]:
    """Finds the links. Before any table is read, it refuses what the columns' names and types show to be wrong."""
    links = find_links(question, rows, tables)
    leaks.labels_by_name(question, tables)
    plan = _declared(question, _plain_entries(links))._plan
    plan._clock(f"{question.time!r} of the rows", rows.types[question.time])
    plan.passes(rows.stated_types, {table: tables[table].stated_types for table in plan.tables})
    return links


def _plain_entries(links: Sequence[Link]) -> list[Entry]:
    """A count for each link from the rows."""
    return [
        Window(link.table, {link.own: link.theirs}, functions="count", windows=window, name=f"\0{number}")
        for number, link in enumerate(links)
        for window in ["1d" if link.table._time_columns else "all"]
        if link.via is None
    ]


def _declared(question: Question, entries: Sequence[Entry]) -> InferredEvents:
    return InferredEvents(entries, question.time, delay=question.delay, time_unit=question.time_unit)


def join_sample(events: EventFeatures, sample: EventSample) -> dict[str, pa.Array]:
    """The columns that the entries add to the sampled rows."""
    return added_columns(events._plan, sample.rows, {table: sample.tables[table] for table in events.tables})


class _Search:
    def __init__(self, question: Question, sample: EventSample, named_labels: Mapping[EventTable, set[str]]) -> None:
        self._question, self._sample = question, sample
        rows = sample.rows.columns
        label, _ = choose_label(question.label, [rows[question.label]])
        self._label = leaks.LabelCheck(label, rows[question.label])
        target = target_of(label, rows[question.label])
        surveys, self.left_out = survey_tables(question, sample, named_labels, label, target.values[0])
        self._surveys = {survey.table: survey for survey in surveys}
        self._binner = Binner(sample.times, [rows[key] for key in question.keys], target, question.label)
        self._own = self._own_roles()

    def run(self) -> InferredEvents:
        candidates = list_candidates(list(self._surveys.values()), self._own)
        shares, gain = self._selected(candidates)
        while giveaways := self._giveaways(shares):
            candidates = [candidate for candidate in candidates if giveaways.isdisjoint(_sources(candidate))]
            shares, gain = self._selected(candidates)
        if not shares:
            raise self._nothing_helps(len(candidates))

        entries, names = write_entries(shares, self._sample.rows.names)
        events = _declared(self._question, entries)
        by_name = {names[candidate]: share for candidate, share in shares.items()}
        reasons = dict.fromkeys(names.values(), _KEY)
        reasons |= {names[one]: _reason(_percent(share), one.table) for one, share in shares.items()}
        summary = (
            f"These {len(shares)} of {len(candidates):,} tried columns lower the loss by {gain:.1%}, "
            f"on {self._held_out} of {len(self._sample.times):,} sampled rows"
        )
        notes = {"reasons": reasons, "left_out": self.left_out, "_shares": by_name, "_summary": summary}
        for name, value in notes.items():
            object.__setattr__(events, name, value)
        return events

    @property
    def _held_out(self) -> str:
        return "the later part" if self._binner.is_by_time else "a held-out part"

    def _own_roles(self) -> dict[str, Role]:
        """Of the rows' columns that a model could read. A key with many values is what the candidates describe."""
        question, rows = self._question, self._sample.rows
        names = sorted(rows.columns.keys() - {question.time, question.label, *rows.outcomes})
        roles = find_roles({name: rows.columns[name] for name in names}, question.keys)
        return {
            name: role
            for name, role in roles.items()
            if role is not Role.TIME and not (role is Role.ID and name in question.keys)
            if name.casefold() != question.label.casefold() and not self._label.is_given_away_by(rows.columns[name])
        }

    def _selected(self, candidates: Sequence[Candidate]) -> tuple[dict[Candidate, float], float]:
        """As in `Selection`. The lists are chosen last."""
        binner, rows = self._binner, self._sample.rows.columns
        own = [*binner.of_times(), *(self._bins(rows[name], role) for name, role in self._own.items())]
        selector = Selector(np.array(own), binner.target, binner.earlier, binner.clusters)
        shares, gain = self._chosen([c for c in candidates if c.kind is not Recent], selector, _MOST_COLUMNS)
        if lists := [candidate for candidate in candidates if candidate.kind is Recent]:
            # A list is costly, and could help just by telling whose row it is. So it must add to the keys themselves.
            selector.learn([binner.of_categories(rows[key]) for key in self._question.keys])
            of_lists, further_gain = self._chosen(lists, selector, _MOST_LISTS)
            shares, gain = shares | of_lists, gain + further_gain
        return shares, gain

    def _chosen(
        self, candidates: Sequence[Candidate], selector: Selector, most: int
    ) -> tuple[dict[Candidate, float], float]:
        """As in `Selection`."""
        held = self._screened(candidates, selector)
        selection = selector.select([one.bins for one in held], [one.candidate.family for one in held], most)
        shares: dict[Candidate, float] = {}
        for index, share in sorted(selection.shares.items()):
            shares[held[index].candidate] = max(share, shares.get(held[index].candidate, 0))
        return shares, selection.gain

    def _screened(self, candidates: Sequence[Candidate], selector: Selector) -> list[_Binned]:
        """The bins of the most promising candidates, in their order."""
        held: list[_Binned] = []
        seen = set()
        for start in range(0, len(candidates), _COLUMNS_PER_JOIN):
            new = []
            for candidate, bins in self._computed(candidates[start : start + _COLUMNS_PER_JOIN]):
                if (digest := hashlib.sha1(bins.tobytes(), usedforsecurity=False).digest()) not in seen and np.ptp(
                    bins
                ):
                    seen.add(digest)
                    new.append((candidate, bins))
            gains = selector.screen(np.array([bins for _, bins in new])) if new else np.zeros(0)
            held += [_Binned(*pair, gain) for pair, gain in zip(new, gains, strict=True)]
            best = sorted(range(len(held)), key=lambda index: -held[index].gain)[:_MOST_HELD]
            held = [held[index] for index in sorted(best)]
        return held

    def _computed(self, candidates: Sequence[Candidate]) -> Iterator[tuple[Candidate, np.ndarray]]:
        """The bins of those that are safe. A list has several, for what a network could take from it."""
        entries, names = write_entries(candidates, self._sample.rows.names)
        columns = join_sample(_declared(self._question, entries), self._sample)
        for candidate in candidates:
            values, survey = columns[names[candidate]], self._surveys[candidate.table]
            if candidate.kind is Recent:
                for bins in self._binner.of_lists(values, self._own_item(candidate)):
                    yield candidate, bins
            elif not self._is_copy(candidate, values, survey):
                is_value = candidate.kind is AsOf or candidate.function == "last"
                bins = self._bins(values, survey.roles[str(candidate.column)] if is_value else Role.AMOUNT)
                # Where the label itself has a trend, its own past is what follows that.
                if candidate.column in survey.labels or not self._binner.follows_time(bins):
                    yield candidate, bins

    def _bins(self, values: pa.Array, role: Role) -> np.ndarray:
        is_amount = role in (Role.AMOUNT, Role.FLAG)
        return self._binner.of_amounts(values) if is_amount else self._binner.of_categories(values)

    def _own_item(self, candidate: Candidate) -> pa.Array | None:
        """The rows' column of the same items as the list."""
        links = [link for link in self._sample.reach if link.table == candidate.table and link.via is None]
        name = next((link.own for link in links if link.theirs == candidate.column), str(candidate.column))
        is_known = name in self._own or name in self._question.keys
        return self._sample.rows.columns[name] if is_known and self._own.get(name) is not Role.AMOUNT else None

    def _is_copy(self, candidate: Candidate, values: pa.Array, survey: Survey) -> bool:
        """Whether a dimension's column gives the label away. Its rows may have been overwritten since their time."""
        is_static = any(route.is_static for route in survey.routes if route.links == candidate.links)
        is_unguarded = not survey.table._time_columns or (is_static and candidate.column and not survey.table.known_at)
        name = survey.table.name + (f".{candidate.column}" if candidate.column else "")
        if is_unguarded and name not in self.left_out and self._label.is_given_away_by(values):
            self.left_out[name] = f"it gives away the label {self._question.label!r}"
            warn_of_column(survey.table, candidate.column, self.left_out[name])
        return name in self.left_out

    def _giveaways(self, shares: Mapping[Candidate, float]) -> set[str]:
        """Leaves out the source of the strongest chosen column that `infer_features` would take for a leak.

        All that is made from that source goes, since another window of it would leak a little less, and pass.
        """
        if not shares:
            return set()
        entries, names = write_entries(shares, self._sample.rows.names)
        columns = join_sample(_declared(self._question, entries), self._sample)
        for candidate in sorted(shares, key=lambda candidate: -shares[candidate]):
            values = columns[names[candidate]]
            if family(type_name(values.type)) and self._label.is_given_away_by(values):
                source = _sources(candidate)[-1]
                alone, _ = write_entries([candidate], self._sample.rows.names)
                self.left_out[source] = (
                    f"{names[candidate]!r}, which is made from it, gives away the label {self._question.label!r}. "
                    f"If its events are known at their times, put it back with {' and '.join(map(repr, alone))}, "
                    "and declare its feature yourself"
                )
                warn(f"{source!r} is left out: {self.left_out[source]}.")
                return {source}
        return set()

    def _nothing_helps(self, tried: int) -> SparkfeatError:
        unmatched = [table.name for table, survey in self._surveys.items() if not survey.routes]
        causes = [f" No event of {listed(unmatched)} has a row's key and comes before the last row."] * bool(unmatched)
        causes += [f" {name!r} was left out: {reason}." for name, reason in self.left_out.items()]
        return SparkfeatError(
            f"No event feature helps to predict {self._question.label!r}: of {tried:,} that were tried on "
            f"{len(self._sample.times):,} rows, none lowers the loss on {self._held_out} of them by more than chance, "
            f"beyond the rows' own columns.{''.join(causes)} Check the keys and the times, give more rows or other "
            "tables, or train on the rows alone."
        )


def _sources(candidate: Candidate) -> list[str]:
    """Its table, and then the columns that it reads, as `left_out` names them."""
    columns = [candidate.column, candidate.where[0] if candidate.where else None]
    return [candidate.table.name, *(f"{candidate.table.name}.{name}" for name in columns if name is not None)]


def _reason(shares: str, table: EventTable) -> str:
    return f"shuffled, the loss rises {shares}" + ("" if table._time_columns else "; taken as always known")


def _percent(share: float) -> str:
    if share > 9.99:  # Of a loss that is all but zero.
        return "over 999%"
    return f"{share:.2%}" if share < 0.01 else f"{share:.1%}" if share < 0.1 else f"{share:.0%}"
