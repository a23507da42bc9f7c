"""Spark ML stages that fit features across the cluster and apply them."""

from sparkfeat.errors import require_extra

require_extra("spark", "pyspark")

from sparkfeat.spark.dataset import write_dataset
from sparkfeat.spark.encoder import FeatureEncoder, FeatureEncoderModel
from sparkfeat.spark.indexer import VocabularyIndexer, VocabularyIndexerModel
from sparkfeat.spark.inputs import read_input
from sparkfeat.spark.records import read_tfrecord, write_tfrecord
from sparkfeat.spark.scaler import FeatureScaler, FeatureScalerModel

__all__ = [
    "FeatureEncoder",
    "FeatureEncoderModel",
    "FeatureScaler",
    "FeatureScalerModel",
    "VocabularyIndexer",
    "VocabularyIndexerModel",
    "read_input",
    "read_tfrecord",
    "write_dataset",
    "write_tfrecord",
]
