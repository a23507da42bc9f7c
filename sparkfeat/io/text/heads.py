"""Opens a text file, and reads its start."""

import codecs
from typing import NamedTuple

import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.files import open_stream, reason
from sparkfeat.io.paths import Location
from sparkfeat.io.retrying import retried

HEAD_BYTES = 256 << 10
_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


class Head(NamedTuple):
    text: str
    encoding: str
    is_whole: bool  # Whether it is the whole file.


def read_head(path: Location, encoding: str | None) -> Head:
    def read() -> bytes:
        with open_stream(path) as stream:
            return bytes(stream.read(HEAD_BYTES))

    try:
        head = retried(read, path)
    except (OSError, pa.ArrowException) as error:
        raise SparkfeatError(f"Cannot read {path}: {reason(error)}. Restore the file.") from None
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    name = codecs.lookup(marked or encoding or "utf-8").name.removesuffix("-sig")
    is_whole = len(head) < HEAD_BYTES
    if b"\0" in head and not name.startswith("utf-16"):
        raise SparkfeatError(
            f"{path} is not text in {name}: it has zero bytes. For UTF-16 with no byte order mark, set "
            "encoding='utf-16-le'. For another format, set format=. Save a spreadsheet as CSV, and unpack a zip file."
        )
    try:
        text = codecs.getincrementaldecoder(name)().decode(head, is_whole)
    except UnicodeError as error:
        raise undecodable(path, name, error) from None
    return Head(text.removeprefix("\ufeff"), name, is_whole)


def undecodable(file: object, encoding: str, error: UnicodeError) -> SparkfeatError:
    found = (
        error.object[max(error.start - 15, 0) : error.start + 15] if isinstance(error, UnicodeDecodeError) else error
    )
    return SparkfeatError(
        f"{file} is not in the encoding {encoding}: it has {found!r}. Set encoding=, such as 'cp1252' for a file from "
        "Windows in a Western language. If the file mixes encodings, save it in one."
    )
