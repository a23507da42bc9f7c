"""Dependencies run one way, and only the documented names are public."""

import ast
import graphlib
import importlib
import inspect
import re
import sys

import pytest

from tests.helpers import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in (ROOT / "sparkfeat").rglob("*.py")
}
CORE = {"numpy", "pyarrow", "fsspec"}
FRAMEWORKS = {
    "spark": {"pyspark"},
    "petastorm": {"petastorm", "pyspark", "pandas", "packaging"},
    "torch": {"torch", "safetensors", "onnx"},
    "tf": {"tensorflow", "tensorflow_federated"},
}
REFERENCE = {
    title: dict(re.findall(r"^\| `(\w+)` \| `?(.*?)`? ?\|", body, re.MULTILINE))
    for title, body in re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", (ROOT / "docs" / "api.md").read_text(), re.M | re.S)
}


def imports(module):
    """Also those inside functions."""
    found = set()
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {full if (full := f"{node.module}.{one.name}") in SOURCES else node.module for one in node.names}
    return found


def layer(module):
    name = [*module.split("."), ""][1]
    return name if name in FRAMEWORKS else "workflow" if name in ("workflow", "__main__") else "core"


@pytest.mark.parametrize("own", ["core", *FRAMEWORKS])
def test_only_the_workflow_joins_adapters(own):
    for module in [module for module in SOURCES if layer(module) == own]:
        ours = {name for name in imports(module) if name in SOURCES}
        assert set(map(layer, ours)) <= {"core", own}, module
        others = {name.partition(".")[0] for name in imports(module) - ours} - sys.stdlib_module_names
        assert others <= CORE | FRAMEWORKS.get(own, set()), module


def test_no_module_depends_on_itself():
    graph = {module: imports(module) & SOURCES.keys() for module in SOURCES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(SOURCES)


def test_the_reference_has_every_public_name_and_no_other():
    declared = {
        module: ast.literal_eval(node.value)
        for module, tree in SOURCES.items()
        for node in tree.body
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "__all__"
    }
    del declared["sparkfeat.features"]  # The package exports them again.
    assert {module: set(names) for module, names in declared.items()} == {k: set(v) for k, v in REFERENCE.items()}


@pytest.mark.parametrize("module", [module for module in REFERENCE if module != "sparkfeat.tf"])
def test_the_reference_has_every_argument(module):
    for name, listed in REFERENCE[module].items():
        if listed:
            found = inspect.signature(getattr(importlib.import_module(module), name)).parameters
            assert set(re.findall(r"\w+", listed)) == set(found), name
