"""Running exported models. LiteRT and ONNX need no TensorFlow, so they start fastest."""

import json
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from finetune._internal.parallel import count_cores
from finetune._internal.tensorflow_setup import (
    MIN_BATCH_SIZE,
    load_tensorflow,
    silence_native_stderr,
)
from finetune.artifacts.saved_run import SavedRun
from finetune.errors import FinetuneError, get_user_message, import_extra
from finetune.inference.predictor import OOD_OUTPUT, ModelOutputs, Predictor
from finetune.runtimes.onnx_session import OnnxSession

METADATA_FILE = "finetune.json"


def load_export(path: Path, run: SavedRun | None = None) -> tuple[Predictor, dict[str, Any]]:
    """Return the export's predictor and its metadata. It must come from `run`, if that is set."""
    loaders = {".tflite": _load_litert, ".onnx": load_onnx}
    load = _load_savedmodel if path.is_dir() else loaders.get(path.suffix.lower())
    if not path.exists() or load is None:
        raise FinetuneError(f"{path} is not a .tflite file, an .onnx file or a SavedModel.")
    try:
        predictor, text = load(path)
        metadata = json.loads(text)
        if run and metadata["run"] != run.identity:
            raise FinetuneError(f"{path} was exported from another run than {run.path}.")
        return predictor, metadata
    except FinetuneError:
        raise
    except Exception as error:  # each runtime has different exception classes
        if not isinstance(error, FileNotFoundError) and get_user_message(error):
            raise
        raise FinetuneError(f"{path} is damaged, or is not a finetune export: {error}") from error


def _create_predictor(run_batch: Callable[[np.ndarray], Mapping[str, Any]]) -> Predictor:
    def predict_with_flags(pixels: np.ndarray) -> ModelOutputs:
        outputs = {name: np.asarray(rows) for name, rows in run_batch(pixels).items()}
        ood_flags = outputs.pop(OOD_OUTPUT, None)
        return ModelOutputs(outputs.popitem()[1], ood_flags)

    return Predictor(predict_with_flags)


def load_onnx(path: Path) -> tuple[Predictor, bytes]:
    session = OnnxSession(path)
    return _create_predictor(session), session.metadata.get(METADATA_FILE, "").encode()


def _load_litert(path: Path) -> tuple[Predictor, bytes]:
    with zipfile.ZipFile(path) as archive:
        metadata = archive.read(METADATA_FILE)
    litert = import_extra("ai_edge_litert.interpreter", "litert")
    interpreter = litert.Interpreter(model_content=path.read_bytes(), num_threads=count_cores())
    with silence_native_stderr():
        interpreter.allocate_tensors()
    runner = interpreter.get_signature_runner()

    def run_batch(pixels: np.ndarray) -> dict[str, np.ndarray]:
        results = [runner(pixels=image[None]) for image in pixels]
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    return _create_predictor(run_batch), metadata


def _load_savedmodel(path: Path) -> tuple[Predictor, bytes]:
    metadata = (path / "assets.extra" / METADATA_FILE).read_bytes()
    load_tensorflow()
    import tensorflow as tf

    model = tf.saved_model.load(str(path))

    def run_batch(pixels: np.ndarray) -> dict[str, np.ndarray]:
        batch = np.resize(pixels, (max(len(pixels), MIN_BATCH_SIZE), *pixels.shape[1:]))
        outputs = model.signatures["cropped"](pixels=tf.constant(batch))
        return {name: rows[: len(pixels)] for name, rows in outputs.items()}

    return _create_predictor(run_batch), metadata
