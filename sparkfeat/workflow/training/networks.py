"""The network that a training starts from: the default one, an earlier run's, or the user's own."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.embeddings import require_memory, table_bytes
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.runs import model_digest
from sparkfeat.sources.base import joined_columns
from sparkfeat.sources.open import open_source
from sparkfeat.storage.paths import Location
from sparkfeat.torch import FeatureEmbedding, TabularEnsemble, TabularMLP, load_run
from sparkfeat.torch.runs import Network, require_built_from
from sparkfeat.workflow.config_schema import Training, Vectors

NETWORK_OPTIONS = ("members", "hidden", "dropout", "dim", "sparse", "numeric", "pooling", "attend", "id_dropout")

TRAINING_COPIES = 4  # Training holds at least the weights, Adam's two moments, and the best epoch's weights.


@dataclass(frozen=True)
class Start:
    """A network before its first step, and what is known of its past."""

    network: nn.Module
    identity: dict[str, Any]  # A checkpoint holds it, and refuses a network with another.
    has_trained_tables: bool = False  # Whether they hold an earlier run's vectors, or given ones.
    knows_other_rows: bool = False  # As in `find_guard`.
    is_users_module: bool = False  # Whether the network lives on after a refusal.


def initial_network(
    fitted: FittedFeatures,
    options: Training,
    device: torch.device,
    rows: int,
    network: Network | None,
    warm_start: Location | None,
    vectors: Sequence[Vectors],
    say: Callable[[str], None],
) -> Start:
    """`rows` is the number of training rows. A user's `network` comes with no `warm_start` and no `vectors`."""
    if network is not None:
        module = _users_network(network, fitted).to(device)
        is_users_module = module is network
        lacks_rows = rows < max(fit.statistics.rows for fit in fitted.fits)
        return Start(
            module,
            {"network": _structure(module)},
            knows_other_rows=is_users_module and lacks_rows,
            is_users_module=is_users_module,
        )

    if device.type == "cpu":
        require_memory(table_bytes(fitted, options.dim), TRAINING_COPIES)
    trained_rows: dict[str, int] = {}
    if warm_start is None:
        tabular = _default_network(fitted, options)
    else:
        tabular, trained_rows = _grown_network(warm_start, fitted, options)
    tabular.to(device)
    for source in vectors:
        say(_load_vectors(tabular.embedding, source, trained_rows.get(source.feature, 0)))
    identity = {
        "warm_start": model_digest(warm_start)[:16] if warm_start else None,
        "vectors": [[source.feature, source.freeze] for source in vectors],
    }
    return Start(tabular, identity, has_trained_tables=bool(warm_start or vectors), knows_other_rows=bool(warm_start))


def shape_of_run(run: Location) -> dict[str, Any]:
    """The defaults that let an earlier run's weights fit, whatever the defaults of its time and its data were."""
    try:
        network, _ = load_run(run)
    except SparkfeatError:  # `_grown_network` says what is wrong.
        return {}
    options = {"members": 1} | network._options if isinstance(network, TabularMLP) else {}
    return {name: options[name] for name in ("members", "hidden", "numeric") if name in options}


def _default_network(fitted: FittedFeatures, options: Training) -> TabularMLP:
    arguments = {name: getattr(options, name) for name in NETWORK_OPTIONS}
    members = arguments.pop("members")
    return TabularMLP(fitted, **arguments) if members == 1 else TabularEnsemble(fitted, members=members, **arguments)


def _grown_network(run: Location, fitted: FittedFeatures, options: Training) -> tuple[TabularMLP, dict[str, int]]:
    """The run's network with its tables grown to the present vocabularies, and by feature the rows that they had."""
    try:
        network, earlier = load_run(run, partial(_default_network, options=options))
        return cast(TabularMLP, network).grow(fitted), earlier.cardinalities
    except SparkfeatError as error:
        raise SparkfeatError(
            f"Cannot start from {run}. {error} A warm start needs that run's train.hidden, train.dim, "
            "train.members and train.numeric, and `sparkfeat fit` with warm_start set."
        ) from None


def _load_vectors(embed: FeatureEmbedding, source: Vectors, trained_rows: int) -> str:
    """Returns a line for the log. The first `trained_rows` rows keep what they learnt, unless they are to be frozen."""
    kept_rows = 0 if source.freeze else trained_rows
    columns = [source.value_column, source.vector_column]
    try:
        table = open_source(source.path, [], columns, {}).grouped(columns)
        arrays = joined_columns(table.batches(columns), columns)
        values, vectors = arrays[source.value_column], arrays[source.vector_column]
        kept = embed.table(source.feature)[:kept_rows].detach().clone()
        matched = embed.load_vectors(source.feature, values, vectors, freeze=source.freeze)
    except SparkfeatError as error:
        raise SparkfeatError(f"Cannot load the vectors in {source.path}. {error}") from None
    with torch.no_grad():
        embed.table(source.feature)[:kept_rows] = kept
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
