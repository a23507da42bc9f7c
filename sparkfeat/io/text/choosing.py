"""Chooses the format of each column of numbers or times, from its values, the other columns and the fit."""

import itertools
from collections.abc import Mapping, Sequence

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.text.evidence import Evidence, Key
from sparkfeat.io.text.readings import Format
from sparkfeat.io.text.stored import StoredReading

_POINT = Format("decimal", ".")


def differs_key(column: str, first: Format, second: Format) -> Key:
    """Under it are counted the values that both formats read, and with different results."""
    return ("differs", column, *sorted([str(first), str(second)]))


class FormatChooser:
    """`candidates` are the formats that the options leave open for each column. `sep` is None for JSON."""

    def __init__(
        self, candidates: Mapping[str, Sequence[Format]], evidence: Evidence, sep: str | None, fit: StoredReading | None
    ) -> None:
        self._evidence, self._sep, self._fit = evidence, sep, fit
        self._best = {column: self._reading_most(column, formats) for column, formats in candidates.items()}
        self._fitted: dict[str, Format] = {}
        for column, formats in candidates.items():
            if fit and (fitted := fit.format_of(column)) and fitted in formats:
                self._fitted[column] = fitted
        # For each format, a column whose values show it. One that is as it was in the fit tells nothing new.
        self._shown: dict[Format, str] = {}
        for column, best in self._best.items():
            if len(best) == 1 and best[0] != self._fitted.get(column):
                self._shown.setdefault(best[0], column)

    def choose(self, column: str) -> Format:
        best = self._best[column]
        if fitted := self._fitted.get(column):
            self._refuse_change_since_fit(column, fitted)
            if fitted in best:
                return fitted
        example = self._ambiguous_value(column)
        if example is None:
            return best[0]
        shown = [format_ for format_ in best if format_ in self._shown]
        if self._fit is None and len(shown) == 1:
            return shown[0]
        file, text = example
        # Where commas part the cells, and in JSON, a point is a decimal point.
        is_fraction = _POINT in best and "," not in text and self._sep in (",", None)
        if is_fraction and (self._fit is None or shown in ([], [_POINT])):
            return _POINT
        witness = "no other value" if self._fit is None else "neither the fit nor another value of the column"
        raise SparkfeatError(
            f"{file}: column {column!r} holds {text!r}, which can be read in two ways, and {witness} shows which. "
            f"Set {' or '.join(map(str, best))}."
        )

    def is_settled(self, column: str) -> bool:
        """Whether the choice matters. It does not for whole numbers or ISO dates, which every format reads alike."""
        best = self._best[column]
        return len(best) == 1 or self._fitted.get(column) in best or self._ambiguous_value(column) is not None

    def _reading_most(self, column: str, formats: Sequence[Format]) -> list[Format]:
        unread = {format_: self._evidence.counts["unread", column, str(format_)] for format_ in formats}
        return [format_ for format_, count in unread.items() if count == min(unread.values())]

    def _ambiguous_value(self, column: str) -> tuple[str, str] | None:
        """A file and a text on which the best formats disagree."""
        keys = (differs_key(column, *pair) for pair in itertools.combinations(self._best[column], 2))
        return next(filter(None, map(self._evidence.examples.get, keys)), None)

    def _refuse_change_since_fit(self, column: str, fitted: Format) -> None:
        best = self._best[column]
        for other in best:
            example = self._evidence.examples.get(differs_key(column, fitted, other))
            if example is None:
                continue
            file, text = example
            if fitted not in best:
                sign = "its other values show"
            elif other in self._shown:
                sign = f"column {self._shown[other]!r} shows"
            elif other == _POINT and "," not in text and self._is_json_after_csv():
                sign = "JSON writes numbers with"
            else:
                continue
            raise SparkfeatError(
                f"{file}: column {column!r} holds {text!r}, which can be read in two ways. The fit read the column "
                f"with {fitted}, but {sign} {other}. Set the one that is right for this file."
            )

    def _is_json_after_csv(self) -> bool:
        return self._sep is None and self._fit is not None and self._fit.format != "json"
