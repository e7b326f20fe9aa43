from dataclasses import replace

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import encaps, uid

from finetune import FinetuneError
from finetune._internal.files import read_json
from finetune.cache.shards import Cache
from finetune.config.compose import load_config
from finetune.config.schema import CacheConfig
from finetune.data.image_cache import identify_images, open_image_cache
from finetune.data.images.decode import Decoder
from finetune.data.images.errors import AmbiguousImageError, UnreadableImageError
from finetune.data.images.geometry import Geometry
from finetune.data.index import Index, Sample
from tests.helpers import ROOT, create_image

COLOR = np.asarray(create_image(0, size=(32, 32)))
GRAY = COLOR[..., 0]
GRAY_12_BIT = GRAY.astype(np.uint16) * 16
DECODER = Decoder(Geometry(32))


def build_scan(pixels=GRAY_12_BIT, kind="MONOCHROME2", bits=12, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, kind, bits)
    dataset.update(tags)
    return dataset


def save_scan(dataset, path="IM0001"):
    dataset.save_as(path, enforce_file_format=True)
    return str(path)


def measure_error(path, expected=GRAY, decoder=DECODER):
    return np.abs(decoder.decode_scaled(path) - np.atleast_3d(expected).astype(int)).max()


@pytest.mark.parametrize("levels", [None, (0, 4095)])
def test_monochrome1_is_inverted(levels):
    decoder = replace(DECODER, levels=levels)
    assert measure_error(save_scan(build_scan()), decoder=decoder) <= 1
    assert (
        measure_error(save_scan(build_scan(4095 - GRAY_12_BIT, "MONOCHROME1")), decoder=decoder)
        <= 1
    )
    assert measure_error(save_scan(build_scan(255 - GRAY, "MONOCHROME1", 8)), decoder=decoder) == 0


