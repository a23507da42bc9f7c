"""What a release stored keeps opening. The files in golden/ are never rewritten: a new format adds a folder."""

import datetime
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml import Pipeline, PipelineModel

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoderModel, read_input
from sparkfeat.tfrecord import read_table
from sparkfeat.torch import FeatureEmbedding, Loader, Predictor, Retriever, load_run
from sparkfeat.workflow import Scorer, train
from sparkfeat.workflow.cli import main
from tests.helpers import GOLDEN, compare, fit, joined, update, write_parquet

V1 = GOLDEN / "v1"  # Its Parquet and pipelines were written with Spark 3.5.0 and pyarrow 14.0.1.
EXPECTED = json.loads((V1 / "expected.json").read_text())
RAW = pq.read_table(V1 / "raw.parquet")
WORD_IDS = [3, 3, 4, 1, 5, 7]


def test_tfrecord_with_its_schema():
    expected = {"flag": [True, None], "day": [datetime.date(2024, 7, 1), None], "steps": [[1, 2], []]}
    assert read_table(V1 / "records" / "a.tfrecord").to_pydict() == expected
    assert read_table(V1 / "records" / "folder").to_pydict() == expected


def test_fitted_features():
    fitted = sf.FittedFeatures.load(V1 / "features")
    batch = fitted.encode(RAW)
    assert (fitted.fingerprint, list(batch)) == (EXPECTED["fingerprint"], list(EXPECTED["batch"]))
    for key, values in EXPECTED["batch"].items():
        np.testing.assert_allclose(batch[key], values, rtol=0, atol=1e-6, err_msg=key)
    assert fitted.decode("c", WORD_IDS).tolist() == RAW["c"].to_pylist()


@pytest.mark.filterwarnings("ignore:.*is at its max_size")
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_features_can_be_compared_and_updated(version):
    fitted = sf.FittedFeatures.load(GOLDEN / version / "features")
    assert {one.feature for one in compare(fitted, RAW).features if one.mean and one.psi > 1e-9} == set()
    assert update(fitted, RAW).decode("c", WORD_IDS[:4]).tolist() == fitted.decode("c", WORD_IDS[:4]).tolist()


@pytest.mark.parametrize("factor", [1 - 1e-14, 1 + 1e-14])
def test_the_last_digits_of_a_logarithm_are_no_drift(factor):
    """They differ from one processor to another, and the deciles of version 1 lie on values of the data."""
    nudged = pa.array((np.array(RAW["v"].to_pylist()) * factor).tolist())
    report = compare(sf.FittedFeatures.load(V1 / "features"), RAW.drop(["v"]).append_column("v", nudged))
    assert [one.psi for one in report.features if one.feature == "v"] == [0, 0]


def test_updated_features_still_descend_from_their_first_fit():
    first, updated = (sf.FittedFeatures.load(GOLDEN / "v2" / name) for name in ("features", "updated"))
    assert updated.decode("c", [first.cardinalities["c"]]).tolist() == ["new"]
    assert len(FeatureEmbedding(first).grow(updated).table("c")) == first.cardinalities["c"] + 1


@pytest.mark.parametrize("is_fitted", [True, False])
@pytest.mark.slow
def test_pipelines(spark, is_fitted):
    df = spark.read.parquet(str(V1 / "raw.parquet"))
    model = PipelineModel.load(str(V1 / "pipeline-model")) if is_fitted else Pipeline.load(str(V1 / "pipeline")).fit(df)
    rows = model.transform(df).orderBy("row").collect()
    assert [row.encoded.x_cat[0] for row in rows] == WORD_IDS
    assert [row.c_id for row in rows] == [3, 3, 2, 1, 2, 2]
    assert [row.row_scaled for row in rows] == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 1])


def test_a_dataset():
    batch = joined(Loader(V1 / "dataset", keep=["row"]))
    assert (batch["x_cat"][:, 0].tolist(), batch["row"].tolist()) == (WORD_IDS, RAW["row"].to_pylist())
    for key in ("y", "tags", "tags_length"):
        assert batch[key].tolist() == EXPECTED["batch"][key]
    np.testing.assert_allclose(batch["x_num"][:, 0], np.array(EXPECTED["batch"]["x_num"])[:, 0], atol=1e-6)


