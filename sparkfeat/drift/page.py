"""A drift report as HTML."""

from sparkfeat.drift.figures import Drift, Pair, Share
from sparkfeat.fitted.describe import show_numbers
from sparkfeat.markup import Html, joined, styled, table, tag

_MOST_PLOTS = 60
_FEW_ROWS = 500
_LABEL_LENGTH = 60
_LONGEST_BAR = 78  # In percent of its cell, which leaves room for the figure.
_HEADINGS = ["Feature", "Kind", "PSI", "Null", "Unknown", "Mean", "Deviation"]


def page(drifts: list[Drift], drifted: list[str], fitted_rows: int, new_rows: int, threshold: float) -> Html:
    features = len({one.feature for one in drifts})
    summary = (
        f"{new_rows:,} new rows against {fitted_rows:,} fitted rows. A feature has drifted if its "
        f"population stability index (PSI) is above {threshold:g}."
    )
    if min(new_rows, fitted_rows) < _FEW_ROWS:
        summary += " With so few rows, chance alone can give a high index."
    legend = [part for name in ("fitted", "new") for part in (tag("span", class_=f"key {name}"), f"{name} ")]
    plotted = drifts[:_MOST_PLOTS]
    which = "" if plotted == drifts else f" The worst {_MOST_PLOTS} are plotted."
    return styled(
        tag("h1", f"{len(drifted) or 'None'} of {features} features drifted"),
        tag("p", summary + which),
        tag("p", *legend),
        tag("div", *(_card(one, threshold) for one in plotted), class_="cards"),
        table(_HEADINGS, [_row(one, threshold) for one in drifts]),
    )


def _row(drift: Drift, threshold: float) -> list[object]:
    shares = (_shares(pair) for pair in (drift.null_share, drift.unknown_share))
    kind = drift.kind + (f", after {drift.measured_after}" if drift.measured_after else "")
    kind += ", nulls only" * drift.nulls_only
    return [
        _title(drift, threshold),
        kind,
        f"{drift.psi:.3f}",
        *shares,
        _figures(drift.mean),
        _figures(drift.deviation),
    ]


def _card(drift: Drift, threshold: float) -> Html:
    facts = [f"PSI {drift.psi:.3f}"]
    if drift.mean_shift is not None and drift.deviation_ratio is not None:
        facts += [
            f"mean {drift.mean_shift:+.2g} sd",
            f"spread \N{MULTIPLICATION SIGN}{drift.deviation_ratio:.2g}",
        ]
    if drift.measured_after:
        facts.append(f"after {drift.measured_after}")
    if drift.length:
        facts.append(f"mean length {_figures(drift.length)}, null lists {_shares(drift.null_share)}")
    if drift.nulls_only:
        facts.append("of the null share alone")
    largest = max((max(one.fitted, one.new) for one in drift.bins), default=1)
    new = [part for one in drift.new_values for part in (", ", _value(one.value), f" ({one.count:,})")]
    return tag(
        "section",
        tag("h2", _title(drift, threshold)),
        tag("p", ", ".join(facts), class_="quiet"),
        tag("table", *(_bars(one, largest) for one in drift.bins)),
        tag("p", "Commonest unknown values: ", *new[1:]) if new else "",
    )


def _bars(share: Share, largest: float) -> Html:
    shapes = []
    for row, (name, size) in enumerate({"fitted": share.fitted, "new": share.new}.items()):
        width = f"{_LONGEST_BAR * size / largest:.1f}%"
        shapes.append(tag("rect", tag("title", name), class_=name, y=str(1 + 11 * row), width=width, height="9"))
        shapes.append(tag("text", _percent(size), x=width, dx="4", y=str(9 + 11 * row)))
    label = _value(share.label) if share.is_value else share.label
    return tag("tr", tag("th", label), tag("td", tag("svg", *shapes, width="100%", height="22")))


def _title(drift: Drift, threshold: float) -> Html:
    return joined(drift.name, " ", tag("span", "drifted", class_="flag") if drift.psi > threshold else "")


def _value(text: str) -> Html:
    return tag("code", text[:_LABEL_LENGTH] + "..." * (len(text) > _LABEL_LENGTH)) if text else tag("i", "empty text")


def _percent(share: float | None) -> str:
    return "<0.1%" if share and share < 0.0005 else f"{share or 0:.1%}"


def _shares(pair: Pair | None) -> str:
    return f"{_percent(pair.fitted)} \N{RIGHTWARDS ARROW} {_percent(pair.new)}" if pair else ""


def _figures(pair: Pair | None) -> str:
    if pair is None:
        return ""
    texts = iter(show_numbers([one for one in (pair.fitted, pair.new) if one is not None]))
    return " \N{RIGHTWARDS ARROW} ".join("none" if one is None else next(texts) for one in (pair.fitted, pair.new))
