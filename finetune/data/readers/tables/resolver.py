"""Resolution of a table cell (a path from any system, a URL or an id) to a file."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from finetune.data.readers.cells import unescape_cell
from finetune.data.readers.files.masks import find_masks
from finetune.data.readers.files.naming import parse_path_split, resolve_split
from finetune.data.readers.files.tree import IMAGE_SUFFIXES, File, Tree, get_parent
from finetune.errors import FinetuneError, format_list

NamedFile = tuple[str, File]
_ABSOLUTE = re.compile(r"([a-zA-Z][\w+]*:)?/")
# Label Studio's URLs of local and uploaded files, and those of any web server or bucket.
_URL = re.compile(
    r".*/(?:local-files/?\?d|uploaded/?\?filepath)=(.*)|(?:\w{2,}://|/?(?:data/)?(?=upload/))([^?]*).*"
)
_UPLOAD = re.compile(r".*/[0-9a-f]{8}-([^/]+)")  # a random prefix, then the sanitized name


class Reference(NamedTuple):
    """A cell, with the row's split and label, which disambiguate files of the same name."""

    cell: str
    split: str | None
    label: str | None


class _Match(NamedTuple):
    paths: list[str]
    prefix: str = ""  # the cell's leading directories, which the tree lacks
    depth: int = 0


class PathResolver:
    """Matches cells to the files of `tree`. `directory` and `split` are always the table's."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self._is_archive = tree, not os.path.isdir(tree.root)  # noqa: PTH112
        self._get_split = cache(lambda directory: resolve_split(parse_path_split(directory)))
        self._indexes: dict[object, dict[str, list[str]]] = {}

    def resolve_references(
        self, rows: Sequence[Reference], directory: str, split: str | None
    ) -> list[NamedFile | None]:
        """Return each row's file, or None if it is missing. An ambiguous cell is an error."""
        cells = [_normalize_cell(row.cell) for row in rows]
        files = [self._resolve_exact(cell, directory) for cell in cells]
        unresolved = [index for index, cell in enumerate(cells) if cell and not files[index]]
        listed = {name for cell in cells if unresolved for name in _split_path(cell)[:-1]}
        matches_by_path = defaultdict(list)
        for index in unresolved:
            if (match := self._match_cell(cells[index], listed, directory, split)).paths:
                path = self._select_path(match.paths, rows[index], split)
                matches_by_path[path].append((index, match))
        # Rows with different directories cannot share a file: only a unique longest match keeps it.
        for path, matches in matches_by_path.items():
            depth = max(match.depth for _, match in matches)
            longest = {index: match.prefix for index, match in matches if match.depth == depth}
            for index in longest if len({*longest.values()}) == 1 else ():
                files[index] = self.tree.get_name(path), self.tree.files[path]
        return files

    def find_candidate(self, cell: str, directory: str) -> str | None:
        """Return the name of any file that `cell` could refer to."""
        if file := self._resolve_exact(cell := _normalize_cell(cell), directory):
            return file[0]
        return next(map(self.tree.get_name, self._match_cell(cell, set(), "", None).paths), None)

    def _resolve_exact(self, cell: str, directory: str) -> NamedFile | None:
        path = posixpath.normpath(posixpath.join(directory, cell))
        if self.tree.members is not None and path in self.tree.members:
            return self.tree.get_name(path), self.tree.members[path]
        if self._is_archive:  # a table in an archive cannot refer to files outside it
            return None
        name = os.path.normpath(os.path.join(self.tree.root, path))  # noqa: PTH118
        return (name, name) if os.path.isfile(name) else None  # noqa: PTH113

    def _match_cell(self, cell: str, listed: set[str], directory: str, split: str | None) -> _Match:
        """`listed` has the directory names that occur in the table."""
        if url := _URL.fullmatch(cell):
            cell = "/" + unquote(url[1] or url[2] or "").replace("\\", "/")
        if len(names := _split_path(cell)) == 1:
            paths = self._find_by_key(_list_suffixes, names[0])
            paths = paths or self._find_by_key(_list_ids, _normalize_id(names[0]))
        else:
            match = self._match_suffix(names, listed, bool(_ABSOLUTE.match(cell)))
            if match.paths or not (url and (upload := _UPLOAD.fullmatch(cell))):
                return match
            paths = self._find_by_key(_list_upload_names, _sanitize_name(upload[1]))
        # A bare name refers to the table's directory or split, if that contains images.
        if directory in self._directories:
            paths = [path for path in paths if path.startswith(f"{directory}/")]
        elif split and split in self._splits:
            paths = [p for p in paths if self._get_split(get_parent(p)) in (split, None)]
        return _Match(paths, depth=1)

    def _match_suffix(self, names: list[str], listed: set[str], is_absolute: bool) -> _Match:
        """Allow moved or renamed directories, but never substitute a file of the same name."""
        for start in range(len(names)):
            if not (paths := self._find_by_key(_list_suffixes, "/".join(names[start:]))):
                continue
            depth = len(names) - start
            if start and names[start - 1] in self._directory_names:
                break
            if start:
                parents = {path: _split_path(path)[-depth - 1 : -depth] for path in paths}
                renamed = {p for p in paths if is_absolute and listed.isdisjoint(parents[p])}
                paths = [path for path in paths if not parents[path] or path in renamed]
            return _Match(paths, "/".join(names[:start]), depth)
        return _Match([])

    def _select_path(self, paths: list[str], row: Reference, split: str | None) -> str:
        # Competitions label train/1.png, and ship a test/1.png too.
        split = row.split or split or ("train" if row.label else None)
        for is_preferred in (
            lambda path: not self.tree.is_excluded(path),
            lambda path: path not in self._masks,
            lambda path: split and self._get_split(get_parent(path)) == split,
            lambda path: row.label and _normalize_name(row.label) in _split_path(path)[:-1],
        ):
            paths = paths if len(paths) == 1 else [*filter(is_preferred, paths)] or paths
        if len(paths) > 1:
            raise FinetuneError(
                f'"{row.cell}" could be any of {format_list(map(self.tree.get_name, paths), 3)}.\n'
                "Write its full path, set its directory with data.images=DIR, or exclude the "
                "others with data.exclude=PATTERN."
            )
        return paths[0]

    @cached_property
    def _images(self) -> list[str]:
        """Includes excluded images, so that their rows are not reported as missing."""
        excluded = self.tree.files.keys() - self.tree.included_paths
        images = sorted(path for path in excluded if path.lower().endswith(IMAGE_SUFFIXES))
        return self.tree.image_paths + images

    def _find_by_key(self, list_keys: Callable[[str], Iterable[str]], key: str) -> list[str]:
        """Return the paths for which `list_keys` gives `key`. Each index is built on first use."""
        if list_keys not in self._indexes:
            self._indexes[list_keys] = defaultdict(list)
            for path in self._images:
                for path_key in list_keys(path):
                    self._indexes[list_keys][path_key].append(path)
        return self._indexes[list_keys].get(key, [])

    @cached_property
    def _directories(self) -> set[str]:
        """Every directory with an image at any depth below it."""
        leaves = {get_parent(path) for path in self._images} - {""}
        return {leaf.rsplit("/", up)[0] for leaf in leaves for up in range(leaf.count("/") + 1)}

    @cached_property
    def _directory_names(self) -> set[str]:
        return {_normalize_name(posixpath.basename(directory)) for directory in self._directories}

    @cached_property
    def _splits(self) -> set[str | None]:
        return set(map(self._get_split, self._directories))

    @cached_property
    def _masks(self) -> set[str]:
        return find_masks(self.tree)


