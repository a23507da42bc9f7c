"""`infer_features`: from a sample of a table to a list of features, which prints as Python.

`sample` draws the rows, `labels` chooses the task and finds leaks, and `kinds` chooses each other column's feature.
Then `histories` ties lists to their item columns, and `encodings` adds what helps on held-out rows.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import column_name
from sparkfeat.columns.numbers import read_matrix, read_numbers
from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError, listed, require_columns, some_text, warn
from sparkfeat.events.entries import Entry, Recent, Window
from sparkfeat.events.features import EventFeatures
from sparkfeat.features import Categorical, GroupStats, Numeric, Sequence, TargetEncoded, Timestamp
from sparkfeat.features.base import Feature
from sparkfeat.features.specs import given_options, options_of
from sparkfeat.fitted.layout import X_CAT, X_NUM, Y, batch_key
from sparkfeat.inference.encodings import propose_encodings
from sparkfeat.inference.histories import in_vocabulary, item_columns
from sparkfeat.inference.joined import Origin, origins_of
from sparkfeat.inference.kinds import Choice, Evidence, as_times, choose
from sparkfeat.inference.labels import SampledLabel, Suspicion, choose_label, is_copy, suspect
from sparkfeat.inference.sample import Sample, sample_table
from sparkfeat.markup import printable

_MANY_KEYS = 1_000


def infer_features(
    data: Any,
    *,
    label: str | int | None = None,
    events: EventFeatures | None = None,
    time: str | None = None,
    **options: Any,
) -> "InferredFeatures":
    """Proposes features from the columns' types and names, and by trials on a random sample of up to 100,000 rows.

    The label tells codes from amounts where it can. Target encodings and counts, also of several columns together,
    are proposed where they lower the loss of held-out rows. So give it the training rows alone.

    It leaves out a row id, and a column that gives the label away, and warns of each. It also leaves out each
    `Outcome` of a join that is not the label.

    Args:
        data: A table or a path, as in `fit`. For a Spark DataFrame, use `sparkfeat.spark.infer_features`.
        label: The column to predict. Its task follows from all its values.
        events: The features over time that were joined to the rows. Their aggregates are then known to be amounts,
            and their lists to be in step. Their time is the default of `time`.
        time: The column by which the rows are split, if the model is to predict later rows. Nothing is then proposed
            that those will not repeat, such as the year, or that looks at later rows, as a target encoding does.
        options: As in `fit`.

    Returns:
        A list of features, ready for `fit`. It prints as Python to paste and edit, with the reason for each choice and
        for each column that was left out. `reasons` and `left_out` have those by the column's name, or by that of a
        further feature.

    Example:
        >>> import sparkfeat as sf
        >>> rows = {"store": [7, 9, 7], "clicks": [0, 4, 1], "country": ["NL"] * 3, "bought": [0, 1, 0]}
        >>> sf.infer_features(rows, label="bought")
        [
            sf.Categorical('store'),  # int64, 2 distinct, named as a code
            sf.Numeric('clicks', scale='quantile'),  # int64, named as an amount
            sf.Label('bought', task='binary'),  # 2 distinct, the positive class is 1
            # Left out:
            #   'country': it has one value
        ]
    """
    label = label_name(label)
    return propose(sample_table(data, label, options), label, events, time)


class InferredFeatures(list[Feature]):
    """`reasons` says why each feature was chosen, and `left_out` why a column has none."""

    def __init__(self, choices: dict[str, Choice]) -> None:
        super().__init__(choice.feature for choice in choices.values() if choice.feature)
        self.reasons = {column: choice.reason for column, choice in choices.items() if choice.feature}
        self.left_out = {column: choice.reason for column, choice in choices.items() if not choice.feature}
        self._chosen = {choice.feature.name: choice for choice in choices.values() if choice.feature}

    def _comment(self, feature: Any) -> str:
        """A feature that the user has put in has none."""
        choice = self._chosen.get(getattr(feature, "name", ""))
        return f"  # {printable(choice.reason)}" if choice and choice.feature == feature else ""

    def _left_out_comments(self) -> list[str]:
        lines = [f"#   {column!r}: {printable(reason)}" for column, reason in self.left_out.items()]
        return ["# Left out:", *lines] if lines else []

    def __repr__(self) -> str:
        lines = [f"{_as_python(feature)},{self._comment(feature)}" for feature in self]
        return "[\n" + "".join(f"    {line}\n" for line in lines + self._left_out_comments()) + "]"


def label_name(label: Any) -> str | None:
    return None if label is None else some_text("label, the name of a column,", column_name(label))


def propose(
    sample: Sample,
    label: str | None,
    events: EventFeatures | None = None,
    time: str | None = None,
    *,
    encodes_target: bool = True,
) -> InferredFeatures:
    """The features for a sample, which Spark may have drawn too.

    A training that holds out some of the fitted rows can have no target encoding, which `encodes_target` says.
    """
    if not isinstance(events, EventFeatures | None):
        raise SparkfeatError(f"events must be the EventFeatures that were joined to the rows, but is {events!r:.80}.")
    of_label, sampled_label = {}, None
    if label is not None:
        if label in sample.left_out:
            raise SparkfeatError(f"Label {label!r} cannot be read: {sample.left_out[label]}.")
        feature, reason = choose_label(label, sample.scan(label))
        of_label[label] = Choice(feature, reason)
        sampled_label = SampledLabel(feature, sample.columns[label])
    evidence = Evidence(sample, sampled_label, origins_of(events) if events else {}, _times(sample, events, time))

    barred = _barred_columns(sample, label, events)
    choices = {
        column: Choice(None, barred[column]) if column in barred else _checked_choice(column, evidence)
        for column in sample.columns
        if column != label
    }
    choices |= {column: Choice(None, reason) for column, reason in sample.left_out.items()}
    if not any(choice.feature for choice in choices.values()):
        reasons = ". ".join(f"{column!r}: {choice.reason}" for column, choice in choices.items())
        raise SparkfeatError(
            f"Cannot infer features: {sample.where} has no column to learn from. {reasons or 'It has only the label'}."
        )

    names = _Names(sample)
    choices = _in_step(_with_histories(names.of_columns(choices), evidence), evidence.origins)
    if events and label:
        choices |= _stale_keys(choices, evidence.sample, events, label)
    is_over_time = time is not None or bool(events and events.time)
    encodings = [] if is_over_time else _encodings(choices, evidence, encodes_target)
    return InferredFeatures(names.with_further(choices, encodings) | of_label)


def _times(sample: Sample, events: EventFeatures | None, time: str | None) -> np.ndarray | None:
    """The rows' time as numbers, if they are split by it. That of `events` may have been dropped after the join."""
    if time is None:
        if events is None or events.time not in sample.columns:
            return None
        time = events.time
    require_columns([some_text("time, the name of a column,", time)], sample.columns, sample.where)
    values = sample.columns[time]
    type_ = type_name(values.type)
    times = read_numbers(values, time) if family(type_) == "number" else as_times(time, values)
    if times is None:
        raise SparkfeatError(
            f"time is {time!r}, which holds {type_} such as {values[0].as_py()!r:.80}. "
            "Give a column of timestamps, dates or numbers."
        )
    return times


