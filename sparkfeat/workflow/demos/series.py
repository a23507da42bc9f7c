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
from sparkfeat.workflow.training.results import write_json

logger = logging.getLogger("sparkfeat")

_VALUES, _LABELS = 4_065_000, 1_084
_FEATURES = [Sequence(Numeric("values")), Sequence(Label("labels", task="multiclass"))]


def series(output: Path, records: int) -> None:
    files = output / "data"
    report: dict[str, Any] = {"written": _write(files, records)}
    with spark_session({"spark.driver.memory": "2g"}) as spark:
        fitted = FeatureEncoder(_FEATURES).fit(read_tfrecord(spark, files)).fitted
    fitted.save(output / "features")
    logger.info("Fitted on %d records. Wrote %s", records, output / "features")

    raw = sparkfeat.tf.read_tfrecord(files)
    report["tf.data, raw"] = _count([[int(tf.size(record[name])) for name in ("values", "labels")] for record in raw])
    report["torch, encoded"] = _count(_lengths(Loader(files, fitted, batch_size=2)))
    batches = sparkfeat.tf.make_dataset(files, fitted, batch_size=2)
    report["tf.data, encoded"] = _count(_lengths(batch["x"] for batch in batches))
    for route, counts in report.items():
        logger.info("%-18s %s", f"{route}:", ", ".join(f"{count:,} {name}" for name, count in counts.items()))
    write_json(output / "counts.json", report)


def _write(folder: Path, records: int) -> dict[str, int]:
    """A file for each record: a signal with noise as one Feature, and its labels as a Feature each."""
    for schema in folder.glob("_series-[0-9][0-9][0-9][0-9].tfrecord.schema.json"):  # Each names a file of ours.
        schema.with_name(schema.name[1:].removesuffix(".schema.json")).unlink(missing_ok=True)
        schema.unlink()
    random = np.random.default_rng(0)
    sizes = (np.array([_VALUES, _LABELS]) * random.uniform(0.98, 1.02, (records, 1))).astype(int).tolist()
    for number, (values, labels) in enumerate(sizes):
        stages = random.integers(5, size=labels)
        signal = random.normal(10 * stages[np.arange(values) * labels // values], 5).astype(np.float32)
        path = folder / f"series-{number:04}.tfrecord"
        write_table({"values": [signal], "labels": [stages]}, path, sequence_columns=["labels"])
    return _count(sizes)


def _lengths(batches: Iterable[Any]) -> list[list[int]]:
    return [row for one in batches for row in np.stack([one["values_length"], one["y_length"]], axis=1).tolist()]


def _count(sizes: list[list[int]]) -> dict[str, int]:
    values, labels = map(sum, zip(*sizes, strict=True))
    return {"records": len(sizes), "values": values, "labels": labels}
