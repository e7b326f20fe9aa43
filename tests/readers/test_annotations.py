"""A file that refers to most of the images is used, or named in an error."""

import json

import pytest

from finetune import FinetuneError
from tests.readers.helpers import count_samples, read_index, write_file, write_images

CLASSES = {"cat": 4, "dog": 4}
STEMS = [f"{label}_{index + 4 * (label == 'dog')}" for label in CLASSES for index in range(4)]
HALVES = {"train cat": 2, "train dog": 2, "test cat": 2, "test dog": 2}
LAYOUTS = {"names": "images/{stem}.jpg", "classes": "{label}/{stem}.jpg"}


def format_rows(template):
    return [
        template.format(
            stem=stem, label=stem[:3], id=index + 1, number=index, odd=index % 2, code=index // 4
        )
        for index, stem in enumerate(STEMS)
    ]


def make_text(template, header=""):
    return "\n".join([*filter(None, [header]), *format_rows(template)])


def make_sidecars(template, content):
    return dict.fromkeys(format_rows(template), content)


def write_dataset(root, image_template, files):
    for path, content in files.items():
        write_file(root / path, content)
    return write_images(root, *format_rows(image_template))


FILE_NAMES = format_rows("{stem}.jpg")
COCO = {"annotations": [{"bbox": [1, 1, 2, 2]}], "images": [{"file_name": n} for n in FILE_NAMES]}
REGIONS = [
    ("YOLO", make_sidecars("labels/{stem}.txt", "0 0.5 0.5 0.2 0.2\n1 0.5 0.5 0.1 0.1")),
    ("YOLO", {f"labels/{stem}.txt": "0 0.5 0.5 0.2 0.2" for stem in STEMS[:2]}),
    ("Pascal VOC", make_sidecars("Annotations/{stem}.xml", "<object><bndbox/><bndbox>")),
    ("Pascal VOC", make_sidecars("Annotation/{stem}", "<object><bndbox>")),
    ("LabelMe", make_sidecars("json/{stem}.jpg.json", '{"shapes": [{"label": "a"}]}')),
    ("COCO", {"instances.json": json.dumps(COCO)}),
    ("COCO", {"large.json": json.dumps(COCO | {"annotations": COCO["annotations"] * 20_000})}),
    ("CVAT", {"annotations.xml": make_text('<image name="{stem}.jpg"><box label="a"/></image>')}),
    ("MATLAB", make_sidecars("boxes/annotation_{number:04}.mat", b"MATLAB 5.0")),
    ("boxes", {"boxes.csv": make_text("{stem}.jpg,1{id},2,30,40", "image,xmin,ymin,xmax,ymax")}),
    (
        "boxes",
        {
            "create.json": json.dumps(
                [{"image": n, "annotations": [{"coordinates": {"x": 1}}]} for n in FILE_NAMES]
            )
        },
    ),
    ("TXT sidecar", make_sidecars("captions/{stem}.txt", "an animal")),
]


@pytest.mark.parametrize(("name", "files"), REGIONS)
def test_boxes_are_an_error_where_labels_come_from_file_names(tmp_path, name, files):
    write_dataset(tmp_path, LAYOUTS["names"], files)
    with pytest.raises(FinetuneError, match=rf"{min(files)}.*\({name}(?s:.*)data.layout=names"):
        read_index(tmp_path)
    assert count_samples(read_index(tmp_path, layout="names")) == CLASSES
    assert count_samples(read_index(tmp_path, exclude=min(files).split("/")[0])) == CLASSES


@pytest.mark.parametrize(("name", "files"), REGIONS)
@pytest.mark.parametrize("has_table", [False, True])
def test_boxes_are_reported_beside_image_level_labels(tmp_path, name, files, has_table):
    table = {"labels.csv": make_text("{stem}.jpg,{label}", "path,label")} if has_table else {}
    index = read_index(
        write_dataset(tmp_path, LAYOUTS["names" if has_table else "classes"], files | table)
    )
    assert count_samples(index) == CLASSES
    assert f"left out {min(files)}" in index.layout and f"({name}" in index.layout


