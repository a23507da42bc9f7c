import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_iris

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoder, infer_features

N = 3_000
GENRES = ["Action", "Comedy", "Drama", "Film Noir", "War"]
WORDS = [f"word{number}" for number in range(200)]


def events():
    random = np.random.default_rng(0)
    return {
        "user_id": random.integers(0, 900, N),
        "zone": random.integers(1, 260, N),
        "storeNumber": random.integers(1_000, 1_080, N),
        "clicks": random.poisson(3, N),
        "rooms": random.integers(1, 6, N),
        "price_per_item": random.integers(1, 90, N),
        "seen": random.integers(1_700_000_000, 1_705_000_000, N),
        "genres": ["|".join(random.choice(GENRES, random.integers(1, 4), replace=False)) for _ in range(N)],
        "tags": [", ".join(random.choice(GENRES, random.integers(1, 4), replace=False)) for _ in range(N)],
        "town": [f"{random.choice(['Salem', 'Dover', 'Troy'])}, {random.choice(['OR', 'MA', 'NH'])}" for _ in range(N)],
        "remark": [" ".join(random.choice(WORDS, 9)) for _ in range(N)],
        "bought": random.integers(0, 2, N),
    }


EVENTS = pd.DataFrame(events())
EXPECTED = [
    *map(sf.Categorical, ["user_id", "zone", "storeNumber"]),
    *(sf.Numeric(name, scale="quantile") for name in ["clicks", "rooms", "price_per_item"]),
    sf.Timestamp("seen", parts=["month", "weekday", "hour", "time_of_day"], unit="s"),
    sf.Text("genres", max_length=3, separator="|"),
    sf.Text("tags", max_length=3, separator=","),
    sf.Categorical("town"),
    sf.Text("remark", max_length=9),
    sf.Label("bought", task="binary"),
]


def kind_of(values, label=None):
    rows = {"x": values} | ({} if label is None else {"y": label})
    return sf.infer_features(rows, label=None if label is None else "y")[0].kind


@pytest.mark.parametrize(
    "convert",
    [pd.DataFrame, pa.Table.from_pandas, pl.from_pandas, lambda rows: pl.from_pandas(rows).lazy()],
    ids=["pandas", "arrow", "polars", "lazy"],
)
def test_each_column_gets_its_kind_in_any_table(convert):
    assert sf.infer_features(convert(EVENTS), label="bought") == EXPECTED


@pytest.mark.slow
def test_spark_proposes_the_same_and_fits_it(spark):
    df = spark.createDataFrame(EVENTS).selectExpr("*", "map(1, 2) AS extras", "struct(zone % 3 AS type) AS device")
    features = infer_features(df, label="bought")
    assert features == [*EXPECTED[:-1], sf.Categorical("device.type"), EXPECTED[-1]]
    assert features.left_out["extras"].startswith("no kind reads map")
    assert FeatureEncoder(features).fit(df).fitted.features == features
    with pytest.raises(sf.SparkfeatError, match="sparkfeat.spark.infer_features"):
        sf.infer_features(df)
    with pytest.raises(sf.SparkfeatError, match="has no rows"):
        infer_features(df.limit(0))


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_text_files_in_partition_folders_are_read_with_their_partitions(tmp_path, suffix):
    for label, rows in EVENTS.groupby("bought"):
        (folder := tmp_path / f"bought={label}" / "country=NL").mkdir(parents=True)
        rows = rows.drop(columns="bought")
        text = rows.to_csv(index=False) if suffix == "csv" else rows.to_json(orient="records", lines=True)
        (folder / f"part.{suffix}").write_text(text)
    features = sf.infer_features(tmp_path, label="bought")
    assert sorted(features, key=repr) == sorted(EXPECTED, key=repr)
    assert features.left_out == {"country": "it has one value"}
    assert sf.fit(features, tmp_path).fits[0].statistics.rows == N


