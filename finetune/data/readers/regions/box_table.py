"""A table with one row for each box."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from finetune.data.index import normalize_class_name
from finetune.data.readers.cells import is_number, to_text, unescape_cell
from finetune.data.readers.files.naming import parse_path_split, resolve_split
from finetune.data.readers.files.tree import get_parent
from finetune.data.readers.formats.by_suffix import open_table
from finetune.data.readers.formats.table import Table, normalize_header
from finetune.data.readers.regions.source import AnnotatedImage, Annotations, Region, RegionSource
from finetune.data.readers.tables import columns
from finetune.data.readers.tables.image_table import ImageTable
from finetune.data.readers.tables.label_table import read_splits
from finetune.data.readers.tables.resolver import PathResolver
from finetune.errors import FinetuneError, format_list

_CORNERS = np.eye(4)
_ORIGIN_AND_SIZE = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]])
_CENTER_AND_SIZE = np.array([[1, 0, -0.5, 0], [0, 1, 0, -0.5], [1, 0, 0.5, 0], [0, 1, 0, 0.5]])
# The columns of a box, and the matrix from their values to its corners. `width` alone may be the
# image's, so corners come first.
_LAYOUTS = {
    "xmin ymin xmax ymax": _CORNERS,
    "x1 y1 x2 y2": _CORNERS,
    "x0 y0 x1 y1": _CORNERS,
    "left top right bottom": _CORNERS,
    "bboxx bboxy bboxwidth bboxheight": _ORIGIN_AND_SIZE,
    **{
        f"{point} {size}": matrix
        for points, matrix in (
            (("xmin ymin", "left top", "x y"), _ORIGIN_AND_SIZE),
            (("xcenter ycenter", "centerx centery", "cx cy", "xc yc"), _CENTER_AND_SIZE),
        )
        for point in points
        for size in ("w h", "width height")
    },
}
_MISSING = {"", "nan", "na", "n/a", "null", "none"}


def has_box_columns(header: Iterable[str]) -> bool:
    return _find_layout([*map(normalize_header, header)]) is not None


def read_box_tables(source: RegionSource) -> Annotations | None:
    resolver, paths, skipped = PathResolver(source.tree), [], {}
    images: dict[str, AnnotatedImage] = {}
    for path in source.list_files(".csv", ".tsv", ".xlsx"):
        name, directory = source.tree.create_sample(path, None, None).name, get_parent(path)
        if name == source.config.corrections:
            continue
        table = _name_columns(
            open_table(name, source.tree.files[path], source.config, source.scratch)
        )
        is_prediction = "confidence" in table.header and not source.selected_path
        if is_prediction or not has_box_columns(table.header):
            continue
        rows = ImageTable.from_table(table, resolver, source.config, directory)
        rows.split = resolve_split(parse_path_split(path))
        regions, is_normalized = _parse_regions(table, source.config.label_column)
        splits = read_splits(table, columns.find_split_column(table, source.config))
        earlier_names, resolved = set(images), rows.resolve_samples([None] * len(splits), splits)
        for region, (sample, exists) in zip(regions, resolved, strict=True):
            if not exists:
                skipped[source.tree.get_path(sample.name)] = f"no such file in {source.tree.root}"
            elif sample.name not in earlier_names:
                image_split = source.get_split(source.tree.get_path(sample.name))
                sample = replace(sample, split=sample.split or image_split or rows.split, row=None)
                image = AnnotatedImage(sample, [], (), is_normalized)
                images.setdefault(sample.name, image).regions.extend(filter(None, [region]))
        paths.append(path)
    if paths and not images:
        raise source.create_missing_images_error(paths, skipped)
    if not paths:
        return None
    description = f"boxes from {format_list(paths, 3)}"
    samples = [image.sample for image in images.values()]
    # One table of a directory may leave out the images that another table lists.
    if not source.selected_path or len(source.list_unannotated(samples)[0]) < len(samples) / 10:
        annotations = source.add_backgrounds(description, [*images.values()])
    else:
        annotations = Annotations(source.create_index(description, samples), [*images.values()])
    annotations.index.skipped.update(skipped)
    return annotations


def _name_columns(table: Table) -> Table:
    """Without a header, the columns are those of keras-retinanet: path, corners and class."""
    if not table.has_header and len(table.header) == 6:
        rows = (cells for cells in table.sample_rows() if cells[1])
        if all(all(is_number(to_text(cell)) for cell in cells[1:5]) for cells in rows):
            return replace(table, header=["path", "x1", "y1", "x2", "y2", "label"], has_header=True)
    return table


def _find_layout(keys: Sequence[str]) -> tuple[list[int], np.ndarray] | None:
    for names, matrix in _LAYOUTS.items():
        if {*names.split()} <= {*keys}:
            return [*map(keys.index, names.split())], matrix
    return ([keys.index("bbox")], _ORIGIN_AND_SIZE) if "bbox" in keys else None


def _parse_regions(table: Table, label_name: str | None) -> tuple[list[Region | None], bool]:
    """Return each row's box, or None for a background, and whether all are normalized."""
    box_columns, matrix = _find_layout(table.header_keys) or ([], _CORNERS)
    label_column = columns.find_column(table, "label", label_name)
    if label_column is None and "name" in table.header_keys[1:]:
        label_column = table.header_keys.index("name", 1)
    commas = [
        (line, text)
        for line, cells in table.rows
        for n in box_columns
        if "," in (text := to_text(cells[n]))
    ]
    if commas and all(re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) for _, text in commas):
        raise FinetuneError(
            '{}, row {}: the comma in "{}" could mark decimals or thousands.\n'.format(
                table.name, *commas[0]
            )
            + "Save the numbers with a decimal point and no thousands separators."
        )
    regions: list[Region | None] = []
    for line, cells in table.rows:
        texts = [unescape_cell(to_text(cells[column])) for column in box_columns]
        texts = re.findall(r"[^\s,;()\[\]]+", texts[0]) if len(texts) == 1 else texts
        label = "object" if label_column is None else unescape_cell(to_text(cells[label_column]))
        if {text.lower() for text in texts} <= _MISSING:
            regions.append(None)
            continue
        try:
            corners = matrix @ [float(text.replace(",", ".")) for text in texts]
        except ValueError:
            raise FinetuneError(
                f"{table.name}, row {line}: the box ({format_list(texts)}) is not four numbers.\n"
                "Correct it, or leave all four blank for an image without objects."
            ) from None
        if not label or "\n" in label:
            raise FinetuneError(f"{table.name}, row {line} has a box without a label of one line.")
        regions.append(Region(normalize_class_name(label), corners.tolist()))
    return regions, all(max(region.corners) < 1.5 for region in regions if region)
