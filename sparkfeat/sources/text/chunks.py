"""Text files as blocks of whole lines, and the evidence that a pass over them reports.

A `Fetcher` gives the bytes of a table's files in pieces. It is all that differs between Spark and the local engine.
`text_blocks` decodes a piece. What a task sees in the text goes into an `Evidence`, which the driver merges.
"""

import codecs
import contextlib
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.storage.files import open_stream, reason
from sparkfeat.storage.paths import Location
from sparkfeat.storage.stores import resumed

HEAD_BYTES = 256 << 10  # The start of a file, from which its layout is found.
_BLOCK_BYTES = 4 << 20

Key = tuple[str, ...]


class Piece(NamedTuple):
    """Some whole lines of one file, in order."""

    file: int  # The index among the table's files.
    start: int  # The offset in the file. Only the piece at 0 has the header.
    chunks: Iterable[bytes]


class Fetcher(Protocol):
    """What fetches the pieces of a table's files, and runs a function on each."""

    def map(self, work: Callable[[Piece], Any]) -> list[Any]:
        """The result for each piece, in any order. It must be JSON values."""

    def keep_whole(self, is_utf16: bool = False) -> None:
        """From now on, gives each file as one piece. For UTF-16, it also leaves the line ends as they are."""


class LocalFetcher:
    """Reads each file as one piece, on threads."""

    def __init__(self, files: Sequence[Location], threads: int) -> None:
        self._files = files
        self._threads = threads

    def map(self, work: Callable[[Piece], Any]) -> list[Any]:
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(work, map(self.piece, range(len(self._files)))))

    def keep_whole(self, is_utf16: bool = False) -> None:
        """It splits no file."""

    def piece(self, file: int) -> Piece:
        return Piece(file, 0, _read_chunks(self._files[file], _BLOCK_BYTES))


def text_blocks(piece: Piece, encoding: str, file: str) -> Iterator[str]:
    """The piece as text, in blocks that each end with a line feed. CR and CRLF become line feeds too."""
    decoder = _Decoder(encoding, file)
    waiting = ""
    for chunk in piece.chunks:
        waiting += decoder.decode(chunk)
        if len(waiting) >= _BLOCK_BYTES:
            end = 1 + max(waiting.rfind("\n"), waiting.rfind("\r", 0, -1))  # A last CR may be half of a CRLF.
            if end:
                yield _with_line_feeds(waiting[:end])
                waiting = waiting[end:]
    waiting += decoder.decode(b"", is_last=True)
    if waiting:
        yield _with_line_feeds(waiting).removesuffix("\n") + "\n"


class _Head(NamedTuple):
    """The start of a file."""

    text: str  # With line feeds for line ends.
    encoding: str  # That of its byte order mark, if it has one.
    is_whole: bool  # Whether it is the whole file.


def read_head(path: Location, encoding: str | None) -> _Head:
    with contextlib.closing(_read_chunks(path, HEAD_BYTES)) as chunks:
        start = next(chunks, b"")
    is_whole = len(start) < HEAD_BYTES
    decoder = _Decoder(encoding or "utf-8", str(path))
    text = decoder.decode(start, is_last=is_whole)
    if "\0" in text or decoder.encoding.startswith("utf-32"):
        raise SparkfeatError(
            f"{path} has zero bytes, so it is not text in {decoder.encoding}. For UTF-16 with no byte order mark, set "
            "encoding='utf-16-le'. Otherwise remove them, save the file as CSV in UTF-8, or set format=."
        )
    return _Head(_with_line_feeds(text), decoder.encoding, is_whole)


class _Decoder:
    """The one place where bytes become text. A byte order mark of UTF-8 or UTF-16 wins over `encoding`.

    It is strict, because values that differ only in bytes that do not decode would become one.
    """

    def __init__(self, encoding: str, file: str) -> None:
        import webencodings  # A server that only encodes may lack it.

        codec = codecs.lookup(encoding)  # By Python's names. On the web, `latin-1` and `ascii` stand for cp1252.
        self._decoder = webencodings.IncrementalDecoder(webencodings.Encoding(codec.name, codec), errors="strict")
        self._file = file

    @property
    def encoding(self) -> str:
        return str(self._decoder.encoding.codec_info.name).removesuffix("-sig")

    def decode(self, chunk: bytes, is_last: bool = False) -> str:
        try:
            return str(self._decoder.decode(chunk, is_last))
        except UnicodeError as error:
            data, position = getattr(error, "object", chunk), getattr(error, "start", 0)
        raise SparkfeatError(
            f"{self._file} is not in the encoding {self.encoding}: it has "
            f"{data[max(position - 15, 0) : position + 15]!r}. Set encoding='cp1252' for a file from Windows in a "
            "Western language, or encoding='utf-16-le' for UTF-16 with no byte order mark. Save a spreadsheet, or a "
            "file of mixed encodings, as CSV in UTF-8. Unpack a zip file. For another format, set format=."
        )


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _read_chunks(path: Location, size: int) -> Generator[bytes, None, None]:
    def read() -> Iterator[bytes]:
        with open_stream(path) as stream:
            while chunk := stream.read(size):
                yield chunk

    try:
        yield from resumed(read, path)
    except (OSError, pa.ArrowException) as error:
        raise SparkfeatError(f"Cannot read {path}: {reason(error)}. Restore the file.") from None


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
