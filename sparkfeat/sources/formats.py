"""Tells the format of a table from its files."""

from sparkfeat.errors import some_text
from sparkfeat.storage.delta_versions import delta_choice
from sparkfeat.storage.files import COMPRESSIONS, read_start
from sparkfeat.storage.listing import is_unfinished, match_files
from sparkfeat.storage.paths import Location
from sparkfeat.tfrecord.frames import is_tfrecord

WITHOUT_FILES = ("table", "jdbc")

_ALIASES = {"tsv": "csv", "jsonl": "json"}
_BY_SUFFIX = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv", ".txt"], "csv"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **{f".{name}": name for name in ("parquet", "orc", "avro", "xml")},
}
_BY_START = {b"PAR": "parquet", b"ORC": "orc", b"Obj\x01": "avro"}


def format_name(given: object) -> str | None:
    """The usual name of a format that the user gave, or None if none was given."""
    if given is None:
        return None
    name = some_text("format", given).lower()
    return _ALIASES.get(name, name)


def find_format(root: Location) -> str:
    """Returns Spark's name for the table's format, or "tfrecord". Files that show no other format are CSV."""
    if delta_choice(root):
        return "delta"
    if is_unfinished(root) and is_tfrecord(root):
        return "tfrecord"
    files = match_files(root)
    known = [name for name in map(_by_name, files) if name]
    if known:
        return "parquet" if "parquet" in known else known[0]
    if is_tfrecord(root):
        return "tfrecord"
    head = read_start(files[0], 64)
    for start, name in _BY_START.items():
        if head.startswith(start) and b"\0" in head:
            return name
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n")  # Without a byte order mark and white space.
    return "json" if text.startswith((b"{", b"[")) else "csv"


def _by_name(file: Location) -> str | None:
    suffixes = [suffix.lower() for suffix in file.suffixes if suffix not in COMPRESSIONS]
    return _BY_SUFFIX.get(suffixes[-1]) if suffixes else None
