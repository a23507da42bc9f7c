"""The package's error and warning, and the checks whose wording several modules share."""

import difflib
import importlib.util
import math
import numbers
import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any


class SparkfeatError(ValueError):
    """The error that sparkfeat raises for bad input, such as a missing column or an invalid option.

    It is a `ValueError`. Its message says what is wrong, and usually how to fix it.

    Args:
        *args: The message, as for any exception.

    Example:
        >>> import sparkfeat as sf
        >>> fitted = sf.fit([sf.Numeric("distance")], {"distance": [1.0, 3.0]})
        >>> try:
        ...     fitted.encode({"distanse": [2.0]})
        ... except sf.SparkfeatError as error:
        ...     print(error)
        Column 'distance' is not in the data. Did you mean 'distanse'?
    """


class NoTableError(SparkfeatError):
    """The files in a folder cannot be taken for its table."""


class StoreError(SparkfeatError):
    """A store kept failing. The input may be sound, so a task raises this, and Spark tries the task again."""


class SparkfeatWarning(UserWarning):
    """The warning that sparkfeat gives when a result is right, but you should know how it came about.

    It is a `UserWarning`. Use Python's `warnings` filters to silence it, or to turn it into an error.

    Args:
        *args: The message, as for any warning.

    Example:
        >>> import warnings
        >>> import sparkfeat as sf
        >>> from sparkfeat.tfrecord import write_table
        >>> with warnings.catch_warnings(record=True) as caught:
        ...     warnings.simplefilter("always", sf.SparkfeatWarning)
        ...     write_table({"price": [0.1]}, "prices.tfrecord")
        >>> print(caught[0].message)
        Column 'price' holds doubles, which TFRecord rounds to float32: 0.1 becomes 0.10000000149011612. ...
    """


def warn(message: str) -> None:
    warnings.warn(message, SparkfeatWarning, stacklevel=3)


def suggest(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest known name, or else lists the first few."""
    names = [str(other) for other in known]
    folded = {other.casefold(): other for other in names}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    if nearest:
        return f"Did you mean {folded[nearest[0]]!r}?"
    return f"Choose from {listed(names)}." if names else "There are none to choose from."


def listed(values: Iterable[object], most: int = 10) -> str:
    """Joins the reprs of the first `most` values, and says how many more there are."""
    shown = [repr(value) for value in values]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def require_columns(wanted: Iterable[str], present: Iterable[object], where: str = "the data") -> None:
    """Refuses a wanted column that is missing, or that is there twice."""
    counts = Counter(iter(present))  # Counter would take a mapping's values for counts.
    for name in wanted:
        if name not in counts:
            raise SparkfeatError(f"Column {name!r} is not in {where}. {suggest(name, counts)}")
        if counts[name] > 1:
            raise SparkfeatError(f"Column {name!r} is in {where} {counts[name]} times. Rename or drop one.")


def require_extra(extra: str, *modules: str) -> None:
    """Raises ModuleNotFoundError, with the command that installs `extra`, if one of `modules` is missing."""
    command = f"pip install '.[{extra}]'"
    if "pyspark" in modules:
        command += "\nOn a cluster, that would break its own pyspark: use spark-submit, and see docs/install.md."
    _require_modules(modules, command)


def require_tff(*others: str) -> None:
    """Like `require_extra`, for TensorFlow Federated. It is not an extra: pip cannot resolve its requirements."""
    _require_modules(
        ["tensorflow_federated", *others],
        "pip install -r requirements-tff.txt '.[spark,tfrecord]' && pip install --no-deps tensorflow-federated==0.87.0",
    )


def _require_modules(modules: Iterable[str], command: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ModuleNotFoundError(
                f"This part of sparkfeat needs {module}, which is not installed. "
                f"In a clone of sparkfeat, run: {command}",
                name=module,
            )


def whole_number(what: str, value: Any, least: int, most: int | None = None) -> int:
    """Returns `value` as an int, if it is one within the inclusive bounds. `what` names it in the error."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise SparkfeatError(f"{what} must be a whole number {bounds}, but is {value!r}.")
    return int(value)


def finite_number(what: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise SparkfeatError(f"{what} must be a finite number, but is {value!r}.")
    return float(value)


def fraction(what: str, value: Any) -> float:
    if not 0 <= finite_number(what, value) < 1:
        raise SparkfeatError(f"{what} must be at least 0 and below 1, but is {value!r}.")
    return float(value)


def one_of(what: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SparkfeatError(f"{what} must be one of {listed(choices, most=30)}, but is {value!r}.")
    return value


def true_or_false(what: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise SparkfeatError(f"{what} must be true or false, but is {value!r}.")
    return value


def some_text(what: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise SparkfeatError(f"{what} must be text that is not empty, but is {value!r}.")
    return value
