"""Imports the code that a saved model brought along, apart from any other code of the same names.

Python keeps one module for each name. So of two models that each have a `towers.py`, the second would run the first
one's. Here a model's `towers` is imported as `_sparkfeat_model_1.towers`, and its modules get an `__import__` that
looks among the model's own first. That also holds for an import inside a function, which may run much later.
"""

import builtins
import contextlib
import importlib
import itertools
import pkgutil
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from sparkfeat.features.registry import KINDS

_PREFIX = "_sparkfeat_model_"
_NUMBERS = itertools.count(1)
_LOADING = threading.RLock()


class ModelCode:
    """The modules and packages in a model's `code` folder, but for sparkfeat itself."""

    def __init__(self, folder: Path) -> None:
        self._package = f"{_PREFIX}{next(_NUMBERS)}"
        self._names = _importable_names(folder) - {"sparkfeat"}
        if not self._names:
            return
        spec = ModuleSpec(self._package, None, is_package=True)
        spec.submodule_search_locations = [str(folder.resolve())]
        package = module_from_spec(spec)
        vars(package)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        sys.modules[self._package] = package
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        importlib.invalidate_caches()  # Another model may have been in this folder.

    def resolve(self, name: str) -> Any:
        """The module `towers`, or the object `towers:FilmTower`. One that the model did not bring is installed."""
        top = name.partition(":")[0].partition(".")[0]
        return pkgutil.resolve_name(f"{self._package}.{name}" if top in self._names else name)

    @contextlib.contextmanager
    def own_kinds(self) -> Iterator[None]:
        """The kinds that the model's code declares are registered only within the block."""
        with _LOADING:
            before = dict(KINDS)
            try:
                yield
            finally:
                for kind, cls in list(KINDS.items()):
                    if cls.__module__.startswith(f"{self._package}."):
                        del KINDS[kind]
                KINDS.update(before)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in self._names:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{top}"]  # `import a.b` binds `a`.


def _importable_names(folder: Path) -> set[str]:
    """A folder with source files is a package even if it has no `__init__.py`, unless a real one has its name."""
    names = {module.name for module in pkgutil.iter_modules([str(folder)])}
    for name in {file.relative_to(folder).parts[0] for file in folder.glob("*/**/*.py")} - names:
        installed = PathFinder.find_spec(name)
        if name not in sys.stdlib_module_names and not (installed and installed.origin):
            names.add(name)
    return names


class _Finder:
    """Finds a model's modules as Python would, and gives them `_Loader`."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PREFIX) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        package = sys.modules[self.name.partition(".")[0]]
        vars(module)["__builtins__"] = vars(package)["__builtins__"]
        super().exec_module(module)
