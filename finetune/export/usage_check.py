"""Running an export's usage example on sample images, to check it against the decoder."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from finetune.data.images.decode import HEADER_SIZE, Decoder
from finetune.data.images.errors import CODEC_ERRORS, UnreadableImageError
from finetune.data.index import Sample, Span, open_source
from finetune.errors import FinetuneError
from finetune.export.usage import Usage

_SAMPLES_PER_TYPE = 3
_MAX_PIXEL_ERROR = 2.0  # mean absolute, out of 255
_MAX_OUTPUT_DRIFT = 0.02


class UsageSample(NamedTuple):
    name: str
    path: Path  # a copy, since the original may be in an archive or in memory
    header: bytes
    expected_pixels: np.ndarray


def write_samples(
    samples: Sequence[Sample], decoder: Decoder, directory: Path
) -> list[UsageSample]:
    """Copy a few readable images of each extension, bit depth and transparency to `directory`."""
    by_type: dict[object, list[UsageSample]] = {}
    # The example decodes a JPEG at full size, which the decoder's downscaling approximates.
    decoder = replace(decoder, draft=1e4, aligned=True)
    for index, sample in enumerate(samples):
        extension = sample.name.rpartition(".")[2].lower()
        extension = extension if extension.isalpha() and "." in sample.name else ""
        selected = by_type.setdefault(
            (extension, not sample.intensity_range, sample.hiding_backgrounds), []
        )
        if len(selected) < _SAMPLES_PER_TYPE:
            with suppress(UnreadableImageError):
                pixels, path = decoder.decode_centered(sample.source), directory / str(index)
                if isinstance(sample.source, str | Span):
                    with open_source(sample.source) as source, path.open("wb") as copy:
                        shutil.copyfileobj(source, copy)
                else:
                    Image.fromarray(decoder.decode_scaled(sample.source)).save(path, "png")
                    pixels = decoder.decode_centered(str(path))
                with path.open("rb") as file:
                    selected.append(UsageSample(sample.name, path, file.read(HEADER_SIZE), pixels))
    return [sample for selected in by_type.values() for sample in selected]


def check_usage(
    usage: Usage,
    samples: Sequence[UsageSample],
    decoder: Decoder,
    model_path: Path,
    measure_drift: Callable[[dict[str, Any]], float],
) -> None:
    """Run the preprocessing on every sample, and the inference, which loads the model, once.

    `measure_drift` compares the outputs in the example's variables with the expected outputs.
    """
    errors, last_variables = [], {}
    for sample in samples:
        variables: dict[str, Any] = {"PATH": str(model_path), "PHOTO": str(sample.path)}
        try:
            exec(usage.preprocessing, variables)
        except (*CODEC_ERRORS, Image.DecompressionBombError) as error:
            # Pillow alone rejects some damaged files that the decoder repairs.
            errors.append(f"cannot read {sample.name} ({error})")
            continue
        pixels = np.asarray(variables["image"])
        if not usage.is_resized:
            pixels = decoder.geometry.crop_center(decoder.geometry.resize_image(variables["image"]))
        pixel_error = np.abs(pixels.astype(int) - sample.expected_pixels).mean()
        if pixel_error > _MAX_PIXEL_ERROR:
            raise _build_error(f"decodes {sample.name} with a mean error of {pixel_error:.0f}/255")
        last_variables = variables
    if len(errors) >= len(samples) / 2:
        raise _build_error(errors[0])
    exec(usage.inference, last_variables)
    if not (drift := measure_drift(last_variables)) <= _MAX_OUTPUT_DRIFT:
        raise _build_error(f"gives outputs that differ by {drift:.1%}")


def _build_error(reason: str) -> FinetuneError:
    return FinetuneError(
        f"the export's usage example disagrees with predict: it {reason}.\n"
        "Nothing was written. To check it on the kind of images that you will serve, "
        "set images=PATH."
    )
