"""What every feature kind provides, and the registry through which stored features find their kind."""

import importlib.metadata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
import pyarrow as pa

from sparkfeat.batch.outputs import Output
from sparkfeat.columns.types import element
from sparkfeat.errors import SparkfeatError, listed, some_text, suggest
from sparkfeat.statistics.model import CountKeys, Request, Statistics
from sparkfeat.vocabulary import Vocabulary

Encoded: TypeAlias = np.ndarray | pa.Array

PLUGIN_GROUP = "sparkfeat.kinds"

_KINDS: dict[str, type["Feature"]] = {}


@dataclass(frozen=True)
class Feature(ABC):
    """A declaration of how some columns become part of a batch. It holds nothing that was fitted."""

    name: str = field(default="", kw_only=True)

    kind: ClassVar[str]  # The name under which the class is stored.
    fit_only: ClassVar[tuple[str, ...]] = ()  # Options that `encode` never reads.

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            register(cls)

    def __post_init__(self) -> None:
        for column in self.columns:
            some_text(f"The column of a {type(self).__name__}", column)
        if self.name in ("", None):
            object.__setattr__(self, "name", "_x_".join(self.columns))
        some_text(f"The name of a {type(self).__name__}", self.name)

    if TYPE_CHECKING:  # Hidden when the code runs, so that a kind can make it a field.

        @property
        def columns(self) -> tuple[str, ...]:
            """The input columns. The methods below take one type or one array for each."""

    @property
    def is_label(self) -> bool:
        return False

    @property
    def measured_after(self) -> str:
        """The options that change the numbers before they are measured, for a reader of the statistics."""
        return ""

    def hashed_keys(self, *values: pa.Array) -> dict[str, pa.Array]:
        """By column, the distinct keys that the feature hashes with no vocabulary to remember their spelling."""
        return {}

    @abstractmethod
    def check(self, *types: str) -> None:
        """Refuses column types that the feature cannot read, before any data is."""

    def request(self) -> Request | None:
        """The statistics that `fit` needs."""
        return None

    def screen(self, *values: pa.Array) -> None:  # noqa: B027
        """Refuses values that can be encoded, but that a fit must not learn from."""

    def observe(self, *values: pa.Array) -> Any:
        """What to measure: `read_keys(...)` for CountKeys, float64 [n, width] for SummariseNumbers.

        With no request, it is the place to refuse values that cannot be read.
        """
        if self.request() is not None:
            raise NotImplementedError(f"{type(self).__name__} asks for statistics, so it must define observe.")

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        """The parameters, as JSON values. With the options and the vocabulary, they decide the encoding."""
        return {}

    @abstractmethod
    def outputs(self, fit: "Fit") -> list[Output]: ...

    @abstractmethod
    def encode(self, fit: "Fit", *values: pa.Array) -> list[Encoded]:
        """One array for each output."""

    def decode(self, fit: "Fit", encoded: np.ndarray, output: str) -> np.ndarray:
        """The values that the output of this name stands for."""
        raise SparkfeatError(f"Feature {self.name!r} is a {type(self).__name__}, which cannot be decoded.")

    def validate(self, option: str, check: Callable[..., Any], *arguments: Any) -> None:
        """Runs `check(description, value, *arguments)` on an option, and keeps the plain value it returns."""
        value = check(f"Feature {self.name!r}: {option}", getattr(self, option), *arguments)
        object.__setattr__(self, option, value)


@dataclass(frozen=True)
class ColumnFeature(Feature):
    """A feature of one column."""

    column: str

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)


@dataclass(frozen=True, eq=False)
class Fit:
    """One feature, with what was measured for it and what it made of that."""

    feature: Feature
    statistics: Statistics
    parameters: dict[str, Any]
    # Features stored before format 3 match a key by its exact text alone, and never round a double to float32.
    is_exact: bool = False

    @property
    def rounds_to_float32(self) -> bool:
        """Whether a served double is rounded as the fitted column rounded its values."""
        return not self.is_exact and element(self.statistics.types[0]) == "float32"

    @property
    def vocabulary(self) -> Vocabulary:
        assert self.statistics.vocabulary is not None, "Only a feature that asks for CountKeys has one."
        return self.statistics.vocabulary

    def look_up(self, keys: pa.Array, type_: str) -> tuple[np.ndarray, np.ndarray]:
        """The place of each key in the vocabulary, and its hash. `type_` is that of the column that gave the keys."""
        return self.vocabulary.look_up(keys, type_, not self.is_exact)


