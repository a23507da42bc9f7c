"""Which value has which id after refits and updates, in memory and mapped, against a model made of a list and dicts."""

import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.fitted.describe import as_text
from sparkfeat.fitting import external_sort
from sparkfeat.torch import FeatureEmbedding
from sparkfeat.vocabulary import memory, writer
from tests.helpers import fit, refit, update
from tests.onnx.feeding import graph_encoder

pytestmark = pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")

LETTERS = ["", *"abcdefghijklmn", "7.0", "007"]
SCHEMA = pa.schema({"item": pa.string(), "seen": pa.list_(pa.string())})
ROWS = st.lists(
    st.tuples(st.none() | st.sampled_from(LETTERS), st.lists(st.sampled_from(LETTERS), max_size=2)),
    min_size=1,
    max_size=25,
)
STEPS = st.lists(st.tuples(ROWS, st.sampled_from([0, 0, 1, 2, "update"])), min_size=2, max_size=5)


class Model:
    """The rules of the guide. `slots` has the value of each id from 3 on, or None."""

    def __init__(self, min_count, max_size):
        self.min_count, self.max_size = min_count, max_size or 10**9
        self.slots, self.absences, self.counts = [], {}, Counter()

    def step(self, rows, keep_for):
        items = Counter(item for item, _ in rows if item is not None)
        everything = items + Counter(value for _, seen in rows for value in seen)
        events = {value: max(items[value], 1) for value in everything}
        candidates = [value for value in events if value not in self.slots and events[value] >= self.min_count]
        known = [value for value in self.slots if value in events]
        if keep_for == "update":
            room = self.max_size - len(self.absences)
            is_cut = len(events) - len(known) > room
        else:
            is_cut = self.max_size < 10**9
        candidates.sort(key=lambda value: (-(events if is_cut else everything)[value], value))

        if keep_for == "update":
            self.absences |= dict.fromkeys(known, 0)
        else:
            commonest = sorted([*known, *candidates], key=lambda value: -events[value])[: self.max_size]
            self.absences = {value: 0 if value in commonest else n + 1 for value, n in self.absences.items()}
            self.absences = {value: n for value, n in self.absences.items() if n <= keep_for}
            self.slots = [value if value in self.absences else None for value in self.slots]
            self.counts = Counter()
        for value in candidates[: self.max_size - len(self.absences)]:
            self.absences[value] = 0
            if None not in self.slots:
                self.slots.append(None)
            self.slots[self.slots.index(None)] = value
        self.counts += Counter({value: count for value, count in items.items() if value in self.slots})

    def id_of(self, value):
        return 3 + self.slots.index(value) if value in self.slots else 2


def as_table(rows):
    return pa.table(list(zip(*rows, strict=True)), schema=SCHEMA)


def assert_follows(fitted, model):
    assert fitted.decode("item", range(fitted.cardinalities["item"])).tolist() == [None] * 3 + model.slots
    assert fitted.select(["item"]).counts("item")[3:].tolist() == [model.counts[value] for value in model.slots]
    batch = fitted.encode({"item": LETTERS, "seen": [LETTERS] * len(LETTERS)})
    assert batch["x_cat"][:, 0].tolist() == batch["seen"][0].tolist() == list(map(model.id_of, LETTERS))
    for value in LETTERS[:4]:
        assert fitted.encode([{"item": value, "seen": []}])["x_cat"].item() == model.id_of(value)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(external_sort, "RANGE_BYTES", 100)
    monkeypatch.setattr(writer, "_RANGE_KEYS", 4)
    monkeypatch.setattr(memory, "_CHUNK_KEYS", 5)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(first=ROWS, steps=STEPS, min_count=st.integers(1, 2), max_size=st.none() | st.integers(1, 8))
