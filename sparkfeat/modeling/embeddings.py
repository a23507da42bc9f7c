"""What embedding tables have in common in every framework: their widths, their pooling and their errors."""

import math
import os
from collections.abc import Callable, Mapping

from sparkfeat.errors import SparkfeatError, one_of, suggest, whole_number
from sparkfeat.fitted.features import FittedFeatures

Dim = int | Mapping[str, int] | Callable[[int], int] | None

INITIAL_DEVIATION = 0.02
POOLINGS = ("mean", "sum", "max")
# The defaults of the networks. They are here so that a configuration can be read without torch.
HIDDEN = (256, 128)
DROPOUT = 0.1
ENSEMBLE_HIDDEN = (128, 128)
MEMBERS = 8


def default_width(cardinality: int) -> int:
    """Returns twice the fourth root of the cardinality, rounded up to a power of two, and at most 64.

    Tables of one width share a look-up, so rounding to few widths makes a model faster.
    """
    return min(64, 2 ** math.ceil(math.log2(2 * cardinality**0.25)))


def table_widths(fitted: FittedFeatures, dim: Dim) -> dict[str, int]:
    """Returns the width of each table, by the table's name."""
    given = _given_widths(fitted, dim) if isinstance(dim, Mapping) else {}
    rule = default_width if dim is None or isinstance(dim, Mapping) else dim
    widths: dict[str, int] = {}
    for ids in fitted.layout.embedded:
        if ids.table in widths:
            continue
        if ids.table in given:
            width = given[ids.table]
        elif callable(rule):  # It gets the cardinality of the first fit, so that an update changes no width.
            width = rule(fitted.lineage.first_cardinalities[ids.table])
        else:
            width = rule
        widths[ids.table] = whole_number(f"The dim of {ids.name!r}", width, 1)
    return widths


def table_bytes(fitted: FittedFeatures, dim: Dim) -> dict[str, int]:
    """Returns the bytes of each table as float32, keyed by a description for the error of `require_memory`."""
    widths = table_widths(fitted, dim)
    rows = {ids.table: ids.cardinality for ids in fitted.layout.embedded}
    return {
        f"the table {name!r}, of {rows[name]:,} rows of width {width:,}": 4 * rows[name] * width
        for name, width in widths.items()
    }


def require_memory(sizes: Mapping[str, int], copies: int = 1) -> None:
    """Refuses weights that cannot fit, before the system kills the process for them. Training needs several copies."""
    if not hasattr(os, "sysconf"):
        return
    needed = copies * sum(sizes.values())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        purpose = " to train" if copies > 1 else ""
        largest = max(sizes, key=sizes.__getitem__)
        raise SparkfeatError(
            f"The weights need {needed >> 30:,} GiB{purpose}, but this machine has {memory >> 30:,} GiB. "
            f"The largest is {largest}. Lower its oov_buckets, buckets or max_size, or the widths in dim and hidden."
        )


def pooling_by_name(pooling: str | Mapping[str, str], sequences: Mapping[str, object]) -> dict[str, str]:
    """Checks the `pooling` option, and returns the pooling of each sequence."""
    if not isinstance(pooling, Mapping):
        return dict.fromkeys(sequences, one_of("pooling", pooling, POOLINGS))
    unknown = [name for name in pooling if name not in sequences]
    if unknown:
        name = unknown[0]
        raise SparkfeatError(f"pooling names {name!r}, which is no input sequence. {suggest(name, sequences)}")
    return {name: one_of(f"The pooling of {name!r}", pooling.get(name, "mean"), POOLINGS) for name in sequences}


def other_weights(stored: str, fingerprint: str) -> SparkfeatError:
    """Returns the error for a checkpoint whose fingerprint, `stored`, is not the model's."""
    return SparkfeatError(
        f"The checkpoint was trained with other fitted features (fingerprint {stored[:12]}, not {fingerprint[:12]}), "
        "so its rows stand for other values. Build the model from the features that were saved with it."
    )


def _given_widths(fitted: FittedFeatures, dim: Mapping[str, int]) -> dict[str, int]:
    """Turns widths by a feature's or a vocabulary's name into widths by the table's name."""
    table_of = {ids.table: ids.table for ids in fitted.layout.embedded}
    table_of |= {ids.name: ids.table for ids in fitted.layout.embedded}
    widths: dict[str, int] = {}
    for name, width in dim.items():
        if name not in table_of:
            raise SparkfeatError(f"dim names {name!r}, which has no embedding. {suggest(name, table_of)}")
        table = table_of[name]
        widths.setdefault(table, width)
        if widths[table] != width:
            raise SparkfeatError(
                f"Features that share the vocabulary {table!r} share a table, but dim gives them "
                f"the widths {widths[table]} and {width}. Give one width."
            )
    return widths