def test_ids_with_nulls_or_a_decimal_point_are_categories(tmp_path):
    rows = pd.DataFrame({"shop_id": [5.0, None, 70.0, 5.0], "x": [1.0, 1.0, None, 1.0]})
    rows.to_csv(tmp_path / "a.csv", index=False)
    assert sf.infer_features(rows)[0] == sf.infer_features(tmp_path / "a.csv")[0] == sf.Categorical("shop_id")


def test_values_decide_where_the_name_says_nothing():
    random = np.random.default_rng(1)
    ids = random.integers(0, 200, N)
    assert kind_of(random.poisson(2, N)) == kind_of(random.poisson(300, N)) == kind_of(ids) == "numeric"
    assert kind_of(ids % 6) == "categorical"
    assert kind_of(random.choice(200, N, p=random.dirichlet(np.ones(200)))) == "categorical"
    assert kind_of(random.integers(10**11, 10**12, 200)[ids]) == "categorical"
    assert kind_of(ids, random.normal(size=200)[ids] + random.normal(size=N)) == "categorical"
    assert kind_of(ids, np.sin(ids / 30) + random.normal(size=N)) == "numeric"
    assert kind_of(1_700_000_000_000 + 997 * ids) == "timestamp"


@pytest.mark.parametrize(
    "row_id", [np.arange(N), np.random.default_rng(0).permutation(2 * N)[:N], [f"r{n}" for n in range(N)]]
)
def test_a_row_id_is_left_out_with_a_warning(row_id):
    with pytest.warns(sf.SparkfeatWarning, match="'row' is left out: each row has its own value, as a row id has"):
        assert sf.infer_features(EVENTS.assign(row=row_id), label="bought") == EXPECTED


def leaks():
    random = np.random.default_rng(2)
    amount = random.lognormal(0, 2, N)
    is_rare = amount > np.quantile(amount, 0.98)
    yield "a threshold", amount, amount > 1
    yield "a rare class", np.where(is_rare, amount, 0), is_rare
    yield "missing", np.where(is_rare, amount, np.nan), is_rare
    yield "a noisy copy", np.where(random.random(N) < 0.02, "?", (amount > 1).astype(str)), amount > 1
    yield "a copy", amount > 1, amount > 1
    yield "a flipped copy with errors", (amount < 1) ^ (random.random(N) < 0.03), amount > 1
    yield "a list", [[1, 2] if value > 1 else [] for value in amount], amount > 1
    yield "another unit", 1.2 * amount, amount


@pytest.mark.parametrize(("column", "label"), [pytest.param(*rest, id=name) for name, *rest in leaks()])
def test_a_column_that_gives_the_label_away_is_left_out(column, label):
    with pytest.warns(sf.SparkfeatWarning, match="'after' is left out: it gives away the label 'y'") as caught:
        features = sf.infer_features(EVENTS.assign(after=column, y=label), label="y")
    assert len(caught) == 1
    assert "after" not in [feature.columns[0] for feature in features]
    assert eval(features.left_out["after"].partition("put it back with ")[2]).columns == ("after",)


def test_a_copy_of_the_label_shows_in_a_few_rows():
    rows = {"size": [0.5, 1.5, 2.5, 3.5] * 4, "copy": [0, 1, 1, 0] * 4, "y": [0, 1, 1, 0] * 4}
    with pytest.warns(sf.SparkfeatWarning, match="'copy' is left out"):
        assert list(sf.infer_features(rows, label="y").reasons) == ["size", "y"]


def test_a_measurement_that_tells_most_of_the_label_is_kept():
    rows = load_iris(as_frame=True).frame
    with pytest.warns(sf.SparkfeatWarning, match="'petal .*' tells much of the label 'target'.* It is kept"):
        assert not sf.infer_features(rows, label="target").left_out


