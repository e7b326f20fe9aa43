"""Downloads from huggingface.co. Nothing is requested that the local cache already has."""

from pathlib import Path
from typing import Any

from tqdm import tqdm

from finetune._internal.console import log
from finetune.backbones import checkpoints
from finetune.backbones.checkpoints import CONFIG, FORMATS, PREPROCESSOR, list_shards
from finetune.errors import FinetuneError


class HubAccessError(FinetuneError):
    """The hub is reachable, but responded with 401, 403 or 404."""


class _DisabledProgressBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def fetch_configs(repository: str, revision: str | None) -> Path:
    """Return the snapshot directory with the configuration files. Its name is the commit hash."""
    if _has_configs(directory := _get_snapshot_directory(repository, revision)):
        return directory
    try:
        return _download(repository, revision, [CONFIG, PREPROCESSOR], _DisabledProgressBar)
    except FinetuneError as error:
        # A download by commit, as for the built-in models, does not record the main branch.
        candidates = [directory] if revision or directory.exists() else directory.parent.glob("*")
        if isinstance(error, HubAccessError) or not (cached := [*filter(_has_weights, candidates)]):
            raise
    newest = max(cached, key=lambda snapshot: snapshot.stat().st_mtime_ns)
    log.info(f"huggingface.co is unreachable. Using the cached {repository} at {newest.name[:8]}.")
    return newest


def fetch_weights(repository: str, revision: str | None) -> Path:
    """Return the snapshot directory with the weights, of which only one format is downloaded."""
    if _has_weights(directory := _get_snapshot_directory(repository, revision)):
        return directory
    log.info(f"Downloading {repository} from huggingface.co")
    for single_file, index_file in FORMATS:
        directory = _download(repository, revision, [CONFIG, PREPROCESSOR, single_file, index_file])
        if _has_weights(directory):
            return directory
        if (directory / index_file).exists():
            return _download(repository, directory.name, [s.name for s in list_shards(directory)])
    raise FinetuneError(
        f"{repository} contains neither {FORMATS[0][0]} nor {FORMATS[1][0]}.\n"
        "Copy its weights to this machine and add model.weights=FILE."
    )


def _has_configs(directory: Path) -> bool:
    # Transformers caches a model without the file that specifies its preprocessing.
    config = checkpoints.read_config(directory / CONFIG)
    return "architecture" in config or (bool(config) and (directory / PREPROCESSOR).exists())


def _has_weights(directory: Path) -> bool:
    weight_file = checkpoints.find_weight_file(directory)
    return weight_file is not None and all(shard.exists() for shard in list_shards(weight_file))


def _get_snapshot_directory(repository: str, revision: str | None) -> Path:
    """Follow the hub's documented cache layout; its lookup function imports an HTTP client."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    reference = root / "refs" / (revision or "main")
    return root / "snapshots" / (reference.read_text() if reference.is_file() else reference.name)


def _download(repository: str, revision: str | None, names: list[str], bar: Any = None) -> Path:
    from huggingface_hub import snapshot_download

    kwargs: dict[str, Any] = {"revision": revision, "allow_patterns": names, "tqdm_class": bar}
    try:
        return Path(snapshot_download(repository, **kwargs))
    except Exception as error:  # hub, HTTP and disk errors have no common base class
        raise _translate_error(repository, revision, error) from error


def _translate_error(repository: str, revision: str | None, error: BaseException) -> FinetuneError:
    from huggingface_hub import errors

    while error.__cause__ and isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__
    log_in = "log in with `hf auth login`"
    reasons = {
        errors.GatedRepoError: f"it is gated. Accept its terms on huggingface.co, and {log_in}",
        errors.RepositoryNotFoundError: f"there is no such repository. If it is private, {log_in}",
        errors.RevisionNotFoundError: f"it has no revision {revision}",
        errors.OfflineModeIsEnabled: "they are not on disk, and HF_HUB_OFFLINE sets offline mode",
    }
    matches = (reason for error_type, reason in reasons.items() if isinstance(error, error_type))
    reason = next(matches, " ".join(str(error).split()) or type(error).__name__)
    status = getattr(getattr(error, "response", None), "status_code", None)
    return (HubAccessError if status in (401, 403, 404) else FinetuneError)(
        f"cannot get the weights {repository}: {reason.rstrip('.')}.\n"
        "Or copy its config.json and model.safetensors to this machine and add model.weights=FILE."
    )
