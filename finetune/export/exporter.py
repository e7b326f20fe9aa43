"""Exporting a run, and verifying on its images that the export agrees with it."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from finetune._internal.files import check_output, write_output
from finetune._internal.tensorflow_setup import MIN_BATCH_SIZE, silence_native_stderr
from finetune.artifacts.saved_run import SavedRun
from finetune.cache.shards import Cache, open_cache_or_temporary
from finetune.config.schema import CacheConfig, DataConfig
from finetune.data.image_cache import identify_images
from finetune.data.index import Sample
from finetune.data.readers.sources import Images, find_images, read_source
from finetune.errors import FinetuneError, create_unknown_value_error, import_extra
from finetune.export import converters
from finetune.export.usage import build_usage
from finetune.export.usage_check import check_usage, write_samples
from finetune.inference.exported import load_export
from finetune.inference.mixed_precision import create_tensorflow_predictor
from finetune.inference.prediction import run_model
from finetune.inference.predictor import OOD_OUTPUT, ModelOutputs
from finetune.tasks import Task
from finetune.tasks.dense import DenseTask

CALIBRATION_IMAGE_COUNT, CHECK_IMAGE_COUNT = 96, 256
# The allowed mean drift of the outputs, and the fraction of predictions that may clearly change.
_TOLERANCES = {"float32": (1e-3, 0.0), "float16": (1e-2, 0.01), "int8": (0.06, 0.01)}
_CLEAR_DRIFT = 0.25  # a prediction that changes with more drift than this was not borderline
_MAX_CHANGED_FLAGS = 0.05  # a fraction of the images, since many are near the OOD threshold


class _Format(NamedTuple):
    suffixes: list[str]
    precisions: list[str]
    required_module: str
    write: Callable[[converters.ExportJob, Path], None]


_FORMATS = {
    "savedmodel": _Format([], ["float32"], "tensorflow", converters.write_savedmodel),
    "litert": _Format(
        [".tflite"], ["float32", "float16", "int8"], "ai_edge_litert", converters.write_litert
    ),
    "onnx": _Format([".onnx"], ["float32", "int8"], "onnx", converters.write_onnx),
}


def export_run(
    run: SavedRun,
    format: str,
    output: Path,
    precision: str,
    images: Images | None,
    cache: CacheConfig,
    unfamiliar: bool,
) -> dict[str, Any]:
    """Write the export only if it passes both checks, and return its agreement and its usage."""
    if (spec := _FORMATS.get(format)) is None:
        raise create_unknown_value_error("format", format, _FORMATS)
    if precision not in spec.precisions:
        raise create_unknown_value_error(f"precision for {format}", precision, spec.precisions)
    if unfamiliar and run.task.is_dense:
        raise FinetuneError(f"task={run.task.name} has no unfamiliar output. Leave it out.")
    if unfamiliar and not run.ood_head:
        raise FinetuneError(
            f"{run.path} was trained before finetune could flag out-of-distribution images.\n"
            "Train it again, or leave out unfamiliar=true."
        )
    check_output(output, spec.suffixes, [images, run.path])
    import_extra(spec.required_module, format)
    decoder = run.metadata.decoder
    with TemporaryDirectory() as sample_directory:
        with open_cache_or_temporary(cache) as open_cache:
            samples, calibration, check = _load_samples(run, images, open_cache, precision)
            usage_samples = write_samples(samples, decoder, Path(sample_directory))
        network = run.network if unfamiliar else replace(run.network, ood_head=None)
        names = [run.task.output_name, *[OOD_OUTPUT] * unfamiliar]
        usage = build_usage(format, decoder, names, [sample.header for sample in usage_samples])
        if isinstance(run.task, DenseTask):
            usage = usage.add_postprocessing(run.task.describe_postprocessing())
        metadata = run.metadata.to_json()
        metadata |= {"run": run.identity, "outputs": names, "usage": str(usage)}
        job = converters.ExportJob(run.model, network, metadata, precision, calibration)

        def measure_drift(variables: dict[str, Any]) -> float:
            batch = np.stack([variables["image"]] * MIN_BATCH_SIZE)
            rows = exported(batch) if usage.is_resized else run.model(batch.astype("float32"))
            return float(run.task.compute_drift(np.asarray(rows)[:1], variables[names[0]][None])[0])

        with write_output(output) as temporary_path:
            with _silence_output():
                spec.write(job, temporary_path)
            exported = load_export(temporary_path)[0]
            expected = create_tensorflow_predictor(network, None).predict_with_flags(check)
            actual = exported.predict_with_flags(check)
            result = _check_agreement(run.task, expected, actual, format, precision)
            with _silence_output():
                check_usage(usage, usage_samples, decoder, temporary_path, measure_drift)
            return result | {"usage": str(usage)}


@contextmanager
def _silence_output() -> Iterator[None]:
    """Converters print and warn, and would add a handler to a root logger that has none."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        ignore_warnings = warnings.catch_warnings(action="ignore")
        with silence_native_stderr(), redirect_stdout(io.StringIO()), ignore_warnings:
            yield
    finally:
        logging.root.removeHandler(handler)


