"""The `TransformSpec`, and the checks on what Petastorm did to the columns before they reach it."""

import dataclasses
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from petastorm import TransformSpec

from sparkfeat.columns.arrays import as_array
from sparkfeat.columns.types import element, family, is_list, type_name
from sparkfeat.errors import SparkfeatError, require_columns, suggest, true_or_false, warn
from sparkfeat.features.base import Fit
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.io.parquet.merging import respelled_names
from sparkfeat.io.partitions import NULL_PARTITION, typed_partition, warn_of_java_numbers
from sparkfeat.petastorm.hooks import mend_torch_loaders
from sparkfeat.statistics.model import Distribution

_TOLERATED_ROUNDING = 1e-3  # As a share of the column's spread.
# pyarrow's own legacy dataset reads the folder `m=01` as 1, and leaves the escapes in `city=a%2Fb`.
_IS_LEGACY = "ParquetDatasetPiece" in vars(pq)


def make_transform_spec(fitted: FittedFeatures, *, keep: Iterable[str] = (), label: bool = True) -> TransformSpec:
    """A `petastorm.TransformSpec` that turns raw rows into batches of `x_cat`, `x_num` and `y`.

    Args:
        keep: Columns to pass through as they are, such as a row key or a weight.
        label: False leaves `y` out, for data that has no label column.
    """
    require_fitted(fitted)
    chosen = fitted if true_or_false("label", label) else fitted.without_label
    for padder in chosen.layout.sequences:
        if not padder.steps.max_length:
            raise SparkfeatError(
                f"Petastorm needs rows of one shape, so feature {padder.steps.name!r} needs a max_length. "
                "Set one, or use sparkfeat.torch.Loader, which pads each batch to its longest row."
            )
    kept = chosen.layout.kept_keys(keep)
    mend_torch_loaders()
    fields: list[tuple[Any, ...]] = [(field.key, field.dtype, field.shape, False) for field in chosen.layout.fields]
    # A kept column keeps its stored field, unless it must be renamed. Petastorm checks no declared type.
    fields += [(key, np.object_, (), False) for column, key in kept.items() if key != column]
    selected = [*(field.key for field in chosen.layout.fields), *kept.values()]
    return TransformSpec(_Encode(chosen, kept), edit_fields=fields, selected_fields=selected)


