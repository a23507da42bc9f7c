"""Every feature kind gives the same batch by every route. A new kind adds a line to CASES."""

import datetime
from decimal import Decimal

import numpy as np
import pytest
import torch
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql.types import StructType

import sparkfeat as sf
from sparkfeat.features.base import from_spec, to_spec
from sparkfeat.petastorm import make_spark_converter, make_transform_spec
from sparkfeat.spark import FeatureEncoder, write_dataset
from sparkfeat.torch import FeatureEmbedding, Loader
from tests.helpers import assert_same_batch, in_order_of, joined

DAY = datetime.date(2013, 3, 10)  # New York's clocks went forward in this night.
NOON, HOUR = datetime.datetime(2013, 3, 10, 12), datetime.timedelta(hours=1)
PARTS = [*sf.features.timestamp.CALENDAR, *sf.features.timestamp.CYCLES]
COLUMNS = {
    "row": ("long", [0, 1, 2, 3, 4, 5]),
    "a.b": ("string", ["a", "a", "b", None, "", "null"]),
    "a_b": ("string", ["b", "c", "c", "c", None, "вес"]),
    "user id": ("long", [7, 7, None, -1, 2**40, 0]),
    "class": ("boolean", [True, False, None, True, True, False]),
    "_c0": ("date", [DAY, None, DAY, datetime.date(9999, 12, 31), datetime.date(1970, 1, 1), DAY]),
    "type": ("decimal(6,2)", [Decimal("1.50"), Decimal("2"), None, Decimal("1.50"), Decimal("-0.01"), Decimal(0)]),
    "вес": ("double", [1.0, 3.0, float("nan"), None, float("inf"), -20.5]),
    "back`tick": ("array<float>", [[1.0, 2.0], [3.0, None], None, [0.5, 0.0], [1.0, 2.0], [9.0, 9.0]]),
    "vector": (
        None,
        [
            Vectors.dense(1, 2, 3),
            Vectors.sparse(3, {1: 4.0}),
            Vectors.sparse(3, {}),
            None,
            None,
            Vectors.dense(0, 0, 5),
        ],
    ),
    "target": ("int", [0, 1, 1, 0, 0, 1]),
    "instant": ("timestamp", [NOON.replace(tzinfo=datetime.UTC) + n * HOUR for n in range(-7, -2)] + [None]),
    "clock": ("timestamp_ntz", [None] + [NOON + n * HOUR for n in range(-11, -6)]),
    "iso": ("string", ["2013-03-10T06:59:00Z", "2013-03-10 02:30", "2013-03-10", None, "2040-07-01T12:00+02:00", None]),
    "my tags": ("array<string>", [["a", "b", "c"], ["a"], [], None, ["z", None], ["b", "b", "a", "a"]]),
    "items": ("array<long>", [[7, 8, 9], [2**40], [], None, [None, 7], [0, 0, 7, -1]]),
    "series": ("array<double>", [[1.0, 2.0, 3.0, 4.0], [None, 5.0], [], None, [0.5, float("nan")], [1.0] * 8]),
    "steps": ("array<array<float>>", [[[1.0, 2.0], [3.0, 4.0]], [[5.0, None]], [], None, [None], [[0.0, 0.0]] * 3]),
    "marks": ("array<string>", [["x", "y", "z"], ["y"], [], None, ["z", "z"], ["x"]]),
}
CASES = {
    "categorical": [
        sf.Categorical("a.b", vocabulary="shared"),
        sf.Categorical("a_b", vocabulary="shared"),
        sf.Categorical("a.b", name="hashed", max_size=0, oov_buckets=50),
        sf.Categorical("user id", min_count=2, oov_buckets=3),
        *map(sf.Categorical, ["class", "_c0", "type"]),
        sf.Label("target", task="multiclass"),
    ],
    "numeric": [
        *(sf.Numeric("вес", name=scale, scale=scale) for scale in sf.features.numeric.SCALES),
        sf.Numeric("вес", log=True, clip=(-5, None), fill="median", missing_flag=True),
        *map(sf.Numeric, ["user id", "class", "type", "back`tick", "vector"]),
        sf.Label("target", task="regression"),
    ],
    "derived": [
        *(sf.Timestamp(c, parts=PARTS, timezone="America/New_York") for c in ["_c0", "instant", "clock", "iso"]),
        sf.Bucketized("вес", bins=3),
        sf.Bucketized("type", bins=[0, 1.5]),
        sf.Cross(["a.b", "user id", "class", "_c0", "instant"], buckets=1000),
        sf.Label("target", task="binary"),
    ],
    "sequences": [
        sf.Categorical("a.b", vocabulary="shared"),
        sf.Sequence(sf.Categorical("my tags", vocabulary="shared"), max_length=3),
        sf.Sequence(sf.Categorical("items"), max_length=5),
        sf.Sequence(sf.Numeric("series"), max_length=3, truncate="end"),
        sf.Sequence(sf.Numeric("series", missing_flag=True), name="pairs", max_length=2, width=2),
        sf.Sequence(sf.Label("marks", task="multiclass"), max_length=2),
    ],
    "unbounded": [
        sf.Sequence(sf.Categorical("my tags")),
        sf.Sequence(sf.Numeric("steps"), width=2),
        sf.Sequence(sf.Numeric("steps"), name="flat"),
        sf.Sequence(sf.Numeric("vector")),
        sf.Label("target", task="binary"),
    ],
}
DATA = {name: values for name, (_, values) in COLUMNS.items()}
ROWS = [dict(zip(DATA, values, strict=True)) for values in zip(*DATA.values(), strict=True)]


