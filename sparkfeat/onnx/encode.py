"""Builds the graph that turns raw columns into a batch, and puts it in front of a network's.

The recipes for sequences and numbers are here too. Like `FittedFeatures.encode`, the latter work in float64.
"""

import functools
from collections.abc import Callable

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, helper

from sparkfeat.columns.numbers import FLOAT32_MAX
from sparkfeat.errors import SparkfeatError
from sparkfeat.features.base import Fit
from sparkfeat.features.outputs import Ids
from sparkfeat.features.recipes import (
    NORMAL_SCORES,
    NORMAL_SHARES,
    Bin,
    EachStep,
    HashTogether,
    LookUp,
    LookUpGroup,
    ReadClock,
    Recipe,
    Scale,
)
from sparkfeat.features.sequence import Sequence, pairs_in_step
from sparkfeat.fitted.features import FittedFeatures
from sparkfeat.fitted.layout import X_CAT, X_NUM, Layout, Padder
from sparkfeat.onnx import keys
from sparkfeat.onnx.builder import BOOL, DOUBLE, FLOAT, INT64, OPSETS, PREFIX, STRING, Graph, Value
from sparkfeat.onnx.inputs import ROWS, Column, Inputs
from sparkfeat.onnx.times import read_clock
from sparkfeat.vocabulary.memory import FIRST_UNKNOWN_ID, NULL_ID

BATCH = f"{PREFIX}batch/"  # Before each batch key, since a column may have the same name.
_IR_VERSION = 10


def encoding_model(fitted: FittedFeatures) -> ModelProto:
    """A model from the raw columns to the batch, less its labels and weight. Its outputs are called BATCH + key."""
    fitted = fitted._inputs
    graph, layout = Graph(), fitted.layout
    recipes = list(map(_recipe_of, fitted.fits))
    inputs = Inputs(graph, fitted, recipes)
    padders = {padder.steps.name: padder for padder in layout.sequences}
    lists = {feature.name: feature for feature in fitted.features if isinstance(feature, Sequence)}
    ids: list[Value] = []
    scaled: list[Value] = []
    batch: dict[str, Value] = {}
    for fit, recipe in zip(fitted.fits, recipes, strict=True):
        if isinstance(recipe, EachStep):
            padder = padders[fit.feature.name]
            leader = lists[padder.steps.in_step_with or fit.feature.name]
            batch |= _sequence(recipe, fit.feature.columns[0], inputs, padder, leader)
            continue
        if isinstance(recipe, LookUpGroup):
            columns = list(map(inputs.column, recipe.columns))
            scaled.append(keys.look_up_group(recipe, columns, keys.folds_of(recipe, inputs)))
            continue
        column: Callable[[str], Column] = inputs.column
        if isinstance(recipe, Scale) and recipe.is_array:
            column = functools.partial(inputs.arrays, width=len(recipe.centre))
        for output in _encoded(recipe, column):
            if output.type == INT64:
                ids.append(output.column())
            else:
                scaled.append(output)
    _check_lengths(fitted, inputs)
    batch |= {key: graph.concat(columns, axis=1) for key, columns in {X_CAT: ids, X_NUM: scaled}.items() if columns}
    outputs = {BATCH + field.key: batch[field.key] for field in layout.fields}
    return _model(graph.finish(outputs, {BATCH + field.key: [ROWS, *field.shape] for field in layout.fields}))


def with_encoding(network: ModelProto, encoding: ModelProto) -> ModelProto:
    """One model of the two. `network` takes the batch's keys, and keeps the names of its outputs."""
    names = [output.name for output in network.graph.output]
    for name in {value.name for value in encoding.graph.input}.intersection(names):
        raise SparkfeatError(f"The graph's output is called {name!r}, and so is a column. Rename that column.")
    model = onnx.compose.add_prefix(network, BATCH, rename_functions=False, inplace=True)
    graph = model.graph
    nodes = [*encoding.graph.node, *graph.node]
    for output, name in zip(graph.output, names, strict=True):
        nodes.append(helper.make_node("Identity", [output.name], [name]))
        output.name = name
        output.type.tensor_type.shape.dim[0].dim_param = ROWS
    constants = [*encoding.graph.initializer, *graph.initializer]
    joined = _model(helper.make_graph(nodes, "sparkfeat", encoding.graph.input, graph.output, constants))
    joined.functions.extend(model.functions)
    joined.opset_import.extend(opset for opset in model.opset_import if opset.domain not in OPSETS)
    return joined


