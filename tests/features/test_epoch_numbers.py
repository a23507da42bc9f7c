import datetime

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from tests.helpers import assert_same_batch, fit

OPTIONS = {"parts": ["year", "day", "hour", "minute", "time_of_day"], "timezone": "Europe/Paris"}
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
NOW = 1_700_000_000


@pytest.mark.filterwarnings("ignore:.*in January 1970")
@given(st.lists(st.integers(-(2**32), 2**32) | st.none(), min_size=1), st.sampled_from(list(PER_SECOND)))
def test_numbers_encode_as_the_times_that_they_count(seconds, unit):
    start = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
    times = [None if second is None else start + datetime.timedelta(seconds=second) for second in seconds]
    last_ticks = [None if second is None else (second + 1) * PER_SECOND[unit] - 1 for second in seconds]
    by_number = fit([sf.Timestamp("at", unit=unit, **OPTIONS)], {"at": [NOW * PER_SECOND[unit]]})
    by_time = fit([sf.Timestamp("at", **OPTIONS)], {"at": [start]})
    assert_same_batch(by_number.encode({"at": last_ticks}), by_time.encode({"at": times}))


def test_a_csv_file_has_numbers(tmp_path):
    (path := tmp_path / "a.csv").write_text(f"n,at\n1,{NOW}\n2,\n3,{NOW}.5\n")
    fitted = sf.fit([sf.Timestamp("at", parts=["hour"], unit="s")], path)
    assert fitted.decode("at_hour", fitted.encode({"at": [NOW + 0.5, None]})["x_cat"]).tolist() == [[22], [None]]


def test_seconds_that_are_read_as_milliseconds_are_told():
    features, message = [sf.Timestamp("at", parts=["hour"], unit="ms")], "in January 1970. .* like those of unit='s'"
    with pytest.warns(sf.SparkfeatWarning, match=message):
        fit(features, {"at": [0, NOW, None]}, partitions=3)
    with pytest.warns(sf.SparkfeatWarning, match=message):
        fit(features, {"at": [NOW * 1000]}).encode({"at": [NOW]})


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
