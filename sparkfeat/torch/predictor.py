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
from sparkfeat.fitted.monitor import SkewMonitor
from sparkfeat.io.paths import PathLike
from sparkfeat.torch import exporting
from sparkfeat.torch.runs import Network, load_run, require_built_from

_BATCH_ROWS = 4096
_BATCH_VALUES = 1 << 19  # The most sequence values in a batch, padding included. A longer row is a batch by itself.


class Predictor:
    """Predicts from raw rows with a trained network and its fitted features. It needs neither Spark nor Java.

    Open a saved run with `Predictor.load`. Threads may share a predictor. It warns once if a column has far more
    unknown values or nulls than it had in the fit.

    Args:
        network: A module that takes a batch. It must give logits [rows] or [rows, 1] for a binary label, logits
            [rows, classes] for a multiclass one, or standardised values [rows] or [rows, 1] for regression. For a
            sequence of labels, an axis of steps follows the rows. It is put in evaluation mode.
        fitted: The fitted features that the network was built from.

    Attributes:
        fitted: Those fitted features.

    Example:
        >>> import sparkfeat as sf
        >>> from sparkfeat.torch import Predictor, TabularMLP
        >>> data = {"shop": ["a", "a", "b"], "bought": [0, 0, 1]}
        >>> fitted = sf.fit([sf.Categorical("shop"), sf.Label("bought", task="binary")], data)
        >>> predictor = Predictor(TabularMLP(fitted), fitted)
        >>> predictor.predict([{"shop": "a"}, {"shop": "new"}]).shape
        (2,)
    """

    def __init__(self, network: nn.Module, fitted: FittedFeatures) -> None:
        require_built_from(network, require_fitted(fitted))
        self.fitted = fitted
        self._inputs = fitted.without_label
        self._scores = _Scores(network, fitted).eval()
        self._device = next(network.parameters(), torch.empty(0)).device
        self.monitor = SkewMonitor(self._inputs.fits)
        # Build the look-up tables now, by encoding a row of nulls, so that the first request does not wait for them.
        self._inputs.encode_rows(dict.fromkeys(self._inputs.input_columns, (None,)))
        for fit in self._inputs.fits:
            if fit.statistics.vocabulary:
                fit.vocabulary.respellings(is_typed=False)

    @classmethod
    def load(cls, folder: PathLike, network: Network | None = None) -> Self:
        """Opens a saved run.

        Args:
            folder: What `save_run` or `sparkfeat train` wrote.
            network: A run stores weights and no code. So for any network but a `TabularMLP`, give a class or function
                that builds it from the fitted features, or an instance of the saved shape, which is copied.

        Returns:
            A predictor with the run's weights and fitted features.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import Predictor, TabularMLP, save_run
            >>> data = {"shop": ["a", "a", "b"], "bought": [0, 0, 1]}
            >>> fitted = sf.fit([sf.Categorical("shop"), sf.Label("bought", task="binary")], data)
            >>> save_run("run", TabularMLP(fitted), fitted)
            >>> Predictor.load("run").predict([{"shop": "a"}]).shape
            (1,)
        """
        if isinstance(network, nn.Module):
            network = copy.deepcopy(network)
        return cls(*load_run(folder, network))

    @property
    def classes(self) -> np.ndarray:
        """The label's values, in the order of the columns of `probabilities`.

        Returns:
            An array [classes]. It is empty for regression, and without a label.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import Predictor, TabularMLP
            >>> data = {"shop": ["a", "a", "b"], "bought": ["yes", "no", "yes"]}
            >>> fitted = sf.fit([sf.Categorical("shop"), sf.Label("bought", task="binary")], data)
            >>> Predictor(TabularMLP(fitted), fitted).classes.tolist()
            ['no', 'yes']
        """
        target = self.fitted.layout.target
        return self.fitted.decode_label(np.arange(target.classes)) if target else np.zeros(0, object)

    def predict(self, data: Any) -> np.ndarray:
        """Encodes raw rows and predicts their labels.

        Args:
            data: A list of dicts, a dict of lists, a pandas DataFrame or an Arrow table. A label column is not read.
                A field that is left out is an error, so give None for a missing value.

        Returns:
            An array [rows]: the probability of the greater class (binary), the likeliest class (multiclass) or the
            value in the label's own units (regression). For a sequence of labels it is [rows, L], and the steps past
            a row's length mean nothing. Without a label, it is the network's output as float64.

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import Predictor, TabularMLP
            >>> data = {"price": [1.0, 2.0, 3.0], "size": ["S", "M", "L"]}
            >>> fitted = sf.fit([sf.Numeric("price"), sf.Label("size", task="multiclass")], data)
            >>> sizes = Predictor(TabularMLP(fitted), fitted).predict([{"price": 2.5}, {"price": None}])
            >>> sizes.shape, sizes[0] in ("S", "M", "L")
            ((2,), True)
        """
        scores = self._run(data)
        return self.fitted.decode_label(scores.argmax(-1)) if self._scores.task == "multiclass" else scores

    def probabilities(self, data: Any) -> np.ndarray:
        """Encodes raw rows and predicts the probability of each class of a binary or multiclass label.

        Args:
            data: Raw rows, as for `predict`.

        Returns:
            float64 [rows, classes], in the order of `classes`. For a sequence of labels, [rows, L, classes].

        Example:
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import Predictor, TabularMLP
            >>> data = {"price": [1.0, 2.0, 3.0], "size": ["S", "M", "L"]}
            >>> fitted = sf.fit([sf.Numeric("price"), sf.Label("size", task="multiclass")], data)
            >>> probabilities = Predictor(TabularMLP(fitted), fitted).probabilities({"price": [0.5, 2.5]})
            >>> probabilities.shape
            (2, 3)
            >>> probabilities.sum(axis=1).round(6).tolist()
            [1.0, 1.0]
        """
        if not len(self.classes):
            raise SparkfeatError("Only a binary or a multiclass label has probabilities. Use predict.")
        scores = self._run(data)
        return np.stack([1 - scores, scores], axis=-1) if self._scores.task == "binary" else scores

    def export(self) -> torch.export.ExportedProgram:
        """Exports the network with `torch.export`, as a graph that takes encoded batches and not raw rows.

        The number of rows is free, and so is the length of a sequence that has no `max_length`.

        Returns:
            A program that takes a dict of tensors: the batch without `y`. It gives what `predict` does, as float64
            [rows], except that for a multiclass label it gives `probabilities`, [rows, classes].

        Example:
            >>> import torch
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import Predictor, TabularMLP
            >>> data = {"shop": ["a", "a", "b"], "bought": [0, 0, 1]}
            >>> fitted = sf.fit([sf.Categorical("shop"), sf.Label("bought", task="binary")], data)
            >>> program = Predictor(TabularMLP(fitted), fitted).export()
            >>> batch = fitted.encode({"shop": ["a", "b"]})
            >>> tensors = {key: torch.from_numpy(values) for key, values in batch.items()}
            >>> tuple(program.module()(tensors).shape)
            (2,)
        """
        return exporting.export(self._scores, self._inputs.layout, self._device)

    def export_onnx(self, path: PathLike) -> None:
        """Writes the graph of `export` as an ONNX file. It needs the `onnx` extra.

        The inputs have the batch's keys, without `y`, and the output is called `prediction`. The file's metadata has
        `sparkfeat.fingerprint`: check it against the fitted features that you encode with.

        Args:
            path: The file to write. It holds at most 2 GiB of weights.

        Example:
            >>> import onnx
            >>> import sparkfeat as sf
            >>> from sparkfeat.torch import Predictor, TabularMLP
            >>> data = {"shop": ["a", "a", "b"], "bought": [0, 0, 1]}
            >>> fitted = sf.fit([sf.Categorical("shop"), sf.Label("bought", task="binary")], data)
            >>> Predictor(TabularMLP(fitted), fitted).export_onnx("model.onnx")
            >>> graph = onnx.load("model.onnx").graph
            >>> [value.name for value in graph.input], [value.name for value in graph.output]
            (['x_cat'], ['prediction'])
        """
        exporting.export_onnx(self._scores, self._inputs.layout, self._device, self.fitted.fingerprint, path)

    def _run(self, data: Any) -> np.ndarray:
        """Scores raw rows in batches, and refuses a result that is not finite."""
        columns = read_columns(data, self._inputs.input_columns)
        self._inputs.warn_of_lost_zones(columns)
        with torch.inference_mode():
            parts = [self._score(batch) for batch in self._batches(columns, is_pandas(data, "DataFrame"))]
        scores = _concatenate(parts)
        not_finite = np.argwhere(~np.isfinite(scores))
        if len(not_finite):
            index = tuple(not_finite[0])
            raise SparkfeatError(
                f"The network gave {scores[index]} for row {index[0]}. "
                "Check that row for an extreme number, and the weights for NaN."
            )
        return scores

    def _batches(self, columns: Mapping[str, pa.Array], from_pandas: bool) -> Iterator[dict[str, np.ndarray]]:
        """Yields encoded batches, cut so that one long sequence does not pad the others. No rows give one batch."""
        layout = self._inputs.layout
        row_count = len(next(iter(columns.values())))
        for start in range(0, max(row_count, 1), _BATCH_ROWS):
            chunk = {name: values.slice(start, _BATCH_ROWS) for name, values in columns.items()}
            rows = self._inputs.encode_columns(chunk, self.monitor, from_pandas)
            matrices = layout.stack(rows)
            for part in cuts_by_padding(layout.sequences, rows, _BATCH_VALUES):
                batch = {key: values[part] for key, values in matrices.items()}
                sequences = {padder.key: rows[padder.key][part] for padder in layout.sequences}
                yield batch | layout.pad(sequences)

    def _score(self, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        tensors = {key: torch.from_numpy(values).to(self._device) for key, values in batch.items()}
        return self._scores(tensors).cpu().numpy()


def _concatenate(parts: list[np.ndarray]) -> np.ndarray:
    """Joins the outputs of the batches. Outputs with an axis of steps are padded with zeros to the longest."""
    if len(parts) == 1:
        return parts[0]
    row_shape = np.max([part.shape[1:] for part in parts], axis=0)
    shape = (sum(map(len, parts)), *row_shape)
    padding = math.prod(shape) - sum(part.size for part in parts)
    if padding * parts[0].itemsize > MAX_PADDING_BYTES:
        raise SparkfeatError(
            f"The outputs for each step would have the shape {list(map(int, shape))}, with over "
            f"{MAX_PADDING_BYTES >> 20:,} MiB of padding. Predict the long rows by themselves, or set max_length."
        )
    joined = np.zeros(shape, parts[0].dtype)
    start = 0
    for part in parts:
        rows = slice(start, start + len(part))
        other_axes = [slice(size) for size in part.shape[1:]]
        joined[(rows, *other_axes)] = part
        start += len(part)
    return joined


class _Scores(nn.Module):
    """Runs the network, and turns its outputs into probabilities or into the label's units, in float64."""

    def __init__(self, network: nn.Module, fitted: FittedFeatures) -> None:
        super().__init__()
        target = fitted.layout.target
        self.network = network
        self.task = target.task if target else None
        self.per_step = target is not None and target not in fitted.layout.outputs
        self._classes = target.classes if target else 0
        scale = [target.spread, target.centre] if target else [1, 0]
        self.register_buffer("_scale", torch.tensor(scale, dtype=torch.float64))

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        rows = next(iter(batch.values())).shape[0]
        outputs = self._checked(self.network(batch), rows).double()
        if self.task == "binary":
            return outputs.sigmoid()
        if self.task == "multiclass":
            return outputs.softmax(-1)
        spread, centre = self.get_buffer("_scale").to(outputs.device)
        return outputs * spread + centre

    def _checked(self, outputs: Any, rows: int) -> Tensor:
        """Checks the shape of the network's outputs. One value for each label may come with a last axis of 1."""
        axes = ["rows", "steps"] if self.per_step else ["rows"]
        if self.task == "multiclass":
            axes.append(str(self._classes))
        if not isinstance(outputs, Tensor) or outputs.ndim == 0:
            raise _wrong_outputs(axes, f"a {type(outputs).__name__}")

        if self.task in ("binary", "regression") and outputs.ndim == len(axes) + 1 and outputs.shape[-1] == 1:
            outputs = outputs.squeeze(-1)
        has_rows = outputs.shape[0] == rows
        has_axes = self.task is None or outputs.ndim == len(axes)
        has_classes = self.task != "multiclass" or outputs.shape[-1] == self._classes
        if not (has_rows and has_axes and has_classes):
            raise _wrong_outputs(axes, f"{list(outputs.shape)} for {rows} rows")
        return outputs


def _wrong_outputs(axes: list[str], received: str) -> SparkfeatError:
    return SparkfeatError(
        f"The network must give a tensor of the shape [{', '.join(axes)}], but gave {received}. "
        "Wrap it in a module that does."
    )
