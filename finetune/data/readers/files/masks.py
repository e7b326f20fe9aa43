"""Finding segmentation masks among the image files."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from statistics import median

import numpy as np
from PIL import Image

from finetune.data.images.errors import (
    UnreadableImageError,
    convert_decoding_errors,
    silence_codecs,
)
from finetune.data.index import open_source
from finetune.data.readers.files.naming import IMAGE_DIRECTORIES, normalize_words
from finetune.data.readers.files.tree import Tree, get_stem, group_by_directory

_WORDS = "masks?|seg|segs|segmentations?|segmentationclass|segmentationobject|trimaps?|gt|gtfine"
_DIRECTORY = re.compile(rf"\b({_WORDS}|ground ?truths?|annotations?|\w*annots?|manual|labels?)\b")
_AFFIX = re.compile(rf"[ ._-]({_WORDS}|label|anno)([ _-]?\d+)?$|^({_WORDS})[ _-]")
_SAMPLE_COUNT, _THUMBNAIL_SIZE = 7, 64
# Entropy in bits per pixel. Natural images have 6 to 12, and a binary mask has at most 1.
_MAX_PAIRED_ENTROPY, _MAX_UNPAIRED_ENTROPY = 3.5, 1.6


def find_masks(tree: Tree) -> set[str]:
    """Return the paths that are named like masks, and lie beside images/ or have few pixel values.

    The name alone is insufficient: `mask/` beside `no_mask/` contains images of faces.
    """
    directories = group_by_directory(tree.image_paths)
    masks: set[str] = set()
    candidates: dict[str, list[str]] = defaultdict(list)
    for directory, paths in directories.items():
        names = directory.split("/")
        levels = [i for i, name in enumerate(names) if _DIRECTORY.search(normalize_words(name))]
        if levels and _has_image_sibling(names, levels[-1], directories):
            masks.update(paths)
        elif levels:
            candidates[names[levels[-1]]] += paths
        for marker, path in _find_marked_names(paths):
            candidates[marker].append(path)
    for paths in candidates.values():
        extended = masks.union(paths)
        if _have_mask_pixels(tree, paths, [p for p in tree.image_paths if p not in extended]):
            masks = extended
    return masks


def _has_image_sibling(names: list[str], level: int, directories: Container[str]) -> bool:
    return bool(_DIRECTORY.fullmatch(normalize_words(names[level]))) and any(
        "/".join([*names[:level], spelling, *names[level + 1 :]]) in directories
        for name in IMAGE_DIRECTORIES
        for spelling in (name, name.title())
    )


def _find_marked_names(paths: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield (marker, path) for `x_mask.png`, and for `x.png` and `x.jpg` if both exist."""
    stems = [get_stem(path).lower() for path in paths]
    counts = Counter(stems)
    for path, name in zip(paths, stems, strict=True):
        if _AFFIX.search(name):
            yield "/affix", path
        if counts[name] > 1:
            yield f"/{path.rpartition('.')[2].lower()}", path


def _have_mask_pixels(tree: Tree, paths: Sequence[str], images: Sequence[str]) -> bool:
    if not images or (entropy := median(_sample_entropies(tree, paths))) > _MAX_PAIRED_ENTROPY:
        return False
    stems = set(map(strip_affix, images))
    is_paired = 2 * sum(strip_affix(path) in stems for path in paths) > len(paths)
    # `images` may include a second kind of mask, so compare with their maximum.
    is_simpler = max(_sample_entropies(tree, images)) > entropy + 1
    return is_simpler and (is_paired or entropy < _MAX_UNPAIRED_ENTROPY)


def strip_affix(path: str) -> str:
    return _AFFIX.sub("", get_stem(path).lower())


def _sample_entropies(tree: Tree, paths: Sequence[str]) -> Iterator[float]:
    """Yield -sum(p * log2(p)) over the colors of a few `paths`, or infinity if undecodable."""
    for index in np.random.default_rng(0).permutation(len(paths))[:_SAMPLE_COUNT]:
        source = tree.files[paths[index]]
        try:
            with convert_decoding_errors(), silence_codecs(), open_source(source) as file:
                image = Image.open(file, formats=("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP"))
                pixels = np.asarray(image.resize((_THUMBNAIL_SIZE,) * 2, Image.Resampling.NEAREST))
        except UnreadableImageError:
            yield math.inf
            continue
        counts = np.unique(pixels.reshape(_THUMBNAIL_SIZE**2, -1), axis=0, return_counts=True)[1]
        fractions = counts / counts.sum()
        yield float(-(fractions * np.log2(fractions)).sum())