@pytest.mark.parametrize("template", ["images/video{odd}/{stem}.jpg", "obj/{stem}.jpg"])
def test_boxes_are_an_error_where_directories_are_not_classes(tmp_path, template):
    with pytest.raises(FinetuneError, match=r"YOLO(?s:.*)data\.layout=classes"):
        read_index(write_dataset(tmp_path, template, REGIONS[0][1]))


def test_masks_are_an_error_where_labels_come_from_file_names(tmp_path):
    write_images(
        write_dataset(tmp_path, LAYOUTS["names"], {}), *format_rows("masks/{stem}.png"), mask=True
    )
    with pytest.raises(FinetuneError, match=r"masks/cat_0\.png and 7 more \(segmentation masks"):
        read_index(tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "files",
    [
        {"imagelabels.mat": b"MATLAB 5.0"},
        {"setid.mat": b"MATLAB 5.0"},
        {"ground_truth.txt": make_text("{odd}")},
        {"export.xml": make_text('<image name="{stem}.jpg"><tag label="{odd}"/></image>')},
        {"data.json": json.dumps({"train": FILE_NAMES[:6], "test": FILE_NAMES[6:]})},
        {"data.yaml": f"train: {STEMS[:6]}\nval: {STEMS[6:]}"},
        {"findings.csv": make_text("{stem}.jpg,{odd},-1\nx{id}.jpg,-1,1", "path,edema,mass")},
        {"labels.csv": make_text("{stem}.jpg,{label},a{odd},b{odd}", "path,site,colour,shape")},
        {"split.csv": make_text("{stem}.jpg,{odd}", "image,partition")},
        {"train.txt": "\n".join(STEMS[:6]), "test.txt": "\n".join(STEMS[4:])},
        {"train.txt": "\n".join(STEMS[:6])},
        {"test_errors.txt": "\n".join(FILE_NAMES[:2])},
        make_sidecars("meta/{stem}.json", '{"label": "a"}'),
    ],
    ids=min,
)
def test_unreadable_labels_and_splits_raise_error(tmp_path, layout, files):
    write_dataset(tmp_path, LAYOUTS[layout], files)
    with pytest.raises(FinetuneError, match=f"{min(files)}|{max(files)}"):
        read_index(tmp_path)
    assert count_samples(read_index(tmp_path, layout=layout)) == CLASSES


def test_per_directory_label_files_raise_error(tmp_path):
    files = make_sidecars("{label}/scan{number}/label.txt", "1")
    with pytest.raises(FinetuneError, match=r"cat/scan0/label\.txt and 7 more"):
        read_index(write_dataset(tmp_path, "{label}/scan{number}/image.jpg", files))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "files",
    [
        {"LICENSE.txt": make_text("{stem}.jpg CC-BY by Ann {id}")},
        {"about.txt": make_text("{stem}.jpg CC-BY by Ann {id}")},
        {"image_credits.csv": make_text("{stem}.jpg,Ann{odd}", "file,artist")},
        {"SHA256SUMS": make_text("{id:064x}  {stem}.jpg")},
        {"manifest.txt": make_text("{id:032x}  {stem}.jpg")},
        {"files.txt": make_text("{stem}.jpg")},
        {"classes.csv": "name,count\ncat,4\ndog,4", "label_encoder.pkl": b"\x80"},
        {"history.csv": make_text("{number},0.{id}", "epoch,loss")},
        make_sidecars("edits/{stem}.xmp", "<xmp:Label/>"),
    ],
    ids=min,
)
def test_credits_checksums_and_class_lists_are_ignored(tmp_path, layout, files):
    index = read_index(write_dataset(tmp_path, LAYOUTS[layout], files))
    assert count_samples(index) == CLASSES and "left out" not in index.layout


def test_table_that_labels_directories_is_used(tmp_path):
    study = "train/{label}/patient{number}/study1/"
    files = {
        "train_image_paths.csv": make_text(f"set/{study}a.png"),
        "train_labeled_studies.csv": make_text(f"set/{study},{{odd}}"),
    }
    write_images(write_dataset(tmp_path, f"{study}a.png", files), *format_rows(f"{study}b.png"))
    with pytest.raises(FinetuneError, match=r"train_labeled_studies\.csv(?s:.*)data\.layout=table"):
        read_index(tmp_path)
    samples = read_index(tmp_path, layout="table").samples
    assert [sample.label for sample in samples] == ["0", "0", "1", "1"] * 4


