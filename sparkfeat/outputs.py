"""What a feature puts into a batch. Adapters build their schemas and tables from these, never from kinds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ids:
    """One column of `x_cat`, encoded as integers [rows]."""

    name: str
    table: str  # Outputs that name one table share their embeddings.
    cardinality: int
    reserved: int  # The ids below this (padding, null, unknown) stand for no known value.


@dataclass(frozen=True)
class Numbers:
    """Some columns of `x_num`, encoded as float32 [rows, len(names)]."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Target:
    """`y`, encoded as [rows]."""

    task: str
    classes: int  # 0 for regression.


Output = Ids | Numbers | Target
