"""Fit features in Spark, then encode them the same way in Spark, in training and in serving."""

from sparkfeat.errors import SparkfeatError, SparkfeatWarning
from sparkfeat.features import Bucketized, Categorical, Cross, Label, Numeric, Sequence, Timestamp
from sparkfeat.fitted import FittedFeatures
from sparkfeat.remote import RemotePath

__version__ = "0.1.0"

__all__ = [
    "Bucketized",
    "Categorical",
    "Cross",
    "FittedFeatures",
    "Label",
    "Numeric",
    "RemotePath",
    "Sequence",
    "SparkfeatError",
    "SparkfeatWarning",
    "Timestamp",
]
