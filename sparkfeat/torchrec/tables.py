"""Configures TorchRec's tables from a fit, and turns the ids of a batch into their input, a `KeyedJaggedTensor`."""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor
from torchrec import EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType

from sparkfeat.errors import SparkfeatError, one_of
from sparkfeat.features.outputs import Ids
from sparkfeat.fitted.embeddings import Dim, table_widths
from sparkfeat.fitted.features import FittedFeatures, id_out_of_range, require_fitted
from sparkfeat.fitted.layout import X_CAT, Layout, require_ids_of
from sparkfeat.fitted.storage import chosen_names
from sparkfeat.torch.layers import batch_address, read_tensor, require_shape

Names = str | Iterable[str] | None

_POOLINGS = {"mean": PoolingType.MEAN, "sum": PoolingType.SUM}


def embedding_bag_configs(
    fitted: FittedFeatures, *, names: Names = None, dim: Dim = None, pooling: str = "mean"
) -> list[EmbeddingBagConfig]:
    """Configures the tables of an `EmbeddingBagCollection`, which gives one vector a row for each feature.

    Args:
        fitted: The fitted features that encode the batches.
        names: Keys of `fitted.cardinalities`. By default it takes all.
        dim: The widths, as in `FeatureEmbedding`. Each must be a multiple of 4, as the default ones are.
        pooling: How to reduce a sequence: "mean" or "sum". An empty one gives zeros. Lists that are in step are
            pooled each alone.

    Returns:
        A configuration for each table, named `t_` and then its vocabulary or its feature. Features that share a
        vocabulary share a table.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.torchrec import embedding_bag_configs
        >>> features = [sf.Categorical("from", vocabulary="city"), sf.Categorical("to", vocabulary="city")]
        >>> [table] = embedding_bag_configs(sf.fit(features, {"from": ["Oslo"], "to": ["Rome"]}), dim=8)
        >>> table.name, table.feature_names, table.num_embeddings, table.embedding_dim
        ('t_city', ['from', 'to'], 5, 8)
    """
    if pooling == "transformer":
        raise SparkfeatError(
            "TorchRec's bags lack the pooling 'transformer'. Choose 'mean' or 'sum', take the steps from "
            "embedding_configs, or use sparkfeat.torch.FeatureEmbedding."
        )
    pooling_type = _POOLINGS[one_of("pooling", pooling, _POOLINGS)]
    return [EmbeddingBagConfig(**table, pooling=pooling_type) for table in _tables(fitted, names, dim)]


def embedding_configs(fitted: FittedFeatures, *, names: Names = None, dim: Dim = None) -> list[EmbeddingConfig]:
    """Configures the tables of an `EmbeddingCollection`, which gives a vector for each step of a sequence.

    Args:
        fitted: The fitted features that encode the batches.
        names: Keys of `fitted.cardinalities`. By default it takes all.
        dim: As in `embedding_bag_configs`. The tables of one collection must have one width, so by default all get
            that of the widest.

    Returns:
        A configuration for each table, as from `embedding_bag_configs`.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.torchrec import embedding_configs
        >>> fitted = sf.fit([sf.Sequence(sf.Categorical("seen"))], {"seen": [["tea", "jam"]]})
        >>> [(table.name, table.num_embeddings) for table in embedding_configs(fitted, dim=8)]
        [('t_seen', 5)]
    """
    if dim is None:
        dim = max(table["embedding_dim"] for table in _tables(fitted, names, None))
    return [EmbeddingConfig(**table) for table in _tables(fitted, names, dim)]


def keyed_jagged_tensor(batch: Mapping[str, Any], fitted: FittedFeatures, *, names: Names = None) -> KeyedJaggedTensor:
    """Gathers the ids of a batch, as the input of an `EmbeddingBagCollection` or an `EmbeddingCollection`.

    An id outside its table is an error, where a sharded table would read another row. The check reads the ids, so call
    this before the batch goes to a GPU.

    Args:
        batch: An encoded batch, as tensors or NumPy arrays.
        fitted: The fitted features that encoded it.
        names: Keys of `fitted.cardinalities`. By default it takes all.

    Returns:
        A key for each feature. A column of `x_cat` has one id a row, also for a null. A sequence has its steps without
        the padding.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.torchrec import keyed_jagged_tensor
        >>> rows = {"shop": ["a", None], "seen": [["jam", "tea"], []]}
        >>> fitted = sf.fit([sf.Categorical("shop"), sf.Sequence(sf.Categorical("seen"))], rows)
        >>> ids = keyed_jagged_tensor(fitted.encode(rows), fitted)
        >>> ids.keys(), ids.values().tolist(), ids.lengths().tolist()
        (['shop', 'seen'], [3, 1, 3, 4], [1, 1, 2, 0])
    """
    chosen = _chosen_ids(fitted, names)
    layout = fitted.layout
    jagged = _columns(batch, layout, chosen) | _sequences(batch, layout, chosen)
    for ids in chosen:
        _require_in_table(ids, jagged[ids.name][0])
        if ids.name in layout.reused_ids:
            key = layout.input_sequences[ids.name].key if ids.name in layout.input_sequences else X_CAT
            require_ids_of(batch_address(batch, key), {ids.name: layout.reused_ids[ids.name]})
    values, lengths = zip(*jagged.values(), strict=True)
    return KeyedJaggedTensor(
        keys=list(jagged),
        values=torch.cat(values).long(),
        lengths=torch.cat(lengths).int(),
        length_per_key=[len(part) for part in values],
    )


