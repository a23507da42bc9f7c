"""Several labels and weights, in `TabularMLP` and `Predictor`."""

import numpy as np
import onnxruntime
import pytest
import torch
from sklearn.metrics import log_loss, mean_squared_error

import sparkfeat as sf
from sparkfeat.torch import Predictor, TabularMLP, save_run
from tests.helpers import fit, update

ROWS = {
    "film": ["a", "b", "c", "a"],
    "clicked": [0, 1, 1, 0],
    "minutes": [10.0, 20.0, 30.0, 60.0],
    "tags": [["x"], ["y", "x"], [], ["y"]],
    "next": ["b", "c", "a", "b"],
    "w": [1.0, 0.0, 2.0, 5.0],
}
FITTED = fit(
    [
        sf.Categorical("film"),
        sf.Label("clicked", task="binary"),
        sf.Label("next", task="multiclass", vocabulary="film"),
        sf.Label("tags", task="multilabel"),
        sf.Label("minutes", task="regression"),
        sf.Weight("w"),
    ],
    ROWS,
)
BATCH = FITTED.encode(ROWS)
FILMS = {"film": ROWS["film"]}


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return TabularMLP(FITTED, hidden=[8]).eval()


def test_the_loss_is_the_sum_of_the_weighted_losses_of_scikit_learn(network):
    outputs = {name: values.detach() for name, values in network(BATCH).items()}
    weighted = {"sample_weight": ROWS["w"]}
    by_tag = [log_loss(BATCH["y_tags"][:, tag], outputs["tags"][:, tag].sigmoid(), **weighted) for tag in (0, 1)]
    expected = (
        log_loss(ROWS["clicked"], outputs["clicked"].sigmoid(), **weighted)
        + log_loss(BATCH["y_next"], outputs["next"].softmax(1), labels=range(6), **weighted)
        + np.mean(by_tag)
        + mean_squared_error(BATCH["y_minutes"], outputs["minutes"], **weighted)
    )
    assert network.loss(outputs, BATCH).item() == pytest.approx(expected, rel=1e-5)
    assert network.loss(outputs, BATCH, torch.zeros(4)).item() == 0
    with pytest.raises(sf.SparkfeatError, match="give loss the whole batch"):
        network.loss(outputs, torch.zeros(4))


@pytest.mark.slow
def test_the_predictor_gives_a_dict_by_name_that_the_exported_graph_agrees_with(network, tmp_path):
    save_run(tmp_path, network, FITTED)
    predictor, outputs = Predictor.load(tmp_path), {name: values.detach() for name, values in network(BATCH).items()}
    predicted, probabilities = predictor.predict(FILMS), predictor.probabilities(FILMS)
    np.testing.assert_allclose(predicted["clicked"], outputs["clicked"].sigmoid(), atol=1e-6)
    np.testing.assert_allclose(predicted["tags"], outputs["tags"].sigmoid(), atol=1e-6)
    np.testing.assert_allclose(
        predicted["minutes"], outputs["minutes"] * np.std(ROWS["minutes"], ddof=1) + 30, atol=1e-4
    )
    assert {name: values.shape for name, values in probabilities.items()} == {
        "clicked": (4, 2),
        "next": (4, 6),
        "tags": (4, 2),
    }
    classes = {name: values.tolist() for name, values in predictor.classes.items()}
    assert classes == {"clicked": [0, 1], "next": [None] * 3 + ["a", "b", "c"], "tags": ["x", "y"], "minutes": []}

    predictor.export_onnx(tmp_path / "model.onnx")
    names = [f"prediction_{name}" for name in predicted]
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(names, FITTED.encode(FILMS))
    for values, expected in zip(found, (predicted | {"next": probabilities["next"]}).values(), strict=True):
        np.testing.assert_allclose(values, expected, atol=1e-5)


def test_the_next_item_is_never_the_unknown_one():
    fitted = FITTED.select(["film", "next"])
    network = TabularMLP(fitted, hidden=[])
    with torch.no_grad():
        network.layers[-1].bias.copy_(torch.tensor([0.0, 0, 99, 0, 0, 9]))
    assert Predictor(network, fitted).predict(FILMS).tolist() == ["c"] * 4


def test_a_head_grows_with_its_vocabulary_and_the_other_heads_stay(network):
    updated = update(FITTED, {"film": ["d", "e"]})
    before, after = network(BATCH), network.grow(updated)(updated.encode(ROWS))
    torch.testing.assert_close(after | {"next": after["next"][:, :6]}, before)
    torch.testing.assert_close(after["next"][:, 6:], before["next"][:, [1, 1]] - np.log(2))


def test_a_network_that_lacks_a_head_is_refused():
    class OneHead(torch.nn.Module):
        def forward(self, batch):
            return {"clicked": torch.zeros(4)}

    with pytest.raises(sf.SparkfeatError, match=r"each of the labels 'clicked', 'next'.* gave the keys \['clicked'\]"):
        Predictor(OneHead(), FITTED).predict(FILMS)
