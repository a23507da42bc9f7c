"""The network that a training starts from: the default one or the user's own, perhaps with an earlier run's weights."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.embeddings import require_memory, table_bytes
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.sources.base import joined_columns
from sparkfeat.sources.open import open_source
from sparkfeat.torch import FeatureEmbedding, TabularEnsemble, TabularMLP
from sparkfeat.torch.runs import Network, require_built_from
from sparkfeat.torch.unseen import Guard
from sparkfeat.workflow.config_schema import NETWORK_OPTIONS, Training, Vectors
from sparkfeat.workflow.training.warm_start import EarlierRun

SHAPE_OPTIONS = ("hidden", "members", "dim", "numeric", "pooling", "attend")  # A warm start cannot change these.

TRAINING_COPIES = 4  # Training holds at least the weights, Adam's two moments, and the best epoch's weights.


@dataclass(frozen=True)
class Start:
    """A network before its first step, and what is known of its past."""

    network: nn.Module
    identity: dict[str, Any]  # A checkpoint holds it, and refuses a network with another.
    has_trained_tables: bool = False  # Whether they hold an earlier run's vectors, or given ones.
    knows_other_rows: bool = False  # As in `find_guard`.
    is_users_module: bool = False  # Whether the network lives on after a refusal.
    is_default: bool = False  # Whether the options alone describe it, so that no code of the user's can change it.
    guards: dict[str, Guard] = field(default_factory=dict)  # Those that go with an earlier run's weights.


def initial_network(
    fitted: FittedFeatures,
    options: Training,
    device: torch.device,
    rows: int,
    network: Network | None,
    earlier: EarlierRun | None,
    vectors: Sequence[Vectors],
    say: Callable[[str], None],
) -> Start:
    """`rows` is the number of training rows. A user's `network` comes with no `vectors`."""
    if network is not None:
        module = _users_network(network, fitted).to(device)
        is_users_module = module is network
        lacks_rows = rows < max(fit.statistics.rows for fit in fitted.fits)
        start = Start(
            module,
            {"network": _structure(module)},
            knows_other_rows=is_users_module and lacks_rows,
            is_users_module=is_users_module,
        )
        return warm_started(start, earlier, network, "A warm start needs the network that that run was trained with.")

    if device.type == "cpu":
        require_memory(table_bytes(fitted, options.dim), TRAINING_COPIES)
    if earlier and not earlier.options(["hidden"]):
        raise earlier.refusal("It has no default network. Give the same network as for that run.")
    build = partial(_default_network, options=options)
    tabular = build(fitted).to(device)
    identity = {"vectors": [[source.feature, source.freeze] for source in vectors]}
    needs = f"A warm start needs that run's {', '.join(f'train.{name}' for name in SHAPE_OPTIONS)}. Leave them out."
    cold = Start(tabular, identity, has_trained_tables=bool(vectors), is_default=True)
    start = warm_started(cold, earlier, build, needs)
    for source in vectors:
        say(_load_vectors(tabular.embedding, source, earlier))
    return start


def warm_started(start: Start, earlier: EarlierRun | None, build: Network, way_out: str) -> Start:
    """Gives a new network the weights of the earlier run, if there is one.

    Args:
        build: What builds such a network from fitted features, or else the network itself.
        way_out: What a refusal ends with.
    """
    if earlier is None:
        return start
    try:
        guards = earlier.load_into(start.network, build)
    except SparkfeatError as error:
        raise earlier.refusal(f"{error} {way_out}") from None
    identity = start.identity | {"warm_start": earlier.digest[:16]}
    return replace(start, identity=identity, has_trained_tables=True, knows_other_rows=True, guards=guards)


def _default_network(fitted: FittedFeatures, options: Training) -> TabularMLP:
    arguments = {name: getattr(options, name) for name in NETWORK_OPTIONS}
    ensemble = {name: arguments.pop(name) for name in ("members", "members_per_row")}
    if options.members == 1:
        return TabularMLP(fitted, **arguments)
    network = TabularEnsemble(fitted, **ensemble, **arguments)
    network._start_at_base_rates(fitted)
    return network


def _load_vectors(embed: FeatureEmbedding, source: Vectors, earlier: EarlierRun | None) -> str:
    """Returns a line for the log. A value of the earlier run keeps what it learnt, unless it is to be frozen."""
    columns = [source.value_column, source.vector_column]
    try:
        table = open_source(source.path, [], columns, {}).grouped(columns)
        arrays = joined_columns(table.batches(columns), columns)
        values, vectors = arrays[source.value_column], arrays[source.vector_column]
        learnt = embed.table(source.feature).detach().clone() if earlier and not source.freeze else None
        matched = embed.load_vectors(source.feature, values, vectors, freeze=source.freeze)
    except SparkfeatError as error:
        raise SparkfeatError(f"Cannot load the vectors in {source.path}. {error}") from None
    if earlier and learnt is not None:
        is_kept = ~earlier.new_ids(source.feature).to(learnt.device)
        with torch.no_grad():
            embed.table(source.feature)[is_kept] = learnt[is_kept]
    return f"{matched:,} of the {len(values):,} values in {source.path} are in the vocabulary of {source.feature}"


def _users_network(network: Network, fitted: FittedFeatures) -> nn.Module:
    module = network(fitted) if callable(network) and not isinstance(network, nn.Module) else network
    if not isinstance(module, nn.Module):
        raise SparkfeatError(f"network must be an nn.Module, or build one, but is a {type(module).__name__}.")
    if not any(weight.requires_grad for weight in module.parameters()):
        raise SparkfeatError("The network has no weights to train. Keep its layers in attributes or an nn.ModuleList.")
    if any(isinstance(weight, nn.UninitializedParameter) for weight in module.parameters()):
        raise SparkfeatError("The network has lazy layers. Call it on one batch first, or give them their sizes.")
    require_built_from(module, fitted)
    return module


def _structure(network: nn.Module) -> str:
    """Tells networks apart by their layers and shapes, so that a changed one does not pass for trained."""
    layers = [(name, type(layer).__name__, getattr(layer, "p", None)) for name, layer in network.named_modules()]
    shapes = [(name, list(weight.shape)) for name, weight in network.named_parameters()]
    return f"{type(network).__name__}-{hashlib.sha256(repr([layers, shapes]).encode()).hexdigest()[:8]}"
