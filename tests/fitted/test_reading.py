"""The text of a fitted file gives the same numbers in a DataFrame and in a request."""

import csv
import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat import SparkfeatError
from tests.helpers import assert_same_batch

FEATURES = [
    sf.Categorical("shop"),
    sf.Numeric("price", scale="none", missing_flag=True),
    sf.Timestamp("day", parts=["month", "day"]),
    sf.Label("sold", task="regression"),
]
TYPED = {
    "shop": ["a", None, "b"],
    "price": [1234.5, None, -2.0],
    "day": [datetime.date(2024, 3, 1), datetime.date(2024, 3, 13), None],
    "sold": [1, 2, 3],
}
HEADER = "shop;price;day;sold\n"
# Each holds the rows of TYPED.
FILES = {
    "German": (HEADER + "a;1.234,5;01.03.2024;1\n;;13.03.2024;2\nb;-2;;3\n", {}),
    "day first": (HEADER + "a;1,234.5;01/03/2024;1\n;?;13/03/2024;2\nb;-2;n/a;3\n", {}),
    "month first": (HEADER + "a;1234.5;3/1/2024;1\n;n/a;3/13/2024;2\nb;-2;-;3\n", {}),
    "padded": (" Shop ; price ; day ; sold \n a ; 1234.5 ; 2024-03-01 ; 1\n ; ; 2024-03-13; 2\n b ;-2; ; 3\n", {}),
    "dollars": (HEADER + "a; $1,234.50 ;1 Mar 2024;1\n;;13 Mar 2024;2\nb;($2.00);;3\n", {}),
    "euros": (HEADER + "a;1 234,5 €;2024/3/1;1\n;;2024/3/13;2\nb;-2 €;;3\n", {}),
    "compact dates": (HEADER + "a;1234.5;20240301;1\n;;20240313;2\nb;-2;;3\n", {}),
    "null words": (HEADER + "a;1234.5;2024-03-01;1\nx;x;2024-03-13;2\nb;-2;x;3\n", {"null_values": ["x"]}),
    "null numbers": (HEADER + "a;1234.5;2024-03-01;1\n-9;-9;2024-03-13;2\nb;-2;;3\n", {"null_values": ["-9"]}),
    "untrimmed": (HEADER + "a;1234.5;2024-03-01;1\n;;2024-03-13;2\nb;-2;;3\n", {"trim": False}),
    "short years": (HEADER + "a;1234.5;01/03/24;1\n;;13/03/24;2\nb;-2;;3\n", {"date_format": "%d/%m/%y"}),
    "like ISO": (HEADER + "a;1234.5;2024-01-03;1\n;;2024-13-03;2\nb;-2;;3\n", {"date_format": "%Y-%d-%m"}),
}
EXPECTED = sf.fit(FEATURES, TYPED).encode(TYPED)


def fit_on(folder, text, features=FEATURES, **options):
    (folder / "a.csv").write_text(text, encoding="utf-8")
    sf.fit(features, folder / "a.csv", **options).save(folder / "features")
    return sf.FittedFeatures.load(folder / "features")


def as_texts(text):
    return pd.read_csv(io.StringIO(text), sep=";", dtype=str, keep_default_na=False)


@pytest.mark.parametrize("case", FILES)
def test_every_route_gives_the_numbers_of_the_typed_rows(tmp_path, case):
    text, options = FILES[case]
    fitted = fit_on(tmp_path, text, **options)
    assert fitted.fingerprint == sf.fit(FEATURES, TYPED).fingerprint
    requests = list(csv.DictReader(io.StringIO(text), delimiter=";"))
    tables = [pd.read_csv(io.StringIO(text), sep=";"), as_texts(text), as_texts(text).astype("category")]
    for data in [*tables, requests, pa.Table.from_pylist(requests), pl.DataFrame(requests), TYPED]:
        assert_same_batch(fitted.encode(data), EXPECTED)
    for row, request in enumerate(requests):
        assert_same_batch(fitted.encode([request]), {key: values[row : row + 1] for key, values in EXPECTED.items()})


def test_text_and_typed_values_may_share_a_column(tmp_path):
    fitted = fit_on(tmp_path, FILES["short years"][0], date_format="%d/%m/%y")
    rows = {"shop": [" a", "", 7], "price": ["1,234.5", "?", -2], "day": ["2024-03-01", "13/03/24", None]}
    batch = fitted.encode(rows | {"day": [datetime.date(2024, 3, 1), "13/03/24", ""]})
    assert_same_batch(batch, fitted.encode(rows))
    assert batch["x_num"].tolist() == EXPECTED["x_num"].tolist()
    assert batch["x_cat"][:2].tolist() == EXPECTED["x_cat"][:2].tolist()


def test_an_update_and_a_comparison_read_a_frame_as_the_fit_read_its_file(tmp_path):
    text = FILES["German"][0]
    fitted = fit_on(tmp_path, text)
    assert sf.update(fitted, as_texts(text)).fingerprint == fitted.fingerprint
    assert str(sf.compare(fitted, as_texts(text))) == str(sf.compare(fitted, TYPED))


