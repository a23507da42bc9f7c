"""CSV and JSON as pandas, spreadsheets and public data sets write them."""

import gzip
import json
import math

import deltalake
import numpy as np
import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.spark import FeatureEncoder, read_input
from sparkfeat.tfrecord import write_table
from tests.helpers import fit, write_parquet
from tests.spark.test_read import rows, save

SALES = [sf.Categorical("shop"), sf.Numeric("amount")]
TABLE = "shop,note,amount\na,x,1\nb,,2\n"
NAN, INFINITY = math.nan, math.inf


def test_keys_are_read_in_one_spelling_across_the_files(spark, tmp_path):
    save(
        tmp_path, "row,id,flag,code,version,all_point,unused\n1,5,True,007,1.10,5.0,5\n2,-6,False,7,1,6.0,5\n", "a.csv"
    )
    save(tmp_path, "row;id;flag;code;version;all_point;unused\n3;5.0;TRUE;7.0;1.0;5.0;5.0\n4;;;;;;\n", "b.csv")
    features = [*map(sf.Categorical, ["id", "code", "version", "all_point"]), sf.Label("flag", task="binary")]
    assert rows(read_input(spark, tmp_path, features)) == [
        ("1", "5", "True", "007", "1.10", "5.0", "5"),
        ("2", "-6", "False", "7", "1", "6.0", "5"),
        ("3", "5", "True", "7.0", "1.0", "5.0", "5.0"),
        ("4", *[None] * 6),
    ]


def test_later_keys_get_the_spelling_of_the_fit_unless_they_are_declared_text(spark, tmp_path):
    features = [sf.Cross(["a", "b"], buckets=100)]
    fitted = FeatureEncoder(features).fit(read_input(spark, save(tmp_path, "a,b\n5.0,5\n6.0,x\n"), features)).fitted
    later = save(tmp_path, "a,b\n5,5\n6.0,5.0\n")
    assert rows(read_input(spark, later, fitted)) == [("5.0", "5"), ("6.0", "5.0")]
    assert rows(read_input(spark, later, features, types={"a": "text"})) == [("5", "5"), ("6.0", "5")]


COLUMNS = {  # The two values in the file, and as they are read with no features.
    "id": (["-5", "123456789012345678"], [-5, 123456789012345678]),
    "a.b": (["1", ""], [1, None]),
    "price": (["1.234,5", "2"], [1234.5, 2.0]),
    "count": (["5.0", "NA"], [5.0, None]),
    "day": (["31/01/2024", "01/02/2024"], ["2024-01-31", "2024-02-01"]),
    "code": (["7", "007"], ["7", "007"]),
    "section": (["1,5", "01,5"], ["1,5", "01,5"]),
    "phone": (["+4930123", "555 123 456"], ["+4930123", "555 123 456"]),
    "hex": (["12E3", "1E10"], ["12E3", "1E10"]),
    "long": (["12345678901234567890", "1"], ["12345678901234567890", "1"]),
    "flag": (["true", "false"], ["true", "false"]),
    "region": (["NA", "NA"], ["NA", "NA"]),
    "empty": (["", ""], [None, None]),
}


def test_with_no_features_the_values_give_the_types_and_codes_stay_text(spark, tmp_path):
    for row in range(2):
        lines = [";".join(COLUMNS), ";".join(written[row] for written, _ in COLUMNS.values())]
        save(tmp_path, "\n".join(lines), f"{row}.csv")
    found = rows(read_input(spark, tmp_path))
    assert repr(found) == repr(list(zip(*(read for _, read in COLUMNS.values()), strict=True)))


@pytest.mark.slow
def test_a_fit_on_a_table_that_was_read_with_no_features_is_the_same(spark, tmp_path):
    path = save(tmp_path, "code;id;size;price;day\n007;1;5;1,5;31/01/2024\n7;2;NA;2;01/02/2024\n")
    features = [*map(sf.Categorical, ["code", "id", "size"]), sf.Numeric("price"), sf.Timestamp("day", parts=["month"])]
    fitted = FeatureEncoder(features).fit(read_input(spark, path)).fitted
    assert fitted.decode("code", [3, 4]).tolist() == ["007", "7"]
    later = save(tmp_path, "code;id;size;price;day\n007;2;NA;1,234;01/02/2024\n")
    assert rows(read_input(spark, later, fitted)) == [("007", "2", None, 1.234, "2024-02-01")]
    assert fitted.encode(read_input(spark, later, fitted).toPandas())["x_cat"][0, :3].tolist() == [3, 4, 1]


