import gc
import importlib.util
import os
import sys
import uuid

import pytest
from hypothesis import HealthCheck, settings

if importlib.util.find_spec("petastorm"):  # The TensorFlow environments have none.
    import sparkfeat.petastorm  # noqa: F401  It must come before any test imports petastorm.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", ORT_DISABLE_TELEMETRY="1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"


def pytest_collection_finish():
    gc.freeze()  # So that no later collection of garbage goes through all the imported modules.


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from tests.helpers import start_spark

    session = start_spark(tmp_path_factory.mktemp("spark"))
    yield session
    session.stop()


@pytest.fixture
def folder(spark, tmp_path, monkeypatch):
    """An empty working directory, for Python and for the JVM, which resolves relative paths by itself."""
    cache_key = "petastorm.spark.converter.parentCacheDirUrl"
    hadoop = spark._jvm.org.apache.hadoop.fs
    files = hadoop.FileSystem.getLocal(spark._jsc.hadoopConfiguration())
    before, cache = files.getWorkingDirectory(), spark.conf.get(cache_key)
    files.setWorkingDirectory(hadoop.Path(str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    files.setWorkingDirectory(before)
    spark.conf.set(cache_key, cache)


@pytest.fixture(autouse=True)
def no_pauses_before_retries(monkeypatch):
    monkeypatch.setattr("sparkfeat.storage.stores.PAUSES", (0, 0, 0))


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    from tests.redis_server import RedisServer

    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(params=["sqlite", "redis"])
def store_location(request, tmp_path):
    """That of an empty event store, of each kind."""
    if request.param == "sqlite":
        return str(tmp_path / "events.db")
    return f"{request.getfixturevalue('redis_server').url}#{uuid.uuid4().hex}"
