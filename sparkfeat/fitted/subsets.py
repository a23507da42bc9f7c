"""Choosing some of the features by name, and the fingerprint of any choice."""

import hashlib
import json
from collections.abc import Iterable, Sequence

from sparkfeat.errors import SparkfeatError, suggest
from sparkfeat.features.base import Fit
from sparkfeat.features.specs import to_spec


def chosen_names(names: str | Iterable[str], declared: Sequence[str]) -> list[str]:
    """The names in the order of `declared`. A text is one name."""
    wanted = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not wanted:
        raise SparkfeatError(f"No feature is named. {suggest('', declared)}")
    for name in wanted:
        if not isinstance(name, str) or name not in declared:
            raise SparkfeatError(f"No feature is called {name!r}. {suggest(name, declared)}")
    return [name for name in declared if name in wanted]


def identity(fit: Fit) -> str:
    """All that decides how one feature encodes, as JSON."""
    digest = None if fit.statistics.vocabulary is None else fit.vocabulary.digest
    return json.dumps([to_spec(fit.feature, encoding_only=True), fit.parameters, digest], sort_keys=True)


def fingerprint_of(identities: Iterable[str]) -> str:
    """The SHA-256 of the JSON list of these."""
    return hashlib.sha256(f"[{', '.join(identities)}]".encode()).hexdigest()
