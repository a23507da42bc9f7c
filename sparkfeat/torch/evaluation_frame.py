"""The result of `Predictor.evaluate`, as pandas."""

import pandas as pd

from sparkfeat.metrics.report import Evaluation, Points, table_html


def as_frame(evaluation: Evaluation) -> pd.DataFrame:
    by = evaluation.by
    if len(by) > 1:
        index = pd.MultiIndex.from_tuples(evaluation.names, names=by)
    else:
        index = pd.Index(evaluation.names, dtype=object, name=by[0] if by else None)
    frame = _EvaluationFrame(evaluation.columns, index=index)
    frame._calibration = evaluation.calibration
    return frame


class _EvaluationFrame(pd.DataFrame):
    """A DataFrame that a notebook shows with calibration plots. What is derived from it is a plain DataFrame."""

    _metadata = ["_calibration"]  # noqa: RUF012  A pickle keeps it.
    _calibration: dict[str, Points]

    def _repr_html_(self) -> str:
        rows = list(self.itertuples(index=False, name=None))
        title = ", ".join(str(name) for name in self.index.names if name is not None)
        return table_html(title, list(self.index), list(self.columns), rows, self._calibration)
