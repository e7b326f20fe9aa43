"""Quantizing an ONNX file in place. The heads stay in float32, since they amplify rounding errors.

Weights use 7 bits (`reduce_range`), or sums would saturate on x86 processors without VNNI.
"""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from finetune._internal.onnx_runtime import create_onnx_session, import_onnxruntime
from finetune.runtimes.onnx_session import INPUT_NAME
from finetune.runtimes.onnx_writer import HEAD_SCOPE, GraphWriter, write_model

_MAX_7_BIT = 63
_RUNTIME_DOMAIN = "com.microsoft"
_RANGE_OPS = ("ReduceMin", "ReduceMax")
_ALPHA = 0.5  # the fraction of a channel's range that moves from the activations to the weights


def quantize_convolutions(path: Path, images: np.ndarray) -> None:
    """Quantize a plain convolutional network, whose feature maps can all stay in 8 bits."""
    quantization, model = import_onnxruntime("onnxruntime.quantization"), onnx.load(path)
    quantization.quant_utils.add_pre_process_metadata(model)  # BatchNorm is already folded
    trunk: set[str] = set()  # the inputs and outputs of convolutions, and all that feeds them
    for node in reversed(model.graph.node):
        if node.op_type == "Conv" or trunk.intersection(node.output):
            trunk.update(node.input, node.output)
    batches = ({INPUT_NAME: image[None]} for image in images)
    quantization.quantize_static(
        model,
        path,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        quantization.QuantFormat.QOperator,
        ["Conv", "Add", "Relu", "MaxPool", "Pad", "Concat"],
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_exclude=[node.name for node in model.graph.node if trunk.isdisjoint(node.output)],
    )


def quantize_matmuls(path: Path, images: np.ndarray) -> None:
    """Quantize a depthwise or LayerNorm network, which loses accuracy in 8 bits throughout.

    Only matrix products compute in 8 bits. Other kernels are stored in 8 bits and run in float32.
    """
    model, writer = onnx.load(path), GraphWriter()
    weights = {weight.name: weight for weight in model.graph.initializer}
    nodes = [node for node in model.graph.node if not node.name.startswith(HEAD_SCOPE)]
    matmuls = {n.name: n for n in nodes if n.op_type == "MatMul" and n.input[1] in weights}
    widths = {node.input[0]: weights[node.input[1]].dims[0] for node in matmuls.values()}
    ranges = _measure_ranges(widths, path, images) if widths else {}
    for node in model.graph.node:
        writer.scope = f"{node.name}/int8"
        if node.name in matmuls:
            kernel = numpy_helper.to_array(weights[node.input[1]])
            _add_int8_matmul(writer, node.input[0], kernel, *ranges[node.input[0]])
            writer.nodes[-1].output[:] = node.output
            continue
        if node.op_type == "Conv" and node.input[1] in weights:
            node.input[1] = _add_int8_kernel(writer, numpy_helper.to_array(weights[node.input[1]]))
        writer.nodes.append(node)
    _replace_nodes(model, writer, path)


def quantize_matmuls_dynamically(path: Path, images: np.ndarray) -> None:
    """Quantize each Dense layer's input by its range in the current image, so that none clips.

    The result is for ONNX Runtime only, which must run it on one image at a time.

    The SmoothQuant scales fold into a preceding LayerNorm. After an activation they would depend
    on which channels `images` happen to activate, so they are left out there.
    """
    model, writer = onnx.load(path), GraphWriter("int8")
    nodes = list(model.graph.node)
    weights = {weight.name: weight for weight in model.graph.initializer}
    consumers = {name: node for node in nodes for name in node.input}
    kernels = {
        node.name: (node.input[0], numpy_helper.to_array(weights[node.input[1]]))
        for node in nodes
        if node.op_type == "MatMul" and node.input[1] in weights
    }
    other_uses = Counter(name for node in nodes if node.name not in kernels for name in node.input)
    norms = {n.output[0]: n for n in nodes if n.op_type == "LayerNormalization"}
    widths = {x: len(k) for x, k in kernels.values() if x in norms and not other_uses[x]}
    smoothing = {}
    for name, (low, high) in _measure_ranges(widths, path, images).items():
        shared_kernel = np.hstack([kernel for x, kernel in kernels.values() if x == name])
        smoothing[name] = s = _compute_smoothing(shared_kernel, low, high)
        affine = (numpy_helper.to_array(weights[key]) / s for key in norms[name].input[1:])
        norms[name].input[1:] = [*map(writer.add_constant, affine)]
    fused = {consumers[node.output[0]].name for node in nodes if node.name in kernels}
    for node in nodes:
        if node.name in kernels:
            (x, kernel), add_bias = kernels.pop(node.name), consumers[node.output[0]]
            kernel = kernel * smoothing[x][:, None] if x in smoothing else kernel
            # AVX2 sums each pair of adjacent products in 16 bits. Bounding those sums, and not
            # every weight to 7 bits, removes a third of the rounding error.
            pair_sums = np.add.reduceat(kernel, np.arange(0, len(kernel), 2))
            _, [scales] = _quantize_kernel(np.vstack([kernel, pair_sums]), (0,), 127)
            values = writer.add_constant((kernel / scales).round(), np.int8)
            inputs = x, values, writer.add_constant(scales), "", add_bias.input[1]
            writer.add_node("DynamicQuantizeMatMul", *inputs, domain=_RUNTIME_DOMAIN)
            writer.nodes[-1].output[:] = add_bias.output
        elif node.name not in fused:
            writer.nodes.append(node)
    model.opset_import.add(domain=_RUNTIME_DOMAIN, version=1)
    _replace_nodes(model, writer, path)


