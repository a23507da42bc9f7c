"""A trained network with the features that it was trained on, in the `model` folder of a run."""

import shutil
from collections.abc import Callable

from torch import nn

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted import FittedFeatures, require_fitted
from sparkfeat.paths import PathLike, local_path
from sparkfeat.runs import DOCUMENT, FORMAT
from sparkfeat.torch.embedding import FeatureEmbedding
from sparkfeat.torch.mlp import TabularMLP
from sparkfeat.torch.state import read_state, write_state

Network = nn.Module | Callable[[FittedFeatures], nn.Module]


def save_run(folder: PathLike, network: nn.Module, fitted: FittedFeatures) -> None:
    """Stores a network's weights with its fitted features. A model already there opens until this is whole."""
    require_fitted(fitted)
    if isinstance(network, nn.parallel.DistributedDataParallel):
        network = network.module
    network = getattr(network, "_orig_mod", network)  # Inside torch.compile's wrapper.
    for module in network.modules():
        if isinstance(module, FeatureEmbedding) and bytes(module.fingerprint.tolist()).hex() != fitted.fingerprint:
            raise SparkfeatError("The network was built from other fitted features. Save it with those.")
    path = local_path(folder) / DOCUMENT
    features = f"features-{fitted.fingerprint[:16]}"
    fitted.save(path.with_name(features))
    options = network._options if type(network) is TabularMLP else None
    write_state(path, FORMAT, {"features": features, "mlp": options, "weights": network.state_dict()})
    for other in path.parent.glob("features-" + "[0-9a-f]" * 16):
        if other.name != features:
            shutil.rmtree(other)


def load_run(folder: PathLike, network: Network | None = None) -> tuple[nn.Module, FittedFeatures]:
    """The network, in evaluation mode, and its fitted features.

    A `TabularMLP` is built again. For any other class, pass a `network` of the saved shape to load into, or a
    class or function that builds one from the fitted features.
    """
    path = local_path(folder) / DOCUMENT
    state = read_state(path, FORMAT)
    fitted = FittedFeatures.load(path.with_name(state["features"]))
    if network is None:
        if state["mlp"] is None:
            raise SparkfeatError(f"{folder} holds a network of your own class. Build one, and pass it as network=.")
        network = TabularMLP(fitted, **state["mlp"])
    elif not isinstance(network, nn.Module) and callable(network):
        network = network(fitted)
    if not isinstance(network, nn.Module):
        raise SparkfeatError(f"network must be an nn.Module, or build one, but is a {type(network).__name__}.")
    try:
        network.load_state_dict(state["weights"])
    except RuntimeError as error:
        raise SparkfeatError(f"The weights in {folder} need a network of the saved shape. {error}") from None
    return network.eval(), fitted
