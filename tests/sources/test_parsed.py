"""Numbers and dates that a DataFrame or a Parquet file holds as text."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from deltalake import write_deltalake

import sparkfeat as sf
from sparkfeat import SparkfeatError
from sparkfeat.torch import Loader
from tests.helpers import assert_same_batch, joined, write_parquet

AMOUNTS = [990.5 + 7.25 * n for n in range(60)]
FULL_WIDTH = str.maketrans("0123456789.", "０１２３４５６７８９．")
FORMS = {
    "dollars": ([f" ${amount:,.2f} " for amount in AMOUNTS], AMOUNTS),
    "a spaced prefix": ([f"US$ {n}" for n in range(60)], list(range(60))),
    "brackets": ([f"({amount:,.2f})" for amount in AMOUNTS], [-amount for amount in AMOUNTS]),
    "percent": ([f"{n}.5%" for n in range(60)], [(10 * n + 5) / 1000 for n in range(60)]),
    "myriads": ([f"{n}万" for n in range(60)], [n * 10_000 for n in range(60)]),
    "full width": ([str(amount).translate(FULL_WIDTH) for amount in AMOUNTS], AMOUNTS),
    "euros": ([f"{amount:,} €".replace(",", " ").replace(".", ",") for amount in AMOUNTS], AMOUNTS),
    "a null word": ([*map(str, AMOUNTS[1:]), "n/a"], [*AMOUNTS[1:], None]),
}
X = [sf.Numeric("x", scale="none")]


def tables(texts, folder):
    frame = pd.DataFrame({"x": texts, "y": np.arange(len(texts)) % 2})
    frame.to_csv(folder / "a.csv", index=False)
    frame.to_parquet(folder / "a.parquet")
    return [frame, frame.to_dict("list"), pl.from_pandas(frame).lazy(), folder / "a.csv", folder / "a.parquet"]


@pytest.mark.parametrize("form", FORMS)
def test_amounts_are_inferred_fitted_and_encoded_as_numbers(tmp_path, form):
    texts, numbers = FORMS[form]
    typed = {"x": [None if n is None else float(n) for n in numbers], "y": np.arange(60) % 2}
    for data in tables(texts, tmp_path):
        features = sf.infer_features(data, label="y")
        assert isinstance(features[0], sf.Numeric)
        fitted, expected = sf.fit(features, data), sf.fit(features, typed)
        assert fitted.fingerprint == expected.fingerprint
        assert_same_batch(fitted.encode(data), expected.encode(typed))
        assert_same_batch(fitted.encode([{"x": texts[9]}]), expected.encode([{"x": numbers[9]}]))


def test_dates_are_inferred_fitted_and_loaded(tmp_path):
    days = [datetime.date(2024, 3, 1) + datetime.timedelta(n) for n in range(60)]
    for data in tables([f"{day:%d/%m/%Y}" for day in days], tmp_path):
        assert isinstance(sf.infer_features(data, label="y")[0], sf.Timestamp)
        fitted = sf.fit([sf.Timestamp("x", parts=["month"])], data)
        [batch] = Loader(data, fitted, batch_size=60, shuffle=False)
        assert fitted.decode("x_month", batch["x_cat"][:, 0]).tolist() == [day.month for day in days]
        assert fitted.decode("x_month", fitted.encode([{"x": "01/04/2024"}])["x_cat"]).item() == 4


def test_a_loader_parses_amounts(tmp_path):
    for data in tables(FORMS["dollars"][0], tmp_path):
        [batch] = Loader(data, sf.fit(X, data), batch_size=60, shuffle=False)
        assert batch["x_num"][:, 0].tolist() == AMOUNTS


def test_a_label_of_prices_is_a_regression():
    rows = {"n": [1, 2, 3] * 20, "price": FORMS["dollars"][0]}
    fitted = sf.fit(sf.infer_features(rows, label="price"), rows)
    assert fitted.decode_label(fitted.encode(rows)["y"]) == pytest.approx(AMOUNTS)


def test_digits_and_iso_dates_stay_as_they_are():
    rows = {"x": [str(n % 40) for n in range(200)], "day": ["2024-03-01", "2024-04-01"] * 100}
    features = sf.infer_features(rows)
    assert [type(feature) for feature in features] == [sf.Categorical, sf.Timestamp]
    assert sf.fit(features, rows).reading == {}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1,234", "12"], "'x' holds '1,234', which can be read in two ways.* Set decimal='.' or decimal=','"),
        (["$5", "$6", "€7"], "'x' holds '€7', but is a column of amounts in '\\$'. Convert it"),
        (["1", "NaN", "oops"], "'x' holds 'oops', which is no number"),
        ([1.5, np.nan, "oops"], "'x' holds 'oops', which is no number"),
        (["NaN", "oops"], "'x' must hold numbers, but holds string, such as 'oops'"),
        ([1.234, "2,5"], "'x' holds both numbers and text with a decimal comma"),
    ],
)
def test_text_that_is_unclear_is_refused(values, message):
    with pytest.raises(SparkfeatError, match=message):
        sf.fit(X, {"x": values})


@pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")
def test_every_message_names_the_word_and_not_the_nan():
    rows = {"x": [*map(str, AMOUNTS), "NaN", "oops"], "n": [1, 2] * 31}
    assert "'oops'" in sf.infer_features(rows).left_out["x"]
    with pytest.raises(SparkfeatError, match="'oops'"):
        sf.infer_features(rows, label="x")
    with pytest.raises(SparkfeatError, match="'oops'"):
        sf.fit(X, {"x": AMOUNTS}).encode(rows)


def test_value_options_apply_to_a_table_in_memory():
    features = [*X, sf.Categorical("shop"), sf.Timestamp("day", parts=["month"])]
    rows = pd.DataFrame({"x": ["1,234", "x"], "shop": pd.Categorical(["a", "x"]), "day": ["01/02/24"] * 2})
    typed = {"x": [1.234, None], "shop": ["a", None], "day": ["2024-02-01"] * 2}
    options = {"decimal": ",", "date_format": "%d/%m/%y", "null_values": ["x"]}
    fitted, expected = sf.fit(features, rows, **options), sf.fit(features, typed)
    assert fitted.fingerprint == expected.fingerprint
    assert_same_batch(fitted.encode(rows), expected.encode(typed))
    assert_same_batch(expected.encode(rows, **options), expected.encode(typed))
    assert fitted.encode(rows, decimal=".")["x_num"][0, 0] == 1234


def test_bad_rows_are_left_out_of_every_column():
    with pytest.warns(sf.SparkfeatWarning, match="Skipped 1 bad row of the data"):
        fitted = sf.fit([*X, sf.Categorical("shop")], {"x": ["1", "oops"], "shop": ["a", "b"]}, bad_rows="skip")
    assert fitted.counts("shop").tolist() == [0, 0, 0, 1]


def test_a_float_among_texts_keeps_its_value_in_a_loader():
    fitted = sf.fit(X, {"x": ["1,5", "2.000,5"]})
    [batch] = Loader({"x": [1.125, "1.125"]}, fitted, batch_size=2, shuffle=False)
    assert batch["x_num"][:, 0].tolist() == [1.125, 1125]


def test_an_option_applies_to_parquet_files_that_differ_in_a_type(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"x": [1, -999], "note": ["a", "b"]})
    write_parquet(tmp_path / "b.parquet", {"x": [2.5], "note": [None]})
    batch = joined(Loader(tmp_path, sf.fit(X, {"x": [7.0]}), keep=["note"], null_values=["-999"]))
    assert batch["x_num"][:, 0].tolist() == [1, 7, 2.5]
    assert batch["note"].tolist() == ["a", "b", None]


def test_with_an_option_a_state_is_still_resumed_at_its_delta_version(tmp_path):
    write_deltalake(tmp_path, pa.table({"x": [1.0, -999.0]}))
    fitted = sf.fit(X, {"x": [7.0]})
    first = Loader(tmp_path, fitted, batch_size=1, null_values=["-999"])
    next(iter(first))
    write_deltalake(tmp_path, pa.table({"x": [3.0]}), mode="append")
    resumed = Loader(tmp_path, fitted, batch_size=1, null_values=["-999"])
    resumed.load_state_dict(first.state_dict())
    assert joined(resumed)["x_num"].tolist() == [[7]]


def test_with_an_option_folders_that_would_get_one_id_are_still_refused(tmp_path):
    for code in ("007", "7"):
        write_parquet(tmp_path / f"code={code}" / "a.parquet", {"x": [1]})
    with pytest.raises(SparkfeatError, match="the folders '007' and '7'"):
        Loader(tmp_path, sf.fit([sf.Categorical("code")], {"code": [7]}), null_values=["-999"])
