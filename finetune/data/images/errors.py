"""Decoding errors and input limits."""

import logging
import re
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from PIL import Image

from finetune.errors import FinetuneError


def _describe_limit(pixel_count: int) -> str:
    return f"larger than the limit of {pixel_count // 10**6} megapixels"


MAX_PIXELS = 300_000_000
_TOO_LARGE = _describe_limit(MAX_PIXELS)
# The exceptions that codecs raise for a damaged file.
CODEC_ERRORS = (
    *(OSError, ValueError, LookupError, EOFError, RuntimeError, SyntaxError, ArithmeticError),
    *(TypeError, struct.error, zlib.error),
)
_CODEC_MODULES = re.compile(r"PIL|pi_heif|pydicom|tifffile|finetune\.data\.images")
_WARNING_FILTER = ("ignore", None, Warning, _CODEC_MODULES, 0)
_LOGGERS = ("PIL.TiffImagePlugin", "imagecodecs", "pydicom", "tifffile")


class UnreadableImageError(FinetuneError):
    """A file that is skipped. The message is the reason."""


class AmbiguousImageError(UnreadableImageError):
    """A valid file with several pages or extra channels, which a setting must select from."""


def check_size(pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise UnreadableImageError(_TOO_LARGE)


@contextmanager
def limit_image_size(pixel_count: int) -> Iterator[None]:
    """Lower the limit of `check_size` for the whole process, as a server must."""
    global MAX_PIXELS, _TOO_LARGE
    previous = MAX_PIXELS, _TOO_LARGE
    MAX_PIXELS, _TOO_LARGE = pixel_count, _describe_limit(pixel_count)
    try:
        yield
    finally:
        MAX_PIXELS, _TOO_LARGE = previous


def choose_page(count: int, page: int | None) -> int:
    if count > 1 and page is None:
        raise AmbiguousImageError(f"a stack of {count} pages; choose one with data.page=0")
    if 1 < count <= (page or 0):
        raise AmbiguousImageError(f"has {count} pages, so data.page={page} is out of range")
    return (page or 0) if count > 1 else 0


@contextmanager
def convert_decoding_errors() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise UnreadableImageError(_TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError("not an image in a supported format") from None
    except CODEC_ERRORS as error:
        reason = getattr(error, "strerror", None) or f"damaged: {error}"
        raise UnreadableImageError(reason) from error


@contextmanager
def silence_codecs() -> Iterator[None]:
    """Suppress codec warnings and logs: a file is either decoded or rejected with a reason.

    Each call adds and removes its own filters. `catch_warnings` would restore the whole filter
    list, and so undo concurrent changes by other threads.
    """

    def reject_record(_: logging.LogRecord) -> bool:
        return False

    filters: Any = warnings.filters
    loggers = [logging.getLogger(name) for name in _LOGGERS]
    filters.insert(0, _WARNING_FILTER)
    for logger in loggers:
        logger.addFilter(reject_record)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(reject_record)
        with suppress(ValueError):  # the program has reset its filters
            filters.remove(_WARNING_FILTER)
