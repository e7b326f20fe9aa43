"""The run directory: its files, its lock, the checks on resuming it, and `run=latest`."""

import csv
import io
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from itertools import count
from operator import itemgetter
from pathlib import Path

import yaml
from filelock import FileLock, Timeout
from omegaconf import DictConfig, OmegaConf

from finetune._internal import files
from finetune._internal.console import log_to_file
from finetune.cache.shards import get_cache_root, hash_value
from finetune.config.compose import escape_interpolations, load_recipe, to_absolute_path, to_config
from finetune.config.schema import CacheConfig, Config, list_settings
from finetune.data.dataset import Dataset
from finetune.data.targets import hash_regions
from finetune.errors import FinetuneError, format_list
from finetune.planning.plan import Plan

_HEADER = "# The settings of a finetune run.\n"
_COMPARED_COLUMNS = {
    "images": ["digest"],
    "labels": ["digest", "label"],
    "splits": ["digest", "split"],
}
_DIGEST_LENGTH = 32
# These change how a run is computed or profiled, but not its identity.
_INCIDENTAL_SETTINGS = (
    "cache.",
    "profile.",
    "devices",
    "tracker",
    "model.cost",
    "model.gain_in_16_bits",
)


class RunDirectory:
    """metrics.json is written last, so it marks a finished run. Only the chief's is `writable`."""

    def __init__(self, path: Path, writable: bool = True) -> None:
        self.path, self.writable = path, writable
        self.config, self.plan = path / "config.yaml", path / "plan.json"
        self.split, self.inputs = path / "split.csv", path / "inputs.json"
        self.state, self.log = path / "state.safetensors", path / "train.log"
        self.model, self.metadata = path / "model.keras", path / "model.json"
        self.learned, self.ood_head = path / "learned.npz", path / "unfamiliar.npz"
        self.predictions, self.unlabelled = path / "predictions.csv", path / "unlabelled.csv"
        self.label_issues, self.scores = path / "suspects.csv", path / "scores.npz"
        self.report, self.metrics = path / "report.html", path / "metrics.json"
        self._files = [v for v in vars(self).values() if isinstance(v, Path) and v != path]
        self.corrections = path / "corrections.csv"  # the user's file, which a run never writes

    @classmethod
    def create_unique(cls, path: Path) -> RunDirectory:
        """Create the first of path, path_2 and so on that no other process has created."""
        path.parent.mkdir(parents=True, exist_ok=True)
        for suffix in count(1):
            candidate = path.with_name(f"{path.name}_{suffix}") if suffix > 1 else path
            with suppress(FileExistsError):
                candidate.mkdir()
                break
        return cls(candidate)

    @property
    def finished(self) -> bool:
        return self.metrics.exists()

    def list_files(self) -> list[Path]:
        """Return the existing files that a run writes, and none that the user added."""
        return [path for path in (*self._files, self.path / "tensorboard") if path.exists()]

    def read_config(self) -> Config:
        with files.report_damage(self.config):
            saved = OmegaConf.load(self.config)
            if not isinstance(saved, DictConfig) or "clear" not in saved:
                raise ValueError("it ends before the last settings")
            return to_config(saved) if "preset" in saved else _migrate_format_1_config(saved)

    def read_plan(self) -> Plan | None:
        with files.report_damage(self.plan):
            return Plan.from_json(files.read_json(self.plan)) if self.plan.exists() else None

    def write_plan(self, plan: Plan) -> None:
        if self.writable:
            files.write_json(self.plan, plan.to_json())

    def has_config(self, config: Config) -> bool:
        """Return whether a run with these settings was started here."""
        return self._has_run_config() and not self._find_changed_settings(config)

    def _has_run_config(self) -> bool:
        return self.config.is_file() and self.config.read_bytes().startswith(_HEADER.encode())

    @contextmanager
    def acquire_lock(self, config: Config, plan: Plan) -> Iterator[None]:
        """Lock the directory for a new run, or for the same run to resume."""
        if not self.writable:
            yield
            return
        existing = [path.name for path in self._files if path.exists()]
        if existing and not self._has_run_config():
            raise self._create_conflict_error(f"other files ({format_list(existing)})")
        if self.finished:
            self._check_same_settings(config)
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise self._create_conflict_error("a run that is training right now") from None
        with lock:
            if self.state.exists():
                self._check_same_settings(config)
            for temporary_path in self.path.glob(f"{files.PARTIAL_PREFIX}*"):
                shutil.rmtree(temporary_path)
            self.plan.unlink(missing_ok=True)  # so that no kill leaves it beside other settings
            settings = yaml.safe_dump(escape_interpolations(asdict(config)), sort_keys=False)
            files.write_text(self.config, _HEADER + settings)
            self.write_plan(plan)
            with log_to_file(self.log):
                yield

    def _find_changed_settings(self, config: Config) -> list[str]:
        saved = {key: value for key, _, value in list_settings(self.read_config())}
        changed = (key for key, _, value in list_settings(config) if saved.get(key) != value)
        return [key for key in changed if not key.startswith(_INCIDENTAL_SETTINGS)]

    def _check_same_settings(self, config: Config) -> None:
        if changed := format_list(self._find_changed_settings(config), 4):
            raise self._create_conflict_error(f"a run with other settings ({changed})")

    def _create_conflict_error(self, contents: str) -> FinetuneError:
        return FinetuneError(
            f"{self.path} already holds {contents}.\n"
            "It is left as it is. Choose another directory with hydra.run.dir=DIR."
        )

    def record_inputs(self, dataset: Dataset, plan: Plan) -> None:
        """Record the run's inputs or, if it has results already, verify that they are the same."""
        checksums = _compute_input_checksums(dataset, plan)
        if not self.state.exists() and not self.finished:
            if self.writable:
                self.write_split(dataset)
                files.write_json(self.inputs, checksums)
            return
        rows = self.read_split_rows()
        out_of_fold = self.finished and all(row["split"] != "val" for row in rows)
        files.write_csv(text := io.StringIO(), _list_split_rows(dataset, out_of_fold))
        current = list(csv.DictReader(io.StringIO(text.getvalue())))
        for name, columns in _COMPARED_COLUMNS.items():
            get_cells = itemgetter(*columns)
            if sorted(map(get_cells, current)) != sorted(map(get_cells, rows)):
                raise self._create_conflict_error(f"a run on other {name}")
        with files.report_damage(self.inputs):
            recorded = files.read_json(self.inputs) if self.inputs.exists() else {}
        if changed := [name for name in recorded if recorded[name] != checksums.get(name)]:
            raise self._create_conflict_error(f"a run on other {' and '.join(changed)}")

    def write_split(self, dataset: Dataset, out_of_fold: bool = False) -> None:
        with files.open_text_output(self.split) as file:
            files.write_csv(file, _list_split_rows(dataset, out_of_fold))

    def read_split_rows(self) -> list[dict[str, str]]:
        with files.report_damage(self.split):
            rows = files.read_csv(self.split)
            if len(rows[-1]["digest"] or "") != _DIGEST_LENGTH:
                raise ValueError("its last row is incomplete")
        return rows

    def read_splits(self) -> dict[bytes, str]:
        return {bytes.fromhex(row["digest"]): row["split"] for row in self.read_split_rows()}

    def mark_latest(self, cache: CacheConfig) -> None:
        """Leave a pointer, so that `run=latest` also finds a run that was placed elsewhere."""
        for root in {get_cache_root(cache), get_cache_root(replace(cache, dir=None))}:
            with suppress(OSError):
                files.write_text(root / "latest", str(self.path))


