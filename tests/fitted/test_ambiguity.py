"""What `pd.read_csv` does to text is refused, and rows that really have nulls or numbers are not."""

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


@pytest.fixture(params=FEATURES)
def fitted(request, tmp_path):
    (tmp_path / "a.csv").write_text(CSV)
    sf.fit([FEATURES[request.param], sf.Label("y", task="binary")], tmp_path / "a.csv").save(tmp_path / "features")
    return sf.FittedFeatures.load(tmp_path / "features")


def test_a_text_that_pandas_made_null_is_refused(fitted):
    predictor = Predictor(TabularMLP(fitted), fitted)
    for rows in (read(), read()[:1], read().to_dict("list"), read()[:1].to_dict("records")):
        for use in (fitted.encode, predictor.predict, lambda rows: Loader(rows, fitted)):
            with pytest.raises(sf.SparkfeatError, match=REFUSED):
                use(rows)


def test_it_is_refused_after_it_has_left_pandas(tmp_path):
    fitted = sf.fit([FEATURES["vocabulary"]], read(keep_default_na=False))
    read().to_parquet(tmp_path / "a.parquet")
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
