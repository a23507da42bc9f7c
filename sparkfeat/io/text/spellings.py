"""Keys that one column spells in several ways, as pandas writes 5 as `5.0` in a file with an empty cell.

A spelling is named by an example of it.
"""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.io.text.evidence import Evidence, is_true

WHOLE = r"-?(?:0|[1-9][0-9]*)"

_NUMBERS = {"5": WHOLE, "5.0": rf"{WHOLE}\.0", "5.5": rf"{WHOLE}\.[0-9]*[1-9]"}
_BOOLEANS = {"true": "true|false", "True": "True|False", "TRUE": "TRUE|FALSE", "tRUE": "(?i:true|false)"}
_PATTERNS = _NUMBERS | _BOOLEANS
_OTHER = "other"


def note_spellings(column: str, texts: pa.Array, files: pa.Array, evidence: Evidence) -> None:
    if ("spelled", column, _OTHER) in evidence.counts:
        return
    encoded = texts.dictionary_encode()
    unmatched = is_true(texts.is_valid())
    for spelling, pattern in _PATTERNS.items():
        if not unmatched.any():
            return
        matches = pc.match_substring_regex(encoded.dictionary, f"^(?:{pattern})$")
        found = unmatched & is_true(matches.take(encoded.indices))
        evidence.note(("spelled", column, spelling), found, files, texts)
        unmatched = unmatched & ~found
    evidence.note(("spelled", column, _OTHER), unmatched, files, texts)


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
