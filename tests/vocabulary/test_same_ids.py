"""A mapped vocabulary is the one that the fit in memory gives."""

import warnings

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.columns.keys import KEY_TYPE, murmur3
from sparkfeat.fitted.describe import as_text
from sparkfeat.fitting import external_sort
from sparkfeat.statistics import keys
from sparkfeat.torch import FeatureEmbedding
from sparkfeat.vocabulary import writer
from tests.helpers import compare, fit, update
from tests.onnx.feeding import graph_encoder

pytestmark = pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")

SPELLINGS = ["", "NA", "7", "007", "7.0", "7.00", "True", "true", "1e3", "München", "MÃ¼nchen", "2024-07-01 00:00:00"]
VALUES = st.none() | st.sampled_from(SPELLINGS) | st.text("ab\0ÿ", max_size=3)
TABLES = st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=60).map(
    lambda rows: pa.table(list(zip(*rows, strict=True)), schema=pa.schema({"a": pa.string(), "b": pa.string()}))
)
OPTIONS = st.fixed_dictionaries(
    {"min_count": st.integers(1, 2), "max_size": st.none() | st.integers(1, 20), "oov_buckets": st.integers(1, 3)}
)


@pytest.fixture(autouse=True)
def _many_ranges(monkeypatch):
    monkeypatch.setattr(external_sort, "RANGE_BYTES", 100)
    monkeypatch.setattr(writer, "_RANGE_KEYS", 4)


def assert_same_fit(mapped, held):
    assert mapped._mapped_files
    assert as_text(mapped.fits, mapped.fingerprint) == as_text(held.fits, held.fingerprint)
    assert (mapped.fingerprint, mapped._lineage.ancestors) == (held.fingerprint, held._lineage.ancestors)
    for name, cardinality in held.cardinalities.items():
        assert mapped.decode(name, range(cardinality)).tolist() == held.decode(name, range(cardinality)).tolist()
        assert mapped.counts(name).tolist() == held.counts(name).tolist()
    for values in ([*SPELLINGS, None, "a", "ab", "new"], list(range(20)), [7], ["7.000"], [True]):
        rows = {"a": values, "b": values}
        assert ids_or_refusal(mapped, rows) == ids_or_refusal(held, rows)


def ids_or_refusal(fitted, rows):
    try:
        return fitted.encode(rows)["x_cat"].tolist()
    except sf.SparkfeatError as error:
        return str(error)


@settings(max_examples=25)
@given(st.lists(TABLES, min_size=1, max_size=3), OPTIONS, st.integers(1, 3), st.sampled_from([None, ["b"]]))
def test_a_fit_and_its_updates(tmp_path_factory, days, options, partitions, only):
    features = [sf.Categorical(name, vocabulary="shared", **options) for name in "ab"]
    mapped, held = fit(features, days[0], partitions, tmp_path_factory.mktemp("storage")), fit(features, days[0])
    assert_same_fit(mapped, held)
    for day in days[1:]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", sf.SparkfeatWarning)
            mapped, held = update(mapped, day, partitions, only), update(held, day, only=only)
        assert len({str(warning.message) for warning in caught}) == len(caught) / 2
        assert_same_fit(mapped, held)
    assert compare(mapped, days[0]).to_json() == compare(held, days[0]).to_json()


def test_ids_go_by_count_and_then_by_bytes(tmp_path):
    fitted = sf.fit([sf.Categorical("c")], {"c": ["é", "b", "z", "z", "B", None]}, storage_dir=tmp_path)
    assert fitted.decode("c", [3, 4, 5, 6]).tolist() == ["z", "B", "b", "é"]
    assert [path.name for path in tmp_path.iterdir()] == [file.path.name for file in fitted._mapped_files]


@pytest.mark.slow
def test_keys_with_one_hash_and_keys_longer_than_a_block(tmp_path, monkeypatch):
    monkeypatch.setattr(external_sort, "RANGE_BYTES", 1 << 20)
    monkeypatch.setattr(writer, "_RANGE_KEYS", 1 << 16)
    keys = [f"user{number}" for number in range(300_000)] + ["x" * 200_000]
    assert len(np.unique(murmur3(pa.array(keys, KEY_TYPE)))) < len(keys)
    fitted = sf.fit([sf.Categorical("c")], {"c": keys}, storage_dir=tmp_path)
    assert np.array_equal(fitted.encode({"c": sorted(keys)})["x_cat"][:, 0], 3 + np.arange(len(keys)))
    assert (fitted.encode({"c": [f"other{number}" for number in range(300_000)]})["x_cat"] == 2).all()


def test_classes_groups_and_given_values_stay_in_memory(tmp_path):
    features = [
        sf.Categorical("c", values=["b", "a"]),
        sf.Categorical("c", name="hashed", max_size=0, oov_buckets=5),
        sf.GroupStats("c", stats=["count"]),
        sf.Label("y", task="multiclass"),
    ]
    fitted = sf.fit(features, {"c": list("aab"), "y": list("xyz")}, storage_dir=tmp_path)
    assert fitted.fingerprint == sf.fit(features, {"c": list("aab"), "y": list("xyz")}).fingerprint
    assert list(tmp_path.iterdir()) == []


def test_the_limit_names_the_option_and_an_update_can_move_past_it(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "MAX_KEYS", 3)
    held = sf.fit([sf.Categorical("c")], {"c": list("bbc")})
    with pytest.raises(sf.SparkfeatError, match="may hold 3 values.*storageDir"):
        sf.update(held, {"c": list("adb")})
    mapped = sf.update(held, {"c": list("adb")}, storage_dir=tmp_path)
    assert mapped.decode("c", range(3, 7)).tolist() == list("bcad")
    assert mapped.counts("c").tolist() == [0, 0, 0, 3, 1, 1, 1]
    assert len(FeatureEmbedding(held).grow(mapped).table("c")) == 7

    monkeypatch.setattr(external_sort, "MAX_MAPPED_KEYS", 4)
    with pytest.raises(sf.SparkfeatError, match="may hold 4 values, but 'c' would have 5"):
        sf.update(mapped, {"c": ["e"]})


def test_a_number_that_could_be_either_of_two_texts_is_refused(tmp_path):
    fitted = sf.fit([sf.Categorical("c")], {"c": ["07", "007", "007"]}, storage_dir=tmp_path)
    with pytest.raises(sf.SparkfeatError, match="'007' and '07' as two values"):
        fitted.encode({"c": [7]})


def test_a_graph_of_raw_values_holds_the_vocabulary_up_to_a_limit(tmp_path, monkeypatch):
    fitted = sf.fit([sf.Categorical("c")], {"c": ["b", "b", "5.0"]}, storage_dir=tmp_path)
    assert graph_encoder(fitted)({"c": ["b", "5", "new"]})["x_cat"].tolist() == [[3], [4], [2]]
    monkeypatch.setattr("sparkfeat.onnx.keys.MAX_KEYS", 1)
    with pytest.raises(sf.SparkfeatError, match="but one has 2. Export with raw=False"):
        graph_encoder(fitted)
