"""Every feature kind gives the same batch by every route."""

import shutil

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import sparkfeat as sf
from sparkfeat.features.specs import from_spec, to_spec
from sparkfeat.petastorm import make_spark_converter, make_transform_spec
from sparkfeat.spark import FeatureEncoder, write_dataset
from sparkfeat.torch import FeatureEmbedding, Loader
from tests.cases import CASES, DATA, ROWS, dataframe
from tests.helpers import assert_same_batch, in_order_of, joined
from tests.onnx.feeding import assert_close_batch, graph_encoder
from tests.sources.delta_log import Log


@pytest.fixture(scope="module")
def df(spark):
    return dataframe(spark)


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


def test_the_onnx_graph(model):
    fitted = model.fitted._inputs
    fitted = fitted.select([feature.name for feature in fitted.features if not isinstance(feature, sf.Text)])
    if (
        "flat" in fitted.layout.input_sequences
    ):  # A null step of its column is one value or two, by the feature's width.
        parts = [fitted.select([feature.name]) for feature in fitted.features]
    else:
        parts = [fitted]
    for part in parts:
        encode = graph_encoder(part)
        for rows in [DATA, *([row] for row in ROWS)]:
            assert_close_batch(encode(rows), part.encode(rows))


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
    for features in (model.fitted.features[1::2], model.fitted.features[::2]):
        chosen = model.fitted.select([feature.name for feature in features])
        assert_same_batch(in_order_of(joined(Loader(tmp_path, chosen, keep=["row"])), "row"), chosen.encode(DATA))


@pytest.mark.parametrize("numeric", [None, "linear", "piecewise", "fine", "periodic"])
def test_the_embedding_takes_the_batch(model, expected, numeric):
    embed = FeatureEmbedding(model.fitted, numeric=numeric)
    output = embed(expected)
    assert (output.shape, output.dtype) == ((len(DATA["row"]), embed.output_dim), torch.float32)
    assert np.isfinite(output.detach().numpy()).all()


def test_each_feature_alone_gives_its_part_of_the_batch_and_of_the_embedding(model, expected):
    embed = FeatureEmbedding(model.fitted, numeric="piecewise")
    parts, covered = embed.by_name(expected), []
    assert torch.equal(torch.cat(list(parts.values()), dim=1), embed(expected))
    for feature in model.fitted._inputs.features:
        alone, tower = model.fitted.select([feature.name]), embed.select([feature.name])
        roots = {column if column in DATA else column.partition(".")[0] for column in feature.columns}
        own_batch = alone.encode({column: DATA[column] for column in roots})
        rebuilt = FeatureEmbedding(alone, **tower._options)
        rebuilt.load_state_dict(tower.state_dict())
        for found in (tower.by_name(expected), tower.by_name(own_batch), rebuilt.by_name(own_batch)):
            torch.testing.assert_close(found, {name: parts[name] for name in found})
        covered += found
    assert sorted(covered) == sorted(parts)


def test_comparing_and_updating_with_the_fitted_data_changes_nothing(model, df):
    assert max(one.psi for one in model.compare(df).features) == pytest.approx(0)
    assert model.update(df).fitted.fingerprint == model.fitted.fingerprint


def test_fit_parquet(spark, model, raw):
    assert FeatureEncoder(model.fitted.features).fit_parquet(spark, raw).fitted._to_files() == model.fitted._to_files()


def test_a_delta_table(model, expected, raw, df, tmp_path):
    log = Log(shutil.copytree(raw, tmp_path / "table"))
    fields = [field.jsonValue() for field in df.schema]
    fields = [field | {"type": field["type"]["sqlType"]} if field["name"] == "vector" else field for field in fields]
    files = [log.add(file.name) for file in raw.glob("*.parquet")]
    log.commit(log.protocol("timestampNtz"), log.metadata(fields), *files)
    assert sf.fit(model.fitted.features, log.folder).fingerprint == model.fitted.fingerprint
    batches = Loader(log.folder, model.fitted, batch_size=4, shuffle=True, keep=["row"])
    assert_same_batch(in_order_of(joined(batches), "row"), expected)


def test_a_local_fit_of_the_files_stores_what_spark_does(model, raw):
    assert sf.fit(model.fitted.features, raw)._to_files() == model.fitted._to_files()


@pytest.mark.parametrize("form", ["columns", "rows", "arrow", "pandas", "polars"])
def test_a_local_fit_and_the_loader_on_a_table_in_memory(model, expected, form, raw):
    arrow = pq.read_table(raw).sort_by("row")
    instants = arrow["instant"].cast(pa.timestamp("us", "UTC"))  # pyarrow reads Spark's INT96 without its zone.
    arrow = arrow.set_column(arrow.column_names.index("instant"), "instant", instants)
    device = pa.struct(
        field.with_type(instants.type) if field.name == "since" else field for field in arrow["device"].type
    )
    arrow = arrow.set_column(arrow.column_names.index("device"), "device", arrow["device"].cast(device))
    tables = {
        "columns": lambda: DATA,
        "rows": lambda: ROWS,
        "arrow": lambda: arrow,
        "pandas": lambda: arrow.to_pandas(types_mapper=pd.ArrowDtype),
        "polars": lambda: pl.from_arrow(arrow),
    }
    data = tables[form]()
    assert sf.fit(model.fitted.features, data).fingerprint == model.fitted.fingerprint
    assert sf.update(model.fitted, data).fingerprint == model.fitted.fingerprint
    assert max(drift.psi for drift in sf.compare(model.fitted, data).features) == pytest.approx(0)
    batches = Loader(data, model.fitted, batch_size=4, shuffle=True, keep=["row"])
    assert_same_batch(in_order_of(joined(batches), "row"), expected)


@pytest.mark.parametrize(("zone", "literal"), [(None, "TIMESTAMP_NTZ '{}'"), ("UTC", "TIMESTAMP '{}Z'")])
def test_times_of_pandas_get_the_fingerprint_of_sparks_matching_type(spark, zone, literal):
    moment = "2024-07-01 16:00:00"
    features = [sf.Timestamp("at", parts=["hour"])]
    by_spark = FeatureEncoder(features).fit(spark.sql(f"SELECT {literal.format(moment)} AS at")).fitted
    rows = pd.DataFrame({"at": pd.to_datetime([moment]).tz_localize(zone)})
    assert sf.fit(features, rows).fingerprint == by_spark.fingerprint


def test_mapped_vocabularies(model, raw, expected, tmp_path):
    mapped = sf.fit(model.fitted.features, raw, storage_dir=tmp_path)
    assert mapped.fingerprint == model.fitted.fingerprint
    assert_same_batch(mapped.encode(DATA), expected)
