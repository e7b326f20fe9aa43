"""From annotations in any format to each sample's `Boxes`, in fractions of its upright image."""

from dataclasses import replace
from typing import Any

import numpy as np

from finetune.config.schema import DataConfig
from finetune.data.images.decode import Frame
from finetune.data.index import BOXES, Index
from finetune.data.readers.regions.source import AnnotatedImage, Annotations, read_frames
from finetune.data.targets import Boxes
from finetune.errors import FinetuneError, format_list

_MIN_SIDE = 0.5  # pixels, inside the image
_MAX_INVALID_FRACTION = 0.2


def build_box_index(annotations: Annotations, config: DataConfig) -> Index:
    """Clip each box to its image. One that is then empty is left out, named and counted."""
    images = annotations.images
    index, frames = read_frames(annotations.index, [image.sample for image in images], config)
    samples, invalid = [], []
    for image, frame in zip(images, frames, strict=True):
        if frame is None:
            continue
        corners = _normalize_corners(image, frame).clip(0, 1)
        is_valid = ((corners[:, 2:] - corners[:, :2]) * frame.size >= _MIN_SIDE).all(1)
        invalid += [f"{image.sample.name} (box {n + 1})" for n in np.flatnonzero(~is_valid)]
        # The order is that of the content, so that every format gives the same target.
        rows: list[Any] = sorted(
            {
                (r.name, *box, r.kind)
                for r, box, ok in zip(
                    image.regions, corners.round(6).tolist(), is_valid, strict=True
                )
                if ok
            }
        )
        boxes = Boxes(
            tuple(row[0] for row in rows),
            np.array([row[1:5] for row in rows], float).reshape(-1, 4),
            np.array([row[5] for row in rows], int),
        )
        samples.append(replace(image.sample, label=str(boxes), target=boxes))
    notes = [*index.notes]
    if invalid:
        total = sum(len(image.regions) for image in images)
        message = (
            f"{len(invalid):,} of {total:,} boxes are empty or outside their image: "
            f"{format_list(invalid, 3)}."
        )
        if len(invalid) > max(5, _MAX_INVALID_FRACTION * total):
            raise FinetuneError(
                f"{message}\nCheck that the images have the size at which they were annotated, "
                "and that the coordinates have the order and the units of their format."
            )
        notes.append(f"{message} They are left out.")
    return replace(index, samples=samples, notes=notes, annotation=BOXES)


def _normalize_corners(image: AnnotatedImage, frame: Frame) -> np.ndarray:
    """Coordinates refer to the upright image, unless the stated size is that of the stored one."""
    points = np.array([region.corners for region in image.regions], float).reshape(-1, 2, 2)
    if frame.is_stored_size(image.stated_size):
        points = (points / image.stated_size)[..., ::-1]
        is_mirrored = frame.orientation in (6, 7), frame.orientation in (7, 8)
        points = np.where(is_mirrored, 1 - points, points)
    elif not image.is_normalized:
        points = points / frame.size
    # A box that was dragged up or to the left has its corners in the opposite order.
    return (
        np.nan_to_num(np.sort(points, 1), nan=0).reshape(-1, 4)
        * np.isfinite(points).all((1, 2))[:, None]
    )
