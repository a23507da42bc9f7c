"""Arrays over bytes that have a checksum for each block. A block is checked when it is first used, and only then."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

BLOCK_BYTES = 1 << 16


def block_checksums(content: bytes | memoryview) -> np.ndarray:
    """The CRC-32 of each block. The last block may be short."""
    view = memoryview(content)
    return np.array(
        [zlib.crc32(view[start : start + BLOCK_BYTES]) for start in range(0, len(view), BLOCK_BYTES)], "<u4"
    )


class Blocks:
    """`fault` gives the error to raise for a block that does not match."""

    def __init__(self, content: pa.Buffer, checksums: np.ndarray, fault: Callable[[], Exception]) -> None:
        self.content = content
        self.are_all_checked = False
        self._checksums = checksums
        self._fault = fault
        self._unchecked = bytearray(b"\1" * len(checksums))

    def check_span(self, start: int, stop: int) -> None:
        """Checks the bytes from `start` to before `stop`."""
        end = -(-stop // BLOCK_BYTES)
        block = start // BLOCK_BYTES
        while (block := self._unchecked.find(1, block, end)) >= 0:
            self._check(block)

    def check_bytes(self, positions: np.ndarray) -> None:
        blocks = positions // BLOCK_BYTES
        is_unchecked = np.frombuffer(self._unchecked, bool).take(blocks)
        for block in np.unique(blocks[is_unchecked]).tolist():
            self._check(block)

    def _check(self, block: int) -> None:
        start = block * BLOCK_BYTES
        if zlib.crc32(self.content[start : start + BLOCK_BYTES]) != self._checksums[block]:
            raise self._fault()
        self._unchecked[block] = 0
        self.are_all_checked = 1 not in self._unchecked


class CheckedArray:
    """A read-only array within `Blocks`. It takes a position, a slice or an array of positions, none negative."""

    def __init__(self, blocks: Blocks, start: int, length: int, dtype: str) -> None:
        self.unchecked = np.frombuffer(blocks.content, dtype, length, start)
        self._blocks = blocks
        self._start = start
        self._width = self.unchecked.itemsize

    def __len__(self) -> int:
        return len(self.unchecked)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            self._check_span(*index.indices(len(self))[:2])
            return self.unchecked[index]
        if isinstance(index, np.ndarray):
            self._check_positions(index)
            return self.unchecked.take(index)
        return self.item(int(index))

    def item(self, position: int) -> int:
        self._check_span(position, position + 1)
        return self.unchecked.item(position)

    def check_spans(self, starts: np.ndarray, stops: np.ndarray) -> None:
        """Checks the items from each start to before its stop."""
        if self._blocks.are_all_checked:
            return
        sizes = (stops - starts) * self._width
        self._check_positions(starts[sizes > 0])
        self._check_positions(stops[sizes > 0] - 1)
        for long in np.flatnonzero(sizes > BLOCK_BYTES):  # Only those can have a block between their ends.
            self._check_span(int(starts[long]), int(stops[long]))

    def _check_span(self, start: int, stop: int) -> None:
        if not self._blocks.are_all_checked:
            self._blocks.check_span(self._start + start * self._width, self._start + stop * self._width)

    def _check_positions(self, positions: np.ndarray) -> None:
        if not self._blocks.are_all_checked:
            self._blocks.check_bytes(self._start + positions.astype(np.int64) * self._width)
