"""A query over text files never orders numbers as text, and never loses them in a cast."""

import pytest

import sparkfeat as sf
from sparkfeat.spark import read_input

CSV = """shop,the amount,year,price,day,iso
a,9,2021,0.5,31/01/2024,2024-01-31
a,10,2024,1.5,01/02/2024,2024-02-01
a,100,2022,1.0,02/02/2024,2024-02-02
b,60,2023,2.5,03/02/2024,2024-02-03
"""


def read(spark, folder, sql, **options):
    (folder / "a.csv").write_text(CSV)
    return read_input(spark, folder / "a.csv", [sf.Categorical("x")], sql=sql, **options)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT max(`the amount`) x FROM input", "'the amount'.*9 is greater than 10.*'number'"),
        ("SELECT `the amount` x FROM input ORDER BY 1 LIMIT 1", "'the amount'"),
        ("SELECT shop x FROM input WHERE price > 0", "'price'.*int would lose '0.5'"),
        *(
            pytest.param(sql, message, marks=pytest.mark.slow)
            for sql, message in [
                ("SELECT shop x FROM input ORDER BY `the amount`", "'the amount'"),
                ("SELECT rank() OVER (ORDER BY c1) x FROM (SELECT `the amount` c1 FROM input)", "'the amount'"),
                ("SELECT min(coalesce(trim(`the amount`), '0')) x FROM input", "'the amount'"),
                ("SELECT max(CASE WHEN shop = 'a' THEN `the amount` END) x FROM input", "'the amount'"),
                ("SELECT max(replace(`the amount`, '$', '')) x FROM input", "'the amount'"),
                ("SELECT max(IF(shop = 'a', `the amount`, NULL)) OVER () x FROM input", "'the amount'"),
                ("SELECT max_by(shop, `the amount`) x FROM input", "'the amount'"),
                ("SELECT sort_array(collect_list(struct(`the amount`, shop)))[0].shop x FROM input", "'the amount'"),
                ("SELECT shop x FROM input WHERE price < year", "'price'"),
                ("SELECT shop x FROM input WHERE year BETWEEN '999' AND '2022'", "'year'"),
                ("SELECT max(day) x FROM input", "'day'.*'01/02/2024'.*'time'"),
                ("SELECT shop x FROM input WHERE day > DATE '2024-02-01'", "'day'.*date would lose"),
            ]
        ),
    ],
)
def test_a_query_that_text_makes_wrong_is_refused(spark, tmp_path, sql, message):
    with pytest.raises(sf.SparkfeatError, match=message):
        read(spark, tmp_path, sql)


def test_a_query_that_is_right_on_text_runs(spark, tmp_path):
    results = "max(shop) x, max(year), max(iso), max(CAST(`the amount` AS INT)), sum(price), max(length(day))"
    sql = f"SELECT {results}, count(DISTINCT `the amount`) FROM input WHERE year < 2024 AND year >= '2021'"
    assert tuple(read(spark, tmp_path, sql).first()) == ("b", "2023", "2024-02-03", 100, 4.0, 10, 3)


@pytest.mark.slow
def test_a_given_type_decides_and_sparks_own_sorts_do_not_count(spark, tmp_path):
    for type_, largest in {"number": 100, "text": "9"}.items():
        df = read(spark, tmp_path, "SELECT max(`the amount`) x FROM input", types={"the amount": type_})
        assert df.first().x == largest
    sql = "SELECT /*+ MERGE(b) */ max(a.shop) OVER (PARTITION BY `the amount`) x FROM input a JOIN input b"
    assert read(spark, tmp_path, f"{sql} USING (`the amount`)").count() == 4
