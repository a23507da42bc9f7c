"""Runs the code in the README and the docs."""

import re
import shlex
import tomllib
from pathlib import Path

from sparkfeat.workflow.cli import main
from tests.helpers import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
TF_PAGES = {  # By the folder in tests/tf that runs them.
    "current": [DOCS / "guides" / "training" / "tensorflow.md"],
    "federated": [DOCS / "guides" / "training" / "federated.md"],
}
TRAINERS_PAGE = DOCS / "guides" / "training" / "trainers.md"
MLFLOW_PAGE = DOCS / "guides" / "serving" / "delta-to-mlflow.md"
STORE_PAGE = DOCS / "guides" / "serving" / "event-store.md"
TORCHREC_PAGE = DOCS / "guides" / "training" / "torchrec.md"
API_PAGES = sorted((DOCS / "api").glob("*.md"))  # Their examples are the docstrings', which tests/examples.py runs.
RUN_ELSEWHERE = [
    *API_PAGES,
    TRAINERS_PAGE,
    MLFLOW_PAGE,
    STORE_PAGE,
    TORCHREC_PAGE,
    *TF_PAGES["current"],
    *TF_PAGES["federated"],
]
OTHER_PAGES = [page for page in PAGES if page not in RUN_ELSEWHERE]


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def run_block(code, page, namespace, folder):
    exec(compile(code.replace("file:///tmp", folder.as_uri()), str(page), "exec"), namespace)


def run_commands(text):
    """Runs the quick commands. Those that start a JVM, ranks or an install have their own tests."""
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in text.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "sparkfeat":
            assert main(arguments) == 0, line
        elif program == "make":
            assert arguments[0] in targets, line
        elif program != "pip":
            assert any(one.endswith(".py") and (ROOT / one).is_file() for one in arguments), line


def run_page(page, spark, folder):
    """Returns how many blocks it ran."""
    namespace = {"__name__": "__main__", "spark": spark}
    for language, text in blocks(page):
        if language == "python":
            run_block(text, page, namespace, folder)
        elif language == "yaml":
            Path(text.split()[1]).write_text(text)
        elif language == "sh":
            run_commands(text)
        else:
            assert tomllib.loads(text)
    return len(blocks(page))
