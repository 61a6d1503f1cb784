"""Preparing a notebook: its figures, its listings, its device and its model."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from mfc_np import backbones, models
from mfc_np.arrays import get_device_module
from mfc_np.detector import Detector
from mfc_np.errors import MfcError

LISTING_STYLE = (
    "white-space: pre; overflow-x: auto; font-size: 11.5px; line-height: 1.35; padding: 8px; margin: 0; "
    "color: black; background-color: #f7f7f7"
)
"""A line of 120 characters fits a screen of 1,366 pixels. On a narrower one, the listing scrolls sideways."""


def setup() -> None:
    """Choose small JPEG figures, and show an `MfcError` as its message, without a traceback."""
    import matplotlib.pyplot as plt
    from matplotlib_inline.backend_inline import set_matplotlib_formats

    set_matplotlib_formats("jpeg", pil_kwargs={"quality": 80})  # type: ignore[no-untyped-call]
    plt.rcParams.update({"figure.dpi": 90, "axes.titlesize": 10})
    # IPython shows the lines that this method returns in place of a traceback.
    MfcError._render_traceback_ = lambda error: f"MfcError: {error}".splitlines()  # type: ignore[attr-defined]


def source(*functions: Callable[..., Any]) -> None:
    """Show the package's own code for these functions or classes, so that a notebook never has an outdated copy."""
    from IPython.display import display
    from pygments import highlight
    from pygments.formatters import HtmlFormatter
    from pygments.lexers import PythonLexer

    code = "\n\n".join(textwrap.dedent(inspect.getsource(function)) for function in functions)
    colored = highlight(code, PythonLexer(), HtmlFormatter(noclasses=True, nowrap=True))
    listing = {"text/html": f'<pre style="{LISTING_STYLE}">{colored}</pre>', "text/plain": code}
    display(listing, raw=True)  # type: ignore[no-untyped-call]


def choose_device() -> str:
    """The device for `mfc_np.load`: "gpu" if CuPy works here, and otherwise "cpu". It prints which, and why."""
    try:
        get_device_module("gpu")
    except MfcError as error:
        print(f"Running on the CPU: {error}")
        return "cpu"
    print("Running on the GPU, with CuPy.")
    return "gpu"


def paper_model(device: str = "cpu") -> Detector:
    """The paper's network: `alexnet-paper`, or `resnet18-paper` if AlexNet is not installed and cannot be downloaded.

    It prints which, on one line. Both trunks give feature maps of the same shapes.
    """
    try:
        if not backbones.get_backbone_path("alexnet").exists():
            backbones.convert("alexnet")
    except MfcError as error:
        # The message has the cause, the file's URL and the command that installs it.
        print("Using resnet18-paper in place of alexnet-paper:", ". ".join(str(error).splitlines()))
        return models.load("resnet18-paper", device)
    print("Using alexnet-paper.")
    return models.load("alexnet-paper", device)
