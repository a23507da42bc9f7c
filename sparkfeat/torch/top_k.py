"""The exact search for the items whose vectors have the highest dot products with a query's.

Nearly all the time must go to the matrix product, so a score is looked at once, while it is in the cache, and only to
take the maximum of its group of neighbouring items. The best k items lie in the k groups with the highest maxima: each
of those groups holds an item that beats all the items of the other groups. With k = 2 and groups of three,

    scores  1 7 2 | 3 0 3 | 9 4 8 | 5 5 6
    maxima    7   |   3   |   9   |   6

only the first and third group are scored again, which gives 9 and 8. The argument holds for ties too, since a lower
group has lower indices. The best groups are found in the same way, from the maxima of runs of groups.

No step depends on the values, so neither the order of the items nor equal vectors change the time or the memory.
"""

import math

import numpy as np

from sparkfeat.errors import SparkfeatError

_QUERIES = 512  # The queries of a block, which share a pass over the items
_TILE = 2**19  # The scores of one matrix product
_TILE_ITEMS = 2**13
_MAXIMA = 2**23  # The groups' maxima that are held at a time
_CANDIDATES = 2**20  # The candidates that a block's queries choose from at a time
_GATHERED = 2**18  # The floats of the vectors that are gathered to be scored again
_LARGEST_GROUP = 64


