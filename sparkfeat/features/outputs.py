"""What a feature puts into a batch. Adapters build their schemas and tables from these, never from kinds."""

from dataclasses import dataclass
from typing import Any

IGNORED_CLASS = -100  # The class that torch's cross-entropy ignores.


@dataclass(frozen=True)
class Ids:
    """Declares one column of ids in `x_cat`. A custom kind returns it from `outputs`.

    For this output, the kind's `encode` returns integers `[rows]` below `cardinality`. Id 0 is padding and 1 is null.

    Args:
        name: The name of the column.
        table: The name of its embedding table. Outputs that name the same table share their embeddings.
        cardinality: The number of ids, the reserved ones included. The table has this many rows.
        reserved: The ids below this stand for no value that the fit saw, so their embeddings start at zero.

    Example:
        >>> from sparkfeat.extend import Ids
        >>> Ids("weekday", table="weekday", cardinality=2 + 7, reserved=2)
        Ids(name='weekday', table='weekday', cardinality=9, reserved=2)
    """

    name: str
    table: str
    cardinality: int
    reserved: int


@dataclass(frozen=True)
class Numbers:
    """Declares one or more columns of numbers in `x_num`. A custom kind returns it from `outputs`.

    For this output, the kind's `encode` returns finite float32 `[rows, len(names)]`.

    Args:
        names: The name of each column.
        grids: For each column, evenly spaced quantiles of its encoded values, from the least to the greatest.
            `FeatureEmbedding` places the pieces of its piecewise-linear embedding by them.

    Example:
        >>> from sparkfeat.extend import Numbers
        >>> Numbers(("angle_sin", "angle_cos"))
        Numbers(names=('angle_sin', 'angle_cos'), grids=())
    """

    names: tuple[str, ...]
    grids: tuple[tuple[float, ...], ...] = ()

    @property
    def _array_name(self) -> str | None:
        # The name of the array, if these numbers are its positions: `size` for `size[0]` and `size[1]`.
        stem = self.names[0].removesuffix("[0]")
        positions = tuple(f"{stem}[{position}]" for position in range(len(self.names)))
        return stem if self.names == positions else None


@dataclass(frozen=True)
class Target:
    """A label, encoded as [rows], or as [rows, classes] for the multilabel task."""

    task: str
    classes: int  # 0 for regression.
    # A value in the label's own units is `y * spread + centre`.
    centre: float = 0.0
    spread: float = 1.0
    name: str = ""
    reserved: int = 0  # Where the classes are the ids of a vocabulary, those below this stand for no known value.
    per_step: bool = False  # Whether it is the element of a sequence.

    @property
    def width(self) -> int:
        """How many numbers a network gives for it."""
        return self.classes if self.task in ("multiclass", "multilabel") else 1

    def likeliest(self, scores: Any) -> Any:
        """The class with the highest score on the last axis of an array or a tensor. No reserved id can win."""
        first = self.reserved if self.reserved < self.classes else 0
        return first + scores[..., first:].argmax(-1)


@dataclass(frozen=True)
class Weights:
    """How much each row counts in training, encoded as [rows]."""

    mean: float  # In the fit.


@dataclass(frozen=True)
class Steps:
    """A sequence with batch keys of its own. Each row is encoded as an Arrow list of its steps' values."""

    name: str
    element: Ids | Numbers | Target
    step_shape: tuple[int, ...]  # () or (width,).
    max_length: int | None
    in_step_with: str | None = None  # The sequence that it is embedded with.


Output = Ids | Numbers | Target | Weights | Steps


_KINDS: dict[str, type[Output]] = {kind.__name__.lower(): kind for kind in (Ids, Numbers, Target, Weights, Steps)}


def output_to_json(output: Output) -> dict[str, Any]:
    """Without the grids and `in_step_with`, which only a model needs."""
    if isinstance(output, Numbers):
        return {"kind": "numbers", "names": list(output.names)}
    stored = {"kind": type(output).__name__.lower(), **vars(output)}
    if isinstance(output, Steps):
        stored |= {"element": output_to_json(output.element), "step_shape": list(output.step_shape)}
        del stored["in_step_with"]
    return stored


def output_from_json(stored: dict[str, Any]) -> Output:
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()
    }
    if "element" in fields:
        fields["element"] = output_from_json(fields["element"])
    return _KINDS[fields.pop("kind")](**fields)