def test_table_that_labels_patient_directories_needs_no_setting(tmp_path):
    files = {"labels.csv": make_text("patient{number},{label}", "patient_id,label")}
    index = read_index(write_dataset(tmp_path, "patient{number}/a.png", files))
    assert (
        count_samples(index) == CLASSES and index.samples[5].attributes["patient_id"] == "patient5"
    )


def test_split_lists_apply_beside_trimaps_and_boxes(tmp_path):
    rows = format_rows("{stem} 1{code} 1 2{code}")
    files = {
        "annotations/trainval.txt": "\n".join(rows[::2]),
        "annotations/test.txt": "\n".join(rows[1::2]),
        "annotations/list.txt": "\n".join(["#name class species breed", *rows]),
        **make_sidecars("annotations/xmls/{stem}.xml", "<bndbox>"),
    }
    write_images(tmp_path, *format_rows("annotations/trimaps/{stem}.png"), mask=True)
    assert count_samples(read_index(write_dataset(tmp_path, LAYOUTS["names"], files))) == HALVES


@pytest.mark.parametrize("layout", [*LAYOUTS, "table"])
@pytest.mark.parametrize(
    ("path", "header", "codes"),
    [
        ("list_eval_partition.csv", "image_id,partition", "0012"),
        ("list_eval_partition.txt", "", "0012"),
        ("sets.csv", "image,subset", ["train", "train", "valid", "test"]),
    ],
)
def test_second_table_gives_the_split(tmp_path, layout, path, header, codes):
    rows = (f"{name},{codes[index % 4]}" for index, name in enumerate(FILE_NAMES))
    files = {path: "\n".join([header, *rows])}
    if layout == "table":
        files["list_attr.csv"] = make_text("{stem}.jpg,{label}", "image_id,label")
    index = read_index(write_dataset(tmp_path, LAYOUTS.get(layout, LAYOUTS["names"]), files))
    assert [sample.split for sample in index.samples] == ["train", "train", "val", "test"] * 2
    assert f"splits from {path}" in index.layout and len(count_samples(index)) == 6


@pytest.mark.parametrize("names", [("train_split", "test_split"), (None, "testing_list")])
def test_split_lists_may_have_longer_names_or_list_only_the_test_images(tmp_path, names):
    files = {f"{name}.txt": "\n".join(FILE_NAMES[i::2]) for i, name in enumerate(names) if name}
    samples = read_index(write_dataset(tmp_path, LAYOUTS["classes"], files)).samples
    assert [sample.split == "test" for sample in samples] == [False, True] * 4


def test_split_lists_may_be_repeated_as_json_by_class(tmp_path):
    files = {}
    for split, stems in {"train": STEMS[::2], "test": STEMS[1::2]}.items():
        files[f"meta/{split}.txt"] = "\n".join(stems)
        files[f"meta/{split}.json"] = json.dumps({"cat": stems[:2], "dog": stems[2:]})
    assert count_samples(read_index(write_dataset(tmp_path, LAYOUTS["classes"], files))) == HALVES


def test_split_column_that_contradicts_the_directories_is_an_error(tmp_path):
    write_file(tmp_path / "sets.csv", "path,split\ntest/cat/0.png,train\ntrain/cat/0.png,test")
    with pytest.raises(FinetuneError, match=r"sets\.csv puts .*0\.png in the train split"):
        read_index(write_images(tmp_path, "train/cat/", "train/dog/", "test/cat/"))


def test_lists_are_joined_by_id(tmp_path):
    files = {
        "images.txt": make_text("{id} {label}/{stem}.jpg"),
        "image_class_labels.txt": make_text("{id} {code}"),
        "train_test_split.txt": make_text("{id} {odd}"),
        "bounding_boxes.txt": make_text("{id} 6{id}.0 27.0 325.0 304.0"),
        "classes.txt": "1 cat\n2 dog",
    }
    index = read_index(write_dataset(tmp_path, "images/{label}/{stem}.jpg", files))
    assert count_samples(index) == HALVES and index.samples[0].split == "test"


