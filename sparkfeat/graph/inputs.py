"""The graph's inputs: for each column its values and their nulls, and for a list its lengths."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparkfeat.columns.types import element, family, stem
from sparkfeat.columns.unicode import decompose, uncomposed_pattern
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Fit
from sparkfeat.features.recipes import EachStep, HashTogether, LookUp, LookUpGroup, ReadClock, Recipe, Scale
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.graph import texts
from sparkfeat.graph.builder import BOOL, DOUBLE, INT64, PREFIX, STRING, Graph, Value
from sparkfeat.statistics.top_keys import MAX_KEYS

ROWS = "rows"


@dataclass(frozen=True)
class Column:
    """The values of a column, or those of its lists end to end."""

    name: str
    fitted_type: str
    values: Value
    nulls: Value | None  # None for float64, in which NaN is null.

    @property
    def is_null(self) -> Value:
        return self.values.apply("IsNaN", gives=BOOL) if self.nulls is None else self.nulls

    @property
    def numbers(self) -> Value:
        """float64, with NaN for null."""
        if self.nulls is None:
            return self.values
        numbers = texts.decimal_numbers(self._texts("0"), self.name) if self.is_text else self.values.cast(DOUBLE)
        return self.nulls.where(np.nan, numbers)

    @property
    def is_text(self) -> bool:
        """Whether its keys can have several spellings."""
        return self.values.type == STRING

    @property
    def keys(self) -> Value:
        """Those of the nulls mean nothing."""
        if self.fitted_type == "bool":
            return self.values.equals(0).where("false", "true")
        return self._texts("") if self.is_text else self.values.cast(STRING)

    def present(self, filler: str) -> Value:
        """The values, with a harmless text in place of whatever stands at a null."""
        return self.is_null.where(filler, self.values) if self.is_text else self.values

    def _texts(self, filler: str) -> Value:
        """A decimal or a uint64 comes as text, in any spelling."""
        given = self.present(filler)
        return texts.decimal_keys(given, self.name) if family(self.fitted_type) == "number" else given


class Inputs:
    """Declares each input when a recipe first asks for it."""

    def __init__(self, graph: Graph, fitted: FittedFeatures, recipes: Sequence[Recipe]) -> None:
        self._graph = graph
        self._fitted = fitted
        self._keys = {name for recipe in recipes for name in _key_columns(recipe)}
        self._times = {recipe.column for recipe in map(_innermost, recipes) if isinstance(recipe, ReadClock)}
        self._times |= {name for recipe in recipes for name in _fold_inputs(recipe, "time")}
        self._widths = {
            recipe.column: len(recipe.centre) for recipe in recipes if isinstance(recipe, Scale) and recipe.is_array
        }
        self._columns: dict[str, Column] = {}
        self._lengths: dict[str, Value] = {}

    def column(self, name: str, *row_shape: str | int) -> Column:
        """Its values are [rows, *row_shape]."""
        if name not in self._columns:
            fitted_type = element(self._fitted.source_types[name])
            type_ = self._type_of(name, fitted_type)
            values = self._declare(name, type_, row_shape)
            nulls = None if type_ == DOUBLE else self._declare(f"{name}_is_null", BOOL, row_shape)
            self._columns[name] = self._composed(self._cleaned(Column(name, fitted_type, values, nulls)))
        return self._columns[name]

    def lists(self, name: str) -> Column:
        """Its values are [rows, L], padded."""
        return self.column(name, f"{name}_values")

    def arrays(self, name: str, width: int) -> Column:
        """Its values are [rows, width]. If a sequence reads the column too, they are cut from that one's input."""
        if name not in self._fitted.sequence_columns:
            return self.column(name, width)
        graph, lists, lengths = self._graph, self.lists(name), self.lengths(name)
        graph.refuse((lengths > 0) & ~lengths.equals(width), f"{name}_length must be {width}, or 0 for a null")
        # What stands past a row's length is not read, so it need not be a number.
        room = lists.values.size(1)
        is_padding = graph.node("Range", [0, room.apply("Squeeze"), 1]) >= lengths.column()
        nulls = lists.nulls and (lists.nulls | is_padding).reshape(-1)
        numbers = Column(name, lists.fitted_type, lists.values.reshape(-1), nulls).numbers.reshape(lengths.size(), room)
        padded = graph.concat([numbers, graph.filled([lengths.size(), width], np.nan)], axis=1)
        values = (lengths > 0).column().where(padded.apply("Slice", [0], [width], [1]), np.nan)
        return Column(name, lists.fitted_type, values, None)

    def matrix(self, name: str) -> Value:
        """A column of numbers or of arrays, as float64 [rows, width]."""
        if name in self._widths:
            return self.arrays(name, self._widths[name]).numbers
        if element(self._fitted.source_types[name]) != self._fitted.source_types[name]:
            raise SparkfeatError(f"The graph needs the width of the arrays in {name!r}. Select its Numeric too.")
        return self.column(name).numbers.column()

    def lengths(self, name: str) -> Value:
        if name not in self._lengths:
            self._lengths[name] = self._declare(f"{name}_length", INT64, ())
        return self._lengths[name]

    def _type_of(self, name: str, fitted_type: str) -> int:
        if fitted_type == "binary":
            raise SparkfeatError(f"Column {name!r} holds bytes, and ONNX takes only text. Fit on its hex.")
        if name not in self._keys and name not in self._times:
            return DOUBLE
        if stem(fitted_type) == "decimal":
            precision, places = map(int, fitted_type.removeprefix("decimal(").rstrip(")").split(","))
            return INT64 if precision <= 18 and not places else STRING if name in self._keys else DOUBLE
        if stem(fitted_type) == "float" and name not in self._keys:
            return DOUBLE
        return INT64 if family(fitted_type) in ("number", "bool") and fitted_type != "uint64" else STRING

    def _declare(self, name: str, type_: int, row_shape: Sequence[str | int]) -> Value:
        if name in self._graph.inputs or name.startswith(PREFIX):
            raise SparkfeatError(f"The graph would have two values called {name!r}. Rename that column.")
        return self._graph.input(name, type_, [ROWS, *row_shape])

    def _cleaned(self, column: Column) -> Column:
        """As `StoredReading.cleaned`, for a column that the fit's CSV reader trimmed."""
        reading = self._fitted.stored_reading
        is_plain_text = self._fitted.source_types[column.name] == "string"
        if not reading or column.name not in reading.trimmed_columns or not is_plain_text:
            return column
        given = column.present("")
        values = texts.trimmed(given)
        has_other_space = texts.matches(values, r"(?s)[\t-\r].*|.*[\t-\r]")
        self._graph.refuse(has_other_space, f"Column {column.name!r} has a tab or a line break at an end. Trim it")
        is_null = column.is_null | (values.equals("") & ~given.equals(""))
        for text in reading.text_options.null_values:
            is_null |= values.equals(text)
        return Column(column.name, column.fitted_type, values, is_null)

    def _composed(self, column: Column) -> Column:
        """ONNX cannot normalise text. So known values are looked up in their decomposed form, and others refused."""
        fits = [fit for fit in self._fitted.fits if fit.composes and column.name in fit.feature.columns]
        if not fits or column.fitted_type != "string" or column.name not in self._keys:
            return column
        given = column.present("")
        is_suspect = self._graph.shared("uncomposed", _may_be_uncomposed, given.reshape(-1), BOOL)
        is_suspect = is_suspect.apply("Reshape", given.apply("Shape", gives=INT64), allowzero=1)
        if spellings := _composed_spellings(fits):
            table = {"keys_strings": list(spellings), "values_strings": list(spellings.values()), "default_string": ""}
            known = given.apply("LabelEncoder", gives=STRING, domain="ai.onnx.ml", **table)
            is_suspect &= known.equals("")
            given = known.equals("").where(given, known)
        self._graph.refuse(
            is_suspect, f"Column {column.name!r} has an accent apart from its letter. Normalise it to NFC"
        )
        return Column(column.name, column.fitted_type, given, column.nulls)


