"""TFRecord files of `Example` and `SequenceExample`, to and from Arrow, without TensorFlow.

It needs the `tfrecord` extra.
"""

from sparkfeat.tfrecord.read import iter_batches, read_table
from sparkfeat.tfrecord.write import write_table

__all__ = ["iter_batches", "read_table", "write_table"]
