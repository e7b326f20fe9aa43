"""The decoder: any supported file or array to upright 8-bit sRGB at the model's input scale."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from finetune.data.images import color, dicom, errors, pillow, tiff
from finetune.data.images.geometry import PAD_COLOR, Geometry, Placement
from finetune.data.images.intensity import IntensityRange, measure_range, merge_ranges
from finetune.data.images.raster import Raster, to_channels_last
from finetune.data.index import Sample, Source, open_source

if TYPE_CHECKING:
    from finetune.config.schema import DataConfig

THUMBNAIL_SIZE = 40  # side in pixels. Runs store thumbnails, so their definition must not change.
HEADER_SIZE = 132  # the bytes that identify a file's format
# The behavior of runs that were saved before each of these fields existed.
_LEGACY_DEFAULTS = {"draft": 1.4, "aligned": False, "to_srgb": False, "version": 1}


class ImageInfo(NamedTuple):
    """The properties of one image that determine a dataset's decoder and groups."""

    intensity_range: IntensityRange | None = None  # if it is deeper than 8 bits
    hiding_backgrounds: tuple[str, ...] | None = None  # None if it is opaque
    identifiers: tuple[str, ...] = ()  # hashes of a DICOM file's patient tags


class Frame(NamedTuple):
    """The size of an upright image, and the EXIF orientation that turns it upright."""

    width: int
    height: int
    orientation: int = 1

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def is_stored_size(self, size: Sequence[float]) -> bool:
        """Return whether `size` is that of the stored pixels, and not that of the upright image."""
        return self.orientation > 4 and tuple(size) == self.size[::-1] != self.size


class ModelInput(NamedTuple):
    pixels: np.ndarray
    size: tuple[int, int]  # the width and the height of the upright image
    thumbnail: np.ndarray | None


