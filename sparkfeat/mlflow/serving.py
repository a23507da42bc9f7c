"""What MLflow calls to load a model and to predict with it.

`load_pyfunc` imports the code that the model brought along (`_ModelCode`), opens its run as a `Predictor`, and wraps
that in a `_ServedModel`. Rows reach the predictor as the caller gave them. Only what Spark or JSON did to them on the
way is undone or refused. Rows that lack the run's features over time get them from the store that the environment
names. Its location may hold a password, so it is never written anywhere.
"""

import builtins
import contextlib
import functools
import importlib
import inspect
import itertools
import os
import pkgutil
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import TEMPORARILY_UNAVAILABLE

from sparkfeat.columns.arrays import as_array, is_table, readable_names
from sparkfeat.columns.numbers import as_float32
from sparkfeat.columns.types import element, is_list, type_name
from sparkfeat.errors import SparkfeatError, StoreError
from sparkfeat.features.base import KINDS
from sparkfeat.features.recipes import Bin
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.storage.files import Format, read_stored
from sparkfeat.torch.predictor import Predictor
from sparkfeat.torch.result_columns import score_columns
from sparkfeat.torch.runs import read_run

FORMAT = Format("sparkfeat.mlflow", 1)
DOCUMENT = "serving.json"
LOADER_MODULE = "sparkfeat.mlflow"
STORE_VARIABLE = "SPARKFEAT_STORE"
_SCORING_SERVER = "mlflow.pyfunc.scoring_server"

_ZONELESS = r"[T ][\d:.]+$"
_UTC = re.compile(r"(Etc/)?(UTC|UCT|UT|GMT|Greenwich|Universal|Zulu|Z|[+-]0)([+-]?0*(:00)*)")
_ZONE_SETTING = "spark.sql.session.timeZone"

_PACKAGE_PREFIX = "_sparkfeat_model_"
_PACKAGE_NUMBERS = itertools.count(1)
_LOADING = threading.RLock()


def load_pyfunc(folder: str) -> "_ServedModel":
    """`folder` is `data/run` in the model's folder."""
    path = Path(folder, DOCUMENT)
    document = FORMAT.parse(read_stored(path, "sparkfeat.mlflow.save_model"), path)
    code = _ModelCode(Path(folder).absolute().parents[1] / "code")
    with code.own_kinds():
        for module in document["modules"]:  # They declare kinds.
            code.resolve(module)
        network = code.resolve(document["network"]) if document["network"] else None
        run = read_run(folder, network)
        predictor = Predictor(run.network, run.fitted, events=run.events)
        location = os.environ.get(STORE_VARIABLE) if predictor._derived else None
        with_store = Predictor(run.network, run.fitted, events=run.events, store=location) if location else None
    _turn_off_schema_enforcement()
    return _ServedModel(predictor, with_store, document["probabilities"])


@functools.cache
def _turn_off_schema_enforcement() -> None:
    """Makes MLflow pass the input of sparkfeat's models on as it is. Other models are not affected.

    Whatever types a signature has, MLflow rebuilds the input as a pandas DataFrame. That refuses an Arrow table, takes
    a dict of lists of text for one row, rounds large ids beside a null, and turns a forgotten field into a null. The
    features check their columns themselves.

    MLflow has no setting for this. Unity Catalog needs a signature, and one that is marked as coming from a type hint
    makes the scoring server refuse `dataframe_records`. So this wraps the function that MLflow enforces with.
    """
    if not hasattr(mlflow.pyfunc, "_enforce_schema"):  # A saved model must still load if a later MLflow renames it.
        return
    enforce = mlflow.pyfunc._enforce_schema

    def enforce_on_others(data: Any, schema: Any, flavor: str | None = None, *args: Any, **options: Any) -> Any:
        return data if flavor == LOADER_MODULE else enforce(data, schema, flavor, *args, **options)

    mlflow.pyfunc._enforce_schema = enforce_on_others  # type: ignore[attr-defined]


