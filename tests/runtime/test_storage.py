"""Writing files without losing any."""

from fractions import Fraction

import numpy as np
import pytest

from mfc_np import MfcError
from mfc_np.runtime import storage
from tests.support.processes import requires_posix, run_python


@requires_posix
def test_full_disk_keeps_the_old_file(tmp_path):
    script = """
import resource, sys, numpy, pathlib
from mfc_np.cli.runner import run_command
from mfc_np.runtime import storage
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
arrays = {name: numpy.ones((99, 99)) for name in "abc"}
run_command(lambda: storage.write_hdf5(pathlib.Path(sys.argv[1]), "model", {}, arrays))
"""
    (tmp_path / "m.h5").write_text("old")
    process = run_python("-B", "-c", script, tmp_path / "m.h5")
    assert (process.returncode, process.stderr) == (1, f"error: {tmp_path / 'm.h5'}: cannot write: File too large\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_interrupted_atomic_write_leaves_only_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), storage.atomic_write(tmp_path / "file") as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.int64(2), 2),
        (np.float32(0.5), 0.5),
        (np.True_, True),
        (np.array([[3, 6]]), [[3, 6]]),
        ((np.uint8(1), np.str_("a")), [1, "a"]),
        (Fraction(1, 4), 0.25),
    ],
)
def test_write_hdf5_stores_numpy_metadata_as_builtins(tmp_path, value, expected):
    storage.write_hdf5(tmp_path / "a.h5", "model", {"value": value}, {})
    actual = storage.read_hdf5(tmp_path / "a.h5", "model")[0]["value"]
    assert (actual, type(actual)) == (expected, type(expected))


def test_write_hdf5_names_the_file_whose_metadata_is_not_json(tmp_path):
    with pytest.raises(MfcError, match=r"a\.h5: not written: invalid metadata"):
        storage.write_hdf5(tmp_path / "a.h5", "model", {"value": object()}, {})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("backbone", "only a model"),
        ("labels", "only a model"),
        ("directory", "is a directory"),
        ("labels/m.h5", "not a directory"),
    ],
)
def test_check_output_rejects_another_file_type(tmp_path, name, message):
    storage.write_hdf5(tmp_path / "backbone", "backbone", {}, {"a": np.ones(3)})
    (tmp_path / "labels").write_text("{}")
    (tmp_path / "directory").mkdir()
    with pytest.raises(MfcError, match=message):
        storage.check_output(tmp_path / name, "a model", lambda path: storage.has_file_type(path, "model"))


def test_concurrent_output_directories_keep_every_file(tmp_path):
    first, second = (storage.OutputDirectory(tmp_path) for _ in range(2))  # neither lists the other's files
    for index, directory in enumerate([first, second, first, second]):
        directory.add_file("cat.jpg", str(index).encode())
    actual = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert actual == {"cat.jpg": "0", "cat-2.jpg": "1", "cat-3.jpg": "2", "cat-4.jpg": "3"}


@requires_posix
@pytest.mark.parametrize(("char", "counts"), [("a", (251, 249)), ("猫", (83, 83))])
def test_output_directory_truncates_a_name_to_255_bytes(tmp_path, char, counts):
    directory = storage.OutputDirectory(tmp_path)
    actual = [directory.add_file(char * 253 + ".jpg", b"x").name for _ in range(2)]
    assert actual == [char * counts[0] + ".jpg", char * counts[1] + "-2.jpg"]
