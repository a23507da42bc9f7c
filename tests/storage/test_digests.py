import datetime
import hashlib
import os
import random
from decimal import Decimal

import pyarrow as pa
import pytest

from sparkfeat.storage import digests
from sparkfeat.storage.digests import file_digest, table_digest

HAS_VIEWS = int(pa.__version__.split(".")[0]) >= 18
TEXTS = ["", "a", "b", "ab", "a\0", "longer than a view holds", "longer than a view holdz"]
NUMBERS = [0, 1, 2, 127]
LISTS = [[], [None], ["a"], ["b"], ["a", "b"], ["b", "a"], ["ab"], ["a", None], [""]]


def plain(type_):
    return lambda values, _: pa.array(values, type_)


def viewed(bits, type_):
    return lambda values, _: pa.array(values, bits).view(type_)


def dictionary(inner, index_type="int32"):
    """In a random order, with unused and repeated entries. A null may be an index or an entry."""

    def build(values, rng):
        entries = [*values, *values[:2], None]
        rng.shuffle(entries)
        indices = [None if value is None and rng.random() < 0.5 else entries.index(value) for value in values]
        return pa.DictionaryArray.from_arrays(pa.array(indices, index_type), inner(entries, rng))

    return build


def runs(inner):
    def build(values, rng):
        ends = [end for end in range(1, len(values) + 1) if values[end : end + 1] != [values[end - 1]]]
        return pa.RunEndEncodedArray.from_arrays(ends, inner([values[end - 1] for end in ends], rng))

    return build


def lists(inner):
    def build(values, rng):
        items, offsets = [], []
        for value in values:
            offsets.append(None if value is None else len(items))
            items += value or []
        return pa.ListArray.from_arrays(pa.array([*offsets, len(items)], "int32"), inner(items, rng))

    return build


def list_views(values, rng):
    """The lists lie in another order than their rows."""
    items, starts = [], {}
    for row in rng.sample(range(len(values)), len(values)):
        starts[row] = len(items)
        items += values[row] or []
    offsets = pa.array([starts[row] for row in range(len(values))], "int32")
    sizes = pa.array([len(value or []) for value in values], "int32")
    mask = pa.array([value is None for value in values], "bool")
    return pa.ListViewArray.from_arrays(offsets, sizes, pa.array(items, "string"), mask=mask)


def structs(inner):
    """A null struct hides a random field."""

    def build(values, rng):
        field = inner([rng.choice(TEXTS) if value is None else value["f"] for value in values], rng)
        return pa.StructArray.from_arrays([field], ["f"], mask=pa.array([value is None for value in values], "bool"))

    return build


def sparse_union(values, rng):
    codes = pa.array([isinstance(value, str) + 4 for value in values], "int8")
    numbers = pa.array([rng.choice(NUMBERS) if isinstance(value, str) else value for value in values], "int64")
    texts = pa.array([value if isinstance(value, str) else rng.choice(TEXTS) for value in values], "string")
    return pa.UnionArray.from_sparse(codes, [numbers, texts], type_codes=[4, 5])


def dense_union(values, _):
    members, offsets = ([], []), []
    for value in values:
        offsets.append(len(members[isinstance(value, str)]))
        members[isinstance(value, str)].append(value)
    codes = pa.array([isinstance(value, str) + 4 for value in values], "int8")
    children = [pa.array(members[0], "int64"), pa.array(members[1], "string")]
    return pa.UnionArray.from_dense(codes, pa.array(offsets, "int32"), children, type_codes=[4, 5])


def tensors(values, _):
    type_ = pa.fixed_shape_tensor(pa.int8(), [2])
    return pa.ExtensionArray.from_storage(type_, pa.array(values, type_.storage_type))


text = plain("string")
text_layouts = [text, plain("large_string"), dictionary(text), dictionary(text, "uint8"), runs(text)]
list_layouts = [plain(pa.large_list(pa.string())), lists(dictionary(text)), lists(runs(text)), dictionary(lists(text))]
binary_layouts = [plain("binary"), plain("large_binary")]
if HAS_VIEWS:
    text_layouts += [plain(pa.string_view()), dictionary(plain(pa.string_view()))]
    binary_layouts += [plain(pa.binary_view())]
    list_layouts += [list_views, plain(pa.large_list_view(pa.string())), lists(plain(pa.string_view()))]
PAIRS = [[0, 1], [1, 0], [1, None], [1, 1]]
FLAT = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64", "date32"]
FLAT += ["time32[s]", "time64[ns]", "duration[ms]", "timestamp[ns]", pa.timestamp("us", "UTC")]

