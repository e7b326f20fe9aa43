"""Seeded tensors and images, so that the references need to store only names and shapes.

scripts/make_references.py passes the same values to timm and Transformers.
"""

import math
import re
import zlib

import numpy as np

# LayerNorm's epsilon is detectable only for small inputs, so these tensors are scaled down.
_SMALL_TENSORS = re.compile(r"patch_embed|pos_embed|position_embed|_token|class_embed|stem\.0")


def create_seeded_tensor(name, shape):
    """Avoid identity values: no scale is 1, and no bias or mean is 0."""
    values = 2 * np.random.default_rng(zlib.crc32(name.encode())).random(shape, "f4") - 1
    if name.endswith("running_var"):
        return 1 + values / 2
    if len(shape) > 1 and not re.search("_token|pos_embed|position_embed|grn", name):
        values = values * math.sqrt(4.5 / math.prod(shape[1:]))
    elif name.endswith("expand.bias"):  # gates near 0.5 would attenuate the signal in every block
        values = values + 2
    elif name.endswith(("bias", "running_mean")):
        values = values / 10
    else:
        values = values if _SMALL_TENSORS.search(name) else 1 + values / 2
    return np.asarray(values / 100 if _SMALL_TENSORS.search(name) else values, "f4")


def create_seeded_images(size):
    return np.random.default_rng(0).normal(0, 2, (2, size, size, 3)).astype("f4")
