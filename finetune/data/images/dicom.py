"""DICOM decoding and patient identifiers. No message ever includes a value from the header."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from finetune.data.images.errors import UnreadableImageError, check_size, choose_page
from finetune.data.images.intensity import measure_range
from finetune.data.images.raster import Raster
from finetune.errors import import_extra

Window = tuple[float, float]  # center and width, in the modality's units
_PATIENT_TAGS = ("PatientID", "PatientName", "StudyInstanceUID")  # in order of preference
_PLACEHOLDER = re.compile(r"(anon(ym(ous|i[sz]ed))?|unknown|none|removed|patient|name|id|[\W_0])*")


def is_dicom(header: bytes) -> bool:
    """Test a file's first 132 bytes. Old files have no preamble, and start with their first tag."""
    first_tag = re.match(rb"[\x02\x08]\x00[\x00\x01\x05\x08\x16]\x00", header)
    return header[128:132] == b"DICM" or bool(first_tag)


def hash_identifiers(file: BinaryIO) -> tuple[str, ...]:
    """Return a hash of each of `_PATIENT_TAGS`, or "" if its value is blank or a placeholder."""
    with _open_dataset(file, specific_tags=list(_PATIENT_TAGS)) as dataset:
        values = [str(dataset.get(tag) or "").strip().casefold() for tag in _PATIENT_TAGS]
    return tuple(
        ""
        if _PLACEHOLDER.fullmatch(value)
        else hashlib.blake2b(value.encode(errors="replace"), digest_size=8).hexdigest()
        for value in values
    )


def read_dicom(file: BinaryIO, page: int | None, window: Window | None, version: int) -> Raster:
    with _open_dataset(file) as dataset:
        return decode_dicom(dataset, page, window, version)


@contextmanager
def _open_dataset(file: BinaryIO, **options: Any) -> Iterator[Any]:
    pydicom = import_extra("pydicom", "dicom")
    try:
        file.seek(0)
        yield pydicom.dcmread(file, force=True, **options)
    except UnreadableImageError, MemoryError:
        raise
    except Exception:  # pydicom's messages quote the header
        raise UnreadableImageError("a DICOM file that is damaged or in an unknown codec") from None


def decode_dicom(dataset: Any, page: int | None, window: Window | None, version: int) -> Raster:
    """Decode one frame, with larger values brighter. `window` overrides the file's own."""
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    if not any(f"{prefix}PixelData" in dataset for prefix in ("", "Float", "DoubleFloat")):
        raise UnreadableImageError("a DICOM file without pixel data")
    check_size(dataset.Rows * dataset.Columns)
    index = choose_page(int(dataset.get("NumberOfFrames") or 1), page)
    stored, photometric = _decompress_frame(dataset, index), dataset.PhotometricInterpretation
    if photometric == "PALETTE COLOR":
        colors = apply_color_lut(stored, dataset)
        return Raster((colors >> 8 if colors.max() > 255 else colors).astype(np.uint8))
    monochrome, inverted = photometric.startswith("MONOCHROME"), photometric == "MONOCHROME1"
    modality = _get_frame_item(dataset, index, "PixelValueTransformationSequence")
    values = apply_modality_lut(stored, modality) if monochrome else stored
    if monochrome and (window or version > 1):
        voi = _get_frame_item(dataset, index, "FrameVOILUTSequence")
        brightness = _apply_window(values, *window) if window else _apply_voi(values, voi)
        if brightness is not None:
            brightness = np.nan_to_num(1 - brightness if inverted else brightness)
            return Raster(np.rint(255 * brightness).astype(np.uint8))
    if stored.dtype.kind == "f":
        return Raster(stored)
    bits = dataset.BitsStored
    stored_bounds = np.array([0, 2**bits - 1]) - dataset.PixelRepresentation * 2 ** (bits - 1)
    bounds = apply_modality_lut(stored_bounds, modality) if monochrome else stored_bounds
    low, high = sorted(map(float, bounds))
    values = np.float32(low + high) - values if inverted else values
    profile = dataset.get("ICCProfile")
    if (low, high) == (0, 255):
        return Raster(values.astype(np.uint8), False, profile)
    values = values.astype(np.float32)
    if version > 1 and dataset.get("Modality") == "CT":  # Hounsfield units
        return Raster(values, False, profile, (-1024, 3071))
    if version == 1 or (bounds != stored_bounds).any():
        return Raster(values, False, profile, (low, high))
    # Values without a unit are comparable only at a common bit depth.
    scale, peak = 65535 / (high - low), 2 ** int(max(measure_range(stored)[1], 1)).bit_length() - 1
    zero, peak = (scale * (low + high - value if inverted else value) for value in (0, peak))
    return Raster(values * scale, False, profile, (low * scale, high * scale), (zero, peak))


