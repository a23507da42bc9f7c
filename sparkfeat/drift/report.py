"""The result of `compare`."""

import json
from dataclasses import asdict, dataclass, field

from sparkfeat.errors import listed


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


@dataclass(frozen=True, repr=False)
class DriftReport:
    """How new data differs from the fitted data. `features` has the worst first."""

    features: list[Drift]
    fitted_rows: int
    new_rows: int
    threshold: float

    @property
    def drifted(self) -> list[str]:
        """The features whose population stability index is above the threshold, worst first."""
        return list(dict.fromkeys(one.feature for one in self.features if one.psi > self.threshold))

    def to_json(self) -> str:
        text = json.dumps({"drifted": self.drifted, **asdict(self)}, indent=1, allow_nan=False)
        return text.replace("<", "\\u003c")  # The same JSON, but safe to put into a page.

    def to_html(self) -> str:
        """One page that needs no other file and runs no script."""
        from sparkfeat.drift.page import whole_page

        return whole_page(self)

    def _repr_html_(self) -> str:
        from sparkfeat.drift.page import fragment

        return fragment(self)

    def __repr__(self) -> str:
        return f"<DriftReport on {self.new_rows:,} rows; drifted: {listed(self.drifted) or 'none'}>"
