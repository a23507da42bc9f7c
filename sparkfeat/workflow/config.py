"""Loads a job's configuration. Every error gives the file, the line and the key.

`config_file.py` checks each value on its own. Here the tables and the features are built, and the keys are checked
against each other. `config_time.py` does that for the keys about time.
"""

import itertools
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec

from sparkfeat.errors import SparkfeatError, suggest
from sparkfeat.events.features import EventFeatures
from sparkfeat.features import Cross, TargetEncoded, Weight
from sparkfeat.features.base import Feature
from sparkfeat.features.specs import check_features, from_spec
from sparkfeat.fitted.embeddings import default_width
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.runs import model_features
from sparkfeat.fitted.storage import chosen_names
from sparkfeat.loader.dataset import MANIFEST
from sparkfeat.metrics.keys import key_columns
from sparkfeat.sources.open import READING_OPTIONS
from sparkfeat.statistics.keys import CountKeys
from sparkfeat.storage.delta_versions import Snapshot
from sparkfeat.storage.listing import would_read
from sparkfeat.storage.paths import Location, PathLike, local_path, locate
from sparkfeat.workflow.config_file import Place, convert, read_yaml
from sparkfeat.workflow.config_schema import (
    NETWORK_OPTIONS,
    ConfigFile,
    Daily,
    Drifting,
    Evaluating,
    Retrieval,
    Text,
    Tracking,
    Training,
    Vectors,
    given_options,
    refuse_label_options,
    refuse_retrieval_options,
)
from sparkfeat.workflow.config_time import EVENT_TABLE_KEYS, derived_tables
from sparkfeat.workflow.tables import Table, as_moment, comparable

_SPLITS = ("train", "validation", "test")
_MAX_TABLE_BYTES = 128 << 30
_DRAWING = "uuid|rand|randn|random|monotonically_increasing_id"  # Spark's functions that differ from run to run.


@dataclass(frozen=True)
class Config:
    """A checked configuration, with its features built and its paths located."""

    path: Path
    data: dict[str, Table]  # By split.
    event_tables: dict[str, Table]  # By name. An earlier run may read one that no entry does any more.
    features: list[Feature]
    output: Location
    train_options: dict[str, Any]  # Those that the file sets.
    spark: dict[str, str]
    new_data: Table | None  # Rows to score and to compare.
    input: dict[str, Any]  # The options that all tables share.
    warm_start: Location | None  # The output of an earlier run.
    engine: str  # "spark" or "local".
    update_only: list[str] | None  # The features whose vocabularies a warm start changes, or None for all.
    vectors: list[Vectors]
    shuffle: bool  # Whether the training rows are prepared in a random order.
    mlflow: Tracking | None
    evaluate: Evaluating
    storage_dir: Location | None  # Where the fit writes mapped vocabularies.
    retrieval: Retrieval | None = None  # With it, the jobs train and use a retriever.
    catalogue: Table | None = None  # The items that it recommends.
    network: str | None = None  # As `module:name`, if it is the user's own.
    values: dict[str, str] = field(default_factory=dict)  # Those of `--set`.
    keep_for: int = 0  # As in `refit`.
    against: Location | None = None  # The run that `evaluate` compares with.
    drift: Drifting | None = None
    daily: Daily | None = None

    @property
    def arguments(self) -> str:
        """What gives this configuration to a command."""
        settings = (f" --set {shlex.quote(f'{name}={value}')}" for name, value in self.values.items())
        return f"{self.path}{''.join(settings)}"

    @property
    def tables(self) -> dict[str, Table]:
        """Those that training reads, and that `prepare` encodes: the splits and the catalogue."""
        return self.data | ({"catalogue": self.catalogue} if self.catalogue else {})

    @property
    def train(self) -> Training:
        """Every training option. Those whose default depends on the data have a fixed one here."""
        return Training(**self.train_options)

    @property
    def events(self) -> EventFeatures | None:
        join = self.data["train"].join
        return join.events if join else None

    @property
    def features_folder(self) -> Location:
        return self.output / "features"

    def prepared(self, split: str) -> Location:
        return self.output / "prepared" / split

    def is_prepared(self, split: str) -> bool:
        return (self.prepared(split) / MANIFEST).is_file()

    def shuffles(self, split: str) -> bool:
        return self.shuffle and split == "train"

    def encoding(self, split: str, fitted: FittedFeatures) -> FittedFeatures:
        """The features that encode one of the `tables`."""
        return fitted.select(self.retrieval.item) if self.retrieval and split == "catalogue" else fitted

    def of_requests(self, fitted: FittedFeatures) -> FittedFeatures:
        """The features that new rows have. A retriever's have no item."""
        return fitted.select(self.retrieval.query) if self.retrieval else fitted

    def without_registering(self) -> "Config":
        """For training a model that has yet to pass the gate."""
        return replace(self, mlflow=self.mlflow and msgspec.structs.replace(self.mlflow, registered_model_name=None))

    def kept(self, split: str) -> list[str]:
        """The columns that training needs as they are. Training rows need groups only if some are held out."""
        if self.retrieval:
            return [column for one in self.features if one.name == self.retrieval.item[0] for column in one.columns]
        return [] if split == "train" and "validation" in self.data else key_columns("group", self.train.group)

    def with_absolute_paths(self) -> "Config":
        """A copy that a process in another working folder can use."""
        vectors = [msgspec.structs.replace(source, path=str(locate(source.path))) for source in self.vectors]
        cache = {"cache_dir": str(locate(self.train.cache_dir))} if self.train.cache_dir else {}
        return replace(
            self._with_tables(Table.with_absolute_paths), vectors=vectors, train_options=self.train_options | cache
        )

    def pinned(self) -> "Config":
        """A copy whose `tables` read one version of each Delta table."""
        latest: dict[Location, Snapshot] = {}
        return self._with_tables(lambda table: table.pinned(latest))

    def _with_tables(self, change: Callable[[Table], Table]) -> "Config":
        data = {split: change(table) for split, table in self.data.items()}
        return replace(self, data=data, catalogue=self.catalogue and change(self.catalogue))

    def earlier_fitted(self) -> FittedFeatures | None:
        """The fitted features of the run that `warm_start` names, or None if it names none."""
        if self.warm_start is None:
            return None
        fitted = model_features(self.warm_start)
        for before, now in itertools.zip_longest(fitted.features, self.features):
            if before != now:
                raise SparkfeatError(
                    f"A warm start keeps the features, but {self.warm_start} has {before or 'no more'} where "
                    f"{self.path} has {now or 'no more'}. List the same features, or take warm_start out."
                )
        return fitted

    def load_fitted(self) -> FittedFeatures:
        """Loads the features that `sparkfeat fit` saved for this configuration."""
        if not self.features_folder.exists():
            raise SparkfeatError(f"There are no features in {self.output}. Run `sparkfeat fit {self.arguments}` first.")
        fitted = FittedFeatures.load(self.features_folder)
        if fitted.features != self.features:
            raise SparkfeatError(
                f"{self.features_folder} was fitted with other features than the configuration now lists. "
                f"Run `sparkfeat fit {self.arguments}` again."
            )
        if comparable(fitted._lineage.derivation) != comparable(self.data["train"].derivation):
            others = "events" if self.events or "events" in (fitted._lineage.derivation or {}) else "stages"
            raise SparkfeatError(
                f"{self.features_folder} was fitted with other {others} or another split than the configuration now "
                f"has, so it may have seen validation or test rows. Run `sparkfeat fit {self.arguments}` again."
            )
        return fitted


