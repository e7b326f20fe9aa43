"""MobileNetV3 (Howard et al., 2019) and EfficientNet (Tan and Le, 2019, 2021), as in timm."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from finetune.backbones.architectures import base, nn
from finetune.backbones.architectures.base import Architecture, CheckpointSpec, Variant
from finetune.backbones.architectures.nn import Tensor, layers
from finetune.backbones.checkpoints import Json, RenameRules
from finetune.config.schema import Weights

_STRIDES, _SMALL_STRIDES = (1, 2, 2, 2, 1, 2, 1), (2, 2, 2, 1, 2, 1)
# For each kind of block, the names of its spatial convolution and of its last convolution.
_BLOCK_KINDS = {
    "inverted": ("conv_dw", "conv_pwl"),
    "fused": ("conv_exp", "conv_pwl"),
    "separable": ("conv_dw", "conv_pw"),
    "plain": ("conv", "conv"),
}


class Block(NamedTuple):
    kind: str
    kernel: int
    stride: int
    padding: str
    expanded_width: int
    squeezed_width: int  # 0 without squeeze-and-excitation
    width: int
    is_residual: bool
    activation: str


def build_mobilenet(x: Tensor, features: int, **options: Any) -> Tensor:
    x = _add_trunk(x, hard_gates=True, **options)
    x = layers.GlobalAveragePooling2D(keepdims=True, name="global_pool")(x)
    x = nn.add_conv(x, "conv_head", features, 1, bias=True)
    return layers.Flatten(name="flatten")(layers.Activation(options["activation"], name="act2")(x))


def build_efficientnet(x: Tensor, features: int, **options: Any) -> Tensor:
    x = nn.add_conv(_add_trunk(x, hard_gates=False, **options), "conv_head", features, 1)
    x = nn.add_batchnorm(x, "bn2", options["activation"], options["epsilon"])
    return layers.GlobalAveragePooling2D(name="global_pool")(nn.mark_block(x, "final_conv"))


def _add_trunk(
    x: Tensor,
    stem: int,
    padding: str,
    activation: str,
    epsilon: float,
    stages: list[list[Block]],
    hard_gates: bool,  # whether squeeze-and-excitation uses ReLU and the hard sigmoid
) -> Tensor:
    x = nn.add_conv(x, "conv_stem", stem, 3, 2, padding)
    x = nn.mark_block(nn.add_batchnorm(x, "bn1", activation, epsilon), "stem")
    for stage, blocks in enumerate(stages):
        for index, block in enumerate(blocks):
            x = _add_block(x, f"blocks.{stage}.{index}", Block(*block), epsilon, hard_gates)
    return x


def _add_block(x: Tensor, name: str, block: Block, epsilon: float, hard_gates: bool) -> Tensor:
    norm_names = (f"{name}.bn{index}" for index in count(1))

    def add_conv_bn(x: Tensor, conv: str, *args: Any, activation: str = block.activation) -> Tensor:
        x = nn.add_conv(x, f"{name}.{conv}", *args)
        return nn.add_batchnorm(x, next(norm_names), activation, epsilon)

    spatial_conv, last_conv = _BLOCK_KINDS[block.kind]
    filters = None if spatial_conv == "conv_dw" else block.expanded_width
    y = add_conv_bn(x, "conv_pw", block.expanded_width, 1) if block.kind == "inverted" else x
    y = add_conv_bn(y, spatial_conv, filters, block.kernel, block.stride, block.padding)
    if block.squeezed_width:
        activations = ("relu", "hard_sigmoid") if hard_gates else (block.activation, "sigmoid")
        y = _add_squeeze_excite(y, f"{name}.se", block.squeezed_width, *activations)
    if block.kind != "plain":
        y = add_conv_bn(y, last_conv, block.width, 1, activation="")
    return nn.mark_block(nn.add_residual(y, x, name) if block.is_residual else y, name)


def _add_squeeze_excite(x: Tensor, name: str, width: int, activation: str, gate: str) -> Tensor:
    y = layers.GlobalAveragePooling2D(keepdims=True, name=f"{name}.pool")(x)
    y = nn.add_conv(y, f"{name}.conv_reduce", width, 1, bias=True)
    y = layers.Activation(activation, name=f"{name}.act")(y)
    y = nn.add_conv(y, f"{name}.conv_expand", x.shape[-1], 1, bias=True)
    y = layers.Activation(gate, name=f"{name}.gate")(y)
    return layers.Multiply(name=f"{name}.scale")([x, y])


def _read_efficientnet(spec: CheckpointSpec) -> Variant:
    default = "relu6" if "_lite" in spec.timm_name else "silu"
    activation = spec.get_activation(default, "silu", "relu", "relu6")
    return _read_variant(spec, "efficientnet", spec.get_setting("strides", _STRIDES), activation, 0)


def _read_mobilenet(spec: CheckpointSpec) -> Variant:
    default = "relu" if "_minimal" in spec.timm_name else "hard_silu"
    activation = spec.get_activation(default, "silu", "relu")
    if spec.count_modules("blocks.") == len(_SMALL_STRIDES):
        return _read_variant(spec, "mobilenet", _SMALL_STRIDES, activation, relu_stages=2)
    return _read_variant(spec, "mobilenet", _STRIDES, activation, relu_stages=3)


def _read_variant(
    spec: CheckpointSpec, model: str, strides: Sequence[int], activation: str, relu_stages: int
) -> Variant:
    """The first `relu_stages` stages use ReLU instead of `activation`."""
    spec.require_average_pooling()
    is_tf_port = spec.timm_name.startswith("tf_") or bool(spec.hf_type)
    padding = "same" if is_tf_port else "even"
    if "pad_type" in spec.settings:
        padding = spec.get_setting("pad_type", "even", {"same": "same"})
    if spec.hf_type:
        padding = "end"
    input_width = stem = spec.get_stem_shape("conv_stem")[0]
    stages: list[list[Block]] = [[] for _ in range(spec.count_modules("blocks."))]
    for stage, blocks in enumerate(stages):
        for index in range(spec.count_modules(f"blocks.{stage}.")):
            name, stride = f"blocks.{stage}.{index}", 1 if index else strides[stage]
            kind, (expanded_width, _, kernel, _), width = _read_block_layout(spec, name)
            pads_evenly = sum(map(len, stages)) in spec.get_setting("depthwise_padding", ())
            keeps_shape = stride == 1 and width == input_width
            is_residual = keeps_shape and (kind, model) != ("plain", "mobilenet")
            squeeze = f"{name}.se.conv_reduce"
            block = Block(
                kind=kind,
                kernel=kernel,
                stride=stride,
                padding="even" if pads_evenly else padding,
                expanded_width=expanded_width,
                squeezed_width=spec.get_width(squeeze) if squeeze in spec else 0,
                width=width,
                is_residual=index > 0 if spec.hf_type else is_residual,
                activation="relu" if stage < relu_stages else activation,
            )
            blocks.append(block)
            input_width = width
    options = {
        "stem": stem,
        "padding": padding,
        "activation": activation,
        "epsilon": spec.get_setting("bn_eps batch_norm_eps", 1e-3 if is_tf_port else 1e-5),
        "stages": stages,
        "features": spec.get_width("conv_head"),
    }
    preprocessing = Weights(size=spec.get_setting("image_size", 224))
    ambiguity = "" if spec.timm_name or spec.hf_type else "its padding (PyTorch's or TensorFlow's)"
    return Variant(options, model, preprocessing, ambiguity=ambiguity)


def _read_block_layout(spec: CheckpointSpec, name: str) -> tuple[str, tuple[int, ...], int]:
    """Return a block's kind, the shape of its spatial convolution, and its output width."""
    for kind, (spatial, last) in _BLOCK_KINDS.items():
        if f"{name}.{spatial}" in spec and f"{name}.{last}" in spec:
            return kind, spec.get_shape(f"{name}.{spatial}"), spec.get_width(f"{name}.{last}")
    raise base.UnsupportedVariantError(f"{name} is an unknown kind of block")


