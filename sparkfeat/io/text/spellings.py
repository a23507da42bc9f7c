"""Keys that one column spells in several ways, as pandas writes 5 as `5.0` in a file with an empty cell.

A spelling is named by an example of it.
"""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.io.text.evidence import Evidence, is_true

WHOLE = r"-?(?:0|[1-9][0-9]*)"
ANY_WHOLE_NUMBER = r"^(?:\+|(-))?0*(\d+)(?:\.0*)?$"  # Its two groups are the plain spelling.

_NUMBERS = {"5": WHOLE, "5.0": rf"{WHOLE}\.0", "5.5": rf"{WHOLE}\.[0-9]*[1-9]"}
_BOOLEANS = {"true": "true|false", "True": "True|False", "TRUE": "TRUE|FALSE", "tRUE": "(?i:true|false)"}
_PATTERNS = _NUMBERS | _BOOLEANS
_OTHER = "other"


def note_spellings(column: str, texts: pa.Array, evidence: Evidence) -> None:
    evidence.note_values(("padded", column), is_true(pc.not_equal(pc.ascii_trim_whitespace(texts), texts)), texts)
    if ("spelled", column, _OTHER) in evidence:
        return
    encoded = texts.dictionary_encode()
    unmatched = is_true(texts.is_valid())
    for spelling, pattern in _PATTERNS.items():
        if not unmatched.any():
            return
        matches = pc.match_substring_regex(encoded.dictionary, f"^(?:{pattern})$")
        has_spelling = unmatched & is_true(matches.take(encoded.indices))
        evidence.note_values(("spelled", column, spelling), has_spelling, texts)
        unmatched = unmatched & ~has_spelling
    evidence.note_values(("spelled", column, _OTHER), unmatched, texts)


def is_padded(column: str, evidence: Evidence) -> bool:
    """Whether some key kept spaces around it, as it does inside quotes."""
    return ("padded", column) in evidence


def count_spellings(column: str, evidence: Evidence) -> Counter[str]:
    counts = Counter({spelling: evidence.counts["spelled", column, spelling] for spelling in [*_PATTERNS, _OTHER]})
    return +counts


def common_spelling(counts: Counter[str]) -> str | None:
    """The one to read a column in. None, unless its values are all plain numbers or all booleans."""
    if counts.keys() <= _NUMBERS.keys():
        return next((spelling for spelling in ("5", "5.0") if spelling in counts), None)
    if counts.keys() <= _BOOLEANS.keys():
        cases = [spelling for spelling in ("true", "True", "TRUE") if spelling in counts]
        return max(cases, key=counts.__getitem__, default="true")
    return None


def has_other_spelling(counts: Counter[str], spelling: str) -> bool:
    alike = _BOOLEANS.keys() if spelling in _BOOLEANS else {"5", "5.0"}
    return any(other != spelling and other in alike for other in counts)


def respelled(texts: pa.Array, spelling: str) -> pa.Array:
    """`spelling` may also be "number" or "bool", for the keys of a column that was fitted in that type."""
    if spelling == "number":
        return pc.replace_substring_regex(texts, ANY_WHOLE_NUMBER, r"\1\2")
    if spelling == "bool":
        return pc.utf8_lower(texts)
    if spelling.startswith("5"):
        return pc.replace_substring_regex(texts, rf"^({WHOLE})(\.0)?$", r"\1" + spelling.removeprefix("5"))
    cased = {"true": pc.ascii_lower, "True": pc.ascii_capitalize, "TRUE": pc.ascii_upper}[spelling](texts)
    return pc.if_else(pc.is_in(pc.ascii_lower(texts), pa.array(["true", "false"])), cased, texts)