@dataclasses.dataclass
class _Encode:
    fitted: FittedFeatures
    kept: dict[str, str]
    warned: set[str] = dataclasses.field(default_factory=set)

    def __call__(self, frame: pd.DataFrame) -> pd.DataFrame:
        wanted = {name.lower(): name for name in [*self.fitted.input_columns, *self.kept] if name not in frame.columns}
        if wanted:
            frame = frame.rename(columns=respelled_names(list(frame.columns), wanted))
        self._require_columns(frame)
        columns = {name: self._read(frame[name], name) for name in self.fitted.input_columns}
        for fit in self.fitted.fits:
            self._warn_if_narrowed(fit, columns)
        rows, layout = self.fitted.encode_columns(columns), self.fitted.layout
        encoded = {key: _cells(values) for key, values in (layout.stack(rows) | layout.pad(rows)).items()}
        kept = {key: _kept(frame[column], column) for column, key in self.kept.items()}
        return pd.DataFrame({**encoded, **kept}, copy=False)

    def _require_columns(self, frame: pd.DataFrame) -> None:
        labels = {column for f in self.fitted.features if f.is_label for column in f.columns}
        for name, type_ in self.fitted.source_types.items():
            if name in frame.columns:
                continue
            if type_ == "vector":
                raise SparkfeatError(
                    f"Column {name!r} did not reach the transform: Petastorm cannot read a raw Vector. Use "
                    "make_spark_converter, store it with vector_to_array, or use sparkfeat.torch.Loader."
                )
            if name in labels:
                raise SparkfeatError(
                    f"Label column {name!r} is not in the data. {suggest(name, frame.columns)} "
                    "For data without labels, pass label=False."
                )
        try:
            require_columns([*self.fitted.input_columns, *self.kept], frame.columns)
        except SparkfeatError as error:
            raise SparkfeatError(
                f"{error} Petastorm needs each column in every file, and it drops Vectors, structs and nested "
                "lists. Select plain columns in Spark, and use make_spark_converter or write_dataset."
            ) from None

    def _read(self, values: pd.Series, name: str) -> pa.Array:
        if not isinstance(values.dtype, pd.CategoricalDtype):
            array = as_array(values, name)
            is_int96 = (self.fitted.source_types[name], type_name(array.type)) == ("timestamp", "timestamp_ntz")
            return array.cast(pa.timestamp(array.type.unit, "UTC")) if is_int96 else array
        # A partition column. Petastorm gives it as text or as integers, whatever it was in the fit.
        type_ = self.fitted.source_types[name]
        categories = values.cat.categories.tolist()
        if _IS_LEGACY and family(type_) == "text" and any(isinstance(one, int) for one in categories):
            self._refuse_lost_zeros(name)
        if all(isinstance(category, str) for category in categories):
            texts = list(map(_partition_text, categories))
            if name not in self.warned:
                self.warned.add(name)
                warn_of_java_numbers(name, texts, type_)
            categories = [typed_partition(name, text, type_) for text in texts]
        codes = values.cat.codes.to_numpy()
        return as_array([*categories, None], name).take(np.where(codes < 0, len(categories), codes))

    def _refuse_lost_zeros(self, name: str) -> None:
        way_out = "but Petastorm reads it as integers. Use sparkfeat.torch.Loader, or fit it as a number."
        for fit in [fit for fit in self.fitted.fits if name in fit.feature.columns]:
            if fit.statistics.vocabulary:
                padded = fit.vocabulary.keys.filter(pc.match_substring_regex(fit.vocabulary.keys, r"^0\d+$"))
                if len(padded):
                    example = padded[0].as_py().decode()
                    raise SparkfeatError(f"Partition column {name!r} was fitted on text such as {example!r}, {way_out}")
            elif name not in self.warned:  # A hashed feature keeps no keys to tell by.
                self.warned.add(name)
                warn(f"Partition column {name!r} is hashed as text, in which a leading zero counts, {way_out}")

    def _warn_if_narrowed(self, fit: Fit, columns: dict[str, pa.Array]) -> None:
        name, fitted_type = fit.feature.columns[0], element(fit.statistics.types[0])
        type_ = columns[name].type
        narrow = pa.types.is_float32(type_.value_type if is_list(type_) else type_)
        if not narrow or fitted_type == "float32" or name in self.warned:
            return
        if (loss := max(map(_float32_loss, fit.statistics.distributions), default=0)) > _TOLERATED_ROUNDING:
            self.warned.add(name)
            warn(
                f"Column {name!r} was fitted as {fitted_type} but arrives as float32, whose steps are about "
                f'{loss:.2g} of its spread. Pass dtype="float64" to make_spark_converter.'
            )


def _float32_loss(distribution: Distribution) -> float:
    """The gap between float32 values near the mean, as a share of the deviation."""
    if not distribution.deviation:
        return 0.0
    return float(np.spacing(abs(distribution.mean))) * 2**29 / distribution.deviation


def _partition_text(category: str) -> str | None:
    if category == NULL_PARTITION:
        return None
    return unquote(category) if _IS_LEGACY else category


def _cells(values: np.ndarray) -> np.ndarray:
    """Petastorm takes an array field as one object for each row."""
    return values if values.ndim == 1 else np.fromiter(values, object, len(values))


def _kept(values: pd.Series, name: str) -> pd.Series:
    values = values.reset_index(drop=True)
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = pd.Series(values.to_numpy()).map(lambda one: _partition_text(one) if isinstance(one, str) else one)
    if values.isna().any():
        raise SparkfeatError(
            f"Kept column {name!r} has nulls, which Petastorm turns into other values or types. "
            "Fill them in Spark, or use sparkfeat.torch.Loader."
        )
    return values if isinstance(values.dtype, np.dtype) else values.astype(object)
