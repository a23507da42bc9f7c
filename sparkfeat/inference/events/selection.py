"""Chooses among thousands of binned columns. The earlier rows propose, and the later rows decide.

1. Trees are boosted on the rows' own columns, for as long as that helps. What is left is for the candidates to explain.
2. Boosting goes on with a pool of candidates. Every few trees, all the candidates are tried against the residuals, and
   the best few join the pool. So a column that repeats what the pool has stays out.
3. Each column of the pool is shuffled among the later rows. If their loss does not clearly rise, it is dropped. The
   trees are grown again without those, which lets one of two near copies take over, and the test is repeated.
4. Together, the columns must beat the first trees on the later rows. Otherwise none is kept.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from sparkfeat.inference.events.trees import Target, Tree, best_splits, grow

_MAX_TREES = 240
_PATIENCE = 24  # Trees.
_TREES_PER_SEARCH = 8
_JOIN_PER_SEARCH = 5
_MAX_POOL = 120
_COLUMNS_PER_TREE = 32
_ROWS_PER_TREE = 25_000
_NEWTON_STEPS = 2

# In standard errors.
_TO_STAY = (1.0, 2.0)
_TO_BEAT_OWN = 2.5
_MIN_SHARE = 1e-4  # Of the loss, which a column must be worth.
_MIN_CLUSTERS = 10


@dataclass(frozen=True)
class Selection:
    shares: dict[int, float]  # For each kept candidate, by what share the later rows' loss rises when it is shuffled.
    gain: float  # By what share they all lower that loss.


@dataclass(frozen=True)
class _Model:
    trees: list[Tree]
    scores: np.ndarray  # [outputs, rows]


class Selector:
    """Args:
    own: The bins of the rows' own columns, as [columns, rows].
    earlier: How many rows, from the first, the trees learn from. The others are the later rows.
    clusters: Ways to group the later rows, such as by key, in which the rows of a group may err together.
    """

    def __init__(self, own: np.ndarray, target: Target, earlier: int, clusters: Sequence[np.ndarray]) -> None:
        self._own, self._target = own, target
        self._earlier, self._later = slice(0, earlier), slice(earlier, None)
        self._clusters = [groups for groups in clusters if len(np.unique(groups)) >= _MIN_CLUSTERS]
        self._depth = 3 if earlier < 2_000 else 4 if earlier < 20_000 else 5
        self._random = np.random.RandomState(0)
        self._base = self._boost(own, _Model([], target.start(self._earlier)), list(range(len(own))))
        self._first_loss = self._later_losses(self._base.scores).mean()

    def learn(self, bins: Sequence[np.ndarray]) -> None:
        """Takes these columns as given, so that the next candidates must add to them."""
        self._own = np.vstack([self._own, *bins])
        self._base = self._boost(self._own, self._base, list(range(len(self._own))))

    def screen(self, bins: np.ndarray) -> np.ndarray:
        """What each of these columns could gain by itself, on the earlier rows."""
        residuals, hessians = self._slopes(self._base.scores)
        earlier, nodes = bins[:, self._earlier], np.zeros(self._earlier.stop, np.intp)
        gains = [best_splits(earlier, nodes, 1, *output)[0][:, 0] for output in zip(residuals, hessians, strict=True)]
        return np.max(gains, axis=0)

    def select(self, candidates: Sequence[np.ndarray], families: Sequence[Hashable], most: int) -> Selection:
        """Chooses some candidates, and from then on takes them as given.

        `families` tells which are variants of each other, such as one mean over several windows.
        """
        if not candidates:
            return Selection({}, 0.0)
        own = list(range(len(self._own)))
        bins, pool = np.vstack([self._own, *candidates]), list(own)
        model = self._boost(bins, self._base, pool, [*own, *families])
        kept = pool[len(own) :]
        for round_, needed in enumerate(_TO_STAY):
            if round_:
                model = self._boost(bins, self._base, [*own, *kept])
            shares = self._shares(bins, model, kept, needed)
            is_last = round_ == len(_TO_STAY) - 1
            kept = sorted(shares, key=lambda column: -shares[column])[: most if is_last else 3 * most // 2]
            if not kept:
                return Selection({}, 0.0)
        gains = self._later_losses(self._base.scores) - self._later_losses(model.scores)
        if gains.mean() <= _TO_BEAT_OWN * _standard_error(gains, self._clusters):
            return Selection({}, 0.0)
        self._own, self._base = bins[[*own, *kept]], model
        return Selection({column - len(own): shares[column] for column in kept}, float(gains.mean() / self._first_loss))

    def _boost(self, bins: np.ndarray, start: _Model, pool: list[int], families: Sequence[Hashable] = ()) -> _Model:
        """The further trees, up to the one that is best on the later rows. With `families`, it adds to the pool."""
        trees: list[Tree] = []
        scores, best = start.scores, _Model([], start.scores)
        least = self._later_losses(scores).mean()
        newest: list[int] = []
        outputs = len(scores)
        while len(trees) < min(_MAX_TREES, len(best.trees) + max(_PATIENCE, outputs * _TREES_PER_SEARCH)):
            residuals, hessians = self._slopes(scores)
            searches, since_search = divmod(len(trees), _TREES_PER_SEARCH)
            if families and not since_search and len(pool) < len(self._own) + _MAX_POOL:
                # Every other search is within the top of the last tree, to find what matters only in pairs.
                nodes = trees[-1].nodes(bins, 2)[self._earlier] if searches % 2 else np.zeros(len(residuals[0]), int)
                output = searches % outputs
                gains = best_splits(bins[:, self._earlier], nodes, 4, residuals[output], hessians[output])[0]
                newest = _best_of_families(gains.sum(axis=1), families, pool)
                pool += newest
            others = self._random.permutation([column for column in pool if column not in newest])
            allowed = np.array([*newest, *others[: max(_COLUMNS_PER_TREE, len(pool) // 4)]], np.intp)
            rows = np.flatnonzero(self._random.rand(self._earlier.stop) < min(0.8, _ROWS_PER_TREE / self._earlier.stop))
            drawn = bins[allowed].take(rows, axis=1)
            trees.append(grow(drawn, allowed, residuals[:, rows], hessians[:, rows], len(trees) % outputs, self._depth))
            scores = scores + trees[-1].predict(bins)
            if (loss := self._later_losses(scores).mean()) < least * (1 - _MIN_SHARE):
                least, best = loss, _Model(list(trees), scores)
        return best

    def _shares(self, bins: np.ndarray, model: _Model, columns: Sequence[int], needed: float) -> dict[int, float]:
        """For the columns whose shuffling raises the later rows' loss by `needed` standard errors, that rise."""
        later = np.ascontiguousarray(bins[:, self._later])
        losses = self._later_losses(model.scores)
        scale = self._later_losses(self._base.scores).mean()
        parts = [(tree, tree.used, tree.nodes(later).astype(np.uint8)) for tree in model.trees]
        shares = {}
        for column in columns:
            later[column] = self._random.permutation(later[column])
            changes = [tree.predict(later) - tree.leaves[:, nodes] for tree, used, nodes in parts if column in used]
            later[column] = bins[column, self._later]
            rises = self._losses(sum(changes, model.scores[:, self._later])) - losses
            if rises.mean() > max(needed * _standard_error(rises, self._clusters), _MIN_SHARE * scale):
                shares[column] = float(rises.mean() / losses.mean())
        return shares

    def _slopes(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._target.slopes(scores[:, self._earlier], self._earlier)

    def _later_losses(self, scores: np.ndarray) -> np.ndarray:
        return self._losses(scores[:, self._later])

    def _losses(self, later_scores: np.ndarray) -> np.ndarray:
        """The scores are first moved to the later rows' level, so that no column gains by following a trend."""
        for _ in range(_NEWTON_STEPS if self._target.has_classes else 1):
            residuals, hessians = (values.sum(axis=1) for values in self._target.slopes(later_scores, self._later))
            later_scores = later_scores + (residuals / (hessians + 1e-9)).clip(-2, 2)[:, None]
        return self._target.losses(later_scores, self._later)


def _best_of_families(gains: np.ndarray, families: Sequence[Hashable], pool: Sequence[int]) -> list[int]:
    """The best few columns outside the pool, no two of one family."""
    best: dict[Hashable, int] = {}
    for column in np.argsort(-gains.round(6), kind="stable").tolist():
        if column not in pool:
            best.setdefault(families[column], column)
        if len(best) == _JOIN_PER_SEARCH:
            break
    return list(best.values())


def _standard_error(values: np.ndarray, clusters: Sequence[np.ndarray]) -> float:
    """Of their mean. It is the largest of that for independent rows, and those for independent groups."""
    centred = values - values.mean()
    sums = [centred, *(np.bincount(groups, centred) for groups in clusters)]
    return float(max(np.sqrt(own @ own) for own in sums) / len(values))
