"""The keys of a configuration file with their defaults, how a file is read, and how it is checked against them.

Each section of the file is a msgspec struct. Each type has a description, which completes the sentence "KEY must be
...". msgspec checks the values, but `convert` walks the sections, with a `Place` beside each value: msgspec's own
errors have no line, no value, and no key within a mapping.
"""

import contextlib
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec
import yaml
from msgspec import Meta, Struct, field

from sparkfeat.columns.types import PER_SECOND
from sparkfeat.errors import SparkfeatError, listed, suggest
from sparkfeat.events.entries import ROLLING_FUNCTIONS
from sparkfeat.fitted.embeddings import DROPOUT, ENSEMBLE_HIDDEN, MEMBERS, POOLINGS
from sparkfeat.loader.batches import CACHE_MB, MEMORY_MB

LOADERS = ("sparkfeat", "petastorm")
ENGINES = ("spark", "local")

# These and the numbers in `defaults_by_data` were chosen on the tables of `benchmarks.accuracy`.
_MANY_IDS = 100_000  # With more rows in the embedding tables, a dense update would take most of a step.
_MANY_OUTPUTS = 1_000  # With more classes, a head for each member would.
_FEW_ROWS = 100  # Of fewer, no share is enough to choose an epoch by.
_MOST_HELD_OUT = 100_000

_MAX_BYTES = 4 << 20

_RETRIEVAL_OPTIONS = ("negatives", "temperature")
_SHARED_OPTIONS = (  # Those that a retriever takes too.
    *("epochs", "patience", "holdout", "batch_size", "learning_rate", "learning_rate_decay", "weight_decay"),
    *("averaging", "dropout", "dim", "pooling", "id_masking", "seed", "checkpoint_steps", "device"),
    *("memory_mb", "cache_dir", "cache_mb"),
)

# The unquoted values that are not text. PyYAML's own rules would also read `no` as false and `010` as 8.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?|[-+]?\.inf",
    "merge": "<<",
}


def _one_of(*choices: str) -> Meta:
    return Meta(pattern=rf"\A({'|'.join(choices)})\Z", description=f"one of {listed(choices)}")


Text = Annotated[str, Meta(min_length=1, description="text that is not empty")]
_Count = Annotated[int, Meta(ge=1, description="a whole number of at least 1")]
_Fraction = Annotated[float, Meta(ge=0, lt=1, description="at least 0 and below 1")]
_Decay = Annotated[float, Meta(ge=0, lt=1000, description="at least 0 and below 1000")]
_Flag = Annotated[bool, Meta(description="true or false")]
_List = Annotated[list[Any], Meta(description="a list")]
_Pooling = Annotated[str, _one_of(*POOLINGS)]
_Number = Annotated[int | float, Meta(description="a number")]
_Names = Annotated[list[Text], Meta(min_length=1, description="a list of names")]
_Function = Annotated[str, _one_of(*ROLLING_FUNCTIONS)]
_Widths = Annotated[list[_Count], Meta(description="a list of widths, such as [256, 128]")]
_WidthByName = Annotated[dict[Any, _Count], Meta(description="a mapping of names to widths")]
_PoolingByName = Annotated[dict[Any, _Pooling], Meta(description="a mapping of names to poolings")]
_TableOptions = Annotated[dict[Any, Any], Meta(description="a mapping of options, such as `sep: ';'`")]
_SparkSettings = Annotated[dict[Any, Any], Meta(description="a mapping of Spark settings")]


