"""Cuts texts into tokens. The rules are part of the stored format.

Python, pyarrow and the JVM each bring their own edition of Unicode, in which new letters, cases and symbols differ.
So the rules read only Unicode 3.2, whose tables every Python keeps unchanged, and the ranges that are listed here.
"""

import functools
import re
from unicodedata import ucd_3_2_0 as unicode_3_2

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkfeat.columns.keys import read_keys
from sparkfeat.columns.steps import as_lists

_BASIC_PLANE = range(0x80, 0x10000)  # Without ASCII.
# The blocks of punctuation, symbols and emoji, with the places that Unicode 3.2 had not yet filled.
_SYMBOLS = [(0x2000, 0x2BFF), (0x2E00, 0x2E7F), (0xFE00, 0xFE1F), (0x1F000, 0x1FAFF), (0xE0000, 0xE01EF)]
_IDEOGRAPHS = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
# Marks inside a word, for the typesetter: the soft hyphen, the zero-width non-joiner and joiner, and the word joiner.
_INVISIBLE = (0xAD, 0x200C, 0x200D, 0x2060)
# Letters whose lower case depends on their place or language, or that came after Unicode 3.2.
_SPECIAL_CASES = {"\N{GREEK SMALL LETTER FINAL SIGMA}": "\N{GREEK SMALL LETTER SIGMA}", "İ": "i", "ẞ": "ß"}

# For each byte: an ASCII letter in lower case, a space for other ASCII but digits, or else the byte itself.
_FOLDED_BYTES = np.frombuffer(
    bytes(byte if byte > 127 or chr(byte).isalnum() else ord(" ") for byte in range(256)).lower(), np.uint8
)


def read_tokens(values: pa.Array, column: str, separator: str | None) -> pa.LargeListArray:
    """The tokens of each row, as a list of dictionary-encoded bytes. A null has none.

    With no separator they are words in lower case. With one they are the pieces between, without the
    ASCII white space around them.
    """
    texts, codes = read_keys(values, column)
    texts = texts.fill_null(b"")
    if separator is None:
        pieces = pc.split_pattern(_folded(texts), " ")
        tokens = pieces.flatten()
    else:
        pieces = pc.split_pattern(texts, separator)
        tokens = pc.ascii_trim_whitespace(pieces.flatten().view(pa.large_string())).view(pa.large_binary())

    is_token = pc.binary_length(tokens).to_numpy() > 0
    text_of_token = pc.list_parent_indices(pieces).to_numpy()[is_token]
    counts = np.bincount(text_of_token, minlength=len(texts))
    # Rows that share a long text then share its tokens too.
    return as_lists(tokens.filter(pa.array(is_token)).dictionary_encode(), counts).take(codes)


def _folded(texts: pa.Array) -> pa.Array:
    """The texts in lower case, with a space for all that is no part of a word."""
    is_ascii = pc.string_is_ascii(texts.view(pa.large_string()))
    if not pc.all(is_ascii, min_count=0).as_py():
        others = pc.invert(is_ascii)
        folded = list(map(_fold_beyond_ascii, texts.filter(others).to_pylist()))
        texts = pc.replace_with_mask(texts, others, pa.array(folded, texts.type))
    validity, offsets, content = texts.buffers()
    folded_content = pa.py_buffer(_FOLDED_BYTES[np.frombuffer(content or b"", np.uint8)])
    return pa.Array.from_buffers(texts.type, len(texts), [validity, offsets, folded_content], offset=texts.offset)


def _fold_beyond_ascii(content: bytes) -> bytes:
    """Bytes that are not UTF-8 pass through, as parts of words."""
    text = content.decode(errors="surrogateescape")
    text = _assigned_runs().sub(lambda run: unicode_3_2.normalize("NFKC", run[0]), text)
    text = _IDEOGRAPHS.sub(r" \g<0> ", text.translate(_folding()))
    return text.encode(errors="surrogateescape")


def _is_assigned(character: str) -> bool:
    return unicode_3_2.category(character) not in ("Cn", "Cs")


@functools.cache
def _assigned_runs() -> re.Pattern[str]:
    """Matches runs of the characters of Unicode 3.2. Python would normalise others by its own edition."""
    assigned = "".join(filter(_is_assigned, map(chr, _BASIC_PLANE)))
    return re.compile(f"[\\x00-\\x7f{assigned}]+")


@functools.cache
def _folding() -> dict[int, str]:
    """The table for `str.translate`."""
    table = {code: " " for first, last in _SYMBOLS for code in range(first, last + 1)}
    for code in _BASIC_PLANE:
        character = chr(code)
        if not _is_assigned(character):
            continue
        lower = character.lower()
        if unicode_3_2.category(character)[0] not in "LMN":
            table[code] = " "
        elif lower != character and all(map(_is_assigned, lower)):  # Unicode never changes a pair that it has made.
            table.setdefault(code, lower)
    return table | dict.fromkeys(_INVISIBLE, "") | str.maketrans(_SPECIAL_CASES)
