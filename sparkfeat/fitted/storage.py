"""The stored form of fitted features: `features.json`, and a file for each vocabulary and table.

Such a file is named after its content, and `features.json` is replaced last. So a save never changes
a file that the save before it needs.

The fingerprint is stored too, so its definition is here: a hash of the `identity` of each feature.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkfeat.errors import SparkfeatError, suggest
from sparkfeat.features.base import Fit
from sparkfeat.features.specs import from_spec, to_spec
from sparkfeat.statistics.keys import CountKeys
from sparkfeat.statistics.measured import Distribution, Statistics
from sparkfeat.statistics.numbers import just_above
from sparkfeat.storage.commit import replace_files
from sparkfeat.storage.delta_versions import Snapshot
from sparkfeat.storage.files import Content, Format, damaged, read_if_there, read_stored
from sparkfeat.storage.listing import VOCABULARY_FILE
from sparkfeat.storage.paths import Location
from sparkfeat.vocabulary.mapped import ABSENCES, MappedCounts, MappedVocabulary
from sparkfeat.vocabulary.mapped_file import MappedFile
from sparkfeat.vocabulary.memory import Vocabulary

FORMAT = Format("sparkfeat.features", 8)
MANIFEST = "features.json"

Reader = Callable[[str], bytes]  # From a file's name to its content.
Finder = Callable[[str], Location]  # From the name of a mapped file to the folder that holds it.

_COUNTS = ("rows", "nulls", "observed", "counted")


@dataclass(frozen=True)
class Lineage:
    ancestors: tuple[str, ...]  # The fingerprints of the fits that this one comes from, oldest first.
    first_cardinalities: dict[str, int]  # By table. Embedding widths derive from these.
    derivation: dict[str, Any] | None = None  # The stages and the period of time that a job made the fitted rows with.
    snapshot: Snapshot | None = None  # The version of a Delta table that the latest fit, update or refit read.
    storage_dir: str | None = None  # Where it wrote mapped vocabularies, and where the next update or refit will.
    # By feature, the `short_digest` of each identity that it had before. A selection has these, but no `ancestors`.
    earlier_identities: dict[str, list[str]] = field(default_factory=dict)
    is_refitted: bool = False  # Whether the latest step was a refit, so that all the counts are of one table.


def dump(
    fits: Sequence[Fit], lineage: Lineage, reading: dict[str, Any], fingerprint: str
) -> dict[str, bytes | MappedFile]:
    """The content of each file, with the manifest last."""
    sharing: dict[Vocabulary, list[Fit]] = {}
    for fit in fits:
        if fit.statistics.vocabulary is not None:
            sharing.setdefault(fit._vocabulary, []).append(fit)

    files: dict[str, bytes | MappedFile] = {}
    vocabularies, links = [], {}
    for index, (vocabulary, members) in enumerate(sharing.items()):
        counts = {_counts_name(fit, member): fit.statistics.counts for member, fit in enumerate(members)}
        if isinstance(vocabulary, MappedVocabulary):
            files[vocabulary.file.path.name] = vocabulary.file
            vocabularies.append(vocabulary.to_json())
        else:
            numbers = counts if vocabulary.absences is None else counts | {ABSENCES: vocabulary.absences[:]}
            content = _as_parquet({"key": vocabulary.keys, **numbers}, repeating=list(numbers))
            files[_file_name(content)] = content
            vocabularies.append({"file": _file_name(content), "distinct": vocabulary.distinct})
        for fit, column in zip(members, counts, strict=True):
            links[fit] = {"index": index, "counts": column}

    tables = {}
    for fit in fits:
        if fit.table is not None:
            content = _as_parquet({"value": fit.table.ravel()}, repeating=["value"])
            files[_file_name(content)] = content
            tables[fit] = {"file": _file_name(content), "shape": fit.table.shape}

    features = [
        {
            "feature": to_spec(fit.feature),
            "parameters": fit.parameters,
            "exact": fit.is_exact,
            "composes": fit.composes,
            "types": fit.statistics.types,
            **{name: getattr(fit.statistics, name) for name in _COUNTS},
            "empty": fit.statistics.empty,
            "spelled_numbers": fit.statistics.spelled_numbers,
            "null_texts": fit.statistics.null_texts,
            "cells": fit.statistics.cells,
            "vocabulary": links.get(fit),
            "table": tables.get(fit),
            "counting": _stored_counting(fit._counting) if fit._counting else None,
            "distributions": [_stored(distribution) for distribution in fit.statistics.distributions],
            **_stored_for_refits(fit.statistics),
        }
        for fit in fits
    ]
    body = {"fingerprint": fingerprint, "lineage": asdict(lineage), "reading": reading, "vocabularies": vocabularies}
    return {**files, MANIFEST: FORMAT.dump({**body, "features": features})}


def parse(read: Reader, find: Finder, where: str) -> tuple[list[Fit], Lineage, dict[str, Any]]:
    document = FORMAT.parse(read(MANIFEST), f"{where}/{MANIFEST}")
    vocabularies = [_vocabulary(entry, read, find, where) for entry in document["vocabularies"]]

    fits = []
    for entry in document["features"]:
        link = entry["vocabulary"]
        vocabulary, counts = vocabularies[link["index"]] if link else (None, {})
        first = entry.get("first_distributions")
        statistics = Statistics(
            types=tuple(entry["types"]),
            **{name: entry[name] for name in _COUNTS},
            vocabulary=vocabulary,
            counts=counts[link["counts"]] if link else None,
            distributions=tuple(map(_distribution, entry["distributions"])),
            first_distributions=None if first is None else tuple(map(_distribution, first)),
            target_classes=tuple(entry.get("target_classes", ())),
            spelled_numbers=entry.get("spelled_numbers", {}),
            null_texts=entry.get("null_texts", {}),
            cells=entry.get("cells"),
            empty=entry.get("empty"),
            counting=CountKeys(**entry["counting"]) if entry.get("counting") else None,
        )
        numbers = None
        if stored := entry.get("table"):
            numbers = _read_parquet(read, stored["file"], where)["value"].to_numpy().reshape(stored["shape"])
        feature = from_spec(entry["feature"])
        is_exact, composes = entry.get("exact", True), entry.get("composes", False)
        fits.append(Fit(feature, statistics, entry["parameters"], is_exact, numbers, composes))
    lineage = document["lineage"]
    snapshot = Snapshot.of(lineage.get("snapshot"))
    origin = Lineage(**(lineage | {"ancestors": tuple(lineage["ancestors"]), "snapshot": snapshot}))
    return fits, origin, document.get("reading", {})


def write_folder(folder: Location, files: Mapping[str, Content]) -> None:
    replace_files(folder / MANIFEST, FORMAT, _listed_files, files)


def files_within(root: Location, name: str) -> list[str]:
    """The files of the features in the folder `name` of `root`, by their paths from `root`."""
    try:
        vocabularies = _listed_files(json.loads(read_if_there(root / name / MANIFEST) or b""))
    except (ValueError, KeyError, TypeError):  # A damaged manifest lists nothing.
        vocabularies = []
    return [f"{name}/{file}" for file in [*vocabularies, MANIFEST]]


def _listed_files(document: Mapping[str, Any]) -> list[str]:
    tables = filter(None, (entry.get("table") for entry in document["features"]))
    return list(dict.fromkeys(entry["file"] for entry in [*document["vocabularies"], *tables]))


def _counts_name(fit: Fit, member: int) -> str:
    """A mapped file is kept as it is, so it may have the counts of features that were not selected."""
    counts = fit.statistics.counts
    return counts.name if isinstance(counts, MappedCounts) else f"count_{member}"


def _vocabulary(entry: dict[str, Any], read: Reader, find: Finder, where: str) -> tuple[Vocabulary, dict[str, Any]]:
    """With its columns of counts, by name."""
    if "mapped" not in entry:
        table = _read_parquet(read, entry["file"], where)
        counts = {name: table[name].to_numpy() for name in table.column_names[1:]}
        absences = counts.pop(ABSENCES, None)
        return Vocabulary(table["key"].combine_chunks(), entry["distinct"], absences), counts
    if not VOCABULARY_FILE.fullmatch(entry["file"]):
        raise damaged(f"{where}/{MANIFEST}", f"it names the file {entry['file']!r}")
    mapped = MappedVocabulary.from_json(entry, find(entry["file"]))
    return mapped, {counts.name: counts for counts in mapped.counts}


def _as_parquet(columns: Mapping[str, Any], repeating: list[str]) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, compression="zstd", use_dictionary=repeating)
    return bytes(sink.getvalue().to_pybytes())


def _read_parquet(read: Reader, name: str, where: str) -> pa.Table:
    if not VOCABULARY_FILE.fullmatch(name) or _file_name(content := read(name)) != name:
        raise damaged(f"{where}/{name}", "its content does not match its checksum")
    return pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)


def read_file(folder: Location, name: str) -> bytes:
    return read_stored(folder / name, "FittedFeatures.save or `sparkfeat fit`")


def _file_name(content: bytes) -> str:
    return f"vocabulary-{hashlib.sha256(content).hexdigest()[:32]}.parquet"


def _stored_counting(counting: CountKeys) -> dict[str, Any]:
    return {name: value for name, value in asdict(counting).items() if name != "histories"}


def _stored_for_refits(statistics: Statistics) -> dict[str, Any]:
    stored: dict[str, Any] = {"target_classes": statistics.target_classes} if statistics.target_classes else {}
    if statistics.first_distributions is not None:
        stored["first_distributions"] = list(map(_stored, statistics.first_distributions))
    return stored


def _stored(distribution: Distribution) -> dict[str, Any]:
    """Without the ranks, which the parameters hold."""
    return {name: value for name, value in vars(distribution).items() if name != "ranks"}


def _distribution(entry: dict[str, Any]) -> Distribution:
    if "edges" not in entry:
        entry = {**entry, **_deciles_of_version_1(np.array(entry["grid"]), entry["at_or_below"])}
    tuples: dict[str, Any] = {name: tuple(value) for name, value in entry.items() if isinstance(value, list)}
    return Distribution(**(entry | tuples))


def _deciles_of_version_1(grid: np.ndarray, at_or_below: list[int]) -> dict[str, list[Any]]:
    """It has an estimated count at each quantile of the grid.

    A decile may be a value of the data, whose logarithm differs in its last digit from one processor to another. So its
    edge lies a little above it, though never more than a hundredth of the way to the next quantile.
    """
    counts = dict(zip(grid[10::10], at_or_below[10::10], strict=True))
    del counts[grid[-1]]
    deciles = np.array(list(counts))
    room = grid[np.searchsorted(grid, deciles, "right")] / 100 - deciles / 100
    return {"edges": np.minimum(just_above(deciles), deciles + room).tolist(), "at_or_below": list(counts.values())}


def chosen_names(names: str | Iterable[str], declared: Sequence[str]) -> list[str]:
    """The names in the order of `declared`. A text is one name."""
    wanted = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not wanted:
        raise SparkfeatError(f"No feature is named. {suggest('', declared)}")
    for name in wanted:
        if not isinstance(name, str) or name not in declared:
            raise SparkfeatError(f"No feature is called {name!r}. {suggest(name, declared)}")
    return [name for name in declared if name in wanted]


def identity(fit: Fit) -> str:
    """All that decides how one feature encodes, as JSON."""
    digest = None if fit.statistics.vocabulary is None else fit._vocabulary.digest
    return json.dumps([to_spec(fit.feature, encoding_only=True), fit.parameters, digest], sort_keys=True)


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def fingerprint_of(identities: Iterable[str]) -> str:
    """The SHA-256 of the JSON list of these."""
    return hashlib.sha256(f"[{', '.join(identities)}]".encode()).hexdigest()
