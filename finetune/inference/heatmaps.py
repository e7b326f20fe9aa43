"""Writing a directory of images, each overlaid with its saliency map."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from finetune._internal.console import log_warning
from finetune._internal.drawing import blend_heatmap, resize_map
from finetune._internal.files import open_text, write_csv, write_output
from finetune._internal.parallel import map_in_parallel
from finetune._internal.tensorflow_setup import load_tensorflow
from finetune.artifacts.saved_run import SavedRun
from finetune.config.compose import to_absolute_path
from finetune.data.images.decode import Decoder
from finetune.data.images.errors import UnreadableImageError
from finetune.data.images.geometry import Geometry
from finetune.data.index import Sample
from finetune.errors import FinetuneError
from finetune.inference.maps import reserve_file
from finetune.inference.prediction import run_model

INDEX_FILE = "heatmaps.csv"
_MIN_SIZE, _MAX_SIZE = 320, 1024  # of an output image's longer edge
_CROPPED_BRIGHTNESS = 0.6  # of the area that the model does not see


def write_heatmaps(
    run: SavedRun,
    decoder: Decoder,
    samples: Iterable[Sample],
    root: Path,
    path: Path,
    label: str | None,
) -> tuple[int, int]:
    """Explain `label`, or else each prediction. The directory `path` mirrors that of `root`.

    Return the counts of written and of unreadable images.
    """
    explainer = run.task.explainer
    index = None if label is None else explainer.get_output_index(label)
    load_tensorflow()
    network = run.network
    from finetune.inference.saliency import Saliency

    saliency = Saliency(
        network, lambda logits: explainer.compute_logit_weights(logits, index), explainer.is_signed
    )
    task_columns = explainer.describe_output(np.zeros(len(run.classes)), index)
    columns = ["path", "heatmap", *task_columns, "x", "y", "error"]
    # If the output directory is inside the input, skip the images of an earlier output.
    samples = (s for s in samples if not to_absolute_path(s.name).is_relative_to(path))

    def draw_heatmap(job: tuple[Sample, Any, Path | None]) -> dict[str, object]:
        sample, output, file = job
        if file is None:
            return {"path": sample.name, "error": output}
        try:
            image = decoder.create_preview(sample.source, _MAX_SIZE)
        except UnreadableImageError as error:
            file.unlink()
            return {"path": sample.name, "error": str(error)}
        if max(image.size) < _MIN_SIZE:
            image = ImageOps.contain(image, (_MIN_SIZE, _MIN_SIZE))
        logits, heatmap = output
        image, (x, y) = overlay_heatmap(image, heatmap, decoder.geometry)
        image.save(file, "JPEG", quality=92)
        name = file.relative_to(directory).as_posix()
        cells = explainer.describe_output(run.task.apply_activation(logits[None])[0], index)
        return {"path": sample.name, "heatmap": name, **cells, "x": x, "y": y}

    counts = Counter[bool]()
    with write_output(path) as directory:
        directory.mkdir()
        (directory / INDEX_FILE).touch()  # so that no subdirectory takes its name
        jobs = (
            (
                s,
                output,
                None if isinstance(output, str) else reserve_file(directory, s, root, n, ".jpg"),
            )
            for n, (s, output, *_) in enumerate(run_model(samples, decoder, saliency, "Explaining"))
        )
        with open_text(directory / INDEX_FILE) as index_file:
            write_csv(index_file, [columns])
            for rows in map_in_parallel(draw_heatmap, jobs, 4):
                write_csv(index_file, ([row.get(name) for name in columns] for row in rows))
                for row in rows:
                    counts["error" not in row] += 1
                    if "error" in row:
                        log_warning(f"skipped {row['path']}: {row['error']}")
        if not counts[True]:
            raise FinetuneError("none of the images can be read.")
    return counts[True], counts[False]


def overlay_heatmap(
    image: Image.Image, heatmap: np.ndarray, geometry: Geometry
) -> tuple[Image.Image, tuple[float, float]]:
    """Return the overlay, and the heatmap's peak (x, y) as fractions of the image's size."""
    left, top, right, bottom = map(round, geometry.get_input_region(*image.size))
    size, canvas = (max(1, right - left), max(1, bottom - top)), Image.new("F", image.size, -1)
    canvas.paste(Image.fromarray(resize_map(heatmap, size)), (left, top))
    values = np.asarray(canvas)
    dimmed = image.point(lambda value: round(value * _CROPPED_BRIGHTNESS))
    image = Image.composite(dimmed, image, Image.fromarray(values < 0))
    y, x = np.unravel_index(values.argmax(), values.shape)
    peak = round(float(x + 0.5) / image.width, 3), round(float(y + 0.5) / image.height, 3)
    return blend_heatmap(image, values / max(values.max(), 1e-30)), peak
