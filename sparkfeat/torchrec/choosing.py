"""Which of a fit's ids go to TorchRec."""

from collections.abc import Iterable

from sparkfeat.batch.outputs import Ids
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitted.subsets import chosen_names

Names = str | Iterable[str] | None


def chosen_ids(fitted: FittedFeatures, names: Names) -> list[Ids]:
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
