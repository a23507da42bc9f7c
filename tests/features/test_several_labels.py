import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import MultiLabelBinarizer

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoderModel, write_dataset
from sparkfeat.torch import Loader
from tests.helpers import compare, fit, update

ROWS = {"film": ["a", "a", "b"], "clicked": ["no", "yes", "no"], "watch time": [1.0, 2.0, 3.0], "next": ["b", "c", "b"]}
TWO = [sf.Categorical("film"), sf.Label("clicked", task="binary"), sf.Label("watch time", task="regression")]
NEXT = sf.Label("next", task="multiclass", vocabulary="films")


def test_each_of_several_labels_has_its_own_key_and_is_decoded_by_name():
    fitted = fit(TWO, ROWS)
    batch = fitted.encode(ROWS)
    assert (batch["y_clicked"].tolist(), batch["y_watch_time"].tolist(), "y" in batch) == ([0, 1, 0], [-1, 0, 1], False)
    assert fitted.decode_label(batch["y_watch_time"], "watch time").tolist() == ROWS["watch time"]
    with pytest.raises(sf.SparkfeatError, match="the labels 'clicked', 'watch time'. Give the name of one"):
        fitted.decode_label([0])
    with pytest.raises(sf.SparkfeatError, match="Did you mean 'clicked'"):
        fitted.decode_label([0], "click")


def test_a_label_keeps_its_key_where_the_data_lacks_the_other_but_not_when_it_is_selected(spark, tmp_path):
    fitted, df = fit(TWO, ROWS), spark.sql("SELECT 'a' AS film, 'yes' AS clicked")
    selected = fitted.select(["film", "clicked"])
    write_dataset(fitted, df, tmp_path / "all")
    write_dataset(selected, df, tmp_path / "selected")
    assert (
        list(fitted.encode([df.first().asDict()]))
        == list(next(iter(Loader(tmp_path / "all"))))
        == ["x_cat", "y_clicked"]
    )
    assert list(next(iter(Loader(tmp_path / "selected")))) == ["x_cat", "y"]
    assert FeatureEncoderModel.from_fitted(fitted).transform(df).first().encoded.asDict() == {
        "x_cat": [3],
        "y_clicked": 1,
    }


def test_labels_that_would_share_a_key_are_refused():
    with pytest.raises(sf.SparkfeatError, match="'watch_time' would have the batch key 'y_watch_time'"):
        fit([*TWO, sf.Label("clicked", task="binary", name="watch_time")], ROWS)


@given(st.lists(st.lists(st.integers(2, 12), max_size=4), min_size=1).filter(any))
def test_multilabel_equals_scikit_learns_binarizer(lists):
    fitted = fit([sf.Label("l", task="multilabel")], {"l": lists}, partitions=2)
    y = fitted.encode({"l": lists})["y"]
    np.testing.assert_array_equal(y, MultiLabelBinarizer().fit_transform(lists))
    assert fitted.decode_label(y * 0.8 + 0.1).tolist() == [sorted(set(row)) for row in lists]


def test_multilabel_from_a_csv_file_where_an_empty_cell_has_no_classes(tmp_path):
    (path := tmp_path / "films.csv").write_text("n,genres\n1,b|a\n2,\n3,b\n")
    fitted = sf.fit([sf.Label("genres", task="multilabel", separator="|")], path)
    assert fitted.encode({"genres": ["b|a", None, " b "]})["y"].tolist() == [[1, 1], [0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ([["a"], None], "1 null"),
        ([["a", None]], "1 null"),
        (["a|b"], "give separator='|'"),
        ([[0, 1, 0], [1, 1, 0]], "seems to hold a 0 or a 1 for each class"),
        ([list(range(10_001))], "from 1 to 10,000 classes, but has 10,001"),
    ],
)
def test_a_bad_multilabel_column_is_refused(lists, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        fit([sf.Label("l", task="multilabel")], {"l": lists})


@pytest.mark.parametrize(
    ("lists", "message"), [([["z"]], "'z', which is not among"), ([None], "1 null"), (["a"], "lists")]
)
def test_a_multilabel_row_that_cannot_be_encoded_is_refused(lists, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        fit([sf.Label("l", task="multilabel")], {"l": [["a"]]}).encode({"l": lists})


def test_a_change_in_the_classes_of_a_multilabel_is_drift():
    fitted = fit([sf.Label("l", task="multilabel")], {"l": [["a", "b", "c"], ["a"]] * 500})
    assert compare(fitted, {"l": [["c"], ["b", "c", "a"]] * 500}).drifted == ["l"]


def test_a_label_takes_the_ids_and_the_options_of_the_vocabulary_that_it_shares():
    fitted = fit([NEXT, sf.Categorical("film", vocabulary="films", min_count=2, oov_buckets=5)], ROWS)
    values = ["b", "a", "c", "never"]
    batch = fitted.encode({"film": values, "next": values})
    assert batch["y"].tolist() == batch["x_cat"][:, 0].tolist()
    assert batch["y"][:2].tolist() == [7, 8]  # "b" is the commonest only with the label's own rows
    assert fitted.decode_label(batch["y"]).tolist() == ["b", "a", None, None]
    assert fitted.select(["next"]).encode({"next": values})["y"].tolist() == batch["y"].tolist()
    with pytest.raises(sf.SparkfeatError, match="Label 'next' has 1 null"):
        fitted.encode({"film": ["a"], "next": [None]})


@pytest.mark.parametrize("new", [{"film": ["z"]}, {"film": ["a"], "next": ["z"]}])
def test_a_label_grows_with_its_vocabulary_whether_or_not_the_update_has_its_column(new):
    updated = update(fit([sf.Categorical("film", vocabulary="films"), NEXT], ROWS), new)
    batch = updated.encode({"film": ["z"], "next": ["z"]})
    assert (batch["x_cat"].tolist(), batch["y"].tolist()) == ([[6]], [6])


def test_a_sequence_of_next_items_is_padded_with_the_ignored_class():
    rows = {"film": ["a", "b"], "next": [["b", "a"], ["b"]]}
    fitted = fit([sf.Categorical("film", vocabulary="films"), sf.Sequence(NEXT)], rows)
    assert fitted.encode(rows)["y"].tolist() == [[3, 4], [3, -100]]


def test_a_misspelled_vocabulary_is_refused():
    with pytest.raises(sf.SparkfeatError, match="no Categorical or Text has that vocabulary. Did you mean 'film'"):
        fit([sf.Categorical("film"), NEXT], ROWS)


@pytest.mark.parametrize("options", [{"task": "binary", "vocabulary": "v"}, {"task": "multiclass", "separator": "|"}])
def test_an_option_of_another_task_is_refused(options):
    with pytest.raises(sf.SparkfeatError, match="which is for task="):
        sf.Label("l", **options)


@pytest.mark.parametrize("element", [sf.Label("l", task="multilabel"), sf.Weight("l"), sf.Text("l", max_length=1)])
def test_a_sequence_refuses_an_element_that_is_no_step(element):
    with pytest.raises(sf.SparkfeatError, match="Declare it without Sequence"):
        sf.Sequence(element)
