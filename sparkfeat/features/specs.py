"""Works on declarations of any kind, with no data.

It converts a feature to JSON and back, checks that features can be fitted together, and says in which types they need
their columns. It also checks what a kind from another package encodes against what that kind declares.
"""

import importlib.metadata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, Field, replace
from typing import Any

import numpy as np

from sparkfeat.errors import SparkfeatError, listed, suggest
from sparkfeat.features.base import KINDS, Feature, fit_columns, input_columns, reads
from sparkfeat.features.outputs import Ids, Numbers, Output
from sparkfeat.statistics.keys import CountKeys
from sparkfeat.statistics.simple import NoteSpellings


def to_spec(feature: Feature, *, encoding_only: bool = False) -> dict[str, Any]:
    """The feature as JSON values, the form that it has in stored features and in a YAML configuration.

    `encoding_only` is for fingerprints. It leaves out the options that only the fit reads, and those that have their
    default, so that a kind can gain an option and keep its fingerprints.
    """
    spec: dict[str, Any] = {"kind": feature.kind}
    for name, option in options_of(type(feature)).items():
        value = getattr(feature, name)
        if encoding_only and (name in feature._fit_only or value == option.default):
            continue
        if isinstance(value, Feature):
            value = to_spec(value, encoding_only=encoding_only)
        spec[name] = list(value) if isinstance(value, tuple) else value
    return spec


def from_spec(spec: Any) -> Feature:
    if not isinstance(spec, Mapping) or not isinstance(spec.get("kind"), str):
        raise SparkfeatError(f"A feature must be a mapping whose kind is one of {listed(KINDS)}: {spec!r}.")
    options = dict(spec)
    kind = options.pop("kind")
    cls = _class_of(kind)
    known = options_of(cls)
    for name, value in options.items():
        if name not in known:
            raise SparkfeatError(f"A {kind} feature has no option {name!r}. {suggest(name, known)}")
        if isinstance(value, Mapping) and "kind" in value:
            options[name] = from_spec(value)
    for name, option in known.items():
        is_required = option.default is MISSING and option.default_factory is MISSING
        if is_required and name not in options:
            raise SparkfeatError(f"A {kind} feature needs the option {name!r}.")
    return cls(**options)


def _class_of(kind: str) -> type[Feature]:
    """A package can offer its kinds as entry points. To load one imports its class, which registers itself."""
    if kind not in KINDS:
        for plugin in importlib.metadata.entry_points(group="sparkfeat.kinds", name=kind):
            plugin.load()
    if kind not in KINDS:
        raise SparkfeatError(
            f"There is no feature kind {kind!r}. {suggest(kind, KINDS)} "
            "For a kind from another package, import its module first."
        )
    return KINDS[kind]


def options_of(cls: type[Feature]) -> dict[str, Field[Any]]:
    """`dataclasses.fields` finds none in a notebook's class that Spark 3.5 has sent, since their marks are copies."""
    declared: dict[str, Any] = cls.__dataclass_fields__
    return {name: option for name, option in declared.items() if repr(option._field_type) == "_FIELD"}


def given_options(feature: Feature) -> dict[str, Any]:
    """The options that a person would write to declare the feature, with the name last."""
    options = {}
    for name, option in options_of(type(feature)).items():
        if name != "name" and getattr(feature, name) != option.default:
            options[name] = getattr(feature, name)
    return options if type(feature)(**options).name == feature.name else options | {"name": feature.name}


def classes_of(features: Iterable[Feature]) -> set[type[Feature]]:
    """The classes that a process must register before it can load these features."""
    classes = set()
    for feature in features:
        nested = [value for value in vars(feature).values() if isinstance(value, Feature)]
        classes |= {type(feature), *classes_of(nested)}
    return classes


def check_features(features: Sequence[Feature]) -> None:
    """Refuses features that cannot be fitted together."""
    if not isinstance(features, list | tuple) or not features:
        raise SparkfeatError(f"features must be a list of at least one feature, but is {features!r}.")
    names: set[str] = set()
    for feature in features:
        if not isinstance(feature, Feature):
            raise SparkfeatError(f"{feature!r} is not a feature. Declare it, as in Categorical('origin').")
        if feature.name in names:
            raise SparkfeatError(f"Two features are called {feature.name!r}. Give one a name=.")
        names.add(feature.name)
    weights = [feature.name for feature in features if not feature._is_input and not feature._is_label]
    if len(weights) > 1:
        raise SparkfeatError(f"There can be one Weight, but there are {listed(weights)}. Use keep= for the others.")
    for feature in features:
        feature._check_others(features)
    settle_vocabularies(features)


def refuse_labels_as_inputs(features: Sequence[Feature]) -> None:
    """Only a new fit calls it, so that stored declarations still open."""
    labels = {feature.columns[0] for feature in features if feature._is_label}
    for feature in features:
        read = labels.intersection(feature.columns)
        if feature._is_input and read:
            raise SparkfeatError(
                f"Feature {feature.name!r} reads the label {min(read)!r}, so each row's inputs would hold its own "
                "label. Leave it out. For the label's mean among other rows, give it as the target of a TargetEncoded."
            )


def settle_vocabularies(features: Sequence[Feature]) -> dict[str, CountKeys]:
    """The options of each vocabulary, by its name. It refuses features that disagree about them."""
    given = given_vocabularies(features)
    requests = [(feature, request) for feature in features if isinstance(request := feature.request(), CountKeys)]
    owners: dict[str, Feature] = {}
    settled: dict[str, CountKeys] = {}
    for feature, request in requests:
        if request.follows:
            continue
        name = request.vocabulary
        options = replace(request, is_given=name in given)
        owner = owners.setdefault(name, feature)
        if settled.setdefault(name, options) != options:
            raise SparkfeatError(
                f"Features that share the vocabulary {name!r} must have the same "
                f"min_count, max_size and oov_buckets, but {owner} and {feature} differ."
            )

    with_ids = [name for name, options in settled.items() if options.oov_buckets]
    for feature, request in requests:
        if request.follows and request.vocabulary not in with_ids:
            raise SparkfeatError(
                f"Label {feature.name!r} takes its ids from the vocabulary {request.vocabulary!r}, but no Categorical "
                f"or Text has that vocabulary. {suggest(request.vocabulary, with_ids)}"
            )
    return settled