@pytest.mark.parametrize("labels", [None, "labels.csv", "visits.csv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_attributes_are_merged_from_every_table(tmp_path, labels, layout):
    tables = {"patients.csv": ("patient_id", "p{number}"), "visits.csv": ("camera", "c{odd}")}
    if labels:
        header, cells = tables.get(labels, ("notes", "x"))
        tables[labels] = (f"{header},label", f"{cells},{{label}}")
    files = {p: make_text(f"{{stem}}.jpg,{row}", f"path,{h}") for p, (h, row) in tables.items()}
    write_dataset(tmp_path, LAYOUTS[layout], files)
    sample = read_index(tmp_path, group="none").samples[5]
    assert (sample.label, sample.group) == ("dog", None)
    assert {"patient_id": "p5", "camera": "c1"}.items() <= sample.attributes.items()
    assert read_index(tmp_path, group="patient_id").samples[5].group == "p5"


def test_y_coordinate_is_not_the_label(tmp_path):
    header = "Image Index,Finding Labels,Spacing[x,y]"  # NIH ChestX-ray14
    files = {
        "Data_Entry.csv": make_text("{stem}.jpg,{label},0.14,0.14", header),
        "BBox_List.csv": "Image Index,Finding Label,Bbox [x,y,w,h]\ncat_0.jpg,cat,1,2,3,4",
    }
    write_dataset(tmp_path, LAYOUTS["names"], files)
    assert count_samples(read_index(tmp_path)) == CLASSES
    path = write_file(tmp_path / "a.csv", make_text("{stem}.jpg,{id},{id},{odd}", "path,x,y,tumor"))
    with pytest.raises(FinetuneError, match="could be the label: x, y, tumor"):
        read_index(path)
    write_file(path, make_text("{stem}.jpg,{label}", "x,y"))
    assert count_samples(read_index(path)) == CLASSES


def test_table_of_folds_is_not_read_as_its_last_fold(tmp_path):
    rows = [
        f"{name},{fold},{('train', 'test')[(index + fold) % 2]}"
        for fold in range(2)
        for index, name in enumerate(FILE_NAMES)
    ]
    write_dataset(tmp_path, LAYOUTS["classes"], {"a.csv": "\n".join(["path,fold,grp", *rows])})
    with pytest.raises(FinetuneError, match=r"a\.csv \(splits that overlap"):
        read_index(tmp_path)
    assert count_samples(read_index(tmp_path, layout="pooled")) == CLASSES


def test_label_words_in_a_caption_or_class_name_do_not_stop_the_run(tmp_path):
    files = make_sidecars("class_{label}/{stem}.txt", "an animal")
    files["class_cat/cat_0.txt"] = "a cat with a name tag in a classroom"
    index = read_index(write_dataset(tmp_path, "class_{label}/{stem}.jpg", files))
    assert count_samples(index) == {"class_cat": 4, "class_dog": 4}


def test_metadata_beside_patient_directories_is_named(tmp_path):
    files = {"metadata.csv": make_text("00{code},4,1{id}0,{odd}", "patient,node,x_coord,tumor")}
    write_dataset(tmp_path, "patches/patient_00{code}_node_4/patch_x_1{id}0.png", files)
    with pytest.raises(FinetuneError, match=r"metadata\.csv \(table"):
        read_index(tmp_path)
    assert len(count_samples(read_index(tmp_path, layout="classes"))) == 2


def test_error_for_ambiguous_directories_also_names_the_table(tmp_path):
    path = "patient{code}/study{odd}/{stem}.jpg"  # CheXpert
    files = {"train.csv": make_text(path + ",m,{label}", "Path,Sex,Finding")}
    with pytest.raises(FinetuneError, match=r"subfolders(?s:.*)train\.csv(?s:.*)label_column"):
        read_index(write_dataset(tmp_path, path, files))
    assert count_samples(read_index(tmp_path, label_column="Finding")) == CLASSES
