"""A trained module goes on with refitted features, and nothing that holds old ids does."""

import numpy as np
import pytest
import torch
from torch import nn

import sparkfeat as sf
from sparkfeat.spark import write_dataset
from sparkfeat.torch import (
    FeatureEmbedding,
    Loader,
    Predictor,
    SparseAdam,
    TabularEnsemble,
    TabularMLP,
    load_run,
    save_run,
)
from sparkfeat.workflow import train
from tests.helpers import write_parquet


def day(items):
    return {"item": list(items), "user": ["u"] * len(items), "next": list(items)}


FEATURES = [sf.Categorical("item"), sf.Categorical("user"), sf.Label("next", task="multiclass", vocabulary="item")]
MONDAY = sf.fit(FEATURES, day("abc"))
TUESDAY = sf.refit(MONDAY, day("xc"))  # "x" has the id of "a", and that of "b" is free.


def numbered(fitted, **options):
    """Each row of the items' table holds its own id."""
    embed = FeatureEmbedding(fitted, dim=1, **options)
    with torch.no_grad():
        embed.table("item")[:, 0] = torch.arange(len(embed.table("item")))
    return embed


def rows_of(embed):
    return embed.table("item")[:, 0].tolist()


@pytest.mark.parametrize("separate_tables", [False, True])
def test_a_reused_and_a_free_row_lose_their_weights(separate_tables):
    embed = numbered(MONDAY, separate_tables=separate_tables)
    assert rows_of(embed.grow(TUESDAY)) == [0, 1, 2, 2, 2, 5]
    assert rows_of(embed) == [0, 1, 2, 3, 4, 5]


def test_a_value_that_came_back_while_days_were_skipped_finds_its_row():
    friday = sf.update(sf.refit(TUESDAY, day("xac")), day("y"))
    assert friday.decode("item", range(3, 7)).tolist() == ["x", "a", "c", "y"]
    assert rows_of(numbered(MONDAY).grow(friday)) == [0, 1, 2, 2, 3, 5, 2]


def test_a_reused_row_is_no_longer_frozen():
    embed = FeatureEmbedding(MONDAY, dim=1)
    embed.load_vectors("item", ["a", "c"], [[7.0], [9.0]], freeze=True)
    grown = embed.grow(TUESDAY)
    grown(TUESDAY.encode(day("xc"))).sum().backward()
    torch.optim.SGD(grown.parameters(), lr=1).step()
    assert rows_of(grown)[3:] == [-1, 0, 9]


def test_selections_grow_too(tmp_path):
    TUESDAY.save(tmp_path)
    loaded = sf.FittedFeatures.load(tmp_path)
    assert rows_of(numbered(MONDAY).select(["item"]).grow(loaded)) == [0, 1, 2, 2, 2, 5]
    assert rows_of(numbered(MONDAY.select(["item"])).grow(loaded.select(["item"]))) == [0, 1, 2, 2, 2, 5]


@pytest.mark.parametrize("names", [["item"], ["item", "user", "next"]])
def test_features_that_do_not_descend_are_refused(names):
    embed = FeatureEmbedding(TUESDAY.select(names))
    others = [MONDAY, sf.refit(MONDAY, day("yc")), sf.refit(sf.fit(FEATURES, day("pqr")), day("xc"))]
    for other in others:
        with pytest.raises(sf.SparkfeatError, match="do not descend"):
            embed.grow(other.select(names))


@pytest.mark.parametrize("network_class", [TabularMLP, TabularEnsemble])
def test_a_head_over_a_shared_vocabulary_forgets_the_classes_that_went(network_class):
    network = network_class(MONDAY).eval()
    with torch.no_grad():
        network.layers[-1].bias[3:5] = 10  # It is sure of "a" or "b".
    before = network(MONDAY.encode(day("c")))[0]
    grown = network.grow(TUESDAY)
    after = grown(TUESDAY.encode(day("c")))[0]
    torch.testing.assert_close(after[[3, 5]], before[[1, 5]])  # "x" starts from the null id.
    assert after.softmax(0)[4] < 1e-9
    assert Predictor(grown, TUESDAY).classes.tolist() == [None, None, None, "x", None, "c"]


def test_a_grown_network_with_pieces_is_saved_and_loaded_with_its_new_features(tmp_path):
    features = [sf.Numeric("price"), sf.GroupStats("item", stats=["count"]), sf.Label("y", task="binary")]
    fitted = sf.fit(features, {"price": [1, 2, 9, 9], "item": list("aaab"), "y": [0, 1, 0, 1]})
    rows = {"price": list(range(10)), "item": list("abbcccdddd"), "y": [0, 1] * 5}
    later = sf.refit(fitted, rows)
    grown = TabularMLP(fitted, numeric="piecewise").grow(later).eval()
    save_run(tmp_path, grown, later)
    loaded, _ = load_run(tmp_path)
    torch.testing.assert_close(loaded(later.encode(rows)), grown(later.encode(rows)))


