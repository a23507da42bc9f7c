"""A tower of standard layers as JSON values, so that a run can build it again with no code.

Such a tower is a `FeatureEmbedding`, alone or in an `nn.Sequential` with the layers below.
"""

from typing import Any

from torch import nn

from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.torch.embedding import FeatureEmbedding

# For each layer, the arguments that it keeps as attributes of the same names.
_ARGUMENTS: dict[type[nn.Module], tuple[str, ...]] = {
    nn.Linear: ("in_features", "out_features"),
    nn.LayerNorm: ("normalized_shape", "eps", "elementwise_affine"),
    nn.BatchNorm1d: ("num_features", "eps", "momentum", "affine", "track_running_stats"),
    nn.Dropout: ("p",),
    nn.GELU: ("approximate",),
    nn.LeakyReLU: ("negative_slope",),
    nn.ReLU: (),
    nn.SiLU: (),
    nn.Sigmoid: (),
    nn.Tanh: (),
    nn.Identity: (),
}
_CLASSES = {layer.__name__: layer for layer in _ARGUMENTS}

Blueprint = dict[str, Any]


def describe(module: nn.Module, fitted: FittedFeatures) -> Blueprint | None:
    """None if the module has code of its own: another class, a subclass, a hook or a replaced `forward`."""
    layer = type(module)
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return None
    if layer is nn.Sequential:
        children = {name: child and describe(child, fitted) for name, child in module._modules.items()}
        return {"layer": "Sequential", "children": list(children.items())} if all(children.values()) else None
    if isinstance(module, FeatureEmbedding) and layer is FeatureEmbedding:
        is_own = module.own_fingerprint == fitted.fingerprint
        return {"layer": "FeatureEmbedding", "arguments": module.options} if is_own else None
    if layer not in _ARGUMENTS:
        return None
    arguments = {name: getattr(module, name) for name in _ARGUMENTS[layer]}
    if layer in (nn.Linear, nn.LayerNorm):
        arguments["bias"] = module.bias is not None
    return {"layer": layer.__name__, "arguments": arguments}


def build(blueprint: Blueprint, fitted: FittedFeatures) -> nn.Module:
    if blueprint["layer"] == "Sequential":
        sequential = nn.Sequential()
        for name, child in blueprint["children"]:
            sequential.add_module(name, build(child, fitted))
        return sequential
    if blueprint["layer"] == "FeatureEmbedding":
        return FeatureEmbedding(fitted, **blueprint["arguments"])
    return _CLASSES[blueprint["layer"]](**blueprint["arguments"])
