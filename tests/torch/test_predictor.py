from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
import torch

import sparkfeat as sf
from sparkfeat.torch import FeatureEmbedding, Predictor, TabularMLP, load_run, save_run
from tests.helpers import fit

DATA = {
    "c": ["a", "a", "b", None, "c"],
    "d": [1, 2, 3, 4, 4],
    "n": [1.0, 2.0, None, 4.0, 9.0],
    "tags": [["a", "b"], [], None, ["z", "a", "a", "b"], ["c"]],
    "series": [[1.0], [2.0, 3.0], [], None, [1.0] * 7],
}
LABELS = {"binary": list("nynyy"), "multiclass": list("zxyzx"), "regression": [1e9 + n for n in range(5)]}
INPUTS = [
    sf.Categorical("c"),
    sf.Categorical("d", oov_buckets=500),
    sf.Numeric("n"),
    sf.Sequence(sf.Categorical("tags")),
    sf.Sequence(sf.Numeric("series"), max_length=3),
]
ROWS = pa.table(DATA).to_pylist()


def saved(folder, task="binary", build=None):
    """Returns the network's own outputs."""
    fitted = fit([*INPUTS, sf.Label("l", task=task)], {**DATA, "l": LABELS[task]})
    torch.manual_seed(0)
    options = {"binary": {"numeric": "piecewise"}, "multiclass": {"pooling": "max", "numeric": "periodic"}}
    network = (build(fitted) if build else TabularMLP(fitted, hidden=[8], **options.get(task, {}))).eval()
    save_run(folder, network, fitted)
    return network(fitted.encode(DATA)).detach().double()


def own_network(fitted, outputs=1):
    embed = FeatureEmbedding(fitted)
    return torch.nn.Sequential(embed, torch.nn.Dropout(), torch.nn.Linear(embed.output_dim, outputs))


@pytest.mark.parametrize("data", [DATA, ROWS, pa.table(DATA), pd.DataFrame(DATA), {**DATA, "l": [None] * 5}])
def test_a_binary_label_gives_probabilities_from_any_form_of_rows(data, tmp_path):
    expected = saved(tmp_path).sigmoid().numpy()
    predictor = Predictor.load(tmp_path)
    np.testing.assert_allclose(predictor.predict(data), expected)
    np.testing.assert_allclose(predictor.probabilities(data), np.c_[1 - expected, expected])
    assert (predictor.classes.tolist(), predictor.predict([]).shape) == (["n", "y"], (0,))


def test_classes_are_decoded_and_values_unscaled(tmp_path):
    logits = saved(tmp_path, "multiclass")
    assert Predictor.load(tmp_path).predict(ROWS).tolist() == ["xyz"[n] for n in logits.argmax(1)]
    values = saved(tmp_path, "regression").numpy()
    np.testing.assert_allclose(Predictor.load(tmp_path).predict(ROWS) - 1e9, 2 + values * 2.5**0.5, atol=1e-6)
    with pytest.raises(sf.SparkfeatError, match="Use predict"):
        Predictor.load(tmp_path).probabilities(ROWS)


def test_your_own_network_is_copied_or_built(tmp_path):
    expected = saved(tmp_path, build=own_network)[:, 0].sigmoid()
    built = Predictor.load(tmp_path, own_network)
    mine = own_network(built.fitted)
    for predictor in (built, Predictor.load(tmp_path, network=mine)):
        np.testing.assert_allclose(predictor.predict(ROWS), expected)
    assert mine.training


def test_other_features_or_another_pooling_are_refused(tmp_path):
    saved(tmp_path, "multiclass")
    with pytest.raises(sf.SparkfeatError, match="trained with the pooling.*max"):
        Predictor.load(tmp_path, lambda fitted: TabularMLP(fitted, hidden=[8], numeric="periodic"))
    with pytest.raises(sf.SparkfeatError, match="other fitted features"):
        Predictor(TabularMLP(Predictor.load(tmp_path).fitted), fit(INPUTS, DATA))


