"""The detector that `model.plain()` returns: it runs `plain.localize`, with some stages replaced by the reader's."""

import inspect
import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from mfc_np.arrays import Array, module_of
from mfc_np.backbones import Architecture
from mfc_np.data.images import ImageSource
from mfc_np.detector import Detector, Options
from mfc_np.errors import MfcError
from mfc_np.multifc import plain
from mfc_np.multifc.settings import Settings
from mfc_np.multifc.stages import INNER_STAGES, STAGES, Stage, Stages
from mfc_np.result import Result
from mfc_np.runtime.parallel import lock_device

if TYPE_CHECKING:
    from mfc_np.multifc.model import MultiFC


class PlainDetector(Detector):
    """A MultiFC that runs `plain.localize`. It shares the model's trunk, weights, settings and thresholds."""

    detector_type = "multifc"
    supported_options = ("levels", "aggregate", "image_size")
    is_thread_safe = False
    model: "MultiFC"
    replacements: dict[str, Stage]

    def __init__(self, model: "MultiFC", replacements: Mapping[str, Stage]) -> None:
        vars(self).update(model=model, replacements=dict(replacements))
        validate_replacements(model.trunk.architecture, model.settings, replacements)

    def __getattr__(self, name: str) -> Any:
        if name in ("model", "plain") or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.model, name, value)

    def explain(self, *args: Any, **options: Any) -> None:
        """Refused, because the backward passes are those of our stages."""
        raise MfcError("explain() cannot use the stages of plain(); call it on the model itself")

    def get_min_decode_size(self, options: Options) -> int:
        return self.model.get_min_decode_size(options)

    def predict(self, images: Sequence[ImageSource], options: Options, cache: bool = False) -> list[Result]:
        if cache:
            warnings.warn("the plain path computes every stage, so it does not use the feature cache", stacklevel=2)
        backbone = self.model.trunk.architecture
        validate_replacements(backbone, self.settings, self.replacements)  # the settings may have been replaced
        stages = Stages(backbone, {name: partial(call_replacement, name, f) for name, f in self.replacements.items()})
        decode_size = self.get_min_decode_size(options)
        with lock_device(self.xp):
            return [plain.localize(image.read(decode_size), self.model, options, stages) for image in images]


def get_used_stages(backbone: Architecture, settings: Settings, replaced_names: Collection[str] = ()) -> set[str]:
    """The names of the stages that the plain path calls for such a model, when some stages are replaced."""
    optional_stages = {
        "plan_pyramid": not backbone.dense,
        "plan_dense_pyramid": backbone.dense,
        "passthrough": settings.uses_passthrough,
        "project": settings.uses_projection,
        "feature_pyramid": backbone.one_pass,
        "decode": settings.regress,
        "refine": settings.refine,
        "context_logits": settings.context,
        "with_context": settings.context,
    }
    pending = [*backbone.operation_names, *(name for name, is_used in optional_stages.items() if is_used)]
    pending += ["pyramid", "sub_windows", "blobs", "neck", "experts", "softmax", "canvas_boxes"]
    pending += ["image_boxes", "detections", "score_maps", "points", "class_scores"]
    # Without voting, these two call `iou` themselves only between the blocks of a very large NMS.
    inner_stages = INNER_STAGES | {"refine": ("neck", "experts", "nms")}
    if not settings.regress:
        inner_stages["detections"] = ("nms",)
    used_names = set()
    while pending:
        name = pending.pop()
        used_names.add(name)
        if name not in replaced_names:
            pending += inner_stages.get(name, ())
    return used_names


def validate_replacements(backbone: Architecture, settings: Settings, replacements: Mapping[str, Stage]) -> None:
    """Raise an `MfcError` for a replacement that is unknown, is not callable, or would never run."""
    used_names = get_used_stages(backbone, settings, replacements)
    for name, function in replacements.items():
        if name not in STAGES:
            raise MfcError(f"unknown stage {name!r}; the stages are {', '.join(STAGES)}")
        if not callable(function):
            raise MfcError(f"the stage {name} must be a function, got {function!r}")
        if name in get_used_stages(backbone, settings) - used_names:
            raise MfcError(f"your {name} would never run, because you also replaced the stages that call it")
        if name not in used_names:
            available = ", ".join(name for name in STAGES if name in used_names)
            raise MfcError(f"your {name} would never run, because this model has no such stage; it has {available}")


def call_replacement(name: str, function: Stage, *args: Any) -> Any:
    """`function(*args)` as the stage `name`. An `attention` without a parameter for the heads runs on each head."""
    if accepts_arguments(function, args):
        return function(*args)
    if name == "attention" and accepts_arguments(function, args[:3]):
        return attend_by_head(function, *args)
    parameters = [parameter for parameter in inspect.signature(STAGES[name]).parameters if parameter != "self"]
    raise MfcError(
        f"the stage {name} is called as {name}({', '.join(parameters[: len(args)])}), "
        f"but your function has the parameters {inspect.signature(function)}"
    )


def accepts_arguments(function: Stage, args: Sequence[Any]) -> bool:
    """Whether the signature of `function` allows these positional arguments."""
    try:
        inspect.signature(function).bind(*args)
    except ValueError:  # some built-in functions have no signature
        return True
    except TypeError:
        return False
    return True


def attend_by_head(attention: Stage, query: Array, key: Array, value: Array, head_count: int) -> Array:
    """`nn.attention` for (T, C) arrays, from a function that computes one head on `C / head_count` channels."""
    depth = query.shape[1] // head_count
    heads = [slice(head * depth, (head + 1) * depth) for head in range(head_count)]
    outputs = [attention(query[:, channels], key[:, channels], value[:, channels]) for channels in heads]
    return module_of(query).concatenate(outputs, axis=1)
