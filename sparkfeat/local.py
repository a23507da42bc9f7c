"""`fit`, `update` and `compare`, without Spark."""

from collections.abc import Iterable, Sequence
from typing import Any

from sparkfeat.columns.arrays import name_list
from sparkfeat.drift.measure import THRESHOLD, compare_features
from sparkfeat.drift.report import DriftReport
from sparkfeat.features.base import Feature, fit_columns
from sparkfeat.features.specs import check_features
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitting.fit import columns_to_update, fit_features, update_features
from sparkfeat.fitting.local import LocalEngine
from sparkfeat.sources.open import open_source
from sparkfeat.storage.paths import PathLike


def fit(
    features: Sequence[Feature], data: Any, *, storage_dir: PathLike | None = None, **options: Any
) -> FittedFeatures:
    """Fits vocabularies and statistics on this machine's cores. It needs neither Spark nor Java.

    The result has the fingerprint that Spark's `FeatureEncoder` gives for the same rows. Files and lazy tables are
    streamed, so they may be larger than memory.

    Args:
        features: The declarations, such as `[Categorical("origin"), Numeric("distance")]`.
        data: A DataFrame of pandas or polars, a polars LazyFrame, an Arrow table or dataset, a dict of lists or a list
            of dicts. Or the path of Parquet, CSV, JSON or TFRecord: a file, a folder or a glob pattern. Or the folder
            of a Delta table.
        storage_dir: A folder in which to keep the vocabularies of ids, as files that are mapped into memory. They may
            then be larger than memory. The ids are the same.
        options: Those of `read_input` about values, such as `decimal` and `null_values`, for numbers and dates that
            are text. For a path, also `format`, and for CSV and JSON the others, such as `sep`. For Delta,
            `version` or `timestamp`.

    Returns:
        The fitted features, ready to encode.

    Example:
        >>> import pandas as pd
        >>> import sparkfeat as sf
        >>> sales = pd.DataFrame({"shop": ["a", "b", "a"], "price": [1.0, 2.0, 3.0]})
        >>> batch = sf.fit([sf.Categorical("shop"), sf.Numeric("price")], sales).encode(sales)
        >>> batch["x_cat"].tolist(), batch["x_num"].tolist()
        ([[3], [4], [3]], [[-1.0], [0.0], [1.0]])
    """
    check_features(features)
    table = open_source(data, features, fit_columns(features), options, keeps_text=False)
    return fit_features(features, LocalEngine(table), storage_dir)


def update(
    fitted: FittedFeatures,
    data: Any,
    only: Iterable[str] | None = None,
    *,
    storage_dir: PathLike | None = None,
    **options: Any,
) -> FittedFeatures:
    """Adds the new values of `data` to the vocabularies. Every known value keeps its id.

    `min_count` applies to the counts in `data`. Scaling, bins and classes stay as they are.

    Args:
        fitted: The features so far. They do not change.
        data: As in `fit`. Text files are read as they were for the fit.
        only: The names of the features to read, such as those of a catalogue. The features that share their
            vocabularies get the new ids too. A vocabulary that `values` gave grows only if it is named here.
        storage_dir: As in `fit`. By default it is the folder that the fit had, if it had one.
        options: As in `fit`.

    Returns:
        New fitted features. `FeatureEmbedding.grow` extends a trained module to them.

    Example:
        >>> import sparkfeat as sf
        >>> fitted = sf.fit([sf.Categorical("shop")], {"shop": ["b"]})
        >>> sf.update(fitted, {"shop": ["a", "a"]}).decode("shop", [3, 4]).tolist()
        ['b', 'a']
    """
    only = None if only is None else name_list(only)
    columns = columns_to_update(require_fitted(fitted), only)
    return update_features(fitted, LocalEngine(open_source(data, fitted, columns, options)), only, storage_dir)


def compare(fitted: FittedFeatures, data: Any, *, threshold: float = THRESHOLD, **options: Any) -> DriftReport:
    """Measures how `data` differs from the data of the fit.

    Args:
        fitted: The features, which hold the fit's statistics.
        data: As in `fit`. It needs no label. Text files are read as they were for the fit.
        threshold: A feature has drifted if its population stability index is above this.
        options: As in `fit`.

    Returns:
        A report, which shows as plots in a notebook.

    Example:
        >>> import sparkfeat as sf
        >>> fitted = sf.fit([sf.Numeric("price")], {"price": list(range(100))})
        >>> sf.compare(fitted, {"price": list(range(500, 600))}).drifted
        ['price']
    """
    table = open_source(data, fitted, require_fitted(fitted)._input_columns, options)
    return compare_features(fitted, LocalEngine(table), threshold)
