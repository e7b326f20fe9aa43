"""The classes of mask files. What a pixel value means depends on all masks of the data set."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from finetune.data.images import errors, pillow
from finetune.data.index import Source, open_source
from finetune.data.readers.regions.class_names import ClassNames
from finetune.data.targets import IGNORE_INDEX, MaskClass
from finetune.errors import FinetuneError, format_list

# A code is a color 0xRRGGBB. An 8-bit value is a gray; a wider one has _WIDE_VALUE_OFFSET added.
_GRAY, _WHITE, _WIDE_VALUE_OFFSET = 0x010101, 0xFFFFFF, 1 << 24
_IGNORED_COLOR, _IGNORED_NAMES = 0xE0E0C0, ("void", "ignore")  # Pascal VOC's outlines
_MAX_UNBLENDED_CODES = 16  # more, of which few fill an area, are the blends of resized edges
_MAX_BLEND_DISTANCE = 40  # between two codes of one class, in any channel
_MAX_UNUSED_INDICES = 40  # with larger gaps, the values are gray levels and not indices


class MaskPixels(NamedTuple):
    codes: np.ndarray
    palette: list[int]  # the color of each index, if the codes are a palette's indices
    is_lossy: bool


class CodeHistogram(NamedTuple):
    """The codes of one mask, with their pixel counts."""

    counts: dict[int, int]
    palette: dict[int, int]
    is_blended: bool


def read_pixels(source: Source, uses_palette_colors: bool = False) -> MaskPixels:
    with errors.convert_decoding_errors(), errors.silence_codecs(), ExitStack() as stack:
        if isinstance(source, np.ndarray):
            array, palette, is_lossy = source, [], False
        else:
            image = source
            if not isinstance(image, Image.Image):
                image = stack.enter_context(
                    pillow.open_image(stack.enter_context(open_source(image)))
                )
            is_lossy, image = image.format in ("JPEG", "MPO"), pillow.apply_orientation(image)
            is_indexed = image.mode == "P" and not uses_palette_colors
            palette = (
                _pack_colors(np.reshape(image.getpalette() or [], (-1, 3))).tolist() * is_indexed
            )
            if not is_indexed and image.mode not in ("1", "L", "F") and image.mode[0] != "I":
                image = image.convert("RGBA")
            array = np.asarray(image)
        return MaskPixels(_to_codes(array), palette, is_lossy)


def _to_codes(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[-1] >= 3:
        colors = array[..., :3]
        if array.shape[-1] == 4 and (is_clear := array[..., 3] < 128).any():
            # A painting tool leaves the background transparent, and its brush may be black.
            colors = colors if colors[~is_clear].any() else np.full_like(colors, 255)
            colors = np.where(is_clear[..., None], 0, colors)
        return _pack_colors(colors)
    values = np.atleast_3d(array)[..., 0] if array.ndim in (2, 3) else np.empty(0)
    if not values.size or (values.dtype.kind == "f" and (values % 1).any()):
        raise errors.UnreadableImageError("a mask must be a 2-D array of whole numbers")
    values = values.astype(np.int32)
    values[values < 0] = IGNORE_INDEX
    return (
        values * _GRAY
        if values.max() <= 255
        else np.where(values > 255, _WIDE_VALUE_OFFSET + values, values * _GRAY)
    )


def _pack_colors(colors: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colors.astype(np.int32), -1, 0)
    return red << 16 | green << 8 | blue


def _unpack_colors(codes: Iterable[int] | np.ndarray) -> np.ndarray:
    return np.array([*codes], np.int32)[:, None] >> [16, 8, 0] & 255


def _encode_runs(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct codes, each run's index in them, and its length. Masks have few runs."""
    flat = codes.ravel()
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]][: flat.size])
    return *np.unique(flat[starts], return_inverse=True), np.diff(starts, append=flat.size)


def _count_codes(codes: np.ndarray) -> dict[int, int]:
    distinct, indices, lengths = _encode_runs(codes)
    return dict(
        zip(distinct.tolist(), np.bincount(indices, lengths).astype(int).tolist(), strict=True)
    )


