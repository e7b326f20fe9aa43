"""A `keras.Model` as `model=`: the run trains a copy, which it stores in its directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from finetune._internal.files import write_atomically
from finetune._internal.tensorflow_setup import get_cluster_config, load_tensorflow
from finetune.artifacts.run_directory import RunDirectory
from finetune.artifacts.saving import save_keras
from finetune.errors import FinetuneError

if TYPE_CHECKING:
    import keras


@contextmanager
def store_model(model: keras.Model, directory: Path, is_new_directory: bool) -> Iterator[Path]:
    """Save `model` in the run directory, and yield the file. An error before training removes it.

    The file is named after the graph and its weights, so only an equal model resumes the run.
    """
    load_tensorflow()
    import keras

    from finetune.backbones.graph import Graph

    if not isinstance(model, keras.Model):
        raise FinetuneError(
            f"model must be a name, a dict of settings or a keras.Model, not {model!r}.\n"
            "For a checkpoint or an earlier run, pass model={'weights': PATH}."
        )
    name = f"backbone-{Graph.from_model(model).compute_fingerprint()[:16]}.keras"
    if is_new_directory and not get_cluster_config():
        directory = RunDirectory.create_unique(directory).path
    if (path := directory / name).exists():
        yield path
        return
    try:
        with write_atomically(path) as temporary_path:
            try:
                save_keras(model, temporary_path)
            except (NotImplementedError, TypeError, ValueError) as error:
                raise FinetuneError(
                    f'model="{model.name}" cannot be saved: {str(error).strip().splitlines()[0]}\n'
                    "Build it from built-in Keras layers."
                ) from error
        yield path
    except Exception:
        config = RunDirectory(directory).config
        if not (config.is_file() and name.encode() in config.read_bytes()):
            with suppress(OSError):
                path.unlink(missing_ok=True)
                directory.rmdir()
        raise
