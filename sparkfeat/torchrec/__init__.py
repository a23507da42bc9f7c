"""TorchRec's table configurations and inputs, for tables that outgrow one device. It needs the `torchrec` extra."""

from sparkfeat.errors import require_extra

require_extra("torchrec", "torchrec", "torch", "safetensors")

from sparkfeat.torchrec.tables import embedding_bag_configs, embedding_configs, keyed_jagged_tensor

__all__ = ["embedding_bag_configs", "embedding_configs", "keyed_jagged_tensor"]
