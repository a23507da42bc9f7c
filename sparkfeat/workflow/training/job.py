"""The train job. It finds the rows of each split in a configuration, and calls `run_training` or `run_retrieval`."""

import os
from typing import Any

from sparkfeat.errors import SparkfeatError, require_extra
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.loader.dataset import MANIFEST, Dataset
from sparkfeat.sources.delta_log import read_contents
from sparkfeat.storage.delta_versions import delta_choice
from sparkfeat.storage.paths import Location
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.jobs.network import imported
from sparkfeat.workflow.jobs.origins import is_origin
from sparkfeat.workflow.jobs.steps import prepare, refresh_prepared
from sparkfeat.workflow.tables import Table
from sparkfeat.workflow.training.checkpoint import Checkpoint
from sparkfeat.workflow.training.train import run_training
from sparkfeat.workflow.training.train_retriever import run_retrieval


def train(
    config: Config, *, restart: bool = False, facts: dict[str, Any] | None = None, trusts_prepared: bool = False
) -> None:
    """Trains, or resumes from the checkpoint, and writes the best epoch's model.

    Args:
        facts: They are added to the metrics.
        trusts_prepared: Whether the caller has made sure that the prepared rows are those of the tables.
    """
    tracker = None
    if config.mlflow:
        require_extra("mlflow", "mlflow")
        from sparkfeat.workflow.training.tracking import Tracker

        tracker = Tracker(config, config.mlflow)
    fitted = config.load_fitted()
    paths = {
        split: _path_to_read(config, split, table, config.encoding(split, fitted), trusts_prepared)
        for split, table in config.pinned().tables.items()
    }
    catalogue = paths.pop("catalogue", None)
    shared: dict[str, Any] = {
        "is_job": True,
        "restart": restart,
        "reading": {},  # A table that has some is read from its prepared rows.
        "events": config.events,
        "warm_start": config.warm_start,
        "tracker": tracker,
        "facts": facts,
    }
    if retrieval := config.retrieval:
        towers: dict[str, Any] = {"query": retrieval.query, "item": retrieval.item, "catalogue": catalogue}
        run_retrieval(fitted, paths, config.output, config.train_options, **towers, **shared)
    else:
        start = {"network": imported(config.network), "vectors": config.vectors}
        run_training(fitted, paths, config.output, config.train_options, **start, **shared)


def refresh_data(config: Config, restart: bool) -> None:
    """Prepares again the splits whose table has changed. Call it before `train`, where Spark may be started."""
    refresh_prepared(config, Checkpoint(config.output, restart, is_job=True).is_cut_short)


def prepare_missing(config: Config) -> None:
    """Prepares the splits that training cannot read as they are. Under torchrun it does not, since every rank would."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return
    unprepared = {split: table.pinned({}) for split, table in config.tables.items() if not config.is_prepared(split)}
    if splits := [split for split, table in unprepared.items() if config.shuffles(split) or not table.plain_format]:
        prepare(config, splits)


def _path_to_read(config: Config, split: str, table: Table, fitted: FittedFeatures, is_trusted: bool) -> Location:
    """The prepared dataset if there is one, or else the raw files. `table` is pinned."""
    if split == "train" and config.train.loader == "petastorm":
        return _raw_path(config, table)
    if not config.is_prepared(split):
        if config.shuffles(split):
            raise SparkfeatError(
                f"shuffle is on, which needs prepared rows. Run `sparkfeat prepare {config.arguments}`."
            )
        return _raw_path(config, table)

    prepared = config.prepared(split)
    dataset = Dataset(prepared, None, ())
    if dataset.encoding.fitted_fingerprint != fitted.fingerprint:
        changed = "the fitted features have"
    elif config.shuffles(split) and not dataset.is_shuffled:
        changed = "the key shuffle has"
    elif not set(config.kept(split)) <= set(dataset.stored_kept):
        changed = f"the key {'retrieval' if config.retrieval else 'train.group'} has"
    elif not (is_trusted or is_origin(table, dataset.origin, fitted, prepared / MANIFEST)):
        changed = f"the name, the files or the options of {table}{' or its events' if table.looked_up else ''} have"
    else:
        return prepared
    raise SparkfeatError(
        f"{prepared} is out of date: {changed} changed. Run `sparkfeat prepare {config.arguments}` again."
    )


def _raw_path(config: Config, table: Table) -> Location:
    if not table.plain_format:
        if table.has_files and not table.options and (choice := delta_choice(table.path)):
            read_contents(choice)  # It says why a table could not be pinned.
        raise SparkfeatError(
            f"There is no plain Parquet, Delta or TFRecord at {table}. Check the path. For other input, run "
            f"`sparkfeat prepare {config.arguments}` first, and leave train.loader at sparkfeat."
        )
    choice = table.as_written.delta_choice
    return choice.folder if choice and choice.is_latest else table.path  # A resumed run may keep an earlier version.
