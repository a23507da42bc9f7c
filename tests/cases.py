"""A small, awkward table, and features of every kind over it. A new kind adds a line to CASES."""

import datetime
from decimal import Decimal

from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql.types import StructType

import sparkfeat as sf

DAY = datetime.date(2013, 3, 10)  # New York's clocks went forward in this night.
NOON, HOUR = datetime.datetime(2013, 3, 10, 12), datetime.timedelta(hours=1)
INSTANT = NOON.replace(tzinfo=datetime.UTC)
PARTS = [*sf.features.timestamp.CALENDAR, *sf.features.timestamp.CYCLES]
COLUMNS = {
    "row": ("long", [0, 1, 2, 3, 4, 5]),
    "a.b": ("string", ["a", "a", "b", None, "", "null"]),
    "a_b": ("string", ["b", "c", "c", "c", None, "вес"]),
    "user id": ("long", [7, 7, None, -1, 2**40, 0]),
    "class": ("boolean", [True, False, None, True, True, False]),
    "_c0": ("date", [DAY, None, DAY, datetime.date(9999, 12, 31), datetime.date(1970, 1, 1), DAY]),
    "type": ("decimal(6,2)", [Decimal("1.50"), Decimal("2"), None, Decimal("1.50"), Decimal("-0.01"), Decimal(0)]),
    "вес": ("double", [1.0, 3.0, float("nan"), None, float("inf"), -20.5]),
    "back`tick": ("array<float>", [[1.0, 2.0], [3.0, None], None, [0.5, 0.0], [1.0, 2.0], [9.0, 9.0]]),
    "vector": (
        None,
        [
            Vectors.dense(1, 2, 3),
            Vectors.sparse(3, {1: 4.0}),
            Vectors.sparse(3, {}),
            None,
            None,
            Vectors.dense(0, 0, 5),
        ],
    ),
    "target": ("int", [0, 1, 1, 0, 0, 1]),
    "instant": ("timestamp", [NOON.replace(tzinfo=datetime.UTC) + n * HOUR for n in range(-7, -2)] + [None]),
    "clock": ("timestamp_ntz", [None] + [NOON + n * HOUR for n in range(-11, -6)]),
    "iso": ("string", ["2013-03-10T06:59:00Z", "2013-03-10 02:30", "2013-03-10", None, "2040-07-01T12:00+02:00", None]),
    "my tags": ("array<string>", [["a", "b", "c"], ["a"], [], None, ["z", None], ["b", "b", "a", "a"]]),
    "items": ("array<long>", [[7, 8, 9], [2**40], [], None, [None, 7], [0, 0, 7, -1]]),
    "series": ("array<double>", [[1.0, 2.0, 3.0, 4.0], [None, 5.0], [], None, [0.5, float("nan")], [1.0] * 8]),
    "steps": ("array<array<float>>", [[[1.0, 2.0], [3.0, 4.0]], [[5.0, None]], [], None, [None], [[0.0, 0.0]] * 3]),
    "marks": ("array<string>", [["x", "y", "z"], ["y"], [], None, ["z", "z"], ["x"]]),
    "title": ("string", ["Toy Story (1995)", "AMÉLIE, ou l’été", "", None, "千と千尋 👍", "toy toy a b"]),
    "genres": ("string", ["Action|Comedy", "Comedy", "", None, " a | b ||Action", "Sci-Fi"]),
    "millis": ("long", [1_362_898_740_000, 1_362_898_800_000, None, 0, -1, 2_224_756_800_000]),
    "device": (
        "struct<os: string, screen: struct<width: int, `d.p.i`: double>, since: timestamp, bought: boolean>",
        [
            {"os": os, "screen": width and {"width": width, "d.p.i": width / 3}, "since": INSTANT, "bought": width == 7}
            for os, width in [("a", 7), ("b", 9), (None, 7), ("a", None), ("z", 1), ("b", 7)]
        ],
    ),
    "user": ("struct<age: long>", [{"age": 30}, None, {"age": None}, {"age": 41}, None, {"age": 30}]),
    "events": (
        "array<struct<item: string>>",
        [[{"item": "a"}, {"item": "q"}], [], None, [None, {"item": None}], [{"item": "b"}], [{"item": "a"}] * 3],
    ),
    "kinds": ("string", ["Drama|Comedy", "Comedy", "", None, " a | b ||Drama", "Sci-Fi"]),
    "next": ("string", ["a", "b", "rare", "a", "b", "a"]),
    "topics": ("array<long>", [[10, 9], [], [9], [2, 2], [10], [2, 9, 10]]),
    "accents": ("string", ["caf\u00e9", "cafe\u0301", "cafe", None, "\u1112\u1161\u11ab", "\ud55c"]),
    "next_row": ("string", ["1", "02", "3.0", "four", "5", "6"]),
    "importance": ("double", [1.0, 0.0, 2.5, 1.0, 1e-3, 7.0]),
}
CASES = {
    "categorical": [
        sf.Categorical("a.b", vocabulary="shared"),
        sf.Categorical("a_b", vocabulary="shared"),
        sf.Categorical("a.b", name="hashed", max_size=0, oov_buckets=50),
        sf.Categorical("user id", min_count=2, oov_buckets=3),
        *map(sf.Categorical, ["class", "_c0", "type"]),
        sf.Label("target", task="multiclass"),
    ],
    "numeric": [
        *(sf.Numeric("вес", name=scale, scale=scale) for scale in sf.features.numeric.SCALES),
        sf.Numeric("вес", log=True, clip=(-5, None), fill="median", missing_flag=True),
        *map(sf.Numeric, ["user id", "class", "type", "back`tick", "vector"]),
        sf.Label("target", task="regression"),
    ],
    "derived": [
        *(sf.Timestamp(c, parts=PARTS, timezone="America/New_York") for c in ["_c0", "instant", "clock", "iso"]),
        sf.Bucketized("вес", bins=3),
        sf.Bucketized("type", bins=[0, 1.5]),
        sf.Cross(["a.b", "user id", "class", "_c0", "instant"], buckets=1000),
        sf.Label("target", task="binary"),
    ],
    "sequences": [
        sf.Categorical("a.b", vocabulary="shared"),
        sf.Sequence(sf.Categorical("my tags", vocabulary="shared"), max_length=3),
        sf.Sequence(sf.Categorical("items"), max_length=5),
        sf.Sequence(sf.Numeric("series"), max_length=3, truncate="end"),
        sf.Sequence(sf.Numeric("series", missing_flag=True), name="pairs", max_length=2, width=2),
        sf.Sequence(sf.Label("marks", task="multiclass"), max_length=2),
    ],
    "recommender": [
        sf.Text("title", max_length=3),
        sf.Text("genres", max_length=2, separator="|", truncate="start"),
        sf.Categorical("user id", values=[0, 99, 7], oov_buckets=2),
        sf.Timestamp("millis", parts=PARTS, timezone="America/New_York", unit="ms"),
        sf.Categorical("device.os", vocabulary="items", min_count=2),
        sf.Categorical("device.screen.width"),
        sf.Numeric("device.screen.d.p.i"),
        sf.Timestamp("device.since", parts=["hour"], timezone="Asia/Tokyo"),
        sf.Numeric("user.age"),
        sf.Sequence(sf.Categorical("events.item", vocabulary="items", min_count=2), max_length=2),
        sf.Label("device.bought", task="binary"),
        sf.Label("next", task="multiclass", vocabulary="items"),
        sf.Label("topics", task="multilabel"),
        sf.Label("kinds", task="multilabel", separator="|"),
        sf.Sequence(sf.Label("marks", task="multiclass"), max_length=2),
        sf.Weight("importance"),
    ],
    "statistics": [
        sf.TargetEncoded("a.b", target="target", fold_by="row", folds=3),
        sf.TargetEncoded(["class", "device.os"], target="next", fold_by="next_row", smoothing=2, scale="none"),
        sf.TargetEncoded("user id", target="importance", fold_by="row", max_size=2),
        sf.GroupStats("a_b", column="вес", stats=["count", "frequency", "mean", "std", "min", "max"]),
        sf.GroupStats(["_c0", "type"], stats=["count"], scale="none"),
        sf.Label("target", task="binary"),
    ],
    "hashed folds": [
        sf.TargetEncoded("class", target="target"),
        sf.Categorical("next_row"),
        sf.Categorical("accents"),
        sf.Cross(["accents", "user id"], buckets=1000),
        sf.Numeric("вес"),
        sf.Numeric("vector"),
        sf.Timestamp("instant", parts=["hour"]),
        sf.Timestamp("millis", parts=["hour"], unit="ms"),
        sf.Label("target", task="binary", classes=[1, 0]),
    ],
    "unbounded": [
        sf.Sequence(sf.Categorical("my tags")),
        sf.Sequence(sf.Numeric("steps"), width=2),
        sf.Sequence(sf.Numeric("steps"), name="flat"),
        sf.Sequence(sf.Numeric("vector")),
        sf.Label("target", task="binary"),
    ],
}
DATA = {name: values for name, (_, values) in COLUMNS.items()}
ROWS = [dict(zip(DATA, values, strict=True)) for values in zip(*DATA.values(), strict=True)]


def dataframe(spark):
    schema = StructType()
    for name, (type_, _) in COLUMNS.items():
        schema.add(name, spark.createDataFrame([], f"c {type_}").schema[0].dataType if type_ else VectorUDT())
    return spark.createDataFrame(list(zip(*DATA.values(), strict=True)), schema)
