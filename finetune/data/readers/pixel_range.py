"""The value range of training arrays. The saved model and its exports take 0 to 255."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from finetune.data.images.intensity import IntensityRange
from finetune.data.index import Index, Source
from finetune.errors import FinetuneError

_MAX_OVERSHOOT = 64  # of bicubic or Lanczos resizing, beyond 0 and 255
_MIN_PEAK = 64  # below this, rounding to integers would lose too many levels
_MAX_UNIT_PEAK = 2


def has_ambiguous_range(source: Source) -> bool:
    """Return whether `source` is an array whose dtype implies no range, unlike uint8 or uint16."""
    if not isinstance(source, np.ndarray) or not source.size:
        return False
    return source.dtype.kind == "f" or (source.dtype.kind in "iu" and source.itemsize > 2)


def extend_range(bounds: IntensityRange, image: np.ndarray) -> IntensityRange:
    """Return `bounds`, widened to include the values of `image` other than NaN."""
    low, high = np.fmin.reduce(image, None), np.fmax.reduce(image, None)
    return float(np.fmin(bounds[0], low)), float(np.fmax(bounds[1], high))


def is_pixel_range(low: float, high: float) -> bool:
    return low >= -_MAX_OVERSHOOT and _MIN_PEAK <= high <= 255 + _MAX_OVERSHOOT


def round_pixels(image: np.ndarray) -> np.ndarray:
    return np.nan_to_num(image).clip(0, 255).round().astype(np.uint8)


def create_range_error(origin: str, low: float, high: float) -> FinetuneError:
    remedy = "Multiply them by 255" if low >= -0.25 and high <= _MAX_UNIT_PEAK else ""
    return FinetuneError(
        f"the images in {origin} range from {low:.4g} to {high:.4g}, but the model takes 0 to 255 "
        f"and normalizes them itself.\n{remedy or 'Pass them before normalization, or as uint8'}. "
        "For measurements, set data.window=[center,width] to the range that maps to 0 to 255."
    )


def convert_training_arrays(index: Index) -> Index:
    """Round arrays from 0 to 255 to uint8, so that they are not rescaled. Reject normalized ones.

    Any other range is that of a scan, which the decoder scales as it does a 16-bit file.
    """
    arrays = {s: np.asarray(s.source) for s in index.samples if has_ambiguous_range(s.source)}
    low, high = reduce(extend_range, arrays.values(), (math.inf, -math.inf))
    if low > high:
        return index
    if is_pixel_range(low, high):
        samples = [
            replace(s, source=round_pixels(arrays[s])) if s in arrays else s for s in index.samples
        ]
        return replace(index, samples=samples)
    if high <= _MAX_UNIT_PEAK or (low < 0 and high <= 255):
        raise create_range_error(index.origin, low, high)
    note = (
        f"the arrays range from {low:.4g} to {high:.4g}. predict scales them to the 0 to 255 that "
        "model.keras and the exports take, by `levels` in model.json."
    )
    return replace(index, notes=[*index.notes, note])
