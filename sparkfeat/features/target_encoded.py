"""`TargetEncoded`: the mean of a target in a row's group, from the rows in the other folds.

The fit sums the target for each group and fold. For each group it then stores one encoding for each fold, made without
that fold's rows, and a last one made from all. Say that shop `a` has the targets 1, 1 in fold 0 and 0 in fold 1. With
no smoothing, its rows in fold 0 get 0, that in fold 1 gets 1, and a row with no fold gets 2/3.

`features.folds` gives each row its fold.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import null_mask
from sparkfeat.columns.keys import KEY_TYPE, murmur3, read_keys, refuse_fractions, require_key_type, typed_keys
from sparkfeat.columns.numbers import require_number_type, to_float32
from sparkfeat.columns.times import require_time_type
from sparkfeat.columns.types import element, stem
from sparkfeat.errors import SparkfeatError, finite_number, listed, one_of, some_text, whole_number
from sparkfeat.features.base import Encoded, Feature, Fit
from sparkfeat.features.folds import PRIME, READINGS, SAMPLE, entries_of, hash_input, hash_rows, mix, read_folds
from sparkfeat.features.grouped import GroupedFeature, column_names, column_option, once_per_array, summable_numbers
from sparkfeat.features.label import Label, in_order
from sparkfeat.features.recipes import LookUpGroup
from sparkfeat.statistics.base import Statistic
from sparkfeat.statistics.exact_sums import CLASS, GroupMoments, GroupSums
from sparkfeat.statistics.groups import GroupedRows, SumByGroup
from sparkfeat.statistics.measured import Statistics
from sparkfeat.statistics.simple import NoteOrder, counted

_MAX_FOLDS = 20
_MAX_CLASSES = 100
_MAX_TABLE_VALUES = 200_000_000

# The names under which the fit keeps its sample of folds, by how the target is hashed.
SAMPLE_NAMES = {"key": "folds_by_class", "number": "folds_by_number"}
_HASHES_OF = "hashes of "  # Before an input's name: the histogram that shows whether it varies.
_MAX_IDENTIFYING_INPUTS = 8
_MANY_REPEATS = 20  # So many rows do not all share a fold with the rest of their groups by chance.
_TASKS = ("binary", "multiclass", "regression")
_NUMBER = re.compile(rb"[-+]?[\d.,]+")
_FRACTION = re.compile(rb"[.,]\d*[1-9]")


@dataclass(frozen=True)
class TargetEncoded(GroupedFeature):
    """The smoothed mean of a target among the other rows that have the same value, in `x_num`.

    A row's fold is a hash of its inputs, and the row is encoded from the other folds alone, so it never sees its own
    target. That holds on every route: there is no training mode. An unseen value gets the prior, the mean of those
    folds' rows. Fitted rows that come back with their targets, but in other folds, are refused.

    Args:
        column: A column of categories, or a list of columns whose combination counts. A null is a value of its own.
        target: The column to take the mean of. Only the fit reads it, and refuses a null.
        fold_by: A stored column to hash in place of the inputs, such as the order whose rows share a target. The fit
            refuses a null. In serving, a null means all the folds, as in scikit-learn's `TargetEncoder.transform`.
        folds: From 2 to 20.
        smoothing: How many rows the prior counts for, or "auto" for scikit-learn's empirical Bayes estimate.
        scale: "standard" subtracts the prior and divides by the spread of the encodings, both from the other folds.
            "none" gives the plain mean.
        task: "binary" gives the share of the greater class, "multiclass" that of each class as NAME_CLASS, and
            "regression" the mean. By default it is that of the target's `Label`. With no such label, floats and
            decimals are a regression, and other values are classes.
        min_count: A group with fewer rows than this counts as unseen.
        max_size: The most groups to keep, those with the most rows. None keeps all.
        fold_inputs: The fit sets it: the columns of all the inputs that are no `Sequence`, with how each is hashed.
        name: What the feature is called. By default it is TARGET_by_COLUMNS.

    Example:
        >>> import sparkfeat as sf
        >>> rows = {"shop": ["a", "b"] * 50, "price": list(range(100)), "bought": [1, 0] * 50}
        >>> encoded = sf.TargetEncoded("shop", target="bought", scale="none")
        >>> fitted = sf.fit([encoded, sf.Numeric("price")], rows)
        >>> fitted.encode({"shop": ["a", "b"], "price": [3, 70]})["x_num"][:, 0].tolist()
        [1.0, 0.0]
    """

    column: str | Sequence[str]
    _: KW_ONLY
    target: str
    fold_by: str | None = None
    folds: int = 5
    smoothing: float | str = "auto"
    scale: str = "standard"
    task: str | None = None
    min_count: int = 1
    max_size: int | None = None
    fold_inputs: Sequence[tuple[str, str]] = field(default=(), repr=False, compare=False)

    kind = "target_encoded"
    _fit_only = ("min_count", "max_size", "fold_inputs")

    def __post_init__(self) -> None:
        names = column_names("The column of a TargetEncoded", self.column)
        object.__setattr__(self, "column", names if len(names) > 1 else names[0])
        object.__setattr__(self, "name", self.name or f"{self.target}_by_{'_'.join(names)}")
        self._validate("target", column_option)
        if self.fold_by is not None:
            self._validate("fold_by", column_option)
        self._validate("fold_inputs", _fold_inputs_option)
        super().__post_init__()
        self._validate("folds", whole_number, 2, _MAX_FOLDS)
        self._validate("smoothing", _smoothing_option)
        if self.task is not None:
            self._validate("task", one_of, _TASKS)
        if self.target in self.columns:
            raise SparkfeatError(
                f"Feature {self.name!r} has its target {self.target!r} as its column or its fold_by, so a row's number "
                "would give the target away. Choose other columns."
            )

    @property
    def _key_columns(self) -> tuple[str, ...]:
        return (self.column,) if isinstance(self.column, str) else tuple(self.column)

    @property
    def columns(self) -> tuple[str, ...]:
        if self.fold_by is not None:
            return (*self._key_columns, self.fold_by)
        return tuple(dict.fromkeys([*self._key_columns, *dict(self.fold_inputs)]))

    @property
    def _learns_from(self) -> tuple[str, ...]:
        """With a `fold_by`, the other inputs serve only to recognise a fitted row."""
        return (*(column for column, _ in self._other_inputs if column not in self.columns), self.target)

    def check(self, *types: str) -> None:
        readings = dict(self.fold_inputs) if self.fold_by is None else {}
        for column, type_ in zip(self.columns, types, strict=True):
            reading = readings.get(column, "key")
            if reading == "number":
                require_number_type(column, element(type_))
            else:
                require_type = require_time_type if reading == "time" else require_key_type
                require_type(column, type_)

    def _check_values(self, *values: pa.Array) -> None:
        super()._check_values(*values)
        if self.fold_by is not None:
            refuse_fractions(values[len(self._key_columns)], self.fold_by)

    def _with_others(self, features: Sequence[Feature]) -> Feature:
        if self.fold_by in self._key_columns:
            raise SparkfeatError(
                f"Feature {self.name!r} has fold_by={self.fold_by!r}, which it encodes. Each value would be in one "
                "fold, and its rows would get only the prior. Leave fold_by out, or give a row id."
            )
        left_out = {feature.target for feature in features if isinstance(feature, TargetEncoded)}
        left_out -= set(self._key_columns)
        readings = self._fold_readings
        for feature in features:
            others = feature._fold_readings if feature._is_input else {}
            readings = others | readings
        inputs = sorted(
            (column, reading) for column, reading in readings.items() if column not in {*left_out, self.fold_by}
        )
        return replace(self, fold_inputs=inputs)

    def _check_learnt(self, *types: str) -> None:
        require_type = require_number_type if self.task == "regression" else require_key_type
        require_type(self.target, types[-1])

    def _for_fit(self, features: Sequence[Feature], types: Mapping[str, str]) -> Feature:
        """The task stays None for classes whose number the data must tell."""
        declared = [label.task for label in features if isinstance(label, Label) and label.column == self.target]
        by_type = "regression" if stem(types[self.target]) in ("float", "decimal", "duration") else None
        task = self.task or (declared[0] if declared else by_type)
        if task == "multilabel":
            raise SparkfeatError(
                f"The target of {self.name!r} is a multilabel Label. Make a column for each class, and encode those."
            )
        return replace(self, task=task)

    def _for_refit(self, fit: Fit, features: Sequence[Feature], types: Mapping[str, str]) -> Feature:
        """The task stays what the first fit found it to be, whatever the target's type is now."""
        super()._for_refit(fit, features, types)
        samples = fit.statistics.cells or {}
        if len(fit.parameters["names"]) > 1:
            return replace(self, task="multiclass")
        if not samples:  # It was stored before format 6.
            return self._for_fit(features, types)
        return replace(self, task="regression" if SAMPLE_NAMES["number"] in samples else "binary")

    def _sums_request(self) -> SumByGroup:
        return SumByGroup(self.name, self.folds, self.min_count, self.max_size)

    def _requests(self) -> list[Statistic]:
        return [*super()._requests(), SAMPLE, NoteOrder(self.target)]

    def _measure(self, *values: pa.Array) -> list[Any]:
        rows, *others = super()._measure(*values)
        columns = self._by_name(values)
        reading = "number" if self.task == "regression" else "key"
        entries = self._sample_entries((rows.keys, rows.codes), columns, reading, rows.folds)
        histograms = {SAMPLE_NAMES[reading]: counted(entries)}
        for column, own_reading in self.fold_inputs if self.fold_by is None else ():
            hashes = hash_input(columns[column], column, own_reading)
            histograms[_HASHES_OF + column] = counted(np.array([hashes.min(), hashes.max()]))
        return [rows, *others, histograms, values[-1]]

    def _grouped_rows(self, groups: GroupedRows, *values: pa.Array) -> GroupedRows:
        target = values[-1]
        folds = self._folds_of(self._by_name(values), constants={})
        if (folds == self.folds).any():
            raise SparkfeatError(
                f"Column {self.fold_by!r} has a null, but {self.name!r} needs it to put each row of the fit in a fold. "
                "Fill it, or leave fold_by out."
            )
        if self.task == "regression":
            numbers = summable_numbers(target, self.target)
            self._refuse_missing(~np.isfinite(numbers))
            return groups._replace(folds=folds, numbers=numbers)
        keys, codes = _read_classes(target, self.target)
        self._refuse_missing(null_mask(keys))
        self._require_few_classes(len(keys))
        return groups._replace(folds=folds, classes=(keys, codes))

    def _tabulate(self, statistics: Statistics) -> tuple[list[str], np.ndarray]:
        sums = statistics.group_sums
        assert sums is not None
        self._require_mixed_folds(sums.rows_by_fold([CLASS + key for key in sums.classes]))
        classes = self._encoded_classes([_as_key(text) for text in statistics.target_classes])
        self._require_classes_in_several_folds(sums)
        names = [f"{self.name}_{key.decode(errors='replace')}" for key in classes] if len(classes) > 1 else [self.name]
        shape = (sums.group_count, self.folds + 1, len(names))
        if math.prod(shape) > _MAX_TABLE_VALUES:
            raise SparkfeatError(
                f"Feature {self.name!r} would keep {math.prod(shape):,} numbers, for each group, fold and class. "
                f"The limit is {_MAX_TABLE_VALUES:,}. Set its max_size or min_count."
            )
        table = np.empty(shape, np.float32)
        for output, moments in enumerate(map(sums.class_moments, classes) if classes else [sums.number_moments()]):
            table[..., output] = to_float32(self._encodings(moments), self.target)
        return names, table

    def _make_fit(self, statistics: Statistics) -> Fit:
        """An input that never varied keeps its fitted hash, so that its later values change no row's fold."""
        cells = statistics.cells or {}
        sample = {name: cells[name] for name in SAMPLE_NAMES.values() if name in cells}
        classes = statistics.target_classes or tuple(map(_as_text, self._found_classes(statistics)))
        fit = super()._make_fit(replace(statistics, cells=sample, target_classes=classes))
        if self.fold_by is None:
            hashes = {column: cells[_HASHES_OF + column][0] for column, _ in self.fold_inputs}
            fit.parameters["fold_inputs"] = [list(pair) for pair in self.fold_inputs]
            fit.parameters["constants"] = {column: found[0] for column, found in hashes.items() if len(found) == 1}
        return fit

    def _refit(self, fit: Fit, statistics: Statistics) -> Fit:
        """Each class keeps its output, also one that the data lacks."""
        found = self._found_classes(statistics)
        fitted = [_as_key(text) for text in fit.statistics.target_classes]
        names = fit.parameters["names"]
        if not fitted and len(names) > 1:
            fitted = [name.removeprefix(f"{self.name}_").encode() for name in names]
        classes = self._as_spelled_now(fitted, found) if fitted else found
        return super()._refit(fit, replace(statistics, target_classes=tuple(map(_as_text, classes))))

    def _found_classes(self, statistics: Statistics) -> list[bytes]:
        assert statistics.group_sums is not None
        return [] if self.task == "regression" else in_order(statistics.group_sums.classes, statistics.class_order)

    def _as_spelled_now(self, fitted: list[bytes], found: list[bytes]) -> list[bytes]:
        """The fitted classes, with the keys that they have in the data. It refuses any other class."""
        classes = list(fitted)
        values = typed_keys(pa.array(fitted, KEY_TYPE)).to_pylist()
        for key, value in zip(found, typed_keys(pa.array(found, KEY_TYPE)).to_pylist(), strict=True):
            if key in fitted:
                continue
            if value not in values or classes[values.index(value)] in found:
                raise SparkfeatError(
                    f"The target {self.target!r} of {self.name!r} holds {_as_text(key)!r:.80}, which is not among the "
                    f"fitted classes ({listed(map(_as_text, fitted))}). Filter such rows out, or fit anew."
                )
            classes[values.index(value)] = key
        return classes

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        assert fit.table is not None
        folds = self._folds_of(self._by_name(values), fit.parameters.get("constants", {}))
        return [fit.table[self._table_rows(fit, *values), folds]]

    def _recipe(self, fit: Fit) -> LookUpGroup:
        assert fit.table is not None
        if self.fold_by is not None:
            return LookUpGroup(self._key_columns, fit._vocabulary, fit.table, self.fold_by)
        constants = fit.parameters["constants"]
        return LookUpGroup(self._key_columns, fit._vocabulary, fit.table, None, tuple(self.fold_inputs), constants)

    def _folds_of(self, columns: Mapping[str, pa.Array], constants: Mapping[str, int]) -> np.ndarray:
        """Each row's fold. A null `fold_by` gives `folds`, which stands for all. `constants` are hashes, by column."""
        if self.fold_by is not None:
            return read_folds(columns[self.fold_by], self.fold_by, self.folds)
        hashes = hash_rows(columns, self.fold_inputs, constants)
        return np.broadcast_to(hashes % self.folds, len(columns[self._key_columns[0]])).astype(np.int32)

    def _sample_entries(
        self,
        groups: tuple[pa.Array, np.ndarray],
        columns: Mapping[str, pa.Array],
        reading: str,
        folds: np.ndarray | int,
    ) -> np.ndarray:
        """The rows as `FoldCheck` takes them. `groups` is what `read_groups` gives, and `reading` the target's."""
        keys, codes = groups
        group_hashes = murmur3(keys).astype(np.int64) % PRIME
        others = hash_rows(columns, self._other_inputs, constants={}) if self._other_inputs else 0
        inputs = mix(others, group_hashes[codes])
        return entries_of(inputs, hash_input(columns[self.target], self.target, reading), folds)

    @property
    def _other_inputs(self) -> list[tuple[str, str]]:
        """With a `fold_by`, the few inputs by which a fitted row is recognised. Numbers and times tell the most."""
        if self.fold_by is None:
            return []
        inputs = sorted(self.fold_inputs, key=lambda pair: pair[1] == "key")[:_MAX_IDENTIFYING_INPUTS]
        return [] if {column for column, _ in inputs} <= set(self._key_columns) else inputs

    def _by_name(self, values: Sequence[pa.Array]) -> dict[str, pa.Array]:
        return dict(zip((*self.columns, *self._learns_from), values, strict=False))

    def _require_mixed_folds(self, rows: np.ndarray) -> None:
        """A group needs rows in other folds to tell anything. `rows` is [groups + 1, folds], with all rows last."""
        used_folds = np.count_nonzero(rows, axis=1)
        of_groups, everything = used_folds[:-1], used_folds[-1]
        repeats = rows[:-1].sum() - len(of_groups)
        if everything > 1 and ((of_groups > 1).any() or repeats < _MANY_REPEATS):
            return
        subject = "Every row is" if everything < 2 else f"All the rows of each value of {listed(self._key_columns)} are"
        if self.fold_by is None:
            way_out = "Folds come from the inputs: declare one that differs among those rows, or fold_by a row id."
        else:
            way_out = (
                f"Leave fold_by out, or give a column that differs among those rows, as {self.fold_by!r} does not."
            )
        raise SparkfeatError(
            f"{subject} in one fold of {self.name!r}, so there are no other rows to encode from. {way_out}"
        )

    def _require_classes_in_several_folds(self, sums: GroupSums) -> None:
        """A fold that has a whole class is encoded without it, which would mark its rows."""
        for key in sums.classes if self.task != "regression" else ():
            rows = sums.rows_by_fold([CLASS + key])[-1]
            if rows.max() == rows.sum() > _MANY_REPEATS:
                raise SparkfeatError(
                    f"Every row whose {self.target!r} is {key.decode(errors='replace')!r} is in one fold of "
                    f"{self.name!r}, which gives it away. Give fold_by a column that does not follow the target."
                )

    def _encoded_classes(self, classes: list[bytes]) -> list[bytes]:
        """The classes that get an output: none for a regression, and the greater one for a binary target."""
        if self.task == "regression":
            return []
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
        if count > _MAX_CLASSES:
            raise SparkfeatError(
                f"The target {self.target!r} of {self.name!r} has over {_MAX_CLASSES} classes, and each would be an "
                "output. If it is a number to take the mean of, give task='regression'."
            )


@once_per_array
def _read_classes(values: pa.Array, column: str) -> tuple[pa.Array, np.ndarray]:
    """As `read_keys`, with only the keys that the rows have."""
    keys, codes = read_keys(values, column)
    is_used = np.bincount(codes, minlength=len(keys)) > 0
    return keys.filter(pa.array(is_used)), (np.cumsum(is_used) - 1)[codes]


def _as_text(key: bytes) -> str:
    """A class as JSON can hold it, also if its bytes are no text."""
    return key.decode(errors="surrogateescape")


def _as_key(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _smoothing_option(what: str, value: Any) -> float | str:
    if isinstance(value, str):
        return one_of(what, value, ["auto"])
    if finite_number(what, value) < 0:
        raise SparkfeatError(f"{what} must be at least 0, but is {value!r}.")
    return float(value)


def _fold_inputs_option(what: str, value: Any) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in value
    ):
        raise SparkfeatError(f"{what} is set by the fit, but is {value!r}. Leave it out.")
    return tuple((some_text(what, column), one_of(what, reading, READINGS)) for column, reading in value)
