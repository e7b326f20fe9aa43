"""Masks, boxes and normal images, as they are published."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

from finetune import FinetuneError
from finetune.api.job import read_labels
from finetune.cache.shards import Cache
from finetune.config.compose import load_config
from finetune.data.targets import CROWD, DIFFICULT
from tests.dense.scenes import (
    SIZE,
    create_scene,
    format_coco,
    format_voc,
    format_yolo,
    save_rotated,
    write_text,
)
from tests.helpers import create_class_directories, create_image, save_image

# The image 3 has no objects.
SCENES = {n: create_scene(n, 0 if n == 3 else 2) for n in range(12)}
SPLITS = {n: "train" if n < 8 else "val" for n in SCENES}
PALETTE = [(0, 0, 0), (0, 0, 200), (200, 0, 0)]


def read_data(path, *overrides, data=None):
    config = load_config(*([f"data.path={path}"] if path else []), *overrides)
    with Cache(config.cache) as cache:
        return read_labels(config, cache, data)[:2]


def get_samples(index):
    return {int(sample.name.rpartition("/")[2].split(".")[0]): sample for sample in index.samples}


def save_images(root, pattern):
    for n, (image, *_) in SCENES.items():
        save_image(image, root / pattern.format(n=n, split=SPLITS[n]))


def write_yolo(root, images="{split}/images", config="train: ../train/images\nval: ../val/images"):
    save_images(root, images + "/{n}.png")
    for n, (*_, boxes) in SCENES.items():
        if boxes:
            directory = images.replace("images", "labels").format(split=SPLITS[n])
            write_text(root / directory / f"{n}.txt", format_yolo(boxes))
    return write_text(root / "data.yaml", f"{config}\nnames:\n  0: blue\n  1: red\n")


def write_yolo_of_another_machine(root):
    write_yolo(
        root, "images/{split}", "path: /home/x/set\ntrain: C:\\set\\images\\train\nval: images/val"
    )
    return root


def write_yolo_with_lists(root):
    for split in ("train", "val"):
        write_text(
            root / f"{split}_files.txt",
            "".join(f"./images/{n}.png\n" for n in SCENES if SPLITS[n] == split),
        )
    return write_yolo(root, "images", "train: train_files.txt\nval: val_files.txt")


def write_coco(root):
    save_images(root, "{split}2017/{n}.png")
    for split in ("train", "val"):
        boxes = {f"{n}.png": SCENES[n][2] for n in SCENES if SPLITS[n] == split}
        write_text(root / f"annotations/instances_{split}2017.json", format_coco(boxes))
    return root


def write_voc(root):
    save_images(root, "JPEGImages/{n}.png")
    for n, (*_, boxes) in SCENES.items():
        write_text(root / f"Annotations/{n}.xml", format_voc(boxes, size=(500, 0)))
    for name in ("train", "val", "trainval"):
        stems = (f"{n}\n" for n in SCENES if SPLITS[n] in name)
        write_text(root / f"ImageSets/Main/{name}.txt", "".join(stems))
    return root


def write_csv(root, header="filename,width,height,class,xmin,ymin,xmax,ymax,split"):
    save_images(root, "images/{n}.png")
    rows = [
        ",".join(map(str, [f"{n}.png", *SIZE, *box, SPLITS[n]]))
        for n, (*_, boxes) in SCENES.items()
        for box in boxes or [[""] * 5]
    ]
    return write_text(root / "boxes.csv", "\n".join([header, *rows]))


def write_csv_directory(root):
    return write_csv(root).parent


def write_archive(root):
    return shutil.make_archive(root / "set", "zip", write_yolo(root / "set").parent)


@pytest.mark.parametrize(
    "write",
    [
        write_yolo,
        write_yolo_of_another_machine,
        write_yolo_with_lists,
        write_coco,
        write_voc,
        write_csv,
        write_csv_directory,
        write_archive,
    ],
)
def test_every_box_format_gives_the_same_samples(tmp_path, write):
    task, index = read_data(write(tmp_path))
    assert (task.name, task.classes) == ("detection", ("blue", "red"))
    assert {n: sample.split for n, sample in get_samples(index).items()} == SPLITS
    for n, sample in get_samples(index).items():
        boxes = sorted(SCENES[n][2])
        assert sample.target.names == tuple(box[0] for box in boxes)
        np.testing.assert_allclose(
            sample.target.corners * (SIZE * 2),
            np.reshape([box[1:] for box in boxes], (-1, 4)),
            atol=1e-3,
        )


def test_invalid_boxes_are_named_and_counted(tmp_path):
    path = write_csv(tmp_path)
    path.write_text(
        path.read_text() + "\n0.png,96,64,red,5,5,5,20,train\n1.png,96,64,red,100,5,120,20,train"
    )
    [note] = read_data(path)[1].notes
    assert "2 of 24 boxes are empty or outside" in note and "0.png (box 3)" in note
    text = path.read_text()
    path.write_text(text + '\n0.png,96,64,red,5,5,"1,200",20,train')
    with pytest.raises(FinetuneError, match="could mark decimals or thousands"):
        read_data(path)
    path.write_text(text + "\n0.png,96,64,red,5,five,9,20,train")
    with pytest.raises(
        FinetuneError, match=r"row 27: the box \(5, five, 9, 20\) is not four numbers"
    ):
        read_data(path)


@pytest.mark.parametrize(
    ("line", "message"),
    [("2 0.5 0.5 0.1 0.1", "line 1: the class 2 has no name"), ("red 0.5", "is not a YOLO label")],
)
def test_a_bad_yolo_line_is_named(tmp_path, line, message):
    write_yolo(tmp_path)
    write_text(tmp_path / "train/labels/0.txt", line)
    with pytest.raises(FinetuneError, match=message):
        read_data(tmp_path)


def test_mostly_unannotated_images_are_not_taken_for_backgrounds(tmp_path):
    write_yolo(tmp_path)
    for n in range(100, 130):
        save_image(create_image(n), tmp_path / f"train/images/{n}.png")
    with pytest.raises(FinetuneError, match="could have no objects, or not be annotated yet"):
        read_data(tmp_path)


def test_crowds_and_difficult_boxes_keep_their_kind(tmp_path):
    write_voc(tmp_path / "voc")
    write_text(tmp_path / "voc/Annotations/0.xml", format_voc(SCENES[0][2], difficult=1))
    assert {*get_samples(read_data(tmp_path / "voc")[1])[0].target.kinds} == {DIFFICULT}
    write_coco(tmp_path / "coco")
    write_text(
        tmp_path / "coco/annotations/instances_val2017.json",
        format_coco({"8.png": SCENES[8][2]}, iscrowd=1),
    )
    assert {*get_samples(read_data(tmp_path / "coco")[1])[8].target.kinds} == {CROWD}


@pytest.mark.parametrize("is_stored_frame", [False, True])
def test_boxes_and_masks_follow_the_exif_orientation(tmp_path, is_stored_frame):
    for n, (image, mask, boxes) in SCENES.items():
        save_rotated(image, tmp_path / f"images/{n}.jpg")
        if is_stored_frame:
            boxes = [(name, y1, SIZE[0] - x2, y2, SIZE[0] - x1) for name, x1, y1, x2, y2 in boxes]
        write_text(
            tmp_path / f"xml/{n}.xml", format_voc(boxes, SIZE[::-1] if is_stored_frame else SIZE)
        )
        save_image(Image.fromarray(np.rot90(mask, is_stored_frame)), tmp_path / f"masks/{n}.png")
    assert np.array_equal(get_samples(read_data(tmp_path)[1])[0].target.read(), SCENES[0][1])
    boxes = get_samples(read_data(tmp_path, "task=detection")[1])[0].target
    np.testing.assert_allclose(
        boxes.corners * (SIZE * 2), [box[1:] for box in sorted(SCENES[0][2])], atol=1e-3
    )


def to_palette(mask, order=(0, 1, 2)):
    image = Image.fromarray(np.uint8(order)[mask])
    image.putpalette(np.uint8(PALETTE)[np.argsort(order)].tobytes())
    return image


def soften_edges(mask):
    """Leave a few gray levels along the edges, as halving a mask's size does."""
    is_left_edge = mask & ~np.roll(mask, 1, 1)
    return Image.fromarray(
        np.uint8(255 * mask - 64 * is_left_edge + 64 * np.roll(is_left_edge, -1, 1))
    )


