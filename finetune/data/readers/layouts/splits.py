"""Finding wrapper directories and train, validation and test directories."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from finetune.data.readers.files import naming
from finetune.data.readers.files.tree import group_by_directory
from finetune.errors import FinetuneError, format_list


@dataclass(frozen=True)
class Directory:
    """A directory with images somewhere below it. `images` holds the paths directly in it."""

    name: str
    images: list[str] = field(default_factory=list)
    children: dict[str, Directory] = field(default_factory=dict)

    @classmethod
    def from_paths(cls, paths: Sequence[str]) -> Directory:
        root = cls("")
        for parent, images in group_by_directory(paths).items():
            directory = root
            for name in filter(None, parent.split("/")):
                directory = directory.children.setdefault(name, cls(name))
            directory.images.extend(images)
        return root

    def walk_images(self) -> Iterator[str]:
        yield from self.images
        for child in self.children.values():
            yield from child.walk_images()

    @cached_property
    def image_count(self) -> int:
        return len(self.images) + sum(child.image_count for child in self.children.values())

    def get_data_children(self) -> dict[str, Directory]:
        return {
            name: child
            for name, child in self.children.items()
            if not naming.is_auxiliary_name(name)
        }

    def find_wrapped_child(self) -> Directory | None:
        """Return the one subdirectory that holds the data, ignoring previews and figures."""
        if len(self.children) == 1:
            [child] = self.children.values()
            return child if len(self.images) * 4 <= child.image_count else None
        match [*self.get_data_children().values()]:
            case [child]:
                holds_most = len(child.children) > 1 and self.image_count * 0.8 <= child.image_count
                return child if holds_most or naming.is_generic_name(child.name) else None
        return None

    def unwrap(self) -> Directory:
        return child.unwrap() if (child := self.find_wrapped_child()) else self


class Split(NamedTuple):
    name: str | None  # None if the dataset has no split directories
    directory: Directory


def find_splits(root: Directory, origin: str, layout: str | None) -> list[Split]:
    """Return the split directories, or one unnamed split. `layout` resolves ambiguous names."""
    while (child := root.find_wrapped_child()) and child.children:
        root = child
    if len(root.children) < 2:
        return [Split(None, root)]
    if splits := _find_splits_below_classes(root):
        return splits
    named = {name: split for name, split in naming.parse_splits(root.children).items() if split}
    others = {name: child for name, child in root.get_data_children().items() if name not in named}
    splits = [Split(split, root.children[name]) for name, split in named.items()]
    has_train = "train" in named.values()
    datasets = [] if has_train else [name for name in others if _has_splits(others[name])]
    if len(datasets) == 1:
        return [*find_splits(others[datasets[0]], origin, layout), *splits]
    if datasets and layout not in ("classes", "table"):
        raise FinetuneError(
            f"{origin} contains several datasets, each with splits: {format_list(datasets)}.\n"
            "Set data.path to one of them, or read them as classes with data.layout=classes."
        )
    are_splits = bool(named) and (layout == "parts" or _are_splits(root, named, [*others]))
    if are_splits is None and layout in (None, "pooled"):
        raise FinetuneError(
            f"in {origin}, {format_list(named)} could be a split, or a class beside "
            f"{format_list(others)}.\nChoose with data.layout=parts or data.layout=classes."
        )
    is_flat = not any(child.unwrap().children for child in root.children.values())
    if not are_splits or (layout == "classes" and is_flat):
        return [Split(None, root)]
    if others and not has_train:
        splits.insert(0, Split("train", Directory(root.name, [], others)))
    return splits


def _has_splits(directory: Directory) -> bool:
    splits = set(map(naming.parse_split, filter(naming.is_split_name, directory.unwrap().children)))
    return "train" in splits and len(splits) > 1


def _are_splits(root: Directory, named: dict[str, str], others: list[str]) -> bool | None:
    """Decide by structure: a class may be called `train` or `test_tube`. None if ambiguous."""
    contents = {name: set(child.unwrap().children) for name, child in root.children.items()}
    classes = set().union(*(contents[name] for name in named))
    labeled = set(named.values()) - {naming.PREDICT}
    exact = {name for name in filter(naming.is_split_name, named) if named[name] in labeled}
    if all(map(naming.is_generic_name, others)):
        return bool(classes or exact or others) or len(set(named.values())) > 1
    if len(others) == 1 and len(contents[others[0]]) > 1 and "train" not in labeled:
        return True  # flowers/daisy and flowers/rose beside test/
    if not labeled:
        return False
    if not classes:
        if len(exact) > 1 and "train" in labeled:
            return len(others) == 1 or None
        is_class = "train" in labeled or len(others) < 2 or {*map(str.lower, exact)} <= {"valid"}
        return False if is_class else None
    if len(labeled) > 1 or not classes.isdisjoint(others):
        return True
    if len(others) == 1:
        return not classes.isdisjoint(contents[others[0]]) or None
    # A class with subdirectories has the structure of the other classes, or about their size.
    size_limit = 1.5 * max(root.children[name].image_count for name in others)
    is_small = all(root.children[name].image_count <= size_limit for name in named)
    is_class = all(contents[name] for name in others) or (is_small and "train" in labeled)
    return False if is_class else None


def _find_splits_below_classes(root: Directory) -> list[Split]:
    """Transpose cat/train, cat/test and dog/train into train/cat, test/cat and train/dog."""
    splits: dict[str | None, Directory] = {}
    for label, parent in root.children.items():
        names = [*filter(naming.is_split_name, children := parent.children)]
        nested_names = (nested for name in names for nested in children[name].children)
        is_flat = all(map(naming.is_generic_name, nested_names))
        if not is_flat or "train" not in map(naming.parse_split, names):
            return []
        for name, split in naming.parse_splits(names).items():
            classes = splits.setdefault(split, Directory(name)).children
            classes.setdefault(label, Directory(label)).images.extend(children[name].walk_images())
    return [Split(*item) for item in splits.items()] if len(splits) > 1 else []


def list_training_directories(splits: Sequence[Split]) -> list[Directory]:
    """Return the training directories or, if there are none, the directories of all splits."""
    training = [directory for name, directory in splits if name in (None, "train")]
    return training or [directory for _, directory in splits]


def describe_splits(splits: Iterable[Split]) -> str:
    return naming.format_splits(
        name if directory.name == name else f"{directory.name or 'the rest'} ({name})"
        for name, directory in splits
        if name
    )
