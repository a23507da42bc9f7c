"""The parts of embedding tables that need no framework, for torch, TorchRec and Keras to share.

In order: the widths of the tables and the checks of their options; what a module keeps of its fitted features
(`FeatureRecord`); where a tower finds its features among all (`Selection`); matching pretrained vectors to rows; and
relating updated or refitted features to those that built a model, so that it can grow.
"""

import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from sparkfeat.columns.arrays import as_array, as_mask, is_pandas
from sparkfeat.columns.keys import distinct_keys, first_repeat, murmur3, plain_keys, read_listed
from sparkfeat.columns.numbers import FLOAT32_MAX, read_matrix
from sparkfeat.columns.text import composed
from sparkfeat.columns.types import element, type_name
from sparkfeat.errors import SparkfeatError, one_of, suggest, whole_number
from sparkfeat.features.base import Fit
from sparkfeat.features.outputs import Numbers, Output
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitted.layout import Layout
from sparkfeat.fitted.storage import fingerprint_of, identity, short_digest
from sparkfeat.statistics.keys import CountKeys
from sparkfeat.vocabulary.memory import ABSENT, FREE, Vocabulary, index_chunks, unknown_ids

Dim = int | Mapping[str, int] | Callable[[int], int] | None
_Columns = dict[str, dict[int, list[int]]]

INITIAL_DEVIATION = 0.02
PLAIN_POOLINGS = ("mean", "sum", "max")  # These have no weights.
POOLINGS = (*PLAIN_POOLINGS, "transformer")
# The defaults of the networks. They are here so that a configuration can be read without torch.
HIDDEN = (256, 128)
DROPOUT = 0.1
ENSEMBLE_HIDDEN = (128, 128)
MEMBERS = 8


def default_width(cardinality: int) -> int:
    """Returns twice the fourth root of the cardinality, rounded up to a power of two, and at most 64.

    Tables of one width share a look-up, so rounding to few widths makes a model faster.
    """
    return min(64, 2 ** math.ceil(math.log2(2 * cardinality**0.25)))


def table_widths(fitted: FittedFeatures, dim: Dim) -> dict[str, int]:
    """Returns the width of each table, by the table's name."""
    given = _given_widths(fitted, dim) if isinstance(dim, Mapping) else {}
    rule = default_width if dim is None or isinstance(dim, Mapping) else dim
    widths: dict[str, int] = {}
    for ids in fitted.layout.embedded:
        if ids.table in widths:
            continue
        if ids.table in given:
            width = given[ids.table]
        elif callable(rule):  # It gets the cardinality of the first fit, so that an update changes no width.
            width = rule(fitted._lineage.first_cardinalities[ids.table])
        else:
            width = rule
        widths[ids.table] = whole_number(f"The dim of {ids.name!r}", width, 1)
    return widths


def _given_widths(fitted: FittedFeatures, dim: Mapping[str, int]) -> dict[str, int]:
    """Turns widths by a feature's or a vocabulary's name into widths by the table's name."""
    table_of = {ids.table: ids.table for ids in fitted.layout.embedded}
    table_of |= {ids.name: ids.table for ids in fitted.layout.embedded}
    widths: dict[str, int] = {}
    for name, width in dim.items():
        if name not in table_of:
            raise SparkfeatError(f"dim names {name!r}, which has no embedding. {suggest(name, table_of)}")
        table = table_of[name]
        widths.setdefault(table, width)
        if widths[table] != width:
            raise SparkfeatError(
                f"Features that share the vocabulary {table!r} share a table, but dim gives them "
                f"the widths {widths[table]} and {width}. Give one width."
            )
    return widths


def table_bytes(fitted: FittedFeatures, dim: Dim) -> dict[str, int]:
    """Returns the bytes of each table as float32, keyed by a description for the error of `require_memory`."""
    widths = table_widths(fitted, dim)
    rows = {ids.table: ids.cardinality for ids in fitted.layout.embedded}
    return {
        f"the table {name!r}, of {rows[name]:,} rows of width {width:,}": 4 * rows[name] * width
        for name, width in widths.items()
    }


