"""A target encoding never shows a row its own target, however the table's ids come and go."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoder, FeatureEncoderModel
from sparkfeat.spark.misreadings import redrawing_function
from sparkfeat.torch import Loader
from sparkfeat.workflow import train
from tests.helpers import assert_same_batch, fit, joined
from tests.onnx.feeding import graph_encoder

LABEL = sf.Label("y", task="binary")


def noise(rows, shops, seed=0):
    random = np.random.default_rng(seed)
    columns = {"shop": random.integers(0, shops, rows), "price": random.random(rows), "y": random.integers(0, 2, rows)}
    return pd.DataFrame(columns).assign(id=range(rows))


def by_id(rows, *others):
    return sf.fit([sf.TargetEncoded("shop", target="y", fold_by="id"), *others], rows)


@pytest.mark.parametrize(("rows", "shops"), [(300, 150), (2000, 1000), (5000, 100), (100_000, 50_000)])
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_fitted_rows_with_other_ids_are_refused(rows, shops, task):
    table = noise(rows, shops)
    table = table.assign(y=table["price"]) if task == "regression" else table
    fitted = by_id(table, sf.Label("y", task=task))
    changes = [
        (table.sample(frac=1, random_state=0).assign(id=range(rows)), "'id' has other values"),
        (table.assign(id=[f"uuid-{number}" for number in range(rows)]), "'id' has other values"),
        (table.assign(id=None), "'id' is null, which is for serving"),
    ]
    for changed, cause in changes:
        with pytest.raises(sf.SparkfeatError, match=f"rows that 'y_by_shop' was fitted on, but {cause}.* own 'y'"):
            fitted.encode(changed)


def test_a_loader_notices_though_it_reads_a_few_rows_at_a_time(tmp_path):
    table = noise(20_000, 10_000)
    table.assign(id=table["id"] + 1).to_parquet(tmp_path / "a.parquet", row_group_size=100)
    by_id(table, LABEL).save(tmp_path / "features")
    with pytest.raises(sf.SparkfeatError, match="would see its own 'y'"):
        list(Loader(tmp_path / "a.parquet", sf.FittedFeatures.load(tmp_path / "features"), memory_mb=1))


def test_the_target_need_not_be_a_label():
    table = noise(2000, 1000)
    with pytest.raises(sf.SparkfeatError, match="would see its own 'y'"):
        by_id(table).encode(table.assign(id=table["id"] + 1))


@pytest.mark.filterwarnings("ignore:.*is unknown in")
@settings(max_examples=30)
@given(st.integers(1, 1000), st.sampled_from([3, 40, 400, 4000]), st.sampled_from([50, 500, 2000]), st.booleans())
def test_honest_rows_are_not_refused(seed, shops, new_rows, is_easy):
    table, new = noise(2000, shops, seed), noise(new_rows, shops, seed + 1000)
    if is_easy:
        table, new = (rows.assign(y=rows["shop"] % 2) for rows in (table, new))
    fitted = by_id(table, LABEL)
    common = new[new["shop"].isin(table["shop"].value_counts().index[:3])]
    served = table.drop(columns="y").assign(id=None)
    parts = [new[start : start + 25] for start in range(0, min(new_rows, 300), 25)]
    for rows in (
        table[:1500],
        new,
        new.assign(id=None),
        new.assign(id=new["id"] + 2000),
        common,
        served,
        *parts,
        table,
    ):
        assert len(fitted.encode(rows)["x_num"]) == len(rows)


def hashed(rows, *others):
    return sf.fit([sf.TargetEncoded("shop", target="y"), *others, LABEL], rows)


@pytest.mark.parametrize("other", [sf.Numeric("price"), sf.Categorical("id"), sf.Timestamp("at", parts=["hour"])])
def test_with_no_fold_by_noise_stays_noise_and_signal_stays_signal(other):
    table = noise(20_000, 5000).assign(at=pd.date_range("2024-01-01", periods=20_000, freq="min"))
    assert roc_auc_score(table["y"], hashed(table, other).encode(table)["x_num"][:, 0]) == pytest.approx(0.5, abs=0.02)
    table["y"] = table["shop"] % 2
    assert roc_auc_score(table["y"], hashed(table, other).encode(table)["x_num"][:, 0]) > 0.98


@settings(max_examples=20)
@given(st.integers(0, 299))
def test_with_no_fold_by_a_rows_target_never_changes_its_own_number(row):
    before = noise(300, 20)
    after = before.assign(y=before["y"].where(before.index != row, 1 - before["y"]))
    first, second = (hashed(rows, sf.Numeric("price")).encode(before)["x_num"][:, 0] for rows in (before, after))
    assert first[row] == second[row]
    assert (first != second).any()


def test_a_row_is_in_one_fold_however_it_is_spelled_and_served(tmp_path):
    table = noise(300, 20).assign(at=pd.date_range("2024-01-01", periods=300, freq="61min", tz="UTC"))
    others = [sf.Numeric("price", scale="none"), sf.Categorical("id"), sf.Timestamp("at", parts=["hour"])]
    fitted = hashed(table, *others)
    expected = fitted.encode(table)
    table.to_csv(tmp_path / "a.csv", index=False)
    assert_same_batch(hashed(tmp_path / "a.csv", *others).encode(table), expected)
    respelled = table.astype({"price": "float32", "id": float, "shop": str}).assign(at=table["at"].dt.tz_convert("CET"))
    assert_same_batch(fitted.encode(respelled), expected)
    assert_same_batch(joined(fitted.encode([row]) for row in table.to_dict("records")), expected)
    alone = fitted.select(["y_by_shop"]).encode(table.drop(columns="y"))
    assert alone["x_num"][:, 0].tolist() == expected["x_num"][:, 0].tolist()


def test_fitted_rows_whose_inputs_have_changed_are_refused():
    table = noise(2000, 1000)
    with pytest.raises(sf.SparkfeatError, match="some of 'shop', 'price' have changed since"):
        hashed(table, sf.Numeric("price")).encode(table.round(2))


def test_the_folds_are_even_and_no_partitioning_changes_them():
    rows = {"shop": [0] * 5000, "price": np.arange(5000.0), "y": [0, 1] * 2500}
    features = [sf.TargetEncoded("shop", target="y", scale="none"), sf.Numeric("price")]
    assert fit(features, rows, 1)._to_files() == fit(features, rows, 7)._to_files()
    _, rows_by_fold = np.unique(fit(features, rows).encode(rows)["x_num"][:, 0], return_counts=True)
    assert rows_by_fold == pytest.approx([1000] * 5, rel=0.1)


@pytest.mark.parametrize("function", ["uuid", "monotonically_increasing_id"])
def test_an_id_that_spark_draws_anew_is_refused(spark, function):
    df = spark.range(60).selectExpr("id % 3 AS shop", "id % 2 AS y", f"concat('r', {function}()) AS drawn", "id")
    with pytest.raises(sf.SparkfeatError, match=rf"'drawn' comes from {function}\(\).* needs no fold_by"):
        FeatureEncoder([sf.TargetEncoded("shop", target="y", fold_by="drawn")]).fit(df.where("id > 0"))
    assert redrawing_function(df, "id") is None


def test_spark_refuses_renumbered_rows(spark):
    table = noise(2000, 1000)
    model = FeatureEncoderModel.from_fitted(by_id(table))
    df = spark.createDataFrame(table.to_numpy(object).tolist(), "shop long, price double, y long, id long")
    assert len(model.transform(df).collect()) == 2000
    with pytest.raises(Exception, match="would see its own 'y'"):
        model.transform(df.withColumn("id", df.id + 1)).collect()


@pytest.mark.filterwarnings("ignore:.*is unknown in")
@pytest.mark.parametrize("change", ["a few new rows", "as many new rows", "oversampling"])
def test_other_rows_among_the_renumbered_ones_hide_nothing(change):
    table = noise(3000, 1000)
    added = {"a few new rows": noise(30, 1000, 1), "as many new rows": noise(3000, 1000, 1)}.get(change, table[:1000])
    fitted = by_id(table, sf.Numeric("price"), LABEL)
    fitted.encode(pd.concat([table, added]))
    with pytest.raises(sf.SparkfeatError, match="would see its own 'y'"):
        fitted.encode(pd.concat([added, table]).assign(id=range(3000 + len(added))))


def test_a_few_new_rows_hide_nothing_where_the_key_is_the_only_input():
    table = noise(3000, 1000)
    fitted, both = by_id(table, LABEL), pd.concat([noise(60, 1000, 1), table])
    fitted.encode(both)
    with pytest.raises(sf.SparkfeatError, match="would see its own 'y'"):
        fitted.encode(both.assign(id=range(3060)))


@pytest.mark.parametrize("fold_by", ["id", None])
@pytest.mark.parametrize("rounds", [1, 4])
def test_new_rows_of_the_same_design_are_not_refused(fold_by, rounds):
    def sampled(rounds, seed):
        """Each shop has one positive and four negatives in each round."""
        rows = noise(2000 * rounds, 1, seed)
        return rows.assign(shop=rows["id"] // 5 % 400, y=rows["id"] % 5 == 0, id=rows["id"] + 10_000 * seed)

    features = [sf.TargetEncoded("shop", target="y", fold_by=fold_by), sf.Numeric("price"), LABEL]
    fitted = sf.fit(features, sampled(rounds, seed=0))
    assert [len(fitted.encode(sampled(1, seed=1))["y"]) for _ in range(5)] == [2000] * 5


@pytest.mark.filterwarnings("ignore:.*has no finite value")
@pytest.mark.parametrize("constant", [0.0, np.nan])
def test_an_input_that_never_varied_changes_no_fold(constant):
    table = noise(300, 20).assign(extra=constant)
    fitted = hashed(table, sf.Numeric("price"), sf.Numeric("extra"))
    later = table.assign(extra=range(300))
    for encode in (fitted.encode, graph_encoder(fitted)):
        assert encode(later)["x_num"][:, 0].tolist() == fitted.encode(table)["x_num"][:, 0].tolist()


def test_no_fitted_row_is_held_out(tmp_path):
    table = noise(300, 20)
    with pytest.raises(sf.SparkfeatError, match="'y_by_shop' was fitted on the labels of all the training rows"):
        train(hashed(table, sf.Numeric("price")), table, None, output=tmp_path, holdout=0.2)


def test_a_later_period_of_the_same_subjects_is_not_refused():
    first = noise(2000, 50)
    later = first.assign(id=first["id"] + 2000, y=noise(2000, 50, seed=1)["y"])
    assert len(by_id(first, sf.Numeric("price"), LABEL).encode(later)["y"]) == 2000
    balanced = [noise(2000, 1, seed).assign(shop=np.arange(2000) % 200, y=np.arange(2000) % 2) for seed in (0, 1)]
    assert len(hashed(balanced[0], sf.Numeric("price")).encode(balanced[1])["y"]) == 2000


def test_a_fold_by_that_follows_the_target_is_refused():
    table = noise(300, 20)
    with pytest.raises(sf.SparkfeatError, match="Every row whose 'y' is '0' is in one fold"):
        by_id(table.assign(id=table["y"]))
