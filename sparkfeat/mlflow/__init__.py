"""A run as an MLflow model that takes raw columns. It needs the `mlflow` extra."""

from sparkfeat.errors import require_extra

require_extra("mlflow", "mlflow", "torch", "safetensors")

from sparkfeat.mlflow.save import log_model, save_model
from sparkfeat.mlflow.serving import load_pyfunc

_load_pyfunc = load_pyfunc  # Saved models name this module, and MLflow looks for this function in it.

__all__ = ["log_model", "save_model"]
