"""Selection of the source of labels in a directory: class directories, tables or file names.

One rule governs the choice: a file that refers to most of the images is used, or named in an
error. It is only left out, and reported, if it cannot change the labels or the splits.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from finetune.config.schema import DataConfig
from finetune.data.index import Index
from finetune.data.readers.cells import is_number
from finetune.data.readers.files.masks import find_masks
from finetune.data.readers.files.tree import File, Tree, get_parent
from finetune.data.readers.formats.by_suffix import is_table
from finetune.data.readers.layouts import annotations, table_joins
from finetune.data.readers.layouts.annotations import Annotation, Coverage, is_irrelevant
from finetune.data.readers.layouts.class_directories import read_class_directories
from finetune.data.readers.layouts.file_names import read_file_names
from finetune.data.readers.layouts.splits import Directory, find_splits
from finetune.data.readers.layouts.table_discovery import describe_table, find_tables
from finetune.data.readers.tables.image_table import ImageTable
from finetune.data.readers.tfrecords import is_shard, read_shards
from finetune.errors import FinetuneError, format_list

TABLE_SETTINGS = ("images", "image_column", "label_column", "split_column")
SHARD_SETTINGS = ("image_key", "label_key", "classes")
EXPECTED_SOURCES = "Expected a directory for each class, a label table, or TFRecord shards."
# Directory names such as `video_2` or `patient_001_node_4`, which are unlikely to be classes.
_IDENTIFIER = re.compile(
    r"(patient|case|study|vid(eo)?|clip|seq(uence)?|cam(era)?|task|job)[\W_]*\d+"
    r"([\W_]+[a-z]+[\W_]*\d+)*",
    re.I,
)
# Pascal VOC's lists of flags for each class or person, which look like label tables.
_VOC_LIST = re.compile(r"ImageSets/(Action/|Layout/|Main/\w+_(train|val|trainval|test)\.txt)")
_ORIGIN_HEADER = re.compile(r"site|hospital|cent(er|re)|source|camera|batch|folder|dir", re.I)


class UnlabeledError(FinetuneError):
    """No table gives labels, and neither do the directories. There may be masks or boxes."""


class _NoLabelsError(UnlabeledError):
    """No directory, table or file name gives labels."""


def read_tree(tree: Tree, config: DataConfig, scratch: Path) -> Index:
    """Read the image files of `tree` or, if they have no labels, its TFRecord shards."""
    shards = [*filter(is_shard, tree.other_paths)]
    if not shards or not (config.layout == "shards" or _has_settings(config, SHARD_SETTINGS)):
        reject_settings(config, SHARD_SETTINGS, tree.root, UnlabeledError)
        if config.layout == "shards":
            raise FinetuneError(f"data.layout=shards, but {tree.root} contains no TFRecord shards.")
        try:
            return _DirectoryReader(tree, config, scratch).read_index()
        except _NoLabelsError:
            if not shards:
                raise
    reject_settings(config, (*TABLE_SETTINGS, "label_pattern"), tree.root)
    return read_shards(tree, shards, config, scratch)


def reject_settings(
    config: DataConfig, keys: tuple[str, ...], origin: str, error: type[Exception] = FinetuneError
) -> None:
    for key in keys:
        if value := getattr(config, key):
            raise error(f"data.{key}={value} has no effect on {origin}. Remove it.")


def _has_settings(config: DataConfig, keys: tuple[str, ...]) -> bool:
    return any(getattr(config, key) for key in keys)


def _is_metadata(path: str) -> bool:
    return "metadata" in path.lower() or annotations.is_label_file_name(path)


def _get_explicit_source(config: DataConfig) -> str | None:
    """Return "table", "names" or "classes" if the settings state where the labels are."""
    is_table_source = config.layout == "table" or _has_settings(config, TABLE_SETTINGS)
    if config.layout == "names" or config.label_pattern:
        if is_table_source:
            raise FinetuneError("the settings ask for labels from both a table and file names.")
        return "names"
    if is_table_source:
        return "table"
    return "classes" if config.layout in ("classes", "subfolders") else None


class _DirectoryReader:
    """Classifies the files of a tree as images, masks, tables and unused annotations."""

    def __init__(self, tree: Tree, config: DataConfig, scratch: Path) -> None:
        self.tree, self.config, self.explicit = tree, config, _get_explicit_source(config)
        self.masks = masks = find_masks(tree)
        root = Directory.from_paths([path for path in tree.image_paths if path not in masks])
        layout = "table" if self.explicit == "table" else config.layout
        self.splits = find_splits(root, tree.root, layout)
        self.coverage = coverage = Coverage(self.splits)

        paths = [p for p in tree.other_paths if not is_irrelevant(p) and not is_shard(p)]
        paths = [path for path in paths if tree.get_name(path) != config.corrections]
        paths = [*filterfalse(_VOC_LIST.search, paths)]
        self.unused = [*annotations.find_sidecars(tree, paths, coverage)]
        sidecars = {path for annotation in self.unused for path in annotation.paths}
        paths = [path for path in paths if path not in sidecars]
        # A row's stem must resolve to the image, not to its mask.
        members = {path: file for path, file in tree.files.items() if path not in masks}
        image_tree = replace(tree, members=members) if masks else tree
        self.tables, others = find_tables(image_tree, paths, coverage, config, scratch)
        if masks or self.unused:  # the indices in their class list may be the names of a few images
            is_list = annotations.is_class_list
            self.tables = [
                t for t in self.tables if not is_list(t.path) or coverage.covers_table(t)
            ]
        self.table_errors = [*filter(None, others.values())]
        self.unmatched_tables = [*filter(is_table, others)]
        self.unused += annotations.scan_files(tree, others, coverage)
        # A trimap outlines an image's one subject, so it implies image-level classes.
        mask_paths = sorted(path for path in masks if "trimap" not in path.lower())
        if mask_paths and coverage.covers_count(len(mask_paths)):
            self.unused.append(Annotation(mask_paths, "segmentation masks"))

    def read_index(self) -> Index:
        try:
            return self._merge_sources()
        except FinetuneError as error:
            has_labels = any(
                table.label_columns and not table.region_format for table in self.tables
            )
            if has_labels or self.explicit or isinstance(error, UnlabeledError):
                raise
            raise UnlabeledError(str(error)) from error

    def _merge_sources(self) -> Index:
        """Read the labels, then merge the splits and attributes of the other tables."""
        index, label_tables = self._read_labels()
        index, split_files = table_joins.merge_splits(index, self.tables, label_tables, self.config)
        self.unused = sorted(self.unused + split_files, key=lambda a: not a.may_hold_splits)
        has_splits = any(s.label and s.split in ("val", "test") for s in index.samples)
        may_hold_splits = any(annotation.may_hold_splits for annotation in self.unused)
        if may_hold_splits and not has_splits and self.config.layout in (None, "parts"):
            override = "create new splits with data.layout=pooled"
            raise FinetuneError(self._describe_annotations(self.unused, [], override))
        other_tables = [table for table in self.tables if table not in label_tables]
        return self._report_unused(table_joins.merge_attributes(index, other_tables, self.config))

    def _read_labels(self) -> tuple[Index, list[ImageTable]]:
        """Try class directories, tables, then file names. Also return the tables that were used."""
        tree, splits, config, explicit = self.tree, self.splits, self.config, self.explicit
        inferred = listed = None  # from directory or file names, and from tables
        errors = [*self.table_errors]
        try:
            if explicit in (None, "classes"):
                inferred = read_class_directories(tree, splits, config)
        except FinetuneError as error:  # a table may still give the labels
            errors.append(error)
        try:
            if explicit in (None, "table"):
                listed = table_joins.read_table_labels(tree, self.tables, splits, config)
        except FinetuneError as error:
            errors.append(error)
        classes = {s.label for s in inferred.samples if s.label} if inferred else set()
        is_guess = len(classes) < 2 or all(map(_IDENTIFIER.fullmatch, classes))
        if listed and is_guess:
            inferred = None
        elif explicit == "names" or not (explicit or inferred or errors):
            inferred = read_file_names(tree, splits, config)
        elif is_guess and len(classes) > 1:  # a table may refer to the images by several columns
            paths = set(self.unmatched_tables) - {a.paths[0] for a in self.unused}
            self.unused += [Annotation([p], "table") for p in sorted(paths) if _is_metadata(p)]

        for table in self.tables:
            is_unused = not listed if table.label_columns else table.error or table.region_format
            if is_unused and self.coverage.covers_table(table):
                self.unused.append(describe_table(table))
        label_tables = [table for table in self.tables if table.label_columns]
        if inferred and listed:
            return _merge_labels(inferred, listed, label_tables), []
        if inferred:
            if not explicit:
                self._validate_inferred_labels(inferred, is_guess)
            return inferred, []
        if listed and not self.table_errors:
            return listed, label_tables
        files = [annotation for annotation in self.unused if annotation.format != "table"]
        if not errors:
            raise _NoLabelsError(self._describe_missing_labels(files))
        note = f"\n{tree.root} also has annotations that cannot be read as labels: "
        note = f"{note}{format_list(files, 3)}." if files else ""
        # Where the directories are ambiguous, the last error is the table's.
        message = "\n".join(dict.fromkeys(map(str, (errors[0], errors[-1]))))
        raise FinetuneError(message + note) from errors[0]

    def _validate_inferred_labels(self, index: Index, is_guess: bool) -> None:
        """Raise if an unused file may hold the labels, unless a column confirms the classes."""
        if not (blocking := [a for a in self.unused if is_guess or a.may_hold_labels]):
            return
        for source in self.tables:
            for column in source.other_columns:
                if not _ORIGIN_HEADER.search(source.table.header[column]):
                    classes = _match_labels(index, source.get_cells_by_name(column)) or {}
                    if len(classes) == len(set(classes.values())) > 1:
                        return
        layout = "names" if "from file names" in index.layout else "classes"
        labels = format_list(dict.fromkeys(s.label for s in index.samples if s.label), 4)
        override = f"use the classes {labels} with data.layout={layout}"
        raise FinetuneError(self._describe_annotations(blocking, self.tables, override))

    def _report_unused(self, index: Index) -> Index:
        tree, layout = self.tree, index.layout
        used = {sample.source for sample in index.samples if isinstance(sample.source, File)}
        unused_paths = [path for path in tree.image_paths if tree.files[path] not in used]
        files = [a for a in self.unused if a.paths[0] not in self.masks]
        if files := [annotation for annotation in files if annotation.paths[0] not in layout]:
            layout += f"; left out {format_list(files, 3)}"
        if masks := self.masks.intersection(unused_paths):
            layout += f"; left out {len(masks):,} masks such as {min(masks)}"
        if images := [path for path in unused_paths if path not in masks]:
            parents = format_list(dict.fromkeys(get_parent(path) or path for path in images), 3)
            layout += f"; left out {len(images):,} images that have no label or split ({parents})"
        ignored = [*images, *filterfalse(is_table, tree.other_paths)]
        return replace(index, layout=layout, ignored=[*map(tree.get_name, ignored)])

    def _describe_annotations(
        self, files: list[Annotation], tables: list[ImageTable], override: str
    ) -> str:
        remedy = "Convert them to a table with the columns path,label,split"
        if {a.paths[0] for a in files} & {table.path for table in tables if table.error}:
            remedy = "If a column holds the labels, set data.label_column to its name or number"
        return (
            f"{self.tree.root} has annotations that cannot be read as image-level labels or "
            f"splits: {format_list(files, 4)}.\n{remedy}. "
            f"To ignore them, set data.exclude=PATTERN, or {override}."
        )

    def _describe_missing_labels(self, files: list[Annotation]) -> str:
        root, images, column = self.tree.root, self.tree.image_paths, self.config.label_column
        if not images:
            return f"{root} contains no images.\n{EXPECTED_SOURCES}"
        if files and not column:
            override = "give a rule for the file names with data.label_pattern=REGEX"
            return self._describe_annotations(files, self.tables, override)
        if self.tables:
            expected = f'column "{column}"' if column else "label column"
            return (
                f"{root} has no {expected} in {format_list((t.path for t in self.tables), 3)}.\n"
                "Set data.label_column to its name, or to its number if the table has no header."
            )
        if self.explicit == "table":
            return (
                f"{root} contains no table that names its images.\n"
                "Set data.path to the table, or remove the table settings."
            )
        return (
            f"{root} has {len(images):,} images such as {images[0]}, but no class "
            "directories, label table or classes in the file names.\n"
            "Give a table with data.path=labels.csv, or a rule for the names such as "
            "data.label_pattern='^([a-z]+)_', or use the directories with data.layout=classes."
        )


def _merge_labels(index: Index, listed: Index, tables: Sequence[ImageTable]) -> Index:
    """Label the unlabeled samples of `index` from `listed`, which must agree with its classes."""
    paths = format_list((table.path for table in tables), 3)
    values = {row.name: row.label for row in listed.samples if row.label}
    classes = {sample.label: sample.label for sample in index.samples if sample.label}
    if (matched := _match_labels(index, values)) is None:
        raise FinetuneError(
            f"the labels in {index.origin} could be those of {paths} "
            f"({format_list(dict.fromkeys(values.values()), 4)}), or the directory names "
            f"({format_list(classes, 4)}).\nChoose with data.layout=table or data.layout=classes."
        )
    classes |= matched
    labels = {name: classes[value] for name, value in values.items() if value in classes}
    samples = [
        replace(s, label=labels[s.name]) if not s.label and s.name in labels else s
        for s in index.samples
    ]
    source = f", not from {paths}" if samples == index.samples else f" and {paths}"
    return replace(index, samples=samples, layout=index.layout + source)


def _match_labels(index: Index, values: Mapping[str, str | None]) -> dict[str, str] | None:
    """Map each value, given by image name, to its class in `index`. None if they disagree."""
    labeled = (sample for sample in index.samples if sample.label)
    pairs = Counter((value, str(s.label)) for s in labeled if (value := values.get(s.name)))
    classes = dict(pairs.keys())
    # A number that the classes divide into ranges also agrees with them.
    is_binned = all(map(is_number, classes)) and 2 * len(classes) <= pairs.total()
    is_one_to_one = len(set(classes.values())) == len(classes)
    return classes if len(classes) == len(pairs) and (is_one_to_one or is_binned) else None
