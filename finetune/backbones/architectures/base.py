"""The interface of an architecture, and the checkpoint specification that it reads."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from finetune.backbones.checkpoints import Json, RenameRules
from finetune.config.schema import Weights

# The timm arguments that show in the tensor shapes, affect only training, or are read by the
# architectures that take them. Any other argument could change the graph undetected.
_TIMM_ARGUMENTS = re.compile(
    "num_classes|in_chans|img_size|(dynamic|strict)_img_size|aux_logits|zero_init_last|bn_momentum"
    r"|\w*drop\w*_rate|(ls_)?init_values?|head_init_scale|weight_init|fix_init|exportable|scriptable"
    "|layers|channels|base_width|cardinality|stem_(width|type|size)|avg_down|num_features"
    "|depths?|dims|kernel_sizes|conv_mlp|use_grn|head_norm_first|head_hidden_size|patch_size"
    "|embed_dim|mlp_ratio|qkv_bias|class_token|reg_tokens|no_embed_class|fc_norm|pre_norm"
    "|global_pool|act_layer|num_heads|norm_eps|bn_eps|pad_type"
)


@dataclass(frozen=True)
class Architecture:
    """A family of models: how to build its Keras graph, and how to recognize its checkpoints."""

    build: Callable[..., Any]  # (normalized images, **Variant.options) -> pooled features
    read_variant: Callable[[CheckpointSpec], Variant]
    timm_names: str  # a regular expression for the timm architectures that are built exactly
    examples: tuple[str, ...]  # timm names that error messages suggest
    signature_tensor: str  # a tensor name that only this architecture has
    hf_types: tuple[str, ...] = ()  # the values of `model_type` in Transformers
    get_rename_rules: Callable[[Json], RenameRules] = lambda config: ()


@dataclass(frozen=True)
class Variant:
    """The member of a family that a checkpoint belongs to."""

    options: Json  # the arguments of `Architecture.build`; plan.json stores them by name
    model: str  # the file in conf/model/ whose hyperparameters suit it best
    preprocessing: Weights = field(default_factory=Weights)  # used if no file specifies it
    size_step: int = 1  # the input size must be a multiple of this
    min_size: int = 32
    ambiguity: str = ""  # what cannot be determined without a config.json


class UnsupportedVariantError(Exception):
    """Its message is a clause that completes "SOURCE cannot be built exactly: "."""


class CheckpointSpec:
    """A checkpoint's configuration, its tensor shapes by layer name, and its original keys."""

    def __init__(self, config: Json, shapes: dict[str, tuple[int, ...]], keys: list[str]) -> None:
        self.shapes, self.original_keys, self.timm_name = shapes, keys, get_timm_name(config)
        self.hf_type = "" if self.timm_name else config.get("model_type") or ""
        self.settings = config.get("vision_config", config) if self.hf_type else {}
        if self.timm_name:
            arguments = config.get("model_args") or {}
            self.settings = {"global_pool": config.get("global_pool")} | arguments
        for key, value in self.settings.items():
            if self.timm_name and not _TIMM_ARGUMENTS.fullmatch(key):
                raise UnsupportedVariantError(f"it was created with {key}={value}")

    def __contains__(self, name: str) -> bool:
        return name in self.shapes or f"{name}.weight" in self.shapes

    def get_shape(self, layer: str) -> tuple[int, ...]:
        """Return the layer's weight shape: (outputs, inputs), then a kernel's (height, width)."""
        if layer not in self:
            raise UnsupportedVariantError(f"it lacks the tensor {layer}.weight")
        return self.shapes.get(layer) or self.shapes[f"{layer}.weight"]

    def get_width(self, layer: str) -> int:
        return self.get_shape(layer)[0]

    def get_stem_shape(self, layer: str) -> tuple[int, ...]:
        """Return the shape of the first convolution, which must take RGB."""
        if (shape := self.get_shape(layer))[1] != 3:
            raise UnsupportedVariantError(f"its input is {shape[1]}-channel, not RGB")
        return shape

    def count_modules(self, prefix: str, start: int = 0) -> int:
        """Count the consecutive modules `{prefix}{start}`, `{prefix}{start + 1}` and so on."""
        count = 0
        while any(name.startswith(f"{prefix}{start + count}.") for name in self.shapes):
            count += 1
        return count

    def get_setting(self, keys: str, default: Any, choices: dict[Any, Any] | None = None) -> Any:
        """Return the first of the space-separated `keys` that is set, mapped through `choices`."""
        for key in keys.split():
            if value := self.settings.get(key):
                if choices and value not in choices:
                    raise UnsupportedVariantError(f"it was created with {key}={value}")
                return choices[value] if choices else value
        return default

    def get_activation(self, default: str, *alternatives: str) -> str:
        aliases, supported = {"silu": "swish", "hard_silu": "hard_swish"}, (default, *alternatives)
        choices = {alias: name for name in supported for alias in (name, aliases.get(name))}
        return self.get_setting("act_layer hidden_act", default, choices)

    def require_average_pooling(self) -> None:
        self.get_setting("global_pool pooling_type", None, dict.fromkeys(("avg", "fast", "mean")))


def get_timm_name(config: Json) -> str:
    return str(config.get("architecture") or "").partition(".")[0]