class Training(Struct, frozen=True):
    """The options under `train`.

    A run takes the defaults of `epochs`, `patience`, `holdout`, `batch_size`, `table_decay`, `members` and `sparse`
    from `defaults_by_data` and `default_holdout`, once it knows its data.
    """

    loader: Annotated[str, _one_of(*LOADERS)] = "sparkfeat"
    epochs: _Count = 20
    patience: _Count = 3
    stop_on: Text = "loss"
    group: Text | _Names | None = None
    k: _Count = 10
    holdout: _Fraction = 0.0
    batch_size: _Count = 1024
    learning_rate: Annotated[float, Meta(gt=0, le=10, description="above 0 and at most 10")] = 0.008
    learning_rate_decay: Annotated[float, Meta(gt=0, le=1, description="above 0 and at most 1")] = 1.0
    weight_decay: _Decay = 0.0
    table_decay: _Decay = 0.0
    averaging: _Fraction = 0.99
    members: _Count = MEMBERS
    hidden: _Widths = field(default_factory=lambda: list(ENSEMBLE_HIDDEN))
    dropout: _Fraction = DROPOUT
    dim: _Count | _WidthByName | None = None
    sparse: _Flag = False
    numeric: Annotated[str, _one_of("linear", "piecewise", "fine", "periodic")] | None = "fine"
    pooling: _Pooling | _PoolingByName = "mean"
    attend: Annotated[dict[Any, Text], Meta(description="a mapping such as `history: item`")] | None = None
    id_dropout: _Fraction = 0.0
    id_masking: _Fraction = 0.05
    negatives: Annotated[int, Meta(ge=1, le=65_536, description="a whole number from 1 to 65,536")] = 512
    temperature: Annotated[float, Meta(ge=0.001, le=10, description="from 0.001 to 10")] = 0.07
    seed: Annotated[int, Meta(ge=0, le=2**32, description=f"a whole number from 0 to {2**32:,}")] = 0
    checkpoint_steps: _Count = 2000
    device: Annotated[str, _one_of("auto", "cpu", "cuda")] = "auto"
    memory_mb: _Count = MEMORY_MB
    cache_dir: Text | None = None
    cache_mb: _Count = CACHE_MB


class _Data(Struct, frozen=True):
    """The tables under `data`. Each is a path, or a mapping of options for reading it."""

    train: Text | _TableOptions
    validation: Text | _TableOptions | None = None
    test: Text | _TableOptions | None = None
    new: Text | _TableOptions | None = None
    events: Text | _TableOptions | None = None


class TimeSplit(Struct, frozen=True):
    """The options under `split`, which cuts `data.train` by time."""

    column: Text
    validation_from: Text | _Number | None = None
    test_from: Text | _Number | None = None
    known_at: Text | None = None
    label_delay: Text | Annotated[int, Meta(ge=0, description="a whole number of at least 0")] | None = None


class Events(Struct, frozen=True):
    """The options under `events`: those of `EventFeatures.to_dict`, where each table also says where its data is."""

    tables: Annotated[dict[Any, Text | _TableOptions], Meta(description="a mapping of names to tables")]
    entries: Annotated[list[Any], Meta(min_length=1, description="a list that is not empty")]
    time: Text | None = None
    delay: Text | None = None
    time_unit: Annotated[str, _one_of(*PER_SECOND)] | None = None


class Stage(Struct, frozen=True, kw_only=True):
    """An entry under `stages`. Its keys are the arguments of the Spark stage."""

    kind: Text
    keyCols: Text | _Names
    timeCol: Text
    knownAtCol: Text | None = None
    delay: Text | None = None
    timeUnit: Annotated[str, _one_of(*PER_SECOND)] | None = None


class HistoryStage(Stage, frozen=True, kw_only=True):
    inputCol: Text
    outputCol: Text
    maxLength: _Count


class RollingStage(Stage, frozen=True, kw_only=True):
    inputCols: Text | _Names
    functions: _Function | Annotated[list[_Function], Meta(min_length=1, description="a list of those")]
    windows: Text | Annotated[list[Text], Meta(min_length=1, description="a list such as [10m, 1h]")]


STAGES = {"history": HistoryStage, "rolling_aggregator": RollingStage}


class Vectors(Struct, frozen=True):
    """An entry under `vectors`: a Parquet table of values and their vectors, for one feature's table."""

    feature: Text
    path: Text
    value_column: Text
    vector_column: Text
    freeze: _Flag = False


class Tracking(Struct, frozen=True):
    """The options under `mlflow`, which make the train job log its run there."""

    experiment: Text
    tracking_uri: Text | None = None
    run_name: Text | None = None
    log_model: _Flag = True
    registered_model_name: Text | None = None


class Evaluating(Struct, frozen=True):
    """The options under `evaluate`: the arguments of `Predictor.evaluate`, and the metric that the gate compares."""

    group: Text | _Names | None = None
    by: Text | _Names | None = None
    k: _Count = 10
    metric: Text | None = None


