"""Loading a checkpoint into an architecture's Keras model, one tensor at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from finetune._internal.keras_private import set_initial_value
from finetune.backbones.architectures.vit import POSITIONS, compute_position_bias
from finetune.backbones.hub import Checkpoint
from finetune.errors import FinetuneError, format_list

_TORCH_NAMES = {"kernel": "weight", "gamma": "weight", "bias": "bias", "beta": "bias"}
_TORCH_NAMES |= {"moving_mean": "running_mean", "moving_variance": "running_var"}
# Some transformers lack these tensors, which is equivalent to their initial zeros.
_OPTIONAL_SUFFIXES = (".query.bias", ".key.bias", ".value.bias")


class _Binding(NamedTuple):
    """A Keras variable and the checkpoint tensors that initialize it."""

    variable: keras.Variable
    tensor_names: tuple[str, ...]
    convert: Callable[..., np.ndarray]  # from those tensors to the variable's value


def load_weights(model: keras.Model, checkpoint: Checkpoint) -> None:
    """Load strictly: every tensor must be used, and every variable must receive a value.

    Call it in the `StatelessScope` that built `model`, which creates the variables when it exits.
    """
    options = checkpoint.options | {"shape": model.input.shape[1:3]}
    bindings = (b for layer in model.layers for b in _bind_weights(layer, options))
    expected = {name: binding for binding in bindings for name in binding.tensor_names}
    pending: dict[str, np.ndarray] = {}
    problems: dict[str, list[str]] = {"unused": [], "missing": [], "of another shape": []}
    for name, tensor in checkpoint.load_tensors():
        if name not in expected:
            problems["unused"].append(f"{name} {tensor.shape}")
            continue
        variable, tensor_names, convert = expected.pop(name)
        pending[name] = tensor
        if pending.keys() >= {*tensor_names}:
            try:
                _initialize_variable(variable, convert(*map(pending.pop, tensor_names)))
            except ValueError:
                problems["of another shape"].append(f"{name} {tensor.shape} for {variable.shape}")
    for name, binding in expected.items():
        if not name.endswith(_OPTIONAL_SUFFIXES):
            problems["missing"].append(f"{name} {binding.variable.shape}")
    if lines := [f"  {len(v)} {kind}: {format_list(v, 4)}\n" for kind, v in problems.items() if v]:
        raise FinetuneError(
            f"{checkpoint.weights.source} is not a {model.name} that can be built exactly. "
            f"Tensors:\n{''.join(lines)}Provide all of its files, or use other weights; "
            "docs/models.md lists the supported architectures."
        )


def _initialize_variable(variable: keras.Variable, value: np.ndarray) -> None:
    if value.shape != variable.shape:
        raise ValueError
    set_initial_value(variable, lambda: np.ascontiguousarray(value, np.float32))


def _bind_weights(layer: keras.Layer, options: dict[str, Any]) -> Iterator[_Binding]:
    if layer.name == POSITIONS:
        grid = [length // options["patch"] for length in options["shape"]]
        convert = partial(compute_position_bias, grid=grid, antialias=options["antialias"])
        yield _Binding(layer.bias, (POSITIONS, *dict(options["tokens"])), convert)
    elif isinstance(layer, layers.EinsumDense) and layer.bias is None:
        yield _Binding(layer.kernel, (layer.name,), np.ravel)
    else:
        for variable in layer.weights:
            is_attention = isinstance(layer, layers.MultiHeadAttention)
            projection = f".{variable.path.split('/')[-2]}" if is_attention else ""
            name = f"{layer.name}{projection}.{_TORCH_NAMES[variable.name]}"
            yield _Binding(variable, (name,), partial(_to_keras_layout, layer, variable.shape))


def _to_keras_layout(layer: keras.Layer, shape: tuple[int, ...], tensor: np.ndarray) -> np.ndarray:
    """PyTorch orders a kernel's axes as (outputs, inputs, height, width)."""
    if isinstance(layer, layers.MultiHeadAttention):
        return tensor.T.reshape(shape)
    if len(shape) == 1:
        return tensor.ravel()
    if len(shape) == 2:  # the checkpoint may store it as a 1x1 convolution
        return tensor.reshape(tensor.shape[:2]).T
    is_depthwise = isinstance(layer, layers.DepthwiseConv2D)
    return tensor.transpose((2, 3, 0, 1) if is_depthwise else (2, 3, 1, 0))
