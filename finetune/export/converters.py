"""Writing a run's model as a SavedModel, a LiteRT file or an ONNX file."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from finetune.artifacts.network import Network
from finetune.backbones.graph import Call, Graph
from finetune.errors import import_extra
from finetune.export.onnx_model import convert_model, split_model
from finetune.heads.decoder import DecoderHead
from finetune.inference.exported import METADATA_FILE
from finetune.inference.mixed_precision import create_extractors
from finetune.inference.predictor import OOD_OUTPUT, compute_ood_flags
from finetune.runtimes.base import MAX_ONNX_PARAMETERS, UnsupportedLayerError
from finetune.runtimes.onnx_quantization import quantize_convolutions, quantize_matmuls
from finetune.runtimes.onnx_writer import HEAD_SCOPE, OPSET, write_model


class ExportJob(NamedTuple):
    model: keras.Model
    network: Network  # the same model, with an `ood_head` only if that is to be exported
    metadata: dict[str, Any]
    precision: str
    calibration_images: np.ndarray  # for int8


def write_savedmodel(job: ExportJob, path: Path) -> None:
    run_forward, resizing = _build_forward(job.network), split_model(job.model)[0]
    # oneDNN convolves a single image at full speed only with constant filters: see MIN_BATCH_SIZE.
    weights = job.model.weights if job.model.count_params() < MAX_ONNX_PARAMETERS else []
    constants = [(weight, weight.numpy()) for weight in weights]

    @tf.function(input_signature=[tf.TensorSpec((None, *resizing.output.shape))], autograph=False)
    def run_frozen(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        with keras.StatelessScope(constants):
            return run_forward(pixels)

    spec = tf.TensorSpec((None, None, None, 3), name="images")
    default = tf.function(lambda images: run_frozen(resizing.run(images)), [spec], autograph=False)
    cropped = _add_pixel_signature(run_frozen, job.network, None)
    module = tf.Module() if constants else _create_module(job.network)
    tf.saved_model.save(module, str(path), {"serving_default": default, "cropped": cropped})
    (path / "assets.extra").mkdir()
    (path / "assets.extra" / METADATA_FILE).write_text(json.dumps(job.metadata, indent=2))


def write_litert(job: ExportJob, path: Path) -> None:
    from finetune.export.litert_metadata import LABELS_FILE, add_metadata

    network, is_int8 = job.network, job.precision == "int8"
    # Calibration would give the features of every depth one scale.
    layer_count = sum(len(branch.feature_layers) for branch in network.branches)
    calibrate = is_int8 and layer_count == 1 and not network.ood_head and _is_plain_cnn(network)
    avoid_matmul = is_int8 and not calibrate and not network.task.is_dense
    forward = _add_pixel_signature(_build_forward(network, avoid_matmul), network, 1)
    # The converter would save it by itself, and continue without the signature if that failed.
    tf.saved_model.save(_create_module(network), directory := str(path.with_name("saved")), forward)
    converter = tf.lite.TFLiteConverter.from_saved_model(directory)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    if job.precision != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if job.precision == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if calibrate:
        converter.representative_dataset = lambda: ([x[None]] for x in job.calibration_images)
    path.write_bytes(
        add_metadata(converter.convert(), job.metadata["model"], not network.task.is_dense)
    )
    # By LiteRT's convention, associated files are a zip archive that is appended to the model.
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(METADATA_FILE, json.dumps(job.metadata, indent=2))
        lines = "".join(" ".join(name.splitlines()) + "\n" for name in job.metadata["classes"])
        archive.writestr(LABELS_FILE, lines.encode(errors="replace"))


def write_onnx(job: ExportJob, path: Path) -> None:
    network = job.network
    try:
        model = convert_model(job.model, network.task.output_name, network.ood_head)
    except UnsupportedLayerError:
        tf2onnx = import_extra("tf2onnx", "onnx")
        forward = _add_pixel_signature(_build_forward(network), network, None)
        model, _ = tf2onnx.convert.from_function(forward, forward.input_signature, opset=OPSET)
    model.metadata_props.add(key=METADATA_FILE, value=json.dumps(job.metadata))
    with path.open("wb") as file:
        write_model(model, file)
    del model
    if job.precision == "int8":
        quantize = quantize_convolutions if _is_plain_cnn(network) else quantize_matmuls
        quantize(path, job.calibration_images)


def _is_plain_cnn(network: Network) -> bool:
    """Return whether its predictions survive the quantization of every feature map."""
    sensitive = (layers.DepthwiseConv2D, layers.SeparableConv2D, layers.LayerNormalization)
    graphs = [branch.backbone.graph for branch in network.branches]
    is_sensitive = any(isinstance(layer, sensitive) for graph in graphs for layer in graph.layers)
    return not is_sensitive and not network.task.is_dense


def _create_module(network: Network) -> tf.Module:
    module = tf.Module()
    module.weights = [weight.value for b in network.branches for weight in b.backbone.graph.weights]
    if isinstance(network.head, DecoderHead):
        module.weights += [weight.value for weight in network.head.model.weights]
    return module


def _add_pixel_signature(forward: Callable, network: Network, batch_size: int | None) -> Any:
    shape = max(branch.backbone.shape for branch in network.branches)
    spec = tf.TensorSpec((batch_size, *shape, 3), tf.uint8, "pixels")
    return tf.function(lambda pixels: forward(tf.cast(pixels, tf.float32)), [spec], autograph=False)


def _build_forward(network: Network, avoid_matmul: bool = False) -> Callable:
    """Return a traceable function from resized float32 pixels to the named outputs.

    With `avoid_matmul` the head multiplies and sums, which LiteRT's converter does not quantize.
    """
    # These track the variables, since the converters fold constants themselves.
    dtypes = ["float32"] * len(network.branches)
    extractors: list[Any] = create_extractors(network, dtypes, track_weights=True)
    head = Graph.from_model(network.build_head_model())
    weights = {layer: layer.get_weights() for layer in head.layers}

    def apply_call(call: Call, args: tuple, kwargs: dict) -> Any:
        if not isinstance(call.op, layers.Dense):
            return call.op(*args, **kwargs)
        x, (kernel, bias) = args[0], weights[call.op]
        y = tf.reduce_sum(x[:, None] * kernel.T, 2) if avoid_matmul else x @ tf.constant(kernel)
        return call.op.activation(y + bias)

    def run_forward(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        features = tf.concat([extractor.build_graph(pixels) for extractor in extractors], 1)
        with tf.name_scope(HEAD_SCOPE):
            logits = head.run(features, apply_call)
            outputs = {network.task.output_name: network.task.build_activation(logits)}
            if network.ood_head:
                outputs[OOD_OUTPUT] = compute_ood_flags(network.ood_head.build_layers(features))
        return outputs

    return run_forward
