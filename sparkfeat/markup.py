"""Builds HTML in which every text is escaped, with one style for pages and notebooks."""

import html

_STYLE = """
.sparkfeat {font: 14px/1.45 system-ui, sans-serif; max-width: 1160px; margin: 0 auto}
.sparkfeat h1 {font-size: 1.6em; margin: .6em 0 .2em}
.sparkfeat h2 {font-size: 1.1em; margin: 0; overflow-wrap: anywhere}
.sparkfeat p {margin: .3em 0 .7em; overflow-wrap: anywhere}
.sparkfeat .scroll {overflow-x: auto; margin: 1em 0}
.sparkfeat table {border-collapse: collapse; width: 100%; table-layout: auto; font-variant-numeric: tabular-nums}
.sparkfeat th, .sparkfeat td {padding: 3px 10px 3px 0; text-align: left; vertical-align: top}
.sparkfeat .scroll tr {border-bottom: 1px solid #8884}
.sparkfeat .scroll td:first-child {overflow-wrap: anywhere; min-width: 8em}
.sparkfeat code {font: .95em ui-monospace, monospace; white-space: pre-wrap; background: #8882; padding: 0 3px}
.sparkfeat .quiet {opacity: .7}
.sparkfeat .flag {background: #b3261e; color: #fff; border-radius: 3px; padding: 0 6px; font-size: 12px}
.sparkfeat .cards {display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); gap: 14px}
.sparkfeat section {border: 1px solid #8886; border-radius: 6px; padding: 10px 14px; break-inside: avoid}
.sparkfeat section table {font-size: 12px; table-layout: fixed}
.sparkfeat section th {width: 38%; font-weight: normal; text-align: right; overflow-wrap: anywhere}
.sparkfeat svg {display: block; font-size: 10px; fill: currentColor}
.sparkfeat .key {display: inline-block; width: 18px; height: 9px; margin: 0 4px}
.sparkfeat .fitted {background: #8fa3b8; fill: #8fa3b8}
.sparkfeat .new {background: #e07b20; fill: #e07b20}
"""


class Html(str):
    """Markup. Any other text is escaped when it becomes part of a tag."""


def tag(name: str, *content: object, **attributes: str) -> Html:
    """Write `class_` for the attribute `class`."""
    given = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{given}>{joined(*content)}</{name}>")


def joined(*content: object) -> Html:
    return Html("".join(one if isinstance(one, Html) else html.escape(_printable(str(one))) for one in content))


def table(headings: list[str], rows: list[list[object]]) -> Html:
    head = tag("thead", tag("tr", *(tag("th", heading) for heading in headings)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), class_="scroll")


def styled(*content: object) -> Html:
    """The two other classes keep a notebook from reading text between dollar signs as a formula."""
    return tag("div", tag("style", Html(_STYLE)), *content, class_="sparkfeat tex2jax_ignore mathjax_ignore")


def document(title: str, body: Html) -> str:
    head = Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    )
    page = tag("html", tag("head", head, tag("title", title)), tag("body", body), lang="en")
    # In ASCII, the page survives being saved in any encoding.
    return f"<!DOCTYPE html>\n{page}\n".encode("ascii", "xmlcharrefreplace").decode()


def _printable(text: str) -> str:
    """Control characters would be dropped, or would turn the text around."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
