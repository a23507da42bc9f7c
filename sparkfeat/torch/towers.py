"""`TwoTowers`, the network of a retriever: one tower gives a query its vector, and the other an item.

A tower adds up the vectors of its features, so a history and the item tower meet in one space when they share a table.
A feed-forward layer, which starts at zero, adds to that sum. In the query's tower it reads all the features. In the
item's it reads only the numbers: given the id too, it would move the item away from where histories have it, and cost
a sixth of the NDCG. Both vectors have the length 1. An item so gains nothing from a large norm, and one with few rows,
or with only its attributes, competes with the others.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkfeat.errors import SparkfeatError, fraction, listed, suggest, whole_number
from sparkfeat.features import Categorical
from sparkfeat.features import Sequence as SequenceFeature
from sparkfeat.fitted.embeddings import INITIAL_DEVIATION, POOLINGS, pooling_by_name
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import Layout
from sparkfeat.torch.embedding import FeatureEmbedding
from sparkfeat.torch.layers import as_index, read_tensor
from sparkfeat.torch.sequences import QuickDropout, feed_forward, normalised

_MIX_SCALE = 0.1  # Every row moves the feed-forward layer, and few rows an embedding. Unscaled, it would drown them.


class TwoTowers(nn.Module):
    """Called on a batch of all its features, it gives the cosine [rows] of each row's query and item.

    Args:
        fitted: The features of both towers, and no other inputs.
        query, item: Their names, as `tower_names` returns them.
        pooling: As in `FeatureEmbedding`. By default a query's `Sequence` gets the transformer, and any other the mean.
    """

    def __init__(
        self,
        fitted: FittedFeatures,
        *,
        query: Sequence[str],
        item: Sequence[str],
        dim: Any,
        dropout: float,
        pooling: str | Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        dim, dropout = whole_number("dim", dim, 1), fraction("dropout", dropout)
        poolings = _poolings(fitted, query, pooling)
        embed = FeatureEmbedding(
            fitted, dim=dim, sparse=True, pooling=poolings, step_dropout=dropout, separate_tables=True
        )
        self.query = _Tower(embed.select(query), dim, dropout, mixes_vectors=True)
        self.item = _Tower(embed.select(item), dim, 0.0, mixes_vectors=False)
        self._layout = fitted.layout
        self._parts = [fitted.select(query).layout, fitted.select(item).layout]
        # For `save_run`: the arguments that build this module again, as JSON values.
        self._options: dict[str, Any] = {
            "query": list(query),
            "item": list(item),
            "dim": dim,
            "dropout": dropout,
            "pooling": embed._options["pooling"],
        }

    def forward(self, batch: Mapping[str, Any], items: Mapping[str, Any] | None = None) -> Any:
        """With `items`, `batch` has only the query's features, and it returns the vectors of the two."""
        if items is not None:
            return self.query(batch), self.item(items)
        queries, items = (part_of_batch(batch, self._layout, part) for part in self._parts)
        return (self.query(queries) * self.item(items)).sum(1)


class _Tower(nn.Module):
    def __init__(self, embedding: FeatureEmbedding, dim: int, dropout: float, mixes_vectors: bool) -> None:
        super().__init__()
        self.embedding = embedding
        self._widths = [width for _, width in embedding._named_widths]
        self._are_vectors = [name in embedding.tables.plan and width == dim for name, width in embedding._named_widths]
        self.bias = nn.Parameter(torch.randn(dim) * INITIAL_DEVIATION)  # Unknown values alone need a direction too.
        self.dropout = QuickDropout(dropout)

        mixes_vectors = mixes_vectors and len(self._widths) > 1
        self._mixed = [part for part, is_vector in enumerate(self._are_vectors) if mixes_vectors or not is_vector]
        inputs = sum(self._widths[part] for part in self._mixed)
        self.mix = feed_forward(inputs, 2 * dim, dim) if inputs else None

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        parts = self.embedding(batch).split(self._widths, dim=1)
        vectors = sum(itertools.compress(parts, self._are_vectors), self.bias)
        if self.mix is not None:
            inputs = [normalised(parts[part]) if self._are_vectors[part] else parts[part] for part in self._mixed]
            vectors = vectors + _MIX_SCALE * self.mix(self.dropout(torch.cat(inputs, dim=1)))
        return functional.normalize(vectors, dim=1)


def _poolings(fitted: FittedFeatures, query: Sequence[str], given: str | Mapping[str, str] | None) -> Mapping[str, str]:
    sequences = fitted.layout.input_sequences
    if isinstance(given, str):
        return pooling_by_name(given, sequences, POOLINGS)
    histories = [own.name for own in fitted.features if isinstance(own, SequenceFeature) and own.name in query]
    leaders = [name for name in histories if not sequences[name].steps.in_step_with]
    return dict.fromkeys(leaders, "transformer") | dict(given or {})


def tower_names(fitted: FittedFeatures, query: Any, item: Any) -> tuple[list[str], list[str]]:
    """Checks the arguments `query` and `item`, and returns them as lists."""
    features = {feature.name: feature for feature in fitted.features if feature._is_input}
    towers = []
    for argument, given in {"query": query, "item": item}.items():
        names = [given] if isinstance(given, str) else given
        if not isinstance(names, list | tuple) or not names:
            raise SparkfeatError(f"{argument} must list the names of some features, but is {given!r:.80}.")
        for name in names:
            if not isinstance(name, str) or name not in features:
                raise SparkfeatError(f"{argument} has {name!r}, which is no input feature. {suggest(name, features)}")
        towers.append(list(dict.fromkeys(names)))
    query_names, item_names = towers

    identity = features[item_names[0]]
    if not isinstance(identity, Categorical):
        raise SparkfeatError(
            f"The first feature of item identifies an item, so it must be a Categorical, but is {identity!r}. "
            "Put the item's id first."
        )
    item_columns = {column for name in item_names for column in features[name].columns}
    for name in query_names:
        if shared := item_columns.intersection(features[name].columns):
            raise SparkfeatError(
                f"Feature {name!r} of query reads {listed(sorted(shared))}, which describes the item, so a query would "
                "hold its own answer. Leave it out of query."
            )
    return query_names, item_names


def part_of_batch(batch: Mapping[str, Any], whole: Layout, part: Layout) -> dict[str, Tensor]:
    """The inputs of some features, out of a batch of all of them."""
    own = {}
    for key, columns in part.columns_in(whole).items():
        values = read_tensor(batch, key)
        own[key] = values[:, as_index(columns, values.device)]
    for padder in part.input_sequences.values():
        own |= {key: read_tensor(batch, key) for key in (padder.key, padder.length_key)}
    return own
