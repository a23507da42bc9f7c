"""The epochs of a training run, with early stopping, checkpoints and resume."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from sparkfeat.batch.layout import WEIGHT
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted import FittedFeatures
from sparkfeat.fitted.runs import model_digest
from sparkfeat.io.delta.versions import Snapshot
from sparkfeat.io.paths import Location
from sparkfeat.loader.progress import NEW_EPOCH_HINT
from sparkfeat.torch import Loader, save_run
from sparkfeat.workflow.config_schema import Training
from sparkfeat.workflow.training.averaging import WeightAverage
from sparkfeat.workflow.training.checkpoint import MLFLOW_RUN_ID, Checkpoint, Progress
from sparkfeat.workflow.training.decay import TableDecay
from sparkfeat.workflow.training.evaluation import evaluate
from sparkfeat.workflow.training.feeds import PetastormFeed
from sparkfeat.workflow.training.networks import build_optimisers, dense_weights, sparse_weights, training_loss
from sparkfeat.workflow.training.ranks import Ranks
from sparkfeat.workflow.training.results import show_scores, write_results

if TYPE_CHECKING:
    from sparkfeat.workflow.training.tracking import Tracker


@dataclass(frozen=True)
class Setup:
    """What a run is given, by the job or by `train`."""

    fitted: FittedFeatures
    network: nn.Module
    options: Training
    output: Location
    feed: Loader | PetastormFeed
    validation: Loader | None
    test: Loader | None
    checkpoint: Checkpoint
    say: Callable[[str], None]  # Shows a line of progress.
    hides_bar: bool | None = None  # None shows the bar on a terminal only.
    starts_trained: bool = False  # Whether the tables hold an earlier run's vectors, or given ones.
    tracker: "Tracker | None" = None
    snapshots: dict[str, Snapshot] = field(default_factory=dict)  # Of the splits that are Delta tables.


class Run:
    """One rank's part of a training run."""

    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        self.setup = setup
        self.ranks = ranks
        self.options = setup.options
        self.fitted = setup.fitted
        self.network = setup.network
        self.feed = setup.feed
        self.checkpoint = setup.checkpoint
        self.tracker = setup.tracker
        self.optimisers = build_optimisers(self.network, self.options)
        self.forward: nn.Module = self.network
        if ranks.world_size > 1:
            self.forward = nn.parallel.DistributedDataParallel(
                self.network, process_group=ranks.gradient_group(bool(sparse_weights(self.network)))
            )
        self.average = WeightAverage(dense_weights(self.network), self.options.averaging)
        self.table_decay = TableDecay(self.network, self.options.table_decay, setup.starts_trained)
        self.progress = Progress()
        # The steps add their losses here. To read each one, the host would have to wait for the device.
        self.recent_loss = torch.zeros((), dtype=torch.float64, device=ranks.device)

    def run(self, restart: bool, facts: dict[str, Any]) -> dict[str, Any]:
        """Leaves the best epoch's weights in the network, and returns what it wrote as `metrics.json`."""
        if not restart:
            self.resume()
        elif self.ranks.leads:
            self.checkpoint.discard()
        if self.ranks.leads and not (self.progress.epoch or self.progress.step):
            (self.setup.output / MLFLOW_RUN_ID).unlink(missing_ok=True)
        self._track()
        try:
            while not self.is_done:
                self.train_epoch()
                self.end_epoch()
            return self.finish(facts)
        except BaseException:
            if self.tracker:
                self.tracker.fail()
            raise

    @property
    def is_done(self) -> bool:
        progress = self.progress
        epochs_since_best = progress.epoch - progress.best_epoch
        return progress.epoch >= self.options.epochs or epochs_since_best >= self.options.patience

    def resume(self) -> None:
        state = self.checkpoint.read()
        seen_by_rank = self.ranks.gather(state is not None)
        if any(seen_by_rank) and not all(seen_by_rank):
            raise self.checkpoint.refusal("Only some ranks can see it: put the output on a shared file system.")
        if state is None:
            return
        if isinstance(self.feed, Loader):
            try:
                self.feed.load_state_dict(state["loader"])
            except SparkfeatError as error:
                raise self.checkpoint.refusal(str(error).replace(NEW_EPOCH_HINT, "")) from None
        self.network.load_state_dict(state["network"])
        for optimiser, stored in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(stored)
        self.average.load_state_dict(state.get("average"))
        self.progress = Progress(**state["progress"])
        if not self.ranks.leads:  # The stored sums cover all ranks, so only the leader takes them over.
            self._set_losses(0.0, 0)
        self._say(f"Resuming after {self.progress.epoch} epochs and {self.progress.step:,} steps")

    def train_epoch(self) -> None:
        progress = self.progress
        options = self.options
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = options.learning_rate * options.learning_rate_decay**progress.epoch
        self.network.train()
        self.feed.set_epoch(progress.epoch)
        hide_bar = self.setup.hides_bar if self.ranks.leads else True
        title = f"Epoch {progress.epoch + 1}"
        batches = tqdm(self.feed, title, len(self.feed), leave=False, initial=progress.step, disable=hide_bar)
        for batch in batches:
            self._step(batch)
            if progress.step % options.checkpoint_steps == 0:
                self._pool_losses()  # It stops a run whose loss is no longer finite.
                if isinstance(self.feed, Loader):
                    self._save()

    def end_epoch(self) -> None:
        progress = self.progress
        loss_sum, rows = self._pool_losses()
        entry = {"epoch": progress.epoch + 1, "train_rows": rows, "train_loss": loss_sum / rows}
        with self.average.applied():
            if self.setup.validation is not None:
                entry |= self._scores("validation", self.setup.validation)
            if self._is_best(entry):
                weights = self.network.state_dict()
                progress.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
                progress.best_epoch = progress.epoch + 1

        progress.history.append(entry)
        progress.epoch += 1
        progress.step = 0
        self._set_losses(0.0, 0)
        self._save()
        self._say(f"Epoch {progress.epoch}: {show_scores(entry)}")
        self._track()

    def finish(self, facts: dict[str, Any]) -> dict[str, Any]:
        progress = self.progress
        self.network.load_state_dict(progress.best_weights)
        best = dict(progress.history[progress.best_epoch - 1])
        metrics = {"best_epoch": best.pop("epoch"), **best}
        if self.setup.test is not None:
            metrics |= self._scores("test", self.setup.test)
        results = {**metrics, **facts, "history": progress.history}
        if self.ranks.leads:
            save_run(self.setup.output, self.network, self.fitted)
            write_results(self.setup.output, results)
        self._say(f"Kept epoch {progress.best_epoch}: {show_scores(metrics)}. Wrote {self.setup.output}")
        if self.tracker:
            self.tracker.finish(progress.history, metrics, model_digest(self.setup.output))
        return results

    def _track(self) -> None:
        if self.tracker:
            self.tracker.log_epochs(self.progress.history)

    def _is_best(self, entry: dict[str, Any]) -> bool:
        """Whether this epoch has the lowest validation loss so far. With no validation, the latest epoch is best."""
        if "validation_loss" not in entry:
            return True
        earlier_losses = [earlier.get("validation_loss", math.inf) for earlier in self.progress.history]
        return entry["validation_loss"] < min(earlier_losses, default=math.inf)

    def _step(self, batch: dict[str, Any]) -> None:
        progress = self.progress
        self._seed_dropout()
        rows = len(next(iter(batch.values())))
        loss = training_loss(self.network, self.fitted.layout, self.forward(batch), batch)
        if weights := self.fitted.layout.weights:
            # The loss is a mean within the batch. A batch of heavy rows must count for more than one of light rows.
            loss = loss * (batch[WEIGHT].to(loss.device).mean() / weights.mean)
        self.network.zero_grad()
        loss.backward()
        for optimiser in self.optimisers:
            optimiser.step()
        self.table_decay.apply(progress.step, len(self.feed))
        self.average.update()
        progress.step += 1
        self.recent_loss.add_(loss.detach().double(), alpha=rows)
        progress.rows += rows

    def _seed_dropout(self) -> None:
        """Each step has its own seed, so a resumed run needs no stored state of any rank's generator."""
        entropy = [self.options.seed, self.ranks.rank, self.progress.epoch, self.progress.step]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _require_finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise SparkfeatError(
                f"The loss became {loss} in epoch {self.progress.epoch + 1}. "
                "Lower train.learning_rate, or scale or clip the numeric features."
            )
        return loss

    def _scores(self, split: str, loader: Loader) -> dict[str, Any]:
        scores = evaluate(self.network, self.fitted, loader, self.ranks, split)
        self._require_finite(scores["loss"] or 0.0)
        return {f"{split}_{name}": value for name, value in scores.items()}

    def _pool_losses(self) -> tuple[float, int]:
        """Moves every rank's sums to the leader, whose progress is the one that is stored."""
        by_rank = self.ranks.gather((self.progress.loss_sum + self.recent_loss.item(), self.progress.rows))
        self.recent_loss.zero_()
        total_loss = self._require_finite(sum(loss_sum for loss_sum, _ in by_rank))
        total_rows = sum(rows for _, rows in by_rank)
        if self.ranks.leads:
            self._set_losses(total_loss, total_rows)
        else:
            self._set_losses(0.0, 0)
        return total_loss, total_rows

    def _set_losses(self, loss_sum: float, rows: int) -> None:
        self.progress.loss_sum = loss_sum
        self.progress.rows = rows

    def _save(self) -> None:
        """The losses must be pooled."""
        if self.ranks.leads:
            state = {
                "network": self.network.state_dict(),
                "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
                "loader": self.feed.state_dict() if isinstance(self.feed, Loader) else None,
                "progress": vars(self.progress),
                "average": self.average.state_dict(),
                "snapshots": {split: vars(snapshot) for split, snapshot in self.setup.snapshots.items()},
            }
            self.checkpoint.write(state)

    def _say(self, message: str) -> None:
        if self.ranks.leads:
            self.setup.say(message)
