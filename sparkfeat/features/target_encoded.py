import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.groups import once_per_array, read_folds
from sparkfeat.columns.keys import read_keys, require_key_type
from sparkfeat.columns.numbers import require_number_type, to_float32
from sparkfeat.columns.types import stem
from sparkfeat.errors import SparkfeatError, finite_number, one_of, some_text, whole_number
from sparkfeat.features.base import Encoded, Feature, Fit
from sparkfeat.features.grouped import GroupedFeature, column_names, summable_numbers
from sparkfeat.features.label import Label
from sparkfeat.features.recipes import LookUpGroup
from sparkfeat.statistics.group_sums import CLASS, GroupMoments, GroupSums
from sparkfeat.statistics.groups import GroupedRows, SumByGroup
from sparkfeat.statistics.model import Statistics

MAX_FOLDS = 20
MAX_CLASSES = 100
MAX_TABLE_VALUES = 200_000_000

_TASKS = ("binary", "multiclass", "regression")
_NUMBER = re.compile(rb"[-+]?[\d.,]+")
_FRACTION = re.compile(rb"[.,]\d*[1-9]")


@dataclass(frozen=True)
class TargetEncoded(GroupedFeature):
    """The smoothed mean of a target among the other rows that have the same value, in `x_num`.

    A row's fold is a hash of its `fold_by` value, and the row is encoded from the other folds alone, so it never sees
    its own target. That holds on every route: there is no training mode. A null `fold_by` means all the folds, as in
    scikit-learn's `TargetEncoder.transform`. An unseen value gets the prior, the mean of those folds' rows.

    Args:
        column: A column of categories, or a list of columns whose combination counts. A null is a value of its own.
        target: The column to take the mean of. Only the fit reads it, and refuses a null.
        fold_by: A stored column such as a row id, which is the same each time the table is read. Rows with one value
            are in one fold. The fit refuses a null.
        folds: From 2 to 20.
        smoothing: How many rows the prior counts for, or "auto" for scikit-learn's empirical Bayes estimate.
        scale: "standard" subtracts the prior and divides by the spread of the encodings, both from the other folds.
            "none" gives the plain mean.
        task: "binary" gives the share of the greater class, "multiclass" that of each class as NAME_CLASS, and
            "regression" the mean. By default it is that of the target's `Label`. With no such label, floats and
            decimals are a regression, and other values are classes.
        min_count: A group with fewer rows than this counts as unseen.
        max_size: The most groups to keep, those with the most rows. None keeps all.
        name: What the feature is called. By default it is TARGET_by_COLUMNS.

    Example:
        >>> import sparkfeat as sf
        >>> rows = {"id": [1, 2, 3, 4], "shop": ["a", "a", "a", "b"], "bought": [1, 1, 0, 0]}
        >>> encoded = sf.TargetEncoded("shop", target="bought", fold_by="id", smoothing=1, scale="none")
        >>> sf.fit([encoded], rows).encode({"id": [None, None], "shop": ["a", "new"]})["x_num"].tolist()
        [[0.625], [0.5]]
    """

    column: str | Sequence[str]
    _: KW_ONLY
    target: str
    fold_by: str
    folds: int = 5
    smoothing: float | str = "auto"
    scale: str = "standard"
    task: str | None = None
    min_count: int = 1
    max_size: int | None = None

    kind = "target_encoded"

    def __post_init__(self) -> None:
        names = column_names("The column of a TargetEncoded", self.column)
        object.__setattr__(self, "column", names if len(names) > 1 else names[0])
        object.__setattr__(self, "name", self.name or f"{self.target}_by_{'_'.join(names)}")
        self.validate("target", some_text)
        self.validate("fold_by", some_text)
        super().__post_init__()
        self.validate("folds", whole_number, 2, MAX_FOLDS)
        self.validate("smoothing", _smoothing_option)
        if self.task is not None:
            self.validate("task", one_of, _TASKS)
        if self.target in self.columns:
            raise SparkfeatError(
                f"Feature {self.name!r} has its target {self.target!r} as its column or its fold_by, so a row's number "
                "would give the target away. Choose other columns."
            )

    @property
    def key_columns(self) -> tuple[str, ...]:
        return (self.column,) if isinstance(self.column, str) else tuple(self.column)

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.key_columns, self.fold_by)

    @property
    def learns_from(self) -> tuple[str, ...]:
        return (self.target,)

    def check_learnt(self, *types: str) -> None:
        require_type = require_number_type if self.task == "regression" else require_key_type
        require_type(self.target, types[0])

    def for_fit(self, features: Sequence[Feature], types: Mapping[str, str]) -> Feature:
        """The task stays None for classes whose number the data must tell."""
        declared = [label.task for label in features if isinstance(label, Label) and label.column == self.target]
        by_type = "regression" if stem(types[self.target]) in ("float", "decimal") else None
        task = self.task or (declared[0] if declared else by_type)
        if task == "multilabel":
            raise SparkfeatError(
                f"The target of {self.name!r} is a multilabel Label. Make a column for each class, and encode those."
            )
        return replace(self, task=task)

    def summed(self) -> SumByGroup:
        return SumByGroup(self.name, self.folds, self.min_count, self.max_size)

    def grouped_rows(self, groups: GroupedRows, *others: pa.Array) -> GroupedRows:
        fold_values, target = others
        folds = read_folds(fold_values, self.fold_by, self.folds)
        if (folds == self.folds).any():
            raise SparkfeatError(
                f"Column {self.fold_by!r} has a null, but {self.name!r} needs it to put each row of the fit in a fold. "
                "Fill it, or fold by a column that every row has."
            )
        if self.task == "regression":
            numbers = summable_numbers(target, self.target)
            self._refuse_missing(~np.isfinite(numbers))
            return groups._replace(folds=folds, numbers=numbers)
        keys, codes = _read_classes(target, self.target)
        self._refuse_missing(null_mask(keys))
        self._require_few_classes(len(keys))
        return groups._replace(folds=folds, classes=(keys, codes))

    def tabulate(self, statistics: Statistics) -> tuple[list[str], np.ndarray]:
        sums = statistics.group_sums
        assert sums is not None
        if np.count_nonzero(sums.rows_by_fold([CLASS + key for key in sums.classes])[-1]) < 2:
            raise SparkfeatError(
                f"Every row is in one fold of {self.name!r}, so there are no other rows to encode it from. "
                f"Fold by a column with more distinct values than {self.fold_by!r} has."
            )
        classes = self._encoded_classes(sums)
        names = [f"{self.name}_{key.decode(errors='replace')}" for key in classes] if len(classes) > 1 else [self.name]
        shape = (sums.group_count, self.folds + 1, len(names))
        if math.prod(shape) > MAX_TABLE_VALUES:
            raise SparkfeatError(
                f"Feature {self.name!r} would keep {math.prod(shape):,} numbers, for each group, fold and class. "
                f"The limit is {MAX_TABLE_VALUES:,}. Set its max_size or min_count."
            )
        table = np.empty(shape, np.float32)
        for output, moments in enumerate(map(sums.class_moments, classes) if classes else [sums.number_moments()]):
            table[..., output] = to_float32(self._encodings(moments), self.target)
        return names, table

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        assert fit.table is not None
        return [fit.table[self.places(fit, *values), read_folds(values[-1], self.fold_by, self.folds)]]

    def recipe(self, fit: Fit) -> LookUpGroup:
        assert fit.table is not None
        return LookUpGroup(self.key_columns, fit.vocabulary, fit.table, self.fold_by)

    def _encoded_classes(self, sums: GroupSums) -> list[bytes]:
        """The classes that get an output: none for a regression, and the greater one for a binary target."""
        if self.task == "regression":
            return []
        classes = sums.classes
        self._require_few_classes(len(classes))
        if self.task is None and all(map(_NUMBER.fullmatch, classes)) and any(map(_FRACTION.search, classes)):
            raise SparkfeatError(
                f"The target {self.target!r} of {self.name!r} is text, as in CSV, that holds fractions. "
                "Give task='regression' to take their mean, or task='multiclass'."
            )
        if len(classes) < 2 or (self.task == "binary" and len(classes) > 2):
            need = "exactly two" if self.task == "binary" else "two or more"
            raise SparkfeatError(
                f"The target {self.target!r} of {self.name!r} needs {need} classes, but has {len(classes)}. "
                "Fit on data that has every class, or give another task."
            )
        return classes[1:] if len(classes) == 2 and self.task != "multiclass" else classes

    def _encodings(self, moments: GroupMoments) -> np.ndarray:
        """[groups, folds + 1]. Each column is made from the same column of the moments alone."""
        count, mean, scatter = moments
        prior = mean[-1]
        # A group moves from the prior to its own mean by the share own_weight / (own_weight + prior_weight).
        if isinstance(self.smoothing, str):
            total_variance = scatter[-1] / count[-1]
            group_variance = scatter / np.maximum(count, 1)
            own_weight, prior_weight = count * total_variance, group_variance
        else:
            own_weight, prior_weight = count, np.float64(self.smoothing)
        shares = np.divide(own_weight, own_weight + prior_weight, out=np.zeros(count.shape), where=own_weight > 0)
        shifts = shares * (mean - prior)  # It is 0 in the last row, which so serves unseen values.
        if self.scale == "none":
            return prior + shifts
        spreads = np.sqrt([math.fsum(squares.tolist()) for squares in (count * shifts**2).T] / count[-1])
        return shifts / np.where(spreads > 0, spreads, 1)

    def _refuse_missing(self, is_missing: np.ndarray) -> None:
        if is_missing.any():
            raise SparkfeatError(
                f"The target {self.target!r} of {self.name!r} has a null or a value that is not finite. "
                "Filter those rows out."
            )

    def _require_few_classes(self, count: int) -> None:
        if count > MAX_CLASSES:
            raise SparkfeatError(
                f"The target {self.target!r} of {self.name!r} has over {MAX_CLASSES} classes, and each would be an "
                "output. If it is a number to take the mean of, give task='regression'."
            )


@once_per_array
def _read_classes(values: pa.Array, column: str) -> tuple[pa.Array, np.ndarray]:
    """As `read_keys`, with only the keys that the rows have."""
    keys, codes = read_keys(values, column)
    is_used = np.bincount(codes, minlength=len(keys)) > 0
    return keys.filter(pa.array(is_used)), (np.cumsum(is_used) - 1)[codes]


def _smoothing_option(what: str, value: Any) -> float | str:
    if isinstance(value, str):
        return one_of(what, value, ["auto"])
    if finite_number(what, value) < 0:
        raise SparkfeatError(f"{what} must be at least 0, but is {value!r}.")
    return float(value)
