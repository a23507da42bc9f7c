"""Every public name has an example that runs. Those of TensorFlow, MLflow and TorchRec run in their folders."""

import ast

import pytest

from docs.make_reference import MODULES, entries
from tests.examples import MLFLOW_EXAMPLES, OTHER_EXAMPLES, TF_EXAMPLES, TORCHREC_EXAMPLES, run_example, uses_spark
from tests.helpers import ROOT

PETASTORMS_OWN = ["sparkfeat.petastorm.make_batch_reader", "sparkfeat.petastorm.make_spark_converter"]


def marks_of(name):
    is_slow = uses_spark(OTHER_EXAMPLES[name]) or "export" in name  # torch takes seconds to export a network.
    return [pytest.mark.slow] if is_slow else []


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in OTHER_EXAMPLES])
def test_the_example_runs(name, request):
    run_example(name, OTHER_EXAMPLES[name], request)


def test_every_exported_name_has_an_example():
    public = [entry for module in MODULES for entry in entries(module)]
    assert [entry.name for entry in public if ">>>" not in entry.docstring] == PETASTORMS_OWN


def test_no_example_in_the_package_is_left_out():
    collected = {
        *OTHER_EXAMPLES.values(),
        *TF_EXAMPLES.values(),
        *MLFLOW_EXAMPLES.values(),
        *TORCHREC_EXAMPLES.values(),
    }
    for path in (ROOT / "sparkfeat").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                docstring = ast.get_docstring(node) or ""
                assert ">>>" not in docstring or docstring in collected, (path, docstring)


def test_a_wrong_example_fails(request):
    with pytest.raises(AssertionError, match="Expected:"):
        run_example("sum", ">>> 1 + 1\n3", request)
