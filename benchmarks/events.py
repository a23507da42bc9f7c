"""`EventFeatures.join` beside polars and DuckDB, and each function at short and long windows."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import duckdb
import numpy as np
import polars as pl

import sparkfeat as sf
from benchmarks.timing import median_seconds
from sparkfeat.events.entries import FUNCTIONS

PAYMENTS, CARDS, DAYS = 1_750_000, 5_000, 183
WINDOWS = ["1d", "7d", "30d"]
FUNCTION_SETS = [["count", "sum", "mean", "min", "max"], ["std", "sum", "mean", "min", "max"]]
SQL_FUNCTIONS = {"std": "stddev_samp", "mean": "avg"}
BUSY_CARDS = 10  # Each then has a payment every 90 seconds.
LENGTHS = ["5m", "1d", "100d", "all", 3, 100_000]
TABLE = sf.EventTable("payments", time="at")


def payments(cards: int) -> pl.DataFrame:
    """In no order of card or time."""
    random = np.random.default_rng(0)
    times = (random.integers(0, DAYS * 86_400, PAYMENTS) * 10**6).astype("datetime64[us]")
    amounts = random.integers(1, 10_000, PAYMENTS) / 100
    return pl.DataFrame({"card": random.integers(0, cards, PAYMENTS), "at": times, "amount": amounts})


def ours(df: pl.DataFrame, functions: Sequence[str], windows: Sequence[str | int] = WINDOWS) -> pl.DataFrame:
    half_life = "1d" if "decayed" in functions[0] else None
    entry = sf.Window(
        TABLE, "card", column="amount", functions=functions, windows=windows, half_life=half_life, name="x"
    )
    return sf.EventFeatures([entry], time="at").join(df, {"payments": df})


def polars_over(df: pl.DataFrame, functions: Sequence[str]) -> pl.DataFrame:
    def feature(function: str, window: str) -> pl.Expr:
        values = pl.col("amount").is_not_null().cast(pl.Int64) if function == "count" else pl.col("amount")
        rolling = getattr(values, f"rolling_{'sum' if function == 'count' else function}_by")
        return rolling("at", window, closed="left").over("card").alias(f"x_{function}_{window}")

    ordered = df.with_row_index().sort("card", "at")
    return in_first_order(df, ordered, ordered.select(feature(f, window) for f in functions for window in WINDOWS))


def polars_rolling(df: pl.DataFrame, functions: Sequence[str]) -> pl.DataFrame:
    ordered = df.with_row_index().sort("card", "at")
    queries = [
        ordered.lazy()
        .rolling("at", period=window, closed="left", group_by="card")
        .agg(getattr(pl.col("amount"), function)().alias(f"x_{function}_{window}") for function in functions)
        .drop("card", "at")
        for window in WINDOWS
    ]
    return in_first_order(df, ordered, pl.DataFrame([column for part in pl.collect_all(queries) for column in part]))


def in_first_order(df: pl.DataFrame, ordered: pl.DataFrame, features: pl.DataFrame) -> pl.DataFrame:
    """Quicker than a second sort."""
    places = np.empty(len(df), np.uint32)
    places[ordered["index"].to_numpy()] = np.arange(len(df))
    return df.hstack(features[places])


def with_duckdb(df: pl.DataFrame, functions: Sequence[str]) -> pl.DataFrame:
    frame = "PARTITION BY card ORDER BY t RANGE BETWEEN {} PRECEDING AND 1 PRECEDING"
    features = [
        f"{SQL_FUNCTIONS.get(function, function)}(amount) OVER ({frame.format(int(window[:-1]) * 86_400 * 10**6)}) "
        f"AS x_{function}_{window}"
        for function in functions
        for window in WINDOWS
    ]
    numbered = df.with_row_index().with_columns(t=pl.col("at").cast(pl.Int64)).to_arrow()
    query = f'SELECT card, "at", amount, {", ".join(features)} FROM payments ORDER BY index'
    return duckdb.from_arrow(numbered).query("payments", query).pl()


def check(found: pl.DataFrame, expected: pl.DataFrame) -> None:
    """For an empty window, polars may give a sum of 0 and no count. Its running sums also lose digits."""
    for name in found.columns:
        own, other = (side[name].cast(pl.Float64) for side in (found, expected))
        if "count" in name or "sum" in name:
            own, other = own.fill_null(0), other.fill_null(0)
        np.testing.assert_allclose(own.to_numpy(), other.to_numpy(), rtol=1e-9, atol=1e-4, err_msg=name)


def beside_the_peers(repeats: int) -> None:
    df = payments(CARDS)
    peers = {"polars, over": polars_over, "polars, rolling": polars_rolling, "DuckDB": with_duckdb}
    for functions in FUNCTION_SETS:
        for peer in peers.values():
            check(ours(df, functions), peer(df, functions))
        sides = {"sparkfeat": ours} | peers
        timed = {name: partial(as_one_item, side, df, functions) for name, side in sides.items()}
        figures = [f"{name} {seconds:.2f} s" for name, seconds in median_seconds(timed, repeats).items()]
        print(", ".join(functions), *figures, sep="   ", flush=True)


def by_length(repeats: int) -> None:
    df = payments(BUSY_CARDS)
    for function in FUNCTIONS:
        timed = {str(length): partial(as_one_item, ours, df, [function], [length]) for length in LENGTHS}
        figures = [f"{name}: {seconds:.2f} s" for name, seconds in median_seconds(timed, repeats).items()]
        print(f"{function:16}", *figures, sep="   ", flush=True)


def as_one_item(side: Callable[..., pl.DataFrame], *arguments: object) -> list[pl.DataFrame]:
    """`median_seconds` goes through what it gets, which must not be the columns."""
    return [side(*arguments)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    beside_the_peers(options.repeats)
    by_length(options.repeats)


if __name__ == "__main__":
    main()
