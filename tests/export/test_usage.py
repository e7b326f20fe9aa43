"""An export's usage example reproduces the decoder. These tests load no model."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from PIL import Image

from finetune import FinetuneError
from finetune.data.images.decode import Decoder
from finetune.data.images.geometry import Geometry
from finetune.data.index import Sample
from finetune.export.usage import build_usage
from finetune.export.usage_check import check_usage, write_samples
from tests.data.test_dicom import build_scan, encode_scan, save_scan
from tests.helpers import create_image, save_image

DECODER = Decoder(Geometry(32, 0.8, "bicubic", "squash"), background="black")
WIDE = create_image(0, size=(301, 90))
RGB = np.asarray(create_image(1, size=(70, 131)))
DEEP = RGB.astype(np.uint16) * 15


def write_8_bit_images():
    exif, transparent = Image.Exif(), create_image(1).convert("RGBA")
    exif[0x0112] = 6
    transparent.putalpha(create_image(2).convert("L"))
    linear_gray = imagecodecs.cms_profile("gray", gamma=1.0)
    pillow_heif.from_pillow(WIDE).save("a.heic")
    return [
        save_image(WIDE, Path("wide.png")),
        save_image(WIDE, Path("rotated.jpg"), exif=exif),
        save_image(transparent, Path("transparent.png")),
        save_image(WIDE.convert("P"), Path("palette.png"), transparency=3),
        save_image(WIDE.convert("L"), Path("gray.jpg"), icc_profile=linear_gray),
        save_image(WIDE, Path("invalid_profile.jpg"), icc_profile=linear_gray[:100]),
        "a.heic",
    ]


def write_deep_images():
    Path("color.png").write_bytes(imagecodecs.png_encode(DEEP))
    tifffile.imwrite("color.tif", DEEP, photometric="rgb")
    tifffile.imwrite("stack.tif", np.moveaxis(DEEP, -1, 0), photometric="minisblack")
    tifffile.imwrite("4_bit.tif", RGB[..., 0] >> 4, bitspersample=4)
    tifffile.imwrite("infrared.tif", np.dstack([RGB, RGB[::-1, :, 0]]), photometric="rgb")
    tifffile.imwrite("premultiplied.tif", DEEP[..., [0, 0, 0, 0]], extrasamples=[1])
    compressed = build_scan(
        PixelData=pydicom.encaps.encapsulate([imagecodecs.jpegls_encode(DEEP[:32, :32, 0].copy())])
    )
    compressed.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLSLossless
    return [
        *("color.png", "color.tif", "stack.tif", "4_bit.tif", "infrared.tif", "premultiplied.tif"),
        save_image(Image.fromarray(DEEP[..., 0]), Path("gray.png")),
        save_image(WIDE.convert("LAB"), Path("lab.tif")),
        save_image(WIDE.convert("CMYK"), Path("cmyk.tif")),
        save_scan(encode_scan(16, 12, "MONOCHROME1", windowed=True), "windowed.dcm"),
        save_scan(encode_scan(10, 10), "10_bit.dcm"),
        save_scan(compressed, "compressed.dcm"),
    ]


def build_preprocessing(decoder, paths):
    headers = [Path(path).read_bytes()[:132] for path in paths]
    return build_usage("onnx", decoder, ["probabilities"], headers).preprocessing


def assert_reproduces_decoder(decoder, paths):
    code = compile(build_preprocessing(decoder, paths), "usage", "exec")
    for path in paths:
        exec(code, variables := {"PHOTO": str(path)})
        difference = np.asarray(variables["image"], int) - decoder.decode_centered(str(path))
        assert np.abs(difference).max() <= 1, path


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
def test_usage_reproduces_every_fit(fit):
    decoder = replace(DECODER, geometry=replace(DECODER.geometry, fit=fit))
    paths = [*write_8_bit_images(), save_image(Image.fromarray(DEEP[..., 0]), Path("deep.png"))]
    assert_reproduces_decoder(decoder, paths)
    assert_reproduces_decoder(replace(decoder, levels=(100.0, 4000.0)), paths)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"levels": (100.0, 4000.0)},
        {"levels": (100.0, 4000.0), "version": 1},
        {"window": (1000.0, 800.0)},
        {"channels": (2, 0, 1)},
    ],
)
def test_usage_reproduces_16_bit_color_tiff_and_dicom(options):
    paths = [*write_8_bit_images(), *write_deep_images()]
    assert_reproduces_decoder(replace(DECODER, page=1, **options), paths)


def test_usage_runs_without_this_package():
    decoder, paths = replace(DECODER, levels=(100.0, 4000.0)), write_deep_images()
    code = build_preprocessing(decoder, paths)
    script = f"import sys\nsys.modules['finetune'] = None\nPHOTO = 'windowed.dcm'\n{code}"
    subprocess.run([sys.executable, "-c", f"{script}\nnp.save('pixels', image)"], check=True)
    assert np.array_equal(np.load("pixels.npy"), decoder.decode_centered("windowed.dcm"))


@pytest.mark.parametrize(
    ("path", "message"),
    [("color.png", r"decodes color\.png with a mean error"), ("10_bit.dcm", "cannot read 10_bit")],
)
def test_the_check_rejects_usage_that_misreads_a_sample(tmp_path, path, message):
    write_deep_images()
    decoder = replace(DECODER, levels=(100.0, 4000.0))
    samples = write_samples([Sample(path, path)], decoder, tmp_path)
    correct = build_usage("onnx", decoder, [], [samples[0].header])._replace(inference="")
    check_usage(correct, samples, decoder, tmp_path, lambda variables: 0)
    with pytest.raises(FinetuneError, match=message):
        check_usage(build_usage("onnx", DECODER, [], []), samples, decoder, tmp_path, None)


def test_the_check_samples_a_rare_file_type(tmp_path):
    paths = [str(save_image(create_image(n), Path(f"{n}.jpg"))) for n in range(6)] + [
        save_scan(build_scan(), "a.dcm")
    ]
    samples = write_samples([Sample(path, path) for path in paths], DECODER, tmp_path)
    assert [sample.name for sample in samples] == ["0.jpg", "1.jpg", "2.jpg", "a.dcm"]
