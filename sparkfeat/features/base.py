"""`Feature`, the base of every kind, and `Fit`, one fitted feature.

A fit calls a feature's methods in this order:

1. `check` refuses the types of columns that it cannot read.
2. `request` names the statistic to gather, and `observe` gives what that statistic is to measure in each batch.
3. `fit` turns the statistics into parameters, which are stored.
4. `outputs` declares the feature's part of a batch, and from then on `encode` computes it.

A kind from another package defines only those. The members with an underscore let the built-in kinds do more, such as
gather several statistics (`_requests` and `_measure`) or read a target (`_learns_from`).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import column_name
from sparkfeat.columns.types import element
from sparkfeat.errors import SparkfeatError, one_of, some_text
from sparkfeat.features.outputs import Output
from sparkfeat.features.recipes import Recipe
from sparkfeat.statistics.base import Statistic
from sparkfeat.statistics.keys import CountKeys
from sparkfeat.statistics.measured import Statistics
from sparkfeat.vocabulary.memory import Vocabulary

KINDS: dict[str, type["Feature"]] = {}  # The class of each kind, through which stored features are read.

REUSED_IDS = "reused_ids"  # A parameter that no kind reads: see `Fit._reused_ids`.

Encoded: TypeAlias = np.ndarray | pa.Array


@dataclass(frozen=True)
class Feature(ABC):
    """The base of a kind of feature. A feature declares how some columns become part of a batch.

    It holds nothing that was fitted. A subclass is a frozen dataclass whose fields are JSON values. It has a field
    `columns`, sets `kind` to the name under which it is stored, and defines `check`, `outputs` and `encode`. Those that
    take values get one Arrow array for each column. For a kind of one column, subclass `ColumnFeature`.

    Args:
        name: What the feature is called in `categorical_names`, `numeric_names` and errors. By default it is the names
            of the columns, joined by "_x_".

    Example:
        >>> from dataclasses import dataclass
        >>> import numpy as np
        >>> import sparkfeat as sf
        >>> from sparkfeat.extend import Feature, Numbers, read_numbers
        >>> @dataclass(frozen=True)
        ... class Difference(Feature):
        ...     columns: list[str]
        ...     kind = "difference"
        ...
        ...     def check(self, *types):
        ...         pass
        ...
        ...     def outputs(self, fit):
        ...         return [Numbers((self.name,))]
        ...
        ...     def encode(self, fit, first, second):
        ...         gap = read_numbers(first, self.columns[0]) - read_numbers(second, self.columns[1])
        ...         return [np.nan_to_num(gap).astype(np.float32)[:, None]]
        >>> rows = {"paid": [5, 9], "cost": [3, 4]}
        >>> sf.fit([Difference(["paid", "cost"])], rows).encode(rows)["x_num"].tolist()
        [[2.0], [5.0]]
    """

    name: str = field(default="", kw_only=True)

    kind: ClassVar[str]  # The name under which the class is stored.
    _fit_only: ClassVar[tuple[str, ...]] = ()  # Options that `encode` never reads.
    _reads_arrays: ClassVar[bool] = False  # Whether it has statistics for each position of an array.
    _has_steps: ClassVar[bool] = False  # Whether a row gives a list, which may be empty.
    _hashed_as: ClassVar[str | None] = None  # "key" or "number", if its values count towards a row's fold.

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            register(cls)

    def __post_init__(self) -> None:
        for column in self.columns:
            some_text(f"The column of a {type(self).__name__}", column)
        if self.name in ("", None):
            object.__setattr__(self, "name", "_x_".join(self.columns))
        some_text(f"The name of a {type(self).__name__}", self.name)

    if TYPE_CHECKING:  # Hidden when the code runs, so that a kind can make it a field.

        @property
        def columns(self) -> tuple[str, ...]:
            """The input columns."""

    @abstractmethod
    def check(self, *types: str) -> None:
        """Raises `SparkfeatError` for column types that the feature cannot read, before any data is read.

        Types have names such as "int64", "string" and "list<float32>".
        """

    def request(self) -> Statistic | None:
        """The statistic that `fit` needs, such as `SummariseNumbers()`, or None."""
        return None

    def observe(self, *values: pa.Array) -> Any:
        """What the requested statistic is to measure in a batch: float64 [n, width] for `SummariseNumbers`.

        With no request, it is the place to refuse values that cannot be read.
        """
        if self.request() is not None:
            raise NotImplementedError(f"{type(self).__name__} asks for statistics, so it must define observe.")

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        """The parameters, as JSON values. They are stored, and come back as `fit.parameters`."""
        return {}

    @abstractmethod
    def outputs(self, fit: "Fit") -> list[Output]:
        """What the feature puts into a batch: `Ids` for a column of `x_cat`, and `Numbers` for columns of `x_num`."""

    @abstractmethod
    def encode(self, fit: "Fit", *values: pa.Array) -> list[Encoded]:
        """One array for each output: integers [rows] for `Ids`, and finite float32 [rows, columns] for `Numbers`."""

    def decode(self, fit: "Fit", encoded: np.ndarray, output: str) -> np.ndarray:
        """The values that the ids of the output with this name stand for."""
        raise SparkfeatError(f"Feature {self.name!r} is a {type(self).__name__}, which cannot be decoded.")

    @property
    def _is_label(self) -> bool:
        return False

    @property
    def _is_input(self) -> bool:
        """False for what only training needs: a label or a weight. Data may lack the column of such a feature."""
        return not self._is_label

    @property
    def _may_be_history(self) -> bool:
        """Whether its lists may repeat values that other rows hold: see `features.specs.histories_among`."""
        return False

    @property
    def _is_step(self) -> bool:
        """Whether it can be the element of a `Sequence`."""
        return len(self.columns) == 1

    @property
    def _fold_readings(self) -> dict[str, str]:
        """How each of its columns can go into the hash that gives a row its fold: see `features.folds`."""
        return dict.fromkeys(self._watched_columns, self._hashed_as) if self._hashed_as else {}

    @property
    def _learns_from(self) -> tuple[str, ...]:
        """Further columns that only the fit reads. `_check_values` and `_measure` get them after the inputs."""
        return ()

    @property
    def _watched_columns(self) -> tuple[str, ...]:
        """The leading input columns, in which serving counts nulls and unknown values."""
        return tuple(self.columns)

    def _for_drift(self, fit: "Fit") -> "Feature":
        """The feature that measures new data for a comparison."""
        return self

    @property
    def _given_values(self) -> Sequence[Any] | None:
        """The vocabulary, if the declaration lists it."""
        return None

    @property
    def _measured_after(self) -> str:
        """The options that change the numbers before they are measured, for a reader of the statistics."""
        return ""

    def _requests(self) -> list[Statistic]:
        """All the statistics to gather. A kind that needs several defines this and `_measure`."""
        request = self.request()
        return [] if request is None else [request]

    def _measure(self, *values: pa.Array) -> list[Any]:
        """For each of `_requests`, what its accumulator is to add from a batch."""
        observed = self.observe(*values)
        return [] if self.request() is None else [observed]

    def _check_values(self, *values: pa.Array) -> None:  # noqa: B027
        """Refuses values that can be encoded, but that a fit must not learn from."""

    def _check_learnt(self, *types: str) -> None:  # noqa: B027
        """`check`, for the columns of `_learns_from`."""

    def _check_others(self, features: Sequence["Feature"]) -> None:  # noqa: B027
        """Refuses other features that this one must not be fitted with."""

    def _with_others(self, features: Sequence["Feature"]) -> "Feature":
        """The feature that the fit stores: this one, with any further columns that it takes from the others."""
        return self

    def _for_fit(self, features: Sequence["Feature"], types: Mapping[str, str]) -> "Feature":
        """The feature that does the fitting: this one, with what it takes from the others and from the types."""
        return self

    def _make_fit(self, statistics: Statistics) -> "Fit":
        """The whole result of the fit, for a kind that has more to keep than `fit` can return."""
        return Fit(self, statistics, self.fit(statistics))

    def _for_refit(self, fit: "Fit", features: Sequence["Feature"], types: Mapping[str, str]) -> "Feature":
        """The feature that measures the data of a refit. The other arguments are those of `_for_fit`."""
        return self._for_drift(fit)

    def _refit(self, fit: "Fit", statistics: Statistics) -> "Fit":
        """The result of a refit that measured these statistics. The parameters stay, and so do the outputs' shapes."""
        return replace(fit, statistics=statistics)

    def _recipe(self, fit: "Fit") -> Recipe | None:
        """What `encode` computes, as data. None if no recipe says it."""
        return None

    def _position_name(self, fit: "Fit", position: int) -> str:
        """What to call one of the feature's distributions."""
        return self.name

    def _validate(self, option: str, check: Callable[..., Any], *arguments: Any) -> None:
        """Runs `check(description, value, *arguments)` on an option, and keeps the plain value that it returns."""
        value = check(f"Feature {self.name!r}: {option}", getattr(self, option), *arguments)
        object.__setattr__(self, option, value)


