"""`RetrievalTask`: learning to pick each row's item out of the catalogue, by a sampled softmax.

The softmax over all items needs the sum of exp(score) over the other items. A step estimates that sum from a few
negatives, which the whole batch shares. If an item is drawn with the chance p in each of n draws, it stands for
1 / (n p) items, so log(n p) is taken off its score. A row's own item is counted exactly, and is left out wherever it is
drawn too. The scores so approach those of the full softmax, however the negatives are drawn.

A step touches only the table rows of its batch and its negatives, so its cost does not grow with the catalogue.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from sparkfeat.errors import SparkfeatError
from sparkfeat.events.features import EventFeatures
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import WEIGHT
from sparkfeat.loader.rows import EncodedRows
from sparkfeat.storage.paths import Location
from sparkfeat.torch import Loader
from sparkfeat.torch.catalogue import Catalogue, merged, parts_of
from sparkfeat.torch.retriever import RANK_METRICS, Retriever, item_vectors, rank_gains
from sparkfeat.torch.top_k import top_k
from sparkfeat.torch.towers import TwoTowers, part_of_batch
from sparkfeat.torch.unseen import guard_of, set_guard
from sparkfeat.vocabulary.memory import ABSENT
from sparkfeat.workflow.config_schema import Training
from sparkfeat.workflow.training.networks import Start
from sparkfeat.workflow.training.ranks import Ranks
from sparkfeat.workflow.training.splits import own_chunks
from sparkfeat.workflow.training.task import Task
from sparkfeat.workflow.training.unseen import IdMasking, find_guard

_POPULARITY = 0.5  # An item is drawn in proportion to this power of its rows.
_SCORED_PAIRS = 1 << 33  # After an epoch, the validation rows are thinned so that rows x items stay below this,
_LEAST_SCORED_ROWS = 5_000  # but not below so many rows.
_K = 10


def distinct_items(rows: EncodedRows, item: FittedFeatures, ranks: Ranks, way_out: str | None) -> Catalogue:
    """The items of a split that has rows. Each rank reads its share, and all get the same result."""
    own = ranks.on_each(lambda: merged(parts_of(rows, own_chunks(rows, ranks), item.layout), way_out))
    return cast(Catalogue, merged(filter(None, own), way_out))


class Sampler:
    """Draws negatives among the items that have rows. An item with none would only ever learn to be wrong."""

    def __init__(self, counts: np.ndarray, draws: int) -> None:
        weights = counts.astype(np.float64) ** _POPULARITY
        self._draws = draws
        self._cumulative = torch.from_numpy(np.cumsum(weights) / weights.sum())
        self._log_expected = torch.from_numpy(np.log(draws * weights / weights.sum())).float()

    def draw(self, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """The indices of the negatives, and what to take off their scores. Of few items it takes each once."""
        items = len(self._cumulative)
        if items <= self._draws:
            return torch.arange(items), torch.zeros(items)
        # One draw from each of as many equal parts varies less than free draws, and has the same expected counts.
        points = torch.arange(self._draws) + torch.rand(self._draws, dtype=torch.float64, generator=generator)
        indices = torch.searchsorted(self._cumulative, points / self._draws, right=True).clamp(max=items - 1)
        return indices, self._log_expected[indices]


def sampled_losses(
    queries: Tensor, vectors: Tensor, positives: Tensor, negatives: Tensor, corrections: Tensor
) -> Tensor:
    """The loss of each row. `vectors` has those of the `positives` [rows], and then those of the `negatives` [n]."""
    own = (queries * vectors[: len(positives)]).sum(1, keepdim=True)
    others = torch.addmm(-corrections, queries, vectors[len(positives) :].T)
    others = others.masked_fill(positives[:, None] == negatives, -math.inf)
    return -torch.cat([own, others], dim=1).log_softmax(1)[:, 0]


@dataclass(kw_only=True)
class RetrievalTask(Task):
    """Teaches two towers to score each row's item above the others.

    Attributes:
        fitted: The features of both towers.
        trained: The items of the training rows. They are the positives and the negatives.
        catalogue: The items that can be recommended, if they are others.
    """

    fitted: FittedFeatures
    events: EventFeatures | None
    options: Training
    ranks: Ranks
    start: Start
    trained: Catalogue
    catalogue: Catalogue

    def __post_init__(self) -> None:
        self.towers = cast(TwoTowers, self.start.network)
        self._query = self.fitted.select(self.towers._options["query"])
        self._item = self.fitted.select(self.towers._options["item"])

    def begin(self, rows: EncodedRows, is_resumed: bool, say: Callable[[str], None]) -> None:
        if self.options.holdout:
            self.trained = distinct_items(rows, self._item, self.ranks, None).with_features_of(self.trained)
        [self._item_key] = rows.kept.values()
        self._sampler = Sampler(self.trained.counts, self.options.negatives)

        rate, device = self.options.id_masking, self.ranks.device
        queries = (self._query.layout.rows_from(chunk, rows.layout) for chunk in own_chunks(rows, self.ranks))
        maskings = []
        for tower, fitted, chunks in [
            (self.towers.query, self._query, queries),
            (self.towers.item, self._item, [self.trained.rows]),
        ]:
            guard = guard_of(tower) if is_resumed else None
            guard = guard or find_guard(tower, fitted, chunks, self.ranks, bool(rate), self.start.knows_other_rows)
            set_guard(tower, guard)
            maskings.append(IdMasking(fitted.layout, guard, rate, device))
        self._query_masking, self._item_masking = maskings

    def loss(self, network: nn.Module, batch: dict[str, Any]) -> Tensor:
        device = self.ranks.device
        positives = torch.from_numpy(self.trained.items.find(self._values(batch), self.trained.items.column))
        negatives, corrections = self._sampler.draw()
        items = self.trained.batch(torch.cat([positives, negatives]).numpy(), device)
        queries = self._query_masking.masked(self._queries(batch))
        query_vectors, vectors = network(queries, self._item_masking.masked(items))
        drawn = (values.to(device) for values in (positives, negatives, corrections))
        losses = sampled_losses(query_vectors / self.options.temperature, vectors, *drawn)
        if WEIGHT not in batch:
            return losses.mean()
        return (losses * batch[WEIGHT]).sum() / batch[WEIGHT].sum().clamp(min=torch.finfo(torch.float32).tiny)

    @torch.no_grad()
    def scores(self, batches: Loader, split: str) -> dict[str, Any]:
        """The ranks are among the whole catalogue. The loss is over the rows whose item was trained on."""
        self.towers.eval()
        column = self.trained.items.column
        vectors = item_vectors(self.towers, self.catalogue)
        total_rows = sum(extent.rows for extent in batches._source.extents)
        most_rows = max(_LEAST_SCORED_ROWS, _SCORED_PAIRS // len(vectors))
        stride = math.ceil(total_rows / most_rows) if split == "validation" else 1
        generator = torch.Generator().manual_seed(0)

        sums = dict.fromkeys(["rows", "weight", "loss", "loss_weight", *RANK_METRICS], 0.0)
        for whole in batches:
            batch = {key: values[::stride] for key, values in whole.items()}
            values = self._values(batch)
            weights = batch[WEIGHT].cpu().double().numpy() if WEIGHT in batch else np.ones(len(values))
            queries = self.towers.query(self._queries(batch))
            best, _ = top_k(queries.cpu().numpy(), vectors, _K)
            for name, gains in rank_gains(best, self.catalogue.items.find(values, column)).items():
                sums[name] += gains @ weights
            sums["rows"] += len(values)
            sums["weight"] += weights.sum()

            positives = self.trained.items.find(values, column)
            is_trained = positives != ABSENT
            losses = self._held_out_losses(queries[torch.from_numpy(is_trained)], positives[is_trained], generator)
            sums["loss"] += losses @ weights[is_trained]
            sums["loss_weight"] += weights[is_trained].sum()

        by_rank = self.ranks.gather(sums)
        totals = {name: float(sum(own[name] for own in by_rank)) for name in sums}
        if not totals["weight"]:
            raise SparkfeatError(f"The weight is 0 in every row of the {split} data. Mend that, and train again.")
        loss = totals["loss"] / totals["loss_weight"] if totals["loss_weight"] else None
        means = {name: totals[name] / totals["weight"] for name in RANK_METRICS}
        return {"rows": int(totals["rows"]), "loss": loss, **means}

    def merit(self, epoch: Mapping[str, Any]) -> tuple[float, float]:
        """The loss decides between equal scores, as when few rows have found nothing yet among many items."""
        return epoch["validation_ndcg"], -(epoch["validation_loss"] or 0.0)

    def save(self, output: Location) -> None:
        self.retriever().save(output)

    def retriever(self) -> Retriever:
        vectors = item_vectors(self.towers, self.catalogue)
        return Retriever(self.towers, self.fitted, self.catalogue.items, vectors, self.events)

    def _queries(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return part_of_batch(batch, self.fitted.layout, self._query.layout)

    def _values(self, batch: Mapping[str, Any]) -> pa.Array:
        """Each row's item."""
        kept = batch[self._item_key]
        return pa.array(kept.cpu().numpy() if isinstance(kept, Tensor) else kept)

    def _held_out_losses(self, queries: Tensor, positives: np.ndarray, generator: torch.Generator) -> np.ndarray:
        """Every epoch is scored against the same negatives."""
        negatives, corrections = self._sampler.draw(generator)
        vectors = self.towers.item(self.trained.batch(np.append(positives, negatives), queries.device))
        drawn = (values.to(queries.device) for values in (torch.from_numpy(positives), negatives, corrections))
        return sampled_losses(queries / self.options.temperature, vectors, *drawn).cpu().double().numpy()
