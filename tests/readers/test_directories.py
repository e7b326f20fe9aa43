import shutil

import pytest

from finetune import FinetuneError
from finetune.data.index import get_targets
from tests.helpers import (
    create_class_directories,
    create_image,
    load_dataset,
    load_task_and_dataset,
    run_cli,
    run_cli_subprocess,
    save_image,
)


def test_system_files_and_empty_directories_never_become_classes(tmp_path):
    create_class_directories(tmp_path, 5)
    for name in ("__MACOSX/red/._a.png", ".ipynb_checkpoints/a.png", "red/._b.png"):
        save_image(create_image(1), tmp_path / name)
    for name in ("empty/.DS_Store", "notes/readme.txt", "red/Thumbs.db"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    task, dataset = load_task_and_dataset(tmp_path)
    assert list(task.classes) == ["blue", "green", "red"]
    assert (len(dataset.train), len(dataset.val), dataset.index.skipped) == (12, 3, {})


def test_split_directories_in_any_case_with_subdirectories_and_links(tmp_path):
    create_class_directories(tmp_path / "set/Train", 4)
    create_class_directories(tmp_path / "set/VALID", 2, seed=1)
    save_image(create_image(5), tmp_path / "elsewhere/a.JPG", format="png")
    save_image(create_image(6), tmp_path / "elsewhere/download", format="jpeg")
    (tmp_path / "set/Train/red/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/Train/red/loop").symlink_to(tmp_path / "set")
    dataset = load_dataset(tmp_path / "set")
    assert (len(dataset.train), len(dataset.val), len(dataset.test)) == (14, 6, 0)


def test_numeric_class_names_are_sorted_naturally(tmp_path):
    create_class_directories(
        tmp_path, 3, colors=dict.fromkeys(["10", "2", "007", "1"], (99, 99, 99))
    )
    assert list(load_task_and_dataset(tmp_path)[0].classes) == ["1", "2", "007", "10"]


def test_class_missing_from_validation_keeps_class_indices(tmp_path):
    create_class_directories(tmp_path / "train", 3)
    create_class_directories(tmp_path / "val", 2, seed=1, colors={"red": (170, 60, 70)})
    task, dataset = load_task_and_dataset(tmp_path)
    assert task.encode_targets(get_targets(dataset.val)).tolist() == [2, 2]


def test_class_missing_from_training_is_rejected(tmp_path):
    create_class_directories(tmp_path / "train", 3)
    save_image(create_image(1), tmp_path / "val/wasp/a.png")
    with pytest.raises(FinetuneError, match='"wasp"'):
        load_dataset(tmp_path)


@pytest.mark.parametrize("directory", ["test", "test/unknown"])
def test_unlabeled_test_split_is_predicted_but_not_evaluated(tmp_path, train_tiny_model, directory):
    create_class_directories(tmp_path / "train", 6)
    save_image(create_image(1, (200, 40, 40)), tmp_path / directory / "a.png")
    run = train_tiny_model("recipe=probe", data=tmp_path)
    assert "test" not in run.metrics
    assert (run.path / "unlabelled.csv").read_text().splitlines()[1].split(",")[1] == "red"


def test_corrupt_files_are_skipped_up_to_a_limit(tmp_path):
    create_class_directories(tmp_path, 8)
    content = save_image(create_image(0, size=(200, 200)), tmp_path / "red/cut.jpg").read_bytes()
    (tmp_path / "red/cut.jpg").write_bytes(content[: len(content) // 2])
    (tmp_path / "red/gone.jpg").symlink_to("nowhere")
    dataset = load_dataset(tmp_path)
    assert sorted(dataset.index.skipped) == [
        str(tmp_path / "red" / n) for n in ("cut.jpg", "gone.jpg")
    ]
    assert len(dataset.train + dataset.val) == 24
    (tmp_path / "red/page.jpg").write_text("<html>")
    with pytest.raises(FinetuneError, match="over 10%"):
        load_dataset(tmp_path)


def test_class_without_readable_images_is_rejected(tmp_path):
    create_class_directories(tmp_path, 8)
    (tmp_path / "wasp").mkdir()
    (tmp_path / "wasp/a.jpg").touch()
    with pytest.raises(FinetuneError, match="no image of wasp"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("directory", "cause"),
    [
        ("absent", "does not exist"),
        ("empty", "no images"),
        ("one", "only one class"),
        ("one/a", "no class directories"),
    ],
)
def test_unusable_directories_give_a_short_error(tmp_path, directory, cause):
    (tmp_path / "empty").mkdir()
    save_image(create_image(0), tmp_path / "one/a/a.png")
    result = run_cli_subprocess(f"data.path={tmp_path / directory}")
    assert result.returncode == 1
    assert result.stderr.startswith("error:") and cause in result.stderr
    assert len(result.stderr.splitlines()) <= 2


def test_inspect_lists_counts_corrupt_files_and_conflicts(tmp_path, capsys):
    root = create_class_directories(tmp_path / "set", 8)
    shutil.copy(root / "red/red0_0.png", root / "blue/copy.png")
    (root / "red/empty.png").touch()
    for _ in range(2):
        run_cli("inspect", f"data.path={root}", "recipe=tail", f"output={tmp_path}/batch.png")
    output = capsys.readouterr().out
    assert (
        "green  6      2" in output and "conflicting labels" in output and "file is empty" in output
    )
    assert output.startswith("conflicting labels")
    with pytest.raises(FinetuneError, match="not an earlier output"):
        run_cli("inspect", f"data.path={root}", f"output={root}/red/red0_1.png")


def test_inspect_truncates_output_for_1000_classes(tmp_path, capsys):
    for n in range(1003):
        save_image(create_image(n, size=(16, 16)), tmp_path / f"class{n % 1000}" / f"{n}.png")
    run_cli("inspect", f"data.path={tmp_path}", "model.size=32")
    output = capsys.readouterr().out
    assert len(output.splitlines()) < 30 and "989 more" in output
