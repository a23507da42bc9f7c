"""The gate job, on both engines."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn import metrics

import sparkfeat as sf
from sparkfeat.torch import Predictor, Retriever, TabularMLP, save_run
from sparkfeat.workflow import train, train_retriever
from sparkfeat.workflow.config import load_config
from sparkfeat.workflow.jobs.evaluate import evaluate
from sparkfeat.workflow.jobs.gate import gate
from tests.metrics.given import Given
from tests.workflow.jobs import test_events as events
from tests.workflow.jobs.test_events import ENGINES, HOME, SOON, SPENT, engine

__all__ = ["engine"]


def config_of(folder, rows, features, **keys):
    rows.to_csv(folder / "rows.csv", index=False)
    document = {"data": dict.fromkeys(["train", "test"], str(folder / "rows.csv")), "output": str(folder / "run")}
    (folder / "job.yaml").write_text(yaml.safe_dump(document | {"features": features, "engine": "local"} | keys))
    return load_config(folder / "job.yaml")


def figures(comparison):
    return [found[1:] for own in [comparison.overall, *comparison.slices] for found in own.metrics.values()]


def save_untrained(folder, **changes):
    """A run with the events of the configuration that it writes. Returns its log loss on the test rows."""
    config = load_config(events.write_job(folder, output=str(folder / changes.pop("name")), **changes))
    tables = {"orders": events.ORDERS, "next_orders": events.ORDERS, "users": events.USERS}
    rows = config.events.join(pd.DataFrame(events.VISITS), {own.name: tables[own.name] for own in config.events.tables})
    rows = rows.dropna(subset="soon").assign(soon=lambda own: (own["soon"] > 0) * 1)
    fitted = sf.fit(config.features, rows)
    save_run(config.output, TabularMLP(fitted), fitted, events=config.events)
    rows = rows[rows["hour"] >= 72]
    return metrics.log_loss(rows["soon"], Predictor.load(config.output).predict(rows), labels=[0, 1])


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_each_run_gets_its_own_events_under_the_same_names(tmp_path, engine):
    events.write_tables(tmp_path)
    earlier = save_untrained(tmp_path, name="earlier", timing={"delay": "13h"}, entries=(SPENT, HOME, SOON))
    new = save_untrained(tmp_path, name="run", engine=engine, evaluate={"by": "users_town"})
    comparison = gate(load_config(tmp_path / "job.yaml"), tmp_path / "earlier")
    written = json.loads((tmp_path / "run" / "comparison.json").read_text())
    found = written["all"]["metrics"]["log_loss"]
    assert (found["run"], found["against"]) == pytest.approx((new, earlier), rel=1e-5)
    assert [own["by"] for own in written["slices"]] == [{"users_town": "007"}, {"users_town": "Ely"}]
    assert (written["all"]["rows"], written["outcome"], comparison.is_worse) == (7, "undecided", True)
    assert "too few" in (tmp_path / "run" / "comparison.html").read_text()


def test_a_missing_table_and_another_outcome_are_refused_by_name(tmp_path):
    events.write_tables(tmp_path)
    earlier = save_untrained(tmp_path, name="earlier")
    save_untrained(tmp_path, name="sooner", entries=(SPENT, HOME, SOON | {"horizon": "5h"}))
    save_untrained(tmp_path, name="run", entries=(SPENT, SOON), features=[*events.INPUTS[:2], events.BUYS])
    found = gate(load_config(tmp_path / "job.yaml"), tmp_path / "earlier")  # The table stays, with no entry.
    assert found.overall.metrics["log_loss"].against == pytest.approx(earlier, rel=1e-5)
    document = yaml.safe_load((tmp_path / "job.yaml").read_text())
    del document["events"]["tables"]["users"]
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(document))
    config = load_config(tmp_path / "job.yaml")
    with pytest.raises(sf.SparkfeatError, match="need the table 'users'"):
        gate(config, tmp_path / "earlier")
    assert not (tmp_path / "run" / "comparison.json").exists()
    with pytest.raises(sf.SparkfeatError, match=r"label 'soon' is .*'6h'.* learnt .*'5h'"):
        gate(config, tmp_path / "sooner")


def shop_rows(count=1200):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"user": random.integers(100, size=count), "size": random.choice(["01", "02.0", "3"], count)})
    rows["price"] = random.normal(size=count).round(1)
    return rows.assign(label=(3 * rows["price"] + (rows["size"] == "01") > random.logistic(size=count)) * 1)


FEATURES = [{"kind": "numeric", "column": "price"}, {"kind": "label", "column": "label", "task": "binary"}]


@pytest.mark.slow
def test_a_run_of_spoiled_labels_is_kept_out(tmp_path):
    rows = shop_rows()
    config = config_of(tmp_path, rows[800:], FEATURES, evaluate={"group": "user"})
    labels = {"clean": rows["label"], "flipped": 1 - rows["label"], "shuffled": np.roll(rows["label"], 1)}
    for name, label in labels.items():
        own = rows.assign(label=label)[:800]
        options = {"epochs": 5, "members": 1, "batch_size": 64, "progress": False}
        train(sf.fit(config.features, own), own, own, output=tmp_path / name, **options)
    for name in ("flipped", "shuffled"):
        assert gate(config, tmp_path / "clean", run=tmp_path / name).outcome == "worse"
        assert gate(config, tmp_path / name, run=tmp_path / "clean").outcome == "better"
    rows.assign(label=labels["shuffled"])[800:].to_csv(tmp_path / "spoiled.csv", index=False)
    assert gate(config, tmp_path / "clean", str(tmp_path / "spoiled.csv"), tmp_path / "shuffled").outcome == "undecided"


@pytest.mark.slow
@pytest.mark.parametrize("group", [None, "user"])
def test_spark_gives_the_result_of_one_machine_and_each_run_reads_text_its_own_way(tmp_path, spark, group):
    rows = shop_rows()
    config = config_of(tmp_path, rows, FEATURES, evaluate={"by": "size"} | ({"group": group} if group else {}))
    losses = []
    for name, size in {"run": sf.Numeric("size"), "earlier": sf.Categorical("size")}.items():
        fitted = sf.fit([size, *config.features], tmp_path / "rows.csv")
        save_run(tmp_path / name, TabularMLP(fitted), fitted)
        losses.append(metrics.log_loss(rows["label"], Predictor.load(tmp_path / name).predict(tmp_path / "rows.csv")))
    here = gate(config, tmp_path / "earlier")
    assert here.overall.metrics["log_loss"][1:3] == pytest.approx(losses, rel=1e-6)

    rows.to_parquet(tmp_path / "rows.parquet")
    spark.read.parquet(str(tmp_path / "rows.parquet")).repartition(3).write.parquet(str(tmp_path / "parts"))
    on_spark = gate(replace(config, engine="spark"), tmp_path / "earlier", str(tmp_path / "parts") if group else None)
    np.testing.assert_allclose(figures(on_spark), figures(here), atol=1e-5)
    assert [own.values for own in on_spark.slices] == [("01",), ("02.0",), ("3",)]


def test_groups_of_a_multiclass_label_are_only_resampled(tmp_path):
    rows = shop_rows(200).assign(a=0.0, b=1.0)
    features = [sf.Numeric(name, scale="none") for name in ("a", "b", "price")]
    config = config_of(tmp_path, rows, FEATURES, evaluate={"group": "user"})
    fitted = sf.fit([*features, sf.Label("size", task="multiclass")], rows)
    save_run(config.output, Given(), fitted)
    found = gate(config, config.output, network=Given(), against_network=Given())
    assert found.overall.blocks == pytest.approx(rows["user"].nunique(), abs=8)
    assert found.overall.metrics["accuracy"].run == evaluate(config, None, network=Given()).columns["accuracy"][0]


def test_other_values_in_a_shared_vocabulary_leave_the_accuracies(tmp_path):
    rows = pd.DataFrame({"last": list("abcd") * 10, "next": list("bcda") * 10})
    features = [sf.Categorical("last", vocabulary="items"), sf.Label("next", task="multiclass", vocabulary="items")]
    config = config_of(tmp_path, rows, FEATURES, evaluate={"k": 4})
    for name, own in {"run": rows, "earlier": rows[~rows.isin(["d"]).any(axis=1)]}.items():
        fitted = sf.fit(features, own)
        save_run(tmp_path / name, TabularMLP(fitted), fitted)
    found = gate(config, tmp_path / "earlier")
    assert (found.deciding, list(found.overall.metrics)) == (["top_k_accuracy"], ["top_k_accuracy", "accuracy"])
    assert found.overall.metrics["top_k_accuracy"][1:3] == (1, 0.75)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["local", "spark"], indirect=True)
def test_retrievers_are_evaluated_by_slice_and_compared(tmp_path, engine):
    user = np.arange(400) % 20
    rows = pd.DataFrame({"user": user, "item": user, "half": np.where(user < 10, "low", "high")})
    features = [{"kind": "categorical", "column": name} for name in ("user", "item")]
    keys = {"retrieval": {"query": ["user"], "item": ["item"]}, "evaluate": {"by": "half", "k": 2}, "engine": engine}
    config = config_of(tmp_path, rows, features, **keys)
    for name, item in {"earlier": user, "run": np.where(user < 10, user, 10 + (user + 1) % 10)}.items():
        own = rows.assign(item=item)
        options = {"query": ["user"], "item": ["item"], "progress": False, "epochs": 8, "batch_size": 64}
        train_retriever(sf.fit(config.features, own), own, own, output=tmp_path / name, **options)

    retriever = Retriever.load(tmp_path / "run")
    is_found = (retriever.recommend(rows, 2) == user[:, None]).any(axis=1)
    expected = [is_found.mean(), is_found[user >= 10].mean(), 1]
    assert retriever.evaluate(rows, k=2, by="half")["recall"].to_dict() == dict(
        zip(["all", "high", "low"], expected, strict=True)
    )
    assert evaluate(config, None).columns["recall"] == expected
    found = gate(config, tmp_path / "earlier")
    assert [own.metrics["recall"][1:3] for own in [found.overall, *found.slices]] == [(own, 1) for own in expected]
    assert found.verdict.startswith("Worse: ndcg")


@pytest.mark.filterwarnings("ignore:Column .user. is unknown")
def test_the_rows_of_retrievers_are_weighted(tmp_path):
    user = np.arange(400) % 20
    rows = pd.DataFrame({"user": user, "item": user, "weight": np.where(user < 10, 3.0, 1.0)})
    features = [
        *({"kind": "categorical", "column": name} for name in ("user", "item")),
        {"kind": "weight", "column": "weight"},
    ]
    towers = {"query": ["user"], "item": ["item"]}
    config = config_of(tmp_path, rows, features, retrieval=towers, engine="local")
    for name, own in {"earlier": rows[:5], "run": rows[:10]}.items():  # Each finds the items that it has.
        train_retriever(sf.fit(config.features, own), own, None, **towers, output=tmp_path / name, epochs=1)
    assert evaluate(config, None).columns["recall"] == [30 / 40]
    assert gate(config, tmp_path / "earlier").overall.metrics["recall"][1:3] == pytest.approx((30 / 40, 15 / 40))
