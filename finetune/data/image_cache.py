"""The image cache: images are identified by their content, decoded once, and read in batches."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import numpy as np
from PIL import Image

from finetune._internal.console import create_progress_bar, log
from finetune._internal.files import hash_file
from finetune._internal.parallel import map_in_parallel
from finetune.cache.shards import ArrayStore, Batch, Cache, hash_value
from finetune.data.images import errors
from finetune.data.images.decode import HEADER_SIZE, THUMBNAIL_SIZE, Decoder, ImageInfo, is_jpeg
from finetune.data.index import Index, Sample, Source, Span, open_source
from finetune.data.linking import group_by_key
from finetune.errors import FinetuneError

VERSION = 2  # Increment it when the decoder's output changes.
_SMALL_FILE_BYTES = 1 << 18


def identify_images(index: Index, decoder: Decoder, cache: Cache) -> Index:
    """Set each sample's digest, `ImageInfo` and DICOM patient. Unchanged files are not reread."""
    # A source that is not a file has an integer key, and its record is not cached.
    keys = [_hash_file_status(sample.source) or row for row, sample in enumerate(index.samples)]
    samples: dict[Any, Sample] = dict(zip(keys, index.samples, strict=True))
    failures: dict[Any, str] = {}

    def read_record(source: Source) -> np.ndarray:
        """Return the 16-byte digest, followed by the `ImageInfo` as JSON unless it is empty."""
        with errors.convert_decoding_errors():
            digest, header = _hash_content(source)
        info = ImageInfo() if is_jpeg(header) else decoder.read_info(source)
        text = "" if info == ImageInfo() else json.dumps(info)
        return np.frombuffer(digest + text.encode(), np.uint8)

    def read_records(keys: Sequence[Any]) -> Iterator[Batch]:
        return _map_sources(read_record, {key: samples[key] for key in keys}, failures, "Reading")

    options = [decoder.page, decoder.channels, decoder.window, decoder.version]
    store = ArrayStore(cache, "index", [VERSION, index.origin, *options], "uint8")
    store.compute_missing_rows((key for key in samples if isinstance(key, bytes)), read_records)
    stored_keys = [key for key in samples if key in store]
    records: dict[Any, np.ndarray] = dict(zip(stored_keys, store.read(stored_keys), strict=True))
    for batch in read_records([key for key in samples if isinstance(key, int)]):
        records.update(batch)

    index = _skip_failures(index, keys, failures)
    identified, identifiers = [], []
    for key, sample in zip((k for k in keys if k not in failures), index.samples, strict=True):
        record = records[key].tobytes()
        fields: list[Any] = json.loads(record[16:]) if record[16:] else []
        info = ImageInfo(*(tuple(field) if isinstance(field, list) else field for field in fields))
        identified.append(
            replace(
                sample,
                digest=record[:16],
                intensity_range=info.intensity_range,
                hiding_backgrounds=info.hiding_backgrounds,
            )
        )
        identifiers.append(info.identifiers)
    return replace(index, samples=_group_by_patient(identified, identifiers))


def _group_by_patient(samples: list[Sample], identifiers: Sequence[Sequence[str]]) -> list[Sample]:
    """Group scans by their first identifier that is not an anonymizer's constant for all scans.

    A group is named after its least digest, so the name reveals nothing about the patient.
    """
    counts = Counter(pair for hashes in identifiers for pair in enumerate(hashes))
    scan_count = sum(map(bool, identifiers))
    patients = [
        next((pair for pair in enumerate(hashes) if pair[1] and counts[pair] < scan_count), None)
        for hashes in identifiers
    ]
    digests = group_by_key((sample.digest for sample in samples), patients)
    names = {key: f"patient-{min(digests[key]).hex()[:12]}" for key in digests if key}
    return [
        replace(sample, group=names[patient]) if patient and sample.group is None else sample
        for sample, patient in zip(samples, patients, strict=True)
    ]


