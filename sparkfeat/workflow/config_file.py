"""Reads a YAML file, and checks it against msgspec structs. Every error gives the file and the line.

msgspec checks the values, but `convert` walks the sections, with a `Place` beside each value: msgspec's own errors have
no line, no value, and no key within a mapping.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec
import yaml
from msgspec import Struct

from sparkfeat.errors import SparkfeatError, suggest
from sparkfeat.workflow.config_values import Values

_MAX_BYTES = 4 << 20
_BY_USERS_NAMES = ("where", "by", "tables")  # Under these, a key such as `query` names a column or a table.
_TAG = "tag:yaml.org,2002:"

# The unquoted values that are not text. PyYAML's own rules would also read `no` as false and `010` as 8.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?|[-+]?\.inf",
    "merge": "<<",
}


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
    if isinstance(place.node, _Filled) and not isinstance(value, str):  # A day such as 20260131 may be meant as text.
        with contextlib.suppress(SparkfeatError):
            return convert(place.node.value, declared, place)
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


def read_yaml(path: Path, given: Mapping[str, str] | None = None) -> tuple[Any, Place]:
    """Returns the document and its place, from which the line of every value in it can be found.

    Args:
        given: The value of each `${name}`.
    """
    values = Values(given or {})
    content = _read_bytes(path)
    try:
        loader = _Loader(content)
        root = loader.get_single_node()
        _fill(root, values, path, set())
        document = None if root is None else loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except (yaml.YAMLError, RecursionError) as error:
        if isinstance(error.__context__, UnicodeError):
            raise SparkfeatError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        reason = str(error).splitlines()[0]
        raise SparkfeatError(f"{path} is not YAML ({reason}). Save it as UTF-8 text.") from None
    try:
        values.require_all_used()
    except SparkfeatError as error:
        raise SparkfeatError(f"{path}: {error}") from None
    return document, Place(path, root)


class _Filled(yaml.ScalarNode):
    """A scalar that had placeholders."""


def _fill(node: yaml.Node | None, values: Values, path: Path, seen: set[int], name: str = "") -> None:
    """Replaces the scalars with placeholders under the key `name`. One with an anchor may be SQL in only one place."""
    if not isinstance(node, yaml.CollectionNode) or id(node) in seen:
        return
    seen.add(id(node))

    def filled(child: yaml.Node, key: str) -> yaml.Node:
        if not _has_placeholder(child):
            _fill(child, values, path, seen, key)
            return child
        assert isinstance(child, yaml.ScalarNode)
        with Place(path, child, child.start_mark.line + 1).blamed():
            text = values.fill(child.value, "" if name in _BY_USERS_NAMES else key)
        tag = child.tag
        if child.style is None and re.fullmatch(r"\$\{[^}]*\}", child.value):  # Never null, which would drop the key.
            types = [name for name in ("bool", "int", "float") if re.fullmatch(_SCALARS[name], text)]
            tag = _TAG + types[0] if types else tag
        return _Filled(tag, text, child.start_mark, child.end_mark)

    if isinstance(node, yaml.SequenceNode):
        node.value = [filled(item, "") for item in node.value]
        return
    for key, _ in node.value:
        if _has_placeholder(key) and "${" in key.value.replace("$${", ""):
            raise Place(path, key, key.start_mark.line + 1).error(
                f"The key {key.value} has a placeholder, but --set gives only values. Write the key out."
            )
    node.value = [(filled(key, ""), filled(value, str(key.value))) for key, value in node.value]


def _has_placeholder(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and "${" in node.value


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
        None: [(_TAG + tag, re.compile(f"(?:{pattern})$")) for tag, pattern in _SCALARS.items()]
    }

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._scanned = re.sub(r"""\$\{[^{}'"\\\r\n]*\}""", lambda found: "x" * len(found[0]), self.buffer)

    def peek(self, index: int = 0) -> str:
        """The scanner takes a placeholder for a word. Its braces would otherwise break `{path: sales/${day}}`."""
        return self._scanned[self.pointer + index]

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
