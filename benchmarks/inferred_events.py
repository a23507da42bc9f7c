"""Inferred event features beside declared ones, and beside featuretools.

python -m benchmarks.inferred_events flights [--peer PYTHON]
python -m benchmarks.inferred_events payments FOLDER [--peer PYTHON]

PYTHON is that of an environment with featuretools. Every set of columns goes the same way: `infer_features`, `fit` and
`train` with their defaults, and for a second opinion LightGBM. Times are CPU seconds.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score

import sparkfeat as sf
from benchmarks import payments
from jobs import payments as example
from sparkfeat.workflow import train
from sparkfeat.workflow.demos.flights import flights_config, write_flights
from sparkfeat.workflow.jobs.session import spark_session

SEEDS = (0, 1, 2)
FLIGHTS = Path("runs/benchmarks/flights-ahead").absolute()
PEER_HOURS = 240  # Of the flights' 6,900 or so. featuretools computes one cutoff time at a time.
TREES = {"objective": "binary", "learning_rate": 0.05, "feature_fraction": 0.4, "lambda_l2": 10, "verbose": -1}


@dataclass(frozen=True)
class Problem:
    rows: pd.DataFrame  # `split` is "train", "validation" or "test".
    history: pd.DataFrame  # The rows that `infer_events` is given. None has a label that is known after training.
    tables: Mapping[sf.EventTable, pd.DataFrame]
    question: dict  # The other arguments of `infer_events`.
    declared: sf.EventFeatures
    metric: Callable[[np.ndarray, np.ndarray], float]


def payments_problem(folder: str, is_tuning: bool) -> Problem:
    data = pd.read_parquet(folder).sort_values(["at", "id"], ignore_index=True)
    start = pd.Timestamp(payments.TUNE_FROM if is_tuning else payments.TRAIN_FROM)
    train_rows, test_rows = payments.split(data, start)
    rows = pd.concat([train_rows.assign(split="train"), test_rows.assign(split="test")], ignore_index=True)
    tables = {example.payments: data.drop(columns=["fraud", "confirmed"]), example.verdicts: data}
    question = {"time": "at", "label": "fraud", "keys": ["customer", "terminal"]}
    history = data[data["at"] < start + payments.WEEK]
    unused = ["id", "confirmed"]
    rows, history = rows.drop(columns=unused), history.drop(columns=unused)
    return Problem(rows, history, tables, question, example.EVENTS, average_precision_score)


def flights_problem(is_tuning: bool) -> Problem:
    config = flights_config(FLIGHTS, is_ahead=True)
    if not (FLIGHTS / "data").exists():
        with spark_session(config.spark) as spark:
            write_flights(spark, config, FLIGHTS)
    parts = {split: pd.read_parquet(FLIGHTS / "data" / split) for split in config.data}
    if is_tuning:
        parts["test"] = parts["validation"]
    rows = pd.concat([part.assign(split=split) for split, part in parts.items()], ignore_index=True)
    declared = config.data["train"].join.events
    tables = {table: pd.read_parquet(FLIGHTS / "data" / table.name) for table in declared.tables}
    keys = ["origin", "dest", "carrier", "tailnum", "flight"]
    question = {"time": "scheduled", "label": "delayed", "keys": keys, "delay": "2h"}
    return Problem(rows, parts["train"], tables, question, declared, roc_auc_score)


def some_hours(flights: Problem) -> Problem:
    """The flights of some hours, each predicted from what was known two hours before its hour began."""
    hours = flights.rows["time_hour"].drop_duplicates().sort_values().sample(PEER_HOURS, random_state=0)
    rows = flights.rows[flights.rows["time_hour"].isin(hours)].reset_index(drop=True)
    rows = rows.assign(scheduled=rows["time_hour"])
    return replace(flights, rows=rows, history=rows[rows["split"] == "train"].drop(columns="split"))


def report(name: str, problem: Problem, joined: pd.DataFrame, events: sf.EventFeatures | None, seeds: int) -> None:
    label = problem.question["label"]
    parts = {split: part.drop(columns="split") for split, part in joined.groupby("split")}
    train_rows, test_rows = parts["train"], parts["test"]
    features = sf.infer_features(train_rows, label=label, events=events, time=problem.question["time"])
    fitted = sf.fit(features, train_rows)
    scores = []
    for seed in SEEDS[:seeds]:
        with tempfile.TemporaryDirectory() as folder:
            options = {"output": folder, "events": events, "seed": seed, "progress": False}
            options |= {} if "validation" in parts else {"holdout": 0.2}
            predictor = train(fitted, train_rows, parts.get("validation"), **options)
            scores.append(problem.metric(test_rows[label], predictor.predict(test_rows)))
    each = ", ".join(f"{score:.4f}" for score in scores)
    trees = problem.metric(test_rows[label], by_trees(problem, joined))
    columns = joined.shape[1] - problem.rows.shape[1]
    print(f"{name}, {columns} columns: train {statistics.mean(scores):.4f} ({each}), LightGBM {trees:.4f}", flush=True)


def by_trees(problem: Problem, joined: pd.DataFrame) -> np.ndarray:
    """On the numbers, the hour, and the categories that have few values."""
    label = problem.question["label"]
    inputs = joined.drop(columns=[label, "split", *problem.question["keys"]]).select_dtypes(["number", "bool"])
    inputs = inputs.astype(float).assign(hour=joined[problem.question["time"]].dt.hour)
    for name in joined.columns.difference([*inputs, label, "split"]):
        if isinstance(next(iter(joined[name].dropna()), None), str) and joined[name].nunique() < 200:
            inputs[name] = joined[name].astype("category")
    is_train = joined["split"] == "train"
    trees = lightgbm.train(TREES, lightgbm.Dataset(inputs[is_train], joined[label][is_train]), 300)
    return trees.predict(inputs[joined["split"] == "test"])


def inferred(problem: Problem, seeds: int) -> None:
    started = time.process_time()
    events = sf.infer_events(problem.history, problem.tables, **problem.question)
    inferred_at = time.process_time()
    joined = events.join(problem.rows, problem.tables)
    print(events)
    print(f"infer_events: {inferred_at - started:.0f} s, join: {time.process_time() - inferred_at:.1f} s", flush=True)
    report("Inferred", problem, joined, events, seeds)


def peer(problem: Problem, python: str, windows: list[str], approximate: str, seeds: int) -> None:
    """`approximate` is featuretools' own way to be quick: it rounds each cutoff time down to a multiple."""

    def plain(times: pd.Series) -> pd.Series:
        return times.dt.tz_localize(None).astype("datetime64[ns]")

    keys = problem.question["keys"]
    cutoffs = plain(problem.rows[problem.question["time"]]) - pd.Timedelta(problem.question.get("delay", "0s"))
    clocks = {table.name: table.known_at or table.time for table in problem.tables}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        problem.rows[keys].assign(cutoff=cutoffs).to_parquet(folder / "rows.parquet")
        for table, data in problem.tables.items():
            clock = clocks[table.name]
            data = data.drop(columns=list({table.id, table.time} - {None, clock}))
            (data.assign(**{clock: plain(data[clock])}) if clock else data).to_parquet(folder / f"{table.name}.parquet")
        job = {"keys": keys, "tables": clocks, "windows": windows, "approximate": approximate}
        (folder / "job.json").write_text(json.dumps(job))
        environment = os.environ | {"ALTERYX_OPEN_SRC_UPDATE_CHECKER": "False"}
        subprocess.run([python, "-m", "benchmarks.featuretools_peer", name], check=True, env=environment)
        features, seconds = (
            pd.read_parquet(folder / "features.parquet"),
            json.loads((folder / "seconds.json").read_text()),
        )
    print(f"featuretools: {seconds['all']:.0f} s, and {seconds['per_exact_cutoff']:.2f} s for an exact cutoff time")
    features = features.rename(columns=lambda name: re.sub(r"\W+", "_", name))
    features = features.astype(dict.fromkeys(features.select_dtypes("number"), float))
    report("featuretools", problem, pd.concat([problem.rows, features], axis=1), None, seeds)