def test_a_loader_state():
    loader = Loader(V1 / "dataset", batch_size=2, shuffle=True, seed=3, keep=["row"])
    loader.load_state_dict(json.loads((V1 / "loader-state.json").read_text()))
    assert [batch["row"].tolist() for batch in loader] == EXPECTED["remaining_rows"]


def test_a_model():
    network, fitted = load_run(V1 / "run")
    assert network(fitted.encode(RAW)).tolist() == pytest.approx(EXPECTED["logits"], abs=1e-5)


def test_a_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "copy"))
    (tmp_path / "more.yaml").write_text((V1 / "job.yaml").read_text().replace("epochs: 1", "epochs: 3"))
    assert main(["train", str(tmp_path / "more.yaml")]) == 0
    assert "Resuming after 1 epochs" in capsys.readouterr().err
    history = json.loads((tmp_path / "copy" / "run" / "metrics.json").read_text())["history"]
    assert [entry["train_loss"] for entry in history] == pytest.approx(EXPECTED["losses"], abs=1e-5)


def test_features_before_version_3_match_exact_text_alone(tmp_path):
    fitted = sf.FittedFeatures.load(GOLDEN / "v2" / "features")
    update(fitted, {"c": ["5", "true"]}).save(tmp_path)
    updated, first_new = sf.FittedFeatures.load(tmp_path), fitted.cardinalities["c"]
    ids = updated.encode({"c": ["5", "true", "5.0", "True"], "row": [0] * 4})["x_cat"][:, 0]
    assert ids.tolist() == [first_new, first_new + 1, 2, 2]


def test_a_new_fit_on_ordinary_rows_has_the_stored_fingerprint():
    fitted = sf.FittedFeatures.load(GOLDEN / "v2" / "features")
    assert fit(fitted.features, RAW).fingerprint == fitted.fingerprint


def test_exact_features_that_know_a_folder_as_spark_garbled_it(spark, tmp_path):
    fitted = update(sf.FittedFeatures.load(GOLDEN / "v2" / "features"), {"c": ["MÃ¼nchen"]})
    write_parquet(tmp_path / "c=M%C3%BCnchen" / "a.parquet", {"row": [0]})
    assert read_input(spark, tmp_path, fitted).first().c == "MÃ¼nchen"


def test_features_with_their_reading_and_their_spellings():
    fitted = sf.FittedFeatures.load(GOLDEN / "v3" / "features")
    expected = json.loads((GOLDEN / "v3" / "expected.json").read_text())
    assert (fitted.fingerprint, fitted.reading) == (expected["fingerprint"], expected["reading"])
    batch = fitted.encode(expected["rows"])
    for key, values in expected["batch"].items():
        np.testing.assert_allclose(batch[key], values, rtol=0, atol=1e-6, err_msg=key)


def test_features_with_units_that_were_fitted_on_a_table_of_text():
    fitted = sf.FittedFeatures.load(GOLDEN / "v7" / "features")
    assert fitted.fingerprint == (GOLDEN / "v7" / "fingerprint").read_text().strip()
    batch = fitted.encode([{"price": "($1,200)", "share": "12.5%", "count": "1.250", "day": "01/03/2024"}])
    assert batch["x_num"].tolist() == [[-1200, 0.125, 1250]]
    assert fitted.decode("day_month", batch["x_cat"]).item() == 3
    assert fitted.reading["thousands"] == {"count": {"numbers": 2, "point": 1, "comma": 1}}


def test_features_with_lists_in_step_and_a_list_that_is_counted_in_full():
    fitted = sf.FittedFeatures.load(GOLDEN / "v9" / "lists")
    assert fitted.fingerprint == (GOLDEN / "v9" / "lists" / "fingerprint").read_text().strip()
    row = {"item": "jam", "history": ["oil", "tea"], "amounts": [1, 2], "related": ["jam"]}
    batch = fitted.encode([row])
    assert [batch[key].tolist() for key in ("x_cat", "history", "amounts")] == [[[4]], [[2, 3]], [[1, 2]]]
    assert fitted.counts("items").tolist() == [0, 0, 1, 2, 2]  # One oil, two teas, and two jams among the related.
    with pytest.raises(sf.SparkfeatError, match="'history' and 'amounts' are in step"):
        fitted.encode([row | {"amounts": [1]}])