@dataclass(frozen=True)
class ColumnFeature(Feature):
    """The base of a kind that reads one column. See `Feature` for the methods to define.

    Args:
        column: The input column. One that pandas names by a number, such as 0, has the name "0".
        name: What the feature is called. By default it is the column's name.

    Example:
        >>> from dataclasses import dataclass
        >>> import sparkfeat as sf
        >>> from sparkfeat.extend import ColumnFeature, Ids, read_numbers
        >>> @dataclass(frozen=True)
        ... class Sign(ColumnFeature):
        ...     kind = "sign"
        ...
        ...     def check(self, type_):
        ...         pass
        ...
        ...     def outputs(self, fit):
        ...         return [Ids(self.name, table=self.name, cardinality=4, reserved=2)]
        ...
        ...     def encode(self, fit, values):
        ...         return [2 + (read_numbers(values, self.column) > 0)]
        >>> rows = {"change": [-1.5, 2.0]}
        >>> sf.fit([Sign("change")], rows).encode(rows)["x_cat"].tolist()
        [[2], [3]]
    """

    column: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "column", column_name(self.column))
        super().__post_init__()

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)


@dataclass(frozen=True, eq=False)
class Fit:
    """One fitted feature. A kind's `outputs`, `encode` and `decode` receive it.

    Attributes:
        feature: The declaration.
        statistics: What the fit measured.
        parameters: What the kind's `fit` method returned. Only that kind should read them.

    Example:
        >>> import sparkfeat as sf
        >>> fit = sf.fit([sf.Numeric("price")], {"price": [1, 2, 3]}).fits[0]
        >>> fit.feature.name, fit.statistics.rows
        ('price', 3)
    """

    feature: Feature
    statistics: Statistics
    parameters: dict[str, Any]
    # Features stored before format 3 match a key by its exact text alone, and never round a double to float32.
    is_exact: bool = False
    # For a kind that looks numbers up: float32 [keys + 1, folds, outputs]. The last row is for any other key.
    table: np.ndarray | None = None
    # Whether its text is put in composed Unicode form first. That of features stored before format 6 is not.
    composes: bool = False

    @property
    def _for_kind(self) -> "Fit":
        """The fit for a kind's own methods. Those may scale by the distributions, so a refit must not show in them."""
        first = self.statistics.first_distributions
        if first is None:
            return self
        return replace(self, statistics=replace(self.statistics, distributions=first, first_distributions=None))

    @property
    def _outputs(self) -> list[Output]:
        return self.feature.outputs(self._for_kind)

    @property
    def _reused_ids(self) -> str | None:
        """A mark that changes whenever ids go to other values. It is "" until then, and None with no such ids."""
        counting = self._counting
        return self.parameters.get(REUSED_IDS, "") if counting and counting.oov_buckets else None

    @property
    def _rounds_to_float32(self) -> bool:
        """Whether a served double is rounded as the fitted column rounded its values."""
        return not self.is_exact and element(self.statistics.types[0]) == "float32"

    @property
    def _recipe(self) -> Recipe | None:
        """A kind from outside has none, though it may inherit the method: its `encode` may be its own."""
        return None if is_outside(type(self.feature)) else self.feature._recipe(self)

    @property
    def _vocabulary(self) -> Vocabulary:
        assert self.statistics.vocabulary is not None, "Only a feature that asks for CountKeys has one."
        return self.statistics.vocabulary

    @property
    def _counting(self) -> CountKeys | None:
        """The name and the options of the feature's vocabulary, or None if it has none."""
        request = self.statistics.counting or self.feature.request()
        return request if isinstance(request, CountKeys) else None

    def _look_up(self, keys: pa.Array, type_: str) -> tuple[np.ndarray, np.ndarray]:
        """The index of each key in the vocabulary, and its hash. `type_` is that of the column that gave the keys."""
        return self._vocabulary.look_up(keys, type_, not self.is_exact)


