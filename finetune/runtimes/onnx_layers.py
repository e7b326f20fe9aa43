"""Converting built-in Keras layers and operations to ONNX nodes.

tf2onnx supports more layers, but takes many seconds and several copies of the weights in memory.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import keras
import numpy as np
import onnx
from onnx import TensorProto

from finetune.backbones.graph import Call, Graph, Value
from finetune.runtimes import rewrites
from finetune.runtimes.base import MAX_ONNX_PARAMETERS, UnsupportedLayerError
from finetune.runtimes.onnx_session import INPUT_NAME
from finetune.runtimes.onnx_writer import HEAD_SCOPE, GraphWriter, Tensor

_ELEMENTWISE = {
    **{"Add": "Add", "Subtract": "Sub", "Multiply": "Mul", "Divide": "Div", "TrueDivide": "Div"},
    **{"Maximum": "Max", "Minimum": "Min", "Sqrt": "Sqrt", "Log": "Log", "Exp": "Exp"},
}
_ACTIVATIONS = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "hard_silu": "HardSwish"}


def convert_graph(trunk: Graph, heads: Mapping[str, Graph], dtype: Any = "u1") -> onnx.ModelProto:
    """Return a float32 model whose input has `dtype`, and whose outputs are `head(trunk(x))`."""
    _require_support(trunk.parameter_count < MAX_ONNX_PARAMETERS, "a model of over 2 GB")
    converter, input_type = _Converter(), onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    source = Tensor(INPUT_NAME, _get_shape(trunk.input))
    x = converter.convert_calls(trunk, converter.apply_op("Cast", source, to=TensorProto.FLOAT), "")
    outputs = {name: converter.convert_calls(g, x, f"{HEAD_SCOPE}/") for name, g in heads.items()}
    return converter.build_model(replace(source, dtype=input_type), outputs)


def _require_support(is_supported: object, feature: str) -> None:
    if not is_supported:
        raise UnsupportedLayerError(f"the ONNX converter does not support {feature}.")


def _get_shape(value: Value) -> tuple[int, ...]:
    _require_support(None not in value.shape, "a tensor of unknown size")
    return tuple(length or 0 for length in value.shape)


class _Converter(GraphWriter):
    def convert_calls(self, graph: Graph, x: Tensor, prefix: str) -> Tensor:
        scalings = rewrites.find_foldable_scalings(graph)
        folded_calls = set(scalings.values())

        def apply_call(call: Call, args: tuple, kwargs: dict) -> list[Tensor]:
            self.scope = prefix + call.op.name
            y = args[0] if call in folded_calls else self._convert_call(call, scalings, *args)
            pairs = zip(y if isinstance(y, list) else [y], call.outputs, strict=True)
            return [replace(tensor, shape=_get_shape(value)) for tensor, value in pairs]

        try:
            return graph.run(x, apply_call)
        except (AttributeError, TypeError, ValueError) as error:  # unforeseen argument types
            raise UnsupportedLayerError(f"cannot convert {self.scope} to ONNX.") from error

    def _convert_call(self, call: Call, scalings: dict[Call, Call], x: Any, *args: Any) -> Any:
        """The conversion table. A call that matches no case is unsupported."""
        op, op_type, shape = call.op, type(call.op).__name__, _get_shape(call.outputs[0])
        _require_support(type(op).__module__.startswith("keras.") and not call.kwargs, op_type)
        _require_support(getattr(op, "data_format", None) != "channels_first", "channels_first")
        match op_type:
            case "Identity" | "Dropout" | "SpatialDropout2D" | "GaussianNoise":
                return x
            case _ if op_type in _ELEMENTWISE:
                operands = x if isinstance(x, list) and not args else [x, *args]
                ranks = {len(y.shape) for y in operands if isinstance(y, Tensor)}
                _require_support(len(ranks) == 1, f"{op_type} of tensors that differ in rank")
                apply_op = partial(self.apply_op, _ELEMENTWISE[op_type])
                return reduce(apply_op, operands[2:], apply_op(*operands[:2]))
            case "Square":
                return self.apply_op("Mul", x, x)
            case "Greater":
                return replace(self.apply_op("Greater", x, *args), dtype=TensorProto.BOOL)
            case "Activation":
                return self._apply_activation(op.activation, x)
            case "ReLU" if not op.negative_slope and not op.threshold:
                bounds = () if op.max_value is None else (0, op.max_value)
                return self.apply_op("Clip" if bounds else "Relu", x, *bounds)
            case "Softmax":
                return self.softmax(x, op.axis)
            case "Dense":
                y = self._apply_dense(x, *rewrites.fold_weights(call, scalings.get(call)))
                return self._apply_activation(op.activation, y)
            case "Conv2D" | "DepthwiseConv2D" if rewrites.is_linear(call):
                kernel, bias = map(np.asarray, rewrites.fold_weights(call, scalings.get(call)))
                # A depthwise kernel becomes a grouped one, with one input channel per group.
                kernel = kernel.reshape(*op.kernel_size, -1, shape[-1]).transpose(3, 2, 0, 1)
                window = _compute_window(op, op.kernel_size, x, shape)
                weights = self.add_constant(kernel), self.add_constant(bias)
                inputs, groups = self.to_layout(x, True).name, x.shape[-1] // kernel.shape[1]
                name = self.add_node("Conv", inputs, *weights, group=groups, **window)
                return self._apply_activation(op.activation, Tensor(name, shape, True))
            case "Matmul" if np.ndim(args[0]) == 2:
                return self.matmul(x, args[0])
            case "MultiHeadAttention" if rewrites.is_self_attention(call):
                return rewrites.compute_attention(
                    op, x, self, lambda y, _, get_weights: self._apply_dense(y, *get_weights())
                )
            case "BatchNormalization" if rewrites.is_scaling(call):
                return self._apply_affine(x, *rewrites.compute_scale_and_shift(op))
            case "EinsumDense" if op.equation in rewrites.PER_CHANNEL_EQUATIONS:
                y = self._apply_affine(x, op.kernel, 0 if op.bias is None else op.bias)
                return self._apply_activation(op.activation, y)
            case "Rescaling":
                # Broadcasting over three channels is several times slower than over whole planes.
                x = self.to_layout(x, True) if x.shape[-1] == 3 else x
                return self._apply_affine(x, op.scale, op.offset)
            case "LayerNormalization" if rewrites.is_standard_layer_norm(call):
                x = self.to_layout(x, False)
                return self.apply_op(op_type, x, op.gamma, op.beta, epsilon=op.epsilon)
            case "AveragePool" | "AveragePooling2D" | "MaxPooling2D":
                window = _compute_window(op, op.pool_size, x, shape)
                pooling = "MaxPool" if op_type == "MaxPooling2D" else "AveragePool"
                return self.apply_op(pooling, self.to_layout(x, True), **window)
            case "GlobalAveragePooling1D" | "GlobalAveragePooling2D":
                return self._reduce_mean(x, range(1, len(x.shape)), op.keepdims)
            case "Mean" if op.axis is not None:
                return self._reduce_mean(x, op.axis, op.keepdims)
            case "Min" if op.axis is not None:
                x, axes = self.to_layout(x, False), np.ravel(op.axis).tolist()
                return self.apply_op("ReduceMin", x, axes=axes, keepdims=int(op.keepdims))
            case "Permute":
                return self.transpose(self.to_layout(x, False), (0, *op.dims))
            case "Sum" if op.axis is not None:
                inputs, axes = self.to_layout(x, False).name, self.add_integers(*np.ravel(op.axis))
                return Tensor(self.add_node("ReduceSum", inputs, axes, keepdims=op.keepdims), shape)
            case "Reshape" | "Flatten":
                return self.reshape(x, (-1, *shape))
            case "Concatenate":
                return self.apply_op("Concat", *x, axis=x[0].get_axis(op.axis))
            case "Split" if isinstance(count := op.indices_or_sections, int):
                size = (0, *x.shape)[op.axis] // count
                return [self.slice_axis(x, op.axis, n * size, (n + 1) * size) for n in range(count)]
            case "Cropping1D":
                return self.slice_axis(x, 1, op.cropping[0], x.shape[0] - op.cropping[1])
            case "Flip":
                return self.slice_axis(x, op.axis, -1, -(2**62), -1)
            case "GetItem" if isinstance(args[0], tuple | list) and args[0][0] == slice(None):
                return self.reshape(self._apply_indices(x, args[0][1:]), (-1, *shape))
            case "ZeroPadding1D":
                return self._pad_axes(x, [op.padding])
            case "ZeroPadding2D":
                return self._pad_axes(self.to_layout(x, True), op.padding)
            case "Pad" if op.mode == "constant" and not args and tuple(op.pad_width[0]) == (0, 0):
                return self._pad_axes(x, op.pad_width[1:])
            case "Resizing" if op.interpolation == "bilinear" and not (
                op.antialias or op.crop_to_aspect_ratio or op.pad_to_aspect_ratio
            ):
                # ONNX rounds a scaled size down, so the node takes the exact output shape.
                inputs, size = self.to_layout(x, True).name, self.add_integers(op.height, op.width)
                sizes = self.add_node("Concat", self.add_node("Shape", inputs, end=2), size, axis=0)
                name = self.add_node("Resize", inputs, "", "", sizes, mode="linear")
                return Tensor(name, shape, True)
        raise UnsupportedLayerError(f"cannot convert the {op_type} layer {op.name} to ONNX.")

    def _apply_activation(self, activation: Any, x: Tensor) -> Tensor:
        name = getattr(activation, "__name__", "")
        _require_support(getattr(keras.activations, name, None) is activation, name)
        match name:
            case "linear":
                return x
            case "gelu":  # ONNX Runtime fuses this exact expression
                erf = self.apply_op("Erf", self.apply_op("Div", x, math.sqrt(2)))
                product = self.apply_op("Mul", x, self.apply_op("Add", erf, 1))
                return self.apply_op("Mul", product, 0.5)
            case "silu":
                return self.apply_op("Mul", x, self.apply_op("Sigmoid", x))
            case "hard_sigmoid":
                return self.apply_op("HardSigmoid", x, alpha=1 / 6)
            case "relu6":
                return self.apply_op("Clip", x, 0, 6)
            case "softmax":
                return self.softmax(x)
        _require_support(name in _ACTIVATIONS, f"the activation {name}")
        return self.apply_op(_ACTIVATIONS[name], x)

    def _apply_affine(self, x: Tensor, scale: Any, shift: Any) -> Tensor:
        x, shift = self.apply_op("Mul", x, np.asarray(scale)), np.asarray(shift)
        return self.apply_op("Add", x, shift) if shift.any() else x

    def _apply_dense(self, x: Tensor, kernel: Any, bias: Any) -> Tensor:
        y = self.apply_op("Add", self.matmul(x, kernel), bias)
        return replace(y, shape=(*x.shape[:-1], kernel.shape[1]))

    def _apply_indices(self, x: Tensor, indices: Sequence[Any]) -> Tensor:
        x = self.to_layout(x, False)
        for axis, index in enumerate(indices, 1):
            is_contiguous = isinstance(index, int) or getattr(index, "step", 0) is None
            _require_support(is_contiguous, f"the index {index}")
            positions = np.atleast_1d(np.arange(x.shape[axis - 1])[index])
            x = self.slice_axis(x, axis, positions[0], positions[-1] + 1)
        return x

    def _reduce_mean(self, x: Tensor, keras_axes: Any, keepdims: bool) -> Tensor:
        axes = [x.get_axis(axis) for axis in np.atleast_1d(keras_axes).tolist()]
        if x.is_nchw and axes == [2, 3]:
            x = self.apply_op("GlobalAveragePool", x)
            return x if keepdims else Tensor(self.add_node("Flatten", x.name), x.shape[-1:])
        if axes == [1, 2] and len(x.shape) == 3 and not x.is_nchw:
            # For a single image, a matrix product is five times faster than ReduceMean.
            area, channels = math.prod(x.shape[:2]), x.shape[2]
            rows, ones = self.reshape(x, (-1, area, channels)), np.full((1, area), 1 / area)
            mean = Tensor(self.add_node("MatMul", self.add_constant(ones), rows.name), ())
            return self.reshape(mean, (-1, 1, 1, channels) if keepdims else (-1, channels))
        _require_support(keepdims or not x.is_nchw, "a mean over one spatial axis")
        return self.apply_op("ReduceMean", x, axes=axes, keepdims=int(keepdims))

    def _pad_axes(self, x: Tensor, padding: Any) -> Tensor:
        """`padding` has a (before, after) pair for each leading axis but the batch axis."""
        pads = np.zeros((len(x.shape) + 1, 2), int)
        pads[[x.get_axis(axis + 1) for axis in range(len(padding))]] = padding
        return replace(x, name=self.add_node("Pad", x.name, self.add_integers(*pads.T.ravel())))


def _compute_window(op: Any, size: Any, x: Tensor, output_shape: Sequence[int]) -> dict[str, Any]:
    """Return a window's attributes. As in TensorFlow, odd "same" padding goes at the end."""
    size, strides = np.broadcast_to(size, 2), np.broadcast_to(op.strides or size, 2)
    total = (np.array(output_shape[:2]) - 1) * strides + size - x.shape[:2]
    total = total.clip(0) * (op.padding == "same")
    pads = np.concatenate([total // 2, total - total // 2])
    return {"kernel_shape": size.tolist(), "strides": strides.tolist(), "pads": pads.tolist()}
