"""The MultiFC object localizer in NumPy.

>>> import mfc_np
>>> model = mfc_np.load("resnet18")
>>> result = model("photo.jpg")
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from mfc_np.runtime.stderr import configure_logger

if TYPE_CHECKING:
    from mfc_np.data.dataset import read_dataset
    from mfc_np.errors import MfcError
    from mfc_np.models import load, save
    from mfc_np.result import Result

__all__ = ["MfcError", "Result", "load", "read_dataset", "save"]
_MODULES = {
    "MfcError": "errors",
    "Result": "result",
    "load": "models",
    "read_dataset": "data.dataset",
    "save": "models",
}

configure_logger(logging.getLogger(__name__))


def __getattr__(name: str) -> Any:
    """Import on first use, so that a command's `--help` doesn't wait for NumPy."""
    if name not in _MODULES:
        raise AttributeError(f"module 'mfc_np' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mfc_np.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
