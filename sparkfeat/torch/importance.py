"""How much worse a network does when one feature's values are shuffled among the rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from sparkfeat.errors import SparkfeatError
from sparkfeat.features.outputs import Output
from sparkfeat.features.sequence import pairs_in_step
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import WEIGHT, Layout
from sparkfeat.markup import render
from sparkfeat.torch.outputs import batch_losses, outputs_by_label

_Batch = Mapping[str, Tensor]


def permutation_importance(
    network: nn.Module, fitted: FittedFeatures, batch: _Batch, repeats: int, seed: int, batch_rows: int
) -> pd.DataFrame:
    """`batch` has all the rows, with their labels."""
    layout = fitted.layout
    rows = len(next(iter(batch.values())))
    random = np.random.default_rng(seed)
    orders = [torch.from_numpy(random.permutation(rows)) for _ in range(repeats)]
    base = _loss(network, layout, batch, batch_rows)
    figures = {}
    for name, own in _units(fitted).items():
        losses = [_loss(network, layout, _shuffled(batch, layout, own, order), batch_rows) for order in orders]
        rises = np.array(losses) - base
        figures[name] = {"importance": rises.mean(), "std": rises.std(ddof=min(1, repeats - 1))}
    table = pd.DataFrame.from_dict(figures, orient="index").rename_axis("feature")
    return _Importance(table.sort_values("importance", ascending=False, kind="stable"))


def _units(fitted: FittedFeatures) -> dict[str, Layout]:
    """What is shuffled together, by name: all the outputs of an input, and of the lists that are in step with it."""
    leaders = {follower.name: leader.name for leader, follower in pairs_in_step(fitted.features)}
    outputs: dict[str, list[Output]] = {}
    for fit in fitted.fits:
        if fit.feature._is_input:
            name = leaders.get(fit.feature.name, fit.feature.name)
            outputs.setdefault(name, []).extend(fit.feature.outputs(fit))
    return {name: Layout(own) for name, own in outputs.items()}


def _shuffled(batch: _Batch, layout: Layout, own: Layout, order: Tensor) -> _Batch:
    shuffled = dict(batch)
    for key, names in own.column_names.items():
        if names:
            columns = [layout.column_names[key].index(name) for name in names]
            shuffled[key] = batch[key].clone()
            shuffled[key][:, columns] = batch[key][:, columns][order]
    for padder in own.sequences:
        shuffled |= {key: batch[key][order] for key in (padder.key, padder.length_key)}
    return shuffled


@torch.no_grad()
def _loss(network: nn.Module, layout: Layout, batch: _Batch, batch_rows: int) -> float:
    """The weighted mean over the rows, added up over the labels."""
    device = next(network.parameters(), torch.empty(0)).device
    loss_sum = weight_sum = 0.0
    for start in range(0, len(next(iter(batch.values()))), batch_rows):
        part: dict[str, Any] = {key: values[start : start + batch_rows].to(device) for key, values in batch.items()}
        rows = len(next(iter(part.values())))
        losses = batch_losses(layout, outputs_by_label(network(part), layout.targets, rows), part)
        weight = float(part[WEIGHT].sum()) if WEIGHT in part else rows
        loss_sum += weight * float(sum(losses.values()))
        weight_sum += weight
    if not weight_sum:
        raise SparkfeatError("Every row of the data has the weight 0, so there is no loss to measure. Give other rows.")
    if not np.isfinite(loss_sum):
        raise SparkfeatError(f"The loss is {loss_sum}. Check the data for an extreme number, and the weights for NaN.")
    return loss_sum / weight_sum


class _Importance(pd.DataFrame):
    """A DataFrame that a notebook shows with bars. What is derived from it is a plain DataFrame."""

    def _repr_html_(self) -> str:
        if list(self.columns) != ["importance", "std"]:  # It was changed in place.
            return super()._repr_html_()
        lows, highs = self["importance"] - self["std"], self["importance"] + self["std"]
        least, greatest = min(0, lows.min()), max(0, highs.max())

        def place(value: float) -> float:
            """In percent of the plot's width."""
            return round(100 * (value - least) / (greatest - least or 1), 1)

        return render("importance.html", rows=list(self.itertuples()), place=place)
