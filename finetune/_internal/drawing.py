"""Drawing heat maps, masks and boxes over images."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

type Color = tuple[int, int, int]

_HEAT_COLORS = np.array(
    [(120, 0, 170), (230, 30, 60), (255, 130, 0), (255, 240, 40)]
)  # low to high
_PEAK_OPACITY = 0.65
_GOLDEN_RATIO = 0.618034


def get_class_color(index: int) -> Color:
    """Consecutive indices have distant hues."""
    red, green, blue = colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.8, 1 - index // 6 % 2 / 4)
    return round(255 * red), round(255 * green), round(255 * blue)


def resize_map(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize a 2-D array bilinearly to `size`, which is (width, height)."""
    image = Image.fromarray(values.astype(np.float32))
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))


def blend_heatmap(image: Image.Image, values: np.ndarray) -> Image.Image:
    """`values` has the image's shape, and runs from 0 (transparent) to 1."""
    intensity = Image.fromarray((values.clip(0, 1) * 255).astype(np.uint8))
    colored, stops = intensity.copy(), np.linspace(0, 255, len(_HEAT_COLORS))
    palette = np.stack([np.interp(range(256), stops, channel) for channel in _HEAT_COLORS.T], 1)
    colored.putpalette(palette.astype(np.uint8).tobytes())
    opacity = intensity.point(lambda value: round(value * _PEAK_OPACITY))
    return Image.composite(colored.convert("RGB"), image, opacity)


def draw_box(image: Image.Image, corners: Sequence[float], color: Color, text: str) -> None:
    """`corners` are fractions of the image."""
    left, top, right, bottom = np.multiply(corners, image.size * 2).tolist()
    draw, scale = ImageDraw.Draw(image), max(1, max(image.size) / 512)
    draw.rectangle((left, top, right, bottom), outline=color, width=round(2 * scale))
    position, style = (
        (left + 2, max(0, top - 13 * scale)),
        {"stroke_width": 1, "stroke_fill": "black"},
    )
    # Pillow's built-in font has only Latin letters.
    draw.text(position, ascii(text)[1:-1][:30], color, font_size=11 * scale, **style)  # type: ignore[arg-type]


def join_images(images: Sequence[Image.Image]) -> Image.Image:
    """Place images of one size side by side."""
    return Image.fromarray(
        np.hstack([np.pad(np.asarray(x), [(0, 0), (0, 2), (0, 0)]) for x in images])[:, :-2]
    )
