"""The query that `read_input` runs over what it read, and the check that it does not take numbers for text.

A column of a CSV that nothing gives a type is text. As text, the largest of 9, 10 and 100 is 9, and a cast loses `1,5`.
The check has two steps, so that `max(name)` and `year < 2024` pass:

1. Spark's plan tells which such columns the query orders or casts. Aliases, `ORDER BY 1` and implicit casts are
   resolved there.
2. One pass over those columns tells whether their values make that wrong.
"""

import re
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, Row, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType

from sparkfeat.columns.parsing import MISSING
from sparkfeat.errors import SparkfeatError
from sparkfeat.spark.schema import numbered
from sparkfeat.spark.tasks import collect

# What a value looks like.
_NUMBER = r"^[+-]?[$€£]?(\d[\d.,' ]*|\.\d+)([eE][+-]?\d+)?%?$"
_TIMES_OUT_OF_ORDER = [  # Their order as text is not that of the times.
    r"^\d\d?[-/.]\d\d?[-/.]\d{2,4}\b",  # 31/01/2024
    r"^\d{4}[-/.](\d[-/.]\d\d?|\d\d[-/.]\d)\b",  # 2024/1/31
    r"^(\d\d?[- ][A-Za-z]{3,9},?[- ]|[A-Za-z]{3,9}\.? \d\d?,? )\d{2,4}\b",  # 31-Jan-2024 and Jan 31, 2024
    r"^([-/.\d]+[ T])?(\d:\d\d|[\d:]{4,} ?[AaPp][Mm])",  # 9:05 and 10:05 PM
]

# What a plan looks like, once the text column at position 3 is written as «3» wherever its values go.
_TEXT = r"«\d+»"
_FLAT = r"(?:[^()]|\([^()]*\))*?"  # Text whose parentheses are closed and not nested.
_ORDERINGS = [
    rf"(?<![a-z])(?:max|min|greatest|least)\(({_FLAT})\)",
    rf"(?:max|min)_by\({_FLAT}, ({_TEXT})\)",
    rf"({_TEXT}) (?:ASC|DESC) NULLS",
    rf"\(({_TEXT} [<>]=? [^()]*)",
    rf"\(([^()]* [<>]=? {_TEXT})\)",
]
_SORTS_LISTS = re.compile(r"sort_array|array_sort|array_max|array_min")
_LIST = rf"collect_(?:list|set)\(({_TEXT})"
_CAST = r"(?<!try_)cast\(«(\d+)» as (tinyint|smallint|int|bigint|float|double|decimal|date|timestamp)"
_CLEANING = "[lr]?trim|replace|regexp_replace|translate|lower|upper"
_PASSING_ON = [  # Expressions whose value is that of the column. A struct is ordered by its first field.
    rf"\b(?:{_CLEANING}|coalesce|first|last)\(({_TEXT})(?:, {_FLAT})?\)(?:#\d+)?",
    rf"\bstruct\([^(),]+, ({_TEXT})(?:, {_FLAT})?\)",
    rf"CASE WHEN (?:(?!CASE| END).)*? (?:THEN|ELSE) ({_TEXT})(?:(?!CASE).)*? END",
    rf"\bif \((?:(?!\bif ).)*?\) (?:\w+ else )?({_TEXT})(?: else \w+)?",
]
_INTERNAL_SORT = re.compile(r"^Arguments: .*\], false, 0$", re.MULTILINE)  # For a join, a grouping or a window.


@dataclass(frozen=True)
class _Ordering:
    """Columns, by their positions, that are ordered among themselves and against some constants."""

    positions: tuple[int, ...]
    constants: tuple[str, ...]


def query(spark: SparkSession, df: DataFrame, sql: str) -> DataFrame:
    """Runs `sql`, in which `df` is the table `input`."""
    return spark.sql(_statement(df, sql))


def refuse_numbers_as_text(spark: SparkSession, df: DataFrame, sql: str, settled: Collection[str]) -> None:
    """Refuses a query whose result is wrong because a column of `df` is text. `settled` are meant to be as they are.

    `df` must have the columns of `SparkFetcher.dataframe`, whose plan calls the columns c0, c1 and so on.
    """
    texts = [n for n, field in enumerate(df.schema) if field.dataType == StringType() and field.name not in settled]
    statement = _statement(df, sql)
    spark.sql(statement).schema  # noqa: B018  EXPLAIN would give a wrong query's error as text.
    [(plan,)] = spark.sql(f"EXPLAIN FORMATTED {statement}").collect()
    orderings, casts = _uses(plan, texts)
    if not orderings and not casts:
        return
    positions = {position for ordering in orderings for position in ordering.positions}
    figures = [_order_figures(F.col(f"p{position}")).alias(f"p{position}") for position in positions]
    figures += [F.min(_lost_by_cast(f"p{position}", type_)).alias(f"{type_}{position}") for position, type_ in casts]
    [found] = collect(numbered(df).agg(*figures))

    for position, type_ in casts:
        if (lost := found[f"{type_}{position}"]) is not None:
            wanted = "time" if type_ in ("date", "timestamp") else "number"
            raise _refusal(df.columns[position], f"a cast to {type_} would lose {lost!r}", wanted)
    for ordering in orderings:
        columns = {position: found[f"p{position}"] for position in ordering.positions}
        for position, column in columns.items():
            if 2 * column.times > column.present:
                raise _refusal(df.columns[position], f"{column.a_time!r} would be ordered by its spelling", "time")
            if 2 * column.numbers > column.present and not _are_aligned(columns.values(), ordering.constants):
                raise _refusal(df.columns[position], "as text 9 is greater than 10", "number")


