"""A run's splits: how they are opened and checked, and how their rows reach the training loop.

Most rows are read where they lie. Two kinds are first written into the run's folder, as encoded datasets:

- `prepared/` gets rows that come as a stream: a Spark DataFrame, CSV, JSON, a query, or files with options about
  their values. They are then parsed and encoded once, for all epochs and all ranks.
- `shuffled/` gets the training rows if some must be held out or left out, or if a loader could not mix them well.
"""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sparkfeat.columns.arrays import is_polars, is_table
from sparkfeat.errors import SparkfeatError, listed, require_extra
from sparkfeat.events.features import EventFeatures
from sparkfeat.features.base import input_columns
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import Rows, count_rows, take_rows
from sparkfeat.loader.dataset import MANIFEST, Dataset, commit_dataset, open_dataset, shuffled_here, write_parts
from sparkfeat.loader.raw import open_rows
from sparkfeat.loader.rows import EncodedRows
from sparkfeat.sources.base import GroupedSource, Source
from sparkfeat.sources.open import find_format, is_path, open_source
from sparkfeat.sources.parsed import VALUE_OPTIONS
from sparkfeat.storage.digests import json_digest
from sparkfeat.storage.paths import Location, local_path, locate
from sparkfeat.torch import Loader
from sparkfeat.workflow.config_schema import Training
from sparkfeat.workflow.jobs.backend import encode_table
from sparkfeat.workflow.training.known_rows import Choice
from sparkfeat.workflow.training.ranks import Ranks

logger = logging.getLogger("sparkfeat")

CHUNK_BYTES = 16 << 20  # For a pass over a split's source.

_PETASTORM_SHUFFLE_ROWS = 100_000
_SAMPLED_GROUPS = 32
_BLOCK_ROWS = 4_096
_SORTED_SHARE = 0.1  # A label is sorted if a row's position in the table explains more of its variance than this.


@dataclass(frozen=True)
class Split:
    data: Source | Location  # Raw rows, or the folder of a dataset.
    fitted: FittedFeatures
    source: EncodedRows

    @classmethod
    def of(cls, data: Source | Location, fitted: FittedFeatures, keep: Iterable[str] = ()) -> "Split":
        """`keep` names the columns that its batches have as they are."""
        return cls(data, fitted, open_rows(data, fitted, keep))

    @property
    def raw_path(self) -> Location | None:
        return self.data.root if isinstance(self.data, Source) else None

    @property
    def reading_marks(self) -> list[Any]:
        """How the features read the text in raw rows, if they do. Neither the fingerprint nor the digest tells that."""
        return [self.fitted.reading] if self.fitted.reading and isinstance(self.data, Source) else []

    @property
    def rows(self) -> int:
        return sum(extent.rows for extent in self.source.extents)

    def loader(self, options: Training, ranks: Ranks, shuffle: bool = False) -> Loader:
        loader = Loader(
            self.data,
            self.fitted,
            batch_size=options.batch_size,
            shuffle=shuffle,
            seed=options.seed,
            rank=ranks.rank,
            world_size=ranks.world_size,
            keep=list(self.source.kept),
            memory_mb=options.memory_mb,
            pin_memory=ranks.device.type == "cuda",
            device=ranks.device,
            cache_dir=options.cache_dir,
            cache_mb=options.cache_mb,
        )
        loader._remember_rows()
        return loader


def open_split(
    name: str,
    data: Any,
    reading: Mapping[str, Any],
    fitted: FittedFeatures,
    events: EventFeatures | None,
    output: Location,
    ranks: Ranks,
    checks_labels: bool,
    keep: Sequence[str] = (),
) -> Split:
    """Any error says which split it is about. `checks_labels` refuses a label that has one value."""
    try:
        readable = _readable(data, reading, fitted, events, output / "prepared" / name, ranks, keep)
        has_columns = not isinstance(readable, Source) or readable.columns
        split = Split.of(readable, fitted, keep) if has_columns else None
        if split is None or not split.rows:
            raise SparkfeatError(f"The {name} data has no rows. Check its path, and how it was cut or filtered.")
        _require_label_columns(name, split)
        if checks_labels:
            _require_varied_labels(name, split)
    except SparkfeatError as error:
        if f"{name} data" in str(error):
            raise
        raise type(error)(f"In the {name} data: {str(error).removeprefix('The table: ')}") from None
    return split


def is_raw_path(data: Any) -> bool:
    """Whether the reading options about files apply to it."""
    return is_path(data) and not (locate(data) / MANIFEST).is_file()


