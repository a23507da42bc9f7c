"""Jobs with stages, and with a split by time."""

import datetime
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import yaml

import sparkfeat as sf
from sparkfeat.torch import Loader, Predictor
from sparkfeat.workflow.cli import main
from sparkfeat.workflow.config import load_config
from sparkfeat.workflow.jobs.spark_rows import read_derived
from tests.helpers import joined, write_parquet

HOURS = np.arange(96)
START = datetime.datetime(2024, 7, 1, tzinfo=datetime.UTC)
EVENTS = {
    "user": ["ann", "bob"] * 48,
    "at": [START + datetime.timedelta(hours=int(hour)) for hour in HOURS],
    "item": [f"day{hour // 24}" for hour in HOURS],
    "price": HOURS * 1.0,
    "liked": HOURS // 2 % 2,
}
TIMING = {"keyCols": ["user"], "timeCol": "at"}
ROLLING = {"kind": "rolling_aggregator", "inputCols": ["price"], "functions": ["sum"], "windows": ["4h"], **TIMING}
HISTORY = {"kind": "history", "inputCol": "item", "outputCol": "items", "maxLength": 2, **TIMING}
SPLIT = {"column": "at", "validation_from": "2024-07-03", "test_from": "2024-07-04T02:00+02:00"}
FEATURES = [
    {"kind": "numeric", "column": "price", "scale": "none"},
    {"kind": "numeric", "column": "price_sum_4h_by_user", "scale": "none", "fill": -1},
    {"kind": "sequence", "element": {"kind": "categorical", "column": "items"}, "max_length": 2},
    {"kind": "label", "column": "liked", "task": "binary"},
]


def write_job(folder, **changes):
    document = {"data": {"train": str(folder / "events")}, "output": str(folder / "run"), "features": FEATURES}
    document |= {"stages": [ROLLING, HISTORY], "split": SPLIT, "train": {"epochs": 1, "hidden": [4]}} | changes
    (folder / "job.yaml").write_text(yaml.safe_dump({key: value for key, value in document.items() if value}))
    return str(folder / "job.yaml")


def prices_and_sums(dataset):
    return sorted(joined(Loader(dataset))["x_num"].tolist())


def expected(hours):
    """A user has an event every other hour, so those of two and four hours before count."""
    return [[hour, max(hour - 2, 0) + max(hour - 4, 0) if hour >= 2 else -1] for hour in hours]


