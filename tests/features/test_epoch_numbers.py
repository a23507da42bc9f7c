import datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from tests.helpers import assert_same_batch, compare, fit

OPTIONS = {"parts": ["year", "day", "hour", "minute", "time_of_day"], "timezone": "Europe/Paris"}
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
NOW = 1_700_000_000


@given(st.lists(st.integers(-(2**32), 2**32) | st.none(), min_size=1), st.sampled_from(list(PER_SECOND)))
def test_numbers_encode_as_the_times_that_they_count(seconds, unit):
    start = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
    times = [None if second is None else start + datetime.timedelta(seconds=second) for second in seconds]
    last_ticks = [None if second is None else (second + 1) * PER_SECOND[unit] - 1 for second in seconds]
    by_number = fit([sf.Timestamp("at", unit=unit, **OPTIONS)], {"at": [NOW * PER_SECOND[unit], 7]})
    by_time = fit([sf.Timestamp("at", **OPTIONS)], {"at": [start]})
    assert_same_batch(by_number.encode({"at": last_ticks}), by_time.encode({"at": times}))


def test_a_csv_file_has_numbers(tmp_path):
    (path := tmp_path / "a.csv").write_text(f"n,at\n1,{NOW}\n2,\n3,{NOW}.5\n")
    fitted = sf.fit([sf.Timestamp("at", parts=["hour"], unit="s")], path)
    assert fitted.decode("at_hour", fitted.encode({"at": [NOW + 0.5, None]})["x_cat"]).tolist() == [[22], [None]]


@pytest.mark.parametrize(("unit", "wrong"), [("ms", "s"), ("us", "s"), ("us", "ms"), ("ns", "ms"), ("ns", "us")])
def test_a_time_in_a_coarser_unit_is_refused_in_the_fit_and_later(unit, wrong):
    features = [sf.Timestamp("at", parts=["hour"], unit=unit)]
    right, odd = [(NOW + second) * PER_SECOND[unit] for second in range(500)], NOW * PER_SECOND[wrong]
    refused = pytest.raises(sf.SparkfeatError, match=f"'at' holds {odd}, .* January 1970. .* in unit='{wrong}'")
    for values in ([0, odd, None], [*right, odd], [odd] * 500 + [5]):
        with refused:
            fit(features, {"at": values}, partitions=3)
    fitted = fit(features, {"at": [*right, 0, -1]})
    for use in (fitted.encode, lambda rows: compare(fitted, rows)):
        for values in ([odd], [*right, odd]):
            with refused:
                use({"at": values})


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
@pytest.mark.parametrize("days", [(0, 1), (0, 20), (0, 400), (-10_000, 13_000)], ids=str)
def test_times_that_count_from_zero_and_dates_of_birth_are_read(unit, days):
    seconds = np.random.default_rng(0).integers(days[0] * 86_400, days[1] * 86_400, 3000)
    fitted = fit([sf.Timestamp("at", parts=["day"], unit=unit)], {"at": seconds * PER_SECOND[unit]})
    tenth_day = 9 * 86_400 * PER_SECOND[unit]
    assert fitted.decode("at_day", fitted.encode({"at": [tenth_day]})["x_cat"]).tolist() == [[10]]


@pytest.mark.parametrize(
    ("unit", "values", "message"),
    [
        ("s", [NOW * 1000], "1700000000000, which with unit='s' is outside the years"),
        ("s", [float("inf")], "outside the years"),
        ("s", pa.array([float(NOW)], pa.float32()), "as float32, which has lost the seconds"),
        ("s", ["2024-07-01"], "leave unit out"),
        (None, [NOW], "give unit='s' or 'ms'"),
        ("seconds", [NOW], "unit must be one of"),
    ],
)
def test_what_cannot_be_read_is_refused(unit, values, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        fit([sf.Timestamp("at", parts=["hour"], unit=unit)], {"at": values})
