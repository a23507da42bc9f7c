"""Tells whether a network still computes what it did when its weights were stored.

Stored weights load into any network of their shape, such as one with `tanh` for `relu`. So they are stored with a
probe: a small made-up batch, and the network's outputs for it. Whoever loads the weights runs the batch again.

The batch comes from the layout and a fixed seed, and holds no row of any data. It is stored itself, so a probe
depends neither on a generator of random numbers nor on how this module makes batches.

`record` makes a probe, and `difference` checks a network against one. The rest of the file compares outputs while
allowing for rounding and randomness, runs a network without changing it, and makes up the batch.
"""

import contextlib
import dataclasses
import math
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sparkfeat.features.outputs import Ids, Numbers, Target
from sparkfeat.fitted.layout import WEIGHT, X_CAT, X_NUM, Layout

_Probe = dict[str, Any]  # Tensors and JSON values, as `write_state` takes them.
_Batch = dict[str, Tensor]
_Outputs = dict[str, np.ndarray]  # By name, float64 [rows, at most _COLUMNS].

_ROWS = 64
_MIN_ROWS = 4
_STEPS = 24  # The most real steps of a sequence.
_COLUMNS = 128  # Of a wider output, this many are kept.
_STORED_VALUES = 1 << 16  # The batch has fewer rows if it would hold more values than this,
_COMPUTED_VALUES = 1 << 20  # or if its padding and its outputs would.
_DRAWS = 128  # How often a network that is random in evaluation mode is run.
_NUDGES = 4  # How often the batch's numbers are changed in their last digit, to measure rounding noise.
_FLOAT32_EPSILON = 2.0**-23
_TF32_EPSILON = 2.0**-10


def record(network: nn.Module, layout: Layout) -> _Probe:
    """Returns a probe of the network with its present weights. The network and all random states stay as they are.

    Some networks cannot be run here: one that is sharded or talks to other ranks, and one whose `forward` takes
    something else than a batch. Their probe has only the classes of their activation layers.
    """
    if not _is_sharded(network):
        generator = np.random.default_rng(0)
        inputs, labels = _random_batch(layout, _row_count(layout), generator)
        with contextlib.suppress(Exception):  # The network is the user's code, and may raise anything.
            return _record(network, inputs, layout)
        for kept_dtype in (torch.int64, torch.float32):
            with contextlib.suppress(Exception):
                return _record_with_kept(network, inputs | labels, layout, kept_dtype, generator)
    return {"activations": _activations(network)}


def difference(network: nn.Module, probe: _Probe | None) -> str | None:
    """Says in a sentence how the network differs from the one that was probed, or returns None if it does not.

    The network must hold the weights that were stored with the probe. Weights that were stored without one have None.
    """
    if probe is None:
        return None
    if "activations" in probe:
        return _other_activation(_activations(network), probe["activations"])
    if _is_sharded(network):
        return None
    try:
        with _evaluating(network):
            return _compare(_Runner(network, probe["max_lengths"]), probe)
    except _CollectiveError:
        return None
    except Exception as error:
        return f"It fails on a test batch that the saved network took ({type(error).__name__}: {error})."


def _record(network: nn.Module, batch: _Batch, layout: Layout) -> _Probe:
    max_lengths = {
        padder.key: [padder.steps.max_length, padder.filler]
        for padder in layout.sequences
        if padder.steps.max_length and padder.key in batch
    }
    with _evaluating(network):
        run = _Runner(network, max_lengths)
        outputs = run(batch, seed=0)
        if not outputs:
            raise TypeError("The network gives no tensor.")
        again = run(batch, seed=1)
        differs = any(_is_off(again[name], outputs[name], run.epsilon).any() for name in outputs)
        variances = None
        if run.has_drawn or differs:
            outputs, variances = _moments(run, batch)
    return {
        "batch": dict(batch),
        "max_lengths": max_lengths,
        "outputs": _as_tensors(outputs),
        "widths": run.widths,
        "variances": variances and _as_tensors(variances),
        "epsilon": run.epsilon,
    }


