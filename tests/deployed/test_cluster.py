"""spark-submit against a standalone master and two workers. sparkfeat reaches them only through --py-files."""

import contextlib
import json
import zipfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

import sparkfeat as sf
from sparkfeat.torch import Loader
from sparkfeat.workflow.cli import main
from tests.deployed import tripwire
from tests.deployed.processes import SPARK_HOME, python_without_checkout, run, serving
from tests.helpers import assert_same_batch, free_port, joined, write_parquet

FILES, ROWS = 6, 500


@pytest.fixture(scope="module")
def submit(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    python = python_without_checkout(folder)
    with zipfile.ZipFile(folder / "kinds.zip", "w") as archive:
        archive.write(tripwire.__file__, "tripwire.py")
        archive.writestr("tripwire-1.dist-info/METADATA", "Name: tripwire\nVersion: 1\n")
        archive.writestr("tripwire-1.dist-info/entry_points.txt", "[sparkfeat.kinds]\ntripwire = tripwire\n")

    def daemon(name, role, port, *arguments):
        command = [SPARK_HOME / "bin" / "spark-class", f"org.apache.spark.deploy.{role.lower()}.{role}"]
        command += ["--host", "127.0.0.1", "--port", port, "--webui-port", 0, *arguments]
        options = "-Dspark.master.rest.enabled=false -XX:TieredStopAtLevel=1"
        return serving(command, folder / f"{name}.log", port, SPARK_DAEMON_JAVA_OPTS=options, PYSPARK_PYTHON=python)

    url = f"spark://127.0.0.1:{(port := free_port())}"
    settings = {"spark.ui.enabled": "false", "spark.driver.host": "127.0.0.1", "spark.sql.shuffle.partitions": 2}
    settings |= {"spark.sql.files.maxPartitionBytes": "1m", "spark.scheduler.minRegisteredResourcesRatio": 1}
    settings |= {"spark.cores.max": 2, "spark.executor.extraJavaOptions": "-XX:TieredStopAtLevel=1"}
    options = ["--master", url, "--py-files", f"{checkout}/dist/sparkfeat.zip,{folder}/kinds.zip"]
    options += [f"--conf={name}={value}" for name, value in settings.items()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(daemon("master", "Master", port))
        for name in ("first", "second"):
            stack.enter_context(daemon(name, "Worker", free_port(), "-c", 1, "-m", "1g", "-d", folder / name, url))
        yield lambda job, *arguments: run(
            SPARK_HOME / "bin" / "spark-submit",
            *options,
            checkout / "jobs" / f"{job}.py",
            *arguments,
            cwd=folder,
            PYSPARK_PYTHON=python,
        )


def test_the_jobs_give_the_results_of_local_spark_though_an_executor_is_killed_in_each(spark, submit, tmp_path):
    random, armed = np.random.default_rng(0), tmp_path / "armed"
    for number in range(FILES):
        keys, numbers = random.integers(0, 40, ROWS), random.normal(size=ROWS)
        data = {"row": np.arange(ROWS) + number * ROWS, "n": numbers, "l": keys % 2 + numbers > 0.5}
        texts = [f"k{key}" for key in keys[1:]] + ["last" if number == FILES - 1 else None]
        write_parquet(tmp_path / "raw" / f"{number}.parquet", {**data, "c": texts})
    features = [
        {"kind": "tripwire", "column": "c", "armed": str(armed)},
        {"kind": "numeric", "column": "n", "scale": "robust"},
        {"kind": "label", "column": "l", "task": "binary"},
    ]
    document = {"data": {"train": {"path": str(tmp_path / "raw"), "sql": "SELECT * FROM input"}}, "features": features}
    document["train"] = {"epochs": 3, "batch_size": 50, "hidden": [16], "learning_rate": 0.03, "holdout": 0}
    for name, more in {"local": {}, "cluster": {"storage_dir": str(tmp_path / "storage")}}.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump({**document, **more, "output": str(tmp_path / name)}))

    def both(job):
        assert main([job, str(tmp_path / "local.yaml")]) == 0
        armed.touch()
        assert "Lost executor" in submit(job, tmp_path / "cluster.yaml")
        assert not armed.exists()
        return tmp_path / "local", tmp_path / "cluster"

    local, cluster = (sf.FittedFeatures.load(one / "features") for one in both("fit"))
    assert (len(cluster._mapped_files), cluster.fingerprint) == (1, local.fingerprint)
    assert cluster.counts("c").tolist() == local.counts("c").tolist()

    local, cluster = (joined(Loader(one / "prepared" / "train")) for one in both("prepare"))
    by_number = (
        {key: values[np.argsort(one["x_num"][:, 0])] for key, values in one.items()} for one in (cluster, local)
    )
    assert_same_batch(*by_number)

    submit("train", tmp_path / "cluster.yaml", "--processes", 2)
    metrics = json.loads((tmp_path / "cluster" / "metrics.json").read_text())
    checkpoint = json.loads((tmp_path / "cluster" / "checkpoint" / "checkpoint.json").read_text())
    assert (metrics["train_rows"], checkpoint["state"]["settings"]["processes"]) == (FILES * ROWS, 2)
    assert metrics["train_loss"] < 0.5  # Guessing gives 0.69.

    (tmp_path / "local" / "model").symlink_to(tmp_path / "cluster" / "model")
    local, cluster = (pq.read_table(one / "predictions").sort_by("row") for one in both("predict"))
    assert cluster["row"].to_pylist() == list(range(FILES * ROWS))
    np.testing.assert_allclose(cluster["prediction"], local["prediction"], atol=1e-6)
