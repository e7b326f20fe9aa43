"""Decoding with Pillow, without lasting changes to its global state."""

import io
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from PIL import ExifTags, Image

from finetune.data.images.errors import CODEC_ERRORS, MAX_PIXELS, UnreadableImageError, check_size
from finetune.data.images.geometry import Placement

# Pillow would pass other formats, such as EPS, to external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")
TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_EOI_MARKER = b"\xff\xd9"
# Arbitrary entropy-coded data, with every restart marker that a decoder might expect.
_FILLER = b"".join(bytes(range(90, 250, 3)) + bytes([0xFF, 0xD0 + n]) for n in range(8))
_SIZE_LIMIT_LOCK = threading.RLock()


@contextmanager
def open_image(file: BinaryIO) -> Iterator[Image.Image]:
    """Yield a lazy image. Pillow's size limit is raised only while a larger image is read."""
    try:
        image = _open_by_content(file)
    except Image.DecompressionBombError:
        pass
    else:
        yield image
        return
    with _SIZE_LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
        try:
            yield _open_by_content(file)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _open_by_content(file: BinaryIO) -> Image.Image:
    image: Image.Image
    try:
        image = Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError, ValueError:
        file.seek(0)
        header = file.read(8)
        if header.startswith(b"\x89PNG"):
            image = Image.open(io.BytesIO(header + _strip_ancillary_chunks(file)), formats=["PNG"])
        elif header[4:] == b"ftyp":
            from pi_heif import HeifImageFile

            file.seek(0)
            image = HeifImageFile(file)
        else:
            raise
    check_size(image.width * image.height)
    return image


def _strip_ancillary_chunks(png: BinaryIO) -> bytes:
    """Return a PNG's chunks except text and corrupt ancillary chunks, which viewers ignore."""
    chunks = []
    while len(header := png.read(8)) == 8:
        chunk_type, body, checksum = header[4:], png.read(int.from_bytes(header[:4])), png.read(4)
        is_valid = zlib.crc32(chunk_type + body) == int.from_bytes(checksum)
        if chunk_type[:1].isupper() or (is_valid and chunk_type not in (b"tEXt", b"zTXt", b"iTXt")):
            chunks += [header, body, checksum]
    return b"".join(chunks)


def load_image(image: Any, min_side: int) -> tuple[Image.Image, Placement]:
    """Decode a lazy image and orient it. A JPEG is downscaled by 2, 4 or 8, to >= `min_side`."""
    if image.format in ("JPEG", "MPO"):
        file = image.fp
        file.seek(-len(_EOI_MARKER), io.SEEK_END)
        # An interrupted download may end in zero bytes, which would decode without an error.
        if file.read() != bytes(2):
            with suppress(OSError):
                return _load_jpeg(image, min_side)
        file.seek(0)
        return _load_jpeg(_restore_eoi_marker(file.read()), min_side)
    image = apply_orientation(image)
    return image, Placement(*image.size)


def _load_jpeg(jpeg: Image.Image, min_side: int) -> tuple[Image.Image, Placement]:
    size, draft = jpeg.size, jpeg.draft(None, (min_side, min_side))
    shrink = round(size[0] / draft[1][2]) if draft else 1
    image, orientation = apply_orientation(jpeg), get_orientation(jpeg)
    width, height = size[::-1] if orientation > 4 else size
    left = image.width - width / shrink if orientation in (2, 3, 6, 7) else 0
    top = image.height - height / shrink if orientation in (3, 4, 7, 8) else 0
    return image, Placement(width, height, shrink, left, top)


def _restore_eoi_marker(jpeg: bytes) -> Image.Image:
    """Append the end-of-image marker. Complete data decodes identically whatever follows it."""
    jpeg = jpeg.rstrip(b"\0") if jpeg.endswith(bytes(2)) else jpeg.removesuffix(b"\xff")
    unpadded, padded = (
        _open_by_content(io.BytesIO(jpeg + tail + _EOI_MARKER)) for tail in (b"", _FILLER)
    )
    expected = 64 * len(unpadded.getbands())
    lacks_scans = "progressive" in unpadded.info and _count_complete_coefficients(jpeg) < expected
    if lacks_scans or unpadded.tobytes() != padded.tobytes():
        raise UnreadableImageError("damaged: the file is truncated")
    return _open_by_content(io.BytesIO(jpeg + _EOI_MARKER))


def _count_complete_coefficients(progressive: bytes) -> int:
    """Count the DCT coefficients, of 64 per channel, that the scans code to full precision."""
    count = 0
    for scan in progressive.split(b"\xff\xc2")[-1].split(b"\xff\xda")[1:]:
        first, last, bits = scan[3 + 2 * scan[2] :][:3]
        count += 0 if bits & 15 else scan[2] * (last - first + 1)
    return count


def apply_orientation(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. `exif_transpose` rewrites tags, and fails on a mistyped one."""
    image.load()  # applies a TIFF's orientation
    orientation = get_orientation(image)
    return image if orientation == 1 else image.transpose(TRANSPOSES[orientation])


def get_orientation(image: Image.Image) -> int:
    with suppress(*CODEC_ERRORS):
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in TRANSPOSES:
            return int(orientation)
    return 1
