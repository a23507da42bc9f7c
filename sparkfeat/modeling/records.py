"""What a module keeps of its fitted features. It holds no kind, so a user's pickle of the module needs none."""

from collections.abc import Mapping
from dataclasses import dataclass

from sparkfeat.batch.layout import Layout
from sparkfeat.batch.outputs import Output
from sparkfeat.columns.types import element
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.vocabulary import Vocabulary


@dataclass(frozen=True)
class FeatureRecord:
    identity: str  # Its part of a fingerprint.
    outputs: tuple[Output, ...]
    vocabulary: Vocabulary | None
    fitted_type: str  # Of one value.
    is_exact: bool  # These two are as in `Fit`.
    composes: bool


def records_of(fitted: FittedFeatures) -> dict[str, FeatureRecord]:
    """By the feature's name."""
    records = {}
    for fit, identity in zip(fitted.fits, fitted.identities, strict=True):
        outputs = tuple(fit.feature.outputs(fit))
        fitted_type = element(fit.statistics.types[0])
        records[fit.feature.name] = FeatureRecord(
            identity, outputs, fit.statistics.vocabulary, fitted_type, fit.is_exact, fit.composes
        )
    return records


def layout_of(records: Mapping[str, FeatureRecord]) -> Layout:
    return Layout([output for record in records.values() for output in record.outputs])
