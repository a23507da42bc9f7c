"""A batch's ids in TorchRec's form."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from sparkfeat.batch.layout import X_CAT, Layout
from sparkfeat.batch.outputs import Ids
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures, id_out_of_range
from sparkfeat.torch.inputs import read_tensor, require_shape
from sparkfeat.torchrec.choosing import Names, chosen_ids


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
    chosen = chosen_ids(fitted, names)
    jagged = _columns(batch, fitted.layout, chosen) | _sequences(batch, fitted.layout, chosen)
    for ids in chosen:
        _require_in_table(ids, jagged[ids.name][0])
    values, lengths = zip(*jagged.values(), strict=True)
    return KeyedJaggedTensor(
        keys=list(jagged),
        values=torch.cat(values).long(),
        lengths=torch.cat(lengths).int(),
        length_per_key=[len(part) for part in values],
    )


def _columns(batch: Mapping[str, Any], layout: Layout, chosen: list[Ids]) -> dict[str, tuple[Tensor, Tensor]]:
    """The ids and the lengths of each chosen column of `x_cat`."""
    wanted = {ids.name for ids in chosen}
    places = {ids.name: place for place, ids in enumerate(layout.ids) if ids.name in wanted}
    if not places:
        return {}
    x_cat = read_tensor(batch, X_CAT)
    require_shape(X_CAT, x_cat, (len(layout.ids),))
    ones = torch.ones(len(x_cat), dtype=torch.int64, device=x_cat.device)
    return {name: (x_cat[:, place], ones) for name, place in places.items()}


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
