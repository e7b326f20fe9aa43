"""InceptionV3 (Szegedy et al., 2015), laid out as in torchvision and timm."""

from finetune.backbones.architectures import nn
from finetune.backbones.architectures.base import Architecture, CheckpointSpec, Variant
from finetune.backbones.architectures.nn import KernelSize, Tensor, layers
from finetune.config.schema import Weights

_ROW, _COLUMN = (1, 7), (7, 1)
type _Conv = tuple[int, KernelSize] | tuple[int, KernelSize, int]  # filters, kernel and stride


def build_inception(x: Tensor) -> Tensor:
    x = _add_conv_bn(x, "Conv2d_1a_3x3", 32, 3, 2)
    x = _add_conv_bn(x, "Conv2d_2a_3x3", 32, 3, pad=False)
    x = _add_conv_bn(x, "Conv2d_2b_3x3", 64, 3)
    x = layers.MaxPooling2D(3, 2, name="Pool1")(x)
    x = _add_conv_bn(x, "Conv2d_3b_1x1", 80, 1)
    x = _add_conv_bn(x, "Conv2d_4a_3x3", 192, 3, pad=False)
    x = nn.mark_block(layers.MaxPooling2D(3, 2, name="Pool2")(x), "stem")
    for name, pool_filters in (("Mixed_5b", 32), ("Mixed_5c", 64), ("Mixed_5d", 64)):
        x = _concatenate_branches(
            name,
            _add_conv_bn(x, f"{name}.branch1x1", 64, 1),
            _add_branch(x, f"{name}.branch5x5", (48, 1), (64, 5)),
            _add_branch(x, f"{name}.branch3x3dbl", (64, 1), (96, 3), (96, 3)),
            _add_pool_branch(x, name, pool_filters),
        )
    x = _concatenate_branches(
        "Mixed_6a",
        _add_conv_bn(x, "Mixed_6a.branch3x3", 384, 3, 2),
        _add_branch(x, "Mixed_6a.branch3x3dbl", (64, 1), (96, 3), (96, 3, 2)),
        layers.MaxPooling2D(3, 2, name="Mixed_6a.pool")(x),
    )
    for name, c in (("Mixed_6b", 128), ("Mixed_6c", 160), ("Mixed_6d", 160), ("Mixed_6e", 192)):
        double_7x7 = (c, 1), (c, _COLUMN), (c, _ROW), (c, _COLUMN), (192, _ROW)
        x = _concatenate_branches(
            name,
            _add_conv_bn(x, f"{name}.branch1x1", 192, 1),
            _add_branch(x, f"{name}.branch7x7", (c, 1), (c, _ROW), (192, _COLUMN)),
            _add_branch(x, f"{name}.branch7x7dbl", *double_7x7),
            _add_pool_branch(x, name, 192),
        )
    x = _concatenate_branches(
        "Mixed_7a",
        _add_branch(x, "Mixed_7a.branch3x3", (192, 1), (320, 3, 2)),
        _add_branch(x, "Mixed_7a.branch7x7x3", (192, 1), (192, _ROW), (192, _COLUMN), (192, 3, 2)),
        layers.MaxPooling2D(3, 2, name="Mixed_7a.pool")(x),
    )
    for name in ("Mixed_7b", "Mixed_7c"):
        x = _concatenate_branches(
            name,
            _add_conv_bn(x, f"{name}.branch1x1", 320, 1),
            *_add_forked_branch(x, f"{name}.branch3x3", (384, 1)),
            *_add_forked_branch(x, f"{name}.branch3x3dbl", (448, 1), (384, 3)),
            _add_pool_branch(x, name, 192),
        )
    return layers.GlobalAveragePooling2D(name="global_pool")(x)


def _add_conv_bn(
    x: Tensor, name: str, filters: int, kernel: KernelSize, stride: int = 1, *, pad: bool = True
) -> Tensor:
    padding = "same" if pad and stride == 1 else "valid"
    x = nn.add_conv(x, f"{name}.conv", filters, kernel, stride, padding)
    return nn.add_batchnorm(x, f"{name}.bn", "relu", epsilon=1e-3)


def _add_branch(x: Tensor, name: str, *convs: _Conv) -> Tensor:
    for index, conv in enumerate(convs, 1):
        x = _add_conv_bn(x, f"{name}_{index}", *conv)
    return x


def _add_forked_branch(x: Tensor, name: str, *convs: _Conv) -> list[Tensor]:
    x, name = _add_branch(x, name, *convs), f"{name}_{len(convs) + 1}"
    return [_add_conv_bn(x, f"{name}a", 384, (1, 3)), _add_conv_bn(x, f"{name}b", 384, (3, 1))]


def _add_pool_branch(x: Tensor, name: str, filters: int) -> Tensor:
    # PyTorch pools and then projects. Both are linear, and projecting first pools fewer channels.
    x = nn.add_conv(x, f"{name}.branch_pool.conv", filters, 1)
    # PyTorch's average counts the padding; Keras's "same" does not.
    x = layers.ZeroPadding2D(1, name=f"{name}.pool.pad")(x)
    x = layers.AveragePooling2D(3, 1, name=f"{name}.pool")(x)
    return nn.add_batchnorm(x, f"{name}.branch_pool.bn", "relu", epsilon=1e-3)


def _concatenate_branches(name: str, *branches: Tensor) -> Tensor:
    return nn.mark_block(layers.Concatenate(name=f"{name}.concat")(list(branches)), name)


def _read_variant(spec: CheckpointSpec) -> Variant:
    """There is only one variant, so these calls serve only to reject modified ones."""
    spec.get_stem_shape("Conv2d_1a_3x3.conv")
    spec.require_average_pooling()
    spec.get_activation("relu")
    spec.get_setting("norm_eps", None, {1e-3: None})
    return Variant({}, "inception", Weights(size=299, mean=[0.5] * 3, std=[0.5] * 3), min_size=75)


INCEPTION = Architecture(
    build_inception,
    _read_variant,
    timm_names="(tf_|adv_|gluon_)?inception_v3",
    examples=("inception_v3",),
    signature_tensor="Mixed_5b.branch1x1.conv.weight",
)
