"""Installs into new environments, outside the checkout."""

import json
import math
import sys
import zipfile

import pytest

from tests.deployed.processes import run
from tests.helpers import GOLDEN, ROOT


@pytest.fixture(scope="module")
def sources(checkout):
    (wheel,) = checkout.glob("dist/*.whl")
    return {"wheel": wheel.as_uri(), "git": f"git+file://localhost{checkout}"}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin"


def install(programs, requirement):
    run(programs / "pip", "uninstall", "--yes", "sparkfeat")
    run(programs / "pip", "install", "--constraint", ROOT / "constraints.txt", requirement)


def test_the_wheel_is_typed_and_has_no_tests(checkout):
    names = zipfile.ZipFile(checkout / "dist" / "sparkfeat.zip").namelist()
    assert "sparkfeat/py.typed" in names
    assert all(name.startswith("sparkfeat") for name in names)


def test_with_no_extras_it_encodes_and_with_torch_it_serves(programs, sources, tmp_path):
    """It comes first, while the environment has neither pyspark nor torch."""
    expected = json.loads((GOLDEN / "v1" / "expected.json").read_text())
    start = (
        "import importlib.util as u, sys, pyarrow.parquet as pq; raw = pq.read_table(sys.argv[1] + '/raw.parquet');"
        "assert not u.find_spec('pyspark');"
    )
    install(programs, f"sparkfeat @ {sources['wheel']}")
    code = (
        "import sparkfeat as sf; print(sf.FittedFeatures.load(sys.argv[1] + '/features').encode(raw)['x_cat'].tolist())"
    )
    printed = run(programs / "python", "-W", "ignore", "-c", start + code, GOLDEN / "v1", cwd=tmp_path)
    assert json.loads(printed) == expected["batch"]["x_cat"]

    install(programs, f"sparkfeat[torch] @ {sources['wheel']}")
    code = "from sparkfeat.torch import Predictor; print(Predictor.load(sys.argv[1] + '/run').predict(raw).tolist())"
    printed = run(programs / "python", "-W", "ignore", "-c", start + code, GOLDEN / "v1", cwd=tmp_path)
    assert json.loads(printed) == pytest.approx([1 / (1 + math.exp(-one)) for one in expected["logits"]], abs=1e-5)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_with_all_it_runs_the_demo(programs, sources, source, tmp_path):
    install(programs, f"sparkfeat[all] @ {sources[source]}")
    run(programs / "sparkfeat", "demo", cwd=tmp_path, PYSPARK_PYTHON=None, SPARK_HOME=None)
    assert json.loads((tmp_path / "runs" / "flights" / "metrics.json").read_text())["test_auc"] >= 0.73
