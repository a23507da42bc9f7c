import json
import subprocess
import sys

import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import sparkfeat as sf
from sparkfeat.tf import feature_layer, make_client_data, make_dataset, nest
from sparkfeat.workflow.demos.federated import ending_workers
from tests.helpers import ROOT, fit, write_parquet
from tests.pages import TF_PAGES, run_page

RANDOM = np.random.default_rng(0)
DATA = {name: RANDOM.integers(0, 3, 600) for name in "abc"} | {name: RANDOM.normal(size=600) for name in "defg"}
DATA |= {"y": (DATA["a"] + (DATA["d"] > 1)) % 3, "client": np.arange(600) % 3}
FITTED = fit([*map(sf.Categorical, "abc"), *map(sf.Numeric, "defg"), sf.Label("y", task="multiclass")], DATA)


@pytest.fixture(scope="module", autouse=True)
def _workers():
    with ending_workers():
        yield


@pytest.fixture
def path(tmp_path):
    return write_parquet(tmp_path / "a.parquet", DATA, row_group_size=250)


def averaging(network, spec):
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return tff.learning.algorithms.build_weighted_fed_avg(
        lambda: tff.learning.models.from_keras_model(network(), loss, input_spec=spec),
        client_optimizer_fn=tff.learning.optimizers.build_sgdm(0.5),
    )


def embedding_network(fitted):
    layer = feature_layer(fitted)
    inputs = layer.make_inputs()
    return tf.keras.Model(inputs, tf.keras.layers.Dense(3)(layer(inputs)))


def train(process, datasets, rounds):
    state, scores = process.initialize(), []
    for _ in range(rounds):
        result = process.next(state, datasets)
        state = result.state
        scores.append(result.metrics["client_work"]["train"])
    return scores


def test_seven_features_and_three_classes_train_by_federated_averaging(path):
    clients = make_client_data(path, FITTED, client_column="client", batch_size=20, shuffle=True)
    spec = make_dataset(path, FITTED, batch_size=20).element_spec
    assert (clients.client_ids, clients.element_type_structure, list(spec["x"])) == (list("012"), spec, list("abcdefg"))
    datasets = list(map(clients.create_tf_dataset_for_client, clients.client_ids))
    scores = train(averaging(lambda: embedding_network(FITTED), spec), datasets, 5)
    assert [one["num_examples"] for one in scores] == [600] * 5
    assert scores[-1]["loss"] < 0.7 * scores[0]["loss"]


def test_nest_feeds_a_plain_keras_model():
    flat = tf.data.Dataset.from_tensor_slices({name: np.float32(DATA[name])[:, None] for name in "abcdefgy"})
    nested = nest(flat.batch(50), label="y")

    def network():
        inputs = {name: tf.keras.Input((1,)) for name in "abcdefg"}
        return tf.keras.Model(inputs, tf.keras.layers.Dense(3)(tf.keras.layers.concatenate(list(inputs.values()))))

    scores = train(averaging(network, nested.element_spec), [nested], 3)
    assert scores[-1]["loss"] < scores[0]["loss"]


def test_each_client_has_its_own_rows_also_inside_tff(path):
    clients = make_client_data(path, FITTED, client_column="client", batch_size=64)
    expected = FITTED.encode(DATA)["x_num"][1::3, 0]
    for dataset in (clients.create_tf_dataset_for_client("1"), clients.dataset_computation("1")):
        np.testing.assert_array_equal(np.concatenate([batch["x"]["d"] for batch in dataset]), expected)
    with pytest.raises(tf.errors.InvalidArgumentError):
        clients.serializable_dataset_fn("7")


def test_each_round_has_its_own_order(path):
    tf.random.set_seed(None)
    clients = make_client_data(path, FITTED, client_column="client", batch_size=200, shuffle=True)
    dataset = clients.create_tf_dataset_for_client("0")
    first_batch = tff.tensorflow.computation(
        lambda batches: batches.get_single_element()["x"]["d"],
        tff.SequenceType(tff.types.tensorflow_to_type(dataset.element_spec)),
    )
    first, second = first_batch(dataset).tolist(), first_batch(dataset).tolist()
    assert first != second
    assert sorted(first) == sorted(second)


def test_every_kind_gives_the_batches_of_make_dataset(fitted, table, tmp_path):
    path = write_parquet(tmp_path / "a", table.append_column("client", [["вес"] * 6]))
    dataset = make_client_data(path, fitted, client_column="client", batch_size=4).create_tf_dataset_for_client("вес")
    expected = make_dataset(path, fitted, batch_size=4)
    assert dataset.element_spec == expected.element_spec
    tf.nest.map_structure(np.testing.assert_array_equal, list(dataset), list(expected))


def test_awkward_names_and_sequences_go_through_a_round(table, raw):
    features = [*map(sf.Categorical, ["a.b", "a_b", "user id", "class", "_c0"]), *map(sf.Numeric, ["вес", "back`tick"])]
    fitted = fit([*features, sf.Sequence(sf.Categorical("my tags")), sf.Label("target", task="multiclass")], table)
    clients = make_client_data(raw, fitted, client_column="target", batch_size=2)
    process = averaging(lambda: embedding_network(fitted), clients.element_type_structure)
    assert train(process, list(map(clients.create_tf_dataset_for_client, "01")), 1)[0]["num_examples"] == 6


def test_a_row_with_no_client_is_refused(tmp_path):
    path = write_parquet(tmp_path / "a", DATA | {"client": [None] + ["k"] * 599})
    with pytest.raises(sf.SparkfeatError, match="'client' has nulls"):
        make_client_data(path, FITTED, client_column="client", batch_size=1)


def test_the_flights_job_learns_and_leaves_no_worker(tmp_path):
    def workers():
        return {one.pid for one in psutil.process_iter(["name"]) if one.info["name"] == "worker_binary"}

    before = workers()
    command = [sys.executable, ROOT / "jobs" / "federated.py", "--output", tmp_path, "--rounds", "3"]
    subprocess.run(command, check=True, timeout=600)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["clients"], workers() - before) == (16, set())
    assert metrics["history"][-1]["loss"] < metrics["history"][0]["loss"]
    assert metrics["test_auc"] > 0.68


@pytest.mark.parametrize("page", TF_PAGES["federated"], ids=lambda page: page.stem)
def test_the_docs(page, spark, folder):
    assert run_page(page, spark, folder)
