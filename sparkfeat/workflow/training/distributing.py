"""Runs the train job in Spark's tasks, through TorchDistributor."""

import logging
import os
import pickle
import re
import sys
import zipfile
from pathlib import Path

from pyspark import cloudpickle
from pyspark.ml.torch.distributor import TorchDistributor

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.databricks import INTERFACE_VARIABLES, RUNTIME_VARIABLE, on_databricks
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.jobs.session import spark_session

logger = logging.getLogger("sparkfeat")


def train_on_spark(config: Config, processes: int, restart: bool) -> None:
    """With `train.device: cuda`, Spark gives each process a GPU."""
    config.load_fitted()
    job = cloudpickle.dumps(config.with_absolute_paths())
    archives = [Path(entry) for entry in sys.path if zipfile.is_zipfile(entry)]
    search = [*(archive.name for archive in archives), *map(str, archives)]
    # What a notebook sets stays on the driver. Elsewhere the driver's interfaces need not be the executors'.
    shared = (RUNTIME_VARIABLE, *INTERFACE_VARIABLES) if on_databricks() else ()
    environment = {name: os.environ[name] for name in shared if name in os.environ}

    def run() -> None:
        """It is sent by value to a new Python, which knows nothing of --py-files. They are in its working folder."""
        os.environ.update(environment)
        sys.path += [os.path.abspath(entry) for entry in search if os.path.exists(entry)]
        from sparkfeat.workflow.training.loop import train

        logging.basicConfig(format="%(message)s")
        logging.getLogger("sparkfeat").setLevel(logging.INFO)
        train(pickle.loads(job), restart=restart)

    with spark_session(config.spark):
        try:
            TorchDistributor(processes, local_mode=False, use_gpu=config.train.device == "cuda").run(run)
        except Exception as error:  # Its class depends on the Spark version, and on where the process failed.
            found = re.findall(r"SparkfeatError: (.+)", str(error))
            if not found:
                raise
            raise SparkfeatError(found[-1]) from None
    logger.info("Trained in %d processes. Wrote %s", processes, config.output)
