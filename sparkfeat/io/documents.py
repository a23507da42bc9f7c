"""The envelope of every JSON file that sparkfeat stores: a format name, a version and a checksum."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sparkfeat.errors import SparkfeatError
from sparkfeat.io.files import read_whole, reason
from sparkfeat.io.paths import Location


@dataclass(frozen=True)
class Format:
    """One kind of stored JSON file, and the newest version of it that this release knows."""

    name: str
    version: int

    def dump(self, body: dict[str, Any]) -> bytes:
        document = {"format": self.name, "version": self.version, **body}
        return json.dumps({**document, "checksum": _checksum(document)}, indent=1, allow_nan=False).encode()

    def parse(self, content: bytes | str, where: object) -> dict[str, Any]:
        """Returns the document, once its format, version and checksum are checked. `where` names it in errors."""
        try:
            document = json.loads(content)
        except ValueError as error:
            raise damaged(where, f"it is not whole JSON ({error})") from None
        if not isinstance(document, dict) or document.get("format") != self.name:
            raise SparkfeatError(f"{where} is not a {self.name} file. Check the path.")
        self.require_known(document.get("version"), where)
        stored_checksum = document.pop("checksum", None)
        if stored_checksum != _checksum(document):
            raise damaged(where, "its content does not match its checksum")
        return document

    def wrote(self, content: bytes) -> bool:
        """Whether a file was written in this format, though it may be damaged now."""
        return bool(re.search(rb'"format": ?"%s"' % re.escape(self.name).encode(), content))

    def require_known(self, version: object, where: object) -> None:
        if not isinstance(version, int) or not 1 <= version <= self.version:
            raise SparkfeatError(
                f"{where} has format version {version}, but this sparkfeat reads up to version "
                f"{self.version}. Upgrade to a newer sparkfeat."
            )


def read_stored(path: Location, writers: str) -> bytes:
    """Reads a file of a saved folder. `writers` names the calls that write such a folder, for the error."""
    with reading_stored(path, writers):
        return read_whole(path)


@contextlib.contextmanager
def reading_stored(path: Location, writers: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SparkfeatError(
            f"Cannot read {path}: {reason(error)}. Give the whole folder that {writers} wrote."
        ) from None


def damaged(where: object, how: str) -> SparkfeatError:
    return SparkfeatError(f"{where} is damaged: {how}. Restore it from a copy, or write it again.")


def _checksum(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
