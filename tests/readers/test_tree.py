"""Directory traversal with symbolic links and deep nesting."""

from itertools import permutations

import pytest

from finetune import FinetuneError
from finetune.data.readers.files.tree import expand_glob, walk_files
from tests.readers.helpers import write_file


def create_files(root, *paths):
    for path in paths:
        write_file(root / path, "")


@pytest.mark.parametrize("through_link", [False, True])
def test_mutually_linked_directories_are_each_listed_once(tmp_path, through_link):
    root = tmp_path / "set"
    expected = sorted(f"s{index}/a.png" for index in range(12))
    create_files(root, *expected)
    for source, target in permutations(range(12), 2):
        (root / f"s{source}/to{target}").symlink_to(f"../s{target}")
    if through_link:
        (root := tmp_path / "view").mkdir()
        (root / "train").symlink_to("../set")
        expected = [f"train/{path}" for path in expected]
    assert sorted(walk_files(str(root))) == expected
    assert expand_glob(root / "**/*.png") == (str(root), expected)


def test_link_cycle_outside_root_omits_no_file(tmp_path):
    create_files(tmp_path, "set/b.png", *(f"s{index}/{index}.png" for index in range(9)))
    for source, target in permutations(range(9), 2):
        (tmp_path / f"s{source}/to{target}").symlink_to(f"../s{target}")
    (tmp_path / "set/cat").symlink_to("../s0")
    names = sorted(path.rpartition("/")[2] for path in walk_files(str(tmp_path / "set")))
    assert names == [*(f"{index}.png" for index in range(9)), "b.png"]


def test_directory_is_listed_under_every_link_to_it(tmp_path):
    create_files(tmp_path, "store/a.png")
    (tmp_path / "store/root").symlink_to("..")
    (tmp_path / "store/self").symlink_to("self")
    for index in range(40):
        (tmp_path / f"fold{index}").symlink_to("store")
    expected = {"store/a.png", *(f"fold{index}/a.png" for index in range(40))}
    assert {path for path in walk_files(str(tmp_path)) if path.endswith(".png")} == expected


def test_exponentially_many_paths_to_a_directory_are_rejected(tmp_path):
    for index in range(30):
        (tmp_path / f"d{index}").mkdir()
        for name in "ab":
            (tmp_path / f"d{index}/{name}").symlink_to(f"../d{index + 1}")
    with pytest.raises(FinetuneError, match="redundant links"):
        list(walk_files(str(tmp_path)))


def test_deep_directories_are_ignored_if_empty_and_rejected_otherwise(tmp_path):
    (deepest := tmp_path / ("d/" * 150)).mkdir(parents=True)
    assert not list(walk_files(str(tmp_path)))
    create_files(deepest, "a.png")
    with pytest.raises(FinetuneError, match="over 100 directories"):
        list(walk_files(str(tmp_path)))
