import os
import sys

import pytest
from hypothesis import HealthCheck, settings

import sparkfeat.petastorm  # noqa: F401  It must come before any test imports petastorm.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from tests.helpers import start_spark

    session = start_spark(tmp_path_factory.mktemp("spark"))
    yield session
    session.stop()
