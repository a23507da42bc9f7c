import numpy as np
import pytest
import torch

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, TabularMLP, load_run, save_run
from tests.helpers import fit

NUMBERS = np.arange(101.0)
DATA = {"c": ["a", "b"] * 50 + ["c"], "n": NUMBERS, "same": np.ones(101), "l": np.abs(NUMBERS - 50)}
FEATURES = [sf.Categorical("c"), sf.Numeric("n"), sf.Numeric("same"), sf.Label("l", task="regression")]
FITTED = fit(FEATURES, DATA)


def test_the_piecewise_encoding_is_that_of_the_paper():
    fitted = fit([sf.Numeric("n", scale="none")], DATA)  # Its 20 ranges are 0 to 5, 5 to 10, and so on.
    pieces = FeatureEmbedding(fitted, numeric="piecewise").numbers.encode(torch.tensor([[12.0], [-5.0], [110.0]]))
    expected = [[1, 1, 0.4] + [0] * 17, [-1] + [0] * 19, [1] * 19 + [3]]
    np.testing.assert_allclose(pieces[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("numeric", "learns"), [(None, False), ("piecewise", True), ("fine", True), ("periodic", True)]
)
def test_an_embedded_number_lets_a_linear_model_learn_a_bend(numeric, learns):
    torch.manual_seed(0)
    network, batch = TabularMLP(FITTED, hidden=[], numeric=numeric), FITTED.encode(DATA)
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(200):
        optimiser.zero_grad()
        (loss := network.loss(network(batch), torch.from_numpy(batch["y"]))).backward()
        optimiser.step()
    assert (loss.item() < 0.05) == learns


@pytest.mark.parametrize("numeric", ["linear", "piecewise", "fine", "periodic"])
def test_each_token_follows_its_own_column(numeric):
    torch.manual_seed(0)
    embed = FeatureEmbedding(FITTED, dim=6, numeric=numeric)
    tokens = embed.tokens(FITTED.encode({"c": ["a", "a"], "n": [10, 90], "same": [1, 1]}))
    assert tokens.shape == (2, 3, 6)
    assert ((tokens[0] - tokens[1]).abs() > 1e-5).any(1).tolist() == [False, True, False]


def test_tokens_of_unequal_widths_are_refused():
    with pytest.raises(sf.SparkfeatError, match="Tokens must have one width.*numeric="):
        FeatureEmbedding(FITTED, dim=6).tokens(FITTED.encode(DATA))


@pytest.mark.parametrize("options", [{"numeric": "piecewise", "dim": 3}, {"numeric": "periodic", "dim": {"c": 5}}])
def test_a_saved_run_keeps_its_embedding_options(tmp_path, options):
    network = TabularMLP(FITTED, id_dropout=0.1, **options).eval()
    save_run(tmp_path, network, FITTED)
    assert torch.equal(load_run(tmp_path)[0](FITTED.encode(DATA)), network(FITTED.encode(DATA)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_the_fine_embedding_is_the_same_in_a_graph():
    values = np.random.default_rng(0).lognormal(size=200).round(1)
    fitted = sf.fit([sf.Numeric("x"), sf.Numeric("flag")], {"x": values, "flag": values > 1})
    numbers = FeatureEmbedding(fitted, numeric="fine").numbers
    torch.nn.init.normal_(numbers.rises)
    given = torch.cat([torch.linspace(-9, 30, 400)[:, None].expand(-1, 2), numbers.pieces[0, :, :1].T])
    torch.testing.assert_close(
        numbers(given), torch.jit.trace(numbers, given, check_trace=False)(given), atol=1e-4, rtol=0
    )
