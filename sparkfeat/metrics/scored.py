"""`Scored`: all that the metrics need of some rows. Scoring ends here, and measuring begins."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from sparkfeat.features.outputs import Target

RETRIEVAL = "retrieval"  # The task of a retriever's `Target`, whose classes are the items of its catalogue.


@dataclass(frozen=True)
class Scored:
    """Each field is [rows]. For multilabel, `label` and `score` are [rows, classes]."""

    label: np.ndarray  # 0 or 1, the number of a class, or a value in the label's own units.
    score: np.ndarray  # The probability of 1, that of the likeliest class, or the predicted value.
    weight: np.ndarray
    log_loss: np.ndarray | None = None
    likeliest: np.ndarray | None = None  # For multiclass.
    rank: np.ndarray | None = None  # How many classes come before the true one. For a retriever, as in `gains_at`.
    slice: np.ndarray | None = None  # The ids of `keys.py`, for these three.
    group: np.ndarray | None = None
    row: np.ndarray | None = None  # Only for a comparison.

    @classmethod
    def of(cls, target: Target, outputs: np.ndarray, label: np.ndarray, weight: np.ndarray) -> Self:
        """From a network's outputs: logits, or standardised values. The loss of a finite logit is finite."""
        outputs = outputs.astype(np.float64)
        if target.task == "regression":
            return cls(label, outputs * target.spread + target.centre, weight)
        if target.task == "multiclass":
            likeliest, rank = target.likeliest(outputs), _rank(target, outputs, label)
            rows = np.arange(len(label))
            outputs -= outputs.max(axis=1, keepdims=True)
            of_label, of_likeliest = outputs[rows, label], outputs[rows, likeliest]
            log_total = np.log(np.exp(outputs, out=outputs).sum(axis=1))
            return cls(label, np.exp(of_likeliest - log_total), weight, log_total - of_label, likeliest, rank)
        losses = np.logaddexp(0, np.where(label == 1, -outputs, outputs))
        with np.errstate(over="ignore"):
            probabilities = 1 / (1 + np.exp(-outputs))
        return cls(label.astype(np.float64), probabilities, weight, losses.mean(axis=1) if losses.ndim > 1 else losses)

    @classmethod
    def of_ranks(cls, ranks: np.ndarray) -> Self:
        """A retriever's rows. Each is a positive, and only its rank is known."""
        ones = np.ones(len(ranks))
        return cls(ones, ones, ones, rank=ranks.astype(np.int64))

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(**{name: values[rows] for name, values in vars(self).items() if values is not None})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        names = [field.name for field in fields(cls) if getattr(parts[0], field.name) is not None]
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})


def _rank(target: Target, logits: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Of tied classes the later comes first, as in scikit-learn. A label outside the vocabulary is never reached."""
    own = logits[np.arange(len(label)), label][:, None]
    known = logits[:, target.reserved :]
    is_later = np.arange(target.reserved, target.classes) > label[:, None]
    before = ((known > own) | ((known == own) & is_later)).sum(axis=1)
    return np.where(label < target.reserved, np.inf, before)
