import datetime
import gzip
import json

import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.sources.files import TextSource
from sparkfeat.spark import FeatureEncoder, read_input, write_tfrecord
from sparkfeat.storage.paths import locate
from tests.helpers import fit, slow_but_first, write_parquet

FEATURES = [
    sf.Categorical("code"),
    sf.Numeric("price"),
    sf.Timestamp("day", parts=["day"]),
    sf.Categorical("note"),
    sf.Label("sold", task="binary"),
]
CLEAN = 'code,price,day,sold,note\n007,1234.5,2024-01-31,1,"a, ""b""\nc"\nNA,,2024-02-01,0,café €\n7,-0.25,,1,\n'
ROWS = [
    ("007", 1234.5, "2024-01-31", "1", 'a, "b"\nc'),
    ("7", -0.25, None, "1", None),
    ("NA", None, "2024-02-01", "0", "café €"),
]
HEADER = "code,price,day,sold,note\n"


def separated(sep, content=CLEAN):
    return content.replace("a, ", "a\0").replace(",", sep).replace("\0", ", ")


def each_line(change, content=CLEAN):
    return "".join(change(line) + "\n" for line in content.replace("\nc", "\0").splitlines()).replace("\0", "\nc")


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": separated(";").replace("1234.5", "1.234,5").replace("0.25", "0,25"),
    "tabs": separated("\t"),
    "pipes and Excel's line": "sep=|\n" + separated("|"),
    "BOM and CRLF": "\ufeff" + each_line(lambda line: line + "\r"),
    "CRLF in quotes too, and nothing trimmed": (CLEAN.replace("\n", "\r\n"), {"trim": False}),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 1),
    "CR": each_line(lambda line: line + "\r").replace("\r\n", "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-16, big-endian, no last line break": ("\ufeff" + CLEAN.rstrip("\n")).encode("utf-16-be"),
    "UTF-16, gzip": gzip.compress(CLEAN.encode("utf-16")),
    "UTF-16 with no mark": (CLEAN.encode("utf-16-le"), {"encoding": "utf-16-le"}),
    "a mark and another encoding": ("\ufeff" + CLEAN, {"encoding": "cp1252"}),
    "Windows": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": "Sales, by day\n\nIn euros,,,,\n,,,,\n" + CLEAN,
    "no header": ("\ufeff" + CLEAN.removeprefix(HEADER), {"columns": HEADER.strip().split(",")}),
    "blank rows": "\n" + each_line(lambda line: line + "\n\n  \n,,,,"),
    "trailing separator": each_line(lambda line: line + ","),
    "trailing separator in rows only": HEADER + each_line(lambda line: line + ",", CLEAN.removeprefix(HEADER)),
    "spaces": each_line(lambda line: f" {line} ", separated(" , ")),
    "header case": CLEAN.replace(HEADER, HEADER.upper()),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "day first": CLEAN.replace("2024-01-31", "31/01/2024").replace("2024-02-01", "1/2/2024"),
    "month first": CLEAN.replace("2024-01-31", "1/31/2024").replace("2024-02-01", "2/1/2024"),
    "missing numbers": CLEAN.replace("NA,,", "NA,?,").replace("-0.25,,", "-0.25,NA,"),
    "as Spark writes it": CLEAN.replace('""b""', r"\"b\""),
    "no last line break": CLEAN.rstrip("\n"),
}


def save(folder, content, name="t [1].csv"):
    content = content.encode() if isinstance(content, str) else content
    path = folder / (name + ".gz" * content.startswith(b"\x1f\x8b"))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def rows(df, *columns):
    return sorted(map(tuple, (df.select(*columns) if columns else df).collect()), key=lambda row: str(row[0]))


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_without_spark_however_it_was_saved(way, tmp_path):
    content, options = SAVED[way] if isinstance(SAVED[way], tuple) else (SAVED[way], {})
    files = TextSource(locate(save(tmp_path, content)), "csv", FEATURES, None, options)
    (batches,) = files.parts(files.columns, 1)
    found = sorted(tuple(row.values()) for row in pa.Table.from_batches(batches).to_pylist())
    assert (files.columns, found) == (HEADER.strip().split(","), ROWS)


@pytest.mark.parametrize("way", slow_but_first(SAVED))
def test_a_table_reads_the_same_however_it_was_saved(spark, way, tmp_path):
    content, options = SAVED[way] if isinstance(SAVED[way], tuple) else (SAVED[way], {})
    df = read_input(spark, save(tmp_path, content), FEATURES, **options)
    assert (df.columns, rows(df)) == (HEADER.strip().split(","), ROWS)


