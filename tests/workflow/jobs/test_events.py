"""Jobs with event features, and splits by time that leave late labels out, on both engines."""

import datetime
import re
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import yaml
from deltalake import write_deltalake

import sparkfeat as sf
from sparkfeat.torch import Loader, Predictor
from sparkfeat.workflow.cli import main
from sparkfeat.workflow.config import load_config
from sparkfeat.workflow.jobs.spark_rows import read_derived
from tests.helpers import joined, write_parquet

ENGINES = ["local", pytest.param("spark", marks=pytest.mark.slow)]
START = datetime.datetime(2024, 7, 1)


def times(hours):
    return [None if hour is None else START + datetime.timedelta(hours=int(hour)) for hour in hours]


# Users 1 and 2 take turns to visit, hour by hour. Only user 1 orders: twice at every twelfth hour, up to hour 84.
HOURS = np.arange(96)
VISITS = {"user": HOURS % 2 + 1, "at": times(HOURS), "hour": HOURS * 1.0, "liked": HOURS // 2 % 2}
VISITS["rated"] = times(HOURS + 5)
ORDER_HOURS = np.repeat(np.arange(0, 85, 12), 2)
ORDERS = {"buyer": [1] * 16, "ordered": times(ORDER_HOURS), "amount": [3.0, 4.0] * 8}
USERS = {"user": [1, 2], "town": ["007", "Ely"], "age": [30, 40]}

SPENT = {"kind": "window", "table": "orders", "by": {"user": "buyer"}, "column": "amount", "name": "spent"}
SPENT |= {"functions": ["sum"], "windows": ["1d"]}
HOME = {"kind": "as_of", "table": "users", "by": "user", "columns": ["town", "age"]}
SOON = {"kind": "outcome", "table": "next_orders", "by": {"user": "buyer"}, "horizon": "6h", "name": "soon"}
LIKES = {"kind": "window", "table": "visits", "by": "user", "column": "liked", "functions": ["mean"], "windows": [3]}
SPLIT = {"column": "at", "validation_from": "2024-07-03", "test_from": "2024-07-04"}
HOUR = {"kind": "numeric", "column": "hour", "scale": "none"}
INPUTS = [
    HOUR,
    {"kind": "numeric", "column": "spent_sum_1d", "scale": "none", "fill": -1},
    {"kind": "numeric", "column": "users_age", "scale": "none"},
    {"kind": "categorical", "column": "users_town"},
]
BUYS = {"kind": "label", "column": "soon", "task": "binary"}
LIKED = {"kind": "label", "column": "liked", "task": "binary"}


def write_tables(folder, csv=False, **changed):
    for name, columns in (
        {"visits": VISITS, "orders": ORDERS, "next_orders": ORDERS, "users": USERS} | changed
    ).items():
        if csv:
            (folder / name).mkdir()
            pyarrow.csv.write_csv(pa.table(columns), folder / name / "a.csv")
        else:
            write_parquet(folder / name / "a.parquet", columns, row_group_size=20)


def write_job(folder, entries=(SPENT, HOME, SOON), tables=None, timing=None, **changes):
    described = {
        "orders": {"time": "ordered"},
        "next_orders": {"time": "ordered"},
        "users": {},
        "visits": {"time": "at"},
    }
    described = {name: {"path": str(folder / name)} | keys for name, keys in (described | (tables or {})).items()}
    document = {
        "data": {"train": str(folder / "visits")},
        "output": str(folder / "run"),
        "engine": "local",
        "events": entries and {"time": "at", "tables": described, "entries": list(entries)} | (timing or {}),
        "split": SPLIT,
        "features": [*INPUTS, BUYS],
        "train": {"epochs": 1, "hidden": [4], "members": 1},
    }
    document = {key: value for key, value in (document | changes).items() if value}
    (folder / "job.yaml").write_text(yaml.safe_dump(document))
    return str(folder / "job.yaml")


def run(job, *steps):
    assert [main([step, job]) for step in steps] == [0] * len(steps)


def prepared(folder, split):
    """Each row's numbers, ids and label, by hour."""
    batch = joined(Loader(folder / "run" / "prepared" / split))
    columns = [np.asarray(batch[key]) for key in ("x_num", "x_cat", "y") if key in batch]
    return sorted(np.column_stack(columns).tolist())


def hours_of_splits(folder):
    return [[row[0] for row in prepared(folder, split)] for split in ("train", "validation", "test")]


def spent(hour, after, until):
    return 3.5 * sum(after < ordered <= until for ordered in ORDER_HOURS) if hour % 2 == 0 else 0


@pytest.fixture
def engine(request):
    if request.param == "spark":
        request.getfixturevalue("spark")
    return request.param


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_a_job_joins_splits_trains_and_scores_without_the_outcomes(tmp_path, capsys, engine):
    write_tables(tmp_path)
    job = write_job(tmp_path, engine=engine)
    run(job, "fit", "prepare", "train")
    assert "Left out 6 of the 48 rows" in capsys.readouterr().err
    # A horizon must end before the next split, and for the test rows by the last order.
    for split, hours in {"train": range(42), "validation": range(48, 66), "test": range(72, 79)}.items():
        expected = [[h, spent(h, h - 25, h - 1) or -1, 30 + h % 2 * 10, spent(h, h, h + 6) > 0] for h in hours]
        assert [[*row[:3], row[-1]] for row in prepared(tmp_path, split)] == expected
    predictor = Predictor.load(tmp_path / "run")
    assert predictor.events == load_config(job).events

    shutil.rmtree(tmp_path / "next_orders")
    new = write_parquet(tmp_path / "new.parquet", {"user": [1, 9], "at": times([90, 90]), "hour": [1.0, 2.0]})
    assert main(["predict", job, "--data", str(new)]) == 0
    rows = pq.read_table(tmp_path / "run" / "predictions").sort_by("user")
    assert rows.column_names == ["user", "at", "hour", "spent_sum_1d", "users_town", "users_age", "prediction"]
    assert rows["spent_sum_1d"].to_pylist() == [14, None]
    assert rows["prediction"].to_pylist() == pytest.approx(predictor.predict(rows), abs=1e-6)
    run(job, "predict", "report")
    assert pq.read_table(tmp_path / "run" / "predictions").num_rows == 24


@pytest.mark.slow
def test_both_engines_give_the_same_fit_and_rows_from_csv_beside_parquet(spark, tmp_path):
    write_tables(tmp_path, csv=True)
    shutil.rmtree(tmp_path / "next_orders")
    write_parquet(tmp_path / "next_orders" / "a.parquet", ORDERS)
    recent = {"kind": "recent", "table": "orders", "by": {"user": "buyer"}, "columns": ["amount"], "max_length": 3}
    entries = [SPENT, HOME, recent, SOON | {"function": "sum", "column": "amount"}]
    amounts = {"kind": "sequence", "element": {"kind": "numeric", "column": "orders_amount"}, "max_length": 3}
    features = [*INPUTS, amounts, BUYS | {"task": "regression"}]
    results = []
    for engine in ("local", "spark"):
        run(write_job(tmp_path, entries, features=features, engine=engine), "fit", "prepare")
        fitted = sf.FittedFeatures.load(tmp_path / "run" / "features")
        results.append([fitted.fingerprint, fitted.reading, *(prepared(tmp_path, name) for name in ("train", "test"))])
        assert "007" in fitted.decode("users_town", range(fitted.cardinalities["users_town"])).tolist()
    assert results[0] == results[1]


def test_a_label_that_sums_no_events_is_zero_and_a_mean_of_none_is_left_out(tmp_path):
    write_tables(tmp_path)

    def labels(function):
        entries = [SOON | {"function": function, "column": "amount"}]
        run(write_job(tmp_path, entries, split=None, features=[HOUR, BUYS | {"task": "regression"}]), "fit", "prepare")
        return np.array(prepared(tmp_path, "train")).T

    hours, totals = labels("sum")
    expected = np.array([spent(hour, hour, hour + 6) for hour in range(79)])
    assert hours.tolist() == list(range(79))
    assert np.corrcoef(totals, expected)[0, 1] == pytest.approx(1)  # The label is standardised.
    assert labels("mean")[0].tolist() == np.flatnonzero(expected).tolist()


def test_the_local_engine_imports_no_spark(tmp_path):
    write_tables(tmp_path, csv=True)
    program = "import sys; from sparkfeat.workflow.cli import main; "
    program += "assert main(['fit', sys.argv[1]]) == main(['prepare', sys.argv[1]]) == 0; "
    program += "assert 'pyspark' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, write_job(tmp_path)], check=True)
    assert len(prepared(tmp_path, "train")) == 42


def test_new_rows_in_csv_are_scored_locally(tmp_path):
    write_tables(tmp_path, csv=True)
    job = write_job(tmp_path)
    run(job, "fit", "train")
    (tmp_path / "new.csv").write_text("user,at,hour,note\n1,2024-07-04 18:00,1,hello\n")
    assert main(["predict", job, "--data", str(tmp_path / "new.csv")]) == 0
    [row] = pq.read_table(tmp_path / "run" / "predictions").to_pylist()
    assert (row["note"], row["spent_sum_1d"], row["users_town"]) == ("hello", 14, "007")


ALL_BUT_5 = [range(43), range(48, 67), range(72, 96)]
DAYS = [time.date() for time in times(HOURS)]
BY_NOON = {"column": "at", "validation_from": "2024-07-02T12:00", "test_from": "2024-07-04", "known_at": "rated"}
LATE_LABELS = {
    "none": ({}, {}, [range(48), range(48, 72), range(72, 96)]),
    "known_at": ({}, {"known_at": "rated"}, ALL_BUT_5),
    "label_delay": ({}, {"label_delay": "5h"}, ALL_BUT_5),
    "text": ({"at": [f"{at:%Y-%m-%dT%H:%M}+01:00" for at in times(HOURS + 1)]}, {"label_delay": "5h"}, ALL_BUT_5),
    "numbers": ({"at": HOURS}, {"validation_from": 48, "test_from": 72, "label_delay": 5}, ALL_BUT_5),
    "never": (
        {"rated": times([None, *HOURS[1:-1], None])},
        {"known_at": "rated"},
        [range(1, 48), range(48, 72), range(72, 95)],
    ),
    "dates": ({"rated": DAYS}, BY_NOON, [range(24), range(36, 72), range(72, 96)]),
    "dates_as_text": ({"rated": list(map(str, DAYS))}, BY_NOON, [range(24), range(36, 72), range(72, 96)]),
}


@pytest.mark.parametrize("case", LATE_LABELS)
def test_a_split_leaves_out_the_labels_that_are_known_too_late(tmp_path, case):
    columns, split, expected = LATE_LABELS[case]
    write_tables(tmp_path, visits=VISITS | columns)
    run(write_job(tmp_path, None, split=SPLIT | split, features=[HOUR, LIKED]), "fit", "prepare")
    assert hours_of_splits(tmp_path) == list(map(list, expected))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["text", "numbers", "never", "dates"])
