"""A feature as JSON values, the form that it has in stored features and in a YAML configuration."""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, Field
from typing import Any

from sparkfeat.errors import SparkfeatError, listed, suggest
from sparkfeat.features.base import Feature
from sparkfeat.features.registry import KINDS, class_of


def options_of(cls: type[Feature]) -> dict[str, Field[Any]]:
    """`dataclasses.fields` finds none in a notebook's class that Spark 3.5 has sent, since their marks are copies."""
    declared: dict[str, Any] = cls.__dataclass_fields__
    return {name: option for name, option in declared.items() if repr(option._field_type) == "_FIELD"}


def to_spec(feature: Feature, *, encoding_only: bool = False) -> dict[str, Any]:
    """`encoding_only` also leaves out defaults, so that a kind can gain an option and keep its fingerprints."""
    spec: dict[str, Any] = {"kind": feature.kind}
    for name, option in options_of(type(feature)).items():
        value = getattr(feature, name)
        if encoding_only and (name in feature.fit_only or value == option.default):
            continue
        if isinstance(value, Feature):
            value = to_spec(value, encoding_only=encoding_only)
        spec[name] = list(value) if isinstance(value, tuple) else value
    return spec


def given_options(feature: Feature) -> dict[str, Any]:
    """The options that a person would write to declare the feature, with the name last."""
    options = {}
    for name, option in options_of(type(feature)).items():
        if name != "name" and getattr(feature, name) != option.default:
            options[name] = getattr(feature, name)
    return options if type(feature)(**options).name == feature.name else options | {"name": feature.name}


def from_spec(spec: Any) -> Feature:
    if not isinstance(spec, Mapping) or not isinstance(spec.get("kind"), str):
        raise SparkfeatError(f"A feature must be a mapping whose kind is one of {listed(KINDS)}: {spec!r}.")
    options = dict(spec)
    kind = options.pop("kind")
    cls: type[Feature] = class_of(kind)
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


def classes_of(features: Iterable[Feature]) -> set[type[Feature]]:
    """The classes that a process must register before it can load these features."""
    classes = set()
    for feature in features:
        nested = [value for value in vars(feature).values() if isinstance(value, Feature)]
        classes |= {type(feature), *classes_of(nested)}
    return classes
