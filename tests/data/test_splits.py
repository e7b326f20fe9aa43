import shutil
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from finetune.cache.shards import hash_value
from finetune.data.index import Sample
from finetune.data.splits import SplitRule, assign_splits, merge_groups, restore_splits
from finetune.errors import FinetuneError
from tests.helpers import (
    create_class_directories,
    create_image,
    load_dataset,
    read_csv_rows,
    save_image,
)

ROWS = st.lists(
    st.tuples(st.integers(0, 40), st.sampled_from("abc"), st.none() | st.sampled_from("ghijklmn")),
    min_size=1,
    max_size=80,
)


def split_rows(rows, cluster_size=1, **rule):
    """Rows with equal `id // cluster_size` are near-duplicates."""
    samples = [
        Sample(str(n), "", label, group=group, digest=hash_value(n)) for n, label, group in rows
    ]
    groups = merge_groups(samples, [n // cluster_size for n, _, _ in rows])
    labels = [sample.label for sample in samples]
    return assign_splits(samples, labels, groups, SplitRule(**{"val_fraction": 0.2} | rule))


def build_rows(count):
    return [(n, "ab"[n % 2], None) for n in range(count)]


@given(ROWS)
def test_duplicates_and_groups_stay_in_one_split_and_every_class_trains(rows):
    splits_by_key, splits = defaultdict(set), split_rows(rows, 2, test_fraction=0.2)
    for (n, _, group), split in zip(rows, splits, strict=True):
        splits_by_key[n // 2].add(split)
        splits_by_key[group or n // 2].add(split)
    assert all(len(names) == 1 for names in splits_by_key.values())
    trained = {row[1] for row, split in zip(rows, splits, strict=True) if split == "train"}
    assert trained == {row[1] for row in rows}


@given(ROWS)
def test_splits_are_independent_of_file_order(rows):
    assert split_rows(rows, 2) == split_rows(rows[::-1], 2)[::-1]


def test_splits_are_stratified_by_class():
    splits = split_rows(build_rows(2000), val_fraction=0.1, test_fraction=0.1)[::2]
    assert [splits.count(split) for split in ("train", "val", "test")] == [800, 100, 100]


def test_adding_samples_reassigns_few_existing_ones():
    assert (
        sum(
            a != b
            for a, b in zip(
                split_rows(build_rows(1000)), split_rows(build_rows(1020)), strict=False
            )
        )
        <= 6
    )


def test_folds_validate_on_each_sample_once():
    folds = [split_rows(build_rows(53), fold=fold) for fold in range(5)]
    assert all(splits.count("val") == 1 for splits in zip(*folds, strict=True))


@pytest.mark.parametrize(
    ("fold", "expected_val"), [(None, ["train", "val"]), (0, ["val", "train"])]
)
def test_only_generated_splits_are_restored(fold, expected_val):
    predefined = [None, "val", "train", None]
    samples = [Sample("", "", split=name, digest=bytes([n])) for n, name in enumerate(predefined)]
    saved = {b"\0": "val", b"\1": "train", b"\2": "test"}
    assert restore_splits(samples, SplitRule(fold=fold), saved) == [*expected_val, "test", "train"]


def test_a_pattern_or_the_subdirectory_defines_the_group(tmp_path):
    for n in range(40):
        save_image(create_image(n), tmp_path / "ab"[n % 2] / f"p{n // 4}" / f"p{n // 4}_{n}.png")
    for rule in ("folder", r"^(p\d+)_"):
        dataset = load_dataset(tmp_path, f"data.group={rule}")
        train_groups, val = (
            {p.name.split("/")[-2] for p in split} for split in (dataset.train, dataset.val)
        )
        assert val and not train_groups & val


@pytest.mark.parametrize("held_out", [[], ["data.val_fraction=0.5"]])
def test_random_labels_validate_at_chance_despite_near_duplicates(
    train_tiny_model, tmp_path, held_out, capsys
):
    for n, label in enumerate(np.random.default_rng(0).choice(["a", "b"], 80)):
        image = create_image(n, size=(96, 80))
        variants = [
            image,
            ImageOps.mirror(image),
            image.transpose(Image.ROTATE_90),
            image.reduce(2),
        ]
        for k, duplicate in enumerate(variants):
            save_image(duplicate, tmp_path / label / f"{n}_{k}.jpg", quality=95 - 5 * k)
    run = train_tiny_model("probe.l2=0.01", *held_out, data=tmp_path)
    assert run.metrics["val"]["accuracy"] < 0.7
    assert "320 images in 80 sets" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["probe", "tail"])
def test_metrics_list_the_excluded_classes(train_tiny_model, tmp_path, recipe, capsys):
    create_class_directories(tmp_path, 6)
    save_image(create_image(1), tmp_path / "rare/a.png")
    run = train_tiny_model(f"recipe={recipe}", data=tmp_path)
    assert run.metrics["val"]["left_out"] == ["rare"] and "rare" in run.classes
    assert "leaves out rare" in capsys.readouterr().err


def test_predefined_splits_are_preserved_and_scored_without_overlap(train_tiny_model, tmp_path):
    create_class_directories(tmp_path / "train", 8)
    create_class_directories(tmp_path / "test", 3, seed=1)
    original = tmp_path / "train/red/red0_0.png"
    shutil.copyfile(tmp_path / "train/red/red0_1.png", tmp_path / "test/red/same.png")
    duplicate = save_image(
        ImageOps.mirror(Image.open(original)), tmp_path / "test/red/mirrored.png"
    )
    run = train_tiny_model(data=tmp_path)
    metrics = run.metrics["test"]
    assert (metrics["photos"], metrics["with_overlap"]["photos"]) == (9, 11)
    assert [str(duplicate), str(original)] in run.metrics["near_duplicates"]
    assert [row["split"] for row in read_csv_rows(run.directory.split)].count("test") == 11


def test_one_subject_in_each_class_is_rejected_with_the_remedy(tmp_path):
    for n in range(12):
        save_image(create_image(n), tmp_path / "ab"[n % 2] / f"patient{n % 2}_{n}.png")
    with pytest.raises(FinetuneError, match=r"(?s)2 from ids in file names.*data.group=none"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, "data.group=none").val


def test_an_uncertain_column_stops_training_until_data_group_is_set(train_tiny_model, tmp_path):
    rows = ["image,zz,label"]
    for subject, view in np.ndindex(24, 4):
        image = create_image(subject, np.random.default_rng(subject).integers(30, 220, 3))
        image = Image.blend(image, create_image([subject, view, 1]), 0.4)
        path = save_image(image, tmp_path / f"{hash_value([subject, view]).hex()}.png")
        rows.append(f"{path.name},K{subject},{'ab'[subject % 2]}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    with pytest.raises(FinetuneError, match=r'(?s)column "zz".*data.group=zz.*data.group=none'):
        train_tiny_model(data=tmp_path)
    assert train_tiny_model("data.group=zz", data=tmp_path).metrics["val"]["accuracy"] < 0.7


def test_groups_that_all_overlap_the_test_split_still_give_a_validation_split():
    samples = [
        Sample(str(n), "", "a", "test" if n % 5 == 0 else None, f"p{n // 5}", digest=hash_value(n))
        for n in range(50)
    ]
    splits = assign_splits(samples, ["a"] * 50, merge_groups(samples, range(50)), SplitRule(0.2))
    assert [splits.count(split) for split in ("train", "val", "test")] == [32, 8, 10]
    assert all(len({*splits[n + 1 : n + 5]}) == 1 for n in range(0, 50, 5))


def test_rotations_as_classes_are_grouped_and_only_identical_images_conflict(tmp_path):
    for n, angle in np.ndindex(8, 4):
        image = create_image(n, size=(64, 64)).rotate(90 * angle)
        save_image(image, tmp_path / f"rotated{90 * angle}" / f"{n}.png")
    dataset = load_dataset(tmp_path)
    assert [len(cluster) for cluster in dataset.duplicates] == [4] * 8 and not dataset.notes
    save_image(create_image(0, size=(64, 64)), tmp_path / "rotated90/again.jpg", quality=95)
    assert len(load_dataset(tmp_path).conflicts) == 1


def test_near_duplicates_with_different_numbers_do_not_conflict(tmp_path):
    rows = ["image,count"]
    for n in range(24):
        image = create_image(n if n > 1 else 0, size=(96, 96))
        if n == 1:
            image.paste((255, 255, 255), (40, 40, 43, 43))
        rows.append(f"{save_image(image, tmp_path / f'{hash_value(n).hex()}.png').name},{n + 0.5}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    dataset = load_dataset(tmp_path)
    assert len(dataset.duplicates) == 1 and not dataset.conflicts
