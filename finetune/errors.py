"""The user-facing exception, and helpers that build its messages."""

import difflib
import importlib
import os
import sys
from collections.abc import Iterable, Sequence
from errno import EDQUOT, EFBIG, ENOMEM, ENOSPC
from types import ModuleType

_DISK_FULL_CODES = (ENOSPC, EDQUOT, EFBIG)
_OOM_MARKERS = ("MemoryError", "ResourceExhausted", "bad_alloc", os.strerror(ENOMEM), "new thread")


class FinetuneError(Exception):
    """An error that the user can fix. The message names the parameter, its value and the remedy."""


def get_user_message(error: BaseException) -> str | None:
    """Return the message for an error that the user can fix, or None for a bug in finetune."""
    if isinstance(error, FinetuneError):
        return str(error)
    if (
        isinstance(error, OSError)
        and error.strerror
        and error.errno not in (*_DISK_FULL_CODES, ENOMEM)
    ):
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}."
    # TensorFlow, HDF5 and safetensors wrap OS errors in other types, but keep their text.
    text = f"{type(error).__name__} {error} {error.__context__}"
    for code in _DISK_FULL_CODES:
        if os.strerror(code) in text:
            return f"{os.strerror(code)}.\nFree some space, then run the same command again."
    if any(marker in text for marker in _OOM_MARKERS):
        return (
            "this machine ran out of memory.\n"
            "Close other programs and run the same command again, or choose a smaller model.size."
        )
    return None


def format_list(names: Iterable[object], limit: int = 8) -> str:
    """Join the first `limit` names, and append the count of the others."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def create_unknown_value_error(
    kind: str, value: object, choices: Iterable[object], suggestions: Sequence[str] = ()
) -> FinetuneError:
    """Return an error that lists `choices`. `suggestions` defaults to the closest choice."""
    names = [str(choice) for choice in choices]
    suggestions = suggestions or difflib.get_close_matches(str(value), names, n=1)
    hint = f' Did you mean "{'" or "'.join(suggestions)}"?' if suggestions else ""
    return FinetuneError(f'unknown {kind} "{value}".{hint}\nChoose from: {format_list(names, 40)}.')


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that only an optional extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise FinetuneError(
            f"this needs the {extra} extra ({error}).\n{get_install_hint(extra)}"
        ) from error


def get_install_hint(extra: str) -> str:
    """Return a pip command for this interpreter: under scripts/run, a bare `pip` is another's."""
    return f'In the finetune checkout, run: "{sys.executable}" -m pip install ".[{extra}]"'
