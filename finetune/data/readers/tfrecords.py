"""TFRecord shards, and TensorFlow Datasets, whose prepared files are such shards."""

import gzip
import re
import uuid
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from finetune._internal.parallel import map_in_parallel
from finetune._internal.tensorflow_setup import load_tensorflow
from finetune.config.schema import DataConfig
from finetune.data.index import SPLIT_NAMES, Index, Sample, Span, normalize_class_name
from finetune.data.readers.cells import Label, decode_label_matrix, serialize_labels, to_text
from finetune.data.readers.files.archives import materialize_file, validate_expansion
from finetune.data.readers.files.naming import format_splits, parse_splits, resolve_split
from finetune.data.readers.files.tree import File, Tree, read_prefix
from finetune.errors import FinetuneError, format_list, import_extra

_SHARD_NAME = re.compile(r"\.(tfrecords?|tfrec|records?)(-|\.gz$|$)|-\d+-of-\d+(\.gz)?$", re.I)
_IMAGE_KEYS = ("image", "image/encoded", "image_raw", "img", "encoded")
_LABEL_KEYS = ("image/class/text", "label", "image/class/label", "class", "target", "labels")
_HEADER_BYTES, _FOOTER_BYTES = 12, 4  # the length and checksums around each record


class Shard(NamedTuple):
    name: str
    file: File
    split: str | None


def is_shard(path: str) -> bool:
    return bool(_SHARD_NAME.search(path))


def read_shards(
    tree: Tree, paths: Sequence[str], config: DataConfig, scratch: Path, labeled: bool = True
) -> Index:
    """A shard's split comes from its file name, or else from its directory's name."""
    root_split = SPLIT_NAMES.get(Path(tree.root).name.lower())
    splits = parse_splits(name for path in paths for name in path.split("/"))
    shards = []
    for path in paths:
        split = next(filter(None, map(splits.get, reversed(path.split("/")))), root_split)
        shards.append(Shard(tree.get_name(path), tree.files[path], resolve_split(split)))
    return _read_records(tree.root, shards, config, scratch, labeled)


def read_tfds(config: DataConfig, scratch: Path) -> Index:
    load_tensorflow()
    tfds = import_extra("tensorflow_datasets", "tfds")
    builder = _load_builder(tfds, config)
    features = builder.info.features
    image, label = builder.info.supervised_keys or ("image", "label")
    image, label = config.image_key or image, config.label_key or label
    if label not in features or not isinstance(features[label], tfds.features.ClassLabel):
        raise FinetuneError(
            f'{config.name} has no class label "{label}". Its features: '
            f"{format_list(features.keys())}.\nChoose one with data.label_key=NAME."
        )
    splits = parse_splits(name for name in builder.info.splits if name in SPLIT_NAMES)
    shards = [
        Shard(str(path), str(path), splits.get(name))
        for name in builder.info.splits
        if name in splits or len(builder.info.splits) == 1
        for path in builder.info.splits[name].filepaths
    ]
    keys = DataConfig(image_key=image, label_key=label, classes=list(features[label].names))
    return _read_records(str(config.name), shards, keys, scratch)


def _load_builder(tfds: Any, config: DataConfig) -> Any:
    """Open a prepared dataset by its directory, since a lookup by name uses the network."""
    root = Path(config.data_dir or tfds.core.constants.DATA_DIR) / str(config.name).split(":")[0]
    version = str(config.name).partition(":")[2] or "*.*.*"
    on_disk = [path.parent for path in root.glob(f"{version}/dataset_info.json")]
    try:
        if on_disk:
            latest = max(on_disk, key=lambda path: tfds.core.Version(path.name))
            return tfds.builder_from_directory(latest)
        builder = tfds.builder(config.name, data_dir=config.data_dir)
        builder.download_and_prepare()
        return builder
    except Exception as error:  # TFDS has no common base class for its failures
        raise FinetuneError(
            f"TensorFlow Datasets could not provide {config.name}: {str(error).splitlines()[0]}\n"
            "Check the name and the network, or point data.data_dir at a prepared copy."
        ) from error


