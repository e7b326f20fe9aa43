"""From mask files or polygons to each sample's `Mask`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain

import numpy as np
import xxhash
from PIL import Image

from finetune._internal.parallel import map_in_parallel
from finetune.config.schema import DataConfig
from finetune.data.images.decode import Frame
from finetune.data.images.errors import UnreadableImageError, convert_decoding_errors
from finetune.data.images.pillow import TRANSPOSES
from finetune.data.index import MASKS, Index, Sample, Source, sort_naturally
from finetune.data.linking import group_by_key
from finetune.data.readers.files.masks import strip_affix
from finetune.data.readers.files.tree import get_parent, get_stem
from finetune.data.readers.regions import mask_values
from finetune.data.readers.regions.class_names import ClassNames, read_class_names
from finetune.data.readers.regions.source import (
    IGNORED_NAME,
    AnnotatedImage,
    Annotations,
    RegionSource,
    read_frames,
)
from finetune.data.targets import IGNORE_INDEX, Mask, MaskClass
from finetune.errors import FinetuneError, format_list

type MaskReader = Callable[[Frame], np.ndarray]  # raises UnreadableImageError
_INSTANCES = re.compile(r"object|instance|panoptic|vis|overlay|color", re.I)


def pair_masks(source: RegionSource) -> dict[str, list[str]]:
    """Return the mask files of each image. Several, in one directory, hold one object each."""
    paths = sorted(source.mask_paths)

    def find_image(path: str) -> str | None:
        stem = get_stem(path)
        prefixes = [stem[: match.start()] for match in re.finditer(r"[ ._-]", stem)]
        return source.find_image(
            path, [stem, strip_affix(path), *prefixes[:-3:-1], *(f"{p}*" for p in prefixes[-1:])]
        )

    pairs = {
        image: masks
        for image, masks in group_by_key(paths, map(find_image, paths)).items()
        if image
    }
    for image, masks in pairs.items():
        masks[:] = [
            mask for mask in masks if not _INSTANCES.search(mask.replace(get_stem(image), ""))
        ] or masks
        if len({*map(get_parent, masks)}) > 1:
            raise FinetuneError(
                f"{source.tree.get_name(image)} has several masks: {format_list(masks, 3)}.\n"
                "Merge them into one of class indices, or choose with data.exclude=PATTERN."
            )
    return pairs


def read_mask_files(source: RegionSource, pairs: Mapping[str, list[str]]) -> Index:
    source = replace(source, reads_masks=True)
    samples = [*map(source.create_sample, pairs)]
    index = source.create_index(f"masks such as {next(iter(pairs.values()))[0]}", samples)
    missing = [*map(source.tree.get_name, source.list_unannotated(samples)[0])]
    index = replace(index, skipped=dict.fromkeys(missing, "it has no mask"))
    files = [[source.tree.files[path] for path in paths] for paths in pairs.values()]
    return attach_masks(index, files, read_class_names(source), source.config)


def attach_masks(
    index: Index, files: Sequence[Sequence[Source]], names: ClassNames, config: DataConfig
) -> Index:
    """Give each sample of `index` the union of its `files`."""

    def compute_histograms(uses_palette_colors: bool) -> list[mask_values.CodeHistogram]:
        def compute_histogram(file: Source) -> mask_values.CodeHistogram | None:
            try:
                return mask_values.compute_histogram(file, uses_palette_colors)
            except UnreadableImageError:  # reported when it is read again
                return None

        return [
            *filter(None, chain.from_iterable(map_in_parallel(compute_histogram, chain(*files))))
        ]

    if not (histograms := compute_histograms(False)):
        raise FinetuneError(f"none of the masks in {index.origin} can be read.")
    if uses_palette_colors := mask_values.has_inconsistent_palettes(histograms):
        histograms = compute_histograms(True)
    legend = mask_values.create_legend(histograms, names, index.origin)
    legend = replace(legend, uses_palette_colors=uses_palette_colors)

    def read_union(sources: Sequence[Source], frame: Frame) -> np.ndarray:
        return reduce(np.maximum, (_orient_mask(legend.read_mask(s), frame) for s in sources))

    readers = [partial(read_union, sources) for sources in files]
    return _build_index(index, readers, legend.classes, config)


def rasterize_annotations(annotations: Annotations, config: DataConfig) -> Index:
    images = annotations.images
    names = {region.name for image in images for region in image.regions} - {IGNORED_NAME}
    ordered = config.classes or sort_naturally(names)
    if missing := names - {*ordered}:
        raise FinetuneError(f"data.classes lacks {format_list(sorted(missing))}.")
    backgrounds = [name for name in ordered if name.strip("_").lower() == "background"]
    classes = [*(backgrounds or ["background"]), *(n for n in ordered if n not in backgrounds)]
    if len(classes) >= IGNORE_INDEX:
        raise FinetuneError(f"there are {len(classes)} classes; the limit is {IGNORE_INDEX - 1}.")
    readers = [partial(_rasterize_regions, image, classes) for image in images]
    index = replace(annotations.index, samples=[image.sample for image in images])
    return _build_index(index, readers, dict(enumerate(map(MaskClass, classes))), config)


def _rasterize_regions(image: AnnotatedImage, classes: list[str], frame: Frame) -> np.ndarray:
    """Draw the larger regions first. A region without an outline is its box."""
    size = frame.size[::-1] if frame.is_stored_size(image.stated_size) else frame.size
    mask, scale = np.zeros(size[::-1], np.uint8), size if image.is_normalized else 1
    areas = [(r.corners[2] - r.corners[0]) * (r.corners[3] - r.corners[1]) for r in image.regions]
    for row in np.argsort(areas, kind="stable")[::-1]:
        name, (left, top, right, bottom), _, outline = image.regions[row]
        index = IGNORE_INDEX if name == IGNORED_NAME else classes.index(name)
        outline = outline or [[left, top, right, top, right, bottom, left, bottom]]
        with convert_decoding_errors():
            if isinstance(outline, dict):
                mask[_decode_runs(outline, size)] = index
                continue
            for polygon in outline:
                _fill_polygon(mask, np.reshape(polygon, (-1, 2)) * scale, index)
    return _orient_mask(mask, frame)


def _fill_polygon(mask: np.ndarray, points: np.ndarray, index: int) -> None:
    """Rasterize as COCO does, in only the part of `mask` that the polygon spans."""
    from pycocotools import mask as coco_masks

    limit = np.array(mask.shape[::-1])
    points = np.nan_to_num(points).clip(-limit, 2 * limit)
    (left, top), (right, bottom) = np.clip([points.min(0), points.max(0) + 1], 0, limit).astype(int)
    if (window := mask[top:bottom, left:right]).size and len(points) > 2:
        [runs] = coco_masks.frPyObjects([(points - (left, top)).ravel().tolist()], *window.shape)
        window[coco_masks.decode(runs) > 0] = index


def _decode_runs(encoding: dict, size: tuple[int, int]) -> np.ndarray:
    from pycocotools import mask as coco_masks

    if tuple(encoding["size"]) != size[::-1]:
        raise UnreadableImageError("its run-length mask has another size")
    if isinstance(encoding["counts"], list):
        encoding = coco_masks.frPyObjects(encoding, *encoding["size"])
    return coco_masks.decode(encoding) > 0


def _orient_mask(mask: np.ndarray, frame: Frame) -> np.ndarray:
    """A mask has the size of the upright image, or else that of its stored pixels."""
    if frame.is_stored_size(mask.shape[::-1]):
        return np.asarray(Image.fromarray(mask).transpose(TRANSPOSES[frame.orientation]))
    if mask.shape[::-1] != frame.size:
        raise UnreadableImageError(
            "its mask is {}x{}, and the image is {}x{}".format(*mask.shape[::-1], *frame.size)
        )
    return mask


def _build_index(
    index: Index, readers: Sequence[MaskReader], legend: dict[int, MaskClass], config: DataConfig
) -> Index:
    index, frames = read_frames(index, index.samples, config)

    def create_sample(job: tuple[Sample, MaskReader, Frame | None]) -> Sample | None:
        sample, read, frame = job
        try:
            mask = frame and _measure_mask(partial(read, frame), legend)
        except UnreadableImageError as error:
            reason = str(error)
            index.skipped[sample.name] = (
                reason if reason.startswith("its ") else f"its mask: {reason}"
            )
            return None
        return replace(sample, label=str(mask), target=mask) if mask else None

    jobs = zip(index.samples, readers, frames, strict=True)
    samples = [*filter(None, chain.from_iterable(map_in_parallel(create_sample, jobs)))]
    return replace(index, samples=samples, annotation=MASKS)


def _measure_mask(read: Callable[[], np.ndarray], legend: dict[int, MaskClass]) -> Mask:
    pixels = read()
    edges = [
        x[(a != b)]
        for a, b in ((pixels[1:], pixels[:-1]), (pixels[:, 1:], pixels[:, :-1]))
        for x in (a, b)
    ]
    areas = Image.fromarray(pixels).histogram()
    perimeters = np.bincount(np.concatenate(edges), minlength=256).tolist()
    present = [index for index in legend if areas[index]]
    return Mask(
        xxhash.xxh3_128_hexdigest(pixels.tobytes() + repr(pixels.shape).encode()),
        legend,
        read,
        pixels.shape,
        {index: areas[index] for index in present},
        {index: perimeters[index] for index in present},
    )