@pytest.mark.slow
def test_with_no_features_options_and_a_query_apply(spark, tmp_path):
    path = save(tmp_path, "zip,n,day\n10,9,01/02/2024\n11,10,01/02/2024\n")
    with pytest.raises(sf.SparkfeatError, match="'day' holds '01/02/2024'.*day_first=True"):
        read_input(spark, path)
    df = read_input(
        spark, path, [], sql="SELECT max(zip), max(n), max(day) FROM input", day_first=True, types={"zip": "text"}
    )
    assert rows(df) == [("11", 10, "2024-02-01")]


@pytest.mark.slow
def test_typed_formats_need_no_features(spark, tmp_path):
    table = {"code": ["007"], "n": [1]}
    save_lines(tmp_path / "json" / "shop=01", [{"code": "007", "n": 1}])
    write_parquet(tmp_path / "parquet" / "shop=01" / "a.parquet", table)
    write_parquet(tmp_path / "nested" / "plain" / "shop=01" / "a.parquet", table)
    write_table(table | {"shop": ["01"]}, tmp_path / "records")
    deltalake.write_deltalake(tmp_path / "delta", pa.table(table | {"shop": ["01"]}), partition_by=["shop"])
    for path in tmp_path.glob("[!_]*"):
        assert rows(read_input(spark, path), "code", "n", "shop") == [("007", 1, "01")], path


def test_a_row_of_totals_is_a_bad_row_in_any_file(spark, tmp_path):
    save(tmp_path, TABLE, "a.csv")
    save(tmp_path, gzip.compress(f'{TABLE},Grand total:,"1,234"\n,,\n\nSource: tills,,\nIn euros\n'.encode()), "b.csv")
    with pytest.raises(sf.SparkfeatError, match="b.csv.gz ends in a row of totals: ',Grand total:,1,234'.*bad_rows"):
        read_input(spark, tmp_path, SALES)
    with pytest.warns(sf.SparkfeatWarning, match="Skipped 3 bad rows.*totals"):
        df = read_input(spark, tmp_path, SALES, bad_rows="skip")
    assert rows(df, "shop", "amount") == [("a", 1), ("a", 1), ("b", 2), ("b", 2)]


def test_a_total_is_found_at_the_end_of_a_split_file_and_nowhere_else(spark, tmp_path):
    spark.conf.set("spark.sql.files.maxPartitionBytes", "24")
    try:
        assert read_input(spark, save(tmp_path, TABLE + "Total,,3\n" + "c,x,1\n" * 4), SALES).count() == 7
        with pytest.raises(sf.SparkfeatError, match="totals: 'Total,,7'"):
            read_input(spark, save(tmp_path, TABLE + "c,x,1\n" * 4 + "Total,,7\n"), SALES)
    finally:
        spark.conf.unset("spark.sql.files.maxPartitionBytes")


RATINGS = ["user", "movie", "rating", "at"]


@pytest.mark.parametrize(
    ("name", "sep", "given"), [("ratings.dat", "::", None), ("u.data", "\t", None), ("t", "~|~", "~|~")]
)
def test_a_file_with_no_header_and_any_separator(spark, name, sep, given, tmp_path):
    path = save(tmp_path, "1 1193 5 978300760\n2  3 978302109\n".replace(" ", sep), name + ".txt" * (name == "t"))
    df = read_input(spark, path, [sf.Categorical("user"), sf.Numeric("rating")], columns=RATINGS, sep=given)
    assert rows(df) == [("1", "1193", 5, "978300760"), ("2", None, 3, "978302109")]


@pytest.mark.parametrize("header", ["", "movie::title::genres\n"])
def test_colons_commas_and_bars_stay_in_their_cells(spark, header, tmp_path):
    movies = [("1", "Star Wars: A New Hope, The (1977)", "Action|Sci-Fi"), ("2", '8:30, "A" or B', "War|Drama|Crime")]
    path = save(tmp_path, header + "".join("::".join(movie) + "\n" for movie in movies), "movies.dat")
    columns = None if header else ["movie", "title", "genres"]
    assert rows(read_input(spark, path, [sf.Categorical("movie")], columns=columns)) == movies


def test_a_header_with_fewer_names_than_columns_is_no_row(spark, tmp_path):
    df = read_input(spark, save(tmp_path, "b,a\nx,y\n"), [sf.Categorical("a")], columns=["a", "b", "label"])
    assert rows(df, "a", "b") == [("y", "x")]