ENCODINGS = {  # the file's suffix, its image, and whether it is binary
    "indices": ("png", lambda mask, n: Image.fromarray(mask), False),
    "indices in RGB": ("png", lambda mask, n: Image.fromarray(mask).convert("RGB"), False),
    "16 bits": ("tif", lambda mask, n: Image.fromarray(mask.astype("u2") * 1000), False),
    "palette": ("png", lambda mask, n: to_palette(mask), False),
    "optimized palettes": ("png", lambda mask, n: to_palette(mask, np.roll(range(3), n)), False),
    "colors": ("png", lambda mask, n: Image.fromarray(np.uint8(PALETTE)[mask]), False),
    "JPEG colors": ("jpg", lambda mask, n: Image.fromarray(np.uint8(PALETTE)[mask]), False),
    "0 and 255": ("png", lambda mask, n: Image.fromarray(mask > 0).convert("L"), True),
    "0 and 254 or 1": (
        "png",
        lambda mask, n: Image.fromarray((mask > 0) * np.uint8((254, 1)[n % 2])),
        True,
    ),
    "JPEG": ("jpg", lambda mask, n: Image.fromarray(mask > 0).convert("RGB"), True),
    "alpha": (
        "png",
        lambda mask, n: Image.fromarray(np.uint8([[0] * 4, [0, 0, 0, 255]])[np.sign(mask)]),
        True,
    ),
    "halved": ("png", lambda mask, n: soften_edges(mask > 0), True),
    "resized": (
        "png",
        lambda mask, n: Image.fromarray(mask > 0).convert("L").resize((130, 90)).resize(SIZE),
        True,
    ),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_mask_encoding_gives_the_same_indices(tmp_path, encoding):
    suffix, encode, is_binary = ENCODINGS[encoding]
    save_images(tmp_path, "images/{n}.png")
    for n, (_, mask, _) in SCENES.items():
        save_image(encode(mask, n), tmp_path / f"masks/{n}.{suffix}")
    task, index = read_data(tmp_path)
    assert task.name == "segmentation" and len(task.classes) == 3 - is_binary
    for n, sample in get_samples(index).items():
        expected = np.sign(SCENES[n][1]) if is_binary else SCENES[n][1]
        assert np.mean(sample.target.read() != expected) <= (
            0.005 if encoding == "JPEG colors" else 0
        )


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{split}/{n}.png", "{split}annot/{n}.png"),
        ("{split}/{n}.png", "{split}/{n}_mask.png"),
        ("{split}/{n}.png", "{split}_labels/{n}_L.png"),
        ("images/{split}/{n}.png", "annotations/{split}/{n}.png"),
        ("cells_{split}/images/{n}.png", "cells_{split}/masks/{n}.png"),
    ],
)
def test_masks_are_paired_in_every_layout(tmp_path, images, masks):
    save_images(tmp_path, images)
    for n, (_, mask, _) in SCENES.items():
        save_image(Image.fromarray(mask), tmp_path / masks.format(n=n, split=SPLITS[n]))
    samples = get_samples(read_data(tmp_path)[1])
    assert {n: sample.split for n, sample in samples.items()} == SPLITS
    assert all(np.array_equal(samples[n].target.read(), SCENES[n][1]) for n in SCENES)


