"""The pooling of a sequence that learns: lists that are in step, order, and attention to a candidate.

A `SequenceEncoder` makes one token of each step, and then reduces the tokens of a row to one vector. With attention,
a single query reads them: the latest step, as at the last position of a causal transformer, or else the candidate.
No other position is computed, so the cost grows with a list's length and not with its square. One query also lets the
keys' and the values' projections move to its side, so that no step is multiplied by a matrix at all.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkfeat.fitted.embeddings import INITIAL_DEVIATION, Pooling
from sparkfeat.torch.layers import in_graph, pool

_LEAST_WIDTH = 32  # Of a token. Narrower vectors are widened to it.
_HEADS = 4
_BLOCKS = 1
_POSITIONS = 512  # Steps further from the end than this share one position.
_FEW_ROWS = 128  # A smaller batch is not worth splitting by length.
_LENGTH_RATIO = 3  # Rows are padded to at most about this many times their length.


class SequenceEncoder(nn.Module):
    """Reduces one sequence, with those that are in step with it, to [rows, output_width].

    Args:
        sizes: The values in a step of each list, the leading one first.
        are_ids: Which of those are embedded ids, and not numbers.
        query_width: That of the candidate's vector, if `pooling` has one.
        shares_table: Whether the candidate and the leading list have one table.
    """

    def __init__(
        self,
        pooling: Pooling,
        sizes: Sequence[int],
        are_ids: Sequence[bool],
        output_width: int,
        max_length: int | None,
        query_width: int | None,
        shares_table: bool,
        dropout: float,
    ) -> None:
        super().__init__()
        width = max(output_width, _LEAST_WIDTH)
        self._method = pooling.method
        self._are_ids = list(are_ids)
        self.widen = _projection(sizes[0], width)
        self.mix = None if self._are_ids == [True] else feed_forward(sum(sizes), width, width)
        self.dropout = QuickDropout(dropout)
        self.positions = None
        if pooling.method == "transformer":
            positions = min(max_length or _POSITIONS, _POSITIONS)
            self.positions = nn.Parameter(torch.randn(positions, width) * INITIAL_DEVIATION)
        self.widen_query = None if query_width is None or shares_table else _projection(query_width, width)
        attends = pooling.method == "transformer" or query_width is not None
        self.blocks = nn.ModuleList(_Block(width, dropout) for _ in range(_BLOCKS if attends else 0))
        self.narrow = _projection(width, output_width)

    def forward(self, lists: Sequence[Tensor], lengths: Tensor, candidate: Tensor | None) -> Tensor:
        """Takes each list as [rows, L, size], with L at least 1. What the padding holds does not matter."""
        steps = torch.arange(lists[0].shape[1], device=lengths.device)
        mask = steps < lengths[:, None]
        tokens = self.widen(lists[0])
        if self.mix is not None:
            parts = [normalised(own) if is_ids else own for own, is_ids in zip(lists, self._are_ids, strict=True)]
            tokens = tokens + self.mix(torch.cat(parts, dim=2))
        if not self.blocks:
            pooled = pool(tokens.masked_fill(~mask[..., None], 0), mask, self._method)
        else:
            pooled = self._attend(tokens, lengths[:, None] - 1 - steps, mask, candidate)
        return self.narrow(pooled).masked_fill(lengths[:, None] == 0, 0)

    def _attend(self, tokens: Tensor, ages: Tensor, mask: Tensor, candidate: Tensor | None) -> Tensor:
        """`ages` [rows, L] counts the steps after each one. So a position means the same in lists of any length."""
        if self.positions is not None:
            tokens = tokens + functional.embedding(ages.clamp(0, len(self.positions) - 1), self.positions)
        tokens = self.dropout(normalised(tokens))
        if candidate is None:
            state = ((ages == 0).to(tokens.dtype)[:, None] @ tokens)[:, 0]
        else:
            state = normalised((self.widen_query or self.widen)(candidate))
        for block in self.blocks:
            state = block(state, tokens, mask)
        return normalised(state)


class _Block(nn.Module):
    """Attention from one state [rows, width] to the tokens [rows, L, width], and then a feed-forward layer."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.query = nn.Linear(width, _HEADS * width)
        self.output = nn.Linear(2 * _HEADS * width, width)
        self.feed_forward = feed_forward(width, 2 * width, width)
        self.dropout = QuickDropout(dropout)
        with torch.no_grad():  # The first head starts out looking for steps like the state.
            self.query.weight[:width] += torch.eye(width)

    def forward(self, state: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
        width = state.shape[1]
        asking = normalised(state)
        queries = self.query(asking).reshape(-1, _HEADS, width) / math.sqrt(width)
        scores = (queries @ tokens.transpose(1, 2)).masked_fill(~mask[:, None], -math.inf)  # [rows, heads, L]
        # A further score of 0 is the choice to read nothing. With it, two like steps weigh more than one.
        weights = functional.pad(scores, (0, 1)).softmax(2)[..., :-1]
        found = weights @ tokens  # [rows, heads, width]
        # The product says how well what was found matches the state, which a linear layer could not work out.
        compared = torch.cat([found, found * asking[:, None]], dim=2)
        state = state + self.dropout(self.output(compared.flatten(1)))
        return state + self.dropout(self.feed_forward(normalised(state)))


class QuickDropout(nn.Dropout):
    """Dropout that spends one random byte on a value, so its rate is rounded to 256ths.

    On a CPU, torch's own spends eight, and would take a fifth of a training step.
    """

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self.p and values.is_cpu) or in_graph():
            return super().forward(values)
        dropped = min(round(256 * self.p), 255)
        words = torch.empty(math.ceil(values.numel() / 8), dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.uint8)[: values.numel()].view(values.shape)
        return values * (draws >= dropped).to(values.dtype).mul_(256 / (256 - dropped))


def by_length(encode: Callable[[Tensor | slice, int | None], Tensor], lengths: Tensor) -> Tensor:
    """Calls `encode(rows, steps)` on groups of rows of about one length, and returns its results in the rows' order.

    Most lists are far shorter than the longest. With the lengths 2, 50, 3 and 1, the groups have 3 x 3 + 50 steps,
    where the padded batch has 200. A graph cannot look at the lengths, and a GPU would have to wait for them.
    """
    if in_graph() or not lengths.is_cpu:
        return encode(slice(None), None)
    if len(lengths) < _FEW_ROWS:
        return encode(slice(None), max(lengths.tolist(), default=0))
    ordered, order = lengths.sort(stable=True)
    groups = ((ordered.clamp(min=2) - 0.5).log() / math.log(_LENGTH_RATIO)).long()
    sizes = groups.unique_consecutive(return_counts=True)[1].tolist()
    results = [encode(rows, int(lengths[rows[-1]])) for rows in order.split(sizes)]
    return torch.cat(results).index_select(0, order.argsort())


def _projection(inputs: int, outputs: int) -> nn.Module:
    return nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)


def feed_forward(inputs: int, hidden: int, outputs: int) -> nn.Module:
    """It starts at zero, so that it does not drown the small embeddings that it is added to."""
    last = nn.Linear(hidden, outputs)
    nn.init.normal_(last.weight, std=INITIAL_DEVIATION / math.sqrt(hidden))
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), last)


def normalised(values: Tensor) -> Tensor:
    return functional.layer_norm(values, [int(values.shape[-1])])
