import json
import re
import struct
import subprocess
import sys
import zlib
from contextlib import suppress
from dataclasses import replace

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from finetune import FinetuneError
from finetune._internal.files import read_json
from finetune.data.images.decode import Decoder
from finetune.data.images.errors import AmbiguousImageError, UnreadableImageError
from finetune.data.images.geometry import Geometry
from finetune.data.images.raster import is_one_image
from tests.helpers import ROOT, create_class_directories, create_image, load_dataset, save_image

DECODER = Decoder(Geometry(32))
IMAGE = create_image(0, size=(96, 64))


def measure_error(source, expected=IMAGE, decoder=DECODER):
    actual = decoder.decode_scaled(str(source)).astype(int)
    return np.abs(actual - DECODER.decode_scaled(expected)).mean()


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *((name, "RGB") for name in ("jpeg", "png", "webp", "bmp", "gif", "tiff", "heif", "avif")),
        *(("jpeg", "CMYK"), ("tiff", "CMYK"), ("jpeg", "L"), ("tiff", "L"), ("tiff", "1")),
        *(("bmp", "P"), ("png", "P"), ("tiff", "P")),
        *(("webp", "RGBA"), ("tiff", "RGBA"), ("png", "LA")),
    ],
)
def test_format_is_detected_from_content_not_extension(tmp_path, format, mode):
    image = IMAGE.convert(mode)
    if format == "heif":
        pillow_heif.from_pillow(image).save(tmp_path / "a.jpg")
    else:
        save_image(image, tmp_path / "a.jpg", format=format)
    assert measure_error(tmp_path / "a.jpg", image.convert("RGB")) < 5


