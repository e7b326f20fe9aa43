"""The Python API. TensorFlow loads on the first call that needs it."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune._internal.files import check_output
from finetune.api.custom_model import store_model
from finetune.api.job import run_job
from finetune.api.run import Overrides, PathLike, Run
from finetune.api.settings import compose_settings, flatten_settings
from finetune.artifacts.run_directory import RunDirectory, find_run
from finetune.cache.shards import Cache
from finetune.config.commands import load_command_config
from finetune.config.compose import get_run_path, to_absolute_path, to_config
from finetune.config.schema import CacheConfig
from finetune.data.images.decode import Decoder
from finetune.data.images.geometry import Geometry
from finetune.data.readers.labeled import IN_MEMORY_SOURCE
from finetune.data.readers.sources import Images, find_images
from finetune.data.readers.tf_datasets import has_tf_datasets
from finetune.errors import FinetuneError
from finetune.planning.hardware import detect_hardware
from finetune.training.backbones import load_backbone, plan_embedding_backbone
from finetune.training.options import KerasOptions

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

_CHIEF_TIMEOUT_SECONDS = 3600


def train(
    data: Any = None,
    /,
    model: str | keras.Model | Mapping[str, Any] = "auto",
    overrides: Sequence[str] = (),
    *,
    output: PathLike | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    loss: keras.Loss | None = None,
    metrics: Sequence[keras.Metric | str] = (),
    optimizer: Callable[[], keras.Optimizer] | None = None,
    strategy: tf.distribute.Strategy | None = None,
    **settings: Any,
) -> Run:
    """Train and evaluate a model, or resume the unfinished run in `output`.

    By default this fits a linear probe on frozen backbones. `loss`, `optimizer`, a callback that
    does more than log, or any `train` setting adds fine-tuning with Keras `fit`.

    Args:
        data: A path (a directory, a label table or an archive), a DataFrame, a `tf.data.Dataset`
            or a tuple `(images, labels)` in 0-255. None trains on the built-in demo dataset. As a
            keyword, `data` is any of these, or a dict of `data.*` settings.
        model: A built-in backbone such as "inception", a `keras.Model`, which is copied, or a
            dict of `model.*` settings, whose "name" is either of those.
        overrides: Settings as `key=value` strings, as on the command line.
        output: The run directory. Defaults to a new directory under `runs/`.
        callbacks: Keras callbacks for each fine-tuning stage.
        loss: A Keras loss, which receives the task's targets and the logits.
        metrics: Keras metrics to add to the history.
        optimizer: A function that creates a new Keras optimizer for each stage.
        strategy: The distribution strategy to train under.
        **settings: Any other settings, such as `seed=1`. A group of settings is a dict.

    Returns:
        The finished run.

    Raises:
        FinetuneError: If a setting or the data is invalid.

    Example:
        >>> run = finetune.train("flowers/", "inception", train={"epochs": 3, "lr": 1e-4})
        >>> run.metrics["val"]["accuracy"]
    """
    if "data" in settings and not _is_settings_group(settings["data"]):
        if data is not None:
            raise FinetuneError("data is set twice. As a keyword, pass a dict of data settings.")
        data = settings.pop("data")
    arguments: dict[str, Any] = (
        {} if isinstance(model, str) and model == "auto" else {"model": model}
    )
    if isinstance(data, str | os.PathLike) or _is_settings_group(data):
        arguments["data"], data = data if isinstance(data, Mapping) else {"path": data}, None
    settings = flatten_settings(arguments, settings)
    keras_model = None if isinstance(settings.get("model", ""), str) else settings.pop("model")
    if keras_model is not None:  # The placeholder is replaced once the run directory is known.
        settings = flatten_settings(settings, {"model": "keras", "model.path": "(keras.Model)"})
    config = to_config(composed := compose_settings(settings, overrides))
    if data is not None:
        if config.data.path:
            raise FinetuneError(f"data.path={config.data.path} and data are two sources. Set one.")
        config = replace(config, data=replace(config.data, name=IN_MEMORY_SOURCE))
    path, is_new = (to_absolute_path(output), False) if output else get_run_path(composed)
    options = KerasOptions(
        callbacks=callbacks, loss=loss, metrics=metrics, optimizer=optimizer, strategy=strategy
    )
    if keras_model is None:
        return run_job(config, path, is_new, data, options) or _wait_for_chief(path)
    with store_model(keras_model, path, is_new) as file:
        config = replace(config, model=replace(config.model, path=str(file)))
        return run_job(config, file.parent, False, data, options) or _wait_for_chief(file.parent)


def _is_settings_group(data: Any) -> bool:
    return isinstance(data, Mapping) and not has_tf_datasets(data)


def _wait_for_chief(path: Path) -> Run:
    """Load the shared run directory, which the chief finishes after the other workers stop."""
    for _ in range(_CHIEF_TIMEOUT_SECONDS):
        if RunDirectory(path).finished:
            break
        time.sleep(1)
    return load(path)


def load(run: PathLike) -> Run:
    """Open a finished run. Its model loads on first use.

    Args:
        run: The run directory, or "latest" for the most recent run.

    Returns:
        The run.

    Example:
        >>> finetune.load("latest").predict("rose.jpg")
    """
    return Run(find_run(run, CacheConfig()))


def backbone(model: str = "auto", overrides: Sequence[str] = ()) -> keras.Model:
    """Build a pretrained backbone as a Keras model that includes its normalization.

    Args:
        model: A built-in backbone. "auto" is ResNet-18, or the architecture of `model.weights`.
        overrides: `model.*` settings as `key=value` strings.

    Returns:
        A model from RGB images (batch, size, size, 3) in 0-255 to pooled features (batch, width).

    Example:
        >>> features = finetune.backbone("convnext", ["model.size=160"])(images)
    """
    config = load_command_config("convert", [f"model={model}", *overrides])
    plan = plan_embedding_backbone(config.model)
    return load_backbone(plan).build_model(plan.model.name)


def embed(images: Images, output: PathLike, overrides: Overrides = ()) -> None:
    """Extract the features of images into an HDF5 file.

    Args:
        images: The images, in any form that `Run.predict` accepts.
        output: The file to write, ending in .h5 or .hdf5.
        overrides: `model=NAME` or `run=DIR` selects the backbone, `layer=BLOCK` the feature
            layer, and `pool=false` keeps the feature maps.

    Example:
        >>> finetune.embed("flowers/", "features.h5", ["model=dinov2"])
    """
    config, path = load_command_config("embed", overrides), to_absolute_path(output)
    check_output(path, (".h5", ".hdf5"), [images])
    with Cache(config.cache) as cache:
        samples = find_images(images, config.data, cache)
        if config.run:
            run = Run(find_run(config.run, config.cache))
            if run.task.is_dense:
                raise FinetuneError(
                    f"a run with task={run.task.name} has no image embeddings. Use model=NAME."
                )
            decoder = run.metadata.decoder
            backbones = [branch.backbone for branch in run.network.branches]
        else:
            plan = plan_embedding_backbone(config.model)
            weights, backbones = plan.model.pretrained, [load_backbone(plan)]
            fit = config.data.fit or weights.fit
            decoder = Decoder(Geometry(plan.size, weights.crop, weights.interpolation, fit))
        from finetune.inference.embedding import write_embeddings

        # Embeddings are compared across machines, so precision=auto means float32.
        dtype = detect_hardware().resolve_precision(config.precision, supports_half_precision=False)
        decoder = decoder.apply_settings(config.data)
        write_embeddings(backbones, decoder, samples, path, config.layer, config.pool, dtype)
