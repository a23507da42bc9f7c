"""Finds the features that `sparkfeat inspect` prints."""

from sparkfeat.fitted import runs, storage
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.io.paths import Location
from sparkfeat.loader.dataset import MANIFEST, Dataset


def find_fitted(folder: Location) -> FittedFeatures:
    """The features in their own folder, in a run's folder or in a dataset's."""
    if (folder / MANIFEST).is_file():
        return Dataset(folder, None, ()).all_features
    if (folder / "features" / storage.MANIFEST).is_file():
        return FittedFeatures.load(folder / "features")
    return runs.model_features(folder) if (folder / runs.DOCUMENT).is_file() else FittedFeatures.load(folder)
