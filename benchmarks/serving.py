"""Requests of 1 and 100 rows of the ads table: `encode`, `Predictor` and ONNX beside plain dicts and scikit-learn."""

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow.parquet as pq
import torch
from sklearn.compose import ColumnTransformer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder, StandardScaler

from benchmarks.ads import NUMBERS, STRINGS
from benchmarks.prepared import Ads, prepared_ads
from sparkfeat.torch import Predictor, TabularMLP

FIRST_ID = 3
SECONDS = 1.0  # For each contender in each round.

Row = dict[str, Any]
Contender = tuple[Callable[[Any], Any], Sequence[Any]]  # What to call, and with which requests.


def plain_dicts(ads: Ads) -> Callable[[list[Row]], tuple[list[int], list[float]]]:
    """The same look-ups and scaling of one row, with no checks and no arrays."""
    ids = {name: {value: id_ for id_, value in enumerate(known(ads, name), FIRST_ID)} | {None: 1} for name in STRINGS}
    fits = {fit.feature.name: fit.parameters for fit in ads.fitted.fits}
    scales = [(name, fits[name]["centre"][0], fits[name]["spread"][0]) for name in NUMBERS]

    def encode(rows: list[Row]) -> tuple[list[int], list[float]]:
        (row,) = rows
        numbers = [0.0 if row[name] is None else (row[name] - centre) / spread for name, centre, spread in scales]
        return [table.get(row[name], 2) for name, table in ids.items()], numbers

    return encode


def known(ads: Ads, name: str) -> np.ndarray:
    return ads.fitted.decode(name, np.arange(FIRST_ID, ads.fitted.cardinalities[name]))


def fit_peer(ads: Ads, sample: pd.DataFrame) -> Pipeline:
    """It is given the vocabularies' order, so that its ids can be checked. Its look-up does not depend on that."""
    values = [[*known(ads, name), np.nan] for name in STRINGS]
    ids = OrdinalEncoder(
        categories=values, handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2
    )
    # The mean is 0 once scaled, so this fills as SimpleImputer would, in less time.
    numbers = make_pipeline(StandardScaler(), FunctionTransformer(np.nan_to_num))
    table = pq.read_table(ads.raw, columns=NUMBERS).to_pandas()
    table[STRINGS] = pd.Series(np.nan, table.index, object).to_numpy()[:, None].repeat(len(STRINGS), 1)
    columns = ColumnTransformer([("ids", ids, STRINGS), ("numbers", numbers, NUMBERS)]).fit(table)
    network = MLPClassifier((256, 128), max_iter=1).fit(columns.transform(sample), np.arange(len(sample)) % 2)
    return make_pipeline(columns, network)


def as_frame(rows: list[Row]) -> pd.DataFrame:
    filled = [{name: np.nan if value is None else value for name, value in row.items()} for row in rows]
    return pd.DataFrame(filled).astype(dict.fromkeys(NUMBERS, float) | dict.fromkeys(STRINGS, object))


def as_feed(rows: list[Row]) -> dict[str, np.ndarray]:
    feed = {name: np.array([row[name] for row in rows], np.float64) for name in NUMBERS}
    for name in STRINGS:
        feed[name] = np.array([row[name] or "" for row in rows], object)
        feed[f"{name}_is_null"] = np.array([row[name] is None for row in rows])
    return feed


def onnx_session(predictor: Predictor) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        predictor.export_onnx(f"{folder}/model.onnx", raw=True)
        return onnxruntime.InferenceSession(f"{folder}/model.onnx", options)


def report(contenders: dict[str, Contender], rounds: int) -> None:
    """They take turns. No request comes twice before all have come."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (call, requests) in contenders.items():
            deadline = time.perf_counter() + SECONDS
            while (started := time.perf_counter()) < deadline:
                call(requests[len(seconds[name]) % len(requests)])
                seconds[name].append(time.perf_counter() - started)
    for name, taken in seconds.items():
        median, tail = np.percentile(taken, [50, 99]) * 1000
        print(f"  {name:32} median {median:9.4f} ms   99th {tail:9.4f} ms   {len(taken):,} calls", flush=True)


def report_threads(contenders: dict[str, Contender], threads: int = 8) -> None:
    for name, (call, requests) in contenders.items():
        started = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda first, c=call, r=requests: list(map(c, r[first::threads])), range(threads)))
        print(
            f"  {name:32} {(time.perf_counter() - started) / len(requests) * 1000:16.4f} ms a row on {threads} threads"
        )


def compare(ads: Ads, rounds: int) -> None:
    fitted = ads.fitted
    rows = pq.read_table(min(ads.raw.iterdir()), columns=[*NUMBERS, *STRINGS])[:100_000].to_pylist()
    predictor = Predictor(TabularMLP(fitted, dim=16), fitted)
    dicts, peer, session = plain_dicts(ads), fit_peer(ads, as_frame(rows[:100])), onnx_session(predictor)

    sample = rows[:1000]
    ours, theirs = fitted.encode(sample), peer[0].transform(as_frame(sample))
    np.testing.assert_array_equal(ours["x_cat"], theirs[:, : len(STRINGS)] + FIRST_ID)
    # Its deviation is that of the population, and ours that of the sample.
    np.testing.assert_allclose(ours["x_num"], theirs[:, len(STRINGS) :], rtol=1 / ads.rows, atol=1e-5)
    for key, plain in zip(("x_cat", "x_num"), zip(*(dicts([row]) for row in sample), strict=True), strict=True):
        np.testing.assert_array_equal(np.vstack([fitted.encode([row])[key] for row in sample]), ours[key])
        np.testing.assert_allclose(plain, ours[key], atol=1e-5)
    np.testing.assert_allclose(session.run(None, as_feed(sample))[0], predictor.predict(sample), atol=1e-5)

    for size in (1, 100):
        print(f"{sum(fitted.cardinalities.values()):,} ids, requests of {size}")
        requests = [rows[start : start + size] for start in range(0, len(rows), size)]
        frames = list(map(as_frame, requests[:100]))
        encoders: dict[str, Contender] = {"encode": (fitted.encode, requests)}
        if size == 1:
            encoders["Plain dicts"] = dicts, requests
        others: dict[str, Contender] = {
            "encode, from a DataFrame": (fitted.encode, frames),
            "ColumnTransformer": (peer[0].transform, frames),
            "Predictor": (predictor.predict, requests),
            "ONNX": (lambda feed: session.run(None, feed), list(map(as_feed, requests[:5000]))),
            "scikit-learn's pipeline": (peer.predict_proba, frames),
        }
        report(encoders | others, rounds)
        if size == 1:
            report_threads(encoders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for rows in (2_000, 2_000_000):
        compare(prepared_ads(rows), options.rounds)


if __name__ == "__main__":
    main()
