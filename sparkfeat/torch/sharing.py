"""The state of a module that uses only parts of tensors which it shares.

Its `state_dict` has just those parts. So it equals that of a module built for the same features alone, and a saved
tower carries none of the other towers' tables.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Part:
    """Some stretches of a tensor along one axis, end to end."""

    axis: int
    spans: tuple[tuple[int, int], ...]  # The start and the length of each.

    def views(self, whole: Tensor) -> list[Tensor]:
        return [whole.narrow(self.axis, start, length) for start, length in self.spans]


def narrow_state(state: dict[str, Tensor], prefix: str, parts: Mapping[str, Part]) -> None:
    """Replaces each whole tensor of `state` with a copy of its part."""
    for key, part in parts.items():
        state[prefix + key] = torch.cat(part.views(state[prefix + key]), part.axis)


def widen_state(
    state: dict[str, Tensor], prefix: str, parts: Mapping[str, Part], wholes: Mapping[str, Tensor], errors: list[str]
) -> None:
    """Writes each part in `state` into its tensor of `wholes`, and puts that tensor in its place."""
    for key, part in parts.items():
        if prefix + key not in state:
            continue
        stored, whole = state[prefix + key], wholes[key]
        lengths = [length for _, length in part.spans]
        shape = list(whole.shape)
        shape[part.axis] = sum(lengths)
        if list(stored.shape) == shape:
            for view, piece in zip(part.views(whole), stored.detach().split(lengths, part.axis), strict=True):
                view.copy_(piece)
        else:
            errors.append(f"size mismatch for {prefix + key}: the state has {list(stored.shape)}, not {shape}.")
        state[prefix + key] = whole
