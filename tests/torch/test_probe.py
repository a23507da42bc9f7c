"""A run refuses a network that computes something else, and takes every network that computes the same."""

import json
import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Predictor, TabularEnsemble, TabularMLP, load_run, probe, save_run

GOLDEN = Path(__file__).parents[1] / "golden" / "v6" / "run"
REFUSAL = "computes something else"


def make_rows(count=200):
    generator = np.random.default_rng(0)
    lengths = generator.integers(1, 6, count)
    return {
        "shop": generator.choice(list("abcdefg"), count).tolist(),
        "price": generator.normal(50, 9, count).tolist(),
        "age": generator.exponential(9, count).tolist(),
        "seen": [generator.choice(list("pqrs"), length).tolist() for length in lengths],
        "liked": [generator.integers(0, 2, length).tolist() for length in lengths],
        "size": generator.choice(list("SML"), count).tolist(),
        "bought": generator.integers(0, 2, count).tolist(),
    }


ROWS = make_rows()
INPUTS = [sf.Categorical("shop"), sf.Numeric("price"), sf.Numeric("age"), sf.Sequence(sf.Categorical("seen"))]


@pytest.fixture(scope="module")
def fitted():
    return sf.fit([*INPUTS, sf.Label("bought", task="binary")], ROWS)


class Net(nn.Module):
    """`act` is its activation, `before` changes the batch, and `after` the result."""

    def __init__(self, fitted, act=functional.relu, before=None, after=None):
        super().__init__()
        self.embed = FeatureEmbedding(fitted, dim=4)
        self.hidden = nn.Linear(self.embed.output_dim, 16)
        self.head = nn.Linear(16, 1)
        self.act, self.before, self.after = act, before, after

    def forward(self, batch):
        batch = batch | self.before(batch) if self.before else batch
        outputs = self.head(self.act(self.hidden(self.embed(batch))))[:, 0]
        return self.after(outputs, batch) if self.after else outputs


class Recurrent(nn.Module):
    def __init__(self, fitted, act=functional.relu):
        super().__init__()
        self.embed = FeatureEmbedding(fitted, dim=4)
        self.rnn = nn.GRU(4, 4, batch_first=True)
        self.act = act

    def forward(self, batch):
        steps, _ = self.embed.steps(batch, "seen")
        _, last = self.rnn(nn.utils.rnn.pack_padded_sequence(steps, batch["seen_length"], batch_first=True))
        return self.act(last[0]).sum(1)


class Attending(nn.Module):
    def __init__(self, fitted, act=functional.relu):
        super().__init__()
        self.embed = FeatureEmbedding(fitted, dim=4)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
        self.act = act

    def forward(self, batch):
        steps, mask = self.embed.steps(batch, "seen")
        return self.act(self.encoder(steps, src_key_padding_mask=~mask))


class Towers(nn.Module):
    """It gives a loss, over the pairs of rows."""

    def __init__(self, fitted, act=functional.relu):
        super().__init__()
        embed = FeatureEmbedding(fitted, dim=4)
        self.user = nn.Sequential(embed.select(["seen", "age"]), nn.BatchNorm1d(5), nn.Dropout(0.5))
        self.item = embed.select(["shop", "price"])
        self.act = act

    def forward(self, batch):
        logits = self.act(self.user(batch)) @ self.item(batch).T
        return functional.cross_entropy(logits, torch.arange(len(logits)))


def with_autocast(values, act):
    with torch.autocast("cpu", torch.bfloat16):
        return act(values @ torch.eye(16, dtype=values.dtype)).to(values.dtype)


# Each takes the fitted features and an activation.
NETWORKS = {
    "plain": Net,
    "recurrent": Recurrent,
    "attending": Attending,
    "towers": Towers,
    "reads the label": partial(Net, after=lambda outputs, batch: (outputs - batch["y"]) ** 2),
    "indexes by a kept column": partial(Net, after=lambda outputs, batch: outputs + torch.ones(2)[batch["group"]]),
    "reads kept floats": partial(Net, after=lambda outputs, batch: outputs + batch["a"].mean() + batch["b"]),
    "gives a dict and a tuple": partial(Net, after=lambda outputs, _: {"a": (outputs, None), "b": outputs > 0}),
    "gives NaN and inf": partial(
        Net, after=lambda outputs, _: torch.stack([outputs, outputs / 0, (-outputs).log()], 1)
    ),
    "dropout in evaluation": lambda fitted, act: Net(fitted, lambda values: functional.dropout(act(values), 0.1)),
    "NumPy's noise": partial(Net, after=lambda outputs, _: outputs + 0.01 * np.random.normal()),
    "autocast of its own": lambda fitted, act: Net(fitted, partial(with_autocast, act=act)),
}


