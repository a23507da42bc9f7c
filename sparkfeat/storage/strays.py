"""Tells from a table's file names that rows are there twice, or are missing: backups, unfinished files and shards.

a.csv.bak beside a.csv          left out
a.csv.bak with no a.csv         refused, since it may hold the only copy of its rows
a - Copy.csv beside a.csv       refused
a (1).csv beside a.csv          refused if both begin with the same bytes, and otherwise read
train-00000-of-00002 alone      refused, since a shard is missing
"""

import re
from collections.abc import Callable, Collection, Iterator

import pyarrow as pa

from sparkfeat.errors import NoTableError
from sparkfeat.storage.files import open_stream
from sparkfeat.storage.paths import Location

# What editors, sync tools and browsers put after a file's name.
_BACKUP_WORDS = r"bak\d*|bk|bkp|bck|backup|orig|original|old|prev|save|sav|swp|swo|copy|rej|~\d+~"
_UNFINISHED_WORDS = "tmp|temp|part|partial|filepart|crdownload|crswap|opdownload|download|inprogress|incomplete|aria2"
_ENDING = re.compile(
    rf"(?P<original>.+?)(~|[._-]({_BACKUP_WORDS}|{_UNFINISHED_WORDS})(?P<stamp>[._-]\d[\d._T-]*)?)(\.gz|\.bz2)?",
    re.IGNORECASE,
)
_EDITORS_FILE = re.compile(r"#.+#|~\$.+")  # Emacs saves drafts so, and Excel its locks.
_DATA_FILE = re.compile(r".+\.(csv|tsv|txt|jsonl?|ndjson|parquet|orc|avro|tfrecords?)(\.gz|\.bz2)?", re.IGNORECASE)

# Such a name says that it is a copy: `a - Copy.csv`, `Copy of a.csv`, `a_backup.csv` or `a.old.csv`.
_COPY_MARK = re.compile(
    r"^copy of |( - | |_|-)(copy|backup|bak)( ?\(?\d+\)?)?(?=\.|$)| \([^()]*copy[^()]*\)|"
    rf"\.({_BACKUP_WORDS}|tmp|temp)(?=\.)",
    re.IGNORECASE,
)
# Such a name may be that of a copy or of other rows: `a (1).csv`, `a 2.csv`, `a_old.csv`, `a.csv.1` or `a.csv.gz`.
_DOUBTFUL_MARKS = (
    re.compile(r" ?\(\d+\)| \d(?=\.)|[ _-](old|orig|original|prev|tmp|temp)(?=\.)"),
    re.compile(r"\.[^.]+$"),
)
_BACKUP_FOLDER = re.compile(rf"({_BACKUP_WORDS}|archive)s?", re.IGNORECASE)
_COMPARED_BYTES = 64 << 10

_SHARD = re.compile(r"(?P<prefix>.*?)(?P<number>\d{1,9})(?P<of>[-_]of[-_])(?P<total>\d{1,9})(?P<suffix>\D.*)?")
_SHARD_PREFIX = re.compile(r"(part|shard|chunk|train|test|valid|validation|data)[-_.]?$", re.IGNORECASE)


def without_backups(files: Collection[Location], root: Location) -> set[Location]:
    """The files at `root`, less those like `a.csv.bak` and `a.csv.part` that stand beside their `a.csv`.

    Where it cannot be told whether such a file's rows belong to the table, it is refused.
    """
    kept = set(files) - set(_backups_among(files))
    kept = {file for file in kept if not _EDITORS_FILE.fullmatch(file.name)} or kept
    _refuse_lone_backups(kept, root)
    _refuse_copies(kept)
    _refuse_folder_copies(kept, root)
    return kept


def refuse_backups(files: Collection[Location]) -> None:
    """For the files that another reader has chosen, such as those of a DataFrame."""
    for backup, original in sorted(_backups_among(files).items()):
        raise NoTableError(
            f"The data reads {backup} beside {original.name!r}, so rows are there twice. "
            "Move that file away, or give the table's path to sf.fit or read_input."
        )


def require_all_shards(files: Collection[Location], is_wanted: Callable[[Location], bool]) -> None:
    """Refuses a gap among names such as `train-00002-of-00003`, which say how many files there are.

    `is_wanted` tells whether a missing file would have been read, since a pattern may choose some of them.
    """
    sets: dict[tuple[str, int], dict[Location, dict[int, re.Match[str]]]] = {}  # By prefix and total, then by folder.
    for file in sorted(files):
        shard = _SHARD.fullmatch(file.name)
        # `week-1-of-52.csv` promises no further files.
        if shard and (shard["total"].startswith("0") or _SHARD_PREFIX.search(shard["prefix"])):
            folders = sets.setdefault((shard["prefix"], int(shard["total"])), {})
            folders.setdefault(file.parent, {})[int(shard["number"])] = shard
    for (_, total), folders in sets.items():
        numbers = [number for shards in folders.values() for number in shards]
        if len(numbers) == len(set(numbers)) == total:  # One whole set, which may be spread over folders.
            continue
        for folder, shards in folders.items():
            for name in _missing_shards(shards, total):
                if is_wanted(folder / name):
                    raise NoTableError(
                        f"{folder} lacks {name!r}, so rows are missing. Restore it. To read only some of the "
                        f"{total:,} shards, give a pattern that matches only those, or rename them."
                    )


