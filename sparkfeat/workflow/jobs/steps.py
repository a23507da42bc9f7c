"""The job steps that read raw tables: fit, prepare, predict and report.

Each decides what to read and where to write, and leaves the pass over the rows to the `Backend` of the configured
engine.
"""

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from sparkfeat.drift.measure import compare_features
from sparkfeat.errors import SparkfeatError, listed, require_extra, warn
from sparkfeat.events.features import EventFeatures
from sparkfeat.features.base import fit_columns
from sparkfeat.fitted.describe import headline
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.runs import model_events, model_features
from sparkfeat.fitting.fit import columns_to_refit, fit_features, refit_features
from sparkfeat.loader.dataset import MANIFEST, Dataset
from sparkfeat.storage.commit import FolderWrite
from sparkfeat.storage.files import Format, write_whole
from sparkfeat.storage.listing import match_files, would_read
from sparkfeat.storage.paths import Location, overlap
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.config_schema import Drifting
from sparkfeat.workflow.jobs.backend import Backend, LocalBackend, Model
from sparkfeat.workflow.jobs.origins import has_moved_on, is_origin, origin_of
from sparkfeat.workflow.tables import Join, Table, comparable, without_outcomes

logger = logging.getLogger("sparkfeat")

# The folder that `predict` writes has Parquet parts, and a manifest that lists them.
_PREDICTIONS_FORMAT = Format("sparkfeat.predictions", 1)
_PREDICTIONS_MANIFEST = "_predictions.json"
_SUCCESS = "_SUCCESS"
_SPARK_PART = re.compile(r"part-\d+-.*-c\d+(\.\w+)?\.parquet")


def fit(config: Config) -> None:
    started = time.monotonic()
    table, earlier = config.data["train"].pinned({}), config.earlier_fitted()
    logger.info("%s %d features on %s", "Refitting" if earlier else "Fitting", len(config.features), table.description)
    with open_backend(config) as backend:
        if earlier is None:
            engine = backend.engine(table, config.features, fit_columns(config.features))
            fitted = fit_features(config.features, engine, config.storage_dir)
        else:
            engine = backend.engine(table, earlier, columns_to_refit(earlier))
            fitted = refit_features(earlier, engine, config.keep_for, config.storage_dir, config.update_only)
    fitted._lineage = replace(fitted._lineage, derivation=table.derivation, snapshot=table.snapshot or engine.snapshot)
    fitted.save(config.features_folder)
    logger.info("%s Took %.0f s. Wrote %s", headline(fitted.fits), time.monotonic() - started, config.features_folder)


def prepare(config: Config, splits: list[str] | None = None) -> None:
    fitted = config.load_fitted()
    config = config.pinned()
    with open_backend(config) as backend:
        for split in config.tables if splits is None else splits:
            prepare_table(config, split, fitted, backend)


def prepare_table(config: Config, split: str, fitted: FittedFeatures, backend: Backend) -> None:
    """`config` is pinned."""
    table, target, encoding = config.tables[split], config.prepared(split), config.encoding(split, fitted)
    logger.info("Encoding %s into %s", table.description, target)
    origin = origin_of(table, encoding, backend)
    backend.write_dataset(table, encoding, target, config.shuffles(split), origin, config.kept(split))


def refresh_prepared(config: Config, is_cut_short: bool) -> None:
    """Before training: prepares the splits again whose Delta or catalog table has other rows by now.

    Such a table may get a commit every minute, so a refusal could leave no moment in which to train.

    Args:
        is_cut_short: Whether the training resumes before its end. It then keeps the rows that it began with.
    """
    if os.environ.get("RANK", "0") != "0":
        return
    splits = [split for split in config.tables if config.is_prepared(split)]
    if is_cut_short:
        splits = [split for split in splits if split == "test"]
    moved = _moved_splits(config, splits) if splits else []
    if moved and int(os.environ.get("WORLD_SIZE", 1)) > 1:  # The other ranks may be reading them already.
        raise SparkfeatError(
            f"{config.prepared(moved[0])} is out of date: {config.tables[moved[0]]} or its events have other rows by "
            f"now. Run `sparkfeat prepare {config.arguments}` again. If a table keeps changing, name one version of it."
        )
    if moved:
        logger.info("The rows of %s have changed since they were prepared", listed(moved))
        prepare(config, moved)


