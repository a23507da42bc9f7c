import datetime

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkfeat.columns.parsing import TextOptions, readings


def read(type_, text, **options):
    """By each reading that the options leave open, and beside a text that none can read."""
    return [reading(pa.array([text, "x"]))[0].as_py() for reading in readings(type_, TextOptions(**options)).values()]


@given(st.decimals(-1e12, 1e12, places=2), st.sampled_from([",.", ".,", " ,", "'.", "\N{NO-BREAK SPACE},"]))
def test_a_number_comes_back_from_any_grouping(number, marks):
    text = f"{number:,}".translate(str.maketrans(",.", marks))
    assert read("number", text, decimal=marks[1]) == [float(number)]
    assert set(read("number", text)) <= {float(number), None}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.234", [1.234, 1234]),
        ("0.234", [0.234, None]),
        ("1,23,456", [123456, None]),
        ("1,5E-2", [None, 0.015]),
        ("+.5", [0.5, None]),
        ("\N{MINUS SIGN}3", [-3, -3]),
        ("TRUE", [1, 1]),
        *((text, [None, None]) for text in ["1,2,3", "0x10", "1 2", "1_000"]),
    ],
)
def test_numbers_with_a_point_and_with_a_comma(text, expected):
    assert read("number", text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *{"$1,234.50": 1234.5, "US$ 5": 5, "5 EUR": 5, "-£5": -5, "$-5": -5, "$ -": 0, "€110.5M": 110_500_000}.items(),
        *{"(1,200.00)": -1200, "($5)": -5, "$ (5)": -5, "(5) €": -5, "12.5%": 0.125, "-7 %": -0.07}.items(),
        *{"650万": 6_500_000, "1.5亿": 150_000_000, "1億2千500万円": 125_000_000, "1,200万": 12_000_000}.items(),
        *{"3천만원": 30_000_000, "１，２３４．５": 1234.5, "￥５００": 500, "٤٢": 42}.items(),
        *dict.fromkeys(["4K", "10²", "$5€", "1$2", "(5", "-(5)", "ABC 123", "1万5", "万", "$", "5k%"]).items(),
    ],
)
def test_amounts(text, expected):
    assert read("number", text, decimal=".") == [expected]


@given(
    st.datetimes(datetime.datetime(1000, 1, 1)).map(lambda moment: moment.replace(second=0, microsecond=0)),
    st.sampled_from(["%Y/%m/%d", "%d.%m.%Y", "%d-%b-%Y", "%B %d, %Y", "%a, %d %b %Y", "%d/%m/%Y"]),
    st.sampled_from([" %H:%M", " %I:%M:%S %p", "T%H:%M:%S.000"]),
)
def test_a_time_comes_back_from_any_spelling(moment, date, clock):
    assert read("time", moment.strftime(date + clock), day_first=True) == [moment.isoformat()]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("2/1/2024", {}, ["2024-01-02", "2024-02-01"]),
        ("2024/1/2 3:04 UTC", {"day_first": True}, ["2024-01-02T03:04:00+00:00"]),
        ("1.2.2024", {}, ["2024-02-01"] * 2),
        ("1.2.2024", {"day_first": False}, ["2024-01-02"]),
        ("2/1/24", {}, [None, None]),
        ("2/1/24", {"date_format": "%d/%m/%y"}, ["2024-01-02"]),
        ("1701010101", {}, [None, None]),
        ("30.02.2024", {}, [None, None]),
    ],
)
def test_times_with_the_day_first_and_with_the_month_first(text, options, expected):
    assert read("time", text, **options) == expected