class Retrieval(Struct, frozen=True):
    """The options under `retrieval`: the arguments of `train_retriever`, and those of `Retriever.recommend`."""

    query: _Names
    item: _Names
    catalogue: Text | _TableOptions | None = None  # As written. `Config.catalogue` is the table.
    k: Annotated[int, Meta(ge=1, le=100_000, description="a whole number from 1 to 100,000")] = 10
    exclude: Text | None = None


class ConfigFile(Struct, frozen=True):
    """The whole file, as it was written."""

    data: _Data
    features: _List
    output: Text
    train: Training = field(default_factory=Training)
    spark: _SparkSettings = field(default_factory=dict)
    warm_start: Text | None = None
    storage_dir: Text | None = None
    input: _TableOptions = field(default_factory=dict)
    engine: Annotated[str, _one_of(*ENGINES)] = "spark"
    update_only: _Names | None = None
    stages: _List = field(default_factory=list)  # Each entry's `kind` chooses among `STAGES`.
    events: Events | None = None
    split: TimeSplit | None = None
    vectors: Annotated[list[Vectors], Meta(description="a list")] = field(default_factory=list)
    shuffle: _Flag = False
    mlflow: Tracking | None = None
    evaluate: Evaluating = field(default_factory=Evaluating)
    retrieval: Retrieval | None = None


def defaults_by_rows(rows: int) -> dict[str, Any]:
    """Those that the number of training rows decides."""
    steps = _steps(rows)
    return {
        "epochs": _between(10, 10_000 / steps, 100),
        "patience": _between(2 if rows > 100_000 else 3, 150 / steps, 10),
        "batch_size": _batch_size(rows),
    }


def defaults_by_data(rows: int, ids: int, outputs: int, sparse: bool | None) -> dict[str, Any]:
    """For so many training rows, rows in all the embedding tables, and outputs of the network.

    `sparse` is the user's own choice, if there is one.
    """
    if sparse is None:
        sparse = ids > _MANY_IDS
    most_decay = 1.0 if sparse else 3.0  # With sparse updates a rare id learns more slowly.
    return defaults_by_rows(rows) | {
        "table_decay": round(min(most_decay, _steps(rows) / 80), 2),
        "members": MEMBERS if outputs <= _MANY_OUTPUTS else 1,
        "sparse": sparse,
    }


def refuse_label_options(given: Collection[str]) -> None:
    for name in set(given) - set(_SHARED_OPTIONS) - set(_RETRIEVAL_OPTIONS):
        raise SparkfeatError(f"{name} is an option for predicting a label, and a retriever has none. Leave it out.")


def refuse_retrieval_options(given: Collection[str]) -> None:
    for name in set(given) & set(_RETRIEVAL_OPTIONS):
        raise SparkfeatError(f"{name} is an option for training a retriever, but this predicts a label. Leave it out.")


def default_holdout(rows: int) -> float:
    """The share of the training rows to hold out, where there is no validation data."""
    if rows < _FEW_ROWS:
        return 0.0
    held_out = min(max(1_000, rows / 10), rows / 5, _MOST_HELD_OUT)
    return held_out / rows


def _steps(rows: int) -> int:
    """In an epoch."""
    return math.ceil(rows / _batch_size(rows))


def _batch_size(rows: int) -> int:
    for most_rows, batch_size in [(500, 32), (2_000, 128), (100_000, 256)]:
        if rows <= most_rows:
            return batch_size
    return 1_024


def _between(least: int, value: float, most: int) -> int:
    return min(max(least, math.ceil(value)), most)


@dataclass(frozen=True)
class Place:
    """Where a value stands in a YAML file. `place / key` and `place / index` lead to the values inside it."""

    file: Path | None  # None for a function's arguments, which are checked as a file's keys are.
    node: yaml.Node | None  # None for a key that the file lacks.
    line: int = 1
    name: str = ""  # Such as `train.hidden[1]`.

    def __str__(self) -> str:
        return self.name or "The file"

    def __truediv__(self, key: Any) -> "Place":
        if isinstance(self.node, yaml.SequenceNode):
            item = self.node.value[key]
            return Place(self.file, item, item.start_mark.line + 1, f"{self.name}[{key}]")

        name = f"{self.name}.{key}" if self.name else str(key)
        entries = self.node.value if isinstance(self.node, yaml.MappingNode) else []
        for key_node, value_node in reversed(entries):  # Keys merged in with `<<` come first, and the last one wins.
            if key_node.value == str(key):
                return Place(self.file, value_node, key_node.start_mark.line + 1, name)
        return Place(self.file, None, self.line, name)

    def error(self, message: str) -> SparkfeatError:
        return SparkfeatError(f"{self.file}, line {self.line}: {message}" if self.file else message)

    @contextlib.contextmanager
    def blamed(self, prefix: str = "") -> Iterator[None]:
        """Adds this file and line to an error that the block raises."""
        try:
            yield
        except SparkfeatError as error:
            raise self.error(f"{prefix}{error}") from None


