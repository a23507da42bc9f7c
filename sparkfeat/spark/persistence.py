"""What the stages have in common: their Params, and their stored form.

A model's folder has Spark's usual `metadata`, and `data`: the files of `FittedFeatures.save`, cut into rows of
Parquet. Spark does that reading and writing, so a model saves wherever a Pipeline can. Only mapped vocabularies stay
files, in `vocabularies`, which Python must be able to reach.
"""

import importlib
import json
import posixpath
from collections.abc import Callable
from typing import Any, Self
from urllib.parse import unquote

import pyspark
from pyspark.ml import Model
from pyspark.ml.param import Param, Params
from pyspark.ml.util import (
    DefaultParamsReadable,
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReader,
    MLWritable,
    MLWriter,
)
from pyspark.sql import DataFrame

from sparkfeat.errors import SparkfeatError, suggest
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.spark.schema import is_connect
from sparkfeat.storage.files import Format, damaged, write_whole
from sparkfeat.storage.paths import Location, PathLike, as_text, locate, spark_url, warn_if_only_on_driver

FORMAT = Format("sparkfeat.spark-model", 2)

_PART_BYTES = 1 << 19  # Of a file, in one row of Parquet.


class Stored(Params, DefaultParamsReadable, MLWritable):
    """A stage whose Params are set by keyword, in the constructor or later. It saves and loads only those."""

    def write(self) -> MLWriter:
        return _ParamsWriter(self)

    @classmethod
    def read(cls) -> Any:
        return _ParamsReader(cls)

    def setParams(self, **values: Any) -> Self:
        """Sets Params by their names, and returns this stage."""
        for name, value in values.items():
            if not hasattr(self, name) or not self.hasParam(name):
                known = [declared.name for declared in self.params]
                raise SparkfeatError(f"{type(self).__name__} has no Param {name!r}. {suggest(name, known)}")
            self._set(**{name: value})
        return self

    def _start(self, **values: Any) -> None:
        """Sets Params from the constructor's arguments. One that is None, or equal to its default, stays unset."""
        for name, value in values.items():
            if value is None:
                continue
            is_default = self.hasDefault(name) and value == self.getOrDefault(name)
            if not is_default:
                self._set(**{name: value})

    def _require(self, name: str) -> Any:
        """Returns the value of a Param that the stage cannot work without."""
        if not self.isDefined(name):
            raise SparkfeatError(f"{type(self).__name__} needs {name}. Give it to the constructor.")
        return self.getOrDefault(name)


class FittedModel(Model, Stored):
    """A Model that holds `FittedFeatures`, and saves them beside its Params."""

    def __init__(self) -> None:
        super().__init__()
        self._fitted: FittedFeatures | None = None

    @property
    def fitted(self) -> FittedFeatures:
        """The model's `FittedFeatures`, which encode, decode and save without Spark.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.spark import FeatureEncoderModel
            >>> model = FeatureEncoderModel.from_fitted(sf.fit([sf.Categorical("shop")], {"shop": ["a", "a", "b"]}))
            >>> model.fitted.encode({"shop": ["b"]})["x_cat"].tolist()
            [[4]]
        """
        if self._fitted is None:
            raise SparkfeatError(f"This {type(self).__name__} holds nothing. Get one from fit or from load.")
        return self._fitted

    def _repr_html_(self) -> str | None:
        return None if self._fitted is None else self._fitted._repr_html_()

    def write(self) -> MLWriter:
        return _ModelWriter(self)

    @classmethod
    def read(cls) -> Any:
        return _ModelReader(cls)

    @classmethod
    def _holding(cls, fitted: FittedFeatures) -> Self:
        """Returns a new model that holds these fitted features."""
        model = cls()
        model._fitted = require_fitted(fitted)
        return model


def param(name: str, doc: str, converter: Callable[[Any], Any]) -> Param:
    """Declares a Param in a class body. `converter` checks each value that is set."""
    return Param(Params._dummy(), name, doc, converter)


def folder_param(name: str, doc: str) -> Param:
    """A Param that takes any path, and holds it as text, because Spark saves a Param as JSON."""

    def convert(folder: PathLike) -> str:
        text = as_text(locate(folder))
        if text is None:
            raise SparkfeatError(
                f"{name} cannot hold the filesystem of {folder}. Give the URL, with keys in the environment."
            )
        return text

    return param(name, doc, convert)


