"""Reading the files of a PyTorch checkpoint, without executing code from them."""

import pickle
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from finetune._internal.files import read_json
from finetune.errors import FinetuneError, format_list, import_extra

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
SHARD_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt")
# For each format, in order of preference: the name of a single file, and of an index of shards.
FORMATS = [(name, f"{name}.index.json") for name in ("model.safetensors", "pytorch_model.bin")]
_WRAPPER_PREFIXES = re.compile(
    r"^((module|model|_orig_mod|backbone|net|timm_model|vision_model"
    r"|resnet|convnext(v2)?|efficientnet|vit|deit|dinov2(_with_registers)?)\.)+"
)
# The checkpoint's classifiers, CLIP's text encoder, and the tensors that only training uses.
_IGNORED_TENSORS = re.compile(
    r"^(fc|(\w+_)?classifier|head\.(fc|\d+)|head_dist|AuxLogits|pooler|text_model|\w+_projection)\."
    r"|^(head\.(weight|bias)|logit_scale)$|(num_batches_tracked|mask_token|position_ids)$"
)

type Json = dict[str, Any]
type Tensors = Iterable[tuple[str, np.ndarray]]
# Arguments of `re.sub`, applied in order. The replacement "a|b" splits a fused tensor in two.
type RenameRules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]


def list_shards(path: Path) -> list[Path]:
    """Return the tensor files of `path`, which is such a file, an index or a directory."""
    if path.is_dir():
        if weight_file := find_weight_file(path):
            return list_shards(weight_file)
        for suffix in SHARD_SUFFIXES:
            if shards := sorted(path.glob(f"*{suffix}")):
                return shards
        raise FinetuneError(f"{path} contains no weight files ({format_list(SHARD_SUFFIXES)}).")
    if path.suffix != ".json":
        return [path]
    if not isinstance(weight_map := read_config(path).get("weight_map"), dict) or not weight_map:
        raise FinetuneError(f'{path} is not an index of shards: it has no "weight_map".')
    return [path.parent / Path(name).name for name in sorted({*weight_map.values()})]


def find_weight_file(directory: Path) -> Path | None:
    return next(filter(Path.exists, (directory / name for pair in FORMATS for name in pair)), None)


def read_config(path: Path) -> Json:
    """Return the object in a JSON file, or an empty one if the file is missing."""
    try:
        config = read_json(path) if path.exists() else {}
    except ValueError as error:
        raise FinetuneError(f"{path} is not JSON: {error}.") from error
    return config if isinstance(config, dict) else {}


def read_tensors(shards: Iterable[Path], shapes_only: bool = False) -> Tensors:
    """Yield (key, float32 array) pairs lazily. `shapes_only` yields zero-cost placeholders."""
    for shard in shards:
        read = _read_safetensors if shard.suffix == ".safetensors" else _read_torch_tensors
        try:
            yield from read(shard, shapes_only)
        except pickle.UnpicklingError as error:
            raise FinetuneError(
                f"{shard} contains objects other than tensors, and reading it could run code.\n"
                "Save only the weights: torch.save(model.state_dict(), FILE)"
            ) from error
        except (SafetensorError, OSError, RuntimeError, EOFError) as error:
            cause = str(error).partition("\n")[0]
            message = f"{shard} is missing, truncated or not a checkpoint: {cause}"
            raise FinetuneError(message) from error


def rename_tensors(tensors: Tensors, rules: RenameRules) -> Tensors:
    """Yield the tensors that belong to the backbone, under the names of its Keras layers."""
    for key, tensor in tensors:
        if _IGNORED_TENSORS.search(name := _WRAPPER_PREFIXES.sub("", key)):
            continue
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        if fused := re.search(r"\w+(\|\w+)+", name):
            names = [name.replace(fused[0], component) for component in fused[0].split("|")]
            yield from zip(names, np.array_split(tensor, len(names)), strict=True)
        else:
            yield name, tensor


def _read_safetensors(shard: Path, shapes_only: bool) -> Tensors:
    with safe_open(shard, "np", backend="pread") as file:
        for key in file.keys():  # noqa: SIM118
            if shapes_only:
                yield key, np.broadcast_to(0, file.get_slice(key).get_shape())
            else:
                yield key, file.get_tensor(key).astype(np.float32, copy=False)


def _read_torch_tensors(shard: Path, shapes_only: bool) -> Tensors:
    torch = import_extra("torch", "torch")
    state: Any = torch.load(shard, map_location="meta" if shapes_only else "cpu", weights_only=True)
    if not isinstance(state, dict):
        raise RuntimeError("it is not a state dictionary")
    nested = map(state.get, ("state_dict", "model_state_dict", "model"))
    state = next((value for value in nested if isinstance(value, dict)), state)
    for key in list(state):
        if isinstance(x := state.pop(key), torch.Tensor):
            yield key, np.broadcast_to(0, x.shape) if shapes_only else x.detach().float().numpy()
