"""`${name}` in a configuration, and `--set`."""

import datetime
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.spark.sql import query
from sparkfeat.workflow.cli import main
from sparkfeat.workflow.config import load_config
from sparkfeat.workflow.config_values import Values
from tests.workflow.jobs.test_events import ENGINES, HOUR, LIKED, engine, hours_of_splits, write_job, write_tables

__all__ = ["engine"]

TEXT = "data: {train: a}\nfeatures: [{kind: numeric, column: n}]\noutput: b\n"
AWKWARD = [
    "it's",
    "a\\",
    "\\'",
    'say "hi"',
    "' OR '1'='1",
    "${env:HOME}",
    "$",
    "{}",
    "a\nb",
    "-- x",
    "\\u0027",
    "%_\\%",
    "é😀",
]


def load(folder, more, **values):
    (folder / "job.yaml").write_text(TEXT + more)
    return load_config(folder / "job.yaml", values)


@pytest.mark.parametrize(
    ("written", "day", "expected"),
    [
        ("${day}", "2024-03-01", "2024-03-01"),
        ("${day-1d}", "2024-03-01", "2024-02-29"),
        ("${day + 1w}", "2024-12-31", "2025-01-07"),
        ("${day-7d}", "20260101", "20251225"),
        ("d=${day-1d:%Y%m%d}/${day:%Y, %m}", "2026-01-01", "d=20251231/2026, 01"),
        ("${day:%Y-%m-%d}", "20260101", "2026-01-01"),
        ("${day-1d+6h}", "2026-01-01", "2025-12-31T06:00:00"),
        ("${day-1d}", "2026-01-01T00:00+02:00", "2025-12-31T00:00:00+02:00"),
        ("$${day} $5 ${day}", "${day}", "${day} $5 ${day}"),
    ],
)
def test_a_day_is_moved_and_formatted(tmp_path, written, day, expected):
    more = f"mlflow: {{experiment: {written}, log_model: false}}  # A comment may have ${{anything}}."
    assert load(tmp_path, more, day=day).mlflow.experiment == expected


def test_a_lone_placeholder_is_a_number_unless_it_is_quoted_or_text_is_needed(tmp_path):
    more = "train: {epochs: ${n}, sparse: ${yes}}\nwarm_start: ${old}\ninput: {a: '${n}', b: ${n}, c: ${none}}"
    config = load(tmp_path, more, n="3", yes="true", old="1.10", none="null")
    assert (config.train_options, config.warm_start.name) == ({"epochs": 3, "sparse": True}, "1.10")
    assert config.input == {"a": "3", "b": 3, "c": "null"}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text("ab:{}[],'\"\\\n#$&*!- ", min_size=1))
def test_no_value_changes_the_structure(tmp_path_factory, value):
    more = "input: {a: ${v}, b: 'x${v}', c: [\"${v}\"], d: {where: {sql: ${v}}}}"
    found = load(tmp_path_factory.getbasetemp(), more, v=value).input
    assert found == {"a": value, "b": f"x{value}", "c": [value], "d": {"where": {"sql": value}}}


@pytest.mark.parametrize(
    ("more", "values", "message"),
    [
        ("\nwarm_start: ${day}", {}, ", line 5: ${day} has no value in --set. Add --set day=VALUE."),
        ("warm_start: ${day}", {"dya": "1"}, ", line 4: ${day} has no value in --set, which gives only dya."),
        ("warm_start: ${day}", {"day": "1", "days": "2"}, ": --set gives 'days', but the file has no ${days}. Did"),
        ("# ${day}", {"day": "1"}, ": --set gives 'day', but the file has no ${day}. Leave it out."),
        ("warm_start: ${day-1d}", {"day": "monday"}, ", line 4: ${day-1d} needs a date or a time"),
        ("warm_start: ${day-1D}", {"day": "2026-01-01"}, ", line 4: The offset in ${day-1D} must be a whole number"),
        ("warm_start: ${day-9999w}", {"day": "0002-01-01"}, ", line 4: ${day-9999w} is outside the years"),
        ("warm_start: ${day", {"day": "1"}, ", line 4: ${ is not like ${day}"),
        ("warm_start: ${env:HOME}", {}, ", line 4: ${env:HOME} is not like ${day}"),
        ("${key}: 1", {"key": "engine"}, ", line 4: The key ${key} has a placeholder"),
        ("input: {sql: SELECT a_${v}}", {"v": "1, 2"}, ", line 4: In sql, ${v} is part of a name"),
        ("input: {sql: SELECT '\\${v}'}", {"v": "n"}, ", line 4: In sql, ${v} follows a backslash"),
        ("input: {sql: SELECT r'${v}'}", {"v": "'"}, ", line 4: ${v} stands in a comment, a raw string or"),
        ("input: {sql: SELECT 1 /* ${v} */}", {"v": "*/"}, ", line 4: ${v} stands in a comment"),
        ("input: {query: SELECT '${v}'}", {"v": "'"}, ", line 4: ${v} stands in query"),
    ],
)
def test_an_error_gives_the_file_and_the_line(tmp_path, more, values, message):
    with pytest.raises(sf.SparkfeatError, match=re.escape(f"job.yaml{message}")):
        load(tmp_path, more, **values)


@pytest.mark.parametrize("settings", [["day"], ["day="], ["=1"], ["day=1", "day=2"]])
def test_a_setting_needs_one_name_and_one_value(job, capsys, settings):
    assert main(["fit", job.write(), *(f"--set={setting}" for setting in settings)]) == 1
    assert capsys.readouterr().err.startswith("Error: --set")


def test_a_value_stays_a_value_in_sql(spark):
    values = {f"v{n}": value for n, value in enumerate(AWKWARD)}
    columns = ", ".join(f"array(${{{name}}}, '${{{name}}}', \"${{{name}}}\", 'a\\'${{{name}}}z')" for name in values)
    sql = f"SELECT /* a /* b */ it's */ {columns}, -- it's ${{day}}\n"
    sql += "1-${n}, ${code}, DATE ${day-1d}, '$${env:HOME}', id_${day:%Y} FROM input WHERE ${day} = '2026-01-01'"
    filled = Values(values | {"n": "-5", "code": "007", "day": "2026-01-01"}).fill(sql, "sql")
    [row] = query(spark, spark.range(1).toDF("id_2026"), filled).collect()
    expected = [[value, value, value, f"a'{value}z"] for value in AWKWARD]
    assert list(row) == [*expected, 6, "007", datetime.date(2025, 12, 31), "${env:HOME}", 0]


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_a_window_slides_with_the_day_and_sees_no_later_row_or_label(tmp_path, capsys, engine):
    write_tables(tmp_path)
    split = {"column": "at", "known_at": "rated", "train_from": "${day-2d}", "validation_from": "${day-1d}"}
    split |= {"test_from": "${day-12h}", "until": "${day}"}
    job = write_job(tmp_path, None, split=split, features=[HOUR, LIKED], engine=engine)
    assert main(["prepare", job, "--set", "day=2024-07-04"]) == 1
    assert f"Run `sparkfeat fit {job} --set day=2024-07-04` first" in capsys.readouterr().err
    assert [main([step, job, "--set", "day=2024-07-04"]) for step in ("fit", "prepare")] == [0, 0]
    # A label is known five hours after its row.
    assert hours_of_splits(tmp_path) == [list(range(24, 43)), list(range(48, 55)), list(range(60, 67))]
