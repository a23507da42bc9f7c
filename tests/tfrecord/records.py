"""Records built by hand from the format's description, and random tables that the format can hold."""

import struct

import google_crc32c
import pyarrow as pa
from hypothesis import strategies as st

VALUES = {
    "int64": (pa.int64(), st.integers(-(2**63), 2**63 - 1) | st.integers(0, 200)),
    "float": (pa.float32(), st.floats(width=32, allow_nan=False)),
    "bytes": (pa.binary(), st.binary(max_size=5) | st.just(b"\n" * 200)),
}


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def feature(values, kind=None, packed=True):
    """`None` is a Feature with no kind."""
    if values is None:
        return b""
    kind = kind or {int: "int64", float: "float", bytes: "bytes"}[type(values[0]) if values else int]
    if kind == "bytes":
        return field(1, b"".join(field(1, value) for value in values))
    number, tag, pack = (2, b"\x0d", struct.Struct("<f").pack) if kind == "float" else (3, b"\x08", varint)
    parts = list(map(pack, values))
    return field(number, field(1, b"".join(parts)) if packed else b"".join(tag + part for part in parts))


def entry(name, value):
    return field(1, field(1, name.encode()) + field(2, value))


def example(context=(), steps=(), **options):
    features = b"".join(entry(name, feature(values, **options)) for name, values in dict(context).items())
    lists = (entry(n, b"".join(field(1, feature(s, **options)) for s in one)) for n, one in dict(steps).items())
    return field(1, features) + (field(2, b"".join(lists)) if steps else b"")


def checksum(content):
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + checksum(struct.pack("<Q", length))


def framed(records):
    return b"".join(header(len(record)) + record + checksum(record) for record in records)


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(framed(records))
    return path


@st.composite
def tables(draw, null_steps=True):
    """Lists and lists of steps. The rows may repeat, since many records are decoded in another way than few."""
    rows, columns = draw(st.integers(1, 4)), {}
    for name in draw(st.lists(st.text(max_size=4), min_size=1, max_size=4, unique=True)):
        type_, value = VALUES[draw(st.sampled_from(list(VALUES)))]
        type_, cell = pa.list_(type_), st.lists(value, max_size=3)
        if draw(st.booleans()):
            type_, cell = pa.list_(type_), st.lists(st.none() | cell if null_steps else cell, max_size=3)
        columns[name] = pa.array(draw(st.lists(st.none() | cell, min_size=rows, max_size=rows)), type_)
    table = pa.table(columns)
    return table.take(list(range(rows)) * draw(st.sampled_from([1, 30, 60])) + [0] * draw(st.integers(0, 2)))
