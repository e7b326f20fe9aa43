"""Predictions for the frames of video files, sampled at a fixed rate."""

import math
from collections.abc import Iterator
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from finetune._internal.tensorflow_setup import silence_native_stderr
from finetune.artifacts.metadata import ModelMetadata
from finetune.data.images.decode import ModelInput
from finetune.data.images.errors import UnreadableImageError, convert_decoding_errors
from finetune.data.index import Sample, Span, open_source
from finetune.errors import FinetuneError
from finetune.inference.prediction import check_top_k, create_prediction, predict_batch
from finetune.inference.predictor import Predictor

DEFAULT_FPS = 1.0
_TIME_TOLERANCE = 1e-3  # seconds; containers round their timestamps to milliseconds
# A container's duration includes its audio, and may be an estimate.
_MIN_DECODED_FRACTION, _MAX_MISSING_SECONDS = 0.9, 1.0


class FramePrediction(NamedTuple):
    """`frame` counts from 0. It is None for an image, and for the error of a damaged video."""

    frame: int | None
    seconds: float | None
    prediction: Any


def stream_video_predictions(
    video: Sample, fps: float, metadata: ModelMetadata, predictor: Predictor, top_k: int
) -> Iterator[FramePrediction]:
    """Yield the frames that can be read, and then an error if the video is damaged."""
    check_top_k(metadata.task, top_k)
    if not 0 < fps < math.inf:
        raise FinetuneError(f"fps must be above 0, not {fps}.")
    errors: list[str] = []

    def decode_frames() -> Iterator[tuple[int, float, ModelInput]]:
        assert isinstance(video.source, str | Span)
        try:
            for index, seconds, pixels in _read_frames(video.source, fps):
                yield index, seconds, metadata.decoder.decode_input(pixels)
        except UnreadableImageError as error:
            errors.append(str(error))

    for frames in batched(decode_frames(), metadata.decoder.geometry.batch_size, strict=False):
        outputs = predict_batch(predictor, np.stack([image.pixels for _, _, image in frames]))
        for (index, seconds, image), output in zip(frames, outputs, strict=True):
            prediction = create_prediction(metadata.task, video.name, output, top_k, image.size)
            yield FramePrediction(index, round(seconds, 3), prediction)
    for error in errors:
        yield FramePrediction(
            None, None, create_prediction(metadata.task, video.name, error, top_k)
        )


def _read_frames(source: str | Span, fps: float) -> Iterator[tuple[int, float, np.ndarray]]:
    """Yield (index, seconds, upright RGB pixels) of the first frame in each 1 / fps seconds.

    Timestamps select the frames, because phones and screen recorders vary their frame rate.
    """
    from finetune._internal.opencv import cv2

    # Given a file object and no path, FFmpeg cannot take a file name for a URL or a pattern.
    with convert_decoding_errors(), open_source(source) as file:
        with silence_native_stderr():
            capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [])
        try:
            capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
            rate = capture.get(cv2.CAP_PROP_FPS)
            duration = capture.get(cv2.CAP_PROP_FRAME_COUNT) / rate if rate > 0 else 0
            frame_count, seconds, last_interval = 0, 0.0, -1
            while capture.grab():
                seconds = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                if (interval := math.floor((seconds + _TIME_TOLERANCE) * fps)) != last_interval:
                    pixels = cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB)
                    yield frame_count, seconds, pixels
                frame_count, last_interval = frame_count + 1, interval
        finally:
            capture.release()
    if not frame_count:
        raise UnreadableImageError("damaged, or not a video in a supported format")
    if seconds + 1 / max(rate, 1e-3) < _MIN_DECODED_FRACTION * duration - _MAX_MISSING_SECONDS:
        raise UnreadableImageError(
            f"damaged: it ends after {seconds:.1f} of {duration:.1f} seconds"
        )