def _barred_columns(sample: Sample, label: str | None, events: EventFeatures | None) -> dict[str, str]:
    """Why each of some columns can be no input, whatever its values."""
    barred: dict[str, str] = {}
    if events:
        if not any(column in sample.columns for column in events.columns):
            raise SparkfeatError(
                f"The rows lack {listed(events.columns)}, which the event features add. "
                "Give the rows that events.join or EventJoiner returned."
            )
        for table in events.tables:
            if table.known_at and table.known_at not in (table.time, events.time):
                barred[table.known_at] = f"it says when a row of {table.name!r} became known, which is after its time"
        made = events._made_from([label]) if label else {}
        barred |= {column: f"it gives the row's own label away: {cause}" for column, cause in made.items()}
    outcomes = [*sample.outcomes, *(events.outcomes if events else ())]
    barred |= dict.fromkeys(outcomes, "it is an Outcome, and so sees the future")
    clashing = _clashing_names(sample.columns)
    return barred | dict.fromkeys(clashing, "Spark needs a name that no other column has, whatever the case")


def _checked_choice(column: str, evidence: Evidence) -> Choice:
    """The column's feature, or none if it leaks the label. It gives the warnings."""
    sample, label = evidence.sample, evidence.label
    choice = choose(column, evidence)
    if choice.is_worth_a_warning:
        warn(f"Column {column!r} is {'taken as categories' if choice.feature else 'left out'}: {choice.reason}.")
    if not (choice.feature and label):
        return choice
    values = sample.columns[column]
    is_equal = is_copy(values, sample.columns[label.column])
    suspicion = Suspicion(1.0, is_leak=True) if is_equal else suspect(choice.feature, values, label)
    if suspicion is None:
        return choice
    explains = f"by itself it explains {suspicion.share:.0%} of it"
    if suspicion.is_leak:
        reason = (
            f"it gives away the label {label.column!r}: {explains}. "
            f"If it is known at the time of a prediction, put it back with {_as_python(choice.feature)}"
        )
        warn(f"Column {column!r} is left out: {reason}.")
        return Choice(None, reason)
    warn(
        f"Column {column!r} tells much of the label {label.column!r}: {explains}. "
        "It is kept. Check that it is known at the time of a prediction."
    )
    return replace(choice, reason=f"{choice.reason}; it explains {suspicion.share:.0%} of the label")


