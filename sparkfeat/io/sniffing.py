"""Tells TFRecord from other formats, since its files have no mark and often no extension."""

import os
import zlib
from pathlib import Path

from sparkfeat.io.files import read_start
from sparkfeat.io.listing import TFRECORD_SCHEMA, is_unfinished, match_files, unfinished
from sparkfeat.io.paths import Location

_HEAD_BYTES = 4096  # Enough to decompress the first bytes.
_GZIP_OR_ZLIB = 47  # The `wbits` with which zlib accepts either header.


def is_tfrecord(root: Location) -> bool:
    """Whether the table is TFRecord. A record begins with a length whose last four bytes are 0, as no text does."""
    if (root / TFRECORD_SCHEMA).is_file():
        return True
    if is_unfinished(root):
        raise unfinished(root)
    verdicts = map(_holds_records, match_files(root))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _holds_records(path: Location) -> bool | None:
    """None for a compressed file with no content, which could be of any format."""
    if ".parquet" in path.suffixes or (isinstance(path, Path) and not os.access(path, os.R_OK)):
        return False
    head = read_start(path, _HEAD_BYTES)
    if head.startswith(b"PAR"):
        return False
    if "tfrec" in path.name or head[4:8] == bytes(4):
        return True
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        decompressed = stream.decompress(head, 8)
    except zlib.error:
        return False
    if stream.eof and not decompressed:
        return None
    return bool(compression_of(head)) and decompressed[4:] == bytes(4)


def compression_of(head: bytes) -> str | None:
    """The compression that a file's first bytes suggest."""
    if head.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return "zlib" if is_zlib else None
