"""Text files as runs of whole lines. Spark and the local engine differ only in how they fetch these."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.files import open_stream, reason
from sparkfeat.io.paths import Location
from sparkfeat.io.retrying import resumed
from sparkfeat.io.text.heads import undecodable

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
            raise undecodable(file, encoding, error) from None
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