def write_masks(root, convert=lambda mask: mask):
    save_images(root, "images/{n}.png")
    for n, (_, mask, _) in SCENES.items():
        save_image(Image.fromarray(convert(mask)), root / f"masks/{n}.png")
    return root


def test_class_names_and_indices_are_the_users_and_255_is_ignored(tmp_path):
    write_masks(tmp_path, lambda mask: np.uint8([255, 1, 4])[mask])
    task, index = read_data(tmp_path)
    assert (task.classes, task.indices) == (("1", "4"), (1, 4))
    assert str(get_samples(index)[3].target) == "no class"
    assert read_data(tmp_path, "data.classes=[a,b,c,d,e]")[0].classes == (*"abcde",)
    write_text(tmp_path / "classes.txt", "\ufeffa\r\nb\r\nc\r\n")
    with pytest.raises(FinetuneError, match=r"values 4, which .*classes.txt does not name"):
        read_data(tmp_path)


def test_colors_are_named_by_their_table(tmp_path):
    write_masks(tmp_path, np.uint8(PALETTE).__getitem__)
    write_text(tmp_path / "class_dict.csv", "name,r,g,b\nred,200,0,0\nblue,0,0,200\nVoid,0,0,0")
    task, index = read_data(tmp_path)
    assert task.classes == ("red", "blue")
    assert np.array_equal(get_samples(index)[0].target.read(), np.uint8([255, 1, 0])[SCENES[0][1]])


