"""Synthetic calibration images, so that a quantized backbone depends on no data set."""

import numpy as np
from PIL import Image, ImageDraw


def create_synthetic_images(count: int, size: int) -> np.ndarray:
    """Return uint8 images (count, size, size, 3) of the dead leaves model (Lee et al., 2001).

    Overlapping shapes with a power law of sizes have the statistics of natural images. The images
    range from gray to saturated, from sparse to cluttered, and from clean to noisy.
    """
    random, images = np.random.default_rng(0), []
    for _ in range(count):
        canvas = Image.new("RGB", (2 * size, 2 * size), tuple(random.integers(256, size=3)))
        draw, saturation = ImageDraw.Draw(canvas), random.random()
        radii = 0.02 * size / np.sqrt(random.uniform(5e-4, 1, int(2 ** random.uniform(4, 11))))
        for radius in np.sort(radii)[::-1]:
            center, extent = random.uniform(0, 2 * size, 2), radius * random.uniform(0.3, 2, 2)
            gray, color = random.uniform(0, 255), random.uniform(0, 255, 3)
            fill = tuple((gray + saturation * (color - gray)).astype(int))
            draw_shape = draw.ellipse if random.random() < 0.6 else draw.rectangle
            draw_shape([*(center - extent), *(center + extent)], fill)
        noise = random.normal(0, random.uniform(0, 8), (size, size, 1))
        images.append((np.asarray(canvas.resize((size, size))) + noise).clip(0, 255))
    return np.array(images, np.uint8)
