import gzip
import io
import shutil
import stat
import tarfile
import zipfile
from pathlib import Path

import pytest

from finetune import FinetuneError
from finetune.cache.shards import Cache
from finetune.config.schema import CacheConfig, DataConfig
from finetune.data.index import open_source
from finetune.data.readers.sources import read_source
from tests.helpers import create_class_directories, load_dataset
from tests.readers.helpers import (
    count_samples,
    encode_image,
    find_image_names,
    read_index,
    write_file,
    write_images,
)


def create_archive(directory, kind="zip"):
    return Path(shutil.make_archive(str(directory), kind, directory))


def list_extracted_files():
    with Cache(CacheConfig()) as cache:
        return {path: status.st_ino for path, status in cache.list_shards(["archives"]).items()}


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_archive_gives_same_index_as_directory(tmp_path, kind):
    archive = create_archive(
        write_images(tmp_path / "set", "pets/cat/", "pets/dög/", "__MACOSX/pets/cat/"), kind
    )
    index = read_index(archive)
    assert count_samples(index) == {"cat": 4, "dög": 4}
    assert [sample.name for sample in index.samples] == find_image_names(archive)
    assert index.samples[0].name == str(archive / "pets/cat/0.png")
    assert open_source(index.samples[0].source).read() == encode_image("pets/cat/0.png")
    assert {*tmp_path.iterdir()} == {archive, tmp_path / "set"}


def test_split_is_independent_of_layout(tmp_path):
    directory = create_class_directories(tmp_path / "directories", 6)
    for file in directory.glob("*/*"):
        write_file(tmp_path / "names" / file.name.replace("0_", "."), file.read_bytes())
        write_file(tmp_path / "table/images" / file.name, file.read_bytes())
    rows = (f"{file.stem} {file.parent.name}" for file in directory.glob("*/*"))
    write_file(tmp_path / "table/train.txt", "\n".join(rows))
    sources = (
        directory,
        create_archive(directory),
        tmp_path / "names",
        create_archive(tmp_path / "table", "gztar"),
    )
    splits = [
        [
            [(sample.digest, sample.label) for sample in samples]
            for samples in (dataset.train, dataset.val)
        ]
        for dataset in map(load_dataset, sources)
    ]
    assert splits[0][1] and all(split == splits[0] for split in splits)


def test_nested_archives_are_extracted(tmp_path):
    for split in ("train", "test"):
        create_archive(write_images(tmp_path / split, f"{split}/")).replace(
            write_file(tmp_path / f"set/{split}.zip", "")
        )
    table = write_file(tmp_path / "set/labels.csv", "id,label\n0,cat\n1,dog\n")
    for source in (table.parent, create_archive(table.parent)):
        assert count_samples(read_index(source)) == {"train cat": 1, "train dog": 1, "test": 4}
        assert len(find_image_names(source)) == 8
    assert count_samples(read_index(table, images=str(tmp_path / "set/train.zip"))) == {
        "cat": 1,
        "dog": 1,
    }


def test_archive_is_extracted_again_only_if_it_or_its_cache_file_changed(tmp_path):
    archive = create_archive(write_images(tmp_path / "set", "cat/", "dog/"))
    read_index(archive)
    [(cache_file, _)] = (first := list_extracted_files()).items()
    open_file = cache_file.open("rb")  # so that a new file cannot get the same inode
    read_index(archive)
    assert list_extracted_files() == first
    open_file.close()
    cache_file.write_bytes(b"damaged")
    assert open_source(read_index(archive).samples[0].source).read() == encode_image("cat/0.png")
    assert "fox" in count_samples(
        read_index(create_archive(write_images(tmp_path / "set", "fox/")))
    )


def test_extracted_archive_is_locked_counted_and_evicted_like_shards(tmp_path):
    config = DataConfig(path=str(create_archive(write_images(tmp_path / "set", "cat/", "dog/"))))
    with Cache(CacheConfig()) as other:
        with Cache(CacheConfig()) as job:
            read_source(config, job)
            other.evict_shards(0)
            assert other.get_used_bytes() > 0
        other.evict_shards(0)
        assert other.get_used_bytes() == 0
    with Cache(CacheConfig(max_gb=0)) as small:
        assert open_source(read_source(config, small).samples[0].source).read()
    assert not list_extracted_files()


