import hashlib
import json
import re

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import CountVectorizer

import sparkfeat as sf
from sparkfeat.columns.text import read_tokens
from tests.helpers import fit


def tokens(*texts, separator=None):
    return [[token.decode() for token in row] for row in read_tokens(pa.array(texts), "c", separator).to_pylist()]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Toy Story (1995)", ["toy", "story", "1995"]),
        ("don't  STOP_me-now\n", ["don", "t", "stop", "me", "now"]),
        ("AMÉLIE, Ame\u0301lie\u00a0l’été", ["amélie", "amélie", "l", "été"]),
        ("ΟΔΟΣ οδος İstanbul STRAẞE", ["οδοσ", "οδοσ", "istanbul", "straße"]),
        ("ＡＢＣ１ ﬁn co\u00adop", ["abc1", "fin", "coop"]),
        ("千と千尋 हिन्दी", ["千", "と", "千", "尋", "हिन्दी"]),
        ("ok👍🏽no❤️", ["ok", "no"]),
        ("2.0", ["2", "0"]),
        ("?!", []),
    ],
)
def test_words(text, words):
    assert tokens(text) == tokens("plain", text)[1:] == [words]


def test_the_words_of_every_character_are_those_that_stored_features_were_fitted_with():
    """The digest must be the same under every Python and pyarrow, and may never change."""
    codes = [code for code in range(0x20000) if not 0xD800 <= code <= 0xDFFF]
    texts = [
        " ".join(f"A{chr(code)}\u0301" for code in codes[start : start + 512]) for start in range(0, len(codes), 512)
    ]
    assert hashlib.sha256(json.dumps(tokens(*texts)).encode()).hexdigest()[:16] == "1b50a711abb86609"


@given(st.lists(st.text("abAB 1,_|\t") | st.none(), min_size=1), st.sampled_from(["|", ", ", " "]))
def test_tokens_are_what_python_would_cut(texts, separator):
    assert tokens(*texts) == [re.findall("[a-z0-9]+", (text or "").lower()) for text in texts]
    pieces = [[piece.strip() for piece in (text or "").split(separator) if piece.strip()] for text in texts]
    assert tokens(*texts, separator=separator) == pieces


def test_the_vocabulary_counts_as_scikit_learn_does_also_past_the_cut():
    titles = ["The Good, the Bad", "Good Will Hunting", "Bad Boys", "The Thing"] * 2
    fitted = fit([sf.Text("title", max_length=1, min_count=3)], {"title": titles}, partitions=3)
    vectorizer = CountVectorizer().fit(titles)
    counts = dict(zip(vectorizer.get_feature_names_out(), vectorizer.transform(titles).toarray().sum(0), strict=True))
    assert dict(zip(fitted.decode("title", [3, 4, 5]), fitted.counts("title")[3:], strict=True)) == {
        word: count for word, count in counts.items() if count >= 3
    }


@pytest.mark.parametrize(("truncate", "kept"), [("end", ["a", "b"]), ("start", ["b", "c"])])
def test_a_long_text_is_cut_and_a_null_has_no_tokens(truncate, kept):
    fitted = fit([sf.Text("t", max_length=2, truncate=truncate)], {"t": ["a b c"]})
    batch = fitted.encode({"t": ["a b c", None, "new"]})
    assert fitted.decode("t", batch["t"][0]).tolist() == kept
    assert (batch["t"][1:].tolist(), batch["t_length"].tolist()) == ([[0, 0], [2, 0]], [2, 0, 1])


def test_a_list_of_ids_as_text_shares_the_ids_of_a_column_of_numbers():
    features = [sf.Categorical("film", vocabulary="v"), sf.Text("seen", max_length=2, separator=",", vocabulary="v")]
    batch = fit(features, {"film": [7, 8], "seen": ["8, 7", "8"]}).encode({"film": [7], "seen": ["7,8"]})
    assert (batch["x_cat"].tolist(), batch["seen"].tolist()) == ([[4]], [[4, 3]])


def test_a_title_that_pandas_took_for_a_number_has_its_words():
    fitted = fit([sf.Text("t", max_length=1)], {"t": ["1984", "The null hypothesis"]})
    assert fitted.encode(pd.DataFrame({"t": [1984.0, None]}))["t"].tolist() == [[3], [0]]


def test_a_whole_text_that_pandas_takes_for_null_is_refused():
    fitted = fit([sf.Text("t", max_length=1)], {"t": ["None", "Up"]})
    with pytest.raises(sf.SparkfeatError, match="fitted with the text 'None'"):
        fitted.encode(pd.DataFrame({"t": [None, "Up"] * 10}))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_length": 0}, "max_length"), ({"separator": ""}, "separator"), ({"min_count": 0}, "min_count")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(sf.SparkfeatError, match=f"Feature 't': {message}"):
        sf.Text("t", **{"max_length": 3} | options)


def test_a_column_of_lists_is_refused():
    with pytest.raises(sf.SparkfeatError, match="'t' must hold one value a row.*declare a Sequence"):
        fit([sf.Text("t", max_length=3)], {"t": [["a"]]})
