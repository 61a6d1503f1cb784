"""Getting checked answers from the cells of a saved notebook or a Python file. The cells run in a subprocess."""

import base64
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mfc_np.course.checking import CheckResult
from mfc_np.course.running import Function
from mfc_np.errors import MfcError

DEFAULT_TIMEOUT_SECONDS = 30
"""The time that one top-level statement, or the check of one answer, may take."""

MAX_START_COUNT = 10
"""How often the subprocess is started for one file. Each timeout or crash needs another start."""

WORKER_CODE = "import sys; from mfc_np.course.worker import run_job; run_job(*sys.argv[1:])"


@dataclass(frozen=True)
class Job:
    """The input of the subprocess."""

    cells: Sequence[str]
    names: Sequence[str]
    """The exercises to check."""
    directory: str
    """The absolute directory of the file, from which the cells may import."""
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    pickle_functions: bool = False
    """Whether to send each correct function back."""
    skipped_steps: dict[str, str] = field(default_factory=dict)
    """The steps that ended an earlier subprocess, each with the reason."""


@dataclass(frozen=True)
class Answer:
    """The result for one attempted exercise. `function` is set if it is correct and the job asked for it."""

    result: CheckResult
    function: Function | None = None


def collect_answers(job: Job) -> dict[str, Answer]:
    """Run the job's cells, and return the answer to each of its exercises that they attempt.

    The cells first run without backbones, so that the course's own models and trainings fail at once.
    They run again with backbones only if an answer needs a variable that such a statement defines.
    """
    records = _run_until_done(job, allow_backbones=False)
    if any(record["needs_models"] for record in records.values()):
        retried = _run_until_done(job, allow_backbones=True)
        records |= {name: record for name, record in retried.items() if records.get(name, {}).get("needs_models")}
    return {name: _decode_answer(record) for name, record in records.items()}


def _decode_answer(record: dict[str, Any]) -> Answer:
    function = pickle.loads(base64.b64decode(record["pickled"])) if record["pickled"] else None
    return Answer(CheckResult(record["status"], record["explanation"]), function)


def _run_until_done(job: Job, allow_backbones: bool) -> dict[str, dict[str, Any]]:
    """The last record of each answer. A step that ends the subprocess is skipped in the next one."""
    for _ in range(MAX_START_COUNT):
        records, has_timed_out = _run_worker(job, allow_backbones)
        if "done" in records[-1]:
            return {record["answer"]: record for record in records if "answer" in record}
        last_step = [record["step"] for record in records if "step" in record][-1]
        timeout_reason = f"exceeded the timeout of {job.timeout:g} seconds"
        job.skipped_steps[last_step] = timeout_reason if has_timed_out else "ended the Python process"
    raise MfcError(f"{MAX_START_COUNT} of its statements exceeded the timeout or ended the Python process")


def _run_worker(job: Job, allow_backbones: bool) -> tuple[list[dict[str, Any]], bool]:
    """Run one subprocess in a temporary working directory. Return its log, and whether a step timed out."""
    with tempfile.TemporaryDirectory(prefix="mfc_np-", ignore_cleanup_errors=True) as temporary:
        root = Path(temporary)
        job_path, log_path = root / "job.json", root / "log.jsonl"
        watchdog_path, stderr_path = root / "watchdog.txt", root / "stderr.txt"
        job_path.write_text(json.dumps(asdict(job)), encoding="utf-8")
        log_path.touch()
        (root / "work").mkdir()
        for script in Path(job.directory).glob("*.py"):  # for `%run helpers.py`
            if script.is_file() and os.access(script, os.R_OK):
                shutil.copyfile(script, root / "work" / script.name)

        # The worker's watchdog thread enforces the timeout, since only the worker knows when a step begins.
        with stderr_path.open("wb") as stderr:
            process = subprocess.run(
                [sys.executable, "-P", "-c", WORKER_CODE, job_path, log_path, watchdog_path],
                cwd=root / "work",
                env=_build_environment(root, allow_backbones),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
            )
        if process.returncode == -signal.SIGINT:
            raise KeyboardInterrupt
        lines = log_path.read_text(encoding="utf-8").split("\n")[:-1]  # the last part is empty or incomplete
        records = [json.loads(line) for line in lines]
        if not any("step" in record or "done" in record for record in records):
            last_line = stderr_path.read_text(errors="replace").strip().rpartition("\n")[2]
            raise MfcError(f"the subprocess did not start (exit status {process.returncode}): {last_line}")
        return records, watchdog_path.stat().st_size > 0


def _build_environment(root: Path, allow_backbones: bool) -> dict[str, str]:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        "IPYTHONDIR": str(root / "ipython"),
        "MPLBACKEND": "agg",
        "OMP_NUM_THREADS": "1",  # several files run at once
    }
    if not allow_backbones:
        environment.pop("MFC_BACKBONES", None)
        return environment | {"MFC_HOME": str(root / "cache"), "HF_HUB_OFFLINE": "1"}
    directories = {name: environment[name] for name in ("MFC_HOME", "MFC_BACKBONES") if environment.get(name)}
    return environment | {name: str(Path(value).expanduser().absolute()) for name, value in directories.items()}