def given_options(written: Any, place: Place) -> dict[str, Any]:
    """The training options that a user has set, checked. Only for `numeric` is None a choice: that of plain numbers."""
    checked = convert(written, Training, place)
    given = {name: getattr(checked, name) for name, value in written.items() if value is not None}
    return {"numeric": None} | given if "numeric" in written else given


def convert(value: Any, declared: Any, place: Place) -> Any:
    """Returns the value in its declared type. An error gives the line, the key, the rule and the value."""
    if declared is Any:
        return value
    # A union's types are tried in turn, because msgspec 0.20 and older crash on one of a pattern and a mapping.
    alternatives = get_args(declared) if get_origin(declared) in (Union, UnionType) else [declared]
    rules = []
    for alternative in alternatives:
        if alternative is NoneType:
            continue
        if get_origin(alternative) is not Annotated:
            return _convert_section(value, alternative, place)
        allowed, meta = get_args(alternative)
        if get_origin(allowed) is type(value):
            value = _convert_items(value, get_args(allowed)[-1], place)
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(value, alternative)
        rules.append(meta.description)
    raise place.error(f"{place} must be {', or '.join(rules)}, but is {value!r:.200}.")


def _convert_items(container: dict[Any, Any] | list[Any], declared: Any, place: Place) -> Any:
    if isinstance(container, dict):
        return {key: convert(item, declared, place / key) for key, item in container.items()}
    return [convert(item, declared, place / index) for index, item in enumerate(container)]


def _convert_section(mapping: Any, section: type[Struct], place: Place) -> Struct:
    """A key with no value counts as absent."""
    known = {option.name: option for option in msgspec.structs.fields(section)}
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
        elif option.required:
            raise (place / key).error(f"The key {place / key} is missing. Add it.")
    return section(**values)


def read_yaml(path: Path) -> tuple[Any, Place]:
    """Returns the document and its place, from which the line of every value in it can be found."""
    content = _read_bytes(path)
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        document = None if root is None else loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except (yaml.YAMLError, RecursionError) as error:
        if isinstance(error.__context__, UnicodeError):
            raise SparkfeatError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        reason = str(error).splitlines()[0]
        raise SparkfeatError(f"{path} is not YAML ({reason}). Save it as UTF-8 text.") from None
    return document, Place(path, root)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SparkfeatError(f"Cannot read {path}: {error.strerror}. Give the path of a YAML file.") from None
    if len(content) > _MAX_BYTES:
        raise SparkfeatError(f"{path} is over {_MAX_BYTES >> 20} MiB, so it is no configuration. Check the path.")
    return content


def _syntax_error(path: Path, error: yaml.MarkedYAMLError) -> SparkfeatError:
    mark = error.problem_mark
    line = f", line {mark.line + 1}" if mark else ""
    advice = "Mend the YAML."
    if mark and "\N{NO-BREAK SPACE}" in (mark.buffer or ""):  # The buffer is the whole file, decoded.
        advice = "The file has no-break spaces: replace them with plain ones."
    return SparkfeatError(f"{path}{line}: {error.problem}. {advice}")


class _Loader(yaml.SafeLoader):
    """Reads YAML as people mean it: `1e-3` is a number, `no` is a word, and a repeated key is a mistake."""

    yaml_implicit_resolvers: Any = {  # noqa: RUF012
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$")) for tag, pattern in _SCALARS.items()]
    }

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """PyYAML lets Python's own error through when a value does not suit its tag, as in `!!int abc`."""
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError):
            problem = f"{node.value!r:.80} is no {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a repeated key, of which PyYAML would silently keep the last."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} comes twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return node
