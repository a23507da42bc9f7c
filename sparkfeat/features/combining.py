"""The rules for features that are fitted together, and the vocabularies that they share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sparkfeat.errors import SparkfeatError, listed, suggest
from sparkfeat.features.base import Feature
from sparkfeat.statistics.counts import CountKeys


def check_features(features: Sequence[Feature]) -> None:
    """Refuses features that cannot be fitted together."""
    if not isinstance(features, list | tuple) or not features:
        raise SparkfeatError(f"features must be a list of at least one feature, but is {features!r}.")
    names: set[str] = set()
    for feature in features:
        if not isinstance(feature, Feature):
            raise SparkfeatError(f"{feature!r} is not a feature. Declare it, as in Categorical('origin').")
        if feature.name in names:
            raise SparkfeatError(f"Two features are called {feature.name!r}. Give one a name=.")
        names.add(feature.name)
    weights = [feature.name for feature in features if not feature.is_input and not feature.is_label]
    if len(weights) > 1:
        raise SparkfeatError(f"There can be one Weight, but there are {listed(weights)}. Use keep= for the others.")
    for feature in features:
        feature.check_beside(features)
    settle_vocabularies(features)


def refuse_labels_as_inputs(features: Sequence[Feature]) -> None:
    """Only a new fit calls it, so that stored declarations still open."""
    labels = {feature.columns[0] for feature in features if feature.is_label}
    for feature in features:
        read = labels.intersection(feature.columns)
        if feature.is_input and read:
            raise SparkfeatError(
                f"Feature {feature.name!r} reads the label {min(read)!r}, so each row's inputs would hold its own "
                "label. Leave it out. For the label's mean among other rows, give it as the target of a TargetEncoded."
            )


def settle_vocabularies(features: Sequence[Feature]) -> dict[str, CountKeys]:
    """The options of each vocabulary, by its name. It refuses features that disagree about them."""
    given = given_vocabularies(features)
    requests = [(feature, request) for feature in features if isinstance(request := feature.request(), CountKeys)]
    owners: dict[str, Feature] = {}
    settled: dict[str, CountKeys] = {}
    for feature, request in requests:
        if request.follows:
            continue
        name = request.vocabulary
        options = replace(request, is_given=name in given)
        owner = owners.setdefault(name, feature)
        if settled.setdefault(name, options) != options:
            raise SparkfeatError(
                f"Features that share the vocabulary {name!r} must have the same "
                f"min_count, max_size and oov_buckets, but {owner} and {feature} differ."
            )

    with_ids = [name for name, options in settled.items() if options.oov_buckets]
    for feature, request in requests:
        if request.follows and request.vocabulary not in with_ids:
            raise SparkfeatError(
                f"Label {feature.name!r} takes its ids from the vocabulary {request.vocabulary!r}, but no Categorical "
                f"or Text has that vocabulary. {suggest(request.vocabulary, with_ids)}"
            )
    return settled


def given_vocabularies(features: Sequence[Feature]) -> dict[str, Sequence[Any]]:
    """The values of each vocabulary that a feature lists."""
    given: dict[str, Sequence[Any]] = {}
    for feature in features:
        request, values = feature.request(), feature.given_values
        if values is None or not isinstance(request, CountKeys):
            continue
        if given.setdefault(request.vocabulary, values) != values:
            raise SparkfeatError(
                f"Feature {feature.name!r} lists other values for the vocabulary {request.vocabulary!r} than an "
                "earlier feature does. List them once: the features that share it follow."
            )
    return given