def _statement(df: DataFrame, sql: str) -> str:
    view = f"sparkfeat_{uuid.uuid4().hex}"
    df.createTempView(view)  # It stays, because Connect looks it up only when the result is used.
    return f"WITH input AS (SELECT * FROM {view}) SELECT * FROM (\n{sql.strip().rstrip(';')}\n)"


def _uses(plan: str, texts: Collection[int]) -> tuple[list[_Ordering], list[tuple[int, str]]]:
    """The orderings of these text columns, and the position and the type of each of their casts."""
    orderings: dict[_Ordering, None] = {}
    casts = set()
    patterns = [*_ORDERINGS, _LIST] if _SORTS_LISTS.search(plan) else _ORDERINGS
    for marked in _marked_plans(_INTERNAL_SORT.sub("", plan), texts):
        casts |= {(int(position), type_) for position, type_ in re.findall(_CAST, marked)}
        for pattern in patterns:
            for found in re.findall(pattern, marked):
                operands = re.split(r", | [<>]=? ", re.sub(r"\([^()]*\)", "()", found))
                positions = tuple(int(text[1:-1]) for text in operands if re.fullmatch(_TEXT, text))
                if positions:
                    orderings[_Ordering(positions, tuple(text for text in operands if re.match(_NUMBER, text)))] = None
    return list(orderings), sorted(casts)


def _marked_plans(plan: str, texts: Collection[int]) -> Iterator[str]:
    """Yields the plan with the text columns marked, and then again after each step that follows their values.

    So `trim(c3#27, None) AS a#40 ... max(a#40)` becomes `trim(«3», None) AS a#40 ...`, then `«3» AS a#40 ...`, and at
    last `... max(«3»)`.
    """
    aliases = set(re.findall(r" AS (c\d+#\d+)", plan))  # The query's own names may look like ours.

    def mark(column: re.Match[str]) -> str:
        return f"«{column[1]}»" if int(column[1]) in texts and column[0] not in aliases else column[0]

    plan, before = re.sub(r"\bc(\d+)#\d+", mark, plan), ""
    while plan != before:
        yield plan
        before = plan
        for text, alias in re.findall(rf"(?:\[|, )({_TEXT}) AS ([^#«\n]+#\d+)", plan):
            plan = re.sub(rf"{re.escape(alias)}(?!\d)", text, plan)
        if plan == before:
            for pattern in _PASSING_ON:
                plan = re.sub(pattern, r"\1", plan)


def _order_figures(values: Column) -> Column:
    """A value's shape is its whole part with every digit as 0, such as `000` for `123.45`."""
    is_time = values.rlike("|".join(_TIMES_OUT_OF_ORDER))
    shape = F.regexp_replace(F.regexp_replace(values, r"\.\d*$", ""), r"\d", "0")
    return F.struct(
        F.count_if(~F.lower(values).isin(MISSING.to_pylist())).alias("present"),
        F.count_if(values.rlike(_NUMBER)).alias("numbers"),
        F.count_if(is_time).alias("times"),
        F.min(F.when(is_time, values)).alias("a_time"),
        F.min(shape).alias("first_shape"),
        F.max(shape).alias("last_shape"),
    )


def _are_aligned(columns: Collection[Row], constants: Collection[str]) -> bool:
    """Whether all are numbers of one length with no sign, as years are. Those have the same order as text."""
    shapes = {shape for column in columns for shape in (column.first_shape, column.last_shape) if shape is not None}
    shapes |= {re.sub(r"\d", "0", constant.partition(".")[0]) for constant in constants}
    return len(shapes) == 1 and not re.search("[-eE]", shapes.pop())


def _lost_by_cast(name: str, type_: str) -> Column:
    """The values that are numbers or times, but not in a way that Spark's cast reads whole."""
    values = F.col(name)
    if type_ in ("date", "timestamp"):
        is_meant = values.rlike("|".join(_TIMES_OUT_OF_ORDER))
        return F.when(is_meant & F.expr(f"try_cast({name} AS timestamp)").isNull(), values)
    cast = F.expr(f"try_cast(regexp_replace({name}, '[.]0*$', '') AS {type_ if 'int' in type_ else 'double'})")
    return F.when(values.rlike(_NUMBER) & cast.isNull(), values)


def _refusal(name: str, harm: str, wanted: str) -> SparkfeatError:
    return SparkfeatError(
        f"The SQL step orders, compares or computes with column {name!r}, which is read as text, and {harm}. "
        f"Set types={{{name!r}: {wanted!r}}}, or 'text' if that is what you mean."
    )
