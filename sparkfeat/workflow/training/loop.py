"""The train job."""

import logging
import math
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from sparkfeat.batch.layout import WEIGHT
from sparkfeat.errors import SparkfeatError, require_extra
from sparkfeat.fitted import FittedFeatures
from sparkfeat.fitted.runs import model_digest
from sparkfeat.modeling.embeddings import require_memory, table_bytes
from sparkfeat.torch import Loader, SparseAdam, TabularMLP, load_run, save_run
from sparkfeat.workflow.config import Config, Training
from sparkfeat.workflow.training.checkpoint import MLFLOW_RUN_ID, Checkpoint, DataDigests, Progress, resumed_snapshots
from sparkfeat.workflow.training.evaluation import evaluate
from sparkfeat.workflow.training.feeds import evaluation_feed, pinned_for_training, raw_checksums, training_feed
from sparkfeat.workflow.training.ranks import Ranks, join_ranks
from sparkfeat.workflow.training.results import show_scores, write_results
from sparkfeat.workflow.training.vectors import load_given_vectors

if TYPE_CHECKING:
    from sparkfeat.workflow.training.tracking import Tracker

logger = logging.getLogger("sparkfeat")

_TRAINING_COPIES = 4  # Training holds at least the weights, Adam's two moments, and the best epoch's weights.
_NETWORK_OPTIONS = ("hidden", "dropout", "dim", "sparse", "numeric", "pooling", "id_dropout")


def train(config: Config, *, restart: bool = False, facts: dict[str, Any] | None = None) -> None:
    """Trains, or resumes from the checkpoint, and writes the best epoch's model. `facts` are added to the metrics."""
    if config.mlflow:
        require_extra("mlflow", "mlflow")
    with join_ranks(config.train.device) as ranks:
        # The run is not kept in a variable, because no reference to it may outlive the process group.
        _Run(config, ranks, restart).run(restart, facts or {})


