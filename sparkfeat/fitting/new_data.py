"""A pass over new data with features that have been fitted, as an update and a comparison both make."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sparkfeat.columns.keys import require_matching_type
from sparkfeat.columns.types import element, family
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Feature, Fit, input_columns
from sparkfeat.fitting.engine import Engine
from sparkfeat.fitting.plan import Gathered, Plan
from sparkfeat.statistics.accumulator import Statistic
from sparkfeat.statistics.counts import CountKeys
from sparkfeat.statistics.new_keys import CountNewKeys

ChooseKeys = Callable[[CountNewKeys], Statistic]  # It changes which of the new keys are kept.


def gather_new_data(
    fits: Sequence[Fit],
    engine: Engine,
    reading: Mapping[str, Any],
    choose_keys: ChooseKeys,
    others: Callable[[Fit, Statistic], Statistic | None] | None = None,
    screens: bool = True,
) -> Gathered:
    """Counts keys against their vocabularies. `others` gives what to gather in place of any other statistic."""
    features = [fit.feature.compared(fit) for fit in fits]
    types = engine.column_types(input_columns(features))
    for feature in features:
        feature.check(*(types[name] for name in feature.columns))
    new_keys = {name: choose_keys(statistic) for name, statistic in _new_key_counts(fits, types).items()}

    def substitute(index: int, statistic: Statistic) -> Statistic | None:
        if isinstance(statistic, CountKeys):
            return new_keys[statistic.vocabulary]
        return others(fits[index], statistic) if others else None

    gathered = engine.gather(Plan(features, reading, substitute, screens, fits[0].composes))
    if not gathered.rows:
        raise SparkfeatError("The new data has no rows. Check its path and its filters.")
    return gathered


def lookup_types(features: Sequence[Feature], types: Mapping[str, str]) -> dict[str, str]:
    """For each vocabulary, the type in which its keys are looked up. Numbers meet more spellings than text does."""
    found: dict[str, str] = {}
    for feature in features:
        request = feature.request()
        if not isinstance(request, CountKeys):
            continue
        type_ = element(types[feature.columns[0]])
        if request.vocabulary not in found or family(type_) != "text":
            found[request.vocabulary] = type_
    return found


def _new_key_counts(fits: Sequence[Fit], types: Mapping[str, str]) -> dict[str, CountNewKeys]:
    """One statistic for each vocabulary, by its name."""
    type_of = lookup_types([fit.feature for fit in fits], types)
    statistics = {}
    for fit in fits:
        if counting := fit.counting:
            column, name = fit.feature.columns[0], counting.vocabulary
            require_matching_type(column, element(types[column]), element(fit.statistics.types[0]))
            statistics[name] = CountNewKeys(
                counting, fit.vocabulary, type_of[name], not fit.is_exact, counting.min_count, counting.max_size
            )
    return statistics
