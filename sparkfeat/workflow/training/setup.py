"""The steps from a caller's tables and options to a finished run, which `train` and `train_retriever` share.

A run is checked against the checkpoint in its folder before it writes anything there but `prepared/`. So a refused run
leaves that checkpoint and its model as they were.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from tqdm import tqdm

from sparkfeat.errors import SparkfeatError, suggest
from sparkfeat.events.features import EventFeatures
from sparkfeat.features import TargetEncoded
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.sources.delta_log import read_contents
from sparkfeat.sources.open import READING_OPTIONS, is_path, refuse_options
from sparkfeat.sources.parsed import VALUE_OPTIONS
from sparkfeat.storage.delta_versions import at_version, delta_choice
from sparkfeat.storage.paths import Location, locate
from sparkfeat.workflow.config_schema import Place, Training, default_holdout, given_options
from sparkfeat.workflow.training.checkpoint import Checkpoint, Plan
from sparkfeat.workflow.training.known_rows import Choice, choose_rows, read_known_rows
from sparkfeat.workflow.training.loop import Run
from sparkfeat.workflow.training.ranks import Ranks, join_ranks
from sparkfeat.workflow.training.splits import (
    PetastormFeed,
    Split,
    copy_chosen_rows,
    copy_rows,
    is_raw_path,
    needs_mixing,
    open_split,
    require_petastorm,
)
from sparkfeat.workflow.training.task import Task
from sparkfeat.workflow.training.warm_start import EarlierRun, warm_defaults

if TYPE_CHECKING:
    from sparkfeat.workflow.training.tracking import Tracker

logger = logging.getLogger("sparkfeat")


def given_splits(train: Any, validation: Any, test: Any) -> dict[str, Any]:
    held_out = {"validation": validation, "test": test}
    return {"train": train} | {name: table for name, table in held_out.items() if table is not None}


def divided_options(options: dict[str, Any], data: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A caller's training options, checked, and the reading options that are not None. `data` has the tables."""
    known = [*Training.__struct_fields__, *READING_OPTIONS]
    for name in options:
        if name not in known:
            raise SparkfeatError(f"There is no option {name!r}. {suggest(name, known)}")
    reading = {name: value for name, value in options.items() if name in READING_OPTIONS and value is not None}
    _refuse_unused(reading, data)

    plain = {name: os.fspath(value) if isinstance(value, Path) else value for name, value in options.items()}
    training = given_options({name: plain[name] for name in plain if name not in READING_OPTIONS}, Place(None, None))
    if training.get("loader", "sparkfeat") != "sparkfeat":
        raise SparkfeatError("train reads with sparkfeat's own loader. For Petastorm, use `sparkfeat train`.")
    if not ("validation" in data or training.get("holdout") or "epochs" in training):
        raise SparkfeatError(
            "There is no validation data to stop by. Give some held-out rows, a share such as holdout=0.2, or epochs=."
        )
    return training, reading


def _refuse_unused(reading: Mapping[str, Any], data: Mapping[str, Any]) -> None:
    """A reading option that no split takes would be ignored."""
    if any(map(is_raw_path, data.values())):
        return
    refuse_options(reading.keys() - set(VALUE_OPTIONS), "is for files, but no split is the path of a raw table")
    if all(is_path(table) or hasattr(table, "mapInArrow") for table in data.values()):
        refuse_options(reading, "is for raw tables, but each split is a Spark DataFrame or an encoded dataset")


@contextlib.contextmanager
def open_setup(
    fitted: FittedFeatures,
    output: Location,
    given: Mapping[str, Any],
    *,
    is_job: bool,
    restart: bool,
    progress: bool,
    earlier: EarlierRun | None = None,
) -> Iterator["Setup"]:
    """Joins the other ranks for the length of the block. `given` has the options that the user has set, checked."""
    if output.is_file():
        raise SparkfeatError(f"output must be a folder, but {output} is a file. Choose another.")
    # The steps seed torch's generator, which is the caller's too.
    with join_ranks(given.get("device", "auto")) as ranks, torch.random.fork_rng(devices=[]):
        checkpoint = Checkpoint(output, restart, is_job)
        if len(set(ranks.gather(checkpoint.resumes))) > 1:
            raise checkpoint.refusal("Only some ranks can see it: put the output on a shared file system.")
        yield Setup(fitted, output, given, is_job, progress and ranks.leads, ranks, checkpoint, earlier)


