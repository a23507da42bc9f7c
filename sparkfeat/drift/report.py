"""The result of `compare`."""

import json
from dataclasses import asdict, dataclass

from sparkfeat.drift.figures import Drift
from sparkfeat.drift.page import page
from sparkfeat.errors import listed
from sparkfeat.markup import Html, document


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
        return document("Drift report", self._repr_html_())

    def _repr_html_(self) -> Html:
        return page(self.features, self.drifted, self.fitted_rows, self.new_rows, self.threshold)

    def __repr__(self) -> str:
        return f"<DriftReport on {self.new_rows:,} rows; drifted: {listed(self.drifted) or 'none'}>"