def test_ids_counts_and_rows_follow_the_model_over_several_days(tmp_path_factory, first, steps, min_count, max_size):
    options = {"vocabulary": "items", "min_count": min_count, "max_size": max_size}
    features = [sf.Categorical("item", **options), sf.Sequence(sf.Categorical("seen", **options))]
    folder = tmp_path_factory.mktemp("days")
    held, mapped = fit(features, as_table(first)), fit(features, as_table(first), 3, folder)
    model = Model(min_count, max_size)
    model.step(first, "update")
    first_ids = {value: model.id_of(value) for value in LETTERS}
    embed = FeatureEmbedding(mapped, dim=1)
    with torch.no_grad():
        embed.table("item")[:, 0] = torch.arange(len(embed.table("item")))

    for rows, keep_for in steps:
        model.step(rows, keep_for)
        if keep_for == "update":
            held, mapped = update(held, as_table(rows), 2), update(mapped, as_table(rows))
        else:
            held, mapped = refit(held, as_table(rows), 2, keep_for), refit(mapped, as_table(rows), 3, keep_for)
        held.save(folder / "saved")
        held, mapped = sf.FittedFeatures.load(folder / "saved"), pickle.loads(pickle.dumps(mapped))
        assert mapped._mapped_files
        assert as_text(mapped.fits, mapped.fingerprint) == as_text(held.fits, held.fingerprint)
        assert_follows(pickle.loads(pickle.dumps(held)), model)
        assert_follows(mapped, model)

    rows_of_values = [first_ids.get(value, 2) for value in model.slots]
    for fitted in (held, mapped):
        assert embed.grow(fitted).table("item")[:, 0].tolist() == [0, 1, 2, *rows_of_values]


@pytest.fixture(params=["in memory", "mapped"])
def storage_dir(request, tmp_path):
    return tmp_path / "vocabularies" if request.param == "mapped" else None


def ids(fitted, values):
    return fitted.encode({"item": list(values)})["x_cat"][:, 0].tolist()


def test_a_value_frees_its_id_only_after_more_than_keep_for_absences_in_a_row(storage_dir):
    fitted = sf.fit([sf.Categorical("item")], {"item": list("ab")}, storage_dir=storage_dir)
    found = []
    for day in ["a", "a", "ab", "a", "a", "a"]:
        fitted = sf.refit(fitted, {"item": list(day)}, keep_for=2)
        found += ids(fitted, "b")
    assert found == [4, 4, 4, 4, 4, 2]


def test_a_table_stays_bounded_while_values_come_and_go(storage_dir):
    fitted = sf.fit([sf.Categorical("item")], {"item": list(range(30))}, storage_dir=storage_dir)
    for day in range(1, 6):
        fitted = sf.refit(fitted, {"item": list(range(10 * day, 10 * day + 30))})
    assert sorted(ids(fitted, range(50, 80))) == list(range(3, 33))
    assert fitted.cardinalities == {"item": 33}


def test_a_value_that_is_still_there_keeps_its_id_below_min_count():
    fitted = sf.fit([sf.Categorical("item", min_count=3)], {"item": list("aaabbb")})
    assert ids(sf.refit(fitted, {"item": list("bccddd")}), "abcd") == [2, 4, 2, 3]


def test_a_full_vocabulary_gives_its_rarest_value_up_to_a_commoner_one_but_not_in_a_tie(storage_dir):
    fitted = sf.fit([sf.Categorical("item", max_size=2)], {"item": list("xy")}, storage_dir=storage_dir)
    assert ids(sf.refit(fitted, {"item": list("xyya")}), "xya") == [3, 4, 2]
    assert ids(sf.refit(fitted, {"item": list("xyyaa")}), "xya") == [2, 4, 3]


def test_a_free_id_is_not_that_of_the_empty_text(storage_dir):
    fitted = sf.fit([sf.Categorical("item")], {"item": list("ab")}, storage_dir=storage_dir)
    free, empty = sf.refit(fitted, {"item": ["b"]}), sf.refit(fitted, {"item": ["b", ""]})
    assert (ids(free, ["", None]), ids(empty, ["", None])) == ([2, 1], [3, 1])
    assert free.fits[0]._vocabulary.digest != empty.fits[0]._vocabulary.digest
    assert "1 of 1 values kept" in as_text(free.fits, "")
    assert "free ids: 1" in free._repr_html_()


def test_every_id_can_be_free(storage_dir):
    fitted = sf.fit([sf.Categorical("item")], {"item": list("ab")}, storage_dir=storage_dir)
    empty = sf.refit(fitted, {"item": [None]})
    assert ids(empty, LETTERS) == [2] * len(LETTERS)
    assert empty.counts("item").tolist() == [0, 1, 0, 0, 0]
    assert ids(sf.update(empty, {"item": ["z"]}), "z") == [3]


