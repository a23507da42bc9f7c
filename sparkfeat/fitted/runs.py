"""Where a run keeps its model. The fitted features and the event features in it open without torch."""

import hashlib
from typing import Any

from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.storage.commit import read_standing
from sparkfeat.storage.files import Format, read_stored
from sparkfeat.storage.paths import Location

FORMAT = Format("sparkfeat.model", 5)
DOCUMENT = "model/model.json"
WRITERS = "save_run or `sparkfeat train`"


def model_digest(folder: Location) -> str:
    """The document names the weights and the features by their content."""
    return digest_of(read_stored(folder / DOCUMENT, WRITERS))


def digest_of(document: bytes) -> str:
    return hashlib.sha256(document).hexdigest()


def model_features(folder: Location) -> FittedFeatures:
    """The features that the run's model was trained with."""
    path = folder / DOCUMENT

    def read() -> FittedFeatures:
        state = FORMAT.parse(read_stored(path, WRITERS), path)["state"]
        return FittedFeatures.load(path.with_name(state["features"]))

    return read_standing(path, read)


def model_events(folder: Location) -> dict[str, Any] | None:
    """The run's event features, for `EventFeatures.from_dict`, or None if it has none."""
    path = folder / DOCUMENT
    return read_standing(path, lambda: FORMAT.parse(read_stored(path, WRITERS), path).get("events"))
