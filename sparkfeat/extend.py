"""What a feature kind from another package builds on."""

from sparkfeat.columns.numbers import read_numbers
from sparkfeat.features.base import ColumnFeature, Feature, Fit
from sparkfeat.features.outputs import Ids, Numbers
from sparkfeat.statistics.measured import Statistics
from sparkfeat.statistics.numbers import SummariseNumbers

__all__ = ["ColumnFeature", "Feature", "Fit", "Ids", "Numbers", "Statistics", "SummariseNumbers", "read_numbers"]