@dataclass(frozen=True)
class Decoder:
    """The preprocessing of one model. The field names are keys in model.json."""

    geometry: Geometry
    levels: IntensityRange | None = None  # the intensity range of images with more than 8 bits
    page: int | None = None
    channels: tuple[int, ...] | None = None
    background: str = "white"  # the color behind transparent areas
    draft: float = 3.0  # a JPEG is downscaled while decoding, to at least draft * geometry.side
    aligned: bool = True  # whether a downscaled JPEG is resized by its `Placement`
    to_srgb: bool = True
    window: dicom.Window | None = None  # overrides `levels` and a DICOM file's own window
    version: int = 2  # 1 ignores DICOM windows and bit depths, and trusts a TIFF's alpha tag

    @property
    def intensity_range(self) -> IntensityRange | None:
        if self.window is None:
            return self.levels
        center, width = self.window
        return center - width / 2, center + width / 2

    def apply_settings(self, config: DataConfig) -> Decoder:
        """Return a copy with data.page, data.channels and data.window, where they are set."""
        return replace(
            self,
            page=self.page if config.page is None else config.page,
            channels=tuple(config.channels or ()) or self.channels,
            window=(config.window[0], config.window[1]) if config.window else self.window,
        )

    def fit_to_samples(self, samples: Sequence[Sample]) -> Decoder:
        """Return a copy with the intensity range and the background fitted to `samples`."""
        ranges = [sample.intensity_range for sample in samples if sample.intensity_range]
        unsuitable = [name for sample in samples for name in sample.hiding_backgrounds or ()]
        return replace(
            self,
            levels=merge_ranges(ranges) if ranges and not self.window else self.levels,
            background=min((self.background, *color.BACKGROUNDS), key=unsuitable.count),
        )

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        derived = {"resize_to": self.geometry.side, "pad_colour": PAD_COLOR}
        return dict(fields.pop("geometry")) | fields | derived

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Decoder:
        geometry = Geometry(*(saved[key] for key in ("size", "crop", "interpolation", "fit")))
        geometry = replace(geometry, width=saved.get("width"))
        fields = {key: saved.get(key, default) for key, default in _LEGACY_DEFAULTS.items()}
        for key in ("levels", "channels", "window"):
            fields[key] = saved.get(key) and tuple(saved[key])
        return cls(geometry, page=saved["page"], background=saved["background"], **fields)

    def decode(self, source: Source) -> tuple[np.ndarray, np.ndarray]:
        """Return the resized pixels, and a grayscale thumbnail of the whole image."""
        image, placement = self._load_image(source)
        return self.geometry.resize_image(image, placement), _create_thumbnail(image)

    def decode_input(self, source: Source, has_thumbnail: bool = False) -> ModelInput:
        image, placement = self._load_image(source)
        pixels = self.geometry.crop_center(self.geometry.resize_image(image, placement))
        size = (placement.width, placement.height) if placement else image.size
        return ModelInput(pixels, size, _create_thumbnail(image) if has_thumbnail else None)

    def decode_scaled(self, source: Source) -> np.ndarray:
        return self.geometry.resize_image(*self._load_image(source))

    def create_preview(self, source: Source, side: int) -> Image.Image:
        """Return the whole image for display, in its aspect ratio and at most `side` pixels."""
        decoder = replace(self, geometry=Geometry(side), draft=0.5)
        image = decoder._load_image(source)[0].convert("RGB")
        image.thumbnail((side, side), Image.Resampling.BILINEAR)
        return image

    def decode_centered(self, source: Source) -> np.ndarray:
        return self.decode_input(source).pixels

    def read_frame(self, source: Source) -> Frame:
        with self._open_image(source) as image:
            if isinstance(image, Raster):
                return Frame(image.array.shape[1], len(image.array))
            # Pillow decodes a whole PNG to find the rare EXIF chunk that follows its pixels.
            has_tags = image.format != "PNG" or "exif" in image.info
            orientation = pillow.get_orientation(image) if has_tags else 1
            width, height = image.size[::-1] if orientation > 4 else image.size
            return Frame(width, height, orientation)

    def read_info(self, source: Source) -> ImageInfo:
        """Return an image's `ImageInfo`. Pillow does not decode opaque 8-bit images."""
        identifiers: tuple[str, ...] = ()
        with self._open_image(source) as image:
            if not isinstance(image, Raster):
                return ImageInfo(None, color.find_hiding_backgrounds(image))
            if not isinstance(source, np.ndarray | Image.Image):
                with open_source(source) as file:
                    if dicom.is_dicom(file.read(HEADER_SIZE)):
                        identifiers = dicom.hash_identifiers(file)
            levels = None if image.array.dtype == np.uint8 else measure_range(image.color)
            if image.color is image.array:
                return ImageInfo(levels, None, identifiers)
            rendered = image.to_image(levels if levels and levels[0] < levels[1] else None)
            return ImageInfo(levels, color.find_hiding_backgrounds(rendered), identifiers)

    def _load_image(self, source: Source) -> tuple[Image.Image, Placement | None]:
        with self._open_image(source) as opened:
            if isinstance(opened, Raster):
                image = opened.to_image(self.intensity_range)
                placement = Placement(*image.size)
            elif opened is source:
                image = pillow.apply_orientation(opened)
                placement = Placement(*image.size)
            else:
                min_side = int(max(self.geometry.resized_shape) * self.draft)
                image, placement = pillow.load_image(opened, min_side)
            profile = image.info.get("icc_profile") if self.to_srgb else None
            image = color.flatten_image(image, profile, self.background)
            return image, placement if self.aligned else None

    @contextmanager
    def _open_image(self, source: Source) -> Iterator[Image.Image | Raster]:
        """Yield a lazy Pillow image if Pillow reads `source` losslessly, or else a `Raster`."""
        with errors.convert_decoding_errors(), errors.silence_codecs():
            if isinstance(source, np.ndarray):
                yield Raster(to_channels_last(source)).select_channels(self.channels)
                return
            if isinstance(source, Image.Image):
                needs_raster = self._needs_raster(source)
                yield self._to_raster(pillow.apply_orientation(source)) if needs_raster else source
                return
            with open_source(source) as file:
                if raster := self._read_raster(file):
                    yield raster.select_channels(self.channels)
                    return
                with pillow.open_image(file) as image:
                    if self._needs_raster(image):
                        yield self._to_raster(pillow.load_image(image, max(image.size))[0])
                    else:
                        yield image

    def _read_raster(self, file: BinaryIO) -> Raster | None:
        header = file.read(HEADER_SIZE)
        file.seek(0)
        if not header:
            raise errors.UnreadableImageError("the file is empty")
        if dicom.is_dicom(header):  # tested first, since its preamble may be a TIFF header
            return dicom.read_dicom(file, self.page, self.window, self.version)
        if tiff.is_tiff(header):
            return tiff.read_tiff(file, self.page, self.to_srgb, self.version)
        if is_16_bit_color_png(header):
            from imagecodecs import png_decode  # Pillow would truncate it to 8 bits

            with pillow.open_image(file) as image:
                file.seek(0)
                return Raster(png_decode(file.read()), profile=image.info.get("icc_profile"))
        return None

    def _needs_raster(self, image: Image.Image) -> bool:
        return bool(self.channels) or image.mode.startswith(("I", "F"))

    def _to_raster(self, image: Image.Image) -> Raster:
        array = np.asarray(image if image.mode.startswith(("I", "F")) else image.convert("RGBA"))
        return Raster(array, profile=image.info.get("icc_profile")).select_channels(self.channels)


def _create_thumbnail(image: Image.Image) -> np.ndarray:
    size = THUMBNAIL_SIZE, THUMBNAIL_SIZE
    return np.asarray(image.convert("L").resize(size, Image.Resampling.BILINEAR, reducing_gap=2.0))


def is_16_bit_color_png(header: bytes) -> bool:
    return header.startswith(b"\x89PNG") and header[24] == 16 and header[25] != 0


def is_jpeg(header: bytes) -> bool:
    """Test a file's first bytes. A JPEG is 8-bit and opaque, so it needs no `ImageInfo`."""
    return header.startswith(b"\xff\xd8\xff") and not dicom.is_dicom(header)
