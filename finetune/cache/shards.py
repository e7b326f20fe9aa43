"""The disk cache: immutable HDF5 shards of rows, shared between processes, with LRU eviction.

    ROOT/KIND/KEY/CHECKSUM.h5   a shard, named by the hash of its bytes
    ROOT/KIND/KEY/CHECKSUM.bin  a whole file, such as an unpacked archive, evicted like a shard
    ROOT/leases/ID/             one running job: its lock, its pinned shards and its temporary files

KEY is the hash of everything that a row depends on apart from its image.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
import xxhash
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from finetune._internal.console import format_size, log, log_warning
from finetune._internal.files import compute_checksum
from finetune._internal.hdf5 import create_hdf5
from finetune.config.schema import CacheConfig
from finetune.errors import FinetuneError

KINDS = ("index", "photos", "features", "archives", "models")
SHARD_BYTES = 256 << 20
_HASH_GLOB = "[0-9a-f]" * 32
_INDEX_DTYPE = np.dtype([("key", "V16"), ("offset", "i8"), ("shape", "i4", 3), ("rank", "i1")])


def hash_value(value: Any) -> bytes:
    """Return a 16-byte hash of bytes, or of a JSON-serializable value."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return xxhash.xxh3_128_digest(data)


def get_cache_root(config: CacheConfig) -> Path:
    return Path(config.dir or os.environ.get("FINETUNE_CACHE") or user_cache_path("finetune"))


class Cache:
    """One job's lease on the cache directory. While it is open, no job evicts its shards."""

    def __init__(self, config: CacheConfig) -> None:
        self.config, self.root = config, get_cache_root(config)
        self.scratch = self.root / "leases" / uuid.uuid4().hex
        self._lock = FileLock(self.root / "cache.lock")
        self._lease = FileLock(self.scratch / "lease.lock")
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with self._lock:
                self.scratch.mkdir(parents=True)
                (self.scratch / "held").touch()
                self._lease.acquire()
                self._find_pinned_shards()
        except OSError as error:
            raise FinetuneError(
                f"cannot write to the cache directory {self.root}: {error.strerror}.\n"
                "Choose another with cache.dir=DIR."
            ) from error
        default_limit = min(20e9, (shutil.disk_usage(self.root).free + self.get_used_bytes()) / 4)
        self.budget = default_limit if config.max_gb is None else config.max_gb * 1e9
        # A job that only reads must not shrink a cache that others filled under a higher limit.
        self._enforces_budget = config.max_gb is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._lease.release()
            shutil.rmtree(self.scratch, ignore_errors=True)
            if self._enforces_budget:
                self.evict_shards(self.budget)  # this job's shards were pinned until now

    def list_shards(self, kinds: Iterable[str] = KINDS) -> dict[Path, os.stat_result]:
        with self._lock:
            paths = (path for kind in kinds for path in self.root.glob(f"{kind}/*/{_HASH_GLOB}.*"))
            return {path: path.stat() for path in paths}

    def get_used_bytes(self) -> int:
        return sum(stat.st_size for stat in self.list_shards().values())

    def pin_shard(self, shard: Path, temporary_path: Path | None = None) -> None:
        """Protect `shard` from eviction and touch it, after moving any `temporary_path` there."""
        with self._lock:
            if temporary_path:
                temporary_path.replace(shard)
                self._enforces_budget = True
            os.utime(shard)
            with (self.scratch / "held").open("a") as file:
                file.write(_get_pin_name(shard) + "\n")

    def get_or_create_file(self, kind: str, inputs: Any, write: Callable[[BinaryIO], None]) -> Path:
        """Return the file for `inputs`, calling `write` once. One over the budget is temporary."""
        directory = self.root / kind / hash_value(inputs).hex()
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "write.lock"):
            for path in directory.glob("*.bin"):
                with suppress(FileNotFoundError):
                    self.pin_shard(path)
                    if compute_checksum(path) == path.stem:
                        return path
                    path.unlink()
            temporary_path = self.scratch / uuid.uuid4().hex
            with temporary_path.open("wb") as file:
                write(file)
            if temporary_path.stat().st_size > self.budget:
                return temporary_path
            path = directory / f"{compute_checksum(temporary_path)}.bin"
            self.pin_shard(path, temporary_path)
        self.evict_shards(self.budget)
        return path

    def reserve_space(self, byte_count: int, description: str) -> bool:
        """Evict shards to fit `byte_count` more bytes, or return False if they cannot fit."""
        with self._lock:
            shards, pinned = self.list_shards(), self._find_pinned_shards()
            pinned_bytes = sum(
                shards[path].st_size for path in shards if _get_pin_name(path) in pinned
            )
            if byte_count and pinned_bytes + byte_count > self.budget:
                return False
            self.evict_shards(self.budget - byte_count)
        if byte_count > (free := shutil.disk_usage(self.root).free):
            raise FinetuneError(
                f"{description} need {format_size(byte_count)} in {self.root}, and "
                f"{format_size(free)} is free.\nFree space, lower cache.max_gb, or set cache.dir."
            )
        if byte_count:
            log.info(f"Caching {description}: about {format_size(byte_count)} in {self.root}")
        return True

    def evict_shards(self, limit: float) -> None:
        """Evict the least recently used shards that are not pinned, down to `limit` bytes."""
        with self._lock:
            shards, pinned = self.list_shards(), self._find_pinned_shards()
            total = sum(stat.st_size for stat in shards.values())
            for path in sorted(shards, key=lambda path: shards[path].st_mtime_ns):
                if total > limit and _get_pin_name(path) not in pinned:
                    path.unlink()
                    total -= shards[path].st_size

    def _find_pinned_shards(self) -> set[str]:
        """Return the names that running jobs have pinned, and delete the leases of dead jobs."""
        names: set[str] = set()
        for lease in (self.root / "leases").glob(_HASH_GLOB):
            try:
                with FileLock(lease / "lease.lock", timeout=0):
                    pass
                shutil.rmtree(lease, ignore_errors=True)
            except Timeout:
                names.update((lease / "held").read_text().split())
        return names


