"""How the text files of a fit were read. It is stored with the fit, so that later files are read the same way."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.types import type_name
from sparkfeat.io.text.options import TextOptions
from sparkfeat.io.text.readings import Format

_CHANGE_VALUES = ("null_values", "trim", "quote")
_FORMAT_OPTIONS = ("decimal", "day_first", "date_format")


@dataclass(frozen=True)
class StoredReading:
    """Its fields are the keys of `FittedFeatures.reading`, and so are part of the stored format.

    Args:
        format: "csv" or "json".
        options: Those given to `read_input`, less `bad_rows`.
        columns: What was settled for columns of the files: {"decimal": ","}, {"day_first": True}
            or {"date_format": "%d/%m/%y"}. A column of keys may have {"spelling": "5"} and {"trim": True}.
    """

    format: str
    options: dict[str, Any]
    columns: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, reading: Mapping[str, Any]) -> "StoredReading | None":
        """None for features that were not fitted on text."""
        if not reading:
            return None
        return cls(reading.get("format", "csv"), reading.get("options", {}), reading.get("columns", {}))

    @cached_property
    def text_options(self) -> TextOptions:
        known = {option.name for option in fields(TextOptions)}
        return TextOptions.of({name: value for name, value in self.options.items() if name in known})

    def value_options(self) -> dict[str, Any]:
        """The options that apply to every later file, because the values depend on them."""
        return {name: self.options[name] for name in _CHANGE_VALUES if name in self.options}

    def format_of(self, column: str) -> Format | None:
        settled = self.columns.get(column, {})
        return next((Format(option, settled[option]) for option in _FORMAT_OPTIONS if option in settled), None)

    def spelling_of(self, column: str) -> str | None:
        return self.columns.get(column, {}).get("spelling")

    def cleaned(self, columns: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
        """The columns, with the keys of another reader trimmed and made null as the fit's reader would have."""
        trimmed = self.trimmed_columns.intersection(columns)
        return {**columns, **{name: self._cleaned_keys(columns[name]) for name in trimmed}}

    def may_change(self, value: object) -> bool:
        """Whether `cleaned` may change this value of a trimmed column."""
        return isinstance(value, str) and (value != value.strip() or value in self.text_options.null_values)

    @cached_property
    def trimmed_columns(self) -> set[str]:
        """The keys that never had spaces around them once they were read."""
        return {column for column, settled in self.columns.items() if settled.get("trim")}

    def _cleaned_keys(self, values: pa.Array) -> pa.Array:
        if type_name(values.type) != "string":
            return values
        if pa.types.is_dictionary(values.type):
            return pa.DictionaryArray.from_arrays(values.indices, self._cleaned_keys(values.dictionary))
        trimmed = pc.ascii_trim_whitespace(values)
        if not self.text_options.null_values and trimmed.equals(values):
            return values
        is_blank = pc.and_(pc.equal(trimmed, ""), pc.not_equal(values, ""))
        is_listed = pc.is_in(trimmed, pa.array(self.text_options.null_values, trimmed.type))
        return pc.if_else(pc.or_(is_blank, is_listed), None, trimmed)
