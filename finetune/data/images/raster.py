"""Pixels that Pillow cannot represent: more than 8 bits, or any number of channels."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from finetune.data.images.errors import AmbiguousImageError, UnreadableImageError
from finetune.data.images.intensity import IntensityRange, get_dtype_range, measure_range

_MAX_LEADING_CHANNELS = 16


@dataclass(frozen=True)
class Raster:
    """An upright image of shape (height, width, channels)."""

    array: np.ndarray
    has_alpha: bool = True  # whether a second or fourth channel is transparency
    profile: bytes | None = None
    full_range: IntensityRange | None = None  # if the file declares a range other than the dtype's
    used_range: IntensityRange | None = None  # the values of a stored 0 and of all used bits set
    last_channel_is_data: bool = False  # although the file marks it as alpha

    @property
    def color(self) -> np.ndarray:
        return self.array[..., :-1] if self.array.shape[-1] in (2, 4) else self.array

    def select_channels(self, channels: tuple[int, ...] | None) -> Self:
        """Return a raster with one or three color channels, and optionally alpha."""
        array = self.array
        if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
            raise UnreadableImageError(
                f"expected height x width x channels, not {array.dtype} {array.shape}"
            )
        array = np.atleast_3d(array.astype(np.uint8) * 255 if array.dtype == bool else array)
        count = array.shape[-1]
        if channels and count > 1:
            if max(channels) >= count:
                raise AmbiguousImageError(f"has {count} channels, too few for data.channels")
            return replace(self, array=array[..., list(channels)], profile=None)
        if count not in ((1, 2, 3, 4) if self.has_alpha else (1, 3)):
            raise AmbiguousImageError(
                f"has {count} channels; choose 1 or 3 with data.channels=[0,1,2]"
            )
        return replace(self, array=array[..., :-1] if self.last_channel_is_data else array)

    def to_image(self, levels: IntensityRange | None) -> Image.Image:
        """Return an 8-bit image in which `levels` map to black and white."""
        array, color = self.array, self.color
        if array.dtype != np.uint8:
            low, high = levels or self.full_range or get_dtype_range(color)
            if self.used_range:
                # A scan that would be nearly blank, or mostly clipped, has another bit depth.
                zero, peak = self.used_range
                is_blank = abs(peak - zero) < 0.1 * max(abs(low - zero), abs(high - zero))
                if is_blank or np.ptp(measure_range(color)) > 4 * (high - low):
                    low, high = sorted(self.used_range)
            scaled = (color.astype(np.float32) - low) * (255 / ((high - low) or 1))
            alpha = array[..., color.shape[-1] :]
            if alpha.size:
                scaled = np.dstack([scaled, alpha * (255 / get_dtype_range(alpha)[1])])
            array = np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
        image = Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array)
        image.info["icc_profile"] = self.profile
        return image


def to_channels_last(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and len(array) <= _MAX_LEADING_CHANNELS and _is_channels_first(array):
        return np.moveaxis(array, 0, -1)
    return array


def is_one_image(images: Any) -> bool:
    """Return whether `images` is an array or tensor of one image, not a batch or another object.

    Three planes are one RGB image. Four are one only if the last is constant, as opaque alpha is.
    """
    if not hasattr(images, "__dlpack__") or len(images.shape) not in (2, 3):
        return False
    array = np.asarray(images)
    if array.dtype.kind not in "buif":
        return False
    if array.ndim == 2 or array.shape[-1] <= 4:
        return True
    opaque = len(array) == 4 and array[3].min() == array[3].max() > 0
    return _is_channels_first(array) and (len(array) == 3 or bool(opaque))


def _is_channels_first(array: np.ndarray) -> bool:
    return array.shape[-1] > 4 and len(array) < min(array.shape[1:])
