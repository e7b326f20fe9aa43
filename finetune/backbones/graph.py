"""A functional Keras model as a flat list of calls, which can be split into subgraphs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import keras
import numpy as np
import xxhash
from keras import KerasTensor, layers

from finetune._internal.keras_private import get_functional_model, iterate_nodes
from finetune.errors import FinetuneError, create_unknown_value_error

# The names of the layers that surround the backbone in a saved model.
_RESERVED_NAMES = ["images", "pixels", "resized", "centre_crop", "clipped", "normalised", "shrunk"]
_RESERVED_NAMES += ["normalised_image", "pooled_features", "head", "probabilities"]


@dataclass(eq=False)
class Value:
    """A symbolic tensor of the graph. `shape` omits the batch axis."""

    shape: tuple[int | None, ...]


@dataclass(eq=False)
class Call:
    """One application of a Keras layer or operation. Its tensor arguments are `Value`s."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Value]

    @cached_property
    def inputs(self) -> list[Value]:
        return [x for x in keras.tree.flatten([self.args, self.kwargs]) if isinstance(x, Value)]

    @property
    def weights(self) -> list[keras.Variable]:
        return getattr(self.op, "weights", [])

    @property
    def kernels(self) -> list[keras.Variable]:
        return [weight for weight in self.weights if len(weight.shape) > 1]


