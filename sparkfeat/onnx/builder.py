"""Writes ONNX nodes through Python's operators, so that a graph reads like NumPy code.

    graph = Graph()
    price = graph.input("price", DOUBLE, ["rows"])
    graph.refuse(price < 0, "A price is negative")
    proto = graph.finish({"doubled": price * 2}, {"doubled": ["rows"]})

A value is flat, [n], unless its function says otherwise.
"""

import graphlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

BOOL, FLOAT, DOUBLE, INT64, STRING, UINT32 = (
    TensorProto.BOOL,
    TensorProto.FLOAT,
    TensorProto.DOUBLE,
    TensorProto.INT64,
    TensorProto.STRING,
    TensorProto.UINT32,
)
OPSETS = {"": 20, "ai.onnx.ml": 2, "com.microsoft": 1}  # 20 has the operators on text.
PREFIX = "sparkfeat/"


def _operator(name: str, is_reflected: bool = False, gives: int | None = None) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        first, second = self.graph.alike(self, other)
        operands = (second, first) if is_reflected else (first, second)
        return self.graph.node("StringConcat" if (name, first.type) == ("Add", STRING) else name, operands, gives)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Its operators mean what NumPy's do, and `+` joins texts."""

    graph: "Graph"
    name: str
    type: int

    __add__, __radd__ = _operator("Add"), _operator("Add", is_reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", is_reflected=True)
    __mul__, __mod__ = _operator("Mul"), _operator("Mod")
    __and__, __or__ = _operator("And"), _operator("Or")
    __lt__, __le__ = _operator("Less", gives=BOOL), _operator("LessOrEqual", gives=BOOL)
    __gt__, __ge__ = _operator("Greater", gives=BOOL), _operator("GreaterOrEqual", gives=BOOL)
    equals = _operator("Equal", gives=BOOL)

    def __truediv__(self, other: Any) -> "Value":
        return self.graph.node("Div", self.graph.alike(self.cast(DOUBLE), other))

    def __floordiv__(self, other: Any) -> "Value":
        """For integers and a positive divisor. Div itself rounds towards 0."""
        quotient = self.graph.node("Div", self.graph.alike(self, other))
        return quotient - (quotient * other > self).cast(INT64)

    def __invert__(self) -> "Value":
        return self.apply("Not")

    def apply(self, operator: str, *operands: Any, gives: int | None = None, **attributes: Any) -> "Value":
        return self.graph.node(operator, [self, *operands], gives, **attributes)

    def cast(self, type_: int) -> "Value":
        return self if type_ == self.type else self.apply("Cast", gives=type_, to=type_)

    def where(self, if_true: Any, if_false: Any) -> "Value":
        """For a mask: as `np.where`."""
        first, second = self.graph.alike(if_true, if_false)
        return self.graph.node("Where", [self, first, second], first.type)

    def clip(self, low: Any, high: Any) -> "Value":
        """NaN stays. A bound may be None."""
        raised = self if low is None else (self < low).where(low, self)
        return raised if high is None else (raised > high).where(high, raised)

    def reshape(self, *sizes: "int | Value") -> "Value":
        """A size is a number or a value [1]."""
        return self.apply("Reshape", self.graph.shape(sizes), allowzero=1)

    def size(self, axis: int = 0) -> "Value":
        """[1]."""
        return self.apply("Shape", gives=INT64, start=axis, end=axis + 1)

    def column(self) -> "Value":
        """[n, 1]."""
        return self.apply("Unsqueeze", [1])

    def look_up(self, table: Any) -> "Value":
        """The rows of a table at these indices. An index of -1 is the last."""
        return self.graph.constant(table).apply("Gather", self)

    def count_up_to(self, ascending: np.ndarray) -> "Value":
        """How many of the table's numbers are at or below each value. ONNX has no search, so this one bisects.

        The count is built bit by bit, from the highest. For 25 in [10, 20, 30] it tries 2 (20 <= 25, so that stays) and
        then 3 (30 > 25). The table is padded to a power of two with numbers that no value reaches.
        """
        bits = len(ascending).bit_length()
        beyond = np.iinfo(np.int64).max if ascending.dtype.kind == "i" else np.nan
        table = self.graph.constant(
            np.concatenate([[beyond], ascending, np.full((1 << bits) - len(ascending), beyond)])
        )
        count = self.graph.filled([self.size()], 0)
        for bit in reversed(range(bits)):
            further = count + (1 << bit)
            count = (table.apply("Gather", further) <= self).where(further, count)
        return count


class Graph:
    """Collects inputs, nodes and constants. `finish` makes a `GraphProto` of those that the outputs need."""

    def __init__(self) -> None:
        self.inputs: dict[str, Value] = {}
        self._input_infos: list[Any] = []
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._small_constants: dict[tuple[int, str], Value] = {}
        self._numbers = itertools.count()
        self._shared: dict[Hashable, tuple[Callable[[Value], Value], list[tuple[Value, Value]]]] = {}
        self._guards: list[Value] = []

    def input(self, name: str, type_: int, shape: Sequence[str | int]) -> Value:
        self._input_infos.append(helper.make_tensor_value_info(name, type_, shape))
        self.inputs[name] = Value(self, name, type_)
        return self.inputs[name]

    def constant(self, value: Any, type_: int | None = None) -> Value:
        if isinstance(value, Value):
            return value
        array = np.asarray(value, None if type_ is None else helper.tensor_dtype_to_np_dtype(type_))
        array = np.asarray(value, object) if array.dtype.kind == "U" else array
        type_ = helper.np_dtype_to_tensor_dtype(array.dtype)
        key = (type_, repr(array.tolist())) if array.size <= 4 else None
        if key in self._small_constants:
            return self._small_constants[key]
        constant = self._new_value(type_)
        self._constants.append(numpy_helper.from_array(array, constant.name))
        if key:
            self._small_constants[key] = constant
        return constant

    def alike(self, first: Any, second: Any) -> tuple[Value, Value]:
        """Two operands in one type: that of a `Value` among them, or float64 if one of them is."""
        types = [operand.type for operand in (first, second) if isinstance(operand, Value)]
        type_ = DOUBLE if DOUBLE in types else (types or [self.constant(first).type])[0]
        return self.constant(first, type_).cast(type_), self.constant(second, type_).cast(type_)

    def node(self, operator: str, operands: Sequence[Any], gives: int | None = None, **attributes: Any) -> Value:
        """The first output of a new node. Without `gives`, it has the type of the first operand."""
        values = list(map(self.constant, operands))
        result = self._new_value(gives or values[0].type)
        unused = [self._new_value(INT64).name] if operator == "StringSplit" else []
        names = [value.name for value in values]
        self._nodes.append(helper.make_node(operator, names, [result.name, *unused], **attributes))
        return result

    def concat(self, values: Sequence[Any], axis: int = 0) -> Value:
        return self.constant(values[0]) if len(values) == 1 else self.node("Concat", values, axis=axis)

    def shape(self, sizes: Sequence[int | Value]) -> Value:
        if not any(isinstance(size, Value) for size in sizes):
            return self.constant(list(sizes))
        return self.concat([size if isinstance(size, Value) else [size] for size in sizes])

    def filled(self, sizes: Sequence[int | Value], filler: Any, type_: int | None = None) -> Value:
        return self.constant(filler, type_).apply("Expand", self.shape(sizes))

    def shared(self, key: Hashable, function: Callable[[Value], Value], value: Value, gives: int) -> Value:
        """`function(value)`, from one call on all the values that come with this key, put end to end.

        A vocabulary is then stored once, and a long chain of nodes runs once for all columns.
        """
        result = self._new_value(gives)
        self._shared.setdefault(key, (function, []))[1].append((value, result))
        return result

    def refuse(self, is_bad: Value, message: str) -> None:
        """Fails the run if any of the mask is true.

        A graph cannot raise, but an error shows the name of the node that failed. This node reshapes one zero to
        `1 + count` values. Shapes are checked on the host, so that fails on a GPU too. A look-up out of range would
        not: on CUDA it gives 0.
        """
        count = is_bad.cast(INT64).apply("ReduceSum", keepdims=0)
        shape = (count + 1).apply("Unsqueeze", [0])
        self._guards.append(self.node("Reshape", [[0], shape], name=f"{message} (check {len(self._guards) + 1})"))

    def finish(self, outputs: dict[str, Value], shapes: dict[str, Sequence[str | int | None]]) -> GraphProto:
        while self._shared:
            self._call_shared(*self._shared.pop(next(iter(self._shared))))
        # A node that no output depends on may be dropped, so each output has the checks' zeros added.
        zero = self.concat(self._guards).apply("ReduceSum", keepdims=0) if self._guards else None
        for name, value in outputs.items():
            checked = value if zero is None else value + zero.cast(value.type)
            self._nodes.append(helper.make_node("Identity", [checked.name], [name]))
        infos = [helper.make_tensor_value_info(name, value.type, shapes[name]) for name, value in outputs.items()]
        nodes = _sorted_nodes(self._nodes, list(outputs))
        used = {name for node in nodes for name in node.input}
        constants = [constant for constant in self._constants if constant.name in used]
        return helper.make_graph(nodes, "encode", self._input_infos, infos, constants)

    def _call_shared(self, function: Callable[[Value], Value], calls: list[tuple[Value, Value]]) -> None:
        values = [value for value, _ in calls]
        results = [result.name for _, result in calls]
        joined = function(self.concat(values))
        if len(calls) == 1:
            self._nodes.append(helper.make_node("Identity", [joined.name], results))
        else:
            sizes = self.concat([value.size() for value in values])
            self._nodes.append(helper.make_node("Split", [joined.name, sizes.name], results))

    def _new_value(self, type_: int) -> Value:
        return Value(self, f"{PREFIX}{next(self._numbers)}", type_)


def _sorted_nodes(nodes: list[NodeProto], outputs: list[str]) -> list[NodeProto]:
    """The nodes that the outputs need, each after those that make its inputs."""
    maker = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs: dict[int, list[int]] = {}
    waiting = [maker[name] for name in outputs]
    while waiting:
        index = waiting.pop()
        if index not in needs:
            needs[index] = [maker[name] for name in nodes[index].input if name in maker]
            waiting += needs[index]
    return [nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
