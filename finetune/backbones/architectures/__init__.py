"""The registry of architectures, and the recognition of a checkpoint's variant.

Different graphs can have identical tensors, so an unknown architecture name is always rejected.
"""

import difflib
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from finetune.backbones.architectures import base, convnext, inception, mobile, resnet, vit
from finetune.backbones.checkpoints import Json, read_tensors, rename_tensors
from finetune.errors import FinetuneError, format_list

ARCHITECTURES = {
    "resnet": resnet.RESNET,
    "convnext": convnext.CONVNEXT,
    "efficientnet": mobile.EFFICIENTNET,
    "mobilenet": mobile.MOBILENET,
    "vit": vit.VIT,
    "inception": inception.INCEPTION,
}


def find_family(config: Json, source: str) -> str | None:
    """Return the key in `ARCHITECTURES` for a config.json, or None if it names no architecture."""
    timm_name, model_type = base.get_timm_name(config), config.get("model_type")
    if not (timm_name or model_type):
        return None
    for family, entry in ARCHITECTURES.items():
        if re.fullmatch(entry.timm_names, timm_name) if timm_name else model_type in entry.hf_types:
            return family
    raise _create_unsupported_error(source, config, "its architecture is unknown", ARCHITECTURES)


def recognize_variant(
    family: str | None, config: Json, shards: Sequence[Path], source: str
) -> tuple[str, base.Variant, int]:
    """Return the family, variant and parameter count. If `family` is None, try every family."""
    tensors = list(read_tensors(shards, shapes_only=True))
    keys, candidates = [key for key, _ in tensors], [family] if family else list(ARCHITECTURES)
    for name in candidates:
        architecture = ARCHITECTURES[name]
        try:
            renamed = rename_tensors(tensors, architecture.get_rename_rules(config))
            shapes = {key: tensor.shape for key, tensor in renamed}
            if architecture.signature_tensor in shapes:
                variant = architecture.read_variant(base.CheckpointSpec(config, shapes, keys))
                return name, variant, sum(map(math.prod, shapes.values()))
        except base.UnsupportedVariantError as error:
            raise _create_unsupported_error(source, config, str(error), [name]) from error
        except (LookupError, TypeError, ValueError) as error:
            reason = f"its configuration or its tensors are unexpected ({error!r})"
            raise _create_unsupported_error(source, config, reason, [name]) from error
    reason = f"its tensors ({format_list(keys, 3)}) do not match {family or 'any architecture'}"
    raise _create_unsupported_error(source, config, reason, candidates)


def _create_unsupported_error(
    source: str, config: Json, reason: str, families: Iterable[str]
) -> FinetuneError:
    name = base.get_timm_name(config) or str(config.get("model_type") or "")
    examples = [example for family in families for example in ARCHITECTURES[family].examples]
    [nearest] = difflib.get_close_matches(name, examples, 1, 0) if name else examples[:1]
    return FinetuneError(
        f"{source}{f' ({name})' if name else ''} cannot be built exactly: {reason}.\nThe nearest "
        f"supported variant is timm's {nearest}. The families are {format_list(ARCHITECTURES)}."
    )
