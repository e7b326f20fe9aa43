"""The peer of the inference benchmark: timm, channels-last, in the machine's best precision.

timm_peer.py HUB_ID SIZE PRECISION CLASS_DIRECTORIES

For a model with several backbones, HUB_ID and SIZE are lists, joined by commas.
On a CUDA GPU, any PRECISION but float32 selects the GPU's own half precision.
"""

import sys

import timm
import torch
from peer import HAS_CUDA, WORKER_COUNT, compute_outputs, move_to_device
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder


def create_model(source: str, size: int) -> torch.nn.Module:
    if "dinov2" in source:  # the same architecture; speed does not depend on the weights
        model = timm.create_model("vit_small_patch14_dinov2", img_size=size)
    else:
        model = timm.create_model(source.removeprefix("timm/"), pretrained=True)
    return move_to_device(model.eval())


class Ensemble:
    """The networks of `sources` at `sizes`, which are both joined by commas."""

    def __init__(self, sources: str, sizes: str, precision: str) -> None:
        self.sizes, self.is_float32 = [*map(int, sizes.split(","))], precision == "float32"
        self.models = [*map(create_model, sources.split(","), self.sizes, strict=True)]
        self.data_config = timm.data.resolve_model_data_config(self.models[0])
        self.data_config["input_size"] = max(self.sizes)

    def compute_logits(self, images: torch.Tensor) -> torch.Tensor:
        images, outputs = move_to_device(images), []
        for model, size in zip(self.models, self.sizes, strict=True):
            x = images if size == max(self.sizes) else interpolate(images, size, mode="bilinear")
            outputs.append(compute_outputs(model, x, self.is_float32))
        return torch.cat(outputs, 1)


def main() -> None:
    sources, sizes, precision, directory = sys.argv[-4:]
    ensemble = Ensemble(sources, sizes, precision)
    dataset = ImageFolder(directory, timm.data.create_transform(**ensemble.data_config))
    loader = DataLoader(dataset, 32, num_workers=WORKER_COUNT, pin_memory=HAS_CUDA)
    with torch.inference_mode():
        predictions = [ensemble.compute_logits(images).softmax(1).max(1) for images, _ in loader]
    print(*predictions, sep="\n")  # after the loop, since printing waits for a GPU


if __name__ == "__main__":
    main()
