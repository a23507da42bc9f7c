"""Gives raw rows to an ONNX graph, as the guide tells a server to."""

import datetime

import numpy as np
import onnx
import onnxruntime

from sparkfeat.columns.arrays import read_columns
from sparkfeat.columns.numbers import read_matrix
from sparkfeat.columns.sequences import read_steps
from sparkfeat.onnx.encode import BATCH, encoding_model
from tests.helpers import assert_same_batch

JUNK = {"tensor(string)": "not read", "tensor(int64)": 7, "tensor(double)": np.nan}


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options)


def _plain(value, type_):
    if value is None or value != value:
        return JUNK[type_]
    if type_ == "tensor(string)":
        if isinstance(value, datetime.date):
            return value.isoformat()
        return value if isinstance(value, str) else format(value.normalize(), "f")
    return int(value) if type_ == "tensor(int64)" else float(value)


def feed(session, fitted, data):
    types = {value.name: value for value in session.get_inputs()}
    found = {}
    for name, column in read_columns(data, fitted._inputs._input_columns).items():
        type_, shape = types[name].type, types[name].shape
        if f"{name}_length" in types:
            [width] = {getattr(f, "width", None) or 1 for f in fitted.features if name in f.columns} - {1} or {1}
            flat, steps = read_steps(column, name, width if width > 1 else None, fitted._source_types[name])
            values, lengths = iter(flat.to_pylist()), steps * width
            rows = [
                [next(values) if n < length else None for n in range(max(lengths, default=0))] for length in lengths
            ]
            found[f"{name}_length"], shape = lengths, (len(lengths), max(lengths, default=0))
        elif len(shape) == 2:
            matrix = read_matrix(column, name)
            found[name] = matrix if matrix.size else np.full((len(column), shape[1]), np.nan)
            continue
        else:
            rows, shape = [column.to_pylist()], (len(column),)
        dtype = {"tensor(string)": object, "tensor(int64)": np.int64, "tensor(double)": np.float64}[type_]
        values = [value for row in rows for value in row]
        found[name] = np.array([_plain(value, type_) for value in values], dtype).reshape(shape)
        if type_ != "tensor(double)":
            found[f"{name}_is_null"] = np.array([v is None or v != v for v in values], bool).reshape(shape)
    return found


def graph_encoder(fitted):
    model = encoding_model(fitted)
    onnx.checker.check_model(model)
    session = session_of(model.SerializeToString())
    keys = [output.name.removeprefix(BATCH) for output in session.get_outputs()]
    return lambda data: dict(zip(keys, session.run(None, feed(session, fitted, data)), strict=True))


def assert_close_batch(found, expected):
    """Ids are exact, and numbers differ by no more than their last digits."""
    for key, values in expected.items():
        if values.dtype == np.float32:
            np.testing.assert_allclose(found[key], values, rtol=3e-7, atol=1e-7, err_msg=key)
            found[key] = values.astype(found[key].dtype)
    assert_same_batch(found, expected)
