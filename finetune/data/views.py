"""The augmented views of a dense task: one affine map for an image, its mask and its boxes."""

from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from finetune.config.schema import AugmentConfig
from finetune.data.images.geometry import PAD_COLOR, Shape

_MAX_ZOOM = 1.4  # in or out; a stronger crop would hide most of an image's objects


class DenseView(NamedTuple):
    """`matrix` (2, 3) maps a point (x, y, 1) of the view to the image, both in unit squares."""

    matrix: np.ndarray = np.eye(2, 3)
    contrast: float = 1
    brightness: float = 0

    @classmethod
    def from_digest(
        cls, digest: bytes, index: int, augment: AugmentConfig, is_square: bool
    ) -> Self:
        """Return the view `index` of an image. View 0 is the image itself, and odd ones flip."""
        if not index:
            return cls()
        random = np.random.default_rng([int.from_bytes(digest), index])
        max_zoom = min(_MAX_ZOOM, augment.min_area**-0.5) if augment.crop == "resized" else 1
        extent = max_zoom ** (random.uniform(-1, 0.6) + random.uniform(-0.2, 0.2, 2))
        slack = np.abs(1 - extent) + 0.1 * (augment.crop == "shift")
        center = 0.5 + slack * random.uniform(-0.5, 0.5, 2)
        is_flipped = augment.hflip and index % 2, augment.vflip and random.random() < 0.5
        linear = np.diag(np.where(is_flipped, -extent, extent))
        if augment.turns and is_square and random.random() < 0.5:
            linear = linear @ np.array([[0, -1], [1, 0]])
        contrast, brightness = random.uniform(-1, 1, 2) * (augment.contrast, augment.brightness)
        return cls(np.column_stack([linear, center - linear.sum(1) / 2]), 1 + contrast, brightness)

    def transform_image(self, pixels: np.ndarray) -> np.ndarray:
        if self.matrix is DenseView().matrix:
            return pixels
        image = self._warp_array(
            pixels, pixels.shape[:2], Image.Resampling.BILINEAR, (PAD_COLOR,) * 3
        )
        levels = (np.arange(256) - 128) * self.contrast + 128 * (1 + self.brightness)
        return levels.clip(0, 255).round().astype(np.uint8)[image]

    def transform_mask(self, mask: np.ndarray, shape: Shape, fill: int) -> np.ndarray:
        """Return the class at the center of each cell of a grid of `shape`."""
        return self._warp_array(mask, shape, Image.Resampling.NEAREST, fill)

    def transform_boxes(self, corners: np.ndarray) -> np.ndarray:
        """Map rows of (x_min, y_min, x_max, y_max) into the view, which they may then leave."""
        points = (corners.reshape(-1, 2, 2) - self.matrix[:, 2]) @ np.linalg.inv(
            self.matrix[:, :2]
        ).T
        return np.sort(points, 1).reshape(-1, 4)

    def _warp_array(
        self, array: np.ndarray, shape: Shape, method: Image.Resampling, fill: int | tuple[int, ...]
    ) -> np.ndarray:
        image = Image.fromarray(array)
        matrix = self.matrix * np.array(image.size)[:, None] / (shape[1], shape[0], 1)
        affine, coefficients = Image.Transform.AFFINE, matrix.ravel().tolist()
        return np.asarray(
            image.transform(shape[::-1], affine, coefficients, method, fillcolor=fill)
        )
