"""Transfer learning on Keras: from labelled images to an evaluated, deployable model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from finetune.api import Run, backbone, embed, load, train

from finetune.errors import FinetuneError

__all__ = ["FinetuneError", "Run", "backbone", "embed", "load", "train"]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that the command line starts at once."""
    if name not in __all__:
        raise AttributeError(f"module 'finetune' has no attribute '{name}'")
    return getattr(import_module("finetune.api"), name)