def built(make, fitted, **options):
    torch.manual_seed(0)
    return make(fitted, **options)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_same_code_loads_and_another_activation_is_refused(name, fitted, tmp_path):
    save_run(tmp_path, built(NETWORKS[name], fitted, act=functional.relu), fitted)
    load_run(tmp_path, partial(NETWORKS[name], act=functional.relu))
    load_run(tmp_path, lambda fitted: NETWORKS[name](fitted, act=functional.relu).double())
    with pytest.raises(sf.SparkfeatError, match=REFUSAL):
        load_run(tmp_path, partial(NETWORKS[name], act=torch.tanh))


CHANGES = {
    "gelu": {"act": functional.gelu},
    "leaky": {"act": functional.leaky_relu},
    "scale": {"after": lambda outputs, _: outputs * 1.002},
    "shift": {"after": lambda outputs, _: outputs + 0.002},
    "sigmoid": {"after": lambda outputs, _: outputs.sigmoid()},
    "shape": {"after": lambda outputs, _: torch.stack([outputs, outputs], 1)},
    "a dict": {"after": lambda outputs, _: {"logits": outputs}},
    "swapped numbers": {"before": lambda batch: {"x_num": batch["x_num"].flip(1)}},
    "clipped tails": {"before": lambda batch: {"x_num": batch["x_num"].clamp(-2.5, 2.5)}},
    "unknown as the first id": {"before": lambda batch: {"x_cat": batch["x_cat"].clamp(min=3)}},
    "fewer steps": {"before": lambda batch: {"seen_length": batch["seen_length"].clamp(max=10)}},
    "random": {"act": lambda values: functional.dropout(values.relu(), 0.1)},
    "fails": {"after": lambda outputs, batch: outputs + batch["other"]},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_small_change_of_code_is_refused(change, fitted, tmp_path):
    save_run(tmp_path, built(Net, fitted), fitted)
    with pytest.raises(sf.SparkfeatError, match=f"{REFUSAL} than the one in {tmp_path}.*code that it was trained with"):
        Predictor.load(tmp_path, partial(Net, **CHANGES[change]))


def test_code_that_was_only_rewritten_loads(fitted, tmp_path):
    network = built(Net, fitted)
    save_run(tmp_path, network, fitted)
    rewritten = partial(Net, act=lambda values: (values + values.abs()) / 2, after=lambda outputs, _: outputs[:, None])
    expected = Predictor(network, fitted).predict(ROWS)
    np.testing.assert_allclose(Predictor.load(tmp_path, rewritten).predict(ROWS), expected, rtol=1e-6)


def test_a_built_in_network_that_was_changed_by_hand_is_not_rebuilt_as_it_was(fitted, tmp_path):
    def changed(fitted):
        network = TabularMLP(fitted)
        network.layers[1] = nn.Tanh()
        return network

    save_run(tmp_path, changed(fitted), fitted)
    with pytest.raises(sf.SparkfeatError, match="changed after it was built.*network="):
        load_run(tmp_path)
    load_run(tmp_path, changed)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("numeric", [None, "fine", "periodic"])
def test_weights_pass_between_dtypes(dtype, numeric, tmp_path):
    fitted = sf.fit([*INPUTS, sf.Label("bought", task="binary"), sf.Label("size", task="multiclass")], ROWS)
    make = partial(TabularEnsemble, members=2, hidden=[16], numeric=numeric)
    network = built(make, fitted)
    with torch.no_grad():
        for weight in network.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    save_run(tmp_path / "float32", network, fitted)
    save_run(tmp_path / "other", load_run(tmp_path / "float32", make(fitted).to(dtype))[0], fitted)
    assert next(load_run(tmp_path / "other")[0].parameters()).dtype == torch.float32


def test_the_settings_of_the_process_do_not_count(fitted, tmp_path):
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        save_run(tmp_path, built(Net, fitted), fitted)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 2)
        torch.set_default_dtype(torch.float64)
        load_run(tmp_path, Net)
        with pytest.raises(sf.SparkfeatError, match=REFUSAL):
            load_run(tmp_path, partial(Net, **CHANGES["scale"]))
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("medium")
        load_run(tmp_path, Net)
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


def test_a_network_that_loses_digits_loads_in_another_dtype(tmp_path):
    fitted = sf.fit([sf.Numeric("time", scale="none")], {"time": np.linspace(1.7e9, 1.7e9 + 9e4, 99)})

    def make(fitted):
        return nn.Sequential(FeatureEmbedding(fitted), nn.BatchNorm1d(1), nn.Linear(1, 4))

    network = built(make, fitted)
    network[1].running_mean.fill_(1.7e9)
    network[1].running_var.fill_(1e9)
    save_run(tmp_path, network, fitted)
    assert load_run(tmp_path, make(fitted).double())[0][2].weight.dtype == torch.float64


def test_a_random_network_passes_with_other_random_numbers(fitted, tmp_path):
    def make(fitted, skipped=0):  # As on another device, whose generator gives other numbers for a seed.
        return Net(fitted, lambda values: (torch.rand(skipped), functional.dropout(values.relu(), 0.3))[1])

    save_run(tmp_path, built(make, fitted), fitted)
    for skipped in (1, 2, 3):
        assert not load_run(tmp_path, partial(make, skipped=skipped))[0].training