def test_symlink_and_parent_directory_members_are_ignored(tmp_path):
    outside = write_images(tmp_path, "outside.png") / "outside.png"
    names = ("cat/a.png", "/dog/b.png", "dog\\c.png", "../up.png", "cat/../../up.png")
    with (
        zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped,
        tarfile.open(tmp_path / "a.tar", "w") as tar,
    ):
        for name in names:
            zipped.writestr(name, data := encode_image(name))
            (entry := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(entry, io.BytesIO(data))
        (info := zipfile.ZipInfo("cat/link.png")).external_attr = stat.S_IFLNK << 16
        zipped.writestr(info, str(outside))
        link = tarfile.TarInfo("cat/link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        tar.addfile(link)
    for archive in ("a.zip", "a.tar"):
        assert count_samples(read_index(tmp_path / archive)) == {"cat": 1, "dog": 2}
    assert not [*tmp_path.parent.rglob("up.png")]


def test_oversized_archive_is_rejected_from_its_header(tmp_path):
    (entry := tarfile.TarInfo("cat/a.png")).size = 5 * 10**9
    with pytest.raises(
        FinetuneError, match=r"unpacks to 5\.0 GB or more, and the limit .* 1\.0 GB"
    ):
        read_index(write_file(tmp_path / "a.tar", entry.tobuf() + bytes(2048)))
    assert not list_extracted_files()


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar"])
def test_truncated_archive_is_rejected(tmp_path, kind):
    archive = create_archive(write_images(tmp_path / "set", "cat/", "dog/", count=20), kind)
    archive.write_bytes(archive.read_bytes()[:15_000])
    with pytest.raises(FinetuneError, match=f"{archive.name} is damaged"):
        read_index(archive)


def test_tar_truncated_between_members_is_rejected(tmp_path):
    archive = create_archive(write_images(tmp_path / "set", "cat/", "dog/"), "tar")
    with tarfile.open(archive) as tar:
        end = tar.getmembers()[-1].offset
    archive.write_bytes(archive.read_bytes()[:end])
    with pytest.raises(FinetuneError, match="is truncated"):
        read_index(archive)


def test_path_can_point_inside_archive(tmp_path):
    archive = create_archive(write_images(tmp_path / "set", "pets/cat/", "pets/dog/", "pets2/fox/"))
    assert count_samples(read_index(archive / "pets")) == {"cat": 4, "dog": 4}
    assert find_image_names(archive / "pets/cat/1.png") == [str(archive / "pets/cat/1.png")]
    with pytest.raises(FinetuneError, match="does not exist"):
        read_index(archive / "birds")


def test_table_in_archive_cannot_reference_external_files(tmp_path):
    write_images(tmp_path, "outside.png", "set/a.png")
    rows = f"path,label\na.png,x\n../outside.png,z\n{tmp_path}/outside.png,z\n"
    index = read_index(create_archive(write_file(tmp_path / "set/labels.csv", rows).parent))
    assert count_samples(index) == {"x": 1} and len(index.skipped) == 2


@pytest.mark.parametrize("header_type", [b"L", b"K", b"x", b"g"])
@pytest.mark.parametrize("preceding", [b"", tarfile.TarInfo("a").tobuf()], ids=["first", "later"])
def test_oversized_tar_header_is_rejected_before_it_is_read(tmp_path, header_type, preceding):
    header = tarfile.TarInfo("header")
    header.type, header.size = header_type, 3 << 30
    data = gzip.compress(preceding + header.tobuf(tarfile.GNU_FORMAT) + bytes(2 << 20), 1)
    with pytest.raises(FinetuneError, match="header exceeds"):
        read_index(write_file(tmp_path / "a.tar.gz", data))


def test_unbounded_sparse_map_is_rejected(tmp_path):
    entry = tarfile.TarInfo("a.png")
    entry.pax_headers = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}
    sparse_map = b"999999999\n" + (b"1" * 99 + b"\n") * 20_000
    with pytest.raises(FinetuneError, match="header exceeds"):
        read_index(write_file(tmp_path / "a.tar", entry.tobuf() + sparse_map))


def test_long_member_names_are_read_and_deep_ones_are_rejected(tmp_path):
    archive = create_archive(write_images(tmp_path / "set", "c" * 200 + "/", "dog/"), "tar")
    assert count_samples(read_index(archive)) == {"c" * 200: 4, "dog": 4}
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr("d/" * 2000 + "a.png", encode_image("a"))
    with pytest.raises(FinetuneError, match="over 100 directories"):
        read_index(tmp_path / "a.zip")