def add_batch_checks(network: ModelProto, layout: Layout) -> None:
    """Makes a model that takes a batch fail on lists out of step, and on an id outside its table.

    On a GPU, the look-up of such an id would give zeros.
    """
    limits: dict[str, int | list[int]] = {X_CAT: [ids.cardinality for ids in layout.ids]}
    for padder in layout.sequences:
        if isinstance(padder.steps.element, Ids):
            limits[padder.key] = padder.steps.element.cardinality
    graph = Graph()
    for key in [value.name for value in network.graph.input if value.name in limits]:
        ids = Value(graph, key, INT64)
        message = f"An id in {key} is out of data bounds. Encode with the fitted features that built this model"
        graph.refuse((ids < 0) | (ids >= limits[key]), message)
    _check_batch_lengths(network, layout, graph)

    # The checks go between the network's results and the model's outputs, which keep their names.
    results = {output.name: f"{PREFIX}unchecked/{output.name}" for output in network.graph.output}
    for node in network.graph.node:
        node.input[:] = [results.get(name, name) for name in node.input]
        node.output[:] = [results.get(name, name) for name in node.output]
    outputs = {name: Value(graph, result, DOUBLE) for name, result in results.items()}
    checks = graph.finish(outputs, dict.fromkeys(outputs, ()))
    network.graph.node.extend(checks.node)
    network.graph.initializer.extend(checks.initializer)


def _check_batch_lengths(network: ModelProto, layout: Layout, graph: Graph) -> None:
    """A network reads only a leader's lengths, so the exporter before torch 2.6 drops the others from its inputs."""
    for name, follower in layout.input_sequences.items():
        if (leader := layout.input_sequences.get(follower.steps.in_step_with or "")) is None:
            continue
        for key in (leader.length_key, follower.length_key):
            if all(value.name != key for value in network.graph.input):
                network.graph.input.append(helper.make_tensor_value_info(key, INT64, [ROWS]))
        are_equal = Value(graph, leader.length_key, INT64).equals(Value(graph, follower.length_key, INT64))
        graph.refuse(~are_equal, f"{leader.steps.name!r} and {name!r} are in step, but differ in length")


def _model(graph: GraphProto) -> ModelProto:
    opsets = [helper.make_opsetid(domain, version) for domain, version in OPSETS.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="sparkfeat")


def _recipe_of(fit: Fit) -> Recipe:
    if (recipe := fit._recipe) is None:
        kind = type(getattr(fit.feature, "element", fit.feature)).__name__
        raise SparkfeatError(
            f"Feature {fit.feature.name!r} is a {kind}, which an ONNX graph cannot encode. "
            "Export without raw=True and encode in Python, or serve the run through MLflow."
        )
    return recipe


def _encoded(recipe: Recipe, column: Callable[[str], Column]) -> list[Value]:
    """One value for each output: int64 [n] for ids, and float32 [n, width] for numbers."""
    match recipe:
        case LookUp():
            return [keys.look_up(recipe, column(recipe.column))]
        case HashTogether():
            return [keys.hash_together(recipe, list(map(column, recipe.columns)))]
        case Bin():
            return [_bin_ids(recipe, column(recipe.column).numbers)]
        case Scale():
            return _scaled(recipe, column(recipe.column).numbers.reshape(-1, len(recipe.centre)))
        case ReadClock():
            return read_clock(recipe, column(recipe.column))
    raise AssertionError("Sequences and groups are encoded by the caller.")


