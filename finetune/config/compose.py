"""Composes `key=value` overrides into a validated Config, without Hydra's global state."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import fields
from functools import cache, lru_cache, reduce
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import version

# Hydra's public `compose` needs its global state, which may be the caller's. No other module uses
# Hydra's private API.
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import _run_hydra, create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from finetune.config.schema import Config, ModelConfig, Recipe, Stage, list_settings
from finetune.config.validation import check_key, validate_config
from finetune.errors import FinetuneError, create_unknown_value_error

# A wheel has conf/ and experiments/ inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
ROOT = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF = ROOT / "conf"

_DIRECTORY_KEYS = ("hydra.run.dir", "hydra.sweep.dir")
VERBATIM_KEYS = {key for key, spec, _ in list_settings(Config()) if spec.metadata.get("verbatim")}
# A directory name may interpolate a resolver or a setting. Any other ${x} is literal text.
_INTERPOLATION_ROOTS = "|".join(["now", "oc", "hydra", *(field.name for field in fields(Config))])
_INTERPOLATION = re.compile(rf"(\$\{{(?:{_INTERPOLATION_ROOTS})(?:[.:][^}}]*)?\}})")

ConfigStore.instance().store("finetune_schema", Config)


def get_override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quote_override(override: str, sweep: bool = False) -> str:
    """Check an override's key, and quote its value where Hydra's grammar would change it."""
    key = get_override_key(override)
    prefixed_key, equals, value = override.partition("=")
    if not equals and not override.startswith("~"):
        raise FinetuneError(f'"{override}" is not a setting. Settings look like data.path=images/')
    if key == "experiment":
        return f"+experiments={value}"
    if not key.startswith("hydra"):
        check_key(key)
    if key not in (*VERBATIM_KEYS, *_DIRECTORY_KEYS) or re.fullmatch(r"null|'.*'|\".*\"", value):
        return override
    if not value:
        raise FinetuneError(f"{key} is empty. Give it a value, or leave it out.")
    expanded = os.path.expanduser(value)  # noqa: PTH111
    if key in _DIRECTORY_KEYS:
        pieces = _INTERPOLATION.split(expanded)  # Odd indices hold the interpolations.
        pieces[::2] = escape_interpolations(pieces[::2])
        values = ["".join(pieces)]
    else:
        is_choice_sweep = sweep and not os.path.lexists(expanded)
        values = escape_interpolations(value.split(",") if is_choice_sweep else [value])
    quoted = (QuotedString(item, Quote.single).with_quotes() for item in values)
    return f"{prefixed_key}={','.join(quoted)}"


def compose_config(
    overrides: Sequence[str], sweep: bool = False, directory: str | None = None
) -> DictConfig:
    """Return the composed config with its `hydra` node. `directory` adds the user's groups."""
    setup_globals()
    # The user's files may change between two calls in one process, and the package's cannot.
    compose = _compose_config if directory else _compose_builtin_config
    return deepcopy(
        compose(tuple(quote_override(item, sweep) for item in overrides), sweep, directory)
    )


def _compose_config(overrides: tuple[str, ...], sweep: bool, directory: str | None) -> DictConfig:
    search_path = create_config_search_path(str(CONF))
    for path in (ROOT, *([Path(directory).resolve()] if directory else [])):
        search_path.prepend("finetune", f"file://{path}", SearchPathQuery(provider="schema"))
    try:
        mode = RunMode.MULTIRUN if sweep else RunMode.RUN
        return ConfigLoaderImpl(search_path).load_configuration("config", [*overrides], mode)
    except MissingConfigException as error:
        raise _create_missing_config_error(error) from None
    except (HydraException, OmegaConfBaseException) as error:
        raise _convert_error(error.__cause__ or error, error) from None


_compose_builtin_config = lru_cache(maxsize=64)(_compose_config)


def _create_missing_config_error(error: MissingConfigException) -> FinetuneError:
    path, options = error.missing_cfg_file or "", error.options or []
    if not path.startswith("model/"):
        group, _, name = path.replace("experiments/", "experiment/").rpartition("/")
        return create_unknown_value_error(group, name, options)
    name = path.removeprefix("model/")
    options = options or sorted(file.stem for file in CONF.glob("model/*.yaml"))
    hub_id = name if "/" in name else f"timm/{name}"
    tag = "" if {"/", "."} & {*name} else ".TAG, where TAG names the weights (such as a1_in1k)"
    return FinetuneError(
        f"{create_unknown_value_error('model', name, options)}\n"
        f"To load a checkpoint from the Hugging Face Hub, set model.weights={hub_id}{tag}."
    )


def run_hydra(
    task_function: Callable[[DictConfig], float],
    flags: Sequence[str],
    overrides: Sequence[str],
    sweep: bool = False,
) -> None:
    """Do what `hydra.main` does, with `flags` and `overrides` in place of `sys.argv`."""
    from unittest.mock import patch

    # Python 3.14 validates help texts, and Hydra 1.3 passes one that is not a string (hydra#3121).
    with patch.object(argparse.ArgumentParser, "_check_help"):
        parser = get_args_parser()
    version.setbase("1.3")
    args = [*flags, *(quote_override(override, sweep) for override in overrides)]
    parsed_args = parser.parse_args([*args, f"hydra.searchpath=['file://{ROOT.as_posix()}']"])
    _run_hydra(parsed_args, parser, task_function, str(CONF), "config")


def to_config(composed: DictConfig) -> Config:
    """Return the typed, validated config, with every path made absolute."""
    job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    try:
        merged = OmegaConf.unsafe_merge(OmegaConf.structured(Config), OmegaConf.to_container(job))
        config = cast(Config, OmegaConf.to_object(merged))
    except OmegaConfBaseException as error:
        raise _convert_error(error, error) from None
    for key, spec, value in list_settings(config):
        if value and spec.metadata.get("path"):
            parent = reduce(getattr, key.split(".")[:-1], config)
            setattr(parent, spec.name, str(to_absolute_path(value)))
    if config.model.weights and to_absolute_path(config.model.weights).exists():
        config.model.weights = str(to_absolute_path(config.model.weights))
    validate_config(config)
    return config


def get_run_path(composed: DictConfig) -> tuple[Path, bool]:
    """Return hydra.run.dir, and whether it is the default, which must be a new directory."""
    overrides = composed.hydra.overrides.hydra
    is_explicit = any(override.startswith("hydra.run.dir=") for override in overrides)
    return to_absolute_path(composed.hydra.run.dir), not is_explicit


def to_absolute_path(path: str | os.PathLike[str]) -> Path:
    """Expand ~ and normalize `path`. Unlike `Path.resolve`, this keeps a symlink's name."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def _convert_error(cause: BaseException, error: BaseException) -> FinetuneError:
    if key := getattr(cause, "full_key", None):
        check_key(key)
        return FinetuneError(f"{key}: {str(cause).splitlines()[0]}")
    return FinetuneError(str(error).strip())


def load_config(*overrides: str) -> Config:
    return to_config(compose_config(overrides))


@cache
def load_recipe(name: str) -> Recipe:
    saved = yaml.safe_load((CONF / "recipe" / f"{name}.yaml").read_bytes())
    return Recipe(**saved | {"stages": [Stage(**stage) for stage in saved["stages"]]})


@cache
def load_model_config(name: str) -> ModelConfig:
    return ModelConfig.from_json(yaml.safe_load((CONF / "model" / f"{name}.yaml").read_bytes()))


def escape_interpolations(value: Any) -> Any:
    """Escape "${" in a string or in nested containers, so that OmegaConf reads it literally."""
    if isinstance(value, dict):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolations(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
