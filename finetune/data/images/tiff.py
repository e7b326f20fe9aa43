"""TIFF decoding. Pillow would truncate 16-bit color to 8 bits and read only the first page."""

import math
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from finetune.data.images.errors import check_size, choose_page
from finetune.data.images.intensity import get_dtype_range
from finetune.data.images.raster import Raster


def is_tiff(header: bytes) -> bool:
    return header.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


def read_tiff(file: BinaryIO, page: int | None, to_srgb: bool, version: int) -> Raster | None:
    """Read one page. Return None for palette, CMYK, YCbCr and 1-bit images: Pillow reads those."""
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        stacks = [series for series in tiff.series if not series.keyframe.is_reduced]
        counts = [math.prod(_get_stack_sizes(series).values()) for series in stacks]
        index = choose_page(sum(counts), page)
        position = int(np.searchsorted(np.cumsum(counts), index, "right"))
        frame = stacks[position].keyframe
        bits, extra_samples = frame.bitspersample, tuple(frame.extrasamples)
        photometric = getattr(frame.photometric, "name", None)  # an int if it is unknown
        if sum(counts) == 1 and (photometric in ("PALETTE", "SEPARATED", "YCBCR") or bits == 1):
            file.seek(0)
            return None
        array = _read_plane(stacks[position], index - sum(counts[:position]))
        orientation, profile = frame.tags.valueof("Orientation"), frame.iccprofile
    has_alpha, is_data = bool({1, 2} & set(extra_samples)), False
    if version > 1 and photometric != "PALETTE":
        if array.dtype.kind == "u" and bits in range(2, 16) and bits != 8:
            array = np.rint(array * (get_dtype_range(array)[1] / (2**bits - 1))).astype(array.dtype)
        has_alpha = extra_samples[-1:] in ((1,), (2,))
        is_data = has_alpha and _is_data_band(array, extra_samples[-1] == 1, frame.is_geotiff)
    if photometric == "MINISWHITE" and array.dtype.kind in "bu":
        array = ~array
    if to_srgb and photometric in ("CIELAB", "ICCLAB") and array.shape[-1] >= 3:
        array, profile = _convert_lab(array, signed=photometric == "CIELAB"), None
    elif to_srgb and photometric == "PALETTE":
        array = (frame.colormap.T[array[..., 0]] >> 8).astype(np.uint8)
    elif to_srgb and extra_samples == (1,) and not is_data:
        array = _unpremultiply_alpha(array)
    if orientation in (5, 6, 7, 8):
        array = array.swapaxes(0, 1)
    array = array[:: -1 if orientation in (3, 4, 7, 8) else 1]
    array = array[:, :: -1 if orientation in (2, 3, 6, 7) else 1]
    return Raster(array, has_alpha, profile, last_channel_is_data=is_data)


def _get_stack_sizes(series: Any) -> dict[int, int]:
    """Return the size of each axis that is neither spatial nor a channel, by axis index."""
    return {axis: size for axis, size in enumerate(series.shape) if series.axes[axis] not in "YXCS"}


def _read_plane(series: Any, index: int) -> np.ndarray:
    """Decode only the TIFF pages of plane `index`. Return shape (height, width, channels)."""
    frame, shape, sizes = series.keyframe, series.shape, _get_stack_sizes(series)
    coordinates = dict(zip(sizes, np.unravel_index(index, [*sizes.values(), 1]), strict=False))
    selection = [coordinates.get(axis, slice(None)) for axis in range(len(shape))]
    # The leading axes enumerate the pages, and the others lie within a page.
    split = next((n for n in range(len(shape)) if math.prod(shape[n:]) <= frame.size), 0)
    page_shape = [size for axis, size in enumerate(shape[:split]) if axis not in sizes]
    check_size(math.prod(page_shape) * frame.size // min(frame.samplesperpixel, 4))
    ranges = [[coordinates[n]] if n in sizes else range(shape[n]) for n in range(split)]
    pages = np.ravel(np.ravel_multi_index(np.ix_(*ranges), shape[:split])) if split else [0]
    if series.is_truncated:  # only the first page has a header, as in ImageJ files over 4 GB
        file, dtype = series.parent.filehandle, series.parent.byteorder + series.dtype.char
        offsets = [series.dataoffset + int(page) * frame.nbytes for page in pages]
        array = np.stack([file.read_array(dtype, frame.size, offset) for offset in offsets])
    else:
        array = series.asarray(key=[int(page) for page in pages])
    array = array.reshape(*page_shape, *shape[split:])[(..., *selection[split:])]
    axes = [axis for axis in series.axes if axis in "YXCS"]
    array = array.transpose([axes.index(axis) for axis in "YXCS" if axis in axes])
    return array.reshape(*array.shape[:2], -1)


def _is_data_band(array: np.ndarray, premultiplied: bool, georeferenced: bool) -> bool:
    """Return whether the last channel, which is marked as alpha, is a band such as infrared.

    Transparency is 0 or opaque over large areas, or a uniform fade, or the shape of a one-color
    drawing. A GeoTIFF's alpha is a binary mask.
    """
    band, valid = array[..., -1], array.any(-1)  # no-data pixels are 0 in every channel
    opaque = np.iinfo(band.dtype).max if band.dtype.kind in "iu" else 1
    partial = valid & (band != 0) & (band != opaque) & (band != 255)
    if partial.sum() <= valid.sum() * (0.1 if georeferenced else 0.8):
        return False
    color = array[valid][:, :-1]
    if premultiplied and (color <= band[valid, None]).all():
        return False
    return bool((band != band[:1]).any() and (band != band[:, :1]).any() and np.ptp(color, 0).any())


def _convert_lab(array: np.ndarray, signed: bool) -> np.ndarray:
    high_bytes = (array >> 8 * (array.itemsize - 1)).astype(np.uint8)
    lab = high_bytes[..., :3] ^ np.array([0, 0, 0] if signed else [0, 128, 128], np.uint8)
    image = Image.frombytes("LAB", lab.shape[1::-1], lab.tobytes())
    return np.dstack([np.asarray(image.convert("RGB")), high_bytes[..., 3:]])


def _unpremultiply_alpha(array: np.ndarray) -> np.ndarray:
    color, alpha = array[..., :-1], array[..., -1:]
    opaque = get_dtype_range(alpha)[1]
    straight = color * (opaque / np.where(alpha > 0, alpha, opaque).astype(np.float32))
    return np.dstack([straight.clip(0, opaque).astype(array.dtype), alpha])


# Exports embed these functions' source, so they use only what `export/usage.py` defines.
STANDALONE = (
    *(is_tiff, read_tiff, _get_stack_sizes, _read_plane, _is_data_band),
    *(_convert_lab, _unpremultiply_alpha),
)
