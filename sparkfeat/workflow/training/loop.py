"""The train job."""

import logging
import math
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from sparkfeat.batch.layout import Y
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted import FittedFeatures
from sparkfeat.modeling.embeddings import require_memory, table_bytes
from sparkfeat.torch import Loader, SparseAdam, TabularMLP, load_run, save_run
from sparkfeat.workflow.config import Config, Training
from sparkfeat.workflow.training.checkpoint import Checkpoint, Progress
from sparkfeat.workflow.training.evaluation import evaluate
from sparkfeat.workflow.training.feeds import evaluation_feed, training_feed
from sparkfeat.workflow.training.ranks import Ranks, join_ranks
from sparkfeat.workflow.training.results import show_scores, write_results

logger = logging.getLogger("sparkfeat")

_TRAINING_COPIES = 4  # At the least: the weights, Adam's two moments, and the best epoch's weights.
_NETWORK_OPTIONS = ("hidden", "dropout", "dim", "sparse", "numeric", "pooling", "id_dropout")


def train(config: Config, *, restart: bool = False, facts: dict[str, Any] | None = None) -> None:
    """Trains, or goes on from the checkpoint, then writes the best epoch's model. `facts` join the metrics."""
    with join_ranks(config.train.device) as ranks:
        _Run(config, ranks).run(restart, facts or {})  # No reference to it may outlive the process group.


