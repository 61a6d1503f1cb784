"""What all the commands share: start-up, logging and errors."""

import io
import logging
import os
import sys

import pytest

from mfc_np.cli.runner import run_command
from tests.support.helpers import PHOTOS
from tests.support.processes import requires_posix, run_python


def test_info_message_is_shown_without_any_setup(capsys):
    logging.getLogger("mfc_np.training").info("step %d", 3)
    assert tuple(capsys.readouterr()) == ("", "step 3\n")


def test_log_message_cannot_control_the_terminal(capsys):
    logging.getLogger("mfc_np").error("a\x1b[2J.jpg\nsecond line")
    assert capsys.readouterr().err == "a\\x1b[2J.jpg\nsecond line\n"


def test_root_handler_does_not_repeat_a_message():
    script = "import logging, mfc_np; logging.basicConfig(); logging.getLogger('mfc_np.train').warning('once')"
    assert run_python("-c", script).stderr == "once\n"


@requires_posix
@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "broken pipe"])
def test_command_finishes_without_stderr(is_closed):
    script = """
import logging, sys, time
from mfc_np.cli.runner import run_command
from mfc_np.runtime.progress import track_progress
def main():
    logging.getLogger("mfc_np").info("a note")
    print("a library's warning", file=sys.stderr)
    for _ in track_progress(range(2), "working", 2):
        time.sleep(0.55)
    print("done")
    return 0
run_command(main)
"""
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    process = run_python("-c", script, stderr=write_descriptor, preexec_fn=(lambda: os.close(2)) if is_closed else None)
    os.close(write_descriptor)
    assert (process.returncode, process.stdout) == (0, "done\n")


def test_command_runs_with_the_stdout_of_a_notebook(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO())  # like Jupyter's, it has no `reconfigure`
    with pytest.raises(SystemExit, match="0"):
        run_command(lambda: print("result") or 0)
    assert sys.stdout.getvalue() == "result\n"


@pytest.mark.parametrize("command", ["localize", "train", "evaluate"])
def test_command_limits_accelerate_before_numpy_is_imported(command):
    script = f"""
import os, runpy, sys
os.cpu_count = lambda: 64
def audit_import(event, args):
    if event == "import" and args[0] == "numpy":
        print(os.environ.get("VECLIB_MAXIMUM_THREADS"), flush=True)
        os._exit(0)
sys.addaudithook(audit_import)
runpy.run_module("mfc_np.{command}", run_name="__main__")
"""
    args = {"localize": ["x"], "train": ["--data", "x", "--out", "x.h5"], "evaluate": ["--data", "x"]}[command]
    assert run_python("-c", script, *args, env=os.environ | {"OMP_NUM_THREADS": "1"}).stdout == "1\n"


@pytest.mark.parametrize("command", ["localize", "evaluate", "cache"])
def test_help_does_not_import_numpy(command):
    process = run_python("-X", "importtime", "-m", f"mfc_np.{command}", "--help")
    assert (process.returncode, process.stdout[:6], "numpy" in process.stderr) == (0, "usage:", False)


@pytest.mark.parametrize(
    "args", [["localize", PHOTOS / "cat.jpg"], ["evaluate", "--data", "x"], ["train", "--data", "x", "--out", "x.h5"]]
)
def test_missing_gpu_is_a_one_line_error(args):
    script = f"import sys, runpy; sys.modules['cupy'] = None; runpy.run_module('mfc_np.{args[0]}', run_name='__main__')"
    process = run_python("-c", script, *args[1:], "--gpu")
    (line,) = process.stderr.splitlines()
    assert (process.returncode, process.stdout) == (1, "")
    assert "no usable GPU" in line and "pip install" in line


def test_package_imports_no_deep_learning_framework():
    script = """
import importlib, pkgutil, sys, mfc_np
for module in pkgutil.walk_packages(mfc_np.__path__, "mfc_np."):
    importlib.import_module(module.name)
print(*sys.modules)
"""
    modules = set(run_python("-c", script).stdout.split())
    assert modules & {"mfc_np.multifc.trainer", "torch", "onnxruntime", "tensorflow", "jax"} == {
        "mfc_np.multifc.trainer"
    }