@pytest.mark.parametrize("format", ["jpeg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation_is_applied(tmp_path, format, orientation):
    image = IMAGE.copy()
    image.getexif()[0x0112] = orientation
    path = save_image(image, tmp_path / "a", format=format, exif=image.getexif())
    assert measure_error(path, ImageOps.exif_transpose(image)) < 5


def test_transparent_areas_are_composited_on_white(tmp_path):
    hidden = IMAGE.convert("RGBA")
    hidden.putalpha(0)
    assert DECODER.decode_scaled(str(save_image(hidden, tmp_path / "a.png"))).min() == 255


WRITERS = {
    "gray png": lambda path, a: Image.fromarray(a[..., 0]).save(path, "png"),
    "color png": lambda path, a: path.write_bytes(imagecodecs.png_encode(a)),
    "color tiff": lambda path, a: tifffile.imwrite(path, a, photometric="rgb", compression="lzw"),
    "float tiff": lambda path, a: tifffile.imwrite(path, a[..., 0].astype("f4") / 7),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_high_bit_depth_images_use_one_intensity_range(tmp_path, train_tiny_model, kind):
    for name, max_value in (("bright", 4000), ("dim", 1000)):
        (tmp_path / name).mkdir()
        for n in range(8):
            twelve_bits = np.random.default_rng(n).integers(0, max_value, (32, 32, 3), np.uint16)
            WRITERS[kind](tmp_path / name / f"{n}.tif", twelve_bits)
    run = train_tiny_model("recipe=probe", data=tmp_path)
    means = [
        run.metadata.decoder.decode_scaled(str(tmp_path / name / "0.tif")).mean()
        for name in run.classes
    ]
    assert means == pytest.approx([127, 32], abs=5)
    assert [prediction.label for prediction in run.predict(tmp_path)] == ["bright"] * 8 + [
        "dim"
    ] * 8


def test_intensity_range_defaults_to_the_dtype_range(tmp_path):
    path = save_image(Image.fromarray(np.full((8, 8), 2**14, np.uint16)), tmp_path / "a.png")
    assert DECODER.decode_scaled(str(path)).mean() == 64


def test_multipage_and_multichannel_images_require_a_setting(tmp_path):
    levels = np.arange(5, dtype=np.uint8)[:, None, None] * np.full((16, 16), 50, np.uint8)
    tifffile.imwrite(stack := str(tmp_path / "stack.tif"), levels, photometric="minisblack")
    tifffile.imwrite(
        bands := str(tmp_path / "bands.tif"), levels, imagej=True, metadata={"axes": "CYX"}
    )
    for path, setting in ((stack, r"data\.page"), (bands, r"data\.channels")):
        with pytest.raises(AmbiguousImageError, match=setting):
            DECODER.decode_scaled(path)
    assert replace(DECODER, page=3).decode_scaled(stack).mean() == 150
    assert replace(DECODER, channels=(4, 0, 1)).decode_scaled(bands)[0, 0].tolist() == [200, 0, 50]
    create_class_directories(tmp_path / "set", 20)
    tifffile.imwrite(tmp_path / "set/red/stack.tif", levels, photometric="minisblack")
    with pytest.raises(FinetuneError, match=r"stack\.tif.*data\.page"):
        load_dataset(tmp_path / "set")


FORMAT_2 = Decoder.from_json(read_json(ROOT / "tests/runs/format_2/model.json")["preprocessing"])
UNRESIZED = Decoder(Geometry(32, fit="squash"))
RGB = np.asarray(create_image(0, size=(32, 32)))
BAND = np.asarray(create_image(1, size=(32, 32)))[..., 0]


def write_tiff(array, **options):
    tifffile.imwrite("a.tif", array, **options)
    return "a.tif"


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("bits", [1, 2, 4, 10, 12])
def test_a_tiff_is_scaled_by_its_bit_depth(bits, photometric):
    values = np.rint(BAND / 255 * (2**bits - 1))
    stored = values.astype({1: bool, 2: "u1", 4: "u1"}.get(bits, "u2"))
    expected = values * 255 / (2**bits - 1)
    expected = 255 - expected if photometric == "miniswhite" else expected
    for array in (stored, np.stack([stored] * 2)):
        path = write_tiff(array, bitspersample=bits, photometric=photometric)
        actual = replace(UNRESIZED, page=1).decode_scaled(path)[..., 0]
        assert np.abs(actual - expected).max() <= 0.51


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("ZYX", {}),
        ("ZYXS", {"compression": "zlib"}),
        ("ZSYX", {"planarconfig": "separate"}),
        ("TZCYX", {"imagej": True}),
        ("TZCYX", {"imagej": True, "truncate": True, "byteorder": ">"}),
        ("CTZYX", {"ome": True}),
    ],
)
def test_the_size_limit_applies_to_the_selected_page(monkeypatch, axes, options):
    sizes = {"T": 2, "Z": 5, "C": 3, "S": 3, "Y": 32, "X": 32}
    stack = np.random.default_rng(0).integers(0, 256, [sizes[axis] for axis in axes], np.uint16)
    photometric = "rgb" if "S" in axes else "minisblack"
    path = write_tiff(stack * 257, photometric=photometric, metadata={"axes": axes}, **options)
    plane = stack[tuple({"T": 1, "Z": 3}.get(axis, slice(None)) for axis in axes)]
    expected = np.moveaxis(plane, 0, -1) if len(plane) == 3 else np.atleast_3d(plane)
    decoder = replace(UNRESIZED, page=8 if "T" in axes else 3)
    monkeypatch.setattr("finetune.data.images.errors.MAX_PIXELS", 3 * 32 * 32)
    assert (decoder.decode_scaled(path) == expected).all()
    monkeypatch.setattr("finetune.data.images.errors.MAX_PIXELS", 32 * 32 - 1)
    with pytest.raises(UnreadableImageError, match="megapixels"):
        decoder.decode_scaled(path)


def test_a_page_is_found_among_pages_of_different_sizes():
    for value, side in ((10, 8), (20, 16), (30, 24)):
        write_tiff(np.full((side, side), value, np.uint8), append=True)
    means = [replace(DECODER, page=n).decode_scaled("a.tif").mean() for n in range(3)]
    assert means == [10, 20, 30]


@pytest.mark.parametrize("tag", ["unassalpha", "assocalpha"])
@pytest.mark.parametrize(("dtype", "gain"), [("u1", 1), ("u2", 16), ("f4", 0.001)])
def test_an_infrared_band_marked_as_alpha_is_not_composited(dtype, gain, tag):
    bands = np.dstack([RGB, BAND])
    bands[:12] = 0  # no data
    path = write_tiff(bands.astype(dtype) * gain, photometric="rgb", extrasamples=[tag])
    decoder = replace(UNRESIZED, levels=(0, 255 * gain))
    assert np.array_equal(decoder.decode_scaled(path), bands[..., :3])
    assert np.array_equal(
        replace(decoder, channels=(3, 0, 1)).decode_scaled(path), bands[..., [3, 0, 1]]
    )


@pytest.mark.parametrize(
    ("color", "alpha"),
    [
        (RGB, 255 * (BAND > 120)),
        (RGB, (BAND * 4.0 - 400).clip(0, 255)),
        (RGB, np.full((32, 32), 100)),
        (RGB, np.tile(np.arange(32) * 8, (32, 1))),
        (RGB * 0, BAND),
    ],
    ids=["mask", "soft mask", "uniform", "gradient", "one-color drawing"],
)
def test_transparency_in_a_tiff_is_composited(color, alpha):
    rgba = np.dstack([color, alpha]).astype(np.uint8)
    path = write_tiff(rgba, photometric="rgb", extrasamples=["unassalpha"])
    opacity = rgba[..., 3:] / 255
    expected = color * opacity + 255 * (1 - opacity)
    assert np.abs(UNRESIZED.decode_scaled(path) - expected).max() <= 1


def test_format_2_keeps_its_tiff_decoding():
    decoder = replace(FORMAT_2, geometry=UNRESIZED.geometry)
    assert np.array_equal(
        decoder.decode_scaled(write_tiff(BAND >> 4, bitspersample=4))[..., 0], BAND >> 4
    )
    path = write_tiff(rgba := np.dstack([RGB, BAND]), photometric="rgb", extrasamples=[2])
    assert np.array_equal(
        decoder.decode_scaled(path), UNRESIZED.decode_scaled(Image.fromarray(rgba))
    )


def test_sizes_are_accepted_up_to_the_pixel_limit(tmp_path):
    for size in ((8, 8), (4000, 8), (16320, 12240)):
        path = save_image(Image.new("L", size, 77), tmp_path / "a.jpg")
        assert DECODER.decode_centered(str(path)).tolist() == np.full((32, 32, 3), 77).tolist()
    bomb = bytearray(save_image(IMAGE, tmp_path / "a.png").read_bytes())
    bomb[16:24] = struct.pack(">II", 20_000, 20_000)
    bomb[29:33] = struct.pack(">I", zlib.crc32(bomb[12:29]))
    (tmp_path / "a.png").write_bytes(bomb)
    with pytest.raises(UnreadableImageError, match="300 megapixels"):
        DECODER.decode_scaled(str(tmp_path / "a.png"))


FORMAT_1 = Decoder.from_json(read_json(ROOT / "tests/runs/format_1/model.json")["preprocessing"])
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
BGR = re.sub(rb"[rb]XYZ", lambda tag: b"bXYZ" if tag[0] == b"rXYZ" else b"rXYZ", SRGB)
SWAPPED = Image.merge("RGB", IMAGE.split()[::-1])


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *((format, "RGB") for format in ("jpeg", "png", "webp", "tiff", "avif", "heif")),
        *(("png", "RGBA"), ("png", "P"), ("tiff", "RGBA"), ("tiff", "16 bits")),
    ],
)
def test_icc_profile_is_converted_to_srgb(tmp_path, format, mode):
    path = tmp_path / "a"
    if format == "heif":
        pillow_heif.from_pillow(SWAPPED).save(path, icc_profile=BGR)
    elif mode == "16 bits":
        tifffile.imwrite(path, np.asarray(SWAPPED, np.uint16) * 257, iccprofile=BGR)
    else:
        save_image(SWAPPED.convert(mode), path, format=format, icc_profile=BGR)
    assert measure_error(path) < 5 < measure_error(path, SWAPPED)