def _record_with_kept(
    network: nn.Module, batch: _Batch, layout: Layout, dtype: torch.dtype, generator: np.random.Generator
) -> _Probe:
    """The layout does not know the columns of `keep=`. Each key that the network misses gets zeros and ones."""
    rows = len(next(iter(batch.values())))
    while True:
        try:
            return _record(network, batch, layout)
        except KeyError as error:
            key = error.args[0]
            if not isinstance(key, str) or key in batch:
                raise
            batch[key] = torch.from_numpy(generator.integers(0, 2, rows)).to(dtype)


def _as_tensors(outputs: _Outputs) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values) for name, values in outputs.items()}


# Comparing outputs


def _compare(run: "_Runner", probe: _Probe) -> str | None:
    batch = probe["batch"]
    outputs = run(batch, seed=0)
    for name, stored in probe["outputs"].items():
        if name not in outputs:
            return f"It gives {', '.join(outputs) or 'no tensor'}, where the saved network gave {name}."
        if (run.widths[name], len(outputs[name])) != (probe["widths"][name], len(stored)):
            return f"Its {name} has another shape than that of the saved network."
    if probe["variances"]:
        outputs, variances = _moments(run, batch)
    epsilon = max(probe["epsilon"], run.epsilon)

    for name, stored in probe["outputs"].items():
        given, expected = outputs[name], stored.numpy()
        noise = 0.0
        if probe["variances"]:  # Two means of random outputs may be six standard errors apart.
            noise = 6 * np.sqrt((variances[name] + probe["variances"][name].numpy()) / _DRAWS)
        is_off = _is_off(given, expected, epsilon, noise)
        if _are_too_many(is_off, epsilon) and not probe["variances"]:
            is_off = _is_off(given, expected, epsilon, _rounding_noise(run, batch, name, given, epsilon))
        if _are_too_many(is_off, epsilon):
            index = tuple(np.argwhere(is_off)[0])
            return (
                f"For a test batch its {name} is {given[index]:.6g}, where the saved network gave "
                f"{expected[index]:.6g} with the same weights."
            )
    return None


def _is_off(given: np.ndarray, expected: np.ndarray, epsilon: float, noise: np.ndarray | float = 0.0) -> np.ndarray:
    """Which values differ by more than rounding, and more than `noise`, can explain.

    Another device adds in another order, and so loses other digits. Half of the digits must agree: the tolerance is
    0.02% in float32, and 5% in bfloat16. A value near zero is a difference of larger ones, so the share is taken of
    its own size plus the typical size. With outputs around 2, a stored 0.001 may be 0.0014, and may not be 0.002.
    """
    sizes = np.abs(np.nan_to_num(expected, nan=0, posinf=0, neginf=0))
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 0.0
    tolerance = 0.6 * math.sqrt(epsilon) * (sizes + typical) + 4 * epsilon + np.nan_to_num(noise)
    with np.errstate(invalid="ignore"):
        is_close = np.abs(given - expected) <= tolerance
    is_same = (given == expected) | (np.isnan(given) & np.isnan(expected))
    return ~(is_close | is_same)


def _are_too_many(is_off: np.ndarray, epsilon: float) -> bool:
    """Rounding can tip a row over a step, such as an `argmax`. So one row in 64 may be off, or in 16 bits one in 4."""
    rows_allowed = len(is_off) // (64 if epsilon <= _FLOAT32_EPSILON else 4)
    return bool(is_off.any(axis=1).sum() > rows_allowed)


def _rounding_noise(run: "_Runner", batch: _Batch, name: str, outputs: np.ndarray, epsilon: float) -> np.ndarray:
    """How far the outputs move when the batch's numbers change in their last digit.

    That is far for a network that loses digits, as when it subtracts the mean from unscaled seconds since 1970.
    """
    generator = np.random.default_rng(0)
    noise = np.zeros_like(outputs)
    for _ in range(_NUDGES):
        nudged = dict(batch)
        for key, values in batch.items():
            if values.is_floating_point():
                factors = 1 + epsilon * generator.choice([-1.0, 1.0], values.shape)
                nudged[key] = (values * torch.from_numpy(factors)).to(values.dtype)
        with contextlib.suppress(Exception), np.errstate(invalid="ignore"):  # It may need whole numbers.
            noise = np.fmax(noise, np.abs(run(nudged, seed=0)[name] - outputs))
    return 2 * noise


