import contextlib
import gzip
import random
import tracemalloc
import zlib

import pyarrow as pa
import pytest

import sparkfeat as sf
from sparkfeat.tfrecord import read_table, wire, write_table
from tests.tfrecord.records import example, field, framed, header, write_records

RECORD = example({"i": [1, -2, 300], "f": [0.5], "b": [b"xy", b""]}, {"s": [[1.0], None, [2.0, 3.0]]})
SIZE = len(framed([RECORD]))


def test_every_flipped_byte_is_caught_in_its_record(tmp_path):
    for place in range(3 * SIZE):
        content = bytearray(framed([RECORD] * 3))
        content[place] ^= 0x10
        (tmp_path / "a").write_bytes(content)
        with pytest.raises(sf.SparkfeatError, match=f"/a, record {place // SIZE} .*checksum"):
            read_table(tmp_path / "a")


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress])
def test_every_cut_is_caught(tmp_path, compress):
    content = compress(framed([RECORD] * 2))
    for size in set(range(1, len(content))) - ({SIZE} if compress is bytes else set()):
        (tmp_path / "a").write_bytes(content[:size])
        with pytest.raises(sf.SparkfeatError, match=f"/a, record {size // SIZE if compress is bytes else ''}"):
            read_table(tmp_path / "a")


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("length", [2**60, 2**64 - 1, 2**28 + 1])
def test_a_huge_length_is_refused_before_any_memory_is_taken(tmp_path, compress, length):
    (tmp_path / "a").write_bytes(compress(framed([RECORD]) + header(length) + bytes(5 << 20)))
    with pytest.raises(sf.SparkfeatError, match="record 1 .*limit is 256 MiB"):
        read_table(tmp_path / "a")


def test_other_files_and_other_messages_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("name,age\nx,1\ny,2\n")
    with pytest.raises(sf.SparkfeatError, match="no TFRecord file"):
        read_table(tmp_path / "a.csv")
    for other in [b"plain text", field(3, b"x"), field(1, field(1, field(1, b"\xff")))]:
        with pytest.raises(sf.SparkfeatError, match="record 1 .*no well-formed Example"):
            read_table(write_records(tmp_path / "a", [RECORD, other]))


def test_too_many_features_or_parts_are_refused(tmp_path, monkeypatch):
    with pytest.raises(sf.SparkfeatError, match="record 10,000 .*over 10,000 features"):
        read_table(write_records(tmp_path / "a", [example({str(n): [1]}) for n in range(10_001)]))
    monkeypatch.setattr(wire, "MAX_PARTS", 10)
    for values in [[1] * 11, [b""] * 11]:
        with pytest.raises(sf.SparkfeatError, match="record 0 .*Split the record"):
            read_table(write_records(tmp_path / "a", [example({"a": values})]))
        with pytest.raises(sf.SparkfeatError, match="column 'a'.*Split the record"):
            write_table({"a": [values]}, tmp_path / "b")


@pytest.mark.slow
def test_fuzzed_records_with_good_checksums_give_a_valid_table_or_our_error(tmp_path):
    chance, tables = random.Random(0), 0
    seeds = [RECORD, example({"i": [5, -1], "f": [0.5, 1.5]}, {"t": [[b"a"], [b"b"]]}, packed=False)]
    tracemalloc.start()
    for _ in range(1000):
        record = bytearray(chance.choice(seeds))
        for _ in range(chance.randint(1, 2)):
            place = chance.randrange(len(record))
            odd = chance.choice(
                [b"", b"\0", b"\n", b"\x08", b"\x0d", b"\x12", b"\x80", b"\xff" * 9 + b"\x01", b"\xff" * 11]
            )
            record[place : place + chance.choice([0, 1, 1, 1, 9])] = chance.choice([odd, chance.randbytes(1)])
        outcomes = []
        for copies in (1, 50):
            with contextlib.suppress(sf.SparkfeatError):
                table = read_table(write_records(tmp_path / "a", [bytes(record)] * copies))
                table.validate(full=True)
                outcomes.append(repr(table[copies - 1 :].to_pylist()))
        assert outcomes in ([], outcomes[:1] * 2), record
        tables += bool(outcomes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 10 < tables < 990
    assert peak + pa.total_allocated_bytes() < 256 << 20


def test_a_lost_file_is_noticed_by_the_schema_beside_it(tmp_path):
    for day in (1, 2):
        write_table({"day": [day]}, tmp_path / f"day={day}.tfrecord")
    assert read_table(tmp_path)["day"].to_pylist() == [1, 2]
    (tmp_path / "day=2.tfrecord").unlink()
    with pytest.raises(
        sf.SparkfeatError, match="'day=2.tfrecord', but not the file.*delete _day=2.tfrecord.schema.json"
    ):
        read_table(tmp_path)
    (tmp_path / "_day=2.tfrecord.schema.json").unlink()
    assert read_table(tmp_path)["day"].to_pylist() == [1]
