"""With a shared vocabulary, an event counts once, however many later histories hold it."""

from collections import Counter

import numpy as np
import pytest

import sparkfeat as sf
from sparkfeat.fitting import external_sort
from sparkfeat.spark import FeatureEncoder
from tests.helpers import compare, fit

# The events: tea three times, jam twice, and oil once, which then sits in five histories. No row's item is "first".
ROWS = {
    "item": ["oil", "tea", "tea", "tea", "jam", "jam"],
    "history": [["first"], *[["first", "oil"]] * 4, ["oil", None]],
}


def declared(vocabulary="items", in_full=False, **options):
    history = sf.Categorical("history", vocabulary=vocabulary, **options)
    return [sf.Sequence(history, count_in_full=in_full), sf.Categorical("item", vocabulary=vocabulary, **options)]


def values_of(fitted, name="history"):
    return fitted.decode(name, np.arange(3, fitted.cardinalities[name])).tolist()


def counted(fitted, name):
    return dict(zip(values_of(fitted), fitted.counts(name)[3:].tolist(), strict=True))


@pytest.fixture(params=["in memory", "in a folder"])
def folder(request, tmp_path):
    return tmp_path if request.param == "in a folder" else None


def test_a_vocabulary_counts_events_and_a_feature_counts_its_own_values(folder):
    fitted = sf.fit(declared(), ROWS, storage_dir=folder)
    assert counted(fitted, "items") == {"tea": 3, "jam": 2, "oil": 1, "first": 1}
    assert counted(fitted, "item") == {"tea": 3, "jam": 2, "oil": 1, "first": 0}
    assert counted(fitted, "history") == {"tea": 0, "jam": 0, "oil": 5, "first": 5}
    assert (fitted.counts("items")[:3].tolist(), fitted.counts("history")[:3].tolist()) == ([0, 0, 0], [0, 1, 0])


def test_a_vocabulary_with_the_name_of_its_item():
    assert counted(sf.fit(declared("item"), ROWS), "item") == {"tea": 3, "jam": 2, "oil": 1, "first": 1}


@pytest.mark.parametrize("limit", [{"min_count": 2}, {"max_size": 2}])
def test_a_rare_item_in_many_histories_is_cut(limit, folder):
    assert values_of(sf.fit(declared(**limit), ROWS, storage_dir=folder)) == ["tea", "jam"]


@pytest.mark.parametrize("limit", [{}, {"max_size": 4}])
def test_a_fit_that_cuts_nothing_has_the_ids_of_a_count_in_full(limit, folder):
    fitted = sf.fit(declared(**limit), ROWS, storage_dir=folder)
    assert values_of(fitted) == ["oil", "first", "tea", "jam"]
    assert fitted.fingerprint == sf.fit(declared(in_full=True), ROWS).fingerprint


def test_a_list_that_is_no_history_is_counted_in_full():
    fitted = sf.fit(declared(in_full=True, min_count=3), ROWS)
    assert counted(fitted, "items") == {"oil": 6, "first": 5, "tea": 3}


def test_a_label_that_follows_the_vocabulary_holds_the_events():
    features = [declared(min_count=2)[0], sf.Label("item", task="multiclass", vocabulary="items")]
    assert counted(sf.fit(features, ROWS), "items") == {"tea": 3, "jam": 2}


def test_text_counts_its_tokens():
    features = [*declared(min_count=2), sf.Text("note", max_length=2, vocabulary="items", min_count=2)]
    fitted = sf.fit(features, ROWS | {"note": ["hot hot", "oil", *[None] * 4]})
    assert counted(fitted, "items") == {"tea": 3, "jam": 2, "oil": 2, "hot": 2}


def test_lists_alone_count_each_column_once():
    element = sf.Categorical("history", vocabulary="items", min_count=2)
    features = [sf.Sequence(element), sf.Sequence(element, max_length=1, name="recent")]
    assert counted(sf.fit(features, {"history": [["tea", "jam"], ["tea"]]}), "items") == {"tea": 2}


NEW = {"item": ["rye", "ham", "ham"], "history": [["egg"], ["egg", "rye"], ["egg", "rye", "tea"]]}


def test_an_update_counts_events(folder):
    fitted = sf.fit(declared(min_count=2), ROWS, storage_dir=folder)
    assert counted(sf.update(fitted, NEW), "items") == {"tea": 3, "jam": 2, "ham": 2}
    assert values_of(sf.update(fitted, NEW, only="history")) == ["tea", "jam"]
    assert values_of(sf.update(fitted, NEW, only="item")) == ["tea", "jam", "ham"]


@pytest.mark.parametrize(("room", "added"), [(1, ["ham"]), (2, ["ham", "egg"])])
def test_an_update_gives_its_room_to_the_commonest_events(room, added, folder):
    fitted = sf.fit(declared(max_size=4 + room), ROWS, storage_dir=folder)
    with pytest.warns(UserWarning, match="is at its max_size"):
        assert values_of(sf.update(fitted, NEW))[4:] == added


def sessions(seed):
    """Each of some users' items, with the items that the user had before."""
    random = np.random.default_rng(seed)
    users = [[f"i{number}" for number in random.zipf(1.3, random.integers(2, 40)) % 200] for _ in range(30)]
    pairs = [(items[step], items[:step]) for items in users for step in range(1, len(items))]
    return {"item": [item for item, _ in pairs], "history": [history for _, history in pairs]}


@pytest.mark.parametrize(("seed", "min_count", "max_size"), [(0, 1, 20), (1, 2, None), (2, 2, 15)])
def test_any_partitioning_keeps_what_plain_counting_does(seed, min_count, max_size, folder, monkeypatch):
    monkeypatch.setattr(external_sort, "RANGE_BYTES", 100)
    rows = sessions(seed)
    events = {item: 1 for history in rows["history"] for item in history} | Counter(rows["item"])
    ranked = sorted(events, key=lambda item: (-events[item], item))
    expected = {item: events[item] for item in ranked[:max_size] if events[item] >= min_count}
    features = declared(min_count=min_count, max_size=max_size)
    fitted = fit(features, rows, partitions=3, storage_dir=folder)
    assert counted(fitted, "items") == expected
    assert fitted.fingerprint == fit(features, rows).fingerprint


def test_cut_values_that_fill_histories_are_no_drift():
    rows = sessions(3)
    fitted = fit(declared(min_count=3), rows)
    assert [drift.psi for drift in compare(fitted, rows).features] == pytest.approx([0, 0])


def test_spark_counts_as_one_machine_does(spark):
    df = spark.createDataFrame(list(zip(*ROWS.values(), strict=True)), "item string, history array<string>")
    assert counted(FeatureEncoder(declared(max_size=2)).fit(df).fitted, "items") == {"tea": 3, "jam": 2}
