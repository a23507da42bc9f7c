"""`infer_features`: from a sample of a table to a list of features, which prints as Python.

`sample` draws the rows, `labels` chooses the task and finds leaks, and `kinds` chooses each other column's feature.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from sparkfeat.columns.arrays import column_name
from sparkfeat.columns.numbers import read_matrix
from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError, some_text, warn
from sparkfeat.features import Numeric, Timestamp
from sparkfeat.features.base import Feature
from sparkfeat.features.specs import given_options, options_of
from sparkfeat.fitted.layout import X_CAT, X_NUM, Y, batch_key
from sparkfeat.inference.kinds import Choice, choose
from sparkfeat.inference.labels import SampledLabel, Suspicion, choose_label, is_copy, suspect
from sparkfeat.inference.sample import Sample, sample_table
from sparkfeat.markup import printable


def infer_features(data: Any, *, label: str | int | None = None, **options: Any) -> "InferredFeatures":
    """Proposes a feature for each column, from its type, its name and a random sample of up to 100,000 rows.

    It leaves out a row id, and a column that gives the label away, and warns of each. It also leaves out each
    `Outcome` of a join that is not the label.

    Args:
        data: A table or a path, as in `fit`. For a Spark DataFrame, use `sparkfeat.spark.infer_features`.
        label: The column to predict. Its task follows from all its values.
        options: As in `fit`.

    Returns:
        A list of features, ready for `fit`. It prints as Python to paste and edit, with the reason for each choice and
        for each column that was left out. `reasons` and `left_out` have those by the column's name.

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
    return propose(sample_table(data, label, options), label)


class InferredFeatures(list[Feature]):
    """`reasons` says why each feature was chosen, and `left_out` why a column has none. Both go by column."""

    def __init__(self, choices: dict[str, Choice]) -> None:
        super().__init__(choice.feature for choice in choices.values() if choice.feature)
        self.reasons = {column: choice.reason for column, choice in choices.items() if choice.feature}
        self.left_out = {column: choice.reason for column, choice in choices.items() if not choice.feature}
        self._chosen = list(self)

    def _comment(self, feature: Any) -> str:
        """A feature that the user has put in has none."""
        return f"  # {printable(self.reasons[feature.columns[0]])}" if feature in self._chosen else ""

    def _left_out_comments(self) -> list[str]:
        lines = [f"#   {column!r}: {printable(reason)}" for column, reason in self.left_out.items()]
        return ["# Left out:", *lines] if lines else []

    def __repr__(self) -> str:
        lines = [f"{_as_python(feature)},{self._comment(feature)}" for feature in self]
        return "[\n" + "".join(f"    {line}\n" for line in lines + self._left_out_comments()) + "]"


def label_name(label: Any) -> str | None:
    return None if label is None else some_text("label, the name of a column,", column_name(label))


def propose(sample: Sample, label: str | None) -> InferredFeatures:
    """The features for a sample, which Spark may have drawn too."""
    of_label, sampled_label = {}, None
    if label is not None:
        if label in sample.left_out:
            raise SparkfeatError(f"Label {label!r} cannot be read: {sample.left_out[label]}.")
        feature, reason = choose_label(label, sample.scan(label))
        of_label[label] = Choice(feature, reason)
        sampled_label = SampledLabel(feature, sample.columns[label])

    clashing = _clashing_names(sample.columns)
    choices = {}
    for column in sample.columns:
        if column in clashing and column != label:
            choices[column] = Choice(None, "Spark needs a name that no other column has, whatever the case")
        elif column in sample.outcomes and column != label:
            choices[column] = Choice(None, "it is an Outcome, and so sees the future")
        elif column != label:
            choices[column] = _checked_choice(column, sample, sampled_label)
    choices |= {column: Choice(None, reason) for column, reason in sample.left_out.items()}
    if not any(choice.feature for choice in choices.values()):
        reasons = ". ".join(f"{column!r}: {choice.reason}" for column, choice in choices.items())
        raise SparkfeatError(
            f"Cannot infer features: {sample.where} has no column to learn from. {reasons or 'It has only the label'}."
        )
    return InferredFeatures(_with_distinct_names(choices, sample) | of_label)


def _checked_choice(column: str, sample: Sample, label: SampledLabel | None) -> Choice:
    """The column's feature, or none if it leaks the label. It gives the warnings."""
    choice = choose(column, sample, label)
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
    return Choice(choice.feature, f"{choice.reason}; it explains {suspicion.share:.0%} of the label")


def _with_distinct_names(choices: dict[str, Choice], sample: Sample) -> dict[str, Choice]:
    """Renames each feature that would make an output or a batch key that another has.

    A `Timestamp` of `at` makes `at_hour`, which may be a column too. Lists named `a b` and `a_b` would both have the
    batch key `a_b`. Case does not count, since Spark ignores it.
    """
    names = {column.lower() for column in sample.columns}
    keys = {X_CAT, X_NUM, Y}
    renamed = dict(choices)
    for column in sorted(choices, key=lambda column: batch_key(column) != column):  # `a_b` has the first claim.
        chosen = choices[column].feature
        if chosen is None:
            continue
        stem = f"{column}_part" if isinstance(chosen, Timestamp) else f"{column}_values"
        for name in itertools.chain([column, stem], (f"{stem}{number}" for number in itertools.count(2))):
            feature = replace(chosen, name=name)
            own_names = _output_names(feature, sample.columns[column]) - {column.lower()}
            key = batch_key(name).lower()
            own_keys = {key, f"{key}_length"} if feature._has_steps else set()
            if names.isdisjoint(own_names) and keys.isdisjoint(own_keys):
                break
        names |= own_names
        keys |= own_keys
        renamed[column] = replace(choices[column], feature=feature)
    return renamed


def _output_names(feature: Feature, values: pa.Array) -> set[str]:
    """The feature's name, and those that its outputs may have, in lower case."""
    suffixes = [""]
    if isinstance(feature, Timestamp):
        suffixes += [f"_{part}{wave}" for part in feature.parts for wave in ("", "_sin", "_cos")]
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
