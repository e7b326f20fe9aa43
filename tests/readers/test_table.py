import csv
import io
import json
import unicodedata
import zipfile

import openpyxl
import pytest

from finetune import FinetuneError
from finetune.tasks.inference import resolve_task
from tests.helpers import create_image, load_task_and_dataset, save_image
from tests.readers.helpers import (
    count_samples,
    find_image_names,
    read_index,
    write_file,
    write_images,
)

REFERENCE_CSV = (
    "path,label\nimg/a.png,café\nimg/b.png,None\nimg/c.png,NA\nimg/d.png,007\nimg/e.png,\n"
)
LABELS = {"a": "café", "b": "None", "c": "NA", "d": "007", "e": None}


@pytest.fixture
def table_path(tmp_path):
    for number, name in enumerate(LABELS):
        save_image(create_image(number), tmp_path / f"img/{name}.png")
    return tmp_path / "labels.csv"


def read_labels(path, **settings):
    return {sample.name[-5]: sample.label for sample in read_index(path, **settings).samples}


DIALECTS = {
    "clean": REFERENCE_CSV.encode(),
    "bom": REFERENCE_CSV.encode("utf-8-sig"),
    "windows": REFERENCE_CSV.encode("cp1252"),
    "utf-16 tabs": REFERENCE_CSV.replace(",", "\t").encode("utf-16"),
    "semicolons": REFERENCE_CSV.replace(",", ";").encode(),
    "sep line": f"sep=;\n{REFERENCE_CSV.replace(',', ';')}".encode(),
    "crlf": REFERENCE_CSV.replace("\n", "\r\n").encode(),
    "doubled line ends": REFERENCE_CSV.replace("\n", "\r\r\n").encode(),
    "backslashes": REFERENCE_CSV.replace("/", "\\").encode(),
    "another machine": REFERENCE_CSV.replace("img/", "C:\\Users\\me\\img\\").encode(),
    "blank rows": REFERENCE_CSV.replace("\n", "\n,\n\n").encode(),
    "padded": REFERENCE_CSV.replace(",", " , ").replace("path", " PATH").encode(),
    "other headers": REFERENCE_CSV.replace("path,label", "File Name,Class").encode(),
    "no header": REFERENCE_CSV.partition("\n")[2].encode(),
    "no header, ids": REFERENCE_CSV.partition("\n")[2]
    .replace("img/", "")
    .replace(".png", "")
    .encode(),
    "spaces": REFERENCE_CSV.replace(",", " ").encode(),
    "spaces, no header": REFERENCE_CSV.partition("\n")[2].replace(",", " ").encode(),
    "unknown headers": REFERENCE_CSV.replace("path,label", "Bild,Art").encode(),
    "above the table's directory": REFERENCE_CSV.replace("img/", "../input/set/img/").encode(),
    "title": f"Bean survey, spring\n\n{REFERENCE_CSV}".encode(),
    "ids": REFERENCE_CSV.replace("img/", "").replace(".png", "").replace("path", "id").encode(),
    "decomposed accents": unicodedata.normalize("NFD", REFERENCE_CSV).encode(),
}


@pytest.mark.parametrize("name", DIALECTS)
def test_table_dialects_give_same_labels(table_path, name):
    table_path.write_bytes(DIALECTS[name])
    assert read_labels(table_path) == LABELS


def test_workbook_labels_follow_number_format(table_path):
    book = openpyxl.Workbook()
    for line in ("My labels", *REFERENCE_CSV.splitlines()):
        book.active.append(line.split(","))
    book.active["B6"] = 7
    book.active["B6"].number_format = "000"
    book.save(path := table_path.with_suffix(".xlsx"))
    assert read_labels(path) == LABELS


