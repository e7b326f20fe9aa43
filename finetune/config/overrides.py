"""Converts a run's saved config back to the `key=value` overrides that produce it."""

import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from finetune.config.compose import CONF, VERBATIM_KEYS, load_model_config, load_recipe
from finetune.config.schema import Config, Recipe, Stage


@lru_cache(maxsize=1)
def _parse_config(text: str) -> Any:
    """A report suggests several commands, and OmegaConf takes tens of milliseconds to parse."""
    return OmegaConf.to_container(OmegaConf.create(text), resolve=True)


def read_overrides(config_file: Path) -> dict[str, str]:
    """Return each setting that differs from its default, with its value in override syntax."""
    saved = deepcopy(_parse_config(config_file.read_text(encoding="utf-8")))
    defaults = asdict(Config()) | {"profile": saved["profile"]}
    overrides = {}
    for group, load in (("model", load_model_config), ("recipe", load_recipe)):
        name = saved[group]["name"]
        if name != Recipe.name and (CONF / group / f"{name}.yaml").is_file():
            overrides[group], defaults[group] = name, asdict(load(name))
    if saved["recipe"]["stages"] != defaults["recipe"]["stages"]:
        saved["recipe"]["stages"] = [
            dict(_find_changes(stage, asdict(Stage()))) for stage in saved["recipe"]["stages"]
        ]
    for key, value in _find_changes(saved, defaults):
        overrides[key] = (
            value if key in VERBATIM_KEYS and value is not None else _format_value(value)
        )
    return overrides


def _find_changes(saved: dict[str, Any], defaults: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in saved.items():
        if isinstance(value, dict):
            for child_key, child_value in _find_changes(value, defaults[key]):
                yield f"{key}.{child_key}", child_value
        elif value != defaults[key]:
            yield key, value


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_format_value, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_format_value(item)}' for key, item in value.items())}}}"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    is_bare_word = re.fullmatch(r"(?!(true|false|null|inf|nan)$)[a-z][\w.-]*", value, re.I | re.A)
    return value if is_bare_word else QuotedString(value, Quote.double).with_quotes()
