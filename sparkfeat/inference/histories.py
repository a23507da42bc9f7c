"""Gives a history the vocabulary of its item column, so that an item has one embedding wherever it stands."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.sequences import read_steps
from sparkfeat.columns.types import family, type_name
from sparkfeat.features import Categorical, Sequence
from sparkfeat.features.base import Feature
from sparkfeat.inference.joined import Origin
from sparkfeat.inference.values import shares_a_word, without_nulls

# How much two columns' frequencies must overlap. Whole numbers overlap by chance, so they need a hint or a clear lead.
_ALIKE, _ALIKE_WITH_A_HINT, _LEAD = 0.3, 0.05, 0.2
_MOST_COMPARED = 20


def item_columns(
    features: Mapping[str, Feature], columns: Mapping[str, pa.Array], origins: Mapping[str, Origin]
) -> dict[str, str]:
    """For each column of earlier values, the categorical column of the rows that they are values of."""
    added = {column for column, origin in origins.items() if origin.entry.kind != "as_of"}
    categories = [name for name, own in features.items() if isinstance(own, Categorical) and name not in added]
    found = {}
    for column, feature in features.items():
        is_list = isinstance(feature, Sequence)
        if not isinstance(_element(feature), Categorical) or not (is_list or column in added):
            continue
        values = without_nulls(read_steps(columns[column], column, None)[0] if is_list else columns[column])
        fitting = [name for name in categories if _family(columns[name]) == _family(values)]
        declared = [origins[column].row_column, origins[column].source] if column in origins else []
        match = next((name for name in declared if name in fitting), None)
        if match := match or _most_alike(column, values, {name: columns[name] for name in fitting}):
            found[column] = match
    return found


def _element(feature: Feature) -> Feature:
    return feature.element if isinstance(feature, Sequence) else feature


def in_vocabulary(feature: Feature, item: Categorical) -> Feature:
    """`item` has the vocabulary's name and its options."""
    if isinstance(feature, Sequence):
        return replace(feature, element=in_vocabulary(feature.element, item))
    return replace(item, column=feature.columns[0], name=feature.name)


def _family(values: pa.Array) -> str | None:
    return family(type_name(values.type))


def _most_alike(column: str, values: pa.Array, candidates: Mapping[str, pa.Array]) -> str | None:
    hinted = [name for name in candidates if shares_a_word(column, name)]
    overlaps = {name: _overlap(values, candidates[name]) for name in hinted or list(candidates)[:_MOST_COMPARED]}
    ranked = sorted(overlaps, key=lambda name: -overlaps[name])
    best, second = [*(overlaps[name] for name in ranked), 0.0, 0.0][:2]
    if hinted:
        return ranked[0] if best >= _ALIKE_WITH_A_HINT else None
    is_alike = best >= _ALIKE if _family(values) == "text" else best >= 2 * _ALIKE and best - second >= _LEAD
    return ranked[0] if is_alike else None


def _overlap(first: pa.Array, second: pa.Array) -> float:
    """The sum over the values of the lesser of their two shares: 1 for equal frequencies, and 0 for no common value."""
    own, others = _shares(first), _shares(without_nulls(second))
    return sum(min(share, others.get(value, 0)) for value, share in own.items())


def _shares(values: pa.Array) -> dict[object, float]:
    counted = pc.value_counts(values)
    return dict(zip(counted.field(0).to_pylist(), counted.field(1).to_numpy() / max(len(values), 1), strict=True))