def _list_split_rows(dataset: Dataset, out_of_fold: bool) -> Iterator[tuple[object, ...]]:
    """Yield the rows of split.csv. Images that are scored out of fold are training images."""
    yield "path", "label", "split", "digest"
    splits = ("train", "train" if out_of_fold else "val", "test")
    for split, samples in zip(splits, (dataset.train, dataset.val, dataset.test), strict=True):
        yield from ((s.name, str(s.target), split, s.digest.hex()) for s in samples)


def _compute_input_checksums(dataset: Dataset, plan: Plan) -> dict[str, str]:
    """Hash the inputs that affect the results but are in neither the settings nor split.csv."""
    groups = defaultdict(list)
    for sample in dataset.index.samples:
        if sample.group is not None:
            groups[sample.group].append(sample.digest.hex())
    backbone = plan.backbones[0]
    weight_files = [Path(path) for path in [backbone.model.path] if path]
    if backbone.checkpoint and backbone.model.weights and not backbone.checkpoint.weights.revision:
        weight_files = backbone.checkpoint.fetch_shards()
    inputs: dict[str, object] = {
        "groups": sorted(map(sorted, groups.values())),
        "unlabelled images": sorted(sample.digest.hex() for sample in dataset.unlabeled),
        "weights": [files.compute_checksum(path) for path in weight_files],
    }
    samples = dataset.index.samples
    if regions := [(s.digest.hex(), digest) for s in samples if (digest := hash_regions(s.target))]:
        inputs["masks or boxes"] = sorted(regions)
    return {name: hash_value(value).hex() for name, value in inputs.items()}


def _migrate_format_1_config(saved: DictConfig) -> Config:
    """Return the current settings that have the effect of those that format 1 stored."""
    saved.data.fit = saved.data.fit or ("crop" if saved.data.path or saved.data.name else "squash")
    saved.probe.l2 = None  # it was a penalty on another loss
    if not saved.recipe.stages:
        saved.recipe = asdict(load_recipe("tail"))
    elif all(stage.solve for stage in saved.recipe.stages):
        saved.augment = {}  # a probe ignored it
    return to_config(saved)


def find_run(
    name: str | os.PathLike[str], cache: CacheConfig, finished: bool = True
) -> RunDirectory:
    """Return the run at the path `name`, or the "latest". With `finished`, it must be complete."""
    if name == "latest":
        paths = [
            path.parent
            for pattern in ("runs/*", "sweeps/*/*")
            for path in Path.cwd().glob(f"{pattern}/config.yaml")
        ]
        with suppress(OSError):
            paths.append(Path(os.fsdecode((get_cache_root(cache) / "latest").read_bytes())))
        markers = [path / ("metrics.json" if finished else "config.yaml") for path in paths]
        if not (markers := [marker for marker in markers if marker.exists()]):
            raise FinetuneError("run=latest found no run. Train one, or name it with run=DIR.")
        name = max(markers, key=lambda marker: marker.stat().st_mtime_ns).parent
    directory = RunDirectory(to_absolute_path(name))
    if not directory.config.exists() and not directory.finished:
        raise FinetuneError(f"{directory.path} is not a run directory: it has no config.yaml.")
    if finished and not directory.finished:
        raise FinetuneError(
            f"{directory.path} is not finished. Continue it with the resume command."
        )
    return directory
