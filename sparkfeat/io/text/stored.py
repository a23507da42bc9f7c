"""How the text files of a fit were read. It is stored with the fit, so that later files are read the same way."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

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

    def trimmed_columns(self) -> set[str]:
        """The keys that never had spaces around them once they were read."""
        return {column for column, settled in self.columns.items() if settled.get("trim")}
