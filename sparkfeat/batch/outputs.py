"""What a feature puts into a batch. Adapters build their schemas and tables from these, never from kinds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ids:
    """One column of `x_cat`, encoded as integers [rows]. Id 0 is padding and 1 is null."""

    name: str
    table: str  # Outputs that name one table share their embeddings.
    cardinality: int
    reserved: int  # The ids below this stand for no value that the fit saw, so their embeddings start at zero.


@dataclass(frozen=True)
class Numbers:
    """Some columns of `x_num`, encoded as float32 [rows, len(names)]."""

    names: tuple[str, ...]
    grids: tuple[tuple[float, ...], ...] = ()  # For each column, evenly spaced quantiles of what is encoded.


@dataclass(frozen=True)
class Target:
    """`y`, encoded as [rows]."""

    task: str
    classes: int  # 0 for regression.


@dataclass(frozen=True)
class Steps:
    """A sequence with batch keys of its own, encoded as an Arrow list a row: its steps' values, end to end."""

    name: str
    element: Ids | Numbers | Target
    step_shape: tuple[int, ...]  # () or (width,).
    max_length: int | None


Output = Ids | Numbers | Target | Steps
