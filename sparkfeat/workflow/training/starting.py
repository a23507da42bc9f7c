"""What `train` and the job do alike before the first step: settle the options, check the folder, and open the rows."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from sparkfeat.errors import SparkfeatError
from sparkfeat.features import TargetEncoded
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.io.paths import Location, local_path
from sparkfeat.torch import Loader
from sparkfeat.workflow.config_schema import Training
from sparkfeat.workflow.defaults import default_holdout, defaults_by_data
from sparkfeat.workflow.training.checkpoint import Checkpoint, Plan
from sparkfeat.workflow.training.copying import copy_rows, needs_mixing
from sparkfeat.workflow.training.feeds import PetastormFeed, loader_options
from sparkfeat.workflow.training.ranks import Ranks
from sparkfeat.workflow.training.splits import Split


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
            copies = bool(options.holdout) or self.ranks.on_leader(lambda: needs_mixing(self.splits["train"], options))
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