def test_columns_and_image_directory_are_configurable(table_path):
    table_path.write_text("Bild,Ort,Art\na.png,Ulm,x\n")
    with pytest.raises(FinetuneError, match=r"Ort, Art.\n.*data\.label_column"):
        read_labels(table_path)
    settings = {
        "image_column": "bild",
        "label_column": "Art",
        "images": str(table_path.parent / "img"),
    }
    assert read_labels(table_path, **settings) == {"a": "x"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,label,class\nimg/a.png,x,y\n", "several label columns"),
        ("path,label\nimg/a.png,rust, severe\n", "row 2 has more cells"),
        ("path,label,split\nimg/a.png,x,holdout\n", '"holdout" is not a split'),
        ("path,label\nz.png,x\n", r"data\.images"),
        ("Nr,Art\n5,x\n", r"data\.image_column"),
        ("path\nimg/a.png\n", r"data\.label_column"),
        ("path,age,x\nimg/a.png,3,1\nimg/b.png,4,0\n", "could be the label: age, x"),
        ("path,x,y1\nimg/a.png,-1,1\nimg/b.png,0,0\n", "could be the label"),
        ('path,label\nimg/a.png,"x\nimg/b.png,y\n', "quote"),
        ("path,x,z\na,1,0\nb,0,1\nc,1,0\nd,0,?\n", r'row 5: "\?" in the column z'),
        ("a.png 0\nb.png 0 1\n", "could be the label: 2, 3"),
        ("path,patient_id\na,P1\nb,P2\n", r"data\.label_column"),
        ("", "empty"),
    ],
)
def test_invalid_table_error_states_cause(table_path, text, cause):
    table_path.write_text(text)
    with pytest.raises(FinetuneError, match=cause):
        read_labels(table_path)


def test_file_name_in_two_directories_is_ambiguous(table_path):
    save_image(create_image(9), table_path.parent / "other/a.png")
    table_path.write_text("path,label\na.png,x\n")
    with pytest.raises(FinetuneError, match="could be any of"):
        read_labels(table_path)


def test_split_column_is_applied_and_label_case_is_merged(table_path):
    rows = ["a.png,Cat,train", "b.png,cat,", "c.png,cat,Valid", "d.png,dog,"]
    table_path.write_text("path,label,split\n" + "".join(f"img/{row}\n" for row in rows))
    task, dataset = load_task_and_dataset(table_path)
    assert [sample.name[-5] for sample in dataset.val] == ["c"]
    assert task.classes == ("cat", "dog") and 'read "Cat" as "cat".' in dataset.notes


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("utf-8", ["≤5µm", "✓"]),
        ("utf-8", ["é", "ß"]),
        ("cp1252", ["5°C", "€"]),
        ("ascii", ["1", "1,000"]),
    ],
)
def test_short_table_labels_are_decoded_verbatim(table_path, encoding, names):
    table_path.write_bytes(
        'path,label\nimg/a.png,"{}"\nimg/b.png,"{}"\n'.format(*names).encode(encoding)
    )
    index = read_index(table_path)
    assert [(p.label, p.row) for p in index.samples] == [(names[0], 2), (names[1], 3)]
    assert index.free_text


def test_formula_escape_is_stripped(table_path):
    write_images(table_path.parent, "-f.png")
    table_path.write_text("path,label\n'-f.png,'=x\nimg/a.png,'+ve\nimg/b.png,'80s\n")
    assert read_labels(table_path) == {"f": "=x", "a": "+ve", "b": "'80s"}


def test_workbook_with_stale_dimensions_keeps_all_rows(table_path):
    book = openpyxl.Workbook()
    for line in REFERENCE_CSV.splitlines():
        book.active.append(line.split(","))
    book.save("whole.zip")
    path = table_path.with_suffix(".xlsx")
    with zipfile.ZipFile("whole.zip") as source, zipfile.ZipFile(path, "w") as target:
        assert b'"A1:B6"' in source.read("xl/worksheets/sheet1.xml")
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'"A1:B6"', b'"A1:B3"'))
    assert read_labels(path) == LABELS


@pytest.mark.parametrize(
    ("files", "missing"),
    [
        (["cat/1.png", "dog/2.png"], "C:/p/cat/2.png"),
        (["cat/1.png", "dog/2.png"], "C:/p/fox/2.png"),
        (["cat/1.png", "dog/2.png"], "cat/2.png"),
        (["1.png", "2.png"], "C:/p/fox/1.png"),
    ],
)
def test_missing_file_does_not_resolve_to_same_name_elsewhere(tmp_path, files, missing):
    rows = f"path,label\nC:/p/cat/1.png,cat\nC:/p/dog/2.png,dog\n{missing},lost\n"
    index = read_index(write_file(write_images(tmp_path, *files) / "labels.csv", rows))
    assert "dog" in count_samples(index) and "lost" not in count_samples(index)
    assert any("(row 4)" in name for name in index.skipped)


