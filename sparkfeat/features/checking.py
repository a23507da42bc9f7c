"""Holds a kind from another package to the outputs that it declares."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparkfeat.batch.outputs import Ids, Numbers, Output
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature


def require_declared(feature: Feature, outputs: Sequence[Output], encoded: Any, rows: int) -> None:
    """`encoded` is what the feature's `encode` gave for so many rows."""
    if not isinstance(encoded, list | tuple) or len(encoded) != len(outputs):
        found = f"a list of {len(encoded)}" if isinstance(encoded, list | tuple) else f"a {type(encoded).__name__}"
        raise _broken(feature, f"a list of {len(outputs)}, with an array for each output", found)
    for output, values in zip(outputs, encoded, strict=True):
        if isinstance(output, Ids):
            _check_ids(feature, output, values, rows)
        elif isinstance(output, Numbers):
            _check_numbers(feature, output, values, rows)


def _check_ids(feature: Feature, output: Ids, values: Any, rows: int) -> None:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iu" or values.shape != (rows,):
        raise _broken(feature, f"integers [{rows}] for {output.name!r}", _described(values))
    if len(outside := values[(values < 0) | (values >= output.cardinality)]):
        raise _broken(feature, f"ids from 0 to {output.cardinality - 1} for {output.name!r}", str(outside[0]))


def _check_numbers(feature: Feature, output: Numbers, values: Any, rows: int) -> None:
    shape = (rows, len(output.names))
    if not isinstance(values, np.ndarray) or values.dtype != np.float32 or values.shape != shape:
        raise _broken(feature, f"float32 {list(shape)} for {output.names[0]!r}", _described(values))
    if len(odd := values[~np.isfinite(values)]):
        raise _broken(feature, f"finite numbers for {output.names[0]!r}", str(odd[0]))


def _described(values: Any) -> str:
    return f"{values.dtype} {list(values.shape)}" if isinstance(values, np.ndarray) else f"a {type(values).__name__}"


def _broken(feature: Feature, declared: str, found: str) -> SparkfeatError:
    return SparkfeatError(
        f"The kind {feature.kind!r} must encode feature {feature.name!r} as {declared}, but gave {found}. "
        f"Mend {type(feature).__name__}.encode, or its outputs."
    )
