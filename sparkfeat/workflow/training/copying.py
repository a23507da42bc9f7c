"""A shuffled copy of the training rows, for when some must be held out, or when a loader could not mix them."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from sparkfeat.batch.layout import Rows
from sparkfeat.io.digests import json_digest
from sparkfeat.io.paths import Location
from sparkfeat.loader.dataset import MANIFEST, Dataset
from sparkfeat.loader.mixing import shuffled_here
from sparkfeat.loader.source import Source
from sparkfeat.loader.writing import commit_dataset, open_dataset, write_parts
from sparkfeat.workflow.config_schema import Training
from sparkfeat.workflow.training.feeds import PETASTORM_SHUFFLE_ROWS
from sparkfeat.workflow.training.splits import CHUNK_BYTES, Split

_SAMPLED_GROUPS = 32
_BLOCK_ROWS = 4_096
_SORTED_SHARE = 0.1  # A label is sorted if a row's place in the table explains more of its variance than this.


def needs_mixing(split: Split, options: Training) -> bool:
    """Whether a loader's shuffle, which sees one window of rows at a time, would leave the batches unlike the table."""
    source = split.source
    if source.is_shuffled:
        return False
    if options.loader == "petastorm":
        return split.rows > PETASTORM_SHUFFLE_ROWS and _is_sorted_by_label(source)
    window_bytes = (options.memory_mb << 20) // 4
    sizes = [extent.rows * extent.row_bytes for extent in source.extents]
    if sum(sizes) <= window_bytes:
        return False
    return 2 * max(sizes) > window_bytes or _is_sorted_by_label(source)


def copy_rows(split: Split, holdout: float, folder: Location) -> dict[str, Location]:
    """Writes the datasets `train` and, with a `holdout`, `validation` into the folder, unless they are there.

    The number of rows alone decides which are held out, so every seed and every resumed run has the same ones.
    """
    source = split.source
    count = min(math.ceil(round(holdout * split.rows, 6)), split.rows - 1)
    held_out = np.sort(np.random.default_rng(0).choice(split.rows, count, replace=False))
    origin = json_digest([source.digest, source.fingerprint, count])
    paths = {name: folder / name for name in (("train", "validation") if count else ("train",))}
    for name, path in paths.items():
        if (path / MANIFEST).is_file() and Dataset(path, None, ()).origin == origin:
            continue
        with open_dataset(path, overwrite=True) as write:
            rows = _chosen_rows(source, held_out, wants_held_out=name == "validation")
            parts = list(write_parts(write.pending, source.layout, rows))
            parts = shuffled_here(write.pending, parts, source.layout.row_bytes)
            commit_dataset(write, parts, source.all_features, source.fitted, (), origin, True, source.snapshot)
    return paths


def _chosen_rows(source: Source, held_out: np.ndarray, wants_held_out: bool) -> Iterator[Rows]:
    """The rows whose numbers are in the sorted array `held_out`, or else all the others."""
    first_row = 0
    for rows in source.read_groups(range(len(source.extents)), CHUNK_BYTES):
        size = len(rows[next(iter(source.layout.label_keys.values()))][0])
        start, stop = np.searchsorted(held_out, [first_row, first_row + size])
        is_held_out = np.zeros(size, bool)
        is_held_out[held_out[start:stop] - first_row] = True
        indices = np.flatnonzero(is_held_out == wants_held_out)
        first_row += size
        if len(indices):
            yield {key: _take(values, indices) for key, values in rows.items()}


def _take(values: list[np.ndarray] | pa.Array, indices: np.ndarray) -> list[np.ndarray] | pa.Array:
    return [column[indices] for column in values] if isinstance(values, list) else values.take(indices)


def _is_sorted_by_label(source: Source) -> bool:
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
