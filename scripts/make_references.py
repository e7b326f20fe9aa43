"""Write the reference outputs of timm and Transformers, for the tests and for `convert`.

The models in conf/model/ use their pretrained weights, and the small variants use seeded weights.

    python -m scripts.make_references

Run it where torch, timm and transformers are installed; it does not import finetune.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
import yaml
from safetensors.numpy import load_file, save_file

from tests.backbones.seeded import create_seeded_images, create_seeded_tensor

ROOT = Path(__file__).resolve().parent.parent
OUTPUT_STRIDE = 16  # storing every sixteenth output keeps the file small
FEATURE_COUNT = 24  # per variant, for each of two images

_RESNET = {"layers": (1, 2, 1, 1), "channels": (16, 32, 64, 64)}
_CONVNEXT = {"depths": (1, 1, 2, 1), "dims": (16, 24, 32, 48)}
_VIT = {"depth": 2, "embed_dim": 48}
_STAGES = {"depths": [1, 2, 1, 1], "hidden_sizes": [16, 24, 32, 48]}
_ENCODER = {"num_hidden_layers": 2, "hidden_size": 48, "num_attention_heads": 4, "image_size": 48}
_ENCODER |= {"patch_size": 8, "intermediate_size": 64}
# timm's name or Transformers' class, the input size, and the arguments that make it small.
VARIANTS: list[tuple[str, int, dict]] = [
    ("resnet26d", 50, _RESNET),
    ("resnext50_32x4d", 48, _RESNET),
    ("convnext_tiny", 50, _CONVNEXT),
    ("convnext_tiny_hnf", 32, _CONVNEXT),
    ("convnext_atto_ols", 50, _CONVNEXT),
    ("convnextv2_atto", 64, _CONVNEXT),
    ("tf_efficientnet_b0", 50, {}),
    ("tf_efficientnetv2_b0", 48, {}),
    ("mobilenetv3_small_050", 50, {}),
    ("vit_small_patch16_224", 64, _VIT),
    ("deit_tiny_distilled_patch16_224", 64, _VIT | {"img_size": 48}),
    ("vit_base_patch32_clip_quickgelu_224", 96, _VIT),
    ("vit_medium_patch16_gap_240", 48, _VIT),
    ("vit_giant_patch14_reg4_dinov2", 56, _VIT | {"img_size": 98}),
    ("ResNetForImageClassification", 50, _STAGES | {"downsample_in_bottleneck": True}),
    ("ConvNextForImageClassification", 32, _STAGES),
    ("ConvNextV2Model", 64, _STAGES),
    (
        "EfficientNetForImageClassification",
        66,
        {"width_coefficient": 0.1, "depth_coefficient": 0.4, "hidden_dim": 128}
        | {"depthwise_padding": [2]},
    ),
    ("ViTForImageClassification", 64, _ENCODER),
    ("DeiTForImageClassificationWithTeacher", 48, _ENCODER),
    ("CLIPVisionModelWithProjection", 32, _ENCODER),
    ("Dinov2WithRegistersModel", 32, _ENCODER | {"use_swiglu_ffn": True}),
]


def compute_pretrained_outputs(weights: dict) -> dict:
    # The same image as finetune.backbones.references.create_test_pattern.
    size = weights["size"]
    rows, columns, channels = np.indices((size, size, 3))
    pixels = (rows * (channels + 1) + columns * columns // 64 + 80 * channels) % 256
    image = (pixels / 255 - weights["mean"]) / weights["std"]
    x = torch.tensor(image, dtype=torch.float32).permute(2, 0, 1)[None]
    source, revision = weights["source"], weights["revision"]
    if source.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{source}@{revision}", pretrained=True).eval()
        features = model.forward_head(model.forward_features(x), pre_logits=True)
        outputs = {"features": features, "logits": model(x)}
    else:
        model = transformers.AutoModel.from_pretrained(source, revision=revision).eval()
        outputs = {"features": model(x).pooler_output}
    return {
        name: [round(v, 5) for v in out[0, ::OUTPUT_STRIDE].tolist()]
        for name, out in outputs.items()
    }


@torch.no_grad()
def compute_variant_reference(name: str, size: int, arguments: dict) -> dict:
    """Return the config and the tensor shapes that the library saves, and its features."""
    x = torch.from_numpy(create_seeded_images(size)).permute(0, 3, 1, 2)
    with tempfile.TemporaryDirectory() as temporary:
        run_model = _run_timm_model if timm.is_model(name) else _run_transformers_model
        features = run_model(name, arguments, directory := Path(temporary), x)
        config = json.loads((directory / "config.json").read_text())
        shapes = {key: t.shape for key, t in load_file(directory / "model.safetensors").items()}
    subset = features[:, :: features.shape[1] // FEATURE_COUNT].double().round(decimals=6).tolist()
    return {"name": name, "size": size, "config": config, "shapes": shapes, "features": subset}


def _overwrite_with_seeded_tensors(directory: Path) -> None:
    tensors = load_file(path := directory / "model.safetensors")
    seeded = {
        key: create_seeded_tensor(key, t.shape) for key, t in tensors.items() if t.dtype == "f4"
    }
    save_file(seeded, path, {"format": "pt"})


def _run_timm_model(name: str, arguments: dict, directory: Path, x: torch.Tensor) -> torch.Tensor:
    model = timm.create_model(name, num_classes=3, **arguments).eval()
    timm.models.save_for_hf(model, directory, model_args=arguments, safe_serialization=True)
    _overwrite_with_seeded_tensors(directory)
    seeded = load_file(directory / "model.safetensors")
    model.load_state_dict({key: torch.from_numpy(t) for key, t in seeded.items()}, strict=False)
    if hasattr(model, "pos_embed"):
        model.set_input_size(img_size=tuple(x.shape[2:]))
    return model.forward_head(model.forward_features(x), pre_logits=True)


def _run_transformers_model(
    name: str, arguments: dict, directory: Path, x: torch.Tensor
) -> torch.Tensor:
    model_class = getattr(transformers, name)
    model_class(model_class.config_class(**arguments)).save_pretrained(directory)
    _overwrite_with_seeded_tensors(directory)
    model = model_class.from_pretrained(directory).eval()
    encoder = getattr(model, "vision_model", model.base_model)
    if model.config.model_type in ("vit", "deit"):  # their classifiers skip the pooler
        return encoder(x, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    resize = {"interpolate_pos_encoding": True} if name.startswith("CLIP") else {}
    return encoder(x, **resize).pooler_output.flatten(1)


def main() -> None:
    variants = (compute_variant_reference(*case) for case in VARIANTS)
    lines = [json.dumps(variant, separators=(",", ":")) + "\n" for variant in variants]
    (ROOT / "tests/backbones/variants.jsonl").write_text("".join(lines))
    configs = [yaml.safe_load(path.read_text()) for path in sorted(ROOT.glob("conf/model/*.yaml"))]
    lines = []
    for weights in filter(None, (config.get("pretrained") for config in configs)):
        reference = {"source": weights["source"], **compute_pretrained_outputs(weights)}
        lines.append(f'"{weights["revision"]}": {json.dumps(reference)}')
    (ROOT / "finetune/backbones/references.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
