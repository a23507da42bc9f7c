"""What a comparison finds for one feature."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Pair:
    """A figure of the fitted data and of the new. It is None where there was no value to take it from."""

    fitted: float | None
    new: float | None


@dataclass(frozen=True)
class NewValue:
    value: str
    count: int


@dataclass(frozen=True)
class Share:
    """One bin's share of each sample."""

    label: str
    is_value: bool  # Whether the label is a value from the data, and not a description such as "unknown".
    fitted: float
    new: float


@dataclass(frozen=True)
class Drift:
    """One feature, or one position of its arrays. A figure that does not apply is None."""

    name: str
    feature: str
    kind: str
    psi: float
    null_share: Pair
    unknown_share: Pair | None = None
    new_values: list[NewValue] = field(default_factory=list)
    mean: Pair | None = None
    deviation: Pair | None = None
    mean_shift: float | None = None  # In fitted deviations.
    deviation_ratio: float | None = None
    length: Pair | None = None  # The mean length of a sequence.
    measured_after: str | None = None
    nulls_only: bool = False  # The fit keeps no distribution of a timestamp, a cross or a hashed value.
    bins: list[Share] = field(default_factory=list)
