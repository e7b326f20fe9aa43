"""An export's usage example: standalone Python from the image PHOTO to the model's outputs."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from finetune.data.images import dicom, errors, intensity, tiff
from finetune.data.images.color import BACKGROUNDS
from finetune.data.images.decode import HEADER_SIZE, Decoder, is_16_bit_color_png
from finetune.data.images.geometry import PAD_COLOR, Geometry
from finetune.data.images.raster import Raster

# For each format: its imports, the call to the model at PATH, and reading its metadata.
_CALLS = {
    "savedmodel": """\
import pathlib, tensorflow as tf

loaded = tf.saved_model.load(PATH)
outputs = loaded.signatures["serving_default"](images=np.asarray(image, "float32")[None])
metadata = json.loads(pathlib.Path(PATH, "assets.extra/finetune.json").read_text())""",
    "litert": """\
import zipfile
from ai_edge_litert.interpreter import Interpreter

outputs = Interpreter(PATH).get_signature_runner()(pixels=np.asarray(image)[None])
metadata = json.loads(zipfile.ZipFile(PATH).read("finetune.json"))""",
    "onnx": """\
import onnxruntime

session = onnxruntime.InferenceSession(PATH)
names = [output.name for output in session.get_outputs()]
outputs = dict(zip(names, session.run(names, {"pixels": np.asarray(image)[None]})))
metadata = json.loads(session.get_modelmeta().custom_metadata_map["finetune.json"])""",
}
# What the decoder's source needs in order to run outside this package.
_PRELUDE = f"""\
import math, re
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

UnreadableImageError = AmbiguousImageError = ValueError
IntensityRange = Window = tuple
Self = Any
MAX_PIXELS, _TOO_LARGE = {errors.MAX_PIXELS}, "the image is too large"
"""
_RASTER_DEFINITIONS = (
    *(errors.check_size, errors.choose_page, intensity.measure_range, intensity.get_dtype_range),
    *(Raster, is_16_bit_color_png),
)


class Usage(NamedTuple):
    preprocessing: str  # defines `image`, the model's input
    inference: str  # defines `classes`, and one variable for each output
    is_resized: bool  # a SavedModel resizes its input itself

    def __str__(self) -> str:
        return f"{self.preprocessing}\n\n{self.inference}"

    def add_postprocessing(self, lines: Sequence[str]) -> Usage:
        return self._replace(inference="\n".join([self.inference, "", *lines]))


def build_usage(
    format: str, decoder: Decoder, output_names: list[str], headers: Sequence[bytes]
) -> Usage:
    """Return code that reads the file formats of `headers`, the first bytes of sample images."""
    is_resized = format != "savedmodel"
    preprocessing = [
        "import contextlib, io, json, numpy as np",
        "from PIL import Image, ImageCms, ImageOps",
        *_build_decoding(decoder, headers),
        *_build_compositing(decoder),
        *(["size = image.size"] if decoder.geometry.width else ()),
        *(_build_resizing(decoder.geometry) if is_resized else ()),
    ]
    inference = [
        _CALLS[format],
        *(f'{name} = np.asarray(outputs["{name}"])[0]' for name in output_names),
        'classes = metadata["classes"]',
    ]
    return Usage("\n".join(preprocessing), "\n".join(inference), is_resized)


def _build_decoding(decoder: Decoder, headers: Sequence[bytes]) -> list[str]:
    """Use Pillow where it is lossless. Otherwise embed the source of the decoder's own readers."""
    lines = []
    if any(header[4:8] == b"ftyp" and b"avif" not in header for header in headers):
        lines += ["import pi_heif", "", "pi_heif.register_heif_opener()"]
    has_dicom = any(map(dicom.is_dicom, headers))
    if not (
        has_dicom
        or any(tiff.is_tiff(header) or is_16_bit_color_png(header) for header in headers)
        or decoder.intensity_range
        or decoder.channels
        or decoder.page is not None
    ):
        return [
            *lines,
            "",
            "image = ImageOps.exif_transpose(Image.open(PHOTO))",
            'if image.mode.startswith("I"):  # 16-bit grayscale',
            '    image = Image.fromarray((np.asarray(image) / 257).round().astype("uint8"))',
        ]
    definitions: list[Any] = [*_RASTER_DEFINITIONS, *tiff.STANDALONE]
    definitions += dicom.STANDALONE if has_dicom else ()
    lines += [
        _PRELUDE,
        *map(inspect.getsource, definitions),
        f"page, channels, version = {decoder.page}, {decoder.channels}, {decoder.version}",
        'with open(PHOTO, "rb") as file:',
        f"    header, raster = file.read({HEADER_SIZE}), None",
        "    file.seek(0)",
        "    if is_16_bit_color_png(header):",
        "        import imagecodecs",
        '        profile = Image.open(PHOTO).info.get("icc_profile")',
        "        raster = Raster(imagecodecs.png_decode(file.read()), profile=profile)",
    ]
    if has_dicom:
        lines += [
            "    elif is_dicom(header):",
            "        import pydicom",
            "        dataset = pydicom.dcmread(file, force=True)",
            f"        raster = decode_dicom(dataset, page, {decoder.window}, version)",
        ]
    return [
        *lines,
        "    elif is_tiff(header):",
        f"        raster = read_tiff(file, page, {decoder.to_srgb}, version)",
        "if not raster:",
        "    image = ImageOps.exif_transpose(Image.open(PHOTO))",
        '    if (is_deep := image.mode.startswith(("I", "F"))) or channels:',
        '        array = np.asarray(image if is_deep else image.convert("RGBA"))',
        '        raster = Raster(array, profile=image.info.get("icc_profile"))',
        "if raster:",
        f"    image = raster.select_channels(channels).to_image({decoder.intensity_range})",
    ]


def _build_compositing(decoder: Decoder) -> list[str]:
    to_srgb = [
        'if profile := image.info.get("icc_profile"):',
        '    image = image.convert({"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB"))',
        "    with contextlib.suppress(ImageCms.PyCMSError):  # an invalid profile is ignored",
        '        profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")',
        '        image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB")',
    ]
    return [
        'alpha = image.convert("RGBA").getchannel("A")',
        *(to_srgb if decoder.to_srgb else ()),
        f'background = Image.new("RGB", image.size, {(BACKGROUNDS[decoder.background],) * 3})',
        'image = Image.composite(image.convert("RGB"), background, alpha)',
    ]


def _build_resizing(geometry: Geometry) -> list[str]:
    resize = f"image.resize({geometry.resized_shape[::-1]}, Image.{geometry.interpolation.upper()}"
    if geometry.fit == "squash":
        return [f"image = {resize})"]
    if geometry.fit == "pad":
        return [
            "side = max(image.size)",
            "padding = (side - image.width) // 2, (side - image.height) // 2",
            f"image = ImageOps.expand(image, padding, {(PAD_COLOR,) * 3})",
            f"image = {resize})",
        ]
    return [
        "side = min(image.size)",
        "left, top = (image.width - side) // 2, (image.height - side) // 2",
        f"image = {resize}, (left, top, left + side, top + side))",
        f"image = ImageOps.crop(image, {geometry.margin})",
    ]
