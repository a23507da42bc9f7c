import gzip
import zlib

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.tfrecord import iter_batches, read_table, write_table
from tests.helpers import fit
from tests.tfrecord.records import VALUES, entry, example, feature, field, framed, write_records


@pytest.fixture(params=[1, 100], ids=["few", "many"])
def read(request, tmp_path):
    """Reads some records, alone and among so many copies that they are decoded in step."""

    def read(records, **options):
        path = write_records(tmp_path / "a", records * request.param)
        table = read_table(path, **options)
        table.validate(full=True)
        assert table.to_pylist() == table[: len(records)].to_pylist() * request.param
        assert pa.Table.from_batches(iter_batches(path, **options)).equals(table)
        return table[: len(records)]

    return read


def test_types_follow_from_the_records(read):
    table = read(
        [
            example({"n": [1], "text": [b"a"], "raw": [b"\xff"], "some": [0.5]}, {"steps": [[1, 2], [], None]}),
            example({"some": [1.5, 2.5], "text": ["вес".encode()], "none": None}),
        ]
    )
    assert table.to_pydict() == {
        "n": [1, None],
        "none": [None, None],
        "raw": [b"\xff", None],
        "some": [[0.5], [1.5, 2.5]],
        "text": ["a", "вес"],
        "steps": [[[1, 2], [], None], None],
    }
    assert table.column_names == ["n", "none", "raw", "some", "text", "steps"]


def test_missing_empty_and_single_stay_three_things(read, tmp_path):
    table = read([example(), example({"a": []}), example({"a": [7]})])
    write_table(table, tmp_path / "b")
    (tmp_path / "_b.schema.json").unlink()
    assert table["a"].to_pylist() == read_table(tmp_path / "b")["a"].to_pylist() == [None, [], [7]]


def test_numbers_need_not_be_packed(read):
    values = {"i": [-1, 0, 300, 2**63 - 1], "f": [0.5, -2.0]}
    assert read([example(values, packed=False), example(values)]).to_pylist() == [values, values]


def test_what_protocol_buffers_allow_is_read(read):
    joined = example({"a": [1], "b": [2]}) + example({"a": [3]})
    value_first = field(1, field(1, field(2, feature([4])) + field(1, b"a")) + field(1, field(1, b"b")))
    assert read([joined, value_first, b""]).to_pydict() == {"a": [3, 4, None], "b": [2, None, None]}
    assert read([field(1, entry("a", feature([1]) + feature([2])))])["a"].to_pylist() == [[1, 2]]


def test_each_record_may_have_its_own_order_of_features(read):
    names = ["", "a", "b", "feature_1", "feature_2", "n" * 200]
    rows = [{name: [n] for name in order} for n, order in enumerate([names, names[::-1], names[:3] + names[:2:-1]])]
    assert read(list(map(example, rows))).to_pydict() == {name: [0, 1, 2] for name in names}
    assert read([example(rows[0]), example(rows[2])]).to_pydict() == {name: [0, 2] for name in names}


@given(data=st.data(), copies=st.sampled_from([1, 60]))
def test_entries_in_any_order_give_the_last_of_each_name(tmp_path_factory, data, copies):
    kinds = {"a": "int64", "b": "float", "a longer name": "bytes", "": "bytes"}
    entries = [st.tuples(st.just(name), st.lists(VALUES[kind][1], max_size=2)) for name, kind in kinds.items()]
    rows = data.draw(st.lists(st.lists(st.one_of(entries), max_size=6), min_size=1, max_size=4))
    records = [field(1, b"".join(entry(name, feature(values, kinds[name])) for name, values in row)) for row in rows]
    schema = pa.schema({name: pa.list_(VALUES[kind][0]) for name, kind in kinds.items()})
    path = write_records(tmp_path_factory.mktemp("orders") / "a", records * copies)
    assert read_table(path, schema=schema).to_pylist() == [dict.fromkeys(kinds) | dict(row) for row in rows] * copies


