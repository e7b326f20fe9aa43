"""A Keras layer as data, which can be applied to a tensor or be serialized without Keras."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any, NamedTuple


class LayerSpec(NamedTuple):
    class_name: str
    config: dict[str, Any]  # the constructor's arguments, which include `name`
    args: tuple[Any, ...] = ()  # the call's arguments after the tensor
    module: str = "keras.layers"


def apply_layers(specs: Iterable[LayerSpec], x: Any) -> Any:
    for spec in specs:
        x = getattr(import_module(spec.module), spec.class_name)(**spec.config)(x, *spec.args)
    return x
