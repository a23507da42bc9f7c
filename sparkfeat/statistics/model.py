"""The statistics that a feature can ask for, and what it gets back."""

from dataclasses import dataclass, field

import numpy as np

from sparkfeat.vocabulary import Vocabulary

GRID = np.arange(101) / 100


@dataclass(frozen=True)
class CountKeys:
    """Count each key. Features that name one vocabulary pool their counts."""

    vocabulary: str
    min_count: int = 1
    max_size: int | None = None
    sort_by_value: bool = False  # Otherwise the commonest key is first.
    for_each: bool = False  # Keep the commonest keys of each feature in turn, and not those of their sum.
    oov_buckets: int = 0  # It changes no count. It is here because features that share ids must agree on it.


@dataclass(frozen=True)
class SummariseNumbers:
    """Take the moments and quantiles of the finite values, at each position of an array.

    `quantiles` are the shares, from 0 to 1, at which the feature needs quantiles with a bounded error.
    """

    quantiles: tuple[float, ...] = ()
    ranks: bool = False  # Also give `Distribution.ranks`.


Request = CountKeys | SummariseNumbers


@dataclass(frozen=True)
class Distribution:
    """The finite values at one position. With no such values, every figure is 0."""

    count: int
    mean: float
    deviation: float  # Of the sample: the divisor is count - 1.
    grid: tuple[float, ...]  # The quantiles at GRID, so the first is the minimum and the last the maximum.
    edges: tuple[float, ...]  # Near the deciles, ascending. New data is compared in these bins.
    at_or_below: tuple[int, ...]  # How many values are at most each of `edges`.
    quantiles: tuple[float, ...]  # Those that the feature asked for.
    next_values: tuple[float, ...]  # For each of those, a value in the data at or just above it, and above the least.
    # Ascending values that outline the ranks of all, and the share of the values below the first and the last of each.
    ranks: tuple[tuple[float, ...], ...] = ()


@dataclass(frozen=True, eq=False)
class Statistics:
    """All that a fit measured for one feature."""

    types: tuple[str, ...]  # Of each input column.
    rows: int
    nulls: int  # Rows in which an input column is null or NaN.
    observed: int = 0  # Keys, or rows of numbers, that the feature gave to be measured, missing or not.
    counted: int = 0  # Keys that were not null. Those that `counts` leaves out were cut.
    vocabulary: Vocabulary | None = None
    counts: np.ndarray | None = None  # How often this feature had each key of the vocabulary.
    distributions: tuple[Distribution, ...] = ()
    # For a hashed column of text, a number in it whose spelling a number cannot keep, such as `007`.
    spelled_numbers: dict[str, str] = field(default_factory=dict)
    hashes_other_spellings: bool = False  # Whether it hashes a key such as `5.0`. Only `fit` is told.