def sharing(features: Iterable[Feature], vocabulary: str) -> list[Feature]:
    """The features that count keys for a vocabulary, in the order of their numbers as its members."""
    requests = [(feature, feature.request()) for feature in features]
    return [feature for feature, own in requests if isinstance(own, CountKeys) and own.vocabulary == vocabulary]


def histories_among(members: Sequence[Feature], sharers: Sequence[Feature]) -> tuple[int, ...]:
    """The numbers of the lists whose values are counted elsewhere. `members` are some or all of the `sharers`.

    Beside a feature with one value a row, lists are taken to hold its earlier values. Without one, nothing else says
    how common a value is, so they count in full. Either way, a column that several lists read counts once.
    """
    has_events = any(not feature._has_steps for feature in sharers)
    histories, counted = [], set()
    for number, feature in enumerate(members):
        if feature.kind != "sequence":
            continue
        if (has_events and feature._may_be_history) or feature.columns in counted:
            histories.append(number)
        else:
            counted.add(feature.columns)
    return tuple(histories)


def given_vocabularies(features: Sequence[Feature]) -> dict[str, Sequence[Any]]:
    """The values of each vocabulary that a feature lists."""
    given: dict[str, Sequence[Any]] = {}
    for feature in features:
        request, values = feature.request(), feature._given_values
        if values is None or not isinstance(request, CountKeys):
            continue
        if given.setdefault(request.vocabulary, values) != values:
            raise SparkfeatError(
                f"Feature {feature.name!r} lists other values for the vocabulary {request.vocabulary!r} than an "
                "earlier feature does. List them once: the features that share it follow."
            )
    return given


def text_types(features: Sequence[Feature]) -> dict[str, str]:
    """For files that store no types. Each column is "text", unless some feature needs it as a "number" or a "time"."""
    types = dict.fromkeys(fit_columns(features), "text")
    for feature in features:
        for column in fit_columns([feature]):
            takes = {type_ for type_ in ("string", "float64", "date") if reads(feature, column, type_)}
            if takes == {"float64"}:
                types[column] = "number"
            elif takes == {"string", "date"} and types[column] == "text":
                types[column] = "time"
    return types


def key_columns(features: Sequence[Feature]) -> list[str]:
    """The columns whose values are looked up or hashed."""
    return input_columns(filter(_takes_keys, features))


def list_columns(features: Sequence[Feature]) -> tuple[set[str], set[str], set[str]]:
    """The columns that must hold lists, those whose lists must hold numbers, and those that may hold arrays."""
    sequences, number_lists, arrays = set(), set(), set()
    for feature in features:
        for column in feature.columns:
            if not reads(feature, column, "list<float64>"):
                continue
            if not reads(feature, column, "list<string>"):
                number_lists.add(column)
            if reads(feature, column, "float64"):
                arrays.add(column)
            else:
                sequences.add(column)
    return sequences, number_lists, arrays


def _takes_keys(feature: Feature) -> bool:
    return any(isinstance(need, CountKeys | NoteSpellings) for need in [feature.request(), *feature._requests()])


def require_declared(feature: Feature, outputs: Sequence[Output], encoded: Any, rows: int) -> None:
    """Holds a kind from another package to the outputs that it declares. `encoded` is what its `encode` gave."""
    if not isinstance(encoded, list | tuple) or len(encoded) != len(outputs):
        found = f"a list of {len(encoded)}" if isinstance(encoded, list | tuple) else f"a {type(encoded).__name__}"
        raise _wrong_output(feature, f"a list of {len(outputs)}, with an array for each output", found)
    for output, values in zip(outputs, encoded, strict=True):
        if isinstance(output, Ids):
            _check_ids(feature, output, values, rows)
        elif isinstance(output, Numbers):
            _check_numbers(feature, output, values, rows)


def _check_ids(feature: Feature, output: Ids, values: Any, rows: int) -> None:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iu" or values.shape != (rows,):
        raise _wrong_output(feature, f"integers [{rows}] for {output.name!r}", _described(values))
    if len(outside := values[(values < 0) | (values >= output.cardinality)]):
        raise _wrong_output(feature, f"ids from 0 to {output.cardinality - 1} for {output.name!r}", str(outside[0]))


def _check_numbers(feature: Feature, output: Numbers, values: Any, rows: int) -> None:
    shape = (rows, len(output.names))
    if not isinstance(values, np.ndarray) or values.dtype != np.float32 or values.shape != shape:
        raise _wrong_output(feature, f"float32 {list(shape)} for {output.names[0]!r}", _described(values))
    if len(odd := values[~np.isfinite(values)]):
        raise _wrong_output(feature, f"finite numbers for {output.names[0]!r}", str(odd[0]))


def _described(values: Any) -> str:
    return f"{values.dtype} {list(values.shape)}" if isinstance(values, np.ndarray) else f"a {type(values).__name__}"


def _wrong_output(feature: Feature, declared: str, found: str) -> SparkfeatError:
    return SparkfeatError(
        f"The kind {feature.kind!r} must encode feature {feature.name!r} as {declared}, but gave {found}. "
        f"Mend {type(feature).__name__}.encode, or its outputs."
    )
