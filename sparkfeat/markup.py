"""Renders the templates in `sparkfeat/templates`. Every value is escaped, so users' text stays text."""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import jinja2


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def document(title: str, body: str) -> str:
    """Wraps the result of `render` in a whole page. The page is ASCII, so it survives being saved in any encoding."""
    page = render("document.html", title=title, body=body)
    return page.encode("ascii", "xmlcharrefreplace").decode()


def printable(text: str) -> str:
    """Writes control characters as Python's escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


@functools.cache
def _environment() -> "jinja2.Environment":
    import jinja2  # Not at the top, because encoding and Spark's executors must work without it.

    return jinja2.Environment(
        loader=jinja2.PackageLoader("sparkfeat"),
        autoescape=True,
        finalize=_show_control_characters,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def _show_control_characters(value: object) -> object:
    """A browser would drop them, or let them reverse the text around them."""
    if hasattr(value, "__html__"):  # Markup from a macro, whose values have already been through here.
        return value
    return printable(str(value))
