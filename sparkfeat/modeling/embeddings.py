"""What embedding tables have in common in every framework: their widths, their pooling and their errors."""

import math
import os
from collections.abc import Callable, Mapping

from sparkfeat.errors import SparkfeatError, one_of, suggest, whole_number
from sparkfeat.fitted import FittedFeatures

Dim = int | Mapping[str, int] | Callable[[int], int] | None

INITIAL_DEVIATION = 0.02
POOLINGS = ("mean", "sum", "max")
HIDDEN, DROPOUT = (256, 128), 0.1  # Of the layers above the tables, here so that a configuration needs no torch.


def default_width(cardinality: int) -> int:
    """Twice the fourth root, rounded up to a power of two, and at most 64. Few widths mean few look-ups."""
    return min(64, 2 ** math.ceil(math.log2(2 * cardinality**0.25)))


def table_widths(fitted: FittedFeatures, dim: Dim) -> dict[str, int]:
    """By the table's name."""
    given = _given_widths(fitted, dim) if isinstance(dim, Mapping) else {}
    rule = default_width if dim is None or isinstance(dim, Mapping) else dim
    widths: dict[str, int] = {}
    for ids in fitted.layout.embedded:
        if ids.table not in widths:
            first = fitted.lineage.first_cardinalities[ids.table]
            width = given[ids.table] if ids.table in given else rule(first) if callable(rule) else rule
            widths[ids.table] = whole_number(f"The dim of {ids.name!r}", width, 1)
    return widths


def table_bytes(fitted: FittedFeatures, dim: Dim) -> dict[str, int]:
    """What each table takes as float32, by its description for `require_memory`."""
    widths = table_widths(fitted, dim)
    rows = {ids.table: ids.cardinality for ids in fitted.layout.embedded}
    return {
        f"the table {name!r}, of {rows[name]:,} rows of width {width:,}": 4 * rows[name] * width
        for name, width in widths.items()
    }


def require_memory(sizes: Mapping[str, int], copies: int = 1) -> None:
    """Refuses weights that cannot fit, before the system kills the process for them. Training needs several copies."""
    needed = copies * sum(sizes.values())
    if hasattr(os, "sysconf") and needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise SparkfeatError(
            f"The weights need {needed >> 30:,} GiB{' to train' * (copies > 1)}, but this machine has {memory >> 30:,} "
            f"GiB. The largest is {max(sizes, key=sizes.__getitem__)}. "
            "Lower its oov_buckets, buckets or max_size, or the widths in dim and hidden."
        )


def pooling_by_name(pooling: str | Mapping[str, str], sequences: Mapping[str, object]) -> dict[str, str]:
    if not isinstance(pooling, Mapping):
        return dict.fromkeys(sequences, one_of("pooling", pooling, POOLINGS))
    for name in pooling.keys() - sequences.keys():
        raise SparkfeatError(f"pooling names {name!r}, which is no input sequence. {suggest(name, sequences)}")
    return {name: one_of(f"The pooling of {name!r}", pooling.get(name, "mean"), POOLINGS) for name in sequences}


def other_weights(stored: str, fingerprint: str) -> SparkfeatError:
    return SparkfeatError(
        f"The checkpoint was trained with other fitted features (fingerprint {stored[:12]}, not {fingerprint[:12]}), "
        "so its rows stand for other values. Build the model from the features that were saved with it."
    )


def _given_widths(fitted: FittedFeatures, dim: Mapping[str, int]) -> dict[str, int]:
    outputs = fitted.layout.embedded
    table_of = {**{ids.table: ids.table for ids in outputs}, **{ids.name: ids.table for ids in outputs}}
    widths: dict[str, int] = {}
    for name, width in dim.items():
        if name not in table_of:
            raise SparkfeatError(f"dim names {name!r}, which has no embedding. {suggest(name, table_of)}")
        if widths.setdefault(table_of[name], width) != width:
            raise SparkfeatError(
                f"Features that share the vocabulary {table_of[name]!r} share a table, but dim gives them "
                f"the widths {widths[table_of[name]]} and {width}. Give one width."
            )
    return widths