def has_cached_file(config: CacheConfig, kind: str, inputs: Any) -> bool:
    """Return whether `Cache.get_or_create_file` has stored a file for `inputs`."""
    return any((get_cache_root(config) / kind / hash_value(inputs).hex()).glob("*.bin"))


@contextmanager
def open_cache_or_temporary(config: CacheConfig) -> Iterator[Cache]:
    """Open the cache, or a temporary one if its directory is not writable."""
    with ExitStack() as stack:
        try:
            cache = Cache(config)
        except FinetuneError:
            directory = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
            cache = Cache(replace(config, dir=directory))
        yield stack.enter_context(cache)


def _get_pin_name(shard: Path) -> str:
    return f"{shard.parent.name}/{shard.stem}"


class _Location(NamedTuple):
    shard: Path
    offset: int
    shape: tuple[int, ...]


Batch = Sequence[tuple[bytes, np.ndarray]]


class ArrayStore:
    """A map from 16-byte keys to arrays of one dtype and up to three dimensions.

    `kind` is one of `KINDS`. `inputs` is everything else that the arrays depend on, as JSON.
    """

    def __init__(self, cache: Cache, kind: str, inputs: Any, dtype: str) -> None:
        self.cache, self.dtype = cache, np.dtype(dtype)
        self.directory = cache.root / kind / hash_value([inputs, dtype]).hex()
        self.directory.mkdir(parents=True, exist_ok=True)
        self._locations: dict[bytes, _Location] = {}
        self._open_shards: set[Path] = set()

    def __contains__(self, key: bytes) -> bool:
        return key in self._locations

    def find_missing_keys(self, keys: Iterable[bytes]) -> list[bytes]:
        """Open the shards that contain `keys`, and return the distinct keys that have no row."""
        requested = dict.fromkeys(key for key in keys if key not in self._locations)
        for shard in (
            sorted({*self.directory.glob("*.h5")} - self._open_shards) if requested else ()
        ):
            try:
                locations = _read_index(shard)
                if not requested.keys().isdisjoint(locations):
                    self.cache.pin_shard(shard)
                    if compute_checksum(shard) != shard.stem:
                        raise OSError("checksum")
                    self._locations |= locations
                    self._open_shards.add(shard)
            except FileNotFoundError:
                continue
            except OSError, KeyError, RuntimeError, TypeError, ValueError:
                log_warning(f"the cache file {shard} is damaged; its rows will be computed again.")
                shard.unlink(missing_ok=True)
        return [key for key in requested if key not in self._locations]

    def compute_missing_rows(
        self, keys: Iterable[bytes], compute: Callable[[list[bytes]], Iterable[Batch]]
    ) -> None:
        """Compute the missing rows. A concurrent process waits for them and reuses them."""
        if not (missing := self.find_missing_keys(keys)):
            return
        with FileLock(self.directory / "write.lock"):
            if missing := self.find_missing_keys(missing):
                batches = filter(None, compute(missing))
                for first in batches:
                    self._write_shard(chain([first], batches))

    def _write_shard(self, batches: Iterator[Batch]) -> None:
        """Write batches until the shard is full, leaving the rest in the iterator."""
        temporary_path, index, written_bytes = self.cache.scratch / uuid.uuid4().hex, [], 0
        with create_hdf5(temporary_path) as (shard, check_written):
            for position, batch in enumerate(batches):
                flat = np.concatenate([row.ravel() for _, row in batch], dtype=self.dtype)
                offset = shard.create_dataset(f"batches/{position}", data=flat).id.get_offset()
                for key, row in batch:
                    index.append((key, offset, (*row.shape, 0, 0)[:3], row.ndim))
                    offset += row.size * self.dtype.itemsize
                check_written()
                if (written_bytes := written_bytes + flat.nbytes) >= SHARD_BYTES:
                    break
            shard["index"] = np.array(index, _INDEX_DTYPE)
        path = self.directory / f"{compute_checksum(temporary_path)}.h5"
        self.cache.pin_shard(path, temporary_path)
        self._locations |= _read_index(path)
        self._open_shards.add(path)
        self.cache.evict_shards(self.cache.budget)

    def read(self, keys: Sequence[bytes]) -> list[np.ndarray]:
        """Read by file offset: h5py holds a global lock, and mapped pages count as memory."""
        locations = [self._locations[key] for key in keys]
        rows = [np.empty(location.shape, self.dtype) for location in locations]
        order = sorted(range(len(keys)), key=locations.__getitem__)
        for shard, positions in groupby(order, lambda position: locations[position].shard):
            with suppress(FileNotFoundError), shard.open("rb", buffering=0) as file:
                for position in positions:
                    file.seek(locations[position].offset)
                    if file.readinto(rows[position].data.cast("B")) != rows[position].nbytes:
                        break
                else:
                    continue
            raise FinetuneError(f"the cache file {shard} was changed while in use. Run again.")
        return rows


def _read_index(shard: Path) -> dict[bytes, _Location]:
    import h5py

    with h5py.File(shard, "r", locking=False) as file:
        index = file["index"][()]
    columns = (index[name].tolist() for name in ("key", "offset", "shape", "rank"))
    return {
        key: _Location(shard, offset, tuple(shape[:rank]))
        for key, offset, shape, rank in zip(*columns, strict=True)
    }
