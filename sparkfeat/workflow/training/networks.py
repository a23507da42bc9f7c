"""The network that the training options describe, and the optimisers of any network."""

import torch
from torch import Tensor, nn

from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.modeling.embeddings import require_memory, table_bytes
from sparkfeat.torch import SparseAdam, TabularEnsemble, TabularMLP
from sparkfeat.workflow.config_schema import Training

NETWORK_OPTIONS = ("members", "hidden", "dropout", "dim", "sparse", "numeric", "pooling", "id_dropout")

_TRAINING_COPIES = 4  # Training holds at least the weights, Adam's two moments, and the best epoch's weights.


def build_network(fitted: FittedFeatures, options: Training) -> TabularMLP:
    arguments = {name: getattr(options, name) for name in NETWORK_OPTIONS}
    members = arguments.pop("members")
    return TabularMLP(fitted, **arguments) if members == 1 else TabularEnsemble(fitted, members=members, **arguments)


def require_room_to_train(fitted: FittedFeatures, options: Training, device: torch.device) -> None:
    if device.type == "cpu":
        require_memory(table_bytes(fitted, options.dim), _TRAINING_COPIES)


def sparse_weights(network: nn.Module) -> list[Tensor]:
    tables = [module for module in network.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    return list(dict.fromkeys(table.weight for table in tables if table.sparse))


def dense_weights(network: nn.Module) -> list[Tensor]:
    sparse_ids = set(map(id, sparse_weights(network)))
    return [weight for weight in network.parameters() if id(weight) not in sparse_ids]


def build_optimisers(network: nn.Module, options: Training) -> list[torch.optim.Optimizer]:
    optimisers: list[torch.optim.Optimizer] = []
    if dense := dense_weights(network):
        optimisers.append(torch.optim.AdamW(dense, options.learning_rate, weight_decay=options.weight_decay))
    if sparse := sparse_weights(network):
        optimisers.append(SparseAdam(sparse, options.learning_rate))
    return optimisers
