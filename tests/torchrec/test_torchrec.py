"""Real TorchRec is given the weights of a `FeatureEmbedding`, and must give its vectors."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrec import EmbeddingBagCollection, EmbeddingCollection

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding
from sparkfeat.torchrec import embedding_bag_configs, embedding_configs, keyed_jagged_tensor
from tests.examples import TORCHREC_EXAMPLES, run_example
from tests.helpers import torchrun
from tests.pages import TORCHREC_PAGE, blocks

ROWS = {
    "item": ["a", "b", None],
    "a.b": [1, 2, 2],
    "seen": [["b", "c", None], [], None],
    "title": ["red hat", "", "hat"],
    "price": [1.0, 2.0, 3.0],
}
FITTED = sf.fit(
    [
        sf.Sequence(sf.Categorical("seen", vocabulary="items"), max_length=4),
        sf.Categorical("item", vocabulary="items"),
        sf.Categorical("a.b"),
        sf.Cross(["item", "a.b"], buckets=7, name="pair"),
        sf.Text("title", max_length=3),
        sf.Numeric("price"),
    ],
    ROWS,
)
WORDS = st.sampled_from(["a", "b", "c", "new", None])
ROW = st.fixed_dictionaries(
    {"item": WORDS, "a.b": st.integers(0, 3), "seen": st.lists(WORDS, max_size=6), "title": WORDS, "price": st.just(1)}
)


@torch.no_grad()
def copy_weights(embed, configs, modules):
    for config in configs:
        modules[config.name].weight.copy_(embed.table(config.feature_names[0]))


@pytest.mark.filterwarnings("ignore::sparkfeat.SparkfeatWarning")  # Many of the values are unknown.
@pytest.mark.parametrize("pooling", ["mean", "sum"])
@given(rows=st.lists(ROW, min_size=1, max_size=5))
def test_pooled_vectors_are_those_of_feature_embedding(pooling, rows):
    embed = FeatureEmbedding(FITTED, dim={"items": 12}, pooling=pooling)
    configs = embedding_bag_configs(FITTED, dim={"items": 12}, pooling=pooling)
    bags = EmbeddingBagCollection(configs)
    copy_weights(embed, configs, bags.embedding_bags)
    batch = FITTED.encode(rows)
    expected = {name: vectors for name, vectors in embed.by_name(batch).items() if name != "price"}
    assert len(configs) == 4
    torch.testing.assert_close(bags(keyed_jagged_tensor(batch, FITTED)).to_dict(), expected)


def test_a_sequence_keeps_its_steps_in_order():
    embed, batch = FeatureEmbedding(FITTED, dim=4), FITTED.encode(ROWS)
    configs = embedding_configs(FITTED, names=["seen", "item"], dim=4)
    collection = EmbeddingCollection(configs)
    copy_weights(embed, configs, collection.embeddings)
    vectors = collection(keyed_jagged_tensor(batch, FITTED, names=["seen", "item"]))
    assert list(vectors) == ["item", "seen"]
    torch.testing.assert_close(vectors["seen"].to_padded_dense(4), embed.steps(batch, "seen")[0])


@pytest.mark.parametrize(
    ("change", "names", "message"),
    [
        ({"seen": np.full((3, 4), 99)}, None, "Feature 'seen' got id 99, but its table has 6 rows"),
        ({"x_cat": np.full((3, 3), -1)}, None, "Feature 'item' got id -1"),
        ({"x_cat": np.ones((3, 3))}, None, "needs integer ids"),
        ({"x_cat": np.ones((3, 2), int)}, None, r"x_cat must have the shape \[rows, 3\]"),
        ({}, ["iten"], "Did you mean 'item'"),
    ],
)
def test_a_batch_of_other_features_is_refused(change, names, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        keyed_jagged_tensor(FITTED.encode(ROWS) | change, FITTED, names=names)


def test_the_default_widths_suit_both_collections():
    rows = {"one": ["a"]}
    fitted = sf.fit([sf.Categorical("one"), sf.Cross(["one", "two"], buckets=999, name="many")], rows | {"two": [1]})
    assert [config.embedding_dim for config in embedding_bag_configs(fitted)] == [4, 16]
    assert EmbeddingCollection(embedding_configs(fitted)).embedding_dim() == 16


def test_what_torchrec_cannot_embed_is_refused():
    with pytest.raises(sf.SparkfeatError, match="pooling must be .*'max'"):
        embedding_bag_configs(FITTED, pooling="max")
    with pytest.raises(sf.SparkfeatError, match="lack the pooling 'transformer'"):
        embedding_bag_configs(FITTED, pooling="transformer")
    for configs in (embedding_bag_configs, embedding_configs):
        with pytest.raises(sf.SparkfeatError, match="multiple of 4, but dim gives 'a.b' the width 6. Give 8"):
            configs(FITTED, dim={"a.b": 6})
    with pytest.raises(sf.SparkfeatError, match="no ids to embed"):
        embedding_bag_configs(FITTED.select(["price"]))
    pairs = sf.fit([sf.Sequence(sf.Categorical("pairs"), width=2)], {"pairs": [[[1, 2], [3, 4]]]})
    with pytest.raises(sf.SparkfeatError, match="'pairs' has several ids in each step"):
        embedding_configs(pairs)


def test_sharded_tables_on_two_ranks_learn_what_whole_tables_do(tmp_path):
    torchrun(Path(__file__).with_name("on_two_ranks.py"), tmp_path)
    for rank in range(2):
        notes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert notes["rows"] == [4, 4, 2 - rank]
        assert set(notes["owners"]) == {0, 1}
        assert notes["moved"] > 0.1
        assert notes["gap"] < 1e-5


def test_the_guide_runs_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "guide.py").write_text(
        "\n".join(code for _, code in blocks(TORCHREC_PAGE) if "pip install" not in code)
    )
    torchrun(tmp_path / "guide.py")
    assert sf.FittedFeatures.load(tmp_path / "features").cardinalities["user"] == 53


@pytest.mark.parametrize("name", TORCHREC_EXAMPLES)
def test_the_example_runs(name, request):
    run_example(name, TORCHREC_EXAMPLES[name], request)