def test_a_name_can_be_a_context_feature_and_a_feature_list(read, tmp_path):
    table = read([example({"a": [1]}, {"a": [[2]]})])
    assert table.to_pylist() == [{"a": 1, "feature_lists.a": [[2]]}]
    for name in table.column_names:
        assert read([example({"a": [1]}, {"a": [[2]]})], columns=[name]) == table.select([name])
    write_table(table, tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == framed([example({"a": [1]}, {"a": [[2]]})])


def test_a_schema_overrides_the_types(read):
    schema = pa.schema({"a": pa.list_(pa.int32()), "b": pa.float64(), "s": pa.list_(pa.int8()), "absent": pa.string()})
    table = read([example({"a": [1], "b": [2]}, {"s": [[1], [2, 3]]}), example({"b": []})], schema=schema)
    assert table.schema == schema
    assert table.to_pydict() == {"a": [[1], None], "b": [2, None], "s": [[1, 2, 3], None], "absent": [None, None]}


@pytest.mark.parametrize(
    ("values", "type_"),
    [
        ([1, 2], pa.int64()),
        ([300], pa.int8()),
        ([2], pa.bool_()),
        ([2**24 + 1], pa.float32()),
        ([1.5], pa.int64()),
        ([b"\xff"], pa.string()),
        ([1, 2, 3], pa.list_(pa.int64(), 2)),
    ],
)
def test_a_schema_that_would_lose_something_is_refused(read, values, type_):
    with pytest.raises(sf.SparkfeatError, match=r"record 1 .*feature 'a' holds \[.+\], which is no"):
        read([example(), example({"a": values}), example()], schema=pa.schema({"a": type_}))


def test_a_late_feature_is_never_dropped_in_silence(tmp_path):
    path = write_records(tmp_path / "a", [example({"a": [b"x" * 6000]})] * 5000 + [example({"late": [1]})])
    batches = list(iter_batches(path))
    assert len(batches) > 1
    assert pa.Table.from_batches(batches)["late"].to_pylist() == [None] * 5000 + [1]
    with pytest.warns(sf.SparkfeatWarning, match="also has 'late'"):
        read_table(path, schema=pa.schema({"a": pa.string()}))
    assert read_table(path, columns=["a"]).column_names == ["a"]
    with pytest.raises(sf.SparkfeatError, match="Did you mean 'late'"):
        read_table(path, columns=["lat"])


def test_a_feature_of_two_kinds_is_refused_unless_it_is_left_out(read, tmp_path):
    records = [example({"a": [1], "b": [1]}), example({"a": [0.5], "b": [2]})]
    with pytest.raises(sf.SparkfeatError, match="record 1 .*'a' holds float values here, but int64"):
        read(records)
    assert read(records, columns=["b"])["b"].to_pylist() == [1, 2]
    for name, record in zip("xy", records, strict=True):
        write_records(tmp_path / "two" / name, [record])
    with pytest.raises(sf.SparkfeatError, match="two/y, record 0 .*'a' holds float"):
        read_table(tmp_path / "two")


@pytest.mark.parametrize(
    "compress", [gzip.compress, zlib.compress, lambda b: gzip.compress(b[:9]) + gzip.compress(b[9:])]
)
def test_compression_is_found_without_a_suffix(tmp_path, compress):
    (tmp_path / "a").write_bytes(compress(framed([example({"a": [1]}), example({"a": [2]})])))
    assert read_table(tmp_path / "a")["a"].to_pylist() == [1, 2]


def test_a_plain_file_that_begins_as_zlib_does_is_plain(tmp_path):
    record = next(one for size in range(340, 376) if len(one := example({"a": [b"x" * size]})) == 0x0178)
    assert read_table(write_records(tmp_path / "a", [record])).num_rows == 1


def test_a_folder_and_a_pattern_are_read_in_order(tmp_path):
    for name, values in {"train-1": [2, 3], "train-0": [1], "test-0": [9]}.items():
        write_records(tmp_path / name, [example({"a": values})])
    (tmp_path / "train-2").touch()
    (tmp_path / "_SUCCESS").write_text("done")
    assert read_table(tmp_path / "train-*")["a"].to_pylist() == [[1], [2, 3]]
    assert read_table(tmp_path)["a"].to_pylist() == [[9], [1], [2, 3]]
    with pytest.raises(sf.SparkfeatError, match="nothing at"):
        read_table(tmp_path / "valid-*")


@pytest.mark.parametrize("length", [3, 10_000])
def test_a_series_is_one_sequence_however_it_is_stored(tmp_path, length):
    values = np.arange(length, dtype=float).tolist()
    forms = [
        example({"s": values}),
        example(steps={"s": [values]}),
        example(steps={"s": [[value] for value in values]}),
        example(steps={"s": [[value] for value in values]}, packed=False),
        example(steps={"s": [[value] for value in values[:-2]] + [values[-2:]]}),
    ]
    for record in forms:
        table = read_table(write_records(tmp_path / "a", [record]))
        assert fit([sf.Sequence(sf.Numeric("s", scale="none"))], table).encode(table)["s"].tolist() == [values]


@pytest.mark.parametrize("name", ["a", "ab", "abc", "abcd"])
def test_a_long_series_is_aligned_wherever_it_lies(tmp_path, name):
    values = np.arange(20_000, dtype=np.float32)
    path = write_records(tmp_path / "a", [example({"x": [1], name: values.tolist(), "y": [2]})])
    table = read_table(path)
    found = table[name].chunk(0).flatten().to_numpy()
    assert (found.flags.aligned, table["x"].to_pylist(), table["y"].to_pylist()) == (True, [1], [2])
    np.testing.assert_array_equal(found, values)


def test_many_rare_features_come_in_smaller_batches(tmp_path):
    path = write_records(tmp_path / "a", [example({f"f{n % 1000}": [n]}) for n in range(9000)])
    batches = list(iter_batches(path))
    assert len(batches) == 2
    assert pa.Table.from_batches(batches)["f999"].drop_null().to_pylist() == list(range(999, 9000, 1000))


def test_a_series_stored_in_two_ways_is_one_column(read):
    records = [example({"s": [1, 2]}), example(steps={"s": [[3], [4]]}), example()]
    assert read(records).to_pydict() == {"s": [[1, 2], [3, 4], None]}
    with pytest.raises(sf.SparkfeatError, match="record 3 .*is both"):
        read([*records, example({"s": [1]}, {"s": [[2]]})])


@pytest.mark.parametrize("pattern", ["**/*.rec", "**"])
def test_two_stars_match_any_depth_once(tmp_path, pattern):
    for number, name in enumerate(["a.rec", "x/b.rec", "x/y/c.rec", "_trash/d.rec"]):
        write_records(tmp_path / name, [example({"n": [number]})])
    assert read_table(tmp_path / pattern)["n"].to_pylist() == [0, 1, 2]


def test_a_missing_shard_is_refused(tmp_path):
    for number in (0, 2):
        write_records(tmp_path / f"t-0000{number}-of-00003.rec", [example({"n": [number]})])
    for path in (tmp_path, tmp_path / "t-*"):
        with pytest.raises(sf.SparkfeatError, match="lacks 't-00001-of-00003.rec'"):
            read_table(path)
    assert read_table(tmp_path / "t-0000[02]-*").num_rows == 2


@given(data=st.data(), damage=st.none() | st.tuples(st.integers(0, 99), st.integers(0, 255)))
def test_the_short_cut_for_small_entries_agrees_with_the_general_decoder(tmp_path_factory, data, damage):
    kinds = {"a": "int64", "abcd": "float", "abcde": "int64", "a_long_name_1": "bytes", "a_long_name_2": "float"}
    row = st.permutations(list(kinds)).flatmap(lambda names: st.sampled_from([names, names, names[:2], []]))
    records = []
    for names in data.draw(st.lists(row, min_size=1, max_size=3)):
        sizes = {name: (1, 1) if kinds[name] == "bytes" else (0, 2) for name in names}
        values = {n: data.draw(st.lists(VALUES[kinds[n]][1], min_size=a, max_size=b)) for n, (a, b) in sizes.items()}
        records.append(bytearray(field(1, b"".join(entry(n, feature(own, kinds[n])) for n, own in values.items()))))
    if damage:
        records[0][damage[0] % len(records[0])] = damage[1]

    def result(copies):
        path = write_records(tmp_path_factory.mktemp("short") / "a", list(map(bytes, records)) * copies)
        try:
            table = read_table(path)[: len(records)]
        except sf.SparkfeatError:
            return None
        return repr(sorted(table.to_pydict().items()))

    assert result(copies=60) == result(copies=1)


@pytest.mark.parametrize("bits", [7, 14, 35, 56, 57, 63])
def test_single_integers_of_every_width_keep_their_value(read, bits):
    numbers = [number for width in range(bits + 1) for number in ((1 << width) - 1, 0x55AA_55AA_55AA_55AA % 2**width)]
    records = [example({"n": [number], "after": [b"padding"]}) for number in numbers * 4]
    assert read(records)["n"].to_pylist() == numbers * 4