def _may_be_uncomposed(values: Value) -> Value:
    return texts.matches(values, f"(?s).*(?:{uncomposed_pattern()}).*")


def _composed_spellings(fits: Sequence[Fit]) -> dict[str, str]:
    """For each known text with accents, the text by its own and by its decomposed form."""
    spellings: dict[str, str] = {}
    for fit in fits:
        if fit.statistics.vocabulary is not None and len(fit.vocabulary) <= MAX_KEYS:
            accented = [key for key in fit.vocabulary.keys.to_pylist() if not key.isascii()]
            for text in (key.decode(errors="backslashreplace") for key in accented):
                if decompose(text) != text or re.search(uncomposed_pattern(), text):
                    spellings |= {decompose(text): text, text: text}
    return spellings


def _fold_inputs(recipe: Recipe, reading: str) -> list[str]:
    inputs = recipe.fold_inputs if isinstance(recipe, LookUpGroup) else ()
    return [name for name, own_reading in inputs if own_reading == reading]


def _innermost(recipe: Recipe) -> Recipe:
    return recipe.element if isinstance(recipe, EachStep) else recipe


def _key_columns(recipe: Recipe) -> Sequence[str]:
    match _innermost(recipe):
        case LookUp(column):
            return [column]
        case HashTogether(columns):
            return columns
        case LookUpGroup(columns, fold_by=None):
            return [*columns, *_fold_inputs(recipe, "key")]
        case LookUpGroup(columns, fold_by=str(fold_by)):
            return [*columns, fold_by]
    return []
