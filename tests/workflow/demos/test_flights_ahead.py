"""The real flights, predicted two hours before they are scheduled to leave."""

import json

import pandas as pd
import pytest

from sparkfeat.workflow.cli import main
from sparkfeat.workflow.config import load_config

pytestmark = pytest.mark.slow

CUT = pd.Timestamp("2013-01-10 20:00Z")
HOURS_AHEAD = pd.Timedelta(hours=2)


@pytest.fixture(scope="module")
def demo(spark, tmp_path_factory):
    output = tmp_path_factory.mktemp("ahead")
    assert main(["demo-ahead", "--output", str(output)]) == 0
    return output


def test_it_reaches_its_auc(demo):
    metrics = json.loads((demo / "metrics.json").read_text())
    assert sum(metrics[f"{split}_rows"] for split in ("train", "validation", "test")) == 336_776 - 8_255
    assert metrics["test_auc"] >= 0.775


def read(demo, name):
    """With times in UTC, however the session wrote them."""
    table = pd.read_parquet(demo / "data" / name)
    times = table.columns.intersection(["scheduled", "departed", "time_hour", "ended"])
    return table.assign(**{column: pd.to_datetime(table[column], utc=True) for column in times})


def test_no_flight_has_left_by_the_time_of_its_prediction(demo):
    departures = read(demo, "departures")
    assert (departures["departed"] > departures["scheduled"] - HOURS_AHEAD).all()


def test_altering_what_became_known_later_changes_no_earlier_row(demo):
    events = load_config(demo / "flights.yaml").events
    rows = read(demo, "test")
    rows = rows[rows["scheduled"] < CUT + pd.Timedelta(days=1)]
    tables = {name: read(demo, name) for name in ("departures", "weather", "planes")}
    before = events.join(rows, tables)

    departures, weather = tables["departures"], tables["weather"]
    is_later = departures["departed"] >= CUT
    departures.loc[is_later, ["delay", "late", "distance"]] = [500, 1, 1]
    departures.loc[is_later, "departed"] += pd.Timedelta(minutes=7)
    weather.loc[weather["time_hour"] + pd.Timedelta(hours=1) > CUT, "temp"] = 200
    after = events.join(rows, tables | {"departures": departures[~is_later | (departures["flight"] % 3 > 0)]})

    is_earlier = rows["scheduled"] - HOURS_AHEAD <= CUT
    assert is_earlier.sum() > 1000
    pd.testing.assert_frame_equal(before[is_earlier], after[is_earlier], check_exact=True)
    for column in ("delay_by_origin_mean_3h", "weather_temp"):
        assert (before[column] != after[column])[~is_earlier].mean() > 0.6
