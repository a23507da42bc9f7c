from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.batch.outputs import Output
from sparkfeat.errors import SparkfeatError, one_of, some_text
from sparkfeat.features.base import ColumnFeature, Encoded, Fit
from sparkfeat.features.tasks import Classes, Regression, SetsOfClasses, SharedIds, Task
from sparkfeat.statistics.accumulator import Statistic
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

    kind = "label"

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

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        return self._task.fit(statistics)

    def outputs(self, fit: Fit) -> list[Output]:
        return [self._task.target(fit)]

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        return [self._task.encode(fit, values[0])]

    def decode(self, fit: Fit, encoded: np.ndarray, output: str) -> np.ndarray:
        return self._task.decode(fit, encoded)

    @property
    def _task(self) -> Task:
        if self.task == "regression":
            return Regression(self.column, self.name)
        if self.task == "multilabel":
            return SetsOfClasses(self.column, self.name, self.separator)
        if self.vocabulary is not None:
            return SharedIds(self.column, self.name, self.vocabulary)
        return Classes(self.column, self.name, is_binary=self.task == "binary")