@pytest.mark.parametrize(("profile", "mode"), [(SRGB, "RGB"), (BGR[:200], "RGB"), (BGR, "L")])
def test_srgb_or_invalid_profile_leaves_pixels_unchanged(tmp_path, profile, mode):
    image = IMAGE.convert(mode)
    assert measure_error(save_image(image, tmp_path / "a.png", icc_profile=profile), image) == 0


@pytest.mark.parametrize("mode", ["L", "LA"])
def test_grayscale_profile_is_converted_to_srgb(tmp_path, mode):
    linear = imagecodecs.cms_profile("gray", gamma=1.0)
    path = save_image(
        Image.new("L", (8, 8), 55).convert(mode), tmp_path / "a.png", icc_profile=linear
    )
    assert DECODER.decode_scaled(str(path)).mean() == pytest.approx(128, abs=1)


def test_cielab_is_read_at_8_and_16_bits(tmp_path):
    path = save_image(IMAGE.convert("LAB"), tmp_path / "a.tif")
    lab_16_bit = tifffile.imread(path).view(np.uint8).astype(np.uint16) << 8
    tifffile.imwrite(tmp_path / "b.tif", lab_16_bit, photometric="cielab")
    assert measure_error(path) < 2 and measure_error(tmp_path / "b.tif") < 2


