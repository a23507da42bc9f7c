"""`Text`: a text as the ids of its tokens. `columns.text` splits it, and a `Sequence` does the rest."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.keys import read_keys, require_key_type
from sparkfeat.columns.text import read_tokens
from sparkfeat.errors import some_text, warn
from sparkfeat.features.base import ColumnFeature, Encoded, Fit, spelling_parameters
from sparkfeat.features.categorical import Categorical, hashed_keys
from sparkfeat.features.outputs import Output
from sparkfeat.features.sequence import Sequence
from sparkfeat.statistics.base import Statistic
from sparkfeat.statistics.keys import CountKeys
from sparkfeat.statistics.measured import Statistics
from sparkfeat.statistics.simple import CountCells, NoteSpellings


@dataclass(frozen=True)
class Text(ColumnFeature):
    """A title, a query or a list such as `Action|Comedy`, as the ids of its tokens: NAME [rows, L] and NAME_length.

    It is a `Sequence` of a `Categorical` over the tokens. A null text has none.

    Args:
        column: It holds text.
        max_length: L, the most tokens that a row keeps. With None, L is the longest length in the batch.
        separator: The text between two tokens, which are trimmed and keep their case. Without it, the tokens are the
            words: runs of letters and digits, in lower case.
        truncate: Which end of a longer text is dropped: "end" or "start".
        min_count: A token that is seen fewer times than this is unknown.
        max_size: The most tokens in the vocabulary. None keeps all, and 0 keeps none, which is pure hashing.
        oov_buckets: How many ids the unknown tokens share.
        vocabulary: Features that give the same name here share their ids and their embedding table.
        name: What the feature is called. By default it is the column's name.

    Example:
        >>> import sparkfeat as sf
        >>> rows = {"title": ["Toy Story (1995)"], "genres": ["Animation|Comedy"]}
        >>> fitted = sf.fit([sf.Text("title", max_length=4), sf.Text("genres", max_length=2, separator="|")], rows)
        >>> batch = fitted.encode(rows)
        >>> fitted.decode("title", batch["title"]).tolist(), batch["title_length"].tolist()
        ([['toy', 'story', '1995', None]], [3])
        >>> fitted.decode("genres", batch["genres"]).tolist()
        [['Animation', 'Comedy']]
    """

    _: KW_ONLY
    max_length: int | None
    separator: str | None = None
    truncate: str = "end"
    min_count: int = 1
    max_size: int | None = None
    oov_buckets: int = 1
    vocabulary: str | None = None

    kind = "text"
    _fit_only = ("min_count", "max_size")
    _hashed_as = "key"
    _is_step = False
    _has_steps = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.separator is not None:
            self._validate("separator", some_text)
        # The sequence and its element check the other options, and hold them as plain values.
        object.__setattr__(self, "max_length", self._sequence.max_length)
        for option in ("min_count", "max_size", "oov_buckets"):
            object.__setattr__(self, option, getattr(self._sequence.element, option))

    def check(self, *types: str) -> None:
        require_key_type(self.column, types[0])

    def request(self) -> CountKeys:
        return self._token.request()

    def _requests(self) -> list[Statistic]:
        return [self.request(), NoteSpellings(), *([CountCells()] if self.max_size == 0 else [])]

    def observe(self, *values: pa.Array) -> Any:
        return self._sequence.observe(self._tokens(values[0]))

    def _measure(self, *values: pa.Array) -> list[Any]:
        texts, _ = read_keys(values[0], self.column)
        tokens = self.observe(*values)
        return [tokens, {self.column: texts}, *([hashed_keys(*tokens)] if self.max_size == 0 else [])]

    def fit(self, statistics: Statistics) -> dict[str, Any]:
        if not statistics.counted:
            warn(f"Column {self.column!r} has no tokens, so it adds none to its vocabulary.")
        hashes_tokens = self.separator is not None and self.oov_buckets > 1  # Words are normalised in any format.
        return spelling_parameters(statistics, hashes_other_spellings=False) if hashes_tokens else {}

    def outputs(self, fit: Fit) -> list[Output]:
        return self._sequence.outputs(self._of_tokens(fit))

    def encode(self, fit: Fit, *values: pa.Array) -> list[Encoded]:
        return self._sequence.encode(self._of_tokens(fit), self._tokens(values[0]))

    def decode(self, fit: Fit, encoded: np.ndarray, output: str) -> np.ndarray:
        return self._sequence.decode(self._of_tokens(fit), encoded, output)

    @property
    def _token(self) -> Categorical:
        return Categorical(
            self.column,
            min_count=self.min_count,
            max_size=self.max_size,
            oov_buckets=self.oov_buckets,
            vocabulary=self.vocabulary,
            name=self.name,
        )

    @cached_property
    def _sequence(self) -> Sequence:
        return Sequence(self._token, max_length=self.max_length, truncate=self.truncate)

    def _tokens(self, texts: pa.Array) -> pa.Array:
        return read_tokens(texts, self.column, self.separator)

    def _of_tokens(self, fit: Fit) -> Fit:
        return replace(fit, feature=self._sequence, statistics=replace(fit.statistics, types=("list<string>",)))
