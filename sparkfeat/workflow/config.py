"""A job's configuration. Every error gives the file and the key."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from sparkfeat.errors import (
    SparkfeatError,
    finite_number,
    number_below,
    one_of,
    some_text,
    suggest,
    true_or_false,
    whole_number,
)
from sparkfeat.features.base import Feature, check_features
from sparkfeat.features.specs import from_spec
from sparkfeat.fitted import FittedFeatures
from sparkfeat.fitted.runs import model_features
from sparkfeat.io.listing import would_read
from sparkfeat.io.paths import Location, PathLike, local_path, locate
from sparkfeat.modeling.embeddings import DROPOUT, HIDDEN, POOLINGS, default_width
from sparkfeat.workflow.tables import Table
from sparkfeat.workflow.yaml_file import read_yaml

LOADERS = ("sparkfeat", "petastorm")
SPLITS = ("train", "validation", "test")

_MOST_TABLE_BYTES = 128 << 30

_count = partial(whole_number, least=1)


def _rate(what: str, value: Any, most: float) -> float:
    if not 0 < finite_number(what, value) <= most:
        raise SparkfeatError(f"{what} must be above 0 and at most {most}, but is {value!r}.")
    return float(value)


def _widths(what: str, value: Any) -> list[int]:
    if not isinstance(value, list):
        raise SparkfeatError(f"{what} must be a list of widths, such as [256, 128], but is {value!r}.")
    return [_count(f"{what}[{index}]", width) for index, width in enumerate(value)]


def _dim(what: str, value: Any) -> int | dict[str, int] | None:
    if isinstance(value, Mapping):
        return {name: _count(f"{what}.{name}", width) for name, width in value.items()}
    return None if value is None else _count(what, value)


def _pooling(what: str, value: Any) -> str | dict[str, str]:
    if isinstance(value, Mapping):
        return {name: one_of(f"{what}.{name}", one, POOLINGS) for name, one in value.items()}
    return one_of(what, value, POOLINGS)


def _option(default: Any, check: Callable[[str, Any], Any]) -> Any:
    return field(default_factory=lambda: copy.copy(default), metadata={"check": check})


@dataclass(frozen=True)
class Training:
    loader: str = _option("sparkfeat", partial(one_of, choices=LOADERS))
    epochs: int = _option(20, _count)
    patience: int = _option(3, _count)
    batch_size: int = _option(1024, _count)
    learning_rate: float = _option(0.002, partial(_rate, most=10))
    learning_rate_decay: float = _option(1.0, partial(_rate, most=1))
    weight_decay: float = _option(0.0, partial(number_below, limit=1000))
    hidden: list[int] = _option(list(HIDDEN), _widths)
    dropout: float = _option(DROPOUT, number_below)
    dim: int | dict[str, int] | None = _option(None, _dim)
    sparse: bool = _option(False, true_or_false)
    numeric: str | None = _option(None, partial(one_of, choices=("linear", "piecewise", "periodic")))
    pooling: str | dict[str, str] = _option("mean", _pooling)
    id_dropout: float = _option(0.0, number_below)
    seed: int = _option(0, partial(whole_number, least=0, most=2**32))
    checkpoint_steps: int = _option(2000, _count)
    device: str = _option("auto", partial(one_of, choices=("auto", "cpu", "cuda")))


@dataclass(frozen=True)
class Config:
    path: Path
    data: dict[str, Table]  # By split.
    features: list[Feature]
    output: Location
    train: Training
    spark: dict[str, str]
    new_data: Table | None  # Rows to score and to compare.
    input: dict[str, Any]  # The options that all tables share.
    warm_start: Location | None  # The output of an earlier run.

    @property
    def features_folder(self) -> Location:
        return self.output / "features"

    def prepared(self, split: str) -> Location:
        return self.output / "prepared" / split

    def with_absolute_paths(self) -> "Config":
        """For a process that starts in another folder."""
        data = {split: replace(one, name=str(one.path)) if one.has_files else one for split, one in self.data.items()}
        return replace(self, data=data)

    def earlier_fitted(self) -> FittedFeatures | None:
        """The features of the model to start from."""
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
        """What `sparkfeat fit` made of this configuration."""
        if not self.features_folder.exists():
            raise SparkfeatError(f"There are no features in {self.output}. Run `sparkfeat fit {self.path}` first.")
        fitted = FittedFeatures.load(self.features_folder)
        if fitted.features != self.features:
            raise SparkfeatError(
                f"{self.features_folder} was fitted with other features than the configuration now lists. "
                f"Run `sparkfeat fit {self.path}` again."
            )
        return fitted


def load_config(path: PathLike) -> Config:
    file = local_path(path)
    document = read_yaml(file)
    with _at(str(file)):
        top = _mapping(
            "", document, ("data", "features", "output", "train", "spark", "warm_start", "input"), required=3
        )
        data = _mapping("data", top["data"], (*SPLITS, "new"), required=1)
        tables = {name: _table(f"data.{name}", one, top.get("input", {})) for name, one in data.items()}
        checks = {option.name: option.metadata["check"] for option in fields(Training)}
        train = _mapping("train", top.get("train", {}), checks)
        config = Config(
            path=file,
            data={split: tables[split] for split in SPLITS if split in data},
            features=_features(top["features"]),
            output=_path("output", top["output"]),
            train=Training(**{key: checks[key](f"train.{key}", value) for key, value in train.items()}),
            spark=_spark_settings(top.get("spark", {})),
            new_data=tables.get("new"),
            input=_without_place(top.get("input", {})),
            warm_start=_path("warm_start", top["warm_start"]) if "warm_start" in top else None,
        )
        if config.warm_start and config.warm_start.resolve() == config.output.resolve():
            raise SparkfeatError("warm_start is the output too, so the earlier run would be lost. Choose a new output.")
        _require_output_apart(config.output, tables)
        _require_room_for_hashing(config.features, config.train.dim)
        return config


def _require_output_apart(output: Location, tables: Mapping[str, Table]) -> None:
    written = [output / "metrics.json", output / "predictions" / "part-0.snappy.parquet"]
    for name, table in tables.items():
        if table.is_path and any(would_read(table.path, file) for file in written):
            raise SparkfeatError(
                f"output ({output}) is inside data.{name} ({table}), so what the jobs write would be read as data. "
                "Choose an output elsewhere."
            )


def _require_room_for_hashing(features: list[Feature], dim: int | dict[str, int] | None) -> None:
    """These rows are known before the fit. The machine that trains may be another, so the limit is fixed."""
    for feature in features:
        options = vars(getattr(feature, "element", feature))
        for option in options.keys() & {"oov_buckets", "buckets"}:
            given = dim.get(feature.name, dim.get(options.get("vocabulary", ""))) if isinstance(dim, dict) else dim
            rows, width = options[option], given or default_width(options[option])
            if 4 * rows * width > _MOST_TABLE_BYTES:
                raise SparkfeatError(
                    f"Feature {feature.name!r} has {option}: {rows}, so its embedding table of width {width} "
                    f"would take {4 * rows * width >> 30:,} GiB. The limit is {_MOST_TABLE_BYTES >> 30} GiB. "
                    f"Lower {option}, or train.dim."
                )


@contextlib.contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except SparkfeatError as error:
        raise SparkfeatError(f"{where}: {error}") from None


def _mapping(key: str, value: Any, known: Collection[str], required: int = 0) -> dict[str, Any]:
    """The first `required` of the `known` keys must be there. A key with no value counts as absent."""
    prefix = f"{key}." if key else ""
    if not isinstance(value, Mapping):
        found = "is empty" if value is None else f"is a {type(value).__name__}"
        raise SparkfeatError(f"{key or 'The file'} must be a mapping of {', '.join(known)}, but {found}.")
    for name in value:
        if name not in known:
            raise SparkfeatError(f"There is no key {prefix}{name}. {suggest(name, known)}")
    for name in list(known)[:required]:
        if value.get(name) is None:
            raise SparkfeatError(f"The key {prefix}{name} is missing. Add it.")
    return {name: one for name, one in value.items() if one is not None}


def _path(key: str, value: Any) -> Location:
    some_text(key, value)
    with _at(key):
        return locate(value)


def _table(key: str, value: Any, shared: Any) -> Table:
    if not isinstance(shared, Mapping):
        raise SparkfeatError(f"input must be a mapping of options, such as `sep: ';'`, but is {shared!r}.")
    own = dict(value) if isinstance(value, Mapping) else {"path": value}
    options = {**(_without_place(shared) if own.keys() & {"path", "table"} else shared), **own}
    if "table" in options:
        if "path" in options:
            raise SparkfeatError(f"{key} has both a path and a table. Give one.")
        options["path"], options["format"] = options.pop("table"), "table"
    name = some_text(f"{key}.path" if isinstance(value, Mapping) else key, options.pop("path", None))
    table = Table(name, {str(option): one for option, one in options.items() if one is not None})
    if table.is_path:
        _path(key, name)
    return table


def _without_place(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in ("path", "table")}


def _features(specs: Any) -> list[Feature]:
    if not isinstance(specs, list):
        raise SparkfeatError(f"features must be a list, but is a {type(specs).__name__}.")
    features = []
    for index, spec in enumerate(specs):
        with _at(f"features[{index}]"):
            features.append(from_spec(spec))
    with _at("features"):
        check_features(features)
    return features


def _spark_settings(settings: Any) -> dict[str, str]:
    if not isinstance(settings, Mapping):
        raise SparkfeatError(f"spark must be a mapping of Spark settings, but is a {type(settings).__name__}.")
    for key, value in settings.items():
        if not str(key).startswith("spark.") or not isinstance(value, str | int | float):
            raise SparkfeatError(f"spark: {key} must be a setting such as `spark.driver.memory: 4g`.")
    return {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in settings.items()}
