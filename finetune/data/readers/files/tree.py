"""The files of a directory, a glob pattern or an archive, behind one interface."""

import fnmatch
import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path, PurePath

from finetune._internal.console import log_warning
from finetune.data.index import Sample, Span
from finetune.data.linking import group_by_key
from finetune.errors import FinetuneError, format_list

File = str | Span
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".heic", ".heif", ".avif", ".pgm", ".ppm", ".dcm", ".dicom"),
)
# Annotations can be as numerous as images, so they are not opened. DICOMDIR has a DICOM header.
_NEVER_IMAGES = (".txt", ".xml", ".json", ".csv", "dicomdir")
_MAX_DEPTH, _MAX_PATH_LENGTH = 100, 1024
_EXTRA_VISITS = 16  # of one directory, beyond one for each symbolic link
_SYSTEM_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "$recycle.bin", "__pycache__"}


@dataclass(frozen=True)
class Tree:
    """Files are keyed by their path relative to `root`, with forward slashes."""

    root: str
    exclude: str | None = None
    members: dict[str, File] | None = None  # None for a directory, which is listed lazily

    @cached_property
    def files(self) -> dict[str, File]:
        if self.members is not None:
            return self.members
        return {path: self.get_name(path) for path in walk_files(self.root)}

    @cached_property
    def included_paths(self) -> list[str]:
        return [path for path in self.files if not self.is_excluded(path)]

    @cached_property
    def image_paths(self) -> list[str]:
        return [path for path in self.included_paths if is_image_file(path, self.files[path])]

    @cached_property
    def other_paths(self) -> list[str]:
        images = set(self.image_paths)
        return [path for path in self.included_paths if path not in images]

    @cached_property
    def _prefix(self) -> str:
        return "" if self.root == os.curdir else self.root.rstrip(os.sep) + os.sep

    def get_name(self, path: str) -> str:
        """Return the name under which outputs report `path`."""
        return self._prefix + path.replace("/", os.sep)

    def get_path(self, name: str) -> str:
        return name.removeprefix(self._prefix).replace(os.sep, "/")

    def create_sample(
        self, path: str, label: str | None, split: str | None, group: str | None = None
    ) -> Sample:
        name = file if isinstance(file := self.files[path], str) else self.get_name(path)
        return Sample(name, file, label, split, group)

    def is_excluded(self, path: str) -> bool:
        return bool(self.exclude and self._exclude_regex.match(f"/{path}/"))

    @cached_property
    def _exclude_regex(self) -> re.Pattern[str]:
        """Each glob in `exclude` matches any run of whole path components."""
        globs = []
        for text in str(self.exclude).replace("\\", "/").split("|"):
            relative = self.get_path(os.path.abspath(text))  # noqa: PTH100
            for pattern in [text] if Path(relative).is_absolute() else [text, relative]:
                inner = re.sub(r"^(\*+/|\./|/)+|(/\*+|/)+$", "", pattern.strip())
                globs += [f"*/{inner}/*", f"*/{_escape_brackets(inner)}/*"]
        return re.compile("|".join(map(fnmatch.translate, globs)))


def is_image_file(path: str, file: File) -> bool:
    """Decide by the extension or, if that is unknown, by the file signature."""
    if (lower := path.lower()).endswith(IMAGE_SUFFIXES):
        return True
    if lower.endswith(_NEVER_IMAGES):
        return False
    head = read_prefix(file, 132)
    return (
        head.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8"))
        or head[8:12] == b"WEBP"
        or head[128:] == b"DICM"
    )


def read_prefix(file: File, count: int) -> bytes:
    """Return the first `count` bytes. An unreadable file, such as a pipe, is treated as empty."""
    span = file if isinstance(file, Span) else Span(file, 0, count)
    if not os.path.isfile(span.path) or not os.access(span.path, os.R_OK):  # noqa: PTH113
        return b""
    with open(span.path, "rb") as opened:  # noqa: PTH123
        opened.seek(span.offset)
        return opened.read(min(count, span.length))


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def get_parent(path: str) -> str:
    return path.rpartition("/")[0]


