"""The result of `compare`: its figures, and the wording of its page. The markup is in `templates/drift.html`."""

import json
from dataclasses import asdict, dataclass, field

from sparkfeat.errors import listed
from sparkfeat.fitted.describe import show_numbers
from sparkfeat.markup import document, render

_MAX_PLOTS = 60
_FEW_ROWS = 500
_LABEL_LENGTH = 60
_LONGEST_BAR = 78  # In percent of its cell, which leaves room for the number beside it.
_ARROW = " \N{RIGHTWARDS ARROW} "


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
class BinShares:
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
    as_ids: bool = False  # Its new values are an ordinary turnover of ids, so the index leaves that out.
    bins: list[BinShares] = field(default_factory=list)


@dataclass(frozen=True, repr=False)
class DriftReport:
    """How new data differs from the fitted data. `compare` returns it, and a notebook shows it with plots.

    Attributes:
        features: The figures of each feature, position of an array or part of a time, with the worst first.
            Each has a `name`, a population stability index `psi`, and the other keys that `to_json` writes.
        fitted_rows: The number of rows that the features were fitted on.
        new_rows: The number of rows that were compared with them.
        threshold: The index above which a feature has drifted.
        ignored: The names of the features that are shown, but never count as drifted.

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
    ignored: list[str] = field(default_factory=list)

    @property
    def drifted(self) -> list[str]:
        """The names of the features whose population stability index is above the threshold, worst first.

        An array or a time is named once, however many of its positions or parts have drifted. One that is `ignored`
        is never named.

        Example:
            >>> import sparkfeat as sf
            >>> fitted = sf.fit([sf.Categorical("shop")], {"shop": ["a", "b"] * 50})
            >>> sf.compare(fitted, {"shop": ["a", "b"] * 50}).drifted
            []
            >>> sf.compare(fitted, {"shop": ["a", "c"] * 50}).drifted
            ['shop']
        """
        names = [drift.feature for drift in self.features if drift.psi > self.threshold]
        return [name for name in dict.fromkeys(names) if name not in self.ignored]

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
        return _page(self)

    def __repr__(self) -> str:
        return f"<DriftReport on {self.new_rows:,} rows; drifted: {listed(self.drifted) or 'none'}>"


def _page(report: DriftReport) -> str:
    summary = (
        f"{report.new_rows:,} new rows against {report.fitted_rows:,} fitted rows. A feature has drifted if its "
        f"population stability index (PSI) is above {report.threshold:g}."
    )
    if min(report.new_rows, report.fitted_rows) < _FEW_ROWS:
        summary += " With so few rows, chance alone can give a high index."
    if len(report.features) > _MAX_PLOTS:
        summary += f" The worst {_MAX_PLOTS} are plotted."
    return render(
        "drift.html",
        summary=summary,
        drifts=report.features,
        plotted=report.features[:_MAX_PLOTS],
        drifted_count=len(report.drifted),
        feature_count=len({drift.feature for drift in report.features}),
        threshold=report.threshold,
        ignored=report.ignored,
        # The functions that the template calls.
        bars=_bars,
        caption=_caption,
        kind=_kind,
        number_change=_number_change,
        percent=_percent,
        share_change=_share_change,
        shorten=_shorten,
    )


def _bars(drift: Drift) -> list[tuple[BinShares, str, str]]:
    """Each bin with the widths of its fitted bar and its new bar."""
    largest = max((max(share.fitted, share.new) for share in drift.bins), default=1)

    def width(size: float) -> str:
        return f"{_LONGEST_BAR * size / largest:.1f}%"

    return [(share, width(share.fitted), width(share.new)) for share in drift.bins]


def _caption(drift: Drift) -> str:
    facts = [f"PSI {drift.psi:.3f}"]
    if drift.mean_shift is not None and drift.deviation_ratio is not None:
        facts.append(f"mean {drift.mean_shift:+.2g} sd")
        facts.append(f"spread \N{MULTIPLICATION SIGN}{drift.deviation_ratio:.2g}")
    if drift.measured_after:
        facts.append(f"after {drift.measured_after}")
    if drift.length:
        facts.append(f"mean length {_number_change(drift.length)}")
        facts.append(f"null lists {_share_change(drift.null_share)}")
    if drift.nulls_only:
        facts.append("of the null share alone")
    if drift.as_ids:
        facts.append("without the ordinary turnover of ids")
    return ", ".join(facts)


def _kind(drift: Drift) -> str:
    words = [drift.kind]
    if drift.measured_after:
        words.append(f"after {drift.measured_after}")
    if drift.nulls_only:
        words.append("nulls only")
    return ", ".join(words)


def _shorten(text: str) -> str:
    return text if len(text) <= _LABEL_LENGTH else text[:_LABEL_LENGTH] + "..."


def _percent(share: float | None) -> str:
    if share and share < 0.0005:
        return "<0.1%"
    return f"{share or 0:.1%}"


def _share_change(pair: Pair | None) -> str:
    if pair is None:
        return ""
    return _percent(pair.fitted) + _ARROW + _percent(pair.new)


def _number_change(pair: Pair | None) -> str:
    if pair is None:
        return ""
    numbers = [number for number in (pair.fitted, pair.new) if number is not None]
    texts = show_numbers(numbers)
    fitted = "none" if pair.fitted is None else texts[0]
    new = "none" if pair.new is None else texts[-1]
    return fitted + _ARROW + new
