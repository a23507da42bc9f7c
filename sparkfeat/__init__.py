"""Fit features in Spark, then encode them the same way in Spark, in training and in serving."""

from sparkfeat.errors import SparkfeatError, SparkfeatWarning
from sparkfeat.features import Categorical, Label, Numeric
from sparkfeat.fitted import FittedFeatures

__version__ = "0.1.0"

__all__ = [
    "Categorical",
    "FittedFeatures",
    "Label",
    "Numeric",
    "SparkfeatError",
    "SparkfeatWarning",
]