def _sequence(recipe: EachStep, name: str, inputs: Inputs, padder: Padder, leader: Sequence) -> dict[str, Value]:
    """Takes the steps that are kept out of the padded lists, encodes those, and pads them with zeros.

    A server may pad each column as it likes, so lists that are in step all take the length of their `leader`.
    """
    lists, counts = inputs.lists(name), inputs.lengths(name)
    graph, width = counts.graph, recipe.width
    rows, room = counts.size(), lists.values.size(1)
    is_bad = (counts < 0) | (counts > room) | (counts % width > 0)
    graph.refuse(is_bad, f"{name}_length must count the values in its row, which must be whole steps of {width}")
    given = is_bad.where(0, counts) // width
    lengths = given.clip(None, recipe.max_length)
    if recipe.max_length is None:
        steps = inputs.lists(leader.columns[0]).values.size(1) // (leader.width or 1)
    else:
        steps = graph.constant([recipe.max_length])

    positions = graph.node("Range", [0, (steps * width).apply("Squeeze"), 1])
    first = (given - lengths) * width if recipe.keeps_last else lengths * 0
    is_real = positions < (lengths * width).column()
    indices = is_real.where(first.column() + positions, room)

    def kept(values: Value, filler: object) -> Value:
        with_filler = graph.concat([values, graph.filled([rows, 1], filler, values.type)], axis=1)
        return with_filler.apply("GatherElements", indices, axis=1).reshape(-1)

    filler = np.nan if lists.nulls is None else "" if lists.values.type == STRING else 0
    column = Column(name, lists.fitted_type, kept(lists.values, filler), lists.nulls and kept(lists.nulls, True))
    step_shape = padder.steps.step_shape
    encoded = graph.concat(_encoded(recipe.element, lambda _: column), axis=1).reshape(rows, steps, *step_shape)
    is_step = graph.node("Range", [0, steps.apply("Squeeze"), 1]) < lengths.column()
    is_step = is_step.apply("Unsqueeze", [2]) if step_shape else is_step
    return {padder.key: is_step.where(encoded, 0), padder.length_key: lengths}


def _check_lengths(fitted: FittedFeatures, inputs: Inputs) -> None:
    """Makes the graph fail on a row whose lists in step differ in length, before they are cut."""
    for pair in pairs_in_step(fitted.features):
        first, second = (feature.columns[0] for feature in pair)
        leading, following = (inputs.lengths(feature.columns[0]) // (feature.width or 1) for feature in pair)
        message = f"Columns {first!r} and {second!r} are in step, but differ in length. Give both a value for each step"
        leading.graph.refuse(~leading.equals(following), message)


def _bin_ids(recipe: Bin, numbers: Value) -> Value:
    numbers = _as_float32(numbers) if recipe.rounds_to_float32 else numbers
    return numbers.apply("IsNaN", gives=BOOL).where(NULL_ID, numbers.count_up_to(recipe.edges) + FIRST_UNKNOWN_ID)


def _scaled(recipe: Scale, numbers: Value) -> list[Value]:
    """From float64 [n, width] to float32 of that shape, and the flags."""
    numbers = _as_float32(numbers) if recipe.rounds_to_float32 else numbers
    is_finite = numbers.apply("Abs") < np.inf
    if recipe.clip:
        numbers = numbers.clip(*recipe.clip)
    if recipe.log:
        numbers = numbers.apply("Sign") * _log1p(numbers.apply("Abs"))
    numbers = (is_finite.where(numbers, recipe.fill) - recipe.centre) / recipe.spread
    if recipe.knots:
        columns = [numbers.apply("Gather", position, axis=1) for position in range(len(recipe.knots))]
        shares = [_interpolated(column, *np.array(knots)) for column, knots in zip(columns, recipe.knots, strict=True)]
        scores = [numbers.graph.shared("normal", _normal_scores, share, DOUBLE) for share in shares]
        numbers = numbers.graph.concat([score.column() for score in scores], axis=1)
    is_too_large = numbers.apply("Abs") > FLOAT32_MAX
    numbers.graph.refuse(is_too_large, f"Column {recipe.column!r} is too large for float32 once scaled. Clip it")
    encoded = numbers.cast(FLOAT)
    return [encoded, (~is_finite).cast(FLOAT)] if recipe.missing_flag else [encoded]


def _as_float32(numbers: Value) -> Value:
    rounded = numbers.cast(FLOAT).cast(DOUBLE)
    return (rounded.apply("Abs") < np.inf).where(rounded, numbers)


def _log1p(numbers: Value) -> Value:
    """ONNX has only a plain logarithm. The factor makes up for what the sum rounds away."""
    above_one = numbers + 1
    return above_one.equals(1).where(numbers, above_one.apply("Log") * (numbers / (above_one - 1)))


def _normal_scores(shares: Value) -> Value:
    return _interpolated(shares, NORMAL_SHARES, NORMAL_SCORES)


def _interpolated(numbers: Value, xs: np.ndarray, ys: np.ndarray) -> Value:
    """As `np.interp`."""
    numbers = numbers.clip(xs[0], xs[-1])
    indices = numbers.count_up_to(xs) - 1
    widths, rises = np.append(np.diff(xs), 1), np.append(np.diff(ys), 0)
    return indices.look_up(ys) + (numbers - indices.look_up(xs)) / indices.look_up(widths) * indices.look_up(rises)