def top_k(
    queries: np.ndarray, items: np.ndarray, k: int, excluded: tuple[np.ndarray, np.ndarray] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The best items of each query, best first. Equal scores go by the lower index. Threads may call it at once.

    Args:
        queries: float32 [q, d].
        items: float32 [n, d]. It may be read-only, and is never copied whole.
        k: How many items each query gets. It may exceed n.
        excluded: The query rows and the item indices of the pairs to leave out, in any order, with repeats.

    Returns:
        The indices, int64 [q, k], and their scores, float32 [q, k]. Past the last item that is left, -1 and -inf.
    """
    indices = np.full((len(queries), k), -1, np.int64)
    scores = np.full((len(queries), k), -np.inf, np.float32)
    k = min(k, len(items))
    if k == 0:
        return indices, scores

    # Larger groups have fewer maxima to choose from, but more items to score again.
    group = min(_power_of_two(math.sqrt(len(items) / k) / 6), _LARGEST_GROUP)
    run = _power_of_two(math.sqrt(len(items) / group / k))
    block = max(1, min(_QUERIES, _CANDIDATES // (k * max(group, run))))
    pairs = np.empty(0, np.int64) if excluded is None else np.sort(excluded[0] * len(items) + excluded[1])
    for start in range(0, len(queries), block):
        rows = slice(start, start + block)
        first, last = np.searchsorted(pairs, [start * len(items), (start + block) * len(items)])
        search = _Search(queries[rows], items, pairs[first:last] - start * len(items), group, run)
        indices[rows, :k], scores[rows, :k] = search.best_items(k)
    indices[scores == -np.inf] = -1
    return indices, scores


class _Search:
    """The search for one block of queries.

    Args:
        pairs: The excluded pairs, as `row * len(items) + item`, sorted.
        group: The number of items in a group.
        run: The number of groups in a run.
    """

    def __init__(self, queries: np.ndarray, items: np.ndarray, pairs: np.ndarray, group: int, run: int) -> None:
        self.queries = np.ascontiguousarray(queries)
        self.items = items
        self.pairs = pairs
        self.group = group
        self.run = run
        rows, indices = np.divmod(pairs, len(items))
        self.cells = np.sort(indices * len(queries) + rows)  # The same pairs, in the scores of [items, queries]

    def best_items(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices and the scores of the best k items, [queries, k], in order."""
        candidates = _members(self._best_groups(k), self.group)
        indices, scores = _best(candidates, self._scores_of(candidates), k)
        order = np.argsort(-scores, axis=1, kind="stable")
        return np.take_along_axis(indices, order, 1), np.take_along_axis(scores, order, 1)

    def _best_groups(self, k: int) -> np.ndarray:
        """The k groups with the highest maxima, [queries, k], in ascending order."""
        width = len(self.queries)
        span = _power_of_two(_MAXIMA / width) * self.group
        columns = np.arange(width)[:, None]
        groups = np.empty((width, 0), np.int64)
        scores = np.empty((width, 0), np.float32)
        for start in range(0, len(self.items), span):
            maxima = self._maxima(start, min(start + span, len(self.items)))
            of_runs = np.ascontiguousarray(maxima.reshape(-1, self.run, width).max(axis=1).T)
            if not (of_runs < np.inf).all():
                raise SparkfeatError(
                    "The score of a query and an item is not a finite number. Look for extreme values in the rows, or "
                    "train again with a lower learning rate."
                )
            runs, _ = _best(np.broadcast_to(np.arange(of_runs.shape[1]), of_runs.shape), of_runs, k)
            members = _members(runs, self.run)
            groups = np.hstack([groups, members + start // self.group])
            scores = np.hstack([scores, maxima.ravel().take(members * width + columns)])
            groups, scores = _best(groups, scores, k)
        return groups

    def _maxima(self, start: int, stop: int) -> np.ndarray:
        """The maximum of each group of these items, [groups, queries], padded with -inf to whole runs."""
        width = len(self.queries)
        runs = -(-(stop - start) // (self.group * self.run))
        maxima = np.empty((runs * self.run, width), np.float32)
        maxima[(stop - start) // self.group :] = -np.inf
        height = max(_LARGEST_GROUP, _power_of_two(min(_TILE / width, len(self.items) / 8, _TILE_ITEMS)))
        tile = np.empty((height, width), np.float32)
        for first in range(start, stop, height):
            count = min(height, stop - first)
            vectors = self.items[first : first + count]
            if count < height:  # BLAS rounds a product of another shape differently, which would part equal vectors.
                vectors = np.pad(vectors, [(0, height - count), (0, 0)])
            np.matmul(vectors, self.queries.T, out=tile)
            low, high = np.searchsorted(self.cells, [first * width, (first + count) * width])
            tile.ravel()[self.cells[low:high] - first * width] = -np.inf
            groups = -(-count // self.group)
            tile[count : groups * self.group] = -np.inf
            out = maxima[(first - start) // self.group :][:groups]
            tile[: groups * self.group].reshape(groups, self.group, width).max(axis=1, out=out)
        return maxima

    def _scores_of(self, candidates: np.ndarray) -> np.ndarray:
        """Each query's scores of its own candidates, with -inf for those that are excluded or past the last item."""
        scores = np.empty(candidates.shape, np.float32)
        vectors = max(1, _GATHERED // self.items.shape[1])
        height = max(1, vectors // candidates.shape[1])
        for top in range(0, len(candidates), height):
            for left in range(0, candidates.shape[1], vectors):
                part = np.s_[top : top + height, left : left + vectors]
                gathered = self.items[np.minimum(candidates[part], len(self.items) - 1)]
                np.einsum("qcd,qd->qc", gathered, self.queries[top : top + height], out=scores[part])
        scores[candidates >= len(self.items)] = -np.inf
        if len(self.pairs):
            pairs = candidates + np.arange(len(candidates))[:, None] * len(self.items)
            scores[self.pairs.take(np.searchsorted(self.pairs, pairs), mode="clip") == pairs] = -np.inf
        return scores


def _best(indices: np.ndarray, scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The k columns of each row with the highest scores, in their own order. Of equal scores, the first are kept."""
    if scores.shape[1] <= k:
        return indices, scores
    lowest = np.partition(scores, -k, axis=1)[:, -k, None]
    kept = scores >= lowest
    surplus = np.count_nonzero(kept, axis=1)[:, None] - k
    rows = np.flatnonzero(surplus)
    tied = scores[rows] == lowest[rows]
    from_the_end = np.cumsum(tied[:, ::-1], axis=1, dtype=np.int32)[:, ::-1]
    kept[rows] &= ~tied | (from_the_end > surplus[rows])
    return indices[kept].reshape(-1, k), scores[kept].reshape(-1, k)


def _members(groups: np.ndarray, size: int) -> np.ndarray:
    """The indices in each row's groups: [[0, 2]] with a size of 2 gives [[0, 1, 4, 5]]."""
    return (groups[:, :, None] * size + np.arange(size)).reshape(len(groups), -1)


def _power_of_two(limit: float) -> int:
    """The largest one within the limit, and at least 1."""
    return 1 << (max(1, int(limit)).bit_length() - 1)
