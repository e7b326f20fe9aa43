"""Resizing, cropping and padding an image of any shape to the model's input."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

PAD_COLOR = 128
_MAX_BATCH_SIZE, _MAX_DENSE_BATCH_PIXELS = 32, 1_000_000

Box = tuple[float, float, float, float]
type Shape = tuple[int, int]  # height, width


class Placement(NamedTuple):
    """An image's original size, and its offset in a copy downscaled by the integer `shrink`.

    The copy's size is rounded up, so resizing all of it would shift every edge by a subpixel.
    """

    width: int
    height: int
    shrink: int = 1
    left: float = 0
    top: float = 0


@dataclass(frozen=True)
class Geometry:
    """The resize parameters, shared by the decoder and the saved model."""

    size: int
    crop: float = 1.0
    interpolation: str = "bilinear"
    fit: str = "crop"
    width: int | None = None  # of a dense task's input, which is squashed to the height `size`

    @property
    def shape(self) -> Shape:
        return self.size, self.width or self.size

    @property
    def resized_shape(self) -> Shape:
        """The shape before the center crop."""
        return self.side, self.width or self.side

    @property
    def batch_size(self) -> int:
        """The number of images to predict at a time. Feature maps grow with the input's area."""
        limit = _MAX_DENSE_BATCH_PIXELS // (self.size * self.width) if self.width else math.inf
        return int(np.clip(limit, 2, _MAX_BATCH_SIZE))

    @property
    def margin(self) -> int:
        """The pixels that the center crop removes from each end of the shorter side."""
        return round((self.size / self.crop - self.size) / 2) if self.fit == "crop" else 0

    @property
    def side(self) -> int:
        return self.size + 2 * self.margin

    def resize_image(self, image: Image.Image, placement: Placement | None = None) -> np.ndarray:
        """Return RGB with a shorter side of `side`. Random crops need up to twice that length."""
        if self.fit == "pad":
            image, placement = _pad_to_square(image, placement, 8 * self.side)
        width, height, shrink, left, top = placement or Placement(*image.size)
        size, box = self.resized_shape[::-1], (0.0, 0.0, float(width), float(height))
        if self.fit == "crop":
            size, box = self._compute_crop(width, height)
        corners = np.reshape(box, (2, 2)) / shrink + (left, top)
        box = tuple(corners.clip(0, image.size).ravel())
        resized = image.resize(size, Image.Resampling[self.interpolation.upper()], box)
        return np.asarray(resized if resized.mode == "RGB" else resized.convert("RGB"))

    def _compute_crop(self, width: int, height: int) -> tuple[tuple[int, int], Box]:
        """Return a size and a source box whose center square matches Keras's Resizing layer."""
        side, short_side = self.side, min(width, height)
        start = (max(width, height) - short_side) // 2
        slack = min(start * side // short_side, side // 2)
        margin = slack * short_side / side
        low, high = max(0, start - margin), start + short_side + margin
        if width >= height:
            return (side + 2 * slack, side), (low, 0, high, height)
        return (side, side + 2 * slack), (0, low, width, high)

    def get_input_region(self, width: int, height: int) -> Box:
        """Return the model's input region in image coordinates. Padding lies outside the image."""
        if self.fit == "squash":
            return 0, 0, width, height
        side = max(width, height) if self.fit == "pad" else min(width, height)
        side = side * self.size // self.side
        return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2

    def crop_center(self, scaled: np.ndarray) -> np.ndarray:
        height, width = self.shape
        top, left = (len(scaled) - height) // 2, (scaled.shape[1] - width) // 2
        return scaled[top : top + height, left : left + width]


def _pad_to_square(
    image: Image.Image, placement: Placement | None, target_side: int
) -> tuple[Image.Image, Placement]:
    factor = max(1, max(image.size) // target_side)  # limits the canvas size
    image = image.reduce(factor)
    width, height, shrink, left, top = placement or Placement(*image.size)
    if placement:
        shrink, left, top = shrink * factor, left / factor, top / factor
    pad_x, pad_y = ((max(width, height) - length) // 2 for length in (width, height))
    x, y = math.ceil(pad_x / shrink), math.ceil(pad_y / shrink)
    canvas_size = (image.width + 2 * x, image.height + 2 * y)
    canvas = Image.new(image.mode, canvas_size, (PAD_COLOR,) * len(image.mode))
    canvas.paste(image, (x, y))
    origin = left + x - pad_x / shrink, top + y - pad_y / shrink
    return canvas, Placement(width + 2 * pad_x, height + 2 * pad_y, shrink, *origin)
