"""What the stages' Params have in common."""

from collections.abc import Callable
from typing import Any, Self

from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import HasInputCols, HasOutputCols

from sparkfeat.errors import SparkfeatError, suggest


def param(name: str, doc: str, converter: Callable[[Any], Any]) -> Param:
    return Param(Params._dummy(), name, doc, converter)


def getter(name: str) -> Callable[[Params], Any]:
    return lambda self: self.getOrDefault(name)


def setter(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, value: self._set(**{name: value})


class Configurable(Params):
    def setParams(self, **values: Any) -> Self:
        for name, value in values.items():
            if not hasattr(self, name) or not self.hasParam(name):
                known = [one.name for one in self.params]
                raise SparkfeatError(f"{type(self).__name__} has no Param {name!r}. {suggest(name, known)}")
            self._set(**{name: value})
        return self

    def _start(self, **values: Any) -> None:
        """Sets the constructor's arguments that were given, or that differ from the defaults."""
        for name, value in values.items():
            if value is not None and not (self.hasDefault(name) and value == self.getOrDefault(name)):
                self._set(**{name: value})

    def _require(self, name: str) -> Any:
        if not self.isDefined(name):
            raise SparkfeatError(f"{type(self).__name__} needs {name}. Give it to the constructor.")
        return self.getOrDefault(name)


class ColumnPairs(Configurable, HasInputCols, HasOutputCols):
    """A stage with one output column for each input column."""

    setInputCols = setter("inputCols")
    setOutputCols = setter("outputCols")

    def _pairs(self) -> tuple[list[str], list[str]]:
        inputs, outputs = self._require("inputCols"), self._require("outputCols")
        if len(inputs) != len(outputs) or not inputs:
            raise SparkfeatError(
                f"inputCols and outputCols must have one length of at least 1, but are {inputs} and {outputs}."
            )
        return inputs, outputs
