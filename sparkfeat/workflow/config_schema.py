"""The keys of a configuration file, with the type and the limits of each, and the check against them.

msgspec checks the values. The description of each type completes the sentence "KEY must be ...".
"""

import contextlib
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec
from msgspec import Meta

from sparkfeat.columns.times import PER_SECOND
from sparkfeat.errors import listed, suggest
from sparkfeat.events.rolling import FUNCTIONS
from sparkfeat.loader.batches import CACHE_MB, MEMORY_MB
from sparkfeat.modeling.embeddings import DROPOUT, ENSEMBLE_HIDDEN, MEMBERS, POOLINGS
from sparkfeat.workflow.yaml_file import Place

LOADERS = ("sparkfeat", "petastorm")
ENGINES = ("spark", "local")


def _one_of(*choices: str) -> Meta:
    return Meta(pattern=rf"\A({'|'.join(choices)})\Z", description=f"one of {listed(choices)}")


Text = Annotated[str, Meta(min_length=1, description="text that is not empty")]
Count = Annotated[int, Meta(ge=1, description="a whole number of at least 1")]
Fraction = Annotated[float, Meta(ge=0, lt=1, description="at least 0 and below 1")]
Decay = Annotated[float, Meta(ge=0, lt=1000, description="at least 0 and below 1000")]
Pooling = Annotated[str, _one_of(*POOLINGS)]
Number = Annotated[int | float, Meta(description="a number")]
Names = Annotated[list[Text], Meta(min_length=1, description="a list of names")]
Function = Annotated[str, _one_of(*FUNCTIONS)]
Widths = Annotated[list[Count], Meta(description="a list of widths, such as [256, 128]")]
WidthByName = Annotated[dict[Any, Count], Meta(description="a mapping of names to widths")]
PoolingByName = Annotated[dict[Any, Pooling], Meta(description="a mapping of names to poolings")]
TableOptions = Annotated[dict[Any, Any], Meta(description="a mapping of options, such as `sep: ';'`")]
SparkSettings = Annotated[dict[Any, Any], Meta(description="a mapping of Spark settings")]


@dataclass(frozen=True)
class Training:
    """The options under `train`.

    A run takes the defaults of `epochs`, `patience`, `holdout`, `batch_size`, `table_decay`, `members` and `sparse`
    from `defaults.py`, once it knows its data.
    """

    loader: Annotated[str, _one_of(*LOADERS)] = "sparkfeat"
    epochs: Count = 20
    patience: Count = 3
    holdout: Fraction = 0.0
    batch_size: Count = 1024
    learning_rate: Annotated[float, Meta(gt=0, le=10, description="above 0 and at most 10")] = 0.008
    learning_rate_decay: Annotated[float, Meta(gt=0, le=1, description="above 0 and at most 1")] = 1.0
    weight_decay: Decay = 0.0
    table_decay: Decay = 0.0
    averaging: Fraction = 0.99
    members: Count = MEMBERS
    hidden: Widths = field(default_factory=lambda: list(ENSEMBLE_HIDDEN))
    dropout: Fraction = DROPOUT
    dim: Count | WidthByName | None = None
    sparse: Annotated[bool, Meta(description="true or false")] = False
    numeric: Annotated[str, _one_of("linear", "piecewise", "fine", "periodic")] | None = "fine"
    pooling: Pooling | PoolingByName = "mean"
    id_dropout: Fraction = 0.0
    id_masking: Fraction = 0.05
    seed: Annotated[int, Meta(ge=0, le=2**32, description=f"a whole number from 0 to {2**32:,}")] = 0
    checkpoint_steps: Count = 2000
    device: Annotated[str, _one_of("auto", "cpu", "cuda")] = "auto"
    memory_mb: Count = MEMORY_MB
    cache_dir: Text | None = None
    cache_mb: Count = CACHE_MB


@dataclass(frozen=True)
class Data:
    """The tables under `data`. Each is a path, or a mapping of options for reading it."""

    train: Text | TableOptions
    validation: Text | TableOptions | None = None
    test: Text | TableOptions | None = None
    new: Text | TableOptions | None = None
    events: Text | TableOptions | None = None


@dataclass(frozen=True)
class Split:
    """The options under `split`, which cuts `data.train` by time."""

    column: Text
    validation_from: Text | Number | None = None
    test_from: Text | Number | None = None


@dataclass(frozen=True, kw_only=True)
class Stage:
    """An entry under `stages`. Its keys are the arguments of the Spark stage."""

    kind: Text
    keyCols: Text | Names
    timeCol: Text
    knownAtCol: Text | None = None
    delay: Text | None = None
    timeUnit: Annotated[str, _one_of(*PER_SECOND)] | None = None


