"""The Keras layer that turns a nested batch into a network's input. It runs on Keras 2 and 3."""

import functools
import math
import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, cast

import numpy as np
import tensorflow as tf

from sparkfeat.errors import SparkfeatError, suggest
from sparkfeat.features.outputs import Ids
from sparkfeat.fitted.embeddings import (
    INITIAL_DEVIATION,
    Dim,
    other_weights,
    pooling_by_name,
    require_memory,
    table_bytes,
    table_widths,
)
from sparkfeat.fitted.features import FittedFeatures, id_out_of_range, require_fitted
from sparkfeat.fitted.layout import X_CAT, X_NUM
from sparkfeat.storage.files import Format
from sparkfeat.tf.datasets import Structure

keras = tf.keras

_FORMAT = Format("sparkfeat.keras-layer", 1)

_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")  # What both Keras 2 and 3 take as a layer's name.


@dataclass(frozen=True)
class _Part:
    """One entry of `x`, as a part of the output."""

    name: str
    table: int | None = None  # For ids, the index of their table.
    length: str | None = None  # For a sequence, the entry that has its lengths.
    pooling: str | None = None


def feature_layer(
    fitted: FittedFeatures, *, dim: Dim = None, pooling: str | Mapping[str, str] = "mean", **options: Any
) -> "FeatureLayer":
    """Builds a Keras layer that embeds the ids of a batch and joins them with its numbers.

    It is the Keras form of `sparkfeat.torch.FeatureEmbedding`, with the same widths and order. It runs on Keras 2,
    and on Keras 3 over TensorFlow. Import `sparkfeat.tf` before you load a saved model that holds it.

    Args:
        fitted: The fitted features that encode the batches.
        dim: The width of the tables: one number, a mapping from a feature's or a vocabulary's name, or a
            function of the cardinality. A table with no given width gets twice the fourth root of its
            cardinality, rounded up to a power of two, and at most 64.
        pooling: How to reduce a sequence's real steps: "mean", "sum" or "max", or a mapping from a sequence's name
            to one of those. An empty sequence gives zeros. Lists that are in step are pooled each alone.
        **options: The options of any Keras layer, such as `name`.

    Returns:
        A layer from the `x` of a batch of `make_dataset` to float32 [rows, output_dim]. It has `output_dim`,
        `make_inputs()` and `table(name)`.

    Example:
        >>> import tensorflow as tf
        >>> import sparkfeat as sf
        >>> from sparkfeat.tf import feature_layer
        >>> data = {"shop": ["a", "a", "b"], "price": [1.0, 2.0, 3.0]}
        >>> layer = feature_layer(sf.fit([sf.Categorical("shop"), sf.Numeric("price")], data), dim=4)
        >>> layer.output_dim  # Four for the shop, and one for the price
        5
        >>> inputs = layer.make_inputs()
        >>> model = tf.keras.Model(inputs, tf.keras.layers.Dense(1)(layer(inputs)))
        >>> model.output_shape
        (None, 1)
    """
    layout = require_fitted(fitted).layout
    structure = Structure(layout)
    widths = table_widths(fitted, dim)
    require_memory(table_bytes(fitted, dim))
    tables = {ids.table: [ids.cardinality, widths[ids.table], ids.reserved] for ids in layout.embedded}
    table_indices = {ids.name: list(tables).index(ids.table) for ids in layout.embedded}
    parts = _parts_in_order(structure, table_indices, pooling)
    if not parts:
        raise SparkfeatError("These features have only a label. Fit them with some inputs too.")
    dtypes = {field.key: np.dtype(field.dtype).name for field in layout.fields}
    plan = {
        "fingerprint": fitted.fingerprint,
        "entries": {entry.name: [structure.shape(entry), dtypes[entry.key]] for entry in structure.entries},
        "features": table_indices,
        "tables": list(tables.values()),
        "parts": [asdict(part) for part in parts],
    }
    return FeatureLayer(_FORMAT.dump(plan).decode(), **options)


