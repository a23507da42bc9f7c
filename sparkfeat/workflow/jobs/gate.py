"""The gate: compares a run with an earlier one on the same labelled rows, on either engine.

The rows, their labels and their slices are the configuration's. A run that was trained with other events than the
configuration now has gets a join of its own, whose columns are added to the same rows under other names.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sparkfeat.errors import SparkfeatError, require_extra
from sparkfeat.events.entries import Entry
from sparkfeat.events.features import EventFeatures
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.metrics.comparison import Comparison
from sparkfeat.metrics.keys import key_columns
from sparkfeat.storage.delta_versions import Snapshot
from sparkfeat.storage.files import write_whole
from sparkfeat.storage.paths import Location
from sparkfeat.torch.comparison import Pair, Side
from sparkfeat.torch.evaluation import reading_only
from sparkfeat.torch.lookup import derived_inputs
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.jobs.backend import Backend, Model
from sparkfeat.workflow.jobs.evaluate import labelled_table, load_model, question_of
from sparkfeat.workflow.jobs.local_rows import DerivedSource
from sparkfeat.workflow.jobs.steps import join_of_run, open_backend, require_stages_of_training
from sparkfeat.workflow.tables import Join, Table, without_outcomes

logger = logging.getLogger("sparkfeat")

_PREFIXES = ("sparkfeat_run_", "sparkfeat_against_")  # Of the columns of a run's own join.
_HIDDEN = "sparkfeat_configured_"


def gate(
    config: Config,
    against: Location,
    data: str | None = None,
    run: Location | None = None,
    network: Any = None,
    against_network: Any = None,
    is_served: bool = False,
) -> Comparison:
    """Writes comparison.json and comparison.html into `run`, which is by default the configuration's output.

    `network` and `against_network` are as in `Predictor.load`. With the key `mlflow`, MLflow gets the result too.
    If `against` is served, labels on which it does worse than chance are taken for spoiled.
    """
    if config.mlflow:
        require_extra("mlflow", "mlflow")
    run = run or config.output
    (run / "comparison.json").unlink(missing_ok=True)  # After an error, no earlier verdict may stand for this one.
    (run / "comparison.html").unlink(missing_ok=True)
    latest: dict[Location, Snapshot] = {}
    table = labelled_table(config, data).pinned(latest)
    folders = (run, against)
    models = [load_model(run, network), load_model(against, against_network)]
    sides = [Side.of(model, question_of(model, config)) for model in models]

    joins = {}
    for number, (folder, prefix) in enumerate(zip(folders, _PREFIXES, strict=True)):
        side = sides[number]
        require_stages_of_training(Model(folder, side.model.fitted, None), table)
        _require_configured_outcomes(side, folder, table)
        is_like_other = models[0].events == models[1].events
        if join := _own_join(side, folder, config, table, is_like_other):
            joins[prefix] = join.with_tables(lambda events: events.pinned(latest)), side.model.fitted
            derived = derived_inputs(join.events, side.predictor._inputs)
            sides[number] = side.reading({name: prefix + name for name in derived})
    pair = Pair(sides, key_columns("group", config.evaluate.group), config.evaluate.metric)

    logger.info("Comparing %s with %s on %s", run, against, table.description)
    with open_backend(config) as backend:
        stored = [name for name in pair.columns if not name.startswith(_PREFIXES)]
        fitted = _read_alike(reading_only(models[0].fitted, stored), models[1].fitted)
        rows = backend.rows(table, fitted, stored)
        for prefix, (join, fitted) in joins.items():
            rows = _with_join(backend, rows, table, join, fitted, prefix)
        comparison = pair.compare(rows)

    sources: dict[str, Any] = {"run": str(run), "against": str(against), "data": table.description}
    sources["data_version"] = table.snapshot.version if table.snapshot else None
    sources["run_digest"], sources["against_digest"] = (model._run[1] for model in models if model._run)
    comparison = replace(comparison, sources=sources, trusts_earlier=is_served)
    write_whole(run / "comparison.html", comparison.to_html().encode())
    write_whole(run / "comparison.json", comparison.to_json().encode() + b"\n")
    logger.info("Wrote %s", run / "comparison.html")
    if config.mlflow:
        from sparkfeat.workflow.training.tracking import log_comparison

        log_comparison(config, run, comparison)
    return comparison


def _require_configured_outcomes(side: Side, folder: Location, table: Table) -> None:
    """With another horizon, say, a label of the same name is another label."""
    if not (side.model.events and table.join):
        return
    for column in side.label_columns.values():
        trained, now = (_entry_of(events, column) for events in (side.model.events, table.join.events))
        if trained != now:
            raise SparkfeatError(
                f"The label {column!r} is {now or 'a stored column'} in the configuration, but the model in {folder} "
                f"learnt {trained or 'a stored column'}, so they cannot be compared. Give a run with the same label."
            )


def _entry_of(events: EventFeatures, column: str) -> Entry | None:
    return next((entry for entry in events.entries if column in [output.name for output in entry._outputs]), None)


def _own_join(side: Side, folder: Location, config: Config, table: Table, is_like_other: bool) -> Join | None:
    """None if the configuration's rows have the run's inputs as it was trained on them."""
    events = side.model.events and without_outcomes(side.model.events)
    if not events or not derived_inputs(events, side.predictor._inputs):
        return None
    configured = table.join and without_outcomes(table.join.events)
    if configured and configured._plan == events._plan:
        return None
    if is_like_other and not (table.join or table.stages):  # The rows were joined beforehand, and suit both.
        return None
    return join_of_run(events, folder, config, table)


def _read_alike(new: FittedFeatures, earlier: FittedFeatures) -> FittedFeatures:
    """The features by which text is parsed. A column of other types in the two runs is left to their encoders."""
    types = earlier._source_types
    differing = {name for name, type_ in new._source_types.items() if types.get(name, type_) != type_}
    return new._without(feature.name for feature in new.features if differing.intersection(feature.columns))


def _with_join(backend: Backend, rows: Any, table: Table, join: Join, fitted: FittedFeatures, prefix: str) -> Any:
    """The rows of `table` with the columns of another join, whose names get the prefix."""
    if hasattr(rows, "mapInArrow"):
        from sparkfeat.workflow.jobs.spark_rows import with_events

        configured = table.join.events.columns if table.join else []
        hidden = _renamed(rows, configured, _HIDDEN)
        joined = _renamed(with_events(rows.sparkSession, hidden, join, fitted), join.events.columns, prefix)
        return joined.toDF(*(name.removeprefix(_HIDDEN) for name in joined.columns))

    # Each of the two has a value for every stored row, in the stored order.
    own = backend.rows(replace(table, join=join, period=None, limits=()), fitted, join.events.columns)
    if not isinstance(rows, DerivedSource):
        rows = DerivedSource(rows, {}, own._is_kept)
    if len(own._is_kept) != len(rows._is_kept):
        raise SparkfeatError(f"{table} changed while it was read. Run the job again once it is written.")
    added = {name: rows._added[name].chunk(0) for name in rows._added.column_names}
    added |= {prefix + name: own._added[name].chunk(0) for name in own._added.column_names}
    return DerivedSource(rows.stored, added, rows._is_kept)


def _renamed(df: Any, names: Sequence[str], prefix: str) -> Any:
    return df.toDF(*(prefix + name if name in names else name for name in df.columns))
