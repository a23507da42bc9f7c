"""What the stages' Params have in common."""

from collections.abc import Callable
from typing import Any, Self

from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import HasInputCols, HasOutputCols

from sparkfeat.errors import SparkfeatError, suggest
from sparkfeat.io.paths import PathLike, as_text, locate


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


class Configurable(Params):
    """A stage whose Params are set by keyword, in the constructor or later."""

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


class ColumnPairs(Configurable, HasInputCols, HasOutputCols):
    """A stage with one output column for each input column."""

    setInputCols = setter("inputCols")
    setOutputCols = setter("outputCols")

    def _pairs(self) -> tuple[list[str], list[str]]:
        inputs = self._require("inputCols")
        outputs = self._require("outputCols")
        if len(inputs) != len(outputs) or not inputs:
            raise SparkfeatError(
                f"inputCols and outputCols must have one length of at least 1, but are {inputs} and {outputs}."
            )
        return inputs, outputs