def test_spark_leaves_out_the_same_labels(spark, tmp_path, case):
    columns, split, expected = LATE_LABELS[case]
    write_tables(tmp_path, visits=VISITS | columns)
    config = load_config(write_job(tmp_path, None, split=SPLIT | split, features=[HOUR, LIKED]))
    splits = [read_derived(spark, table, config.features).collect() for table in config.data.values()]
    assert [sorted(row.hour for row in rows) for rows in splits] == list(map(list, expected))


@pytest.mark.parametrize(
    ("changes", "hours"),
    [
        ({"tables": {"visits": {"time": "at", "known_at": "rated"}}}, 43),
        ({"timing": {"delay": "2h"}}, 46),
        ({"timing": {"delay": "0s"}}, 48),
        ({"timing": {"delay": "2h"}, "split": SPLIT | {"label_delay": "1h"}}, 47),
    ],
)
def test_the_declaration_of_the_rows_own_table_says_when_a_label_is_known(tmp_path, changes, hours):
    write_tables(tmp_path)
    run(write_job(tmp_path, [LIKES], features=[HOUR, LIKED], **changes), "fit", "prepare")
    assert hours_of_splits(tmp_path)[0] == list(range(hours))


def test_a_horizon_is_counted_in_the_unit_of_times_that_are_numbers(tmp_path):
    orders = ORDERS | {"ordered": ORDER_HOURS * 3_600_000}
    write_tables(tmp_path, visits=VISITS | {"at": HOURS * 3_600_000}, next_orders=orders)
    split = {"column": "at", "validation_from": 48 * 3_600_000, "test_from": 72 * 3_600_000}
    run(write_job(tmp_path, [SOON], timing={"time_unit": "ms"}, split=split, features=[HOUR, BUYS]), "fit", "prepare")
    assert hours_of_splits(tmp_path) == [list(range(42)), list(range(48, 66)), list(range(72, 79))]