def _hash_file_status(source: Source) -> bytes:
    """Return a hash that changes whenever the file does, or b"" if `source` has no such hash."""
    if isinstance(source, Span) and source.immutable:
        return hash_value(repr(source).encode())
    if not isinstance(source, str):
        return b""
    try:
        stat = os.stat(source)  # noqa: PTH116
    except OSError, ValueError:
        return b""
    status = (source, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
    return hash_value(repr(status).encode())


def _hash_content(source: Source) -> tuple[bytes, bytes]:
    """Return the digest of `source`, and its header if it is an encoded image."""
    if isinstance(source, Image.Image):
        layout = (source.mode, source.size, source.getpalette())
        return hash_value(repr(layout).encode() + source.tobytes()), b""
    if isinstance(source, np.ndarray):
        return hash_value(repr((source.dtype, source.shape)).encode() + source.tobytes()), b""
    with open_source(source) as file:
        prefix = file.read(_SMALL_FILE_BYTES)
        file.seek(0)
        # For a small file, file_digest's 256 KB buffer costs more than reading and hashing it.
        digest = hash_value(prefix) if len(prefix) < _SMALL_FILE_BYTES else hash_file(file)
    return digest, prefix[:HEADER_SIZE]


def _map_sources[K, T](
    function: Callable[[Source], T], samples: Mapping[K, Sample], failures: dict[K, str], label: str
) -> Iterator[list[tuple[K, T]]]:
    """Yield batches of (key, result). An unreadable image's reason is added to `failures`."""

    def process_sample(key: K) -> tuple[K, T] | None:
        try:
            return key, function(samples[key].source)
        except errors.AmbiguousImageError as error:
            raise FinetuneError(f"{samples[key].name}: {error}") from error
        except errors.UnreadableImageError as error:
            failures[key] = str(error)
            return None

    with create_progress_bar(label, len(samples)) as bar:
        for batch in map_in_parallel(process_sample, samples):
            bar.update(len(batch))
            yield [result for result in batch if result]


def _skip_failures[K](index: Index, keys: Sequence[K], failures: Mapping[K, str]) -> Index:
    """Move the samples whose keys are in `failures` to `Index.skipped`."""
    pairs = list(zip(keys, index.samples, strict=True))
    skipped = {sample.name: failures[key] for key, sample in pairs if key in failures}
    samples = [sample for key, sample in pairs if key not in failures]
    return replace(index, samples=samples, skipped=index.skipped | skipped)


@dataclass(frozen=True)
class ImageCache:
    """Reads decoded images from the cache, or decodes them if they exceeded its budget."""

    decoder: Decoder
    cache_inputs: list[Any]  # everything that the pixels depend on, apart from each sample's key
    _pixels: ArrayStore
    _thumbnails: ArrayStore
    is_uncached: bool = False  # whether some images are decoded on every read

    def get_key(self, sample: Sample) -> bytes:
        """The key includes the intensity range and the background only where they affect pixels."""
        intensity_range = sample.intensity_range and self.decoder.levels
        background = None if sample.hiding_backgrounds is None else self.decoder.background
        if intensity_range or background:
            return hash_value([sample.digest.hex(), intensity_range, background])
        return sample.digest

    def read_scaled(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        keys = [self.get_key(sample) for sample in samples]
        stored = iter(self._pixels.read([key for key in keys if key in self._pixels]))
        return [
            next(stored) if key in self._pixels else self.decoder.decode_scaled(sample.source)
            for key, sample in zip(keys, samples, strict=True)
        ]

    def read_centered(self, samples: Sequence[Sample]) -> np.ndarray:
        return np.stack([*map(self.decoder.geometry.crop_center, self.read_scaled(samples))])

    def read_thumbnails(self, samples: Sequence[Sample]) -> np.ndarray:
        rows = self._thumbnails.read([self.get_key(sample) for sample in samples])
        return np.array(rows, np.uint8).reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)


def open_image_cache(index: Index, decoder: Decoder, cache: Cache) -> tuple[ImageCache, Index]:
    """Decode the uncached images. The returned index lists those that fail as `skipped`."""
    inputs = [VERSION, decoder.to_json() | {"levels": None, "background": None}]
    pixels = ArrayStore(cache, "photos", inputs, "uint8")
    thumbnails = ArrayStore(cache, "index", ["thumbnails", THUMBNAIL_SIZE, inputs], "uint8")
    image_cache = ImageCache(decoder, inputs, pixels, thumbnails)
    sample_keys = [image_cache.get_key(sample) for sample in index.samples]
    samples = dict(zip(sample_keys, index.samples, strict=True))
    failures: dict[bytes, str] = {}
    new_thumbnails: dict[bytes, np.ndarray] = {}

    def decode_images(keys: Sequence[bytes]) -> Iterator[Batch]:
        selected = {key: samples[key] for key in keys}
        for batch in _map_sources(decoder.decode, selected, failures, "Decoding"):
            new_thumbnails.update((key, thumbnail) for key, (_, thumbnail) in batch)
            yield [(key, scaled) for key, (scaled, _) in batch]

    def compute_thumbnails(keys: Sequence[bytes]) -> Iterator[Batch]:
        # This also finds unreadable files before training when the pixels are not cached.
        for _ in decode_images([k for k in keys if k not in new_thumbnails and k not in failures]):
            pass
        rows = ((key, new_thumbnails[key]) for key in keys if key in new_thumbnails)
        return batched(rows, 1024, strict=False)

    missing, geometry = pixels.find_missing_keys(samples), decoder.geometry
    bytes_per_image = 3 * math.prod(geometry.resized_shape) * (1.4 if geometry.fit == "crop" else 1)
    if not missing:
        log.info(f"All {len(samples):,} decoded images are cached.")
    elif cache.reserve_space(
        int(len(missing) * bytes_per_image), f"{len(missing):,} decoded images"
    ):
        pixels.compute_missing_rows(missing, decode_images)
    else:
        log.info("The decoded images would exceed cache.max_gb, so they are decoded on every read.")
        image_cache = replace(image_cache, is_uncached=True)
    thumbnails.compute_missing_rows(samples, compute_thumbnails)
    return image_cache, _skip_failures(index, sample_keys, failures)
