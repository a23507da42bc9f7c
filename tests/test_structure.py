"""Dependencies run one way."""

import ast
import graphlib
import itertools
import sys

import pytest

from tests.helpers import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in (ROOT / "sparkfeat").rglob("*.py")
}
# A package may import only from the lines above its own, and from its own line only to the left.
LAYERS = [
    ["errors", "markup", "columns", "storage"],
    ["vocabulary", "statistics", "features", "extend"],
    ["fitted"],
    ["tfrecord", "sources"],
    ["events", "store", "fitting", "drift", "metrics", "inference", "loader", "local"],
    ["onnx", "spark", "torch", "tf", "petastorm", "mlflow", "torchrec"],
    ["__init__", "workflow", "__main__"],
]
LEVELS = {name: level for level, name in enumerate(itertools.chain(*LAYERS))}
# `encode` takes a path as every other function does, and imports these when it is given one.
UPWARD = {"sparkfeat.fitted.features": {"sparkfeat.sources.base", "sparkfeat.sources.open"}}
EVERYWHERE = {"numpy", "pyarrow"}
LIBRARIES = {
    "markup": {"jinja2"},
    "storage": {"fsspec"},
    "sources": {"deltalake", "webencodings"},
    "store": {"redis"},
    "spark": {"pyspark"},
    "petastorm": {"petastorm", "fsspec", "pyspark", "pandas", "packaging"},
    "onnx": {"onnx"},
    "mlflow": {"mlflow", "pandas"},
    "torchrec": {"torchrec", "torch"},
    "loader": {"filelock"},
    "vocabulary": {"filelock"},
    "torch": {"torch", "filelock", "msgspec", "safetensors", "onnx", "pandas"},
    "tf": {"tensorflow", "tensorflow_federated"},
}


def imports(module):
    """Also those inside functions."""
    found = set()
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in SOURCES else node.module for name in names}
    return found - UPWARD.get(module, set())


def package(module):
    return [*module.split("."), "__init__"][1]


def modules_of(name):
    return [module for module in SOURCES if package(module) == name]


def test_every_package_has_a_layer():
    assert set(map(package, SOURCES)) == set(LEVELS)


def test_at_most_seven_modules_lie_loose():
    assert len(list((ROOT / "sparkfeat").glob("*.py"))) <= 7


@pytest.mark.parametrize("name", LEVELS)
def test_a_package_imports_only_from_the_layers_above(name):
    for module in modules_of(name):
        others = {package(imported) for imported in imports(module) if imported in SOURCES} - {name}
        assert {other for other in others if LEVELS[other] >= LEVELS[name]} == set(), module


@pytest.mark.parametrize("name", [name for name in LEVELS if name != "workflow"])
def test_only_the_workflow_joins_frameworks(name):
    for module in modules_of(name):
        libraries = {imported.partition(".")[0] for imported in imports(module)} - {"sparkfeat"}
        assert libraries - sys.stdlib_module_names <= EVERYWHERE | LIBRARIES.get(name, set()), module


def test_no_module_depends_on_itself():
    graph = {module: imports(module) & SOURCES.keys() for module in SOURCES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(SOURCES)
