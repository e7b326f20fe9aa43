"""What the readers of masks and boxes share: a tree's images, their splits and their frames."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from finetune._internal.parallel import map_in_parallel
from finetune.config.schema import DataConfig
from finetune.data.images.decode import Decoder, Frame
from finetune.data.images.errors import AmbiguousImageError, UnreadableImageError
from finetune.data.images.geometry import Geometry
from finetune.data.index import Index, Sample, open_source
from finetune.data.linking import group_by_key
from finetune.data.readers.files import naming
from finetune.data.readers.files.masks import find_masks
from finetune.data.readers.files.tree import (
    IMAGE_SUFFIXES,
    Tree,
    get_parent,
    get_stem,
    group_by_directory,
)
from finetune.data.readers.formats.sheets import decode_text
from finetune.data.targets import OBJECT
from finetune.errors import FinetuneError, format_list

IGNORED_NAME = "__ignore__"  # LabelMe's label for a region that is neither learned nor scored
_BACKGROUND_DIRECTORY = re.compile(r"\b(backgrounds?|negatives?|empty)\b")
_MAX_BACKGROUND_FRACTION = 2 / 3  # of the images, which may have no annotation file or row


class Region(NamedTuple):
    name: str
    corners: Sequence[float]  # x_min, y_min, x_max, y_max
    kind: int = OBJECT
    outline: Any = None  # as in COCO: polygons [[x, y, ...], ...], or a run-length encoding


class AnnotatedImage(NamedTuple):
    sample: Sample
    regions: list[Region]
    stated_size: Sequence[float] = ()  # the width and the height that the annotation gives
    is_normalized: bool = False  # whether its coordinates are fractions of the image, or pixels


@dataclass(frozen=True)
class Annotations:
    """`index` has everything but the samples, which are in `images`."""

    index: Index
    images: list[AnnotatedImage]


@dataclass(frozen=True)
class RegionSource:
    tree: Tree
    config: DataConfig
    scratch: Path
    selected_path: str | None = None  # the annotation file that data.path names
    reads_masks: bool = False

    @cached_property
    def mask_paths(self) -> set[str]:
        return find_masks(self.tree)

    @cached_property
    def image_paths(self) -> list[str]:
        return [path for path in self.tree.image_paths if path not in self.mask_paths]

    def list_files(self, *suffixes: str) -> list[str]:
        """Return the annotation files with `suffixes`, or only the one that data.path names."""
        paths = [self.selected_path] if self.selected_path else self.tree.other_paths
        return [path for path in paths if path.lower().endswith(suffixes)]

    def read_text(self, path: str) -> str:
        with open_source(self.tree.files[path]) as file:
            return decode_text(data) if (data := file.read()) else ""

    def create_sample(self, path: str, split: str | None = None) -> Sample:
        return self.tree.create_sample(path, None, split or self.get_split(path))

    def get_split(self, path: str) -> str | None:
        """Return the split of an image by a list such as ImageSets, or else by its directory."""
        stem = get_stem(path).casefold()
        listed = (
            self._listed_splits.get(stem) if len(self._images_by_stem.get(stem, ())) == 1 else None
        )
        return naming.resolve_split(listed or self._directory_splits.get(get_parent(path)))

    @cached_property
    def _directory_splits(self) -> dict[str, str | None]:
        """A name such as `cells_test` is a split only beside another such as `cells_train`."""
        directories = {*map(get_parent, self.image_paths)}
        by_name = {directory: _find_split(directory) for directory in directories}
        by_word = {directory: naming.parse_path_split(directory) for directory in directories}
        has_word_splits = {*by_word.values()} - {None} > {"train"}
        return by_word if has_word_splits and not any(by_name.values()) else by_name

    @cached_property
    def _listed_splits(self) -> dict[str, str]:
        """Pascal VOC has lists for its boxes in Main, and for its masks in Segmentation."""
        paths = [
            path
            for path in self.tree.other_paths
            if path.lower().endswith(".txt") and naming.is_split_name(get_stem(path))
        ]
        directory = "/Segmentation/" if self.reads_masks else "/Main/"
        paths = [path for path in paths if directory in path] or paths
        splits: dict[str, str] = {}
        # trainval.txt repeats val.txt, so the lists of training images come first.
        for path in sorted(paths, key=lambda path: naming.parse_split(get_stem(path)) != "train"):
            for row in filter(
                None, map(str.strip, self.read_text(path).replace("\\", "/").splitlines())
            ):
                stems = (_find_stem(text).casefold() for text in (row, row.split()[0]))
                if stem := next(filter(self._images_by_stem.__contains__, stems), None):
                    splits[stem] = str(naming.parse_split(get_stem(path)))
        return splits

    @cached_property
    def _images_by_stem(self) -> dict[str, list[str]]:
        return {
            **group_by_key(self.image_paths, (get_stem(p).casefold() for p in self.image_paths))
        }

    @cached_property
    def _candidates(self) -> dict[str, tuple[frozenset[str], dict[str, list[str]]]]:
        """The directories and images of each stem, and of `21` for `21_training`."""
        prefixes = (
            re.sub(r"[ ._-][^ ._-]*$", "", get_stem(p).casefold()) for p in self.image_paths
        )
        by_prefix = {
            f"{key}*": paths for key, paths in group_by_key(self.image_paths, prefixes).items()
        }
        groups = {
            key: group_by_directory(paths)
            for key, paths in (by_prefix | self._images_by_stem).items()
        }
        return {key: (frozenset(group), group) for key, group in groups.items()}

    def find_image(self, path: str, stems: Iterable[str] = ()) -> str | None:
        """Return the image that the file `path` annotates: the nearest with one of `stems`.

        A stem that ends in "*" lacks the last word of the image's.
        """
        for stem in (*stems, _find_stem(get_stem(path))):
            directories, by_directory = self._candidates.get(stem.casefold(), (frozenset(), {}))
            nearest = _find_nearest_directories(get_parent(path), directories)
            images = [image for directory in nearest for image in by_directory[directory]]
            if len(images) == 1:
                return images[0]
            if images and not stem.endswith("*"):
                raise FinetuneError(
                    f"{self.tree.get_name(path)} could belong to any of {format_list(images, 3)}.\n"
                    "Rename the others, or exclude them with data.exclude=PATTERN."
                )
        return None

    def create_missing_images_error(
        self, paths: Iterable[str], names: Iterable[str]
    ) -> FinetuneError:
        """Return the error for annotation files `paths`, none of whose images `names` exists."""
        return FinetuneError(
            f"none of the images in {format_list(paths, 3)} was found in {self.tree.root}: "
            f"{format_list(names, 2)}.\nSet data.path to the directory that holds both."
        )

    def list_unannotated(self, annotated: Iterable[Sample]) -> tuple[list[str], list[str]]:
        """Return the other images: first those whose directory and split have annotated ones."""

        def get_subset(path: str) -> tuple[str, str | None]:
            return get_parent(path), self.get_split(path)

        paths = {self.tree.get_path(sample.name) for sample in annotated}
        subsets, others = {*map(get_subset, paths)}, [p for p in self.image_paths if p not in paths]
        by_subset = group_by_key(others, (get_subset(path) in subsets for path in others))
        return by_subset[True], by_subset[False]

    def add_backgrounds(
        self, description: str, images: list[AnnotatedImage], splits: dict[str, str] | None = None
    ) -> Annotations:
        """Add the images without an annotation, in a format that has none for a background."""
        backgrounds, others = self.list_unannotated(image.sample for image in images)
        if len(backgrounds) > _MAX_BACKGROUND_FRACTION * (len(backgrounds) + len(images)):
            raise FinetuneError(
                f"{len(backgrounds):,} images, such as {format_list(backgrounds, 2)}, are not in "
                f"the {description}. They could have no objects, or not be annotated yet.\n"
                "Give each background image an empty annotation, and move the others away."
            )
        backgrounds += [p for p in others if _BACKGROUND_DIRECTORY.search(get_parent(p).lower())]
        samples = (self.create_sample(path, (splits or {}).get(path)) for path in backgrounds)
        images = [*images, *(AnnotatedImage(sample, []) for sample in samples)]
        if backgrounds:
            description += f"; {len(backgrounds):,} images without any are background"
        return Annotations(self.create_index(description, [i.sample for i in images]), images)

    def create_index(self, description: str, samples: Sequence[Sample]) -> Index:
        """Return an index of `samples` whose layout also names the images that are left out."""
        layout = f"{naming.format_splits(dict.fromkeys(s.split for s in samples))}; {description}"
        if others := [*chain(*self.list_unannotated(samples))]:
            parents = format_list(dict.fromkeys(get_parent(path) or path for path in others), 3)
            layout += f"; left out {len(others):,} images that have no annotation ({parents})"
        ignored = [*map(self.tree.get_name, others)]
        return Index(self.tree.root, [*samples], layout=layout, ignored=ignored)


def read_frames(
    index: Index, samples: Sequence[Sample], config: DataConfig
) -> tuple[Index, list[Frame | None]]:
    """Return each sample's frame, or None for one that `index` then lists as skipped."""
    decoder, skipped = Decoder(Geometry(1)).apply_settings(config), dict(index.skipped)

    def read_frame(sample: Sample) -> Frame | None:
        try:
            return decoder.read_frame(sample.source)
        except AmbiguousImageError as error:
            raise FinetuneError(f"{sample.name}: {error}") from error
        except UnreadableImageError as error:
            skipped[sample.name] = str(error)
            return None

    frames = [*chain.from_iterable(map_in_parallel(read_frame, samples))]
    return replace(index, skipped=skipped), frames


@lru_cache(1 << 16)
def _find_split(directory: str) -> str | None:
    names = (name.lower().removesuffix("annot") for name in reversed(directory.split("/")))
    return next(map(naming.parse_split, filter(naming.is_split_name, names)), None)


@lru_cache(1 << 12)
def _find_nearest_directories(directory: str, candidates: frozenset[str]) -> list[str]:
    """Return those that share the most names with `directory`, and are not of another split."""

    def list_names(path: str) -> set[str | None]:
        return {*path.casefold().split("/"), _find_split(path)}

    names, split = list_names(directory), _find_split(directory)
    allowed = (other for other in candidates if not split or _find_split(other) in (split, None))
    distances = {other: len(names ^ list_names(other)) for other in allowed}
    least = min(distances.values(), default=0)
    return sorted(other for other, distance in distances.items() if distance == least)


def _find_stem(text: str) -> str:
    """Return the stem of an image's path or name. Other text may have dots of its own."""
    if text.lower().endswith(IMAGE_SUFFIXES):
        return get_stem(text)
    return text.rpartition("/")[2]
