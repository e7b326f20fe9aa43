"""The preprocessing that a checkpoint's files specify, in the format of timm or Transformers."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from finetune._internal.console import log
from finetune.backbones.checkpoints import CONFIG, PREPROCESSOR, Json, read_config
from finetune.config.schema import Weights
from finetune.errors import FinetuneError

_CROP_MODES = {"center": "crop", "squash": "squash", "border": "pad"}
_PILLOW_BILINEAR = 2


def read_preprocessing(directory: Path, default: Weights, is_bare: bool, warn: bool) -> Weights:
    """Update `default` from the files. `is_bare` means that no config.json names the model."""
    config, default = read_config(directory / CONFIG), replace(default, licence="unknown")
    try:
        # Older timm configs are flat.
        if "mean" in (timm_config := config.get("pretrained_cfg") or ({} if is_bare else config)):
            return _parse_timm_config(timm_config, default)
        if processor_config := read_config(directory / PREPROCESSOR):
            return _parse_processor_config(processor_config, default, config.get("model_type", ""))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FinetuneError(f"cannot parse the preprocessing in {directory}: {error!r}.") from error
    if warn:
        log.info(
            f"No file specifies the weights' preprocessing, so mean {default.mean} and std "
            f"{default.std} are assumed. Set model.mean and model.std if they differ."
        )
    return default


def _parse_timm_config(config: Json, default: Weights) -> Weights:
    return replace(
        default,
        licence=config.get("license") or "unknown",
        size=config.get("input_size", [default.size])[-1],
        crop=min(config.get("crop_pct") or default.crop, 1),
        fit=_CROP_MODES[config.get("crop_mode") or "center"],
        interpolation="bilinear" if config.get("interpolation") == "bilinear" else "bicubic",
        mean=config["mean"],
        std=config["std"],
    )


def _parse_processor_config(config: Json, default: Weights, model_type: str) -> Weights:
    """The defaults of omitted keys depend on the class of the Transformers image processor."""
    processor = config.get("image_processor_type") or config.get("feature_extractor_type")
    kind = str(processor or model_type).lower()
    resample = config.get("resample", _PILLOW_BILINEAR if kind.startswith("vit") else None)
    size, crop, fit = _parse_geometry(config, kind, default.size)
    mean, std, image_std = np.zeros(3), np.ones(3), config.get("image_std", default.std)
    if config.get("do_normalize", True):
        mean, std = mean + config.get("image_mean", default.mean), std * image_std
    if config.get("include_top", kind.startswith("efficientnet")):  # it divides a second time
        std = std * image_std
    max_value = 255.0
    if config.get("do_rescale", True):
        max_value *= config.get("rescale_factor", 1 / 255)
        mean = mean + bool(config.get("rescale_offset"))
    interpolation = "bilinear" if resample == _PILLOW_BILINEAR else "bicubic"
    weights = replace(default, size=size, crop=min(crop, 1), fit=fit, interpolation=interpolation)
    return replace(weights, mean=(mean / max_value).tolist(), std=(std / max_value).tolist())


def _parse_geometry(config: Json, kind: str, default_size: int) -> tuple[int, float, str]:
    """Return the input size, the crop fraction and the resize mode."""
    size = _parse_size(raw_size := config.get("size") or default_size)
    if kind.startswith(("convnext", "resnet")):
        crop = config.get("crop_pct") or 0.875
        return (size, crop, "crop") if size < 384 else (size, 1, "squash")
    crops_by_default = kind.startswith(("clip", "bit", "dinov2"))
    keeps_aspect = raw_size.get("shortest_edge") if isinstance(raw_size, dict) else crops_by_default
    fit = "crop" if keeps_aspect else "squash"
    if config.get("do_center_crop", crops_by_default or kind.startswith("deit")):
        crop_size = _parse_size(config.get("crop_size") or 224)
        return crop_size, crop_size / size, fit
    return size, 1, fit


def _parse_size(size: int | list[int] | dict[str, int]) -> int:
    if isinstance(size, dict):
        return size.get("shortest_edge") or size["height"]
    return size if isinstance(size, int) else size[0]
