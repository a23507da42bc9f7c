import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyspark.ml.linalg import Vectors

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, SparseAdam, TabularMLP, load_run, save_run
from tests.helpers import fit, update

ROWS = {"user": ["u", "v", "u"], "film": [7, 8, 9], "title": ["Up", "Heat wave", "Up"], "l": [0, 1, 1]}
FEATURES = [
    sf.Categorical("user"),
    sf.Categorical("film"),
    sf.Text("title", max_length=2),
    sf.Label("l", task="binary"),
]
FITTED = fit(FEATURES, ROWS)
BATCH = FITTED.encode(ROWS)
VECTORS = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]
OPTIMISERS = {
    "adamw": (False, lambda weights: torch.optim.AdamW(weights, 0.1, weight_decay=0.5)),
    "sgd": (False, lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, weight_decay=0.5)),
    "sparse": (True, lambda weights: SparseAdam(weights, 0.1)),
    "torch sparse": (True, lambda weights: torch.optim.SparseAdam(weights, 0.1)),
}


def take_steps(embed, optimiser, batch=BATCH):
    for _ in range(3):
        optimiser.zero_grad()
        (embed(batch) - 9).square().sum().backward()
        optimiser.step()


def film_vectors(embed, batch=BATCH):
    return embed.by_name(batch)["film"].tolist()


@pytest.mark.parametrize(
    ("values", "vectors"),
    [
        ([9, 100, 7], VECTORS),
        (["9", "x", "7.0"], np.array(VECTORS, np.float16)),
        (torch.tensor([9, 100, 7]), torch.tensor(VECTORS, dtype=torch.bfloat16, requires_grad=True)),
        (pd.Series([9.0, 100.0, 7.0]), pd.Series(map(np.array, VECTORS))),
        ([9, 100, 7], pd.DataFrame(VECTORS)),
        (pa.array([9, 100, 7]), list(map(Vectors.dense, VECTORS))),
    ],
)
def test_vectors_go_to_the_rows_of_their_values_and_no_other_row_changes(values, vectors):
    embed = FeatureEmbedding(FITTED, dim=2)
    before = embed.by_name(BATCH)
    assert embed.load_vectors("film", values, vectors) == 2
    assert film_vectors(embed) == [[5, 6], before["film"][1].tolist(), [1, 2]]
    assert torch.equal(embed.by_name(BATCH)["user"], before["user"])
    assert not embed.table("film")[:3].any()


def test_word_vectors_fill_the_table_of_a_text():
    embed = FeatureEmbedding(FITTED, dim=2)
    assert embed.load_vectors("title", ["heat", "wave", "Heat"], VECTORS) == 2
    assert embed.by_name(BATCH)["title"][1].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("values", "vectors", "message"),
    [
        ([7], [[1.0, 2.0, 3.0]], r"width 2, but the vectors have the width 3.*dim=\{'film': 3\}"),
        ([7, 8, 7], VECTORS, "has '7' more than once"),
        ([100, 8, 100], VECTORS, "has '100' more than once"),
        (["7", "8", "7.0"], VECTORS, "'7.0' and another spelling"),
        ([7, 8], VECTORS, "2 values and 3 vectors"),
        ([7, None], VECTORS[:2], "a null at position 1"),
        ([7, 8], [[1.0, 2.0], [np.nan, 0.0]], "vector of 8 .* has a null, a NaN"),
        ([7, 8], np.array([[1, 2], [np.inf, 0]], np.float16), "vector of 8 .* or an infinity"),
    ],
)
def test_bad_vectors_are_refused_and_nothing_is_loaded(values, vectors, message):
    embed = FeatureEmbedding(FITTED, dim=2)
    before = film_vectors(embed)
    with pytest.raises(sf.SparkfeatError, match=message):
        embed.load_vectors("film", values, vectors)
    assert film_vectors(embed) == before


def test_no_match_and_a_hashed_feature_are_refused():
    embed = FeatureEmbedding(FITTED, dim=2)
    with pytest.raises(sf.SparkfeatError, match="No vector was loaded for 'user'"):
        embed.load_vectors("user", ["U"], VECTORS[:1])
    assert [embed.load_vectors("user", [part], VECTORS[:1]) for part in ("u", "U")] == [1, 0]
    with pytest.raises(sf.SparkfeatError, match="'user' has no vocabulary"):
        FeatureEmbedding(fit([sf.Categorical("user", max_size=0)], ROWS), dim=2).load_vectors(
            "user", ["u"], VECTORS[:1]
        )


@pytest.mark.parametrize("name", OPTIMISERS)
def test_frozen_rows_stay_put_while_the_others_learn_also_in_an_optimiser_that_has_momentum(name):
    sparse, make_optimiser = OPTIMISERS[name]
    embed = FeatureEmbedding(FITTED, dim=2, sparse=sparse)
    tower, optimiser = embed.select(["film"]), make_optimiser(embed.parameters())
    take_steps(embed, optimiser)
    embed.load_vectors("film", [7, 8], VECTORS[:2], freeze=True)
    embed.load_vectors("film", [8], VECTORS[1:2])
    take_steps(embed, optimiser)
    assert film_vectors(embed)[0] == film_vectors(tower)[0] == embed.table("film")[3].tolist() == VECTORS[0]
    assert film_vectors(embed)[1] != VECTORS[1]


def test_frozen_rows_stay_put_in_a_softmax_that_is_tied_to_the_table():
    embed = FeatureEmbedding(FITTED, dim=2)
    embed.load_vectors("film", [7], VECTORS[:1], freeze=True)
    optimiser = torch.optim.SGD(embed.parameters(), 1)
    users = embed.by_name(BATCH)["user"]
    ((users @ embed.table("film").T).sum() + (users @ embed.table("film").T).sum()).backward()
    optimiser.step()
    assert embed.table("film")[3].tolist() == VECTORS[0]


def test_frozen_rows_survive_growing_a_reload_a_tower_and_another_dtype(tmp_path):
    make_optimiser = OPTIMISERS["adamw"][1]
    network = TabularMLP(FITTED, dim=2)
    network.embedding.load_vectors("film", [8], VECTORS[:1], freeze=True)
    take_steps(network.embedding, make_optimiser(network.parameters()))
    updated = update(FITTED, {"user": ["w"], "film": [10], "title": ["Jaws"]})
    save_run(tmp_path / "all", network.grow(updated), updated)
    embed = load_run(tmp_path / "all")[0].embedding
    save_run(tmp_path / "tower", embed.select(["film"]), updated.select(["film"]))

    rows = {"user": ["u", "w"], "film": [8, 10], "title": ["Up", "Up"]}
    for module, fitted in [(embed.double(), updated), load_run(tmp_path / "tower")]:
        batch = fitted.encode(rows)
        take_steps(module, make_optimiser(module.parameters()), batch)
        frozen, new = film_vectors(module, batch)
        assert frozen == VECTORS[0]
        assert new != [0, 0]


def test_a_state_without_frozen_rows_has_the_released_keys_and_replaces_frozen_vectors():
    plain, frozen = FeatureEmbedding(FITTED, dim=2), FeatureEmbedding(FITTED, dim=2)
    assert list(plain.state_dict()) == ["fingerprint", "tables.by_width.2.weight"]
    frozen.load_vectors("film", [7], VECTORS[:1], freeze=True)
    frozen.load_state_dict(plain.state_dict())
    assert film_vectors(frozen) == film_vectors(plain)