def getter(name: str) -> Callable[[Params], Any]:
    """Returns the method `getX` for a Param."""

    def get(self: Params) -> Any:
        return self.getOrDefault(name)

    get.__doc__ = f"Returns the value of `{name}`, or its default."
    return get


def setter(name: str) -> Callable[[Any, Any], Any]:
    """Returns the method `setX` for a Param."""

    def set_(self: Any, value: Any) -> Any:
        return self._set(**{name: value})

    set_.__doc__ = f"Sets `{name}`, and returns this stage."
    return set_


def accessors(name: str) -> tuple[Callable[[Params], Any], Callable[[Any, Any], Any]]:
    return getter(name), setter(name)


class _ParamsWriter(DefaultParamsWriter):
    """Writes a stage's Params as Spark does, but takes any path and works on Spark Connect too."""

    def save(self, path: PathLike) -> None:
        if not isinstance(path, str):  # Each executor would write to a disk of its own, with no error.
            warn_if_only_on_driver(locate(path))
        super().save(_for_spark(path))

    def saveImpl(self, path: str) -> None:
        self._save_metadata(path)

    @property
    def _mode(self) -> str:
        """The save mode. On Databricks, old folders can outlast `_handleOverwrite`, so each write overwrites too."""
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


class _ModelWriter(_ParamsWriter):
    """Writes a model's Params and its fitted features."""

    def __init__(self, model: FittedModel) -> None:
        super().__init__(model)
        # Both come before `overwrite` deletes anything.
        files = model.fitted._to_files()
        self._files = {name: content for name, content in files.items() if isinstance(content, bytes)}
        self._mapped_files = model.fitted._mapped_files
        for file in self._mapped_files:
            file.arrays()

    def saveImpl(self, path: str) -> None:
        self._save_metadata(path, {"sparkfeat": {"format": FORMAT.name, "version": FORMAT.version}})
        rows = []
        for name, content in self._files.items():
            for start in range(0, len(content), _PART_BYTES):
                rows.append((name, start, content[start : start + _PART_BYTES]))
        parts = self.sparkSession.createDataFrame(rows, "name string, start long, content binary")
        parts.coalesce(1).write.mode(self._mode).parquet(posixpath.join(path, "data"))
        if not self._mapped_files:
            return
        folder = _mapped_folder(self.sparkSession.read.parquet(posixpath.join(path, "data")))
        for file in self._mapped_files:
            write_whole(folder / file.path.name, file)


class _ModelReader(MLReader):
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
            parts = self.sparkSession.read.parquet(folder).select("name", "start", "content")
            rows = sorted(parts.collect())
        except Exception as error:  # Its class depends on the Spark version, and on whether this is Connect.
            reason = str(error).splitlines()[0]
            raise damaged(folder, f"Spark cannot read it ({reason})") from error

        def read(name: str) -> bytes:
            return b"".join(row.content for row in rows if row.name == name)

        fitted = FittedFeatures._from_files(read, lambda _: _mapped_folder(parts), folder)
        for file in fitted._mapped_files:
            file.arrays()  # A Pipeline that is saved over itself deletes the files before it asks for them.
        model = self._class._holding(fitted)
        model._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(model, metadata)
        return model


def _mapped_folder(data: DataFrame) -> Location:
    """The folder beside a model's `data`. Only Spark can say where a path with no scheme leads."""
    url = data.inputFiles()[0]
    part = locate(url if url.startswith("file:") else unquote(url))
    if not part.exists():
        raise SparkfeatError(
            f"Spark has the model in {part.parent.parent}, but Python finds nothing there. A model with a storageDir "
            "needs a place that both reach."
        )
    return part.parent.with_name("vocabularies")


def _for_spark(path: PathLike) -> str:
    """Returns the path as Spark takes it. Text stays as it is, because a Pipeline gives its stages parts of its own."""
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
    """Returns what Spark's metadata functions take: the SparkContext in Spark 3, and the session after it."""
    return io.sc if pyspark.__version__.startswith("3.") else io.sparkSession
