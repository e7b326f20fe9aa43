"""ViT (Dosovitskiy et al., 2020), DeiT, CLIP and DINOv2, laid out as Transformers' DINOv2."""

import math
from collections.abc import Sequence

import numpy as np

from finetune.backbones.architectures import base, nn
from finetune.backbones.architectures.base import Architecture, CheckpointSpec, Variant
from finetune.backbones.architectures.nn import Tensor, layers, ops
from finetune.config.schema import Weights

PATCHES, POSITIONS = "embeddings.patch_embeddings.projection", "embeddings.position_embeddings"
# The learned tokens that can precede the patches, in order.
_TOKENS = ("embeddings.cls_token", "embeddings.distillation_token", "embeddings.register_tokens")
_HEAD_COUNTS = {"tiny": 3, "wee": 4, "xsmall": 4, "little": 5, "small": 6, "medium": 8}
_HEAD_COUNTS |= {"mediumd": 8, "betwixt": 10, "base": 12}
_HEAD_COUNTS |= dict.fromkeys(("large", "huge", "giant", "gigantic"), 16)
_CLIP_MEAN, _CLIP_STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_RENAME_RULES = (
    (r"^(patch_embed\.proj|embeddings\.patch_embedding)\.", f"{PATCHES}."),
    (r"^(pos_embed|embeddings\.position_embedding\.weight)$", POSITIONS),
    (r"^(cls_token|embeddings\.class_embedding)$", _TOKENS[0]),
    ("^dist_token$", _TOKENS[1]),
    ("^reg_token$", _TOKENS[2]),
    (r"^(norm_pre|pre_layrnorm)\.", "embeddings.norm."),
    (r"^(norm|post_layernorm)\.", "layernorm."),
    (r"^(blocks|layers|encoder\.layers)\.", "encoder.layer."),
    (r"\.(attn|self_attn|attention\.attention)\.", ".attention."),
    (r"attention\.(proj|o_proj|out_proj|output\.dense)", "attention.attention_output"),
    ("qkv", "query|key|value"),
    ("q_proj", "query"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    (r"intermediate\.dense|mlp\.weights_in", "mlp.fc1"),
    (r"\boutput\.dense|mlp\.weights_out", "mlp.fc2"),
    ("layernorm_before|layer_norm1", "norm1"),
    ("layernorm_after|layer_norm2", "norm2"),
    (r"ls(\d)\.gamma", r"layer_scale\1.lambda1"),
)


def build_vit(
    x: Tensor,
    patch: int,
    width: int,
    depth: int,
    heads: int,
    hidden: int,  # the width of the MLP
    activation: str,
    epsilon: float,
    tokens: list[tuple[str, int]],  # the tensor name and the count of each kind of learned token
    antialias: bool,  # used only when the weights are loaded, by `compute_position_bias`
    patch_bias: bool,
    norm_first: bool,  # whether the embeddings have a LayerNorm
    scaled: bool,  # whether blocks have a LayerScale
    pool: str,  # class, patches or distilled
    norm_last: bool,  # whether the last LayerNorm follows the pooling
) -> Tensor:
    token_count = sum(count for _, count in tokens)
    x = nn.add_conv(x, PATCHES, width, patch, patch, "valid", bias=patch_bias)
    x = layers.Reshape((-1, width), name="embeddings.tokens")(x)
    # Zero rows plus a bias represent the learned tokens and the position embeddings.
    x = layers.ZeroPadding1D((token_count, 0), name="embeddings.class_row")(x) if token_count else x
    x = nn.add_layer_scale(x, POSITIONS, bias_axes="bc")
    x = nn.add_layernorm(x, "embeddings.norm", epsilon) if norm_first else x
    x = nn.mark_block(x, "embeddings")
    for index in range(depth):
        name = f"encoder.layer.{index}"
        y = nn.add_layernorm(x, f"{name}.norm1", epsilon)
        y = layers.MultiHeadAttention(
            heads, width // heads, kernel_initializer=nn.INITIALIZER, name=f"{name}.attention"
        )(y, y)
        y = nn.add_layer_scale(y, f"{name}.layer_scale1.lambda1") if scaled else y
        x = nn.add_residual(y, x, f"{name}.attention")
        y = nn.add_layernorm(x, f"{name}.norm2", epsilon)
        y = _add_mlp(y, f"{name}.mlp", hidden, activation)
        y = nn.add_layer_scale(y, f"{name}.layer_scale2.lambda1") if scaled else y
        x = nn.mark_block(nn.add_residual(y, x, name), name)
    norm_name = "fc_norm" if norm_last else "layernorm"
    if pool == "class":
        x = layers.Cropping1D((0, x.shape[1] - 1), name="class_token")(x)
        return nn.add_layernorm(layers.Flatten(name="flatten")(x), norm_name, epsilon)
    cropping = (token_count, 0) if pool == "patches" else (0, x.shape[1] - 2)
    x = layers.Cropping1D(cropping, name="pooled_tokens")(x)
    pooling = layers.GlobalAveragePooling1D(name="global_pool")
    if norm_last:
        return nn.add_layernorm(pooling(x), norm_name, epsilon)
    return pooling(nn.add_layernorm(x, norm_name, epsilon))


def _add_mlp(x: Tensor, name: str, hidden: int, activation: str) -> Tensor:
    if activation == "swiglu":
        gate, y = ops.split(nn.add_dense(x, f"{name}.fc1", 2 * hidden), 2, axis=-1)
        gate = layers.Activation("silu", name=f"{name}.gate")(gate)
        y = layers.Multiply(name=f"{name}.act")([gate, y])
    elif activation == "quick_gelu":
        y = nn.add_dense(x, f"{name}.fc1", hidden)
        gate = layers.Rescaling(1.702, name=f"{name}.slope")(y)
        gate = layers.Activation("sigmoid", name=f"{name}.gate")(gate)
        y = layers.Multiply(name=f"{name}.act")([gate, y])
    else:
        y = nn.add_dense(x, f"{name}.fc1", hidden, activation)
    return nn.add_dense(y, f"{name}.fc2", x.shape[-1])


def compute_position_bias(
    positions: np.ndarray, *tokens: np.ndarray, grid: Sequence[int], antialias: bool
) -> np.ndarray:
    """Return the bias (tokens + patches, width) that adds the tokens and position embeddings.

    Args:
        positions: The checkpoint's embeddings: of some tokens, and then of a square patch grid.
        tokens: The learned tokens, each of shape (..., width).
        grid: The new numbers of rows and columns of patches.
        antialias: The argument of PyTorch's `interpolate` that the source framework uses.
    """
    width = positions.shape[-1]
    positions = positions.reshape(-1, width)
    prefix = np.vstack([positions[:0], *(token.reshape(-1, width) for token in tokens)])
    old_size = math.isqrt(len(positions))
    offset = len(positions) - old_size**2  # the number of tokens that have a position embedding
    prefix[:offset] += positions[:offset]
    matrices = (_compute_bicubic_matrix(old_size, length, antialias) for length in grid)
    patches = positions[offset:].reshape(old_size, old_size, width)
    patches = np.einsum("ai,bj,ijc->abc", *matrices, patches, optimize=True)
    return np.vstack([prefix, patches.reshape(-1, width)])


def _compute_bicubic_matrix(old: int, new: int, antialias: bool) -> np.ndarray:
    """Return PyTorch's resize of one axis, of shape (new, old): Keys' cubic at each distance d."""
    a, support = (-0.5, max(1, old / new)) if antialias else (-0.75, 1)
    # Antialiasing omits the samples beyond the edges; otherwise the edges are replicated.
    indices = np.arange(old) if antialias else np.arange(-2, old + 2)
    d = np.abs(indices + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / support
    near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    weights = np.select([d <= 1, d < 2], [near, far]) @ np.eye(old)[indices.clip(0, old - 1)]
    return weights / weights.sum(1, keepdims=True)


def _read_variant(spec: CheckpointSpec) -> Variant:
    width, _, patch, patch_width = spec.get_stem_shape(PATCHES)
    tokens = [(name, math.prod(spec.get_shape(name)) // width) for name in _TOKENS if name in spec]
    position_count = spec.get_shape(POSITIONS)[-2]
    grid = math.isqrt(position_count)
    if patch != patch_width or position_count - grid**2 not in (0, 1, sum(n for _, n in tokens)):
        raise base.UnsupportedVariantError("it was created for images that are not square")
    name = spec.timm_name or spec.hf_type
    if not name and any("layer_scale1.lambda1" in key for key in spec.original_keys):
        name = "dinov2_with_registers" if _TOKENS[2] in spec else "dinov2"
    hidden = spec.get_shape("encoder.layer.0.mlp.fc2")[1]
    is_gated = spec.get_width("encoder.layer.0.mlp.fc1") == 2 * hidden
    default = "quick_gelu" if "quickgelu" in name or name.startswith("clip") else "gelu"
    activation = spec.get_activation(default, "gelu", "quick_gelu", "silu")
    epsilon = 1e-5 if "clip" in name else 1e-12 if name in ("vit", "deit") else 1e-6
    heads = spec.get_setting("num_heads num_attention_heads", _infer_head_count(spec, width))
    if width % heads:
        raise base.UnsupportedVariantError(f"its width {width} is not divisible by {heads} heads")
    options = {
        "patch": patch,
        "width": width,
        "depth": spec.count_modules("encoder.layer."),
        "heads": heads,
        "hidden": hidden,
        "activation": "swiglu" if is_gated else activation,
        "epsilon": spec.get_setting("layer_norm_eps", epsilon),
        "tokens": tokens,
        "antialias": bool(spec.timm_name) or name in ("", "dinov2_with_registers"),
        "patch_bias": f"{PATCHES}.bias" in spec,
        "norm_first": "embeddings.norm" in spec,
        "scaled": "encoder.layer.0.layer_scale1.lambda1" in spec,
        "pool": _read_pooling(spec),
        "norm_last": "fc_norm" in spec,
    }
    preprocessing = _get_default_preprocessing(name, grid * patch)
    ambiguity = "" if name else "its number of heads or its activation"
    return Variant(options, "dinov2", preprocessing, patch, 2 * patch, ambiguity)


def _infer_head_count(spec: CheckpointSpec, width: int) -> int:
    if not (name := spec.timm_name):
        return 12 if spec.hf_type else max(1, width // 64)
    if "giant" in name and "dinov2" in name:
        return 24
    if name == "vit_base_patch16_gap_224":
        return 16
    return 14 if "_plus" in name else _HEAD_COUNTS[name.split("_")[1]]


def _read_pooling(spec: CheckpointSpec) -> str:
    if "distilled" in spec.timm_name:
        return "distilled"
    is_averaged = "_gap" in spec.timm_name or "fc_norm" in spec or _TOKENS[0] not in spec
    choices = {"token": "class", "avg": "patches"}
    return spec.get_setting("global_pool", "patches" if is_averaged else "class", choices)


def _get_default_preprocessing(name: str, size: int) -> Weights:
    if "dinov2" in name:
        return Weights(size=min(size, 224))
    if "clip" in name:
        return Weights(size=size, crop=1, mean=_CLIP_MEAN, std=_CLIP_STD)
    if name.startswith("deit"):
        return Weights(size=size)
    return Weights(size=size, mean=[0.5] * 3, std=[0.5] * 3)


VIT = Architecture(
    build_vit,
    _read_variant,
    timm_names=rf"(vit|deit3?)_({'|'.join(_HEAD_COUNTS)})(_distilled)?_patch\d+(_plus)?"
    r"(_clip(_quickgelu)?)?(_reg\d)?(_gap)?_(\d+(_miil|_in21k|_dino)?|dinov2)",
    examples=(
        *(f"vit_{size}_patch16_224" for size in ("small", "tiny", "base", "large")),
        *("deit3_small_patch16_224", "vit_base_patch16_clip_224", "vit_small_patch14_dinov2"),
    ),
    signature_tensor=POSITIONS,
    hf_types=("vit", "deit", "clip", "clip_vision_model", "dinov2", "dinov2_with_registers"),
    get_rename_rules=lambda config: _RENAME_RULES,
)