# For each type, some values and the layouts that can hold them.
TYPES = {
    **{str(type_): (NUMBERS, [plain(type_), dictionary(plain(type_)), runs(plain(type_))]) for type_ in FLAT},
    "float16": (NUMBERS, [viewed("uint16", pa.float16())]),
    "odd floats": ([0.0, 5e-324, float("inf"), 2.0**53, 2.0**53 + 2], [plain("float64")]),
    "date64": ([datetime.date(2024, 1, 1), datetime.date(2024, 1, 2)], [plain("date64")]),
    "interval": ([(1, 0, 0), (0, 1, 0), (0, 0, 1)], [plain(pa.month_day_nano_interval())]),
    "decimal128": ([Decimal("1.5"), Decimal(2**64), Decimal(0)], [plain(pa.decimal128(38, 2))]),
    "decimal256": ([Decimal("1.5"), Decimal(2**128), Decimal(0)], [plain(pa.decimal256(70, 2))]),
    "bool": ([True, False], [plain("bool"), runs(plain("bool"))]),
    "text": (TEXTS, text_layouts),
    "binary": ([value.encode() for value in TEXTS], binary_layouts),
    "fixed binary": ([b"abc", b"abd", b"\0\0\0"], [plain(pa.binary(3))]),
    "list": (LISTS, list_layouts),
    "list of nulls": ([[], [None], [None, None]], [plain(pa.list_(pa.null()))]),
    "fixed list": (PAIRS, [plain(pa.list_(pa.int8(), 2)), plain(pa.list_(pa.int8()))]),
    "nested list": ([[], [[]], [["a"], []], [[], ["a"]], [["a"]], [None]], [lists(lists(dictionary(text)))]),
    "struct": ([{"f": value} for value in [*TEXTS, None]], list(map(structs, text_layouts))),
    "list of structs": ([[{"f": "a"}], [{"f": "b"}], [{"f": None}], [None]], [lists(structs(dictionary(text)))]),
    "map": ([[], [("a", 1)], [("a", 2)], [("b", 1)], [("a", None)]], [plain(pa.map_(pa.string(), pa.int8()))]),
    "union": ([0, 1, "", "1", "a"], [sparse_union, dense_union]),
    "extension": (PAIRS, [tensors]),
}


def digest_of(values, pool, layout, rng):
    """The values in random chunks, each a slice of a longer array."""
    cuts = sorted(rng.choices(range(len(values) + 1), k=rng.randrange(3)))
    chunks = []
    for start, stop in zip([0, *cuts], [*cuts, len(values)], strict=True):
        before, after = (rng.choices(pool, k=rng.randrange(1, 10)) for _ in range(2))
        chunks.append(layout([*before, *values[start:stop], *after], rng).slice(len(before), stop - start))
    return table_digest(pa.table({"column": pa.chunked_array(chunks)}))


@pytest.mark.parametrize("name", TYPES)
def test_one_other_value_changes_the_digest_and_another_layout_does_not(name, monkeypatch):
    pool, layouts = TYPES[name]
    pool = [*pool, None]
    rng = random.Random(name)
    for _ in range(12):
        monkeypatch.setattr(digests, "_CHUNK_VALUES", rng.choice([3, 1000]))
        monkeypatch.setattr(digests, "_CHUNK_BYTES", rng.choice([3, 1000]))
        values = rng.choices(pool, k=rng.randrange(1, 12))
        row = rng.randrange(len(values))
        changed = [*values[:row], rng.choice([value for value in pool if value != values[row]]), *values[row + 1 :]]
        (digest,) = {digest_of(values, pool, layout, rng) for layout in layouts * 2}
        assert digest not in {digest_of(changed, pool, layout, rng) for layout in layouts}


def test_names_types_orders_and_the_entries_of_a_dictionary_count():
    codes = pa.array([0, 1], "int8")
    tables = [
        {"a": pa.DictionaryArray.from_arrays(codes, ["x", "y"])},
        {"a": pa.DictionaryArray.from_arrays(codes, ["y", "x"])},
        {"a": codes},
        {"b": codes},
        {"a": codes.view("uint8")},
        {"a": codes, "b": codes[::-1]},
        {"a": codes[::-1], "b": codes},
        {"a": pa.array([0], pa.timestamp("s"))},
        {"a": pa.array([0], pa.timestamp("s", "UTC"))},
        {"a": pa.array([0], pa.timestamp("ms"))},
        {"a": pa.nulls(1)},
        {"a": pa.nulls(2)},
        {"a": [float("nan")]},
        {"a": pa.nulls(1, "float64")},
    ]
    assert len({table_digest(pa.table(table)) for table in tables}) == len(tables)


def test_a_file_that_changes_under_its_size_and_time_has_another_digest(tmp_path):
    file = tmp_path / "rows"
    for content in (b"one", b"two", b"one"):
        file.write_bytes(content)
        os.utime(file, ns=(1, 1))
        assert file_digest(file) == file_digest(file) == hashlib.sha256(content).hexdigest()