def _parts_in_order(
    structure: Structure, table_indices: Mapping[str, int], pooling: str | Mapping[str, str]
) -> list[_Part]:
    """Lists the parts of the output: single ids, sequences of ids, single numbers, then sequences of numbers."""
    ids = [_Part(entry.name, table_indices[entry.name]) for entry in structure.entries if entry.key == X_CAT]
    numbers = [_Part(entry.name) for entry in structure.entries if entry.key == X_NUM]
    sequences = structure.layout.input_sequences
    for name, method in pooling_by_name(pooling, sequences).items():
        padder = sequences[name]
        if isinstance(padder.steps.element, Ids):
            ids.append(_Part(padder.key, table_indices[name], padder.length_key, method))
        else:
            numbers.append(_Part(padder.key, None, padder.length_key, method))
    return ids + numbers


@keras.utils.register_keras_serializable("sparkfeat")
class FeatureLayer(keras.layers.Layer):  # type: ignore[name-defined]
    """The layer that `feature_layer` builds.

    `plan` describes its entries and tables. It is JSON text, because Keras stores text in a saved model and does not
    wrap it for tracking, as it does a dict.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.tf import feature_layer
        >>> layer = feature_layer(sf.fit([sf.Categorical("shop")], {"shop": ["a", "b"]}), dim=4)
        >>> tuple(layer(layer.make_inputs()).shape)
        (None, 4)
    """

    def __init__(self, plan: str, **options: Any) -> None:
        super().__init__(**options)
        self._plan = plan
        self._tables = [
            self.add_weight(name=f"table_{n}", shape=(rows, width), initializer=_initializer(reserved))
            for n, (rows, width, reserved) in enumerate(self._planned["tables"])
        ]
        self.output_dim = sum(map(self._width, self._parts))
        self.built = True

    def make_inputs(self) -> OrderedDict[str, Any]:
        """Makes the inputs of a functional Keras model.

        Returns:
            A `keras.Input` for each entry of a batch's `x`, by name, with that entry's shape and dtype.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.tf import feature_layer
            >>> fitted = sf.fit([sf.Sequence(sf.Categorical("seen"), max_length=3)], {"seen": [["tea", "jam"], []]})
            >>> inputs = feature_layer(fitted).make_inputs()
            >>> {name: tuple(value.shape) for name, value in inputs.items()}
            {'seen': (None, 3), 'seen_length': (None,)}
        """
        inputs = OrderedDict()
        for name, (shape, dtype) in self._planned["entries"].items():
            layer_name = name if _PLAIN_NAME.fullmatch(name) else None
            inputs[name] = keras.Input(tuple(shape), dtype=dtype, name=layer_name)
        return inputs

    def table(self, name: str) -> Any:
        """Returns the embedding table of one feature.

        Args:
            name: A key of `fitted.cardinalities`.

        Returns:
            The variable, [cardinality, width]. Row `i` is the vector of id `i`.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.tf import feature_layer
            >>> fitted = sf.fit([sf.Categorical("shop")], {"shop": ["a", "a", "b"]})
            >>> tuple(feature_layer(fitted, dim=4).table("shop").shape)  # Padding, null, unknown, "a" and "b"
            (5, 4)
        """
        table_indices = self._planned["features"]
        if name not in table_indices:
            raise SparkfeatError(f"No feature with an embedding is called {name!r}. {suggest(name, table_indices)}")
        return self._tables[table_indices[name]]

    def call(self, inputs: Mapping[str, Any]) -> tf.Tensor:
        """Turns a batch's `x`, or the whole batch, into [rows, output_dim]."""
        is_whole_batch = isinstance(inputs, Mapping) and isinstance(inputs.get("x"), Mapping)
        x = inputs["x"] if is_whole_batch else inputs
        outputs = []
        for part in self._parts:
            values = self._read(x, part.name)
            if part.table is not None:
                values = self._look_up(values, part)
            values = tf.cast(values, self.compute_dtype)
            if part.length is None:
                outputs.append(tf.reshape(values, (-1, self._width(part))))
            else:
                steps = tf.reshape(values, (tf.shape(values)[0], tf.shape(values)[1], self._width(part)))
                outputs.append(_pool(steps, self._read(x, part.length), part.pooling))
        return tf.concat(outputs, axis=1)

    def compute_output_shape(self, input_shape: Any) -> tuple[None, int]:
        return None, self.output_dim

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "plan": self._plan}

    def save_own_variables(self, store: Any) -> None:
        store["fingerprint"] = np.frombuffer(bytes.fromhex(self._planned["fingerprint"]), np.uint8)
        for number, table in enumerate(self._tables):
            store[str(number)] = table.numpy()

    def load_own_variables(self, store: Any) -> None:
        stored = bytes(np.asarray(store["fingerprint"], np.uint8)).hex()
        if stored != self._planned["fingerprint"]:
            raise other_weights(stored, self._planned["fingerprint"])
        for number, table in enumerate(self._tables):
            table.assign(np.asarray(store[str(number)]))

    @property
    def _planned(self) -> dict[str, Any]:
        return _parsed(self._plan)

    @property
    def _parts(self) -> list[_Part]:
        return [_Part(**part) for part in self._planned["parts"]]

    def _width(self, part: _Part) -> int:
        """Returns how many columns of the output a part fills."""
        shape, _ = self._planned["entries"][part.name]
        count = math.prod(shape[1:] if part.length else shape)  # Pooling removes a sequence's axis of steps.
        if part.table is None:
            return count
        _, table_width, _ = self._planned["tables"][part.table]
        return count * table_width

    def _read(self, x: Any, name: str) -> tf.Tensor:
        """Returns `x[name]` as a tensor, after checking its shape and dtype."""
        if not isinstance(x, Mapping) or name not in x:
            received = f"has the keys {list(x)}" if isinstance(x, Mapping) else f"is a {type(x).__name__}"
            raise SparkfeatError(f"x must be a dict with the key {name!r}, but {received}. Take it from make_dataset.")
        values = tf.convert_to_tensor(x[name])
        shape, dtype = self._planned["entries"][name]
        if not shape and values.shape[1:] == [1]:
            values = values[:, 0]
        has_wrong_dtype = dtype == "int64" and not values.dtype.is_integer
        if has_wrong_dtype or not values.shape.is_compatible_with([None, *shape]):
            raise SparkfeatError(
                f"{name} must be {dtype} of the shape {[None, *shape]}, but is {values.dtype.name} of the shape "
                f"{values.shape}. Encode with the fitted features that built this model."
            )
        return values

    def _look_up(self, ids: tf.Tensor, part: _Part) -> tf.Tensor:
        """Gathers the vectors of some ids. An id outside the table fails, in eager mode and in a graph.

        XLA drops the check, and would take the nearest row. It has no way to fail, so there the vector is NaN.
        """
        table = self._tables[cast(int, part.table)]
        rows = table.shape[0]
        outside = (ids < 0) | (ids >= rows)  # On a GPU, such an id would quietly give zeros.
        if tf.executing_eagerly() and tf.reduce_any(outside):
            raise id_out_of_range(part.name, ids[outside].numpy()[0], rows)
        message = str(id_out_of_range(part.name, "outside it", rows))
        check = tf.debugging.Assert(~tf.reduce_any(outside), [message, tf.reduce_max(ids)])
        with tf.control_dependencies([check]):
            vectors = tf.gather(table, tf.identity(ids))
        return vectors + tf.where(outside, tf.constant(math.nan, vectors.dtype), 0)[..., None]


