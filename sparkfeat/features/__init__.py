"""The feature kinds, one to a file."""

from sparkfeat.features.bucketized import Bucketized
from sparkfeat.features.categorical import Categorical
from sparkfeat.features.cross import Cross
from sparkfeat.features.label import Label
from sparkfeat.features.numeric import Numeric
from sparkfeat.features.sequence import Sequence
from sparkfeat.features.timestamp import Timestamp

__all__ = ["Bucketized", "Categorical", "Cross", "Label", "Numeric", "Sequence", "Timestamp"]
