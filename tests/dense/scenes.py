"""Synthetic scenes of colored rectangles, written in the layouts of the dense tasks."""

import json

import numpy as np
from PIL import ExifTags, Image

from tests.helpers import create_image, save_image

SIZE = (96, 64)
COLORS = {"blue": (20, 40, 240), "red": (240, 30, 20)}


def create_scene(seed, count=2, size=SIZE):
    """Return an image, its mask, and rows of (label, x_min, y_min, x_max, y_max)."""
    random, (width, height) = np.random.default_rng(seed), size
    pixels = np.array(create_image(seed, size=size)) // 2 + 64
    mask, boxes = np.zeros((height, width), np.uint8), []
    for index in range(count):  # each has a half of the image
        box_width, box_height = random.integers(14, 30, 2).tolist()
        left = index * width // 2 + int(random.integers(width // 2 - box_width))
        top, class_index = int(random.integers(height - box_height)), int(random.integers(2))
        window = np.s_[top : top + box_height, left : left + box_width]
        name, pixels[window] = [*COLORS.items()][class_index]
        mask[window] = class_index + 1
        boxes.append((name, left, top, left + box_width, top + box_height))
    return Image.fromarray(pixels), mask, boxes


def save_rotated(image, path):
    """Store `image` sideways, with the EXIF orientation that turns it upright again."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return save_image(image.transpose(Image.Transpose.ROTATE_90), path, exif=exif, quality=95)


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def format_yolo(boxes, size=SIZE):
    rows = (
        (
            [*COLORS].index(name),
            *np.divide([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1], size * 2),
        )
        for name, x1, y1, x2, y2 in boxes
    )
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def format_voc(boxes, size=SIZE, difficult=0):
    objects = "".join(
        f"<object><name>{name}</name><difficult>{difficult}</difficult><bndbox><xmin>{x1}</xmin>"
        f"<ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for name, x1, y1, x2, y2 in boxes
    )
    stated_size = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>{stated_size}{objects}</annotation>"


def format_coco(boxes_by_name, size=SIZE, **fields):
    """The ids have gaps, and the first category is unused."""
    ids = {"shapes": 0, "blue": 7, "red": 3}
    images = [
        {"id": 10 * n, "file_name": name, "width": size[0], "height": size[1]}
        for n, name in enumerate(boxes_by_name)
    ]
    annotations = [
        {"image_id": 10 * n, "category_id": ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1], **fields}
        for n, boxes in enumerate(boxes_by_name.values())
        for name, x1, y1, x2, y2 in boxes
    ]
    categories = [{"id": index, "name": name} for name, index in ids.items()]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def create_dataset(root, task, train_count=40, test_count=16):
    """Every fourth image is a JPEG with an EXIF rotation."""
    for n in range(train_count + test_count):
        split = "train" if n < train_count else "test"
        count = 2 if task != "anomaly" else int(split == "test" and n % 2)
        image, mask, boxes = create_scene(n, count)
        directory = "images" if task != "anomaly" else ("good", "stain")[count]
        if n % 4 == 1:
            save_rotated(image, root / split / directory / f"{n}.jpg")
        else:
            save_image(image, root / split / directory / f"{n}.png")
        if task == "detection":
            write_text(root / split / "labels" / f"{n}.txt", format_yolo(boxes))
        elif task == "segmentation":
            save_image(Image.fromarray(mask), root / split / "masks" / f"{n}.png")
        elif count:
            save_image(Image.fromarray(mask > 0), root / "ground_truth/stain" / f"{n}_mask.png")
    if task == "detection":
        write_text(root / "data.yaml", "train: ../train/images\nnames: [blue, red]\n")
    elif task == "segmentation":
        write_text(root / "classes.txt", "background\nblue\nred\n")
    return root