def _with_histories(choices: dict[str, Choice], evidence: Evidence) -> dict[str, Choice]:
    features = {column: choice.feature for column, choice in choices.items() if choice.feature}
    tied = dict(choices)
    for history, column in item_columns(features, evidence.sample.columns, evidence.origins).items():
        item = replace(cast(Categorical, features[column]), vocabulary=features[column].name)
        tied[column] = replace(choices[column], feature=item)
        reason = f"{choices[history].reason}; earlier values of {column!r}"
        tied[history] = replace(choices[history], feature=in_vocabulary(features[history], item), reason=reason)
    return tied


def _in_step(choices: dict[str, Choice], origins: Mapping[str, Origin]) -> dict[str, Choice]:
    """Each further list of a `Recent` is in step with its first."""
    leaders: dict[Entry, str] = {}
    stepped = dict(choices)
    for column, origin in origins.items():
        feature = choices[column].feature if column in choices else None
        if isinstance(origin.entry, Recent) and isinstance(feature, Sequence):
            leader = leaders.setdefault(origin.entry, feature.name)
            if leader != feature.name:
                stepped[column] = replace(choices[column], feature=replace(feature, in_step_with=leader))
    return stepped


def _stale_keys(choices: dict[str, Choice], sample: Sample, events: EventFeatures, label: str) -> dict[str, Choice]:
    """An embedding would learn a key's labels of the training period, where a window has its latest ones.

    A key of few values stays, and so does one that shares its vocabulary with a history.
    """
    stale = {}
    for entry in events.entries:
        [key, *others] = entry.by
        if others or not isinstance(entry, Window) or label not in (entry.column, *entry.where) or key not in choices:
            continue
        feature = choices[key].feature
        is_own = isinstance(feature, Categorical) and not feature.vocabulary
        if is_own and len(pc.unique(sample.columns[key])) > _MANY_KEYS:
            reason = f"{entry.name!r} has its latest labels, where an embedding would go stale"
            stale[key] = Choice(None, f"{reason}. To embed it too, add {_as_python(feature)}")
    return stale


def _encodings(choices: dict[str, Choice], evidence: Evidence, encodes_target: bool) -> list[Choice]:
    sample, label = evidence.sample, evidence.label
    if not (label and label.can_tell):
        return []
    features = [feature for choice in choices.values() for feature in (choice.feature, choice.second)]
    categories = {own.column: sample.columns[own.column] for own in features if isinstance(own, Categorical)}
    numeric = {own.column: sample.columns[own.column] for own in features if isinstance(own, Numeric)}
    amounts = [read_numbers(values, column) for column, values in numeric.items() if family(type_name(values.type))]
    found = propose_encodings(categories, amounts, label, sample.rows)
    return [Choice(*own) for own in found if encodes_target or not isinstance(own.feature, TargetEncoded)]