@pytest.mark.parametrize(
    ("fitted_on", "text", "message"),
    [
        ("1,5", "1.5", "'1.5', which is no number with decimal=','"),
        ("1.5", "oops", "'oops', which is no number"),
        ("7", "1,234", "'1,234', which can be read in two ways.*decimal='.' or decimal=','"),
        ("$7", "€5", "'€5', but is a column of amounts in '\\$'"),
        ("7", "5%", "'5%', but is a column of plain numbers"),
        ("7%", "5", "'5', but is a column of amounts in '%'"),
    ],
)
def test_a_number_that_is_not_written_as_the_fitted_ones_is_refused(tmp_path, fitted_on, text, message):
    fitted = fit_on(tmp_path, f"price;n\n{fitted_on};1\n", [sf.Numeric("price")])
    for rows in ([text], ["NaN", text]):
        with pytest.raises(SparkfeatError, match=f"Column 'price' holds {message}"):
            fitted.encode({"price": rows})
    (tmp_path / "later.csv").write_text(f"price;n\n{text};1\n", encoding="utf-8")
    if "column of" in message:
        with pytest.raises(SparkfeatError, match=message):
            sf.compare(fitted, tmp_path / "later.csv")


@pytest.mark.parametrize(
    ("fitted_on", "text", "message"),
    [("13/03/2024", "03/13/2024", "no time with day_first=True"), ("2024-03-13", "01/03/2024", "two ways")],
)
def test_a_date_that_the_fit_does_not_explain_is_refused(tmp_path, fitted_on, text, message):
    fitted = fit_on(tmp_path, f"day;n\n{fitted_on};1\n", [sf.Timestamp("day", parts=["month"])])
    with pytest.raises(SparkfeatError, match=f"'day' holds '{text}'.*{message}"):
        fitted.encode([{"day": text}])


@pytest.mark.parametrize(
    ("fitted_on", "later"),
    [(["1.250", "12"], ["1.250", "12"]), (["25.000"] * 5, ["25.000"] * 5), (["1.234,5", "7,5"], ["1.234"])],
)
def test_thousands_that_pandas_read_as_fractions_are_refused(tmp_path, fitted_on, later):
    fitted = fit_on(tmp_path, "n;m\n" + ";0\n".join([*fitted_on, ""]), [sf.Numeric("n", scale="none")], decimal=",")
    text = "\n".join(["n", *later])
    with pytest.raises(SparkfeatError, match=f"'n' was fitted on text with points .* the text '{later[0]}'"):
        fitted.encode(pd.read_csv(io.StringIO(text)))
    right = pd.read_csv(io.StringIO(text), sep=";", decimal=",", thousands=".").astype(float)
    assert fitted.encode(right)["x_num"].ravel().tolist() == [float(own.replace(".", "")) for own in later]


def test_true_fractions_pass_after_a_fit_on_text_with_points_between_thousands(tmp_path):
    fitted = fit_on(tmp_path, "n;m\n1.234,5;0\n7,25;0\n", [sf.Numeric("n", scale="none")])
    assert fitted.encode(pd.DataFrame({"n": [7.25, 12.5, np.nan]}))["x_num"][:2].ravel().tolist() == [7.25, 12.5]


def test_a_null_word_among_codes_keeps_its_id_when_pandas_makes_it_null(tmp_path):
    text = "zone,n\n7,1\n7,1\n7,1\nn/a,1\nn/a,1\n9,1\n"
    fitted = fit_on(tmp_path, text, [sf.Categorical("zone")])
    assert fitted.encode(pd.read_csv(io.StringIO(text)))["x_cat"].ravel().tolist() == [3, 3, 3, 4, 4, 5]
    with pytest.raises(SparkfeatError, match="'zone' was fitted with the text 'n/a'"):
        fit_on(tmp_path, text + ",1\n", [sf.Categorical("zone")]).encode(pd.read_csv(io.StringIO(text)))


def test_columns_that_the_header_did_not_name_once(tmp_path):
    text = ",a,a\n1,2,3\n4,5,6\n"
    fitted = fit_on(tmp_path, text, [sf.Numeric("_c0", scale="none"), sf.Numeric("a_c2", scale="none")])
    assert fitted.encode(pd.read_csv(io.StringIO(text)))["x_num"].tolist() == [[1, 3], [4, 6]]


@pytest.mark.parametrize(("other", "unit"), [("€7", "amounts in '\\$'"), ("7%", "amounts in '\\$'")])
def test_a_file_with_mixed_units_is_refused_or_skipped(tmp_path, other, unit):
    text, features = f"price;n\n$5;1\n{other};1\n$6;1\n0;1\n", [sf.Numeric("price")]
    with pytest.raises(SparkfeatError, match=f"column 'price' holds '{other}', but is a column of {unit}. Convert"):
        fit_on(tmp_path, text, features)
    with pytest.warns(sf.SparkfeatWarning, match="Skipped 1 bad row"):
        fitted = fit_on(tmp_path, text, features, bad_rows="skip")
    assert fitted.fingerprint == sf.fit(features, {"price": [5.0, 6.0, 0.0]}).fingerprint