def test_absolute_path_with_renamed_directory_resolves(table_path):
    table_path.write_text(REFERENCE_CSV.replace("img/", "/home/me/old name/"))
    assert read_labels(table_path) == LABELS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file, x, tag, z\na, 1, 0, 0\nb, 0, 1, 0\n", ["x", "tag"]),
        ("file,x,z,w,age\na,1.0,0.0,0,30\nb,0.0,1.0,0,41\n", ["x", "z"]),
        ("file,x,z\na,1,1\nb,0,0\nc,,\n", ['["x", "z"]', "[]", None]),
        ("file,x,z\na,1,-1\nb,1,1\n", ['["x"]', '["x", "z"]']),
        ("file,Unlabeled,x,z\na,1,0,0\nb,0,1,0\nc,0,0,1\n", [None, "x", "z"]),
        ("file,label,blurred,checked\na,x,1,0\nb,z,0,1\n", ["x", "z"]),
        ("file,camera,photo,tag\na,1,1,0\nb,0,1,1\n", ['["camera", "photo"]', '["photo", "tag"]']),
        ("file,target,blurred,old\na,1,1,0\nb,0,1,1\n", ["1", "0"]),
        ("file,x,z\na,1.00e+00,0.00e+00\nb,0.00e+00,1.00e+00\n", ["x", "z"]),
        (
            "file,class\na,x\na,z\nb,x\nb,w\nc,z\nc,x\nd,x\nd,x\n",
            ['["x", "z"]', '["x", "w"]', '["z", "x"]', '["x"]'],
        ),
        ("file,class\na,x\na,z\nb,x\n", ["x", "z", "x"]),
        ("Image,Id\na,w1\nb,w2\n", ["w1", "w2"]),
        ("file,cracked\na,1\nb,0\n", ["1", "0"]),
        (",file,width,defect,split\n0,a,48,0.5,train\n1,b,48,1.0,test\n", ["0.5", "1.0"]),
        ("file,age,depth\na,30,1.5\nb,41,2.5\n", ["30", "41"]),
        ("file,site\na,Ulm\nb,Bonn\n", ["Ulm", "Bonn"]),
        ("a.png\tn01\t0\t5\t9\t9\nb.png\tn02\t1\t2\t8\t7\n", ["n01", "n02"]),
        ("a.png great dane\nb.png pug\n", ["great dane", "pug"]),
    ],
)
def test_label_column_is_detected_in_each_schema(table_path, text, expected):
    assert [sample.label for sample in read_index(write_file(table_path, text)).samples] == expected


def test_label_column_accepts_several_binary_columns(table_path):
    table_path.write_text("file,x,z,w,depth\na,1,1,0,3\nb,0,1,1,4\n")
    assert read_labels(table_path, label_column="x,z") == {"a": '["x", "z"]', "b": '["z"]'}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "path,patient_id,label,split,site\na,7,x,train,\nb,8,z,test,Ulm\n"),
        (
            "a.json",
            '{"a": {"label": "x", "patient_id": 7}, "b": {"label": "z", "patient_id": 8, '
            '"site": "Ulm"}}',
        ),
    ],
)
def test_attributes_hold_the_other_cells_of_the_row(table_path, name, text):
    assert [
        sample.attributes
        for sample in read_index(write_file(table_path.with_name(name), text)).samples
    ] == [
        {"patient_id": "7", "site": ""},
        {"patient_id": "8", "site": "Ulm"},
    ]


def test_whitespace_separated_list_allows_spaces_in_paths(tmp_path):
    rows = "# path class\nmy photos/a 1.png 0\nmy photos/a 2.png  12\n"
    index = read_index(write_file(write_images(tmp_path, "my photos/a {}.png") / "train.txt", rows))
    assert count_samples(index) == {"0": 1, "12": 1}


def test_ids_match_zero_padded_names_unless_ambiguous(tmp_path):
    table_path = write_file(
        write_images(tmp_path, "img/0001{}.png") / "labels.csv", "id,label\n10,x\n11.0,z\n"
    )
    assert read_labels(table_path) == {"0": "x", "1": "z"}
    write_images(tmp_path, "img/010.png")
    with pytest.raises(FinetuneError, match="could be any of"):
        read_index(table_path)


def test_id_resolves_to_training_image_not_mask_or_test_image(tmp_path):
    write_images(write_images(tmp_path, "train/{}.jpg", "test/{}.jpg"), "train_masks/", mask=True)
    index = read_index(write_file(tmp_path / "labels.csv", "id,label\n1,x\n"))
    assert index.samples[0].name == str(tmp_path / "train/1.jpg")


def create_task(image, *annotations):
    results = [[{"from_name": "kind", "value": {"choices": choices}}] for choices in annotations]
    return {"id": 1, "data": {"image": image}, "annotations": [{"result": r} for r in results]}


