"""Running a command: process set-up, errors as one-line messages, and the exit status."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import NoReturn

from mfc_np.errors import MfcError
from mfc_np.runtime import allocator, cuda_errors, resource_limits, stderr

logger = logging.getLogger(__name__)


def run_command(main: Callable[[], int]) -> NoReturn:
    """Call `main` and exit: 0 for success, 1 for an error, 2 for bad usage and 130 for an interruption."""
    warnings.filterwarnings("ignore", module=r"PIL\.")  # unusual metadata; an unusable image raises an error
    stderr.open_closed_descriptors()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Jupyter's is not
        sys.stdout.reconfigure(errors="backslashreplace")
    limit_blas_threads()
    allocator.configure_allocator()
    with redirect_stderr(stderr.SafeStream(sys.stderr)):
        exit_status = _call_main(main)
    sys.exit(exit_status)


def limit_blas_threads() -> None:
    """Give BLAS no more threads than the allowed cores. It reads these variables once, when NumPy loads it."""
    core_count = resource_limits.get_allowed_core_count()
    if "numpy" not in sys.modules and core_count != os.cpu_count():
        os.environ.setdefault("OMP_NUM_THREADS", str(core_count))
        os.environ.setdefault("VECLIB_MAXIMUM_THREADS", str(core_count))  # Apple's Accelerate reads only this one


def _call_main(main: Callable[[], int]) -> int:
    """The exit status that `main` returns. An error that the user can fix is logged in one line, and gives 1."""
    try:
        exit_status = main()
        print(end="", flush=True)
        return exit_status
    except KeyboardInterrupt:
        logger.error("interrupted")
        return 130
    except MfcError as error:
        logger.error("error: %s", error)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # the reader, such as `head`, has closed the pipe
            logger.error("error: %s", error)
        try:
            print(end="", flush=True)
        except OSError:
            stderr.discard_output(sys.stdout)
    except Exception as error:
        if not (isinstance(error, MemoryError) or cuda_errors.is_cupy_error(error)):
            raise
        logger.error("error: %s", cuda_errors.format_resource_error(error))
    return 1
