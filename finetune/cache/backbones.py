"""The converted backbones' cache. Like the downloaded weights, it is independent of cache.dir."""

import os
from pathlib import Path

from finetune.config.schema import CacheConfig


def get_backbone_cache_config() -> CacheConfig:
    """Return its settings. The hub reserves HF_ASSETS_CACHE for files that libraries derive."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    root = Path(os.environ.get("HF_ASSETS_CACHE") or HF_ASSETS_CACHE).expanduser()
    return CacheConfig(dir=str(root / "finetune"))
