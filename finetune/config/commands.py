"""Which settings each command takes, on the command line and from Python alike."""

from collections.abc import Sequence
from typing import NamedTuple

from finetune.config.compose import get_override_key, load_config, quote_override
from finetune.config.schema import Config
from finetune.errors import FinetuneError


class CommandSettings(NamedTuple):
    """Space-separated keys. A group also allows its members, unless it ends in "="."""

    required: str
    optional: str


_PLAN = "model data augment recipe train probe task preset time_limit seed precision devices"
_IMAGES = (
    "data.images data.image_column data.image_key data.exclude data.page data.channels data.window"
)
_LABELED = (
    f"{_IMAGES} data.path data.name data.data_dir data.layout data.label_column data.split_column "
    "data.label_key data.classes data.label_pattern data.corrections data.group data="
)
COMMANDS = {
    "train": CommandSettings("", f"{_PLAN} profile experiment tracker"),
    "resume": CommandSettings("run", ""),
    "inspect": CommandSettings("", f"{_PLAN} output"),
    "predict": CommandSettings(
        "run images", f"output format top_k precision export fps maps min_confidence {_IMAGES}"
    ),
    "evaluate": CommandSettings("run", f"output precision export min_confidence {_LABELED}"),
    "serve": CommandSettings("", "run export precision host port min_confidence"),
    "embed": CommandSettings("images output", f"model run layer pool precision data.fit {_IMAGES}"),
    "export": CommandSettings("run format output", "precision images unfamiliar"),
    "threshold": CommandSettings(
        "run output", "label other_than min_recall min_precision false_positive_rate"
    ),
    "compare": CommandSettings("run against", f"output precision {_LABELED}"),
    "explain": CommandSettings("run images output", f"label {_IMAGES}"),
    "convert": CommandSettings("output", "model precision"),
    "models": CommandSettings("", ""),
    "cache": CommandSettings("", "clear"),
}


def check_settings(command: str, overrides: Sequence[str], check_required: bool = True) -> None:
    """Reject overrides that have no effect on `command`, and optionally missing settings."""
    required, optional = (names.split() for names in COMMANDS[command])
    allowed = [*required, *optional, "cache", "hydra"]
    prefixes = tuple(name + separator for name in allowed for separator in "./")
    keys = [get_override_key(override) for override in overrides if quote_override(override)]
    for key in keys:
        if key not in allowed and f"{key}=" not in allowed and not key.startswith(prefixes):
            raise FinetuneError(
                f"{key} has no effect on {command}, which takes: {', '.join(allowed[:-1])}."
            )
    if check_required and (missing := [key for key in required if key not in keys]):
        raise FinetuneError(
            f"{command} needs {' and '.join(f'{key}=...' for key in missing)}. See --help."
        )
    if command == "serve" and not {"run", "export"} & {*keys}:
        raise FinetuneError("serve needs run=DIR or export=FILE. See --help.")
    if {"export", "precision"} <= {*keys} and command in ("serve", "evaluate"):
        raise FinetuneError("precision has no effect with export=FILE, which has its own.")
    if command == "convert" and "precision" in keys and "precision=float32" not in overrides:
        raise FinetuneError("convert writes float32. Leave precision out.")
    if command == "embed" and "run" in keys:
        if any(key.startswith("model") for key in keys):
            raise FinetuneError("embed takes either model=NAME or run=DIR, not both.")
        if "data.fit" in keys:
            raise FinetuneError("data.fit has no effect with run=DIR, which uses the run's value.")


def load_command_config(command: str, overrides: Sequence[str] | Config) -> Config:
    """Compose the config of an API call, whose arguments replace the required settings.

    The command line has composed and validated its Config already, so that is returned as is.
    """
    if isinstance(overrides, Config):
        return overrides
    check_settings(command, overrides, check_required=False)
    return load_config(*overrides)
