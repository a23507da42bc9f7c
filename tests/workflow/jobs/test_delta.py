"""Delta tables on Spark and in the jobs."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from deltalake import DeltaTable, write_deltalake

import sparkfeat as sf
from sparkfeat.petastorm import make_batch_reader
from sparkfeat.spark import FeatureEncoder, read_input, write_dataset
from sparkfeat.torch import Loader
from sparkfeat.workflow.cli import main
from sparkfeat.workflow.training import loop

FEATURES = [sf.Categorical("shop"), sf.Numeric("n"), sf.Label("sold", task="binary")]


def append(table, start, stop):
    numbers = range(start, stop)
    rows = {
        "n": [n / 2 for n in numbers],
        "shop": [f"0{n % 3}" for n in numbers],
        "sold": [n % 4 == 0 for n in numbers],
    }
    write_deltalake(table, pa.table(rows), mode="append", partition_by=["shop"])


@pytest.fixture
def table(tmp_path):
    append(tmp_path / "sales", 0, 90)
    DeltaTable(tmp_path / "sales").delete("n >= 30")
    return tmp_path / "sales"


def configure(table, **keys):
    features = [{"kind": "categorical", "column": "shop"}, {"kind": "label", "column": "sold", "task": "binary"}]
    config = {
        "data": {"train": str(table)},
        "features": features,
        "output": str(table.parent / "run"),
        "engine": "local",
    }
    config["train"] = {"epochs": 2, "hidden": [4], "batch_size": 16, "checkpoint_steps": 1}
    (path := table.parent / "job.yaml").write_text(yaml.safe_dump(config | keys))
    return str(path)


def metrics(table):
    return json.loads((table.parent / "run" / "metrics.json").read_text())


@pytest.mark.slow
def test_every_route_on_spark_has_the_tables_rows(spark, table, tmp_path):
    df = read_input(spark, table, FEATURES)
    assert (df.count(), read_input(spark, table, FEATURES, version=0).count()) == (60, 90)
    model = FeatureEncoder(FEATURES).fit_delta(spark, table)
    assert model.fitted.fingerprint == FeatureEncoder(FEATURES).fit(df).fitted.fingerprint
    assert model.fitted._to_files() == sf.fit(FEATURES, table)._to_files()
    assert model.fitted.data_version == 1

    write_dataset(model, table, tmp_path / "dataset", keep=["n"], version=0)
    loader = Loader(tmp_path / "dataset", keep=["n"])
    assert (loader.data_version, sorted(next(iter(loader))["n"].tolist())) == (0, [n / 2 for n in range(90)])
    with pytest.raises(sf.SparkfeatError, match="is no Delta table"):
        FeatureEncoder(FEATURES).fit_delta(spark, tmp_path / "dataset")
    with pytest.raises(sf.SparkfeatError, match="is a Delta table.*fit_delta"):
        FeatureEncoder(FEATURES).fit_parquet(spark, table)


def test_petastorm_is_refused(table, capsys):
    with pytest.raises(sf.SparkfeatError, match="is a Delta table.*Loader"):
        make_batch_reader(table.as_uri())
    config = configure(table, train={"loader": "petastorm"})
    assert (main(["fit", config]), main(["train", config])) == (0, 1)
    assert "is a Delta table. Set train.loader to sparkfeat" in capsys.readouterr().err


def test_init(table, capsys):
    assert main(["init", str(table), "--label", "sold"]) == 0
    printed = capsys.readouterr().out
    assert "of the table's 60 rows" in printed
    assert {"kind": "categorical", "column": "shop"}.items() <= yaml.safe_load(printed)["features"][1].items()


@pytest.mark.parametrize("engine", ["local", pytest.param("spark", marks=pytest.mark.slow)])
def test_the_jobs_and_prepared_rows_of_an_earlier_version(spark, table, engine, capsys):
    data = {"train": str(table), "validation": {"path": str(table), "version": 0}}
    config = configure(table, data=data, engine=engine)
    assert [main([step, config]) for step in ("fit", "prepare")] == [0, 0]
    assert sf.FittedFeatures.load(table.parent / "run" / "features").data_version == 1
    append(table, 100, 110)
    assert [main([step, config]) for step in ("train", "report")] == [0, 0]
    assert (metrics(table)["train_rows"], metrics(table)["validation_rows"]) == (70, 90)
    assert main(["predict", config, "--data", str(table)]) == 0
    assert pq.read_table(table.parent / "run" / "predictions").num_rows == 70

    append(table, 200, 205)
    assert main(["train", config]) == 1
    assert "was version 2 of its table, and is now 3" in capsys.readouterr().err
    assert main(["train", configure(table, data=data | {"train": f"{table}@v2"}), "--restart"]) == 1
    assert "is out of date" in capsys.readouterr().err


@pytest.mark.slow
def test_a_split_by_time_and_a_query(spark, table):
    data = {"train": {"path": str(table), "sql": "SELECT * FROM input WHERE n >= 5", "versionAsOf": 0}}
    config = configure(table, data=data, split={"column": "n", "validation_from": 40}, engine="spark")
    assert [main([step, config]) for step in ("fit", "prepare", "train")] == [0, 0, 0]
    assert (metrics(table)["train_rows"], metrics(table)["validation_rows"]) == (70, 10)
    assert Loader(table.parent / "run" / "prepared" / "train").data_version == 0


def test_a_copy_of_a_table_is_another_table(table, capsys):
    copy = shutil.copytree(table, table.with_name("copy"))
    append(copy, 100, 110)
    config = configure(table, data={"train": str(table), "validation": str(copy)})
    assert [main([step, config]) for step in ("fit", "prepare", "train")] == [0, 0, 0]
    assert (metrics(table)["train_rows"], metrics(table)["validation_rows"]) == (60, 70)
    append(table, 200, 205)
    for data in ({"train": str(table), "validation": str(table)}, {"train": str(copy)}):
        assert main(["train", configure(table, data=data), "--restart"]) == 1
        assert "is out of date" in capsys.readouterr().err


def test_training_resumes_on_its_own_version(table, monkeypatch, capsys):
    config = configure(table, data={"train": str(table), "validation": str(table)})
    assert [main([step, config]) for step in ("fit", "train")] == [0, 0]
    undisturbed = metrics(table)
    save = loop.Run._save

    def save_and_stop(run):
        save(run)
        if run.progress.step == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop.Run, "_save", save_and_stop)
        assert main(["train", config, "--restart"]) == 130
    append(table, 100, 110)
    assert main(["train", config]) == 0
    assert "To train on version 2, add --restart" in capsys.readouterr().err
    assert metrics(table)["history"] == [pytest.approx(entry) for entry in undisturbed["history"]]
    assert main(["train", config, "--restart"]) == 0
    assert metrics(table)["train_rows"] == 70