class WithOwnTable(TabularMLP):
    def __init__(self, fitted):
        super().__init__(fitted, hidden=[])
        self.bias = nn.Embedding(10, 1)

    def forward(self, batch):
        self.ids = batch["x_cat"]
        return super().forward(batch) + self.bias(torch.as_tensor(batch["x_cat"])[:, 0])[:, 0]


@pytest.mark.slow
def test_the_guard_of_a_trained_network_follows_the_values(tmp_path):
    rows = {"item": list("ab") * 50, "shop": ["s"] * 100, "y": [0, 1] * 50}
    fitted = sf.fit([sf.Categorical("item"), sf.Categorical("shop"), sf.Label("y", task="binary")], rows)
    network = WithOwnTable(fitted)
    train(fitted, rows, rows, network=network, output=tmp_path, epochs=1)
    later_rows = {"item": list("xby"), "shop": list("tuu"), "y": [0, 1, 0]}
    later = sf.refit(fitted, later_rows)
    grown = network.grow(later).eval()
    grown(later.encode(later_rows))
    # The new items are unseen, also "x" at the id of "a". The shop is no longer held to the id that "s" had.
    assert np.asarray(grown.ids).tolist() == [[1, 1], [4, 1], [1, 1]]


def test_weights_of_the_earlier_features_are_refused_though_their_shapes_fit():
    state = FeatureEmbedding(MONDAY).state_dict()
    with pytest.raises(sf.SparkfeatError, match="trained with other fitted features"):
        FeatureEmbedding(TUESDAY).load_state_dict(state)


def test_a_run_is_not_saved_with_features_that_its_network_has_not_grown_to(tmp_path):
    with pytest.raises(sf.SparkfeatError, match="built from other fitted features"):
        save_run(tmp_path, TabularMLP(MONDAY), TUESDAY)


@pytest.mark.parametrize(
    ("feature", "first", "later"),
    [(sf.Categorical("item"), ["a"], ["x"]), (sf.Sequence(sf.Categorical("item")), [["a"]], [["x"]])],
)
@pytest.mark.parametrize("rows", [1, 2])
def test_a_batch_from_the_other_side_of_a_reuse_is_refused(feature, first, later, rows):
    before = sf.fit([feature], {"item": first})
    after = sf.refit(before, {"item": later})
    embed = FeatureEmbedding(before)
    for module, fitted in [(embed, after), (embed.grow(after), before)]:
        with pytest.raises(sf.SparkfeatError, match="ids of 'item' that stand for other values"):
            module(fitted.encode([{"item": later[0]}] * rows))


def test_a_batch_stays_usable_while_no_id_of_its_tower_is_reused():
    embed = numbered(MONDAY)
    only_freed = sf.refit(MONDAY, day("c"))
    assert embed(only_freed.encode(day("ac")))[:, 0].tolist() == [2, 5]
    users = embed.select(["user"])
    assert torch.equal(users(TUESDAY.encode(day("x"))), users(MONDAY.encode(day("a"))))


def test_the_state_of_sparse_adam_is_refused_once_ids_are_reused():
    embed = FeatureEmbedding(MONDAY, sparse=True)
    optimiser = SparseAdam(embed.tables.parameters())
    embed(MONDAY.encode(day("a"))).sum().backward()
    optimiser.step()
    SparseAdam(FeatureEmbedding(MONDAY, sparse=True).tables.parameters()).load_state_dict(optimiser.state_dict())
    with pytest.raises(sf.SparkfeatError, match="start with a new optimiser"):
        SparseAdam(embed.grow(TUESDAY).tables.parameters()).load_state_dict(optimiser.state_dict())


def test_a_loader_takes_neither_the_state_nor_the_cache_of_the_earlier_features(tmp_path):
    raw = write_parquet(tmp_path / "raw", day("ax"))
    before, after = (Loader(raw, fitted, cache_dir=tmp_path / "cache") for fitted in (MONDAY, TUESDAY))
    assert [batch["x_cat"][:, 0].tolist() for batch in before] == [[3, 2]]
    assert [batch["x_cat"][:, 0].tolist() for batch in after] == [[2, 3]]
    with pytest.raises(sf.SparkfeatError, match="fitted"):
        after.load_state_dict(before.state_dict())


@pytest.mark.slow
def test_a_dataset_is_refused_with_the_features_or_the_module_of_another_day(spark, tmp_path):
    df = spark.sql("SELECT 'c' AS item, 'u' AS user, 'c' AS next")
    for name, own, other in [("monday", MONDAY, TUESDAY), ("tuesday", TUESDAY, MONDAY)]:
        write_dataset(own, df, tmp_path / name)
        with pytest.raises(sf.SparkfeatError, match="encoded with other fitted features"):
            Loader(tmp_path / name, other)
        [batch] = Loader(tmp_path / name)
        assert numbered(own)(batch)[0, 0] == 5
        with pytest.raises(sf.SparkfeatError, match="stand for other values"):
            numbered(other)(batch)
