"""The words and numbers of a drift report's page. Its markup is in `templates/drift.html`."""

from sparkfeat.drift.figures import Drift, Pair, Share
from sparkfeat.fitted.describe import show_numbers
from sparkfeat.markup import render

_MAX_PLOTS = 60
_FEW_ROWS = 500
_LABEL_LENGTH = 60
_LONGEST_BAR = 78  # In percent of its cell, which leaves room for the number beside it.
_ARROW = " \N{RIGHTWARDS ARROW} "


def page(drifts: list[Drift], drifted: list[str], fitted_rows: int, new_rows: int, threshold: float) -> str:
    summary = (
        f"{new_rows:,} new rows against {fitted_rows:,} fitted rows. A feature has drifted if its "
        f"population stability index (PSI) is above {threshold:g}."
    )
    if min(new_rows, fitted_rows) < _FEW_ROWS:
        summary += " With so few rows, chance alone can give a high index."
    if len(drifts) > _MAX_PLOTS:
        summary += f" The worst {_MAX_PLOTS} are plotted."
    return render(
        "drift.html",
        summary=summary,
        drifts=drifts,
        plotted=drifts[:_MAX_PLOTS],
        drifted_count=len(drifted),
        feature_count=len({drift.feature for drift in drifts}),
        threshold=threshold,
        # The functions that the template calls.
        bars=_bars,
        caption=_caption,
        kind=_kind,
        number_change=_number_change,
        percent=_percent,
        share_change=_share_change,
        shorten=_shorten,
    )


def _bars(drift: Drift) -> list[tuple[Share, str, str]]:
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