def _chosen_ids(fitted: FittedFeatures, names: Names) -> list[Ids]:
    """In the order of the batch: the columns of `x_cat`, and then the sequences."""
    layout = require_fitted(fitted).layout
    if not layout.embedded:
        raise SparkfeatError("These features have no ids to embed. Declare a Categorical, a Text or a Cross.")
    by_name = {ids.name: ids for ids in layout.embedded}
    chosen = list(by_name) if names is None else chosen_names(names, list(by_name))
    for name in chosen:
        if name in layout.input_sequences and layout.input_sequences[name].steps.step_shape:
            raise SparkfeatError(
                f"Sequence {name!r} has several ids in each step, but TorchRec takes one flat list a row. "
                "Flatten the column, or leave it out of names."
            )
    return [by_name[name] for name in chosen]


def _tables(fitted: FittedFeatures, names: Names, dim: Dim) -> list[dict[str, Any]]:
    """The arguments that both kinds of configuration take."""
    chosen = _chosen_ids(fitted, names)
    widths = table_widths(fitted, dim)
    for ids in chosen:
        if (width := widths[ids.table]) % 4:
            raise SparkfeatError(
                f"The kernels of a sharded TorchRec table need a width that is a multiple of 4, but dim gives "
                f"{ids.name!r} the width {width}. Give {width + -width % 4}."
            )
    cardinalities = {ids.table: ids.cardinality for ids in chosen}
    return [
        {
            "name": _module_name(table),
            "num_embeddings": cardinality,
            "embedding_dim": widths[table],
            "feature_names": [ids.name for ids in chosen if ids.table == table],
        }
        for table, cardinality in cardinalities.items()
    ]


def _module_name(table: str) -> str:
    """A key of an `nn.ModuleDict` can have no dot, and cannot be one of its attributes, such as `items`."""
    return "t_" + quote(table, safe="").replace(".", "%2E")


def _columns(batch: Mapping[str, Any], layout: Layout, chosen: list[Ids]) -> dict[str, tuple[Tensor, Tensor]]:
    """The ids and the lengths of each chosen column of `x_cat`."""
    wanted = {ids.name for ids in chosen}
    positions = {ids.name: position for position, ids in enumerate(layout.ids) if ids.name in wanted}
    if not positions:
        return {}
    x_cat = read_tensor(batch, X_CAT)
    require_shape(X_CAT, x_cat, (len(layout.ids),))
    ones = torch.ones(len(x_cat), dtype=torch.int64, device=x_cat.device)
    return {name: (x_cat[:, position], ones) for name, position in positions.items()}


def _sequences(batch: Mapping[str, Any], layout: Layout, chosen: list[Ids]) -> dict[str, tuple[Tensor, Tensor]]:
    jagged = {}
    for ids in chosen:
        if padder := layout.input_sequences.get(ids.name):
            padded, lengths = read_tensor(batch, padder.key), read_tensor(batch, padder.length_key)
            require_shape(padder.key, padded, (None,))
            is_step = torch.arange(padded.shape[1], device=padded.device) < lengths[:, None]
            jagged[ids.name] = padded[is_step], is_step.sum(1)
    return jagged


def _require_in_table(ids: Ids, values: Tensor) -> None:
    if values.is_floating_point():
        raise SparkfeatError(f"Feature {ids.name!r} needs integer ids, but got {values.dtype}. Do not cast them.")
    outside = (values < 0) | (values >= ids.cardinality)
    if outside.any():
        raise id_out_of_range(ids.name, int(values[outside][0]), ids.cardinality)