def test_a_retriever_with_a_transformer_and_its_catalogue():
    folder = GOLDEN / "v9" / "retriever"
    expected, retriever = json.loads((folder / "expected.json").read_text()), Retriever.load(folder)
    rows = expected["rows"]
    np.testing.assert_allclose(retriever.query_vectors(rows), expected["queries"], atol=1e-5)
    np.testing.assert_allclose(retriever.with_catalogue(rows).item_vectors, retriever.item_vectors, atol=1e-5)
    assert retriever.recommend(rows, 2, "seen").tolist() == expected["best"]


def test_a_scorer(spark):
    scorer = Scorer.load(str(V1 / "scorer"))
    assert (scorer.getRunFolder(), scorer.getOutputCol(), scorer.getProbabilityCol()) == ("/runs/sales", "p", "both")
    rows = scorer.setRunFolder(V1 / "run").transform(spark.read.parquet(str(V1 / "raw.parquet"))).orderBy("row")
    chances = 1 / (1 + np.exp(-np.array(EXPECTED["logits"])))
    assert [row.p for row in rows.collect()] == pytest.approx(chances, abs=1e-5)


def test_prepared_data(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "copy"))
    shutil.copytree(GOLDEN / "v2" / "prepared", "run/prepared", copy_function=shutil.copyfile)
    assert main(["train", "job.yaml", "--restart"]) == 0
    assert json.loads((tmp_path / "copy" / "run" / "metrics.json").read_text())["train_rows"] == len(RAW)


def test_features_a_dataset_and_a_tower_of_a_recommender():
    expected = json.loads((GOLDEN / "v4" / "expected.json").read_text())
    fitted = sf.FittedFeatures.load(GOLDEN / "v4" / "features")
    assert fitted.fingerprint == fit(fitted.features, expected["rows"]).fingerprint == expected["fingerprint"]
    assert {key: values.tolist() for key, values in fitted.encode(expected["rows"]).items()} == expected["batch"]
    assert update(fitted.select(["next"]), {"next": ["new"]}).fingerprint == fitted.select(["next"]).fingerprint

    stored = {key: values.tolist() for key, values in joined(Loader(GOLDEN / "v4" / "dataset")).items()}
    assert stored == {key: values for key, values in expected["batch"].items() if key != "y_next"}

    tower, own = load_run(GOLDEN / "v4" / "tower")
    np.testing.assert_allclose(tower(own.encode(expected["rows"])).detach(), expected["vectors"], atol=1e-6)
    assert tower[0].state_dict()["tables.frozen_0"].tolist() == [False] * 4 + [True, False]


def test_target_encodings_and_group_statistics():
    expected = json.loads((GOLDEN / "v4" / "statistics" / "expected.json").read_text())
    fitted = sf.FittedFeatures.load(GOLDEN / "v4" / "statistics" / "features")
    assert fitted.fingerprint == fit(fitted.features, expected["fitted_rows"]).fingerprint == expected["fingerprint"]
    assert fitted.encode(expected["rows"])["x_num"].tolist() == expected["x_num"]


def test_a_shuffled_dataset_and_a_state_from_changing_ranks():
    folder = GOLDEN / "v4" / "shuffled"
    expected = json.loads((folder / "expected.json").read_text())
    stored = joined(Loader(folder / "dataset", keep=["row"]))
    assert {key: values.tolist() for key, values in stored.items()} == expected["batch"]
    loader = Loader(folder / "dataset", batch_size=2, shuffle=True, seed=3, keep=["row"])
    loader.load_state_dict(expected["state"])
    assert [batch["row"].tolist() for batch in loader] == expected["remaining_rows"]


def test_an_ensemble_with_its_checkpoint_and_its_histograms_for_drift(tmp_path, capsys):
    folder = GOLDEN / "v4" / "trained"
    expected = json.loads((folder / "expected.json").read_text())
    rows, predictor = expected["rows"], Predictor.load(folder / "run")
    assert predictor.predict(rows) == pytest.approx(expected["chances"], abs=1e-5)
    assert [(drift.psi, drift.nulls_only) for drift in compare(predictor.fitted, rows).features] == [(0, False)] * 4

    run = shutil.copytree(folder / "run", tmp_path / "run", copy_function=shutil.copyfile)
    history = train(predictor.fitted, rows, rows, output=run, epochs=3, **expected["options"]).metrics["history"]
    assert "Resuming after 1 epochs" in capsys.readouterr().err
    assert [entry["validation_loss"] for entry in history] == pytest.approx(expected["validation_losses"], abs=1e-5)