class _Names:
    """Renames each feature that would make an output or a batch key that another has.

    A `Timestamp` of `at` makes `at_hour`, which may be a column too. Lists named `a b` and `a_b` would both have the
    batch key `a_b`. Case does not count, since Spark ignores it.
    """

    def __init__(self, sample: Sample) -> None:
        self._columns = sample.columns
        self._names = {column.lower() for column in [*sample.columns, *sample.left_out]}
        self._keys = {X_CAT, X_NUM, Y}

    def of_columns(self, choices: dict[str, Choice]) -> dict[str, Choice]:
        renamed = dict(choices)
        for column in sorted(choices, key=lambda column: batch_key(column) != column):  # `a_b` has the first claim.
            if feature := choices[column].feature:
                stem = f"{column}_part" if isinstance(feature, Timestamp) else f"{column}_values"
                renamed[column] = replace(choices[column], feature=self._claim(feature, stem, column))
        return renamed

    def with_further(self, choices: dict[str, Choice], encodings: list[Choice]) -> dict[str, Choice]:
        """A column's second feature follows its first, and the encodings come last. Those go by their own names."""
        named = {}
        for column, choice in choices.items():
            named[column] = choice
            if choice.second:
                kind = "amount" if isinstance(choice.second, Numeric) else "code"
                second = self._claim(choice.second, f"{column}_{kind}")
                named[second.name] = Choice(second, f"the same, as {kind}s")
        for encoding in encodings:
            assert encoding.feature
            feature = self._claim(encoding.feature, encoding.feature.name)
            named[feature.name] = replace(encoding, feature=feature)
        return named

    def _claim(self, chosen: Feature, stem: str, own_column: str | None = None) -> Feature:
        """It tries the name of the feature's own column, if it is the first of that, and then the stem."""
        numbered = (f"{stem}{number}" for number in itertools.count(2))
        for name in itertools.chain([own_column] if own_column else [], [stem], numbered):
            feature = replace(chosen, name=name)
            own_names = _output_names(feature, self._columns[feature.columns[0]]) - {(own_column or "").lower()}
            key = batch_key(name).lower()
            own_keys = {key, f"{key}_length"} if feature._has_steps else set()
            if self._names.isdisjoint(own_names) and self._keys.isdisjoint(own_keys):
                break
        self._names |= own_names
        self._keys |= own_keys
        return feature


def _output_names(feature: Feature, values: pa.Array) -> set[str]:
    """The feature's name, and those that its outputs may have, in lower case."""
    suffixes = [""]
    if isinstance(feature, Timestamp):
        suffixes += [f"_{part}{wave}" for part in feature.parts for wave in ("", "_sin", "_cos")]
    elif isinstance(feature, GroupStats):
        suffixes += [f"_{stat}" for stat in feature.stats]
    elif isinstance(feature, Numeric) and feature.missing_flag:
        suffixes.append("_missing")
    elif isinstance(feature, Numeric) and family(type_name(values.type)) is None:
        width = read_matrix(values.drop_null()[:1], feature.column).shape[1]
        suffixes += [f"[{position}]" for position in range(width)]
    return {f"{feature.name}{suffix}".lower() for suffix in suffixes}


def _clashing_names(columns: Iterable[str]) -> set[str]:
    counts = Counter(column.lower() for column in columns)
    return {column for column in columns if not column or counts[column.lower()] > 1}


def _as_python(value: Any) -> str:
    if not isinstance(value, Feature):
        return repr(list(value) if isinstance(value, tuple) else value)
    declared = options_of(type(value))
    arguments = []
    for name, option in given_options(value).items():
        arguments.append(f"{name}={_as_python(option)}" if declared[name].kw_only else _as_python(option))
    prefix = "sf." if type(value).__module__.startswith("sparkfeat.") else ""
    return f"{prefix}{type(value).__name__}({', '.join(arguments)})"
