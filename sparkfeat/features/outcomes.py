"""The rule that an Outcome can feed only a `Label` or a `Weight`."""

from collections.abc import Collection, Iterator, Sequence

from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature, fit_columns
from sparkfeat.features.target_encoded import TargetEncoded


def input_reads(features: Sequence[Feature]) -> Iterator[tuple[Feature, str]]:
    """Each input with each column whose value in a row can reach that row's input, also as a key or a `fold_by`.

    That is all that it reads but a target, which is encoded out of fold. The target encodings come last, because once
    fitted they also hash the other inputs' columns, and an error is to name the feature that declared one.
    """
    for feature in sorted(features, key=lambda feature: isinstance(feature, TargetEncoded)):
        if feature._is_input:
            columns = feature.columns if isinstance(feature, TargetEncoded) else fit_columns([feature])
            yield from ((feature, column) for column in columns)


def refuse_marked_outcomes(features: Sequence[Feature], marked: Collection[str]) -> None:
    """For the Outcomes that a table marks. A mark that goes by a column's name may have outlived its values."""
    try:
        refuse_outcomes_as_inputs(features, marked)
        refuse_outcomes_as_targets(features, marked)
    except SparkfeatError as error:
        raise SparkfeatError(
            f"{error} If you have put other values into the column since the join, put them into one with a new name."
        ) from None


def refuse_outcomes_as_inputs(features: Sequence[Feature], outcomes: Collection[str]) -> None:
    for feature, column in input_reads(features):
        if column in outcomes:
            raise SparkfeatError(
                f"Feature {feature.name!r} reads {column!r}, which is an Outcome and so sees the future. "
                "An Outcome can feed only a Label or a Weight. Leave the feature out."
            )


def refuse_outcomes_as_targets(features: Sequence[Feature], outcomes: Collection[str]) -> None:
    """A target encoding may learn from an Outcome that is a label."""
    labels = {feature.columns[0] for feature in features if feature._is_label}
    for feature in features:
        if isinstance(feature, TargetEncoded) and feature.target in outcomes and feature.target not in labels:
            raise SparkfeatError(
                f"Feature {feature.name!r} has the target {feature.target!r}, which is an Outcome and so sees the "
                "future. An Outcome can feed only a Label or a Weight. Make it a Label too, or leave the feature out."
            )