class _Run:
    """One rank's part of a training run."""

    def __init__(self, config: Config, ranks: Ranks, restart: bool) -> None:
        config = pinned_for_training(config, {} if restart else resumed_snapshots(config), ranks)
        self.config = config
        self.ranks = ranks
        self.options = config.train
        self.fitted = config.load_fitted()
        if ranks.device.type == "cpu":
            require_memory(table_bytes(self.fitted, self.options.dim), _TRAINING_COPIES)

        torch.manual_seed(self.options.seed)
        self.network = _initial_network(config, self.fitted).to(ranks.device)
        for message in load_given_vectors(self.network.embedding, config):
            self._say(message)
        self.optimisers = _optimisers(self.network, self.options)
        self.feed = training_feed(config, self.fitted, ranks)
        self.validation = evaluation_feed(config, "validation", self.fitted, ranks)
        self.test = evaluation_feed(config, "test", self.fitted, ranks)
        self.forward: nn.Module = self.network
        if ranks.world_size > 1:
            self.forward = nn.parallel.DistributedDataParallel(
                self.network, process_group=ranks.gradient_group(self.options.sparse)
            )
        self.checkpoint = Checkpoint(config, self.fitted.fingerprint, ranks.world_size, self._data_digests())
        self.progress = Progress()
        self.tracker = self._tracker()
        # The steps add their losses here. To read each one, the host would have to wait for the device.
        self.recent_loss = torch.zeros((), dtype=torch.float64, device=ranks.device)

    def run(self, restart: bool, facts: dict[str, Any]) -> None:
        if not restart:
            self.resume()
        elif self.ranks.leads:
            self.checkpoint.discard()
        if self.ranks.leads and not (self.progress.epoch or self.progress.step):
            (self.config.output / MLFLOW_RUN_ID).unlink(missing_ok=True)
        self._track()
        try:
            while not self.is_done:
                self.train_epoch()
                self.end_epoch()
            self.finish(facts)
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
                raise self.checkpoint.refusal(str(error)) from None
        self.network.load_state_dict(state["network"])
        for optimiser, stored in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(stored)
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
        hide_bar = None if self.ranks.leads else True  # None shows the bar on a terminal only.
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
        if self.validation is not None:
            entry |= self._scores("validation", self.validation)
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

    def finish(self, facts: dict[str, Any]) -> None:
        progress = self.progress
        self.network.load_state_dict(progress.best_weights)
        best = dict(progress.history[progress.best_epoch - 1])
        metrics = {"best_epoch": best.pop("epoch"), **best}
        if self.test is not None:
            metrics |= self._scores("test", self.test)
        if self.ranks.leads:
            save_run(self.config.output, self.network, self.fitted)
            write_results(self.config.output, {**metrics, **facts, "history": progress.history})
        self._say(f"Kept epoch {progress.best_epoch}: {show_scores(metrics)}. Wrote {self.config.output}")
        if self.tracker:
            self.tracker.finish(progress.history, metrics, model_digest(self.config.output))

    def _tracker(self) -> "Tracker | None":
        if not (self.config.mlflow and self.ranks.leads):
            return None
        from sparkfeat.workflow.training.tracking import Tracker

        feeds = {"train": self.feed, "validation": self.validation, "test": self.test}
        versions = {split: feed.data_version for split, feed in feeds.items() if isinstance(feed, Loader)}
        known = {split: version for split, version in versions.items() if version is not None}
        return Tracker(self.config, self.config.mlflow, self.fitted, known)

    def _track(self) -> None:
        if self.tracker:
            self.tracker.log_epochs(self.progress.history)

    def _data_digests(self) -> DataDigests:
        of_files = {"data.validation": None if self.validation is None else self.validation.state_dict()["files"]}
        if not isinstance(self.feed, Loader):  # A Loader checks its files itself, when it loads its state.
            of_files["data.train"] = self.feed.digest
        checksums = {}
        for split in ("train", "validation"):
            if (of_split := raw_checksums(self.config, split, self.ranks)) is not None:
                checksums[f"data.{split}.content"] = of_split
        return DataDigests(of_files, checksums)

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
        loss = self.network.loss(self.forward(batch), batch)
        if weights := self.fitted.layout.weights:
            # The loss is a mean within the batch. A batch of heavy rows must count for more than one of light rows.
            loss = loss * (batch[WEIGHT].to(loss.device).mean() / weights.mean)
        self.network.zero_grad()
        loss.backward()
        for optimiser in self.optimisers:
            optimiser.step()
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
                "snapshots": {
                    split: vars(table.snapshot) for split, table in self.config.data.items() if table.snapshot
                },
            }
            self.checkpoint.write(state)

    def _say(self, message: str) -> None:
        if self.ranks.leads:
            logger.info("%s", message)


def _initial_network(config: Config, fitted: FittedFeatures) -> TabularMLP:
    """A new network, or that of the `warm_start` run with its tables grown to the present vocabularies."""
    options = {name: getattr(config.train, name) for name in _NETWORK_OPTIONS}

    def build(features: FittedFeatures) -> TabularMLP:
        return TabularMLP(features, **options)

    if config.warm_start is None:
        return build(fitted)
    try:
        earlier_network, _ = load_run(config.warm_start, build)
        return cast(TabularMLP, earlier_network).grow(fitted)
    except SparkfeatError as error:
        raise SparkfeatError(
            f"Cannot start from {config.warm_start}. {error} A warm start needs that run's train.hidden, train.dim and "
            f"train.numeric, and `sparkfeat fit {config.path}` with warm_start set."
        ) from None


def _optimisers(network: TabularMLP, options: Training) -> list[torch.optim.Optimizer]:
    sparse = list(network.embedding.tables.parameters()) if options.sparse else []
    sparse_ids = {id(weight) for weight in sparse}
    dense = [weight for weight in network.parameters() if id(weight) not in sparse_ids]
    adam = torch.optim.AdamW(dense, options.learning_rate, weight_decay=options.weight_decay)
    return [adam, SparseAdam(sparse, options.learning_rate)] if sparse else [adam]
