"""Work on text, from the few operators that ONNX has for it: split, join and match."""

from sparkfeat.columns.spellings import BOOLEAN, NUMBER, PLAIN_NUMBER, TIME, WHOLE
from sparkfeat.graph.builder import BOOL, DOUBLE, INT64, STRING, UINT32, Value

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


def matches(texts: Value, pattern: str) -> Value:
    return texts.apply("RegexFullMatch", gives=BOOL, pattern=pattern)


def piece(texts: Value, separator: str, number: int) -> Value:
    """The text before the first separator (0), or between it and the next (1), and so on. It is empty past the end."""
    pieces = (texts + (separator * (number + 1) + "x")).apply("StringSplit", delimiter=separator, maxsplit=number + 1)
    return pieces.apply("Slice", [number], [number + 1], [1]).reshape(-1)


def whole_number(digits: Value) -> Value:
    """An empty text is 0."""
    return ("0" + digits).cast(INT64)


def trimmed(texts: Value) -> Value:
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


def decimal_keys(texts: Value, column: str) -> Value:
    """The key of each text that is a decimal: `1.5` for `1.50`, `+01.5` or `15E-1`. A text that is no number stays."""
    is_too_long = matches(texts, NUMBER) & ~matches(texts, f"{_DECIMAL}|{_SCIENTIFIC}")
    texts.graph.refuse(is_too_long, f"Column {column!r} holds a number of too many digits. Give it with no exponent")
    return texts.graph.shared("decimal", _decimal_keys, texts, STRING)


def decimal_numbers(keys: Value, column: str) -> Value:
    """float64 from what `decimal_keys` gives.

    A cast alone would follow the server's locale, and stop at the first character that it does not know: `1.75` would
    be 1 in German. So the cast gets `175e-2`, which has no point and is the same number.
    """
    is_number = matches(keys, _DECIMAL)
    keys.graph.refuse(~is_number, f"Column {column!r} must hold a number such as 1.75, with no unit and no comma")
    keys = is_number.where(keys, "0")
    fraction = piece(keys, ".", 1)
    return (piece(keys, ".", 0) + fraction + "e-" + byte_length(fraction).cast(STRING)).cast(DOUBLE)


def _decimal_keys(texts: Value) -> Value:
    """Only the texts that are not yet keys are respelled."""
    is_odd = matches(texts, f"{_DECIMAL}|{_SCIENTIFIC}") & ~matches(texts, PLAIN_NUMBER)
    places = is_odd.apply("NonZero", gives=INT64).reshape(-1)
    signed = trimmed(texts.apply("Gather", places))
    unsigned = piece("|" + signed, "|+", 1) + piece("|" + signed, "|-", 1)
    unsigned = _without_exponent(unsigned.equals("").where(signed, unsigned))
    whole = _without_first_zeros(piece(unsigned, ".", 0))
    fraction = _without_last_zeros(piece(unsigned, ".", 1))
    digits = whole.equals("").where("0", whole) + fraction.equals("").where("", "." + fraction)
    is_negative = matches(signed, "-.*") & ~digits.equals("0")
    return texts.apply("ScatterElements", places, is_negative.where("-" + digits, digits))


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
    places = matches(texts, _RESPELLED).apply("NonZero", gives=INT64).reshape(-1)
    odd = texts.apply("Gather", places)
    respelled = matches(odd, WHOLE).where(piece(odd, ".", 0), matches(odd, "T.*").where("true", "false"))
    is_time = matches(odd, TIME)
    respelled = is_time.where(_time_key(is_time.where(odd, "")), respelled)
    return texts.apply("ScatterElements", places, respelled)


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
