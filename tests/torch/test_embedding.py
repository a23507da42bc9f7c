import copy

import pytest
import torch

import sparkfeat as sf
from sparkfeat.fitted.embeddings import default_width
from sparkfeat.torch import FeatureEmbedding, TabularMLP
from tests.helpers import fit

DATA = {"type": list("aab"), "a.b": list("xyz"), "items": list("zzw"), "n": [1.0, 2.0, 3.0]}
FEATURES = [
    sf.Categorical("a.b", vocabulary="v"),
    sf.Categorical("type"),
    sf.Numeric("n"),
    sf.Categorical("items", vocabulary="v"),
]
FITTED = fit(FEATURES, DATA)


@pytest.mark.parametrize(("cardinality", "width"), [(4, 4), (16, 4), (17, 8), (256, 8), (4096, 16), (10**7, 64)])
def test_the_width_rule(cardinality, width):
    assert default_width(cardinality) == width


@pytest.mark.parametrize(
    ("dim", "widths"),
    [(None, [4, 4, 4]), (3, [3, 3, 3]), ({"items": 2}, [2, 4, 2]), ({"v": 6}, [6, 4, 6]), (lambda n: n, [7, 5, 7])],
)
def test_the_output_is_each_features_row_and_then_the_numbers(dim, widths):
    embed, batch = FeatureEmbedding(FITTED, dim=dim), FITTED.encode(DATA)
    rows = [embed.table(name)[batch["x_cat"][:, n]] for n, name in enumerate(["a.b", "type", "items"])]
    assert [one.shape[1] for one in rows] == widths
    assert embed.output_dim == sum(widths) + 1
    assert torch.equal(embed(batch), torch.cat([*rows, torch.tensor([[-1.0], [0], [1]])], dim=1))


def test_a_shared_vocabulary_shares_a_table():
    embed = FeatureEmbedding(FITTED, dim=1)
    assert sum(weight.numel() for weight in embed.parameters()) == 7 + 5
    assert embed.table("a.b").data_ptr() == embed.table("items").data_ptr()


def test_sparse_gradients_touch_only_the_rows_in_the_batch():
    embed = FeatureEmbedding(FITTED, sparse=True)
    before = embed.table("type").detach().clone()
    embed(FITTED.encode({name: values[:1] for name, values in DATA.items()})).sum().backward()
    torch.optim.SparseAdam(embed.parameters()).step()
    assert (embed.table("type") != before).any(dim=1).tolist() == [False, False, False, True, False]


def test_an_unseen_value_is_neutral():
    assert not FeatureEmbedding(FITTED)(FITTED.encode([{"type": "?", "a.b": None, "items": "?", "n": 2}])).any()


@pytest.mark.parametrize("id_", [-1, 5])
def test_an_id_outside_its_table_is_refused(id_):
    with pytest.raises(sf.SparkfeatError, match=f"'type' got id {id_}, but its table has 5 rows"):
        FeatureEmbedding(FITTED)({"x_cat": torch.tensor([[3, id_, 3]]), "x_num": torch.zeros(1, 1)})


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (DATA, "with the key 'x_cat'"),
        ({"x_cat": torch.ones(1, 2, dtype=torch.int64)}, r"shape \[rows, 3\]"),
        ({"x_cat": torch.ones(1, 3)}, "integer ids"),
    ],
)
def test_a_wrong_batch_is_refused(batch, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        FeatureEmbedding(FITTED)(batch)


@pytest.mark.parametrize(
    ("dim", "message"),
    [({"typ": 2}, "Did you mean 'type'"), ({"a.b": 2, "items": 3}, "share a table"), (0, "at least 1")],
)
def test_a_bad_dim_is_refused(dim, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        FeatureEmbedding(FITTED, dim=dim)


@pytest.mark.parametrize("strict", [True, False])
def test_a_checkpoint_of_another_vocabulary_of_the_same_size_is_refused(strict):
    network = torch.nn.Sequential(FeatureEmbedding(FITTED))
    before = copy.deepcopy(network.state_dict())
    other = torch.nn.Sequential(FeatureEmbedding(fit(FEATURES, {**DATA, "type": list("abb")})))
    with pytest.raises(sf.SparkfeatError, match="other fitted features"):
        network.load_state_dict(other.state_dict(), strict=strict)
    torch.testing.assert_close(network.state_dict(), before)


@pytest.mark.parametrize(
    ("task", "labels", "shape"),
    [("binary", [0, 0, 1], (3,)), ("multiclass", list("pqr"), (3, 3)), ("regression", [5, 1, 9], (3,))],
)
def test_the_mlp_learns_each_task(task, labels, shape):
    fitted = fit([*FEATURES, sf.Label("l", task=task)], {**DATA, "l": labels})
    batch = {key: torch.from_numpy(values) for key, values in fitted.encode({**DATA, "l": labels}).items()}
    torch.manual_seed(0)
    network = TabularMLP(fitted, hidden=[16], dropout=0)
    optimiser = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(100):
        optimiser.zero_grad()
        network.loss(network(batch), batch["y"]).backward()
        optimiser.step()
    assert network(batch).shape == shape
    assert network.loss(network(batch), batch["y"]) < 0.01


def test_the_mlp_needs_a_label():
    with pytest.raises(sf.SparkfeatError, match="needs a label"):
        TabularMLP(FITTED)


def test_id_dropout_trains_the_unknown_row_and_acts_only_in_training():
    torch.manual_seed(0)
    data = {"c": ["a"] * 1000 + [None] * 50}
    fitted = fit([sf.Categorical("c")], data)
    embed = FeatureEmbedding(fitted, dim=1, id_dropout=0.2)

    def uses():
        (gradient,) = torch.autograd.grad(embed(fitted.encode(data)).sum(), list(embed.parameters()))
        return gradient[:, 0].tolist()

    assert uses() == [0, 50, pytest.approx(200, abs=40), pytest.approx(800, abs=40)]
    embed.eval()
    assert uses() == [0, 50, 0, 1000]
