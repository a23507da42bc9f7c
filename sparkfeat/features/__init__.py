"""The feature kinds, one to a file."""

from sparkfeat.features.categorical import Categorical
from sparkfeat.features.label import Label
from sparkfeat.features.numeric import Numeric

__all__ = ["Categorical", "Label", "Numeric"]
