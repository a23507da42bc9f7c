"""Federated averaging over the flights, with a client for each carrier."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tensorflow as tf
import tensorflow_federated as tff

from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.metrics.ranking import area_under_curve
from sparkfeat.storage.paths import Location
from sparkfeat.tf import feature_layer, make_client_data, make_dataset
from sparkfeat.workflow.demos.flights import flights_config, write_flights
from sparkfeat.workflow.jobs.session import spark_session
from sparkfeat.workflow.jobs.steps import fit
from sparkfeat.workflow.training.report import write_json

logger = logging.getLogger("sparkfeat")


def federated(output: Path, rounds: int) -> None:
    config = flights_config(output)
    with spark_session(config.spark) as spark:
        write_flights(spark, config, output)
        fit(config)
    fitted = config.load_fitted()
    clients = make_client_data(
        config.data["train"].path, fitted, client_column="carrier", batch_size=256, shuffle=True, seed=0
    )
    datasets = [clients.create_tf_dataset_for_client(carrier) for carrier in clients.client_ids]
    logger.info("Training on %d clients: %s", len(datasets), " ".join(clients.client_ids))

    def build_model() -> Any:
        loss = tf.keras.losses.BinaryCrossentropy(from_logits=True)
        return tff.learning.models.from_keras_model(_network(fitted), loss, clients.element_type_structure)

    process = tff.learning.algorithms.build_weighted_fed_avg(
        build_model,
        client_optimizer_fn=tff.learning.optimizers.build_sgdm(0.1),
        server_optimizer_fn=tff.learning.optimizers.build_sgdm(1.0, momentum=0.7),
    )
    network = _network(fitted)
    history = []
    with ending_workers():
        initial_weights = tff.learning.models.ModelWeights.from_model(network)
        state = process.set_model_weights(process.initialize(), initial_weights)
        for number in range(1, rounds + 1):
            result = process.next(state, datasets)
            state = result.state
            process.get_model_weights(state).assign_weights_to(network)
            scores = result.metrics["client_work"]["train"]
            loss = float(scores["loss"])
            auc = _auc(network, config.data["validation"].path, fitted)
            history.append({"round": number, "rows": int(scores["num_examples"]), "loss": loss, "validation_auc": auc})
            logger.info("Round %d: train loss %.4f, validation auc %.4f", number, loss, auc)
    metrics = {
        "clients": len(datasets),
        "test_auc": _auc(network, config.data["test"].path, fitted),
        "history": history,
    }
    network.save(output / "model.keras")
    write_json(output / "metrics.json", metrics)
    logger.info("Test auc %.4f. Wrote %s", metrics["test_auc"], output)


@contextlib.contextmanager
def ending_workers() -> Iterator[None]:
    """Ends the child processes that TFF starts inside the block, which could otherwise outlive Python."""
    before = set(psutil.Process().children())
    try:
        yield
    finally:
        for child in set(psutil.Process().children()) - before:
            if child.name() == "worker_binary":
                child.kill()


def _network(fitted: FittedFeatures) -> Any:
    tf.keras.utils.set_random_seed(0)
    layer = feature_layer(fitted, dim=4)
    inputs = layer.make_inputs()
    hidden = tf.keras.layers.Dense(64, activation="relu")(layer(inputs))
    return tf.keras.Model(inputs, tf.keras.layers.Dense(1)(hidden))


def _auc(network: Any, path: Location, fitted: FittedFeatures) -> float | None:
    logits, labels = [], []
    for batch in make_dataset(path, fitted, batch_size=8192):
        logits.append(network(batch["x"])[:, 0])
        labels.append(batch["y"])
    return area_under_curve(np.concatenate(logits), np.concatenate(labels))
