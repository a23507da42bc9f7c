"""A trained network with the features that it was trained on, in the `model` folder of a run."""

from collections.abc import Callable

from torch import nn

from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitted.runs import DOCUMENT, FORMAT
from sparkfeat.io.paths import PathLike, locate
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
    require_built_from(network, fitted)
    path = locate(folder) / DOCUMENT
    features = f"features-{fitted.fingerprint[:16]}"
    options = network._options if type(network) is TabularMLP else None
    state = {"features": features, "mlp": options, "pooling": _poolings(network)}
    write_state(path, FORMAT, {**state, "weights": network.state_dict()}, fitted)


def load_run(folder: PathLike, network: Network | None = None) -> tuple[nn.Module, FittedFeatures]:
    """The network, in evaluation mode, and its fitted features.

    A `TabularMLP` is built again. For any other class, pass a `network` of the saved shape to load into, or a
    class or function that builds one from the fitted features.
    """
    path = locate(folder) / DOCUMENT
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
    if state.get("pooling", found := _poolings(network)) != found:
        raise SparkfeatError(
            f"The network in {folder} was trained with the pooling {state['pooling']}, but this one has {found}. "
            "Build it with the same pooling."
        )
    return network.eval(), fitted


def require_built_from(network: nn.Module, fitted: FittedFeatures) -> None:
    for module in network.modules():
        if isinstance(module, FeatureEmbedding) and bytes(module.fingerprint.tolist()).hex() != fitted.fingerprint:
            raise SparkfeatError("The network was built from other fitted features. Give those.")


def _poolings(network: nn.Module) -> list[dict[str, str]]:
    """The one option that changes a prediction and no weight's shape."""
    return [module._options["pooling"] for module in network.modules() if isinstance(module, FeatureEmbedding)]
