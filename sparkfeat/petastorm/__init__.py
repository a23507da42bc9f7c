"""A `TransformSpec` from fitted features. Import this module before `petastorm`, which it makes work.

It needs the `petastorm` extra.
"""

from sparkfeat.errors import require_extra

require_extra("petastorm", "petastorm", "pyspark")

from sparkfeat.petastorm.compat import import_petastorm

import_petastorm()

from petastorm import make_batch_reader
from petastorm.spark import make_spark_converter

from sparkfeat.petastorm.hooks import patch_converter, patch_readers
from sparkfeat.petastorm.transform import make_transform_spec

patch_converter()
patch_readers()

__all__ = ["make_batch_reader", "make_spark_converter", "make_transform_spec"]
