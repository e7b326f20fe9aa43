"""ConvNeXt (Liu et al., 2022) and ConvNeXt V2 (Woo et al., 2023), laid out as in timm."""

from finetune.backbones.architectures import nn
from finetune.backbones.architectures.base import Architecture, CheckpointSpec, Variant
from finetune.backbones.architectures.nn import Tensor, layers, ops

_SIZES = ("tiny", "atto", "femto", "pico", "nano", "small", "base", "large")
_XXLARGE_WIDTH = 384  # the only size for which timm raises LayerNorm's epsilon
_TRANSFORMERS_RULES = (
    (r"^embeddings\.patch_embeddings", "stem.0"),
    (r"^embeddings\.layernorm", "stem.1"),
    (r"^layernorm", "head.norm"),
    (r"^encoder\.(stages\.\d+)\.layers", r"\1.blocks"),
    (r"^encoder\.(stages\.\d+)\.downsampling_layer", r"\1.downsample"),
    ("dwconv", "conv_dw"),
    ("layernorm", "norm"),
    ("pwconv", "mlp.fc"),
    (r"(?<=\d\.)grn", "mlp.grn"),
    ("layer_scale_parameter", "gamma"),
)


def build_convnext(
    x: Tensor,
    patch: int,
    overlapping_stem: int,  # the width of an additional first convolution, or 0
    depths: list[int],
    widths: list[int],
    kernels: list[int],
    activation: str,
    scaled: bool,  # whether blocks have a LayerScale
    response_norm: bool,
    epsilon: float,
    last_epsilon: float,
    norm_first: bool,  # whether the last LayerNorm precedes the pooling
    hidden: int,  # the width of a dense layer after the pooling, or 0
) -> Tensor:
    if overlapping_stem:
        x = nn.add_conv(x, "stem.0", overlapping_stem, 3, 2, bias=True)
        x = nn.add_conv(x, "stem.1", widths[0], 3, 2, bias=True)
    else:
        x = nn.add_conv(x, "stem.0", widths[0], patch, patch, "valid", bias=True)
    x = nn.add_layernorm(x, "stem.2" if overlapping_stem else "stem.1", epsilon)
    x = nn.mark_block(x, "stem")
    for stage, (depth, width, kernel) in enumerate(zip(depths, widths, kernels, strict=True)):
        if stage:
            x = nn.add_layernorm(x, f"stages.{stage}.downsample.0", epsilon)
            x = nn.add_conv(x, f"stages.{stage}.downsample.1", width, 2, 2, "valid", bias=True)
        for index in range(depth):
            name = f"stages.{stage}.blocks.{index}"
            y = nn.add_conv(x, f"{name}.conv_dw", None, kernel, bias=True)
            y = nn.add_layernorm(y, f"{name}.norm", epsilon)
            y = nn.add_dense(y, f"{name}.mlp.fc1", 4 * width, activation)
            y = _add_response_norm(y, f"{name}.mlp.grn") if response_norm else y
            y = nn.add_dense(y, f"{name}.mlp.fc2", width)
            y = nn.add_layer_scale(y, f"{name}.gamma") if scaled else y
            x = nn.mark_block(nn.add_residual(y, x, name), name)
    pooling = layers.GlobalAveragePooling2D(name="global_pool")
    if norm_first:
        return pooling(nn.add_layernorm(x, "norm_pre", last_epsilon))
    x = nn.add_layernorm(pooling(x), "head.norm", last_epsilon)
    return nn.add_dense(x, "head.pre_logits.fc", hidden, "gelu") if hidden else x


def _add_response_norm(x: Tensor, name: str) -> Tensor:
    """Return x + gamma * x * rms / mean(rms) + beta, where rms has shape (n, 1, 1, channels)."""
    squares = layers.Multiply(name=f"{name}.square")([x, x])
    mean_square = layers.GlobalAveragePooling2D(keepdims=True, name=f"{name}.pool")(squares)
    # The gradient of sqrt is infinite for an all-zero channel. float16 holds no smaller offset.
    rms = ops.sqrt(layers.Rescaling(1, 1e-7, name=f"{name}.floor")(mean_square))
    relative_rms = ops.divide(rms, ops.mean(rms, -1, keepdims=True))
    y = layers.Multiply(name=f"{name}.weigh")([x, relative_rms])
    return nn.add_residual(nn.add_layer_scale(y, name, bias_axes="d"), x, name)


def _read_variant(spec: CheckpointSpec) -> Variant:
    spec.require_average_pooling()
    stages = [f"stages.{index}.blocks." for index in range(spec.count_modules("stages."))]
    shapes = [spec.get_shape(f"{stage}0.conv_dw") for stage in stages]
    stem_width, _, patch, _ = spec.get_stem_shape("stem.0")
    name = spec.timm_name or spec.hf_type
    is_xxlarge = spec.timm_name == "convnext_xxlarge" if name else stem_width == _XXLARGE_WIDTH
    epsilon = spec.get_setting("norm_eps", 1e-5 if is_xxlarge else 1e-6)
    options = {
        "patch": patch,
        "overlapping_stem": stem_width if "stem.2" in spec else 0,
        "depths": [spec.count_modules(stage) for stage in stages],
        "widths": [shape[0] for shape in shapes],
        "kernels": [shape[-1] for shape in shapes],
        "activation": spec.get_activation("gelu", "silu", "relu"),
        "scaled": "stages.0.blocks.0.gamma" in spec,
        "response_norm": "stages.0.blocks.0.mlp.grn" in spec,
        "epsilon": epsilon,
        "last_epsilon": spec.get_setting("layer_norm_eps", 1e-12) if spec.hf_type else epsilon,
        "norm_first": "norm_pre" in spec,
        "hidden": spec.get_width("head.pre_logits.fc") if "head.pre_logits.fc" in spec else 0,
    }
    total_stride = (4 if "stem.2" in spec else patch) * 2 ** (len(stages) - 1)
    return Variant(options, "convnext", min_size=total_stride)


CONVNEXT = Architecture(
    build_convnext,
    _read_variant,
    timm_names=rf"convnext(v2)?_({'|'.join(_SIZES)}|xx?large|huge)(_ols|_hnf|_mlp)?",
    examples=tuple(f"convnext{version}_{size}" for version in ("", "v2") for size in _SIZES),
    signature_tensor="stages.0.blocks.0.conv_dw.weight",
    hf_types=("convnext", "convnextv2"),
    get_rename_rules=lambda config: _TRANSFORMERS_RULES,
)