def _backups_among(files: Collection[Location]) -> dict[Location, Location]:
    """Maps each backup or unfinished copy to its original, if that is among the files too."""
    present = set(files)
    by_stem = {(file.parent, file.name.partition(".")[0]): file for file in files if _DATA_FILE.fullmatch(file.name)}
    found = {}
    for file in files:
        for name in _without_endings(file.name):
            if file.with_name(name) in present:
                found[file] = file.with_name(name)
            elif (file.parent, name) in by_stem and not _DATA_FILE.fullmatch(file.name):  # `a.bak` beside `a.csv`.
                found[file] = by_stem[file.parent, name]
    return found


def _missing_shards(shards: dict[int, re.Match[str]], total: int) -> Iterator[str]:
    example = next(iter(shards.values()))
    first = 1 if total in shards and 0 not in shards else 0  # Some writers count from 1.
    for number in range(first, first + total):
        if number not in shards:
            padded = str(number).zfill(len(example["number"]))
            yield example["prefix"] + padded + example.string[example.start("of") :]


def _without_endings(name: str) -> Iterator[str]:
    """Yields `a.csv.bak` and then `a.csv` for `a.csv.bak~`."""
    while ending := _ENDING.fullmatch(name):
        name = ending["original"]
        # `sales_old` and `data.part-0001` are ordinary names. `a.csv_old` and `a.csv.bak.1` are not.
        is_plain = ending.string[len(name)] in ".~" and not ending["stamp"]
        is_numbered_part = ending["stamp"] and ending.string[len(name) + 1 :].lower().startswith("part")
        if is_numbered_part or not (is_plain or _DATA_FILE.fullmatch(name)):
            return
        yield name


def _refuse_lone_backups(files: Collection[Location], root: Location) -> None:
    """A table may have such names throughout: Dask calls its files `0.part`, and a pattern may be `*.bak`."""
    originals = {file: names[-1] for file in files if (names := list(_without_endings(file.name)))}
    for file, original in sorted(originals.items()):
        if len(originals) < len(files) or (_DATA_FILE.fullmatch(original) and root.is_dir()):
            raise NoTableError(
                f"{file} is named like a backup or an unfinished file, but there is no whole {original!r} beside it. "
                "If its rows are whole and belong to the table, rename it. Otherwise move it away."
            )


def _refuse_copies(files: Collection[Location]) -> None:
    for file in sorted(files):
        for mark in (_COPY_MARK, *_DOUBTFUL_MARKS):
            name = mark.sub("", file.name)
            original = file.parent / name
            if name != file.name and original in files and (mark is _COPY_MARK or _begin_alike(file, original)):
                raise _copy_error(file, original)
        above = file.parent.parent / file.name
        if _BACKUP_FOLDER.fullmatch(file.parent.name) and above in files and _begin_alike(file, above):
            raise _copy_error(file, above)


def _refuse_folder_copies(files: Collection[Location], root: Location) -> None:
    depth = len(root.parts) - 1
    parents = {file.parent for file in files}
    folders = {folder for parent in parents for folder in (parent, *parent.parents) if len(folder.parts) > depth}
    for folder in sorted(folders):
        names = list(_without_endings(folder.name))
        if "=" not in folder.name:  # `kind=db_backup` is an ordinary partition.
            names.append(_COPY_MARK.sub("", folder.name))
        for name in names:
            if name != folder.name and folder.parent / name in folders:
                raise _copy_error(folder, folder.parent / name)


def _begin_alike(*files: Location) -> bool:
    """Whether one file's content starts as the other's does, once they are decompressed."""
    starts = []
    for file in files:
        try:
            with open_stream(file) as stream:
                starts.append(bytes(stream.read(_COMPARED_BYTES)))
        except (OSError, pa.ArrowException):  # Its reader names it.
            return False
    shorter, longer = sorted(starts, key=len)
    return bool(shorter) and longer.startswith(shorter)


def _copy_error(copy: Location, original: Location) -> NoTableError:
    return NoTableError(
        f"{copy} seems to be a copy of {original.name!r}, so rows would be read twice. "
        "Move one away. If they hold different rows, give one another name."
    )
