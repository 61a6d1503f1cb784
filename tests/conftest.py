"""Devices, caches and small models for the tests."""

import os
import re
import sys

import pytest
from hypothesis import HealthCheck, settings

import mfc_np
from benchmarks.seeded import make_seeded_model, make_seeded_trunk_weights
from mfc_np import backbones, defaults
from mfc_np.arrays import get_backend, get_device_module
from tests.support import strict_cupy
from tests.support.helpers import SMALL, TINY, TINY_VIT, skip_or_fail

settings.register_profile(
    "quick", max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=1000, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption(
        "--skip-missing-packages", action="store_true", help="skip a test that imports a package that is not installed"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on CuPy itself, and so needs a GPU")


def skip_if_package_is_missing(config, report):
    """With --skip-missing-packages, turn a failure to import a third-party package into a skip."""
    if report.failed and config.getoption("--skip-missing-packages"):
        match = re.search(r"ModuleNotFoundError: No module named '(\w+)'", str(report.longrepr))
        if match:
            report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"{match[1]} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skip_if_package_is_missing(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skip_if_package_is_missing(collector.config, (yield))


def list_devices():
    try:
        get_device_module("gpu")
    except mfc_np.MfcError:
        return ["numpy", "strict"]
    return ["numpy", "strict", pytest.param("cupy", marks=pytest.mark.gpu)]


@pytest.fixture
def strict(monkeypatch):
    """The strict stand-in, installed as `cupy`."""
    monkeypatch.setitem(sys.modules, "cupy", strict_cupy)
    return strict_cupy


@pytest.fixture(params=list_devices())
def xp(request):
    """NumPy, the strict stand-in and, where there is a GPU, CuPy."""
    if request.param == "strict":
        return request.getfixturevalue("strict")
    return get_device_module("cpu" if request.param == "numpy" else "gpu")


@pytest.fixture
def device(xp):
    return get_backend(xp).device


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty MFC_HOME."""
    monkeypatch.setenv("MFC_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def tiny(home, monkeypatch):
    """A very small backbone with seeded weights, installed as "tiny"."""
    monkeypatch.setitem(backbones.ARCHITECTURES, "tiny", TINY)
    backbones.save("tiny", make_seeded_trunk_weights(TINY, fc=True), "seeded")
    return TINY


@pytest.fixture
def tiny_vit(home, monkeypatch):
    """A very small transformer with seeded weights, installed as "tiny-vit"."""
    monkeypatch.setitem(backbones.ARCHITECTURES, "tiny-vit", TINY_VIT)
    backbones.save("tiny-vit", make_seeded_trunk_weights(TINY_VIT), "seeded")
    return TINY_VIT


@pytest.fixture
def model_file(tiny, tmp_path):
    """A model file of three classes with seeded weights."""
    mfc_np.save(make_seeded_model(tiny, SMALL, class_count=3), tmp_path / "seeded.h5")
    return tmp_path / "seeded.h5"


@pytest.fixture(scope="session")
def shipped():
    """The default model, on its real backbone."""
    try:
        backbones.load(defaults.MODEL)
    except mfc_np.MfcError as error:
        skip_or_fail(str(error))
    return mfc_np.load()