class Restless(nn.Module):
    """It changes all that it can, even in evaluation mode."""

    def __init__(self, fitted):
        super().__init__()
        self.layers = nn.Sequential(FeatureEmbedding(fitted, dim=4), nn.BatchNorm1d(10), nn.Dropout())
        self.register_buffer("rows", torch.zeros(()))
        self.generator = torch.Generator()
        self.calls = 0

    def forward(self, batch):
        self.calls += 1
        self.rows += len(batch["x_num"])
        self.cache = batch["x_num"].mul_(2)
        noise = torch.rand(()) + torch.rand((), generator=self.generator) + random.random() + np.random.random()
        return self.layers(batch) + self.rows + noise


def test_a_probe_leaves_no_trace(fitted):
    network = Restless(fitted)
    network.layers[1].eval()

    def everything():
        return [
            [module.training for module in network.modules()],
            {name: values.tolist() for name, values in network.state_dict().items()},
            [id(buffer) for buffer in network.buffers()],
            (network.calls, hasattr(network, "cache"), torch.is_grad_enabled()),
            (torch.get_rng_state().tolist(), network.generator.get_state().tolist()),
            (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        ]

    before = everything()
    recorded = probe.record(network, fitted.layout)
    assert recorded["outputs"]
    assert probe.difference(network, recorded) is None
    assert everything() == before


def test_the_batch_holds_no_row_of_the_data(fitted):
    made_up = probe.record(Net(fitted), fitted.layout)["batch"]["x_num"].numpy()
    assert not set(map(tuple, made_up)) & set(map(tuple, fitted.encode(ROWS)["x_num"]))


def test_long_sequences_with_their_labels_make_a_small_probe(tmp_path):
    steps = [sf.Categorical("seen"), sf.Label("liked", task="binary")]
    fitted = sf.fit([sf.Sequence(step, max_length=50_000) for step in steps], ROWS)

    class Tagger(nn.Module):
        def __init__(self, fitted, scale=1):
            super().__init__()
            self.embed, self.places, self.scale = FeatureEmbedding(fitted, dim=1), torch.ones(50_000), scale

        def forward(self, batch):
            return self.embed.steps(batch, "seen")[0][..., 0] * self.places * self.scale

    save_run(tmp_path, Tagger(fitted), fitted)
    assert sum(file.stat().st_size for file in tmp_path.glob("model/*.*")) < 50_000
    load_run(tmp_path, Tagger)
    with pytest.raises(sf.SparkfeatError, match=REFUSAL):
        load_run(tmp_path, partial(Tagger, scale=2))


def test_a_network_that_takes_no_batch_is_known_by_its_activations(fitted, tmp_path):
    def make(_, act=nn.ReLU):
        return nn.Sequential(nn.Linear(2, 2), act())

    save_run(tmp_path, make(fitted), fitted)
    load_run(tmp_path, make)
    with pytest.raises(sf.SparkfeatError, match="layer '1' is nn.Tanh, where the saved network had nn.ReLU"):
        load_run(tmp_path, partial(make, act=nn.Tanh))


RANK = """
import datetime, sys, torch, torch.distributed as dist
import sparkfeat as sf
from sparkfeat.torch import load_run, save_run
from tests.torch.test_probe import INPUTS, ROWS, Net

folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/group", datetime.timedelta(seconds=120), 2, rank)
fitted = sf.fit(INPUTS, ROWS)
summing = Net(fitted, after=lambda outputs, _: (dist.all_reduce(outputs), outputs)[1])
wrapping = torch.nn.Sequential(torch.nn.parallel.DistributedDataParallel(Net(fitted)))
if rank == 0:
    for network in (summing, wrapping):
        save_run(f"{folder}/run", network, fitted)
        load_run(f"{folder}/run", network)
total = torch.tensor(rank + 1)
dist.all_reduce(total)
assert total == 3
"""


@pytest.mark.slow
def test_one_rank_saves_and_loads_a_network_that_talks_to_the_others(tmp_path):
    root = Path(__file__).parents[2]
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(tmp_path), str(rank)], cwd=root) for rank in (0, 1)]
    assert [rank.wait() for rank in ranks] == [0, 0]


def test_a_stored_run_of_version_3_opens_and_knows_its_code():
    expected = json.loads((GOLDEN / "expected.json").read_text())
    assert json.loads((GOLDEN / "model" / "model.json").read_text())["version"] == 3
    np.testing.assert_allclose(Predictor.load(GOLDEN, Net).predict(expected["rows"]), expected["predictions"], 1e-5)
    with pytest.raises(sf.SparkfeatError, match=REFUSAL):
        Predictor.load(GOLDEN, partial(Net, act=torch.tanh))