@dataclass
class Graph:
    """`graph[a:b]` is the subgraph between two split indices. It shares its layers with `graph`."""

    input: Value
    calls: list[Call]  # in execution order, with nested models inlined

    @classmethod
    def from_model(cls, model: keras.Model) -> Graph:
        model = get_functional_model(model)
        if len(model.inputs) != 1 or len(model.outputs) != 1:
            raise FinetuneError(f'the model "{model.name}" must have one input and one output.')
        graph = cls(Value(model.inputs[0].shape[1:]), [])
        _append_calls(model, [graph.input], graph.calls)
        return graph

    def __len__(self) -> int:
        return len(self.calls)

    def __getitem__(self, span: slice) -> Graph:
        start, stop, _ = span.indices(len(self))
        source = self.calls[start - 1].outputs[0] if start else self.input
        return Graph(source, self.calls[start:stop])

    @property
    def output(self) -> Value:
        return self.calls[-1].outputs[0] if self.calls else self.input

    @property
    def layers(self) -> list[keras.Layer]:
        return list({id(call.op): call.op for call in self.calls if call.weights}.values())

    @property
    def weights(self) -> list[keras.Variable]:
        return [weight for layer in self.layers for weight in layer.weights]

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights)

    @cached_property
    def split_indices(self) -> list[int]:
        """The indices that exactly one tensor, and no shared weight, crosses."""
        last_use: dict[int, int] = {}
        for index, call in enumerate(self.calls):
            last_use |= dict.fromkeys(map(id, [*call.inputs, *call.weights]), index)
        indices, needed_until = [], last_use.get(id(self.input), 0)
        for index, call in enumerate(self.calls):
            needed_until = max([needed_until, *(last_use[id(weight)] for weight in call.weights)])
            if needed_until <= index and len(call.outputs) == 1:
                indices.append(index + 1)
            needed_until = max([needed_until, *(last_use.get(id(x), 0) for x in call.outputs)])
        return indices

    @cached_property
    def blocks(self) -> dict[str, int]:
        """The split index at the end of each block, by block name.

        Built-in architectures mark their blocks. In other models, a block extends from one kernel
        to just before the next, so that a convolution keeps its BatchNorm and its activation.
        """
        ends = [i for i in self.split_indices if isinstance(self.calls[i - 1].op, layers.Identity)]
        if len(ends) < 2:
            ends = []
            for start, stop in pairwise([0, *self.split_indices]):
                calls = self.calls[start:stop]
                is_spatial = len(calls[-1].outputs[0].shape) > 1
                if any(call.kernels for call in calls):
                    ends.append(stop)
                elif ends and is_spatial and not isinstance(calls[-1].op, layers.ZeroPadding2D):
                    ends[-1] = stop
        return {self.calls[end - 1].op.name: end for end in ends}

    def find_split_index(self, location: str) -> int:
        """Return the index in `calls` that follows `location`.

        Args:
            location: The name of a block, a stage or a layer; a number of blocks, which counts
                from the end if it is negative; "tail"; or "all".
        """
        ends = [0, *self.blocks.values()]
        if location == "all":
            return len(self)
        if location == "tail":  # about the last quarter of the multiply-adds follows it
            limit = 0.78 * self.count_operations()[0]
            return max(end for end in ends if self[:end].count_operations()[0] <= limit)
        if location.removeprefix("-").isdigit():
            if abs(count := int(location)) >= len(ends) or location == "-0":
                raise FinetuneError(f"cannot count {location} blocks: there are {len(ends) - 1}.")
            return ends[count - location.startswith("-")]
        by_layer = {self.calls[index - 1].op.name: index for index in self.split_indices}
        stage_ends = [end for name, end in self.blocks.items() if name.startswith(f"{location}.")]
        if location not in by_layer and not stage_ends:
            raise create_unknown_value_error("block", location, self.blocks)
        return by_layer.get(location) or stage_ends[-1]

    def run(self, x: Any, apply: Callable[[Call, tuple, dict], Any] | None = None) -> Any:
        """Execute the calls on `x`. `apply(call, args, kwargs)` replaces calling each layer."""
        values = {self.input: x}
        last_consumer = {value: call for call in self.calls for value in call.inputs}
        for call in self.calls:
            args, kwargs = _map_leaves((call.args, call.kwargs), Value, values.__getitem__)
            result = apply(call, args, kwargs) if apply else call.op(*args, **kwargs)
            values |= zip(call.outputs, keras.tree.flatten(result), strict=True)
            for value in call.inputs:
                if last_consumer[value] is call:
                    values.pop(value, None)
        return values[self.output]

    def build_model(self, shape: tuple[int, int], name: str) -> keras.Model:
        """Build a flat Keras model. Layers with a duplicate or reserved name are renamed."""
        seen: dict[str, Any] = dict.fromkeys(_RESERVED_NAMES)
        for call in self.calls:
            while seen.setdefault(call.op.name, call.op) is not call.op:
                call.op.name += "_"
        inputs = keras.Input((*shape, 3), name="normalised_image")
        return keras.Model(inputs, self.run(inputs), name=name)

    def compute_fingerprint(self) -> str:
        """Hash what the graph computes: its connections, layer configurations and weights."""
        hasher, indices = xxhash.xxh3_128(), {self.input: 0}
        for call in self.calls:
            config = call.op.get_config()
            items = [(key, config[key]) for key in config.keys() - {"name", "trainable", "dtype"}]
            connections = _map_leaves((call.args, call.kwargs), Value, indices.__getitem__)
            hasher.update(repr((type(call.op).__name__, sorted(items), connections)).encode())
            for weight in call.weights:
                hasher.update(np.asarray(weight.value).tobytes())
            indices |= {value: len(indices) + n for n, value in enumerate(call.outputs)}
        return hasher.hexdigest()

    def count_operations(self) -> tuple[float, float]:
        """Estimate the number of multiply-adds and of activations for one image."""
        multiply_adds = activations = 0.0
        for call in self.calls:
            shape = [length or 1 for length in call.outputs[0].shape]
            activations += math.prod(shape) if call.kernels else 0
            multiply_adds += math.prod(shape[:-1]) * sum(math.prod(k.shape) for k in call.kernels)
        return multiply_adds, activations


def _map_leaves(tree: Any, leaf_type: type, convert: Callable[[Any], Any]) -> Any:
    return keras.tree.map_structure(lambda x: convert(x) if isinstance(x, leaf_type) else x, tree)


def _append_calls(model: keras.Model, inputs: list[Value], calls: list[Call]) -> list[Value]:
    """Append the calls of `model` and of its nested models to `calls`, and return its outputs."""
    values = dict(zip(map(id, model.inputs), inputs, strict=True))
    for node in iterate_nodes(model):
        arguments = (tuple(node.arguments.args), node.arguments.kwargs)
        args, kwargs = _map_leaves(arguments, KerasTensor, lambda tensor: values[id(tensor)])
        kwargs = {key: x for key, x in kwargs.items() if key != "training" and x is not None}
        call = Call(node.operation, args, kwargs, [Value(t.shape[1:]) for t in node.outputs])
        if isinstance(call.op, keras.Model):
            call.outputs = _append_calls(get_functional_model(call.op), call.inputs, calls)
        else:
            calls.append(call)
        values.update(zip(map(id, node.outputs), call.outputs, strict=True))
    return [values[id(tensor)] for tensor in model.outputs]