def test_a_strong_but_honest_column_gets_no_warning():
    random = np.random.default_rng(3)
    size = random.normal(size=N)
    rows = {"size": size, "cost": size + random.normal(size=N) / 3}
    assert "leak" not in repr(sf.infer_features(rows, label="cost"))


def test_the_list_prints_as_python_that_gives_it_again():
    rows = EVENTS.assign(basket=[[n % 7, 3] for n in range(N)], seen_hour=1, shapes=[object()] * N)
    features = sf.infer_features(rows, label="bought")
    assert eval(repr(features)) == features
    assert "#   'seen_hour': it has one value" in repr(features)
    assert "cannot be read" in features.left_out["shapes"]
    features[0] = sf.Cross(["user_id", "zone"], buckets=9, name="pair")
    assert "    sf.Cross(['user_id', 'zone'], buckets=9, name='pair'),\n" in repr(features)


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1))
def test_any_name_and_value_stay_text_in_the_printed_list(text):
    features = sf.infer_features({f"{text}?": ["1", "2", text, "3"], f"{text}!": [1] * 4})
    assert eval(repr(features)) == features


def test_nested_json_gives_its_fields(tmp_path):
    rows = [{"user": {"age": 20 + n, "home": {"city": "ab"[n % 2]}}, "y": n % 3} for n in range(9)]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    for data in (rows, tmp_path / "a.json"):
        features = sf.infer_features(data, label="y")
        assert [feature.name for feature in features] == ["user.age", "user.home.city", "y"]
        assert sf.fit(features, data).cardinalities == {"user.home.city": 5}


@pytest.mark.parametrize(
    ("data", "label", "message"),
    [
        (EVENTS, "buoght", "Column 'buoght' is not in the data. Did you mean 'bought'"),
        (EVENTS, ["bought"], "label, the name of a column, must be text"),
        (EVENTS.assign(bought=1), "bought", "has 1 distinct value"),
        (EVENTS[:0], "bought", "has no rows"),
        ([], None, "has no rows"),
        (pd.DataFrame({("a", "b"): [1, 2]}), None, "Its name is not text"),
        (np.eye(3), None, "The data must be an Arrow table"),
    ],
)
def test_bad_input_is_refused(data, label, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        sf.infer_features(data, label=label)


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y"])
def test_dates_as_text_are_times(form):
    texts = list(pd.date_range("2024-01-01", periods=40).strftime(form)) * 2
    assert sf.infer_features({"x": texts}) == [sf.Timestamp("x", parts=["month", "weekday"])]


def test_a_few_texts_in_several_units_are_categories():
    assert sf.infer_features({"x": ["10%", "$5", "20%"] * 20}) == [sf.Categorical("x")]


@pytest.mark.parametrize("form", ["%m/%d/%y %H:%M", "%d-%b-%y"])
def test_dates_that_need_a_format_get_a_warning(form):
    texts = list(pd.date_range("2024-01-01", periods=40).strftime(form)) * 2
    with pytest.warns(sf.SparkfeatWarning, match=f"'x' is taken as categories: .* as text, such as '{texts[0]}'"):
        assert sf.infer_features({"x": texts}) == [sf.Categorical("x")]


def test_a_row_id_is_found_under_the_name_of_an_amount():
    rows = {"rownames": np.random.default_rng(0).permutation(5000)[:1000], "price": np.arange(1000) ** 3}
    with pytest.warns(sf.SparkfeatWarning, match="'rownames' is left out"):
        assert [feature.name for feature in sf.infer_features(rows)] == ["price"]


@pytest.mark.parametrize(
    ("name", "values", "task"),
    [
        ("hwy", range(12, 39), "regression"),
        ("visits", range(6), "regression"),
        ("digit", range(20), "multiclass"),
        ("quality", range(3, 10), "multiclass"),
        ("labels", range(100), "multiclass"),
    ],
)
def test_a_label_of_whole_numbers_is_classes_or_an_amount(name, values, task):
    rows = {"x": np.linspace(0, 1, len(values)), name: list(values)}
    assert sf.infer_features(rows, label=name)[-1].task == task


PRICES = [f"{number * 1.37:.2f}" for number in range(300)]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*PRICES, "unknown"], "but also 'unknown'"),
        ([*(f"${price}" for price in PRICES), "unknown"], "but also 'unknown'"),
        ([*PRICES[:20], "unknown"], "but also 'unknown'"),
        ([*map(str, range(2000)), "n.a."], "but also 'n.a.'"),
    ],
)
def test_a_label_of_amounts_that_came_as_text_is_refused(cells, message):
    with pytest.raises(sf.SparkfeatError, match=f"Label 'y' would be taken as classes, .*{message}"):
        sf.infer_features({"x": np.arange(len(cells)) % 2 + 0.5, "y": cells}, label="y")


