"""The train job: a run whose data, network and options a configuration gives."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa
import torch

from sparkfeat.errors import SparkfeatError, require_extra
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.runs import model_digest
from sparkfeat.sources.delta import open_parquet_or_delta
from sparkfeat.sources.parquet import UniformTable
from sparkfeat.storage.paths import locate
from sparkfeat.torch import FeatureEmbedding, TabularMLP, load_run
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.config_schema import Vectors
from sparkfeat.workflow.jobs.steps import refresh_prepared
from sparkfeat.workflow.training.checkpoint import EARLIER_DEFAULTS, Checkpoint
from sparkfeat.workflow.training.feeds import open_splits, pinned_for_training
from sparkfeat.workflow.training.loop import Run, Setup
from sparkfeat.workflow.training.optimisers import build_network, require_room_to_train
from sparkfeat.workflow.training.ranks import Ranks, join_ranks
from sparkfeat.workflow.training.setup import Start
from sparkfeat.workflow.training.splits import Split

# Fills embedding tables from the files that a configuration lists under `vectors`.


def _load_given_vectors(embed: FeatureEmbedding, config: Config) -> Iterator[str]:
    """Yields a line for the log about each. After a warm start, rows that were trained keep what they learnt."""
    earlier = config.earlier_fitted() if config.vectors else None
    for source in config.vectors:
        try:
            table = _read(source)
            trained_rows = earlier.cardinalities.get(source.feature, 0) if earlier and not source.freeze else 0
            trained = embed.table(source.feature)[:trained_rows].detach().clone()
            matched = embed.load_vectors(source.feature, table[0], table[1], freeze=source.freeze)
        except SparkfeatError as error:
            raise SparkfeatError(f"Cannot load the vectors in {source.path}. {error}") from None
        with torch.no_grad():
            embed.table(source.feature)[:trained_rows] = trained
        yield f"{matched:,} of the {table.num_rows:,} values in {source.path} are in the vocabulary of {source.feature}"


def _read(source: Vectors) -> pa.Table:
    """The column of values, and that of vectors."""
    columns = [source.value_column, source.vector_column]
    stored = open_parquet_or_delta(locate(source.path), columns)
    stored.require(columns)
    uniform = UniformTable(stored, (), columns, columns)
    batches = itertools.chain.from_iterable(map(uniform.read, range(len(stored.groups))))
    return pa.Table.from_batches(batches, pa.schema(uniform.types)).select(columns)


if TYPE_CHECKING:
    from sparkfeat.workflow.training.tracking import Tracker

logger = logging.getLogger("sparkfeat")


def train(config: Config, *, restart: bool = False, facts: dict[str, Any] | None = None) -> None:
    """Trains, or resumes from the checkpoint, and writes the best epoch's model. `facts` are added to the metrics."""
    if config.mlflow:
        require_extra("mlflow", "mlflow")
    with join_ranks(config.train.device) as ranks:
        # The run is not kept in a variable, because no reference to it may outlive the process group.
        Run(_set_up(config, ranks, restart), ranks).run(facts or {})


def refresh_data(config: Config, restart: bool) -> None:
    """Call it before `train`, where Spark may be started: see `refresh_prepared`."""
    refresh_prepared(config, Checkpoint(config.output, restart, "add --restart").is_cut_short)


def _set_up(config: Config, ranks: Ranks, restart: bool) -> Setup:
    checkpoint = Checkpoint(config.output, restart, "add --restart")
    config = pinned_for_training(config, checkpoint, ranks)
    fitted = config.load_fitted()
    start = Start(fitted, open_splits(config, fitted, ranks), config.output, checkpoint, ranks)
    defaults = start.defaults(config.train_given, holds_out=True) | _shape_of_warm_start(config)
    config = replace(config, train=start.settle(config.train_given, defaults, EARLIER_DEFAULTS))

    require_room_to_train(fitted, config.train, ranks.device)
    torch.manual_seed(config.train.seed)
    network = _initial_network(config, fitted).to(ranks.device)
    for message in _load_given_vectors(network.embedding, config):
        if ranks.leads:
            logger.info("%s", message)
    started_from = {
        "warm_start": model_digest(config.warm_start)[:16] if config.warm_start else None,
        "vectors": [[source.feature, source.freeze] for source in config.vectors],
    }
    say = partial(logger.info, "%s")
    return Setup(
        start,
        network,
        start.open_feeds(started_from, say),
        say,
        starts_trained=bool(config.warm_start or config.vectors),
        knows_other_rows=bool(config.warm_start),
        tracker=_tracker(config, fitted, start.splits) if ranks.leads else None,
    )


def _shape_of_warm_start(config: Config) -> dict[str, Any]:
    """The defaults that let the earlier run's weights fit, whatever the defaults of its time and its data were."""
    if config.warm_start is None:
        return {}
    try:
        network, _ = load_run(config.warm_start)
    except SparkfeatError:  # `_initial_network` says what is wrong.
        return {}
    options = {"members": 1} | network.options if isinstance(network, TabularMLP) else {}
    return {name: options[name] for name in ("members", "hidden", "numeric") if name in options}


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


def _tracker(config: Config, fitted: FittedFeatures, splits: dict[str, Split]) -> "Tracker | None":
    if not config.mlflow:
        return None
    from sparkfeat.workflow.training.tracking import Tracker

    versions = {name: split.source.snapshot.version for name, split in splits.items() if split.source.snapshot}
    return Tracker(config, config.mlflow, fitted, versions)
