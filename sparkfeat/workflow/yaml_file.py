"""Reads YAML as people mean it: `1e-3` is a number, `no` is a word, and a repeated key is a mistake."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sparkfeat.errors import SparkfeatError

_MAX_BYTES = 4 << 20

# The unquoted values that are not text. PyYAML's own rules would also read `no` as false and `010` as 8.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?|[-+]?\.inf",
    "merge": "<<",
}


class _Loader(yaml.SafeLoader):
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


def read_yaml(path: Path) -> Any:
    document, _ = read_yaml_with_place(path)
    return document


def read_yaml_with_place(path: Path) -> tuple[Any, Place]:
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
