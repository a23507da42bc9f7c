"""Finds the files at a path, matches them with their saved schemas, and notices what is lost."""

import re
from collections.abc import Iterator

from sparkfeat.errors import SparkfeatError, listed, warn
from sparkfeat.io.files import read_whole
from sparkfeat.io.listing import SCHEMA_BESIDE, TFRECORD_SCHEMA, belongs, is_unfinished, list_table, unfinished
from sparkfeat.io.paths import Location
from sparkfeat.tfrecord.catalog import FORMAT, Catalog, combine, scan, schema_beside, stamp
from sparkfeat.tfrecord.decoding import Wanted

_PART = re.compile(r"part-\d+-[0-9a-f]{16}\.")


def find_files(root: Location) -> dict[Location, Catalog | None]:
    """Each file in order, with what was saved about it."""
    paths = list_table(root, with_empty=True).files  # An emptied file may have lost its records.
    saved: dict[Location, tuple[Location, Catalog]] = {}
    for folder in dict.fromkeys(path.parent for path in paths):
        written = dict(_read_saved(folder / TFRECORD_SCHEMA))
        saved |= written
        if is_unfinished(folder):  # Parts that the schema does not list may be only some of their write.
            if not written:
                raise unfinished(folder)
            paths = [path for path in paths if path.parent != folder or path in written or not _PART.match(path.name)]
        _warn_of_lone_schemas(folder, root)
        for path in written:
            if belongs(path, root):
                stamp(path)  # It refuses a file that is gone.
    _warn_of_missing_shards(paths, root)
    for path in paths:
        saved |= dict(_read_saved(schema_beside(path)))
    return {path: _if_unchanged(*saved[path]) if path in saved else None for path in paths}


def open_catalog(root: Location, is_wanted: Wanted = lambda key: True) -> Catalog:
    return combine(
        saved.only(is_wanted) if saved else scan(path, is_wanted) for path, saved in find_files(root).items()
    )


def _warn_of_lone_schemas(folder: Location, root: Location) -> None:
    """It is no error, because the file may have been deleted or renamed on purpose."""
    names = set() if root.is_file() else {path.name for path in folder.iterdir()}
    described = sorted(found[1] for found in map(SCHEMA_BESIDE.fullmatch, names) if found)
    if lost := [name for name in described if name not in names and belongs(folder / name, root)]:
        warn(
            f"{folder} has a schema for {listed(lost, 3)}, but not the file, so rows may be missing. "
            f"Restore what is lost, or delete {schema_beside(folder / lost[0]).name}."
        )


def _warn_of_missing_shards(paths: list[Location], root: Location) -> None:
    """Names such as `train-00002-of-00003` say how many files there should be."""
    found: dict[tuple[Location, str, int, str], set[int]] = {}
    for path in paths:
        if parts := re.fullmatch(r"(.*-)(\d{5})(-of-(\d{5}).*)", path.name):
            found.setdefault((path.parent, parts[1], int(parts[4]), parts[3]), set()).add(int(parts[2]))
    for (folder, before, count, after), numbers in found.items():
        absent = (folder / f"{before}{n:05}{after}" for n in range(1, count) if n not in numbers)
        first = [] if 0 in numbers or count in numbers else [folder / f"{before}00000{after}"]  # Some count from 1.
        if missing := [path.name for path in [*first, *absent] if belongs(path, root)]:
            warn(f"{folder} lacks {listed(missing, 3)}, so rows are missing. Restore what is lost.")


def _read_saved(document: Location) -> Iterator[tuple[Location, tuple[Location, Catalog]]]:
    if document.is_file():
        whole = Catalog.from_json(FORMAT.parse(read_whole(document), document), document.parent)
        yield from ((file.path, (document, Catalog(whole.shapes, [file], file.rows, True))) for file in whole.files)


def _if_unchanged(document: Location, saved: Catalog) -> Catalog:
    """Other software may have replaced the file. But a cut between two records shows only in their number."""
    (file,) = saved.files
    if stamp(file.path) == file.stamp:
        return saved
    found = scan(file.path)
    if found.rows < saved.rows:
        raise SparkfeatError(
            f"{file.path} was written with {saved.rows:,} records, but has {found.rows:,}. "
            f"Restore it. If it was replaced on purpose, delete {document}."
        )
    return found