@pytest.mark.parametrize("way", ["clean", "title", "BOM and CRLF", "blank rows"])
@pytest.mark.parametrize("has_line_break", [True, False])
@pytest.mark.slow
def test_a_file_that_is_large_enough_to_split(spark, way, has_line_break, tmp_path):
    change = (lambda one: one) if has_line_break else (lambda one: one and one.replace('"\nc', '" c'))
    spark.conf.set("spark.sql.files.maxPartitionBytes", "40")
    try:
        df = read_input(spark, save(tmp_path, change(SAVED[way])), FEATURES)
        assert rows(df) == [(*row[:4], change(row[4])) for row in ROWS]
    finally:
        spark.conf.unset("spark.sql.files.maxPartitionBytes")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "9,1,,1\n", "t .1..csv has a row that does not have the 5 values.*'9,1,,1'.*bad_rows"),
        (CLEAN + "9,1,5,,1,\n", "does not have the 5 values.*'9,1,5,,1,'"),
        (SAVED["trailing separator"] + "9,1,,1,a,b\n", "does not have the 5 values.*'9,1,,1,a,b'"),
        (CLEAN + "9,five,,1,a\n", "csv: column 'price' holds 'five', which is no number.*null_values"),
        (CLEAN + "9,$5,,1,a\n", r"csv: column 'price' holds '\$5', but is a column of plain numbers"),
        (CLEAN + "9,1,31/31/2024,1,a\n", "column 'day' holds '31/31/2024', which is no time.*date_format"),
        ("9,1,,1,a\n" + CLEAN, "values above its header"),
        (CLEAN + CLEAN, "repeats its header"),
        (CLEAN + '9,1,,1,"open\n8,1,,1,a\n', "a quote that never closes"),
        (CLEAN + '9,1,,1,"a"b"\n', "stray quote"),
        (HEADER + "9,1,01/02/2024,1,a\n", "'01/02/2024', which can be read in two ways.*day_first=True"),
        (HEADER + '9,"1,234",,1,a\n', "'1,234', which can be read in two ways.*decimal='.'"),
        (separated(";", HEADER + "9,1.234,,1,a\n"), "'1.234', which can be read in two ways"),
        (CLEAN.encode("cp1252"), "not in the encoding utf-8.*cp1252"),
        ((HEADER + "9,1,,1,a\n" * 40_000 + "9,1,,1,é\n").encode("cp1252"), "not in the encoding utf-8"),
        (CLEAN.encode("utf-16-le"), "encoding='utf-16-le'"),
        (CLEAN.encode("utf-32"), "has zero bytes"),
        (CLEAN + "9,1,,1,a\0\n", "has zero bytes.*remove them"),
        ((HEADER + "9,1,,1,a\n" * 20_000).encode("utf-16")[:-3], "not in the encoding utf-16-le"),
        ((HEADER + "9,1,,1,a\n" * 40_000 + "9,1,,1,é").encode()[:-1], "not in the encoding utf-8"),
        (CLEAN.removeprefix(HEADER), "no header, give columns="),
        (CLEAN.replace("price", "prize"), "'price' is not in .*Did you mean 'prize'"),
        ("\n", "is empty"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_what_is_wrong_or_ambiguous_is_named(spark, content, message, tmp_path):
    with pytest.raises(sf.SparkfeatError, match=message):
        read_input(spark, save(tmp_path, content), FEATURES)


def test_bad_rows_can_be_skipped_and_are_counted(spark, tmp_path):
    path = save(tmp_path, CLEAN + "9,1,,1\n9,1,,1,a,b\n9,x,y,1,a\n" + HEADER)
    with pytest.warns(sf.SparkfeatWarning, match="Skipped 4 bad rows"):
        df = read_input(spark, path, FEATURES, bad_rows="skip")
    assert (df.count(), rows(df, "code"), rows(df)) == (3, [("007",), ("7",), ("NA",)], ROWS)


def test_a_quote_that_never_closes_is_not_skipped_as_one_row(spark, tmp_path):
    with pytest.raises(sf.SparkfeatError, match="never closes"):
        read_input(spark, save(tmp_path, CLEAN + '"9,1,,1,a\n8,1,,1,a\n'), FEATURES, bad_rows="skip")


def test_files_with_other_titles_settle_each_other_s_dates(spark, tmp_path):
    for day in ("01", "31"):
        save(tmp_path, f"Sales\nOn day {day}\n{HEADER}{day},1,{day}/03/2024,1,a\n", f"{day}.csv")
    assert rows(read_input(spark, tmp_path, FEATURES), "day") == [("2024-03-01",), ("2024-03-31",)]


def test_text_is_spelled_as_the_numbers_and_booleans_of_a_fit(spark, tmp_path):
    fitted = fit([sf.Categorical("n"), sf.Categorical("b")], {"n": [0, -5], "b": [True, False]})
    df = read_input(spark, save(tmp_path, "n,b\n0.0,True\n-05,FALSE\n1.5,\n"), fitted)
    assert rows(df) == [("-5", "false"), ("0", "true"), ("1.5", None)]


def test_no_file_in_the_folder_is_lost(spark, tmp_path):
    for name in ("a.parquet", "2024/b.parquet"):
        write_parquet(tmp_path / name, {"code": [name]})
    assert read_input(spark, tmp_path, FEATURES[:1]).count() == 2
    write_parquet(tmp_path / "shop=1" / "c.parquet", {"code": ["c"]})
    for path, message in [(tmp_path, "not partitioned alike"), (save(tmp_path, CLEAN, "_t.csv"), "passes over")]:
        with pytest.raises(sf.SparkfeatError, match=message):
            read_input(spark, path, FEATURES[:1])


def test_options_settle_what_is_ambiguous(spark, tmp_path):
    path = save(tmp_path, HEADER + 'NA,"1,234",01/02/2024,1, a\n')
    df = read_input(spark, path, FEATURES, decimal=",", day_first=True, null_values=["NA"], trim=False)
    assert rows(df) == [(None, 1.234, "2024-02-01", "1", " a")]
    with pytest.raises(sf.SparkfeatError, match="no option 'delimiter'.*Use sep"):
        read_input(spark, path, FEATURES, delimiter=";")


def test_files_of_one_folder_may_differ_and_partitions_stay_text(spark, tmp_path):
    save(tmp_path / "shop=01", CLEAN)
    save(tmp_path / "shop=01", "", "empty.csv")
    save(tmp_path / "shop=02", "Note;Sold;Day;Price;Code\nx;0;;0,5;8\n")
    df = read_input(spark, tmp_path, [*FEATURES, sf.Categorical("shop")])
    assert rows(df, "code", "price", "shop") == [
        ("007", 1234.5, "01"),
        ("7", -0.25, "01"),
        ("8", 0.5, "02"),
        ("NA", None, "01"),
    ]


def test_the_sql_step_sees_typed_columns_and_can_make_the_features(spark, tmp_path):
    path = save(tmp_path, "code;late by\n007;15,5\n{x};NA\n8;3\n")
    sql = "WITH known AS (SELECT * FROM input WHERE code != '{x}') SELECT code, `late by` > 15 AS late FROM known;"
    features = [sf.Categorical("code"), sf.Label("late", task="binary")]
    df = read_input(spark, path, features, sql=sql, types={"late by": "number"})
    assert rows(df) == [("007", True), ("8", False)]
    with pytest.raises(sf.SparkfeatError, match="'late by', which is read as text.*would lose '15,5'"):
        read_input(spark, path, features, sql=sql)


def test_json_lines_and_a_json_array(spark, tmp_path):
    records = [
        {"code": "007", "Price": "NA", "day": "31 Jan 2024", "note": 1, "tags": [1]},
        {"code": "NA", "Price": 1.234, "day": None, "note": 2, "tags": [], "other": "}{"},
    ]
    lines = "\ufeff" + "\r\n\n".join(map(json.dumps, records))
    for content in (lines, lines.encode("utf-16-le"), json.dumps(records, indent=1)):
        df = read_input(spark, save(tmp_path, content, "t.json"), FEATURES)
        assert rows(df, "code", "price", "day", "note", "tags") == [
            ("007", None, "2024-01-31", 1, [1]),
            ("NA", 1.234, None, 2, []),
        ]
    line = json.dumps(records[0])
    for content, message in [
        (f"{line}\n{line[:-3]}", "does not parse as JSON"),
        (line * 2, "several objects"),
        ("", "no JSON"),
        (f"[{line}]\n" * 2, "one JSON array"),
    ]:
        with pytest.raises(sf.SparkfeatError, match=f"t.json.*{message}"):
            read_input(spark, save(tmp_path, content, "t.json"), FEATURES)


@pytest.mark.slow
def test_typed_formats_and_tables_give_the_same_features_as_csv(spark, tmp_path):
    day = lambda one: one and datetime.date.fromisoformat(one)  # noqa: E731
    typed = [(code, price, day(iso), int(sold), note) for code, price, iso, sold, note in ROWS]
    df = spark.createDataFrame(typed, "code string, price double, day date, sold int, note string")
    df.write.parquet(str(tmp_path / "parquet"))
    df.write.orc(str(tmp_path / "orc"))
    df.write.saveAsTable("inputs_sales")
    write_tfrecord(df, tmp_path / "records")
    expected = FeatureEncoder(FEATURES).fit(read_input(spark, save(tmp_path, CLEAN), FEATURES)).fitted.fingerprint
    for path in [*(tmp_path / name for name in ("parquet", "orc", "records", "parquet/*.parquet")), "inputs_sales"]:
        assert FeatureEncoder(FEATURES).fit(read_input(spark, path, FEATURES)).fitted.fingerprint == expected


def test_parquet_partitions_lose_no_zeros(spark, tmp_path):
    write_parquet(tmp_path / "code=007" / "n=01" / "month=12" / "a.parquet", {"x": [1]})
    assert rows(read_input(spark, tmp_path, [sf.Categorical("code"), sf.Numeric("n")])) == [(1, "007", 1, 12)]


def test_a_delta_folder_is_never_read_as_plain_parquet(spark, tmp_path):
    write_parquet(tmp_path / "a.parquet", {"code": ["a"]})
    (tmp_path / "_delta_log").mkdir()
    for options, message in [
        ({}, "is a Delta table that cannot be read directly"),
        ({"format": "parquet"}, "is a Delta"),
    ]:
        with pytest.raises(sf.SparkfeatError, match=message):
            read_input(spark, tmp_path, FEATURES[:1], **options)