def test_a_missing_or_misshapen_mask_is_named(tmp_path):
    write_masks(tmp_path)
    (tmp_path / "masks/0.png").unlink()
    save_image(Image.new("L", (50, 40)), tmp_path / "masks/1.png")
    assert read_data(tmp_path)[1].skipped == {
        f"{tmp_path}/images/0.png": "it has no mask",
        f"{tmp_path}/images/1.png": "its mask is 50x40, and the image is 96x64",
    }


def test_class_indices_in_jpeg_are_refused(tmp_path):
    save_images(tmp_path, "images/{n}.png")
    for n, (_, mask, _) in SCENES.items():
        save_image(Image.fromarray(mask), tmp_path / f"masks/{n}.jpg")
    with pytest.raises(FinetuneError, match="Save masks of class indices as PNG"):
        read_data(tmp_path)


@pytest.mark.parametrize("format", ["LabelMe", "COCO polygons", "COCO runs"])
def test_polygons_and_runs_become_masks(tmp_path, format):
    save_images(tmp_path, "{n}.png")
    content = json.loads(format_coco({f"{n}.png": scene[2] for n, scene in SCENES.items()}))
    annotations = iter(content["annotations"])
    for n, (*_, boxes) in SCENES.items():
        shapes = []
        for name, x1, y1, x2, y2 in boxes:
            points = [[x1, y1], [(x1 + x2) / 2, y1], [x2, y1], [x2, y2], [x1, y2]]
            shapes.append({"label": name, "points": points, "shape_type": "polygon"})
            outline = [np.ravel(points).tolist()]
            if format == "COCO runs":
                [runs] = coco_masks.frPyObjects(outline, *SIZE[::-1])
                outline = runs | {"counts": runs["counts"].decode()}
            next(annotations)["segmentation"] = outline
        if format == "LabelMe":
            write_text(
                tmp_path / f"{n}.json", json.dumps({"shapes": shapes, "imagePath": f"{n}.png"})
            )
    if format != "LabelMe":
        write_text(tmp_path / "_annotations.coco.json", json.dumps(content))
    task, index = read_data(tmp_path)
    assert task.classes == ("background", "blue", "red")
    assert all(np.array_equal(s.target.read(), SCENES[n][1]) for n, s in get_samples(index).items())
    assert read_data(tmp_path, "task=detection")[0].classes == ("blue", "red")


def test_masks_and_boxes_can_be_given_in_memory():
    images, masks, boxes = zip(*SCENES.values(), strict=True)
    task, index = read_data(None, "task=segmentation", data=(images, np.stack(masks)))
    assert task.classes == ("0", "1", "2") and np.array_equal(
        index.samples[0].target.read(), masks[0]
    )
    assert (
        read_data(None, "task=detection", data=(images, boxes))[1].samples[3].label == "no objects"
    )


