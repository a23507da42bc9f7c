"""A trained module goes on with refitted features, and nothing that holds old ids does."""

import numpy as np
import pytest
import torch
from torch import nn

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Predictor, TabularEnsemble, TabularMLP, load_run, save_run
from sparkfeat.workflow import train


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
