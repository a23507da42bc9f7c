"""What a fit measured for one feature."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sparkfeat.statistics.exact_sums import GroupSums
from sparkfeat.statistics.keys import CountKeys
from sparkfeat.vocabulary.mapped import CountSummary, MappedCounts
from sparkfeat.vocabulary.memory import Vocabulary

GRID = np.arange(101) / 100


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


NO_DISTRIBUTION = Distribution(0, 0.0, 0.0, (0.0,) * len(GRID), edges=(), at_or_below=(), quantiles=(), next_values=())


@dataclass(frozen=True, eq=False)
class Statistics:
    """All that a fit, or the latest refit, measured for one feature. A kind's `fit` method turns it into parameters.

    Attributes:
        types: The type of each input column, such as "int64" or "list<string>".
        rows: The rows of the data.
        nulls: The rows in which an input column is null or NaN.
        distributions: For a kind that requests `SummariseNumbers`, one entry for each column that it observes. An entry
            has `count`, `mean`, `deviation`, the requested `quantiles`, and a `grid` of 101 evenly spaced quantiles.

    Example:
        >>> import sparkfeat as sf
        >>> statistics = sf.fit([sf.Numeric("price")], {"price": [1.0, 3.0, None]}).fits[0].statistics
        >>> statistics.rows, statistics.nulls, statistics.distributions[0].mean
        (3, 1, 2.0)
    """

    types: tuple[str, ...]
    rows: int
    nulls: int
    observed: int = 0  # Keys, or rows of numbers, that the feature gave to be measured, missing or not.
    counted: int = 0  # Keys that were not null. Those that `counts` leaves out were cut.
    vocabulary: Vocabulary | None = None
    counts: np.ndarray | MappedCounts | None = None  # How often this feature had each key of the vocabulary.
    distributions: tuple[Distribution, ...] = ()
    # For a hashed column of text, a number in it whose spelling a number cannot keep, such as `007`.
    spelled_numbers: dict[str, str] = field(default_factory=dict)
    # Likewise, a text such as `NA` that pandas takes for null.
    null_texts: dict[str, str] = field(default_factory=dict)
    counting: CountKeys | None = None  # The vocabulary's options, as the features that share it settled them.
    # From `CountCells`: by a histogram's name, its cells and their counts. A fit of an earlier release has none.
    cells: dict[str, list[list[int]]] | None = None
    empty: int | None = None  # Rows whose list or text has nothing in it. A fit before format 6 does not say.
    # After a refit, the distributions that the parameters were made from.
    first_distributions: tuple[Distribution, ...] | None = None
    target_classes: tuple[str, ...] = ()  # Of a target encoding, in their order. A fit before format 8 does not say.
    # The rest is not stored.
    class_order: tuple[str, ...] = ()  # From `NoteOrder`.
    has_uncomposed_text: bool = False  # Whether composing changed a text that the feature read.
    hashes_other_spellings: bool = False  # Whether it hashes a key such as `5.0`.
    extremes: tuple[float, float] | None = None  # From `FindExtremes`.
    group_sums: GroupSums | None = None  # From `SumByGroup`. They are dropped once the feature has made its table.

    @cached_property
    def count_summary(self) -> CountSummary:
        if isinstance(self.counts, MappedCounts):
            return self.counts.summary
        if self.vocabulary is None or self.counts is None:
            return CountSummary()
        return CountSummary.of(self.vocabulary.keys, self.counts)