class _ServedModel:
    """A predictor with the methods that MLflow calls. `with_store` is the same, for rows that are not yet joined."""

    def __init__(self, predictor: Predictor, with_store: Predictor | None, gives_probabilities: bool) -> None:
        self._predictor = predictor
        self._with_store = with_store
        self._gives_probabilities = gives_probabilities
        inputs = predictor.fitted._inputs
        self._zoned_columns = [name for name, type_ in inputs._source_types.items() if element(type_) == "timestamp"]
        self._columns_with_null_texts = [own.column for own in inputs._fitted_null_texts]
        self._edges = _edges_that_float32_misses(inputs)

    def get_raw_model(self) -> Predictor:
        return self._with_store or self._predictor

    def predict(self, data: Any) -> Any:
        """An array as `Predictor` gives it, or for several labels a DataFrame with a column for each."""
        try:
            table = self._as_table(data)
            results = score_columns(self._predictor_for(table), table, self._gives_probabilities)[-1]
        except StoreError as error:  # The request may be sound, so the server answers 503.
            raise MlflowException(str(error), TEMPORARILY_UNAVAILABLE) from None
        except SparkfeatError as error:  # The scoring server shows the message of no other class of error.
            raise MlflowException.invalid_parameter_value(str(error)) from None
        if pa.types.is_struct(results.type):
            columns = map(_as_numpy, results.flatten())
            return pd.DataFrame({field.name: list(values) for field, values in zip(results.type, columns, strict=True)})
        return _as_numpy(results)

    def _predictor_for(self, table: Any) -> Predictor:
        derived = self._predictor._derived
        present = readable_names(self._predictor._inputs._with_own_names(table), derived) if derived else []
        missing = [name for name in derived if name not in present]
        if not missing:
            return self._predictor
        if self._with_store is None:
            raise SparkfeatError(
                f"Column {missing[0]!r} is not in the data. It is one of the model's features over time: set "
                f"{STORE_VARIABLE} to an event store's location wherever the model is loaded, or send joined rows. "
                "Give spark_udf those as one struct."
            )
        return self._with_store

    def _as_table(self, data: Any) -> Any:
        if isinstance(data, pd.DataFrame) and (_spark_task() or _is_in_scoring_server()):
            return self._restored(data)
        if isinstance(data, Mapping) and any(value is None or np.isscalar(value) for value in data.values()):
            return [data]  # By MLflow's convention, it is one row.
        if not is_table(data):  # Above all no path, with which a request could make the server read its own files.
            raise SparkfeatError(
                "The input must be a DataFrame of pandas or polars, an Arrow table, a dict of lists or a list of "
                f"dicts, but is a {type(data).__name__}. For a Spark DataFrame, use mlflow.pyfunc.spark_udf."
            )
        return data

    def _restored(self, frame: pd.DataFrame) -> dict[Any, Any]:
        """Undoes what `spark_udf` or the scoring server may have done in making the frame."""
        restored = {}
        for name, values in frame.items():
            if name in self._zoned_columns or self._is_zoned_in_store(name, values):
                restored[name] = _with_zone(as_array(values, name), name)
            elif name in self._edges and values.dtype == np.float64:
                restored[name] = _back_on_edges(values, self._edges[name])
            elif name in self._columns_with_null_texts:  # Its nulls are no sign that pandas has read a file.
                restored[name] = as_array(values, name)
        return dict(frame.items()) | restored

    def _is_zoned_in_store(self, name: str, values: pd.Series) -> bool:
        """Whether this is the rows' time, which `spark_udf` has given with no zone, although the events have one."""
        store = self._with_store.store if self._with_store else None
        if store is None or name != store.events.time or values.dtype.kind != "M" or not _spark_task():
            return False
        return any(table and getattr(table.latest_event, "tzinfo", None) for table in store.freshness().values())


def _spark_task() -> Any:
    """None unless this runs in a Spark worker."""
    return sys.modules["pyspark"].TaskContext.get() if "pyspark" in sys.modules else None


def _is_in_scoring_server() -> bool:
    callers = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == _SCORING_SERVER for frame, _ in callers)


