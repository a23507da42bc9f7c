import json

import pandas as pd
import pytest
import yaml

import sparkfeat as sf
from sparkfeat.inference.events.inputs import Question
from sparkfeat.workflow.cli import main
from sparkfeat.workflow.config import load_config
from sparkfeat.workflow.starter import starter_over_time
from tests.inference.events.databases import ORDERS, USERS, sales, shop
from tests.inference.events.test_leaks import payments

pytestmark = pytest.mark.filterwarnings("ignore:Column .* is left out")

SHOP = ["visits.csv", "--label", "leaves", "--time", "at", "--key", "user=orders.buyer"]
SHOP += ["--table", "orders.parquet", "time=ordered", "id=order_id", "--table", "people.csv", "name=users"]
PAYMENTS = [
    "paid.parquet",
    "--label",
    "fraud",
    "--time",
    "at",
    "--key",
    "terminal",
    "--table",
    "paid.parquet",
    "time=at",
]


@pytest.fixture
def visits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_shop()


def write_shop():
    given = shop()
    given["rows"].to_csv("visits.csv", index=False)
    orders = given["tables"][ORDERS].rename(columns={"user": "buyer", "kind": "no: ${kind}"})
    orders.to_parquet("orders.parquet")
    given["tables"][USERS].to_csv("people.csv", index=False)
    return given["rows"]


def init(arguments):
    assert main(["init", *arguments, "--engine", "local", "--output", "job.yaml"]) == 0
    with open("job.yaml", encoding="utf-8") as file:
        return yaml.safe_load(file)


def test_it_writes_entries_their_features_and_a_split_by_time(visits):
    split = init(SHOP)["split"]
    config = load_config("job.yaml")
    events = config.data["train"].join.events
    assert [table.name for table in events.tables] == ["orders", "users"]
    assert {"no: ${kind}": ("refund",)} in [entry.where for entry in events.entries]
    assert set(events.columns) <= {column for feature in config.features for column in feature.columns}
    assert sf.Label("leaves", task="binary") in config.features
    assert (visits["at"] < split["validation_from"]).mean() == pytest.approx(0.7, abs=0.03)
    assert (visits["at"] < split["test_from"]).mean() == pytest.approx(0.85, abs=0.03)
    assert main(["fit", "job.yaml"]) == 0


def test_it_tells_of_null_labels(visits):
    visits.assign(leaves=visits["leaves"].where(visits.index >= 40)).to_csv("visits.csv", index=False)
    question = Question.of({ORDERS: "orders.parquet"}, "at", "leaves", {"user": "buyer"}, None, None, None)
    with pytest.warns(sf.SparkfeatWarning, match="Label 'leaves' is null in 40 of the rows"):
        job = starter_over_time("visits.csv", question)
    (line,) = [line for line in job.splitlines() if "kind: label" in line]
    assert line.endswith("it has nulls, so filter those rows out before the fit")


def test_the_test_rows_play_no_part(visits, tmp_path):
    first = init(SHOP)
    (tmp_path / "job.yaml").unlink()
    visits.loc[visits["at"] >= first["split"]["test_from"], "leaves"] ^= 1
    visits.to_csv("visits.csv", index=False)
    assert init(SHOP) == first


@pytest.mark.parametrize("form", ["zone", "seconds"])
def test_late_labels_are_kept_out_of_the_next_split(visits, form):
    data = payments()
    for name in ("at", "confirmed"):
        seconds = (data[name] - pd.Timestamp(0)) // pd.Timedelta("1s")
        data[name] = data[name].dt.tz_localize("Asia/Tokyo") if form == "zone" else seconds
    data.to_parquet("paid.parquet")
    job = init([*PAYMENTS, "known_at=confirmed", *(["--time-unit", "s"] if form == "seconds" else [])])
    assert job["split"]["known_at"] == "confirmed"
    assert "confirmed" not in json.dumps(job["features"])
    assert main(["fit", "job.yaml"]) == main(["prepare", "job.yaml"]) == 0


def test_dates_and_an_amount_as_the_label(visits):
    sales()["rows"].to_csv("sold.csv", index=False)
    table = ["--table", "sold.csv", "time=day", "known_at=day"]
    job = init(["sold.csv", "--label", "units", "--time", "day", "--key", "store", *table])
    assert job["split"] == {"column": "day", "validation_from": "2024-05-20", "test_from": "2024-06-19"}
    assert main(["fit", "job.yaml"]) == 0


def test_reading_options_reach_the_inference_and_the_job(visits, capsys):
    sold = sales()["rows"]
    sold.assign(day=pd.to_datetime(sold["day"]).dt.strftime("%Y.%j")).to_csv("sold.csv", index=False)
    rows = ["sold.csv", "--label", "units", "--time", "day", "--key", "store"]
    table = ["--table", "sold.csv", "time=day", "known_at=day"]
    assert main(["init", *rows, *table]) == 1
    assert "Reading options go in --read NAME=VALUE" in capsys.readouterr().err
    job = init([*rows, "--read", "date_format=%Y.%j", *table, "date_format=%Y.%j", "trim=false"])
    assert job["split"]["test_from"] == "2024-06-19"
    assert job["events"]["tables"]["sold"]["trim"] is False
    assert main(["fit", "job.yaml"]) == 0


def test_rows_of_one_time_get_no_split(visits):
    visits.assign(at=pd.Timestamp("2024-12-01")).to_csv("visits.csv", index=False)
    assert "split" not in init(SHOP)
    assert main(["fit", "job.yaml"]) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (PAYMENTS, "Give its --table a known_at"),
        ([*PAYMENTS, "when=at"], "--table takes options as NAME=VALUE, but got 'when=at'"),
        ([*PAYMENTS, "--table", "paid.parquet"], "Two tables are called 'paid'. Add name="),
        (PAYMENTS[:7], "Add one with --table"),
        ([*PAYMENTS[:3], *PAYMENTS[7:]], "Add --time COLUMN and --key COLUMN"),
        ([*SHOP[:5], "--key", "user", *SHOP[7:]], "give --key user=THAT_NAME"),
        ([*SHOP, "--key", "user=client"], "Write each as user=TABLE.COLUMN"),
        ([*SHOP, "--table", "nowhere.csv"], "The table 'nowhere': "),
    ],
)
def test_wrong_flags_are_refused(visits, capsys, arguments, message):
    payments().to_parquet("paid.parquet")
    assert main(["init", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_jobs_run_it_unchanged_with_the_same_fit_on_both_engines(folder):
    write_shop()
    output = folder / init(SHOP)["output"]
    assert main(["fit", "job.yaml"]) == 0
    local = sf.FittedFeatures.load(output / "features").fingerprint
    assert main(["fit", "job.yaml", "--engine", "spark"]) == 0
    assert sf.FittedFeatures.load(output / "features").fingerprint == local
    assert main(["prepare", "job.yaml"]) == main(["train", "job.yaml"]) == 0
    assert json.loads((output / "metrics.json").read_text())["test_auc"] > 0.72
