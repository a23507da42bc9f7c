"""What a pass over the cells saw, in a form that tasks can report and the driver can merge."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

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
