"""The subprocess that runs one file's cells in IPython, and checks the answers that they define.

It appends one JSON record a line to a log: `step` before each step, `answer` for each check, and `done` at the end.
If a step exceeds the timeout or crashes, the process ends. `answers.py` then starts it again without that step.
"""

import ast
import base64
import faulthandler
import json
import os
import re
import signal
import symtable
import sys
from pathlib import Path
from typing import Any, TextIO

import cloudpickle
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from mfc_np import course
from mfc_np.course.answers import Job
from mfc_np.course.checking import CheckResult, check_answer, is_stub
from mfc_np.course.exercises import EXERCISES
from mfc_np.errors import MfcError


class GradingShell(InteractiveShell):
    """IPython without shell commands, so that a cell's `%pip install` or `!rm` does not change the machine."""

    def system(self, cmd: str) -> None:
        pass

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> list[str]:
        return []

    def showtraceback(self, *args: Any, **options: Any) -> None:
        pass  # nobody reads the output, and formatting a traceback is slow


class CellRunner:
    """Runs the cells of a `Job` in order. It logs the result for each answer whenever that may have changed."""

    def __init__(self, job: Job, log: TextIO, watchdog_file: TextIO) -> None:
        self.job, self.log, self.watchdog_file = job, log, watchdog_file
        config = Config({"HistoryManager": {"enabled": False}, "InteractiveShell": {"display_page": True}})
        self.shell: Any = GradingShell.instance(config=config)
        self.definitions: dict[str, tuple[object, int]] = {}
        """For each exercise, its latest attempt and the number of the cell that defined it."""
        self.correct_names: set[str] = set()
        self.definition_errors: dict[str, str] = {}
        """For each global name, why the statement that would have defined it failed."""
        self.has_model_error = False

    def run_cells(self) -> None:
        for cell_number, cell in enumerate(self.job.cells, 1):
            self.run_cell(cell_number, cell)
            is_last_cell = cell_number == len(self.job.cells)
            for name in self.job.names:
                value = self.shell.user_ns.get(name)
                is_new = value is not None and value is not self.definitions.get(name, (None,))[0]
                if is_new and not is_stub(value):
                    self.definitions[name] = value, cell_number
                    self.check_definition(name)
                elif name in self.definitions.keys() - self.correct_names and (name in cell or is_last_cell):
                    self.check_definition(name)  # a later cell may have corrected a helper
        self.write_record(done=True)

    def run_cell(self, cell_number: int, cell: str) -> None:
        """Run each top-level statement, even after one has failed: it may need a file that only the student has."""
        try:
            statements = [ast.unparse(node) for node in ast.parse(self.shell.transform_cell(cell)).body]
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            names = re.findall(r"^\s*def (\w+)", cell, re.MULTILINE)
            self.record_failure(names, f"Code cell {cell_number} is not valid Python: {error}")
            return
        for index, statement in enumerate(statements):
            reason = self.begin_step(f"statement {cell_number}.{index}")
            if reason is None:
                outcome = self.shell.run_cell(statement, silent=True)
                if outcome.success:
                    continue
                failure = outcome.error_before_exec or outcome.error_in_exec
                self.has_model_error |= isinstance(failure, MfcError)
                reason = f"raised {type(failure).__name__}: {failure}"
            self.record_failure(_list_defined_names(statement), f"A statement of code cell {cell_number} {reason}")

    def record_failure(self, names: list[str], message: str) -> None:
        """Remember why `names` were not defined."""
        self.definition_errors |= dict.fromkeys(names, message)
        for name in self.job.names:
            if name in names and name not in self.correct_names:
                self.definitions.pop(name, None)
                self.shell.user_ns.pop(name, None)
                self.write_answer(name, CheckResult("not yet", message))

    def check_definition(self, name: str) -> None:
        function, cell_number = self.definitions[name]
        if reason := self.begin_step(f"check {name} {cell_number}"):
            result = CheckResult("not yet", f"Its check {reason}.")
        else:
            result = check_answer(EXERCISES[name], function)
        pickled = None
        if result.status == "correct" and self.job.pickle_functions:
            try:
                pickled = _pickle_function(function, self.job.directory)
            except Exception as error:  # a global of any type may be unpicklable, each with its own exception
                result = CheckResult("not yet", f"It is correct, but uses a global that cannot be copied: {error}")
        self.write_answer(name, result, pickled)

    def write_answer(self, name: str, result: CheckResult, pickled: str | None = None) -> None:
        if result.status == "correct":
            self.correct_names.add(name)
        else:
            self.correct_names.discard(name)
        match = re.search(r"NameError: name '(\w+)'", result.explanation)
        cause = self.definition_errors.get(match[1]) if match else None
        explanation = f"{result.explanation}\nThat name has no value. {cause}" if cause else result.explanation
        needs_models = self.has_model_error and cause is not None
        self.write_record(
            answer=name, status=result.status, explanation=explanation, pickled=pickled, needs_models=needs_models
        )

    def begin_step(self, step: str) -> str | None:
        """Start the timeout for `step`. If the step must be skipped, return why."""
        self.write_record(step=step)
        faulthandler.dump_traceback_later(self.job.timeout, exit=True, file=self.watchdog_file)
        return self.job.skipped_steps.get(step)

    def write_record(self, **record: Any) -> None:
        print(json.dumps(record), file=self.log, flush=True)


def _list_defined_names(statement: str) -> list[str]:
    try:
        symbols = symtable.symtable(statement, "<statement>", "exec").get_symbols()
    except SyntaxError:  # for example, a misplaced `nonlocal`
        return re.findall(r"^def (\w+)", statement, re.MULTILINE)
    return [symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()]


def _pickle_function(function: object, directory: str) -> str:
    """`function` in Base64, with the globals that it uses and the code of the student's own modules."""
    for module in list(sys.modules.values()):
        if Path(vars(module).get("__file__") or "/").parent in (Path.cwd(), Path(directory)):
            cloudpickle.register_pickle_by_value(module)
    return base64.b64encode(cloudpickle.dumps(function)).decode()


def run_job(job_path: str, log_path: str, watchdog_path: str) -> None:
    """Run the `Job` in the JSON file `job_path`, and end the process."""
    job = Job(**json.loads(Path(job_path).read_text(encoding="utf-8")))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # IPython would only interrupt the cell
    sys.dont_write_bytecode = True
    sys.path += [str(Path.cwd()), job.directory]
    # The cells need no second check, and `my_stages` would start this process again.
    vars(course).update(check=lambda *answers: None, my_stages=lambda *args, **options: {})
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # both are discarded from here on
    with Path(log_path).open("w", encoding="utf-8") as log, Path(watchdog_path).open("w") as watchdog_file:
        CellRunner(job, log, watchdog_file).run_cells()
    os._exit(0)  # does not wait for threads that a cell has started