def _with_zone(values: pa.Array, name: str) -> pa.Array:
    """`spark_udf` gives timestamps on the session's clock and with no zone.

    Only UTC can be put back: with daylight saving, one hour of a year is on the clock twice.
    """
    type_ = type_name(values.type)
    if type_ == "string" and pc.any(pc.match_substring_regex(values, _ZONELESS)).as_py():
        raise SparkfeatError(
            f"Column {name!r} was fitted on times with a zone, but has text with none. Add the zone, as in "
            "2024-07-01T16:00:00Z. With spark_udf, give it date_format(column, \"yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX\")."
        )
    task = _spark_task()
    if element(type_) != "timestamp_ntz" or task is None:
        return values
    zone = task.getLocalProperty(_ZONE_SETTING) or _zone_of_worker() or "unknown"
    if not _UTC.fullmatch(zone):
        raise SparkfeatError(
            f"Column {name!r} comes from Spark without its zone, which is {zone}. "
            f"Set {_ZONE_SETTING} to UTC, or use sparkfeat.workflow.Scorer."
        )
    return values.cast(_in_utc(values.type))


def _zone_of_worker() -> str | None:
    """The zone to which Spark's Python worker converts timestamps.

    A task's properties have the session's zone only if it was set. Otherwise it is that of the driver's JVM, which
    need not be this machine's. The worker is told it, but keeps it in a local variable further up the stack.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__package__") == "pyspark":
            of_settings = getattr(frame.f_locals.get("runner_conf"), "timezone", None)
            zone = of_settings or getattr(frame.f_locals.get("serializer"), "_timezone", None)  # As in Spark 3.5.
            if isinstance(zone, str):
                return zone
    return None


def _in_utc(type_: pa.DataType) -> pa.DataType:
    return pa.large_list(_in_utc(type_.value_type)) if is_list(type_) else pa.timestamp(type_.unit, "UTC")


def _edges_that_float32_misses(fitted: FittedFeatures) -> dict[str, np.ndarray]:
    """For each column of true doubles, the edges of its bins that are lower in float32, in ascending order."""
    edges: dict[str, np.ndarray] = {}
    for fit in fitted.fits:
        recipe = fit._recipe if fit.statistics.types[0] == "float64" else None
        if not isinstance(recipe, Bin):
            continue
        quantiles = np.array(fit.statistics.distributions[0].grid)
        if (as_float32(quantiles) != quantiles).any():  # Otherwise the fit saw widened values too.
            rounded = as_float32(recipe.edges)
            missed = recipe.edges[(rounded < recipe.edges) & (rounded % 1 != 0)]
            edges[recipe.column] = np.union1d(edges.get(recipe.column, []), missed)
    return {name: missed for name, missed in edges.items() if len(missed)}


def _back_on_edges(values: pd.Series, edges: np.ndarray) -> pd.Series:
    """On its way to a server, the float32 0.7 is widened to 0.699999988, which would fall below the edge 0.7."""
    widened = values.isin(as_float32(edges))
    if not widened.any():
        return values
    restored = values.copy()
    restored[widened] = edges[np.searchsorted(as_float32(edges), restored[widened], "right") - 1]
    return restored


def _as_numpy(values: pa.Array) -> Any:
    """[rows] or [rows, n]. Classes that are no numbers, booleans or text become text, as the signature says."""
    if pa.types.is_list(values.type):
        flat = values.flatten().to_numpy()
        return flat.reshape(len(values), len(flat) // max(len(values), 1))
    if pa.types.is_integer(values.type):
        values = values.cast(pa.int64())
    elif not pa.types.is_floating(values.type) and not pa.types.is_boolean(values.type):
        values = values.cast(pa.string())
    return values.to_numpy(zero_copy_only=False, writable=True)


class _ModelCode:
    """The modules and packages in a model's `code` folder, but for sparkfeat itself.

    Python keeps one module for each name. So of two models that each have a `towers.py`, the second would run the first
    one's. Here a model's `towers` is imported as `_sparkfeat_model_1.towers`, and its modules get an `__import__` that
    looks among the model's own first. That also holds for an import inside a function, which may run much later.
    """

    def __init__(self, folder: Path) -> None:
        self._package = f"{_PACKAGE_PREFIX}{next(_PACKAGE_NUMBERS)}"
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
        spec = PathFinder.find_spec(name, path) if name.startswith(_PACKAGE_PREFIX) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        package = sys.modules[self.name.partition(".")[0]]
        vars(module)["__builtins__"] = vars(package)["__builtins__"]
        super().exec_module(module)
