"""Which columns of text the features need as numbers, as times or as keys."""

from collections.abc import Sequence

from sparkfeat.features.base import Feature, input_columns, reads
from sparkfeat.features.cross import Cross
from sparkfeat.io.text.options import TextOptions
from sparkfeat.statistics.model import CountKeys


def text_types(features: Sequence[Feature], options: TextOptions) -> dict[str, str]:
    """A column stays text unless some feature cannot read it as that."""
    types = dict.fromkeys(input_columns(features), "text")
    for feature in features:
        for column in feature.columns:
            takes = {type_ for type_ in ("string", "float64", "date") if reads(feature, column, type_)}
            if takes == {"float64"}:
                types[column] = "number"
            elif takes == {"string", "date"} and types[column] == "text":
                types[column] = "time"
    return types | dict(options.types)


def key_columns(features: Sequence[Feature]) -> list[str]:
    """The columns whose values are looked up or hashed."""
    return input_columns(
        feature for feature in features if isinstance(feature, Cross) or isinstance(feature.request(), CountKeys)
    )
