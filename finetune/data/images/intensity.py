"""The intensity range of images with more than 8 bits: the values that map to black and white."""

import math
from collections.abc import Sequence

import numpy as np

from finetune.data.images.errors import UnreadableImageError

IntensityRange = tuple[float, float]


def measure_range(array: np.ndarray) -> IntensityRange:
    """Return one image's intensity range, excluding hot pixels, saturation and padding."""

    def trim_extremes(ordered: np.ndarray) -> IntensityRange:
        hot_pixel_count = ordered.size // 10_000
        return float(ordered[hot_pixel_count]), float(ordered[-1 - hot_pixel_count])

    stride = math.ceil(math.sqrt(array.size / 2**20))
    sample = array[::stride, ::stride]
    values = np.sort(sample[np.isfinite(sample)]).astype(float)
    if not values.size:
        raise UnreadableImageError("the image has no finite value")
    low, high = trim_extremes(values)
    # Saturation and padding are each a single value, far from all measured values.
    interior = values[(values > low) & (values < high)]
    if interior.size < values.size / 10 or not (span := np.ptp(inner := trim_extremes(interior))):
        return low, high
    return inner[0] if inner[0] - low > span else low, inner[1] if high - inner[1] > span else high


def merge_ranges(ranges: Sequence[IntensityRange]) -> IntensityRange:
    """Return one range for a dataset, so that a dim image stays dimmer than a bright one.

    An outlier, far beyond the range of 90% of the images, is clipped and does not widen it.
    """
    lows, highs = np.array(ranges).T
    low, high = np.quantile(lows, 0.1, method="higher"), np.quantile(highs, 0.9, method="lower")
    tolerance = (high - low) / 2 if high > low else math.inf
    low, high = lows[lows >= low - tolerance].min(), highs[highs <= high + tolerance].max()
    if low >= high:
        return float(low), float(low + 1)
    # Rounded bounds seldom change when images are added, which keeps the image cache valid.
    step = 2.0 ** (math.floor(math.log2(high - low)) - 4)
    low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    return low, high - 1 if step >= 8 else high  # 255 and 4095, not 256 and 4096


def get_dtype_range(array: np.ndarray) -> IntensityRange:
    """Return the default range, for a model that was trained on 8-bit images only."""
    if array.dtype.itemsize <= 2 and array.dtype.kind != "f":
        return float(np.iinfo(array.dtype).min), float(np.iinfo(array.dtype).max)
    low, high = np.nanmin(array), np.nanmax(array)
    if low < -0.01 or high > 65535:
        raise UnreadableImageError(
            f"values range from {low:g} to {high:g}; expected 0 to 255, not normalized"
        )
    if array.dtype.kind == "f" and high <= 1.01:
        return 0.0, 1.0
    return 0.0, 255.0 if high < 256 else 65535.0
