"""Reading TFRecord beside tf.data, checksums on. TensorFlow writes the files, and both are given the schema."""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from benchmarks.prepared import FOLDER
from benchmarks.timing import median_seconds
from sparkfeat.tfrecord import iter_batches

SCALARS = {f"f{n}": "float32" for n in range(10)} | {f"i{n}": "int64" for n in range(6)}
SCALARS |= {f"s{n}": "string" for n in range(4)}
SERIES = {"values": "float32", "labels": "int64"}

_PEAK = """
import re, sys
from sparkfeat.tfrecord import iter_batches
for _ in iter_batches(sys.argv[1]): pass
print(int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0]) >> 10)
"""


@dataclass(frozen=True)
class Case:
    path: Path
    schema: pa.Schema
    peers: dict[str, Callable[[], tf.data.Dataset]]


def feature(type_: str, values: Any) -> tf.train.Feature:
    kind = {"float32": "float_list", "int64": "int64_list", "string": "bytes_list"}[type_]
    return tf.train.Feature(**{kind: {"value": values}})


def written(name: str, records: Iterable[bytes]) -> Path:
    path = FOLDER / f"{name}.tfrecord"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tf.io.TFRecordWriter(f"{path}.part") as writer:
            for record in records:
                writer.write(record)
        Path(f"{path}.part").rename(path)
    return path


def peer(path: Path, batch: int, parse: Callable[[tf.Tensor], Any], parallel: int | None) -> tf.data.Dataset:
    records = tf.data.TFRecordDataset(str(path), buffer_size=4 << 20 if batch else None)
    parsed = (records.batch(batch) if batch else records).map(parse, num_parallel_calls=parallel)
    options = tf.data.Options()
    options.autotune.enabled = parallel == tf.data.AUTOTUNE  # It can make a short pass wait at its end.
    return (parsed.prefetch(2) if parallel else parsed).with_options(options)


def peers(path: Path, batches: Iterable[int], parse: Callable[[tf.Tensor], Any]) -> dict[str, Any]:
    threads = {"one call at a time": None, "two at a time": 2, "autotuned": tf.data.AUTOTUNE}
    return {
        f"tf.data, {f'batches of {batch:,}, ' if batch else ''}{name}": partial(peer, path, batch, parse, parallel)
        for batch in batches
        for name, parallel in threads.items()
    }


def scalars(rows: int, shuffled: bool) -> Case:
    random = np.random.default_rng(0)
    draw = {
        "float32": random.normal,
        "int64": lambda: int(1e6 ** random.random()),
        "string": lambda: b"%08x" % random.integers(1 << 32),
    }

    def record() -> bytes:
        features = {name: feature(type_, [draw[type_]()]) for name, type_ in SCALARS.items()}
        if not shuffled:
            return tf.train.Example(features={"feature": features}).SerializeToString()
        entries = [tf.train.Features(feature={name: one}).SerializeToString() for name, one in features.items()]
        random.shuffle(entries)
        return tf.train.BytesList(value=[b"".join(entries)]).SerializeToString()  # It has an Example's one field.

    path = written("scalars-shuffled" if shuffled else "scalars", (record() for _ in range(rows)))
    spec = {name: tf.io.FixedLenFeature((), type_) for name, type_ in SCALARS.items()}
    schema = pa.schema({name: pa.type_for_alias(type_) for name, type_ in SCALARS.items()})
    return Case(path, schema, peers(path, [1024, 8192], partial(tf.io.parse_example, features=spec)))


def series(rows: int, per_step: bool) -> Case:
    random = np.random.default_rng(0)

    def record() -> bytes:
        sizes = (np.array([4_065_000, 1_084]) * random.uniform(0.99, 1.01)).astype(int)
        drawn = {"values": random.normal(size=sizes[0]).tolist(), "labels": random.integers(5, size=sizes[1]).tolist()}
        example = tf.train.SequenceExample()
        for name, values in drawn.items():
            steps = ([value] for value in values) if per_step else [values]
            example.feature_lists.feature_list[name].feature.extend(feature(SERIES[name], step) for step in steps)
        return example.SerializeToString()

    path = written(f"series-{rows}-{'steps' if per_step else 'whole'}", (record() for _ in range(rows)))
    make = partial(tf.io.FixedLenSequenceFeature, ()) if per_step else tf.io.RaggedFeature
    spec = {name: make(type_) for name, type_ in SERIES.items()}
    schema = pa.schema({name: pa.list_(pa.list_(pa.type_for_alias(type_))) for name, type_ in SERIES.items()})
    return Case(path, schema, peers(path, [0], lambda one: tf.io.parse_single_sequence_example(one, None, spec)[1]))


def _flat(values: Any) -> np.ndarray:
    while isinstance(values, pa.ListArray):
        values = values.flatten()
    if isinstance(values, pa.StringArray):
        values = values.cast(pa.binary())
    return np.asarray(getattr(values, "flat_values", values))


def compare(title: str, case: Case, repeats: int) -> None:
    readers = {"sparkfeat": partial(iter_batches, case.path, schema=case.schema)}
    readers |= {name: make().__iter__ for name, make in case.peers.items()}
    expected = None
    for read in readers.values():  # It warms each up, and shows that all give the same values.
        batches = list(read())
        found = [np.concatenate([_flat(batch[name]) for batch in batches]) for name in case.schema.names]
        expected = expected or found
        assert all(map(np.array_equal, found, expected))
    del batches, found, expected
    seconds = median_seconds(readers, repeats)
    print(f"{title}, {case.path.stat().st_size / 1e6:,.0f} MB")
    for name, taken in seconds.items():
        print(f"  {name:50} {taken:7.3f} s   sparkfeat is {taken / seconds['sparkfeat']:5.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    compare("200,000 Examples of 20 scalars", scalars(200_000, False), repeats)
    compare("The same, each with its own order of features", scalars(200_000, True), repeats)
    compare("20 series, each as one Feature", series(20, False), repeats)
    compare("4 series, with a Feature for each step", series(4, True), repeats)
    for rows in (20, 200):
        path = series(rows, False).path
        peak = subprocess.check_output([sys.executable, "-c", _PEAK, path], text=True).strip()
        print(f"Streaming {path.stat().st_size / 1e6:,.0f} MB of series, with no schema given: peak {peak} MiB")


if __name__ == "__main__":
    main()
