"""The keys of a configuration that have to do with time: `stages`, `split` and `data.events`."""

import datetime
import re
from dataclasses import replace
from itertools import pairwise
from typing import Any

from sparkfeat.columns.arrays import name_list
from sparkfeat.columns.fields import holds
from sparkfeat.errors import SparkfeatError, listed
from sparkfeat.events.durations import microseconds
from sparkfeat.features import TargetEncoded
from sparkfeat.features.base import Feature
from sparkfeat.workflow.config_schema import STAGES, ConfigFile, HistoryStage, RollingStage, Split, Stage, convert
from sparkfeat.workflow.tables import Period, Table
from sparkfeat.workflow.yaml_file import Place

_DRAWING = "uuid|rand|randn|random|monotonically_increasing_id"  # Spark's functions that differ from run to run.


def with_time(tables: dict[str, Table], written: ConfigFile, top: Place) -> dict[str, Table]:
    """The tables of rows by their keys under `data`, cut by `split` and with the stages that add their columns."""
    rows = {name: table for name, table in tables.items() if name != "events"}
    stages = tuple(_stage(entry, top / "stages" / index) for index, entry in enumerate(written.stages))
    for index, stage in enumerate(stages):
        _require_known_labels(stage, written.features, top / "stages" / index)
    if "events" in tables and not stages:
        raise (top / "data" / "events").error("data.events is what stages look up, but there are no stages. Add some.")
    if stages and "events" not in tables and rows.keys() & {"validation", "test"}:
        raise (top / "stages").error(
            "The stages need all the events in one table, but the splits are separate tables. "
            "Give data.events, or give only data.train and cut it with split."
        )
    if stages:
        events = tables.get("events", tables["train"])
        rows = {name: replace(table, stages=stages, events=events) for name, table in rows.items()}
    if written.split is None:
        return rows
    if rows.keys() & {"validation", "test"}:
        raise (top / "split").error(
            "split cuts data.train into all the splits. Take data.validation and data.test out."
        )
    periods = _periods(convert(written.split, Split, top / "split"), top / "split")
    return rows | {name: replace(rows["train"], period=period) for name, period in periods.items()}


def require_stored_folds(feature: Feature, table: Table) -> None:
    """Each job runs the table's SQL anew. A row that changed its fold would be encoded from its own label."""
    if not isinstance(feature, TargetEncoded) or feature.fold_by is None:
        return
    drawn = rf"\b({_DRAWING})\s*\([^,]*?\)(\s+as)?\s+`?{re.escape(feature.fold_by)}\b"
    if found := re.search(drawn, str(table.options.get("sql", "")), re.IGNORECASE):
        raise SparkfeatError(
            f"Feature {feature.name!r} folds by {feature.fold_by!r}, which {found[1]}() makes anew each time the table "
            "is read. Rows would then see their own labels. Store the column, or make it a hash of other columns."
        )


def as_moment(text: str) -> datetime.datetime:
    """A time with no zone is taken as it stands, which for a column with a zone is UTC."""
    moment = datetime.datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)


def _stage(entry: Any, place: Place) -> Stage:
    kind = entry.get("kind") if isinstance(entry, dict) else None
    if not isinstance(kind, str) or kind not in STAGES:
        raise place.error(f"{place} must be a mapping whose kind is one of {listed(STAGES)}, but is {entry!r:.200}.")
    stage: Stage = convert(entry, STAGES[kind], place)
    with place.blamed():
        microseconds(str(place / "delay"), stage.delay or "0s")
        for window in name_list(stage.windows) if isinstance(stage, RollingStage) else ():
            microseconds(f"Each of {place / 'windows'}", window, least=1)
    return stage


def _require_known_labels(stage: Stage, features: list[Any], place: Place) -> None:
    """A label is seldom known at its row's own time, so a stage that reads one must say when it is."""
    if stage.knownAtCol is not None or stage.delay is not None:
        return
    assert isinstance(stage, HistoryStage | RollingStage)
    inputs = [stage.inputCol] if isinstance(stage, HistoryStage) else name_list(stage.inputCols)
    specs = [spec for spec in features if isinstance(spec, dict)]  # Any other entry is refused later.
    labels = [spec.get("column") if spec.get("kind") == "label" else spec.get("target") for spec in specs]
    for label in labels:
        if isinstance(label, str) and any(name == label or holds(name, label) for name in inputs):
            raise place.error(
                f"{place} reads the label {label!r} of earlier rows, but does not say when a label becomes known. "
                "Give knownAtCol, or a delay such as 30d. If it is known at once, give delay: 0s."
            )


def _periods(split: Split, place: Place) -> dict[str, Period]:
    bounds = {"validation": split.validation_from, "test": split.test_from}
    starts = {name: start for name, start in bounds.items() if start is not None}
    if not starts:
        raise place.error("split needs validation_from, test_from or both. Add one.")
    ordered: list[Any] = []
    for name, start in starts.items():
        try:
            ordered.append(as_moment(start) if isinstance(start, str) else start)
        except ValueError:
            raise (place / f"{name}_from").error(
                f"split.{name}_from must be a number or a time such as 2024-07-01T16:00Z, but is {start!r}."
            ) from None
    for earlier, later in pairwise(ordered):
        if isinstance(earlier, datetime.datetime) != isinstance(later, datetime.datetime) or earlier >= later:
            raise place.error("split.validation_from must be before split.test_from, and both times or both numbers.")
    spans = pairwise([None, *starts.values(), None])
    return {name: Period(split.column, *span) for name, span in zip(["train", *starts], spans, strict=True)}
