"""What `pd.read_csv` does to text is undone or refused, and rows that really have nulls or numbers are not."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.torch import Loader, Predictor, TabularMLP

CSV = "region,n,y\n" + "NA,1,1\nEU,2,0\nAS,3,0\n" * 40
FEATURES = {
    "vocabulary": sf.Categorical("region"),
    "hashed": sf.Categorical("region", max_size=0, oov_buckets=99),
    "cross": sf.Cross(["n", "region"], buckets=99),
    "group": sf.GroupStats("region", stats=["count"]),
}
REFUSED = "'region' was fitted with the text 'NA'.*keep_default_na=False"


def read(text=CSV, **options):
    return pd.read_csv(io.StringIO(text), **options)


def fit_on(folder, text, *features):
    (folder / "a.csv").write_text(text)
    sf.fit(features, folder / "a.csv").save(folder / "features")
    return sf.FittedFeatures.load(folder / "features")


@pytest.mark.parametrize("values", [("EU", "NA"), ("7", "n/a"), ("007", "NULL"), ("TRUE", "NA"), ("1.50", "null")])
def test_the_only_text_that_pandas_can_have_made_null_is_put_back(values, tmp_path):
    text = "c,n\n{0},1\n{0},2\n{1},3\n".format(*values)
    fitted = fit_on(tmp_path, text, sf.Categorical("c"))
    rows = read(text)
    for given in (rows, rows.astype("category"), rows.to_dict("list"), rows.to_dict("records")):
        assert fitted.encode(given)["x_cat"].tolist() == [[3], [3], [4]]
    assert fitted.encode(rows[2:].to_dict("records"))["x_cat"].tolist() == [[4]]
    assert next(iter(Loader(rows, fitted, shuffle=False)))["x_cat"].tolist() == [[3], [3], [4]]
    assert fitted.encode([{"c": None}])["x_cat"].tolist() == [[1]]


def test_a_class_that_pandas_made_null_is_put_back(tmp_path):
    text = "n,y\n1,EU\n2,NA\n3,US\n"
    fitted = fit_on(tmp_path, text, sf.Numeric("n"), sf.Label("y", task="multiclass"))
    assert list(fitted.decode_label(fitted.encode(read(text))["y"])) == ["EU", "NA", "US"]


def test_nulls_that_cannot_all_be_the_text_are_refused(tmp_path):
    fitted = fit_on(tmp_path, "region,n\nNA,1\n" + "EU,1\n" * 99, FEATURES["vocabulary"])
    for rows in (pd.DataFrame({"region": [np.nan] * 50}), pd.DataFrame({"region": [None, "EU"]}, dtype=object)):
        with pytest.raises(sf.SparkfeatError, match=REFUSED):
            fitted.encode(rows)


def test_an_empty_cell_is_the_empty_text_that_the_fit_saw(tmp_path):
    (path := tmp_path / "a.csv").write_text("c,n\na,1\na,2\n,3\n")
    fitted = sf.fit([sf.Categorical("c")], {"c": ["a", "a", ""]})
    for rows in (path, pd.read_csv(path)):
        assert fitted.encode(rows)["x_cat"].tolist() == [[3], [3], [4]]
    assert fitted.encode([{"c": None}])["x_cat"].tolist() == [[1]]


@pytest.mark.parametrize(("common", "rare"), [("7", "NA"), (" 7", ""), ("TRUE", "NA"), (" a", "NA ")])
def test_a_file_has_the_ids_of_the_frame_that_pandas_made_of_it(common, rare, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"c,n\n{common},1\n{common},2\n{rare},3\n")
    fitted = sf.fit([sf.Categorical("c")], pd.read_csv(path))
    assert fitted.encode(path)["x_cat"].tolist() == [[3], [3], [4 if rare == "NA " else 1]]


def test_a_text_that_was_some_of_the_fitted_nulls_is_refused():
    text = "region,n\n" + "EU,1\nn/a,1\n,1\n" * 30
    with pytest.raises(sf.SparkfeatError, match="fitted with nulls, but these rows have the text 'n/a'"):
        sf.fit([FEATURES["vocabulary"]], read(text)).encode(read(text, keep_default_na=False, na_values=[""]))


@pytest.mark.parametrize("kind", FEATURES)
def test_a_text_that_pandas_made_null_is_refused_where_the_fit_had_nulls_too(kind, tmp_path):
    fitted = fit_on(tmp_path, CSV + ",4,0\n", FEATURES[kind], sf.Label("y", task="binary"))
    predictor = Predictor(TabularMLP(fitted), fitted)
    for rows in (read(), read()[:1], read().to_dict("list"), read()[:1].to_dict("records")):
        for use in (fitted.encode, predictor.predict, lambda rows: Loader(rows, fitted)):
            with pytest.raises(sf.SparkfeatError, match=REFUSED):
                use(rows)


@pytest.mark.parametrize("text", [CSV, CSV + ",4,0\n"])
def test_it_is_refused_after_it_has_left_pandas(text, tmp_path):
    fitted = sf.fit([FEATURES["vocabulary"]], read(text, keep_default_na=False, na_values=[""]))
    read(text).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(sf.SparkfeatError, match=REFUSED):
        list(Loader(tmp_path / "a.parquet", fitted))


def test_a_text_that_was_null_in_the_fit_is_refused():
    fitted = sf.fit([FEATURES["vocabulary"]], read())
    with pytest.raises(sf.SparkfeatError, match="'region' was fitted with nulls, but these rows have the text 'NA'"):
        fitted.encode(read(keep_default_na=False))


def test_real_nulls_are_null():
    fitted = sf.fit([FEATURES["vocabulary"]], read(keep_default_na=False))
    assert fitted.encode([{"region": None}])["x_cat"].tolist() == [[1]]
    assert fitted.encode(pa.table({"region": [None, "EU"]}))["x_cat"].tolist() == [[1], [4]]
    assert fitted.encode(pd.DataFrame({"region": [np.nan, "NA"]}))["x_cat"].tolist() == [[1], [5]]


def test_a_frame_has_its_usual_nulls_whether_or_not_it_has_the_text():
    rows = pd.DataFrame({"region": ["NA", *["EU"] * 2000, *[None] * 100]})
    fitted = sf.fit([FEATURES["vocabulary"]], rows)
    assert (fitted.encode(rows[1::3])["x_cat"] == 1).sum() == 33
    in_order = pa.table({"region": [None] * 100 + ["EU"] * 300 + ["NA"] * 100})
    assert (sf.fit([FEATURES["vocabulary"]], in_order).encode(in_order[:250])["x_cat"] == 1).sum() == 100


def test_a_spelling_counts_though_it_was_cut_from_the_vocabulary():
    fitted = sf.fit([sf.Categorical("c", min_count=2, oov_buckets=50)], {"c": ["007", "100", "100"]})
    assert fitted.encode({"c": [100]})["x_cat"].tolist() == [[52]]
    with pytest.raises(sf.SparkfeatError, match="'c' was hashed as text such as '007'"):
        fitted.encode({"c": [7]})


@pytest.mark.parametrize(
    "feature", [*list(FEATURES.values())[1:3], sf.Categorical("region", max_size=1, oov_buckets=9)], ids=repr
)
def test_numbers_are_refused_where_a_lost_spelling_would_be_hashed(feature):
    fitted = sf.fit([feature], {"region": ["007", "007", "012"], "n": [1, 2, 3]})
    for values in ([12], [12, 13], ["a", 12]):
        rows = {"region": values, "n": [1] * len(values)}
        with pytest.raises(sf.SparkfeatError, match="'region' was hashed as text such as '007'.*dtype"):
            fitted.encode(rows)
    with pytest.raises(sf.SparkfeatError, match="'region' was hashed as text"):
        list(Loader({"region": [12], "n": [1]}, fitted))
    assert fitted.encode({"region": [np.nan], "n": [1]})["x_cat"].shape == (1, 1)
