"""Writes the configuration of `sparkfeat init`. The table's names are quoted wherever they stand, in comments too."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from sparkfeat.errors import SparkfeatError, warn
from sparkfeat.events.plan import ROWS
from sparkfeat.features.base import Feature
from sparkfeat.features.specs import given_options
from sparkfeat.inference.events.inputs import Question
from sparkfeat.inference.events.proposal import InferredEvents
from sparkfeat.inference.proposal import InferredFeatures, infer_features, propose
from sparkfeat.inference.sample import sample_table
from sparkfeat.sources.open import find_format
from sparkfeat.storage.paths import locate
from sparkfeat.workflow.config_schema import defaults_by_rows
from sparkfeat.workflow.config_values import literal
from sparkfeat.workflow.starter_events import in_flags, infer_over_time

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


_TEMPLATE_OVER_TIME = """\
# The entries and the kinds were chosen from {sampled:,} sampled rows, none in the test. Take out each column that
# is not known at the time of a prediction, and then run `sparkfeat fit`, `prepare` and `train` on this file.
data:
  train: {data}

output: {output}
engine: {engine}  # spark, or local, which needs no Java.

events:
{events}

{split}

features:
{features}
{left_out}
train:  # The defaults for so many rows.
{train}
"""
_LATE_LABELS = "  # label_delay: 7d  # If a label is known only so long after its row's time."
_NO_SPLIT = "# The rows have too few different times for a split by time, so some are held out at random."


def starter(data: str, label: str, columns: list[str] | None = None, engine: str = "spark") -> str:
    """`columns` are the names for CSV that has no header."""
    root = locate(data)
    # The job's file decides what becomes of bad rows. With `columns`, a row of another length shows a wrong list.
    bad_rows = "skip" if columns is None and find_format(root) in ("csv", "json") else None
    try:
        sample = sample_table(root, label, {"columns": columns, "bad_rows": bad_rows})
    except SparkfeatError as error:
        raise SparkfeatError(str(error).replace("columns=[...]", "--columns a,b,c")) from None
    return _TEMPLATE.format(
        sampled=len(sample.columns[label]),
        rows=sample.rows,
        input="" if columns is None else f"\ninput:\n  columns: {_flow(columns)}\n",
        # With no validation rows, the job holds some of the fitted ones out, which a target encoding rules out.
        **_shared_parts(data, engine, propose(sample, label, encodes_target=False), sample.rows),
    )


def starter_over_time(data: str, question: Question, engine: str = "spark") -> str:
    """For rows with related tables. The data of each table in `question` is its path."""
    try:
        found = infer_over_time(data, question)
    except SparkfeatError as error:
        raise SparkfeatError(in_flags(str(error))) from None
    features = infer_features(found.joined, label=question.label, events=found.events)
    features.left_out |= found.left_out
    if found.null_labels:
        advice = "so filter those rows out before the fit"
        warn(f"Label {question.label!r} is null in {found.null_labels:,} of the rows, {advice}.")
        label = features._chosen[question.label]
        features._chosen[question.label] = replace(label, reason=f"{label.reason}; it has nulls, {advice}")
    reading = question.options.get(ROWS)
    split = ["split:", *(f"  {name}: {_flow(value)}" for name, value in found.split.items())]
    return _TEMPLATE_OVER_TIME.format(
        sampled=len(found.joined),
        events="\n".join(f"  {line}" for line in _event_lines(found.events, question)),
        split="\n".join(split + [_LATE_LABELS] * ("known_at" not in found.split)) if found.split else _NO_SPLIT,
        **_shared_parts(data, engine, features, found.train_rows)
        | ({"data": _flow({"path": data, **reading})} if reading else {}),
    )


def _event_lines(events: InferredEvents, question: Question) -> list[str]:
    written = events.to_dict()
    lines = [f"{name}: {_flow(value)}" for name, value in events._options().items()]
    lines.append("tables:")
    for table in events.tables:
        keys = {"path": question.tables[table], **written["tables"][table.name], **question.options.get(table.name, {})}
        lines.append(f"  {_flow(table.name)}: {_flow(keys)}")
    lines.append("entries:")
    for entry, options in zip(events.entries, written["entries"], strict=True):
        lines.append(f"  - {_flow(options)}  # {events._comment(entry)}")
    return lines + [f"  # {comment}" for comment in events._closing_comments()]


def _shared_parts(data: str, engine: str, features: InferredFeatures, rows: int) -> dict[str, str]:
    left_out = features._left_out_comments()
    return {
        "data": _flow(data),
        "output": _flow(str(Path("runs", re.sub(r"[*?\[\]]", "", locate(data).stem) + "-model"))),
        "features": "\n".join(f"  - {_flow(feature)}{features._comment(feature)}" for feature in features),
        "left_out": "\n".join(["", *left_out, ""]) if left_out else "",
        "engine": engine,
        "train": "\n".join(f"  {name}: {_flow(value)}" for name, value in defaults_by_rows(rows).items()),
    }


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
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if not isinstance(value, str):
        return str(value).lower()
    if _PLAIN.fullmatch(value):
        return value
    return str(yaml.safe_dump(literal(value), default_style='"', allow_unicode=True, width=math.inf)).rstrip("\n")
