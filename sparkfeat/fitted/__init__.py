"""Fitted features: the encoder, its stored form and its description."""

from sparkfeat.fitted.features import FittedFeatures as FittedFeatures
