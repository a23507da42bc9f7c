from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf

import sparkfeat as sf
from sparkfeat.tf import make_dataset, nest
from tests.cases import DATA
from tests.helpers import fit, write_parquet


def test_nest_keeps_order_and_dtypes():
    columns = {"z": np.int32([1, 2]), "y": [True, False], "a": ["p", "q"], "m": tf.ragged.constant([[0.5], []])}
    nested = nest(tf.data.Dataset.from_tensor_slices(columns), label="y")
    spec = nested.element_spec
    assert (type(spec), type(spec["x"]), list(spec)) == (OrderedDict, OrderedDict, ["x", "y"])
    assert [(name, one.dtype) for name, one in spec["x"].items()] == [("z", "int32"), ("a", "string"), ("m", "float32")]
    assert [(int(row["x"]["z"]), bool(row["y"])) for row in nested] == [(1, True), (2, False)]


@pytest.mark.parametrize(("rows", "message"), [({"label": [1]}, "Did you mean 'label'"), ([1], "Dataset of dicts")])
def test_nest_refuses_other_datasets(rows, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        nest(tf.data.Dataset.from_tensor_slices(rows), label="lable")


def test_a_csv_is_read_with_the_options_of_fit(tmp_path):
    (path := tmp_path / "rows.csv").write_text("a!1\nb!2\n")
    fitted = sf.fit([sf.Categorical("shop")], {"shop": ["a", "a", "b"]})
    (batch,) = make_dataset(path, fitted, batch_size=2, sep="!", columns=["shop", "n"])
    assert batch["x"]["shop"].numpy().tolist() == [3, 4]


def test_each_feature_has_an_entry_with_a_whole_spec(table, raw):
    features = [
        sf.Numeric("вес", missing_flag=True),
        sf.Categorical("a.b"),
        sf.Numeric("back`tick"),
        sf.Sequence(sf.Categorical("my tags")),
        sf.Timestamp("_c0", parts=["month", "time_of_year"]),
        sf.Label("target", task="multiclass"),
    ]
    spec = make_dataset(raw, fit(features, table), batch_size=4).element_spec
    assert spec["y"] == tf.TensorSpec([None], tf.int64)
    assert [(name, one.dtype.name, one.shape.as_list()) for name, one in spec["x"].items()] == [
        ("вес", "float32", [None]),
        ("вес_missing", "float32", [None]),
        ("a.b", "int64", [None]),
        ("back`tick", "float32", [None, 2]),
        ("my_tags", "int64", [None, None]),
        ("my_tags_length", "int64", [None]),
        ("_c0_month", "int64", [None]),
        ("_c0_time_of_year_sin", "float32", [None]),
        ("_c0_time_of_year_cos", "float32", [None]),
    ]


def test_every_kind_gives_what_encode_does(fitted, raw):
    (batch,) = make_dataset(raw, fitted, batch_size=6).as_numpy_iterator()
    x, expected = dict(batch["x"]), fitted.encode(DATA)
    found = {key: x.pop(key) for key in expected if key in x}
    if isinstance(batch["y"], dict):
        found |= {f"y_{name.replace('.', '_')}": y for name, y in batch["y"].items()} | {"weight": batch["weight"]}
    else:
        found["y"] = batch["y"]
    for key, dtype in {"x_cat": np.int64, "x_num": np.float32}.items():
        if columns := [one for one in x.values() if one.dtype == dtype]:
            found[key] = np.column_stack(columns)
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_array_equal(found[key], values, strict=True)


def test_each_pass_is_a_new_shuffle_of_every_row(tmp_path):
    fitted = fit([sf.Numeric("n", scale="none"), sf.Label("l", task="binary")], {"n": [0, 1], "l": [0, 1]})
    dataset = make_dataset(write_parquet(tmp_path / "a", {"n": range(30)}), fitted, batch_size=8, shuffle=True)
    first, second = (np.concatenate([batch["x"]["n"] for batch in dataset]).tolist() for _ in range(2))
    assert (len(dataset), list(dataset.element_spec)) == (4, ["x"])
    assert first != second
    assert sorted(first) == sorted(second) == list(range(30))


def test_entries_of_one_name_are_refused(tmp_path):
    data = {"n": [1.0], "c": ["a"]}
    fitted = fit([sf.Numeric("n", missing_flag=True), sf.Categorical("c", name="n_missing")], data)
    with pytest.raises(sf.SparkfeatError, match="entry called 'n_missing'"):
        make_dataset(write_parquet(tmp_path / "a", data), fitted, batch_size=1)
