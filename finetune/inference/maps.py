"""`maps=`: an image of each prediction of a dense task."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain, count
from pathlib import Path

from finetune._internal.parallel import map_in_parallel
from finetune.artifacts.metadata import ModelMetadata
from finetune.config.compose import to_absolute_path
from finetune.data.index import Sample
from finetune.tasks.base import Prediction
from finetune.tasks.dense import DenseTask

_MAX_SIZE = 2048  # of an overlay's longer edge; a mask has the size of its image


def write_maps(
    pairs: Iterable[tuple[Sample, Prediction]],
    metadata: ModelMetadata,
    root: Path,
    directory: Path,
    path: Path,
) -> Iterator[Prediction]:
    """Write each map in `directory`, which mirrors `root` and will be renamed to `path`."""
    task = metadata.task
    assert isinstance(task, DenseTask)
    directory.mkdir()

    def write_map(job: tuple[Sample, Prediction, Path | None]) -> Prediction:
        sample, prediction, file = job
        if file is None:
            return prediction
        image = task.draw_map(
            prediction, lambda: metadata.decoder.create_preview(sample.source, _MAX_SIZE)
        )
        image.save(file, "png", compress_level=3)
        return task.attach_map(prediction, str(path / file.relative_to(directory)))

    jobs = (
        (
            sample,
            prediction,
            None if prediction.error else reserve_file(directory, sample, root, n, ".png"),
        )
        for n, (sample, prediction) in enumerate(pairs)
    )
    return chain.from_iterable(map_in_parallel(write_map, jobs, 2))


def find_source_root(images: object) -> Path:
    """Return the directory that an output directory mirrors."""
    path = to_absolute_path(images if isinstance(images, str | os.PathLike) else ".")
    return next(directory for directory in (path, *path.parents) if directory.is_dir())


def reserve_file(directory: Path, sample: Sample, root: Path, index: int, suffix: str) -> Path:
    """Create an empty file with a unique name. Only the file system knows which names collide."""
    source = to_absolute_path(sample.name)
    parent = (
        directory / source.parent.relative_to(root)
        if source.parent.is_relative_to(root)
        else directory
    )
    if any(path.is_file() for path in (parent, *parent.parents)):
        parent = directory
    parent.mkdir(parents=True, exist_ok=True)
    stem = source.stem[:60] if len(os.fsencode(source.stem)) > 230 else source.stem
    file, numbers = parent / f"{stem}{suffix}", count(index + 1)
    while file.exists():
        file = parent / f"{stem}_{next(numbers)}{suffix}"
    file.touch()
    return file
