"""What a pass over the cells saw, in a form that tasks can report and the driver can merge."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

Key = tuple[str, ...]


@dataclass
class Evidence:
    """How often each thing was seen, with the file and the text of one such case."""

    counts: Counter[Key] = field(default_factory=Counter)
    examples: dict[Key, tuple[str, str]] = field(default_factory=dict)

    def note(self, key: Key, mask: np.ndarray, files: pa.Array, texts: pa.Array) -> None:
        if mask.any():
            self.counts[key] += int(mask.sum())
            row = int(mask.argmax())
            text = str(texts[row].as_py()).strip("\r\n")[:200]
            self.examples.setdefault(key, (shown_path(files[row].as_py()), text))

    def to_json(self) -> list[Any]:
        return [[key, count, self.examples[key]] for key, count in self.counts.items()]

    @classmethod
    def joined(cls, reports: Iterable[list[Any]]) -> "Evidence":
        whole = cls()
        for key, count, example in (entry for report in reports for entry in report):
            whole.counts[tuple(key)] += count
            whole.examples.setdefault(tuple(key), tuple(example))
        return whole


def shown_path(url: str) -> str:
    """A file's URL from Spark, as a message gives it."""
    return unquote(url).removeprefix("file:").replace("///", "/", 1)


def is_true(mask: pa.Array) -> np.ndarray:
    """Null counts as false."""
    return mask.fill_null(False).to_numpy(zero_copy_only=False)
