"""Runs the check of `features.fold_check` on each labelled batch, and says what is wrong."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from sparkfeat.columns.groups import read_groups
from sparkfeat.columns.types import family, type_name
from sparkfeat.errors import SparkfeatError, listed
from sparkfeat.features.base import Fit
from sparkfeat.features.fold_check import FoldCheck
from sparkfeat.features.target_encoded import SAMPLE_NAMES, TargetEncoded


class LeakGuard:
    """Refuses the rows of a fit when they come back with their targets, in other folds than they had."""

    def __init__(self, fit: Fit, feature: TargetEncoded, reading: str, is_label: bool) -> None:
        self.target = feature.target
        self._feature = feature
        self._fitted_types = fit.statistics.types[: len(feature.key_columns)]
        self._reading = reading
        self._is_label = is_label
        self._constants = fit.parameters.get("constants", {})
        entries, counts = (fit.statistics.cells or {})[SAMPLE_NAMES[reading]]
        # With no fold_by, a later period's rows differ from changed ones only in some of their targets.
        leeway = 0.025 if feature.fold_by is None else 0.1
        self._check = FoldCheck(entries, counts, bool(feature.other_inputs), leeway)

    @classmethod
    def of(cls, fits: Sequence[Fit]) -> list["LeakGuard"]:
        """Features stored before format 6 have no sample to check by. Groups that all have one mean hide nothing."""
        labels = {fit.feature.columns[0] for fit in fits if fit.feature.is_label}
        guards = []
        for fit in fits:
            if fit.table is None or (fit.table[:, -1] == fit.table[-1, -1]).all():
                continue
            for reading, name in SAMPLE_NAMES.items():
                if isinstance(fit.feature, TargetEncoded) and name in (fit.statistics.cells or {}):
                    guards.append(cls(fit, fit.feature, reading, fit.feature.target in labels))
        return guards

    def require_no_leak(self, columns: Mapping[str, pa.Array]) -> None:
        feature, target = self._feature, columns.get(self.target)
        readable = ("number", "bool") if self._reading == "number" else ("number", "bool", "text", "time")
        if target is None or family(type_name(target.type)) not in readable:
            return
        if not columns.keys() >= dict(feature.other_inputs).keys():  # It was selected without them.
            return
        folds = feature.folds_of(columns, self._constants)
        has_null_folds = (folds == feature.folds).any()
        if has_null_folds and not self._is_label:  # The batch has no target to train on, so the rows are being served.
            return
        groups = read_groups([columns[name] for name in feature.key_columns], feature.key_columns, self._fitted_types)
        if self._check.finds_a_leak(feature.sample_entries(groups, columns, self._reading, folds)):
            raise self._refusal(has_null_folds)

    def _refusal(self, has_null_folds: bool) -> SparkfeatError:
        feature = self._feature
        way_out = "Give them the values that they had in the fit, or leave fold_by out and fit again."
        if feature.fold_by is None:
            cause = f"some of {listed(feature.columns)} have changed since, which give a row its fold"
            way_out = "Fit on the rows as they are now."
        elif has_null_folds:
            cause = f"{feature.fold_by!r} is null, which is for serving"
        else:
            cause = f"{feature.fold_by!r} has other values, as after reset_index or uuid()"
        return SparkfeatError(
            f"These are rows that {feature.name!r} was fitted on, but {cause}. So each would see its own "
            f"{self.target!r}. {way_out}"
        )
