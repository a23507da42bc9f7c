"""Real TensorFlow reads what sparkfeat writes, and the other way round."""

import gzip

import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkfeat as sf
from sparkfeat.tf import read_tfrecord
from sparkfeat.tfrecord import read_table, write_table
from tests.tfrecord.records import example, framed, tables, write_records

KINDS = {pa.int64(): "int64_list", pa.float32(): "float_list", pa.binary(): "bytes_list"}
COMPRESSIONS = st.sampled_from(["", "GZIP", "ZLIB"])


def messages(table):
    def feature(values, type_):
        return tf.train.Feature() if values is None else tf.train.Feature(**{KINDS[type_]: {"value": values}})

    for row in table.to_pylist():
        message = tf.train.SequenceExample(context={})
        for field in table.schema:
            values, inner = row[field.name], field.type.value_type
            if values is not None and inner in KINDS:
                message.context.feature[field.name].CopyFrom(feature(values, inner))
            elif values is not None:
                steps = tf.train.FeatureList(feature=[feature(step, inner.value_type) for step in values])
                message.feature_lists.feature_list[field.name].CopyFrom(steps)
        yield message


def plain(tensor):
    return tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else tensor.numpy().tolist()


@given(table=tables(), compression=COMPRESSIONS)
def test_we_read_what_tensorflow_writes(table, compression, tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "a"), compression) as writer:
        for message in messages(table):
            writer.write(message.SerializeToString())
    assert read_table(tmp_path / "a", schema=table.schema).equals(table)


@given(table=tables(), compression=COMPRESSIONS)
def test_tensorflow_reads_what_we_write(table, compression, tmp_path):
    write_table(table, tmp_path / "a", compression=compression.lower() or None)
    records = tf.data.TFRecordDataset(str(tmp_path / "a"), compression).as_numpy_iterator()
    for record, expected in zip(records, messages(table), strict=True):
        found = tf.train.SequenceExample.FromString(record)
        assert (found.context, found.feature_lists) == (expected.context, expected.feature_lists)


@settings(max_examples=25)
@given(table=tables())
def test_the_worked_out_spec_parses_what_we_write(table, tmp_path):
    write_table(table := table[:4], tmp_path / "a")
    for record, row in zip(read_tfrecord(tmp_path / "a"), table.to_pylist(), strict=True):
        expected = {name: [[] if one is None else one for one in values or []] for name, values in row.items()}
        assert {name: plain(tensor) for name, tensor in record.items()} == expected


def test_files_of_others_give_tensors_of_varying_length(tmp_path):
    write_records(tmp_path / "a", [example({"id": [1], "rare": [0.5], "tags": [b"a", b"b"]}, {"s": [[1.0, 2.0]]})])
    (tmp_path / "b").write_bytes(gzip.compress(framed([example({"id": [2], "rare": None}, {"s": [[3.0], [4.0]]})])))
    dataset = read_tfrecord(tmp_path)
    assert [spec.shape.as_list() for spec in dataset.element_spec.values()] == [[], [None], [None], [None, None]]
    assert [[plain(tensor) for tensor in record.values()] for record in dataset] == [
        [1, [0.5], [b"a", b"b"], [[1, 2]]],
        [2, [], [], [[3], [4]]],
    ]
    assert list(read_tfrecord(tmp_path, columns=["s", "id"]).element_spec) == ["s", "id"]
    assert b"PyFunc" not in dataset._as_serialized_graph().numpy()


def test_a_flat_list_written_as_steps_comes_back_flat(tmp_path):
    write_table({"s": [[1, 2], None, []]}, tmp_path / "a", sequence_columns=["s"])
    assert [plain(record["s"]) for record in read_tfrecord(tmp_path / "a")] == [[1, 2], [], []]


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "a").write_bytes(framed([example({"a": [1]})] * 2)[:-3])
    with pytest.raises(sf.SparkfeatError, match="/a, record 1"):
        read_tfrecord(tmp_path)


def test_a_series_stored_in_two_ways_is_one_tensor(tmp_path):
    write_records(tmp_path / "a", [example({"s": [1, 2]}), example(steps={"s": [[3], [4]]})])
    assert [plain(record["s"]) for record in read_tfrecord(tmp_path / "a")] == [[1, 2], [3, 4]]