def compute_histogram(source: Source, uses_palette_colors: bool) -> CodeHistogram:
    """A blended mask counts only the codes that fill an area, and its brightest one."""
    codes, palette, is_blended = read_pixels(source, uses_palette_colors)
    counts = _count_codes(codes)
    has_midtones = {0, _WHITE} < counts.keys() and min(
        counts.keys() - {0}
    ) >> 16 > _MAX_BLEND_DISTANCE // 2
    if is_blended or has_midtones or len(counts) > _MAX_UNBLENDED_CODES:
        corner = codes[:-2, :-2]
        neighbors = codes[2:, 2:], codes[2:, :-2], codes[:-2, 2:], codes[1:-1, 1:-1]
        flat = _count_codes(corner[np.all([corner == other for other in neighbors], 0)])
        is_gray = np.ptp(_unpack_colors(counts), axis=1).max() < _MAX_BLEND_DISTANCE
        is_blended |= is_gray and has_midtones and flat.keys() <= {0, _WHITE}
        if is_blended := is_blended or (
            len(counts) > _MAX_UNBLENDED_CODES and 2 * len(flat) < len(counts)
        ):
            is_thin = is_gray and max(flat, default=0) >> 16 < _MAX_BLEND_DISTANCE
            counts = flat | ({_WHITE: 1} if is_thin and max(counts) >> 16 >= 128 else {})
    colors = {code: palette[code & 255] for code in counts if code & 255 < len(palette)}
    return CodeHistogram(counts, colors, is_blended)


def has_inconsistent_palettes(histograms: Sequence[CodeHistogram]) -> bool:
    """An optimizer gives each PNG a palette of its own, so that only the colors have a meaning."""
    pairs = {pair for histogram in histograms for pair in histogram.palette.items()}
    others = {
        code for histogram in histograms if not histogram.palette for code in histogram.counts
    }
    return len(dict(pairs)) < len(pairs) or not others.isdisjoint(
        {color for _, color in pairs} - {0}
    )


@dataclass(frozen=True)
class Legend:
    classes: dict[int, MaskClass]  # by index
    indices: dict[int, int]  # by code; other codes take the index of the nearest color
    uses_palette_colors: bool = False

    def read_mask(self, source: Source) -> np.ndarray:
        codes = read_pixels(source, self.uses_palette_colors).codes
        distinct, runs, lengths = _encode_runs(codes)
        offsets = _unpack_colors(distinct)[:, None] - _unpack_colors(self.indices)
        nearest = np.array([*self.indices.values()])[np.square(offsets).sum(2).argmin(1)]
        table = np.array(
            [*map(self.indices.get, distinct.tolist(), nearest, strict=True)], np.uint8
        )
        return np.repeat(table[runs], lengths).reshape(codes.shape)


def create_legend(histograms: Sequence[CodeHistogram], names: ClassNames, origin: str) -> Legend:
    codes = sorted(_merge_blended_codes(histograms, origin))
    palette = {code: color for histogram in histograms for code, color in histogram.palette.items()}
    values = (
        {code & 255 for code in codes}
        if all(c % _GRAY == 0 and c < _WIDE_VALUE_OFFSET for c in codes)
        else None
    )
    listed = names.by_index
    has_both = any({_GRAY, _WHITE} <= histogram.counts.keys() for histogram in histograms)
    if values and len(listed) <= 2 and not has_both and values <= {0, 1, *range(250, 256)}:
        *_, background, foreground = (
            ["background", "foreground"] if not listed else ["background", *listed.values()]
        )
        index_by_code = {code: int(code > 0) for code in {0, _WHITE, *codes}}
        return Legend({0: MaskClass(background), 1: MaskClass(foreground)}, index_by_code)
    used = sorted((values or set()) - {IGNORE_INDEX})
    if used and used[-1] < max(len(listed) + 1, len(used) + _MAX_UNUSED_INDICES):
        if listed and used[-1] == len(listed) and used[-1] not in listed:  # it omits the background
            listed = {index + 1: name for index, name in listed.items()}
        listed = ({0: "background"} if 0 in used else {}) | listed if listed else {}
        _check_names(
            names, [str(value) for value in used if listed and value not in listed], origin
        )
        classes = sorted((listed or {value: str(value) for value in used}).items())
        return Legend(
            {
                index: MaskClass(name, palette.get(index * _GRAY))
                for index, name in classes
                if index < IGNORE_INDEX
            },
            {code: code & 255 for code in codes},
        )
    return _create_color_legend(codes, names, values is not None, origin)


