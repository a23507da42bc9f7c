"""Encoding one row of the ads table: `encode` beside a fitted scikit-learn ColumnTransformer."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder, StandardScaler

from benchmarks.ads import NUMBERS, STRINGS
from benchmarks.prepared import Ads, prepared_ads
from benchmarks.timing import median_seconds

CALLS = 10
FIRST_ID = 3


def fit_peer(ads: Ads) -> ColumnTransformer:
    """It is given the vocabularies' order, so that its ids can be checked. Its look-up does not depend on that."""
    sizes = ads.fitted.cardinalities
    values = [[*ads.fitted.decode(name, np.arange(FIRST_ID, sizes[name])), np.nan] for name in STRINGS]
    ids = OrdinalEncoder(
        categories=values, handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2
    )
    # The mean is 0 once scaled, so this fills as SimpleImputer would, in less time.
    numbers = make_pipeline(StandardScaler(), FunctionTransformer(np.nan_to_num))
    table = pq.read_table(ads.raw, columns=NUMBERS).to_pandas()
    table[STRINGS] = pd.Series(np.nan, table.index, object).to_numpy()[:, None].repeat(len(STRINGS), 1)
    return ColumnTransformer([("ids", ids, STRINGS), ("numbers", numbers, NUMBERS)]).fit(table)


def compare(ads: Ads, repeats: int) -> None:
    peer = fit_peer(ads)
    rows = pq.read_table(min(ads.raw.iterdir()), columns=[*NUMBERS, *STRINGS])[:CALLS].to_pylist()
    types = dict.fromkeys(NUMBERS, float) | dict.fromkeys(STRINGS, object)
    frames = [pd.DataFrame([{k: np.nan if v is None else v for k, v in row.items()}]).astype(types) for row in rows]
    for row, frame in zip(rows, frames, strict=True):
        ours, theirs = ads.fitted.encode([row]), peer.transform(frame)
        np.testing.assert_array_equal(ours["x_cat"], theirs[:, : len(STRINGS)] + FIRST_ID)
        # Its deviation is that of the population, and ours that of the sample.
        np.testing.assert_allclose(ours["x_num"], theirs[:, len(STRINGS) :], rtol=1 / ads.rows, atol=1e-5)

    calls: dict[str, Callable[[], Any]] = {
        "encode, from a dict": lambda: (ads.fitted.encode([row]) for row in rows),
        "encode, from a DataFrame": lambda: map(ads.fitted.encode, frames),
        "ColumnTransformer, from a DataFrame": lambda: map(peer.transform, frames),
    }
    seconds = median_seconds(calls, repeats)
    print(f"{sum(ads.fitted.cardinalities.values()):,} ids")
    for name, taken in seconds.items():
        print(f"  {name:40} {taken / CALLS * 1000:8.2f} ms   {max(seconds.values()) / taken:6.1f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for rows in (2_000, 2_000_000):
        compare(prepared_ads(rows), options.repeats)


if __name__ == "__main__":
    main()
