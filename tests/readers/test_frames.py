"""Parquet files, DataFrames and arrays."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from finetune import FinetuneError
from finetune.cache.shards import Cache
from finetune.config.schema import CacheConfig, DataConfig
from finetune.data.index import open_source
from finetune.data.readers.sources import read_source
from tests.readers.helpers import (
    count_samples,
    create_pixels,
    encode_image,
    find_image_names,
    read_index,
    write_images,
)


def test_parquet_provides_images_splits_and_class_names(tmp_path):
    metadata = {"info": {"features": {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}}}
    for split, labels in (("train", [0, 1, 1]), ("test", [-1])):
        cells = [{"bytes": encode_image(f"{split}{n}"), "path": None} for n in range(len(labels))]
        table = pa.table(
            {"image": cells, "label": labels}, metadata={"huggingface": json.dumps(metadata)}
        )
        pq.write_table(table, tmp_path / f"{split}-00000-of-00001.parquet")
    for source in (tmp_path, tmp_path / "*.parquet"):
        index = read_index(source)
        assert count_samples(index) == {"train dog": 1, "train cat": 2, "test": 1}
        assert index.classes == ["dog", "cat"] and not index.free_text
        assert sorted(find_image_names(source)) == sorted(sample.name for sample in index.samples)


def test_dataframe_and_parquet_give_same_index(tmp_path):
    paths = sorted(write_images(tmp_path, "img/", count=3).glob("img/*"))
    frame = pd.DataFrame({"file": [*map(str, paths)], "weight": np.float32([0.5, np.nan, -2])})
    frame.to_parquet(tmp_path / "labels.parquet")
    for index in (
        read_index(data=frame),
        read_index(data=frame.set_index("file")),
        read_index(tmp_path / "labels.parquet"),
    ):
        assert [sample.label for sample in index.samples] == ["0.5", None, "-2.0"]
        assert index.free_text
        assert (
            [sample.name for sample in index.samples]
            == find_image_names(frame)
            == [*map(str, paths)]
        )


def test_dataframe_can_embed_images():
    cells = [Image.fromarray(create_pixels("a")), create_pixels("b"), encode_image("c")]
    frame = pd.DataFrame(
        {"x": pd.Series(cells, dtype=object), "tags": [["b", "a"], [], {"d", "c"}]}
    )
    with Cache(CacheConfig()) as cache:
        index = read_source(DataConfig(), cache, frame)
        assert open_source(index.samples[2].source).read() == encode_image("c")
    assert [sample.label for sample in index.samples] == ['["b", "a"]', "[]", '["c", "d"]']
    assert [sample.name for sample in index.samples] == ["#0", "#1", "#2"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.array([3, 7]), ["3", "7"]),
        ([0.1, float("nan")], ["0.1", None]),
        (np.float32([[0.1], [2]]), ["0.1", "2.0"]),
        (pd.Series([" cat", pd.NA], index=[5, 3]), ["cat", None]),
        (np.eye(2)[::-1], ["1", "0"]),
        ([[1, 0, 1], [0, 0, 0]], ['["0", "2"]', "[]"]),
        (pd.DataFrame({"a": [True, True], "b": [True, False]}), ['["a", "b"]', '["a"]']),
        ([["a"], ["b", "c"]], ['["a"]', '["b", "c"]']),
    ],
)
def test_labels_from_python_become_text(labels, expected):
    pair = (np.stack([create_pixels("a"), create_pixels("b")]), labels)
    assert [sample.label for sample in read_index(data=pair).samples] == expected
    assert find_image_names(pair) == ["#0", "#1"]


def test_tuple_of_two_images_is_not_an_image_label_pair():
    for pair in (
        (create_pixels("a"), create_pixels("b")),
        (create_pixels("a")[..., 0], create_pixels("b")[..., 0]),
    ):
        assert find_image_names(pair) == ["#0", "#1"]


@pytest.mark.parametrize("labels", [[1], np.array([[0.2, 0.8], [0.5, 0.5]])])
def test_labels_of_wrong_shape_are_rejected(labels):
    with pytest.raises(FinetuneError, match="one label for each of 2 images"):
        read_index(data=([create_pixels("a"), create_pixels("b")], labels))
