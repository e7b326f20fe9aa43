"""Resolving the `model` settings to a checkpoint, without importing TensorFlow or Keras."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from finetune._internal.files import read_json
from finetune.backbones import checkpoints
from finetune.backbones.architectures import ARCHITECTURES, find_family, recognize_variant
from finetune.backbones.checkpoints import CONFIG, SHARD_SUFFIXES, Json, Tensors, read_config
from finetune.backbones.download import fetch_configs, fetch_weights
from finetune.backbones.preprocessing import read_preprocessing
from finetune.config.schema import ModelConfig, Weights
from finetune.errors import FinetuneError

# The `Checkpoint` fields of each model in conf/model/, to build it without downloading its weights.
BUILTIN_MODELS: dict[str, Json] = read_json(Path(__file__).with_name("builtin_models.json"))


@dataclass(frozen=True)
class Checkpoint:
    """Everything that is needed to build a backbone on any machine. It is JSON-serializable."""

    family: str  # a key of `ARCHITECTURES`
    options: Json  # the arguments of the architecture's `build`
    weights: Weights
    model: str  # the file in conf/model/ whose hyperparameters suit it best
    parameters: int
    size_step: int  # the input size must be a multiple of this
    min_size: int

    @classmethod
    def from_json(cls, fields: Json) -> Checkpoint:
        return replace(cls(**fields), weights=Weights(**fields["weights"]))

    def fetch_shards(self) -> list[Path]:
        """Return the local tensor files, after downloading them if necessary."""
        return _fetch_shards(self.weights.source, self.weights.revision)

    def load_tensors(self) -> Tensors:
        """Yield the tensors lazily, under the names of the Keras layers."""
        config = read_config((shards := self.fetch_shards())[0].with_name(CONFIG))
        rules = ARCHITECTURES[self.family].get_rename_rules(config)
        return checkpoints.rename_tensors(checkpoints.read_tensors(shards), rules)


def locate_checkpoint(config: ModelConfig, pretrained: bool = True) -> Checkpoint:
    """Find the weights that `config` names, download them if needed, and recognize their variant.

    Args:
        config: The `model` settings. Its `mean` and `std` override the checkpoint's.
        pretrained: If false, return the architecture of `config.name` and download nothing.
    """
    if pretrained:
        checkpoint = _locate_pretrained(config)
    elif config.name in BUILTIN_MODELS:
        checkpoint = Checkpoint(**BUILTIN_MODELS[config.name], weights=config.pretrained)
    else:
        raise FinetuneError(f"model={config.name} cannot start from random weights.")
    mean, std = config.mean or checkpoint.weights.mean, config.std or checkpoint.weights.std
    return replace(checkpoint, weights=replace(checkpoint.weights, mean=mean, std=std))


def _locate_pretrained(config: ModelConfig) -> Checkpoint:
    builtin, weights = BUILTIN_MODELS.get(config.name), config.pretrained
    if config.weights:
        source, revision, directory = _resolve_source(config.weights, config.revision)
    elif not weights.source:
        raise FinetuneError(f"model={config.name} has no default weights. Set model.weights.")
    elif (is_remote := not Path(weights.source).exists()) and builtin and weights.revision:
        # The tensors identify a built-in model, so a missing config.json needs no request.
        source, revision = weights.source, weights.revision
        directory = fetch_weights(source, revision)
    else:
        revision = weights.revision if is_remote else None
        source, revision, directory = _resolve_source(weights.source, revision)
    # Reject an unsupported architecture by name before downloading gigabytes of weights.
    hub_config = read_config(directory / CONFIG)
    _validate_family(config, family := find_family(hub_config, source))
    shards = _fetch_shards(source, revision)
    family, variant, parameter_count = recognize_variant(family, hub_config, shards, source)
    _validate_family(config, family)
    options = json.loads(json.dumps(variant.options))
    if variant.ambiguity and not (builtin and options == builtin["options"]):
        raise FinetuneError(
            f"{source} has no {CONFIG}, and its tensors do not determine {variant.ambiguity}.\n"
            f"Copy the model's {CONFIG} to its directory, or write one with its timm name, as in "
            f'{{"architecture": "{ARCHITECTURES[family].examples[0]}"}}'
        )
    if config.weights:
        is_bare = not hub_config.keys() & {"architecture", "model_type"}
        default = weights if is_bare and builtin else variant.preprocessing
        weights = read_preprocessing(directory, default, is_bare, warn=not config.mean)
    size = weights.size - weights.size % variant.size_step
    weights = replace(weights, source=source, revision=revision, size=size)
    size_limits = variant.size_step, variant.min_size
    return Checkpoint(family, options, weights, variant.model, parameter_count, *size_limits)


def _resolve_source(source: str, revision: str | None) -> tuple[str, str | None, Path]:
    """Return an absolute path or a repository, its commit, and the directory of its configs."""
    if (path := Path(source).expanduser().absolute()).exists():
        if revision:
            raise FinetuneError(f"model.revision has no effect: {path} is not a hub repository.")
        return str(path), None, path if path.is_dir() else path.parent
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) or path.suffix in SHARD_SUFFIXES:
        raise FinetuneError(f"model.weights={source} does not exist, and is not a hub repository.")
    directory = fetch_configs(source, revision)
    return source, directory.name, directory


def _fetch_shards(source: str, revision: str | None) -> list[Path]:
    return checkpoints.list_shards(fetch_weights(source, revision) if revision else Path(source))


def _validate_family(config: ModelConfig, family: str | None) -> None:
    if family and config.name in BUILTIN_MODELS and family != BUILTIN_MODELS[config.name]["family"]:
        raise FinetuneError(
            f"model.weights={config.weights} is of the {family} family, and model={config.name} "
            "is not.\nLeave `model` out: it is inferred from the weights."
        )
