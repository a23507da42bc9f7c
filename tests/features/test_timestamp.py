import datetime
import math
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.features.timestamp import CALENDAR
from sparkfeat.spark import FeatureEncoder
from sparkfeat.torch import Loader
from tests.helpers import fit, joined, run_python

NEW_YORK = "America/New_York"
# On either side of both changes of New York's clocks, and the hour there.
HOURS = {"2013-03-10T06:59:59Z": 1, "2013-03-10T07:00:00Z": 3, "2013-11-03T05:30:00Z": 1, "2013-11-03T06:30:00Z": 1}


def parts_of(values, parts=("day", "hour"), zone=NEW_YORK):
    fitted = fit([sf.Timestamp("t", parts=parts, timezone=zone)], {"t": values})
    ids = fitted.encode({"t": values})["x_cat"]
    return list(zip(*(fitted.decode(f"t_{part}", ids[:, n]) for n, part in enumerate(parts)), strict=True))


@given(
    instants=st.lists(st.datetimes(datetime.datetime(2, 1, 1), datetime.datetime(9998, 1, 1)), min_size=1, max_size=5),
    zone=st.sampled_from(["UTC", NEW_YORK, "Asia/Kathmandu", "Australia/Lord_Howe", "Pacific/Apia"]),
    as_text=st.booleans(),
)
def test_calendar_parts_agree_with_zoneinfo(instants, zone, as_text):
    instants = [instant.replace(tzinfo=datetime.UTC) for instant in instants]
    local = [instant.astimezone(ZoneInfo(zone)) for instant in instants]
    expected = [
        (
            t.year,
            (t.month + 2) // 3,
            t.month,
            t.isocalendar().week,
            t.timetuple().tm_yday,
            t.day,
            t.weekday(),
            t.hour,
            t.minute,
        )
        for t in local
    ]
    assert parts_of([one.isoformat() for one in instants] if as_text else instants, [*CALENDAR], zone) == expected


def test_the_hour_follows_the_clocks_when_they_change():
    assert parts_of(list(HOURS), ["hour"]) == [(hour,) for hour in HOURS.values()]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (datetime.date(2013, 1, 2), (2, 0)),
        ("2013-01-02", (2, 0)),
        (datetime.datetime(2013, 1, 2, 3), (2, 3)),
        ("2013-01-02 03:00:00.123456789", (2, 3)),
        ("2013-01-02T03:00:00+01:00", (1, 21)),
        ("20130102T0300Z", (1, 22)),
    ],
)
def test_only_a_time_with_a_zone_is_shifted(value, expected):
    assert parts_of([value, None]) == [expected, (None, None)]


def test_cycles_are_sine_and_cosine_and_a_null_is_their_centre():
    data = {"t": ["2024-02-15T06:00", None]}  # A Thursday, in a month of 29 days.
    fitted = fit([sf.Timestamp("t", parts=["time_of_day", "time_of_week", "time_of_month", "time_of_year"])], data)
    shares = [0.25, 3.25 / 7, 14.25 / 29, 45.25 / 366]
    waves = [wave(2 * math.pi * share) for share in shares for wave in (math.sin, math.cos)]
    assert fitted.encode(data)["x_num"].tolist() == [pytest.approx(waves, abs=1e-6), [0] * 8]
    assert fitted.numeric_names[:2] == ["t_time_of_day_sin", "t_time_of_day_cos"]


@pytest.mark.parametrize("stored_as", ["INT96", "TIMESTAMP_MICROS"])
@pytest.mark.parametrize("session_zone", ["UTC", "Asia/Tokyo"])
def test_the_session_zone_and_the_stored_type_change_nothing(spark, tmp_path, session_zone, stored_as):
    texts = [*HOURS, "9999-06-01T12:00:00Z"]
    settings = {"spark.sql.session.timeZone": session_zone, "spark.sql.parquet.outputTimestampType": stored_as}
    before = {key: spark.conf.get(key) for key in settings}
    try:
        for key, value in settings.items():
            spark.conf.set(key, value)
        df = spark.createDataFrame([(text,) for text in texts], "iso string").coalesce(1)
        df = df.selectExpr(
            "iso", "timestamp(iso) t", f"convert_timezone('UTC', '{NEW_YORK}', to_timestamp_ntz(iso)) ntz"
        )
        model = FeatureEncoder([sf.Timestamp(c, parts=["hour"], timezone=NEW_YORK) for c in df.columns]).fit(df)
        in_spark = [row.x_cat for row in model.transform(df).select("encoded.x_cat").collect()]
        df.write.parquet(str(tmp_path / "raw"))
    finally:
        for key, value in before.items():
            spark.conf.set(key, value)
    expected = [[2 + hour] * 3 for hour in [*HOURS.values(), 8]]
    assert in_spark == joined(Loader(tmp_path / "raw", model.fitted))["x_cat"].tolist() == expected


