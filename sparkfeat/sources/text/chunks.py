"""Text files as runs of whole lines. Spark and the local engine differ only in how they fetch these."""

import codecs
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.storage.files import open_stream, reason
from sparkfeat.storage.paths import Location
from sparkfeat.storage.stores import resumed, retried

# Opens a text file, and reads its start.

HEAD_BYTES = 256 << 10
_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


class _Head(NamedTuple):
    text: str
    encoding: str
    is_whole: bool  # Whether it is the whole file.


def read_head(path: Location, encoding: str | None) -> _Head:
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
        raise _undecodable(path, name, error) from None
    return _Head(text.removeprefix("\ufeff"), name, is_whole)


def _undecodable(file: object, encoding: str, error: UnicodeError) -> SparkfeatError:
    found = (
        error.object[max(error.start - 15, 0) : error.start + 15] if isinstance(error, UnicodeDecodeError) else error
    )
    return SparkfeatError(
        f"{file} is not in the encoding {encoding}: it has {found!r}. Set encoding=, such as 'cp1252' for a file from "
        "Windows in a Western language. If the file mixes encodings, save it in one."
    )


BLOCK_BYTES = 4 << 20


class Piece(NamedTuple):
    """Some lines of one file, in order."""

    file: int  # The index among the table's files.
    start: int  # The offset in the file. Only the piece at 0 has the header.
    chunks: Iterable[bytes]


class Fetcher(Protocol):
    """What fetches the pieces of a table's files, and runs a function on each."""

    def map(self, work: Callable[[Piece], Any]) -> list[Any]:
        """The result for each piece, in any order. It must be JSON values."""

    def keep_whole(self, has_wide_characters: bool = False) -> None:
        """From now on, gives each file as one piece. With wide characters, as in UTF-16, no byte may be changed."""


class LocalFetcher:
    """Reads each file as one piece, on threads."""

    def __init__(self, files: Sequence[Location], threads: int) -> None:
        self._files = files
        self._threads = threads

    def map(self, work: Callable[[Piece], Any]) -> list[Any]:
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(work, map(self.piece, range(len(self._files)))))

    def keep_whole(self, has_wide_characters: bool = False) -> None:
        """It splits no file."""

    def piece(self, file: int) -> Piece:
        return Piece(file, 0, _read_chunks(self._files[file]))


def text_blocks(piece: Piece, encoding: str, file: str) -> Iterator[str]:
    """The piece as text, in blocks that each end with a line feed. CR and CRLF become line feeds too.

    It refuses bytes that do not decode, since different values would become one. `file` names the file for that.
    """
    decoder = codecs.getincrementaldecoder(encoding)()
    waiting = ""
    is_start = piece.start == 0
    for chunk in piece.chunks:
        try:
            waiting += decoder.decode(chunk)
        except UnicodeError as error:
            raise _undecodable(file, encoding, error) from None
        if is_start and waiting:
            waiting, is_start = waiting.removeprefix("\ufeff"), False
        if len(waiting) >= BLOCK_BYTES:
            end = 1 + max(waiting.rfind("\n"), waiting.rfind("\r", 0, -1))  # A last CR may be half of a CRLF.
            if end:
                yield with_line_feeds(waiting[:end])
                waiting = waiting[end:]
    if waiting:
        yield with_line_feeds(waiting).removesuffix("\n") + "\n"


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _read_chunks(path: Location) -> Iterator[bytes]:
    def read() -> Iterator[bytes]:
        with open_stream(path) as stream:
            while chunk := stream.read(BLOCK_BYTES):
                yield chunk

    try:
        yield from resumed(read, path)
    except (OSError, pa.ArrowException) as error:
        raise SparkfeatError(f"Cannot read {path}: {reason(error)}. Restore the file.") from None
    yield b"\n"  # So that a character which the file's end cuts short is refused.


# What a pass over the cells saw, in a form that tasks can report and the driver can merge.

Key = tuple[str, ...]


@dataclass
class Evidence:
    """How often each thing was seen, with the file and the text of one such case."""

    file: str = ""  # The one that is being read.
    counts: Counter[Key] = field(default_factory=Counter)
    examples: dict[Key, tuple[str, str]] = field(default_factory=dict)

    def __contains__(self, key: Key) -> bool:
        return key in self.counts

    def note(self, key: Key, text: object = "", count: int = 1) -> None:
        if count:
            self.counts[key] += count
            self.examples.setdefault(key, (self.file, str(text).strip("\r\n")[:200]))

    def note_rows(self, key: Key, mask: np.ndarray, text_of: Callable[[int], object]) -> None:
        if mask.any():
            self.note(key, text_of(int(mask.argmax())), int(mask.sum()))

    def note_values(self, key: Key, mask: np.ndarray, texts: pa.Array) -> None:
        self.note_rows(key, mask, lambda row: texts[row].as_py())

    def to_json(self) -> list[Any]:
        return [[key, count, self.examples[key]] for key, count in self.counts.items()]

    @classmethod
    def joined(cls, reports: Iterable[list[Any]]) -> "Evidence":
        whole = cls()
        for report in reports:
            for key, count, example in report:
                whole.counts[tuple(key)] += count
                whole.examples.setdefault(tuple(key), tuple(example))
        return whole


def is_true(mask: pa.Array) -> np.ndarray:
    """Null counts as false."""
    return mask.fill_null(False).to_numpy(zero_copy_only=False)