def load_config(path: PathLike, values: Mapping[str, str] | None = None) -> Config:
    """`values` are those of `--set`, by name."""
    file = local_path(path)
    document, top = read_yaml(file, values)
    written: ConfigFile = convert(document, ConfigFile, top)

    sources = {
        name: _table(source, written.input, top / "data" / name)
        for name, source in msgspec.structs.asdict(written.data).items()
        if source is not None
    }
    event_tables = {
        name: _event_table(source, top / "events" / "tables" / name)
        for name, source in (written.events.tables if written.events else {}).items()
    }
    features = _features(written.features, top / "features")
    tables = derived_tables(sources, event_tables, written, features, top)
    train_options = {key: value for key, value in (document.get("train") or {}).items() if key != "network"}
    catalogue = None
    if written.retrieval and written.retrieval.catalogue:
        catalogue = _table(written.retrieval.catalogue, written.input, top / "retrieval" / "catalogue")
    config = Config(
        path=file,
        data={split: tables[split] for split in _SPLITS if split in tables},
        event_tables=event_tables,
        features=features,
        output=_locate(written.output, top / "output"),
        train_options=given_options(train_options, top / "train"),
        spark=_spark_settings(written.spark, top / "spark"),
        new_data=tables.get("new"),
        input=_without_source(written.input),
        warm_start=_locate(written.warm_start, top / "warm_start") if written.warm_start else None,
        engine=written.engine,
        update_only=written.update_only,
        vectors=written.vectors,
        shuffle=written.shuffle,
        mlflow=written.mlflow,
        evaluate=written.evaluate,
        storage_dir=_locate(written.storage_dir, top / "storage_dir") if written.storage_dir else None,
        retrieval=written.retrieval,
        catalogue=catalogue,
        network=written.train.network,
        values=dict(values or {}),
        keep_for=written.keep_for or 0,
        against=_locate(against, top / "evaluate" / "against") if (against := written.evaluate.against) else None,
        drift=written.drift,
        daily=written.daily,
    )

    _check_retrieval(config, top)
    if config.network:
        _refuse_default_network_options(config, top)
    _check_earlier_runs(config, written, top)
    if config.daily:
        _check_daily(config, config.daily, [*sources.values(), *event_tables.values()], top)
    if config.drift:
        with (top / "drift" / "ignore").blamed(prefix="drift.ignore: "):
            _require_features(config.drift.ignore or [], config)
    if config.mlflow and config.mlflow.registered_model_name and not config.mlflow.log_model:
        raise (top / "mlflow" / "log_model").error("A model must be logged to be registered. Take log_model out.")
    with (top / "output").blamed():
        _require_output_apart(config.output, sources, "data")
        _require_output_apart(config.output, event_tables, "events.tables")
        _require_output_apart(config.output, {"catalogue": catalogue} if catalogue else {}, "retrieval")
    for index, feature in enumerate(config.features):
        with (top / "features" / index).blamed():
            _require_room_for_hashing(feature, config.train.dim)
            _require_stored_folds(feature, config.data["train"])
    return config