def _create_color_legend(codes: list[int], names: ClassNames, is_gray: bool, origin: str) -> Legend:
    """Each color or gray level is a class, in the order of the class list or else of its code."""
    ignored = {_WHITE} if is_gray and len(names.by_index) != len(codes) else {_IGNORED_COLOR}
    ignored |= {code for code, name in names.by_color.items() if name.lower() in _IGNORED_NAMES}
    labels = {code: name for code, name in names.by_color.items() if code not in ignored}
    used, format_code = (
        [code for code in codes if code not in ignored],
        partial(_format_code, is_gray),
    )
    if labels:  # JPEG shifts the colors a little
        distances = np.abs(_unpack_colors(used)[:, None] - _unpack_colors(labels)).max(2).min(1)
        unnamed = np.array(used)[distances > _MAX_BLEND_DISTANCE / 4].tolist()
        _check_names(names, [*map(format_code, unnamed)], origin)
    elif names.by_index:
        listed = ["background"] * (len(names.by_index) == len(used) - 1) + [
            *names.by_index.values()
        ]
        if len(listed) != len(used) or (
            not is_gray and len(used) > 2 and names.origin != "data.classes"
        ):
            raise FinetuneError(
                f"the masks in {origin} have {len(used)} colors "
                f"({format_list(map(format_code, used))}), "
                f"which the {len(names.by_index)} names in {names.origin} do not identify.\n"
                "List them as name,red,green,blue in classes.txt, or in this order in data.classes."
            )
        labels = dict(zip(used, listed, strict=True))
    else:
        is_binary = len(used) == 2 and used[0] == 0
        texts = ["background", "foreground"] if is_binary else [*map(format_code, used)]
        labels = dict(zip(used, texts, strict=True))
    if len(labels) >= IGNORE_INDEX:
        raise FinetuneError(
            f"the masks in {origin} have {len(labels):,} different values, and the limit is "
            f"{IGNORE_INDEX - 1} classes.\nCheck that they are masks of classes, not of instances."
        )
    classes = [
        MaskClass(name, None if is_gray or code >= _WIDE_VALUE_OFFSET else code)
        for code, name in labels.items()
    ]
    indices = {code: index for index, code in enumerate(labels)}
    return Legend(
        dict(enumerate(classes)), indices | dict.fromkeys(ignored & {*codes}, IGNORE_INDEX)
    )


def _format_code(is_gray: bool, code: int) -> str:
    if code >= _WIDE_VALUE_OFFSET:
        return str(code - _WIDE_VALUE_OFFSET)
    return str(code & 255) if is_gray else f"#{code:06x}"


def _check_names(names: ClassNames, unnamed: list[str], origin: str) -> None:
    if unnamed:
        raise FinetuneError(
            f"the masks in {origin} have the values {format_list(unnamed)}, which {names.origin} "
            "does not name.\nList every class, counting from 0."
        )


def _merge_blended_codes(histograms: Sequence[CodeHistogram], origin: str) -> set[int]:
    """Return the codes of the unblended masks, and the commonest of each cluster in the others."""
    codes = {
        code for histogram in histograms if not histogram.is_blended for code in histogram.counts
    }
    blended: Counter[int] = Counter()
    for histogram in filter(lambda histogram: histogram.is_blended, histograms):
        blended.update(histogram.counts)
    for code, _ in blended.most_common():
        color = _unpack_colors([code])
        color = np.select([color < 8, color > 247], [0, 255], color)
        color = color if np.ptp(color) > 4 else np.full((1, 3), color[0, 1])
        if not codes or np.abs(_unpack_colors(codes) - color).max(1).min() > _MAX_BLEND_DISTANCE:
            codes.add(int(_pack_colors(color)[0]))
    if blended and len(codes) < 2:
        raise FinetuneError(
            f"the masks in {origin} are compressed or resized, and their classes cannot be told "
            "apart.\nSave masks of class indices as PNG, and resize them without interpolation."
        )
    return codes
