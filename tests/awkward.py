"""Makes small awkward tables from a seed, and writes them as Spark, pyarrow and pandas do.

A new kind of feature adds a line to COLUMNS.
"""

import datetime
import random
from dataclasses import dataclass
from decimal import Decimal
from urllib.parse import quote

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from pyspark.sql.pandas.types import from_arrow_schema

import sparkfeat as sf

DAY = datetime.date(2024, 3, 10)
NOON = datetime.datetime(2024, 3, 10, 12, 30)


@dataclass(frozen=True)
class Column:
    name: str
    types: list  # Each file takes one.
    values: list
    features: list


COLUMNS = [
    Column("id", [pa.int32(), pa.int64()], [5, 7, 0, -3, 2**31 - 1], [sf.Categorical("id")]),
    Column("user", [pa.int16(), pa.int64()], [1, 20, 300], [sf.Categorical("user", max_size=0, oov_buckets=99)]),
    Column("flag", [pa.bool_()], [True, False], [sf.Categorical("flag"), sf.Cross(["flag", "row"], buckets=999)]),
    Column("word", [pa.string()], ["a", "A", "é", "x,y", 'say "hi"', "a b", "вес"], [sf.Categorical("word")]),
    Column("code", [pa.string(), pa.large_string()], ["007", "12", "1.50"], [sf.Categorical("code")]),
    Column("fee", [pa.float32(), pa.float64()], [0.7, 0.5, -2.0, 9.25], [sf.Bucketized("fee", bins=[0.5, 0.7])]),
    Column("size", [pa.float64(), pa.int64()], [1, 2, 40], [sf.Numeric("size", scale="quantile", missing_flag=True)]),
    Column("price", [pa.decimal128(6, 2)], [Decimal("1.50"), Decimal(-2)], [sf.Numeric("price")]),
    Column("day", [pa.date32()], [DAY, DAY.replace(day=31), DAY.replace(year=1969)], [sf.Categorical("day")]),
    Column(
        "at",
        [pa.timestamp("us"), pa.timestamp("ms"), pa.timestamp("ns")],
        [NOON, NOON.replace(hour=0, minute=0), NOON.replace(month=12, hour=23)],
        [sf.Timestamp("at", parts=["month", "hour"])],
    ),
    Column(
        "title",
        [pa.string(), pa.large_string()],
        ["1984", "Up, Up", "É|é", "Heat (1995)"],
        [sf.Text("title", max_length=2), sf.Text("title", max_length=2, separator="|", name="pieces")],
    ),
    Column("epoch", [pa.int32(), pa.int64()], [0, 10**9, 2**31 - 1], [sf.Timestamp("epoch", parts=["hour"], unit="s")]),
    Column(
        "store",
        [pa.int32(), pa.int64()],
        [4, 11, 12],
        [
            sf.TargetEncoded("store", target="label", fold_by="row", folds=7),
            sf.GroupStats(["store", "row"], stats=["count"]),
        ],
    ),
    Column("shelf", [pa.int32(), pa.int64()], [3, 5, 8], [sf.Categorical("shelf", values=[8, 5, 3, 4])]),
]
STRUCT = Column(
    "device",
    [pa.struct({"os": pa.string(), "width": pa.int32()})],
    [{"os": None, "width": None}, {"os": "é", "width": 7}, {"os": "b", "width": 20}],
    [sf.Categorical("device.os", max_size=5), sf.Numeric("device.width")],
)
LIST = Column("tags", [pa.list_(pa.int32()), pa.list_(pa.int64())], [[], [1], [2, 1, 3]], [])
PARTITIONS = [
    ["München", "Paris", "a b"],
    ["a/b", "x=y", "50%"],
    ["007", "7", "10"],
    ["7d", "30d"],
    ["1", "2", None],
    ["2024-03-10", "2024-03-11"],
]


@dataclass(frozen=True)
class Table:
    features: list
    data: dict  # The rows as Python has them. `row` numbers them.
    files: list  # For each file, its value of the partition column `part` and its Arrow table.


def make_table(seed, format_):
    choose = random.Random(seed)
    columns = choose.sample(COLUMNS, 6)
    if format_ == "parquet" and choose.random() < 0.7:
        columns.append(STRUCT)
    features = [feature for column in columns for feature in column.features]
    if format_ == "parquet" and choose.random() < 0.5:
        columns.append(LIST)
        features.append(sf.Sequence(sf.Categorical("tags"), max_length=2))
    partitions = choose.choice([*PARTITIONS, None])
    parts = partitions or [None] * choose.randint(1, 3)

    files, rows = [], []
    for part in parts:
        numbers = list(range(len(rows), len(rows) + choose.randint(2, 5)))
        values = {column.name: _draw(choose, column, len(numbers), is_first=not rows) for column in columns}
        arrays = {_spell(choose, c.name): pa.array(values[c.name], choose.choice(c.types)) for c in columns}
        arrays |= {"row": pa.array(numbers), "label": pa.array([number % 2 for number in numbers])}
        files.append((part, pa.table({name: arrays[name] for name in choose.sample(list(arrays), len(arrays))})))
        for place, number in enumerate(numbers):
            rows.append({"row": number, "label": number % 2} | {name: one[place] for name, one in values.items()})
            rows[-1] |= {"part": part} if partitions else {}

    features += [sf.Categorical("part")] if partitions else []
    data = {name: [row[name] for row in rows] for name in rows[0]}
    features.append(sf.Label("label", task="binary"))
    if choose.random() < 0.5:
        features += [sf.Label("label", task="multiclass", name="class"), sf.Weight("row")]
    return Table(features, data, files)


def write_table(spark, table, root, writer, format_):
    for number, (part, rows) in enumerate(table.files):
        if writer == "spark":
            _write_with_spark(spark, rows, root, part, "part" in table.data, format_)
            continue
        folder = root
        if "part" in table.data:
            folder /= f"part={'__HIVE_DEFAULT_PARTITION__' if part is None else quote(part, safe='')}"
        folder.mkdir(parents=True, exist_ok=True)
        WRITERS[writer, format_](rows, folder / f"{number}.{format_}")


WRITERS = {
    ("pyarrow", "parquet"): lambda rows, path: pq.write_table(rows, path, row_group_size=3),
    ("pyarrow", "csv"): pyarrow.csv.write_csv,
    ("pandas", "parquet"): lambda rows, path: rows.to_pandas().to_parquet(path),
    ("pandas", "csv"): lambda rows, path: rows.to_pandas().to_csv(path, index=False),
}


def _write_with_spark(spark, rows, root, part, is_partitioned, format_):
    if is_partitioned:
        rows = rows.append_column("part", pa.array([part] * len(rows), pa.string()))
    plain = [field.with_type(pa.timestamp("us")) if field.name.lower() == "at" else field for field in rows.schema]
    rows = rows.cast(pa.schema(plain))
    schema = from_arrow_schema(rows.schema, prefer_timestamp_ntz=True)
    writer = spark.createDataFrame(rows.to_pylist(), schema).coalesce(1).write.mode("append").format(format_)
    writer = writer.partitionBy("part") if is_partitioned else writer
    writer.options(**({"header": True} if format_ == "csv" else {})).save(str(root))


def _draw(choose, column, count, is_first):
    """A later file may have nothing but nulls in a column."""
    null_share = 0 if is_first else choose.choice([0, 0.3, 0.3, 1])
    values = [None if choose.random() < null_share else choose.choice(column.values) for _ in range(count)]
    return [*column.values[-2:], *values[2:]] if is_first else values


def _spell(choose, name):
    return name.title() if choose.random() < 0.1 else name
