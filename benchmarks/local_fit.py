"""`sf.fit` on the ads table, beside scikit-learn's OrdinalEncoder and StandardScaler. Each reads the files itself."""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import sparkfeat as sf
from benchmarks.ads import FEATURES, NUMBERS, STRINGS
from benchmarks.memory import peak_mib
from benchmarks.prepared import prepared_ads
from benchmarks.timing import median_seconds


def from_path(raw: Path) -> sf.FittedFeatures:
    return sf.fit(FEATURES, raw)


def from_pandas(raw: Path) -> sf.FittedFeatures:
    import pandas as pd

    return sf.fit(FEATURES, pd.read_parquet(raw))


def from_lazy_polars(raw: Path) -> sf.FittedFeatures:
    import polars as pl

    return sf.fit(FEATURES, pl.scan_parquet(raw))


def scikit_learn(raw: Path) -> tuple[Any, Any]:
    import pandas as pd
    from sklearn.preprocessing import OrdinalEncoder, StandardScaler

    rows = pd.read_parquet(raw)
    return OrdinalEncoder().fit(rows[STRINGS]), StandardScaler().fit(rows[NUMBERS])


FITS = [from_path, from_pandas, from_lazy_polars, scikit_learn]


def check(raw: Path, by_spark: sf.FittedFeatures) -> None:
    """All find the same values and means. It warms them up too."""
    *ours, (encoder, scaler) = (fit(raw) for fit in FITS)
    assert {fitted.fingerprint for fitted in ours} == {by_spark.fingerprint}
    # We reserve three ids, and scikit-learn counts null as a value.
    assert [size - 3 for size in by_spark.cardinalities.values()] == [len(keys) - 1 for keys in encoder.categories_]
    means = [fit.statistics.distributions[0].mean for fit in by_spark.fits[: len(NUMBERS)]]
    np.testing.assert_allclose(means, scaler.mean_)


def _run(fit: Callable[[Path], Any], raw: Path) -> None:
    fit(raw)


def _peak_in_new_process(fit: Callable[[Path], Any], raw: Path) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_run, fit, raw).result()
        return process.submit(peak_mib).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    ads = prepared_ads(options.rows)
    check(ads.raw, ads.fitted)
    seconds = median_seconds({fit.__name__: partial(_run, fit, ads.raw) for fit in FITS}, options.repeats)
    for fit in FITS:
        own = seconds[fit.__name__]
        peak = _peak_in_new_process(fit, ads.raw)
        print(f"{fit.__name__:18} {own:6.2f} s   {seconds['scikit_learn'] / own:5.2f}x   peak {peak:,} MiB")


if __name__ == "__main__":
    main()
