"""The base of the fitted stages, and their stored form.

A model's folder has Spark's usual `metadata`, and `data`: the files of `FittedFeatures.save`, cut into rows of
Parquet. Spark does all the reading and writing, so a model saves wherever a Pipeline can.
"""

import importlib
import json
import posixpath
from typing import Any, Self

import pyspark
from pyspark.ml import Model
from pyspark.ml.util import (
    DefaultParamsReadable,
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReader,
    MLWritable,
    MLWriter,
)

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.io.documents import Format, damaged
from sparkfeat.io.paths import PathLike, locate, spark_url, warn_if_only_on_driver
from sparkfeat.spark.schema import is_connect
from sparkfeat.spark.stages.params import Configurable

FORMAT = Format("sparkfeat.spark-model", 1)

_PART_BYTES = 1 << 19


class Stored(Configurable, DefaultParamsReadable, MLWritable):
    """A stage that is no more than its Params."""

    def write(self) -> MLWriter:
        return _ParamsWriter(self)

    @classmethod
    def read(cls) -> Any:
        return _ParamsReader(cls)


class FittedModel(Model, Stored):
    def __init__(self) -> None:
        super().__init__()
        self._fitted: FittedFeatures | None = None

    @property
    def fitted(self) -> FittedFeatures:
        """What was fitted, in the form that needs no Spark."""
        if self._fitted is None:
            raise SparkfeatError(f"This {type(self).__name__} holds nothing. Get one from fit or from load.")
        return self._fitted

    def _repr_html_(self) -> str | None:
        return None if self._fitted is None else self._fitted._repr_html_()

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> Any:
        return _Reader(cls)

    @classmethod
    def _holding(cls, fitted: FittedFeatures) -> Self:
        model = cls()
        model._fitted = require_fitted(fitted)
        return model


class _ParamsWriter(DefaultParamsWriter):
    def save(self, path: PathLike) -> None:
        if not isinstance(path, str):  # Each executor would write to a disk of its own, with no error.
            warn_if_only_on_driver(locate(path))
        super().save(_for_spark(path))

    def saveImpl(self, path: str) -> None:
        self._save_metadata(path)

    @property
    def _mode(self) -> str:
        """Databricks keeps the folders of what a write replaces, so they can outlast `_handleOverwrite`."""
        return "overwrite" if self.shouldOverwrite else "error"

    def _save_metadata(self, path: str, extra: dict[str, Any] | None = None) -> None:
        if not is_connect(self.sparkSession):
            DefaultParamsWriter.saveMetadata(self.instance, path, _context(self), extraMetadata=extra)
            return
        # Spark 3.5 writes this line through an RDD, which Connect lacks. To compose it, a session will do.
        session: Any = self.sparkSession
        line = DefaultParamsWriter._get_metadata_to_save(self.instance, session, extra)
        metadata = session.createDataFrame([(line,)], "value string").coalesce(1)
        metadata.write.mode(self._mode).text(posixpath.join(path, "metadata"))

    def _handleOverwrite(self, path: str) -> None:
        if is_connect(self.sparkSession):  # Spark's own way needs the JVM. A write of no rows clears the folder too.
            self.sparkSession.range(0, numPartitions=1).selectExpr("''").write.mode("overwrite").text(path)
        else:
            super()._handleOverwrite(path)


class _ParamsReader(DefaultParamsReader):
    def load(self, path: PathLike) -> Any:
        metadata = _load_metadata(self, _for_spark(path))
        module, _, name = metadata["class"].rpartition(".")
        stage = getattr(importlib.import_module(module), name)()
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        return stage


class _Writer(_ParamsWriter):
    def __init__(self, model: FittedModel) -> None:
        super().__init__(model)
        self._files = model.fitted.to_files()  # Before `overwrite` deletes anything.

    def saveImpl(self, path: str) -> None:
        self._save_metadata(path, {"sparkfeat": {"format": FORMAT.name, "version": FORMAT.version}})
        rows = [
            (name, start, content[start : start + _PART_BYTES])
            for name, content in self._files.items()
            for start in range(0, len(content), _PART_BYTES)
        ]
        parts = self.sparkSession.createDataFrame(rows, "name string, start long, content binary")
        parts.coalesce(1).write.mode(self._mode).parquet(posixpath.join(path, "data"))


class _Reader(MLReader):
    def __init__(self, model_class: type[FittedModel]) -> None:
        super().__init__()
        self._class = model_class

    def load(self, path: PathLike) -> FittedModel:
        path = _for_spark(path)
        metadata = _load_metadata(self, path)
        if metadata["class"] != f"{self._class.__module__}.{self._class.__name__}":
            raise SparkfeatError(f"{path} holds a {metadata['class']}. Load it with that class.")
        FORMAT.require_known(metadata.get("sparkfeat", {}).get("version"), path)
        folder = posixpath.join(path, "data")
        try:
            rows = sorted(self.sparkSession.read.parquet(folder).select("name", "start", "content").collect())
        except Exception as error:  # Its class depends on the Spark version, and on whether this is Connect.
            raise damaged(folder, f"Spark cannot read it ({str(error).splitlines()[0]})") from error

        def read(name: str) -> bytes:
            return b"".join(row.content for row in rows if row.name == name)

        model = self._class._holding(FittedFeatures.from_files(read, folder))
        model._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(model, metadata)
        return model


def _for_spark(path: PathLike) -> str:
    """Text is Spark's to resolve, as for its own stages, because a Pipeline passes its stages parts of its path."""
    return path if isinstance(path, str) else spark_url(locate(path))


def _load_metadata(reader: MLReader, path: str) -> dict[str, Any]:
    if not is_connect(reader.sparkSession):
        return DefaultParamsReader.loadMetadata(path, _context(reader))
    folder = posixpath.join(path, "metadata")
    line = reader.sparkSession.read.text(folder).first()
    if line is None:
        raise damaged(folder, "it is empty")
    return dict(json.loads(line.value))


def _context(io: MLReader | MLWriter) -> Any:
    """What Spark's own metadata functions take in this version."""
    return io.sc if pyspark.__version__.startswith("3.") else io.sparkSession
