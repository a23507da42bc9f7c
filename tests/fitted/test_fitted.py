import json
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.fitted.layout import batch_key
from tests.helpers import assert_same_batch, fit, run_python

DATA = {"tailnum": ["a", "b", "a"], "distance": [1.0, 2.0, 3.0], "late": [0, 1, 0]}
FEATURES = [sf.Categorical("tailnum"), sf.Numeric("distance"), sf.Label("late", task="binary")]
BATCH = {"x_cat": np.array([[3], [4], [3]]), "x_num": np.float32([[-1], [0], [1]]), "y": np.float32([0, 1, 0])}


@pytest.fixture
def fitted():
    return fit(FEATURES, DATA)


@pytest.mark.parametrize(
    "data",
    [
        DATA,
        pa.table(DATA),
        pa.table(DATA).to_batches()[0],
        pd.DataFrame(DATA, index=[7, 5, 6]),
        pd.DataFrame(DATA).convert_dtypes(),
        pd.DataFrame(DATA).astype("category"),
        pa.table(DATA).to_pylist(),
        {"extra": [{}, {}, {}], **dict(reversed(DATA.items()))},
    ],
)
def test_every_form_of_table_gives_the_same_batch(fitted, data):
    assert_same_batch(fitted.encode(data), BATCH)


def test_y_is_left_out_without_the_label_column(fitted):
    assert list(fitted.encode({"tailnum": ["a"], "distance": [1]})) == ["x_cat", "x_num"]


@pytest.mark.parametrize("data", [[], {name: [] for name in DATA}, pa.table(DATA)[:0]])
def test_no_rows_give_an_empty_batch(fitted, data):
    assert_same_batch(fitted.encode(data), {key: values[:0] for key, values in BATCH.items()})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"tail_num": ["a"], "distance": [1]}, "'tailnum' is not in the data. Did you mean 'tail_num'"),
        ({"tailnum": ["a"], "distance": [1, 2]}, "one length"),
        ({"tailnum": "a", "distance": 1}, "put its dict in a list"),
        ([{"tailnum": "a", "distance": 1}, {"tailnum": "a"}], "Row 1 has no field 'distance'"),
        ("flights.csv", "There is nothing at"),
    ],
)
def test_bad_tables_are_refused(fitted, data, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        fitted.encode(data)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([], "at least one"),
        (["tailnum"], "not a feature"),
        ([sf.Categorical("late"), sf.Numeric("late")], "Two features are called 'late'"),
        ([sf.Weight("late"), sf.Weight("distance")], "one Weight"),
    ],
)
def test_bad_feature_lists_are_refused(features, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        fit(features, DATA)


@pytest.mark.parametrize("id_", [-1, 5])
def test_decode_refuses_an_id_outside_the_table(fitted, id_):
    with pytest.raises(sf.SparkfeatError, match=f"'tailnum' got id {id_}, but its table has 5 rows"):
        fitted.decode("tailnum", [id_])


def test_the_fingerprint_covers_what_affects_encoding_only():
    def fingerprint(values, **options):
        return fit([sf.Categorical("c", **options)], {"c": list(values)}).fingerprint

    assert fingerprint("aab") == fingerprint("aaaab") == fingerprint("aab", max_size=9)
    assert len({fingerprint("aab"), fingerprint("abb"), fingerprint("aab", oov_buckets=2)}) == 3


@pytest.mark.parametrize(
    ("name", "key"),
    [("id", "id"), ("a.b", "a_b"), ("class", "f_class"), ("_c0", "f__c0"), ("2x", "f_2x"), ("вес", "вес")],
)
def test_batch_keys_are_identifiers(name, key):
    assert batch_key(name) == key


def test_a_moved_folder_loads_without_any_framework(fitted, tmp_path):
    fitted.save(tmp_path / "a")
    (tmp_path / "a").rename(tmp_path / "b c")
    code = f"""
        import pickle, sparkfeat
        pickle.load = pickle.loads = None
        print(sparkfeat.FittedFeatures.load(sys.argv[1]).encode({DATA})["x_cat"].tolist())
    """
    assert run_python(code, (tmp_path / "b c").as_uri(), without=["pyspark", "torch"]) == "[[3], [4], [3]]"
    assert {path.suffix for path in (tmp_path / "b c").iterdir()} == {".json", ".parquet"}


def test_importing_the_package_loads_no_framework():
    code = "import sparkfeat.workflow.cli; print({'pyspark', 'torch', 'petastorm', 'tensorflow'} & set(sys.modules))"
    assert run_python(code) == "set()"


def test_a_missing_extra_gives_the_install_command():
    code = """
        try:
            import sparkfeat.torch
        except ImportError as error:
            print(error)
    """
    assert "pip install '.[torch]'" in run_python(code, without=["torch"])


@pytest.mark.parametrize("pattern", ["features.json", "vocabulary-*"])
@pytest.mark.parametrize("harm", [lambda b: b[:-9], lambda b: b.replace(b"a", b"b"), None])
def test_a_damaged_file_is_named(fitted, tmp_path, pattern, harm):
    fitted.save(tmp_path)
    path = next(tmp_path.glob(pattern))
    path.write_bytes(harm(path.read_bytes())) if harm else path.unlink()
    with pytest.raises(sf.SparkfeatError, match=path.name):
        sf.FittedFeatures.load(tmp_path)


def test_a_newer_format_is_refused(fitted, tmp_path):
    fitted.save(tmp_path)
    path = tmp_path / "features.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 99}))
    with pytest.raises(sf.SparkfeatError, match="version 99.*Upgrade"):
        sf.FittedFeatures.load(tmp_path)


@pytest.mark.parametrize("files_written", [0, 1, 2])
def test_a_killed_save_leaves_the_one_before(fitted, tmp_path, monkeypatch, files_written):
    fitted.save(tmp_path)
    lives, replace = iter(range(files_written)), os.replace

    def replace_until_killed(*arguments):
        if next(lives, None) is None:
            raise KeyboardInterrupt
        return replace(*arguments)

    monkeypatch.setattr(os, "replace", replace_until_killed)
    with pytest.raises(KeyboardInterrupt):
        fit(FEATURES, {**DATA, "tailnum": ["x", "y", "z"]}).save(tmp_path)
    assert_same_batch(sf.FittedFeatures.load(tmp_path).encode(DATA), BATCH)


def test_a_remote_url_is_not_taken_for_a_local_folder(fitted):
    with pytest.raises(sf.SparkfeatError, match="s3:/bucket/x.*whole URL"):
        fitted.save("s3:/bucket/x")
