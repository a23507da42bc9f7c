"""The ads table's files as a Delta table, beside the same files as plain Parquet. Opening is counted."""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from deltalake import convert_to_deltalake

import sparkfeat as sf
from benchmarks.ads import FEATURES
from benchmarks.prepared import SPARK, prepared_ads
from benchmarks.timing import median_seconds
from sparkfeat.spark import FeatureEncoder, write_dataset
from sparkfeat.torch import Loader
from sparkfeat.workflow.jobs.session import spark_session


def compare(
    title: str, parquet: Callable[[], Any], delta: Callable[[], Any], mark: Callable[[Any], Any], repeats: int
) -> None:
    """`mark` turns a result into what must be equal for both."""
    assert mark(parquet()) == mark(delta()), title
    seconds = median_seconds({"parquet": lambda: [parquet()], "delta": lambda: [delta()]}, repeats)
    change = seconds["delta"] / seconds["parquet"] - 1
    print(
        f"{title:16} Parquet {seconds['parquet']:6.2f} s   Delta {seconds['delta']:6.2f} s   {change:+.0%}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    ads = prepared_ads(2_000_000)

    def epoch(path: Path) -> int:
        return sum(batch["x_cat"].numpy().sum() for batch in Loader(path, ads.fitted, shuffle=True))

    with tempfile.TemporaryDirectory(dir=ads.raw.parent) as scratch:
        table, dataset = shutil.copytree(ads.raw, Path(scratch, "table")), Path(scratch, "dataset")
        convert_to_deltalake(table)
        fit = partial(sf.fit, FEATURES)
        compare("sf.fit", partial(fit, ads.raw), partial(fit, table), lambda fitted: fitted.fingerprint, repeats)
        compare("Loader", partial(epoch, ads.raw), partial(epoch, table), int, repeats)
        with spark_session(SPARK) as spark:
            encoder = FeatureEncoder(FEATURES)
            fits = partial(encoder.fit_parquet, spark, ads.raw), partial(encoder.fit_delta, spark, table)
            compare("Fit on Spark", *fits, lambda model: model.fitted.fingerprint, repeats)
            writes = [partial(write_dataset, ads.fitted, path, dataset, overwrite=True) for path in (ads.raw, table)]
            compare("write_dataset", *writes, lambda _: epoch(dataset), repeats)


if __name__ == "__main__":
    main()
