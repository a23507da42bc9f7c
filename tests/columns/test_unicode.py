"""A text is one value, whether its accents are parts of its letters or follow them."""

import re
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.columns.text import composed, uncomposed_pattern
from tests.helpers import assert_same_batch

COMPOSED, DECOMPOSED = "caf\u00e9", "cafe\u0301"
LETTERS = "aeo\u00ea\u0227\u0301\u0302\u0316\u0323\u0344\u212b"
LETTERS += "\u0915\u093c\u0b95\u0bc6\u0bbe\u064e\u0651\u1112\u1161\u11ab\ud558"
TEXTS = st.text(LETTERS, max_size=5)


@given(st.lists(TEXTS | st.none(), min_size=1, max_size=8))
def test_a_column_is_composed_as_python_composes_each_text(texts):
    expected = [text and unicodedata.normalize("NFC", text) for text in texts]
    values = pa.array(["\u0301", *texts], pa.string())[1:]
    assert composed(values).to_pylist() == composed(values.dictionary_encode()).to_pylist() == expected
    assert composed(pa.array([texts, None, []], pa.list_(pa.large_string()))).to_pylist() == [expected, None, []]


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_so_is_a_column_of_many_texts(seed):
    texts = ["".join(letters) for letters in np.random.default_rng(seed).choice(list(LETTERS), (5000, 4))]
    assert composed(pa.array(texts)).to_pylist() == [unicodedata.normalize("NFC", text) for text in texts]


def test_ordinary_text_with_marks_is_not_suspected():
    assert not re.search(uncomposed_pattern(), "café Việt हिन्दी தமிழ் ภาษาไทย 한국어 がぎ")


@pytest.mark.parametrize(
    "feature",
    [
        sf.Categorical("c"),
        sf.Categorical("c", max_size=0, oov_buckets=1000),
        sf.Categorical("c", values=[DECOMPOSED]),
        sf.Cross(["c", "n"], buckets=1000),
        sf.Text("c", max_length=1, separator="|"),
        sf.GroupStats("c", stats=["count"]),
        sf.Label("c", task="binary"),
    ],
    ids=repr,
)
def test_both_forms_are_one_value(feature):
    def table(*values):
        return {"c": list(values), "n": [1] * len(values)}

    fitted = sf.fit([feature], table(COMPOSED, DECOMPOSED, "tea"))
    expected = sf.fit([feature], table(COMPOSED, COMPOSED, "tea")).encode(table(COMPOSED))
    for rows in (table(COMPOSED), table(DECOMPOSED), pd.DataFrame(table(DECOMPOSED)).astype({"c": "category"})):
        assert_same_batch(fitted.encode(rows), expected)
    assert sf.update(fitted, table(DECOMPOSED)).fingerprint == fitted.fingerprint


def test_text_among_numbers_and_in_lists():
    features = [sf.Categorical("c", vocabulary="v"), sf.Sequence(sf.Categorical("s", vocabulary="v"))]
    fitted = sf.fit(features, {"c": [DECOMPOSED, 7], "s": [[COMPOSED], []]})
    batch = fitted.encode({"c": [DECOMPOSED, 7], "s": [[DECOMPOSED, 7], None]})
    assert (batch["x_cat"].tolist(), batch["s"].tolist()) == ([[3], [4]], [[3, 4], [0, 0]])
