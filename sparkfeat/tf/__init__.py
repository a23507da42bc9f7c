"""tf.data datasets, a Keras layer and TensorFlow Federated clients, from the same fitted features.

It needs the `tf` extra.
"""

from sparkfeat.errors import require_extra

require_extra("tf", "tensorflow")

from sparkfeat.tf.clients import make_client_data
from sparkfeat.tf.datasets import make_dataset, nest, read_tfrecord
from sparkfeat.tf.layer import feature_layer

__all__ = ["feature_layer", "make_client_data", "make_dataset", "nest", "read_tfrecord"]
