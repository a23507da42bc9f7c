"""What a comparison finds for one feature."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Pair:
    """A figure of the fitted data and of the new. A side is None if it had no values."""

    fitted: float | None
    new: float | None


@dataclass(frozen=True)
class NewValue:
    """A value that is not in the fitted vocabulary, and how often the new data has it."""

    value: str
    count: int


@dataclass(frozen=True)
class Share:
    """The share of the fitted values, and of the new ones, that fall into one bin."""

    label: str
    is_value: bool  # Whether the label is a value from the data, and not a description such as "unknown".
    fitted: float
    new: float


@dataclass(frozen=True)
class Drift:
    """The figures of one feature, or of one position of its arrays. A figure that does not apply is None."""

    name: str  # The feature's name, with the position in an array or the part of a time.
    feature: str
    kind: str
    psi: float  # The population stability index.
    null_share: Pair
    unknown_share: Pair | None = None
    new_values: list[NewValue] = field(default_factory=list)
    mean: Pair | None = None
    deviation: Pair | None = None
    mean_shift: float | None = None  # The change of the mean, in fitted standard deviations.
    deviation_ratio: float | None = None  # The new standard deviation divided by the fitted one.
    length: Pair | None = None  # The mean length of a sequence.
    measured_after: str | None = None  # Options, such as `log`, that were applied before measuring.
    nulls_only: bool = False  # The fit has no distribution: it is of an earlier release, or the kind asks for none.
    bins: list[Share] = field(default_factory=list)