def _normalize_name(name: str) -> str:
    return normalize("NFKC", name).casefold()


def _normalize_cell(cell: str) -> str:
    return unescape_cell(cell).replace("\\", "/")


def _split_path(path: str) -> list[str]:
    return [name for name in _normalize_name(path).split("/") if name not in ("", ".", "..")]


def _list_suffixes(path: str) -> list[str]:
    """Return every trailing run of components of `path`, with and without the extension."""
    names = _split_path(path)
    suffixes = ["/".join(names[start:]) for start in range(len(names))]
    return suffixes + [s.rpartition(".")[0] for s in suffixes if s.endswith(IMAGE_SUFFIXES)]


def _list_ids(path: str) -> list[str]:
    return [_normalize_id(suffix) for suffix in _list_suffixes(path) if suffix.isdecimal()]


def _list_upload_names(path: str) -> set[str]:
    """Sanitizing keeps a composed accent and drops a decomposed one, so both are indexed."""
    return {_sanitize_name(normalize(form, posixpath.basename(path))) for form in ("NFC", "NFD")}


def _sanitize_name(name: str) -> str:
    """Label Studio stores `my cat (1).jpg` as `my_cat_1.jpg` (Django's get_valid_filename)."""
    return _normalize_name(re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_")))


def _normalize_id(text: str) -> str:
    """A spreadsheet turns the id 000017 into 17, and pandas into 17.0."""
    match = re.fullmatch(r"0*(\d+?)([.,]0+)?", text)
    return match[1] if match else text
