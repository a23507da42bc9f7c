"""A table that a configuration names, and whether it can be read without Spark's own readers."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sparkfeat.data.opening import open_source
from sparkfeat.files import changed_at, size_of
from sparkfeat.fitted import FittedFeatures
from sparkfeat.formats import WITHOUT_FILES, find_format, format_name
from sparkfeat.listing import TableFormatError, expand, match_files
from sparkfeat.paths import Location, locate


@dataclass(frozen=True)
class Table:
    name: str  # A path, a URL or the name of a catalog table, as it was written.
    options: dict[str, Any]  # For `read_input`.

    def __str__(self) -> str:
        return self.name

    @property
    def path(self) -> Location:
        return locate(self.name)

    @property
    def is_path(self) -> bool:
        return format_name(self.options.get("format")) not in WITHOUT_FILES

    @property
    def has_files(self) -> bool:
        """Whether Python finds any. For a store that Spark alone reads, it may lack the keys, and does not look."""
        is_ours = format_name(self.options.get("format")) in (None, "csv", "json", "tfrecord")
        may_look = self.is_path and (is_ours or isinstance(self.path, Path))
        return may_look and (self.path.exists() or bool(expand(self.path)))

    @property
    def plain_format(self) -> str | None:
        """The format, Parquet or TFRecord, if the files as they stand are the table."""
        if self.options or not self.has_files:
            return None
        try:
            found = find_format(self.path)
        except TableFormatError:
            return None
        return found if found == "tfrecord" or (found == "parquet" and self.path.exists()) else None

    def origin(self, fitted: FittedFeatures) -> str:
        """For a prepared dataset: digests of the content and of the name's spellings, parted by spaces."""
        names = [self.name, *([str(self.path)] if self.is_path else [])]
        return " ".join([self._content_digest(fitted), *map(_digest, names)])

    def is_origin(self, origin: str | None, fitted: FittedFeatures) -> bool:
        """The raw files need not be on the machine that trains. `write_dataset` records no name."""
        content, *names = (origin or "").split(" ")
        if self.has_files:
            return content == self._content_digest(fitted)
        return content.startswith(self._options_digest) and (not names or _digest(self.name) in names)

    def _content_digest(self, fitted: FittedFeatures) -> str:
        """One of the options if there are any, and then one of the files."""
        if self.plain_format:
            return open_source(self.path, fitted, ()).digest
        try:
            files = match_files(self.path) if self.has_files else []
        except TableFormatError:
            files = sorted(self.path.iterdir())  # A commit changes the folder of the table's log.
        return self._options_digest + _digest([(file.name, size_of(file), changed_at(file)) for file in files])

    @property
    def _options_digest(self) -> str:
        return _digest([self.options, None if self.is_path else self.name]) if self.options else ""


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