def get_stem(path: str) -> str:
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def validate_path(origin: str, path: str) -> str:
    if path.count("/") > _MAX_DEPTH or len(path) > _MAX_PATH_LENGTH:
        raise FinetuneError(
            f"{origin} has a path of over {_MAX_DEPTH} directories or {_MAX_PATH_LENGTH} "
            f"characters: {path[:80]}...\nMove that file up, or remove it."
        )
    return path


def walk_files(root: str) -> Iterator[str]:
    """Yield the relative path of every file below `root`, sorted, following symbolic links.

    A directory is listed under every link to it, except that links which form a cycle never list
    it twice. Directories are identified by their real paths.
    """
    list_subdirectories = cache(_list_subdirectories)
    visits: Counter[str] = Counter()
    links: set[tuple[str, str]] = set()
    cyclic_links = []
    real_root = os.path.realpath(root)
    # The stack of open directories, each with its relative path and its remaining entries.
    ancestors = {real_root: ("", iter(_scan_directory(real_root)))}
    while ancestors:
        directory, (prefix, entries) = next(reversed(ancestors.items()))
        for name, target, is_link in entries:
            if not target:
                yield validate_path(root, prefix + name)
                continue
            if target in ancestors:
                continue
            if is_link:
                links.add((directory, name))
                is_listed = visits[target] or _is_below(target, ancestors)
                if is_listed and _is_reachable(target, directory, ancestors, list_subdirectories):
                    cyclic_links.append(prefix + name)
                    continue
            visits[target] += 1
            if visits[target] > len(links) + _EXTRA_VISITS:
                raise FinetuneError(
                    f"symbolic links in {root} lead to {target} by {visits[target]} or more paths, "
                    f"such as {prefix}{name}.\nRemove the redundant links."
                )
            ancestors[target] = (f"{prefix}{name}/", iter(_scan_directory(target)))
            break
        else:
            ancestors.popitem()
    if cyclic_links:
        log_warning(f"ignored cyclic symbolic links in {root}: {format_list(cyclic_links, 3)}.")


def _scan_directory(directory: str) -> list[tuple[str, str, bool]]:
    """Return each entry's name, its real path if it is a directory, and whether it is a link."""
    entries = []
    with os.scandir(directory) as iterator:
        for entry in iterator:
            is_link = entry.is_symlink()
            target = os.path.realpath(entry) if is_link else entry.path
            is_directory = Path(target).is_dir() if is_link else entry.is_dir()
            if not is_hidden(entry.name):
                entries.append((entry.name, target if is_directory else "", is_link))
    return sorted(entries)


def _list_subdirectories(directory: str) -> list[str]:
    """Omit links to a parent of `directory`, which must not make the links to it look cyclic."""
    targets = (target for _, target, _ in _scan_directory(directory))
    return [target for target in targets if target and not directory.startswith(target + os.sep)]


def _is_below(directory: str, ancestors: Container[str]) -> bool:
    """Return whether a walk of one of `ancestors` finds `directory` without following a link."""
    parent, name = os.path.split(directory)
    while name and not is_hidden(name) and parent not in ancestors:
        parent, name = os.path.split(parent)
    return bool(name) and not is_hidden(name)


def _is_reachable(
    start: str, goal: str, blocked: Iterable[str], successors: Callable[[str], list[str]]
) -> bool:
    seen, frontier = set(blocked), {start}
    while frontier:
        seen |= frontier
        children = {child for directory in frontier for child in successors(directory)}
        if goal in children:
            return True
        frontier = children - seen
    return False


def expand_glob(pattern: Path) -> tuple[str, list[str]]:
    """Return the longest existing directory of `pattern`, and the matching files below it."""
    root = next(directory for directory in pattern.parents if directory.is_dir())
    relative = str(pattern.relative_to(root))
    for variant in (_escape_brackets(relative), relative):
        if "**" in PurePath(variant).parts:  # glob would follow link cycles
            paths = [path for path in walk_files(str(root)) if PurePath(path).full_match(variant)]
        else:
            paths = [path.replace(os.sep, "/") for path in glob.glob(variant, root_dir=root)]  # noqa: PTH207
        if paths:
            break
    return str(root), [path for path in sorted(paths) if not (root / path).is_dir()]


def _escape_brackets(pattern: str) -> str:
    return pattern.replace("[", "[[]")


def group_by_directory(paths: Sequence[str]) -> dict[str, list[str]]:
    return group_by_key(paths, map(get_parent, paths))
