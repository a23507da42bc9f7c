"""A pass over new data with features that have been fitted, as an update and a comparison both make."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sparkfeat.columns.keys import require_matching_type
from sparkfeat.columns.types import element, family
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Fit, input_columns
from sparkfeat.fitting.engine import Engine
from sparkfeat.fitting.plan import Gathered, Plan
from sparkfeat.statistics.accumulator import Statistic
from sparkfeat.statistics.counts import CountKeys
from sparkfeat.statistics.new_keys import CountNewKeys
from sparkfeat.statistics.numbers import SummariseNumbers

ChooseKeys = Callable[[CountNewKeys], CountNewKeys]  # It changes which of the new keys are kept.


def gather_new_data(
    fits: Sequence[Fit],
    engine: Engine,
    reading: Mapping[str, Any],
    choose_keys: ChooseKeys,
    numbers: Callable[[Fit], Statistic] | None = None,
    screens: bool = True,
) -> Gathered:
    """Counts keys against their vocabularies. `numbers` gives what to gather in place of a summary of numbers."""
    features = [fit.feature for fit in fits]
    types = engine.column_types(input_columns(features))
    for feature in features:
        feature.check(*(types[name] for name in feature.columns))
    new_keys = {request: choose_keys(statistic) for request, statistic in _new_key_counts(fits, types).items()}

    def substitute(index: int, statistic: Statistic) -> Statistic | None:
        if isinstance(statistic, CountKeys):
            return new_keys[statistic]
        if isinstance(statistic, SummariseNumbers) and numbers:
            return numbers(fits[index])
        return None

    gathered = engine.gather(Plan(features, reading, substitute, screens))
    if not gathered.rows:
        raise SparkfeatError("The new data has no rows. Check its path and its filters.")
    return gathered


def _new_key_counts(fits: Sequence[Fit], types: Mapping[str, str]) -> dict[CountKeys, CountNewKeys]:
    """One statistic for each vocabulary."""
    statistics: dict[CountKeys, CountNewKeys] = {}
    for fit in fits:
        request = fit.feature.request()
        if not isinstance(request, CountKeys):
            continue
        column = fit.feature.columns[0]
        type_ = element(types[column])
        require_matching_type(column, type_, element(fit.statistics.types[0]))
        # Of the columns that share a vocabulary, one of numbers meets the most spellings.
        if request not in statistics or family(type_) != "text":
            statistics[request] = CountNewKeys(
                request, fit.vocabulary, type_, not fit.is_exact, request.min_count, request.max_size
            )
    return statistics