def test_with_no_split_the_rows_whose_horizon_has_not_ended_are_left_out(tmp_path):
    write_tables(tmp_path)
    run(write_job(tmp_path, split=None), "fit", "prepare")
    assert [row[0] for row in prepared(tmp_path, "train")] == list(range(79))


def test_a_change_of_a_table_the_declaration_or_the_late_labels_is_noticed(tmp_path, capsys):
    write_tables(tmp_path)
    run(write_job(tmp_path), "fit", "train")

    def refusal(step, **changes):
        capsys.readouterr()
        assert main([step, write_job(tmp_path, **changes)]) == 1
        return capsys.readouterr().err

    assert "fitted with other events or another split" in refusal("train", timing={"delay": "1h"})
    assert "fitted with other events or another split" in refusal("train", split=SPLIT | {"label_delay": "1d"})
    assert "trained with other events" in refusal("predict", timing={"delay": "1h"})
    run(write_job(tmp_path, timing={"delay": "0s"}), "prepare", "predict")
    run(write_job(tmp_path, [SPENT, HOME, SOON | {"horizon": "1h"}]), "predict")
    assert main(["predict", write_job(tmp_path), "--output", str(tmp_path / "next_orders" / "new")]) == 1
    assert "would overlap the data" in capsys.readouterr().err
    write_tables(tmp_path, users=USERS | {"age": [31, 41]})
    assert "or its events have changed" in refusal("train")


