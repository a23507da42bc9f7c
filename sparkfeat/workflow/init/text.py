"""Writes the configuration. The table's names are quoted wherever they stand, in comments too."""

import math
import re
from pathlib import Path
from typing import Any

import pyarrow as pa
import yaml

from sparkfeat.columns.types import type_name
from sparkfeat.errors import SparkfeatError, listed, require_columns
from sparkfeat.io.paths import locate
from sparkfeat.markup import printable
from sparkfeat.workflow.config import Training
from sparkfeat.workflow.init.choice import Choice, choose, choose_label
from sparkfeat.workflow.init.sample import Table

_PLAIN = re.compile(r"(?!(?i:null|true|false|yes|no|on|off)$)[A-Za-z_/][\w/.-]*", re.ASCII)

_TEMPLATE = """\
# The kinds were chosen from {sampled:,} of the table's {rows:,} rows. Take out each column that is not known at the
# time of a prediction, and then run `sparkfeat fit`, `prepare` and `train` on this file.
data:
  train: {data}
  # validation: PATH  # Held-out rows, for early stopping.
  # test: PATH
{input}
output: {output}
engine: {engine}  # spark, or local, which needs no Java.

features:
{features}
{left_out}
train:
  epochs: {train.epochs}
  batch_size: {train.batch_size}
  learning_rate: {train.learning_rate}
  hidden: {train.hidden}
"""


def starter(data: str, label: str, columns: list[str] | None = None, engine: str = "spark") -> str:
    """`columns` are the names for CSV that has no header."""
    root = locate(data)
    table = Table(root, label, columns)
    require_columns([label], table.columns, str(root))
    if path := table.file_without(label):
        raise SparkfeatError(f"Label column {label!r} is not in {path}. Move that file away, or choose another.")
    choices = {name: _choose(table, name, parts) for name, parts in table.sample().items() if name != label}
    reasons = [f"{name!r}: {choice.reason}" for name, choice in choices.items() if choice.spec is None]
    if len(reasons) == len(choices):
        raise SparkfeatError(f"{root} has no column to learn from. {'. '.join(reasons) or 'It has only the label'}.")
    chosen = [*(choice for choice in choices.values() if choice.spec), choose_label(label, table.scan(label))]
    return _TEMPLATE.format(
        sampled=table.sampled_rows,
        rows=table.rows,
        data=_flow(data),
        input="" if columns is None else f"\ninput:\n  columns: {_flow(columns)}\n",
        output=_flow(str(Path("runs", re.sub(r"[*?\[\]]", "", root.stem) + "-model"))),
        features="\n".join(f"  - {_flow(choice.spec)}  # {choice.reason}" for choice in chosen),
        left_out=_left_out(reasons),
        engine=engine,
        train=Training(),
    )


def _left_out(reasons: list[str]) -> str:
    lines = [f"#   {printable(reason)}\n" for reason in reasons]
    return "\n# Left out:\n" + "".join(lines) if lines else ""


def write_new(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise SparkfeatError(f"{path} is there already, and is never replaced. Give another --output.") from None


def _choose(table: Table, name: str, parts: list[pa.Array]) -> Choice:
    if path := table.file_without(name):
        return Choice(None, f"it is not in {path}")
    if not name or [other.lower() for other in table.columns].count(name.lower()) > 1:
        return Choice(None, "Spark needs a name that no other column has, whatever the case")
    decoded = [part.dictionary_decode() if pa.types.is_dictionary(part.type) else part for part in parts]
    tables = [pa.table({name: part}) for part in decoded]
    try:
        values = pa.concat_tables(tables, promote_options="permissive").column(0).combine_chunks()
    except pa.ArrowException:
        types = sorted({type_name(part.type) for part in parts})
        return Choice(None, f"it has the types {listed(types)} in different files")
    return choose(name, values, table.columns)


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if not isinstance(value, str):
        return str(value).lower()
    if _PLAIN.fullmatch(value):
        return value
    return str(yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf)).rstrip("\n")