def _decompress_frame(dataset: Any, index: int) -> np.ndarray:
    from pydicom import encaps, pixels, uid

    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        syntax = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    syntax = dataset.file_meta.TransferSyntaxUID
    is_jpeg = syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit)
    if not is_jpeg and syntax not in uid.JPEGLSTransferSyntaxes:
        return np.asarray(pixels.pixel_array(dataset, index=index))
    import imagecodecs  # pydicom would need additional plug-ins for these transfer syntaxes

    frame_count = int(dataset.get("NumberOfFrames") or 1)
    encoded = encaps.get_frame(dataset.PixelData, index, number_of_frames=frame_count)
    array = (imagecodecs.jpeg8_decode if is_jpeg else imagecodecs.jpegls_decode)(encoded)
    if dataset.PhotometricInterpretation.startswith("YBR") and not is_jpeg:
        return np.asarray(pixels.convert_color_space(array, "YBR_FULL", "RGB"))
    shift = 32 - dataset.BitsStored
    return (array.astype(np.int32 if dataset.PixelRepresentation else np.uint32) << shift) >> shift


def _get_frame_item(dataset: Any, index: int, sequence: str) -> Any:
    """Return a frame's item of `sequence` in an enhanced multi-frame file, or else `dataset`."""
    groups = [
        *dataset.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1],
        *dataset.get("SharedFunctionalGroupsSequence", []),
    ]
    return next((item for group in groups for item in group.get(sequence, [])), dataset)


def _apply_voi(values: np.ndarray, item: Any) -> np.ndarray | None:
    """Map to [0, 1] by the first valid VOI LUT or window. Return None if there is neither."""
    # pydicom's apply_voi overflows on 8-bit tables, and its output range varies with the header.
    for lut in item.get("VOILUTSequence") or []:
        if (data := lut.get("LUTData")) and lut.get("LUTDescriptor"):
            count, first = lut.LUTDescriptor[:2]
            if isinstance(data, bytes):
                dtype = "<u2" if lut.original_encoding[1] else ">u2"
                data = np.frombuffer(data, "u1" if len(data) < 2 * count else dtype)
            table = np.ravel(data)[: count or None]
            if first >= 2**15 and values.max() < first:  # a negative value, written as unsigned
                first -= 2**16
            indices = np.rint(values - np.float64(first)).clip(0, len(table) - 1).astype(int)
            return np.asarray(table[indices] / (2 ** int(table.max() or 1).bit_length() - 1))
    centers, widths = (np.ravel(item.get(tag, [])) for tag in ("WindowCenter", "WindowWidth"))
    for center, width in zip(centers.tolist(), widths.tolist(), strict=False):
        if isinstance(center, float) and isinstance(width, float) and 0 < width < np.inf:
            return _apply_window(values, center, width, item.get("VOILUTFunction") or "LINEAR")
    return None


def _apply_window(
    values: np.ndarray, center: float, width: float, function: str = "LINEAR_EXACT"
) -> np.ndarray:
    """Map to [0, 1] as in DICOM PS3.3 C.11.2.1.2 and C.11.2.1.3."""
    if function == "LINEAR" and width > 1:
        center, width = center - 0.5, width - 1
    offsets = (values.astype(np.float32) - center) / width
    return (1 + np.tanh(2 * offsets)) / 2 if function == "SIGMOID" else (offsets + 0.5).clip(0, 1)


# Exports embed these functions' source, so they use only what `export/usage.py` defines.
STANDALONE = (is_dicom, decode_dicom, _decompress_frame, _get_frame_item, _apply_voi, _apply_window)
