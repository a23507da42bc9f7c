"""What ten target encodings add to the fit of the ads table, which here has a further column of row ids."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import sparkfeat as sf
from benchmarks.ads import FEATURES, ROWS_PER_FILE, STRINGS, write_ads
from benchmarks.prepared import SPARK
from benchmarks.timing import median_seconds
from sparkfeat.extend import Feature
from sparkfeat.spark import FeatureEncoder
from sparkfeat.workflow.jobs.session import spark_session

ENCODED_COLUMNS = {
    "none": [],
    "ten of all sizes": [STRINGS[round(number * 25 / 9)] for number in range(10)],
    "the ten largest": STRINGS[-10:],
}


def write_with_ids(folder: Path, rows: int) -> None:
    write_ads(folder, rows)
    for number, file in enumerate(sorted(folder.iterdir())):
        table = pq.read_table(file)
        first = number * ROWS_PER_FILE
        pq.write_table(table.append_column("id", pa.array(range(first, first + len(table)))), file)


def run(fit: Callable[[list[Feature]], object], columns: list[str]) -> None:
    fit([*FEATURES, *(sf.TargetEncoded(column, target="clicked", fold_by="id") for column in columns)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, spark_session(SPARK) as spark:
        write_with_ids(raw := Path(folder, "raw"), options.rows)
        fits = {
            "fit(df)": lambda features: FeatureEncoder(features).fit(spark.read.parquet(str(raw))).fitted,
            "fit_parquet": lambda features: FeatureEncoder(features).fit_parquet(spark, raw).fitted,
            "sf.fit": lambda features: sf.fit(features, raw),
        }
        checked = [*FEATURES, sf.TargetEncoded(STRINGS[-1], target="clicked", fold_by="id")]
        assert len({fit(checked).fingerprint for fit in fits.values()}) == 1
        for route, fit in fits.items():
            runs = {name: partial(run, fit, columns) for name, columns in ENCODED_COLUMNS.items()}
            seconds = median_seconds(runs, options.repeats)
            for name, own in seconds.items():
                print(f"{route:12} {name:17} {own:5.1f} s   {own / seconds['none'] - 1:+4.0%}", flush=True)


if __name__ == "__main__":
    main()
