"""What a feature kind from another package builds on."""

from sparkfeat.features.base import ColumnFeature, Feature, Fit
from sparkfeat.numbers import read_numbers
from sparkfeat.outputs import Ids, Numbers
from sparkfeat.statistics.model import Statistics, SummariseNumbers

__all__ = ["ColumnFeature", "Feature", "Fit", "Ids", "Numbers", "Statistics", "SummariseNumbers", "read_numbers"]
