"""The predictor that `train` returns. It knows how its training went, and shows that in a notebook."""

from typing import Any

import pyarrow as pa
from torch import nn

from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.markup import render
from sparkfeat.torch import Predictor
from sparkfeat.workflow.training.curves import learning_curves
from sparkfeat.workflow.training.results import show_scores


class TrainedPredictor(Predictor):
    def __init__(self, network: nn.Module, fitted: FittedFeatures, metrics: dict[str, Any]) -> None:
        super().__init__(network, fitted)
        self.metrics = metrics

    @classmethod
    def load(cls, *args: Any, **options: Any) -> Any:
        return Predictor.load(*args, **options)

    def __repr__(self) -> str:
        return f"<Predictor of epoch {self.metrics['best_epoch']}: {show_scores(self.metrics)}>"

    def _repr_html_(self) -> str:
        history, best_epoch = self.metrics["history"], self.metrics["best_epoch"]
        return render(
            "training.html",
            best_epoch=best_epoch,
            epochs=len(history),
            scores={name.replace("_", " "): value for name, value in self.metrics.items() if isinstance(value, float)},
            plots=learning_curves(history, best_epoch),
        )

    def _sample(self, data: Any, most: int, seed: int) -> list[pa.RecordBatch]:
        """It takes a Spark DataFrame too, as `train` does."""
        if not hasattr(data, "mapInArrow"):
            return super()._sample(data, most, seed)
        from sparkfeat.spark.execution.collecting import collect_batches, sampled
        from sparkfeat.spark.schema import column_types, readable_names

        columns = self._labelled_columns(readable_names(data))
        self.fitted.check(column_types(data, columns))
        return collect_batches(sampled(data, data.count(), most, seed), columns)