def _replace_nodes(model: onnx.ModelProto, writer: GraphWriter, path: Path) -> None:
    """Write `model` with the nodes of `writer`, and only the weights that they use."""
    used_names = {name for node in writer.nodes for name in node.input}
    tensors = [weight for weight in model.graph.initializer if weight.name in used_names]
    tensors += [numpy_helper.from_array(value, name) for name, value in writer.constants.items()]
    graph = model.graph
    quantized = onnx.helper.make_graph(writer.nodes, graph.name, graph.input, graph.output, tensors)
    graph.CopyFrom(quantized)
    with path.open("wb") as file:
        write_model(model, file)


def _measure_ranges(widths: dict[str, int], path: Path, images: np.ndarray) -> dict[str, tuple]:
    """Return each named tensor's minimum and maximum per channel. The file gains these outputs."""
    writer, names = GraphWriter("range"), []
    for name, width in widths.items():
        rows = writer.add_node("Reshape", name, writer.add_integers(-1, width))
        names += [writer.add_node(op, rows, axes=[0], keepdims=0) for op in _RANGE_OPS]
    additions = {
        "node": writer.nodes,
        "output": [onnx.ValueInfoProto(name=name) for name in names],
        "initializer": [numpy_helper.from_array(v, name) for name, v in writer.constants.items()],
    }
    with path.open("ab") as file:
        file.write(onnx.ModelProto(graph=additions).SerializeToString())
    session = create_onnx_session(path)
    values = [*zip(*(session.run(names, {INPUT_NAME: x[None]}) for x in images), strict=True)]
    ranges = zip(widths, values[::2], values[1::2], strict=True)
    return {name: (np.min(minima, 0), np.max(maxima, 0)) for name, minima, maxima in ranges}


def _compute_smoothing(kernel: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return s for (x / s) @ (s * kernel), as in SmoothQuant (Xiao et al., 2022).

    For each input channel, s = max|x|^alpha / max|kernel|^(1 - alpha), and low <= x <= high.
    """
    maxima = np.maximum(high, -low), np.abs(kernel).max(1)
    x_max, kernel_max = (values.clip(1e-3 * values.max() + 1e-20) for values in maxima)
    return x_max**_ALPHA / kernel_max ** (1 - _ALPHA)


def _add_int8_matmul(
    writer: GraphWriter, x: str, kernel: np.ndarray, low: np.ndarray, high: np.ndarray
) -> None:
    s = _compute_smoothing(kernel, low, high)
    minimum, maximum = min((low / s).min(), 0), max((high / s).max(), 1e-20)
    scale = writer.add_constant((maximum - minimum) / 255)
    zero_point = writer.add_constant(round(-255 * minimum / (maximum - minimum)), np.uint8)
    x = writer.add_node("Mul", x, writer.add_constant(1 / s))
    # Runtimes recognize this pattern, and multiply the integers.
    for op_type in ("QuantizeLinear", "DequantizeLinear"):
        x = writer.add_node(op_type, x, scale, zero_point)
    values, scales = _quantize_kernel(kernel * s[:, None], (0,), _MAX_7_BIT)
    stored = writer.add_constant(values, np.int8), writer.add_constant(scales[0])
    zero_points = writer.add_constant(np.zeros(kernel.shape[1]), np.int8)
    writer.add_node("MatMul", x, writer.add_node("DequantizeLinear", *stored, zero_points, axis=1))


def _add_int8_kernel(writer: GraphWriter, kernel: np.ndarray) -> str:
    """Use Cast and Mul, which runtimes fold when they load a model, unlike DequantizeLinear."""
    if kernel.size < 20_000:
        return writer.add_constant(kernel)
    values, scales = _quantize_kernel(kernel, tuple(range(1, kernel.ndim)), 127)
    floats = writer.add_node("Cast", writer.add_constant(values, np.int8), to=TensorProto.FLOAT)
    return writer.add_node("Mul", floats, writer.add_constant(scales))


def _quantize_kernel(kernel: np.ndarray, axes: tuple[int, ...], limit: int) -> tuple:
    """Return integers in [-limit, limit], and scales that are shared along `axes`."""
    scales = np.abs(kernel).max(axes, keepdims=True).clip(1e-20) / limit
    return (kernel / scales).round(), scales