def test_one_price_with_a_currency_among_plain_ones_is_named_by_the_fit():
    rows = {"x": np.arange(301) % 2 + 0.5, "y": [*PRICES, "$123.45"]}
    features = sf.infer_features(rows, label="y")
    assert features[-1].task == "regression"
    with pytest.raises(sf.SparkfeatError, match=r"'y' holds '\$123.45'"):
        sf.fit(features, rows)


def test_a_csv_label_with_one_word_among_its_prices_is_refused(tmp_path):
    pd.DataFrame({"x": np.arange(301) % 2 + 0.5, "y": [*PRICES, "unknown"]}).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(sf.SparkfeatError, match="Label 'y' .* 'unknown'"):
        sf.infer_features(tmp_path / "a.csv", label="y")


def test_numbered_classes_beside_a_word_are_classes():
    rows = {"x": np.arange(130) % 2 + 0.5, "y": [*map(str, range(12)), "other"] * 10}
    assert sf.infer_features(rows, label="y")[-1] == sf.Label("y", task="multiclass")


def test_the_printed_label_names_its_positive_class():
    rows = pd.DataFrame({"x": [0.5, 1.5, 2.5], "risk": ["low", "high", "low"]})
    assert "the positive class is 'low'" in repr(sf.infer_features(rows, label="risk"))
    ordered = rows.assign(risk=pd.Categorical(rows["risk"], ["low", "mid", "high"], ordered=True))
    features = sf.infer_features(ordered, label="risk")
    assert "classes=['low', 'high']),  # 2 distinct, the positive class is 'high'" in repr(features)
    assert sf.fit(eval(repr(features)), rows).encode(rows)["y"].tolist() == [0, 1, 0]


def test_what_pandas_knows_of_a_column_counts():
    rows = pd.DataFrame(
        {"rooms": pd.Categorical([1, 2, 3]), "band": pd.cut([1, 2, 3], 2), "on": [20240315, 20240401, 20240402]}
    )
    features = sf.infer_features(rows)
    assert sf.fit(features, rows).cardinalities == {"rooms": 6}
    assert features.left_out == {"band": "It holds intervals. Cast it with astype(str)"}
    assert "dates such as 20240315; parse them" in features.reasons["on"]


def test_text_with_blanks_or_infinities_is_inferred_as_times_of_day_or_numbers():
    rows = {"start": ["", *(f"09:{n:02}" for n in range(40))], "ratio": ["inf", *(f"{n}.5" for n in range(40))]}
    assert [type(feature) for feature in sf.infer_features(rows)] == [sf.Timestamp, sf.Numeric]


def test_many_amounts_that_cannot_be_parsed_are_no_categories():
    prices = [f"${n}.50" for n in range(40)] * 2 + ["ask"]
    with pytest.warns(sf.SparkfeatWarning, match="'price' is left out: it holds amounts as text, such as '.0.50'"):
        assert sf.infer_features({"price": prices, "n": [0.5, 1.5, 2.5] * 27}).reasons.keys() == {"n"}