@dataclass
class Setup:
    """One rank's way to a run: `open_splits`, then `settle`, then `run`."""

    fitted: FittedFeatures
    output: Location
    given: Mapping[str, Any]
    is_job: bool  # A job reports through the log, and holds rows out by default.
    shows_progress: bool
    ranks: Ranks
    checkpoint: Checkpoint
    earlier: EarlierRun | None  # The run of a warm start.
    splits: dict[str, Split] = field(default_factory=dict)
    choice: Choice | None = None  # What a warm start does with its rows. Only the leader has it.

    def say(self, line: str) -> None:
        """Shows a line of progress."""
        if self.shows_progress and self.is_job:
            logger.info("%s", line)
        elif self.shows_progress:
            tqdm.write(line, file=sys.stderr)

    def open_splits(
        self,
        data: Mapping[str, Any],
        reading: Mapping[str, Any],
        events: EventFeatures | None,
        checks_labels: bool,
        keep: Sequence[str] = (),
        keep_held_out: Sequence[str] = (),
    ) -> None:
        """`data` has a table or a path for each split. The other arguments are those of `open_split`.

        `keep_held_out` are kept only in the splits that are scored, or from which rows may be held out.
        """
        if self.given.get("loader") == "petastorm":
            require_petastorm(data["train"], self.ranks)
        tables = dict(data)
        if not reading.keys() & {"version", "timestamp"}:
            tables |= self.ranks.on_leader(lambda: _pinned_delta_tables(data, self.checkpoint))
        for name, table in tables.items():
            kept = keep if name == "train" and "validation" in tables else [*keep, *keep_held_out]
            self.splits[name] = open_split(
                name, table, reading, self.fitted, events, self.output, self.ranks, checks_labels, kept
            )

    def settle(self, defaults: dict[str, Any]) -> tuple[Training, Plan]:
        """Returns the run's options and its plan, and seeds torch for the network that is built next.

        A resumed run keeps the defaults and the plan that it began with.
        """
        given, rows = self.given, self.splits["train"]
        if given.get("holdout") and "validation" in self.splits:
            raise SparkfeatError("holdout is for a run with no validation data, but there is some. Leave one out.")
        encodings = [feature.name for feature in self.fitted.features if isinstance(feature, TargetEncoded)]
        has_fixed_length = "epochs" in given and encodings  # A holdout would be refused below.
        if self.is_job and "validation" not in self.splits and not has_fixed_length:
            defaults = defaults | {"holdout": default_holdout(rows.rows)}

        plan = self.checkpoint.stored_plan(defaults)
        options = Training(**(plan.defaults if plan else defaults) | dict(given))
        if options.holdout and encodings:
            # The fit has put the held-out rows' labels into the others' inputs, from which a network can work them out.
            raise SparkfeatError(
                f"Feature {encodings[0]!r} was fitted on the labels of all the training rows, so none can be held out: "
                "they would score too well. Give validation rows that the fit did not see, or give epochs and no "
                "holdout, or fit without the TargetEncoded features."
            )
        if self.earlier and (plan is None or plan.is_warm):
            defaults = defaults | self._choose_rows(self.earlier, options.holdout, defaults)
            options = options if plan else Training(**defaults | dict(given))
        if plan is None:
            copies_rows = bool(options.holdout) or self.ranks.on_leader(lambda: needs_mixing(rows, options))
            plan = Plan(defaults, copies_rows, calls_own_loss=True, is_warm=self.earlier is not None)
        torch.manual_seed(options.seed)
        return options, plan

    def run(
        self,
        task: Task,
        options: Training,
        plan: Plan,
        events: EventFeatures | None,
        tracker: "Tracker | None",
        facts: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Trains, or resumes. Returns what it wrote as `metrics.json`, to which `facts` are added."""
        ranks, splits, fingerprint = self.ranks, self.splits, self.fitted.fingerprint
        identity = task.start.identity | {"chosen_rows": self.choice.digest[:16] if self.choice else None}
        ranks.on_leader(lambda: self.checkpoint.begin(options, plan, fingerprint, events, identity, splits))
        if tracker:
            tracker.describe(options, splits)

        copies = self._copies(options, plan)
        splits |= copies
        rows = splits["train"]
        _require_rows_to_normalise(task.start.network, rows.rows, options.batch_size)
        uses_petastorm = options.loader == "petastorm" and "train" not in copies  # Only `Loader` reads encoded rows.
        # The run is not kept in a variable, because no reference to it may outlive the process group.
        return Run(
            fitted=self.fitted,
            options=options,
            output=self.output,
            checkpoint=self.checkpoint,
            ranks=ranks,
            task=task,
            source=rows.source,
            feed=PetastormFeed(rows, options) if uses_petastorm else rows.loader(options, ranks, shuffle=True),
            held_out={name: split.loader(options, ranks) for name, split in splits.items() if name != "train"},
            say=self.say,
            shows_bar=self.shows_progress and ("ipykernel" in sys.modules or sys.stderr.isatty()),
            tracker=tracker if ranks.leads else None,
            scores_start=plan.is_warm and "validation" in splits,
            choice=self.choice,
        ).run(facts)

    def _choose_rows(self, earlier: EarlierRun, holdout: float, cold: dict[str, Any]) -> dict[str, Any]:
        """Finds the rows that the earlier run knows. Returns the defaults that differ from those of a cold start."""
        rows = self.splits["train"]
        validation = self.splits["validation"].source if "validation" in self.splits else None

        def choose() -> tuple[int, int]:
            known = read_known_rows(earlier.folder, earlier.digest)
            self.choice = choose_rows(known, earlier.former, rows.source, validation, holdout)
            return (len(self.choice.skipped), len(self.choice.held_out)) if self.choice else (0, 0)

        skipped, held_out = self.ranks.on_leader(choose)
        if self.given.get("holdout") and not held_out:
            raise earlier.refusal(
                "Too few rows are known to be new to it, and a holdout of the others would score too well. "
                "Give validation rows that it was not trained on, or give epochs and no holdout."
            )
        defaults = warm_defaults(cold, 1 - skipped / rows.rows, is_scored=bool(validation or held_out))
        return defaults if held_out else defaults | {"holdout": 0.0}

    def _copies(self, options: Training, plan: Plan) -> dict[str, Split]:
        """The splits that are read from a copy."""
        folder = self.output / "shuffled"

        def copy() -> dict[str, Location]:
            if self.choice:
                return copy_chosen_rows(self.splits, self.choice, plan.copies_rows, folder)
            return copy_rows(self.splits["train"], options.holdout, folder) if plan.copies_rows else {}

        copies = {}
        for name, path in self.ranks.on_leader(copy).items():
            original = self.splits.get(name, self.splits["train"])
            copies[name] = Split.of(path, original.fitted, original.source.kept)
        if self.choice and (skipped := len(self.choice.skipped)):
            self.say(f"Leaving out {skipped:,} of the training rows, which the warm start has been trained on")
        if self.choice and (unscored := len(self.choice.unscored)):
            self.say(f"Leaving out {unscored:,} of the validation rows, which the warm start has been trained on")
        if "train" in copies:
            reader = ", which sparkfeat's own loader reads" if options.loader == "petastorm" else ""
            self.say(f"Training on a shuffled copy of the rows in {folder}{reader}")
        if "validation" in copies and "validation" not in self.splits:
            self.say(f"There is no validation data, so {copies['validation'].rows:,} rows are held out")
        if plan.is_warm and "validation" not in self.splits | copies:
            self.say("There are no validation rows, so the warm start is not scored and the last epoch is kept")
        return copies


def _pinned_delta_tables(data: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Location]:
    """For each split that is the latest version of a Delta table, a path that names the version to read."""
    pinned = {}
    versions: dict[Location, int] = {}  # Splits of one table read one version of it.
    for name, path in data.items():
        if is_path(path) and (choice := delta_choice(locate(path))) and choice.is_latest:
            folder = choice.folder.resolve()
            if folder not in versions:
                versions[folder] = checkpoint.version_to_read(name, choice.folder, read_contents(choice).snapshot)
            pinned[name] = at_version(choice.folder, versions[folder])
    return pinned


def _require_rows_to_normalise(network: nn.Module, rows: int, batch_size: int) -> None:
    if rows % batch_size == 1 and any(isinstance(layer, nn.BatchNorm1d) for layer in network.modules()):
        raise SparkfeatError(
            f"With {rows:,} rows and batch_size={batch_size}, the last batch has one row, which BatchNorm1d refuses. "
            "Give another batch_size."
        )
