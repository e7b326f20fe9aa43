"""Backbones from a custom Keras model or from `keras.applications`."""

import inspect
import json
import math
import re
import sys
import zipfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from finetune._internal.keras_private import get_functional_model, iterate_nodes
from finetune._internal.tensorflow_setup import use_float32_policy
from finetune.backbones.architectures.vit import compute_position_bias
from finetune.backbones.backbone import Backbone
from finetune.backbones.graph import Call, Graph
from finetune.config.schema import ModelConfig, Weights
from finetune.errors import FinetuneError, create_unknown_value_error

_APPLICATIONS = dict(inspect.getmembers(keras.applications, inspect.isfunction))
# The operations that `preprocess_input` adds to a functional model.
_NORMALIZING_OPERATIONS = {"Add", "Subtract", "Multiply", "Divide", "TrueDivide"}


@use_float32_policy()
def load_keras_model(path: Path) -> keras.Model:
    """Load only the .keras format, and only in safe mode, so that no code from the file runs."""
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise FinetuneError(f"{path} is missing, truncated or not a .keras file.")
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except (TypeError, ValueError, KeyError, OSError, zipfile.BadZipFile) as error:
        reason = str(error).partition("\n")[0][:300]  # Keras's message is several pages long
        with zipfile.ZipFile(path) as archive:
            config = archive.read("config.json") if "config.json" in archive.namelist() else "{}"
        if layer := _find_custom_layer(json.loads(config)):
            reason = f"the layer {layer} needs Python code.\nReplace it with built-in Keras layers."
        raise FinetuneError(f"{path} cannot be loaded: {reason}") from error


def _find_custom_layer(node: object) -> str | None:
    """Describe the first layer in a serialized model that is a Lambda or is not part of Keras."""
    if isinstance(node, dict) and isinstance(config := node.get("config"), dict):
        is_builtin = str(node.get("module")).startswith("keras")
        if "name" in config and (node.get("class_name") == "Lambda" or not is_builtin):
            return f'"{config["name"]}" ({node.get("class_name")})'
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return next(filter(None, map(_find_custom_layer, children)), None)


@use_float32_policy()
def load_custom_backbone(config: ModelConfig) -> Backbone:
    """Load `config.application` or `config.path` in float32, without its classifier."""
    if config.application:
        model, weights = _load_application(config)
    else:
        model = load_keras_model(Path(str(config.path)))
        weights = Weights(source=str(config.path), mean=[0.0] * 3, std=[1 / 255] * 3)  # raw pixels
    graph = _remove_classifier(Graph.from_model(model))
    for layer in graph.layers:
        if layer.dtype_policy.quantization_mode:
            raise FinetuneError(f'the layer "{layer.name}" is quantized, and cannot be trained.')
    for call in graph.calls:
        if isinstance(call.op, keras.Layer):
            call.op.dtype_policy = "float32"
    if config.path and not config.mean and not _has_input_normalization(graph):
        build = _find_application(model)
        # Without its preprocessing layers, an application's `preprocess_input` changes nothing.
        if not build or not any((inferred := _infer_preprocessing(build)).mean):
            raise FinetuneError(
                f'the model "{model.name}" does not normalize its input, so its preprocessing is '
                "unknown.\nSet it for pixels from 0 to 1, as in model.mean=[0.5,0.5,0.5] "
                "model.std=[0.5,0.5,0.5]"
            )
        weights = replace(inferred, source=weights.source)
    shape = graph.input.shape
    if len(shape) != 3 or shape[-1] != 3 or shape[0] != shape[1]:
        raise FinetuneError(f'the input of "{model.name}" is {shape}, not a square RGB image.')
    size = config.size or shape[0] or 224
    return Backbone(resize_graph(graph, size), replace(weights, size=size))


@use_float32_policy()
def resize_graph(graph: Graph, size: int, width: int | None = None) -> Graph:
    """Apply the same layers to images of `size`, and pool the output if it is a feature map."""
    calls, grids, shape = [], [], (size, width or size)

    def resize_call(call: Call, args: tuple, kwargs: dict) -> Any:
        x: Any = args[0] if args else None
        if getattr(x, "ndim", 0) == 4:
            grids.append(x.shape[1:3])
        calls.append(replace(call, op=_resize_layer(call, x, grids[-1] if grids else shape)))
        return calls[-1].op(*args, **kwargs)

    try:
        if graph.input.shape[:2] != shape:
            graph.run(keras.Input((*shape, 3)), resize_call)
            graph = Graph(graph.input, calls)
        model = graph.build_model(shape, "backbone")
    except ValueError as error:
        raise FinetuneError(f"the model cannot take model.size={size}: {error}") from error
    poolings = {3: layers.GlobalAveragePooling1D, 4: layers.GlobalAveragePooling2D}
    if pooling := poolings.get(len(model.output.shape)):
        model = keras.Model(model.input, pooling(name="pooled_features")(model.output))
    return Graph.from_model(model)


