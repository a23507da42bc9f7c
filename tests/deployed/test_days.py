"""Several days of `jobs/run.py` through spark-submit, on machines that share only the storage folder."""

import contextlib
import json
import os
import signal

import pandas as pd
import pytest

import sparkfeat as sf
from sparkfeat.torch import Predictor
from tests.deployed.machines import machines
from tests.deployed.processes import SPARK_HOME, python_without_checkout, wait_until
from tests.helpers import free_port
from tests.workflow.daily.shop import NEW_ITEMS, ROWS, Shop, day


class Cluster:
    def __init__(self, stack, checkout, folder):
        self.driver, *workers = stack.enter_context(machines(folder, ["driver", "first", "second"]))
        self._stack, self._checkout, self._python = stack, checkout, python_without_checkout(folder)
        port = free_port()
        self._url = f"spark://{self.driver.address}:{port}"
        self._start(self.driver, "Master", port, "I have been elected leader")
        self.workers = [
            self._start(
                one,
                "Worker",
                free_port(),
                "Successfully registered",
                "-c",
                1,
                "-m",
                "1g",
                "-d",
                one.folder / "work",
                self._url,
            )
            for one in workers
        ]

    def _start(self, machine, role, port, ready, *arguments):
        command = [SPARK_HOME / "bin" / "spark-class", f"org.apache.spark.deploy.{role.lower()}.{role}"]
        command += ["--host", machine.address, "--port", port, "--webui-port", 0, *arguments]
        options = {"SPARK_DAEMON_JAVA_OPTS": "-Dspark.master.rest.enabled=false", "PYSPARK_PYTHON": self._python}
        process = self._stack.enter_context(machine.start(role, command, **options))
        wait_until(lambda: ready in machine.log(role).read_text(), process, machine.log(role))
        return process

    def run(self, config, number, *flags, kill_at=None):
        """Returns the exit status and the log. Once the log has `kill_at`, the first worker dies with its executor."""
        settings = {"ui.enabled": "false", "driver.host": self.driver.address, "sql.shuffle.partitions": 2}
        settings |= {"scheduler.minRegisteredResourcesRatio": 1, "cores.max": 2}
        command = [SPARK_HOME / "bin" / "spark-submit", "--master", self._url]
        command += [f"--conf=spark.{name}={value}" for name, value in settings.items()]
        command += ["--py-files", self._checkout / "dist" / "sparkfeat.zip", self._checkout / "jobs" / "run.py"]
        command += [config, "--set", f"day={day(number)}", *flags]
        log = self.driver.log(f"day-{number}")
        with self.driver.start(log.stem, command, PYSPARK_PYTHON=self._python) as process:
            if kill_at:
                wait_until(lambda: "Starting task" in log.read_text().partition(kill_at)[2], process, log)
                os.killpg(self.workers[0].pid, signal.SIGKILL)
            return process.wait(900), log.read_text()


@pytest.fixture
def cluster(checkout, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, checkout, tmp_path / "machines")


@NEW_ITEMS
def test_days_go_on_through_spoiled_labels_and_a_killed_worker(cluster, tmp_path):
    shop = Shop(tmp_path / "storage")
    config = shop.write(engine="spark", storage_dir=str(shop.folder / "vocabularies"))

    status, log = cluster.run(config, 4, "--processes", 2)
    assert (status, shop.served()) == (0, 4), log[-6000:]

    shop.spoil(1, 2, 3)
    status, log = cluster.run(config, 5)
    assert (status, shop.served()) == (4, 4), log[-6000:]
    shop.assert_predicted_by(5, 4)
    status, log = cluster.run(config, 5)
    assert (status, "Starting task" in log) == (4, False), log[-6000:]

    shop.mend(1, 2, 3)
    status, log = cluster.run(config, 6, kill_at="Refitting")
    assert (status, shop.served(), "Lost executor" in log) == (0, 6, True), log[-6000:]
    assert shop.compared_with(6) == 4
    shop.assert_predicted_by(6, 6)

    first, last = (sf.FittedFeatures.load(shop.output(number) / "features") for number in (4, 6))
    assert last.counts("item").sum() == 2 * ROWS
    staying = {"item": ["i5"], "price": [0.0]}
    assert first.encode(staying)["x_cat"].tolist() == last.encode(staying)["x_cat"].tolist()
    assert json.loads((shop.output(6) / "metrics.json").read_text())["test_auc"] > 0.8
    rows = pd.read_parquet(shop.file(6))
    assert ((Predictor.load(shop.current).predict(rows) > 0.5) == rows["bought"]).mean() > 0.75
