import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import sparkfeat as sf
from sparkfeat.fitted.reading import StoredReading
from sparkfeat.spark import FeatureEncoder, read_input, schema
from sparkfeat.workflow.cli import main
from tests.helpers import fit
from tests.spark.test_read import rows, save

FEATURES = [sf.Categorical("code"), sf.Numeric("price"), sf.Timestamp("day", parts=["day"])]


def fitted_on(spark, path, features=FEATURES, **options):
    return FeatureEncoder(features).fit(read_input(spark, path, features, **options)).fitted


def stored(settled=None, **options):
    """Features with this reading."""
    fitted = fit(FEATURES, {"code": ["a", "b"], "price": [1.0, 2.0], "day": ["2024-01-01"] * 2})
    fitted.reading = {"format": "csv", "options": options, "columns": settled or {}}
    return fitted


def test_a_fit_stores_what_the_files_showed_and_the_options(spark, tmp_path):
    path = save(tmp_path, "code;price;day;n\n5;1,5;31/01/2024;1\n?;2;01/02/2024;2\n")
    fitted_on(spark, path, [*FEATURES, sf.Numeric("n")], null_values=["?"], bad_rows="skip").save(tmp_path / "fit")
    fitted = sf.FittedFeatures.load(tmp_path / "fit")
    assert fitted.reading == {
        "format": "csv",
        "options": {"null_values": ["?"]},
        "columns": {"code": {"spelling": "5", "trim": True}, "price": {"decimal": ","}, "day": {"day_first": True}},
    }
    later = save(tmp_path, "code;price;day;n\n?;1,234;01/02/2024;3\n")
    assert rows(read_input(spark, later, fitted)) == [(None, 1.234, "2024-02-01", 3)]
    df = read_input(spark, later, fitted, null_values=[], decimal=".", day_first=False)
    assert rows(df) == [("?", 1234, "2024-01-02", 3)]


def test_typed_input_has_no_reading(spark):
    assert FeatureEncoder([sf.Numeric("id")]).fit(spark.range(3)).fitted.reading == {}


def test_a_column_that_only_the_query_reads_is_typed_and_read_as_in_the_fit(spark, tmp_path):
    features, sql = [sf.Numeric("double")], "SELECT 2 * net AS double FROM input"
    path = save(tmp_path, "net;tax\n1,5;1\n2;1\n")
    fitted = fitted_on(spark, path, features, sql=sql, types={"net": "number", "tax": "number"})
    assert rows(read_input(spark, save(tmp_path, "net;x\n1,234;a\n"), fitted, sql=sql)) == [(2.468,)]


def test_points_between_thousands_in_parquet_reach_the_encoder_as_written(spark, tmp_path):
    fitted = sf.fit([sf.Numeric("price", scale="none")], {"price": ["1.234,5", "2"]})
    pq.write_table(pa.table({"price": ["25.000"]}), tmp_path / "a.parquet")
    assert fitted.encode(read_input(spark, tmp_path / "a.parquet", fitted).toPandas())["x_num"].item() == 25_000


def test_a_column_that_the_query_cleaned_is_a_number_without_the_query(spark, tmp_path):
    path = save(tmp_path, "code,price,day\na,1.5,\n")
    assert rows(read_input(spark, path, stored(types={"price": "text"})), "price") == [(1.5,)]


COMMA, DAY_FIRST = {"price": {"decimal": ","}}, {"day": {"day_first": True}}
SHORT_YEAR = {"day": {"date_format": "%d/%m/%y"}}


@pytest.mark.parametrize(
    ("columns", "options", "lines", "expected"),
    [
        (COMMA | DAY_FIRST, {}, "a;2.5;1/31/2024", ("a", 2.5, "2024-01-31")),
        ({}, {}, "a;1,234;\nb;0,5;", ("a", 1.234, None)),
        (SHORT_YEAR, SHORT_YEAR["day"], "a;1;01/02/24", ("a", 1, "2024-02-01")),
        (SHORT_YEAR, SHORT_YEAR["day"], "a;1;2024-01-02", ("a", 1, "2024-01-02")),
        ({"day": {"day_first": False}}, {"day_first": False}, "a;1;01.02.2024", ("a", 1, "2024-01-02")),
        ({}, {"trim": False, "quote": ""}, ' "a";1;', (' "a"', 1, None)),
        ({}, {"sep": ":", "columns": ["day", "price", "code"]}, "é;1;", ("é", 1, None)),
    ],
    ids=["other formats", "own values", "date_format", "ISO", "dates with points", "trim and quote", "own layout"],
)
def test_a_later_file_is_read(spark, columns, options, lines, expected, tmp_path):
    path = save(tmp_path, f"code;price;day\n{lines}\n")
    assert rows(read_input(spark, path, stored(columns, **options)))[0] == expected