def require_memory(sizes: Mapping[str, int], copies: int = 1) -> None:
    """Refuses weights that cannot fit, before the system kills the process for them. Training needs several copies."""
    if not hasattr(os, "sysconf"):
        return
    needed = copies * sum(sizes.values())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        purpose = " to train" if copies > 1 else ""
        largest = max(sizes, key=sizes.__getitem__)
        raise SparkfeatError(
            f"The weights need {needed >> 30:,} GiB{purpose}, but this machine has {memory >> 30:,} GiB. "
            f"The largest is {largest}. Lower its oov_buckets, buckets or max_size, or the widths in dim and hidden."
        )


def pooling_by_name(
    pooling: str | Mapping[str, str], sequences: Mapping[str, object], choices: Collection[str] = PLAIN_POOLINGS
) -> dict[str, str]:
    """Checks the `pooling` option, and returns the pooling of each sequence."""
    if not isinstance(pooling, Mapping):
        return dict.fromkeys(sequences, one_of("pooling", pooling, choices))
    unknown = [name for name in pooling if name not in sequences]
    if unknown:
        name = unknown[0]
        raise SparkfeatError(f"pooling names {name!r}, which is no input sequence. {suggest(name, sequences)}")
    return {name: one_of(f"The pooling of {name!r}", pooling.get(name, "mean"), choices) for name in sequences}


@dataclass(frozen=True)
class Pooling:
    """How one sequence is reduced to a vector."""

    method: str
    followers: tuple[str, ...] = ()  # The sequences that are in step with it.
    candidate: str | None = None  # The column of `x_cat` that it attends to.

    @property
    def is_learnt(self) -> bool:
        return self.method not in PLAIN_POOLINGS or bool(self.followers) or self.candidate is not None


def plan_pooling(
    layout: Layout, pooling: str | Mapping[str, str], attend: Mapping[str, str] | None
) -> dict[str, Pooling]:
    """Checks those two options, and returns the pooling of each sequence that does not follow another."""
    sequences = layout.input_sequences
    methods = pooling_by_name(pooling, sequences, POOLINGS)
    attend = {} if attend is None else attend
    if not isinstance(attend, Mapping):
        raise SparkfeatError(f"attend must be a mapping such as {{'history': 'item'}}, but is {attend!r}.")
    candidates = [ids.name for ids in layout.ids]
    for name, candidate in attend.items():
        if name not in sequences:
            raise SparkfeatError(f"attend names {name!r}, which is no input sequence. {suggest(name, sequences)}")
        if candidate not in candidates:
            raise SparkfeatError(
                f"{name!r} cannot attend to {candidate!r}, which is no feature with one id a row. "
                f"{suggest(candidate, candidates)}"
            )

    followers: dict[str, list[str]] = {name: [] for name in sequences}
    for name, padder in sequences.items():
        if (leader := padder.steps.in_step_with) not in sequences:
            continue
        if name in attend or (isinstance(pooling, Mapping) and name in pooling and methods[name] != methods[leader]):
            raise SparkfeatError(
                f"{name!r} is in step with {leader!r}, and is pooled with it. Name {leader!r} instead."
            )
        followers[leader].append(name)
        del followers[name]
    return {name: Pooling(methods[name], tuple(own), attend.get(name)) for name, own in followers.items()}


def selected_pooling(whole: Mapping[str, Pooling], layout: Layout) -> dict[str, Pooling]:
    """The poolings of a selection, whose layout is given. It cannot part what is embedded together."""
    chosen = {*layout.input_sequences, *(ids.name for ids in layout.ids)}
    for name, pooling in whole.items():
        lists = [name, *pooling.followers]
        present = [own for own in lists if own in layout.input_sequences]
        missing = [own for own in [*lists, pooling.candidate] if own is not None and own not in chosen]
        if present and missing:
            raise SparkfeatError(f"{present[0]!r} is embedded together with {missing[0]!r}. Select both, or neither.")
    return {name: pooling for name, pooling in whole.items() if name in layout.input_sequences}


