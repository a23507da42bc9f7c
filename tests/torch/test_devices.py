"""What must hold on a GPU. `make test-gpu` runs these on one, and the other targets on the CPU.

The meta device has no values, so a step that runs there reads none, and so never waits for a device.
"""

import contextlib
import copy
import io
import os

import numpy as np
import onnxruntime
import pytest
import torch

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Loader, Predictor, TabularMLP
from tests.helpers import fit
from tests.torch.numbered import FITTED as NUMBERED
from tests.torch.numbered import rows_of

DEVICE = os.environ.get("SPARKFEAT_TEST_DEVICE", "cpu")
DATA = {"user": [1, 2, 3], "item": ["a", "b", "a"], "seen": [[1], [], [2, 1]], "n": [0.5, 2, 4], "l": [1.5, 3, 0]}
INPUTS = [sf.Categorical("user"), sf.Categorical("item"), sf.Sequence(sf.Categorical("seen")), sf.Numeric("n")]
FITTED = fit([*INPUTS, sf.Label("l", task="regression")], DATA)
OPTIONS = {"dim": {"user": 2, "item": 4}, "numeric": "piecewise", "id_dropout": 0.1}


@contextlib.contextmanager
def no_waiting(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("device", ["meta", DEVICE])
def test_a_training_step_does_not_wait_for_the_device(device):
    network = TabularMLP(FITTED, **OPTIONS).to(device)
    tower = network.embedding.select(["item", "n"])
    (batch,) = Loader(DATA, FITTED, device=device)
    for context in (contextlib.nullcontext(), no_waiting(device)):
        with context:
            (network.loss(network(batch), batch) + tower(batch).sum()).backward()
    assert {weight.grad.device.type for weight in network.parameters()} == {device}


@pytest.mark.parametrize("bad_id", [-1, 6, 1 << 32, (1 << 32) + 3, 1 << 62])
def test_a_bad_id_that_cannot_be_asked_about_is_no_row_even_in_32_bits(bad_id, monkeypatch):
    """CUDA's `index_select` cuts an index to 32 bits. A graph takes the same path as training on a GPU does."""
    monkeypatch.setattr("sparkfeat.torch.tables.in_graph", lambda: True)
    embed = FeatureEmbedding(FITTED.select(["user", "item"]), dim=2)
    embed.tables.by_width["2"].register_forward_pre_hook(lambda _, rows: rows[0] % (1 << 32))
    assert embed({"x_cat": torch.tensor([[5, 3]])}).shape == (1, 4)
    with pytest.raises(IndexError):
        embed({"x_cat": torch.tensor([[bad_id, 3]])})


@pytest.mark.parametrize("assign", [True, False])
def test_a_network_built_on_the_meta_device_loads_its_weights(assign):
    trained = TabularMLP(FITTED, **OPTIONS).eval().to(DEVICE)
    trained.embedding.load_vectors("user", [2], [[1.0, 2.0]], freeze=True)
    with torch.device("meta"):
        network = TabularMLP(FITTED, **OPTIONS).eval()
        other = FeatureEmbedding(fit(INPUTS, {**DATA, "user": [7, 8, 9]}), **OPTIONS)
    if not assign:
        network.to_empty(device=DEVICE)
    network.load_state_dict(trained.state_dict(), assign=assign)
    assert torch.equal(network(FITTED.encode(DATA)), trained(FITTED.encode(DATA)))
    torch.testing.assert_close(network.state_dict(), trained.state_dict())
    with pytest.raises(sf.SparkfeatError, match="other fitted features"):
        other.load_state_dict(trained.embedding.state_dict(), assign=assign)


@pytest.mark.slow
def test_a_network_on_the_device_is_exported_and_stays_there(tmp_path):
    network = TabularMLP(FITTED, **OPTIONS).to(DEVICE)
    predictor = Predictor(network, FITTED)
    predictor.export_onnx(tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, FITTED._inputs.encode(DATA))
    np.testing.assert_allclose(exported, predictor.predict(DATA), atol=1e-4)
    assert next(network.parameters()).device.type == DEVICE


def test_copying_ahead_changes_neither_the_batches_nor_the_position():
    loader = Loader({"n": list(range(9))}, NUMBERED, batch_size=2, device=DEVICE, pin_memory=DEVICE == "cuda")
    steps = [(batch["x_num"].device.type, loader.state_dict()["step"]) for batch in loader]
    assert steps == [(DEVICE, step) for step in (1, 2, 3, 4, 0)]
    assert rows_of(loader) == [[0, 1], [2, 3], [4, 5], [6, 7], [8]]


def test_fitted_features_in_a_checkpoint_pass_a_weights_only_load():
    torch.save({"hyper_parameters": {"fitted": FITTED}}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["hyper_parameters"]["fitted"]
    assert loaded.fingerprint == copy.deepcopy(FITTED).fingerprint == FITTED.fingerprint
    np.testing.assert_equal(loaded.encode(DATA), FITTED.encode(DATA))
    assert loaded.counts("item").tolist() == [0, 0, 0, 2, 1]