def _require_features(names: list[str], config: Config) -> None:
    known = [feature.name for feature in config.features]
    for name in names:
        if name not in known:
            raise SparkfeatError(f"There is no feature {name!r}. {suggest(name, known)}")


def _check_earlier_runs(config: Config, written: ConfigFile, top: Place) -> None:
    for run, place in [(config.warm_start, top / "warm_start"), (config.against, top / "evaluate" / "against")]:
        if run and run.resolve() == config.output.resolve():
            raise place.error(f"{place} is the output too, so the earlier run would be lost. Choose a new output.")
        if run and config.daily:
            raise place.error(f"daily chooses the earlier run, so {place} cannot. Take one of them out.")
    is_warm = config.warm_start or (config.daily and config.daily.warm_start)
    for key in ("update_only", "keep_for"):
        if getattr(written, key) is not None and not is_warm:
            raise (top / key).error(f"{key} is for the refit of a warm start, but there is no warm_start. Add one.")
    if config.update_only is not None:
        with (top / "update_only").blamed(prefix="update_only: "):
            chosen_names(config.update_only, [feature.name for feature in config.features])


def _check_daily(config: Config, daily: Daily, tables: list[Table], top: Place) -> None:
    place = top / "daily"
    try:
        as_moment(daily.day)
    except ValueError:
        raise (place / "day").error(
            f"daily.day must be a date or a time, such as 2026-01-31, but is {daily.day!r}."
        ) from None
    current = _locate(daily.current, place / "current")
    is_read = any(table.is_path and would_read(table.path, current / "days.json") for table in tables)
    if is_read or config.output.resolve() in (current.resolve(), *current.resolve().parents):
        raise (place / "current").error(
            f"daily.current ({current}) must be outside the day's output and the data. Give it a folder of its own."
        )
    if not config.data.keys() & {"validation", "test"}:
        raise place.error("daily compares the days' models on held-out rows, but there are none. Add a test split.")


def _check_retrieval(config: Config, top: Place) -> None:
    """Refuses the keys that are only for a retriever, or only for a label."""
    for option in config.train_options:
        with (top / "train" / option).blamed(prefix="train."):
            (refuse_label_options if config.retrieval else refuse_retrieval_options)([option])
    if config.retrieval is None:
        return
    for tower in ("query", "item"):
        with (top / "retrieval" / tower).blamed(prefix=f"retrieval.{tower}: "):
            _require_features(getattr(config.retrieval, tower), config)
    unusable: list[tuple[Any, Place]] = [(config.network, top / "train" / "network"), (config.vectors, top / "vectors")]
    unusable.append((config.mlflow and config.mlflow.registered_model_name, top / "mlflow" / "registered_model_name"))
    for value, place in unusable:
        if value:
            raise place.error(f"{place} cannot be used with retrieval. Take it out.")
    read = [*config.retrieval.query, *config.retrieval.item]
    for index, feature in enumerate(config.features):
        if (config.warm_start or config.daily) and feature.name not in read and not isinstance(feature, Weight):
            raise (top / "features" / index).error(
                f"Neither tower reads {feature.name!r}, so a run does not keep it for the next to refit. Take it out."
            )


def _refuse_default_network_options(config: Config, top: Place) -> None:
    places = [top / "train" / option for option in config.train_options if option in NETWORK_OPTIONS]
    for place in places + ([top / "vectors"] if config.vectors else []):
        raise place.error(f"{place} is for the default network, but train.network is given. Take it out.")


