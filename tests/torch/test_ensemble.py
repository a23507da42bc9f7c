import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Predictor, TabularEnsemble, save_run

ROWS = {"item": ["a", "b", "c"], "price": [1.0, 2.0, 9.0], "sold": [0, 1, 1], "next": ["b", "c", "a"], "w": [1, 0, 3]}
ROWS["tags"] = [["x"], [], ["x", "y"]]
INPUTS = [sf.Categorical("item", vocabulary="items"), sf.Numeric("price", scale="quantile")]
LABELS = [sf.Label("sold", task="binary"), sf.Label("next", task="multiclass", vocabulary="items")]
FITTED = sf.fit([*INPUTS, *LABELS, sf.Label("tags", task="multilabel"), sf.Weight("w")], ROWS)
BATCH = {key: torch.from_numpy(values) for key, values in FITTED.encode(ROWS).items()}


@pytest.fixture
def network():
    torch.manual_seed(0)
    network = TabularEnsemble(FITTED, members=3, hidden=[8], dropout=0)
    torch.nn.init.normal_(network.embedding.numbers.rises)
    return network


def test_it_predicts_the_mean_of_members_that_differ(network):
    members, mean = network.train()(BATCH), network.eval()(BATCH)
    for name in ("sold", "next", "tags"):
        torch.testing.assert_close(members[name].mean(0), mean[name])
        assert not torch.allclose(members[name][0], members[name][1])


def test_its_loss_in_training_is_the_mean_of_the_members_losses(network):
    outputs = network.train()(BATCH)
    each = [network.loss({name: values[member] for name, values in outputs.items()}, BATCH) for member in range(3)]
    torch.testing.assert_close(network.loss(outputs, BATCH), torch.stack(each).mean())
    by_row = functional.binary_cross_entropy_with_logits(
        outputs["sold"], BATCH["y_sold"].expand(3, 3), reduction="none"
    )
    loss_of_sold = network.loss({"sold": outputs["sold"]}, BATCH)
    torch.testing.assert_close(loss_of_sold, by_row.mean(0) @ torch.tensor([0.25, 0, 0.75]))


def test_it_grows_and_predicts_as_before(network):
    grown = network.eval().grow(sf.update(FITTED, {"item": ["d", "e"], "next": ["d", "a"]}))
    before, after = network(BATCH), grown(BATCH)
    assert after["next"].shape[1] == before["next"].shape[1] + 2
    torch.testing.assert_close(after["next"][:, :-2], before["next"])
    torch.testing.assert_close(after["tags"], before["tags"])


@pytest.mark.slow
def test_a_saved_run_and_its_onnx_graph_predict_the_same(network, tmp_path):
    save_run(tmp_path, network, FITTED)
    rows = {"item": ["a", "new", "c", "b", "a"], "price": [1.5, np.nan, -4.0, 1e6, 8.0]}
    expected = Predictor(network, FITTED).predict(rows)
    predictor = Predictor.load(tmp_path)
    np.testing.assert_array_equal(predictor.predict(rows)["tags"], expected["tags"])

    predictor.export_onnx(tmp_path / "model.onnx", raw=True)
    session = onnxruntime.InferenceSession(str(tmp_path / "model.onnx"))
    for count in (1, 5):
        inputs = {name: np.array(values[:count]) for name, values in rows.items()} | {
            "item_is_null": np.zeros(count, bool)
        }
        for name in ("sold", "tags"):
            np.testing.assert_allclose(
                session.run([f"prediction_{name}"], inputs)[0], expected[name][:count], atol=1e-5
            )


def test_fine_pieces_go_to_the_values_of_a_column_that_is_mostly_zeros():
    fitted = sf.fit([sf.Numeric("gain", scale="none")], {"gain": [0.0] * 900 + list(range(1, 101))})
    numbers = FeatureEmbedding(fitted, dim=1, numeric="fine").numbers
    with torch.no_grad():
        for weight, value in [(numbers.slope, 0), (numbers.bias, 0), (numbers.rises, 1)]:
            weight.fill_(value)
    pieces_passed = numbers(torch.tensor([[-5.0], [0.0], [100.0], [1e30]])).flatten().tolist()
    assert pieces_passed[:2] == [0, 0]
    assert pieces_passed[2] == pytest.approx(pieces_passed[3])
    assert pieces_passed[3] >= 60
