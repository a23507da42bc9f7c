"""Readers and writers in object stores and on Databricks' mounts. S3 is a moto server on the loopback interface."""

import errno
import os
import pickle
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer
from pyarrow import fs

import sparkfeat as sf
from sparkfeat.spark import read_input, read_tfrecord, write_dataset, write_tfrecord
from sparkfeat.storage import paths, stores
from sparkfeat.storage.files import write_whole, writing_whole
from sparkfeat.tfrecord import read_table, write_table
from sparkfeat.torch import Loader, Predictor, TabularMLP, save_run
from sparkfeat.workflow.cli import main
from tests.helpers import assert_same_batch, fit, free_port, joined
from tests.sources.delta_log import Log, field
from tests.workflow.conftest import Job

DATA = {"c": ["a", "b", "a", None], "n": [1.0, 2.0, 3.0, 4.0], "l": [0, 1, 1, 0]}
FEATURES = [sf.Categorical("c"), sf.Numeric("n"), sf.Label("l", task="binary")]
FITTED = fit(FEATURES, DATA)


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop()


@pytest.fixture
def s3(endpoint):
    keys = {"access_key": "testing", "secret_key": "testing", "region": "us-east-1"}
    return fs.S3FileSystem(endpoint_override=endpoint, allow_bucket_creation=True, **keys)


@pytest.fixture
def bucket(s3):
    s3.create_dir(name := uuid.uuid4().hex)
    return name


@pytest.fixture
def url(bucket, endpoint, monkeypatch):
    """For a filesystem that comes from the environment."""
    values = {
        "ENDPOINT_URL": endpoint,
        "ACCESS_KEY_ID": "testing",
        "SECRET_ACCESS_KEY": "testing",
        "REGION": "us-east-1",
    }
    for name, value in values.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    return f"s3a://{bucket}/a b"


@pytest.fixture(params=["s3", "gs://bucket", "abfss://box@account.dfs.core.windows.net", "hdfs://127.0.0.1:1"])
def root(request, tmp_path):
    """S3 is real. For the others, what is tested is how their URLs map onto a filesystem that is passed in."""
    if request.param == "s3":
        return sf.RemotePath(f"s3://{request.getfixturevalue('bucket')}/x", request.getfixturevalue("s3"))
    if request.param.startswith("gs"):
        return sf.RemotePath(f"{request.param}/{uuid.uuid4().hex}", fsspec.filesystem("memory"))
    if request.param.startswith("hdfs"):
        return sf.RemotePath(f"{request.param}{tmp_path}", fs.LocalFileSystem())
    return sf.RemotePath(f"{request.param}/x", fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()))


def put(path, data):
    with writing_whole(path) as file:
        pq.write_table(pa.table(data), sink := pa.BufferOutputStream())
        file.write(sink.getvalue())


def test_features_runs_and_records_in_each_store(root):
    other = fit(FEATURES, {**DATA, "c": list("wxyz")})
    for fitted in (other, FITTED):
        fitted.save(root / "features")
        save_run(root, network := TabularMLP(fitted).eval(), fitted)
    assert sf.FittedFeatures.load(root / "features").fingerprint == FITTED.fingerprint
    assert len((root / "features").iterdir()) == len((root / "model").iterdir()) == 3
    np.testing.assert_allclose(
        Predictor.load(root).predict(DATA), network(FITTED.encode(DATA)).sigmoid().detach(), 1e-6
    )
    for name in ("t-0.tfrecord", "t-1.tfrecord.gz"):
        write_table(DATA, root / "records" / name)
    for path in (root / "records", root / "rec*" / "t-*"):
        assert read_table(path)["c"].to_pylist() == DATA["c"] * 2
    with pytest.raises(sf.SparkfeatError, match="gone/features.json"):
        sf.FittedFeatures.load(root / "gone")


def test_partitioned_parquet_in_each_store(root):
    for key in "ab":
        put(root / "t" / f"c={key}" / "part.parquet", {"n": [1.0, 2.0]})
    put(root / "t" / "_hidden" / "part.parquet", {"n": [9.0]})
    assert_same_batch(joined(Loader(root / "t", FITTED)), FITTED.encode({"c": list("aabb"), "n": [1, 2, 1, 2]}))
    put(root / "t" / "_delta_log" / "0.parquet", {"n": [1.0]})
    with pytest.raises(sf.SparkfeatError, match="is a Delta table"):
        Loader(root / "t" / "c=a", FITTED)


@pytest.mark.slow
def test_executors_read_and_write_s3(spark, s3, bucket):
    root, df = sf.RemotePath(f"s3://{bucket}", s3), spark.createDataFrame(pa.table(DATA).to_pylist()).coalesce(1)
    put(root / "raw" / "a.parquet", DATA)
    write_tfrecord(df, root / "records")
    assert read_tfrecord(spark, root / "records").collect() == df.collect()
    for source in (df, root / "raw", root / "records"):
        write_dataset(FITTED, source, root / "data", overwrite=True)
        assert_same_batch(joined(Loader(root / "data")), FITTED.encode(DATA))
        assert len((root / "data").iterdir()) == 3


@pytest.mark.slow
def test_training_from_and_to_urls(url, tmp_path):
    job = Job(tmp_path).fitted()
    put(paths.locate(f"{url}/raw/a.parquet"), job.data)
    sf.FittedFeatures.load(job.output / "features").save(f"{url}/run/features")
    job.document |= {"data": {"train": f"{url}/raw"}, "output": f"{url}/run"}
    assert (
        main(["train", job.write(epochs=1)])
        == main(["train", job.write(epochs=3)])
        == main(["inspect", f"{url}/run"])
        == 0
    )
    low, high = Predictor.load(f"{url}/run".replace("s3a", "s3")).predict({"c": ["k0", "k1"], "n": [-2, 2]})
    assert low < 0.1 < 0.9 < high