@functools.lru_cache(maxsize=16)
def _parsed(plan: str) -> dict[str, Any]:
    return _FORMAT.parse(plan, "The layer's configuration")


def _initializer(reserved: int) -> Any:
    """Returns an initializer that draws random rows, but leaves the first `reserved` rows at zero."""

    def draw(shape: tuple[int, int], dtype: Any = None) -> tf.Tensor:
        rows, width = shape
        drawn = keras.initializers.RandomNormal(stddev=INITIAL_DEVIATION)((rows - reserved, width), dtype)
        return tf.pad(drawn, [(reserved, 0), (0, 0)])

    return draw


def _pool(steps: tf.Tensor, lengths: tf.Tensor, pooling: str | None) -> tf.Tensor:
    """Reduces [rows, L, size] to [rows, size] over the real steps. An empty sequence gives zeros."""
    mask = tf.sequence_mask(lengths, tf.shape(steps)[1])[..., None]
    counts = tf.cast(lengths[:, None], steps.dtype)
    if pooling == "max":
        maxima = tf.reduce_max(tf.where(mask, steps, steps.dtype.min), 1)
        return tf.where(counts > 0, maxima, 0)
    sums = tf.reduce_sum(tf.where(mask, steps, 0), 1)
    return sums / tf.maximum(counts, 1) if pooling == "mean" else sums
