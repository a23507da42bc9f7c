"""The code and the requirements that a saved model takes along. sparkfeat is not on PyPI, so it goes as code."""

import importlib.metadata
import importlib.resources
import pkgutil
import sys
from collections.abc import Iterable
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from sparkfeat.errors import SparkfeatError

_REQUIRED = ("filelock", "jinja2", "msgspec", "numpy", "pandas", "pyarrow", "safetensors", "torch", "tzdata")


def name_of(network: Any) -> str:
    """The name under which another process imports a class or a function."""
    name = network
    if not isinstance(network, str):
        name = f"{getattr(network, '__module__', '')}:{getattr(network, '__qualname__', '<instance>')}"
    if "<" in name or name.startswith("__main__"):
        raise SparkfeatError(
            f"A saved model holds no pickle, so it must import its code, and it cannot import {name}. "
            "Give a class or a function from the top of a .py file."
        )
    return name


def resolve(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SparkfeatError(f"{name} cannot be imported ({error}). Give it as in towers:FilmTower.") from None


def gather_code(objects: Iterable[Any], folder: Path) -> tuple[list[str], list[str]]:
    """Copies sparkfeat into the folder, and the packages that define these objects unless pip has installed them.

    Returns the paths of the copies, and the requirements.
    """
    requirements = [_pinned(name) for name in ("mlflow-skinny", *_REQUIRED)]
    copies = {"sparkfeat": _copy(importlib.resources.files("sparkfeat"), folder / "sparkfeat")}
    for package in {defined.__module__.partition(".")[0] for defined in objects} - {"sparkfeat"}:
        module = sys.modules[package]
        if "site-packages" in str(getattr(module, "__file__", "")):
            requirements += map(_pinned, importlib.metadata.packages_distributions().get(package, ()))
        elif hasattr(module, "__path__"):
            copies[package] = _copy(importlib.resources.files(package), folder / package)
        else:
            copies[package] = str(module.__file__)
    return list(copies.values()), list(dict.fromkeys(requirements))


def _pinned(distribution: str) -> str:
    """Without a local version such as `+cpu`, which PyPI does not have."""
    try:
        return f"{distribution}=={importlib.metadata.version(distribution).partition('+')[0]}"
    except importlib.metadata.PackageNotFoundError:
        return distribution


def _copy(source: Traversable, target: Path) -> str:
    """The package may be in a zip file, as after --py-files. Only its source and its templates are taken."""
    for child in source.iterdir():
        if child.is_dir():
            _copy(child, target / child.name)
        elif child.name.endswith(".py") or source.name == "templates":
            target.mkdir(parents=True, exist_ok=True)
            (target / child.name).write_bytes(child.read_bytes())
    return str(target)