def test_different_rescale_encodings_give_the_same_pixels():
    decoder = replace(DECODER, levels=(-1024, 3071))
    rescale = {"RescaleSlope": 4, "RescaleIntercept": -1024}
    transformation, group = pydicom.Dataset(), pydicom.Dataset()
    transformation.update(rescale)
    group.PixelValueTransformationSequence = [transformation]
    for dataset in (
        build_scan(GRAY_12_BIT.astype(np.int16) - 1024, bits=16),
        build_scan(GRAY_12_BIT // 4, **rescale),
        build_scan(GRAY_12_BIT // 4, SharedFunctionalGroupsSequence=[group]),
    ):
        assert measure_error(save_scan(dataset), decoder=decoder) <= 1


def build_item(**tags):
    item = pydicom.Dataset()
    item.update(tags)
    return item


def encode_scan(bits_stored, bits_used, photometric="MONOCHROME2", windowed=False):
    fraction = 1 - GRAY / 255 if photometric == "MONOCHROME1" else GRAY / 255
    window = {"WindowCenter": 2 ** (bits_used - 1), "WindowWidth": 2**bits_used}
    pixels = np.rint(fraction * (2**bits_used - 1)).astype("u2")
    return build_scan(pixels, photometric, bits_stored, **(window if windowed else {}))


ENCODINGS = [(16, 16), (12, 12), (10, 10), (16, 12), (16, 12, "MONOCHROME1")]


@pytest.mark.parametrize("windowed", [True, False])
@pytest.mark.parametrize("training_encoding", [None, *ENCODINGS])
def test_every_bit_depth_gives_the_same_pixels(training_encoding, windowed):
    decoder = DECODER
    if training_encoding:  # the range of a training set that spans its encoding
        dataset = encode_scan(*training_encoding)
        ramp = np.linspace(0, 2 ** training_encoding[1] - 1, GRAY.size)
        dataset.PixelData = ramp.astype("<u2").tobytes()
        decoder = replace(DECODER, levels=DECODER.read_info(save_scan(dataset)).intensity_range)
    for encoding in ENCODINGS:
        assert (
            measure_error(save_scan(encode_scan(*encoding, windowed=windowed)), decoder=decoder)
            <= 1
        ), encoding


def test_a_dim_scan_without_a_window_stays_dim():
    decoder = replace(DECODER, levels=(0, 4095))
    assert measure_error(save_scan(build_scan(GRAY_12_BIT // 4, bits=16)), GRAY // 4, decoder) <= 1


HOUNSFIELD = np.linspace(-400, 500, GRAY.size).reshape(GRAY.shape).astype(np.int16)
SOFT_TISSUE = {"WindowCenter": 40, "WindowWidth": 400}
SOFT_TISSUE_PIXELS = ((HOUNSFIELD - 39.5) / 399 + 0.5).clip(0, 1) * 255


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (SOFT_TISSUE, SOFT_TISSUE_PIXELS),
        ({"WindowCenter": [40, -600], "WindowWidth": [400, 1500]}, SOFT_TISSUE_PIXELS),
        ({"WindowCenter": [0, 40], "WindowWidth": [0, 400]}, SOFT_TISSUE_PIXELS),
        (SOFT_TISSUE | {"VOILUTFunction": "SIGMOID"}, 255 / (1 + np.exp((40 - HOUNSFIELD) / 100))),
        (
            {"WindowCenter": 1, "WindowWidth": 4, "VOILUTFunction": "LINEAR_EXACT"},
            ((HOUNSFIELD + 1) / 4).clip(0, 1) * 255,
        ),
        ({"WindowCenter": None, "WindowWidth": None}, (HOUNSFIELD + 1024) * (255 / 4095)),
    ],
    ids=["linear", "several", "invalid first", "sigmoid", "exact", "empty"],
)
def test_the_window_applies_to_modality_units(tags, expected):
    rescale = {"RescaleSlope": 1, "RescaleIntercept": -1024}
    unsigned = build_scan((HOUNSFIELD + 1024).astype("u2"), Modality="CT", **rescale, **tags)
    for dataset in (unsigned, build_scan(HOUNSFIELD, bits=16, Modality="CT", **tags)):
        assert measure_error(save_scan(dataset), np.rint(expected)) <= 1


@pytest.mark.parametrize(("representation", "bits"), [("US", 8), ("OW", 12), ("OW", 16)])
def test_a_voi_lut_takes_precedence_over_the_window(representation, bits):
    table = np.rint(np.linspace(0, 1, 600) ** 2 * (2**bits - 1)).astype("<u2")
    lut = pydicom.Dataset()
    lut.add_new("LUTDescriptor", "SS", [600, -200, bits])
    lut.add_new("LUTData", representation, table.tobytes() if bits > 8 else table.tolist())
    path = save_scan(build_scan(HOUNSFIELD, bits=16, VOILUTSequence=[lut], **SOFT_TISSUE))
    assert measure_error(path, np.rint(((HOUNSFIELD + 200) / 599).clip(0, 1) ** 2 * 255)) <= 1


def test_per_frame_window_is_applied():
    groups = [
        build_item(FrameVOILUTSequence=[build_item(**window)])
        for window in ({"WindowCenter": 0, "WindowWidth": 9}, SOFT_TISSUE)
    ]
    path = save_scan(
        build_scan(np.stack([HOUNSFIELD] * 2), PerFrameFunctionalGroupsSequence=groups)
    )
    assert measure_error(path, np.rint(SOFT_TISSUE_PIXELS), replace(DECODER, page=1)) <= 1


def test_data_window_overrides_the_files_window_and_the_intensity_range():
    decoder = DECODER.apply_settings(load_config("data.window=[100,200]").data)
    expected = np.rint((HOUNSFIELD / 200).clip(0, 1) * 255)
    assert (
        measure_error(save_scan(build_scan(HOUNSFIELD, bits=16, **SOFT_TISSUE)), expected, decoder)
        <= 1
    )
    assert measure_error(HOUNSFIELD, expected, replace(decoder, levels=(0, 9000))) <= 1
    for value in ("[40]", "[40,0]", "[40,inf]"):
        with pytest.raises(FinetuneError, match=r"data\.window must be \[center,width\]"):
            load_config(f"data.window={value}")


def test_a_stored_run_ignores_the_files_window_and_bit_depth():
    stored = read_json(ROOT / "tests/runs/format_2/model.json")["preprocessing"]
    decoder = replace(Decoder.from_json(stored), geometry=DECODER.geometry, levels=(0, 4095))
    assert (
        measure_error(
            save_scan(build_scan(GRAY_12_BIT // 4, bits=10, **SOFT_TISSUE)), GRAY // 4, decoder
        )
        <= 1
    )


def test_the_cache_is_keyed_by_the_window_and_the_decoder_version(tmp_path):
    path = save_scan(build_scan(HOUNSFIELD, bits=16, **SOFT_TISSUE), tmp_path / "scan")
    ranges = []
    with Cache(CacheConfig(dir=str(tmp_path / "cache"))) as cache:
        for decoder in (DECODER, replace(DECODER, version=1), replace(DECODER, window=(0, 50))):
            index = identify_images(Index("scans", [Sample(path, path)]), decoder, cache)
            image_cache, index = open_image_cache(
                index, decoder.fit_to_samples(index.samples), cache
            )
            assert np.array_equal(
                image_cache.read_scaled(index.samples)[0], image_cache.decoder.decode_scaled(path)
            )
            ranges.append(index.samples[0].intensity_range)
    assert ranges == [None, (-400, 500), None]


def test_color_is_read_from_rgb_ybr_or_a_palette():
    ybr = pydicom.pixels.convert_color_space(COLOR, "RGB", "YBR_FULL")
    palette = build_scan(GRAY, "PALETTE COLOR", 8)
    for name, ramp in (("Red", 257), ("Green", 0), ("Blue", 0)):
        palette.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        table = np.arange(256, dtype="<u2") * ramp
        palette.add_new(f"{name}PaletteColorLookupTableData", "OW", table.tobytes())
    assert measure_error(save_scan(build_scan(COLOR, "RGB", 8)), COLOR) == 0
    assert measure_error(save_scan(build_scan(ybr, "YBR_FULL", 8)), COLOR) <= 2
    assert measure_error(save_scan(palette), COLOR * [1, 0, 0]) == 0


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLosslessSV1, lambda a: imagecodecs.jpeg8_encode(a, lossless=True)),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda a: imagecodecs.jpeg2k_encode(a, bitspersample=12)),
    ],
)
def test_compressed_scans_are_read(syntax, encode):
    dataset = build_scan(PixelData=encaps.encapsulate([encode(GRAY_12_BIT)]))
    dataset.file_meta.TransferSyntaxUID = syntax
    assert measure_error(save_scan(dataset)) <= 1


def test_a_preamble_may_be_missing_or_look_like_a_tiff():
    dataset = build_scan()
    dataset.preamble = b"II*\0".ljust(128, b"\0")
    assert measure_error(save_scan(dataset)) <= 1
    del dataset.file_meta, dataset.preamble
    dataset.save_as("bare", implicit_vr=True)
    assert measure_error("bare") <= 1


def test_multiframe_file_requires_data_page():
    path = save_scan(build_scan(np.stack([GRAY_12_BIT * 0, GRAY_12_BIT])))
    with pytest.raises(AmbiguousImageError, match=r"data\.page"):
        DECODER.decode_scaled(path)
    assert measure_error(path, decoder=replace(DECODER, page=1)) <= 1


def find_patient_groups(directory, headers, explicit_group=None):
    paths = [
        save_scan(build_scan(GRAY_12_BIT + n, **tags), directory / str(n))
        for n, tags in enumerate(headers)
    ]
    index = Index("scans", [Sample(path, path, group=explicit_group) for path in paths])
    with Cache(CacheConfig(dir=str(directory / "cache"))) as cache:
        return [sample.group for sample in identify_images(index, DECODER, cache).samples]


@pytest.mark.parametrize(
    "headers",
    [
        [{"PatientID": patient, "StudyInstanceUID": f"1.{n}"} for n, patient in enumerate("aab")],
        [{"PatientID": "", "PatientName": patient} for patient in "aab"],
        [{"PatientID": "trial7", "StudyInstanceUID": f"1.{n}"} for n in (1, 1, 2)],
        [{"PatientID": patient} for patient in ("a", "a", "Anonymous", "Anonymous")],
    ],
)
def test_scans_of_one_patient_are_in_one_group(tmp_path, headers):
    first, second, *others = find_patient_groups(tmp_path, headers)
    assert first and first == second and first not in others
    assert len(others) == 1 or others == [None, None]


def test_constant_id_is_ignored_and_explicit_group_takes_precedence(tmp_path):
    assert find_patient_groups(tmp_path, [{"PatientID": "trial7"}] * 3) == [None] * 3
    assert (
        find_patient_groups(tmp_path, [{"PatientID": patient} for patient in "aab"], "explicit")
        == ["explicit"] * 3
    )


def test_patient_identifiers_do_not_appear_in_groups_cache_or_messages(tmp_path, recwarn, capfd):
    groups = find_patient_groups(
        tmp_path, [{"PatientID": f"SECRET{n}", "PatientName": "SECRET"} for n in "12"]
    )
    content = (tmp_path / "0").read_bytes()
    (tmp_path / "bad").write_bytes(content.replace(b"MONOCHROME2 ", b"SECRET^Jane "))
    with pytest.raises(UnreadableImageError) as error:
        DECODER.decode_scaled(str(tmp_path / "bad"))
    cached = [path.read_bytes() for path in (tmp_path / "cache").rglob("*.h5")]
    outputs = [groups, error.value, error.value.__cause__, recwarn.list, capfd.readouterr()]
    assert cached and all(groups) and "secret" not in repr([cached, outputs]).lower()
