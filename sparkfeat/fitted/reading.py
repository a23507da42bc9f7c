"""How the text files of a fit were read. It is stored with the fit, so that later files are read the same way."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_mask, null_mask
from sparkfeat.columns.keys import KEY_TYPE, NULL_TEXTS, murmur3, read_keys
from sparkfeat.columns.parsing import Format, TextOptions
from sparkfeat.columns.types import element, family, is_list, type_name
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Fit
from sparkfeat.vocabulary.memory import ABSENT, Vocabulary, index_chunks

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


# Refuses text that a reader which guesses types, such as `pd.read_csv`, has turned into another value.
#
# Such a reader makes null of the region `NA`, and 7 of the code `007`. Neither can be turned back.

_NOTABLE_SHARE = 0.1
_STRONG_ODDS = 100
_MANY_ROWS = 20  # Where so many rows of some sort are expected, chance does not leave them all out.


@dataclass(frozen=True)
class NullTexts:
    """How often a fitted column of text was null, and how often it was a text that pandas reads as null."""

    column: str
    rows: int
    nulls: int
    text: str | None  # One of those texts.
    text_rows: int

    @classmethod
    def of(cls, fits: Sequence[Fit]) -> list["NullTexts"]:
        """For the columns that had nulls or such texts."""
        found = {}
        for fit in fits:
            for own in _null_texts(fit) if fit.feature.is_input else ():
                if own.text or (own.nulls and own.column not in found):
                    found[own.column] = own
        return list(found.values())

    def require_in_frame(self, values: pa.Array, was_read_from_text: bool) -> None:
        """For a whole column of pandas. Its nulls are real if it has the text as well.

        After a fit on text files, a frame is likely to be `pd.read_csv` of such a file, so even one null is suspect.
        After any other fit, there must be so many that the fit's share of nulls can hardly explain them.
        """
        nulls = int(null_mask(values).sum())
        if self.text is None or not nulls or _null_text_mask(values).any():
            return
        is_often_text = self.text_rows > _NOTABLE_SHARE * (self.text_rows + self.nulls)
        log_odds = nulls * math.log1p(self.text_rows / (self.nulls + 1))
        if (was_read_from_text and is_often_text) or log_odds > math.log(_STRONG_ODDS):
            raise self._text_became_null()

    def require_in_batch(self, values: pa.Array) -> None:
        """For rows from anywhere. They are refused if nulls have taken the texts' place, or the reverse."""
        texts, nulls = (len(values) * count / self.rows for count in (self.text_rows, self.nulls))  # As expected.
        if texts >= _MANY_ROWS and nulls + texts / 2 <= values.null_count <= nulls + texts * 2:
            # Rows that are sorted by the column have their nulls together, and their texts elsewhere.
            runs_of_nulls = np.count_nonzero(np.diff(null_mask(values))) // 2
            if runs_of_nulls >= _MANY_ROWS / 4 and not _null_text_mask(values).any():
                raise self._text_became_null()
        elif not self.text and not values.null_count and nulls >= _MANY_ROWS:
            is_text = _null_text_mask(values)
            if nulls / 2 <= is_text.sum() <= nulls * 2 and not is_text.all():
                raise self._null_became_text(values[int(is_text.argmax())].as_py())

    def _text_became_null(self) -> SparkfeatError:
        return SparkfeatError(
            f"Column {self.column!r} was fitted with the text {self.text!r} as a value, but these rows have nulls and "
            "no such text. pandas reads that text as null, which has another id. If it means that a value is missing, "
            f"fit with null_values=[{self.text!r}]. Otherwise read the rows with keep_default_na=False and "
            "na_values=['']. For a null that is real, give None in a list of dicts."
        )

    def _null_became_text(self, text: str) -> SparkfeatError:
        return SparkfeatError(
            f"Column {self.column!r} was fitted with nulls, but these rows have the text {text!r} in their place. "
            f"pandas reads that text as null. Read the rows as they were read for the fit, as with "
            f"null_values=[{text!r}], or fit on rows that keep the text."
        )


