from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.batch.outputs import Output
from sparkfeat.columns.listed import distinct_keys, plain_values, read_listed
from sparkfeat.errors import SparkfeatError, one_of, some_text
from sparkfeat.features.base import ColumnFeature, Encoded, Fit
from sparkfeat.features.tasks import Classes, Regression, SetsOfClasses, SharedIds, Task
from sparkfeat.statistics.accumulator import Statistic
from sparkfeat.statistics.class_order import NoteOrder
from sparkfeat.statistics.model import Statistics

TASKS = ("binary", "multiclass", "multilabel", "regression")


@dataclass(frozen=True)
class Label(ColumnFeature):
    """A column to predict, as `y` [rows]. Where there are several labels, each is `y_NAME`.

    A null label is an error. So is a class that the fit did not see, unless the label has a `vocabulary`.

    Args:
        column: It holds the classes, or for regression the numbers. For "multilabel" it holds lists of classes.
        task: "binary" gives float32, and the greater of the two values is 1. "multiclass" gives int64, with the classes
            in ascending order. "multilabel" gives float32 [rows, classes], with 1 for each class that a row has.
            "regression" gives float32, standardised.
        vocabulary: For "multiclass", the vocabulary of a `Categorical`, as in next-item prediction. `y` is then the
            shared id, and the unknown id for a value outside the vocabulary.
        separator: For "multilabel", the text between the classes in a column such as `Action|Comedy`. An empty or null
            text then has no classes.
        classes: For "binary" and "multiclass", the classes from the least to the greatest, as in `["low", "high"]`. By
            default an ordered pandas category or a polars Enum has its own order, and other values ascend.
        name: What the feature is called. By default it is the column's name.

    Example:
        >>> import sparkfeat as sf
        >>> rows = {"bought": ["no", "yes", "no"], "tags": [["new"], [], ["new", "sale"]]}
        >>> sf.fit([sf.Label("bought", task="binary")], rows).encode(rows)["y"].tolist()
        [0.0, 1.0, 0.0]
        >>> both = sf.fit([sf.Label("bought", task="binary"), sf.Label("tags", task="multilabel")], rows)
        >>> both.encode(rows)["y_tags"].tolist()
        [[1.0, 0.0], [0.0, 0.0], [1.0, 1.0]]
    """

    _: KW_ONLY
    task: str
    vocabulary: str | None = None
    separator: str | None = None
    classes: Sequence[Any] | None = None

    kind = "label"
    fit_only = ("classes",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.validate("task", one_of, TASKS)
        for option, task in {"vocabulary": "multiclass", "separator": "multilabel"}.items():
            if getattr(self, option) is None:
                continue
            self.validate(option, some_text)
            if self.task != task:
                raise SparkfeatError(
                    f"Label {self.name!r} has a {option}, which is for task={task!r}, but its task is {self.task!r}. "
                    "Change one of them."
                )
        if self.classes is not None:
            self.validate("classes", _classes_option, self.column)
            self._require_room_for_classes(len(self.classes))

    @property
    def is_label(self) -> bool:
        return True

    @property
    def is_step(self) -> bool:
        return self.task != "multilabel"

    def check(self, *types: str) -> None:
        self._task.check(types[0])

    def request(self) -> Statistic:
        return self._task.request()

    def screen(self, *values: pa.Array) -> None:
        self._task.screen(values[0])

    def observe(self, *values: pa.Array) -> Any:
        return self._task.observe(values[0])

    def needs(self) -> list[Statistic]:
        return [self.request(), NoteOrder(self.column)] if self._takes_own_order else [self.request()]

    def measure(self, *values: pa.Array) -> list[Any]:
        observed = self.observe(*values)
        return [observed, values[0]] if self._takes_own_order else [observed]

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        return self._task.fit(statistics)

    def outputs(self, fit: Fit) -> list[Output]:
        return [self._task.target(fit)]

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        return [self._task.encode(fit, values[0])]

    def decode(self, fit: Fit, encoded: np.ndarray, output: str) -> np.ndarray:
        return self._task.decode(fit, encoded)

    def _require_room_for_classes(self, count: int) -> None:
        if not isinstance(self._task, Classes):
            raise SparkfeatError(
                f"Label {self.name!r} lists its classes, which only a binary or multiclass label with no vocabulary "
                "can. Leave them out."
            )
        if count < 2 or (self.task == "binary" and count > 2):
            need = "exactly two" if self.task == "binary" else "two or more"
            raise SparkfeatError(f"Label {self.name!r} needs {need} classes, but lists {count}. List each class once.")

    @property
    def _takes_own_order(self) -> bool:
        return isinstance(self._task, Classes) and self.classes is None

    @property
    def _task(self) -> Task:
        if self.task == "regression":
            return Regression(self.column, self.name)
        if self.task == "multilabel":
            return SetsOfClasses(self.column, self.name, self.separator)
        if self.vocabulary is not None:
            return SharedIds(self.column, self.name, self.vocabulary)
        return Classes(self.column, self.name, is_binary=self.task == "binary", given=self.classes)


def _classes_option(what: str, value: Any, column: str) -> tuple[Any, ...]:
    values = read_listed(what, value, column)
    return plain_values(what, values, distinct_keys(what, values, column))