def test_premultiplied_alpha_is_not_darkened_twice(tmp_path):
    image = IMAGE.convert("RGBA")
    image.putalpha(128)
    multiplied = np.frombuffer(image.convert("RGBa").tobytes(), np.uint8).reshape(64, 96, 4)
    tifffile.imwrite(tmp_path / "a.tif", multiplied, photometric="rgb", extrasamples=["assocalpha"])
    assert measure_error(tmp_path / "a.tif", image) < 1


def test_format_1_decoding_is_preserved_and_decoder_json_round_trips(tmp_path):
    tagged = str(save_image(SWAPPED, tmp_path / "a.png", icc_profile=BGR))
    assert np.array_equal(FORMAT_1.decode_scaled(tagged), FORMAT_1.geometry.resize_image(SWAPPED))
    with Image.open(
        large := save_image(create_image(0, size=(800, 600)), tmp_path / "a.jpg")
    ) as image:
        image.draft(None, (50, 50))
        assert np.array_equal(
            FORMAT_1.decode_scaled(str(large)), FORMAT_1.geometry.resize_image(image)
        )
    new = Decoder(Geometry(8, fit="pad"), (1.0, 9.0), 2, (0, 1, 2), "black", window=(4.0, 2.0))
    assert Decoder.from_json(json.loads(json.dumps(new.to_json()))) == new


