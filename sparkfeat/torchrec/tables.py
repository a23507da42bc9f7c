"""The configurations of the tables, sized from the fit."""

from typing import Any
from urllib.parse import quote

from torchrec import EmbeddingBagConfig, EmbeddingConfig, PoolingType

from sparkfeat.errors import one_of
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.modeling.embeddings import Dim, table_widths
from sparkfeat.torchrec.choosing import Names, chosen_ids

_POOLINGS = {"mean": PoolingType.MEAN, "sum": PoolingType.SUM}


def embedding_bag_configs(
    fitted: FittedFeatures, *, names: Names = None, dim: Dim = None, pooling: str = "mean"
) -> list[EmbeddingBagConfig]:
    """Configures the tables of an `EmbeddingBagCollection`, which gives one vector a row for each feature.

    Args:
        fitted: The fitted features that encode the batches.
        names: Keys of `fitted.cardinalities`. By default it takes all.
        dim: The widths, as in `FeatureEmbedding`.
        pooling: How to reduce a sequence: "mean" or "sum". An empty one gives zeros.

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
    pooling_type = _POOLINGS[one_of("pooling", pooling, _POOLINGS)]
    return [EmbeddingBagConfig(**table, pooling=pooling_type) for table in _tables(fitted, names, dim)]


def embedding_configs(fitted: FittedFeatures, *, names: Names = None, dim: Dim = None) -> list[EmbeddingConfig]:
    """Configures the tables of an `EmbeddingCollection`, which gives a vector for each step of a sequence.

    Args:
        fitted: The fitted features that encode the batches.
        names: Keys of `fitted.cardinalities`. By default it takes all.
        dim: The widths, as in `FeatureEmbedding`. The tables of one collection must have one width.

    Returns:
        A configuration for each table, as from `embedding_bag_configs`.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.torchrec import embedding_configs
        >>> fitted = sf.fit([sf.Sequence(sf.Categorical("seen"))], {"seen": [["tea", "jam"]]})
        >>> [(table.name, table.num_embeddings) for table in embedding_configs(fitted, dim=8)]
        [('t_seen', 5)]
    """
    return [EmbeddingConfig(**table) for table in _tables(fitted, names, dim)]


def _tables(fitted: FittedFeatures, names: Names, dim: Dim) -> list[dict[str, Any]]:
    """The arguments that both kinds of configuration take."""
    chosen = chosen_ids(fitted, names)
    widths = table_widths(fitted, dim)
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
