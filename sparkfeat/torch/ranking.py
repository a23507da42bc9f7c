"""The rows and the result of `Predictor.rank`. They stay in Arrow until the best are chosen."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from sparkfeat.columns.arrays import column_names, is_pandas, is_polars, is_table, read_columns, readable_names
from sparkfeat.errors import SparkfeatError, listed, suggest
from sparkfeat.events.tables import for_pandas
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.torch.outputs import NO_LABEL

if TYPE_CHECKING:
    import pandas as pd

PREDICTION = "prediction"

Columns = dict[str, pa.Array]


def ranked_label(fitted: FittedFeatures, label: str | None) -> str:
    """The name of the label to rank by."""
    targets = fitted.layout.targets
    if label is None and not targets:
        return NO_LABEL
    if label is None and len(targets) > 1:
        raise SparkfeatError(f"The model has the labels {listed(targets)}. Give the one to rank by as label=.")
    name = next(iter(targets)) if label is None else label
    if not isinstance(name, str) or name not in targets:
        raise SparkfeatError(f"No label is called {name!r:.80}. {suggest(name, targets)}")
    if targets[name].per_step or targets[name].task not in ("binary", "regression"):
        kind = "a sequence" if targets[name].per_step else targets[name].task
        raise SparkfeatError(
            f"rank needs one number a candidate, from a binary or regression label, but {name!r} is {kind}. "
            "Sort the candidates by a column of probabilities instead."
        )
    return name


class Candidates:
    """One request and its candidates, which together make the rows to predict."""

    def __init__(self, request: Any, candidates: Any, inputs: FittedFeatures) -> None:
        if not isinstance(request, Mapping):
            raise SparkfeatError(f"request must be one dict of values, but is a {type(request).__name__}.")
        if not is_table(candidates):
            raise SparkfeatError(
                "candidates must be a DataFrame of pandas or polars, an Arrow table, a dict of lists or a list of "
                f"dicts, but is a {type(candidates).__name__}. For a list of ids, give {{'item': ids}}."
            )
        self._given = candidates.collect() if is_polars(candidates, "LazyFrame") else candidates
        self._request = inputs._with_own_names([request])
        self._table = inputs._with_own_names(self._given)
        of_request, of_candidates = column_names(self._request), column_names(self._table)
        for name in of_request:
            if name in of_candidates:
                raise SparkfeatError(f"Column {name!r} is in both the request and the candidates. Drop it from one.")
        if PREDICTION in column_names(self._given):
            raise SparkfeatError(f"The candidates have a column {PREDICTION!r} already. Rename or drop it.")
        self.names = [*of_request, *of_candidates]
        self.has_columns = bool(of_candidates)

    def rows(self, names: Sequence[str], read: Callable[[Any, Sequence[str]], Columns]) -> tuple[Columns, list[str]]:
        """These columns with a row for each candidate, and the names of those that come from the request."""
        of_request, of_candidates = readable_names(self._request, names), readable_names(self._table, names)
        present = [*of_request, *of_candidates]
        for name in names:
            if name not in present and "." not in name:
                raise SparkfeatError(
                    f"Column {name!r} is not in the request or the candidates. {suggest(name, present)}"
                )
        own = [name for name in names if name in of_candidates]
        if not own:
            raise SparkfeatError(
                f"The model reads none of the candidates' columns, {listed(of_candidates)}, so they would all get one "
                f"prediction. It reads {listed(names)}."
            )
        shared = [name for name in names if name not in own]
        columns = read(self._table, own)
        zeros = pa.array(np.zeros(len(columns[own[0]]), np.int32))
        return columns | {name: values.take(zeros) for name, values in read(self._request, shared).items()}, shared

    def best(self, predictions: np.ndarray, k: int | None) -> "pd.DataFrame":
        """As `sort_values` would give them, with their index."""
        import pandas as pd  # Serving without `rank` can do without it.

        order = np.argsort(-predictions, kind="stable")[:k]
        if is_pandas(self._given, "DataFrame"):
            return self._given.take(order).assign(**{PREDICTION: predictions[order]})
        columns = read_columns(self._given, column_names(self._given))
        taken = {name: for_pandas(values.take(order)) for name, values in columns.items()}
        frame = pd.DataFrame({**taken, PREDICTION: predictions[order]}, copy=False)
        frame.index = order
        return frame
