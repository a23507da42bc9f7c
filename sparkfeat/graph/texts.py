"""Work on text, from the few operators that ONNX has for it: split, join and match."""

from sparkfeat.columns.spellings import BOOLEAN, NUMBER, PLAIN_NUMBER, TIME, WHOLE
from sparkfeat.graph.builder import BOOL, INT64, STRING, UINT32, Value

MAX_CROSSED_BYTES = 1023

_RESPELLED = rf"{WHOLE}|{BOOLEAN}|{TIME}"
_FRACTION_DIGITS = 18  # They fit in int64.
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
    is_long = ~matches(digits, rf"\d{{0,{_FRACTION_DIGITS}}}")
    digits.graph.refuse(is_long, f"A time has over {_FRACTION_DIGITS} digits after the point. Round it")
    number = ("1" + is_long.where("", digits)).cast(INT64)  # The 1 keeps the leading zeros.
    for power in (10**16, 10**8, 10**4, 100, 10):
        number = (number % power).equals(0).where(number // power, number)
    pieces = (number.cast(STRING) + "x").apply("StringSplit", delimiter="1", maxsplit=1)
    return piece(pieces.apply("Slice", [1], [2], [1]).reshape(-1), "x", 0)
