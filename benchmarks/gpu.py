"""Test, compare and time the GPU path, in under five minutes. It needs no network and no weight files.

The CuPy tests and the comparisons with the CPU run together, and then the timings run alone. Each part is a process
with a timeout, so a crash or a CUDA error in one part does not hide the results of the others.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.timing import describe_machine
from mfc_np.arrays import get_device_module
from mfc_np.cli.runner import run_command
from mfc_np.runtime.parallel import get_thread_count

ROOT = Path(__file__).parent.parent
PARTS = ("tests", "results", "training", "timing")
CHECK_TIMEOUT_SECONDS = 160
TOTAL_TIMEOUT_SECONDS = 285
MAX_TEST_PROCESSES = 6
DEVICE_TEST_PATTERN = re.compile(r"def test_\w+\([^)]*\b(xp|device)\b")

type Commands = dict[str, list[str]]
"""The interpreter's arguments for each process, by the name that prefixes its output."""


def build_test_commands() -> Commands:
    """pytest commands that divide the files with a test on the `xp` or `device` fixture among them."""
    paths = [
        str(path)
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if DEVICE_TEST_PATTERN.search(path.read_text("utf-8"))
    ]
    process_count = max(1, min(MAX_TEST_PROCESSES, get_thread_count() // 2))
    options = ["-m", "gpu", "-q", "--tb=short", "--continue-on-collection-errors", "--skip-missing-packages"]
    command = ["-m", "pytest", "-p", "no:cacheprovider", *options]
    return {f"tests {index + 1}": [*command, *paths[index::process_count]] for index in range(process_count)}


def run_process(name: str, arguments: list[str], deadline: float) -> str:
    """Run Python with `arguments` and an empty cache, print its lines as they come, and return its status."""
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {key: value for key, value in os.environ.items() if key not in ("CI", "MFC_BACKBONES")}
        environment |= {"MFC_HOME": cache_directory, "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
        environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with subprocess.Popen([sys.executable, "-u", *arguments], cwd=ROOT, env=environment, **pipes) as process:
            timer = threading.Timer(deadline - start_time, process.kill)
            timer.start()
            try:
                for line in process.stdout:
                    print(f"[{name}] {line.rstrip()}\n", end="", flush=True)
                exit_code = process.wait()
            finally:
                timer.cancel()
    failure = "TIMED OUT" if time.monotonic() >= deadline else f"FAILED with exit code {exit_code}"
    return f"{failure if exit_code else 'passed'} in {time.monotonic() - start_time:.0f} s"


def run_together(commands: Commands, deadline: float) -> dict[str, str]:
    """The status of each command. They run at the same time, until the `time.monotonic` value `deadline`."""
    with ThreadPoolExecutor(max(1, len(commands))) as pool:
        futures = {name: pool.submit(run_process, name, arguments, deadline) for name, arguments in commands.items()}
    return {name: future.result() for name, future in futures.items()}


def describe_gpu() -> str:
    """The GPU's name and CuPy's version. An unusable GPU is an `MfcError`."""
    cupy = get_device_module("gpu")
    return f"{cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}, CuPy {cupy.__version__}"


def main(argv=None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--small", action="store_true", help="use tiny networks; the times then mean nothing")
    parser.add_argument("--timeout-factor", type=float, default=1, help="multiply the timeouts, for a slow machine")
    args = parser.parse_args(argv)
    start_time = time.monotonic()
    print(f"{describe_gpu()}; host: {describe_machine()}", flush=True)

    size_arguments = ["--small"] if args.small else []
    checks = build_test_commands() if "tests" in args.parts else {}
    for part in ("results", "training"):
        if part in args.parts:
            checks[part] = ["-m", "benchmarks.gpu_checks", part, *size_arguments]
    statuses = run_together(checks, start_time + args.timeout_factor * CHECK_TIMEOUT_SECONDS)
    if "timing" in args.parts:
        timing = {"timing": ["-m", "benchmarks.gpu_timing", *size_arguments]}
        statuses |= run_together(timing, start_time + args.timeout_factor * TOTAL_TIMEOUT_SECONDS)

    for name, status in statuses.items():
        print(f"{name}: {status}")
    return int(not all(status.startswith("passed") for status in statuses.values()))


if __name__ == "__main__":
    run_command(main)
