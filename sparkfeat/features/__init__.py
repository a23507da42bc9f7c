"""The feature kinds, one to a file."""

from sparkfeat.features.bucketized import Bucketized
from sparkfeat.features.categorical import Categorical
from sparkfeat.features.cross import Cross
from sparkfeat.features.group_stats import GroupStats
from sparkfeat.features.label import Label
from sparkfeat.features.numeric import Numeric
from sparkfeat.features.sequence import Sequence
from sparkfeat.features.target_encoded import TargetEncoded
from sparkfeat.features.text import Text
from sparkfeat.features.timestamp import Timestamp
from sparkfeat.features.weight import Weight

__all__ = [
    "Bucketized",
    "Categorical",
    "Cross",
    "GroupStats",
    "Label",
    "Numeric",
    "Sequence",
    "TargetEncoded",
    "Text",
    "Timestamp",
    "Weight",
]