def _table(source: str | dict[str, Any], shared: dict[str, Any], place: Place) -> Table:
    """Joins a table's own options with the shared ones under `input`. Its own options win."""
    own = source if isinstance(source, dict) else {"path": source}
    if "path" in own or "table" in own:
        shared = _without_source(shared)
    options = shared | own
    if "table" in options:
        if "path" in options:
            raise place.error(f"{place} has both a path and a table. Give one.")
        options["path"] = options.pop("table")
        options["format"] = "table"

    name = convert(options.pop("path", None), Text, place / "path")
    table = Table(name, {str(option): value for option, value in options.items() if value is not None})
    with place.blamed(prefix=f"{place}: "):
        if table.is_path:
            locate(name)  # Refuses a bad path now, and not in the middle of a job.
    return table


def _event_table(source: str | dict[str, Any], place: Place) -> Table:
    """It shares no options, since those under `input` are the rows'."""
    if isinstance(source, dict):
        source = {key: value for key, value in source.items() if key not in EVENT_TABLE_KEYS}
        if not source.keys() & {"path", "table"}:
            raise place.error(f"{place} does not say where its data is. Give it a path, or on Spark a table.")
        for key in source:  # Spark's readers ignore an option that they lack, and the events would be seen too early.
            if (
                isinstance(key, str)
                and key not in READING_OPTIONS
                and get_close_matches(key.lower(), EVENT_TABLE_KEYS, cutoff=0.75)
            ):
                raise (place / key).error(f"There is no key {place / key}. {suggest(key, EVENT_TABLE_KEYS)}")
    return _table(source, {}, place)


def _without_source(options: dict[str, Any]) -> dict[str, Any]:
    return {option: value for option, value in options.items() if option not in ("path", "table")}


def _locate(path: str, place: Place) -> Location:
    with place.blamed(prefix=f"{place}: "):
        return locate(path)


def _features(specs: list[Any], place: Place) -> list[Feature]:
    features = []
    for index, spec in enumerate(specs):
        with (place / index).blamed(prefix=f"{place / index}: "):
            features.append(from_spec(spec))
    with place.blamed(prefix=f"{place}: "):
        check_features(features)
    return features


def _spark_settings(settings: dict[Any, Any], place: Place) -> dict[str, str]:
    texts = {}
    for key, value in settings.items():
        if not str(key).startswith("spark.") or not isinstance(value, str | int | float):
            raise (place / key).error(f"spark: {key} must be a setting such as `spark.driver.memory: 4g`.")
        texts[key] = str(value).lower() if isinstance(value, bool) else str(value)
    return texts


def _require_output_apart(output: Location, tables: dict[str, Table], key: str) -> None:
    results = [output / "metrics.json", output / "predictions" / "part-0.snappy.parquet"]
    for name, table in tables.items():
        if table.is_path and any(would_read(table.path, file) for file in results):
            raise SparkfeatError(
                f"output ({output}) is inside {key}.{name} ({table}), so what the jobs write would be read as data. "
                "Choose an output elsewhere."
            )


def _require_room_for_hashing(feature: Feature, dim: int | dict[str, int] | None) -> None:
    """Refuses hash buckets whose embedding table would be too large, which is known before the fit.

    The limit is fixed, because the machine that trains may not be this one.
    """
    request = feature.request()
    if isinstance(feature, Cross):
        option, rows, table_name = "buckets", feature.buckets, feature.name
    elif isinstance(request, CountKeys) and request.oov_buckets:
        option, rows, table_name = "oov_buckets", request.oov_buckets, request.vocabulary
    else:
        return

    chosen_width = dim.get(feature.name, dim.get(table_name)) if isinstance(dim, dict) else dim
    width = chosen_width or default_width(rows)
    table_bytes = 4 * rows * width  # float32
    if table_bytes > _MAX_TABLE_BYTES:
        raise SparkfeatError(
            f"Feature {feature.name!r} has {option}: {rows}, so its embedding table of width {width} "
            f"would take {table_bytes >> 30:,} GiB. The limit is {_MAX_TABLE_BYTES >> 30} GiB. "
            f"Lower {option}, or train.dim."
        )


def _require_stored_folds(feature: Feature, table: Table) -> None:
    """Each job runs the table's SQL anew. A row that changed its fold would be encoded from its own label."""
    if not isinstance(feature, TargetEncoded) or feature.fold_by is None:
        return
    drawn = rf"\b({_DRAWING})\s*\([^,]*?\)(\s+as)?\s+`?{re.escape(feature.fold_by)}\b"
    if found := re.search(drawn, str(table.options.get("sql", "")), re.IGNORECASE):
        raise SparkfeatError(
            f"Feature {feature.name!r} folds by {feature.fold_by!r}, which {found[1]}() makes anew each time the table "
            "is read. Rows would then see their own labels. Store the column, or make it a hash of other columns."
        )
