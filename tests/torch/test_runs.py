import pytest
import torch

import sparkfeat as sf
from sparkfeat.io.replacing import Replacement
from sparkfeat.torch import FeatureEmbedding, TabularMLP, load_run, save_run
from tests.helpers import fit

DATA = {"c": list("aab"), "l": [0, 1, 1]}
FEATURES = [sf.Categorical("c"), sf.Label("l", task="binary")]
FITTED, OTHER = fit(FEATURES, DATA), fit(FEATURES, {**DATA, "c": list("abb")})


def own_network():
    return torch.nn.Sequential(FeatureEmbedding(FITTED, dim=2), torch.nn.BatchNorm1d(2)).eval()


def test_an_mlp_comes_back_with_its_features(tmp_path):
    network = TabularMLP(FITTED, hidden=[3], dim=lambda n: n).eval()
    save_run(tmp_path, network, FITTED)
    loaded, fitted = load_run(tmp_path)
    assert torch.equal(loaded(fitted.encode(DATA)), network(FITTED.encode(DATA)))


def test_your_own_network_loads_into_one_that_you_build(tmp_path):
    network = own_network()
    save_run(tmp_path, network, FITTED)
    torch.testing.assert_close(load_run(tmp_path, own_network())[0].state_dict(), network.state_dict())
    with pytest.raises(sf.SparkfeatError, match="network="):
        load_run(tmp_path)
    with pytest.raises(sf.SparkfeatError, match="saved shape"):
        load_run(tmp_path, TabularMLP(FITTED))


def test_a_network_is_not_saved_with_other_features(tmp_path):
    with pytest.raises(sf.SparkfeatError, match="other fitted features"):
        save_run(tmp_path, own_network(), OTHER)


def test_a_killed_save_leaves_the_model_before(tmp_path, monkeypatch):
    save_run(tmp_path, TabularMLP(FITTED), FITTED)

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Replacement, "commit", die)
        patch.setattr(Replacement, "__exit__", lambda *_: None)  # A kill leaves no time to clear up.
        with pytest.raises(KeyboardInterrupt):
            save_run(tmp_path, TabularMLP(OTHER), OTHER)
    assert load_run(tmp_path)[1].fingerprint == FITTED.fingerprint
    save_run(tmp_path, TabularMLP(OTHER), OTHER)
    assert len(list((tmp_path / "model").iterdir())) == 3


def test_damaged_weights_are_named(tmp_path):
    save_run(tmp_path, TabularMLP(FITTED), FITTED)
    (path,) = tmp_path.rglob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(sf.SparkfeatError, match=f"{path.name} is damaged"):
        load_run(tmp_path)
