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

from sparkfeat.batch.layout import X_CAT, X_NUM
from sparkfeat.batch.outputs import Ids
from sparkfeat.errors import SparkfeatError, suggest
from sparkfeat.fitted.features import FittedFeatures, id_out_of_range, require_fitted
from sparkfeat.io.documents import Format
from sparkfeat.modeling.embeddings import (
    INITIAL_DEVIATION,
    Dim,
    other_weights,
    pooling_by_name,
    require_memory,
    table_bytes,
    table_widths,
)
from sparkfeat.tf.structure import Structure

keras = tf.keras

FORMAT = Format("sparkfeat.keras-layer", 1)

_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")  # What both Keras 2 and 3 take as a layer's name.


@dataclass(frozen=True)
class _Part:
    """One entry of `x`, as a part of the output."""

    name: str
    table: int | None = None
    length: str | None = None  # For a sequence, the entry that has its lengths.
    pooling: str | None = None


def feature_layer(
    fitted: FittedFeatures, *, dim: Dim = None, pooling: str | Mapping[str, str] = "mean", **options: Any
) -> "FeatureLayer":
    """A Keras layer from the `x` of a nested batch to float32 [rows, output_dim].

    Its widths, its order, `dim` and `pooling` are those of `sparkfeat.torch.FeatureEmbedding`. `options` are those
    of any layer, such as `name`.
    """
    layout = require_fitted(fitted).layout
    structure, widths = Structure(layout), table_widths(fitted, dim)
    require_memory(table_bytes(fitted, dim))
    tables = {ids.table: [ids.cardinality, widths[ids.table], ids.reserved] for ids in layout.embedded}
    sequences = layout.input_sequences
    places = {ids.name: list(tables).index(ids.table) for ids in layout.embedded}
    parts = [_Part(entry.name, places[entry.name]) for entry in structure.entries if entry.key == X_CAT]
    parts += [_Part(entry.name) for entry in structure.entries if entry.key == X_NUM]
    for name, how in pooling_by_name(pooling, sequences).items():
        padder = sequences[name]
        parts.append(
            _Part(padder.key, places[name] if isinstance(padder.steps.element, Ids) else None, padder.length_key, how)
        )
    if not parts:
        raise SparkfeatError("These features have only a label. Fit them with some inputs too.")
    dtypes = {field.key: np.dtype(field.dtype).name for field in layout.fields}
    plan = {
        "fingerprint": fitted.fingerprint,
        "entries": {entry.name: [structure.shape(entry), dtypes[entry.key]] for entry in structure.entries},
        "features": places,
        "tables": list(tables.values()),
        "parts": [asdict(part) for part in sorted(parts, key=lambda one: one.table is None)],
    }
    return FeatureLayer(FORMAT.dump(plan).decode(), **options)