@pytest.mark.slow
def test_a_job_derives_splits_fits_on_the_past_and_scores_new_rows(spark, tmp_path):
    write_parquet(tmp_path / "events" / "a.parquet", EVENTS)
    job = write_job(tmp_path)
    assert [main([step, job]) for step in ("fit", "prepare", "train")] == [0, 0, 0]
    for split, hours in {"train": range(48), "validation": range(48, 72), "test": range(72, 96)}.items():
        assert prices_and_sums(tmp_path / "run" / "prepared" / split) == expected(hours)
    predictor = Predictor.load(tmp_path / "run")
    assert predictor.fitted.decode("items", range(3, predictor.fitted.cardinalities["items"])).tolist() == [
        "day0",
        "day1",
    ]
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["test_rows"] == 24

    new = {"user": ["ann", "eve"], "at": [START + datetime.timedelta(hours=96)] * 2, "price": [1.0, 2.0]}
    assert main(["predict", job, "--data", str(write_parquet(tmp_path / "new.parquet", new))]) == 0
    rows = pq.read_table(tmp_path / "run" / "predictions").sort_by("user")
    assert rows["price_sum_4h_by_user"].to_pylist() == [92 + 94, None]
    assert rows["items"].to_pylist() == [["day3", "day3"], []]
    assert rows["prediction"].to_pylist() == pytest.approx(predictor.predict(rows), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("times", ["text", "seconds"])
def test_events_in_csv_give_the_same_rows(spark, tmp_path, times):
    written = {"text": [f"{at:%d.%m.%Y %H:%M}" for at in EVENTS["at"]], "seconds": HOURS * 3600}[times]
    if times == "text":
        written[-1] = written[-1].replace("04.07", "14.07")  # It tells that the day comes first.
    pyarrow.csv.write_csv(pa.table(EVENTS | {"at": written}), tmp_path / "events.csv")
    changes = {"data": {"train": str(tmp_path / "events.csv")}, "features": FEATURES[:2]}
    if times == "text":
        changes |= {"stages": [ROLLING], "split": {"column": "at", "test_from": "2024-07-03"}}
    else:
        changes |= {"stages": [ROLLING | {"timeUnit": "s"}], "split": {"column": "at", "test_from": 48 * 3600}}
    job = write_job(tmp_path, **changes)
    assert [main([step, job]) for step in ("fit", "prepare")] == [0, 0]
    assert prices_and_sums(tmp_path / "run" / "prepared" / "train") == expected(range(48))


def daily_sums(spark, folder, times):
    """What rows at these times see of 5 on 2 January and 700 on 3 January."""
    (folder / "events.csv").write_text("user,at,price\nann,2024-01-02,5\nann,2024-01-03,700\n")
    (folder / "rows.csv").write_text("user,at\n" + "".join(f"ann,{time}\n" for time in times))
    data = {"train": str(folder / "rows.csv"), "events": str(folder / "events.csv")}
    stage = ROLLING | {"windows": ["7d"], "functions": ["sum", "time_since_last"]}
    features = [{"kind": "numeric", "column": "price_sum_7d_by_user"}]
    config = load_config(write_job(folder, data=data, stages=[stage], split=None, features=features))
    return [row[2:] for row in sorted(read_derived(spark, config.data["train"], config.features).collect())]


@pytest.mark.slow
def test_a_date_in_text_is_known_at_the_end_of_its_day(spark, tmp_path):
    morning, midnight = daily_sums(spark, tmp_path, ["2024-01-03 09:00", "2024-01-04"])
    assert [*morning, *midnight] == pytest.approx([5, 9 * 3600, 705, 0], abs=1e-5)
    assert daily_sums(spark, tmp_path, ["2024-01-03"]) == [(5, 86_400)]
    with pytest.raises(sf.SparkfeatError, match="'at' of the events holds dates.*offsets from UTC"):
        daily_sums(spark, tmp_path, ["2024-01-03T20:00-08:00"])


@pytest.mark.parametrize("stated", [{"delay": "0s"}, {"knownAtCol": "paid"}])
def test_a_stage_may_read_the_label_once_it_says_when_that_is_known(tmp_path, stated):
    config = load_config(write_job(tmp_path, stages=[ROLLING | {"inputCols": ["liked"]} | stated]))
    assert config.data["train"].stages[0].inputCols == ["liked"]


@pytest.mark.slow
def test_a_change_of_the_events_the_stages_or_the_split_is_noticed(spark, tmp_path, capsys):
    write_parquet(tmp_path / "rows" / "a.parquet", EVENTS)
    write_parquet(tmp_path / "events" / "a.parquet", EVENTS)
    data = {"train": str(tmp_path / "rows"), "events": str(tmp_path / "events")}
    same = {"data": data, "features": [*FEATURES[:2], FEATURES[-1]], "split": None}
    job = write_job(tmp_path, stages=[ROLLING], **same)
    assert [main([step, job]) for step in ("fit", "train")] == [0, 1]
    assert "prepare" in capsys.readouterr().err
    assert [main([step, job]) for step in ("prepare", "train")] == [0, 0]
    assert (
        main(["predict", write_job(tmp_path, stages=[ROLLING | {"delay": "0s"}], **same), "--data", data["train"]]) == 0
    )

    assert main(["train", write_job(tmp_path, stages=[ROLLING | {"delay": "1h"}], **same), "--restart"]) == 1
    assert "fitted with other stages or another split" in capsys.readouterr().err
    assert main(["predict", job]) == 1
    assert "trained with other stages" in capsys.readouterr().err
    assert main(["prepare", write_job(tmp_path, stages=[ROLLING], **same | {"split": SPLIT})]) == 1
    assert "fitted with other stages or another split" in capsys.readouterr().err
    write_parquet(tmp_path / "events" / "a.parquet", EVENTS | {"price": HOURS * 2.0})
    assert main(["train", write_job(tmp_path, stages=[ROLLING], **same), "--restart"]) == 1
    assert "out of date" in capsys.readouterr().err


@pytest.mark.parametrize("engine", ["spark", "local"])
@pytest.mark.parametrize(
    ("at", "message"),
    [
        ([None, *EVENTS["at"][1:]], "'at' has a null, so its row is in no split"),
        (["soon"] * 96, "'at' holds 'soon', which is no ISO 8601 time"),
        (HOURS, "split has times as its bounds, but column 'at' holds int64"),
    ],
    ids=["null", "text", "numbers"],
)
def test_rows_that_cannot_be_split_are_refused(spark, tmp_path, capsys, at, message, engine):
    write_parquet(tmp_path / "events" / "a.parquet", EVENTS | {"at": at})
    assert main(["fit", write_job(tmp_path, stages=None, features=FEATURES[:1], engine=engine)]) == 1
    assert re.search(message, capsys.readouterr().err)


def test_stages_need_spark(tmp_path, capsys):
    assert main(["fit", write_job(tmp_path, engine="local")]) == 1
    assert "stages, which need `engine: spark`" in capsys.readouterr().err


def test_what_an_earlier_release_stored_of_stages_and_a_split_still_matches(tmp_path):
    stage = ROLLING | {"inputCols": ["liked"], "delay": "1h"}
    period = {"column": "at", "start": None, "stop": "2024-07-03"}
    derivation = load_config(write_job(tmp_path, stages=[stage])).data["train"].derivation
    assert derivation == {"stages": [stage], "period": period}


@pytest.mark.slow
def test_a_stage_that_reads_the_label_tells_the_split_when_it_is_known(spark, tmp_path):
    rated = [at + datetime.timedelta(hours=5) for at in EVENTS["at"]]
    write_parquet(tmp_path / "events" / "a.parquet", EVENTS | {"rated": rated})
    stage = ROLLING | {"inputCols": ["liked"], "knownAtCol": "rated"}
    config = load_config(write_job(tmp_path, stages=[stage], features=[FEATURES[0], FEATURES[-1]]))
    rows = read_derived(spark, config.data["train"], config.features)
    assert sorted(row.price for row in rows.collect()) == list(range(48 - 5))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stages": [ROLLING | {"windows": ["an hour"]}]}, r"stages\[0\].windows.*'an hour'"),
        ({"stages": [ROLLING | {"functions": ["median"]}]}, r"stages\[0\].functions.*'median'"),
        ({"stages": [HISTORY | {"knownAt": "at"}]}, "Did you mean 'knownAtCol'"),
        ({"stages": [{"kind": "rolling"}]}, "'history'.*'rolling_aggregator'"),
        ({"stages": [ROLLING | {"inputCols": ["price", "liked"]}]}, r"stages\[0\] reads the label 'liked'.*delay: 0s"),
        ({"stages": [ROLLING, HISTORY | {"inputCol": "liked"}]}, r"stages\[1\] reads the label 'liked'"),
        ({"split": {"column": "at"}}, "needs validation_from, test_from or both"),
        ({"split": SPLIT | {"test_from": "2024-07-02"}}, "validation_from must be before"),
        ({"split": SPLIT | {"test_from": "July"}}, "test_from must be a number or a time.*'July'"),
        ({"data": {"train": "a", "test": "b"}, "stages": None}, "Take data.validation and data.test out"),
        ({"data": {"train": "a", "test": "b"}, "split": None}, "Give data.events"),
        ({"data": {"train": "a", "events": "b"}, "stages": None}, "there are no stages"),
        (
            {
                "input": {"sql": "SELECT *, UUID() AS id FROM input"},
                "features": [{"kind": "target_encoded", "column": "item", "target": "liked", "fold_by": "id"}],
            },
            r"folds by 'id', which UUID\(\) makes anew",
        ),
    ],
)
def test_a_bad_stage_or_split_is_refused_with_its_line(tmp_path, changes, message):
    with pytest.raises(sf.SparkfeatError, match=rf"job.yaml, line \d+.*{message}"):
        load_config(write_job(tmp_path, **changes))
