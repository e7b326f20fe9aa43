"""Atomic file output that never overwrites a file that the user created or edited."""

import csv
import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count, filterfalse
from pathlib import Path
from typing import Any, TextIO

import xxhash
import yaml
from platformdirs import user_state_path

from finetune.errors import FinetuneError

PARTIAL_PREFIX = ".partial-"
_PARSE_ERRORS = (
    *(FileNotFoundError, EOFError, LookupError, TypeError, ValueError, AttributeError),
    *(RecursionError, csv.Error, yaml.YAMLError, zipfile.BadZipFile, zlib.error),
)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success."""
    # Not mkdtemp: on Windows the output would keep that directory's private permissions.
    staging_directory = path.parent / f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}"
    staging_directory.mkdir(parents=True)
    try:
        temporary_path = staging_directory / path.name
        yield temporary_path
        if temporary_path.is_dir() and path.is_dir():
            path.rename(staging_directory / f"{path.name}.old")
        temporary_path.replace(path)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def open_text(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="surrogateescape", newline="")


@contextmanager
def open_text_output(path: Path) -> Iterator[TextIO]:
    with write_atomically(path) as temporary_path, open_text(temporary_path) as file:
        yield file


def write_text(path: Path, text: str) -> None:
    with open_text_output(path) as file:
        file.write(text)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


@contextmanager
def report_damage(path: Path | str, remedy: str = "Restore it, or train again.") -> Iterator[None]:
    """Turn any failure to read or parse `path` into an error that names it and gives `remedy`."""
    try:
        yield
    except _PARSE_ERRORS as error:
        detail = str(error).partition("\n")[0].rstrip(".")
        raise FinetuneError(f"{path} is missing or damaged: {detail}.\n{remedy}") from error


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_csv(path: Path) -> list[dict[str, str]]:
    """Read a CSV file that `write_csv` wrote. Escaped formulas keep their apostrophe."""
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        return list(csv.DictReader(file))


def write_csv(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows`, escaping the text cells that a spreadsheet would evaluate as formulas."""
    csv.writer(file, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: object) -> object:
    formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell)
    return f"'{cell}" if formula and not re.fullmatch(r"-\d+(\.\d+)?", str(cell)) else cell


def hash_file(file: Any) -> bytes:
    return hashlib.file_digest(file, xxhash.xxh3_128).digest()  # type: ignore[arg-type, type-var]


def compute_checksum(path: Path) -> str:
    """Hash a file, or the names and contents of all files under a directory."""
    if path.is_dir():
        entries = [(child.name, compute_checksum(child)) for child in sorted(path.iterdir())]
        return xxhash.xxh3_128_hexdigest(repr(entries).encode())
    with path.open("rb") as file:
        return hash_file(file).hex()


def _get_checksum_path(path: Path) -> Path:
    """Return the file that records the last output written to `path`. It outlives the caches."""
    name = xxhash.xxh3_128_hexdigest(os.fsencode(path.resolve()))
    return user_state_path("finetune") / "outputs" / name


def _is_user_file(path: Path) -> bool:
    """Return whether `path` has content that differs from the last output written to it."""
    if not path.exists() or not (any(path.iterdir()) if path.is_dir() else path.stat().st_size):
        return False
    with suppress(OSError):
        return _get_checksum_path(path).read_text() != compute_checksum(path)
    return True


def find_available_path(path: Path) -> Path:
    """Return `path`, or the first of path_2, path_3, ... that is not a user's file."""
    numbered = (path.with_stem(f"{path.stem}_{index}") for index in count(2))
    return next(filterfalse(_is_user_file, chain([path], numbered)))


def check_output(path: Path, suffixes: Sequence[str] = (), inputs: Iterable[object] = ()) -> None:
    """Reject an output path before the work starts, if it is unwritable or would lose data.

    An existing path must be empty or an unmodified result of `write_output`, and must not
    contain any of `inputs`. If there are `suffixes`, the path must end in one of them.
    """
    if suffixes and path.suffix.lower() not in suffixes:
        raise FinetuneError(f"output={path} must end in {' or '.join(suffixes)}.")
    if path.exists():
        input_paths = (Path(item) for item in inputs if isinstance(item, str | os.PathLike))
        if any(item.resolve().is_relative_to(path.resolve()) for item in input_paths):
            raise FinetuneError(f"output={path} is one of the inputs. Choose another name.")
        if _is_user_file(path):
            raise FinetuneError(
                f"{path} exists and is not an earlier output, or was changed since.\n"
                "It is left as it is. Choose another name, or remove it."
            )
    existing = next(directory for directory in path.absolute().parents if directory.exists())
    tempfile.TemporaryFile(dir=existing).close()


@contextmanager
def write_output(path: Path) -> Iterator[Path]:
    """Write a user-named output atomically, and record its checksum so a rerun may replace it."""
    with write_atomically(path) as temporary_path:
        yield temporary_path
        check_output(path)  # The path may have changed since the work started.
    with suppress(OSError):
        write_text(_get_checksum_path(path), compute_checksum(path))