class NumberSpellings:
    """Refuses numbers in a column that was fitted as text, where the text's spelling decides the id."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._twins: dict[bytes, tuple[str, str]] | None = None

    def require(self, inputs: Sequence[pa.Array]) -> None:
        fit = self._fit
        for column, fitted_type, values in zip(fit.feature.watched_columns, fit.statistics.types, inputs, strict=False):
            if element(fitted_type) == "string" and element(type_name(values.type)) != "string":
                for typed in _typed_parts(values):
                    self._require_one_meaning(column, typed)

    def _require_one_meaning(self, column: str, typed: pa.Array) -> None:
        fit = self._fit
        now = f"but now holds {type_name(typed.type)}"
        way_out = f"Read it as text, as with dtype={{{column!r}: str}}."
        spelled = fit.statistics.spelled_numbers.get(column)
        is_looked_up = fit.statistics.vocabulary is not None and len(fit.feature.watched_columns) == 1
        if is_looked_up and len(fit.vocabulary) and not fit.is_exact:
            keys, _ = read_keys(typed, column)
            for key in self._twin_keys().keys() & set(keys.to_pylist()) if self._twin_keys() else ():
                first, second = self._twin_keys()[key]
                raise SparkfeatError(
                    f"Column {column!r} was fitted with {first!r} and {second!r} as two values, {now}, "
                    f"whose {key.decode()} could be either. {way_out}"
                )
            spelled = self._spelling_of_hashed(keys, spelled)
        if spelled:
            raise SparkfeatError(
                f"Column {column!r} was hashed as text such as {spelled!r}, {now}, which hashes differently. {way_out}"
            )

    def _spelling_of_hashed(self, keys: pa.Array, noted: str | None) -> str | None:
        """If some of the keys go into hash buckets, a fitted text which shows that their spelling would matter."""
        fit = self._fit
        if not fit.counting or fit.counting.oov_buckets < 2:
            return None
        typed, plain = (fit.vocabulary.respellings(is_typed) for is_typed in (True, False))
        places, _ = fit.look_up(keys.drop_null(), "int64")
        if not (places == ABSENT).any():
            return None
        if noted or len(typed.indices) == len(plain.indices):  # A fit before format 6 noted none.
            return noted
        return _text_at(fit.vocabulary, int(typed.indices[0]))

    def _twin_keys(self) -> dict[bytes, tuple[str, str]]:
        """By the key of a typed value, two keys of the vocabulary that both spell it."""
        if self._twins is None:
            self._twins = dict(_twins_in(self._fit.vocabulary))
        return self._twins


def _null_texts(fit: Fit) -> Iterator[NullTexts]:
    statistics = fit.statistics
    is_one_key = len(fit.feature.watched_columns) == 1 and not fit.feature.has_steps
    for column, type_ in zip(fit.feature.watched_columns, statistics.types, strict=False):
        if type_ != "string":
            continue
        is_counted = is_one_key and statistics.counts is not None and len(fit.vocabulary) > 0
        if column in statistics.null_texts and not (
            is_counted and statistics.count_summary.null_texts
        ):  # It is hashed or cut into tokens, so the text was not counted.
            yield NullTexts(
                column, statistics.rows, statistics.nulls, statistics.null_texts[column], 1 + statistics.nulls
            )
        elif is_counted and statistics.counts is not None:
            texts = sorted(statistics.count_summary.null_texts)
            keys = pa.array(texts, KEY_TYPE)
            text_rows = statistics.counts[fit.vocabulary.find(keys, murmur3(keys))].sum() if texts else 0
            yield NullTexts(column, statistics.rows, statistics.nulls, texts[0] if texts else None, int(text_rows))


def _null_text_mask(values: pa.Array) -> np.ndarray:
    if type_name(values.type) != "string":
        return np.zeros(len(values), bool)
    plain = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    return as_mask(pc.is_in(plain, pa.array(NULL_TEXTS, plain.type)))


def _typed_parts(values: pa.Array) -> Iterator[pa.Array]:
    """The numbers and booleans of a column, whether they are in lists or among texts."""
    if is_list(values.type):
        yield from _typed_parts(values.flatten())
    elif pa.types.is_union(values.type):
        for index in range(values.type.num_fields):
            yield from _typed_parts(values.field(index))
    elif family(type_name(values.type)) in ("number", "bool") and not null_mask(values).all():
        yield values


def _twins_in(vocabulary: Vocabulary) -> Iterator[tuple[bytes, tuple[str, str]]]:
    respelled, places = vocabulary.respellings(is_typed=True)
    for own in index_chunks(len(respelled)):
        keys = respelled.take(own)
        hashes = murmur3(keys)
        others = vocabulary.find(keys, hashes)
        others = np.where(others == ABSENT, places[respelled.find(keys, hashes)], others)
        own_places = places[own]
        for twin in np.flatnonzero(others != own_places).tolist():
            yield keys[twin].as_py(), (_text_at(vocabulary, others[twin]), _text_at(vocabulary, own_places[twin]))


def _text_at(vocabulary: Vocabulary, place: int) -> str:
    return str(vocabulary.take(np.array([place]))[0].as_py().decode(errors="replace"))
