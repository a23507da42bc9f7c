"""Every function that takes data takes the same tables and paths, with the same reading options."""

import pickle
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pytest
import torch
from deltalake import write_deltalake
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.sources.base import random_rows
from sparkfeat.tfrecord import write_table
from sparkfeat.torch import Loader, Predictor, TabularMLP
from tests.helpers import write_parquet

ROWS = {"shop": ["a", "b", "a", "c"], "price": [0.5, 1.5, 2.5, 1.5], "sold": [0, 1, 0, 1]}
FEATURES = [sf.Categorical("shop"), sf.Numeric("price"), sf.Label("sold", task="binary")]
X_CAT = [[3], [4], [3], [5]]
X_NUM = np.array([[-1], [0], [1], [0]]) / np.sqrt(2 / 3)


def written(write, name):
    def make(folder):
        write(pd.DataFrame(ROWS), folder / name)
        return folder / name

    return make


def once(make):
    """Each function gets the same path."""
    return lambda folder: (lambda path: lambda: path)(make(folder))


def held(make):
    return lambda folder: make


def as_dataset(folder):
    path = write_parquet(folder / "t.parquet", ROWS)
    return lambda: ds.dataset(path)


def german(frame, path):
    frame.to_csv(path, index=False, header=False, sep="!", decimal=",")


DATA = {
    "dict": (held(lambda: ROWS), {}),
    "dicts": (held(lambda: pa.table(ROWS).to_pylist()), {}),
    "pandas": (held(lambda: pd.DataFrame(ROWS)), {}),
    "polars": (held(lambda: pl.DataFrame(ROWS)), {}),
    "lazy": (held(lambda: pl.LazyFrame(ROWS)), {}),
    "arrow": (held(lambda: pa.table(ROWS)), {}),
    "reader": (held(lambda: pa.table(ROWS).to_reader(max_chunksize=3)), {}),
    "dataset": (as_dataset, {}),
    "parquet": (once(written(pd.DataFrame.to_parquet, "t.parquet")), {}),
    "csv": (once(written(lambda frame, path: frame.to_csv(path, index=False), "t.csv")), {}),
    "json": (once(written(lambda frame, path: frame.to_json(path, orient="records", lines=True), "t.jsonl")), {}),
    "delta": (once(written(lambda frame, path: write_deltalake(path, pa.table(ROWS)), "t")), {"version": 0}),
    "tfrecord": (once(written(lambda frame, path: write_table(pa.table(ROWS), path), "t")), {}),
    "options": (once(written(german, "t.json")), {"format": "csv", "sep": "!", "decimal": ",", "columns": list(ROWS)}),
}


@pytest.fixture(scope="module")
def predictor():
    fitted = sf.fit(FEATURES, ROWS)
    torch.manual_seed(0)
    return Predictor(TabularMLP(fitted), fitted)


@pytest.mark.parametrize("kind", DATA)
def test_every_function_takes_it(kind, predictor, tmp_path):
    make, options = DATA[kind]
    data = make(tmp_path)
    fitted = predictor.fitted

    inferred = sf.infer_features(data(), label="sold", **options)
    assert {one.name: one.kind for one in inferred} == {one.name: one.kind for one in FEATURES}
    (loaded,) = Loader(data(), fitted, **options)
    own_fit = sf.fit(FEATURES, data(), **options)
    for batch in [loaded, fitted.encode(data(), **options), own_fit.encode(ROWS)]:
        assert (batch["x_cat"].tolist(), batch["y"].tolist()) == (X_CAT, ROWS["sold"])
        np.testing.assert_allclose(batch["x_num"], X_NUM, rtol=1e-6)
    np.testing.assert_allclose(predictor.predict(data(), **options), predictor.predict(ROWS), rtol=1e-6)
    np.testing.assert_allclose(predictor.probabilities(data(), **options)[:, 1], predictor.predict(ROWS), rtol=1e-6)
    np.testing.assert_allclose(predictor.importance(data(), **options), predictor.importance(ROWS), atol=1e-6)
    assert sf.update(fitted, data(), **options).cardinalities == {"shop": 6}
    assert sf.compare(fitted, data(), **options).drifted == []


def functions(predictor):
    fitted = predictor.fitted
    return [
        lambda data, **options: sf.infer_features(data, label="sold", **options),
        lambda data, **options: sf.fit(FEATURES, data, **options),
        lambda data, **options: list(Loader(data, fitted, **options)),
        fitted.encode,
        predictor.predict,
        predictor.importance,
    ]


def test_every_function_refuses_a_bad_row_unless_told_to_skip_it(predictor, tmp_path):
    (path := tmp_path / "t.csv").write_text(pd.DataFrame(ROWS).to_csv(index=False) + "a,1.5,1,extra\n")
    for function in functions(predictor):
        with pytest.raises(sf.SparkfeatError, match=r"t\.csv.*extra.*bad_rows"):
            function(path)
        with pytest.warns(sf.SparkfeatWarning, match="Skipped 1 bad row"):
            function(path, bad_rows="skip")


