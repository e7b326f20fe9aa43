"""Labels from file names, as in cat.0.jpg or great_pyrenees_12.jpg."""

import re
from collections import Counter
from collections.abc import Sequence

from finetune.config.schema import DataConfig
from finetune.data.index import Index, Sample, normalize_class_name
from finetune.data.readers.files import naming
from finetune.data.readers.files.tree import Tree, get_parent, get_stem
from finetune.data.readers.layouts.splits import Split, describe_splits, list_training_directories
from finetune.errors import FinetuneError

_NAME_THEN_NUMBER = re.compile(r"([^\W\d_].*?)[ ._-]+\(?\d+\)?|([^\W\d_]\D*)\d+")
# The default file names of cameras, phones and scripts.
_GENERATED = re.compile(
    r"(img|im|dsc[a-z]?|dcim|pxl|p(?=\d{5})|pic|picture|photo|image|imag|mvimg|gopr|dji|vid|frame|scan|file"
    r"|screenshot|screen shot|whatsapp image|untitled|download|capture|sam|cimg|pano)(?![a-z]).*",
    re.I,
)
_MAX_UNLABELED_FRACTION = 0.05


def read_file_names(tree: Tree, splits: Sequence[Split], config: DataConfig) -> Index | None:
    """Return None if data.label_pattern is unset and the names do not look like classes."""
    regex = config.label_pattern
    pattern = naming.compile_pattern("label_pattern", regex) if regex else None
    labels = {p: _parse_label(p, pattern) for _, root in splits for p in root.walk_images()}
    paths = [path for root in list_training_directories(splits) for path in root.walk_images()]
    classes = Counter(filter(None, map(labels.get, paths)))
    unlabeled = [path for path in paths if not labels[path]]
    if pattern and unlabeled:
        raise FinetuneError(
            f"data.label_pattern={config.label_pattern} finds no label in "
            f"{tree.get_name(unlabeled[0])} ({len(unlabeled):,} of {len(paths):,} images).\n"
            "Change the pattern, or exclude such files with data.exclude=PATTERN."
        )
    is_plausible = len(unlabeled) <= _MAX_UNLABELED_FRACTION * len(paths) and _are_classes(classes)
    if not classes or not (is_plausible or pattern or config.layout == "names"):
        return None
    samples: list[Sample] = []
    for split, root in splits:
        has_known_class = any(labels[path] in classes for path in root.walk_images())
        for path in root.walk_images():
            group = get_parent(path) or None if config.group == "folder" else None
            label = labels[path] if has_known_class and split != naming.PREDICT else None
            samples.append(tree.create_sample(path, label, naming.resolve_split(split), group))
    path = next(filter(labels.get, paths))
    example = f'{path.rpartition("/")[2]} is "{labels[path]}"'
    layout = f"{describe_splits(splits)}; classes from file names ({example})"
    return Index(tree.root, samples, layout=layout)


def _parse_label(path: str, pattern: re.Pattern[str] | None) -> str | None:
    if pattern:
        text = path if "/" in pattern.pattern else path.rpartition("/")[2]
        return normalize_class_name(naming.extract_match(pattern, text) or "") or None
    match = _NAME_THEN_NUMBER.fullmatch(get_stem(path))
    if not match or _GENERATED.match(match[0]):
        return None
    return normalize_class_name(match[1] or match[2])


def _are_classes(counts: Counter[str]) -> bool:
    """Return False for split names, numbered patients or videos, and a name for each image."""
    return (
        len({re.sub(r"\d+", "", name).casefold() for name in counts}) > max(1, len(counts) / 2)
        and counts.total() >= 3 * len(counts)
        and not any(map(naming.is_generic_name, counts))
        and not all(map(naming.parse_split, counts))
    )
