"""Opening a source, and reading its image-level labels."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.cache.shards import Cache
from finetune.config.schema import DataConfig
from finetune.data.index import Index
from finetune.data.readers.arrays import (
    load_demo_index,
    read_arrays,
)
from finetune.data.readers.files.archives import extract_archive, extract_inner_archives, is_archive
from finetune.data.readers.files.tree import Tree, expand_glob
from finetune.data.readers.formats.by_suffix import is_table, open_table
from finetune.data.readers.formats.frames import is_frame, read_frame
from finetune.data.readers.layouts.selection import (
    EXPECTED_SOURCES,
    SHARD_SETTINGS,
    TABLE_SETTINGS,
    read_tree,
    reject_settings,
)
from finetune.data.readers.tables.image_table import ImageTable
from finetune.data.readers.tables.label_table import read_label_table
from finetune.data.readers.tables.resolver import PathResolver
from finetune.data.readers.tf_datasets import (
    has_tf_datasets,
    read_tf_datasets,
)
from finetune.data.readers.tfrecords import read_shards, read_tfds
from finetune.errors import FinetuneError

IN_MEMORY_SOURCE = "(arrays)"  # data.name in the saved config of a run on in-memory data


def is_demo(config: DataConfig) -> bool:
    return not config.path and not config.name


def read_labeled_index(config: DataConfig, cache: Cache, data: Any) -> tuple[Index, Tree]:
    """Return the index, and the tree that its sample names are relative to."""
    path, tree = Path(config.path or ""), Tree(str(Path.cwd()), config.exclude)
    unused: tuple[str, ...] = (*TABLE_SETTINGS, *SHARD_SETTINGS)
    if data is None and "submission" in path.name.lower() and is_table_file(path):
        raise FinetuneError(
            f"{path} is a submission template, and holds no labels.\n"
            "Set data.path to the training table, or to its directory."
        )
    if table := open_image_table(path if data is None else data, config, cache):
        index, tree, unused = read_label_table(table, config), table.resolver.tree, SHARD_SETTINGS
    elif isinstance(data, tuple | list) and len(data) == 2:
        index = read_arrays(data[0], data[1], cache.scratch)
    elif has_tf_datasets(data):
        index, unused = read_tf_datasets(data, config, cache.scratch), TABLE_SETTINGS
    elif data is not None:
        kind = type(data).__name__
        raise FinetuneError(
            f"expected a path, a DataFrame, a tf.data.Dataset or (images, labels), not {kind}."
        )
    elif config.name == IN_MEMORY_SOURCE:
        raise FinetuneError("this run used in-memory arrays. Pass them again from Python.")
    elif config.name:
        index, unused = read_tfds(config, cache.scratch), TABLE_SETTINGS
    elif is_demo(config):
        index = load_demo_index(cache.scratch)
    else:
        return _read_files(path, config, cache)
    if config.layout not in (None, "pooled", table and "table"):
        unused += ("layout",)
    reject_settings(config, (*unused, "label_pattern"), index.origin)
    return index, tree


def _read_files(path: Path, config: DataConfig, cache: Cache) -> tuple[Index, Tree]:
    reject_settings(config, ("images",), f"{path}, which is not a table")
    tree = extract_inner_archives(open_tree(path, config, cache, "data.path="), cache)
    is_file_or_glob = tree.root != str(path)
    if is_file_or_glob and tree.image_paths == [path.name]:
        raise FinetuneError(f"data.path={path} is a single image.\n{EXPECTED_SOURCES}")
    # Shards that data.path selects explicitly may have any file name.
    if is_file_or_glob and not tree.image_paths and not any(map(is_table, tree.included_paths)):
        reject_settings(config, (*TABLE_SETTINGS, "label_pattern"), str(path))
        index = read_shards(tree, tree.included_paths, config, cache.scratch)
    else:
        index = read_tree(tree, config, cache.scratch)
    return replace(index, origin=str(path)), tree


def open_tree(path: Path, config: DataConfig, cache: Cache, setting: str = "") -> Tree:
    """List a directory, a file, a glob pattern, an archive, or a path inside an archive."""
    if path.is_dir():
        return Tree(str(path), config.exclude)
    archives = (p for p in (path, *path.parents) if is_archive(p.name) and p.is_file())
    if archive := next(archives, None):
        members = extract_archive(str(archive), str(archive), cache)
        if (inner := path.relative_to(archive).as_posix()) in members:
            return Tree(str(path.parent), config.exclude, {path.name: members[inner]})
        root, prefix = str(path), "" if path == archive else f"{inner}/"
        files = {m.removeprefix(prefix): members[m] for m in members if m.startswith(prefix)}
    else:
        root, paths = (str(path.parent), [path.name]) if path.exists() else expand_glob(path)
        files = {relative: str(Path(root, relative)) for relative in paths}
    if not files and path != archive:
        raise FinetuneError(f"{setting}{path} does not exist.")
    return Tree(root, config.exclude, files)


def is_table_file(source: Any) -> bool:
    return isinstance(source, Path) and is_table(source.name) and source.is_file()


def open_image_table(source: Any, config: DataConfig, cache: Cache) -> ImageTable | None:
    """Return None unless `source` is a DataFrame or the path of a table."""
    if is_frame(source):
        table, directory = read_frame(source, cache.scratch), Path.cwd()
    elif is_table_file(source):
        table = open_table(str(source), str(source), config, cache.scratch)
        directory = source.parent
    else:
        return None
    directory = Path(config.images or directory)
    if (tree := open_tree(directory, config, cache, "data.images=")).root != str(directory):
        raise FinetuneError(f"data.images={directory} is not a directory or an archive.")
    return ImageTable.from_table(table, PathResolver(tree), config)