def test_a_sequence_of_labels_gives_a_class_for_each_step(tmp_path):
    class Tagger(torch.nn.Module):
        def forward(self, batch):
            return torch.nn.functional.one_hot(batch["s"] % 2, 2).float()

    features = [sf.Sequence(sf.Categorical("s")), sf.Sequence(sf.Label("l", task="multiclass"))]
    save_run(tmp_path, Tagger(), fit(features, {"s": [["a", "b"]], "l": [["x", "y"]]}))
    assert Predictor.load(tmp_path, Tagger()).predict({"s": [["a", "b", "a"]]}).tolist() == [["y", "x", "y"]]


def test_threads_share_a_predictor_and_many_rows_keep_their_order(tmp_path):
    expected = saved(tmp_path).sigmoid().numpy()
    predictor = Predictor.load(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda row: predictor.predict([row])[0], ROWS * 40))
    np.testing.assert_allclose(found, np.tile(expected, 40), atol=1e-6)
    np.testing.assert_allclose(predictor.predict(ROWS * 2000), np.tile(expected, 2000), atol=1e-6)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{key: value for key, value in ROWS[0].items() if key != "n"}], "Column 'n' is not in"),
        ([ROWS[0], {"c": "a"}], "Row 1 has no field 'd'"),
        ([{**ROWS[0], "n": "many"}], "'n' must hold numbers.*'many'"),
        ([{**ROWS[0], "c": ["a"]}], "'c' must hold one value"),
        (ROWS[0], "put its dict in a list"),
    ],
)
def test_bad_rows_are_named(rows, message, tmp_path):
    saved(tmp_path)
    with pytest.raises(sf.SparkfeatError, match=message):
        Predictor.load(tmp_path).predict(rows)


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_damage_to_any_file_of_the_run_is_named(damage, tmp_path):
    saved(tmp_path)
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        content = path.read_bytes()
        damage(path)
        with pytest.raises(sf.SparkfeatError, match=path.name):
            Predictor.load(tmp_path)
        path.write_bytes(content)


def test_outputs_of_a_wrong_shape_or_nan_are_refused(tmp_path):
    saved(tmp_path, build=lambda fitted: own_network(fitted, 2))
    with pytest.raises(sf.SparkfeatError, match=r"shape \[rows\], but gave \[5, 2\]"):
        Predictor.load(tmp_path, lambda fitted: own_network(fitted, 2)).predict(ROWS)

    def diverged(fitted):
        torch.nn.init.constant_((network := own_network(fitted, 3))[2].bias, torch.nan)
        return network

    saved(tmp_path, "multiclass", diverged)
    with pytest.raises(sf.SparkfeatError, match="gave nan for row 0"):
        Predictor.load(tmp_path, diverged).predict(ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("task", LABELS)
def test_exported_graphs_take_any_number_of_rows_and_steps(task, tmp_path):
    saved(tmp_path, task)
    predictor = Predictor.load(tmp_path)
    graph = predictor.export().module()
    predictor.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.get_modelmeta().custom_metadata_map == {"sparkfeat.fingerprint": predictor.fitted.fingerprint}
    assert b"sparkfeat/torch" not in (tmp_path / "model.onnx").read_bytes()
    for rows in (*([row] for row in ROWS), ROWS * 3):
        expected = predictor.probabilities(rows) if task == "multiclass" else predictor.predict(rows)
        batch = predictor.fitted.encode(rows)
        np.testing.assert_allclose(session.run(["prediction"], batch)[0], expected, rtol=0, atol=1e-5)
        found = graph({key: torch.from_numpy(values) for key, values in batch.items()})
        np.testing.assert_allclose(found.detach(), expected, rtol=0, atol=1e-5)
    batch["x_cat"][0, 0] = predictor.fitted.cardinalities["c"]
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, batch)


def test_one_long_sequence_pads_no_other_row(tmp_path):
    saved(tmp_path)
    (network, fitted), sizes = load_run(tmp_path), []
    predictor = Predictor(network, fitted)
    network.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0]["tags"].numel()))
    long_row = ROWS[0] | {"tags": ["a"] * 1_000_000}
    predictions = predictor.predict([*ROWS * 20, long_row, *ROWS * 20])
    assert sum(sizes) < 1_001_000
    assert predictions[-5:] == pytest.approx(predictor.predict(ROWS), abs=1e-6)
