"""Directory layouts of published datasets, and similar layouts with a different meaning."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune import FinetuneError
from tests.readers.helpers import (
    count_samples,
    find_image_names,
    read_index,
    write_file,
    write_images,
)

CLASSES = {"cat": 4, "dog": 4}
TRAIN = {"train cat": 4, "train dog": 4}
VAL = {"val cat": 4, "val dog": 4}
TEST = {"test cat": 4, "test dog": 4}


def list_class_paths(*directories):
    return [f"{directory}{name}/" for directory in directories for name in CLASSES]


DIRECTORIES = {
    "wrapped twice": (list_class_paths("a/a/"), CLASSES),
    "wrapped beside a preview": (
        [*list_class_paths("set/"), "cover.png", "docs/figure.png"],
        CLASSES,
    ),
    "wrapper with a split's word": (
        list_class_paths("test_data/train/", "test_data/val/"),
        TRAIN | VAL,
    ),
    "doubled splits": (
        list_class_paths("training_set/training_set/", "test_set/test_set/"),
        TRAIN | TEST,
    ),
    "scenes": (
        [*list_class_paths("seg_train/seg_train/", "seg_test/seg_test/"), "seg_pred/seg_pred/"],
        TRAIN | TEST | {"test": 4},
    ),
    "joined words": (list_class_paths("TrainImages/", "valset/", "Test2017/"), TRAIN | VAL | TEST),
    "eval": (list_class_paths("train/", "eval/"), TRAIN | VAL),
    "eval beside val": (
        list_class_paths("training/", "validation/", "evaluation/"),
        TRAIN | VAL | TEST,
    ),
    "duplicate of the splits": (
        list_class_paths("train/", "test/", "xray/train/", "xray/test/"),
        TRAIN | TEST,
    ),
    "duplicate of the classes": (list_class_paths("", "pets/"), CLASSES),
    "flat val": ([*list_class_paths("train/"), "val/images/"], TRAIN | {"val": 4}),
    "images in each class": (
        ["train/cat/images/", "train/dog/images/", "val/cat/images/"],
        TRAIN | {"val cat": 4},
    ),
    "classes beside a test split": (list_class_paths("", "test/"), TRAIN | TEST),
    "a wrapper beside a test split": ([*list_class_paths("pets/"), "test/"], TRAIN | {"test": 4}),
    "wrapped splits beside a test split": (
        [
            *list_class_paths("Pets (new)/Pets/train/", "Pets (new)/Pets/valid/"),
            "test/test/",
            "plots/",
        ],
        TRAIN | VAL | {"test": 4},
    ),
    "results of tests": (
        ["positive_test/", "negative_test/"],
        {"positive_test": 4, "negative_test": 4},
    ),
    "splits below classes": (["cat/train/", "cat/test/", "dog/train/", "dog/test/"], TRAIN | TEST),
    "batches above classes": (list_class_paths("batch_1/", "batch_2/"), {"cat": 8, "dog": 8}),
    "classes below their initials": (
        ["a/abbey/", "a/airport/", "b/beach/"],
        {"abbey": 4, "airport": 4, "beach": 4},
    ),
    "initials in each split": (
        ["train/c/cat/", "train/d/dog/", "val/c/cat/"],
        TRAIN | {"val cat": 4},
    ),
    "letters with sessions": (["a/a1/", "a/a2/", "b/b1/", "b/b2/"], {"a": 8, "b": 8}),
    "no_label": ([*list_class_paths(""), "no_label/"], CLASSES | {"": 4}),
    "to predict": ([*list_class_paths(""), "to_predict/"], CLASSES | {"": 4}),
    "names": (["train/cat.{}.jpg", "train/dog.{}.jpg", "test1/"], TRAIN | {"test": 4}),
    "names in both splits": (
        [f"{split}/{name}_{{}}.png" for split in ("train", "test") for name in CLASSES],
        TRAIN | TEST,
    ),
    "names without a separator": (["set/cat{}.png", "set/dog ({}).png"], CLASSES),
    "a class called train": (["train/", "bus/", "plane/"], {"train": 4, "bus": 4, "plane": 4}),
    "and with kinds of it": (
        ["train/steam/", "train/tram/", "bus/city/", "bus/school/", "plane/jet/", "plane/glider/"],
        {"train": 8, "bus": 8, "plane": 8},
    ),
    "and with a subdirectory": (
        ["train/a/{}.png", "train/b/0.png", "bus/", "plane/"],
        {"train": 5, "bus": 4, "plane": 4},
    ),
    "classes with splits' words": (
        ["test_tube/", "train_station/", "valid/", "cat/"],
        {"test_tube": 4, "train_station": 4, "valid": 4, "cat": 4},
    ),
    "valid and invalid": (["valid/", "invalid/"], {"valid": 4, "invalid": 4}),
    "a class called unknown": (["cat/", "unknown/"], {"cat": 4, "unknown": 4}),
    "years below classes": (
        ["cat/2023/", "cat/2024/", "dog/2023/", "dog/2024/"],
        {"cat": 8, "dog": 8},
    ),
    "directories before names": (
        [f"{name}/{kind}_{{}}.png" for name in CLASSES for kind in ("day", "night")],
        {"cat": 8, "dog": 8},
    ),
    "faces with masks": (["mask/{}_mask.png", "no_mask/"], {"mask": 4, "no_mask": 4}),
    "two image formats": (["cat/", "cat/{}.jpg", "dog/"], {"cat": 8, "dog": 4}),
}


@pytest.mark.parametrize("name", DIRECTORIES)
def test_directory_layout_gives_expected_labels_and_splits(tmp_path, name):
    files, expected = DIRECTORIES[name]
    index = read_index(write_images(tmp_path, *files))
    assert count_samples(index) == expected and not index.free_text


@pytest.mark.parametrize(
    ("files", "choices"),
    [
        (
            list_class_paths("indoor/", "outdoor/"),
            {"classes": {"indoor", "outdoor"}, "subfolders": {*CLASSES}},
        ),
        (
            list_class_paths("train/in/", "train/out/", "test/in/"),
            {"classes": {"train in", "train out", "test in"}, "subfolders": {*TRAIN, *TEST}},
        ),
        (
            [*list_class_paths(""), "test/"],
            {"classes": {*CLASSES, "test"}, "parts": {*TRAIN, "test"}},
        ),
        ([*list_class_paths("train/"), "bus/"], {"classes": {"train", "bus"}, "parts": {*TRAIN}}),
        (["train/good/", "test/good/", "test/bent/"], {"pooled": {"good", "bent"}}),
        (["a/train/x/", "a/test/x/", "b/train/x/", "b/test/x/"], {"classes": {"a", "b"}}),
        (["part_1/", "part_2/"], {"classes": {"part_1", "part_2"}}),
    ],
)
def test_ambiguous_layout_requires_layout_setting(tmp_path, files, choices):
    with pytest.raises(FinetuneError) as error:
        read_index(write_images(tmp_path, *files))
    for layout, expected in choices.items():
        assert f"data.layout={layout}" in str(error.value)
        assert count_samples(read_index(tmp_path, layout=layout)).keys() == expected


@pytest.mark.parametrize(
    "names",
    [
        ("IMG_{}.jpg", "DSC0{}.jpg"),
        ("video1_{}.png", "video2_{}.png"),
        ("train_{}.png", "test_{}.png"),
    ],
)
def test_generated_file_names_are_not_classes(tmp_path, names):
    with pytest.raises(FinetuneError, match=r"data\.label_pattern"):
        read_index(write_images(tmp_path, *names))


def test_label_pattern_extracts_label_from_file_name(tmp_path):
    write_images(tmp_path, "a/{}-cat-x.png", "b/{}-dog-x.png")
    assert count_samples(read_index(tmp_path, label_pattern=r"-(\w+)-")) == CLASSES
    with pytest.raises(FinetuneError, match=r"no label in .*0-dog-x\.png"):
        read_index(tmp_path, label_pattern="cat")
    with pytest.raises(FinetuneError, match="not a regular expression"):
        read_index(tmp_path, label_pattern="(")


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("{}/images/{{}}.png", ["{}/masks/{{}}.png"]),
        ("{}/Imgs/{{}}.jpg", ["{}/Imgs/{{}}.png"]),
        ("{}/scan ({{}}).png", ["{}/scan ({{}})_mask.png", "{}/scan ({{}})_mask_1.png"]),
        ("{0}/{0}/{{}}.png", ["{0}/{0} GT/{{}}.png"]),
        ("{}/{{}}.png", ["ground_truth/{}/{{}}_mask.png"]),
        ("images/{}_{{}}.jpg", ["annotations/trimaps/{}_{{}}.png"]),
    ],
)
def test_masks_are_excluded_and_counted(tmp_path, image, masks):
    for name in CLASSES:
        write_images(
            write_images(tmp_path, image.format(name)),
            *(mask.format(name) for mask in masks),
            mask=True,
        )
    index = read_index(tmp_path)
    assert count_samples(index) == CLASSES and f"left out {8 * len(masks)} masks" in index.layout
    assert {p.name for p in index.samples} == {
        str(tmp_path / image.format(name).format(n)) for name in CLASSES for n in range(4)
    }


def test_mask_directory_is_a_class_when_all_images_are_binary(tmp_path):
    assert count_samples(read_index(write_images(tmp_path, "mask/", "hat/", mask=True))) == {
        "mask": 4,
        "hat": 4,
    }


def format_rows(template, header=""):
    labels = ["cat", "dog"] * 2
    lines = (template.format(n=n, label=x, cat=1 - n % 2, dog=n % 2) for n, x in enumerate(labels))
    return "\n".join([header, *lines])


def halve_counts(*splits):
    return {key: 2 for split in splits for key in split}


FLAGS = format_rows("{n}.png, {cat}, {dog}", "filename, cat, dog")
JSONL = format_rows('{{"file_name": "{n}.png", "label": "{label}"}}')
TABLES = {
    "flags in each split": (
        ["train/", "valid/"],
        {"train/_classes.csv": FLAGS, "valid/_classes.csv": FLAGS, "README.roboflow.txt": "Hello"},
        halve_counts(TRAIN, VAL),
    ),
    "tags in one split": (
        ["train/", "valid/"],
        {"train/_classes.csv": FLAGS.replace("1, 0", "1, 1"), "valid/_classes.csv": FLAGS},
        {'train ["cat", "dog"]': 2, 'train ["dog"]': 2, 'val ["cat"]': 2, 'val ["dog"]': 2},
    ),
    "metadata": (
        ["data/train/", "data/test/"],
        {"data/train/metadata.jsonl": JSONL, "data/test/metadata.jsonl": JSONL},
        halve_counts(TRAIN, TEST),
    ),
    "competition": (
        ["train_images/", "test_images/"],
        {
            "train.csv": format_rows("{n},3{n},{label}", "id_code,age,diagnosis"),
            "test.csv": format_rows("{n},4{n}", "id_code,age"),
            "sample_submission.csv": format_rows("{n},cat", "id_code,diagnosis"),
            "train_tfrecords/train00.tfrec": "",
            "names.json": json.dumps({"x": 1}),
        },
        halve_counts(TRAIN) | {"test": 4},
    ),
    "images in batches": (
        ["images_part_1/a{}.png", "images_part_2/b{}.png"],
        {"set_metadata.csv": format_rows("a{n},{label},3{n}\nb{n},{label},7", "image_id,dx,age")},
        CLASSES,
    ),
    "one directory for two tables": (
        ["images/Train_{}.png", "images/Test_{}.png"],
        {
            "train.csv": format_rows("Train_{n},{cat},{dog}", "image_id,cat,dog"),
            "test.csv": format_rows("Test_{n}", "image_id"),
        },
        halve_counts(TRAIN) | {"test": 4},
    ),
    "lists": (
        ["images/a{}.png", "images/b{}.png"],
        {
            "train.txt": format_rows("images/a{n}.png {dog}"),
            "val.txt": format_rows("images/b{n}.png {dog}"),
        },
        {"train 0": 2, "train 1": 2, "val 0": 2, "val 1": 2},
    ),
    "annotations for a flat val": (
        ["train/cat/images/c{}.png", "train/dog/images/d{}.png", "val/images/"],
        {
            "val/val_annotations.txt": format_rows("{n}.png\t{label}\t0\t{n}\t9\t9"),
            "train/cat/cat_boxes.txt": format_rows("c{n}.png\t{n}\t5\t9\t9"),
        },
        TRAIN | halve_counts(VAL),
    ),
    "lists of the splits": (
        list_class_paths("images/"),
        {
            "meta/train.txt": "cat/0\ncat/1\ndog/0\ndog/1",
            "meta/test.txt": "cat/2\ncat/3\ndog/2\ndog/3",
        },
        halve_counts(TRAIN, TEST),
    ),
    "lists of the splits, and names": (
        ["images/cat_{}.jpg", "images/dog_{}.jpg"],
        {
            "annotations/trainval.txt": "cat_0 1 1 1\ncat_1 1 1 1\ndog_0 2 2 1\ndog_1 2 2 1",
            "annotations/test.txt": "cat_2 1 1 1\ncat_3 1 1 1\ndog_2 2 2 1\ndog_3 2 2 1",
        },
        halve_counts(TRAIN, TEST),
    ),
    "numbers that the directories sort": (
        list_class_paths(""),
        {"labels.csv": format_rows("cat/{n}.png,0.{dog}\ndog/{n}.png,1.0", "path,defect")},
        CLASSES,
    ),
    "a list that numbers the images": (
        list_class_paths(""),
        {"images.txt": format_rows("{n} cat/{n}.png")},
        CLASSES,
    ),
    "flat splits beside another directory": (
        ["train/", "test/", "small/"],
        {"labels.csv": format_rows("{n},{label}", "id,label")},
        halve_counts(TRAIN) | {"test": 4},
    ),
    "credits": (
        list_class_paths(""),
        {
            "info.csv": format_rows("cat/{n}.png,Ann{n}", "file,author"),
            "classes.txt": "0 cat\n1 dog",
        },
        CLASSES,
    ),
    "finetune predictions": (
        list_class_paths(""),
        {"out.csv": format_rows("cat/{n}.png,{label},0.9", "path,label,confidence")},
        CLASSES,
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_in_directory_give_expected_labels_and_splits(tmp_path, name):
    files, tables, expected = TABLES[name]
    for path, text in tables.items():
        write_file(tmp_path / path, text)
    index = read_index(write_images(tmp_path, *files))
    assert count_samples(index) == expected and not index.skipped
    assert len({image.name for image in index.samples}) == len(index.samples)


def test_table_that_contradicts_directories_requires_layout_setting(tmp_path):
    write_file(
        tmp_path / "labels.csv",
        format_rows("ann/{n}.png,{label}\nbob/{n}.png,{label}", "path,label"),
    )
    with pytest.raises(FinetuneError, match=r"data\.layout=table or data\.layout=classes"):
        read_index(write_images(tmp_path, "ann/", "bob/"))
    assert count_samples(read_index(tmp_path, layout="table")) == CLASSES
    assert count_samples(read_index(tmp_path, layout="classes")) == {"ann": 4, "bob": 4}


def test_invalid_split_table_does_not_resolve_to_another_split(tmp_path):
    write_images(write_images(tmp_path, "train/"), "valid/", count=3)
    write_file(tmp_path / "train/_classes.csv", FLAGS)
    write_file(tmp_path / "valid/_classes.csv", FLAGS)
    assert len(read_index(tmp_path).skipped) == 1
    write_file(tmp_path / "valid/_classes.csv", FLAGS + ", 1")
    with pytest.raises(FinetuneError, match=r"_classes\.csv, row 5"):
        read_index(tmp_path)


def test_conflicting_tables_are_both_reported(tmp_path):
    write_file(tmp_path / "old.csv", format_rows("{n}.png,{label}", "path,label"))
    write_file(tmp_path / "new.csv", format_rows("{n}.png,cat{dog}", "path,label"))
    with pytest.raises(FinetuneError, match=r"new\.csv, old\.csv give"):
        read_index(write_images(tmp_path, "images/"))
    assert count_samples(read_index(tmp_path, exclude="new.csv")) == halve_counts(CLASSES)


def test_layout_summary_reports_used_and_ignored_files(tmp_path):
    index = read_index(write_images(tmp_path, *list_class_paths("seg_train/", "test/"), "samples/"))
    assert index.layout == (
        "splits seg_train (train), test; classes from directory names; "
        "left out 4 images that have no label or split (samples)"
    )


@pytest.mark.parametrize(
    "pattern", ["*/small/*", "small", "*_s.png", "cat/small|dog/small/*", "{}/*/small"]
)
def test_exclude_matches_paths_relative_to_root(tmp_path, pattern):
    root = write_images(
        tmp_path / "small", *list_class_paths(""), "cat/small/{}_s.png", "dog/small/{}_s.png"
    )
    exclude = pattern.format(root)
    assert count_samples(read_index(root, exclude=exclude)) == CLASSES
    assert len(find_image_names(root, exclude=exclude)) == 8


def test_exclude_drops_table_rows_and_must_match(tmp_path):
    table = write_file(
        write_images(tmp_path, "a [old]/x.png", "b/z.png") / "t.csv", "id,label\nx,cat\nz,dog"
    )
    index = read_index(table, exclude="a [old]/*")
    assert count_samples(index) == {"dog": 1} and not index.skipped
    with pytest.raises(FinetuneError, match="matches nothing"):
        read_index(table, exclude="thumbs")


def test_glob_works_below_directory_with_brackets(tmp_path):
    root = write_images(tmp_path / "photos [2024]", *list_class_paths(""))
    assert (
        len(find_image_names(root / "cat/*.png"))
        == len(find_image_names(tmp_path / "*[2024]/dog/*"))
        == 4
    )
    assert len(find_image_names(root / "cat/[01].png")) == 2
    assert count_samples(read_index(root / "*/*.png")) == CLASSES


def test_dicom_files_are_detected_by_signature_except_dicomdir(tmp_path):
    for name in ("a/1.dcm", "a/IM0001", "b/1.2.840.5", "b/DICOMDIR"):
        write_file(tmp_path / name, bytes(128) + b"DICM")
    assert count_samples(read_index(tmp_path)) == {"a": 2, "b": 1}


WORDS = st.sampled_from(
    ["path", "label", "id", "split", "data", "annotations", "result", "value", "choices", "0", "1"]
) | st.sampled_from(["images/0.png", "train", "", " ", '"', "\0", "é"])
VALUES = st.recursive(
    WORDS | st.none() | st.integers(0, 2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
)
TEXTS = st.lists(WORDS | st.sampled_from(",,;\t\n\n "), max_size=12).map("".join)


@given(text=TEXTS, value=VALUES)
def test_arbitrary_table_is_read_or_raises_finetune_error(tmp_path_factory, text, value):
    root = write_images(tmp_path_factory.mktemp("set"), "images/", count=2)
    for source in (
        write_file(root / "a.csv", text),
        write_file(root / "b.json", json.dumps(value)),
        root,
    ):
        with suppress(FinetuneError):
            assert read_index(source).samples
