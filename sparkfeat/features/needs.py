"""The types in which features need their columns, for files that do not store types."""

from collections.abc import Sequence

from sparkfeat.features.base import Feature, fit_columns, input_columns, reads
from sparkfeat.statistics.counts import CountKeys
from sparkfeat.statistics.spellings import NoteSpellings


def text_types(features: Sequence[Feature]) -> dict[str, str]:
    """Each column is "text", unless some feature needs it as a "number" or a "time"."""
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
    return any(isinstance(need, CountKeys | NoteSpellings) for need in [feature.request(), *feature.needs()])