def _resize_layer(call: Call, x: Any, grid: tuple[int, int]) -> Any:
    """Return the call's layer, or a copy for the shape of `x` if it depends on the input size.

    `grid` is the shape of the latest feature map, which in a transformer holds its patches.
    """
    op = call.op
    if isinstance(op, layers.Cropping1D) and op.cropping[0] == 0:  # it selects the class token
        return layers.Cropping1D((0, x.shape[1] - call.outputs[0].shape[0]), name=op.name)
    if not isinstance(op, layers.EinsumDense) or op.equation not in ("abc,c->abc", "abcd,d->abcd"):
        return op
    resized = layers.EinsumDense.from_config(op.get_config() | {"output_shape": x.shape[1:]})
    resized.build(x.shape)
    weights = op.get_weights()
    if op.bias_axes == "bc":  # position embeddings
        length, width = weights[1].shape
        tokens = np.zeros((length - math.isqrt(length) ** 2, width))
        weights[1] = compute_position_bias(weights[1], tokens, grid=grid, antialias=False)
    resized.set_weights(weights)
    return resized


def _remove_classifier(graph: Graph) -> Graph:
    """Remove a final Dense layer and its softmax, unless no other layer has weights."""
    indices = [index for index, call in enumerate(graph.calls) if call.weights]
    if len(indices) < 2 or indices[-1] not in graph.split_indices:
        return graph
    last_call = graph.calls[indices[-1]]
    is_classifier = isinstance(last_call.op, layers.Dense) and len(last_call.outputs[0].shape) == 1
    return graph[: indices[-1]] if is_classifier else graph


def _has_input_normalization(graph: Graph) -> bool:
    for call in graph.calls:
        if isinstance(call.op, layers.Rescaling | layers.Normalization):
            return True
        if type(call.op).__name__ in _NORMALIZING_OPERATIONS and len(call.inputs) == 1:
            return True
        if call.kernels:
            break
    return False


def _find_application(model: keras.Model) -> Callable[..., keras.Model] | None:
    """Recognize an application, or a model that begins with one, by its default name."""
    name = re.sub(r"_\d\.\d+_\w+$|[-_]", "", model.name).lower()  # as in mobilenet_1.00_224
    if build := {key.lower(): build for key, build in _APPLICATIONS.items()}.get(name):
        return build
    first = next(iter(iterate_nodes(get_functional_model(model)))).operation
    return _find_application(first) if isinstance(first, keras.Model) else None


def _load_application(config: ModelConfig) -> tuple[keras.Model, Weights]:
    if config.application not in _APPLICATIONS:
        raise create_unknown_value_error("application", config.application, _APPLICATIONS)
    build = _APPLICATIONS[config.application]
    size = config.size or (299 if "ception" in config.application else 224)
    try:
        source = config.weights or "imagenet"
        model = build(include_top=False, weights=source, input_shape=(size, size, 3))
    except Exception as error:  # Keras reports a failed download as a bare Exception
        raise FinetuneError(
            f"cannot get the weights of {config.application}: {str(error).splitlines()[0]}\n"
            "Copy its file without the top to this machine and add model.weights=FILE."
        ) from error
    if config.weights and config.application.startswith("EfficientNetB"):
        model = _insert_efficientnet_rescaling(model)
    source = config.weights or f"keras.applications.{config.application}"
    return model, replace(_infer_preprocessing(build), source=source)


def _infer_preprocessing(build: Callable[..., keras.Model]) -> Weights:
    """Infer the mean, std and channel order from what `preprocess_input` does to three colors."""
    preprocess = sys.modules[build.__module__].preprocess_input
    colors = np.array([[[[0, 0, 0], [255, 255, 255], [255, 0, 0]]]], np.float32)
    black, white, red = np.asarray(preprocess(colors), np.float64)[0, 0]
    std = 1 / (white - black)
    return Weights(
        interpolation="bilinear",
        mean=(-black * std).tolist(),
        std=std.tolist(),
        bgr=bool(red[0] == black[0]),
    )


def _insert_efficientnet_rescaling(model: keras.Model) -> keras.Model:
    """EfficientNet alone expects a Rescaling that Keras adds only when it downloads the weights."""
    graph = Graph.from_model(model)
    index = 1 + [type(call.op) for call in graph.calls].index(layers.Normalization)
    inputs = keras.Input(graph.input.shape)
    x = layers.Rescaling([1 / math.sqrt(std) for std in Weights().std])(graph[:index].run(inputs))
    return keras.Model(inputs, graph[index:].run(x), name=model.name)