def test_other_spellings_follow_their_values(storage_dir):
    fitted = sf.fit([sf.Categorical("item")], {"item": ["007", "008", "009"]}, storage_dir=storage_dir)
    later = sf.refit(fitted, {"item": ["009", "010"]})
    assert ids(later, [7, 8, 9, 10]) == [2, 2, 5, 3]
    assert ids(sf.refit(later, {"item": [9]}), ["009", "010"]) == [5, 2]


def test_a_refit_can_move_a_vocabulary_with_free_ids_into_a_folder(tmp_path):
    fitted = sf.refit(sf.fit([sf.Categorical("item")], {"item": list("abc")}), {"item": list("bc")})
    fitted = sf.refit(fitted, {"item": ["c"]}, keep_for=1)
    mapped = sf.refit(fitted, {"item": ["c"]}, keep_for=2, storage_dir=tmp_path)
    assert mapped._mapped_files
    assert ids(mapped, "abc") == [2, 4, 5]
    assert ids(sf.refit(mapped, {"item": ["c"]}, keep_for=2), "abc") == [2, 2, 5]


def test_given_values_neither_go_nor_come():
    fitted = sf.fit([sf.Categorical("item", values=list("ab"))], {"item": list("ab")})
    later = sf.refit(fitted, {"item": list("bbc")})
    assert later.fingerprint == fitted.fingerprint
    assert later.counts("item").tolist() == [0, 0, 1, 0, 2]


def test_only_names_the_vocabularies_that_change_and_all_are_counted(storage_dir):
    features = [sf.Categorical("item"), sf.Categorical("user"), sf.Categorical("shop", values=["a"])]
    fitted = sf.fit(features, [{"item": "a", "user": "a", "shop": "a"}], storage_dir=storage_dir)
    rows = {name: ["b", "b"] for name in ["item", "user", "shop"]}
    later = refit(fitted, rows, only=["item", "shop"])
    assert later.encode(rows)["x_cat"][0].tolist() == [3, 2, 4]
    assert later.counts("user").tolist() == [0, 0, 2, 0]


def test_a_freed_value_is_hashed_like_any_unknown_one():
    feature = sf.Categorical("item", oov_buckets=50)
    freed = sf.refit(sf.fit([feature], {"item": list("abc")}), {"item": ["c"]})
    assert ids(freed, "ab") == ids(sf.fit([feature], {"item": ["c"]}), "ab")


def test_tokens_and_a_label_keep_the_values_of_a_shared_vocabulary_alive():
    features = [
        sf.Categorical("item"),
        sf.Text("words", max_length=2, vocabulary="item"),
        sf.Label("next", task="multiclass", vocabulary="item"),
    ]
    fitted = sf.fit(features, {"item": ["a"], "words": ["b c"], "next": ["d"]})
    later = sf.refit(fitted, {"item": ["e"], "words": ["d"], "next": ["c"]})
    assert later.decode("words", range(3, 7)).tolist() == ["e", None, "c", "d"]
    assert later.decode_label([3, 4, 5]).tolist() == ["e", None, "c"]


@pytest.mark.slow
def test_the_graph_of_raw_values_has_no_value_at_a_free_id(storage_dir):
    fitted = sf.fit([sf.Categorical("item")], {"item": ["a", "b", "c", "é"]}, storage_dir=storage_dir)
    later = sf.refit(fitted, {"item": ["z", "é"]})
    batch = graph_encoder(later)({"item": ["a", "b", "", "z", "é"]})
    assert np.ravel(batch["x_cat"]).tolist() == [2, 2, 2, 3, 6]


@pytest.mark.parametrize("keep_for", [-1, 1.5, "2", None, True])
def test_keep_for_is_a_whole_number(keep_for):
    with pytest.raises(sf.SparkfeatError, match="keep_for"):
        sf.refit(sf.fit([sf.Categorical("item")], {"item": ["a"]}), {"item": ["a"]}, keep_for=keep_for)
