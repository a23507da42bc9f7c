"""A network of the user's own, which a job knows by its name: `module:name`."""

import contextlib
import os
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted import runs
from sparkfeat.storage.files import read_stored
from sparkfeat.storage.paths import Location
from sparkfeat.workflow.config import Config

_BLUEPRINTS = ("mlp", "ensemble", "tower", "towers")  # With one of these, a run builds its network itself.


def imported(name: str | None) -> Any:
    """The class or function with this name, if there is a name. The working folder counts, as for `python -m`."""
    if name is None:
        return None
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        builder = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SparkfeatError(
            f"The network {name} cannot be imported ({error}). Give a module and a name in it, as in towers:FilmTower. "
            "On a cluster, send the module with --py-files."
        ) from None
    if not callable(builder):
        raise SparkfeatError(f"The network {name} must be a class or a function that takes the fitted features.")
    return builder


def network_for(run: Location, config: Config, name: str | None = None, fallback: str | None = None) -> Any:
    """What builds the run's network: `name`. Or else, if the run needs code, `fallback` or `train.network`."""
    if name is None and (fallback or config.network):
        path = run / runs.DOCUMENT
        state = runs.FORMAT.parse(read_stored(path, runs.WRITERS), path)["state"]
        name = None if any(map(state.get, _BLUEPRINTS)) else fallback or config.network
    return imported(name)


@contextlib.contextmanager
def sent_along(builder: Any) -> Iterator[None]:
    """Within the block, a task that names the builder carries its package's code, unless pip has installed that."""
    from pyspark import cloudpickle

    package = sys.modules.get((getattr(builder, "__module__", None) or "").partition(".")[0])
    registered = cloudpickle.list_registry_pickle_by_value()
    file = getattr(package, "__file__", None) or ""
    if package is None or package.__name__ in ("sparkfeat", *registered) or "-packages" in file:
        yield
        return
    cloudpickle.register_pickle_by_value(package)
    try:
        try:
            cloudpickle.dumps(builder)
        except Exception:  # Its code needs something that only an import can give, such as a lock.
            cloudpickle.unregister_pickle_by_value(package)
        yield
    finally:
        if package.__name__ in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.unregister_pickle_by_value(package)