def main() -> None:
    parser = argparse.ArgumentParser(description="Score inferred event features beside declared ones and featuretools.")
    parser.add_argument("problem", choices=["flights", "payments"])
    parser.add_argument("folder", nargs="?", help="for the payments, their Parquet files, as in benchmarks.payments")
    parser.add_argument("--peer", metavar="PYTHON", help="the python of an environment with featuretools")
    parser.add_argument("--tune", action="store_true", help="score the period on which settings are chosen")
    parser.add_argument("--only", choices=["inferred", "declared", "peer"], help="run one part")
    parser.add_argument("--seeds", type=int, default=len(SEEDS), help="default: %(default)s")
    options = parser.parse_args()
    is_flights = options.problem == "flights"
    if not is_flights and options.folder is None:
        parser.error("the payments need their folder")

    problem = flights_problem(options.tune) if is_flights else payments_problem(options.folder, options.tune)
    if options.only in (None, "inferred"):
        inferred(problem, options.seeds)
    if options.only in (None, "declared"):
        report(
            "Declared", problem, problem.declared.join(problem.rows, problem.tables), problem.declared, options.seeds
        )
    if options.only in (None, "peer") and options.peer and is_flights:
        problem = some_hours(problem)
        print(f"The flights of {PEER_HOURS} hours: {problem.rows['split'].value_counts().to_dict()}")
        inferred(problem, options.seeds)
        peer(problem, options.peer, ["6 hours", "30 days"], "1 hour", options.seeds)
    elif options.only in (None, "peer") and options.peer:
        peer(problem, options.peer, ["7 days", "30 days"], "1 day", options.seeds)


if __name__ == "__main__":
    main()
