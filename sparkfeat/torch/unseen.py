"""Keeps inputs that training never showed a network away from its untrained weights.

A column that was constant in training has weights that nothing corrected, and so has an id that no row had. `train`
and the job note those inputs in a *guard*, a dict of tensors that a run stores beside the weights. A hook applies it to
each batch in evaluation mode, so it works for any network. In training mode the hook stops guarding each id that
occurs and each column that varies, so that a network can go on learning in a user's own loop.

    constants   For a batch key: which of its `columns` were constant, and their `values`. They get those values again.
    ids         For a batch key: where each column's table `starts` in `seen`, its `sizes`, and its `stand_ins`.
    seen        For each id of all those tables, whether it keeps its own row. Any other becomes its table's stand-in.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkfeat.features.outputs import Ids
from sparkfeat.fitted.layout import X_CAT, X_NUM, Layout
from sparkfeat.torch.layers import in_graph, read_tensor

Guard = dict[str, Any]

_ATTRIBUTE = "_sparkfeat_guard"


def guard_of(network: nn.Module) -> Guard | None:
    """None for a network that neither `train` nor a job has trained."""
    return vars(_uncompiled(network)).get(_ATTRIBUTE)


def set_guard(network: nn.Module, guard: Guard | None) -> None:
    """Replaces the network's guard. It is no part of the `state_dict`, whose keys stay those of the user's class."""
    network = _uncompiled(network)
    hooks = network._forward_pre_hooks
    for key in [key for key, hook in hooks.items() if hook is _guard_batch]:
        del hooks[key]
    vars(network)[_ATTRIBUTE] = guard
    if guard and (guard["constants"] or guard["ids"]):
        nn.Module.register_forward_pre_hook(network, _guard_batch, prepend=True)  # A scripted module hides its own.


def all_guards(network: nn.Module) -> dict[str, Guard]:
    """By the name of the module, since a trained network may have become a part of another."""
    return {name: vars(module)[_ATTRIBUTE] for name, module in network.named_modules() if vars(module).get(_ATTRIBUTE)}


def restore_guards(network: nn.Module, guards: Mapping[str, Guard]) -> None:
    """Undoes `all_guards`, for a network that has been given the weights that were stored with them."""
    for name, module in network.named_modules():
        if name in guards or guard_of(module):
            set_guard(module, guards.get(name))


def grown_guard(guard: Guard, layout: Layout, former: Mapping[str, np.ndarray]) -> Guard:
    """The guard for later features. `former` is from `former_ids`. An id is seen only if its present value was."""
    constants = dict(guard["constants"])
    if X_CAT in constants:
        constants[X_CAT] = _grown_constants(constants[X_CAT], layout.ids, former)
    if not guard["ids"]:
        return {"constants": constants, "ids": {}}

    outputs = {X_CAT: layout.ids}
    for padder in layout.input_sequences.values():
        if isinstance(padder.steps.element, Ids):
            outputs[padder.key] = [padder.steps.element]
    seen = dict.fromkeys((ids.table for ids in layout.embedded), torch.zeros(0))
    for key, rule in guard["ids"].items():
        for ids, start in zip(outputs[key], rule["starts"].reshape(-1).tolist(), strict=True):
            sources = torch.from_numpy(former.get(ids.table, np.arange(ids.cardinality)))
            is_new = (sources < ids.reserved) & (torch.arange(ids.cardinality) >= ids.reserved)
            seen[ids.table] = guard["seen"].cpu()[start + sources] & ~is_new

    starts = dict(zip(seen, np.cumsum([0, *map(len, seen.values())]).tolist(), strict=False))
    rules = {}
    for key, rule in guard["ids"].items():
        own_starts = torch.tensor([starts[ids.table] for ids in outputs[key]])
        sizes = torch.tensor([ids.cardinality for ids in outputs[key]])
        rules[key] = rule | {"starts": own_starts.view_as(rule["starts"]), "sizes": sizes.view_as(rule["sizes"])}
    return {"constants": constants, "ids": rules, "seen": torch.cat(list(seen.values()))}


def _grown_constants(
    rule: dict[str, Tensor], columns: Sequence[Ids], former: Mapping[str, np.ndarray]
) -> dict[str, Tensor]:
    """A constant follows its value to its present id. If the value has gone, the column is no longer held to it."""
    is_constant, values = rule["columns"].clone(), rule["values"].clone()
    for column, ids in enumerate(columns):
        if is_constant[column] and ids.table in former:
            present = np.flatnonzero(former[ids.table] == int(values[column]))
            if len(present):
                values[column] = int(present[0])
            else:
                is_constant[column] = False
    return {"columns": is_constant, "values": values}


def _uncompiled(network: nn.Module) -> nn.Module:
    return getattr(network, "_orig_mod", network)


def _guard_batch(network: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """What is no batch of this network is passed on as it is, for the network to refuse."""
    given = arguments[0] if arguments else None
    batch = given._asdict() if hasattr(given, "_asdict") else given  # type: ignore[union-attr]
    if not isinstance(batch, Mapping):
        return None
    guard = vars(network)[_ATTRIBUTE]
    guarded = dict(batch)
    for key, rule in guard["ids"].items():
        if (ids := _read(guarded, key, rule["starts"])) is not None:
            guarded[key] = _replace_unseen_ids(ids, _moved(rule, ids), _moved(guard, ids)["seen"], network.training)
    for key, rule in guard["constants"].items():
        if (values := _read(guarded, key, rule["values"])) is not None:
            is_sequence = key not in (X_CAT, X_NUM) and values.ndim > 1
            lengths = read_tensor(batch, f"{key}_length") if is_sequence else None
            guarded[key] = _restore_constants(values, lengths, _moved(rule, values), network.training)
    return (guarded, *arguments[1:])


def _read(batch: Mapping[str, Any], key: str, row: Tensor) -> Tensor | None:
    """None unless the batch has the key, and its last axes have the shape of `row`."""
    if key not in batch:
        return None
    values = read_tensor(batch, key)
    return values if values.shape[values.ndim - row.ndim :] == row.shape else None


def _moved(tensors: dict[str, Any], batch_values: Tensor) -> dict[str, Any]:
    """Moves the guard's tensors to the batch's device, where they stay for the next batch."""
    device = batch_values.device
    elsewhere = [name for name, value in tensors.items() if isinstance(value, Tensor) and value.device != device]
    if in_graph():
        return tensors | {name: tensors[name].to(device) for name in elsewhere}
    for name in elsewhere:
        with torch.inference_mode(False):  # Training may change it later.
            tensors[name] = tensors[name].to(device)
    return tensors


def _replace_unseen_ids(ids: Tensor, rule: dict[str, Tensor], seen: Tensor, is_training: bool) -> Tensor:
    """An id outside its table counts as padding, which is seen. So it stays, and the network refuses it."""
    if ids.is_floating_point():
        return ids
    is_inside = (ids >= 0) & (ids < rule["sizes"])
    indices = rule["starts"] + ids * is_inside
    if is_training:
        seen.index_fill_(0, indices.flatten(), True)
        return ids
    return torch.where(seen[indices], ids, rule["stand_ins"].to(ids.dtype))


def _restore_constants(values: Tensor, lengths: Tensor | None, rule: dict[str, Tensor], is_training: bool) -> Tensor:
    """`lengths` are those of a sequence, whose padding stays as it is."""
    constants = rule["values"].to(values.dtype)
    is_constant = rule["columns"]
    if lengths is not None:
        is_real = torch.arange(values.shape[1], device=values.device) < lengths.to(values.device)[:, None]
        is_constant = is_constant & (is_real[..., None] if values.ndim == 3 else is_real)
    if not is_training:
        return torch.where(is_constant, constants, values)
    is_same = torch.isclose(values, constants, rtol=1e-5) if values.is_floating_point() else values == constants
    has_changed = (is_constant & ~is_same).flatten(0, values.ndim - constants.ndim - 1).any(0)
    rule["columns"].logical_and_(~has_changed)
    return values
