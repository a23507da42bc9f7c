"""Long series of varying length in TFRecord: written, fitted on Spark, and iterated in torch and in tf.data."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import sparkfeat.tf
from sparkfeat.features import Label, Numeric, Sequence
from sparkfeat.spark import FeatureEncoder, read_tfrecord
from sparkfeat.tfrecord import write_table
from sparkfeat.torch import Loader
from sparkfeat.workflow.jobs.session import spark_session
from sparkfeat.workflow.training.report import write_json

logger = logging.getLogger("sparkfeat")

_VALUES_PER_RECORD = 4_065_000
_LABELS_PER_RECORD = 1_084
_FEATURES = [Sequence(Numeric("values")), Sequence(Label("labels", task="multiclass"))]


def series(output: Path, records: int) -> None:
    files = output / "data"
    report: dict[str, Any] = {"written": _write(files, records)}
    with spark_session({"spark.driver.memory": "2g"}) as spark:
        fitted = FeatureEncoder(_FEATURES).fit(read_tfrecord(spark, files)).fitted
    fitted.save(output / "features")
    logger.info("Fitted on %d records. Wrote %s", records, output / "features")

    raw_records = sparkfeat.tf.read_tfrecord(files)
    raw_lengths = [[int(tf.size(record["values"])), int(tf.size(record["labels"]))] for record in raw_records]
    report["tf.data, raw"] = _count(raw_lengths)
    report["torch, encoded"] = _count(_lengths(Loader(files, fitted, batch_size=2)))
    batches = sparkfeat.tf.make_dataset(files, fitted, batch_size=2)
    report["tf.data, encoded"] = _count(_lengths(batch["x"] for batch in batches))
    for route, counts in report.items():
        summary = ", ".join(f"{count:,} {name}" for name, count in counts.items())
        logger.info("%-18s %s", f"{route}:", summary)
    write_json(output / "counts.json", report)


def _write(folder: Path, records: int) -> dict[str, int]:
    """Writes a file for each record: a noisy signal as one Feature, and its labels as one Feature each."""
    _remove_earlier_files(folder)
    random = np.random.default_rng(0)
    stretch = random.uniform(0.98, 1.02, (records, 1))
    lengths = (np.array([_VALUES_PER_RECORD, _LABELS_PER_RECORD]) * stretch).astype(int).tolist()
    for number, (value_count, label_count) in enumerate(lengths):
        labels = random.integers(5, size=label_count)
        label_of_value = labels[np.arange(value_count) * label_count // value_count]
        signal = random.normal(10 * label_of_value, 5).astype(np.float32)
        path = folder / f"series-{number:04}.tfrecord"
        write_table({"values": [signal], "labels": [labels]}, path, sequence_columns=["labels"])
    return _count(lengths)


def _remove_earlier_files(folder: Path) -> None:
    """Removes only what this demo wrote, which it knows by the schema beside each file."""
    for schema in folder.glob("_series-[0-9][0-9][0-9][0-9].tfrecord.schema.json"):
        data_name = schema.name.removeprefix("_").removesuffix(".schema.json")
        schema.with_name(data_name).unlink(missing_ok=True)
        schema.unlink()


def _lengths(batches: Iterable[Any]) -> list[list[int]]:
    """The number of values and of labels in each record: [records, 2]."""
    lengths = []
    for batch in batches:
        lengths += np.stack([batch["values_length"], batch["y_length"]], axis=1).tolist()
    return lengths


def _count(lengths: list[list[int]]) -> dict[str, int]:
    return {
        "records": len(lengths),
        "values": sum(values for values, _ in lengths),
        "labels": sum(labels for _, labels in lengths),
    }
