"""Finds the files at a path, matches them with their saved schemas, and notices what is lost."""

import re
from collections.abc import Iterator

from sparkfeat.errors import SparkfeatError, listed
from sparkfeat.io.files import read_whole
from sparkfeat.io.listing import SCHEMA_BESIDE, TFRECORD_SCHEMA, belongs, is_unfinished, list_table, unfinished
from sparkfeat.io.paths import Location
from sparkfeat.tfrecord.catalog import FORMAT, Catalog, combine, scan, schema_beside, stamp
from sparkfeat.tfrecord.decoding import Wanted

_PART = re.compile(r"part-\d+-[0-9a-f]{16}\.")


def find_files(root: Location) -> dict[Location, Catalog | None]:
    """Maps each file, in order, to its catalog if a schema was saved for it, and otherwise to None."""
    paths = list_table(root, with_empty=True).files  # An emptied file may have lost its records.
    saved: dict[Location, tuple[Location, Catalog]] = {}
    for folder in dict.fromkeys(path.parent for path in paths):
        written = dict(_read_saved(folder / TFRECORD_SCHEMA))
        saved |= written
        if is_unfinished(folder):  # Parts that the schema does not list may be only some of their write.
            if not written:
                raise unfinished(folder)
            paths = [path for path in paths if path.parent != folder or path in written or not _PART.match(path.name)]
        _refuse_lone_schemas(folder, root)
        for path in written:
            if belongs(path, root):
                stamp(path)  # It refuses a file that is gone.
    for path in paths:
        saved |= dict(_read_saved(schema_beside(path)))
    return {path: _current_catalog(*saved[path]) if path in saved else None for path in paths}


def open_catalog(root: Location, is_wanted: Wanted = lambda key: True) -> Catalog:
    """The catalog of all the files at `root`. Files with no saved schema are scanned."""
    files = find_files(root)
    catalogs = (saved.only(is_wanted) if saved else scan(path, is_wanted) for path, saved in files.items())
    return combine(catalogs)


def _refuse_lone_schemas(folder: Location, root: Location) -> None:
    """Refuses a schema whose file is gone."""
    names = set() if root.is_file() else {path.name for path in folder.iterdir()}
    described = sorted(match[1] for match in map(SCHEMA_BESIDE.fullmatch, names) if match)
    lost = [name for name in described if name not in names and belongs(folder / name, root)]
    if lost:
        raise SparkfeatError(
            f"{folder} has a schema for {listed(lost, 3)}, but not the file, so rows are missing. "
            f"Restore it. If it was removed on purpose, delete {schema_beside(folder / lost[0]).name}."
        )


def _read_saved(document: Location) -> Iterator[tuple[Location, tuple[Location, Catalog]]]:
    """Yields each file that a saved schema lists, with the schema's path and a catalog of that file alone."""
    if document.is_file():
        whole = Catalog.from_json(FORMAT.parse(read_whole(document), document), document.parent)
        for file in whole.files:
            yield file.path, (document, Catalog(whole.shapes, [file], file.rows, is_ordered=True))


def _current_catalog(document: Location, saved: Catalog) -> Catalog:
    """Returns the saved catalog, or a new scan if other software has replaced the file.

    It refuses a file with fewer records than were saved: a cut between two records shows in no other way.
    """
    (file,) = saved.files
    if stamp(file.path) == file.stamp:
        return saved
    scanned = scan(file.path)
    if scanned.rows < saved.rows:
        raise SparkfeatError(
            f"{file.path} was written with {saved.rows:,} records, but has {scanned.rows:,}. "
            f"Restore it. If it was replaced on purpose, delete {document}."
        )
    return scanned
