"""The ads table in 2,000 files, beside the same rows in 8. The two take turns in one Spark session."""

import argparse
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.ads import FEATURES
from benchmarks.prepared import FOLDER, SPARK, prepared_ads
from benchmarks.timing import median_seconds
from sparkfeat.spark import FeatureEncoder, write_dataset
from sparkfeat.torch import Loader
from sparkfeat.workflow.jobs.session import spark_session

ROWS = 2_000_000
ROWS_PER_FILE = 1000


def write_small_files(raw: Path, folder: Path) -> None:
    folder.mkdir()
    for path in raw.iterdir():
        table = pq.read_table(path)
        for start in range(0, len(table), ROWS_PER_FILE):
            pq.write_table(table.slice(start, ROWS_PER_FILE), folder / f"{path.stem}-{start:06}.parquet")


def same_rows(first: Path, second: Path) -> bool:
    pairs = zip(Loader(first, batch_size=65_536), Loader(second, batch_size=65_536), strict=True)
    return all(batch[key].equal(other[key]) for batch, other in pairs for key in batch)


def compare(title: str, work: Callable[[Path], None], few: Path, many: Path, repeats: int) -> None:
    turns = {"8 files": partial(work, few), "2,000 files": partial(work, many)}
    median_seconds(turns, repeats=1)  # It warms up the JVM and the workers.
    seconds = median_seconds(turns, repeats)
    for name, taken in seconds.items():
        print(f"{title:14} {name:12} {taken:.1f} s, {taken / seconds['8 files']:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    ads = prepared_ads(ROWS)
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder, spark_session(SPARK) as spark:
        small, encoded = Path(folder, "small"), Path(folder, "encoded")
        write_small_files(ads.raw, small)

        def write(raw: Path) -> None:
            write_dataset(ads.fitted, raw, encoded / raw.name, overwrite=True)

        def fit(raw: Path) -> None:
            assert FeatureEncoder(FEATURES).fit_parquet(spark, raw).fitted.fingerprint == ads.fitted.fingerprint

        compare("write_dataset", write, ads.raw, small, options.repeats)
        assert same_rows(encoded / ads.raw.name, encoded / small.name)
        compare("fit_parquet", fit, ads.raw, small, options.repeats)


if __name__ == "__main__":
    main()
