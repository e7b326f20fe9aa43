"""Zip and tar files, extracted once into a single cache file.

A member becomes a span of that file. Its name never reaches the file system, so `..`, absolute
names and links cannot escape the cache.
"""

import json
import lzma
import os
import re
import shutil
import stat
import tarfile
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from compression import zstd
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import IO, BinaryIO, Self

from finetune._internal.console import format_size, log
from finetune.cache.shards import Cache
from finetune.data.index import Span
from finetune.data.readers.files.tree import File, Tree, is_hidden, validate_path
from finetune.errors import FinetuneError

_ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar(\.\w+)?|tgz|tbz2?|txz|7z|rar)$", re.I)
# A compressed file may expand to _MAX_RATIO times its size, or to _MIN_LIMIT bytes if that is more.
_MAX_RATIO, _MIN_LIMIT = 20, 10**9
_FOOTER_BYTES, _CHUNK_BYTES, _MAX_HEADER_BYTES = 8, 1 << 20, 1 << 20
FORMAT_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, zstd.ZstdError),
    *(EOFError, RuntimeError, ValueError, LookupError, OSError),
)
_REMEDY = "Extract it yourself, and pass the extracted directory."


def is_archive(path: str) -> bool:
    return bool(_ARCHIVE_SUFFIX.search(path))


def extract_inner_archives(tree: Tree, cache: Cache) -> Tree:
    """If `tree` has no images, replace its archives (train.zip, test.zip) by their members."""
    inner = [] if tree.image_paths else [path for path in tree.included_paths if is_archive(path)]
    if not inner:
        return tree
    members = {path: file for path, file in tree.files.items() if path not in inner}
    min_limit = _MIN_LIMIT // len(inner)
    for path in inner:
        spans = extract_archive(tree.get_name(path), tree.files[path], cache, min_limit)
        members |= {f"{path}/{member}": span for member, span in spans.items()}
    return replace(tree, members=members)


def extract_archive(
    name: str, file: File, cache: Cache, min_limit: int = _MIN_LIMIT
) -> dict[str, File]:
    """Return each member's span in the cache file, which ends with a JSON footer of the spans."""

    def write_members(output: BinaryIO) -> None:
        log.info(f"Unpacking {name} into {cache.root}")
        try:
            spans = _copy_members(name, materialize_file(file, cache.scratch), output, min_limit)
        except FORMAT_ERRORS as error:
            if getattr(error, "errno", None):  # a system error; gzip and bzip2 set no errno
                raise
            raise FinetuneError(
                f"{name} is damaged, encrypted, or not a supported zip or tar file "
                f"({str(error).partition('\n')[0].rstrip(':')}).\n{_REMEDY}"
            ) from error
        footer = json.dumps(sorted(spans.items())).encode()
        output.write(footer + len(footer).to_bytes(_FOOTER_BYTES))

    if isinstance(file, str):
        status = Path(file).stat()
        key = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, name]
    else:
        key = [Path(file.path).name, file.offset]
    path = str(cache.get_or_create_file("archives", key, write_members))
    with Path(path).open("rb") as extracted:
        extracted.seek(-_FOOTER_BYTES, os.SEEK_END)
        length = int.from_bytes(extracted.read())
        extracted.seek(-_FOOTER_BYTES - length, os.SEEK_END)
        spans = json.loads(extracted.read(length))
    return {member: Span(path, offset, count, True) for member, (offset, count) in spans}


def materialize_file(file: File, scratch: Path) -> Path:
    """Return a path for libraries that need one. An archive member is copied into `scratch`."""
    if isinstance(file, str):
        return Path(file)
    copy = scratch / uuid.uuid4().hex
    with Path(file.path).open("rb") as source, copy.open("wb") as target:
        source.seek(file.offset)
        for offset in range(0, file.length, _CHUNK_BYTES):
            target.write(source.read(min(_CHUNK_BYTES, file.length - offset)))
    return copy


def validate_expansion(
    name: str, compressed: int, expanded: int, min_limit: int = _MIN_LIMIT, remedy: str = _REMEDY
) -> None:
    if expanded > (limit := max(min_limit, _MAX_RATIO * compressed)):
        raise FinetuneError(
            f"{name} unpacks to {format_size(expanded)} or more, and the limit for a file of its "
            f"size is {format_size(limit)}.\n{remedy}"
        )


def _copy_members(
    name: str, archive: Path, output: BinaryIO, min_limit: int
) -> dict[str, list[int]]:
    compressed, free_bytes = archive.stat().st_size, shutil.disk_usage(output.name).free
    spans = {}
    for member, total, content in _iterate_members(archive):
        validate_expansion(name, compressed, total, min_limit)
        if total > free_bytes:
            raise FinetuneError(
                f"{name} unpacks to {format_size(total)} or more, and the cache has "
                f"{format_size(free_bytes)} free.\nFree some space, or choose another cache.dir."
            )
        components = [c for c in member.replace("\\", "/").split("/") if c not in ("", ".")]
        if content and components and not any(map(is_hidden, components)):  # `..` is hidden too
            path, offset = validate_path(name, "/".join(components)), output.tell()
            shutil.copyfileobj(content, output)
            spans[path] = [offset, output.tell() - offset]
    return spans


class _BoundedTarInfo(tarfile.TarInfo):
    """Limits a member's long name, pax and sparse headers, which tarfile reads into memory."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        stream, end = tar.fileobj, tar.fileobj.tell() + _MAX_HEADER_BYTES

        def read_bounded(count: int) -> bytes:
            if stream.tell() + count > end:  # not a ReadError, after which other formats are tried
                raise tarfile.TarError(f"a header exceeds {format_size(_MAX_HEADER_BYTES)}")
            return stream.read(count)

        tar.fileobj = SimpleNamespace(read=read_bounded, tell=stream.tell)
        try:
            return super().fromtarfile(tar)
        finally:
            tar.fileobj, tar.pax_headers = stream, {}  # or global headers would accumulate


def _iterate_members(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Yield each name, a lower bound of the archive's extracted size, and a regular file's data."""
    try:
        tar = tarfile.open(archive, tarinfo=_BoundedTarInfo, stream=True)  # type: ignore[call-overload]  # noqa: SIM115
    except tarfile.ReadError:
        yield from _iterate_zip_members(archive)
        return
    with tar:
        total = 0
        while entry := tar.next():
            total = max(total + max(entry.size, 0) + tarfile.BLOCKSIZE, tar.offset)
            yield entry.name, total, tar.extractfile(entry) if entry.isreg() else None
        # tarfile treats a damaged header as the end, and gzip verifies its checksum only there.
        if not (trailer := tar.fileobj.read(_CHUNK_BYTES)) or any(trailer[: tarfile.BLOCKSIZE]):
            raise tarfile.ReadError("the archive is truncated")


def _iterate_zip_members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    with zipfile.ZipFile(archive) as zipped:
        total = sum(info.file_size for info in zipped.infolist())
        for info in zipped.infolist():
            name = info.filename
            if not name.endswith(("/", "\\")) and not stat.S_ISLNK(info.external_attr >> 16):
                with suppress(UnicodeError):  # macOS writes UTF-8 names without the UTF-8 flag
                    name = name if info.flag_bits & 0x800 else name.encode("cp437").decode()
                with zipped.open(info) as content:
                    yield name, total, content