@keras.utils.register_keras_serializable("sparkfeat")
class FeatureLayer(keras.layers.Layer):  # type: ignore[name-defined]
    """`plan` is JSON text, which Keras stores in a saved model and leaves alone as an attribute."""

    def __init__(self, plan: str, **options: Any) -> None:
        super().__init__(**options)
        self.plan = plan
        self._tables = [
            self.add_weight(name=f"table_{n}", shape=(rows, width), initializer=_initializer(reserved))
            for n, (rows, width, reserved) in enumerate(self._planned["tables"])
        ]
        self.output_dim = sum(map(self._width, self._parts))
        self.built = True

    def make_inputs(self) -> OrderedDict[str, Any]:
        """A `keras.Input` for each entry of `x`."""
        return OrderedDict(
            (name, keras.Input(tuple(shape), dtype=dtype, name=name if _PLAIN_NAME.fullmatch(name) else None))
            for name, (shape, dtype) in self._planned["entries"].items()
        )

    def table(self, name: str) -> Any:
        """The weights of one feature, [cardinality, width]."""
        places = self._planned["features"]
        if name not in places:
            raise SparkfeatError(f"No feature with an embedding is called {name!r}. {suggest(name, places)}")
        return self._tables[places[name]]

    def call(self, inputs: Mapping[str, Any]) -> tf.Tensor:
        x = inputs["x"] if isinstance(inputs, Mapping) and isinstance(inputs.get("x"), Mapping) else inputs
        outputs = []
        for part in self._parts:
            values = self._read(x, part.name)
            values = tf.cast(values if part.table is None else self._look_up(values, part), self.compute_dtype)
            if part.length is None:
                outputs.append(tf.reshape(values, (-1, self._width(part))))
            else:
                steps = tf.reshape(values, (tf.shape(values)[0], tf.shape(values)[1], self._width(part)))
                outputs.append(_pool(steps, self._read(x, part.length), part.pooling))
        return tf.concat(outputs, axis=1)

    def compute_output_shape(self, input_shape: Any) -> tuple[None, int]:
        return None, self.output_dim

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "plan": self.plan}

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
        return _parsed(self.plan)

    @property
    def _parts(self) -> list[_Part]:
        return [_Part(**part) for part in self._planned["parts"]]

    def _width(self, part: _Part) -> int:
        step_shape = self._planned["entries"][part.name][0][bool(part.length) :]
        return math.prod(step_shape) * (1 if part.table is None else self._planned["tables"][part.table][1])

    def _read(self, x: Any, name: str) -> tf.Tensor:
        if not isinstance(x, Mapping) or name not in x:
            found = f"has the keys {list(x)}" if isinstance(x, Mapping) else f"is a {type(x).__name__}"
            raise SparkfeatError(f"x must be a dict with the key {name!r}, but {found}. Take it from make_dataset.")
        values, (shape, dtype) = tf.convert_to_tensor(x[name]), self._planned["entries"][name]
        if not shape and values.shape[1:] == [1]:
            values = values[:, 0]
        if not values.shape.is_compatible_with([None, *shape]) or (dtype == "int64" and not values.dtype.is_integer):
            raise SparkfeatError(
                f"{name} must be {dtype} of the shape {[None, *shape]}, but is {values.dtype.name} of the shape "
                f"{values.shape}. Encode with the fitted features that built this model."
            )
        return values

    def _look_up(self, ids: tf.Tensor, part: _Part) -> tf.Tensor:
        table = self._tables[cast(int, part.table)]
        rows = table.shape[0]
        outside = (ids < 0) | (ids >= rows)  # On a GPU, such an id would quietly give zeros.
        if tf.executing_eagerly() and tf.reduce_any(outside):
            raise id_out_of_range(part.name, ids[outside].numpy()[0], rows)
        message = str(id_out_of_range(part.name, "outside it", rows))
        with tf.control_dependencies([tf.debugging.Assert(~tf.reduce_any(outside), [message, tf.reduce_max(ids)])]):
            return tf.gather(table, tf.identity(ids))


@functools.lru_cache(maxsize=16)
def _parsed(plan: str) -> dict[str, Any]:
    return FORMAT.parse(plan, "The layer's configuration")


def _initializer(reserved: int) -> Any:
    def draw(shape: tuple[int, int], dtype: Any = None) -> tf.Tensor:
        drawn = keras.initializers.RandomNormal(stddev=INITIAL_DEVIATION)((shape[0] - reserved, shape[1]), dtype)
        return tf.pad(drawn, [(reserved, 0), (0, 0)])

    return draw


def _pool(steps: tf.Tensor, lengths: tf.Tensor, pooling: str | None) -> tf.Tensor:
    mask = tf.sequence_mask(lengths, tf.shape(steps)[1])[..., None]
    counts = tf.cast(lengths[:, None], steps.dtype)
    if pooling == "max":
        return tf.where(counts > 0, tf.reduce_max(tf.where(mask, steps, steps.dtype.min), 1), 0)
    sums = tf.reduce_sum(tf.where(mask, steps, 0), 1)
    return sums / tf.maximum(counts, 1) if pooling == "mean" else sums