def _moved_splits(config: Config, splits: list[str]) -> list[str]:
    """It leaves out those that training refuses anyway, such as a split whose name or features have changed."""
    fitted = config.load_fitted()
    moved = []
    digests: dict[str, str | None] = {}  # The splits of a split by time are of one table.

    def rows_digest(encoding: FittedFeatures, table: Table) -> str | None:
        key = repr([table.name, table.options])
        if key not in digests:
            digests[key] = _rows_digest(config, table, encoding)
        return digests[key]

    tables = config.pinned().tables
    for split in splits:
        table, folder, encoding = tables[split], config.prepared(split), config.encoding(split, fitted)
        dataset = Dataset(folder, None, ())
        has_same_fit = dataset.encoding.fitted_fingerprint == encoding.fingerprint
        if not (has_same_fit and is_origin(table, dataset.origin, encoding, folder / MANIFEST)):
            continue
        answer = has_moved_on(table, dataset.origin, partial(rows_digest, encoding))
        if answer is None:
            warn(f"{table.as_written} cannot be read from here, so training takes the rows that are in {folder}.")
        elif answer:
            moved.append(split)
    return moved


def _rows_digest(config: Config, table: Table, fitted: FittedFeatures) -> str | None:
    """None if this machine has no Spark, or no way to the table."""
    try:
        with open_backend(config) as backend:
            return backend.rows_digest(table, fitted)
    except (SparkfeatError, ModuleNotFoundError) as error:
        logger.info("Cannot read %s: %s", table, error)
        return None


def predict(
    config: Config, data: str | None, output: Location | None, run: Location | None = None, network: Any = None
) -> None:
    """`run` is by default the configuration's output. `network` is as in `Predictor.load`."""
    run = run or config.output
    if output is not None and output.exists():
        raise SparkfeatError(f"There is something at {output} already. Give a new folder.")
    write_predictions(config, newest_table(config, data), output or run / "predictions", run, network)


def write_predictions(config: Config, table: Table, target: Location, run: Location, network: Any) -> None:
    """Scores the table with a run, and replaces the predictions in `target`."""
    for other in [table, *config.tables.values(), *config.data["train"].looked_up]:
        if other.is_path and (overlap(other.path, target) or would_read(other.path, target / "part-0.snappy.parquet")):
            raise SparkfeatError(
                f"The predictions in {target} would overlap the data in {other}. Give another --output."
            )
    model = Model(run, model_features(run), network)
    require_joins_of_training(model, table)
    table = table.pinned({})
    logger.info("Scoring %s", table)
    with open_backend(config) as backend:
        if config.retrieval:
            write = partial(backend.write_recommendations, table, model, config.retrieval)
        else:
            write = partial(backend.write_predictions, table, model)
        rows = _replace_predictions(target, write)
    logger.info("Wrote %s rows to %s", f"{rows:,}", target)


def prediction_marks(folder: Location) -> list[Location]:
    """The files that tell which predictions a folder holds, and that they are whole."""
    return [folder / _PREDICTIONS_MANIFEST, folder / _SUCCESS]


def _replace_predictions(folder: Location, write_parts: Callable[[Location], int]) -> int:
    """The earlier predictions stay until the new ones are all written, and no other file is touched.

    `write_parts` writes Parquet into a new folder, and returns the number of rows. So does this.
    """
    write = FolderWrite(folder / _PREDICTIONS_MANIFEST, _PREDICTIONS_FORMAT, lambda manifest: manifest["files"])
    if write.before is None:
        _refuse_other_parts(folder)
    with write:
        draft = write.pending / "rows"
        rows = write_parts(draft)
        (folder / _SUCCESS).unlink(missing_ok=True)  # For a moment, the folder will hold both sets of rows.
        names = write.place(match_files(draft))
        write.commit(_PREDICTIONS_FORMAT.dump({"rows": rows, "files": names}))
    write_whole(folder / _SUCCESS, b"")
    return rows


def _refuse_other_parts(folder: Location) -> None:
    """Spark's parts that no manifest lists would be read together with the predictions."""
    for path in folder.iterdir() if folder.exists() else ():
        if _SPARK_PART.fullmatch(path.name):
            raise SparkfeatError(
                f"{folder} holds {path.name}, which {_PREDICTIONS_MANIFEST} does not list. Move it, or give --output."
            )


