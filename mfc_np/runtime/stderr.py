"""Logging to stderr, which never raises. A closed terminal or a full log file must not end a long run."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from mfc_np.runtime.text import escape_control_characters


class SafeStream:
    """A text stream that drops what it cannot write. `stream` is None in a process that started without stderr."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if self._stream is not None:
            try:
                self._stream.write(text)
                self._stream.flush()
            except (OSError, ValueError):
                discard_output(self._stream)
        return len(text)

    def flush(self) -> None:
        """Do nothing: `write` has flushed already."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class StderrHandler(logging.Handler):
    """Writes each message to the current `sys.stderr`, with its control characters escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        lines = map(escape_control_characters, self.format(record).split("\n"))
        SafeStream(sys.stderr).write("\n".join(lines) + "\n")


def configure_logger(logger: logging.Logger) -> None:
    """Show `logger`'s INFO messages on stderr without any set-up, unless the user has configured it already."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(StderrHandler())
        logger.propagate = False  # a root handler would print each message again


def discard_output(stream: TextIO) -> None:
    """Redirect a broken stream to the null device. Otherwise Python fails again when it flushes it at exit."""
    with suppress(OSError, ValueError), Path(os.devnull).open("wb") as null_device:
        os.dup2(null_device.fileno(), stream.fileno())


def open_closed_descriptors() -> None:
    """Open the null device for a closed stdin, stdout or stderr.

    Otherwise the next file to be opened gets that descriptor, and a C library's warning is written into the file.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
