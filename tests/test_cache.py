import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from finetune import FinetuneError
from finetune.cache.shards import ArrayStore, Cache, hash_value
from finetune.config.schema import CacheConfig
from tests.helpers import run_cli

KEYS = [hash_value(n) for n in range(10)]


def build_row(key):
    return np.frombuffer(key * 6250, np.uint8).reshape(100, 1000)


def fill_store(cache, name="a"):
    computed = []

    def compute_rows(keys):
        computed.extend(keys)
        yield [(key, build_row(key)) for key in keys]

    store = ArrayStore(cache, "features", name, "uint8")
    store.compute_missing_rows(KEYS, compute_rows)
    assert all(
        np.array_equal(row, build_row(k)) for k, row in zip(KEYS, store.read(KEYS), strict=True)
    )
    return len(computed)


def fill_in_new_job(name="a", **settings):
    with Cache(CacheConfig(**settings)) as cache:
        return fill_store(cache, name)


@pytest.mark.parametrize("damage", ["truncate", "flip", "empty"])
def test_damaged_shard_is_detected_and_rebuilt(damage):
    assert [fill_in_new_job(), fill_in_new_job()] == [10, 0]
    with Cache(CacheConfig()) as cache:
        [shard] = cache.list_shards()
    data = bytearray(shard.read_bytes())
    data[500_000] ^= 1
    shard.write_bytes({"truncate": data[:4000], "flip": data, "empty": b""}[damage])
    assert [fill_in_new_job(), fill_in_new_job()] == [10, 0]


def test_least_recently_used_shard_is_evicted_first():
    for name in "abac":
        fill_in_new_job(name, max_gb=0.0025)
    assert [fill_in_new_job("a"), fill_in_new_job("c"), fill_in_new_job("b")] == [0, 0, 10]


def test_the_limit_is_enforced_when_a_job_ends():
    with Cache(CacheConfig(max_gb=0.0015)) as cache:
        fill_store(cache, "first")
        fill_store(cache, "second")
        assert cache.get_used_bytes() > 1.5e6
    assert 1e6 < cache.get_used_bytes() <= 1.5e6


def test_pinned_shards_are_never_evicted(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path))  # other tests reuse the shared one
    fill_in_new_job("idle")
    with Cache(CacheConfig()) as running:
        fill_store(running, "busy")
        run_cli("cache", "clear=true")
        with Cache(CacheConfig(max_gb=0.0015)) as other:
            assert not other.reserve_space(1_000_000, "rows")
    assert "1.0 MB" in capsys.readouterr().out
    assert [fill_in_new_job("busy"), fill_in_new_job("idle")] == [0, 10]


WRITER = """
import os, sys, time, numpy as np
from finetune.cache.shards import ArrayStore, Cache
from finetune.config.schema import CacheConfig
def compute_rows(keys):
    print("computing", flush=True)
    yield [(key, np.ones(3, "u1")) for key in keys]
    if sys.argv[1:]:
        os._exit(9)
    time.sleep(1.5)
with Cache(CacheConfig()) as cache:
    store = ArrayStore(cache, "features", "shared", "uint8")
    store.compute_missing_rows([b"k" * 16], compute_rows)
    print(store.read([b"k" * 16])[0].sum())
"""


def test_two_processes_compute_once_even_after_one_died_holding_the_lock():
    killed = subprocess.run([sys.executable, "-c", WRITER, "die"], capture_output=True)
    assert killed.returncode == 9
    jobs = [subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE) for _ in "ab"]
    outputs = sorted(job.communicate(timeout=60)[0].split() for job in jobs)
    assert outputs == [[b"3"], [b"computing", b"3"]]
    with Cache(CacheConfig()) as cache:
        assert list((cache.root / "leases").iterdir()) == [cache.scratch]


def test_unwritable_cache_directory_error_names_the_setting():
    Path("file").touch()
    with pytest.raises(FinetuneError, match=r"cache\.dir"):
        Cache(CacheConfig(dir="file/cache"))


def test_insufficient_disk_space_is_reported_before_computing():
    with Cache(CacheConfig(max_gb=1e9)) as cache, pytest.raises(FinetuneError, match="is free"):
        cache.reserve_space(10**17, "rows")
