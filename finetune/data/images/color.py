"""Color space conversion to sRGB, and alpha compositing."""

import io
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

BACKGROUNDS = {"white": 255, "black": 0, "grey": 128}  # in order of preference
_MIN_CONTRAST = 40  # between a drawing and its background, out of 255


def flatten_image(image: Image.Image, profile: bytes | None, background: str) -> Image.Image:
    """Return `image` as opaque sRGB. Grayscale stays one channel, which resizes faster."""
    if image.has_transparency_data:
        is_gray = Image.getmodebase(image.mode) == "L" and image.mode != "PA"
        image = image.convert("RGBA")
        if profile:
            alpha = image.getchannel("A")
            image = flatten_image(image.convert("L" if is_gray else "RGB"), profile, background)
            image = Image.merge("RGBA", (*image.convert("RGB").split(), alpha))
        backdrop = Image.new("RGBA", image.size, (BACKGROUNDS[background],) * 3)
        return Image.alpha_composite(backdrop, image).convert("RGB")
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _build_srgb_transform(profile, image.mode)):
        return transform.apply(image)
    return image.convert("RGB") if image.mode == "CMYK" else image


@lru_cache(32)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCmsTransform | None:
    """Return None if `profile` is sRGB, or is damaged or invalid for `mode`, as viewers do."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    probe = Image.frombytes(mode, (256, 1), np.random.default_rng(0).bytes(1024))
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None


def find_hiding_backgrounds(image: Image.Image) -> tuple[str, ...] | None:
    """Return the backgrounds that would hide most visible pixels, or None if `image` is opaque."""
    if not image.has_transparency_data:
        return None
    image = image.convert("RGBA")
    if image.getchannel("A").getextrema()[0] == 255:
        return None
    sample_size = (min(image.width, 256), min(image.height, 256))
    pixels = np.asarray(image.resize(sample_size, Image.Resampling.NEAREST), np.int16)
    color, alpha = pixels[..., :3], pixels[..., 3]
    darkest, brightest = color.min(-1), color.max(-1)
    return tuple(
        name
        for name, level in BACKGROUNDS.items()
        if alpha[np.maximum(level - darkest, brightest - level) < _MIN_CONTRAST].sum()
        > alpha.sum() / 2
    )
