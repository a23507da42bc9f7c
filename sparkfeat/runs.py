"""Where a run keeps its model. The fitted features in it open without torch."""

from pathlib import Path

from sparkfeat.documents import Format, read_stored
from sparkfeat.fitted import FittedFeatures

FORMAT = Format("sparkfeat.model", 1)
DOCUMENT = "model/model.json"
WRITERS = "save_run or `sparkfeat train`"


def model_features(folder: Path) -> FittedFeatures:
    """The features that the run's model was trained with."""
    path = folder / DOCUMENT
    return FittedFeatures.load(path.with_name(FORMAT.parse(read_stored(path, WRITERS), path)["state"]["features"]))
