"""Tells what whole numbers stand for: amounts, codes, times or the rows themselves."""

from typing import NamedTuple

import numpy as np

from sparkfeat.columns.times import PER_SECOND
from sparkfeat.inference import names
from sparkfeat.inference.labels import SampledLabel
from sparkfeat.inference.values import FEW_VALUES

_NAMED_TIMES = (1e8, 4.2e9)  # In seconds: from 1973 to 2103.
_UNNAMED_TIMES = (8e8, 2.1e9)  # From 1995 to 2036.
_LONG_CODE = 10_000
_MIN_DENSITY = 0.2  # Codes that were given out in turn fill more of their range than this.
_RANGES = 16


class Verdict(NamedTuple):
    is_code: bool
    evidence: str


def epoch_unit(column: str, numbers: np.ndarray) -> str | None:
    """The unit, if these finite numbers look like times that count from 1970."""
    is_named = names.names_a_time(column)
    if names.names_a_key(column) or (not is_named and (names.names_a_code(column) or names.names_an_amount(column))):
        return None
    earliest, latest = _NAMED_TIMES if is_named else _UNNAMED_TIMES
    for unit, per_second in PER_SECOND.items():
        if earliest <= numbers.min() / per_second and numbers.max() / per_second <= latest:
            return unit
    return None


def numbers_the_rows(column: str, numbers: np.ndarray, table_rows: int) -> bool:
    """For integers that never repeat: whether they lie too close together for that to be chance, or rise row by row."""
    span = numbers.max() - numbers.min() + 1
    expected_repeats = len(numbers) ** 2 / (2 * span)
    if expected_repeats > 10:
        return True
    return not names.names_an_amount(column) and bool((np.diff(numbers) > 0).mean() > 0.9 or span <= 2 * table_rows)


def spell_dates(numbers: np.ndarray) -> bool:
    """Such as 20240315."""
    years, months, days = numbers // 10_000, numbers // 100 % 100, numbers % 100
    return bool(((years >= 1900) & (years < 2100) & (months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)).all())


def judge_by_name(column: str) -> Verdict | None:
    if names.names_a_code(column):
        return Verdict(True, "named as a code")
    return Verdict(False, "named as an amount") if names.names_an_amount(column) else None


def judge_by_values(numbers: np.ndarray, label: SampledLabel | None) -> Verdict:
    """`numbers` has each sampled row's integer, or NaN. An amount's neighbours behave alike, and a code's do not."""
    present = numbers[~np.isnan(numbers)]
    values, counts = np.unique(present, return_counts=True)
    if 2 * len(values) > len(present):
        return Verdict(False, "they seldom repeat")
    if values[0] < -1:
        return Verdict(False, "some are negative")
    if len(values) > 2 and np.mean(present[present != 0] % 5 == 0) > 0.6:
        return Verdict(False, "most are round")
    if values[0] >= _LONG_CODE and len(values) < _MIN_DENSITY * (values[-1] - values[0]):
        return Verdict(5 * len(values) <= len(present), "long and far apart")
    if len(values) <= FEW_VALUES:
        return Verdict(False, "spread as counts are") if _has_one_peak(counts) else Verdict(True, "few")
    if len(values) < _MIN_DENSITY * (values[-1] - values[0]):
        return Verdict(False, "far apart")
    if label and (verdict := _judge_by_label(numbers, values, label)):
        return verdict
    if _is_ragged(counts):
        return Verdict(True, "neighbours differ widely in frequency, as ids do")
    return Verdict(False, "make it a category if they are ids")


def _judge_by_label(numbers: np.ndarray, values: np.ndarray, label: SampledLabel) -> Verdict | None:
    """None if the label does not depend on the numbers."""
    ranks = np.searchsorted(values, numbers)
    by_value = label.explained(ranks)
    chance = np.sqrt(2 * len(values)) / len(numbers)  # The standard error of that share.
    if by_value < 5 * chance:
        return None
    by_range = label.explained(ranks * _RANGES // len(values))
    if by_range > by_value / 2:
        return Verdict(False, "the label follows their order")
    return Verdict(True, "the label depends on them, but not on their order")


def _has_one_peak(counts: np.ndarray) -> bool:
    """Whether the frequencies rise to one peak, and fall to a tail, give or take a little."""
    least_travel = 2 * counts.max() - counts[0] - counts[-1]
    has_tail = 5 * counts[-1] <= counts.max()
    return bool(len(counts) > 2 and has_tail and np.abs(np.diff(counts)).sum() <= 1.25 * least_travel)


def _is_ragged(counts: np.ndarray) -> bool:
    """Whether neighbours differ by more than chance, and nearly as much as any two values do."""
    chi_square = np.mean(np.diff(counts) ** 2 / (counts[1:] + counts[:-1]))
    logs = np.log(counts)
    return bool(chi_square > 2 and np.mean(np.diff(logs) ** 2) > logs.var())