def _readable(
    data: Any,
    reading: Mapping[str, Any],
    fitted: FittedFeatures,
    events: EventFeatures | None,
    prepared: Location,
    ranks: Ranks,
    keep: Sequence[str],
) -> Source | Location:
    """The rows in a form that a loader can jump around in. A stream is encoded into `prepared` for that."""
    if hasattr(data, "mapInArrow"):
        from sparkfeat.spark.dataset import write_encoded

        _require_joined(data.columns, fitted, events)
        ranks.on_leader(lambda: write_encoded(fitted, data, prepared, keep=keep, overwrite=True))
        return prepared
    if is_path(data) and not is_raw_path(data):
        return locate(data)
    options = {name: value for name, value in reading.items() if is_path(data) or name in VALUE_OPTIONS}
    source = open_source(data, fitted, list(dict.fromkeys([*fitted._input_columns, *keep])), options)
    _require_joined(source.columns, fitted, events)
    is_in_memory = is_table(data) and not is_polars(data, "LazyFrame")
    if is_in_memory or isinstance(source, GroupedSource):
        return source
    ranks.on_leader(lambda: encode_table(source, fitted, prepared, shuffle=False, origin=None, keep=keep))
    return prepared


def _require_joined(columns: Sequence[Any], fitted: FittedFeatures, events: EventFeatures | None) -> None:
    """A weight may be missing from held-out rows. A table with no columns has no rows, and is refused for that."""
    if events is None or not columns:
        return
    needed = input_columns(feature for feature in fitted.features if feature._is_input or feature._is_label)
    present = {str(column).lower() for column in columns}  # Spark and Parquet find a column in any case.
    missing = [column for column in events.columns if column in needed and column.lower() not in present]
    if missing:
        raise SparkfeatError(
            f"The rows lack {listed(missing)}, which the event features add. Training does not join them. "
            "Give the rows that events.join or EventJoiner returned."
        )


def _require_label_columns(name: str, split: Split) -> None:
    layout = split.source.layout  # It lacks each label or weight whose column the data lacks.
    for feature in split.fitted.features:
        if feature._is_input or (feature.name in layout.targets if feature._is_label else layout.weights):
            continue
        column = feature.columns[0]
        if feature._is_label:
            raise SparkfeatError(f"Label column {column!r} is not in the {name} data. Training and its scores need it.")
        if name == "train":
            raise SparkfeatError(f"Weight column {column!r} is not in the {name} data. Training needs it.")
        logger.info("The %s data has no column %r, so its rows all have the same weight", name, column)


def _require_varied_labels(name: str, split: Split) -> None:
    """It reads training rows only until each label has shown two values. It reads, and so checks, all others."""
    fitted = split.fitted
    label_keys = fitted.layout.label_keys
    firsts: dict[str, torch.Tensor] = {}
    constant = list(label_keys)
    for batch in Loader(split.data, fitted, batch_size=4_096, rank=0, world_size=1):
        for label in list(constant):
            y = batch[label_keys[label]]
            if (y != firsts.setdefault(label, y[0])).any():
                constant.remove(label)
        if name == "train" and not constant:
            return
    if constant and name != "test":
        label = constant[0]
        task = fitted.layout.targets[label].task
        value = fitted.decode_label(firsts[label][None].numpy(), label).tolist()[0]
        raise SparkfeatError(
            f"Label {label!r} has a single {'value' if task == 'regression' else 'class'} in the {name} data: "
            f"{value!r}. Shuffle the rows before you split them, or give more."
        )


def own_chunks(source: EncodedRows, ranks: Ranks) -> Iterator[Rows]:
    """This rank's share of one pass over the rows."""
    return source.read_groups(range(ranks.rank, len(source.extents), ranks.world_size), CHUNK_BYTES)


def needs_mixing(split: Split, options: Training) -> bool:
    """Whether a loader's shuffle, which sees one window of rows at a time, would leave the batches unlike the table."""
    source = split.source
    if source.is_shuffled:
        return False
    if options.loader == "petastorm":
        return split.rows > _PETASTORM_SHUFFLE_ROWS and _is_sorted_by_label(source)
    window_bytes = (options.memory_mb << 20) // 4
    sizes = [extent.rows * extent.row_bytes for extent in source.extents]
    if sum(sizes) <= window_bytes:
        return False
    return 2 * max(sizes) > window_bytes or _is_sorted_by_label(source)


def copy_rows(split: Split, holdout: float, folder: Location) -> dict[str, Location]:
    """Writes the datasets `train` and, with a `holdout`, `validation` into the folder, unless they are there.

    Both are shuffled. The number of rows alone decides which are held out, so every seed and every resumed run has the
    same ones.
    """
    source = split.source
    count = min(math.ceil(round(holdout * split.rows, 6)), split.rows - 1)
    held_out = np.sort(np.random.default_rng(0).choice(split.rows, count, replace=False))
    paths = {"train": _copy(split, folder / "train", count, _chosen_rows(source, held_out, wants_them=False))}
    if count:
        paths["validation"] = _copy(split, folder / "validation", count, _chosen_rows(source, held_out, True))
    return paths