def test_a_delta_table_in_s3(url, s3, bucket, tmp_path):
    log = Log(tmp_path / "table")
    columns = [field("c", "string"), field("n", "double"), field("l", "long")]
    log.commit(log.protocol("deletionVectors"), log.metadata(columns), log.add("a b.parquet", DATA))
    log.commit(log.remove("a b.parquet"), log.add("a b.parquet", deleted=[1]))
    fs.copy_files(str(log.folder), f"{bucket}/a b", destination_filesystem=s3)
    assert [batch["y"].tolist() for batch in Loader(url, FITTED)] == [[0, 1, 0]]
    assert sf.fit(FEATURES, url, version=0).fingerprint == FITTED.fingerprint
    with pytest.raises(sf.SparkfeatError, match="takes a store's keys from the environment"):
        Loader(sf.RemotePath(url, s3), FITTED)


@pytest.mark.parametrize("key", ["a#b", "a?b=c", "100% of it"])
def test_a_key_is_never_parsed_as_a_url(url, s3, bucket, tmp_path, key):
    log = Log(tmp_path / "table")
    file = log.add(f"{key}/{key}%20.parquet", DATA, deleted=[1])
    log.commit(log.protocol("deletionVectors"), log.metadata([field("n", "double")]), file)
    fs.copy_files(str(log.folder), f"{bucket}/{key}", destination_filesystem=s3)
    put(paths.locate(f"s3://{bucket}/raw/{key}%20/{key}.parquet"), DATA)
    fitted = fit([sf.Numeric("n", scale="none")], DATA)
    assert joined(Loader(f"s3://{bucket}/{key}", fitted))["x_num"].tolist() == [[1], [3], [4]]
    assert joined(Loader(f"s3://{bucket}/raw/{key}%20", fitted))["x_num"].tolist() == [[1], [2], [3], [4]]


def test_deltalake_signs_for_the_region_that_pyarrow_found(url, s3, bucket, endpoint, tmp_path, monkeypatch):
    from moto.s3.responses import S3Response

    log = Log(tmp_path / "table")
    log.commit(log.protocol(), log.metadata([field("n", "double")]), log.add("a.parquet", DATA))
    fs.copy_files(str(log.folder), f"{bucket}/a b", destination_filesystem=s3)
    # In place of Amazon's answer. The environment says us-east-1.
    found = fs.S3FileSystem(endpoint_override=endpoint, region="eu-west-1")
    monkeypatch.setattr(stores, "_connect", lambda *_: found)
    regions, set_up = set(), S3Response.setup_class

    def noting_the_region(response, request, *args, **named):
        regions.add(request.headers["Authorization"].split("/")[2])
        return set_up(response, request, *args, **named)

    monkeypatch.setattr(S3Response, "setup_class", noting_the_region)
    assert sf.fit([sf.Numeric("n")], url).data_version == 0
    assert regions == {"eu-west-1"}


def test_spark_is_never_given_a_url_that_may_be_another_place_to_it(spark, url, s3, bucket):
    write_whole(paths.locate(f"{url}/t.csv"), b"c,n\na,1\n")
    with pytest.raises(sf.SparkfeatError, match="Spark cannot use the filesystem"):
        read_input(spark, sf.RemotePath(f"{url}/t.csv", s3), FEATURES)
    with pytest.raises(sf.SparkfeatError, match="Python finds s3a://.*but Spark does not"):
        read_input(spark, f"{url}/t.csv", FEATURES)  # This Spark has no S3 connector.


@pytest.mark.parametrize(
    ("given", "for_python", "for_spark"),
    [
        ("dbfs:/a/b", "/dbfs/a/b", "dbfs:/a/b"),
        ("/dbfs/a/b", "/dbfs/a/b", "dbfs:/a/b"),
        ("dbfs:/Volumes/c/s/v", "/Volumes/c/s/v", "dbfs:/Volumes/c/s/v"),
        (Path("/Volumes/c/s/v"), "/Volumes/c/s/v", "dbfs:/Volumes/c/s/v"),
        ("/Workspace/a", "/Workspace/a", "file:///Workspace/a"),
        ("file:///tmp/a%20b", "/tmp/a b", "file:///tmp/a b"),
        ("s3://bucket/a/", "s3://bucket/a", "s3://bucket/a"),
    ],
)
def test_a_path_is_one_place_on_databricks(given, for_python, for_spark, monkeypatch):
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "15.4")
    monkeypatch.setattr(Path, "is_dir", lambda path: True)
    found = pickle.loads(pickle.dumps(paths.locate(given)))
    assert (str(found), paths.spark_url(found)) == (for_python, for_spark)


def test_elsewhere_dbfs_needs_its_mount_and_volumes_is_a_plain_folder(tmp_path, monkeypatch):
    assert paths.spark_url(paths.locate("/Volumes/disk")) == "file:///Volumes/disk"
    assert paths.spark_url(paths.locate("s3://bucket/a")) == "s3a://bucket/a"
    monkeypatch.setattr(paths, "DBFS", tmp_path / "dbfs")
    with pytest.raises(sf.SparkfeatError, match="this machine has no"):
        FITTED.save("dbfs:/features")


def test_a_mount_with_no_rename_and_no_sync(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    for name in ("replace", "rename", "fsync"):
        monkeypatch.setattr(os, name, unsupported)
    monkeypatch.setattr(paths, "VOLUMES", tmp_path)
    FITTED.save("dbfs:/Volumes/v/features")
    assert sf.FittedFeatures.load(tmp_path / "v" / "features").fingerprint == FITTED.fingerprint
