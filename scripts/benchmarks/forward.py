"""Images per second of the TensorFlow runtime, and of plain Keras layers with BatchNorm folded.

forward.py PRECISION [MODEL...]
"""

import sys
import timeit
from functools import partial
from typing import Any

import numpy as np
from measure import print_table

from finetune._internal.tensorflow_setup import load_tensorflow
from finetune.backbones.hub import BUILTIN_MODELS
from finetune.config.compose import load_model_config
from finetune.runtimes import BATCH_SIZE, create_extractor
from finetune.runtimes.base import extract_batch
from finetune.training.backbones import load_backbone, plan_embedding_backbone


def build_keras_baseline(backbone: Any, precision: str) -> Any:
    """Return a model with a folded one's structure: a bias in place of each BatchNorm."""
    import keras
    import tensorflow as tf

    policy = precision if precision == "float32" else f"mixed_{precision}"
    convolutions = (keras.layers.Conv2D, keras.layers.DepthwiseConv2D)

    def clone_call(call: Any, args: tuple, kwargs: dict) -> Any:
        if isinstance(call.op, keras.layers.BatchNormalization):
            return args[0]
        if not isinstance(call.op, keras.Layer):
            return call.op(*args, **kwargs)
        config = call.op.get_config() | {"dtype": policy}
        config |= {"use_bias": True} if isinstance(call.op, convolutions) else {}
        return type(call.op).from_config(config)(*args, **kwargs)

    inputs = keras.Input(backbone.graph.input.shape)
    model = keras.Model(inputs, backbone.graph.run(inputs, clone_call))
    return tf.function(lambda pixels: model(backbone.normalize_pixels(pixels)), autograph=False)


def main() -> None:
    load_tensorflow()
    precision, *names = sys.argv[1:]
    rows = []
    for name in names or BUILTIN_MODELS:
        backbone = load_backbone(plan_embedding_backbone(load_model_config(name)))
        shape = (BATCH_SIZE, backbone.size, backbone.size, 3)
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        runs = [
            partial(extract_batch, create_extractor("tensorflow", backbone, precision), pixels),
            partial(build_keras_baseline(backbone, precision), pixels),
        ]
        timings = [[timeit.timeit(run, number=1) for run in runs] for _ in range(5)]
        speed, baseline = BATCH_SIZE / np.min(timings, 0)
        rows.append((name, f"{speed:.0f}", f"{baseline:.0f}", f"{speed / baseline:.2f}"))
    print_table(("model", "runtime", "Keras layers", "ratio"), rows)


if __name__ == "__main__":
    main()
