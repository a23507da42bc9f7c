"""The graph's inputs, and the work on text that reading them takes.

`Inputs` declares for each column its values and their nulls, and for a list its lengths. A `Column` gives those as
numbers or as keys.

ONNX can only split, join and match texts. So the functions at the end build the rest from those three. To respell
`1.50`, `piece` splits off the fraction `50`, and `_without_last_zeros` splits that down to `5`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparkfeat.columns.keys import BOOLEAN, NUMBER, PLAIN_NUMBER, TIME, WHOLE
from sparkfeat.columns.parsing import Format, resembles_iso
from sparkfeat.columns.text import decompose, uncomposed_pattern
from sparkfeat.columns.types import element, family, stem
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Fit
from sparkfeat.features.recipes import EachStep, HashTogether, LookUp, LookUpGroup, ReadClock, Recipe, Scale
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.onnx.builder import BOOL, DOUBLE, INT64, PREFIX, STRING, UINT32, Graph, Value
from sparkfeat.statistics.keys import MAX_KEYS

ROWS = "rows"
MAX_CROSSED_BYTES = 1023

_RESPELLED = rf"{WHOLE}|{BOOLEAN}|{TIME}"
_MAX_DIGITS = 127  # On one side of the point.
_RUNS_OF_ZEROS = ["0" * 2**power for power in reversed(range(_MAX_DIGITS.bit_length()))]
_DECIMAL = rf" *[+-]?(\d{{1,{_MAX_DIGITS}}}(\.\d{{0,{_MAX_DIGITS}}})?|\.\d{{1,{_MAX_DIGITS}}}) *"
_SCIENTIFIC = r" *[+-]?(\d{1,18}\.?|\d\.\d{0,17}|\d{0,9}\.\d{1,9})[eE][+-]?\d{1,2} *"  # Its digits fit in int64.
_SMALL_INTEGER = r" *[+-]?\d{1,18} *"
# UTF-8 that was read as Latin-1. Only work on bytes could mend it.
_GARBLED_LETTER = r"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}"
GARBLED = rf"[\x00-\x7f]*(?:(?:{_GARBLED_LETTER})[\x00-\x7f]*)+"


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
        numbers = _decimal_numbers(self._texts("0"), self.name) if self.is_text else self.values.cast(DOUBLE)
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

    def with_nulls(self, is_null: Value) -> "Column":
        if self.nulls is None:
            return replace(self, values=is_null.where(np.nan, self.values))
        return replace(self, nulls=self.nulls | is_null)

    def _texts(self, filler: str) -> Value:
        """A decimal or a uint64 comes as text, in any spelling."""
        given = self.present(filler)
        return _decimal_keys(given, self.name) if family(self.fitted_type) == "number" else given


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
            fitted_type = element(self._fitted._source_types[name])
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
        if name not in self._fitted._sequence_columns:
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
        if element(self._fitted._source_types[name]) != self._fitted._source_types[name]:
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
        """Keys are trimmed and made null as `ColumnReader` does it. Other text that it would change is refused."""
        reading = self._fitted._stored_reading
        if not reading:
            return column
        if family(column.fitted_type) == "number":
            for number in reading.text_options.null_numbers:
                column = column.with_nulls(column.numbers.equals(number))
        if not column.is_text:
            return column
        if column.name in self._times and resembles_iso(reading.text_options.date_format):
            raise SparkfeatError(
                f"Column {column.name!r} was read with the day before the month, which the graph could not tell from "
                "ISO 8601. Fit on parsed dates."
            )
        values = column.present("")
        if column.fitted_type == "float64" and reading.format_of(column.name) == Format("decimal", ","):
            is_ambiguous = matches(values, r" *[+-]?[1-9]\d{0,2}\.\d{3} *")
            self._graph.refuse(is_ambiguous, f"Column {column.name!r} had points between thousands. Add a decimal 0")
        if column.name not in reading.trims or self._fitted._source_types[column.name] != "string":
            return column
        if reading.trims[column.name]:
            is_quoted = matches(values, r' +"[^"]*" *')
            self._graph.refuse(is_quoted, f"Column {column.name!r} has quotes after a space. Take both off")
            values = _trimmed(values)
            has_other_space = matches(values, r"(?s)[\t-\r].*|.*[\t-\r]")
            self._graph.refuse(has_other_space, f"Column {column.name!r} has a tab or a line break at an end. Trim it")
        is_null = column.is_null
        for text in reading.null_keys:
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
    return matches(values, f"(?s).*(?:{uncomposed_pattern()}).*")


def _composed_spellings(fits: Sequence[Fit]) -> dict[str, str]:
    """For each known text with accents, the text by its own and by its decomposed form."""
    spellings: dict[str, str] = {}
    for fit in fits:
        if fit.statistics.vocabulary is not None and len(fit._vocabulary) <= MAX_KEYS:
            accented = [key for key in fit._vocabulary.keys.drop_null().to_pylist() if not key.isascii()]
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


# Work on text


def matches(texts: Value, pattern: str) -> Value:
    return texts.apply("RegexFullMatch", gives=BOOL, pattern=pattern)


def piece(texts: Value, separator: str, number: int) -> Value:
    """The text before the first separator (0), or between it and the next (1), and so on. It is empty past the end."""
    pieces = (texts + (separator * (number + 1) + "x")).apply("StringSplit", delimiter=separator, maxsplit=number + 1)
    return pieces.apply("Slice", [number], [number + 1], [1]).reshape(-1)


def whole_number(digits: Value) -> Value:
    """An empty text is 0."""
    return ("0" + digits).cast(INT64)


def _trimmed(texts: Value) -> Value:
    """Without the spaces around them."""
    with_a_word = texts.graph.concat([texts, ["x"]])  # A split of nothing but spaces has no piece to take.
    return with_a_word.apply("StringSplit", maxsplit=0).reshape(-1).apply("Slice", [0], [-1])


def hashed(texts: Value) -> Value:
    return texts.apply("MurmurHash3", gives=UINT32, domain="com.microsoft", seed=0, positive=1).cast(INT64)


def byte_length(texts: Value) -> Value:
    """Up to MAX_CROSSED_BYTES. ONNX has no length, so a pattern finds each of its bits. `\\C` is any one byte."""
    length = matches(texts, r"\C{512}\C*").cast(INT64) * 512
    for bit in (1 << power for power in range(9)):
        length += matches(texts, rf"(?:\C{{{2 * bit}}})*\C{{{bit},{2 * bit - 1}}}").cast(INT64) * bit
    return length


def is_too_long(texts: Value) -> Value:
    return matches(texts, r"\C{512}\C{512}\C*")


def plain(texts: Value) -> Value:
    """As `plain_keys`, but it leaves garbled text."""
    return texts.graph.shared("plain", _plain, texts, STRING)


def typed(texts: Value, column: str) -> Value:
    """As `typed_keys`, for whole numbers. It refuses a fraction or an exponent that would be respelled."""
    texts = plain(texts)
    is_integer = matches(texts, _SMALL_INTEGER)
    is_other = matches(texts, NUMBER) & ~matches(texts, PLAIN_NUMBER) & ~is_integer
    texts.graph.refuse(is_other, f"Column {column!r} holds a number such as 1.50 or 1e3. Give its plain digits")
    return is_integer.where(is_integer.where(texts, "0").cast(INT64).cast(STRING), texts)


def _decimal_keys(texts: Value, column: str) -> Value:
    """The key of each text that is a decimal: `1.5` for `1.50`, `+01.5` or `15E-1`. A text that is no number stays."""
    is_too_long = matches(texts, NUMBER) & ~matches(texts, f"{_DECIMAL}|{_SCIENTIFIC}")
    texts.graph.refuse(is_too_long, f"Column {column!r} holds a number of too many digits. Give it with no exponent")
    return texts.graph.shared("decimal", _respelled_decimals, texts, STRING)


def _decimal_numbers(keys: Value, column: str) -> Value:
    """float64 from what `_decimal_keys` gives.

    A cast alone would follow the server's locale, and stop at the first character that it does not know: `1.75` would
    be 1 in German. So the cast gets `175e-2`, which has no point and is the same number.
    """
    is_number = matches(keys, _DECIMAL)
    keys.graph.refuse(~is_number, f"Column {column!r} must hold a number such as 1.75, with no unit and no comma")
    keys = is_number.where(keys, "0")
    fraction = piece(keys, ".", 1)
    return (piece(keys, ".", 0) + fraction + "e-" + byte_length(fraction).cast(STRING)).cast(DOUBLE)


def _respelled_decimals(texts: Value) -> Value:
    """Only the texts that are not yet keys are respelled."""
    is_odd = matches(texts, f"{_DECIMAL}|{_SCIENTIFIC}") & ~matches(texts, PLAIN_NUMBER)
    indices = is_odd.apply("NonZero", gives=INT64).reshape(-1)
    signed = _trimmed(texts.apply("Gather", indices))
    unsigned = piece("|" + signed, "|+", 1) + piece("|" + signed, "|-", 1)
    unsigned = _without_exponent(unsigned.equals("").where(signed, unsigned))
    whole = _without_first_zeros(piece(unsigned, ".", 0))
    fraction = _without_last_zeros(piece(unsigned, ".", 1))
    digits = whole.equals("").where("0", whole) + fraction.equals("").where("", "." + fraction)
    is_negative = matches(signed, "-.*") & ~digits.equals("0")
    return texts.apply("ScatterElements", indices, is_negative.where("-" + digits, digits))


def _without_exponent(numbers: Value) -> Value:
    """`1.25e-3` is 125 with 5 places, and becomes `0.00125`. Text cannot be sliced, so the digits are an integer."""
    has_exponent = matches(numbers, _SCIENTIFIC)
    scientific = has_exponent.where(numbers, "0e0")
    mantissa = piece(piece(scientific, "e", 0), "E", 0)
    exponent = (piece(scientific, "e", 1) + piece(scientific, "E", 1)).cast(INT64)
    fraction = piece(mantissa, ".", 1)
    digits = whole_number(piece(mantissa, ".", 0) + fraction)
    places = byte_length(fraction) - exponent

    def zeros(counts: Value) -> Value:
        return counts.clip(0, None).look_up(["0" * count for count in range(_MAX_DIGITS)])

    power = places.clip(0, 18).look_up([10**count for count in range(19)])
    whole = (digits // power).cast(STRING) + zeros(0 - places)
    rest = (digits % power).cast(STRING)
    return has_exponent.where(whole + "." + zeros(places - byte_length(rest)) + rest, numbers)


def _plain(texts: Value) -> Value:
    """Few texts need respelling, so only those go through it."""
    indices = matches(texts, _RESPELLED).apply("NonZero", gives=INT64).reshape(-1)
    odd = texts.apply("Gather", indices)
    respelled = matches(odd, WHOLE).where(piece(odd, ".", 0), matches(odd, "T.*").where("true", "false"))
    is_time = matches(odd, TIME)
    respelled = is_time.where(_time_key(is_time.where(odd, "")), respelled)
    return texts.apply("ScatterElements", indices, respelled)


def _time_key(times: Value) -> Value:
    day = piece(piece(times, " ", 0), "T", 0)
    clock = piece(piece(piece(times, " ", 1) + piece(times, "T", 1), "Z", 0), "+", 0)
    seconds = piece(clock, ".", 0)
    fraction = _without_last_zeros(piece(clock, ".", 1))
    is_whole = fraction.equals("")
    key = day + "T" + seconds + is_whole.where("", "." + fraction)
    return (is_whole & seconds.equals("00:00:00")).where(day, key)


def _without_last_zeros(digits: Value) -> Value:
    """It splits at a run of zeros before an end mark: `1500|` at `00|` leaves `15`. The runs halve in length."""
    is_long = ~matches(digits, rf"\d{{0,{_MAX_DIGITS}}}")
    digits.graph.refuse(is_long, f"A value has over {_MAX_DIGITS} digits after the point. Round it")
    for zeros in _RUNS_OF_ZEROS:
        digits = piece(piece(digits + "|", f"{zeros}|", 0), "|", 0)
    return digits


def _without_first_zeros(digits: Value) -> Value:
    for zeros in _RUNS_OF_ZEROS:
        digits = matches(digits, f"{zeros}.*").where(piece("|" + digits, f"|{zeros}", 1), digits)
    return digits
