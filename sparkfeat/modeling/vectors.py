"""Matches vectors that were trained elsewhere to the rows of an embedding table."""

from typing import Any

import numpy as np

from sparkfeat.columns.arrays import as_array, is_pandas
from sparkfeat.columns.listed import distinct_keys, first_repeat, read_listed
from sparkfeat.columns.numbers import FLOAT32_MAX, read_matrix
from sparkfeat.columns.types import type_name
from sparkfeat.columns.unicode import composed
from sparkfeat.errors import SparkfeatError
from sparkfeat.modeling.records import FeatureRecord
from sparkfeat.vocabulary import ABSENT


def match_vectors(
    name: str, record: FeatureRecord | None, values: Any, vectors: Any, width: int, must_match: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the places [n] in the vocabulary of the values that it has, and their vectors [n, width]."""
    if record is None or not record.vocabulary:
        raise SparkfeatError(
            f"Feature {name!r} has no vocabulary, so no value has a row of its own. "
            "Load vectors into a Categorical, a Text or a Sequence that is not only hashed."
        )
    what = f"The list of values for {name!r}"
    array = read_listed(what, values, name)
    if record.composes:
        array = composed(array)
    keys = distinct_keys(what, array, name, record.fitted_type)
    matrix = _read_vectors(name, vectors, len(keys), width)
    is_odd = ~(np.abs(matrix) <= np.float32(FLOAT32_MAX)).all(axis=1)
    if is_odd.any():
        raise SparkfeatError(
            f"The vector of {array[int(is_odd.argmax())].as_py()!r:.80} for {name!r} has a null, a NaN or an infinity. "
            "Leave that value out."
        )

    places, _ = record.vocabulary.look_up(keys, type_name(array.type), not record.is_exact)
    matched = np.flatnonzero(places != ABSENT)
    repeat = first_repeat(places[matched])
    if repeat is not None:
        raise SparkfeatError(
            f"{what} has {array[int(matched[repeat])].as_py()!r:.80} and another spelling of it. Give each value once."
        )
    if must_match and len(keys) and not len(matched):
        known = record.vocabulary.values(np.zeros(1, np.int64), record.fitted_type)[0]
        raise SparkfeatError(
            f"No vector was loaded for {name!r}: its vocabulary has values such as {known!r:.80}, and none of those "
            f"given, such as {array[0].as_py()!r:.80}. Check how they are spelled."
        )
    return places[matched], matrix[matched]


def _read_vectors(name: str, vectors: Any, rows: int, width: int) -> np.ndarray:
    if is_pandas(vectors, "DataFrame"):
        vectors = vectors.to_numpy()
    is_matrix = isinstance(vectors, np.ndarray) and vectors.ndim == 2 and vectors.dtype.kind in "iuf"
    matrix = vectors if is_matrix else read_matrix(as_array(vectors, "vectors"), "vectors")
    if len(matrix) != rows:
        raise SparkfeatError(f"{name!r} got {rows:,} values and {len(matrix):,} vectors. Give one vector for each.")
    if rows and matrix.shape[1] != width:
        raise SparkfeatError(
            f"The table of {name!r} has the width {width}, but the vectors have the width {matrix.shape[1]}. "
            f"Build the module with dim={{{name!r}: {matrix.shape[1]}}}."
        )
    return matrix.reshape(rows, width)
