"""Time and memory with a `storageDir`, as the ids grow, beside `StringIndexer`. Linux only.

Each fit has its own driver and JVM, and each way of serving its own process.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import sparkfeat as sf
from benchmarks.memory import Workers, peak_mib, private_mib
from benchmarks.prepared import FOLDER, SPARK

FEATURES = [sf.Categorical("user")]
FILE_ROWS = 500_000
BATCH, BATCHES = 1024, 1000
NEW_IDS = 100_000
WIDTH = 16


def users(numbers: np.ndarray) -> pa.Table:
    """A text of about 13 characters for each number, all distinct and in no order."""
    scrambled = pa.array(numbers * 2_654_435_761 % 10**12).cast("string")
    return pa.table({"user": pc.binary_join_element_wise("u", scrambled, "")})


def write_users(folder: Path, ids: int) -> None:
    """Every tenth id has a second row, so that the counts take part in the order."""
    folder.mkdir()
    for start in range(0, ids, FILE_ROWS):
        numbers = np.arange(start, min(start + FILE_ROWS, ids))
        pq.write_table(users(np.append(numbers, numbers[::10])), folder / f"{start:010}.parquet")


def timed(work: Callable[[], Any]) -> tuple[Any, str]:
    started = time.perf_counter()
    result = work()
    return result, f"{time.perf_counter() - started:.1f} s"


def on_spark(folder: Path, ids: int, is_mapped: bool) -> tuple[str, str]:
    from sparkfeat.spark import FeatureEncoder, write_dataset
    from sparkfeat.workflow.jobs.session import spark_session

    encoder, workers = (
        FeatureEncoder(FEATURES, storageDir=folder / "storage" if is_mapped else None),
        Workers(daemon=True),
    )
    raw, times = folder / "raw", {}
    with spark_session(SPARK) as spark:
        encoder.fit(spark.sql("SELECT 'a' AS user"))  # It warms up the JVM and the workers.
        workers.start()
        df = spark.read.parquet(raw.as_uri())
        model, times["fit"] = timed(lambda: encoder.fit(df))
        _, times["write_dataset"] = timed(lambda: write_dataset(model, raw, folder / "encoded", overwrite=True))
        pq.write_table(users(np.arange(ids - NEW_IDS, ids + NEW_IDS)), folder / "new.parquet")
        updated, times["update"] = timed(lambda: model.update(spark.read.parquet((folder / "new.parquet").as_uri())))
    assert (model.fitted.cardinalities, updated.fitted.cardinalities) == (
        {"user": ids + 3},
        {"user": ids + NEW_IDS + 3},
    )
    model.fitted.save(folder / "features")
    size = sum(path.stat().st_size for path in (folder / "features").iterdir()) >> 20
    report = ", ".join(f"{name} {taken}" for name, taken in times.items())
    memory = f"driver {peak_mib():,} MiB, worker {workers.private_peak:,} MiB private"
    return model.fitted.fingerprint, f"{report}; {memory}; {size:,} MiB on disk"


def serve(folder: Path, ids: int) -> str:
    random = np.random.default_rng(0)
    batches = [users(random.integers(0, ids, BATCH)) for _ in range(BATCHES)]
    started = time.perf_counter()
    fitted = sf.FittedFeatures.load(folder / "features")
    fitted.encode(batches[0][:1])
    opening = time.perf_counter() - started
    for batch in batches:
        assert fitted.decode("user", fitted.encode(batch)["x_cat"][:, 0]).tolist() == batch["user"].to_pylist()
    started = time.perf_counter()
    for batch in batches:
        fitted.encode(batch)
    each = (time.perf_counter() - started) / BATCHES
    return f"first row after {opening:.2f} s, {each * 1000:.2f} ms a batch, {private_mib():,} MiB private"


def save_model(folder: Path) -> None:
    """An untrained network is as large as a trained one."""
    from sparkfeat.torch import FeatureEmbedding, save_run

    fitted = sf.FittedFeatures.load(folder / "features")
    save_run(folder / "run", FeatureEmbedding(fitted, dim=WIDTH), fitted)


def predict(folder: Path, ids: int) -> str:
    from sparkfeat.torch import Predictor

    random = np.random.default_rng(0)
    predictor, loading = timed(lambda: Predictor.load(folder / "run"))
    for _ in range(BATCHES):
        vectors = predictor.predict(users(random.integers(0, ids, BATCH)))
        assert vectors.any(axis=1).all()  # An unknown id has zeros.
    return f"loaded in {loading}, {private_mib():,} MiB private"


def string_indexer(folder: Path, ids: int) -> str:
    from pyspark.ml.feature import StringIndexer

    from sparkfeat.workflow.jobs.session import spark_session

    with spark_session(SPARK | {"spark.driver.maxResultSize": "0"}) as spark:
        indexer = StringIndexer(inputCol="user", outputCol="id")
        indexer.fit(spark.sql("SELECT 'a' AS user"))
        df = spark.read.parquet((folder / "raw").as_uri())
        model, fit = timed(lambda: indexer.fit(df))
        greatest, transform = timed(lambda: model.transform(df).agg({"id": "max"}).first()[0])
    assert greatest == ids - 1
    return f"fit {fit}, transform {transform}"


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def measure(folder: Path, ids: int) -> None:
    fingerprints = set()
    for name in ["storageDir", "in memory"] if ids + NEW_IDS <= 10_000_000 else ["storageDir"]:
        fingerprint, report = in_new_process(on_spark, folder, ids, name == "storageDir")
        fingerprints.add(fingerprint)
        print(f"{ids:,} ids, {name}: {report}\n    serving: {in_new_process(serve, folder, ids)}", flush=True)
        in_new_process(save_model, folder)
        print(f"    Predictor: {in_new_process(predict, folder, ids)}", flush=True)
    assert len(fingerprints) == 1


def peer_finishes(folder: Path, ids: int) -> bool:
    try:
        print(f"{ids:,} ids, StringIndexer: {in_new_process(string_indexer, folder, ids)}", flush=True)
    except Exception as error:  # Out of memory, the JVM fails in several ways.
        print(f"{ids:,} ids, StringIndexer failed: {error!r:.200}", flush=True)
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", nargs="*", type=float, default=[5, 30, 50], help="of ids")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    with_peer = not options.no_peer
    for ids in (int(millions * 1_000_000) for millions in options.millions):
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            write_users(Path(folder, "raw"), ids)
            measure(Path(folder), ids)
            with_peer = with_peer and peer_finishes(Path(folder), ids)


if __name__ == "__main__":
    main()
