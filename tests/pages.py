"""Reads the code out of the README and the docs."""

import re

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def run_block(code, page, namespace, folder):
    exec(compile(code.replace("file:///tmp", folder.as_uri()), str(page), "exec"), namespace)