def learnt_sequences(poolings: Mapping[str, Pooling]) -> set[str]:
    return {own for name, pooling in poolings.items() if pooling.is_learnt for own in (name, *pooling.followers)}


def other_weights(stored: str, fingerprint: str) -> SparkfeatError:
    """Returns the error for a checkpoint whose fingerprint, `stored`, is not the model's."""
    return SparkfeatError(
        f"The checkpoint was trained with other fitted features (fingerprint {stored[:12]}, not {fingerprint[:12]}), "
        "so its rows stand for other values. Build the model from the features that were saved with it."
    )


@dataclass(frozen=True)
class FeatureRecord:
    """What a module keeps of one fitted feature. It holds no kind, so a user's pickle of the module needs none."""

    identity: str  # Its part of a fingerprint.
    outputs: tuple[Output, ...]
    vocabulary: Vocabulary | None
    fitted_type: str  # Of one value.
    is_exact: bool  # These three are as in `Fit`.
    composes: bool
    reused_ids: str | None = None


def records_of(fitted: FittedFeatures) -> dict[str, FeatureRecord]:
    """By the feature's name."""
    records = {}
    for fit, fit_identity in zip(fitted.fits, fitted._identities, strict=True):
        outputs = tuple(fit._outputs)
        fitted_type = element(fit.statistics.types[0])
        records[fit.feature.name] = FeatureRecord(
            fit_identity, outputs, fit.statistics.vocabulary, fitted_type, fit.is_exact, fit.composes, fit._reused_ids
        )
    return records


def layout_of(records: Mapping[str, FeatureRecord]) -> Layout:
    reused_ids = {name: record.reused_ids for name, record in records.items() if record.reused_ids is not None}
    return Layout([output for record in records.values() for output in record.outputs], reused_ids=reused_ids)


@dataclass(frozen=True)
class Selection:
    """Where a module for some of the features finds them, in the batches and the weights of all the features.

    If `x_cat` has the columns user, film and genre, a tower for film and genre has `columns["x_cat"] == {3: [1, 2]}`.
    """

    # For `x_cat` and `x_num`: by the width of a wider batch that it takes, its own columns there. Each wider batch has
    # the columns of the narrower ones, so two of one width are alike.
    columns: _Columns
    number_columns: list[int]  # Its columns of the module that embeds the numbers.
    fingerprints: tuple[str, ...]  # Of the features that make the wider batches.
    shared_tables: tuple[str, ...]  # Those that other features use too.

    @classmethod
    def of(
        cls, own: Layout, whole: Layout, fingerprint: str, earlier: "Selection | None", learnt: Collection[str]
    ) -> "Selection":
        """`whole`, `fingerprint` and `learnt` are those of the module that is selected from, which may be one too."""
        columns = _columns_in(own, whole)
        numbers = {number for number, _ in number_grids(own)}
        indices = [index for index, (number, _) in enumerate(number_grids(whole, learnt)) if number in numbers]
        names = {ids.name for ids in own.embedded}
        others = {ids.table for ids in whole.embedded if ids.name not in names}
        fingerprints: tuple[str, ...] = (fingerprint,)
        if earlier:
            for key, by_width in earlier.columns.items():
                [picks] = columns[key].values()
                columns[key] |= {width: [wider[pick] for pick in picks] for width, wider in by_width.items()}
            indices = [earlier.number_columns[index] for index in indices]
            others.update(earlier.shared_tables)
            fingerprints += earlier.fingerprints
        shared_tables = sorted(others.intersection(ids.table for ids in own.embedded))
        return cls(columns, indices, fingerprints, tuple(shared_tables))

    def grown(self, own: Layout, whole: Layout, fingerprint: str) -> "Selection":
        """For a copy that has tables of its own, and was grown to the features of `whole`."""
        added = _columns_in(own, whole)
        columns = {key: by_width | added[key] for key, by_width in self.columns.items()}
        return replace(self, columns=columns, fingerprints=(fingerprint,), shared_tables=())


