import numpy as np
import pytest
from PIL import Image, ImageOps

from finetune.cache.shards import hash_value
from finetune.data.dataset import find_measurable_samples
from finetune.data.index import Sample
from finetune.data.targets import ClassLabel
from finetune.data.video import find_frame_blocks
from tests.helpers import create_image, load_dataset, save_image

RUN_LENGTH = 10  # frames with one label


def create_video(count, seed=0):
    """A camera that pans over a random landscape by a pixel in each frame."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, (count + 40) // 8), np.uint8)
    landscape = np.asarray(Image.fromarray(coarse).resize((count + 40, 40), Image.BICUBIC))
    return np.array([landscape[:, n : n + 40] for n in range(count)])


def find_blocks(names, thumbnails, labels, splits=None):
    rows = zip(names, labels, splits or [None] * len(names), strict=True)
    samples = [
        Sample(name, "", label, split, target=ClassLabel(label), digest=hash_value(n))
        for n, (name, label, split) in enumerate(rows)
    ]
    return find_frame_blocks(samples, thumbnails, labels, np.arange(len(samples)))[0]


def get_block_ends(blocks):
    ends = (np.flatnonzero(np.diff(blocks)) + 1).tolist()
    assert blocks.min() >= 0 and len({*blocks}) == len(ends) + 1, "blocks must be contiguous"
    return ends


def test_frames_filed_under_several_classes_form_blocks_that_end_with_a_label():
    labels = ["ab"[n // RUN_LENGTH % 2] for n in range(200)]
    names = [f"{label}/frame_{n * 5}.jpg" for n, label in enumerate(labels)]
    assert get_block_ends(find_blocks(names, create_video(200), labels)) == [*range(20, 200, 20)]


def test_a_class_with_one_video_is_divided_into_contiguous_blocks():
    labels = ["a"] * 100 + ["b"] * 100
    names = [f"{label}/{n % 100}.jpg" for n, label in enumerate(labels)]
    thumbnails = np.concatenate([create_video(100, seed) for seed in (0, 1)])
    assert get_block_ends(find_blocks(names, thumbnails, labels)) == [*range(20, 200, 20)]


def test_the_only_run_of_a_rare_class_is_not_divided():
    labels = ["c" if 100 <= n < 120 else "ab"[n // 20 % 2] for n in range(200)]
    blocks = find_blocks([f"{n}.jpg" for n in range(200)], create_video(200), labels)
    assert get_block_ends(blocks) == [*range(20, 200, 20)]


def test_a_block_ends_at_a_predefined_split():
    labels, splits = ["ab"[n // 20 % 2] for n in range(200)], ["train"] * 150 + ["test"] * 50
    names = [f"{split}/{n}.jpg" for n, split in enumerate(splits)]
    assert 150 in get_block_ends(find_blocks(names, create_video(200), labels, splits))


def test_still_images_that_are_numbered_class_by_class_are_not_a_video():
    random = np.random.default_rng(0)
    class_means = random.uniform(40, 210, (10, 10, 10)).repeat(20, 0)
    coarse = class_means + random.normal(0, 9, (200, 10, 10))
    thumbnails = coarse.astype(np.uint8).repeat(4, 1).repeat(4, 2)
    names, labels = [f"{n}.jpg" for n in range(200)], [str(n // 20) for n in range(200)]
    assert find_blocks(names, thumbnails, labels).max() == -1


LABELS = {
    "classification": lambda n, _: "aab"[n % 3],
    "multilabel": lambda _, random: ";".join(random.choice([*"abcde"], 2, replace=False)),
    "regression": lambda _, random: f"{random.uniform(0, 50):.2f}",
}


def write_table(directory, images, labels):
    for n, image in enumerate(images):
        save_image(image, directory / f"frame{n:03}.png")
    rows = (f"frame{n:03}.png,{label}\n" for n, label in enumerate(labels))
    (directory / "labels.csv").write_text("image,label\n" + "".join(rows))
    return directory


@pytest.mark.parametrize("task", LABELS)
def test_no_run_of_one_label_is_in_two_splits(tmp_path, task):
    random = np.random.default_rng(0)
    labels = np.repeat([LABELS[task](n, random) for n in range(20)], RUN_LENGTH)
    dataset = load_dataset(write_table(tmp_path, map(Image.fromarray, create_video(200)), labels))
    train, val = (
        {(s.row - 2) // RUN_LENGTH for s in split} for split in (dataset.train, dataset.val)
    )
    assert not train & val and 2 <= len(val) <= 8
    assert len({*dataset.groups.values()}) == len(dataset.frame_blocks) >= 6
    assert find_measurable_samples(dataset, [*dataset.groups]).all() and not dataset.notes


def test_duplicates_that_are_numbered_in_a_row_are_not_a_video(tmp_path):
    images = [create_image(n // 10, size=(60 + n % 10, 60)) for n in range(120)]
    dataset = load_dataset(write_table(tmp_path, images, ["ab"[n // 10 % 2] for n in range(120)]))
    assert not dataset.frame_blocks and [*map(len, dataset.duplicates)] == [10] * 12


def test_a_duplicate_of_a_frame_stays_with_its_block(tmp_path):
    frames = [*map(Image.fromarray, create_video(100))]
    labels = ["ab"[n // RUN_LENGTH % 2] for n in range(100)]
    write_table(tmp_path, [*frames, ImageOps.mirror(frames[25])], [*labels, labels[25]])
    dataset = load_dataset(tmp_path)
    groups = {sample.row - 2: group for sample, group in dataset.groups.items()}
    assert groups[100] == groups[25] != groups[75] and not dataset.conflicts


def test_none_disables_blocks(tmp_path):
    write_table(tmp_path, map(Image.fromarray, create_video(40)), ["a", "b"] * 20)
    assert load_dataset(tmp_path).frame_blocks
    assert not load_dataset(tmp_path, "data.group=none").frame_blocks
