"""Tells the format of a table from its files."""

from sparkfeat.errors import some_text
from sparkfeat.io.files import read_start
from sparkfeat.io.listing import is_unfinished, match_files
from sparkfeat.io.paths import Location
from sparkfeat.io.sniffing import is_tfrecord
from sparkfeat.io.text.heads import COMPRESSIONS

WITHOUT_FILES = ("table", "jdbc")

_ALIASES = {"tsv": "csv", "jsonl": "json"}
_BY_SUFFIX = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv", ".txt"], "csv"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **{f".{name}": name for name in ("parquet", "orc", "avro", "xml")},
}
_BY_START = {b"PAR": "parquet", b"ORC": "orc", b"Obj\x01": "avro"}


def format_name(given: object) -> str | None:
    name = None if given is None else some_text("format", given).lower()
    return name and _ALIASES.get(name, name)


def find_format(root: Location) -> str:
    """By Spark's name for it, or "tfrecord". What shows no other format is taken for CSV."""
    if is_unfinished(root) and is_tfrecord(root):
        return "tfrecord"
    files = match_files(root)
    if known := list(filter(None, map(_by_name, files))):
        return "parquet" if "parquet" in known else known[0]
    if is_tfrecord(root):
        return "tfrecord"
    head = read_start(files[0], 64)
    text = "json" if head.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"{", b"[") else "csv"
    return next((name for start, name in _BY_START.items() if head.startswith(start) and b"\0" in head), text)


def _by_name(file: Location) -> str | None:
    suffixes = [suffix.lower() for suffix in file.suffixes if suffix not in COMPRESSIONS]
    return _BY_SUFFIX.get(suffixes[-1]) if suffixes else None
