"""Labels from class directories."""

import re
from collections import Counter
from collections.abc import Sequence

from finetune.config.schema import DataConfig
from finetune.data.index import Index, Sample, normalize_class_name
from finetune.data.readers.files import naming
from finetune.data.readers.files.tree import Tree
from finetune.data.readers.layouts.splits import (
    Directory,
    Split,
    describe_splits,
    list_training_directories,
)
from finetune.errors import FinetuneError, format_list

_NON_CLASS_NAMES = {"images", "imgs", "data", "dataset"}


def read_class_directories(tree: Tree, splits: Sequence[Split], config: DataConfig) -> Index | None:
    """Return None if the training images are not in directories that name classes."""
    training = list_training_directories(splits)
    parents = [child for root in training for child in _find_classes(root, set())]
    if not parents:
        return None
    has_initials = config.layout != "classes" and _are_initials(parents)
    is_nested = has_initials or _are_classes_nested(parents, tree.root, config)
    if not (is_nested or config.layout == "classes" or _are_class_names(parents)):
        return None
    known_names = {parent.name for parent in parents}
    samples: list[Sample] = []
    for split, root in splits:
        classes = [] if split == naming.PREDICT else _find_classes(root, known_names)
        if has_initials:
            classes = [c for d in classes for c in (d.children.values() if _is_initial(d) else [d])]
        elif is_nested:
            classes = [child for parent in classes for child in parent.unwrap().children.values()]
        for directory in classes:
            samples += _read_class(tree, directory, split, config)
        if split not in (None, "train") and (not classes or split == "test"):
            unlabeled = root.images if classes else root.walk_images()
            samples += [tree.create_sample(p, None, naming.resolve_split(split)) for p in unlabeled]
    source = "subdirectory names" if is_nested else "directory names"
    return Index(tree.root, samples, layout=f"{describe_splits(splits)}; classes from {source}")


def _find_classes(root: Directory, known_names: set[str]) -> list[Directory]:
    while (child := root.find_wrapped_child()) and child.name not in known_names:
        # A single directory of images is a class, unless it is test/test/, val/images/ or similar.
        is_wrapper = naming.is_generic_name(name := child.name) or naming.parse_split(name)
        if not (child.children or is_wrapper or name == root.name or name.lower() == "unknown"):
            return [child]
        root = child
    names = root.children.keys()
    # Some downloads contain a duplicate of all the classes, one level down.
    return [
        child
        for child in root.children.values()
        if len(names & child.children.keys() - {child.name}) < max(2, len(names) - 1)
    ]


def _are_class_names(directories: Sequence[Directory]) -> bool:
    names = [directory.name for directory in directories]
    are_generic = all(naming.is_generic_name(name) or naming.is_batch_name(name) for name in names)
    return not are_generic and _NON_CLASS_NAMES.isdisjoint(map(str.lower, names))


def _is_initial(directory: Directory) -> bool:
    """Return True for the `a` of a/abbey and a/airport."""
    initials = {name[0].casefold() for name in directory.children}
    return not directory.images and initials <= {directory.name.casefold()}


def _are_initials(directories: Sequence[Directory]) -> bool:
    initials = [*filter(_is_initial, directories)]
    # In A/A_1 and B/B_1, the letters are the classes.
    suffixes = {re.sub(r"\d+", "", name[1:]) for initial in initials for name in initial.children}
    is_repeated = len(suffixes) < len({initial.name for initial in initials}) or len(suffixes) < 2
    return 2 * len(initials) > len(directories) and not is_repeated


def _are_classes_nested(parents: Sequence[Directory], origin: str, config: DataConfig) -> bool:
    """If all `parents` have the same subdirectories, either level may be the classes."""
    if config.layout in ("classes", "subfolders") or config.group == "folder":
        return config.layout == "subfolders"
    counts = Counter(name for parent in parents for name in parent.unwrap().children)
    shared = [name for name, count in counts.items() if count > max(1, len(parents) / 2)]
    if len(shared) < max(2, len(counts) / 2):
        return False
    if not _are_class_names(parents):
        return True
    names = [parent.name for parent in parents]
    if _differ_only_in_digits(shared) and not _differ_only_in_digits(names):
        return False
    raise FinetuneError(
        f"the classes in {origin} could be {format_list(names, 4)}, or their common "
        f"subdirectories: {format_list(shared, 4)}.\n"
        "Choose with data.layout=classes or data.layout=subfolders."
    )


def _differ_only_in_digits(names: Sequence[str]) -> bool:
    return len({re.sub(r"\d+", "", name) for name in names}) == 1


def _read_class(tree: Tree, root: Directory, split: str | None, config: DataConfig) -> list[Sample]:
    is_unlabeled = config.layout != "classes" and naming.parse_split(root.name) == naming.PREDICT
    is_unlabeled = is_unlabeled and naming.is_split_name(root.name)
    label = None if is_unlabeled else normalize_class_name(root.name)
    samples = [tree.create_sample(path, label, split) for path in root.images]
    for name, child in root.children.items():
        group = name if config.group == "folder" else None
        samples += [tree.create_sample(path, label, split, group) for path in child.walk_images()]
    return samples