def _get_transformers_rules(config: Json) -> RenameRules:
    """Transformers numbers the blocks consecutively, and only its config shows the stages."""
    if config.get("model_type") != "efficientnet":
        return ()
    rules = [
        (r"^embeddings\.convolution", "conv_stem"),
        (r"^embeddings\.batchnorm", "bn1"),
        (r"^encoder\.top_conv", "conv_head"),
        (r"^encoder\.top_bn", "bn2"),
        (r"squeeze_excite\.", "se.conv_"),
        (r"expansion\.expand_conv", "conv_pw"),
        (r"expansion\.expand_bn", "bn1"),
        (r"depthwise_conv\.depthwise_conv", "conv_dw"),
    ]
    hf_indices = count()
    for stage, repeats in enumerate(config["num_block_repeats"]):
        for index in range(math.ceil(config["depth_coefficient"] * repeats)):
            rules.append((rf"^encoder\.blocks\.{next(hf_indices)}\.", f"blocks.{stage}.{index}."))
        block, expands = rf"^(blocks\.{stage}\.\d+)\.", config["expand_ratios"][stage] != 1
        rules += [
            (f"{block}depthwise_conv.depthwise_norm", r"\1.bn2" if expands else r"\1.bn1"),
            (f"{block}projection.project_conv", r"\1.conv_pwl" if expands else r"\1.conv_pw"),
            (f"{block}projection.project_bn", r"\1.bn3" if expands else r"\1.bn2"),
        ]
    return rules


EFFICIENTNET = Architecture(
    build_efficientnet,
    _read_efficientnet,
    timm_names=r"(tf_)?efficientnet(_b\d|_l2|_lite\d|v2_(b\d|[sml]|xl|rw_[tsm]))|tinynet_[a-e]",
    examples=(
        *(f"{port}efficientnet_b{index}" for port in ("", "tf_") for index in range(6)),
        *("efficientnetv2_rw_t", "tf_efficientnetv2_s", "tf_efficientnet_lite0"),
    ),
    signature_tensor="bn2.weight",
    hf_types=("efficientnet",),
    get_rename_rules=_get_transformers_rules,
)
MOBILENET = Architecture(
    build_mobilenet,
    _read_mobilenet,
    timm_names=r"(tf_)?mobilenetv3_(small|large)(_minimal)?_\d+d?",
    examples=("mobilenetv3_large_100", "mobilenetv3_small_100"),
    signature_tensor="conv_head.bias",
)