def report(config: Config, data: str | None) -> list[str]:
    """Returns the features that drifted."""
    table, fitted = newest_table(config, data).pinned({}), config.of_requests(config.load_fitted())
    settings = config.drift or Drifting()
    of_item = set(config.retrieval.item) - set(config.retrieval.query) if config.retrieval else set()
    ignore = [name for name in settings.ignore or () if name not in of_item]
    logger.info("Comparing %s with the fitted data", table)
    with open_backend(config) as backend:
        engine = backend.engine(table, fitted, fitted._input_columns)
        drift = compare_features(fitted, engine, settings.threshold, ignore=ignore)
    write_whole(config.output / "report.json", drift.to_json().encode() + b"\n")
    write_whole(config.output / "report.html", drift.to_html().encode())
    logger.info("Drifted: %s. Wrote %s", listed(drift.drifted) or "none", config.output / "report.html")
    return drift.drifted


@contextlib.contextmanager
def open_backend(config: Config) -> Iterator[Backend]:
    if config.engine == "local":
        if config.data["train"].stages:
            raise SparkfeatError(f"{config.path} has stages, which need `engine: spark`. Or write them as `events`.")
        yield LocalBackend()
        return
    try:
        require_extra("spark", "pyspark")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}\nTo work without Spark, add --engine local.", name=error.name) from None
    from sparkfeat.workflow.jobs.session import spark_session
    from sparkfeat.workflow.jobs.spark import SparkBackend

    with spark_session(config.spark) as spark, contextlib.closing(SparkBackend(spark)) as backend:
        yield backend


def newest_table(config: Config, data: str | None) -> Table:
    """Rows that need no label. A split's own options, such as the filter that makes it, never apply to other data."""
    if data is not None:
        table = replace(config.data["train"], name=data, options=config.input, period=None)
    else:
        table = config.new_data or list(config.data.values())[-1]
    return replace(table, limits=(), join=table.join and table.join.without_outcomes())


def with_events_of(run: Location, config: Config, table: Table) -> Table:
    """New rows for a run that may have been trained with other events than the configuration now has."""
    trained = _input_events(run)
    return replace(table, join=join_of_run(trained, run, config, table)) if trained and table.join else table


def join_of_run(events: EventFeatures, run: Location, config: Config, table: Table) -> Join:
    """Joins a run's own events to `table`, from the configuration's tables of the same names."""
    tables = config.event_tables | (table.join.tables if table.join else {})
    for own in events.tables:
        if own.name not in tables:
            raise SparkfeatError(
                f"The model in {run} reads columns from its events, which need the table {own.name!r}, "
                f"but {config.path} has none of that name. Keep it under events.tables."
            )
    return Join(events, {own.name: tables[own.name] for own in events.tables})


def _input_events(run: Location) -> EventFeatures | None:
    kept = model_events(run)
    return without_outcomes(EventFeatures.from_dict(kept)) if kept else None


def require_joins_of_training(model: Model, table: Table) -> None:
    """`table` is without its outcomes."""
    require_stages_of_training(model, table)
    _require_events_of_training(model, table)


def require_stages_of_training(model: Model, table: Table) -> None:
    """Another delay gives columns of the same names. With no stages, the rows bring the columns themselves."""
    derivations = [model.fitted._lineage.derivation, table.derivation]
    trained, now = ((comparable(derivation) or {}).get("stages") for derivation in derivations)
    if trained and (now or table.join) and trained != now:
        raise SparkfeatError(
            f"The model in {model.run} was trained with other stages than the configuration now has: {trained}. "
            "Restore those, or fit and train again."
        )


def _require_events_of_training(model: Model, table: Table) -> None:
    """Likewise. The outcomes may differ, since none is computed."""
    trained = _input_events(model.run)
    if not trained or not (table.join or table.stages):
        return
    now = table.join.events if table.join else None
    if now is None or now._plan != trained._plan:
        raise SparkfeatError(
            f"The model in {model.run} was trained with other events than the configuration now has:\n{trained}\n"
            "Restore those, or fit and train again."
        )
