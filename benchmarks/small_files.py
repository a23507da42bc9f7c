"""`write_dataset` on the ads table in 2,000 files, beside the same rows in 8. The two take turns in one session."""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.prepared import FOLDER, SPARK, prepared_ads
from benchmarks.scale import ROWS, small_files
from benchmarks.timing import median_seconds
from sparkfeat.spark import write_dataset
from sparkfeat.torch import Loader
from sparkfeat.workflow.jobs.session import spark_session


def same_rows(first: Path, second: Path) -> bool:
    pairs = zip(Loader(first, batch_size=65_536), Loader(second, batch_size=65_536), strict=True)
    return all(batch[key].equal(other[key]) for batch, other in pairs for key in batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    ads = prepared_ads(ROWS)
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder, spark_session(SPARK):
        small, from_few, from_many = Path(folder, "small"), Path(folder, "from-few"), Path(folder, "from-many")
        small.mkdir()
        for number, table in enumerate(small_files()):
            pq.write_table(table, small / f"{number:05}.parquet")
        writes = {
            "8 files": partial(write_dataset, ads.fitted, ads.raw, from_few, overwrite=True),
            "2,000 files": partial(write_dataset, ads.fitted, small, from_many, overwrite=True),
        }
        median_seconds(writes, repeats=1)  # It warms up the JVM and the workers.
        assert same_rows(from_few, from_many)
        seconds = median_seconds(writes, options.repeats)
    for name, taken in seconds.items():
        print(f"{name:12} {taken:.1f} s, {taken / seconds['8 files']:.2f}x")


if __name__ == "__main__":
    main()
