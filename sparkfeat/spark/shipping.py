"""Carries fitted features to the executors."""

from dataclasses import replace

from sparkfeat.fitted import FittedFeatures

_KEPT = 2  # Enough for a pipeline's two stages, while a grid search's other fits can go.
_arrived: dict[tuple[str, ...], FittedFeatures] = {}


class Shipment:
    """Fitted features for a task's closure. A Python worker reuses their look-up tables from task to task."""

    def __init__(self, fitted: FittedFeatures) -> None:
        self._key = (fitted.fingerprint, *fitted.source_types.values())
        light = [replace(fit, statistics=replace(fit.statistics, counts=None)) for fit in fitted.fits]
        self._fitted = FittedFeatures(light, fitted.lineage)

    def open(self) -> FittedFeatures:
        self._fitted = _arrived[self._key] = _arrived.pop(self._key, self._fitted)
        for key in list(_arrived)[:-_KEPT]:
            del _arrived[key]
        return self._fitted