def test_mapped_vocabularies_alone_and_in_a_spark_model(spark):
    folder = GOLDEN / "v5"
    rows = {"a": ["007", "007", "b", None, "NA"], "b": ["b", "5.0", "é", "007", "b"]}
    for fitted in (sf.FittedFeatures.load(folder / "features"), FeatureEncoderModel.load(str(folder / "model")).fitted):
        assert fitted.fingerprint == fit(fitted.features, rows).fingerprint
        assert fitted.encode(rows)["x_cat"].T.tolist() == [[3, 3, 4, 1, 6], [4, 5, 7, 3, 4]]
        assert fitted.encode({"a": [7, 5, 8], "b": ["5", "7", "é"]})["x_cat"].T.tolist() == [[3, 5, 2], [5, 2, 7]]
        assert fitted.counts("b").tolist() == [0, 0, 0, 1, 2, 1, 0, 1]


@pytest.mark.parametrize(("version", "distinct_ids"), [("v5", 3), ("v6", 2)])
def test_text_is_composed_from_version_6_on(version, distinct_ids, tmp_path):
    expected = json.loads((GOLDEN / version / "accents" / "expected.json").read_text())
    stored, rows = sf.FittedFeatures.load(GOLDEN / version / "accents" / "features"), expected["rows"]
    sf.update(stored, rows).save(tmp_path)
    for fitted in (stored, sf.FittedFeatures.load(tmp_path)):
        batch = fitted.encode(rows)
        assert fitted.fingerprint == expected["fingerprint"]
        assert {key: values.tolist() for key, values in batch.items()} == expected["batch"]
        assert [len(set(ids)) for ids in batch["x_cat"].T[:2]] == [distinct_ids] * 2
        with pytest.raises(sf.SparkfeatError, match="'ms' holds 1700000000"):
            fitted.encode(rows | {"ms": [1_700_000_000] * 12})
    hashed_anew = sf.fit(stored.select(["hashed"]).features, rows)
    assert (hashed_anew.fingerprint == stored.select(["hashed"]).fingerprint) == (version == "v6")


ORDERS = sf.EventTable("orders", time="ordered", known_at="paid", id="order_id")
EVERY_KIND = sf.EventFeatures(
    [
        sf.AsOf(sf.EventTable("prices", time="since"), by="item", columns=["price", "brand"], name="now"),
        sf.AsOf(sf.EventTable("users"), by=["user", "shop"], columns=["city"], where={"closed": None}),
        sf.Window(
            ORDERS,
            by={"user": "buyer", "now_brand": "brand"},
            column="amount",
            functions=[
                *("count", "sum", "mean", "std", "min", "max", "last", "distinct"),
                *("time_since_last", "decayed_sum", "decayed_mean", "ratio"),
            ],
            windows=["7d", 10, "all"],
            half_life="3d",
            where={"kind": ["buy", "é"], "rate": 0.5, "size": 2, "gift": True, "day": datetime.date(2024, 7, 1)},
            name="spent",
        ),
        sf.Window(ORDERS, by="item", functions=["count"], windows=["90m"]),
        sf.Recent(ORDERS, by="item", columns=["buyer", "amount"], max_length=20, where={"kind": "buy"}, name="last"),
        sf.Outcome(ORDERS, by="item", column="amount", function="sum", horizon="30d", where={"kind": "buy"}),
    ],
    time="shown_at",
    delay="10m",
    time_unit="ms",
)


def test_event_features_of_every_kind():
    assert sf.EventFeatures.load(GOLDEN / "v8" / "events.json") == EVERY_KIND


def test_a_run_with_event_features(tmp_path, capsys):
    run = shutil.copytree(GOLDEN / "v8" / "run", tmp_path / "run", copy_function=shutil.copyfile)
    expected, predictor = json.loads((run / "expected.json").read_text()), Predictor.load(run)
    rows = predictor.events.join(expected["rows"], {"orders": expected["orders"]})
    assert predictor.predict(rows) == pytest.approx(expected["predictions"], abs=1e-5)

    options = {"output": run, "epochs": 2, "hidden": [2], "members": 1}
    with pytest.raises(sf.SparkfeatError, match="The run has event features"):
        train(predictor.fitted, rows, rows, **options)
    train(predictor.fitted, rows, rows, events=predictor.events, **options)
    assert "Resuming after 1 epochs" in capsys.readouterr().err


def test_a_run_from_before_version_4_has_no_event_features():
    assert Predictor.load(GOLDEN / "v4" / "trained" / "run").events is None
