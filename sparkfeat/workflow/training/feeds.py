"""Where the train job's batches come from."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sparkfeat.batch.layout import Layout
from sparkfeat.errors import SparkfeatError, require_extra, warn
from sparkfeat.fitted import FittedFeatures
from sparkfeat.io.delta.log import read_contents
from sparkfeat.io.delta.versions import Snapshot, delta_choice
from sparkfeat.io.formats import find_format
from sparkfeat.io.listing import match_files
from sparkfeat.io.paths import Location, local_path
from sparkfeat.loader.dataset import MANIFEST, Dataset
from sparkfeat.loader.opening import open_source
from sparkfeat.torch import Loader
from sparkfeat.workflow.config import Config, Training
from sparkfeat.workflow.jobs.origins import checksum, is_origin
from sparkfeat.workflow.training.ranks import Ranks

logger = logging.getLogger("sparkfeat")

_PETASTORM_SHUFFLE_ROWS = 100_000
_LOADER_OPTIONS = ("batch_size", "memory_mb", "cache_dir", "cache_mb")


class PetastormFeed:
    """Petastorm behind the methods of `Loader` that the job calls. It can resume only between epochs."""

    def __init__(self, path: Path, fitted: FittedFeatures, batch_size: int, seed: int, ranks: Ranks) -> None:
        require_extra("petastorm", "petastorm")
        if ranks.world_size > 1:
            raise SparkfeatError(
                "Petastorm gives ranks unequal numbers of batches, which hangs distributed training. "
                "Set train.loader to sparkfeat, or train in one process."
            )
        if (format_ := find_format(path)) != "parquet":
            name = "TFRecord" if format_ == "tfrecord" else "a Delta table"
            raise SparkfeatError(f"Petastorm reads only Parquet, and {path} is {name}. Set train.loader to sparkfeat.")
        self._path, self._fitted, self._batch_size, self._seed = path, fitted, batch_size, seed
        source = open_source(path, fitted, ())
        self._rows, self.digest = sum(extent.rows for extent in source.extents), source.digest[:16]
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
            schema_fields=[f"(?i){re.escape(column)}" for column in self._fitted.input_columns],
            transform_spec=make_transform_spec(self._fitted),
            seed=(self._seed + self._epoch) % 2**32,
            workers_count=2,
            results_queue_size=2,
        )
        with BatchedDataLoader(reader, self._batch_size, shuffling_queue_capacity=_PETASTORM_SHUFFLE_ROWS) as batches:
            yield from batches


def training_feed(config: Config, fitted: FittedFeatures, ranks: Ranks) -> Loader | PetastormFeed:
    options = config.train
    if options.loader == "petastorm":
        _require_rows_and_labels(path := _raw_path(config, "train"), fitted, "train")
        return PetastormFeed(local_path(path), fitted, options.batch_size, options.seed, ranks)
    return _loader(config, "train", fitted, ranks, shuffle=True, seed=options.seed)


def evaluation_feed(config: Config, split: str, fitted: FittedFeatures, ranks: Ranks) -> Loader | None:
    return _loader(config, split, fitted, ranks) if split in config.data else None


def loader_options(training: Training, ranks: Ranks) -> dict[str, Any]:
    options = {name: getattr(training, name) for name in _LOADER_OPTIONS}
    place = {"rank": ranks.rank, "world_size": ranks.world_size, "device": ranks.device}
    return options | place | {"pin_memory": ranks.device.type == "cuda"}


def splits_to_prepare(config: Config) -> list[str]:
    """Those that training cannot read as they are. Under torchrun there are none, since every rank would write them."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return []
    tables = {split: config.data[split].pinned({}) for split in unprepared_splits(config)}
    return [split for split, table in tables.items() if not table.plain_format or (config.shuffle and split == "train")]


def unprepared_splits(config: Config) -> list[str]:
    return [split for split in config.data if not (config.prepared(split) / MANIFEST).is_file()]


def pinned_for_training(config: Config, resumed: Mapping[str, Snapshot], ranks: Ranks) -> Config:
    """Gives every rank the same version of each Delta table. An unprepared split keeps its version in `resumed`."""
    latest: dict[Location, Snapshot] = {}
    for split in unprepared_splits(config) if ranks.leads else ():
        choice = config.data[split].delta_choice
        present = config.data[split].pinned({}).snapshot if choice and choice.is_latest else None
        if choice is None or present is None:
            continue
        earlier = resumed.get(split, present)
        if earlier != present and earlier.table == present.table:
            warn(
                f"The checkpoint was trained on version {earlier.version} of {choice.folder}, so this run is too. "
                f"To train on version {present.version}, add --restart."
            )
            present = earlier
        latest.setdefault(choice.folder.resolve(), present)
    return config.pinned(ranks.gather(latest)[0])


def raw_checksums(config: Config, split: str, ranks: Ranks) -> list[Any] | None:
    """A checksum of each file of a split that is read raw, since rows can change under the same footers.

    The ranks share the reading. A prepared dataset has checksums of its own, and a Delta table has its version.
    """
    is_petastorm = split == "train" and config.train.loader == "petastorm"
    if split not in config.data or ((config.prepared(split) / MANIFEST).is_file() and not is_petastorm):
        return None
    if config.data[split].snapshot:
        return None
    files = match_files(config.data[split].path)
    by_rank = ranks.gather(list(map(checksum, files[ranks.rank :: ranks.world_size])))
    return [by_rank[number % ranks.world_size][number // ranks.world_size] for number in range(len(files))]


def _loader(config: Config, split: str, fitted: FittedFeatures, ranks: Ranks, **options: Any) -> Loader:
    path = _best_path(config, split, fitted)
    _require_rows_and_labels(path, fitted, split)
    return Loader(path, fitted, **options, **loader_options(config.train, ranks))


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


def _require_rows_and_labels(path: Location, fitted: FittedFeatures, split: str) -> None:
    source = open_source(path, fitted, ())
    if not source.extents:
        raise SparkfeatError(f"{path} has no rows. Check the path.")
    require_labels(source.layout, fitted, split, str(path))


def require_labels(layout: Layout, fitted: FittedFeatures, split: str, where: str) -> None:
    """`layout` is that of the split's data, which may lack a label or the weight."""
    for feature in fitted.features:
        if feature.is_input or (feature.name in layout.targets if feature.is_label else layout.weights):
            continue
        column = feature.columns[0]
        if feature.is_label:
            raise SparkfeatError(f"Label column {column!r} is not in {where}. Training and its scores need it.")
        if split == "train":
            raise SparkfeatError(f"Weight column {column!r} is not in {where}. Training needs it.")
        logger.info("The %s data has no column %r, so its rows all have the same weight", split, column)
