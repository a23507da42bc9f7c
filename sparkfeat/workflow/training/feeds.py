"""Where the train job's batches come from."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sparkfeat.errors import SparkfeatError, require_extra
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.loader.dataset import MANIFEST, Dataset
from sparkfeat.sources.delta_log import read_contents
from sparkfeat.sources.open import find_format
from sparkfeat.storage.delta_versions import Snapshot, delta_choice
from sparkfeat.storage.paths import Location, local_path
from sparkfeat.workflow.config import Config, Training
from sparkfeat.workflow.jobs.origins import is_origin
from sparkfeat.workflow.training.checkpoint import Checkpoint
from sparkfeat.workflow.training.ranks import Ranks
from sparkfeat.workflow.training.splits import Split, require_labels

PETASTORM_SHUFFLE_ROWS = 100_000
_LOADER_OPTIONS = ("batch_size", "memory_mb", "cache_dir", "cache_mb")


class PetastormFeed:
    """Petastorm behind the methods of `Loader` that the job calls. It can resume only between epochs."""

    def __init__(self, path: Path, fitted: FittedFeatures, rows: int, batch_size: int, seed: int) -> None:
        self._path = path
        self._fitted = fitted
        self._rows = rows
        self._batch_size = batch_size
        self._seed = seed
        self._epoch = 0

    def __len__(self) -> int:
        return -(-self._rows // self._batch_size)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        from sparkfeat.petastorm import make_batch_reader, make_transform_spec  # noqa: I001
        from petastorm.pytorch import BatchedDataLoader

        reader = make_batch_reader(
            f"file://{self._path}",
            schema_fields=[f"(?i){re.escape(column)}" for column in self._fitted._input_columns],
            transform_spec=make_transform_spec(self._fitted),
            seed=(self._seed + self._epoch) % 2**32,
            workers_count=2,
            results_queue_size=2,
        )
        with BatchedDataLoader(reader, self._batch_size, shuffling_queue_capacity=PETASTORM_SHUFFLE_ROWS) as batches:
            yield from batches


def open_splits(config: Config, fitted: FittedFeatures, ranks: Ranks) -> dict[str, Split]:
    splits = {}
    for name in config.data:
        if name == "train" and config.train.loader == "petastorm":
            _require_petastorm(path := _raw_path(config, name), ranks)
        else:
            path = _best_path(config, name, fitted)
        splits[name] = split = Split.of(path, fitted)
        if not split.rows:
            raise SparkfeatError(f"{path} has no rows. Check the path.")
        require_labels(split.source.layout, fitted, name, str(path))
    return splits


def loader_options(training: Training, ranks: Ranks) -> dict[str, Any]:
    options = {name: getattr(training, name) for name in _LOADER_OPTIONS}
    place = {"rank": ranks.rank, "world_size": ranks.world_size, "device": ranks.device}
    return options | place | {"pin_memory": ranks.device.type == "cuda"}


def splits_to_prepare(config: Config) -> list[str]:
    """Those that training cannot read as they are. Under torchrun there are none, since every rank would write them."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return []
    tables = {split: config.data[split].pinned({}) for split in _unprepared_splits(config)}
    return [split for split, table in tables.items() if not table.plain_format or (config.shuffle and split == "train")]


def _unprepared_splits(config: Config) -> list[str]:
    return [split for split in config.data if not (config.prepared(split) / MANIFEST).is_file()]


def pinned_for_training(config: Config, checkpoint: Checkpoint, ranks: Ranks) -> Config:
    """Gives every rank the same version of each Delta table. An unprepared split may keep that of the checkpoint."""
    latest: dict[Location, Snapshot] = {}
    for split in _unprepared_splits(config) if ranks.leads else ():
        choice = config.data[split].delta_choice
        present = config.data[split].pinned({}).snapshot if choice and choice.is_latest else None
        if choice and present and choice.folder.resolve() not in latest:
            latest[choice.folder.resolve()] = checkpoint.version_to_read(split, choice.folder, present)
    return config.pinned(ranks.gather(latest)[0])


def _best_path(config: Config, split: str, fitted: FittedFeatures) -> Location:
    """The prepared dataset if there is one, or else the raw files."""
    table, prepared = config.data[split], config.prepared(split)
    must_be_shuffled = config.shuffle and split == "train"
    if not (prepared / MANIFEST).is_file():
        if must_be_shuffled:
            raise SparkfeatError(f"shuffle is on, which needs prepared rows. Run `sparkfeat prepare {config.path}`.")
        return _raw_path(config, split)
    dataset = Dataset(prepared, None, ())
    if dataset.encoding.fitted_fingerprint != fitted.fingerprint:
        changed = "the fitted features have"
    elif must_be_shuffled and not dataset.is_shuffled:
        changed = "the key shuffle has"
    elif not is_origin(table, dataset.origin, fitted, prepared / MANIFEST):
        changed = f"the name, the files or the options of {table}{' or its events' if table.events else ''} have"
    else:
        return prepared
    raise SparkfeatError(f"{prepared} is out of date: {changed} changed. Run `sparkfeat prepare {config.path}` again.")


def _raw_path(config: Config, split: str) -> Location:
    table = config.data[split]
    if not table.plain_format:
        if table.has_files and not table.options and (choice := delta_choice(table.path)):
            read_contents(choice)  # It says why a table could not be pinned.
        raise SparkfeatError(
            f"There is no plain Parquet, Delta or TFRecord at {table}. Check the path. For other input, run "
            f"`sparkfeat prepare {config.path}` first, and leave train.loader at sparkfeat."
        )
    return table.path


def _require_petastorm(path: Location, ranks: Ranks) -> None:
    require_extra("petastorm", "petastorm")
    if ranks.world_size > 1:
        raise SparkfeatError(
            "Petastorm gives ranks unequal numbers of batches, which hangs distributed training. "
            "Set train.loader to sparkfeat, or train in one process."
        )
    if (format_ := find_format(local_path(path))) != "parquet":
        name = "TFRecord" if format_ == "tfrecord" else "a Delta table"
        raise SparkfeatError(f"Petastorm reads only Parquet, and {path} is {name}. Set train.loader to sparkfeat.")
