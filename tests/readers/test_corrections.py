import shutil

import pytest

from finetune import FinetuneError
from tests.readers.helpers import count_samples, read_index, write_file, write_images


@pytest.fixture
def dataset_root(tmp_path):
    return write_images(tmp_path / "set", "007/", "café/")


@pytest.mark.parametrize(
    "text",
    [
        "path,label\n{dataset_root}/café/0.png,007\n{dataset_root}/café/1.png,\n",
        "path,label\ncafé/0.png,007\n./café/1.png,\ncafé/0.png,007\n",
        "path,label\n../set/café/0.png,007\n../set/café/1.png\n",
        "Path;Label;Note\r\ncafé\\0.png;7;blurred\r\n;;\r\ncafé\\1.png; ;\r\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_corrections_relabel_and_drop_in_any_csv_dialect(dataset_root, text, encoding):
    file = write_file(
        dataset_root.parent / "run/corrections.csv",
        text.format(dataset_root=dataset_root).encode(encoding),
    )
    index = read_index(dataset_root, corrections=str(file))
    assert count_samples(index) == {"007": 5, "café": 2}
    assert index.layout.endswith("corrections.csv relabels 1 images and drops 1")


def test_corrections_apply_to_archive_and_from_inside_dataset(dataset_root):
    archive = shutil.make_archive(dataset_root, "zip", dataset_root)
    for source, file in (
        (archive, dataset_root.parent / "fixes.csv"),
        (dataset_root, dataset_root / "fixes.csv"),
    ):
        write_file(file, f"path,label\n{source}/007/0.png,'+new\n007/1.png,CAFÉ\n")
        assert count_samples(read_index(source, corrections=str(file))) == {
            "007": 2,
            "café": 5,
            "+new": 1,
        }


def test_corrected_tags_are_serialized_as_json_lists(dataset_root):
    table = write_file(dataset_root / "tags.json", '{"007/0.png": ["a"], "007/1.png": ["b"]}')
    file = write_file(dataset_root / "fixes.csv", "path,label\n007/0.png,a; b\n")
    assert count_samples(read_index(table, corrections=str(file))) == {'["a", "b"]': 1, '["b"]': 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,label\n007/0.png,café\n007/9.png,café\n", r'"007/9\.png" \(row 3\)'),
        ("path,label\n007/0.png,café\n007/0.png,\n", "different labels in rows 2 and 3"),
        ("path\n007/0.png\n", "path,label"),
    ],
)
def test_invalid_correction_is_rejected(dataset_root, text, cause):
    with pytest.raises(FinetuneError, match=cause):
        read_index(
            dataset_root, corrections=str(write_file(dataset_root.parent / "fixes.csv", text))
        )
