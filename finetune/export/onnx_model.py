"""A saved model's subgraphs, and their conversion to one ONNX model."""

import keras
import onnx

from finetune._internal.tensorflow_setup import use_float32_policy
from finetune.backbones.graph import Graph
from finetune.heads.base import Head
from finetune.inference.predictor import OOD_OUTPUT, compute_ood_flags
from finetune.runtimes.onnx_layers import convert_graph


def split_model(model: keras.Model) -> tuple[Graph, Graph, Graph]:
    """Return a saved model's resizing, its backbones, and its head with the activation."""
    graph = Graph.from_model(model)
    start = graph.find_split_index("clipped")
    head = model.get_layer("head")
    first = Graph.from_model(head).calls[0].op if isinstance(head, keras.Model) else head
    stop = [call.op for call in graph.calls].index(first)
    return graph[:start], graph[start:stop], graph[stop:]


@use_float32_policy()
def convert_model(model: keras.Model, output_name: str, ood_head: Head | None) -> onnx.ModelProto:
    """Return a saved model without its resizing, or raise `UnsupportedLayerError`."""
    _, trunk, head = split_model(model)
    heads = {output_name: head}
    if ood_head:
        features = keras.Input(head.input.shape)
        flags = compute_ood_flags(ood_head.build_layers(features))
        heads[OOD_OUTPUT] = Graph.from_model(keras.Model(features, flags))
    return convert_graph(trunk, heads)
