"""Finds the features that `sparkfeat inspect` prints."""

from sparkfeat import runs, storage
from sparkfeat.data.dataset import MANIFEST, Dataset
from sparkfeat.fitted import FittedFeatures
from sparkfeat.paths import Location


def find_fitted(folder: Location) -> FittedFeatures:
    """The features in their own folder, in a run's folder or in a dataset's."""
    if (folder / MANIFEST).is_file():
        return Dataset(folder, None, ()).all_features
    if (folder / "features" / storage.MANIFEST).is_file():
        return FittedFeatures.load(folder / "features")
    return runs.model_features(folder) if (folder / runs.DOCUMENT).is_file() else FittedFeatures.load(folder)
