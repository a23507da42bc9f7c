"""The train job: a run whose data, network and options a configuration gives."""

import logging
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch

from sparkfeat.errors import SparkfeatError, require_extra
from sparkfeat.fitted import FittedFeatures
from sparkfeat.fitted.runs import model_digest
from sparkfeat.torch import Loader, TabularMLP, load_run
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.training.checkpoint import Checkpoint, DataDigests, resumed_snapshots
from sparkfeat.workflow.training.feeds import (
    PetastormFeed,
    evaluation_feed,
    pinned_for_training,
    raw_checksums,
    training_feed,
)
from sparkfeat.workflow.training.loop import Run, Setup
from sparkfeat.workflow.training.networks import build_network, require_room_to_train
from sparkfeat.workflow.training.ranks import Ranks, join_ranks
from sparkfeat.workflow.training.vectors import load_given_vectors

if TYPE_CHECKING:
    from sparkfeat.workflow.training.tracking import Tracker

logger = logging.getLogger("sparkfeat")


def train(config: Config, *, restart: bool = False, facts: dict[str, Any] | None = None) -> None:
    """Trains, or resumes from the checkpoint, and writes the best epoch's model. `facts` are added to the metrics."""
    if config.mlflow:
        require_extra("mlflow", "mlflow")
    with join_ranks(config.train.device) as ranks:
        # The run is not kept in a variable, because no reference to it may outlive the process group.
        Run(_set_up(config, ranks, restart), ranks).run(restart, facts or {})


def _set_up(config: Config, ranks: Ranks, restart: bool) -> Setup:
    config = pinned_for_training(config, {} if restart else resumed_snapshots(config.output), ranks)
    fitted = config.load_fitted()
    require_room_to_train(fitted, config.train, ranks.device)
    torch.manual_seed(config.train.seed)
    network = _initial_network(config, fitted).to(ranks.device)
    for message in load_given_vectors(network.embedding, config):
        if ranks.leads:
            logger.info("%s", message)

    feed = training_feed(config, fitted, ranks)
    validation = evaluation_feed(config, "validation", fitted, ranks)
    test = evaluation_feed(config, "test", fitted, ranks)
    start = {
        "warm_start": model_digest(config.warm_start)[:16] if config.warm_start else None,
        "vectors": [[source.feature, source.freeze] for source in config.vectors],
    }
    digests = _data_digests(config, feed, validation, ranks)
    checkpoint = Checkpoint(
        config.output, config.train, fitted.fingerprint, start, ranks.world_size, digests, "add --restart"
    )
    feeds = {"train": feed, "validation": validation, "test": test}
    return Setup(
        fitted,
        network,
        config.train,
        config.output,
        feed,
        validation,
        test,
        checkpoint,
        say=partial(logger.info, "%s"),
        starts_trained=bool(config.warm_start or config.vectors),
        tracker=_tracker(config, fitted, feeds) if ranks.leads else None,
        snapshots={split: table.snapshot for split, table in config.data.items() if table.snapshot},
    )


def _initial_network(config: Config, fitted: FittedFeatures) -> TabularMLP:
    """A new network, or that of the `warm_start` run with its tables grown to the present vocabularies."""
    if config.warm_start is None:
        return build_network(fitted, config.train)
    try:
        earlier_network, _ = load_run(config.warm_start, partial(build_network, options=config.train))
        return cast(TabularMLP, earlier_network).grow(fitted)
    except SparkfeatError as error:
        raise SparkfeatError(
            f"Cannot start from {config.warm_start}. {error} A warm start needs that run's train.hidden, train.dim, "
            f"train.members and train.numeric, and `sparkfeat fit {config.path}` with warm_start set."
        ) from None


def _data_digests(config: Config, feed: Loader | PetastormFeed, validation: Loader | None, ranks: Ranks) -> DataDigests:
    of_files = {"data.validation": None if validation is None else validation.state_dict()["files"]}
    if not isinstance(feed, Loader):  # A Loader checks its files itself, when it loads its state.
        of_files["data.train"] = feed.digest
    checksums = {}
    for split in ("train", "validation"):
        if (of_split := raw_checksums(config, split, ranks)) is not None:
            checksums[f"data.{split}.content"] = of_split
    return DataDigests(of_files, checksums)


def _tracker(config: Config, fitted: FittedFeatures, feeds: dict[str, Any]) -> "Tracker | None":
    if not config.mlflow:
        return None
    from sparkfeat.workflow.training.tracking import Tracker

    versions = {split: feed.data_version for split, feed in feeds.items() if isinstance(feed, Loader)}
    known = {split: version for split, version in versions.items() if version is not None}
    return Tracker(config, config.mlflow, fitted, known)