def register(cls: type[Feature]) -> None:
    other = _KINDS.get(cls.kind, cls)
    # The same class may come again: from a notebook cell run twice, or with a task to a Spark worker.
    if other.__name__ != cls.__name__:
        raise SparkfeatError(f"The kind {cls.kind!r} belongs to {other.__name__}. Choose another.")
    _KINDS[cls.kind] = cls


def is_outside(cls: type) -> bool:
    """Whether a kind comes from another package, a script or a notebook."""
    return not cls.__module__.startswith("sparkfeat.")


def classes_of(features: Iterable[Feature]) -> set[type[Feature]]:
    """Those that a process must `register` before it can load these features."""
    found = set()
    for feature in features:
        found |= {type(feature), *classes_of(one for one in vars(feature).values() if isinstance(one, Feature))}
    return found


def options_of(cls: type[Feature]) -> dict[str, Field[Any]]:
    """`dataclasses.fields` finds none in a notebook's class that Spark 3.5 has sent, since their marks are copies."""
    declared: dict[str, Any] = cls.__dataclass_fields__
    return {name: option for name, option in declared.items() if repr(option._field_type) == "_FIELD"}


def to_spec(feature: Feature, *, encoding_only: bool = False) -> dict[str, Any]:
    """The feature as JSON values, the same as in a YAML configuration.

    `encoding_only` also leaves out defaults, so that a kind can gain an option and keep its fingerprints.
    """
    spec: dict[str, Any] = {"kind": feature.kind}
    for option in options_of(type(feature)).values():
        value = getattr(feature, option.name)
        if encoding_only and (option.name in feature.fit_only or value == option.default):
            continue
        if isinstance(value, Feature):
            value = to_spec(value, encoding_only=encoding_only)
        spec[option.name] = list(value) if isinstance(value, tuple) else value
    return spec


def from_spec(spec: Any) -> Feature:
    if not isinstance(spec, Mapping) or not isinstance(spec.get("kind"), str):
        raise SparkfeatError(f"A feature must be a mapping whose kind is one of {listed(_KINDS)}: {spec!r}.")
    options = dict(spec)
    kind = options.pop("kind")
    if kind not in _KINDS:
        for plugin in importlib.metadata.entry_points(group=PLUGIN_GROUP, name=kind):
            plugin.load()
    if kind not in _KINDS:
        raise SparkfeatError(
            f"There is no feature kind {kind!r}. {suggest(kind, _KINDS)} "
            "For a kind from another package, import its module first."
        )
    known = options_of(_KINDS[kind])
    for name, value in options.items():
        if name not in known:
            raise SparkfeatError(f"A {kind} feature has no option {name!r}. {suggest(name, known)}")
        if isinstance(value, Mapping) and "kind" in value:
            options[name] = from_spec(value)
    for name, option in known.items():
        if name not in options and option.default is MISSING and option.default_factory is MISSING:
            raise SparkfeatError(f"A {kind} feature needs the option {name!r}.")
    return _KINDS[kind](**options)


def input_columns(features: Iterable[Feature]) -> list[str]:
    return list(dict.fromkeys(column for feature in features for column in feature.columns))


def reads(feature: Feature, column: str, type_: str) -> bool:
    """Whether the feature can read one of its columns in this type."""
    try:
        feature.check(*(type_ if name == column else "null" for name in feature.columns))
    except SparkfeatError:
        return False
    return True


def check_features(features: Sequence[Feature]) -> None:
    """Refuses features that cannot be fitted together."""
    if not isinstance(features, list | tuple) or not features:
        raise SparkfeatError(f"features must be a list of at least one feature, but is {features!r}.")
    names: set[str] = set()
    owners: dict[str, Feature] = {}
    for feature in features:
        if not isinstance(feature, Feature):
            raise SparkfeatError(f"{feature!r} is not a feature. Declare it, as in Categorical('origin').")
        if feature.name in names:
            raise SparkfeatError(f"Two features are called {feature.name!r}. Give one a name=.")
        names.add(feature.name)
        if isinstance(request := feature.request(), CountKeys):
            owner = owners.setdefault(request.vocabulary, feature)
            if owner.request() != request:
                raise SparkfeatError(
                    f"Features that share the vocabulary {request.vocabulary!r} must have the same "
                    f"min_count, max_size and oov_buckets, but {owner} and {feature} differ."
                )
    labels = [feature.name for feature in features if feature.is_label]
    if len(labels) > 1:
        raise SparkfeatError(f"There can be one label, but there are {listed(labels)}. Use keep= for others.")


def spelling_parameters(hashes_other_spellings: bool) -> dict[str, Any]:
    """They change the fingerprint only if an exact fit would give some fitted value another id."""
    return {"hashes_plain_spellings": True} if hashes_other_spellings else {}