class _Run:
    def __init__(self, config: Config, ranks: Ranks) -> None:
        self.config, self.ranks, self.options = config, ranks, config.train
        self.fitted = config.load_fitted()
        if ranks.device.type == "cpu":
            require_memory(table_bytes(self.fitted, self.options.dim), _TRAINING_COPIES)
        torch.manual_seed(self.options.seed)
        self.network = _first_network(config, self.fitted).to(ranks.device)
        self.optimisers = _optimisers(self.network, self.options)
        self.feed = training_feed(config, self.fitted, ranks)
        self.validation = evaluation_feed(config, "validation", self.fitted, ranks)
        self.test = evaluation_feed(config, "test", self.fitted, ranks)
        self.forward: nn.Module = self.network
        if ranks.world_size > 1:
            self.forward = nn.parallel.DistributedDataParallel(self.network)
        data = {"data.validation": None if self.validation is None else self.validation.state_dict()["files"]}
        if not isinstance(self.feed, Loader):  # A Loader's own state holds this.
            data["data.train"] = self.feed.digest
        self.checkpoint = Checkpoint(config, self.fitted.fingerprint, ranks.world_size, data)
        self.progress = Progress()

    def run(self, restart: bool, facts: dict[str, Any]) -> None:
        if not restart:
            self.resume()
        elif self.ranks.leads:
            self.checkpoint.discard()
        while not self.is_done:
            self.train_epoch()
            self.end_epoch()
        self.finish(facts)

    @property
    def is_done(self) -> bool:
        progress = self.progress
        return progress.epoch >= self.options.epochs or progress.epoch - progress.best_epoch >= self.options.patience

    def resume(self) -> None:
        state = self.checkpoint.read()
        if len(set(self.ranks.gather(state is None))) > 1:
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
        if not self.ranks.leads:
            self.progress.loss_sum, self.progress.rows = 0.0, 0
        self._say(f"Resuming after {self.progress.epoch} epochs and {self.progress.step:,} steps")

    def train_epoch(self) -> None:
        progress, options = self.progress, self.options
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = options.learning_rate * options.learning_rate_decay**progress.epoch
        self.network.train()
        self.feed.set_epoch(progress.epoch)
        hidden = None if self.ranks.leads else True  # None shows the bar on a terminal only.
        title = f"Epoch {progress.epoch + 1}"
        for batch in tqdm(self.feed, title, len(self.feed), leave=False, initial=progress.step, disable=hidden):
            self._step(batch)
            if progress.step % options.checkpoint_steps == 0 and isinstance(self.feed, Loader):
                self._save()

    def end_epoch(self) -> None:
        progress = self.progress
        loss_sum, rows = self._pool_losses()
        entry = {"epoch": progress.epoch + 1, "train_rows": rows, "train_loss": loss_sum / rows}
        if self.validation is not None:
            entry |= self._scores("validation", self.validation)
        earlier = [one["validation_loss"] for one in progress.history if "validation_loss" in one]
        if entry.get("validation_loss", -math.inf) < min(earlier, default=math.inf):
            progress.best_epoch = progress.epoch + 1
            progress.best_weights = {k: v.to("cpu", copy=True) for k, v in self.network.state_dict().items()}
        progress.history.append(entry)
        progress.epoch, progress.step, progress.loss_sum, progress.rows = progress.epoch + 1, 0, 0.0, 0
        self._save()
        self._say(f"Epoch {progress.epoch}: {show_scores(entry)}")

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

    def _step(self, batch: dict[str, Any]) -> None:
        progress = self.progress
        self._seed_dropout()
        y = batch[Y].to(self.ranks.device)
        loss = self.network.loss(self.forward(batch), y)
        self.network.zero_grad()
        loss.backward()
        for optimiser in self.optimisers:
            optimiser.step()
        progress.step += 1
        progress.loss_sum += self._finite(loss.item()) * len(y)
        progress.rows += len(y)

    def _seed_dropout(self) -> None:
        """Each step has its own seed, so a resumed run needs no stored state of any rank's generator."""
        place = [self.options.seed, self.ranks.rank, self.progress.epoch, self.progress.step]
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise SparkfeatError(
                f"The loss became {loss} in epoch {self.progress.epoch + 1}. "
                "Lower train.learning_rate, or scale or clip the numeric features."
            )
        return loss

    def _scores(self, split: str, loader: Loader) -> dict[str, Any]:
        scores = evaluate(self.network, self.fitted, loader, self.ranks)
        self._finite(scores["loss"] or 0.0)
        return {f"{split}_{name}": value for name, value in scores.items()}

    def _pool_losses(self) -> tuple[float, int]:
        """Moves every rank's sums to the leader, whose progress is the one that is stored."""
        losses, rows = zip(*self.ranks.gather((self.progress.loss_sum, self.progress.rows)), strict=True)
        self.progress.loss_sum, self.progress.rows = (sum(losses), sum(rows)) if self.ranks.leads else (0.0, 0)
        return sum(losses), sum(rows)

    def _save(self) -> None:
        self._pool_losses()
        if self.ranks.leads:
            state = {"network": self.network.state_dict(), "optimisers": [o.state_dict() for o in self.optimisers]}
            loader = self.feed.state_dict() if isinstance(self.feed, Loader) else None
            self.checkpoint.write({**state, "loader": loader, "progress": vars(self.progress)})

    def _say(self, message: str) -> None:
        if self.ranks.leads:
            logger.info("%s", message)


def _first_network(config: Config, fitted: FittedFeatures) -> TabularMLP:
    def build(features: FittedFeatures) -> TabularMLP:
        return TabularMLP(features, **{name: getattr(config.train, name) for name in _NETWORK_OPTIONS})

    if config.warm_start is None:
        return build(fitted)
    try:
        return cast(TabularMLP, load_run(config.warm_start, build)[0]).grow(fitted)
    except SparkfeatError as error:
        raise SparkfeatError(
            f"Cannot start from {config.warm_start}. {error} A warm start needs that run's train.hidden, train.dim and "
            f"train.numeric, and `sparkfeat fit {config.path}` with warm_start set."
        ) from None


def _optimisers(network: TabularMLP, options: Training) -> list[torch.optim.Optimizer]:
    tables = list(network.embedding.tables.parameters()) if options.sparse else []
    dense = [weight for weight in network.parameters() if not any(weight is table for table in tables)]
    adam = torch.optim.AdamW(dense, options.learning_rate, weight_decay=options.weight_decay)
    return [adam, SparseAdam(tables, options.learning_rate)] if tables else [adam]
