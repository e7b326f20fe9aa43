"""ResNet (He et al., 2015) and ResNeXt (Xie et al., 2016), laid out as in torchvision and timm."""

from finetune.backbones.architectures import nn
from finetune.backbones.architectures.base import Architecture, CheckpointSpec, Variant
from finetune.backbones.architectures.nn import Tensor, layers
from finetune.backbones.checkpoints import RenameRules
from finetune.config.schema import Weights

_TRANSFORMERS_RULES: RenameRules = (
    (r"^embedder\.embedder\.", "layer.0."),
    (r"^encoder\.stages\.(\d+)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda match: f"conv{int(match[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda match: f"bn{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
)


def build_resnet(
    x: Tensor,
    stem: list[int],  # the widths of its one or three convolutions
    depths: list[int],
    widths: list[list[int]],  # for each stage, the widths of a block's two or three convolutions
    groups: int,
    average_shortcut: bool,  # whether a shortcut downsamples by average pooling
    first_stride: int,  # the stride of the first stage
    early_stride: bool,  # whether a block's first convolution is strided, instead of its second
) -> Tensor:
    x = _add_stem(x, stem)
    for stage, (depth, filters) in enumerate(zip(depths, widths, strict=True)):
        kernels = (1, 3, 1) if len(filters) == 3 else (3, 3)
        for index in range(depth):
            name, y = f"layer{stage + 1}.{index}", x
            stride = 1 if index else 2 if stage else first_stride
            for n, (width, kernel) in enumerate(zip(filters, kernels, strict=True), 1):
                conv = (width, kernel, stride if n == (1 if early_stride else 2) else 1)
                y = nn.add_conv(y, f"{name}.conv{n}", *conv, groups=groups if n == 2 else 1)
                y = nn.add_batchnorm(y, f"{name}.bn{n}", "relu" if n < len(filters) else "")
            if stride > 1 or x.shape[-1] != filters[-1]:
                x = _add_shortcut(x, f"{name}.downsample", filters[-1], stride, average_shortcut)
            x = layers.Activation("relu", name=f"{name}.act")(nn.add_residual(y, x, name))
            x = nn.mark_block(x, name)
    return layers.GlobalAveragePooling2D(name="global_pool")(x)


def _add_stem(x: Tensor, widths: list[int]) -> Tensor:
    if len(widths) == 1:
        x = nn.add_conv(x, "conv1", widths[0], 7, 2)
    else:
        x = nn.add_batchnorm(nn.add_conv(x, "conv1.0", widths[0], 3, 2), "conv1.1", "relu")
        x = nn.add_batchnorm(nn.add_conv(x, "conv1.3", widths[1], 3), "conv1.4", "relu")
        x = nn.add_conv(x, "conv1.6", widths[2], 3)
    # After a ReLU, padding with zero is equivalent to PyTorch's padding with minus infinity.
    x = layers.ZeroPadding2D(1, name="maxpool.pad")(nn.add_batchnorm(x, "bn1", "relu"))
    return nn.mark_block(layers.MaxPooling2D(3, 2, name="maxpool")(x), "stem")


def _add_shortcut(x: Tensor, name: str, width: int, stride: int, average: bool) -> Tensor:
    if not average:
        return nn.add_batchnorm(nn.add_conv(x, f"{name}.0", width, 1, stride), f"{name}.1")
    if stride > 1:
        x = layers.AveragePooling2D(2, stride, "same", name=f"{name}.0")(x)
    return nn.add_batchnorm(nn.add_conv(x, f"{name}.1", width, 1), f"{name}.2")


def _read_variant(spec: CheckpointSpec) -> Variant:
    spec.require_average_pooling()
    spec.get_activation("relu")  # rejects any other activation
    stem = ["conv1"] if "conv1" in spec else ["conv1.0", "conv1.3", "conv1.6"]
    stages = [f"layer{index + 1}" for index in range(spec.count_modules("layer", start=1))]
    is_bottleneck = "layer1.0.conv3" in spec
    convs = range(1, 4 if is_bottleneck else 3)
    options = {
        "stem": [spec.get_stem_shape(stem[0])[0], *map(spec.get_width, stem[1:])],
        "depths": [spec.count_modules(f"{stage}.") for stage in stages],
        "widths": [[spec.get_width(f"{stage}.0.conv{n}") for n in convs] for stage in stages],
        "groups": spec.get_width("layer1.0.conv1") // spec.get_shape("layer1.0.conv2")[1],
        "average_shortcut": "layer2.0.downsample.2" in spec,
        "first_stride": 2 if spec.get_setting("downsample_in_first_stage", False) else 1,
        "early_stride": not is_bottleneck or spec.get_setting("downsample_in_bottleneck", False),
    }
    model = "resnet50" if is_bottleneck else "resnet18"
    return Variant(options, model, Weights(interpolation="bilinear"))


RESNET = Architecture(
    build_resnet,
    _read_variant,
    timm_names=r"(wide_|tv_|ssl_|swsl_|ig_)?(resnet\d+[cdst]?(_2)?|resnext\d+d?_\d+x\d+d)",
    examples=(
        *(f"resnet{depth}{stem}" for depth in (18, 26, 34, 50, 101, 152) for stem in ("", "d")),
        *("resnet200d", "resnext50_32x4d", "resnext101_32x8d", "wide_resnet50_2"),
    ),
    signature_tensor="layer1.0.conv1.weight",
    hf_types=("resnet",),
    get_rename_rules=lambda config: _TRANSFORMERS_RULES,
)