@pytest.fixture(scope="module")
def df(spark):
    schema = StructType()
    for name, (type_, _) in COLUMNS.items():
        schema.add(name, spark.createDataFrame([], f"c {type_}").schema[0].dataType if type_ else VectorUDT())
    return spark.createDataFrame(list(zip(*DATA.values(), strict=True)), schema)


@pytest.fixture(scope="module")
def converter(df):
    converter = make_spark_converter(df, dtype="float64")
    yield converter
    converter.delete()


@pytest.fixture(scope="module")
def raw(df, tmp_path_factory):
    path = tmp_path_factory.mktemp("contract") / "raw"
    df.write.parquet(str(path))
    return path


@pytest.fixture(scope="module", params=CASES)
def model(request, df):
    return FeatureEncoder(CASES[request.param]).fit(df)


@pytest.fixture
def expected(model):
    return model.fitted.encode(DATA)


def test_every_exported_kind_is_covered():
    covered = {type(feature).__name__ for features in CASES.values() for feature in features}
    assert covered == set(sf.features.__all__)


def test_a_feature_survives_its_configuration_form(model):
    assert [from_spec(to_spec(feature)) for feature in model.fitted.features] == model.fitted.features


def test_a_row_alone_encodes_as_in_a_batch(model, expected):
    assert_same_batch(joined(model.fitted.encode([row]) for row in ROWS), expected)


def test_a_reloaded_copy(model, expected, tmp_path):
    model.fitted.save(tmp_path)
    loaded = sf.FittedFeatures.load(tmp_path)
    assert loaded.fingerprint == model.fitted.fingerprint
    assert_same_batch(loaded.encode(DATA), expected)


def test_spark(model, df):
    rows = [row.encoded.asDict() for row in model.transform(df).orderBy("row").select("encoded").collect()]
    alone = [model.fitted.encode([row]) for row in ROWS]  # A DataFrame has no batch whose longest row to pad to.
    assert rows == [{key: values[0].tolist() for key, values in batch.items()} for batch in alone]


def test_petastorm(model, expected, converter):
    if model.fitted.features == CASES["unbounded"]:
        with pytest.raises(sf.SparkfeatError, match="'my tags' needs a max_length"):
            make_transform_spec(model.fitted)
        return
    spec = make_transform_spec(model.fitted, keep=["row"])
    with converter.make_torch_dataloader(batch_size=4, transform_spec=spec, num_epochs=1) as batches:
        assert_same_batch(in_order_of(joined(batches), "row"), expected)


def test_the_loader_on_raw_parquet(model, expected, raw):
    batches = Loader(raw, model.fitted, batch_size=4, shuffle=True, keep=["row"])
    assert_same_batch(in_order_of(joined(batches), "row"), expected)


@pytest.mark.parametrize("source", ["df", "raw"])
def test_the_loader_on_a_dataset(model, expected, source, request, tmp_path):
    write_dataset(model, request.getfixturevalue(source), tmp_path, keep=["row"])
    batches = Loader(tmp_path, batch_size=4, shuffle=True, keep=["row"])
    assert_same_batch(in_order_of(joined(batches), "row"), expected)


@pytest.mark.parametrize("numeric", [None, "linear", "piecewise", "periodic"])
def test_the_embedding_takes_the_batch(model, expected, numeric):
    embed = FeatureEmbedding(model.fitted, numeric=numeric)
    output = embed(expected)
    assert (output.shape, output.dtype) == ((len(DATA["row"]), embed.output_dim), torch.float32)
    assert np.isfinite(output.detach().numpy()).all()