def copy_chosen_rows(splits: Mapping[str, Split], choice: Choice, mixes: bool, folder: Location) -> dict[str, Location]:
    """As `copy_rows`, for each split that a warm start changes. With `mixes`, the training rows are always copied."""
    wanted = {}  # The split to copy from, some of its rows, and whether those are copied or the others.
    left_out = np.union1d(choice.skipped, choice.held_out)
    if len(left_out) or mixes:
        wanted["train"] = splits["train"], left_out, False
    if len(choice.held_out):
        wanted["validation"] = splits["train"], choice.held_out, True
    if len(choice.unscored):
        wanted["validation"] = splits["validation"], choice.unscored, False
    return {
        name: _copy(split, folder / name, choice.digest, _chosen_rows(split.source, numbers, wants_them))
        for name, (split, numbers, wants_them) in wanted.items()
    }


def _copy(split: Split, path: Location, selection: int | str, rows: Iterator[Rows]) -> Location:
    """`selection` tells these rows from any others of the split."""
    source = split.source
    origin = json_digest([source.digest, source.fingerprint, selection, *split.reading_marks, *source.kept])
    if not ((path / MANIFEST).is_file() and Dataset(path, None, ()).origin == origin):
        with open_dataset(path, overwrite=True) as write:
            parts = list(write_parts(write.pending, source.layout, rows))
            parts = shuffled_here(write.pending, parts, source.layout.row_bytes)
            commit_dataset(write, parts, source.all_features, source.fitted, source.kept, origin, True, source.snapshot)
    return path


def _chosen_rows(source: EncodedRows, numbers: np.ndarray, wants_them: bool) -> Iterator[Rows]:
    """The rows with these sorted numbers, or else all the others."""
    first_row = 0
    for rows in source.read_groups(range(len(source.extents)), CHUNK_BYTES):
        size = count_rows(rows)
        start, stop = np.searchsorted(numbers, [first_row, first_row + size])
        is_listed = np.zeros(size, bool)
        is_listed[numbers[start:stop] - first_row] = True
        indices = np.flatnonzero(is_listed == wants_them)
        first_row += size
        if len(indices):
            yield take_rows(rows, indices)


def _is_sorted_by_label(source: EncodedRows) -> bool:
    """Compares the variance of a label within blocks of neighbouring rows with its variance among all of them.

    In shuffled rows the two are equal. In sorted rows nearly every block has one value, and so no variance. It reads
    row groups from all over the table. If a label has one value in those, its others lie together elsewhere.
    """
    groups = np.unique(np.linspace(0, len(source.extents) - 1, _SAMPLED_GROUPS).round().astype(int))
    for key in source.layout.label_keys.values():
        chunks = (rows[key] for group in groups.tolist() for rows in source.read_groups([group], CHUNK_BYTES))
        sizes, means, variances = [], [], []
        for columns in chunks:
            for start in range(0, len(columns[0]), _BLOCK_ROWS):
                block = np.stack([column[start : start + _BLOCK_ROWS] for column in columns], axis=1).astype(float)
                sizes.append(len(block))
                means.append(block.mean(axis=0))
                variances.append(block.var(axis=0).sum())
        within = np.average(variances, weights=sizes)
        deviations = np.array(means) - np.average(means, axis=0, weights=sizes)
        between = np.average((deviations**2).sum(axis=1), weights=sizes)
        if between >= _SORTED_SHARE * (within + between):
            return True
    return False


class PetastormFeed:
    """Petastorm behind the methods of `Loader` that the loop calls. It can resume only between epochs."""

    def __init__(self, split: Split, options: Training) -> None:
        self._split = split
        self._options = options
        self._epoch = 0

    def __len__(self) -> int:
        return math.ceil(self._split.rows / self._options.batch_size)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        from sparkfeat.petastorm import make_batch_reader, make_transform_spec  # noqa: I001
        from petastorm.pytorch import BatchedDataLoader

        fitted, batch_size = self._split.fitted, self._options.batch_size
        reader = make_batch_reader(
            f"file://{self._split.raw_path}",
            schema_fields=[f"(?i){re.escape(column)}" for column in fitted._input_columns],
            transform_spec=make_transform_spec(fitted),
            seed=(self._options.seed + self._epoch) % 2**32,
            workers_count=2,
            results_queue_size=2,
        )
        with BatchedDataLoader(reader, batch_size, shuffling_queue_capacity=_PETASTORM_SHUFFLE_ROWS) as batches:
            yield from batches


def require_petastorm(path: Location, ranks: Ranks) -> None:
    require_extra("petastorm", "petastorm")
    if ranks.world_size > 1:
        raise SparkfeatError(
            "Petastorm gives ranks unequal numbers of batches, which hangs distributed training. "
            "Set train.loader to sparkfeat, or train in one process."
        )
    if not is_raw_path(path):
        raise SparkfeatError(f"Petastorm reads raw rows, and {path} is encoded. Set train.loader to sparkfeat.")
    if (format_ := find_format(local_path(path))) != "parquet":
        name = "TFRecord" if format_ == "tfrecord" else "a Delta table"
        raise SparkfeatError(f"Petastorm reads only Parquet, and {path} is {name}. Set train.loader to sparkfeat.")
