"""A table that a configuration names, and whether it can be read without Spark's own readers."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from sparkfeat.data.opening import open_source
from sparkfeat.files import changed_at, size_of
from sparkfeat.fitted import FittedFeatures
from sparkfeat.formats import find_format
from sparkfeat.listing import TableFormatError, expand, match_files
from sparkfeat.paths import Location, locate

_LISTED = (None, "csv", "tsv", "json", "jsonl", "tfrecord")  # For a named format of Spark's, Python may lack the keys.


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
    def has_files(self) -> bool:
        return self.options.get("format") in _LISTED and (self.path.exists() or bool(expand(self.path)))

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

    def digest(self, fitted: FittedFeatures) -> str:
        """It changes with the options, and with the files if they are the table."""
        if self.plain_format:
            return open_source(self.path, fitted, ()).digest
        try:
            files = match_files(self.path) if self.has_files else []
        except TableFormatError:
            files = []
        stamps = [(file.name, size_of(file), changed_at(file)) for file in files] or self.name
        return hashlib.sha256(json.dumps([self.options, stamps], sort_keys=True).encode()).hexdigest()
