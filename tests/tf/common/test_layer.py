import json

import numpy as np
import pytest
import tensorflow as tf

import sparkfeat as sf
from sparkfeat.tf import feature_layer, make_dataset
from tests.helpers import GOLDEN, fit, write_parquet

DATA = {"a": list("xxy"), "b": list("yzz"), "n": [1.0, 2.0, 3.0], "l": [0, 0, 1]}
FEATURES = [sf.Numeric("n"), *(sf.Categorical(c, vocabulary="v") for c in "ab"), sf.Label("l", task="binary")]
FITTED = fit(FEATURES, DATA)
X = {"n": np.float32([0.5, 1]), "a": np.int64([3, 2]), "b": np.int64([5, 1])}


def network(fitted):
    layer = feature_layer(fitted)
    inputs = layer.make_inputs()
    return tf.keras.Model(inputs, tf.keras.layers.Dense(1)(layer(inputs))), layer


def test_the_output_is_each_row_of_a_shared_table_and_then_the_numbers():
    layer = feature_layer(FITTED, dim=2)
    (table,) = layer.get_weights()
    assert (table.shape, layer.output_dim, table[3:].all()) == ((6, 2), 5, True)
    assert layer(X).numpy().tolist() == [[*table[3], *table[5], 0.5], [0, 0, 0, 0, 1]]
    assert np.array_equal(layer({name: one[:, None] for name, one in X.items()}), layer({"x": X}))


@pytest.mark.parametrize("pooling", ["mean", "sum", "max"])
def test_a_row_gives_the_same_output_in_any_batch(fitted, raw, pooling):
    layer = feature_layer(fitted, pooling=pooling)
    alone, together = (np.vstack([layer(b["x"]) for b in make_dataset(raw, fitted, batch_size=n)]) for n in (1, 6))
    assert together.shape == (6, layer.output_dim)
    np.testing.assert_allclose(alone, together, atol=1e-6, equal_nan=False)


def test_lists_in_step_are_pooled_each_alone_and_the_transformer_is_refused():
    lists = [sf.Sequence(sf.Categorical("seen")), sf.Sequence(sf.Numeric("paid", scale="none"), in_step_with="seen")]
    fitted = fit(lists, {"seen": [["tea", "jam"]], "paid": [[1.0, 2.0]]})
    x = {"seen": np.int64([[2, 2]]), "paid": np.float32([[1, 2]])}
    x |= {"seen_length": np.int64([2]), "paid_length": np.int64([2])}
    assert feature_layer(fitted, dim=2)(x).numpy().tolist() == [[0, 0, 1.5]]
    for pooling in ("transformer", {"seen": "transformer"}):
        with pytest.raises(sf.SparkfeatError, match="'transformer'"):
            feature_layer(fitted, pooling=pooling)


def test_a_model_of_every_kind_is_saved_and_loaded(fitted, raw, tmp_path):
    model, _ = network(fitted)
    model.save(tmp_path / "model.keras")
    inputs = make_dataset(raw, fitted, batch_size=4).map(lambda batch: batch["x"])
    loaded = tf.keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded.predict(inputs, verbose=0), model.predict(inputs, verbose=0))


def test_the_tables_learn_in_keras_fit(tmp_path):
    model, layer = network(FITTED)
    before = layer.table("a").numpy()
    dataset = make_dataset(write_parquet(tmp_path / "a", DATA), FITTED, batch_size=2)
    model.compile(tf.keras.optimizers.Adam(0.1), tf.keras.losses.BinaryCrossentropy(from_logits=True))
    losses = model.fit(dataset.map(lambda batch: (batch["x"], batch["y"])), epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    assert (layer.table("a").numpy() != before).all(1).tolist() == [False] * 3 + [True] * 3


@pytest.mark.parametrize("id_", [-1, 6])
def test_an_id_outside_its_table_is_refused(id_):
    layer, x = feature_layer(FITTED), X | {"b": np.int64([3, id_])}
    with pytest.raises(ValueError, match=f"'b' got id {id_}, but its table has 6 rows"):
        layer(x)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"'b\\?' got id"):
        tf.function(layer)(x)
    assert np.isnan(tf.function(layer, jit_compile=True)(x)).any(axis=1).tolist() == [False, True]


@pytest.mark.parametrize(("x", "message"), [({"n": X["n"]}, "key 'a'"), (X | {"a": X["n"]}, "a must be int64")])
def test_other_inputs_are_refused(x, message):
    with pytest.raises(ValueError, match=message):
        feature_layer(FITTED)(x)


def test_weights_from_another_vocabulary_of_the_same_size_are_refused(tmp_path):
    network(FITTED)[0].save_weights(path := str(tmp_path / "model.weights.h5"))
    network(FITTED)[0].load_weights(path)
    with pytest.raises(ValueError, match="other fitted features"):
        network(fit(FEATURES, DATA | {"a": list("wwy")}))[0].load_weights(path)


def test_a_stored_layer_keeps_opening():
    config = json.loads((GOLDEN / "v1" / "keras-layer.json").read_text())
    layer = tf.keras.layers.deserialize(config)
    layer.load_own_variables(
        {"fingerprint": list(bytes.fromhex(FITTED.fingerprint)), "0": np.eye(6, 4, -3, np.float32)}
    )
    assert layer(X).numpy().tolist() == [[1, 0, 0, 0, 0, 0, 1, 0, 0.5], [0] * 8 + [1]]
