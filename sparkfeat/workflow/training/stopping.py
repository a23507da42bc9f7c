"""The metric that a run stops on, which is the validation loss or one of those of `Predictor.evaluate`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkfeat.columns.arrays import as_array
from sparkfeat.errors import SparkfeatError, listed
from sparkfeat.features.outputs import Target
from sparkfeat.fitted.layout import WEIGHT, Layout
from sparkfeat.metrics.figures import ERRORS, GROUP_METRICS, METRICS, measure
from sparkfeat.metrics.keys import group_ids, key_columns
from sparkfeat.metrics.scored import Scored
from sparkfeat.metrics.tally import GROUPED_TASKS
from sparkfeat.workflow.config_schema import Training
from sparkfeat.workflow.training.ranks import Ranks

_NEEDS = {  # The metrics that some labels cannot give, whatever is predicted.
    "auc": "rows of both classes",
    "average_precision": "rows of both classes",
    "group_auc": "a group with both classes",
    "ndcg": "a group with a positive label, and no negative label",
    "r2": "a label that varies",
}


class Stopping:
    """It also measures the group metrics if there is a `group`, so that a run can show them and stop on another."""

    def __init__(self, layout: Layout, options: Training) -> None:
        self._layout = layout
        self._name = options.stop_on
        self._k = options.k
        self.group = key_columns("group", options.group)
        self._group_keys = layout.kept_keys(self.group)
        known = {
            f"{metric}_{label}" if layout.names_labels else metric: (label, metric)
            for label, target in layout.targets.items()
            for metric in METRICS[target.task]
        }
        if self._name != "loss" and self._name not in known:
            tasks = " and ".join(dict.fromkeys(target.task for target in layout.targets.values()))
            raise SparkfeatError(
                f"stop_on is {self._name!r}, which a {tasks} label does not have. "
                f"Choose from {listed(['loss', *known], most=30)}."
            )
        self._metric = known[self._name][1] if self._name in known else "loss"
        of_groups = [name for name, (_, metric) in known.items() if metric in GROUP_METRICS]
        if self._name in of_groups and not self._group_keys:
            raise SparkfeatError(f"stop_on is {self._name!r}, which ranks within groups. Give their column as group.")
        if self._group_keys and not of_groups:
            raise SparkfeatError("group is for the metrics of a binary or regression label. Leave it out.")
        # The label and the metric of each further score, by its name.
        self._measured = {
            name: known[name] for name in known if name == self._name or (self._group_keys and name in of_groups)
        }

    def merit(self, epoch: Mapping[str, Any]) -> float:
        value = epoch[f"validation_{self._name}"]
        if value is None:
            return -math.inf
        return -value if self._metric in ("loss", *ERRORS) else value

    @torch.no_grad()
    def require_measurable(self, validation: Iterable[dict[str, Any]] | None, ranks: Ranks) -> None:
        """It measures a constant prediction, which has a figure wherever any prediction does."""
        if self._name == "loss":
            return
        if validation is None:
            raise SparkfeatError(
                f"stop_on is {self._name!r}, but there are no validation rows to measure it on. Give some, or holdout."
            )
        if self._metric not in _NEEDS:
            return
        label = self._measured[self._name][0]
        key = self._layout.label_keys[label]
        parts = [{label: self._scored(label, torch.zeros_like(batch[key]), batch)} for batch in validation]
        if self.scores(parts, ranks)[self._name] is None:
            groups = f" The groups are those of {listed(self.group)}." if self._metric in GROUP_METRICS else ""
            raise SparkfeatError(
                f"stop_on is {self._name!r}, which needs {_NEEDS[self._metric]} in the validation data.{groups} "
                "Give other rows, or stop on another metric."
            )

    def scored(self, outputs: Mapping[str, Tensor], batch: Mapping[str, Any]) -> dict[str, Scored]:
        """What `scores` needs of a batch, by label."""
        labels = dict.fromkeys(label for label, _ in self._measured.values())
        return {label: self._scored(label, outputs[label], batch) for label in labels}

    def scores(self, parts: list[dict[str, Scored]], ranks: Ranks) -> dict[str, float | None]:
        """Of every rank's rows together, since a group may span ranks."""
        if not self._measured:
            return {}
        parts = [part for of_rank in ranks.gather(parts) for part in of_rank]
        scores: dict[str, float | None] = {}
        for label in parts[0]:
            found = measure(self._layout.targets[label], Scored.concatenate([part[label] for part in parts]), self._k)
            for name, (own_label, metric) in self._measured.items():
                if own_label == label:
                    scores[name] = None if math.isnan(found[metric]) else found[metric]
        return scores

    def _scored(self, label: str, outputs: Tensor, batch: Mapping[str, Any]) -> Scored:
        target = self._layout.targets[label]
        y = _numpy(batch[self._layout.label_keys[label]])
        weight = _numpy(batch[WEIGHT]).astype(np.float64) if WEIGHT in batch else np.ones(len(y))
        if target.task == "regression":
            y = _in_own_units(y, target)
        scored = Scored.of(target, _numpy(outputs.float()), y, weight)
        if not self._group_keys or target.task not in GROUPED_TASKS:
            return scored
        columns = {column: as_array(_numpy(batch[key]), column) for column, key in self._group_keys.items()}
        return replace(scored, group=group_ids(columns))


def _numpy(values: Tensor | np.ndarray) -> np.ndarray:
    return values.cpu().numpy() if isinstance(values, Tensor) else values


def _in_own_units(y: np.ndarray, target: Target) -> np.ndarray:
    """A label of 0 comes back as 0 exactly. To NDCG, a little more is a positive, and a little less is negative."""
    is_zero = y == np.float32(-target.centre / target.spread)
    return np.where(is_zero, 0.0, y.astype(np.float64) * target.spread + target.centre)