def test_a_first_row_is_never_lost_in_silence(spark, tmp_path):
    features, sql = [sf.Categorical("user")], "SELECT * FROM input AS named(user, movie)"
    with pytest.raises(sf.SparkfeatError, match="no header: it starts with '1', '1193'. Give columns="):
        read_input(spark, save(tmp_path, "1::1193\n2::661\n"), features, sql=sql)
    with pytest.raises(sf.SparkfeatError, match="starts with 'ann', 'up'.*may be data. Give columns="):
        read_input(spark, save(tmp_path, "ann,up\nbob,jaws\n"), features, sql=sql)


LISTS = [
    sf.Sequence(sf.Categorical("tags")),
    sf.Sequence(sf.Numeric("steps", scale="none", fill=-1)),
    sf.Numeric("point", scale="none", fill=-1),
    sf.Numeric("n", scale="none", fill=-1),
    sf.Categorical("id"),
    sf.Sequence(sf.Label("marks", task="regression")),
]
FULL = {"tags": [7, 8], "steps": [0.5], "point": [1, 2], "n": 1, "id": 5, "marks": [1, 3]}


def save_lines(folder, records, name="t.jsonl"):
    return save(folder, "".join(json.dumps(record) + "\n" for record in records), name)


def without_values(empty):
    return {name: empty if isinstance(value, list) else None for name, value in FULL.items()}


def test_lists_that_are_empty_at_first_or_in_a_whole_file(spark, tmp_path):
    save_lines(tmp_path, [without_values([])], "a.jsonl")
    save_lines(tmp_path, [without_values(None), without_values([]), FULL], "b.jsonl")
    fitted = FeatureEncoder(LISTS).fit(read_input(spark, tmp_path, LISTS)).fitted
    assert fitted.fingerprint == fit(LISTS, {name: [None, value] for name, value in FULL.items()}).fingerprint


@pytest.mark.parametrize("empty", [[], None])
def test_lists_that_are_empty_in_all_rows(spark, empty, tmp_path):
    path = save_lines(tmp_path, [without_values(empty)] * 2)
    model = FeatureEncoder(LISTS).fit(spark.createDataFrame([FULL]))
    for features in (LISTS, model.fitted):
        encoded = model.transform(read_input(spark, path, features)).first().encoded
        assert (encoded.tags_length, encoded.steps_length, encoded.y_length) == (0, 0, 0)
        assert encoded.x_num == [-1, -1, -1]


def test_nan_and_infinity_are_numbers_and_cost_an_id_no_digits(spark, tmp_path):
    big = 2**53 + 1
    records = [
        {"tags": [big, NAN], "steps": ["NaN", 0.5, "-Infinity"], "point": [NAN, INFINITY], "n": -INFINITY, "id": NAN},
        {"tags": [], "steps": [1], "point": [1, 2], "n": NAN, "id": 2**63 + 1},
    ]
    first, second = read_input(spark, save_lines(tmp_path, records), LISTS).collect()
    assert (first.tags, first.id, second.id) == ([big, None], None, 2**63 + 1)
    numbers = [*first.steps, *first.point, first.n, second.n]
    np.testing.assert_array_equal(numbers, [NAN, 0.5, -INFINITY, NAN, INFINITY, -INFINITY, NAN])


def test_text_where_a_list_is_declared_is_left_for_the_query(spark, tmp_path):
    path = save_lines(tmp_path, [{"tags": "a b", "steps": ["1,5"]}])
    assert rows(read_input(spark, path, LISTS[:2]), "tags", "steps") == [("a b", ["1,5"])]


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_partition_values_come_from_each_file_s_path(spark, suffix, tmp_path):
    root = tmp_path / "w=above the table"
    folders = [
        "2024/city=M%C3%BCnchen/w=7d/n=01",
        "city=__HIVE_DEFAULT_PARTITION__/plain/w=007/n=2/more",
        "city=a+b c%2F%2541/w=30d/n=__HIVE_DEFAULT_PARTITION__",
    ]
    for number, folder in enumerate(folders):
        save(root / folder, f"x\n{number}\n" if suffix == "csv" else json.dumps({"x": number}), f"a=b.{suffix}")
    assert rows(read_input(spark, root, [sf.Numeric("x"), sf.Numeric("n"), sf.Categorical("w")])) == [
        (0, "München", "7d", 1),
        (1, None, "007", 2),
        (2, "a+b c/%41", "30d", None),
    ]
