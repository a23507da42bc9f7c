"""The chain of days: which days' models have passed the gate, and the folder that serves the latest of them.

The folder has `days.json`, which lists those days, and in `model/` a copy of the last one's model. The list is the
record. It is written first, and the copy follows it. A kill between the two leaves the earlier model served, whole,
until the next run of any day finishes the copy.
"""

import datetime
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial

import msgspec

from sparkfeat.errors import SparkfeatError
from sparkfeat.features.specs import to_spec
from sparkfeat.fitted import runs
from sparkfeat.storage.commit import Replacement, replace_files
from sparkfeat.storage.files import Content, Format, read_chunks, read_if_there, read_stored
from sparkfeat.storage.paths import Location, locate
from sparkfeat.workflow.config import Config
from sparkfeat.workflow.config_schema import NETWORK_OPTIONS
from sparkfeat.workflow.daily.journal import digest_of
from sparkfeat.workflow.tables import as_moment

FORMAT = Format("sparkfeat.days", 1)
DOCUMENT = "days.json"


@dataclass(frozen=True)
class Passed:
    """A day whose model has passed the gate. The field names are stored."""

    day: str
    run: str  # Its output.
    model: str  # That model's digest.
    against: str | None  # The digest of the model that it was compared with. The first day has none.
    network: str | None  # Its `train.network`.
    shape: str  # As `shape_of` gives it.

    @property
    def moment(self) -> datetime.datetime:
        return as_moment(self.day)


class Chain:
    """The chain as one day sees it. The configuration must have the key `daily`."""

    def __init__(self, config: Config) -> None:
        assert config.daily is not None
        self.folder = locate(config.daily.current)
        self._config = config
        self._day = config.daily.day
        self._moment = as_moment(self._day)

    def days(self) -> list[Passed]:
        """Oldest first."""
        return self._parse(read_if_there(self.folder / DOCUMENT))

    def earlier(self) -> Passed | None:
        """The day that this one starts from and is compared with."""
        return self._earlier_among(self.days())

    def is_served(self) -> bool:
        return any(last.moment == self._moment for last in self.days()[-1:])

    def run_of(self, passed: Passed) -> Location:
        """A folder that holds that day's very model."""
        for folder in (locate(passed.run), self.folder):
            if _model_in(folder) == passed.model:
                return folder
        raise SparkfeatError(
            f"The model of {passed.day} is no longer in {passed.run}, and {self._day} needs it. "
            "Restore that folder, or run that day again."
        )

    def starts_from(self, earlier: Passed | None) -> bool:
        """Whether this day goes on from the earlier one's features and weights."""
        assert self._config.daily is not None
        return self._config.daily.warm_start and earlier is not None and earlier.shape == shape_of(self._config)

    def require_own_folders(self) -> None:
        """Refuses a day that would overwrite another day's model, or one of the user's own."""
        days, output = self.days(), self._config.output
        if not days and _model_in(self.folder):
            raise SparkfeatError(
                f"{self.folder} holds a model that `sparkfeat run` did not put there, and it would be lost. "
                "Give daily.current a new folder."
            )
        for other in days:
            if other.moment != self._moment and locate(other.run).resolve() == output.resolve():
                raise SparkfeatError(
                    f"{output} is the output of {other.day}, whose model would be lost. "
                    "Give each day its own, as in `output: runs/${day}`."
                )

    def record(self, has_passed: bool, earlier: Passed | None) -> None:
        """Lists this day or takes it off the list, and serves the last model. `earlier` is its gate's other side."""
        write = Replacement(self.folder / DOCUMENT, FORMAT, lambda _: ())
        before = self._parse(write.before)
        if self._earlier_among(before) != earlier:
            raise SparkfeatError(
                f"Another day has passed the gate while {self._day} ran, so that is the model to compare with. "
                f"Run {self._day} again."
            )
        days = [other for other in before if other.moment != self._moment]
        if has_passed:
            config, against = self._config, earlier.model if earlier else None
            model = runs.model_digest(config.output)
            days.append(Passed(self._day, str(config.output), model, against, config.network, shape_of(config)))
            days.sort(key=lambda passed: passed.moment)
        if days != before:
            self.run_of(days[-1])  # A day whose model has gone must not become the last.
            with write:
                write.commit(FORMAT.dump({"days": list(map(asdict, days))}))
        self.serve()

    def serve(self) -> None:
        """Makes the copy that of the last listed day. It looks again, since a day may be listed meanwhile."""
        while (days := self.days()) and _model_in(self.folder) != days[-1].model:
            _copy_model(self.run_of(days[-1]), self.folder)

    def _earlier_among(self, days: list[Passed]) -> Passed | None:
        """The last day before this one. But a day that has passed keeps its own, though a backfill has come between."""
        before = [other for other in days if other.moment < self._moment]
        own = next((other for other in days if other.moment == self._moment), None)
        if own and own.against is None:
            return None
        kept = [other for other in before if own and other.model == own.against]
        return (kept or before)[-1] if before else None

    def _parse(self, content: bytes | None) -> list[Passed]:
        if content is None:
            return []
        return msgspec.convert(FORMAT.parse(content, self.folder / DOCUMENT)["days"], list[Passed])


def with_earlier_day(config: Config) -> Config:
    """For a single command: the configuration with the warm start that `sparkfeat run` would give it."""
    if config.daily is None:
        return config
    chain = Chain(config)
    chain.require_own_folders()
    earlier = chain.earlier()
    return replace(config, warm_start=chain.run_of(earlier)) if earlier and chain.starts_from(earlier) else config


def shape_of(config: Config) -> str:
    """A digest of what must stay the same for a model to go on from another."""
    options = {name: value for name, value in config.train_options.items() if name in NETWORK_OPTIONS}
    towers = config.retrieval and [config.retrieval.query, config.retrieval.item]
    derivation = config.data["train"].derivation or {}
    joins = [derivation.get("events"), derivation.get("stages") or None]
    return digest_of([list(map(to_spec, config.features)), joins, config.network, options, towers])


def _model_in(folder: Location) -> str | None:
    document = read_if_there(folder / runs.DOCUMENT)
    return runs.digest_of(document) if document else None


@dataclass(frozen=True)
class _Copy:
    source: Location

    def chunks(self) -> Iterator[bytes]:
        return read_chunks(self.source)


def _copy_model(run: Location, folder: Location) -> None:
    """With the record of its rows, for a warm start from the copy. That names its model, so it may come first."""
    from sparkfeat.workflow.training import known_rows

    if (run / known_rows.KNOWN_ROWS).is_file():
        _copy_state(run / known_rows.KNOWN_ROWS, folder / known_rows.KNOWN_ROWS, known_rows.FORMAT)
    _copy_state(run / runs.DOCUMENT, folder / runs.DOCUMENT, runs.FORMAT)


def _copy_state(source: Location, target: Location, format_: Format) -> None:
    """Copies a document and the files that it lists. A reader gets the old ones or the new."""
    from sparkfeat.torch.state import files_of

    document = read_stored(source, runs.WRITERS)
    names = files_of(source.parent, format_.parse(document, source))
    files: dict[str, Content] = {name: _Copy(source.parent / name) for name in names}
    replace_files(target, format_, partial(files_of, target.parent), files | {target.name: document})
