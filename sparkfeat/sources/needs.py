"""Opens files in the way that some features need, and for fitted features in the way that the fit read them."""

from collections.abc import Mapping, Sequence
from typing import Any

from sparkfeat.columns.parsing import TextOptions
from sparkfeat.columns.types import family
from sparkfeat.errors import SparkfeatError, require_columns
from sparkfeat.features.base import Feature, input_columns
from sparkfeat.features.specs import key_columns, list_columns, text_types
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.reading import StoredReading
from sparkfeat.sources.text.chunks import Fetcher
from sparkfeat.sources.text.table import Needs, TextTable
from sparkfeat.storage.listing import altered_by_spark, folders_between, partition_values
from sparkfeat.storage.paths import Location

Features = Sequence[Feature] | FittedFeatures


def declared(features: Features) -> Sequence[Feature]:
    return features.features if isinstance(features, FittedFeatures) else features


def open_text(
    root: Location,
    files: Sequence[Location],
    format_: str,
    features: Features,
    options: Mapping[str, Any],
    fetcher: Fetcher,
    sql: str = "",
    columns: Sequence[str] | None = None,
) -> tuple[TextTable, StoredReading]:
    """CSV or JSON, and how it was read. An option that is given now wins over the fit's.

    With `columns`, the files may lack the features' other columns.
    """
    fit = features._stored_reading if isinstance(features, FittedFeatures) else None
    given_types = TextOptions.of(options).types
    options = {name: value for name, value in options.items() if value is not None}
    types = (_types_of_fit(fit, declared(features), sql) if fit else {}) | dict(given_types)
    if types:
        options["types"] = types
    text_options = TextOptions.of((fit.value_options() if fit else {}) | options)

    needs = _needs(features, fit, types, sql, columns)
    table = TextTable(root, files, format_, needs, text_options, fit, fetcher)
    require_columns(given_types, table.conversion.schema.names, str(root))
    options.pop("bad_rows", None)
    return table, StoredReading(format_, (fit.options if fit else {}) | options, dict(table.settled))


def refuse_text_options(options: Mapping[str, Any], root: Location, format_: str) -> None:
    unused = sorted(options.keys() & vars(TextOptions()).keys() - {"encoding"})
    if unused:
        raise SparkfeatError(
            f"The option {unused[0]!r} is for CSV and JSON, but {root} is read as {format_}. Leave it out."
        )


def text_partitions(root: Location, files: Sequence[Location], features: Features) -> list[str]:
    """The partition columns to keep as text: those that would lose something, and that no feature needs as numbers."""
    numbers = {name for name, type_ in text_types(declared(features)).items() if type_ == "number"}
    if isinstance(features, FittedFeatures):
        numbers |= {name for name, type_ in features._source_types.items() if family(type_) == "number"}
    altered = altered_by_spark(partition_values(folders_between(root, file)) for file in files)
    return sorted(altered - numbers)


def _needs(
    features: Features,
    fit: StoredReading | None,
    given_types: Mapping[str, str],
    sql: str,
    columns: Sequence[str] | None,
) -> Needs:
    declarations = declared(features)
    types = {**text_types(declarations), **given_types}
    keys = [name for name in key_columns(declarations) if types[name] == "text" and name not in given_types]
    fitted_as = {}
    if isinstance(features, FittedFeatures):
        keys = [name for name in keys if fit and fit.spelling_of(name)]
        families = {name: family(type_) for name, type_ in features._source_types.items()}
        fitted_as = {name: str(found) for name, found in families.items() if found in ("number", "bool") and not sql}
    required = [] if sql else input_columns(feature for feature in declarations if feature.is_input)
    if columns is not None:
        required = [name for name in required if name in columns]
    sequences, number_lists, arrays = map(sorted, list_columns(declarations))
    return Needs(types, required, keys, sequences, number_lists, arrays, fitted_as, sql)


def _types_of_fit(fit: StoredReading, features: Sequence[Feature], sql: str) -> dict[str, str]:
    """A column that was left as text for a query to clean has the features' type again where there is no query."""
    needed = text_types(features)
    return {name: type_ for name, type_ in fit.text_options.types.items() if sql or needed.get(name, "text") == "text"}