@dataclass(frozen=True, kw_only=True)
class HistoryStage(Stage):
    inputCol: Text
    outputCol: Text
    maxLength: Count


@dataclass(frozen=True, kw_only=True)
class RollingStage(Stage):
    inputCols: Text | Names
    functions: Function | Annotated[list[Function], Meta(min_length=1, description="a list of those")]
    windows: Text | Annotated[list[Text], Meta(min_length=1, description="a list such as [10m, 1h]")]


STAGES = {"history": HistoryStage, "rolling_aggregator": RollingStage}


@dataclass(frozen=True)
class Vectors:
    """An entry under `vectors`: a Parquet table of values and their vectors, for one feature's table."""

    feature: Text
    path: Text
    value_column: Text
    vector_column: Text
    freeze: Annotated[bool, Meta(description="true or false")] = False


@dataclass(frozen=True)
class Tracking:
    """The options under `mlflow`, which make the train job log its run there."""

    experiment: Text
    tracking_uri: Text | None = None
    run_name: Text | None = None
    log_model: Annotated[bool, Meta(description="true or false")] = True
    registered_model_name: Text | None = None


@dataclass(frozen=True)
class ConfigFile:
    """The whole file, as it was written."""

    data: Data
    features: Annotated[list[Any], Meta(description="a list")]
    output: Text
    train: Training = field(default_factory=Training)
    spark: SparkSettings = field(default_factory=dict)
    warm_start: Text | None = None
    storage_dir: Text | None = None
    input: TableOptions = field(default_factory=dict)
    engine: Annotated[str, _one_of(*ENGINES)] = "spark"
    update_only: Names | None = None
    stages: Annotated[list[Any], Meta(description="a list")] = field(default_factory=list)
    split: Annotated[dict[Any, Any], Meta(description="a mapping")] | None = None
    vectors: Annotated[list[Any], Meta(description="a list")] = field(default_factory=list)
    shuffle: Annotated[bool, Meta(description="true or false")] = False
    mlflow: Annotated[dict[Any, Any], Meta(description="a mapping such as {experiment: clicks}")] | None = None


def given_options(written: Any, place: Place) -> dict[str, Any]:
    """The training options that a user has set, checked. Only for `numeric` is None a choice: that of plain numbers."""
    checked = convert(written, Training, place)
    given = {name: getattr(checked, name) for name, value in written.items() if value is not None}
    return {"numeric": None} | given if "numeric" in written else given


def convert(value: Any, declared: Any, place: Place) -> Any:
    """Returns the value in its declared type. An error gives the line, the key, the rule and the value."""
    if is_dataclass(declared):
        return _convert_section(value, declared, place)

    # A union's types are tried in turn, because msgspec 0.20 and older crash on one of a pattern and a mapping.
    alternatives = _alternatives(declared)
    for alternative in alternatives:
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(value, alternative)

    rules = []
    for alternative in alternatives:
        allowed, meta = get_args(alternative)
        if get_origin(allowed) is type(value):
            _check_items(value, get_args(allowed)[-1], place)
        rules.append(meta.description)
    raise place.error(f"{place} must be {', or '.join(rules)}, but is {value!r:.200}.")


def _check_items(container: dict[Any, Any] | list[Any], declared: Any, place: Place) -> None:
    """Raises the error of the first bad item. msgspec's own error does not name the key in a mapping."""
    items = container.items() if isinstance(container, dict) else enumerate(container)
    for key, item in items:
        convert(item, declared, place / key)


def _convert_section(mapping: Any, section: Any, place: Place) -> Any:
    """Builds the dataclass `section` from a mapping. A key with no value counts as absent."""
    known = {option.name: option for option in fields(section)}
    if not isinstance(mapping, dict):
        received = "empty" if mapping is None else f"{mapping!r:.200}"
        raise place.error(f"{place} must be a mapping of {', '.join(known)}, but is {received}.")
    for key in mapping:
        if key not in known:
            raise (place / key).error(f"There is no key {place / key}. {suggest(key, known)}")

    values = {}
    for key, option in known.items():
        if mapping.get(key) is not None:
            values[key] = convert(mapping[key], option.type, place / key)
        elif option.default is MISSING and option.default_factory is MISSING:
            raise (place / key).error(f"The key {place / key} is missing. Add it.")
    return section(**values)


def _alternatives(declared: Any) -> list[Any]:
    """The types that a declaration allows, other than None."""
    if get_origin(declared) is not Union:
        return [declared]
    return [alternative for alternative in get_args(declared) if alternative is not type(None)]
