import numpy as np

from finetune.training.active_learning import select_diverse_rows
from tests.helpers import create_class_directories, create_image, save_image


def test_a_near_duplicate_of_a_selected_image_comes_last():
    x = np.array([[1, 0, 0], [1, 0.01, 0], [0, 1, 0], [0, 0, 1]], np.float32)
    assert select_diverse_rows(x, np.array([1, 0.9, 0.5, 0.2]), 10) == [0, 2, 3, 1]


def test_images_of_an_unlabeled_test_split_are_not_offered(train_tiny_model, tmp_path):
    create_class_directories(tmp_path / "train", 5)
    for n in range(4):
        save_image(create_image([9, n]), tmp_path / f"test/{n}.png")
    run = train_tiny_model(data=tmp_path)
    assert run.directory.unlabelled.exists()
    assert '"label": null' not in run.directory.report.read_text()
