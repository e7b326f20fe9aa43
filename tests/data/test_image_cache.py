"""The decoder settings that are fitted to a dataset, and the image cache's keys."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from finetune.cache.shards import Cache
from finetune.config.schema import CacheConfig
from finetune.data.image_cache import identify_images, open_image_cache
from finetune.data.images.decode import Decoder
from finetune.data.images.geometry import Geometry
from finetune.data.index import Index, Sample
from tests.helpers import create_image, save_image

DECODER = Decoder(Geometry(32, fit="squash"))


def open_sources(sources, decoder, cache):
    index = Index("test", [Sample(f"#{n}", source) for n, source in enumerate(sources)])
    index = identify_images(index, decoder, cache)
    return open_image_cache(index, decoder.fit_to_samples(index.samples), cache)


def open_with_default_cache(sources):
    with Cache(CacheConfig()) as cache:
        return open_sources(sources, DECODER, cache)


def create_scans(count, dtype="uint16"):
    return [np.asarray(create_image(n).convert("L"), dtype) * 2 + 100 for n in range(count)]


def create_drawing(seed, color):
    image = Image.new("RGBA", (48, 40), color)
    image.putalpha(create_image(seed).convert("L").point(lambda level: 255 * (level > 120)))
    return image


@pytest.mark.parametrize(
    ("patched_count", "patch"),
    [
        (1, 65535),
        (12, 65535),
        (12, -9999),
        (1, np.arange(60_000, 60_100).reshape(10, 10)),
    ],
    ids=["one saturated", "all saturated", "all padded", "one overexposed"],
)
def test_outlier_patch_does_not_widen_the_intensity_range(patched_count, patch):
    images = create_scans(12, "int32")
    for image in images[:patched_count]:
        image[:10, :10] = patch
    low, high = open_with_default_cache(images)[0].decoder.levels
    assert 50 < low < 200 and 500 < high < 650


def test_bright_minority_is_not_clipped():
    images = create_scans(20)
    image_cache, index = open_with_default_cache(
        [*images[:16], *(image * 8 for image in images[16:])]
    )
    decoded = image_cache.read_scaled(index.samples)
    assert max((pixels == 255).mean() for pixels in decoded) < 0.01


@pytest.mark.parametrize(
    ("colors", "background"),
    [(["black", "red"], "white"), (["white", "red"], "black"), (["white", "black"], "grey")],
)
def test_background_contrasts_with_all_transparent_images(tmp_path, colors, background):
    files = [
        str(save_image(create_drawing(n, color), tmp_path / f"{n}.png"))
        for n, color in enumerate(colors * 2)
    ]
    image_cache, index = open_with_default_cache(files)
    assert image_cache.decoder.background == background
    images = image_cache.read_scaled(index.samples)
    assert min(np.ptp(pixels.astype(int), (0, 1)).max() for pixels in images) > 99


def test_keys_change_only_for_images_whose_pixels_change():
    opaque, transparent, scans = create_image(0), create_drawing(0, "red"), create_scans(20)
    image_cache, index = open_with_default_cache([opaque, transparent, *scans])

    def find_changed_keys(*extra_sources):
        other, _ = open_with_default_cache([opaque, transparent, *scans, *extra_sources])
        assert other.cache_inputs == image_cache.cache_inputs
        return [
            other.get_key(sample) != image_cache.get_key(sample) for sample in index.samples[:3]
        ]

    assert find_changed_keys(create_image(1), scans[0] + 1, scans[1][::-1]) == [False, False, False]
    assert find_changed_keys(create_drawing(1, "white")) == [False, True, False]
    assert find_changed_keys(*(scan * 9 for scan in scans)) == [False, False, True]


@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
@pytest.mark.parametrize("max_gb", [0, 1])
def test_thumbnail_covers_the_whole_image(fit, max_gb):
    wide = np.zeros((40, 400), np.uint8)
    wide[:, :40] = 200
    decoder = replace(DECODER, geometry=Geometry(32, fit=fit))
    for _ in ("decoded", "cached"):
        with Cache(CacheConfig(max_gb=max_gb)) as cache:
            image_cache, index = open_sources([wide], decoder, cache)
            [thumbnail] = image_cache.read_thumbnails(index.samples)
        assert thumbnail.shape == (40, 40) and image_cache.is_uncached == (not max_gb)
        assert (thumbnail[:, :3] == 200).all() and not thumbnail[:, 5:].any()
        assert np.array_equal(thumbnail, decoder.decode(wide)[1])


def test_unreadable_images_are_skipped_without_mutating_the_index(tmp_path):
    good = save_image(create_image(0), tmp_path / "good.jpg")
    (truncated := tmp_path / "cut.jpg").write_bytes(good.read_bytes()[:-100])
    (text := tmp_path / "text.jpg").write_text("not an image")
    original = Index("test", [Sample(path.name, str(path)) for path in (good, truncated, text)])
    with Cache(CacheConfig()) as cache:
        identified = identify_images(original, DECODER, cache)
        _, stored = open_image_cache(identified, DECODER, cache)
    assert [sample.name for sample in stored.samples] == ["good.jpg"]
    assert sorted(stored.skipped) == ["cut.jpg", "text.jpg"] and len(identified.samples) == 2
    assert not original.skipped and [sample.digest for sample in original.samples] == [b""] * 3
