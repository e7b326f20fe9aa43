"""The predict command: images and videos to a table, and a summary of it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from finetune._internal.console import log
from finetune._internal.files import check_output, open_text, write_output
from finetune.api import Run
from finetune.cache.shards import Cache, open_cache_or_temporary
from finetune.config.schema import Config
from finetune.data.index import Sample
from finetune.data.readers.sources import NoImagesError, find_images, find_videos, is_video
from finetune.errors import FinetuneError, create_unknown_value_error
from finetune.inference.exported import load_export
from finetune.inference.maps import find_source_root, write_maps
from finetune.inference.monitoring import PredictionMonitor
from finetune.inference.prediction import stream_predictions, write_predictions
from finetune.inference.video import DEFAULT_FPS, stream_video_predictions

_FORMATS = ("csv", "jsonl")
_VIDEO_COLUMNS = ("frame", "seconds")


def write_prediction_table(run: Run, config: Config) -> None:
    path, top_k = Path(config.output) if config.output else None, config.top_k
    format = config.format or ("jsonl" if path and path.suffix.lower() == ".jsonl" else "csv")
    if format not in _FORMATS:
        raise create_unknown_value_error("format", format, _FORMATS)
    if path:
        suffixes = [f".{name}" for name in ([format] if config.format else _FORMATS)]
        check_output(path, suffixes, [config.images])
    if maps_path := Path(config.maps) if config.maps else None:
        _check_maps(run, config, maps_path)
    metadata = run.metadata.set_min_confidence(config.min_confidence)
    metadata = replace(metadata, decoder=metadata.decoder.apply_settings(config.data))
    monitor, fps = PredictionMonitor(metadata.task, run.ood_head), config.fps or DEFAULT_FPS
    with open_cache_or_temporary(config.cache) as cache, ExitStack() as stack:
        images, videos = _find_inputs(config, cache, run.task.is_dense)
        if maps_path and videos:
            raise FinetuneError(
                "maps draws images, not videos. Leave it out, or extract the frames."
            )
        if maps_path:  # It may be inside the input, and hold the maps of an earlier command.
            images = (s for s in images if not Path(s.name).absolute().is_relative_to(maps_path))
        if config.export:
            predictor, _ = load_export(Path(config.export), run)
        elif videos:
            predictor = run.get_predictor(config.precision, config.cache)
        else:
            predictor, images = run.select_predictor(images, config.precision, cache)
        predictor, columns = monitor.wrap_predictor(predictor), _VIDEO_COLUMNS if videos else ()
        pairs = stream_predictions(images, metadata, predictor, top_k)
        predictions: Iterator[Any] = (prediction for _, prediction in pairs)
        if maps_path:
            directory, root = (
                stack.enter_context(write_output(maps_path)),
                find_source_root(config.images),
            )
            predictions = write_maps(pairs, metadata, root, directory, maps_path)
        rows: Iterator[tuple[Any, ...]] = chain(
            ((*[None] * len(columns), prediction) for prediction in predictions),
            *(stream_video_predictions(v, fps, metadata, predictor, top_k) for v in videos),
        )
        file = sys.stdout
        if path:
            file = stack.enter_context(open_text(stack.enter_context(write_output(path))))
        count, error_count = write_predictions(run.task, rows, file, format, top_k, columns)
    errors = f"; {error_count:,} files could not be read (see `error`)" if error_count else ""
    unit = "frames and images" if videos else "images"
    log.info(f"Predicted {count:,} {unit}{f' into {path}' if path else ''}{errors}")
    if not count:
        raise FinetuneError(f"none of the images in {config.images} can be read.")
    for line in monitor.format_summary():
        log.info(line)


def _check_maps(run: Run, config: Config, path: Path) -> None:
    if not run.task.is_dense:
        raise FinetuneError(
            f"maps has no effect with task={run.task.name}. Use the explain command."
        )
    if config.output and Path(config.output).is_relative_to(path):
        raise FinetuneError(f"output={config.output} is inside maps={path}. Put it beside that.")
    check_output(path, inputs=[config.images, run.path])


def _find_inputs(
    config: Config, cache: Cache, skip_masks: bool
) -> tuple[Iterator[Sample], list[Sample]]:
    """Return the images and the videos. A directory's videos are included only with `fps`."""
    source, videos = Path(str(config.images)), []
    if config.fps or (is_video(source.name) and not source.is_dir()):
        videos = find_videos(source, config.data, cache)
    if config.fps and not videos:
        raise FinetuneError(f"fps={config.fps:g} has no effect: {source} contains no video.")
    try:
        return find_images(source, config.data, cache, skip_masks), videos
    except NoImagesError:
        if not videos:
            raise
        return iter(()), videos
