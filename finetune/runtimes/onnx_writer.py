"""Building an ONNX graph, with conversions between the NHWC and NCHW layouts where needed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

OPSET = 17
HEAD_SCOPE = "head"  # the prefix of the node names of every head


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # as in Keras, whatever the layout, and without the batch axis
    is_nchw: bool = False
    dtype: int = TensorProto.FLOAT

    def get_axis(self, keras_axis: int) -> int:
        axis = keras_axis % (len(self.shape) + 1)
        return (0, 2, 3, 1)[axis] if self.is_nchw else axis


class GraphWriter:
    """Its `add_` methods return the name of the new value, and the others return a `Tensor`."""

    def __init__(self, scope: str = "") -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.scope = scope  # the prefix of new names
        self._ids = count()
        self._transposed: dict[str, Tensor] = {}

    def add_constant(self, value: Any, dtype: Any = np.float32) -> str:
        name = f"{self.scope}/constant_{next(self._ids)}"
        self.constants[name] = np.asarray(value, dtype)
        return name

    def add_integers(self, *values: int) -> str:
        return self.add_constant(values, np.int64)

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.scope}/{op_type}_{next(self._ids)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def to_layout(self, x: Tensor, is_nchw: bool) -> Tensor:
        """Convolutions need NCHW, and matrix products need NHWC."""
        if x.is_nchw == is_nchw or len(x.shape) != 3:
            return x
        if x.name not in self._transposed:
            y = self.transpose(x, (0, 3, 1, 2) if is_nchw else (0, 2, 3, 1))
            self._transposed[x.name] = replace(y, is_nchw=is_nchw)
        return self._transposed[x.name]

    def apply_op(self, op_type: str, *operands: Any, **attributes: Any) -> Tensor:
        """Apply an operator to tensors and arrays, keeping the first tensor's shape and layout."""
        first = next(x for x in operands if isinstance(x, Tensor))

        def add_operand(x: Any) -> str:
            if isinstance(x, Tensor):
                return self.to_layout(x, first.is_nchw).name
            if first.is_nchw and np.ndim(x):
                x = np.moveaxis(np.reshape(x, (1, 1, 1, *np.shape(x))[-3:]), -1, 0)
            return self.add_constant(x)

        name = self.add_node(op_type, *map(add_operand, operands), **attributes)
        return replace(first, name=name)

    def slice_axis(self, x: Tensor, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
        bounds = map(self.add_integers, (start, stop, x.get_axis(axis), step))
        return replace(x, name=self.add_node("Slice", x.name, *bounds))

    # These four have TensorFlow's signatures, for `compute_attention`.
    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        name = self.add_node("Reshape", self.to_layout(x, False).name, self.add_integers(*shape))
        return Tensor(name, tuple(shape[1:]))

    def transpose(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        return self.apply_op("Transpose", x, perm=perm)

    def matmul(self, a: Tensor, b: Any, transpose_b: bool = False) -> Tensor:
        b = self.transpose(b, (0, 1, 3, 2)) if transpose_b else b
        return self.apply_op("MatMul", self.to_layout(a, False), b)

    def softmax(self, x: Tensor, axis: int = -1) -> Tensor:
        return self.apply_op("Softmax", x, axis=x.get_axis(axis))

    def build_model(self, source: Tensor, outputs: Mapping[str, Tensor]) -> onnx.ModelProto:
        """Return the model. The constants move into it, so that they are never held twice."""
        for name, x in outputs.items():
            self.nodes.append(helper.make_node("Identity", [self.to_layout(x, False).name], [name]))
        infos = [
            helper.make_tensor_value_info(name, x.dtype, ("batch", *x.shape))
            for name, x in [(source.name, source), *outputs.items()]
        ]
        graph = helper.make_graph(self.nodes, "finetune", infos[:1], infos[1:])
        opset = helper.make_opsetid("", OPSET)
        model = helper.make_model(graph, opset_imports=[opset], ir_version=8)
        while self.constants:
            name, value = self.constants.popitem()
            model.graph.initializer.append(numpy_helper.from_array(value, name))
        return model


def write_model(model: onnx.ModelProto, file: BinaryIO) -> None:
    """Write one message per weight, which a reader merges, to avoid a second copy in memory."""
    fields = {field.name: value for field, value in model.ListFields()}
    graph = {field.name: value for field, value in fields.pop("graph").ListFields()}
    weights = graph.pop("initializer", ())
    file.write(onnx.ModelProto(**fields, graph=graph).SerializeToString())
    for weight in weights:
        file.write(onnx.ModelProto(graph={"initializer": [weight]}).SerializeToString())
