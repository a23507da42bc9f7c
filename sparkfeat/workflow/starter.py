"""Writes the configuration of `sparkfeat init`. The table's names are quoted wherever they stand, in comments too."""

import math
import re
from pathlib import Path
from typing import Any

import yaml

from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature
from sparkfeat.features.specs import given_options
from sparkfeat.inference.proposal import propose
from sparkfeat.inference.sample import sample_table
from sparkfeat.sources.open import find_format
from sparkfeat.storage.paths import locate
from sparkfeat.workflow.config_schema import defaults_by_rows
from sparkfeat.workflow.config_values import literal

_PLAIN = re.compile(r"(?!(?i:null|true|false|yes|no|on|off)$)[A-Za-z_/][\w/.-]*", re.ASCII)

_TEMPLATE = """\
# The kinds were chosen from {sampled:,} of the table's {rows:,} rows. Take out each column that is not known at the
# time of a prediction, and then run `sparkfeat fit`, `prepare` and `train` on this file.
data:
  train: {data}
  # validation: PATH  # Rows to choose the best epoch by. Without it, some training rows are held out.
  # test: PATH
{input}
output: {output}
engine: {engine}  # spark, or local, which needs no Java.

features:
{features}
{left_out}
train:  # The defaults for so many rows.
{train}
"""


def starter(data: str, label: str, columns: list[str] | None = None, engine: str = "spark") -> str:
    """`columns` are the names for CSV that has no header."""
    root = locate(data)
    # The job's file decides what becomes of bad rows. With `columns`, a row of another length shows a wrong list.
    bad_rows = "skip" if columns is None and find_format(root) in ("csv", "json") else None
    try:
        sample = sample_table(root, label, {"columns": columns, "bad_rows": bad_rows})
    except SparkfeatError as error:
        raise SparkfeatError(str(error).replace("columns=[...]", "--columns a,b,c")) from None
    features = propose(sample, label)
    options = defaults_by_rows(sample.rows)
    left_out = features._left_out_comments()
    return _TEMPLATE.format(
        sampled=len(sample.columns[label]),
        rows=sample.rows,
        data=_flow(data),
        input="" if columns is None else f"\ninput:\n  columns: {_flow(columns)}\n",
        output=_flow(str(Path("runs", re.sub(r"[*?\[\]]", "", root.stem) + "-model"))),
        features="\n".join(f"  - {_flow(feature)}{features._comment(feature)}" for feature in features),
        left_out="\n".join(["", *left_out, ""]) if left_out else "",
        engine=engine,
        train="\n".join(f"  {name}: {_flow(value)}" for name, value in options.items()),
    )


def write_new(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise SparkfeatError(f"{path} is there already, and is never replaced. Give another --output.") from None


def _flow(value: Any) -> str:
    if isinstance(value, Feature):
        value = {"kind": value.kind, **given_options(value)}
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if not isinstance(value, str):
        return str(value).lower()
    if _PLAIN.fullmatch(value):
        return value
    return str(yaml.safe_dump(literal(value), default_style='"', allow_unicode=True, width=math.inf)).rstrip("\n")