def _read_records(
    origin: str, shards: Sequence[Shard], config: DataConfig, scratch: Path, labeled: bool = True
) -> Index:
    def read_shard(shard: Shard) -> list[tuple[Sample, list[Any] | None]]:
        records: list[tuple[Sample, list[Any] | None]] = []
        for index, (features, span) in enumerate(_parse_records(shard, config.image_key, scratch)):
            values = None
            if labeled and (shard.split != "test" or label_keys.intersection(features)):
                values = _get_feature(features, "label", config.label_key, shard.name)
            records.append((Sample(f"{shard.name}#{index}", span, None, shard.split), values))
        return records

    load_tensorflow()
    label_keys = {config.label_key, *_LABEL_KEYS}
    records = [record for [chunk] in map_in_parallel(read_shard, shards, 1) for record in chunk]
    rows = [values for _, values in records if values is not None]
    decoded = _decode_labels(rows, config.classes, origin)
    labels = iter(serialize_labels(decoded))
    samples = [s if values is None else replace(s, label=next(labels)) for s, values in records]
    classes = config.classes and [*map(normalize_class_name, config.classes)]
    are_codes = classes or all(isinstance(value, int) for row in rows for value in row)
    free_text = not are_codes or any(isinstance(label, list) for label in decoded)
    splits = format_splits(dict.fromkeys(shard.split for shard in shards))
    layout = f"{splits}; records of {len(shards):,} shards"
    return Index(origin, samples, classes, free_text, layout)


def _parse_records(
    shard: Shard, image_key: str | None, scratch: Path
) -> Iterator[tuple[Any, Span]]:
    """Yield each record's features, and the location of its encoded image."""
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    try:
        path = _decompress_shard(shard.name, materialize_file(shard.file, scratch), scratch)
        batches = tf.data.TFRecordDataset(path).batch(64).as_numpy_iterator()
        for offset, record in zip(_scan_offsets(path), chain.from_iterable(batches), strict=True):
            features = tf.train.Example.FromString(record).features.feature
            images = _get_feature(features, "image", image_key, shard.name)
            if len(images) != 1 or not isinstance(image := images[0], bytes):
                raise FinetuneError(f"{shard.name} holds no encoded image under data.image_key.")
            yield features, Span(path, offset + record.find(image), len(image))
    except (tf.errors.DataLossError, DecodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise FinetuneError(f"{shard.name} is truncated or is not a TFRecord file.") from error


def _decompress_shard(name: str, path: Path, scratch: Path) -> str:
    """Records are later read by offset, which gzip does not allow."""
    if read_prefix(str(path), 3) != b"\x1f\x8b\x08":
        return str(path)
    with gzip.open(path) as source, (scratch / uuid.uuid4().hex).open("wb") as target:
        while target.write(source.read(1 << 20)):
            validate_expansion(name, path.stat().st_size, target.tell(), remedy="Decompress it.")
    return target.name


def _scan_offsets(path: str) -> list[int]:
    """Return each record's offset. TensorFlow would allocate any length that a header claims."""
    offsets, end, file_size = [], 0, Path(path).stat().st_size
    with Path(path).open("rb") as file:
        while file.seek(end) < file_size:
            offsets.append(end + _HEADER_BYTES)
            length = int.from_bytes(file.read(8), "little")
            end += _HEADER_BYTES + length + _FOOTER_BYTES
            if not length or end > file_size:
                raise EOFError
    return offsets


def _get_feature(features: Any, role: str, explicit: str | None, path: str) -> list[Any]:
    for key in [explicit] if explicit else _IMAGE_KEYS if role == "image" else _LABEL_KEYS:
        if key in features:
            kind = features[key].WhichOneof("kind")
            values = getattr(features[key], kind).value if kind else []
            return [*(map(np.float32, values) if kind == "float_list" else values)]
    raise FinetuneError(
        f"{path} has no known {role} feature. Its keys: {format_list(sorted(features), 20)}.\n"
        f"Choose one with data.{role}_key=KEY."
    )


def _decode_labels(rows: list[list[Any]], classes: list[str] | None, origin: str) -> list[Label]:
    def format_label(value: Any) -> str:
        if isinstance(value, int) and value < 0:
            return ""
        if not classes or isinstance(value, bytes):
            return to_text(value)
        if value not in range(len(classes)):
            raise FinetuneError(
                f"{origin} has the label {value}, but data.classes has {len(classes)} names."
            )
        return normalize_class_name(classes[int(value)])

    if all(len(row) < 2 for row in rows):
        return [format_label(row[0]) or None if row else None for row in rows]
    names = classes if classes and len(classes) == len(rows[0]) else None
    labels = decode_label_matrix(rows, names)
    return labels or [[*filter(None, map(format_label, row))] for row in rows]