LOCAL, UPLOAD = "/data/local-files/?d=my%20set/img/a.png", "/data/upload/3/0a1b2c3d-b.png"
EXPORTS = {
    "studio.csv": f"annotator,id,image,kind,lead_time\n1,1,{LOCAL},x,2\n1,2,{UPLOAD},z,3\n1,3,c,,1",
    "studio.json": json.dumps(
        [create_task(LOCAL, ["x"], ["x"]), create_task(UPLOAD, ["z"]), create_task("c.png")]
    ),
    "map.json": '{"a.png": "x", "s3://bucket/img/b.png": "z", "c.png": null}',
    "rows.jsonl": '\ufeff{"File":"a","y":"x"}\r\n\r\n{"File":"b","y":"z"}\r\n{"File":"c","y":NaN}',
}


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_and_json_give_the_labels_of_a_plain_table(table_path, name):
    assert read_labels(write_file(table_path.with_name(name), EXPORTS[name])) == {
        "a": "x",
        "b": "z",
        "c": None,
    }


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("studio.json", json.dumps([create_task("a", ["x", "é"]), create_task("b", ["x"])])),
        ("studio.csv", 'image,choice\na,"{""choices"":[""x"",""é""]}"\nb,x\n'),
        ("rows.json", '[{"path": "a", "tags": ["x", "é"]}, {"path": "b", "tags": "x"}]'),
    ],
)
def test_one_list_of_tags_makes_every_label_a_list(table_path, name, text):
    assert read_labels(write_file(table_path.with_name(name), text)) == {
        "a": '["x", "é"]',
        "b": '["x"]',
    }


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", '{"path": "a"}\n{"path": ', "line 2"),
        ("a.json", "[1, 2]", "not a list of images"),
        ("a.xlsx", "text", "cannot be read"),
        ("a.parquet", "text", "cannot be read as Parquet"),
        ("sample_submission.csv", "id,label\na,0\n", "holds no labels"),
    ],
)
def test_non_table_file_is_rejected(table_path, name, text, cause):
    with pytest.raises(FinetuneError, match=cause):
        read_index(write_file(table_path.with_name(name), text))


def test_prediction_table_needs_no_labels_and_keeps_missing_rows(table_path):
    table_path.write_text("img/b.png\nimg/gone.png\n")
    assert find_image_names(table_path) == [
        str(table_path.parent / "img" / name) for name in ("b.png", "gone.png")
    ]


@pytest.mark.parametrize(
    ("text", "label_column"),
    [
        ("file,x,z\na,1,\nb,-1,1\n", None),
        ("file,x,z\na,1,0\nb,-1,1\n", None),
        ("file,x,z,w,v\na,1,0,0,-1\nb,0,1,0,0\nc,0,0,1,0\n", None),
        ("file,age,x,z\na,30,1.0,0.0\nb,41,-1.0,\nc,52,0.0,-1.0\n", "x,z"),
    ],
)
def test_minus_one_beside_zeros_or_blanks_is_not_read_as_negative(table_path, text, label_column):
    with pytest.raises(FinetuneError, match=r'-1 could mean "no" or "uncertain"'):
        read_index(write_file(table_path, text), label_column=label_column)


def test_age_is_not_selected_as_label_beside_uncertain_flags(table_path):
    with pytest.raises(FinetuneError, match="could be the label: age, x"):
        read_index(write_file(table_path, "file,age,x\na,30,1\nb,41,-1\nc,52,0\n"))


def test_one_column_of_1_0_minus_1_and_blanks_needs_an_explicit_task(table_path):
    index = read_index(write_file(table_path, "file,edema\na,1.0\nb,0.0\nc,-1.0\nd,\n"))
    with pytest.raises(FinetuneError, match="task=multiclass"):
        resolve_task(index, None)
    assert set(resolve_task(index, "multiclass")[0].classes) == {"-1", "0", "1"}
    index = read_index(write_file(table_path, "file,mood\na,1\nb,0\nc,-1\n"))
    assert len(resolve_task(index, None)[0].classes) == 3


def write_export(table_path, export_format, name, values):
    """Export tasks a, b, c... with an imported label. A value of None is an unannotated task."""
    tasks, records = [], []
    for index, (image, value) in enumerate(zip("abcde", values, strict=False), 1):
        data = {"image": f"img/{image}.png", "label": "imported"}
        annotations = [{"result": [{"from_name": name, "value": value}]}] if value else []
        tasks.append({"id": index, "data": data, "annotations": annotations})
        choices = (value or {}).get("choices")
        cell = [value] if not choices else choices[0] if len(choices) == 1 else value
        footer = {"annotator": value and 1, "annotation_id": value and index, "lead_time": 2.5}
        records.append(data | {"id": index} | ({name: cell} if value else {}) | footer)
    if export_format != "csv":
        text = json.dumps(tasks if export_format == "json" else records)
        return write_file(table_path.with_suffix(".json"), text)
    writer = csv.DictWriter(output := io.StringIO(), sorted(records[0]))
    writer.writeheader()
    for record in records:
        writer.writerow(
            {key: json.dumps(x) if isinstance(x, list | dict) else x for key, x in record.items()}
        )
    return write_file(table_path, output.getvalue())


