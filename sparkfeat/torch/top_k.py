"""The exact search for the items whose vectors have the highest dot products with a query's.

Nearly all the time must go to the matrix product, so a score is looked at once, while it is in the cache, and only to
take the maximum of its group of neighbouring items. The best k items lie in the k groups with the highest maxima: each
of those groups holds an item that beats all the items of the other groups. With k = 2 and groups of three,

    scores  1 7 2 | 3 0 3 | 9 4 8 | 5 5 6
    maxima    7   |   3   |   9   |   6

only the first and third group are scored again, which gives 9 and 8. The argument holds for ties too, since a lower
group has lower indices. The best groups are found in the same way, from the maxima of runs of groups.

These steps do the same work for any values, so no order of the items is an unlucky one.

A tile of scores is computed as a stack of small products of one shape, in one call of NumPy. BLAS runs so small a
product on the calling thread, so each of our threads keeps its tile in its own cache and never waits for another.

BLAS may round the same sum differently at another place in a product. The second scoring does not, so equal vectors
get equal scores. One item more than k is searched for, which shows when the cut falls among such twins.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from sparkfeat.errors import SparkfeatError

_PRODUCT_ITEMS = 32  # The items of one product, and of the largest group
_PRODUCT = 2**18  # The most multiplications that OpenBLAS leaves to one thread
_QUERIES = 256  # The most queries of a block, which share a pass over the items
_TILE = 2**18  # The scores that a thread holds at a time
_MAXIMA = 2**22  # The groups' maxima that a thread holds at a time
_CANDIDATES = 2**20  # The candidates that a block's queries choose from at a time
_GATHERED = 2**16  # The floats of the vectors that are gathered to be scored again
_THREAD_FLOATS = 2**21  # The fewest floats of the items that are worth a thread of their own


def top_k(
    queries: np.ndarray, items: np.ndarray, k: int, excluded: tuple[np.ndarray, np.ndarray] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The best items of each query, best first. Equal scores go by the lower index. Threads may call it at once.

    It uses up to `torch.get_num_threads()` threads, which is one in a Spark task of one core.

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
    wanted = min(k + 1, len(items))
    if k == 0:
        return indices, scores

    size, width = items.shape
    # Larger groups have fewer maxima to choose from, but more items to score again.
    group = min(_power_of_two(math.sqrt(size / k) / 2.5), _PRODUCT_ITEMS)
    run = _power_of_two(math.sqrt(size / group / k))
    block = _power_of_two(min(_QUERIES, _PRODUCT / (_PRODUCT_ITEMS * width), _CANDIDATES / (k * max(group, run))))
    pairs = np.empty(0, np.int64) if excluded is None else np.sort(excluded[0] * size + excluded[1])
    starts = range(0, len(queries), block)
    threads = torch.get_num_threads()
    # The threads take a block of queries each. With only one block, they share its items.
    item_threads = min(threads, max(1, items.size // _THREAD_FLOATS)) if len(starts) == 1 else 1

    def search_block(start: int) -> None:
        rows = slice(start, start + block)
        first, last = np.searchsorted(pairs, [start * size, (start + block) * size])
        search = _Search(queries[rows], items, pairs[first:last] - start * size, wanted, group, run)
        found, found_scores = search.best_items(item_threads)
        if wanted > k:
            search.prefer_first_twins(found, found_scores)
        indices[rows, :k], scores[rows, :k] = found[:, :k], found_scores[:, :k]

    list(_map(search_block, starts, threads))
    indices[scores == -np.inf] = -1
    return indices, scores


class _Search:
    """The search for one block of queries.

    Args:
        pairs: The excluded pairs, as `row * len(items) + item`, sorted.
        group: The number of items in a group.
        run: The number of groups in a run.
    """

    def __init__(self, queries: np.ndarray, items: np.ndarray, pairs: np.ndarray, k: int, group: int, run: int) -> None:
        self.queries = np.ascontiguousarray(queries)
        self.items = items
        self.pairs = pairs
        self.k = k
        self.group = group
        self.run = run
        rows, indices = np.divmod(pairs, len(items))
        self.excluded_items, self.excluded_rows = np.divmod(np.sort(indices * len(queries) + rows), len(queries))

    def best_items(self, threads: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices and the scores of the best k items, [queries, k], in order."""
        span = min(_MAXIMA // len(self.queries) * self.group, len(self.items) / threads)
        span = math.ceil(span / _PRODUCT_ITEMS) * _PRODUCT_ITEMS
        spans = _map(partial(self._best_groups, span), range(0, len(self.items), span), threads)
        groups, maxima = next(spans)
        for more_groups, more_maxima in spans:
            groups, maxima = _best(np.hstack([groups, more_groups]), np.hstack([maxima, more_maxima]), self.k)

        return self._ranked(np.arange(len(self.queries)), _members(groups, self.group))

    def prefer_first_twins(self, indices: np.ndarray, scores: np.ndarray) -> None:
        """Where a query's last two items tie, ranks again with the earlier items that have the same vector.

        The rounding of the product may have put a later twin's group ahead of theirs. They are found by a checksum of
        each vector, and one that matches by chance is only one more candidate.
        """
        rows = np.flatnonzero((scores[:, -1] == scores[:, -2]) & (scores[:, -1] > -np.inf))
        if not len(rows):
            return
        weights = np.sqrt(np.arange(2, 2 + self.items.shape[1], dtype=np.float32))
        lasts = indices[rows, -2]
        own_checksums = np.einsum("nd,d->n", self.items[lasts], weights)
        for start in range(0, lasts.max(), _CANDIDATES):
            checksums = np.einsum("nd,d->n", self.items[start : lasts.max()][:_CANDIDATES], weights)
            for row, last, own in zip(rows.tolist(), lasts.tolist(), own_checksums, strict=True):
                twins = start + np.flatnonzero(checksums[: max(0, last - start)] == own)
                if len(twins) > self.k or not set(twins.tolist()).issubset(indices[row].tolist()):
                    candidates = np.union1d(indices[row], twins)
                    indices[[row]], scores[[row]] = self._ranked(np.array([row]), candidates[None])

    def _ranked(self, rows: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The best k of each row's candidates, which ascend, and their scores, best first."""
        indices, scores = _best(candidates, self._scores_of(rows, candidates), self.k)
        order = np.argsort(-scores, axis=1, kind="stable")
        return np.take_along_axis(indices, order, 1), np.take_along_axis(scores, order, 1)

    def _best_groups(self, span: int, start: int) -> tuple[np.ndarray, np.ndarray]:
        """The best k groups of a span of items, in ascending order, and their maxima. Both are [queries, k]."""
        count = len(self.queries)
        stop = min(start + span, len(self.items))
        with np.errstate(invalid="ignore", over="ignore"):  # Such scores are refused below.
            maxima = self._maxima(start, stop)
        of_runs = np.ascontiguousarray(maxima.reshape(-1, self.run, count).max(axis=1).T)
        if not (of_runs < np.inf).all():
            raise SparkfeatError(
                "The score of a query and an item is not a finite number. Look for extreme values in the rows, or "
                "train again with a lower learning rate."
            )
        runs, _ = _best(np.broadcast_to(np.arange(of_runs.shape[1]), of_runs.shape), of_runs, self.k)
        groups = _members(runs, self.run)
        scores = maxima.ravel().take(groups * count + np.arange(count)[:, None])
        groups, scores = _best(groups + start // self.group, scores, self.k)
        groups[groups * self.group >= stop] = len(self.items)  # Padding, which must not pass for the next span's groups
        return groups, scores

    def _maxima(self, start: int, stop: int) -> np.ndarray:
        """The maximum of each group of these items, [groups, queries], padded with -inf to whole runs."""
        count = len(self.queries)
        multiple = max(self.group * self.run, _PRODUCT_ITEMS)
        maxima = np.empty((math.ceil((stop - start) / multiple) * multiple // self.group, count), np.float32)
        maxima[(stop - start) // self.group :] = -np.inf
        by_product = maxima.reshape(-1, _PRODUCT_ITEMS // self.group, count)

        # [item of a product, product, query], so that a maximum is taken of a few long rows. With an odd number of
        # products, those rows do not compete for the same lines of the cache.
        products = min(_TILE // (_PRODUCT_ITEMS * count), len(by_product)) | 1
        buffer = _aligned(_PRODUCT_ITEMS, products, count)
        transposed = _aligned(*self.queries.T.shape)
        transposed[:] = self.queries.T
        whole = stop - (stop - start) % _PRODUCT_ITEMS
        edges = sorted({*range(start, whole, products * _PRODUCT_ITEMS), whole, stop})
        excluded = np.searchsorted(self.excluded_items, edges).tolist()
        for (first, last), (low, high) in zip(pairwise(edges), pairwise(excluded), strict=True):
            vectors = self.items[first:last]
            if first == whole:
                vectors = np.concatenate([vectors, vectors[[0] * (_PRODUCT_ITEMS - len(vectors))]])
            stack = vectors.reshape(-1, _PRODUCT_ITEMS, vectors.shape[1])
            tile = buffer[:, : len(stack)]
            if count == 1:  # A call of BLAS would cost more than so small a product.
                tile[:, :, 0] = np.einsum("pid,d->pi", stack, self.queries[0]).T
            else:
                np.matmul(stack, transposed, out=tile.swapaxes(0, 1))
            if first == whole:
                tile[last - first :] = -np.inf
            if low < high:
                product, item = np.divmod(self.excluded_items[low:high] - first, _PRODUCT_ITEMS)
                tile[item, product, self.excluded_rows[low:high]] = -np.inf
            out = by_product[(first - start) // _PRODUCT_ITEMS :][: len(stack)]
            out[:] = tile.reshape(-1, self.group, len(stack), count).max(axis=1).swapaxes(0, 1)
        return maxima

    def _scores_of(self, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Each query's scores of its own candidates, with -inf for those that are excluded or past the last item."""
        scores = np.empty(candidates.shape, np.float32)
        vectors = max(1, _GATHERED // self.items.shape[1])
        height = max(1, vectors // candidates.shape[1])
        for top in range(0, len(candidates), height):
            for left in range(0, candidates.shape[1], vectors):
                part = np.s_[top : top + height, left : left + vectors]
                gathered = _rows(self.items, np.minimum(candidates[part], len(self.items) - 1))
                np.einsum("qcd,qd->qc", gathered, self.queries[rows[top : top + height]], out=scores[part])
        scores[candidates >= len(self.items)] = -np.inf
        if len(self.pairs):
            pairs = candidates + rows[:, None] * len(self.items)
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
    if len(rows):
        tied = scores[rows] == lowest[rows]
        from_the_end = np.cumsum(tied[:, ::-1], axis=1, dtype=np.int32)[:, ::-1]
        kept[rows] &= ~tied | (from_the_end > surplus[rows])
    cells = np.flatnonzero(kept).reshape(-1, k)
    return indices.take(cells), scores.take(cells)


def _rows(vectors: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`vectors[indices]`. `take` is faster, but would first copy an array that is not contiguous."""
    return vectors.take(indices, axis=0) if vectors.flags.c_contiguous and vectors.flags.aligned else vectors[indices]


def _members(groups: np.ndarray, size: int) -> np.ndarray:
    """The indices in each row's groups: [[0, 2]] with a size of 2 gives [[0, 1, 4, 5]]."""
    return (groups[:, :, None] * size + np.arange(size)).reshape(len(groups), -1)


def _map(function: Callable[[int], Any], starts: range, threads: int) -> Iterator[Any]:
    """`map`, on several threads if there is work for them."""
    if min(threads, len(starts)) <= 1:
        yield from map(function, starts)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, starts)


def _aligned(*shape: int) -> np.ndarray:
    """An empty float32 array that starts on a line of the cache, as torch's do and NumPy's do not."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()


def _power_of_two(limit: float) -> int:
    """The largest one within the limit, and at least 1."""
    return 1 << (max(1, int(limit)).bit_length() - 1)