@pytest.mark.parametrize(
    ("pattern", "path", "overrides"),
    [
        ("good/{n}.png", "", []),
        ("normal/{n}.png", "normal", []),
        ("parts/{n}.png", "parts", ["task=anomaly"]),
    ],
)
def test_one_directory_of_normal_images_is_anomaly_detection(tmp_path, pattern, path, overrides):
    save_images(tmp_path, pattern)
    task, index = read_data(tmp_path / path, *overrides)
    assert task.name == "anomaly" and [sample.label for sample in index.samples] == ["normal"] * 12


def test_anomalous_images_never_train_and_classes_still_make_a_classifier(tmp_path):
    create_class_directories(tmp_path, 6)
    assert read_data(tmp_path)[0].name == "multiclass"
    with pytest.raises(FinetuneError, match=r"data.classes=\[NAME\]"):
        read_data(tmp_path, "task=anomaly")
    samples = read_data(tmp_path, "task=anomaly", "data.classes=[green]")[1].samples
    assert {("/green/" in s.name, s.label, s.split) for s in samples} == {
        (True, "normal", None),
        (False, "anomalous", "val"),
    }


def test_a_label_table_in_the_directory_tells_normal_from_anomalous(tmp_path):
    save_images(tmp_path, "images/{n}.png")
    rows = (f"{n}.png,{'crack' if n > 9 else 'good'}\n" for n in SCENES)
    write_text(tmp_path / "labels.csv", "path,label\n" + "".join(rows))
    samples = get_samples(read_data(tmp_path, "task=anomaly")[1])
    assert [n for n in SCENES if samples[n].label == "anomalous"] == [10, 11]


def test_a_table_with_one_position_for_each_image_stays_a_classifier(tmp_path):
    save_images(tmp_path, "{n}.png")
    rows = (f"{n}.png,{'ab'[n % 2]},{5000 * n},0,96,64\n" for n in SCENES)
    path = write_text(tmp_path / "tiles.csv", "path,label,x,y,width,height\n" + "".join(rows))
    assert read_data(path)[0].name == "multiclass"


def test_an_image_takes_only_its_own_label_file(tmp_path):
    write_yolo(tmp_path)
    write_text(tmp_path / "val/labels/0.txt", "0 0.5 0.5 0.1 0.1")  # its image was deleted
    assert len(get_samples(read_data(tmp_path)[1])[0].target.names) == 2
    write_text(tmp_path / "train/labels_old/0.txt", "0 0.5 0.5 0.1 0.1")
    with pytest.raises(FinetuneError, match="labels of the same image"):
        read_data(tmp_path)


def test_pascal_voc_has_separate_lists_for_its_boxes_and_its_masks(tmp_path):
    write_voc(tmp_path)
    write_text(tmp_path / "ImageSets/Main/train_train.txt", "".join(f"{n} -1\n" for n in range(8)))
    write_text(tmp_path / "ImageSets/Segmentation/train.txt", "0\n8\n9\n")
    write_text(tmp_path / "ImageSets/Segmentation/val.txt", "1\n")
    for n in (0, 1, 8, 9):
        save_image(to_palette(SCENES[n][1]), tmp_path / f"SegmentationClass/{n}.png")
        save_image(to_palette(np.sign(SCENES[n][1])), tmp_path / f"SegmentationObject/{n}.png")
    assert {n: sample.split for n, sample in get_samples(read_data(tmp_path)[1]).items()} == SPLITS
    index = read_data(tmp_path, "task=segmentation")[1]
    assert {n: s.split for n, s in get_samples(index).items()} == {
        0: "train",
        1: "val",
        8: "train",
        9: "train",
    }
    assert not index.skipped and np.array_equal(get_samples(index)[0].target.read(), SCENES[0][1])


def test_a_class_list_may_have_a_header(tmp_path):
    write_text(write_masks(tmp_path) / "classes.csv", "class_id,class_name\n0,sky\n1,sea\n2,land")
    assert read_data(tmp_path)[0].classes == ("sky", "sea", "land")