@pytest.mark.parametrize("fit", ["squash", "pad", "crop"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_jpeg_draft_decoding_matches_full_decoding(tmp_path, fit, orientation):
    blocks = np.random.default_rng(0).integers(30, 220, (24, 32), np.uint8)
    image = Image.fromarray(blocks).resize((601, 449), Image.Resampling.NEAREST)
    path = save_image(
        image, tmp_path / "a.jpg", exif=build_exif((0x0112, 3, 1, bytes([0, orientation])))
    )
    decoder = Decoder(Geometry(32, interpolation="bicubic", fit=fit))
    expected = decoder.decode_scaled(np.asarray(ImageOps.exif_transpose(Image.open(path)))).astype(
        int
    )
    assert np.abs(decoder.decode_scaled(str(path)) - expected).mean() < 1


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_jpeg_without_eoi_marker_is_accepted_but_truncated_data_is_rejected(tmp_path, options):
    path = save_image(IMAGE, tmp_path / "a.jpg", quality=95, **options)
    content, pixels = path.read_bytes(), DECODER.decode_scaled(str(path))
    for missing_bytes in (1, 2):
        path.write_bytes(content[:-missing_bytes])
        assert np.array_equal(DECODER.decode_scaled(str(path)), pixels)
    marker_offsets = [match.start() for match in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", content)]
    for length in (*marker_offsets, len(content) // 2, len(content) - 40):
        for rest in (b"", bytes(len(content))):
            path.write_bytes(content[:length] + rest)
            with pytest.raises(UnreadableImageError):
                DECODER.decode_scaled(str(path))


def test_png_with_bad_ancillary_chunks_or_no_iend_is_accepted(tmp_path):
    (metadata := PngImagePlugin.PngInfo()).add_text("history", "edited " * 10**6, zip=True)
    path = save_image(IMAGE, tmp_path / "a.png", pnginfo=metadata)
    assert measure_error(path) == 0
    content = save_image(IMAGE, path, dpi=(72, 72)).read_bytes()
    for damaged in (content.replace(b"pHYs\0", b"pHYs\1"), content[:-12]):
        path.write_bytes(damaged)
        assert measure_error(path) == 0
    path.write_bytes(content[:-200])
    with pytest.raises(UnreadableImageError, match="truncated"):
        measure_error(path)


def build_exif(*entries):
    tags = b"".join(struct.pack(">HHI4s", *entry) for entry in entries)
    return b"Exif\0\0MM\0*" + struct.pack(">IH", 8, len(entries)) + tags + bytes(4)


@pytest.mark.parametrize("format", ["jpeg", "png", "webp"])
@pytest.mark.parametrize(
    "mistyped",
    [(0x011A, 2, 3, b"72"), (0x010F, 11, 1, b"abcd"), (0x0131, 2, 900, b"\0\0\1\0")],
    ids=["text for a number", "a number for text", "past the end"],
)
def test_mistyped_exif_tag_does_not_affect_orientation(tmp_path, format, mistyped, recwarn):
    tags = build_exif((0x0112, 3, 1, b"\0\6"), mistyped)
    rotated = IMAGE.transpose(Image.Transpose.ROTATE_90)
    assert measure_error(save_image(rotated, tmp_path / "a", format=format, exif=tags)) < 5
    assert not recwarn


def test_non_numeric_orientation_is_ignored(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.asarray(IMAGE), extratags=[(274, "s", 0, "top", True)])
    assert measure_error(tmp_path / "a.tif") == 0
    assert measure_error(save_image(IMAGE, tmp_path / "a.png", exif=b"Exif\0\0nonsense")) == 0


def test_tiff_with_unknown_photometric_tag_is_read_unconverted(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.asarray(IMAGE))
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite(77)
    assert measure_error(path) == 0


def test_channels_first_arrays_are_accepted():
    last = np.asarray(IMAGE.convert("RGBA"))
    first = np.moveaxis(last, -1, 0)
    for planes in (first, first[:3], first[:3] / 255):
        assert is_one_image(planes)
        assert np.array_equal(DECODER.decode_scaled(planes), DECODER.decode_scaled(last))
    assert np.array_equal(DECODER.decode_scaled(first[:1]), DECODER.decode_scaled(first[0]))
    bands = first[[3, 3, 2, 1, 0, 3]]
    assert np.array_equal(
        replace(DECODER, channels=(4, 3, 2)).decode_scaled(bands), DECODER.decode_scaled(last)
    )
    for batch in (first[:2], first[[0, 1, 2, 0]], bands, first[None], list(first[:3])):
        assert not is_one_image(batch)


def test_decoding_changes_no_global_state_and_logs_nothing(tmp_path):
    pillow_heif.from_pillow(IMAGE).save(tmp_path / "a.heic")
    save_image(Image.new("L", (17_000, 17_000)), tmp_path / "giant.jpg")
    save_image(Image.new("L", (10_000, 10_000)), tmp_path / "large.jpg")
    tifffile.imwrite(tmp_path / "a.tif", np.asarray(IMAGE), extratags=[(274, "H", 1, 99, True)])
    code = """if True:
        import logging, os, sys, warnings, numpy, tifffile
        from PIL import Image
        Image.init()
        def get_state():
            loggers = [logging.getLogger(name) for name in ("", "PIL", "tifffile")]
            settings = [(log.level, [*log.filters], [*log.handlers]) for log in loggers]
            pillow = Image.MAX_IMAGE_PIXELS, dict(Image.OPEN)
            return pillow, [*warnings.filters], settings, dict(os.environ)
        before = get_state()
        from finetune.data.images.decode import Decoder, Geometry
        import finetune.data.duplicates.alignment
        for path in sys.argv[1:]:
            Decoder(Geometry(8)).decode_scaled(path)
        assert get_state() == before
    """
    process = subprocess.run([sys.executable, "-c", code, *tmp_path.iterdir()], capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")


@given(st.sampled_from(["jpeg", "png", "tiff", "webp", "gif", "bmp"]), st.data())
@settings(max_examples=200)
def test_damaged_file_is_decoded_or_rejected_with_a_reason(tmp_path_factory, format, data):
    path = save_image(
        IMAGE, tmp_path_factory.getbasetemp() / "damaged", format=format, icc_profile=BGR
    )
    content = bytearray(path.read_bytes())
    for _ in range(3):
        content[data.draw(st.integers(0, 160))] = data.draw(st.integers(0, 255))
    path.write_bytes(content)
    with suppress(UnreadableImageError):
        assert DECODER.decode_centered(str(path)).shape == (32, 32, 3)