@pytest.mark.parametrize(
    ("columns", "lines", "message"),
    [
        ({}, "a;1,234;;0,5", "'price' holds '1,234'.*neither the fit.*Set decimal='.' or decimal=','"),
        (
            COMMA,
            "a;1,234;;1\nb;0.5;;1",
            "'price' holds '1,234'.*with decimal=',', but its other values show decimal='.'",
        ),
        (COMMA, "a;1,234;;0.5", "'price' holds '1,234'.*with decimal=',', but column 'tax' shows decimal='.'"),
        (DAY_FIRST, "a;1;1/2/2024;1\nb;1;1/31/2024;1", "'day' holds '1/2/2024'.*day_first=True.*day_first=False"),
    ],
)
def test_a_value_is_never_read_otherwise_than_in_the_fit(spark, columns, lines, message, tmp_path):
    path = save(tmp_path, f"code;price;day;tax\n{lines}\n")
    with pytest.raises(sf.SparkfeatError, match=message):
        read_input(spark, path, stored(columns), types={"tax": "number"})


def test_columns_that_differed_in_the_fit_may_differ_again(spark, tmp_path):
    fitted = stored(COMMA | {"tax": {"decimal": "."}}, types={"tax": "number"})
    path = save(tmp_path, "code;price;day;tax\na;1,234;;0.5\n")
    assert rows(read_input(spark, path, fitted)) == [("a", 1.234, None, 0.5)]


def test_a_json_number_is_not_taken_for_the_thousands_of_a_csv_fit(spark, tmp_path):
    lines = [json.dumps({"code": "a", "price": price, "day": None}) for price in (1.234, "NA")]
    with pytest.raises(sf.SparkfeatError, match="JSON writes numbers with decimal='.'"):
        read_input(spark, save(tmp_path, "\n".join(lines), "t.json"), stored(COMMA))


def test_features_with_no_reading_go_by_the_file_alone(spark, tmp_path):
    fitted = stored()
    fitted.reading = {}
    path = save(tmp_path, "code;price;day;tax\n5;1,234;;0,5\n5.0;1;;1\n")
    df = read_input(spark, path, fitted, types={"tax": "number"})
    assert rows(df, "code", "price") == [("5", 1.234), ("5.0", 1)]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "utf-16"])
def test_a_file_with_no_header_takes_the_layout_of_the_fit(spark, encoding, tmp_path):
    fitted = stored(sep=":", encoding="cp1252", columns=["price", "code", "day"])
    path = save(tmp_path, "1:é:\n2:b:\n".encode(encoding))
    assert rows(read_input(spark, path, fitted), "price", "code") == [(1, "é"), (2, "b")]


def test_the_marks_of_a_wide_table_grow_with_its_width_and_no_faster(spark, monkeypatch):
    monkeypatch.setattr(schema, "_SHARED_BYTES", 1000)
    names = [f"n.{number}" for number in range(200)]
    reading = StoredReading("csv", {"columns": names, "trim": False}, {name: {"decimal": ","} for name in names})
    df = schema.with_reading(spark.range(1).selectExpr(*(f"id AS `{name}`" for name in names)), names, reading)
    assert len(df.schema.json()) < 300 * len(names)
    assert schema.reading_of(df, names) == reading.to_json()
    assert schema.reading_of(df, ["n.7"])["options"] == {"trim": False}


@pytest.mark.slow
def test_the_jobs_read_new_data_as_the_training_data_was_read(spark, tmp_path, capsys):
    train = save(tmp_path, "".join(f"{n % 7},5;{n % 2}\n" for n in range(40)))
    document = {
        "data": {"train": {"path": str(train), "columns": ["price", "sold"]}},
        "output": str(tmp_path / "run"),
        "features": [{"kind": "numeric", "column": "price"}, {"kind": "label", "column": "sold", "task": "binary"}],
        "train": {"epochs": 1, "hidden": [4], "device": "cpu"},
    }
    job = str(save(tmp_path, yaml.safe_dump(document), "job.yaml"))
    assert [main([step, job]) for step in ("fit", "prepare", "train")] == [0, 0, 0]
    assert main(["predict", job, "--data", str(save(tmp_path, "1,234;0\n2.000;1\n", "new.csv"))]) == 0
    assert sorted(pq.read_table(tmp_path / "run" / "predictions")["price"].to_pylist()) == [1.234, 2000]

    assert main(["report", job, "--data", str(save(tmp_path, 'price\n"1,234"\n0.5\n', "new.csv"))]) == 1
    assert "The fit read the column with decimal=','" in capsys.readouterr().err