def test_the_zone_of_the_machine_changes_nothing(tmp_path, monkeypatch):
    fit([sf.Timestamp("t", parts=["hour"], timezone=NEW_YORK)], {"t": [*HOURS, "2013-03-10 07:00"]}).save(tmp_path)
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    code = """
        import datetime, sys, sparkfeat
        times = ["2013-03-10T07:00:00Z", "2013-03-10 07:00", datetime.datetime(2013, 3, 10, 7)]
        print(sparkfeat.FittedFeatures.load(sys.argv[1]).encode({"t": times})["x_cat"].ravel() - 2)
    """
    assert run_python(code, tmp_path) == "[3 7 7]"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["2013-01-01", "01/02/2013"], "'t' holds '01/02/2013', which is not ISO 8601"),
        (["2013-02-30"], "'t' holds '2013-02-30'"),
        ([1_700_000_000], "'t' must hold one date.*int64"),
        (pa.array([1_700_000_000_000], pa.timestamp("s")), "'t' holds 55840.*milliseconds"),
    ],
)
def test_what_is_no_time_is_refused_in_the_fit(values, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        fit([sf.Timestamp("t", parts=["hour"])], {"t": values})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": ["hours"]}, "'t': parts must be one of .*'hours'"),
        ({"parts": []}, "'t': parts must be a list"),
        ({"timezone": "America/NewYork"}, "'t': timezone.*Did you mean 'America/New_York'"),
        ({"timezone": "localtime"}, "'t': timezone must be a zone"),
    ],
)
def test_an_unknown_part_or_zone_is_named(options, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        sf.Timestamp("t", **{"parts": ["hour"], **options})


NINE = datetime.datetime(2024, 7, 1, 9)
WITH_ZONE = [NINE.replace(tzinfo=ZoneInfo(NEW_YORK)), "2024-07-01T09:00:00-04:00"]
WITHOUT_ZONE = [NINE, "2024-07-01 09:00"]


@pytest.mark.parametrize("zoned", WITH_ZONE)
@pytest.mark.parametrize("zoneless", WITHOUT_ZONE)
@pytest.mark.parametrize("in_lists", [False, True])
def test_times_must_have_a_zone_just_if_the_fitted_ones_had(zoned, zoneless, in_lists):
    feature = sf.Timestamp("t", parts=["hour"], timezone=NEW_YORK)
    feature = sf.Sequence(feature) if in_lists else feature

    def table(*values):
        return {"t": [[value] if in_lists else value for value in values]}

    for own, other, alike, message in [
        (zoned, zoneless, WITH_ZONE, "'t' was fitted on times with a zone, but now holds times with none"),
        (zoneless, zoned, WITHOUT_ZONE, "'t' was fitted on times with no zone, but now holds times with one"),
    ]:
        fitted = sf.fit([feature], table(own))
        assert fitted.encode(table(*alike, None))["t" if in_lists else "x_cat"].tolist() == [[11], [11], [1]]
        for rows in (table(other), table(own, other)):
            with pytest.raises(sf.SparkfeatError, match=message):
                fitted.encode(rows)
        with pytest.raises(sf.SparkfeatError, match=message):
            sf.compare(fitted, table(other))
        with pytest.raises(sf.SparkfeatError, match=message):
            list(Loader(table(other), fitted))


def test_a_time_as_a_key_keeps_its_zone_too():
    fitted = sf.fit([sf.Categorical("t")], {"t": WITH_ZONE[:1]})
    with pytest.raises(sf.SparkfeatError, match="'t' was fitted on times with a zone"):
        fitted.encode({"t": [NINE]})


def test_sparks_own_files_are_in_utc_though_pyarrow_gives_them_no_zone(spark, tmp_path):
    spark.sql("SELECT TIMESTAMP '2024-07-01 13:00:00Z' AS t").write.parquet(str(tmp_path / "raw"))
    fitted = sf.fit([sf.Timestamp("t", parts=["hour"], timezone=NEW_YORK)], tmp_path / "raw")
    assert fitted.encode(pq.read_table(tmp_path / "raw"))["x_cat"].tolist() == [[11]]
