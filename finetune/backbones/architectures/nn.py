"""Building blocks for the architectures. Every layer is named as in the checkpoint."""

from importlib import import_module
from typing import Any


class _LazyModule:
    """Imports a module on first use, so that recognizing a checkpoint does not load Keras."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._name), attribute)


layers, ops = _LazyModule("keras.layers"), _LazyModule("keras.ops")
type Tensor = Any  # a keras.KerasTensor
type KernelSize = int | tuple[int, int]
# A checkpoint or `randomize_weights` overwrites every kernel, and random initializers are slow.
INITIALIZER = "zeros"


def add_conv(
    x: Tensor,
    name: str,
    filters: int | None,  # None for a depthwise convolution
    kernel: KernelSize,
    stride: int = 1,
    padding: str = "even",
    bias: bool = False,
    groups: int = 1,
) -> Tensor:
    """Apply a 2D convolution.

    Besides Keras's values, `padding` has two that differ from "same" only if `stride` > 1:
    "even" is PyTorch's, and "end" pads any input size as "same" pads an even size.
    """
    if padding in ("even", "end"):
        if stride > 1 and isinstance(kernel, int) and kernel > 1:
            amounts = (kernel // 2 - (padding == "end"), kernel // 2)
            x = layers.ZeroPadding2D((amounts, amounts), name=f"{name}.pad")(x)
        padding = "same" if stride == 1 else "valid"
    kwargs = {"strides": stride, "padding": padding, "use_bias": bias, "name": name}
    if filters is None:
        return layers.DepthwiseConv2D(kernel, depthwise_initializer=INITIALIZER, **kwargs)(x)
    kwargs |= {"groups": groups, "kernel_initializer": INITIALIZER}
    return layers.Conv2D(filters, kernel, **kwargs)(x)


def add_batchnorm(x: Tensor, name: str, activation: str = "", epsilon: float = 1e-5) -> Tensor:
    x = layers.BatchNormalization(momentum=0.9, epsilon=epsilon, name=name)(x)
    return layers.Activation(activation, name=f"{name}.act")(x) if activation else x


def add_layernorm(x: Tensor, name: str, epsilon: float) -> Tensor:
    return layers.LayerNormalization(epsilon=epsilon, name=name)(x)


def add_dense(x: Tensor, name: str, width: int, activation: str | None = None) -> Tensor:
    return layers.Dense(width, activation, kernel_initializer=INITIALIZER, name=name)(x)


def add_layer_scale(x: Tensor, name: str, bias_axes: str | None = None) -> Tensor:
    """Scale each channel by a learned factor. `bias_axes` names axes of `x` from "a" to "d"."""
    axes = "abcd"[: len(x.shape)]
    kwargs = {"bias_axes": bias_axes, "kernel_initializer": "ones", "name": name}
    return layers.EinsumDense(f"{axes},{axes[-1]}->{axes}", x.shape[1:], **kwargs)(x)


def add_residual(x: Tensor, shortcut: Tensor, name: str) -> Tensor:
    return layers.Add(name=f"{name}.add")([x, shortcut])


def mark_block(x: Tensor, name: str) -> Tensor:
    """Name a block's output, so that users can freeze up to it and extract features from it."""
    return layers.Identity(name=name)(x)
