"""Makes Petastorm import and run, by supplying the names that pyarrow, NumPy and Python have dropped.

A name is added to those packages only if it is missing. The dataset of `legacy_dataset` goes to Petastorm alone.
"""

import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkfeat.petastorm import legacy_dataset

_USERS_OF_THE_LEGACY_DATASET = (
    "petastorm.reader",
    "petastorm.arrow_reader_worker",
    "petastorm.py_dict_reader_worker",
    "petastorm.etl.dataset_metadata",
)
_WORKER = (
    "import runpy, sparkfeat.petastorm;"
    "runpy.run_module('petastorm.workers_pool.exec_in_new_process_entrypoint', run_name='__main__')"
)


def import_petastorm() -> None:
    """Imports Petastorm, with stand-ins for whatever it needs and this environment lacks."""
    with warnings.catch_warnings():
        # Names that are deprecated but still there warn when they are looked at.
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        _supply_missing_names()
        importlib.import_module("petastorm")
    # Only Petastorm's modules get this copy of pyarrow.parquet.
    public = {name: value for name, value in vars(pq).items() if not name.startswith("_")}
    parquet = _module("pyarrow.parquet", **public)
    vars(parquet).update(ParquetDataset=legacy_dataset.Dataset, ParquetDatasetPiece=legacy_dataset.Piece)
    for name in _USERS_OF_THE_LEGACY_DATASET:
        vars(importlib.import_module(name)).update(pq=parquet)
    vars(sys.modules["petastorm.workers_pool.process_pool"]).update(exec_in_new_process=_start_worker)


def _supply_missing_names() -> None:
    from fsspec.implementations.local import LocalFileSystem

    modules = {
        "pyarrow.filesystem": {"LocalFileSystem": LocalFileSystem},
        "pyarrow.hdfs": {"HadoopFileSystem": _NoHadoopFileSystem, "connect": _NoHadoopFileSystem},
    }
    attributes = [
        (np, "unicode_", np.str_),
        (np, "string_", np.bytes_),
        (pa, "LocalFileSystem", LocalFileSystem),
        (pa, "localfs", LocalFileSystem()),
        (pa.lib, "ArrowIOError", OSError),
    ]
    for name, members in modules.items():
        if not _exists(name):
            sys.modules[name] = _module(name, **members)
            attributes.append((pa, name.removeprefix("pyarrow."), sys.modules[name]))
    for owner, name, value in attributes:
        if not hasattr(owner, name):
            setattr(owner, name, value)
    if not _exists("distutils"):
        from packaging.version import Version

        version = _module("distutils.version", LooseVersion=Version)
        sys.modules["distutils.version"] = version
        sys.modules["distutils"] = _module("distutils", version=version)


class _NoHadoopFileSystem:
    """Stands in for pyarrow's former HDFS client, so that Petastorm imports. Using it is an error."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise OSError(
            f"Petastorm reads HDFS through a client that pyarrow {pa.__version__} lacks. "
            "Give make_batch_reader an fsspec filesystem=, or use pyarrow 14."
        )


def _start_worker(function: Callable[..., None], *args: Any, **kwargs: Any) -> subprocess.Popen[bytes]:
    """Starts a worker of the process pool, which must import sparkfeat.petastorm before Petastorm."""
    handle, path = tempfile.mkstemp()
    with os.fdopen(handle, "wb") as file:
        importlib.import_module("dill").dump((function, args, kwargs), file)
    # sparkfeat may be on the path only through --py-files.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-c", _WORKER, path], env=environment)


def _exists(module: str) -> bool:
    return module in sys.modules or importlib.util.find_spec(module) is not None


def _module(name: str, /, **members: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(members)
    return module
