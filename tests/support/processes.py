"""Running Python in a subprocess."""

import subprocess
import sys
from pathlib import Path

import pytest

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits, descriptors or file names")


def run_python(*args, **options):
    """Run `python ARGS` in the checkout. Its output is captured unless `options` redirects it."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, *map(str, args)], text=True, cwd=Path(__file__).parents[2], **options)
