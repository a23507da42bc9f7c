"""What `train` and the job do alike before the first step: settle the options, check the folder, and open the rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.features import TargetEncoded
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import Rows
from sparkfeat.loader.dataset import MANIFEST, Dataset, commit_dataset, open_dataset, shuffled_here, write_parts
from sparkfeat.loader.rows import EncodedRows
from sparkfeat.storage.digests import json_digest
from sparkfeat.storage.paths import Location, local_path
from sparkfeat.torch import Loader
from sparkfeat.workflow.config_schema import Training, default_holdout, defaults_by_data
from sparkfeat.workflow.training.checkpoint import Checkpoint, Plan
from sparkfeat.workflow.training.feeds import PETASTORM_SHUFFLE_ROWS, PetastormFeed, loader_options
from sparkfeat.workflow.training.ranks import Ranks
from sparkfeat.workflow.training.splits import CHUNK_BYTES, Split

# A shuffled copy of the training rows, for when some must be held out, or when a loader could not mix them.

_SAMPLED_GROUPS = 32
_BLOCK_ROWS = 4_096
_SORTED_SHARE = 0.1  # A label is sorted if a row's place in the table explains more of its variance than this.


def _needs_mixing(split: Split, options: Training) -> bool:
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


def _chosen_rows(source: EncodedRows, held_out: np.ndarray, wants_held_out: bool) -> Iterator[Rows]:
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


@dataclass(frozen=True)
class Feeds:
    """Where a run's batches come from."""

    train: Loader | PetastormFeed
    validation: Loader | None
    test: Loader | None
    training_rows: Split  # Without those that are held out.


@dataclass
class Start:
    """The start of a run, or its resumption. An option that is not given has the default that the run began with."""

    fitted: FittedFeatures
    splits: dict[str, Split]
    output: Location
    checkpoint: Checkpoint
    ranks: Ranks
    options: Training = field(init=False)
    plan: Plan = field(init=False)

    def defaults(self, given: dict[str, Any], holds_out: bool) -> dict[str, Any]:
        """The default of every option, for these rows and features."""
        rows, layout = self.splits["train"].rows, self.fitted.layout
        ids = sum({ids.table: ids.cardinality for ids in layout.embedded}.values())
        outputs = sum(target.width for target in layout.targets.values())
        defaults = asdict(Training()) | defaults_by_data(rows, ids, outputs, given.get("sparse"))
        has_fixed_length = "epochs" in given and self._target_encodings  # See `_refuse_leaky_holdout`.
        if holds_out and "validation" not in self.splits and not has_fixed_length:
            defaults["holdout"] = default_holdout(rows)
        return defaults

    def settle(self, given: dict[str, Any], defaults: dict[str, Any], earlier_defaults: dict[str, Any]) -> Training:
        """`earlier_defaults` are those that this caller had when checkpoints did not hold theirs."""
        if len(set(self.ranks.gather(self.checkpoint.resumes))) > 1:
            raise self.checkpoint.refusal("Only some ranks can see it: put the output on a shared file system.")
        if given.get("holdout") and "validation" in self.splits:
            raise SparkfeatError("holdout is for a run with no validation data, but there is some. Leave one out.")
        stored = self.checkpoint.stored_plan(earlier_defaults)
        self.options = options = Training(**(stored.defaults if stored else defaults) | given)
        if options.holdout:
            self._refuse_leaky_holdout()
        if stored:
            self.plan = stored
        else:
            copies = bool(options.holdout) or self.ranks.on_leader(lambda: _needs_mixing(self.splits["train"], options))
            self.plan = Plan(defaults, copies_rows=copies, calls_own_loss=True)
        return options

    def open_feeds(self, start: dict[str, Any], say: Callable[[str], None]) -> Feeds:
        """Checks the checkpoint first, so a refused run writes nothing. `start` is as in `Checkpoint.begin`."""
        options, fitted, ranks = self.options, self.fitted, self.ranks
        ranks.on_leader(lambda: self.checkpoint.begin(options, self.plan, fitted.fingerprint, start, self.splits))
        splits = self.splits | (self._copies(say) if self.plan.copies_rows else {})
        loaders = {
            name: Loader(
                split.data, fitted, shuffle=name == "train", seed=options.seed, **loader_options(options, ranks)
            )
            for name, split in splits.items()
            if name != "train" or not self._uses_petastorm
        }
        rows = splits["train"]
        feed: Loader | PetastormFeed
        if self._uses_petastorm:
            feed = PetastormFeed(local_path(rows.data), fitted, rows.rows, options.batch_size, options.seed)
        else:
            feed = loaders["train"]
        return Feeds(feed, loaders.get("validation"), loaders.get("test"), rows)

    @property
    def _target_encodings(self) -> list[str]:
        return [feature.name for feature in self.fitted.features if isinstance(feature, TargetEncoded)]

    def _refuse_leaky_holdout(self) -> None:
        """The fit has put the held-out rows' labels into the others' inputs, from which a network can work them out."""
        for name in self._target_encodings:
            raise SparkfeatError(
                f"Feature {name!r} was fitted on the labels of all the training rows, so none can be held out: they "
                "would score too well. Give validation rows that the fit did not see, or give epochs and no holdout."
            )

    @property
    def _uses_petastorm(self) -> bool:
        """A copy holds encoded rows, which only `Loader` reads."""
        return self.options.loader == "petastorm" and not self.plan.copies_rows

    def _copies(self, say: Callable[[str], None]) -> dict[str, Split]:
        folder, holdout = self.output / "shuffled", self.options.holdout
        paths = self.ranks.on_leader(lambda: copy_rows(self.splits["train"], holdout, folder))
        copies = {name: Split.of(path, self.fitted) for name, path in paths.items()}
        if self.ranks.leads:
            reader = ", which sparkfeat's own loader reads" if self.options.loader == "petastorm" else ""
            say(f"Training on a shuffled copy of the rows in {folder}{reader}")
            if "validation" in copies:
                say(f"There is no validation data, so {copies['validation'].rows:,} rows are held out")
        return copies
