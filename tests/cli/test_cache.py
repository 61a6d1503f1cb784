"""The cache command, and the lock that protects a running job from it."""

import os
import time

import h5py
import numpy as np
import pytest

from mfc_np import cache
from mfc_np.features import disk
from mfc_np.runtime import cache_lock, storage
from tests.support.processes import requires_posix, run_python

DIGEST = "d41d8cd98f00b204e9800998ecf8427e"
ARRAY = np.zeros(25_000, np.float32)


def set_age(path, seconds=30 * 24 * 3600):
    os.utime(path, (time.time() - seconds,) * 2)


def write_bytes(path):
    path.write_bytes(ARRAY.tobytes())


def write_hdf5_of(file_type):
    return lambda path: storage.write_hdf5(path, file_type, {}, {"a": ARRAY})


def write_foreign_hdf5(path):
    with h5py.File(path, "w") as file:
        file["a"] = ARRAY


@pytest.fixture
def cache_files(home):
    """One file of each category, by a short name. A "stale" one was last modified a month ago."""
    writers = {
        "backbone": (home / "backbones/resnet18.h5", write_hdf5_of("backbone")),
        "feature": (disk.get_cache_path("resnet18", (1,)), lambda path: disk.write_array(path, ARRAY)),
        "checkpoint": (home / f"checkpoints/multifc-{DIGEST}.h5", write_hdf5_of("checkpoint")),
        "stale checkpoint": (home / f"checkpoints/yolo-{DIGEST}.h5", write_hdf5_of("checkpoint")),
        "stale model": (home / f"checkpoints/finished-yolo-{DIGEST}.h5", write_hdf5_of("model")),
        "part": (storage.make_temporary_path(home / "checkpoints"), write_bytes),
        "stale part": (storage.make_temporary_path(home / "features/resnet18/ab"), write_bytes),
        "stale download": (home / f"backbones/.download-{DIGEST}/model.safetensors", write_bytes),
    }
    for name, (path, write_file) in writers.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path)
        if "stale" in name:
            set_age(path)
            set_age(path.parent)
    return {name: path for name, (path, _) in writers.items()}


def get_removed_names(cache_files):
    return {name for name, path in cache_files.items() if not path.exists()}


def test_summary_has_a_row_for_each_category(cache_files, capsys):
    cache.main([])
    actual = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[2:]]
    assert actual == [
        "backbones: resnet18 1 0.1",
        "checkpoints 1 0.1",
        "checkpoints: orphaned 2 0.2",
        "features: resnet18 1 0.1",
        "temporary 3 0.3",
        "total 8 0.8",
    ]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ([], set()),
        (["--clear"], {"feature", "stale checkpoint", "stale model", "stale part", "stale download"}),
        (["--clear", "features"], {"feature"}),
        (["--clear", "checkpoints"], {"checkpoint", "stale checkpoint", "stale model"}),
    ],
)
def test_clear_removes_only_the_named_categories(cache_files, args, expected):
    assert (cache.main(args), get_removed_names(cache_files)) == (0, expected)


@pytest.mark.parametrize(
    ("name", "write_file"),
    [
        ("features/mine.npy", lambda path: np.save(path, ARRAY)),
        (f"features/{DIGEST}.npy", lambda path: np.save(path, ARRAY)),
        (f"features/mine/d4/{DIGEST}.npy", lambda path: np.save(path, ARRAY)),
        (f"features/mine/d4/{DIGEST}.npy", write_bytes),
        (f"checkpoints/keras-{DIGEST}.h5", write_foreign_hdf5),
        (f"checkpoints/keras-{DIGEST}.h5", write_bytes),
        (f"checkpoints/mine-{DIGEST}.h5", write_hdf5_of("model")),
        ("checkpoints/best.h5", write_hdf5_of("checkpoint")),
        ("backbones/.download-mine/a.bin", write_bytes),
        (f"features/.download-{DIGEST}/a.bin", write_bytes),
        (f"features/.{DIGEST}.part/a.bin", write_bytes),
    ],
)
def test_clear_keeps_a_file_of_the_user(home, name, write_file):
    path = home / name
    path.parent.mkdir(parents=True)
    write_file(path)
    set_age(path)
    set_age(path.parent)
    cache.main(["--clear", *cache.CLEARABLE_CATEGORIES])
    assert path.exists()


def test_clear_keeps_the_files_of_a_running_job(cache_files, capsys):
    with cache_lock.lock_cache():
        exit_status = cache.main(["--clear"])
    assert (exit_status, get_removed_names(cache_files)) == (1, {"stale part", "stale download"})
    assert "running job" in capsys.readouterr().err


@requires_posix
def test_clear_removes_the_lock_of_a_killed_job(cache_files, home):
    run_python("-c", "import os\nfrom mfc_np.runtime.cache_lock import lock_cache\nwith lock_cache(): os._exit(1)")
    (lock_path,) = (home / "jobs").iterdir()
    assert (cache.main(["--clear"]), cache_files["feature"].exists(), lock_path.exists()) == (0, False, False)


@pytest.mark.parametrize(("age_seconds", "expected"), [(0, True), (2 * cache_lock.LOCK_TIMEOUT_SECONDS, False)])
def test_lock_of_another_host_expires_without_a_heartbeat(home, age_seconds, expected):
    lock_path = home / f"jobs/{DIGEST}.1.another.host.job"
    lock_path.parent.mkdir(parents=True)
    lock_path.touch()
    set_age(lock_path, age_seconds)
    assert cache_lock.is_cache_locked() == expected