def _moments(run: "_Runner", batch: _Batch) -> tuple[_Outputs, _Outputs]:
    """The means and variances of random outputs. Single draws cannot be compared: each device has its own generator."""
    draws = [run(batch, seed) for seed in range(_DRAWS)]
    stacked = {name: np.stack([draw[name] for draw in draws]) for name in draws[0]}
    with np.errstate(invalid="ignore"):
        means = {name: values.mean(axis=0) for name, values in stacked.items()}
        variances = {name: values.var(axis=0) for name, values in stacked.items()}
    return means, variances


def _activations(network: nn.Module) -> dict[str, str]:
    layers = {name: type(module) for name, module in network.named_modules()}
    return {name: layer.__name__ for name, layer in layers.items() if layer.__module__ == nn.ReLU.__module__}


def _other_activation(given: Mapping[str, str], stored: Mapping[str, str]) -> str | None:
    for name, layer in stored.items():
        if given.get(name, layer) != layer:
            return f"Its layer {name!r} is nn.{given[name]}, where the saved network had nn.{layer}."
    return None


# Running a network without changing it


class _Runner:
    """Runs a network on a batch, and notes what the comparison must know.

    Attributes:
        epsilon: The precision of the coarsest arithmetic that the runs used.
        has_drawn: Whether a run drew from torch's generator.
        widths: How many values each output has in a row.
    """

    def __init__(self, network: nn.Module, max_lengths: Mapping[str, list[int]]) -> None:
        self._network = network
        self._max_lengths = max_lengths
        self._device = _device(network)
        self.epsilon = _matmul_epsilon(self._device)
        self.has_drawn = False
        self.widths: dict[str, int] = {}

    def __call__(self, batch: _Batch, seed: int) -> _Outputs:
        try:
            result = self._forward(batch, seed, torch.float32)
        except RuntimeError:  # A network of another dtype may leave the cast to its caller.
            weights = (weight for weight in self._network.parameters() if weight.is_floating_point())
            dtype = next((weight.dtype for weight in weights), torch.get_default_dtype())
            if dtype == torch.float32:
                raise
            result = self._forward(batch, seed, dtype)
        rows = len(next(iter(batch.values())))
        outputs = {}
        for name, values in _named_tensors(result, "output"):
            matrix = values.reshape(rows if values.shape[:1] == (rows,) else 1, -1)
            self.widths[name] = width = matrix.shape[1]
            columns = np.linspace(0, width - 1, min(width, _COLUMNS)).round().astype(np.int64)
            outputs[name] = matrix[:, torch.from_numpy(columns)].detach().cpu().double().numpy()
        return outputs

    def _forward(self, batch: _Batch, seed: int, dtype: torch.dtype) -> Any:
        inputs = {key: self._input(key, values, dtype) for key, values in batch.items()}
        _seed(seed, self._device)
        before = _torch_random_state(self._device)
        with _attributes_restored(self._network), _Precision() as precision:
            result = self._network(inputs)
        self.epsilon = max(self.epsilon, precision.epsilon)
        self.has_drawn |= not torch.equal(before, _torch_random_state(self._device))
        return result

    def _input(self, key: str, values: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy, which the network may change. A sequence is stored short, and gets its padding here."""
        if key in self._max_lengths:
            max_length, filler = self._max_lengths[key]
            padding = values.new_full((len(values), max_length - values.shape[1], *values.shape[2:]), filler)
            values = torch.cat([values, padding], dim=1)
        return values.to(self._device, dtype if values.is_floating_point() else values.dtype, copy=True)


def _named_tensors(result: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(result, Tensor):
        if result.numel():
            yield name, result
    elif isinstance(result, Mapping):
        for key, child in result.items():
            yield from _named_tensors(child, f"{name}[{str(key)!r}]")
    elif isinstance(result, list | tuple):
        for index, child in enumerate(result):
            yield from _named_tensors(child, f"{name}[{index}]")
    elif dataclasses.is_dataclass(result):
        yield from _named_tensors(
            {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}, name
        )


def _device(network: nn.Module) -> torch.device:
    tensors = [*network.parameters(), *network.buffers()]
    return tensors[0].device if tensors else torch.device("cpu")


def _matmul_epsilon(device: torch.device) -> float:
    """The precision of float32 products. A GPU may round to TF32, and a CPU to bfloat16 if it is allowed to."""
    matrix = torch.from_numpy(np.random.default_rng(0).random((64, 64), np.float32))
    exact = matrix.double() @ matrix.double()
    error = ((matrix @ matrix) / exact - 1).abs().max()
    if error > 100 * _FLOAT32_EPSILON:
        return torch.finfo(torch.bfloat16).eps
    return _FLOAT32_EPSILON if device.type == "cpu" else _TF32_EPSILON


class _Precision(TorchFunctionMode):
    """Notes the coarsest dtype of any result. The weights do not tell it, if `forward` turns on autocast."""

    epsilon = 0.0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point():
            self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        return result


class _CollectiveError(Exception):
    """The network began to talk to the other ranks, which are not running it and would never answer."""


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in function.namespace:
            raise _CollectiveError
        return function(*args, **(kwargs or {}))


def _is_sharded(network: nn.Module) -> bool:
    """Whether this process lacks some weights, or a wrapper would ask the other ranks for theirs."""
    packages = ("torch.distributed.", "torch.nn.parallel.distributed", "torchrec.distributed.")
    weights = list(network.parameters())
    if any(weight.is_meta or nn.parameter.is_lazy(weight) for weight in weights):
        return True
    return any(type(part).__module__.startswith(packages) for part in [*network.modules(), *weights])


@contextlib.contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    """Sets all that the outputs depend on, besides the code and the weights, and puts it back."""
    device = _device(network)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_random_states_restored(network, device))
        stack.enter_context(evaluation_mode(network))
        stack.enter_context(torch.no_grad())
        for device_type in {"cpu", device.type} & {"cpu", "cuda", "xpu"}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):  # From torch 2.6.
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # Or compiled layers would compile again.
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            stack.enter_context(_NoCollectives())
        yield


@contextlib.contextmanager
def evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode again, such as a frozen layer in a network that trains."""
    modes = {module: module.training for module in network.modules()}  # Parents come first.
    network.eval()
    try:
        yield
    finally:
        for module, is_training in modes.items():
            if module.training != is_training:
                module.train(is_training)


@contextlib.contextmanager
def _attributes_restored(network: nn.Module) -> Iterator[None]:
    """A `forward` may count its calls, fill a cache or update a buffer. It gets copies of the buffers."""
    saved = [(module, dict(vars(module))) for module in network.modules()]
    copies = {id(buffer): buffer.clone() for buffer in network.buffers()}
    try:
        for module, attributes in saved:
            if isinstance(module._buffers, dict):  # That of a scripted module is not.
                buffers = attributes["_buffers"].items()
                vars(module)["_buffers"] = {name: copies.get(id(buffer)) for name, buffer in buffers}
        yield
    finally:
        for module, attributes in saved:
            vars(module).update(attributes)
            for name in vars(module).keys() - attributes.keys():
                del vars(module)[name]


@contextlib.contextmanager
def _random_states_restored(network: nn.Module, device: torch.device) -> Iterator[None]:
    attributes = [value for module in network.modules() for value in vars(module).values()]
    generators = [torch.default_generator, *(value for value in attributes if isinstance(value, torch.Generator))]
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
        if device.type != "cpu":
            backend = getattr(torch, device.type)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


def _seed(seed: int, device: torch.device) -> None:
    """With seeds, equal networks have equal probes, even if they are random."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _torch_random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else getattr(torch, device.type).get_rng_state(device)


# Making up a batch


def _row_count(layout: Layout) -> int:
    stored = sum(math.prod(matrix.shape) for matrix in layout.matrices)
    computed = sum(target.width * (_STEPS if target.per_step else 1) for target in layout.targets.values())
    for padder in layout.sequences:
        step_size = math.prod(padder.steps.step_shape)
        stored += min(padder.steps.max_length or _STEPS, _STEPS) * step_size
        computed += (padder.steps.max_length or _STEPS) * step_size
    rows = min(_ROWS, _STORED_VALUES // max(stored, 1), _COMPUTED_VALUES // max(computed, 1))
    return max(rows, _MIN_ROWS)


def _random_batch(layout: Layout, rows: int, generator: np.random.Generator) -> tuple[_Batch, _Batch]:
    """Returns the inputs, and the labels with the weight. Each column is drawn by itself."""
    inputs: dict[str, np.ndarray] = {}
    labels: dict[str, np.ndarray] = {}
    if layout.ids:
        inputs[X_CAT] = np.stack([_ids(ids, rows, generator) for ids in layout.ids], axis=1)
    if layout.numeric_names:
        numbers = [output for output in layout.outputs if isinstance(output, Numbers)]
        inputs[X_NUM] = np.concatenate([_numbers(output, rows, generator) for output in numbers], axis=1)
    for name, target in layout.targets.items():
        if not target.per_step:
            labels[layout.label_keys[name]] = _labels(target, rows, generator)
    if layout.weights:
        labels[WEIGHT] = generator.uniform(0.5, 1.5, rows).astype(np.float32)

    # A network may need its sequences to be in step. Packing them for an RNN needs the longest first, and none empty.
    row_lengths = np.linspace(_STEPS, 1, rows).round().astype(np.int64)
    for padder in layout.sequences:
        element, step_shape = padder.steps.element, padder.steps.step_shape
        steps = min(padder.steps.max_length or _STEPS, _STEPS)
        lengths = np.ceil(row_lengths * steps / _STEPS).astype(np.int64)
        if isinstance(element, Ids):
            values = _ids(element, rows * steps * math.prod(step_shape), generator)
        elif isinstance(element, Numbers):
            values = _numbers(element, rows * steps * math.prod(step_shape) // len(element.names), generator)
        else:
            values = _labels(element, rows * steps, generator)
        values = values.reshape(rows, steps, *step_shape).astype(padder.dtype)
        values[np.arange(steps) >= lengths[:, None]] = padder.filler
        part = labels if isinstance(element, Target) else inputs
        part |= {padder.key: values, padder.length_key: lengths}
    return _as_tensors(inputs), _as_tensors(labels)


def _ids(ids: Ids, count: int, generator: np.random.Generator) -> np.ndarray:
    """Any id but the padding. One in eight is null or unknown."""
    drawn = generator.integers(1, ids.cardinality, count)
    drawn[::8] = generator.integers(1, max(ids.reserved, 2), len(drawn[::8]))
    return generator.permutation(drawn)


def _numbers(numbers: Numbers, count: int, generator: np.random.Generator) -> np.ndarray:
    """Returns [count, columns] in the range of the fit, which a network may rely on. The tails are drawn more often."""
    columns = []
    for grid in numbers.grids or [()] * len(numbers.names):
        evenly = (generator.permutation(count) + generator.random(count)) / count
        quantiles = (1 - np.cos(np.pi * evenly)) / 2
        grid = grid or (-2.0, 2.0)
        columns.append(np.interp(quantiles, np.linspace(0, 1, len(grid)), grid))
    return np.stack(columns, axis=1).astype(np.float32)


def _labels(target: Target, count: int, generator: np.random.Generator) -> np.ndarray:
    if target.task == "multiclass":
        return generator.integers(0, target.classes, count)
    if target.task == "regression":
        return generator.standard_normal(count, np.float32)
    shape = (count, target.classes) if target.task == "multilabel" else (count,)
    return generator.integers(0, 2, shape).astype(np.float32)
