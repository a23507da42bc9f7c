"""Reads YAML as people mean it: `1e-3` is a number, `no` is a word, and a repeated key is a mistake."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from sparkfeat.errors import SparkfeatError

_MAX_BYTES = 4 << 20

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
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} comes twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SparkfeatError(f"Cannot read {path}: {error.strerror}. Give the path of a YAML file.") from None
    if len(content) > _MAX_BYTES:
        raise SparkfeatError(f"{path} is over {_MAX_BYTES >> 20} MiB, so it is no configuration. Check the path.")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return yaml.load(text := content.decode("utf-16" if wide else "utf-8-sig"), _Loader)
    except UnicodeError:
        raise SparkfeatError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        has_hard_space = "\N{NO-BREAK SPACE}" in text
        way_out = "The file has no-break spaces: replace them with plain ones." if has_hard_space else "Mend the YAML."
        raise SparkfeatError(f"{path}{line}: {error.problem}. {way_out}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise SparkfeatError(f"{path} is not YAML ({str(error).splitlines()[0]}). Save it as UTF-8 text.") from None
