import shutil
from pathlib import Path

import pytest
import tensorflow as tf

from finetune import FinetuneError
from tests.helpers import CLASS_COLORS, load_dataset, load_task_and_dataset, read_saved_weights
from tests.readers.helpers import count_samples, encode_image, find_image_names, read_index


def write_shards(image_directory, directory, compression="", image_key="image"):
    directory.mkdir()
    for split in ("train", "test"):
        for shard in range(2):
            path = directory / f"{split}-0000{shard}-of-00002.tfrecord"
            with tf.io.TFRecordWriter(str(path), compression) as writer:
                for file in sorted((image_directory / split).glob("*/*"))[shard::2]:
                    example = tf.train.Example()
                    example.features.feature[image_key].bytes_list.value.append(file.read_bytes())
                    label = list(CLASS_COLORS).index(file.parent.name)
                    example.features.feature["label"].int64_list.value.append(label)
                    writer.write(example.SerializeToString())
    return directory


def prepare_tfds(image_directory, directory):
    import tensorflow_datasets as tfds

    class Colors(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        pkg_dir_path = tfds.core.Path(directory)

        def _info(self):
            label = tfds.features.ClassLabel(names=list(CLASS_COLORS))
            features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
            return tfds.core.DatasetInfo(
                builder=self, features=features, supervised_keys=("image", "label")
            )

        def _split_generators(self, _):
            return {split: self._generate_examples(split) for split in ("train", "test")}

        def _generate_examples(self, split):
            for file in (image_directory / split).glob("*/*"):
                yield file.name, {"image": file, "label": file.parent.name}

    directory.mkdir()
    Colors(data_dir=str(directory)).download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )


def test_directories_table_shards_and_tfds_give_same_model(
    image_directory, tmp_path, train_tiny_model, monkeypatch
):
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    rows = [f"{file},{file.parent.name},{file.parts[-3]}" for file in image_directory.glob("*/*/*")]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,split", *rows]))
    prepare_tfds(image_directory, tmp_path / "tfds")
    names = "data.classes=[blue,green,red]"
    runs = [
        train_tiny_model("recipe=probe"),
        train_tiny_model("recipe=probe", data=tmp_path / "labels.csv"),
        train_tiny_model(
            "recipe=probe", names, data=write_shards(image_directory, tmp_path / "plain [1]")
        ),
        train_tiny_model(
            "recipe=probe", names, data=write_shards(image_directory, tmp_path / "gz", "GZIP") / "*"
        ),
        train_tiny_model(
            "recipe=probe",
            "data=tfds",
            "data.name=colors",
            f"data.data_dir={tmp_path}/tfds",
            data=None,
        ),
    ]
    for run in runs:
        assert run.classes == list(CLASS_COLORS)
        assert run.metrics["test"]["accuracy"] == runs[0].metrics["test"]["accuracy"] > 0.9
        assert read_saved_weights(run.path) == pytest.approx(
            read_saved_weights(runs[0].path), abs=1e-4
        )


def test_unknown_feature_keys_are_listed_and_configurable(image_directory, tmp_path):
    shards = write_shards(image_directory, tmp_path / "shards", image_key="jpeg")
    with pytest.raises(FinetuneError, match="Its keys: jpeg, label"):
        load_dataset(shards)
    assert load_task_and_dataset(shards, "data.image_key=jpeg")[0].classes == ("0", "1", "2")


def test_truncated_shard_is_rejected(image_directory, tmp_path):
    shard = min(Path(write_shards(image_directory, tmp_path / "shards")).iterdir())
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(FinetuneError, match=shard.name):
        load_dataset(shard.parent)


def write_labels(path, kind, rows):
    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for number, values in enumerate(rows):
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(encode_image(f"{number}"))
            getattr(example.features.feature["label"], kind).value.extend(values)
            writer.write(example.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("kind", "rows", "expected", "free_text"),
    [
        ("float_list", [[0.1], [-2.5], [float("nan")]], ["0.1", "-2.5", None], True),
        ("int64_list", [[3], [-1]], ["3", None], False),
        ("int64_list", [[3, 5], []], ['["3", "5"]', "[]"], True),
        ("int64_list", [[1, 0, 1], [0, 1, 0]], ['["0", "2"]', '["1"]'], True),
        ("bytes_list", [[b"a", b"b"], [b"a"]], ['["a", "b"]', '["a"]'], True),
    ],
)
def test_shard_labels_are_decoded_verbatim(tmp_path, kind, rows, expected, free_text):
    index = read_index(write_labels(tmp_path / "a.tfrecord", kind, rows))
    assert ([sample.label for sample in index.samples], index.free_text) == (expected, free_text)


def test_eval_shards_are_validation_in_directory_glob_and_archive(tmp_path):
    directory = tmp_path / "my test [1]"
    for split in ("train", "eval"):
        write_labels(directory / f"pets_{split}-00000-of-00001", "int64_list", [[0], [1]])
    for source in (
        directory,
        directory / "pets*",
        shutil.make_archive(tmp_path / "a", "zip", directory),
    ):
        assert count_samples(read_index(source)) == {
            "train 0": 1,
            "train 1": 1,
            "val 0": 1,
            "val 1": 1,
        }
        assert len(find_image_names(source)) == 4


def test_record_length_past_the_end_of_the_shard_is_rejected(tmp_path):
    shard = write_labels(tmp_path / "a.tfrecord", "int64_list", [[0]])
    shard.write_bytes((3 << 30).to_bytes(8, "little") + shard.read_bytes()[8:])
    with pytest.raises(FinetuneError, match="truncated"):
        read_index(shard)


def test_record_that_is_not_an_example_is_rejected(tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        writer.write(b"\xff" * 20)
    with pytest.raises(FinetuneError, match="not a TFRecord file"):
        read_index(tmp_path / "a.tfrecord")