def test_a_null_word_that_is_a_number_is_null_also_once_it_is_typed(tmp_path):
    text = "zone,n\n7,2\n-999,-999\n7,-999.0\n"
    features = [sf.Categorical("zone"), sf.Numeric("n", scale="none", missing_flag=True)]
    frame = pd.read_csv(io.StringIO(text))
    of_frame = sf.fit(features, frame, null_values=["-999"])
    for fitted in (fit_on(tmp_path, text, features, null_values=["-999"]), of_frame):
        for rows in (frame, tmp_path / "a.csv"):
            batch = fitted.encode(rows)
            assert batch["x_cat"].tolist() == [[3], [1], [3]]
            assert batch["x_num"].tolist() == [[2, 0], [2, 1], [2, 1]]
        batch = fitted.encode([{"zone": -999, "n": -999.0}])
        assert (batch["x_cat"].tolist(), batch["x_num"].tolist()) == ([[1]], [[2, 1]])


def test_quotes_after_a_space_and_a_byte_order_mark_are_taken_off(tmp_path):
    text = '\ufeff"n", "shop"\n1, "a"\n2, "a"\n3, "b"\n'
    fitted = fit_on(tmp_path, text, [sf.Numeric("n", scale="none"), sf.Categorical("shop")])
    for rows in (pd.read_csv(tmp_path / "a.csv"), list(csv.DictReader(io.StringIO(text)))):
        batch = fitted.encode(rows)
        assert (batch["x_cat"].tolist(), batch["x_num"].tolist()) == ([[3], [3], [4]], [[1], [2], [3]])


def test_a_repeated_name_as_polars_numbers_it(tmp_path):
    fitted = fit_on(tmp_path, "a,a\n1,2\n", [sf.Numeric("a_c1", scale="none")])
    assert fitted.encode(pl.read_csv(tmp_path / "a.csv"))["x_num"].tolist() == [[2]]


def test_a_fraction_in_a_request_is_refused_where_the_fit_had_whole_numbers_with_points(tmp_path):
    fitted = fit_on(tmp_path, "n;m\n1.234.567;0\n25.100;0\n", [sf.Numeric("n", scale="none")])
    for rows in ([{"n": 25.1}], [{"n": 25.1}, {"n": 7.0}]):
        with pytest.raises(SparkfeatError, match="may be the text '25.100' misread"):
            fitted.encode(rows)
    assert fitted.encode([{"n": 25.0}])["x_num"].tolist() == [[25]]


@pytest.mark.parametrize("form", ["${},250", "{},250", "{}.250"])
def test_a_column_shows_that_its_only_mark_parts_the_thousands(tmp_path, form):
    text = "n;m\n" + "".join(f"{form.format(n)};0\n" for n in range(1, 41))
    features = [sf.Numeric("n", scale="none")]
    if "$" not in form:
        with pytest.raises(SparkfeatError, match="can be read in two ways"):
            fit_on(tmp_path, text, features)
        text += "872;0\n"
    assert fit_on(tmp_path, text, features).encode([{"n": form.format(3)}])["x_num"].tolist() == [[3250]]


DURATIONS = {
    "0 days 01:30:00": 5400,
    "-1 days +23:00:00": -3600,
    "2 days": 172_800,
    "1 day, 0:00:01.500000": 86_401.5,
    "PT1H30M": 5400,
    "-PT0.25S": -0.25,
    "P-1DT23H0M0S": -3600,
}


def test_durations_as_text_are_their_seconds(tmp_path):
    features = [sf.Numeric("wait", scale="none")]
    typed = pd.DataFrame({"wait": pd.to_timedelta(list(DURATIONS.values()), unit="s")})
    of_text = fit_on(tmp_path, "wait;n\n" + "".join(f"{text};1\n" for text in DURATIONS), features)
    for fitted in (of_text, sf.fit(features, typed)):
        for rows in (tmp_path / "a.csv", typed, {"wait": list(DURATIONS)}):
            assert fitted.encode(rows)["x_num"].ravel().tolist() == list(DURATIONS.values())
        assert fitted.encode([{"wait": "PT2M"}])["x_num"].tolist() == [[120]]
        for text in ("90", "P1M"):
            with pytest.raises(SparkfeatError, match=f"holds '{text}'"):
                fitted.encode([{"wait": text}])
    assert sf.infer_features(tmp_path / "a.csv").reasons["wait"] == "float64"


def test_periods_are_their_starts(tmp_path):
    frame = pd.DataFrame({"n": [1, 2]}, index=pd.period_range("2024-03", periods=2, freq="M", name="month"))
    frame.reset_index().to_parquet(tmp_path / "a.parquet")
    fitted = sf.fit([sf.Timestamp("month", parts=["month"])], frame)
    expected = fitted.encode({"month": [datetime.datetime(2024, 3, 1), datetime.datetime(2024, 4, 1)]})
    for rows in (frame, frame.reset_index(), tmp_path / "a.parquet"):
        assert_same_batch(fitted.encode(rows), expected)