def number_grids(layout: Layout, learnt: Collection[str] = ()) -> list[tuple[tuple[str, str, int], tuple[float, ...]]]:
    """An identifier and the fitted quantiles for each number: first those of `x_num`, then those of the sequences.

    The identifier is the sequence's name or "", the number's name and its position. A number may have no quantiles.
    The sequences in `learnt` are left out, since their pooling embeds their numbers.
    """
    outputs = [("", output) for output in layout.outputs]
    outputs += [(name, padder.steps.element) for name, padder in layout.input_sequences.items() if name not in learnt]
    numbers = []
    for sequence, output in outputs:
        if isinstance(output, Numbers):
            grids = output.grids or [()] * len(output.names)
            numbers += [((sequence, name, position), grids[position]) for position, name in enumerate(output.names)]
    return numbers


def _columns_in(own: Layout, whole: Layout) -> _Columns:
    columns = own.columns_in(whole)
    return {key: {len(names): columns.get(key, [])} for key, names in whole.column_names.items()}


def match_vectors(
    name: str, record: FeatureRecord | None, values: Any, vectors: Any, width: int, must_match: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices [n] in the vocabulary of the values that it has, and their vectors [n, width]."""
    if record is None or not record.vocabulary:
        raise SparkfeatError(
            f"Feature {name!r} has no vocabulary, so no value has a row of its own. "
            "Load vectors into a Categorical, a Text or a Sequence that is not only hashed."
        )
    what = f"The list of values for {name!r}"
    array = read_listed(what, values, name)
    if record.composes:
        array = composed(array)
    keys = distinct_keys(what, array, name, record.fitted_type)
    matrix = _read_vectors(name, vectors, len(keys), width)
    is_odd = ~(np.abs(matrix) <= np.float32(FLOAT32_MAX)).all(axis=1)
    if is_odd.any():
        raise SparkfeatError(
            f"The vector of {array[int(is_odd.argmax())].as_py()!r:.80} for {name!r} has a null, a NaN or an infinity. "
            "Leave that value out."
        )

    indices, _ = record.vocabulary.look_up(keys, type_name(array.type), not record.is_exact)
    matched = np.flatnonzero(indices != ABSENT)
    repeat = first_repeat(indices[matched])
    if repeat is not None:
        raise SparkfeatError(
            f"{what} has {array[int(matched[repeat])].as_py()!r:.80} and another spelling of it. Give each value once."
        )
    if must_match and len(keys) and not len(matched):
        known = record.vocabulary.example(record.fitted_type)
        raise SparkfeatError(
            f"No vector was loaded for {name!r}: its vocabulary has values such as {known!r:.80}, and none of those "
            f"given, such as {array[0].as_py()!r:.80}. Check how they are spelled."
        )
    return indices[matched], matrix[matched]


def _read_vectors(name: str, vectors: Any, rows: int, width: int) -> np.ndarray:
    if is_pandas(vectors, "DataFrame"):
        vectors = vectors.to_numpy()
    is_matrix = isinstance(vectors, np.ndarray) and vectors.ndim == 2 and vectors.dtype.kind in "iuf"
    matrix = vectors if is_matrix else read_matrix(as_array(vectors, "vectors"), "vectors")
    if len(matrix) != rows:
        raise SparkfeatError(f"{name!r} got {rows:,} values and {len(matrix):,} vectors. Give one vector for each.")
    if rows and matrix.shape[1] != width:
        raise SparkfeatError(
            f"The table of {name!r} has the width {width}, but the vectors have the width {matrix.shape[1]}. "
            f"Build the module with dim={{{name!r}: {matrix.shape[1]}}}."
        )
    return matrix.reshape(rows, width)


def require_descendant(fitted: FittedFeatures, records: Mapping[str, FeatureRecord]) -> None:
    """Refuses features that do not come from those of the records, through updates and refits."""
    fingerprint = fingerprint_of(record.identity for record in records.values())
    if fingerprint in (require_fitted(fitted).fingerprint, *fitted._lineage.ancestors):
        return
    if list(records) == [feature.name for feature in fitted.features]:  # A selection has no list of ancestors.
        earlier = fitted._lineage.earlier_identities
        pairs = zip(records.items(), fitted._identities, strict=True)
        if all(
            own.identity == now or short_digest(own.identity) in earlier.get(name, ()) for (name, own), now in pairs
        ):
            return
    # Updates before format 8 noted no identities, but they only appended keys.
    sizes = {name: len(record.vocabulary) for name, record in records.items() if record.vocabulary is not None}
    if fitted._is_updated and _earlier_fingerprint(fitted, sizes) == fingerprint:
        return
    raise SparkfeatError(
        f"These fitted features (fingerprint {fitted.fingerprint[:12]}) do not descend from those that built the "
        f"model ({fingerprint[:12]}), so their ids stand for other values. Make them with update or refit, "
        "not with fit."
    )


def former_ids(fitted: FittedFeatures, records: Mapping[str, FeatureRecord]) -> dict[str, np.ndarray]:
    """By the name of each vocabulary of ids: for each id, the id that its value had in the features of the records.

    That is an unknown id for a value that is new since, whichever id it has been given, and for a free id. Values are
    compared, so it does not matter how many updates and refits lie between.
    """
    former = {}
    for fit in fitted.fits:
        counting, earlier = fit._counting, records[fit.feature.name].vocabulary
        if counting and counting.oov_buckets and earlier is not None and counting.vocabulary not in former:
            chunks = (_former_ids(fit, counting, earlier, indices) for indices in index_chunks(len(fit._vocabulary)))
            former[counting.vocabulary] = np.concatenate([np.arange(counting.first_id), *chunks])
    return former


def free_ids(fit: Fit) -> np.ndarray:
    """The ids of a feature's vocabulary that stand for no value."""
    assert fit._counting is not None
    absences = fit._vocabulary.absences_at(np.arange(len(fit._vocabulary)))
    return fit._counting.first_id + np.flatnonzero(absences == FREE)


def _former_ids(fit: Fit, counting: CountKeys, earlier: Vocabulary, indices: np.ndarray) -> np.ndarray:
    keys = fit._vocabulary.take(indices)
    ids = counting.first_id + indices
    shared = indices[indices < len(earlier)]
    is_moved = np.ones(len(indices), bool)
    is_moved[: len(shared)] = ~as_mask(pc.equal(keys[: len(shared)], earlier.take(shared)))
    moved = keys.take(np.flatnonzero(is_moved))
    if len(moved):
        found = earlier.find(moved, murmur3(moved))  # A value may have gone, and come back to another id.
        hashed = moved if fit.is_exact else plain_keys(moved)
        unknown = unknown_ids(murmur3(hashed), counting.oov_buckets)
        ids[is_moved] = np.where(found == ABSENT, unknown, counting.first_id + found)
    return ids


def _earlier_fingerprint(fitted: FittedFeatures, sizes: Mapping[str, int]) -> str:
    """The fingerprint that these features had when their vocabularies had these sizes."""
    fits = []
    for fit in fitted.fits:
        size = sizes.get(fit.feature.name)
        fits.append(_shortened(fit, size) if size is not None and fit._counting else fit)
    return fingerprint_of(map(identity, fits))


def _shortened(fit: Fit, size: int) -> Fit:
    vocabulary = Vocabulary(fit._vocabulary.keys[:size], 0)
    return replace(fit, statistics=replace(fit.statistics, vocabulary=vocabulary, counts=None))
