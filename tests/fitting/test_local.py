"""`sf.fit`, `sf.update` and `sf.compare`. The contract suite holds their results against Spark's."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from sklearn.preprocessing import StandardScaler

import sparkfeat as sf
from sparkfeat import local
from sparkfeat.tfrecord import write_table
from sparkfeat.torch import Loader
from tests.helpers import assert_same_batch, joined, run_python, write_parquet

RANDOM = np.random.default_rng(0)
ROWS = 40_000  # Enough for more than one thread.
TABLE = pa.table(
    {
        "shop": [f"s{number}" for number in RANDOM.zipf(1.5, ROWS)],
        "price": RANDOM.integers(0, 999, ROWS) / 4,
        "sold": RANDOM.integers(0, 2, ROWS),
    }
)
FEATURES = [sf.Categorical("shop"), sf.Numeric("price"), sf.Label("sold", task="binary")]
IN_MEMORY = {
    "arrow": lambda: TABLE,
    "chunks": lambda: pa.Table.from_batches(TABLE.to_batches(7_000)),
    "batch": lambda: TABLE.to_batches()[0],
    "pandas": TABLE.to_pandas,
    "categories": lambda: TABLE.to_pandas().astype({"shop": "category"}),
    "polars": lambda: pl.from_arrow(TABLE),
    "polars categories": lambda: pl.from_arrow(TABLE).with_columns(pl.col("shop").cast(pl.Categorical)),
    "lazy": lambda: pl.from_arrow(TABLE).lazy(),
    "dict": TABLE.to_pydict,
}


@pytest.fixture(scope="module")
def fitted():
    return sf.fit(FEATURES, TABLE)


def test_ids_go_by_count_and_numbers_scale_as_in_scikit_learn(fitted):
    counts = TABLE["shop"].to_pandas().value_counts()
    commonest_first = sorted(counts.index, key=lambda shop: (-counts[shop], shop))
    assert fitted.decode("shop", range(3, 3 + len(counts))).tolist() == commonest_first
    scaled = StandardScaler().fit_transform(TABLE.select(["price"]).to_pandas()) * np.sqrt((ROWS - 1) / ROWS)
    np.testing.assert_allclose(fitted.encode(TABLE)["x_num"], scaled, atol=1e-6)


@pytest.mark.parametrize("form", IN_MEMORY)
def test_every_table_in_memory_fits_encodes_and_loads_alike(fitted, form):
    data = IN_MEMORY[form]()
    assert sf.fit(FEATURES, data).fingerprint == fitted.fingerprint
    assert_same_batch(fitted.encode(data), fitted.encode(TABLE))
    assert_same_batch(joined(Loader(data, fitted, batch_size=9_000)), fitted.encode(TABLE))


@pytest.mark.parametrize("form", ["parquet", "pattern", "csv", "json", "tfrecord", "dataset", "scan", "reader"])
def test_files_and_streams_fit_alike(fitted, form, tmp_path):
    for number, part in enumerate(TABLE.to_batches(15_000)):
        write_parquet(tmp_path / "parquet" / f"{number}.parquet", pa.table(part), row_group_size=4_000)
    writers = {
        "csv": lambda path: TABLE.to_pandas().to_csv(path, index=False, sep=";", decimal=","),
        "json": lambda path: TABLE.to_pandas().to_json(path, orient="records", lines=True),
        "tfrecord": lambda path: write_table(TABLE, path),
    }
    others = {
        "parquet": lambda: str(tmp_path / "parquet"),
        "pattern": lambda: tmp_path / "parquet" / "*.parquet",
        "dataset": lambda: ds.dataset(tmp_path / "parquet"),
        "scan": lambda: pl.scan_parquet(tmp_path / "parquet" / "*.parquet"),
        "reader": TABLE.to_reader,
    }
    if form in writers:
        writers[form](data := tmp_path / f"table.{form}")
    else:
        data = others[form]()
    assert sf.fit(FEATURES, data).fingerprint == fitted.fingerprint


def test_counts_that_outgrow_memory_go_through_a_file(fitted, monkeypatch):
    monkeypatch.setattr(local, "_MEMORY_BYTES", 100)
    assert sf.fit(FEATURES, TABLE)._to_files() == fitted._to_files()


def test_no_framework_is_needed(fitted, tmp_path):
    code = """
        import sparkfeat as sf
        features = [sf.Categorical("shop"), sf.Numeric("price"), sf.Label("sold", task="binary")]
        print(sf.fit(features, sys.argv[1]).fingerprint)
    """
    path = write_parquet(tmp_path / "a.parquet", TABLE)
    assert run_python(code, path, without=["pyspark", "torch", "polars", "jinja2", "msgspec"]) == fitted.fingerprint


def test_an_update_reads_text_as_the_fit_did_and_keeps_every_id(tmp_path):
    (tmp_path / "old.csv").write_text("shop,price,sold\nb,1,0\n?,2,1\n")
    (tmp_path / "new.csv").write_text("shop\na\n?\na\nb\n")
    before = sf.fit(FEATURES, tmp_path / "old.csv", null_values=["?"])
    after = sf.update(before, tmp_path / "new.csv")
    assert after.decode("shop", [3, 4]).tolist() == ["b", "a"]
    assert (after.cardinalities, after._lineage.ancestors) == ({"shop": 5}, (before.fingerprint,))


def test_a_comparison_finds_the_column_that_moved(fitted):
    moved = TABLE.to_pandas().drop(columns="sold").assign(price=lambda rows: rows.price + 100)
    assert sf.compare(fitted, moved).drifted == ["price"]


@pytest.mark.parametrize("dtype", [None, "category"])
def test_keys_that_pandas_reads_with_their_spaces_meet_those_of_the_fit(tmp_path, dtype):
    (path := tmp_path / "adult.csv").write_text("age,work\n1, Private\n2, ?\n3, State\n4, Private\n5, \n")
    features = [sf.Categorical("work"), sf.Cross(["work", "age"], buckets=1000)]
    fitted = sf.fit(features, path, null_values=["?"])
    clean = {"age": [1, 2, 3, 4, 5], "work": ["Private", None, "State", "Private", None]}
    served = pd.read_csv(path, dtype={"work": dtype or object})
    assert fitted.encode(served)["x_cat"][:, 0].tolist() == [3, 1, 4, 3, 1]
    assert_same_batch(fitted.encode(served), sf.fit(features, clean).encode(clean))
    assert sf.update(fitted, served).fingerprint == fitted.fingerprint


def test_mixed_python_values_fit_as_their_keys():
    fitted = sf.fit([sf.Categorical("id"), sf.Numeric("n")], {"id": [7, "7", 7.0, "x"], "n": [1, 2.0, 3, None]})
    batch = fitted.encode({"id": [7, "x"], "n": [3, None]})
    assert (batch["x_cat"].tolist(), batch["x_num"].tolist()) == ([[3], [4]], [[1.0], [0.0]])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TABLE.slice(0, 0), {}, "no rows to fit on"),
        (TABLE.rename_columns(["shops", "price", "sold"]), {}, "'shop' is not in the data. Did you mean 'shops'"),
        (pl.from_arrow(TABLE).lazy().drop("price"), {}, "'price' is not in the data"),
        (TABLE.set_column(1, "price", TABLE["shop"]), {}, "'price'.*string"),
        (TABLE.set_column(0, "shop", TABLE["price"]), {}, "'shop' is read as categories, but holds"),
        (TABLE, {"sep": ";"}, "'sep' is for files"),
        (np.zeros((2, 3)), {}, "must be an Arrow table"),
        ("nowhere.parquet", {}, "nothing at .*nowhere.parquet"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        sf.fit(FEATURES, data, **options)


def test_a_spark_dataframe_is_sent_to_the_spark_stage(spark):
    with pytest.raises(sf.SparkfeatError, match="sparkfeat.spark.FeatureEncoder"):
        sf.fit([sf.Categorical("id")], spark.range(1))


def test_a_damaged_file_is_named(tmp_path):
    write_parquet(tmp_path / "a.parquet", TABLE)
    path = write_parquet(tmp_path / "b.parquet", TABLE)
    start = pq.read_metadata(path).row_group(0).column(0).data_page_offset
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(64) + content[start + 64 :])
    with pytest.raises(sf.SparkfeatError, match="Cannot read .*b.parquet"):
        sf.fit(FEATURES, tmp_path)


def test_a_loader_resumes_on_an_equal_table_and_on_no_other(fitted):
    options = {"batch_size": 9_000, "shuffle": True}
    loader = Loader(TABLE.to_pandas(), fitted, **options)
    batches = iter(loader)
    assert len(list(itertools.islice(batches, 2))) == 2
    state = loader.state_dict()
    resumed = Loader(TABLE.to_pandas(), fitted, **options)
    resumed.load_state_dict(state)
    assert_same_batch(joined(resumed), joined(batches))
    with pytest.raises(sf.SparkfeatError, match="would repeat or skip rows"):
        Loader(TABLE.to_pandas()[::-1], fitted, **options).load_state_dict(state)


def test_folders_that_spell_one_number_stay_two_values(tmp_path):
    for code in ("007", "7"):
        write_parquet(tmp_path / f"code={code}" / "a.parquet", {"n": [1]})
    assert sf.fit([sf.Categorical("code")], tmp_path).decode("code", [3, 4]).tolist() == ["007", "7"]
