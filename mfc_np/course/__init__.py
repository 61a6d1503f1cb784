"""What the notebooks need, so that each one runs by itself. It requires the extra `mfc_np[course]`."""

from mfc_np.course.checking import check
from mfc_np.course.laws import try_law
from mfc_np.course.notebook import choose_device, paper_model, setup, source
from mfc_np.course.photographs import photo
from mfc_np.course.scenes import draw_shape, write_scenes
from mfc_np.course.stages import my_stages, select_answers

__all__ = [
    "check",
    "choose_device",
    "draw_shape",
    "my_stages",
    "paper_model",
    "photo",
    "select_answers",
    "setup",
    "source",
    "try_law",
    "write_scenes",
]
