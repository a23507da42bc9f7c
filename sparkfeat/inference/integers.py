"""Tells whether whole numbers are codes or amounts.

41 and 42 go with about the same label as ages, but as the numbers of shops they are unrelated. So where the label
depends on a column, it can tell: ranges of an amount predict it about as well as the single values do, and ranges of a
code no better than ranges in a random order. Otherwise an English name such as `user_id` decides, or values that only
an amount would have. If nothing does, the column is used as both.
"""

from typing import NamedTuple

import numpy as np

from sparkfeat.inference.labels import SampledLabel
from sparkfeat.inference.values import FEW_VALUES, names_a_code, names_a_key, names_an_amount

_LONG_CODE = 10_000
_MIN_DENSITY = 0.2  # Codes that were given out in turn fill more of their range than this.

_FEWEST_TO_MEASURE = 6  # Fewer values are in order by chance too often.
_RANGES = 16
_VALUES_IN_A_RANGE = 3
_SHUFFLES = 3
_CLEAR = 2.5  # In standard errors.
_LEAST_AGAINST_A_SIGN = 0.01  # A share of the loss. A smaller gain does not make codes of what look like amounts.
# How much of the values' gain their order must give, for an amount at all and for an amount alone.
_SOME_ORDER, _MOST_ORDER = 0.3, 0.65


class Verdict(NamedTuple):
    kinds: tuple[str, ...]  # "code", "amount" or both, with the likelier first.
    evidence: str


def judge(name: str, numbers: np.ndarray, label: SampledLabel | None, are_floats: bool) -> Verdict:
    """`numbers` has each sampled row's whole number, or NaN."""
    is_code_by_name = names_a_code(name)
    values, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
    sign = "named as an amount" if names_an_amount(name) else _signs_of_an_amount(values, counts)
    if are_floats and not is_code_by_name:
        # Later rows may have fractions, which a code refuses. So only the label can make codes of these, not a guess.
        order = _share_of_order(numbers, values, label, _LEAST_AGAINST_A_SIGN) if label and label.can_tell else None
        if sign or order is None or order >= _SOME_ORDER:
            return Verdict(("amount",), "named as an amount" if names_an_amount(name) else "")
    if is_code_by_name:
        expected = Verdict(("code",), "named as a code")
    elif sign:
        expected = Verdict(("amount",), sign)
    else:
        expected = _guess(values, counts)
    if not (label and label.can_tell) or len(values) <= 2:
        return expected

    order = _share_of_order(numbers, values, label, _LEAST_AGAINST_A_SIGN if sign else 0.0)
    if order is None:
        is_a_guess = not (is_code_by_name or sign)
        return _both(expected, "the label cannot tell what they are") if is_a_guess else expected
    if order > _MOST_ORDER and not names_a_key(name):
        return Verdict(("amount",), "the label follows their order")
    if order < _SOME_ORDER:
        evidence = "the label depends on them, but not on their order"
    else:
        evidence = "the label follows their order in part"
    if sign and not is_code_by_name:
        # The network learns a few amounts one by one in any case.
        return _both(expected, f"{sign}; {evidence}") if len(values) > FEW_VALUES else expected
    return Verdict(("code",), evidence) if order < _SOME_ORDER else _both(expected, evidence)


def _both(likelier: Verdict, evidence: str) -> Verdict:
    return Verdict(tuple(dict.fromkeys([*likelier.kinds, "code", "amount"])), evidence)


def _share_of_order(numbers: np.ndarray, values: np.ndarray, label: SampledLabel, least: float) -> float | None:
    """About 1 for an amount and 0 for a code. None if the label does not depend on them by a clear gain of `least`."""
    if len(values) < _FEWEST_TO_MEASURE:
        return None
    trial = label.blank_trial
    ranks = np.searchsorted(values, numbers[label.rows])  # That of NaN is one past the last.
    count = min(_RANGES, len(values) // _VALUES_IN_A_RANGE)
    by_value = trial.gain(ranks)
    by_range = trial.gain(_in_ranges(ranks, np.arange(len(values)), count))
    if not (by_value.is_clear(_CLEAR, least) or by_range.is_clear(_CLEAR, least)):
        return None
    random = np.random.RandomState(0)
    shuffled = (_in_ranges(ranks, random.permutation(len(values)), count) for _ in range(_SHUFFLES))
    by_chance = float(np.mean([trial.gain(groups).size for groups in shuffled]))
    best = max(by_value, by_range)
    if best.size - by_chance < best.error:
        return None  # One common value says it all, or the nulls do.
    return (by_range.size - by_chance) / (best.size - by_chance)


def _in_ranges(ranks: np.ndarray, positions: np.ndarray, count: int) -> np.ndarray:
    """Each range has equally many values, in the order that `positions` gives them. The nulls are one more."""
    return np.append(positions * count // len(positions), count)[ranks]


def _signs_of_an_amount(values: np.ndarray, counts: np.ndarray) -> str | None:
    rows = counts.sum()
    if 2 * len(values) > rows:
        return "they seldom repeat"
    if values[0] < -1:
        return "some are negative"
    is_round = (values % 5 == 0) & (values != 0)
    if len(values) > 2 and counts[is_round].sum() > 0.6 * counts[values != 0].sum():
        return "most are round"
    if values[0] == 0 and 2 * counts[0] > rows and len(values) > FEW_VALUES:
        return "most are zero"
    if values[0] < _LONG_CODE and len(values) <= FEW_VALUES and _has_one_peak(counts):
        return "spread as counts are"
    return None


def _guess(values: np.ndarray, counts: np.ndarray) -> Verdict:
    are_far_apart = len(values) < _MIN_DENSITY * (values[-1] - values[0])
    if values[0] >= _LONG_CODE and are_far_apart:
        return Verdict(("code" if 5 * len(values) <= counts.sum() else "amount",), "long and far apart")
    if len(values) <= FEW_VALUES:
        return Verdict(("code",), "few")
    if are_far_apart:
        return Verdict(("amount",), "far apart")
    if _is_ragged(counts):
        return Verdict(("code",), "neighbours differ widely in frequency, as ids do")
    return Verdict(("amount",), "make it a category if they are ids")


def _has_one_peak(counts: np.ndarray) -> bool:
    """Whether the frequencies rise to one peak, and fall to a tail, give or take a little."""
    least_variation = 2 * counts.max() - counts[0] - counts[-1]
    has_tail = 5 * counts[-1] <= counts.max()
    return bool(len(counts) > 2 and has_tail and np.abs(np.diff(counts)).sum() <= 1.25 * least_variation)


def _is_ragged(counts: np.ndarray) -> bool:
    """Whether neighbours differ by more than chance, and nearly as much as any two values do."""
    chi_square = np.mean(np.diff(counts) ** 2 / (counts[1:] + counts[:-1]))
    logs = np.log(counts)
    return bool(chi_square > 2 and np.mean(np.diff(logs) ** 2) > logs.var())
