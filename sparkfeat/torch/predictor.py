"""From raw rows to predictions, with no Spark."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from sparkfeat.batch.padding import MAX_PADDING_BYTES, cuts_by_padding
from sparkfeat.columns.arrays import is_pandas, read_columns
from sparkfeat.errors import SparkfeatError
from sparkfeat.fitted.features import FittedFeatures, require_fitted
from sparkfeat.fitted.watch import Watch
from sparkfeat.io.paths import PathLike
from sparkfeat.torch import exporting
from sparkfeat.torch.runs import Network, load_run, require_built_from

_BATCH_ROWS = 4096
_BATCH_VALUES = 1 << 19  # Of the sequences in a batch, padding included. A longer row goes alone.


class Predictor:
    """A trained network with its fitted features. Get one from `load`. Threads may share it.

    The network takes a batch. It gives logits [rows] (binary), logits [rows, classes] (multiclass) or standardised
    values [rows]. For a sequence of labels, the steps follow the rows.
    """

    def __init__(self, network: nn.Module, fitted: FittedFeatures) -> None:
        require_built_from(network, require_fitted(fitted))
        self.fitted = fitted
        self._inputs = fitted.without_label
        self._scores = _Scores(network, fitted).eval()
        self._device = next(network.parameters(), torch.empty(0)).device
        self.watch = Watch(self._inputs.fits)
        self._inputs.encode_rows(dict.fromkeys(self._inputs.input_columns, (None,)))  # It builds the look-up tables.
        for fit in self._inputs.fits:
            if fit.statistics.vocabulary:
                fit.vocabulary.respellings(is_typed=False)

    @classmethod
    def load(cls, folder: PathLike, network: Network | None = None) -> Self:
        """Opens what `save_run` or `sparkfeat train` wrote.

        Args:
            network: For a class of your own: an instance of the saved shape, which is copied, or a class or
                function that builds one from the fitted features.
        """
        return cls(*load_run(folder, copy.deepcopy(network) if isinstance(network, nn.Module) else network))

    @property
    def classes(self) -> np.ndarray:
        """The label's values, in the order of `probabilities`. There are none for regression."""
        target = self.fitted.layout.target
        return self.fitted.decode_label(np.arange(target.classes)) if target else np.zeros(0, object)

    def predict(self, data: Any) -> np.ndarray:
        """Takes a list of dicts, a dict of lists, pandas or Arrow. A label column is not read.

        Returns, for each row, the probability of the greater class (binary), the likeliest class (multiclass) or
        the value in the label's own units (regression). Without a label, it returns the network's outputs.
        """
        scores = self._run(data)
        return self.fitted.decode_label(scores.argmax(-1)) if self._scores.task == "multiclass" else scores

    def probabilities(self, data: Any) -> np.ndarray:
        """float64 [rows, classes], in the order of `classes`."""
        if not len(self.classes):
            raise SparkfeatError("Only a binary or a multiclass label has probabilities. Use predict.")
        scores = self._run(data)
        return np.stack([1 - scores, scores], axis=-1) if self._scores.task == "binary" else scores

    def export(self) -> torch.export.ExportedProgram:
        """A graph for any number of rows. It takes an encoded batch without `y`, and not raw rows.

        It gives what `predict` does, except that for a multiclass label it gives `probabilities`.
        """
        return exporting.export(self._scores, self._inputs.layout, self._device)

    def export_onnx(self, path: PathLike) -> None:
        """Writes that graph as ONNX. Its inputs have the batch's keys, and its output is called `prediction`."""
        exporting.export_onnx(self._scores, self._inputs.layout, self._device, self.fitted.fingerprint, path)

    def _run(self, data: Any) -> np.ndarray:
        columns = read_columns(data, self._inputs.input_columns)
        self._inputs.warn_of_lost_zones(columns)
        with torch.inference_mode():
            parts = [self._score(batch) for batch in self._batches(columns, is_pandas(data, "DataFrame"))]
        scores = _joined(parts)
        if len(bad := np.argwhere(~np.isfinite(scores))):
            raise SparkfeatError(
                f"The network gave {scores[tuple(bad[0])]} for row {bad[0][0]}. "
                "Check that row for an extreme number, and the weights for NaN."
            )
        return scores

    def _batches(self, columns: Mapping[str, pa.Array], from_pandas: bool) -> Iterator[dict[str, np.ndarray]]:
        layout = self._inputs.layout
        for start in range(0, max(len(next(iter(columns.values()))), 1), _BATCH_ROWS):
            some = {name: values.slice(start, _BATCH_ROWS) for name, values in columns.items()}
            rows = self._inputs.encode_columns(some, self.watch, from_pandas)
            matrices = layout.stack(rows)
            for part in cuts_by_padding(layout.sequences, rows, _BATCH_VALUES):
                batch = {key: values[part] for key, values in matrices.items()}
                yield batch | layout.pad({padder.key: rows[padder.key][part] for padder in layout.sequences})

    def _score(self, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        tensors = {key: torch.from_numpy(values).to(self._device) for key, values in batch.items()}
        return self._scores(tensors).cpu().numpy()


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Outputs for each step are as long as their batch's longest row, so zeros bring them to one length."""
    if len(parts) == 1:
        return parts[0]
    shape = (sum(map(len, parts)), *np.max([part.shape[1:] for part in parts], axis=0))
    padding = math.prod(shape) - sum(part.size for part in parts)
    if padding * parts[0].itemsize > MAX_PADDING_BYTES:
        raise SparkfeatError(
            f"The outputs for each step would have the shape {list(map(int, shape))}, with over "
            f"{MAX_PADDING_BYTES >> 20:,} MiB of padding. Predict the long rows by themselves, or set max_length."
        )
    joined, start = np.zeros(shape, parts[0].dtype), 0
    for part in parts:
        joined[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return joined


class _Scores(nn.Module):
    """The network, and then the step from its outputs to probabilities or to the label's units, in float64."""

    def __init__(self, network: nn.Module, fitted: FittedFeatures) -> None:
        super().__init__()
        target = fitted.layout.target
        self.network = network
        self.task = target.task if target else None
        self.per_step = target is not None and target not in fitted.layout.outputs
        self._classes = target.classes if target else 0
        label = next((fit.parameters for fit in fitted.fits if fit.feature.is_label), {})
        scale = [label.get("spread", 1), label.get("centre", 0)]
        self.register_buffer("_scale", torch.tensor(scale, dtype=torch.float64))

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        outputs = self._checked(self.network(batch), next(iter(batch.values())).shape[0]).double()
        if self.task == "binary":
            return outputs.sigmoid()
        if self.task == "multiclass":
            return outputs.softmax(-1)
        spread, centre = self.get_buffer("_scale").to(outputs.device)
        return outputs * spread + centre

    def _checked(self, outputs: Any, rows: int) -> Tensor:
        is_tensor = isinstance(outputs, Tensor) and outputs.ndim > 0
        if is_tensor and self.task in ("binary", "regression") and outputs.ndim == 2 + self.per_step:
            outputs = outputs.squeeze(-1) if outputs.shape[-1] == 1 else outputs
        wanted = ["rows", *["steps"] * self.per_step, *[str(self._classes)] * (self.task == "multiclass")]
        fits = is_tensor and outputs.shape[0] == rows and (self.task is None or outputs.ndim == len(wanted))
        if not fits or (self.task == "multiclass" and outputs.shape[-1] != self._classes):
            found = f"{list(outputs.shape)} for {rows} rows" if is_tensor else f"a {type(outputs).__name__}"
            raise SparkfeatError(
                f"The network must give a tensor of the shape [{', '.join(wanted)}], but gave {found}. "
                "Wrap it in a module that does."
            )
        return outputs
