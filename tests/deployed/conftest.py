import shutil
import sys

import pytest

from tests.deployed.processes import run
from tests.helpers import ROOT


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A git repository of the working tree's files, in which `make dist` has run."""
    folder = tmp_path_factory.mktemp("checkout") / "sparkfeat"
    ignored = shutil.ignore_patterns(".*", "runs", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=ignored)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
    ):
        run("git", *command, cwd=folder)
    run("make", "dist", f"PYTHON={sys.executable}", cwd=folder)
    return folder