def choices_option(what: str, value: Any, choices: Collection[str]) -> tuple[str, ...]:
    """One of the choices or a list of them, as a tuple with each once."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not names:
        raise SparkfeatError(f"{what} must be a list such as {list(choices)[:2]}, but is {value!r}.")
    return tuple(dict.fromkeys(one_of(what, name, choices) for name in names))


def input_columns(features: Iterable[Feature]) -> list[str]:
    return list(dict.fromkeys(column for feature in features for column in feature.columns))


def fit_columns(features: Iterable[Feature]) -> list[str]:
    """The input columns, and those that only a fit reads."""
    return list(dict.fromkeys(column for feature in features for column in (*feature.columns, *feature._learns_from)))


def reads(feature: Feature, column: str, type_: str) -> bool:
    """Whether the feature can read one of its columns in this type."""
    try:
        feature.check(*(type_ if name == column else "null" for name in feature.columns))
        feature._check_learnt(*(type_ if name == column else "null" for name in feature._learns_from))
    except SparkfeatError:
        return False
    return True


def is_outside(cls: type) -> bool:
    """Whether a kind comes from another package, a script or a notebook."""
    return not cls.__module__.startswith("sparkfeat.")


def register(cls: type[Feature]) -> None:
    other = KINDS.get(cls.kind, cls)
    # The same class may come again: from a notebook cell run twice, or with a task to a Spark worker.
    if other.__name__ != cls.__name__:
        raise SparkfeatError(f"The kind {cls.kind!r} belongs to {other.__name__}. Choose another.")
    KINDS[cls.kind] = cls


def spelling_parameters(statistics: Statistics, hashes_other_spellings: bool) -> dict[str, Any]:
    """They change a hashing feature's fingerprint only if an earlier format would give a fitted value another id."""
    marks = {"hashes_plain_spellings": hashes_other_spellings, "hashes_composed_text": statistics.has_uncomposed_text}
    return {name: True for name, is_so in marks.items() if is_so}
