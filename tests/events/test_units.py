"""Dates in the wrong unit are refused, and clocks that count from zero are not."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.events.durations import Magnitudes, require_unit

UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
DATES = st.lists(st.integers(7 * 10**8, 25 * 10**8), min_size=1, max_size=20)
ANY_UNIT = st.sampled_from(list(UNITS))


def magnitudes(numbers):
    dates = {unit: [n for n in numbers if 631_152_000 <= n / per <= 2_524_608_000] for unit, per in UNITS.items()}
    counts = {unit: len(found) for unit, found in dates.items() if found}
    others = sum(n > 0 for n in numbers) - sum(counts.values())
    return Magnitudes(
        "'at'", counts, {unit: dates[unit][0] for unit in counts}, others, min(numbers) <= 0, max(numbers)
    )


@given(DATES, ANY_UNIT, ANY_UNIT, ANY_UNIT)
def test_dates_pass_only_in_the_given_unit(seconds, of_rows, of_events, unit):
    columns = [magnitudes([second * UNITS[own] for second in seconds]) for own in (of_rows, of_events)]
    if of_rows == of_events == unit:
        require_unit(columns, unit, "timeUnit")
    else:
        with pytest.raises(sf.SparkfeatError, match="'at'.* holds"):
            require_unit(columns, unit, "timeUnit")


@given(st.integers(1, 10**9), st.integers(2, 300), ANY_UNIT)
def test_a_clock_that_counts_from_zero_passes_with_rows_at_its_end(length, count, unit):
    times = [length * UNITS[unit] * step // count for step in range(count + 1)]
    assert require_unit([magnitudes(times), magnitudes(times[-1:] * 1000)], unit, "timeUnit") is None


@pytest.mark.parametrize("stand_in", [0, -1, 1])
def test_a_stand_in_for_a_missing_time_hides_no_wrong_unit(stand_in):
    with pytest.raises(sf.SparkfeatError, match="Give timeUnit='s'"):
        require_unit([magnitudes([stand_in, *range(1_700_000_000, 1_700_000_200)])], "ms", "timeUnit")
