"""Streaming images through a model, and its predictions into a table."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple, TextIO

import numpy as np
from PIL import Image

from finetune._internal.console import create_progress_bar
from finetune._internal.files import write_csv
from finetune._internal.parallel import map_in_parallel
from finetune.artifacts.metadata import ModelMetadata
from finetune.data.images.decode import Decoder
from finetune.data.images.errors import UnreadableImageError
from finetune.data.index import Sample
from finetune.errors import FinetuneError
from finetune.inference.predictor import Predictor
from finetune.tasks import Task
from finetune.tasks.base import Prediction

BatchFunction = Callable[[np.ndarray], np.ndarray]
type FlaggedOutput = tuple[np.ndarray, bool | None]  # an image's outputs, and its OOD flag
MAX_SMALL_INPUT = 400  # ONNX Runtime predicts this many images before TensorFlow would have
_FLAG_TEXT = {True: "true", False: "false", None: ""}


class SampleOutput(NamedTuple):
    sample: Sample
    output: np.ndarray | str  # a string is the reason that the image cannot be read
    thumbnail: np.ndarray | None = None
    size: tuple[int, int] = (0, 0)  # the width and the height of the upright image


def is_small_input(samples: Iterator[Sample]) -> tuple[bool, Iterator[Sample]]:
    """Also return an iterator of all `samples`. At most 65 in-memory images are buffered."""
    buffer, in_memory_count = [], 0
    for sample in samples:
        buffer.append(sample)
        in_memory_count += isinstance(sample.source, np.ndarray | Image.Image)
        if len(buffer) > MAX_SMALL_INPUT or in_memory_count > 64:
            return False, chain(buffer, samples)
    return True, iter(buffer)


def run_model(
    samples: Iterable[Sample],
    decoder: Decoder,
    model: Callable[[np.ndarray], Iterable[Any]],
    title: str,
    thumbnails: bool = False,
) -> Iterator[SampleOutput]:
    """Decode in parallel and yield each sample's output in order. `title` labels the progress."""

    def decode_sample(sample: Sample) -> SampleOutput:
        try:
            pixels, size, thumbnail = decoder.decode_input(sample.source, thumbnails)
            return SampleOutput(sample, pixels, thumbnail, size)
        except UnreadableImageError as error:
            return SampleOutput(sample, str(error))

    with create_progress_bar(title, len(samples) if isinstance(samples, list) else None) as bar:
        for batch in map_in_parallel(decode_sample, samples, decoder.geometry.batch_size):
            images = [item.output for item in batch if not isinstance(item.output, str)]
            outputs = iter(model(np.stack(images)) if images else ())
            for item in batch:
                yield item if isinstance(item.output, str) else item._replace(output=next(outputs))
            bar.update(len(batch))


def check_top_k(task: Task, top_k: int) -> None:
    if top_k < 1:
        raise FinetuneError(f"top_k must be 1 or more, not {top_k}.")
    task.get_columns(top_k)  # rejects a top_k that the task does not support


def predict_batch(predictor: Predictor, pixels: np.ndarray) -> list[FlaggedOutput]:
    result = predictor.predict_with_flags(pixels)
    flags = repeat(None) if result.ood_flags is None else result.ood_flags.tolist()
    return list(zip(result.outputs, flags, strict=False))


def create_prediction(
    task: Task, name: str, result: Any, top_k: int, size: tuple[int, int] = (0, 0)
) -> Prediction:
    """`result` is a `FlaggedOutput`, or the reason that the image cannot be read."""
    if isinstance(result, str):
        return task.create_prediction(name, result, top_k)
    output, flag = result
    return task.predict_image(name, output, size, top_k)._replace(unfamiliar=flag)


def stream_predictions(
    samples: Iterable[Sample], metadata: ModelMetadata, predictor: Predictor, top_k: int
) -> Iterator[tuple[Sample, Prediction]]:
    check_top_k(metadata.task, top_k)
    model = partial(predict_batch, predictor)
    for sample, result, _, size in run_model(samples, metadata.decoder, model, "Predicting"):
        yield sample, create_prediction(metadata.task, sample.name, result, top_k, size)


def build_header(task: Task, top_k: int) -> list[str]:
    return ["path", *task.get_columns(top_k), "error", "unfamiliar"]


def build_rows(task: Task, prediction: Prediction, column_count: int) -> list[list[Any]]:
    rows = [[None] * (column_count - 3)] if prediction.error else task.format_rows(prediction)
    return [[prediction.path, *cells, prediction.error, prediction.unfamiliar] for cells in rows]


def write_predictions(
    task: Task,
    rows: Iterable[tuple[Any, ...]],
    file: TextIO,
    format: str,
    top_k: int,
    extra_columns: Sequence[str] = (),
) -> tuple[int, int]:
    """Write "csv" or "jsonl", and return the counts of predicted and of unreadable images.

    Each row has a value for each of `extra_columns`, which come last, and then a prediction.
    """
    counts, header = Counter[bool](), build_header(task, top_k)
    if format == "csv":
        write_csv(file, [[*header, *extra_columns]])
    for *extras, prediction in rows:
        counts[prediction.error is None] += 1
        if format == "csv":
            table = build_rows(task, prediction, len(header))
            write_csv(file, ([*cells, _FLAG_TEXT[ood_flag], *extras] for *cells, ood_flag in table))
        else:
            fields = task.to_record(prediction) | dict(zip(extra_columns, extras, strict=True))
            file.write(json.dumps(fields) + "\n")
    return counts[True], counts[False]