def test_every_function_refuses_a_misspelt_option(predictor, tmp_path):
    pd.DataFrame(ROWS).to_csv(tmp_path / "t.csv", index=False)
    for function in functions(predictor):
        for data in [ROWS, tmp_path / "t.csv", write_parquet(tmp_path / "t.parquet", ROWS)]:
            with pytest.raises(sf.SparkfeatError, match="'bad_row'"):
                function(data, bad_row="skip")


def test_files_with_no_rows_have_no_predictions(predictor, tmp_path):
    (tmp_path / "t.csv").write_text("shop,price\n")
    for path in [tmp_path / "t.csv", write_parquet(tmp_path / "t.parquet", pa.table(ROWS).slice(0, 0))]:
        assert predictor.predict(path).shape == (0,)
        assert predictor.fitted.encode(path)["x_cat"].shape == (0, 1)


def test_a_loader_mixes_a_sorted_csv_and_keeps_its_rows_when_the_file_goes(tmp_path):
    rows = 200_000
    (path := tmp_path / "t.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(rows)))
    fitted = sf.fit([sf.Numeric("n")], {"n": [0, rows]})
    loader = Loader(path, fitted, shuffle=True, keep=["n"], batch_size=10_000)
    path.unlink()
    for copy in [loader, pickle.loads(pickle.dumps(loader._source.source)).batches(["n"])]:
        batches = [np.asarray(batch["n"]) for batch in copy]
        assert np.array_equal(np.sort(np.concatenate(batches)), np.arange(rows))
    assert np.ptp(next(iter(loader))["n"].numpy()) > 0.9 * rows


def test_a_state_is_refused_once_the_csv_has_other_rows(tmp_path):
    (path := tmp_path / "t.csv").write_text("n\n1\n2\n3\n")
    fitted = sf.fit([sf.Numeric("n")], path)
    loader = Loader(path, fitted, batch_size=2, keep=["n"])
    next(iter(loader))
    again = Loader(path, fitted, batch_size=2, keep=["n"])
    again.load_state_dict(loader.state_dict())
    assert [batch["n"].tolist() for batch in again] == [[3]]
    path.write_text("n\n1\n2\n4\n")
    with pytest.raises(sf.SparkfeatError, match="repeat or skip rows"):
        Loader(path, fitted, batch_size=2, keep=["n"]).load_state_dict(loader.state_dict())


@given(st.integers(0, 60), st.integers(1, 20), st.integers(1, 20))
def test_a_sample_is_in_order_and_does_not_depend_on_the_batches(rows, batch_rows, most):
    table = pa.table({"n": np.arange(rows)})

    def sample(batches):
        return [n for batch in random_rows(batches, most, seed=1) for n in batch["n"].to_pylist()]

    found = sample(table.to_batches(batch_rows))
    assert found == sorted(set(found)) == sample(table.to_batches())
    assert len(found) == min(rows, most)


def test_every_row_is_as_likely_to_be_sampled():
    batches = pa.table({"n": np.arange(20)}).to_batches(3)
    samples = (random_rows(batches, 4, seed) for seed in range(500))
    counts = Counter(n for sample in samples for batch in sample for n in batch["n"].to_pylist())
    assert all(65 < counts[n] < 135 for n in range(20))  # 100 are expected, with a deviation of 9.


def test_a_sample_of_wide_rows_stays_within_its_bytes():
    batches = pa.table({"n": np.arange(1000)}).to_batches(100)
    assert sum(batch.num_rows for batch in random_rows(batches, 500, seed=0, most_bytes=80)) == 10


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_with_no_suffix_is_told_from_csv(encoding, predictor, tmp_path):
    (path := tmp_path / "rows").write_text("\n" + pd.DataFrame(ROWS).to_json(orient="records"), encoding)
    assert predictor.fitted.encode(path)["x_cat"].tolist() == X_CAT


def test_thousands_that_pyarrow_read_as_fractions_are_refused_and_the_files_own_fractions_are_not(tmp_path):
    (path := tmp_path / "t.csv").write_text("price;sold\n" + "1.234;0\n2.500;1\n17;0\n" * 10)
    fitted = sf.fit([sf.Numeric("price", scale="none"), sf.Label("sold", task="binary")], path, decimal=",")
    predictor = Predictor(TabularMLP(fitted), fitted)
    misread = pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(delimiter=";"))
    for function in [fitted.encode, predictor.predict, predictor.importance, lambda rows: Loader(rows, fitted)]:
        with pytest.raises(sf.SparkfeatError, match="'price'.* the text '1.234' misread"):
            function(misread)

    path.write_text("price;sold\n1,234;0\n2,5;1\n")
    np.testing.assert_allclose(fitted.encode(path)["x_num"], [[1.234], [2.5]], rtol=1e-6)
    assert len(predictor.predict(path)) == 2
    assert list(predictor.importance(path).index) == ["price"]
