"""Fitted features: the one encoder that Spark, training and serving all use."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.batch.layout import Layout, Rows
from sparkfeat.batch.outputs import Ids, Output
from sparkfeat.columns.arrays import column_names, is_pandas, read_columns
from sparkfeat.columns.types import type_name
from sparkfeat.errors import SparkfeatError, suggest, warn
from sparkfeat.features.base import Feature, Fit, input_columns
from sparkfeat.features.checking import require_declared
from sparkfeat.features.registry import is_outside
from sparkfeat.features.specs import to_spec
from sparkfeat.fitted import describe, storage
from sparkfeat.fitted.monitor import SkewMonitor
from sparkfeat.io.paths import PathLike, locate
from sparkfeat.io.text.stored import StoredReading
from sparkfeat.statistics.model import Statistics


class FittedFeatures:
    """Vocabularies and scaler statistics, ready to encode. They need neither Spark nor torch.

    Get them from `sparkfeat.fit`, from a Spark model's `fitted`, or from `load`. In a notebook they show as a table.

    Example:
        >>> import sparkfeat as sf
        >>> fitted = sf.fit([sf.Categorical("shop"), sf.Numeric("price")], {"shop": ["a", "b"], "price": [1, 3]})
        >>> fitted.categorical_names, fitted.numeric_names, fitted.cardinalities
        (['shop'], ['price'], {'shop': 5})
    """

    def __init__(
        self, fits: Sequence[Fit], lineage: storage.Lineage | None = None, reading: dict[str, Any] | None = None
    ) -> None:
        self.fits = tuple(fits)
        self.layout = Layout([output for fit in fits for output in fit.feature.outputs(fit)])
        self.lineage = lineage or storage.Lineage((), {ids.table: ids.cardinality for ids in self.layout.embedded})
        self.reading = reading or {}  # How the text files of the fit were read, as JSON values.

    @property
    def features(self) -> list[Feature]:
        """The declarations, in their order.

        Example:
            >>> import sparkfeat as sf
            >>> fitted = sf.fit([sf.Numeric("price", log=True)], {"price": [1, 3]})
            >>> [(feature.name, feature.log) for feature in fitted.features]
            [('price', True)]
        """
        return [fit.feature for fit in self.fits]

    @property
    def categorical_names(self) -> list[str]:
        """The name of each column of `x_cat`.

        Example:
            >>> import sparkfeat as sf
            >>> sf.fit([sf.Timestamp("at", parts=["month", "day"])], {"at": ["2024-07-01"]}).categorical_names
            ['at_month', 'at_day']
        """
        return [ids.name for ids in self.layout.ids]

    @property
    def numeric_names(self) -> list[str]:
        """The name of each column of `x_num`.

        Example:
            >>> import sparkfeat as sf
            >>> sf.fit([sf.Numeric("size")], {"size": [[1, 2], [3, 4]]}).numeric_names
            ['size[0]', 'size[1]']
        """
        return list(self.layout.numeric_names)

    @property
    def cardinalities(self) -> dict[str, int]:
        """The rows that each feature's embedding table needs. Every id is below its cardinality.

        Example:
            >>> import sparkfeat as sf
            >>> sf.fit([sf.Categorical("shop")], {"shop": ["a", "b"]}).cardinalities  # Three ids are reserved
            {'shop': 5}
        """
        return {ids.name: ids.cardinality for ids in self.layout.embedded}

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the options, parameters and vocabularies that decide the encoding.

        Example:
            >>> import sparkfeat as sf
            >>> first = sf.fit([sf.Categorical("shop")], {"shop": ["a", "b"]})
            >>> second = sf.fit([sf.Categorical("shop")], {"shop": ["b", "a"]})
            >>> first.fingerprint == second.fingerprint
            True
        """
        parts = []
        for fit in self.fits:
            digest = None if fit.statistics.vocabulary is None else fit.vocabulary.digest
            parts.append([to_spec(fit.feature, encoding_only=True), fit.parameters, digest])
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def encode(self, data: Any) -> dict[str, np.ndarray]:
        """Turns raw rows into a batch.

        It warns once if a column has far more unknown values or nulls than it had in the fit.

        Args:
            data: A table of pandas, polars or Arrow, a dict of lists, or a list of dicts.

        Returns:
            `x_cat` int64 [rows, C], `x_num` float32 [rows, N] and `y` [rows], each only if a feature makes it. Each
            sequence adds NAME [rows, L] and NAME_length [rows]. `y` is also left out when `data` has no label column.

        Example:
            >>> import sparkfeat as sf
            >>> features = [sf.Categorical("shop"), sf.Numeric("price"), sf.Label("sold", task="binary")]
            >>> fitted = sf.fit(features, {"shop": ["a", "b", "a"], "price": [1, 2, 3], "sold": ["no", "yes", "no"]})
            >>> batch = fitted.encode([{"shop": "b", "price": 3}])
            >>> {key: values.tolist() for key, values in batch.items()}
            {'x_cat': [[4]], 'x_num': [[1.0]]}
        """
        has_every_column = isinstance(data, list | tuple) and not data
        chosen = self if has_every_column else self.for_columns(column_names(data))
        columns = read_columns(data, chosen.input_columns)
        self.warn_of_lost_zones(columns)
        rows = chosen.encode_columns(columns, self.monitor, is_pandas(data, "DataFrame"))
        return chosen.layout.stack(rows) | chosen.layout.pad(rows)

    def decode(self, name: str, ids: Any) -> np.ndarray:
        """Turns ids back into values.

        Args:
            name: One of the keys of `cardinalities`.
            ids: A list, an array or a tensor of any shape.

        Returns:
            Objects of the fitted type, in the shape of `ids`. The ids of padding, null and unknown values give None.

        Example:
            >>> import sparkfeat as sf
            >>> features = [sf.Categorical("shop"), sf.Numeric("price"), sf.Label("sold", task="binary")]
            >>> fitted = sf.fit(features, {"shop": ["a", "b", "a"], "price": [1, 2, 3], "sold": ["no", "yes", "no"]})
            >>> fitted.decode("shop", [3, 4, 2]).tolist()
            ['a', 'b', None]
        """
        owners: dict[str, tuple[Fit, Ids]] = {}
        for fit in self.fits:
            owners |= {output.name: (fit, output) for output in Layout(fit.feature.outputs(fit)).embedded}
        if name not in owners:
            raise SparkfeatError(f"No feature with ids is called {name!r}. {suggest(name, owners)}")
        fit, output = owners[name]
        ids = _as_numbers(ids, f"The ids of {name!r}")
        outside = ids[(ids < 0) | (ids >= output.cardinality) | (ids % 1 != 0)]
        if len(outside):
            raise id_out_of_range(name, outside[0], output.cardinality)
        return fit.feature.decode(fit, ids.astype(np.int64), name)

    def decode_label(self, y: Any) -> np.ndarray:
        """Turns `y` back into classes, or into values in the label's own units.

        Args:
            y: A list, an array or a tensor of any shape. For a binary label it may hold probabilities.

        Returns:
            An array in the shape of `y`.

        Example:
            >>> import sparkfeat as sf
            >>> features = [sf.Categorical("shop"), sf.Numeric("price"), sf.Label("sold", task="binary")]
            >>> fitted = sf.fit(features, {"shop": ["a", "b", "a"], "price": [1, 2, 3], "sold": ["no", "yes", "no"]})
            >>> fitted.decode_label([0.9, 0.2]).tolist()
            ['yes', 'no']
        """
        for fit in self.fits:
            if fit.feature.is_label:
                return fit.feature.decode(fit, _as_numbers(y, "y"), fit.feature.name)
        raise SparkfeatError("These features have no label to decode. Fit them with a Label.")

    def save(self, path: PathLike) -> None:
        """Writes a folder of JSON and Parquet. Features that were saved there stay readable until these are whole.

        Args:
            path: A local folder, a URL or a `RemotePath`.

        Example:
            >>> import sparkfeat as sf
            >>> sf.fit([sf.Categorical("shop")], {"shop": ["a"]}).save("features")
        """
        storage.write_folder(locate(path), self.to_files())

    @classmethod
    def load(cls, path: PathLike) -> "FittedFeatures":
        """Opens what `save` or `sparkfeat fit` wrote.

        Args:
            path: A local folder, a URL or a `RemotePath`.

        Example:
            >>> import sparkfeat as sf
            >>> sf.fit([sf.Categorical("shop")], {"shop": ["a"]}).save("features")
            >>> sf.FittedFeatures.load("features").cardinalities
            {'shop': 4}
        """
        folder = locate(path)
        return cls.from_files(lambda name: storage.read_file(folder, name), str(folder))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "reading" in state:
            vars(self).update(state)
            return
        # A user pickled it with a release that had format 2.
        fits = [Fit(fit.feature, Statistics(**vars(fit.statistics)), fit.parameters, True) for fit in state["fits"]]
        FittedFeatures.__init__(self, fits, state["lineage"])

    def __repr__(self) -> str:
        return f"<FittedFeatures {self.fingerprint[:12]}: {', '.join(f.name for f in self.features)}>"

    def _repr_html_(self) -> str:
        return describe.as_html(self.fits, self.fingerprint)

    # What follows serves the adapters, and is not part of the public interface.

    @cached_property
    def input_columns(self) -> list[str]:
        return input_columns(self.features)

    @cached_property
    def source_types(self) -> dict[str, str]:
        """The type that each input column had in the fit."""
        types: dict[str, str] = {}
        for fit in self.fits:
            types.update(zip(fit.feature.columns, fit.statistics.types, strict=True))
        return types

    @cached_property
    def without_label(self) -> "FittedFeatures":
        inputs = [fit for fit in self.fits if not fit.feature.is_label]
        return FittedFeatures(inputs, self.lineage, self.reading) if 0 < len(inputs) < len(self.fits) else self

    @cached_property
    def sequence_columns(self) -> list[str]:
        return input_columns(fit.feature for fit in self.fits if Layout(fit.feature.outputs(fit)).sequences)

    @cached_property
    def stored_reading(self) -> StoredReading | None:
        return StoredReading.of(self.reading)

    @cached_property
    def monitor(self) -> SkewMonitor:
        return SkewMonitor(self.fits)

    def warn_of_lost_zones(self, columns: Mapping[str, pa.Array]) -> None:
        for name, values in columns.items():
            if self.source_types[name] == "timestamp" and type_name(values.type) == "timestamp_ntz":
                warn(
                    f"Column {name!r} was fitted on times with a zone, but these have none, so they are taken as UTC. "
                    "Spark's toPandas gives the session's zone, and collect the machine's. "
                    "Say which it is, with tz_localize or astimezone."
                )

    def encode_rows(self, data: Any, monitor: SkewMonitor | None = None) -> Rows:
        return self.encode_columns(read_columns(data, self.input_columns), monitor)

    def encode_columns(
        self, columns: Mapping[str, pa.Array], monitor: SkewMonitor | None = None, from_pandas: bool = False
    ) -> Rows:
        if self.stored_reading:
            columns = self.stored_reading.cleaned(columns)
        encoded = []
        for fit in self.fits:
            inputs = [columns[name] for name in fit.feature.columns]
            outputs = fit.feature.encode(fit, *inputs)
            if declared := self._outputs_to_check.get(fit):
                require_declared(fit.feature, declared, outputs, len(inputs[0]))
            if monitor:
                monitor.observe(fit, inputs, outputs, from_pandas)
            encoded += outputs
        return self.layout.collect(encoded)

    @cached_property
    def _outputs_to_check(self) -> dict[Fit, list[Output]]:
        return {fit: fit.feature.outputs(fit) for fit in self.fits if is_outside(type(fit.feature))}

    def for_columns(self, present: Iterable[Any]) -> "FittedFeatures":
        """These features, less the label if its column is not present."""
        labels = input_columns(feature for feature in self.features if feature.is_label)
        return self if set(labels) <= set(present) else self.without_label

    def check(self, types: Mapping[str, str]) -> None:
        """Refuses input columns of types that the features cannot read."""
        for feature in self.features:
            feature.check(*(types[name] for name in feature.columns))

    def to_files(self) -> dict[str, bytes]:
        return storage.dump(self.fits, self.lineage, self.reading, self.fingerprint)

    @classmethod
    def from_files(cls, read: storage.Reader, where: str) -> "FittedFeatures":
        return cls(*storage.parse(read, where))


def require_fitted(fitted: Any) -> FittedFeatures:
    if not isinstance(fitted, FittedFeatures):
        raise SparkfeatError(
            f"fitted must be FittedFeatures, but is a {type(fitted).__name__}. "
            "Pass model.fitted, or FittedFeatures.load(folder)."
        )
    return fitted


def id_out_of_range(name: str, id_: object, cardinality: int) -> SparkfeatError:
    return SparkfeatError(
        f"Feature {name!r} got id {id_}, but its table has {cardinality} rows. "
        "Encode with the fitted features that built this model."
    )


def _as_numbers(values: Any, what: str) -> np.ndarray:
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    if array.dtype.kind not in "biuf":
        raise SparkfeatError(f"{what} must be numbers, but are of type {array.dtype}.")
    return array
