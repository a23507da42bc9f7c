"""From columns of text to numbers and times. A first pass gathers evidence, from which the formats are chosen."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.io.text.choosing import FormatChooser, differs_key
from sparkfeat.io.text.evidence import Evidence, is_true
from sparkfeat.io.text.options import TextOptions
from sparkfeat.io.text.readings import Format, Reading, present, readings
from sparkfeat.io.text.spellings import note_spellings
from sparkfeat.io.text.stored import StoredReading

Columns = dict[str, pa.Array]


@dataclass(frozen=True)
class Cells:
    """Checks and types the columns of files that are laid out alike."""

    types: Mapping[str, str]  # "number" or "time", for the columns of text that must become one.
    keys: tuple[str, ...]  # The columns whose spellings are noted.
    options: TextOptions
    fit: StoredReading | None

    def examine(self, columns: Columns, evidence: Evidence) -> None:
        for name in self.types:
            self._try_formats(name, present(self._with_nulls(columns[name])), evidence)
        for name in self.keys:
            note_spellings(name, self._with_nulls(columns[name]), evidence)

    def chooser(self, evidence: Evidence, sep: str | None) -> FormatChooser:
        candidates = {name: list(self._readings(name)) for name in self.types}
        return FormatChooser(candidates, evidence, sep, self.fit)

    def convert(self, columns: Columns, formats: Mapping[str, Format], evidence: Evidence) -> Columns:
        """The good rows, typed. `evidence` learns of the others, each once."""
        columns = {name: self._with_nulls(values) for name, values in columns.items()}
        is_bad = np.zeros(len(next(iter(columns.values()))), bool)
        for name, format_ in formats.items():
            texts = present(columns[name])
            columns[name] = self._readings(name)[format_](texts)
            is_unread = _is_unread(texts, columns[name])
            evidence.note_values(("unread", name, str(format_)), is_unread & ~is_bad, texts)
            is_bad |= is_unread
        if not is_bad.any():
            return columns
        return {name: values.filter(pa.array(~is_bad)) for name, values in columns.items()}

    def _readings(self, name: str) -> dict[Format, Reading]:
        return readings(self.types[name], self.options, self.fit.text_options if self.fit else None)

    def _try_formats(self, name: str, texts: pa.Array, evidence: Evidence) -> None:
        results = {format_: read(texts) for format_, read in self._readings(name).items()}
        for format_, values in results.items():
            evidence.note_values(("unread", name, str(format_)), _is_unread(texts, values), texts)
        for first, second in itertools.combinations(results, 2):
            differs = is_true(pc.not_equal(results[first], results[second]))
            evidence.note_values(differs_key(name, first, second), differs, texts)

    def _with_nulls(self, values: pa.Array) -> pa.Array:
        if not self.options.null_values or values.type != pa.string():
            return values
        return pc.if_else(pc.is_in(values, pa.array(self.options.null_values, values.type)), None, values)


def _is_unread(texts: pa.Array, values: pa.Array) -> np.ndarray:
    return is_true(pc.and_(texts.is_valid(), values.is_null()))