def _check_agreement(
    task: Task, expected: ModelOutputs, actual: ModelOutputs, format: str, precision: str
) -> dict[str, Any]:
    is_same = task.compare_predictions(expected.outputs, actual.outputs)
    drift = task.compute_drift(expected.outputs, actual.outputs)
    changed_flags = np.count_nonzero(expected.ood_flags != actual.ood_flags)
    mean_drift, (max_drift, max_changed) = float(drift.mean()), _TOLERANCES[precision]
    if (
        not mean_drift <= max_drift
        or (~is_same & (drift > _CLEAR_DRIFT)).mean() > max_changed
        or changed_flags > max(1, _MAX_CHANGED_FLAGS * len(is_same))
    ):
        raise FinetuneError(
            f"the {precision} {format} model disagrees with the run: {(~is_same).sum()} of "
            f"{len(is_same)} predictions and {changed_flags} out-of-distribution flags differ, "
            f"and its outputs drift by {mean_drift:.1%} on average.\n"
            "Nothing was written." + (" Try precision=float32." if precision != "float32" else "")
        )
    return {
        "photos": len(is_same),
        "agreement": float(is_same.mean()),
        "probability_shift": mean_drift,
    }


def _load_samples(
    run: SavedRun, images: Images | None, cache: Cache, precision: str
) -> tuple[list[Sample], np.ndarray, np.ndarray]:
    """Return all samples, training pixels for int8 calibration, and validation pixels to check."""

    def decode_samples(samples: list[Sample]) -> np.ndarray:
        # A dense model's images are large, and each has thousands of outputs to compare.
        samples = samples[: run.metadata.decoder.geometry.batch_size if run.task.is_dense else None]
        decoded = run_model(samples, run.metadata.decoder, np.asarray, "Reading")
        return np.array([row for _, row, *_ in decoded if not isinstance(row, str)])

    if images is not None:
        found = list(islice(find_images(images, DataConfig(), cache, run.task.is_dense), 100_000))
        samples = [found[index] for index in np.random.default_rng(0).permutation(len(found))]
        check = decode_samples(samples[:CHECK_IMAGE_COUNT])
        calibration, problem = check[:CALIBRATION_IMAGE_COUNT], "none of the images can be read"
    else:
        problem, config = "the run's images have moved", run.directory.read_config()
        try:
            index = read_source(config.data, cache, None, run.task.annotation)
        except FinetuneError as error:
            samples, problem = [], f"{problem} ({str(error).splitlines()[0]})"
        else:
            samples = identify_images(index, run.metadata.decoder, cache).samples
        samples = sorted(samples, key=lambda sample: sample.digest[::-1])
        splits = run.directory.read_splits()
        train = [sample for sample in samples if splits.get(sample.digest) == "train"]
        val = [sample for sample in samples if splits.get(sample.digest) == "val"] or train[::-1]
        calibration = decode_samples(train[:CALIBRATION_IMAGE_COUNT] if precision == "int8" else [])
        check = decode_samples(val[:CHECK_IMAGE_COUNT])
    if not len(check) or (precision == "int8" and not len(calibration)):
        raise FinetuneError(f"{problem}.\nName images to check the export on with images=PATH.")
    return samples, calibration, check
