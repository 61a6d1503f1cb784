"""A fingerprint changes with whatever changes a function's result, and with nothing else."""

import subprocess
import sys
import threading
from functools import partial
from types import ModuleType

import numpy as np
import pytest

from mfc_np import backbones, nn
from mfc_np.runtime.fingerprint import compute_fingerprint

HEADER = "import numpy as np\nfrom dataclasses import dataclass\nfrom functools import cache, partial\n"
TEMPLATES = {
    "constant": "def value(x): return x * {}",
    "default": "def value(x, scale={}): return x * scale",
    "keyword default": "def value(x, *, scale={}): return x * scale",
    "global variable": "scale = {}\ndef value(x): return x * scale",
    "global variable in a generator": "scale = {}\ndef value(x): return sum(y * scale for y in x)",
    "global array": "scale = np.full(5000, 1.0)\nscale[2500] = {}\ndef value(x): return x * scale",
    "global dictionary": "options = dict(scale={})\ndef value(x): return x * options['scale']",
    "helper": "def helper(x): return x * {}\ndef value(x): return helper(x)",
    "cached helper": "@cache\ndef helper(): return {}\ndef value(x): return x * helper()",
    "recursion": "def value(x): return value(x - {}) if x else 0",
    "closure": "value = (lambda scale: lambda x: x * scale)({})",
    "partial": "value = partial(np.multiply, {})",
    "library function": "function = [np.mean, np.max][{} - 2]\ndef value(x): return function(x)",
    "ufunc": "function = [np.exp, np.log][{} - 2]\ndef value(x): return function(x)",
    "method": "class Layer:\n def forward(self, x): return x * {}\nvalue = Layer()",
    "inherited method": "class Base:\n def __call__(self, x): return x * {}\nclass Loss(Base): pass\nvalue = Loss()",
    "static method": "class Layer:\n @staticmethod\n def forward(x): return x * {}\nvalue = Layer()",
    "property": "class Layer:\n @property\n def scale(self): return {}\nvalue = Layer()",
    "class constant": "class Layer:\n scale = {}\nvalue = Layer()",
    "field": "@dataclass\nclass Layer:\n scale: int\nvalue = Layer({})",
    "slot": "@dataclass(slots=True)\nclass Layer:\n scale: int\nvalue = Layer({})",
}


def fingerprint_source(source, file_name="cell"):
    """The fingerprint of the variable `value`, after `source` runs as a notebook cell does."""
    namespace = {"__name__": "__main__"}
    exec(compile(HEADER + source, file_name, "exec"), namespace)
    return compute_fingerprint(namespace["value"])


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_changed_definition_changes_the_fingerprint(template):
    assert fingerprint_source(template.format(2)) != fingerprint_source(template.format(3))


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_the_file_name_and_comments_do_not_change_the_fingerprint(template):
    source = template.format(2)
    assert fingerprint_source(f"# a comment\n\n{source}", "another cell") == fingerprint_source(source)


def test_a_function_of_a_users_module_is_part_of_the_fingerprint():
    module = ModuleType("my_helpers")

    def call_helper(x):
        return module.helper(x)

    module.helper = lambda x: x + 1
    original = compute_fingerprint(call_helper)
    module.helper = lambda x: x - 1
    assert compute_fingerprint(call_helper) != original


def test_a_device_array_has_the_fingerprint_of_its_values(xp):
    assert compute_fingerprint({"a": xp.asarray(np.arange(3))}) == compute_fingerprint({"a": np.arange(3)})


def test_objects_that_cannot_be_pickled_are_identified_by_type():
    first, second = (partial(print, threading.Lock()) for _ in range(2))
    assert compute_fingerprint(first) == compute_fingerprint(second)


def test_another_process_computes_the_same_fingerprint():
    script = (
        "from mfc_np import backbones, nn; from mfc_np.runtime.fingerprint import compute_fingerprint;"
        "print(compute_fingerprint((backbones.architecture('alexnet'), backbones.architecture('dinov2'), nn.lrn)))"
    )
    actual = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    assert actual == compute_fingerprint((backbones.architecture("alexnet"), backbones.architecture("dinov2"), nn.lrn))
