"""The result of `compare`."""

import json
from dataclasses import asdict, dataclass

from sparkfeat.drift.figures import Drift
from sparkfeat.drift.page import page
from sparkfeat.errors import listed
from sparkfeat.markup import document


@dataclass(frozen=True, repr=False)
class DriftReport:
    """How new data differs from the fitted data. `compare` returns it, and a notebook shows it with plots.

    Attributes:
        features: The figures of each feature, position of an array or part of a time, with the worst first.
            Each has a `name`, a population stability index `psi`, and the other keys that `to_json` writes.
        fitted_rows: The number of rows that the features were fitted on.
        new_rows: The number of rows that were compared with them.
        threshold: The index above which a feature has drifted.

    Example:
        >>> import sparkfeat as sf
        >>> features = [sf.Categorical("shop"), sf.Numeric("price")]
        >>> fitted = sf.fit(features, {"shop": ["a", "b"] * 50, "price": [1.0, 3.0] * 50})
        >>> report = sf.compare(fitted, {"shop": ["a", "b"] * 20, "price": [11.0, 13.0] * 20})
        >>> report
        <DriftReport on 40 rows; drifted: 'price'>
        >>> worst = report.features[0]
        >>> worst.name, worst.mean.fitted, worst.mean.new
        ('price', 2.0, 12.0)
    """

    features: list[Drift]
    fitted_rows: int
    new_rows: int
    threshold: float

    @property
    def drifted(self) -> list[str]:
        """The names of the features whose population stability index is above the threshold, worst first.

        An array or a time is named once, however many of its positions or parts have drifted.

        Example:
            >>> import sparkfeat as sf
            >>> fitted = sf.fit([sf.Categorical("shop")], {"shop": ["a", "b"] * 50})
            >>> sf.compare(fitted, {"shop": ["a", "b"] * 50}).drifted
            []
            >>> sf.compare(fitted, {"shop": ["a", "c"] * 50}).drifted
            ['shop']
        """
        names = [drift.feature for drift in self.features if drift.psi > self.threshold]
        return list(dict.fromkeys(names))

    def to_json(self) -> str:
        """Returns `drifted` and all the attributes as JSON text. A figure that does not apply is null.

        Example:
            >>> import json
            >>> import sparkfeat as sf
            >>> fitted = sf.fit([sf.Categorical("shop")], {"shop": ["a", "b"] * 50})
            >>> figures = json.loads(sf.compare(fitted, {"shop": ["a", "c"] * 50}).to_json())
            >>> figures["features"][0]["new_values"]
            [{'value': 'c', 'count': 50}]
        """
        text = json.dumps({"drifted": self.drifted, **asdict(self)}, indent=1, allow_nan=False)
        return text.replace("<", "\\u003c")  # The same JSON, but safe to put into a page.

    def to_html(self) -> str:
        """Returns a whole page in ASCII, which needs no other file and runs no script.

        Example:
            >>> import sparkfeat as sf
            >>> fitted = sf.fit([sf.Categorical("shop")], {"shop": ["a", "b"] * 50})
            >>> page = sf.compare(fitted, {"shop": ["a", "c"] * 50}).to_html()
            >>> "1 of 1 features drifted" in page
            True
        """
        return document("Drift report", self._repr_html_())

    def _repr_html_(self) -> str:
        return page(self.features, self.drifted, self.fitted_rows, self.new_rows, self.threshold)

    def __repr__(self) -> str:
        return f"<DriftReport on {self.new_rows:,} rows; drifted: {listed(self.drifted) or 'none'}>"
