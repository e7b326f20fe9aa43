"""The keyword arguments of `finetune.train` as settings. Their values bypass Hydra's grammar."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from finetune.artifacts.saved_run import SavedRun
from finetune.config.commands import check_settings
from finetune.config.compose import CONF, compose_config, escape_interpolations, get_override_key
from finetune.errors import FinetuneError

_GROUP_NAME_KEYS = {"model.name": "model", "recipe.name": "recipe"}


def flatten_settings(*groups: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested dicts into one with dotted keys. A key that occurs twice is an error."""
    settings: dict[str, Any] = {}
    for key, value in (pair for group in groups for pair in _iterate_leaves(group)):
        if (key := _GROUP_NAME_KEYS.get(key, key)) in settings:
            raise _create_duplicate_error(key, settings[key], value)
        settings[key] = value
    return settings


def compose_settings(settings: Mapping[str, Any], overrides: Sequence[str]) -> DictConfig:
    """Compose the training config from flattened `settings` and `key=value` `overrides`."""
    if isinstance(overrides, str | Mapping):
        raise FinetuneError(
            f"overrides={overrides!r} is not a list of strings such as ['train.lr=1e-4'].\n"
            "Pass a list, or keyword arguments such as train={'lr': 1e-4}."
        )
    for override in overrides:
        if (key := get_override_key(override)) in settings:
            raise _create_duplicate_error(key, settings[key], override.partition("=")[2])
    # The placeholder values let the keys be checked, and an empty path be rejected.
    placeholders = [f"{k}={'' if isinstance(v, str) and not v else 0}" for k, v in settings.items()]
    check_settings("train", [*placeholders, *overrides])
    choices, values = [], {}
    for key, value in settings.items():
        value = _to_primitive(key, value)
        if key != "experiment" and not key.startswith("hydra.") and not (CONF / key).is_dir():
            values[key] = value
        elif value is not None:
            choices.append(f"{key}={('off', 'on')[value] if isinstance(value, bool) else value}")
    composed = compose_config([*choices, *overrides])
    for key, value in values.items():
        try:
            OmegaConf.update(composed, key, escape_interpolations(value))
        except (OmegaConfBaseException, IndexError, TypeError, ValueError) as error:
            raise FinetuneError(f"{key}={value!r}: {str(error).splitlines()[0]}") from None
    return composed


def _iterate_leaves(group: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in group.items():
        if isinstance(value, Mapping):
            yield from _iterate_leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _to_primitive(key: str, value: Any) -> Any:
    """Convert paths, runs, tuples and NumPy values to the types that a config holds."""
    if isinstance(value, SavedRun | os.PathLike):
        return os.fspath(value.path if isinstance(value, SavedRun) else value)
    if hasattr(value, "tolist"):
        return _to_primitive(key, value.tolist())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {name: _to_primitive(key, item) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_to_primitive(key, item) for item in value]
    raise FinetuneError(
        f"{key} must be a string, a number, a path or a list, not {type(value).__name__}.\n"
        "Pass Keras objects as model=, callbacks=, loss=, metrics= or optimizer=."
    )


def _create_duplicate_error(key: str, first: object, second: object) -> FinetuneError:
    return FinetuneError(f"{key} is set twice, to {first} and to {second}. Remove one of them.")
