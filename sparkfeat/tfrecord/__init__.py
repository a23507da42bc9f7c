"""TFRecord files of `Example` and `SequenceExample`, to and from Arrow, without TensorFlow.

It needs the `tfrecord` extra.
"""

from sparkfeat.tfrecord.reading import iter_batches, read_table
from sparkfeat.tfrecord.writing import write_table

__all__ = ["iter_batches", "read_table", "write_table"]
