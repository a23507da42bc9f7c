"""Spark ML stages that fit features across the cluster and apply them. It needs the `spark` extra."""

from sparkfeat.errors import require_extra

require_extra("spark", "pyspark")

from sparkfeat.spark.inferring import infer_features
from sparkfeat.spark.io.dataset import write_dataset
from sparkfeat.spark.io.inputs import read_input
from sparkfeat.spark.io.records import read_tfrecord, write_tfrecord
from sparkfeat.spark.stages.encoder import FeatureEncoder, FeatureEncoderModel
from sparkfeat.spark.stages.history import History
from sparkfeat.spark.stages.indexer import VocabularyIndexer, VocabularyIndexerModel
from sparkfeat.spark.stages.rolling import RollingAggregator
from sparkfeat.spark.stages.scaler import FeatureScaler, FeatureScalerModel

__all__ = [
    "FeatureEncoder",
    "FeatureEncoderModel",
    "FeatureScaler",
    "FeatureScalerModel",
    "History",
    "RollingAggregator",
    "VocabularyIndexer",
    "VocabularyIndexerModel",
    "infer_features",
    "read_input",
    "read_tfrecord",
    "write_dataset",
    "write_tfrecord",
]