def test_a_commit_to_a_delta_table_of_events_prepares_the_rows_again(tmp_path):
    write_tables(tmp_path)
    write_deltalake(tmp_path / "delta", pa.table(ORDERS))
    job = write_job(tmp_path, tables={"orders": {"path": str(tmp_path / "delta"), "time": "ordered"}})
    run(job, "fit", "train")
    pinned = load_config(job).pinned()
    write_deltalake(tmp_path / "delta", pa.table(ORDERS), mode="append")
    assert {table.join.tables["orders"].snapshot.version for table in pinned.data.values()} == {0}
    assert main(["train", job, "--restart"]) == 0
    assert prepared(tmp_path, "train")[2][:2] == [2, 14]


def test_event_tables_get_absolute_paths(tmp_path, monkeypatch):
    write_tables(tmp_path)
    monkeypatch.chdir(tmp_path)
    config = load_config(write_job(tmp_path, tables={"users": {"path": "users"}})).with_absolute_paths()
    assert config.data["test"].join.tables["users"].name == str(tmp_path / "users")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tables": {"orders": {"time": "placed"}}}, "'placed' is not in the table 'orders'"),
        ({"split": SPLIT | {"known_at": "rate"}}, "'rate' is not in .*Did you mean 'rated'"),
        ({"split": SPLIT | {"label_delay": "2d"}}, "All 48 rows of .* not known before 2024-07-03"),
        ({"tables": {"users": {"sql": "SELECT * FROM input"}}}, "sql step for .*users needs Spark"),
        ({"entries": [SPENT, HOME, SOON, HOME | {"table": "visits", "columns": ["hour"]}]}, "the rows themselves"),
    ],
)
def test_tables_that_do_not_suit_are_refused(tmp_path, capsys, changes, message):
    write_tables(tmp_path)
    assert main(["fit", write_job(tmp_path, **changes)]) == 1
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"entries": [HOME, SPENT | {"functions": ["median"]}]}, r"events.entries\[1\]: .*'median'"),
        ({"entries": [HOME | {"table": "user"}]}, r"events.entries\[0\]: .*Did you mean 'users'"),
        ({"entries": [HOME, HOME]}, "events: Two new columns are called 'users_town'"),
        ({"tables": {"orders": {"time": 5}}}, "events.tables.orders: time"),
        ({"tables": {"orders": {"knownAt": "paid"}}}, "no key events.tables.orders.knownAt.*'known_at'"),
        ({"timing": {"tables": {"users": {}}}}, "events.tables.users does not say where its data is"),
        ({"timing": {"delay": "soon"}}, "events.delay must be"),
        ({"data": {"train": "a", "events": "b"}}, "events cannot be used beside stages or data.events"),
        ({"tables": {"users": {"path": "*"}}, "output": "run"}, "is inside events.tables.users"),
        ({"features": [{"kind": "numeric", "column": "soon"}]}, "Outcome"),
        ({"entries": [LIKES], "features": [LIKED]}, r"entries\[0\] reads the label 'liked'.*delay: 0s"),
        ({"entries": [LIKES | {"column": "hour", "where": {"liked": 1}}], "features": [LIKED]}, "reads the label"),
        ({"entries": [SOON | {"function": "max", "column": "paid"}]}, "`function: count` with `where: {paid: 1}`"),
        ({"features": [BUYS, {"kind": "weight", "column": "soon", "name": "w"}]}, "'w' reads it too"),
        ({"split": SPLIT | {"label_delay": 3}}, "label_delay must be a duration"),
        ({"split": SPLIT | {"label_delay": "a week"}}, "split.label_delay must be a whole number and"),
        ({"split": {"column": "at", "test_from": 48}}, "unknown which rows are within 6h"),
        ({"split": {"column": "hour", "test_from": 48}, "timing": {"time_unit": "s"}}, "next split. Cut by 'at'"),
    ],
)
def test_a_bad_declaration_is_refused_with_its_line(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sf.SparkfeatError, match=rf"job.yaml, line \d+.*{message}"):
        load_config(write_job(tmp_path, **changes))
