"""Views, run-end encoding and sparse columns hold the same values as the plain types."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.columns.arrays import plain_layout, plain_table
from sparkfeat.columns.types import plain_type, type_name

WORDS = ["a", "a", None, "a word of more than twelve bytes", "b", "b"]
LISTS = [["b", "c"], ["a", "b", "c"], None, [], ["a"], ["c"]]


def runs(values):
    """WORDS has the runs that end here."""
    return pa.RunEndEncodedArray.from_arrays([2, 3, 4, 6], values.take([0, 2, 3, 4]))


def in_a_struct(values):
    return pa.StructArray.from_arrays([values], ["inner"], mask=pa.array([False] * 5 + [True]))


def in_lists(values):
    return pa.ListArray.from_arrays([0, 1, 1, None, 3, 4, 6], values)


def layouts():
    """Each column in another layout, and in the plain one."""
    words = pa.array(WORDS)
    pairs = {"runs": (runs(words), words), "runs of a dictionary": (runs(words.dictionary_encode()), words)}
    if hasattr(pa, "list_view"):
        views = pa.array(WORDS, pa.string_view())
        encoded = words.dictionary_encode()
        dictionary = pa.DictionaryArray.from_arrays(encoded.indices, encoded.dictionary.cast(pa.string_view()))
        pairs["string view"] = views, words
        pairs["binary view"] = views.cast(pa.binary_view()), words.cast(pa.binary())
        pairs["dictionary of views"] = dictionary, words
        for cls in (pa.ListViewArray, pa.LargeListViewArray):  # The lists overlap, and are out of order.
            letters = pa.array(["a", "b", "c"], pa.string_view())
            mask = pa.array([row is None for row in LISTS])
            lists = cls.from_arrays([1, 0, 1, 0, 0, 2], [2, 3, 2, 0, 1, 1], letters, mask=mask)
            pairs[cls.__name__] = lists, pa.array(LISTS)
    for name, pair in list(pairs.items()):
        pairs[f"{name} in a struct"] = tuple(map(in_a_struct, pair))
        pairs[f"{name} in lists"] = tuple(map(in_lists, pair))
    return pairs


LAYOUTS = layouts()


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_slice_keeps_its_values_in_the_plain_layout(name):
    values, expected = LAYOUTS[name]
    for start in range(7):
        for stop in range(start, 7):
            plain = plain_layout(values[start:stop], "x")
            plain.validate(full=True)
            assert plain.type == plain_type(values.type)
            assert plain.to_pylist() == expected[start:stop].to_pylist()


@pytest.mark.parametrize("name", LAYOUTS)
def test_maps_and_lists_of_one_length_keep_their_values_in_the_plain_layout(name):
    def table(values):
        maps = pa.MapArray.from_arrays([0, 2, None, 6], pa.array(range(6)), values)
        return pa.table({"maps": maps, "pairs": pa.FixedSizeListArray.from_arrays(values, 2)}).slice(1)

    values, expected = LAYOUTS[name]
    plain = plain_table(table(values))
    assert plain.to_pylist() == table(expected).to_pylist()
    assert "view" not in str(plain.schema)
    assert "run_end" not in str(plain.schema)


@pytest.mark.parametrize("name", LAYOUTS)
def test_another_layout_has_the_features_the_fingerprint_and_the_ids_of_the_plain_one(name):
    table, plain = (pa.table({"x": pa.chunked_array([values, values[1:]])}) for values in LAYOUTS[name])
    features = sf.infer_features(plain)
    expected = sf.fit(features, plain)

    assert sf.infer_features(table) == features
    assert sf.fit(features, table).fingerprint == expected.fingerprint
    np.testing.assert_equal(expected.encode(table), expected.encode(plain))


def test_a_run_end_encoded_type_has_the_name_of_its_values():
    assert type_name(pa.list_(pa.run_end_encoded(pa.int32(), pa.int64()))) == "list<int64>"


@pytest.mark.parametrize("values", [[0, 0, 3, 5], [np.nan, 1.5, np.nan, 2.5], [False, True, False], ["a", None, "b"]])
def test_a_sparse_column_is_read_as_the_dense_one(values):
    dense, sparse = pd.DataFrame({"x": values}), pd.DataFrame({"x": pd.arrays.SparseArray(values)})
    features = sf.infer_features(dense)
    expected = sf.fit(features, dense)

    assert sf.infer_features(sparse) == features
    assert sf.fit(features, sparse).fingerprint == expected.fingerprint
    np.testing.assert_equal(expected.encode(sparse), expected.encode(dense))