EXPORT_FORMATS = pytest.mark.parametrize("export_format", ["json", "json-min", "csv"])
X, Z = {"choices": ["x"]}, {"choices": ["z"]}


@EXPORT_FORMATS
@pytest.mark.parametrize("name", ["choice", "kind", "label"])
def test_annotations_take_precedence_over_an_imported_label(table_path, export_format, name):
    path = write_export(table_path, export_format, name, [X, Z, None])
    assert read_labels(path) == {"a": "x", "b": "z", "c": None}


def test_ambiguous_csv_export_error_lists_both_columns(table_path):
    assert read_labels(write_export(table_path, "json-min", "kind", [X, Z])) == {"a": "x", "b": "z"}
    assert read_labels(write_export(table_path, "csv", "choice", [X, Z])) == {"a": "x", "b": "z"}
    with pytest.raises(FinetuneError, match="could be the label: kind, label"):
        read_index(write_export(table_path, "csv", "kind", [X, Z]))
    assert read_labels(table_path, label_column="label") == {"a": "imported", "b": "imported"}


@EXPORT_FORMATS
def test_taxonomy_path_is_named_by_its_leaf_unless_that_is_ambiguous(table_path, export_format):
    paths = [["pet", "cat"], ["pet", "other"], ["wild", "other"]]
    path = write_export(
        table_path, export_format, "kind", [{"taxonomy": [nodes]} for nodes in paths]
    )
    assert read_labels(path) == {"a": "cat", "b": "pet/other", "c": "wild/other"}


@EXPORT_FORMATS
def test_unannotated_task_is_not_a_sample_without_tags(table_path, export_format):
    path = write_export(table_path, export_format, "kind", [{"choices": ["x", "z"]}, X, None])
    _, index, _ = resolve_task(read_index(path), None)
    assert [sample.label for sample in index.samples] == ["x;z", "x", None]


@EXPORT_FORMATS
def test_region_annotations_are_not_replaced_by_an_imported_label(table_path, export_format):
    box = {"x": 1, "y": 2, "width": 3, "height": 4, "rectanglelabels": ["x"]}
    with pytest.raises(FinetuneError, match='"box" holds regions'):
        read_index(write_export(table_path, export_format, "box", [box, box, None]))


@pytest.mark.parametrize(
    "prefix", ["/data/", "http://example.com/data/", "/storage-data/uploaded/?filepath=", ""]
)
def test_upload_names_resolve_without_their_punctuation(tmp_path, prefix):
    names = {"my cat (1).png": "my_cat_1.png", "a_b & c's.png": "a_b__cs.png", "é+.png": "e.png"}
    rows = [f"{prefix}upload/3/0a1b2c3d-{upload},x" for upload in names.values()]
    table_path = write_file(
        write_images(tmp_path, *names) / "labels.csv", "\n".join(["image,label", *rows])
    )
    assert [sample.name for sample in read_index(table_path).samples] == [
        str(tmp_path / n) for n in names
    ]
    write_images(tmp_path, "my_cat_1.png")
    with pytest.raises(FinetuneError, match="could be any of"):
        read_index(table_path)


@pytest.mark.parametrize("depth", [200, 200_000])
def test_deeply_nested_json_is_rejected(table_path, depth):
    text = f'[{{"path": "a", "label": {"[" * depth}{"]" * depth}}}]'
    with pytest.raises(FinetuneError, match="nested over 100 levels"):
        read_index(write_file(table_path.with_suffix(".json"), text))


def test_table_that_is_mostly_padding_is_rejected(table_path):
    with pytest.raises(FinetuneError, match="nearly all of them empty"):
        read_index(write_file(table_path, "path,label" + "," * 5000 + "\n" + "a,x\n" * 1000))
    with pytest.raises(FinetuneError, match="nearly all of them empty"):
        read_index(
            write_file(table_path.with_suffix(".json"), json.dumps([{n: 0} for n in range(2000)]))
        )
    book = openpyxl.Workbook()
    for row in range(1, 200):
        book.active.cell(row, 16_384, "x")
    book.save(path := table_path.with_suffix(".xlsx"))
    with pytest.raises(FinetuneError, match="nearly all of them empty"):
        read_index(path)
