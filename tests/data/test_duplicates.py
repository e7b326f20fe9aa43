import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from finetune.data.duplicates.clustering import cluster_duplicates, find_duplicates_in
from finetune.data.images.decode import Decoder
from finetune.data.images.geometry import Geometry
from tests.helpers import create_image

SIZE = (160, 120)


def create_scene(seed):
    """Return noise at several scales, like a natural image."""
    random = np.random.default_rng(seed)
    layers = (Image.fromarray(random.normal(0, 120 / n**0.7, (n, n))) for n in (4, 9, 24))
    levels = sum(np.asarray(layer.resize(SIZE, Image.Resampling.BICUBIC)) for layer in layers)
    return Image.fromarray((levels + 128).clip(0, 255).astype(np.uint8))


def compute_thumbnails(images):
    return np.array([Decoder(Geometry(8)).decode(image)[1] for image in images])


def reencode_jpeg(image):
    image.save(file := io.BytesIO(), "jpeg", quality=50)
    return Image.open(file)


TRANSFORMS = {
    "resized": lambda image: image.resize((70, 70)),
    "re-encoded": reencode_jpeg,
    "mirrored": ImageOps.mirror,
    "rotated 90": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "transposed": lambda image: image.transpose(Image.Transpose.TRANSVERSE),
    "tilted": lambda image: image.rotate(6, Image.Resampling.BILINEAR),
    "re-exposed": lambda image: image.point(lambda level: 200 * (level / 255) ** 0.6),
    "shifted": lambda image: image.rotate(0, translate=(6, -4)),
    "cropped": lambda image: image.crop((12, 2, 156, 110)),
}


def apply_all_transforms(image):
    for name in ("tilted", "cropped", "rotated 90", "re-exposed", "resized", "re-encoded"):
        image = TRANSFORMS[name](image)
    return image


@pytest.mark.parametrize(
    "transform", [*TRANSFORMS.values(), apply_all_transforms], ids=[*TRANSFORMS, "all"]
)
def test_transformed_image_is_clustered_only_with_its_original(transform):
    originals = [create_scene(n) for n in range(30)]
    clusters = cluster_duplicates(compute_thumbnails([*originals, *map(transform, originals)]))
    assert len({*clusters[:30]}) == 30
    assert clusters[:30].tolist() == clusters[30:].tolist()


def test_many_duplicates_form_one_cluster_in_any_order():
    versions = [
        v for n in range(8) for v in (create_scene(n), TRANSFORMS["cropped"](create_scene(n)))
    ]
    thumbnails = compute_thumbnails(
        [image.transpose(method) for image in versions for method in range(7)]
    )
    clusters, order = (
        cluster_duplicates(thumbnails),
        np.random.default_rng(0).permutation(len(thumbnails)),
    )
    assert [len({*row}) for row in clusters.reshape(8, 14)] == [1] * 8 and len({*clusters}) == 8
    assert cluster_duplicates(thumbnails[order]).tolist() == clusters[order].tolist()


def test_duplicates_are_found_when_queries_probe_only_some_cells():
    coarse = np.random.default_rng(0).integers(0, 256, (3000, 10, 10), np.uint8)
    thumbnails = coarse.repeat(4, 1).repeat(4, 2)
    clusters = cluster_duplicates(
        np.concatenate([thumbnails, np.rot90(thumbnails[:200], axes=(1, 2)) // 2])
    )
    assert len({*clusters}) == 3000 and clusters[:200].tolist() == clusters[3000:].tolist()


@pytest.mark.parametrize("scene_count", [1, 8])
def test_different_objects_on_a_fixed_background_do_not_chain(scene_count):
    def create_frame(n):
        image, corner = create_scene(n % scene_count), np.random.default_rng(n).integers(20, 80, 2)
        image.paste(create_scene(100 + n).resize((24, 24)), tuple(corner))
        return image

    assert (
        np.bincount(cluster_duplicates(compute_thumbnails(map(create_frame, range(200))))).max()
        <= 5
    )


def test_blank_and_nearly_blank_images_are_not_clustered():
    random = np.random.default_rng(0)
    flat = [Image.new("L", SIZE, level) for level in (0, 0, 90, 255)]
    ramp = np.linspace(100, 140, SIZE[0]) + np.zeros((SIZE[1], 1))
    noisy = [(ramp + random.normal(0, 2, ramp.shape)).astype(np.uint8) for _ in range(6)]
    assert len({*cluster_duplicates(compute_thumbnails([*flat, *noisy]))}) == 10
    pages = [Image.new("L", SIZE, 255) for _ in range(60)]
    for n, page in enumerate(pages):
        ImageDraw.Draw(page).text((60, 50), str(n * 7919), font_size=14)
    assert np.bincount(cluster_duplicates(compute_thumbnails(pages))).max() <= 3


def test_duplicates_are_found_among_reference_images():
    references = compute_thumbnails(create_image(n) for n in range(5))
    queries = compute_thumbnails(
        [
            create_image(9),
            ImageOps.mirror(create_image(9)),
            reencode_jpeg(create_image(3)),
            create_image(1),
        ]
    )
    assert find_duplicates_in(queries, references).tolist() == [False, False, True, True]
    assert not find_duplicates_in(queries, references[:0]).any()
    assert cluster_duplicates(references[:0]).tolist() == []
    assert cluster_duplicates(references[:1]).tolist() == [0]
