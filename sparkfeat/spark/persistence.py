"""The base of the fitted stages, and their stored form.

A model's folder has Spark's usual `metadata`, and `data`: the files of `FittedFeatures.save`, cut into rows of
Parquet. Spark does all the reading and writing, so a model saves wherever a Pipeline can.
"""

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

from sparkfeat.documents import Format, damaged
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted import FittedFeatures, require_fitted
from sparkfeat.paths import PathLike, locate, spark_url
from sparkfeat.spark.params import Configurable
from sparkfeat.spark.schema import is_connect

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
        super().save(_for_spark(path))

    def _handleOverwrite(self, path: str) -> None:
        if is_connect(self.sparkSession):  # Spark's own way needs the JVM. A write of no rows clears the folder too.
            self.sparkSession.range(0, numPartitions=1).selectExpr("''").write.mode("overwrite").text(path)
        else:
            super()._handleOverwrite(path)


class _ParamsReader(DefaultParamsReader):
    def load(self, path: PathLike) -> Any:
        return super().load(_for_spark(path))


class _Writer(_ParamsWriter):
    def __init__(self, model: FittedModel) -> None:
        super().__init__(model)
        self._model = model
        self._files = model.fitted.to_files()  # Before `overwrite` deletes anything.

    def saveImpl(self, path: str) -> None:
        extra = {"sparkfeat": {"format": FORMAT.name, "version": FORMAT.version}}
        DefaultParamsWriter.saveMetadata(self._model, path, _context(self), extraMetadata=extra)
        rows = [
            (name, start, content[start : start + _PART_BYTES])
            for name, content in self._files.items()
            for start in range(0, len(content), _PART_BYTES)
        ]
        parts = self.sparkSession.createDataFrame(rows, "name string, start long, content binary")
        parts.coalesce(1).write.parquet(posixpath.join(path, "data"))


class _Reader(MLReader):
    def __init__(self, model_class: type[FittedModel]) -> None:
        super().__init__()
        self._class = model_class

    def load(self, path: PathLike) -> FittedModel:
        path = _for_spark(path)
        metadata = DefaultParamsReader.loadMetadata(path, _context(self))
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


def _context(io: MLReader | MLWriter) -> Any:
    """What Spark's own metadata functions take in this version."""
    return io.sc if pyspark.__version__.startswith("3.") else io.sparkSession
