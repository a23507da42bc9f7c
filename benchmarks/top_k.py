"""The exact top k: `Retriever.recommend` beside faiss's IndexFlatIP, and `Recommender` beside Spark's ALS.

sparkfeat starts from raw rows, and ends with the items' values. The peers are handed the finished vectors.
"""

import argparse
import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import sparkfeat as sf
from benchmarks.memory import Workers, peak_mib
from benchmarks.prepared import FOLDER, SPARK
from sparkfeat.columns.arrays import nested

TRAINING_ROWS, HISTORY, BRANDS = 50_000, 10, 1_000
WARM_UP_QUERIES = 8
FEATURES = [
    sf.Sequence(sf.Categorical("history", vocabulary="items"), max_length=HISTORY),
    sf.Categorical("item", vocabulary="items"),
    sf.Categorical("brand"),
    sf.Categorical("kind"),
]


def prepared(queries: int, items: int) -> Path:
    """A folder with a run, the queries, and the vectors of both. Each item has its own pair of attributes."""
    folder = FOLDER / f"top-k-{queries}-{items}"
    if (folder / "items.npy").exists():
        return folder
    from sparkfeat.workflow import train_retriever

    def described(numbers: np.ndarray) -> dict[str, Any]:
        return {"item": numbers, "brand": numbers % BRANDS, "kind": numbers // BRANDS}

    random = np.random.default_rng(0)
    bought = random.integers(0, items, TRAINING_ROWS)
    rows = pa.table(described(bought) | {"history": nested(random.choice(bought, (TRAINING_ROWS, HISTORY)))})
    options = {"catalogue": described(np.arange(items)), "output": folder / "run", "epochs": 1, "progress": False}
    towers = {"query": ["history"], "item": ["item", "brand", "kind"]}
    retriever = train_retriever(sf.fit(FEATURES, rows), rows, None, **towers, **options)
    table = pa.table({"id": np.arange(queries), "history": nested(random.choice(bought, (queries, HISTORY)))})
    pq.write_table(table, folder / "queries.parquet")
    np.save(folder / "queries.npy", retriever.query_vectors(table))
    np.save(folder / "items.npy", retriever.item_vectors[np.argsort(retriever.items.astype(np.int64))])
    return folder


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def with_sparkfeat(folder: Path, k: int, count: int) -> tuple[np.ndarray, float, int]:
    from sparkfeat.torch import Retriever

    retriever, rows = Retriever.load(folder / "run"), pq.read_table(folder / "queries.parquet")[:count]
    retriever.recommend(rows[:WARM_UP_QUERIES], k)
    best, seconds = timed(lambda: retriever.recommend(rows, k))
    return best.astype(np.int64), seconds, peak_mib()


def with_faiss(folder: Path, k: int, count: int) -> tuple[np.ndarray, float, int]:
    import faiss

    queries = np.load(folder / "queries.npy")[:count]
    index = faiss.IndexFlatIP(queries.shape[1])
    index.add(np.load(folder / "items.npy"))
    index.search(queries[:WARM_UP_QUERIES], k)
    (_, best), seconds = timed(lambda: index.search(queries, k))
    return best, seconds, peak_mib()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that each contender has its own peak of memory, and its own threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def check(folder: Path, ours: np.ndarray, theirs: np.ndarray) -> None:
    """Where the two differ, the items must tie within the rounding of float32."""
    queries, items = (np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("queries", "items"))
    rows, ranks = np.nonzero(ours != theirs)
    gaps = ((items[ours[rows, ranks]].astype(np.float64) - items[theirs[rows, ranks]]) * queries[rows]).sum(axis=1)
    assert ours.shape == theirs.shape
    assert np.abs(gaps).max(initial=0) < 2e-6
    print(f"  {np.mean(ours == theirs):.4%} of the places hold the same item, and the others tie")


def beside_faiss(folder: Path, k: int, count: int) -> None:
    ours, seconds, peak = in_new_process(with_sparkfeat, folder, k, count)
    theirs, peer_seconds, peer_peak = in_new_process(with_faiss, folder, k, count)
    print(f"{count:,} queries, k={k}: recommend {seconds:.1f} s, {peak} MiB", end="   ")
    print(f"faiss {peer_seconds:.1f} s, {peer_peak} MiB   {peer_seconds / seconds:.2f}x")
    check(folder, ours, theirs)


def write_parts(table: pa.Table, folder: Path) -> None:
    """A file for each core."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    half = (len(table) + 1) // 2
    for number in range(2):
        pq.write_table(table.slice(number * half, half), folder / f"{number}.parquet")


def als_model(spark: Any, path: Path, queries: np.ndarray, items: np.ndarray) -> Any:
    """An ALSModel whose factors are these vectors. They replace those of a saved one, and are cached."""
    from pyspark.ml.recommendation import ALS, ALSModel

    rating = spark.sql("SELECT 0 AS user, 0 AS item, 1.0 AS rating")
    ALS(rank=items.shape[1], maxIter=1, numUserBlocks=1, numItemBlocks=1).fit(rating).save(str(path))
    for name, vectors in {"userFactors": queries, "itemFactors": items}.items():
        write_parts(pa.table({"id": np.arange(len(vectors), dtype=np.int32), "features": nested(vectors)}), path / name)
    model = ALSModel.load(str(path))
    model.userFactors.cache().count()
    model.itemFactors.cache().count()
    return model


def beside_als(folder: Path, k: int, count: int, block_size: int) -> None:
    from sparkfeat.workflow import Recommender
    from sparkfeat.workflow.jobs.session import spark_session

    workers = Workers(daemon=True)
    workers.start()
    with tempfile.TemporaryDirectory() as name, spark_session(SPARK) as spark:
        scratch = Path(name)
        blas = spark._jvm.dev.ludovic.netlib.blas.JavaBLAS.getInstance().getClass().getSimpleName()
        vectors = np.load(folder / "queries.npy")[:count], np.load(folder / "items.npy")
        als = als_model(spark, scratch / "als", *vectors).setBlockSize(block_size)
        write_parts(pq.read_table(folder / "queries.parquet")[:count], scratch / "queries")
        queries = spark.read.parquet(str(scratch / "queries"))

        def ours(rows: Any) -> list[Any]:
            return Recommender(folder / "run", k).transform(rows).select("id", "recommendations").collect()

        def theirs(recommend: Callable[[int], Any]) -> list[Any]:
            return recommend(k).select("user", "recommendations.item").collect()

        few = queries.where(f"id % {max(1, count // WARM_UP_QUERIES)} = 0")
        ours(few)
        theirs(partial(als.recommendForUserSubset, few.selectExpr("int(id) AS user")))
        best, seconds = timed(lambda: ours(queries))
        peer_best, peer_seconds = timed(lambda: theirs(als.recommendForAllUsers))
    print(f"{count:,} queries, k={k}: Recommender {seconds:.1f} s, {workers.private_peak} MiB a worker", end="   ")
    print(f"ALS with {blas} {peer_seconds:.1f} s   {peer_seconds / seconds:.2f}x")
    check(folder, *(np.array([items for _, items in sorted(rows)]) for rows in (best, peer_best)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=100_000)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--queries-at-100", type=int, default=10_000, help="the queries that also get 100 items")
    parser.add_argument("--spark-queries", type=int, default=6_000)
    parser.add_argument("--als-block-size", type=int, default=8_192)
    options = parser.parse_args()
    folder = in_new_process(prepared, options.queries, options.items)
    beside_faiss(folder, 10, options.queries)
    beside_faiss(folder, 100, min(options.queries, options.queries_at_100))
    beside_als(folder, 10, min(options.queries, options.spark_queries), options.als_block_size)


if __name__ == "__main__":
    main()
