"""A finished run, as the Python API and the commands use it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from finetune._internal.console import log
from finetune._internal.files import check_output
from finetune._internal.tensorflow_setup import load_tensorflow
from finetune.artifacts.run_directory import RunDirectory, find_run
from finetune.artifacts.saved_run import SavedRun
from finetune.cache.shards import Cache, open_cache_or_temporary
from finetune.config.commands import load_command_config
from finetune.config.compose import to_absolute_path
from finetune.config.schema import CacheConfig, Config, DataConfig
from finetune.data.index import Sample
from finetune.data.readers.labeled import is_demo
from finetune.data.readers.sources import Images, find_images
from finetune.errors import FinetuneError
from finetune.evaluation.comparison import compare_runs, find_shared_outputs
from finetune.evaluation.evaluator import evaluate_run
from finetune.evaluation.pairing import pair_source_predictions, pair_stored_scores
from finetune.evaluation.thresholding import apply_false_positive_rate, apply_threshold
from finetune.evaluation.thresholds import ThresholdRule
from finetune.inference.dataframe import Predictions
from finetune.inference.exported import load_export
from finetune.inference.heatmaps import INDEX_FILE, write_heatmaps
from finetune.inference.maps import find_source_root
from finetune.inference.mixed_precision import create_tensorflow_predictor
from finetune.inference.onnx_cache import load_onnx_predictor
from finetune.inference.prediction import is_small_input, stream_predictions
from finetune.inference.predictor import Predictor
from finetune.inference.throughput import measure_throughput
from finetune.inference.video import DEFAULT_FPS, FramePrediction, stream_video_predictions
from finetune.planning.hardware import detect_hardware
from finetune.reporting.summary import print_summary
from finetune.runtimes.base import ONNX_PRECISIONS

PathLike = str | os.PathLike[str]
Overrides = Sequence[str] | Config  # `key=value` strings; the command line passes its Config


class Run(SavedRun):
    """A finished run, from `finetune.train` or `finetune.load`. It needs only its directory.

    Attributes:
        path: The run directory.
        classes: The class names, in the order of the model's outputs.
        metrics: The contents of metrics.json.
        model: The Keras model, from RGB images of any size in 0-255 to the task's outputs.
    """

    def __init__(self, directory: RunDirectory) -> None:
        super().__init__(directory)
        self._predictors: dict[object, Predictor] = {}

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        from finetune.reporting.notebook import render_summary

        return render_summary(self)

    def predict(
        self,
        images: Images,
        top_k: int = 1,
        precision: str = "auto",
        min_confidence: float | None = None,
    ) -> Predictions:
        """Predict images, with the preprocessing that the model was trained with.

        Args:
            images: Any source that `train` accepts, or one or more paths, PIL images, arrays,
                encoded images (`bytes`) or binary file objects.
            top_k: The number of classes to report for each image.
            precision: The compute dtype: "auto", "float32", "bfloat16" or "float16".
            min_confidence: A detector's threshold, in place of the calibrated one.

        Returns:
            One prediction for each image, in order. Its fields depend on the task.

        Example:
            >>> [prediction.label for prediction in run.predict(["rose.jpg", "tulip.jpg"])]
        """
        return Predictions(self.stream(images, top_k, precision, min_confidence), self.task, top_k)

    def stream(
        self,
        images: Images,
        top_k: int = 1,
        precision: str = "auto",
        min_confidence: float | None = None,
    ) -> Iterator[Any]:
        """Yield the predictions of `predict`, for the same arguments, in constant memory."""
        with open_cache_or_temporary(CacheConfig()) as cache:
            samples = find_images(images, DataConfig(), cache, self.task.is_dense)
            predictor, samples = self.select_predictor(samples, precision, cache)
            metadata = self.metadata.set_min_confidence(min_confidence)
            yield from (row for _, row in stream_predictions(samples, metadata, predictor, top_k))

    def predict_video(
        self, path: PathLike, fps: float = DEFAULT_FPS, top_k: int = 1, precision: str = "auto"
    ) -> Iterator[FramePrediction]:
        """Yield (frame, seconds, prediction) for a video file, in constant memory.

        Args:
            path: The video file.
            fps: The number of frames to predict for each second of video.
            top_k: The number of classes to report for each frame.
            precision: The compute dtype, as for `predict`.

        Example:
            >>> [(row.seconds, row.prediction.label) for row in run.predict_video("clip.mp4")]
        """
        video = Sample(os.fspath(path), str(to_absolute_path(path)))
        predictor = self.get_predictor(precision)
        return stream_video_predictions(video, fps, self.metadata, predictor, top_k)

    def evaluate(self, data: Any, overrides: Overrides = ()) -> dict[str, Any]:
        """Compute metrics on labeled data, excluding images that overlap the training set.

        Args:
            data: Any labeled source that `train` accepts. Classes are matched by name.
            overrides: `data.*`, `precision` and `export` settings as `key=value` strings.

        Returns:
            The task's metrics. "held_out" is false if every image overlaps the training set.

        Example:
            >>> run.evaluate("new_flowers/")["accuracy"]
        """
        config, data = _resolve_arguments("evaluate", data, overrides)

        def load_predictor() -> Predictor:
            if config.export:
                return load_export(Path(config.export), self)[0]
            return self.get_predictor(config.precision, config.cache)

        with open_cache_or_temporary(config.cache) as cache:
            task = self.metadata.set_min_confidence(config.min_confidence).task
            return evaluate_run(self, task, config.data, cache, data, load_predictor)

    def export(
        self,
        format: str,
        output: PathLike,
        precision: str = "float32",
        images: Images | None = None,
        cache: CacheConfig | None = None,
        unfamiliar: bool = False,
    ) -> dict[str, Any]:
        """Export the model, and check the export's predictions against the run's.

        Args:
            format: "savedmodel", "litert" or "onnx".
            output: The file or directory to write.
            precision: "float32", or a reduced precision that the format supports, such as "int8".
            images: The images for int8 calibration and for the check. Defaults to the run's.
            cache: The cache settings, if not the default ones.
            unfamiliar: Whether to add the out-of-distribution flag as an output.

        Returns:
            A dict with "agreement" (the fraction of equal predictions), "photos" (the number of
            images checked) and "usage" (Python code that runs the export).

        Example:
            >>> run.export("onnx", "model.onnx", precision="int8")["agreement"]
        """
        load_tensorflow()
        from finetune.export.exporter import export_run

        return export_run(
            self, format, Path(output), precision, images, cache or CacheConfig(), unfamiliar
        )

    def explain(
        self, images: Images, output: PathLike, label: str | None = None, overrides: Overrides = ()
    ) -> Path:
        """Draw a saliency heat map over each image.

        Args:
            images: The images, in any form that `predict` accepts.
            output: The directory to write, which mirrors the subdirectories of `images`.
            label: The class to explain. Defaults to each image's prediction.
            overrides: `data.*` settings as `key=value` strings.

        Returns:
            The path of the CSV file that lists the heat maps.

        Example:
            >>> run.explain("flowers/", "heatmaps/", label="rose")
        """
        config, path = load_command_config("explain", overrides), to_absolute_path(output)
        check_output(path, inputs=[images, self.path])
        root = find_source_root(images)
        with open_cache_or_temporary(config.cache) as cache:
            samples = find_images(images, config.data, cache)
            decoder = self.metadata.decoder.apply_settings(config.data)
            count, error_count = write_heatmaps(self, decoder, samples, root, path, label)
        errors = f"; {error_count:,} files could not be read" if error_count else ""
        log.info(f"Wrote {count:,} heat maps to {path}, listed in {INDEX_FILE}{errors}")
        return path / INDEX_FILE

    def threshold(
        self,
        output: PathLike,
        *,
        label: str | None = None,
        other_than: str | None = None,
        min_recall: float | None = None,
        min_precision: float | None = None,
        false_positive_rate: float | None = None,
        cache: CacheConfig | None = None,
    ) -> Run:
        """Write a copy of the run whose decision threshold meets a recall or precision target.

        Args:
            output: The new run directory.
            label: The positive class.
            other_than: The negative class, in place of `label`. All others are positive.
            min_recall: The recall to reach, from 0.01 to 1.
            min_precision: The precision to reach, with or without `min_recall`.
            false_positive_rate: For anomaly detection, in place of the four arguments above.
            cache: The cache settings, if not the default ones. The cache records "latest".

        Returns:
            The new run.

        Example:
            >>> strict = run.threshold("strict/", other_than="healthy", min_recall=0.98)
        """
        rule = ThresholdRule(label, other_than, min_recall, min_precision)
        directory = RunDirectory(to_absolute_path(output))
        cache = cache or CacheConfig()
        if false_positive_rate is None:
            apply_threshold(self, rule, directory.path, cache)
        elif rule != ThresholdRule() or not 0 < false_positive_rate <= 0.5:
            raise FinetuneError(
                "false_positive_rate must be over 0, at most 0.5, and the only rule."
            )
        else:
            apply_false_positive_rate(self, false_positive_rate, directory.path)
        directory.mark_latest(cache)
        print_summary(run := Run(directory))
        return run

    def compare(
        self, against: Run | PathLike, data: Any = None, overrides: Overrides = ()
    ) -> dict[str, Any]:
        """Compare two runs on the same images.

        Args:
            against: The other run, or its directory.
            data: Any labeled source that `train` accepts. None uses the stored predictions for
                the images that both runs held out.
            overrides: `data.*` and `precision` settings as `key=value` strings.

        Returns:
            The paired differences (this run minus `against`) and a "verdict".

        Example:
            >>> run.compare("runs/baseline", "new_flowers/")["verdict"]
        """
        config, data = _resolve_arguments("compare", data, overrides)
        other = against if isinstance(against, Run) else Run(find_run(against, config.cache))
        runs, precision = (self, other), config.precision
        outputs = find_shared_outputs(runs)
        if data is not None or not is_demo(config.data):
            with open_cache_or_temporary(config.cache) as cache:
                pairing = pair_source_predictions(
                    runs,
                    config.data,
                    cache,
                    data,
                    lambda run: run.get_predictor(precision, config.cache),
                )
        elif config.data != DataConfig():
            raise FinetuneError("the data settings have no effect on compare without data.path.")
        else:
            pairing = pair_stored_scores(runs)
        return compare_runs(
            runs, outputs, pairing, lambda run: run._measure_speed(precision, config.cache)
        )

    def get_predictor(self, precision: str = "auto", cache: CacheConfig | None = None) -> Predictor:
        """Return the fastest predictor for many images, from a decoded batch to the outputs."""
        hardware, backbones = detect_hardware(), self.metadata.backbones
        dtypes = [
            hardware.resolve_precision(precision, b.supports_half_precision) for b in backbones
        ]
        int8 = "int8" if self.metadata.int8_margin else "float32"
        onnx_dtypes = [
            int8 if precision == "auto" and backbone.supports_int8 else dtype
            for backbone, dtype in zip(backbones, dtypes, strict=True)
        ]
        if not hardware.gpu_count and {*onnx_dtypes} <= {*ONNX_PRECISIONS}:
            return self._load_predictor(onnx_dtypes, cache or CacheConfig())
        return self._load_predictor(dtypes, None)

    def select_predictor(
        self, samples: Iterator[Sample], precision: str, cache: Cache
    ) -> tuple[Predictor, Iterator[Sample]]:
        """Return the fastest predictor for `samples`, and an iterator that replaces `samples`.

        A few images do not repay loading TensorFlow, or a second model in another precision.
        """
        is_small, samples = is_small_input(samples)
        if is_small and precision in ("auto", "float32"):
            dtypes = ["float32"] * len(self.metadata.backbones)
            return self._load_predictor(dtypes, cache.config), samples
        return self.get_predictor(precision, cache.config), samples

    def _load_predictor(self, dtypes: Sequence[str], onnx_cache: CacheConfig | None) -> Predictor:
        """Use TensorFlow without `onnx_cache`, or for a model that ONNX cannot express."""
        if (key := (*dtypes, bool(onnx_cache))) not in self._predictors:
            predictor = load_onnx_predictor(self, onnx_cache, dtypes) if onnx_cache else None
            dtypes = ["float32" if onnx_cache else dtype for dtype in dtypes]
            self._predictors[key] = predictor or create_tensorflow_predictor(self.network, dtypes)
        return self._predictors[key]

    def _measure_speed(self, precision: str, cache: CacheConfig) -> float:
        shape = self.metadata.decoder.geometry.shape
        return measure_throughput(self.get_predictor(precision, cache), shape)


def _resolve_arguments(command: str, data: Any, overrides: Overrides) -> tuple[Config, Any]:
    """Return the config of `command`, and `data` if it is in memory."""
    if isinstance(data, str | os.PathLike) and not isinstance(overrides, Config):
        overrides, data = [f"data.path={os.fspath(data)}", *overrides], None
    return load_command_config(command, overrides), data
