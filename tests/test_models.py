"""Loading and saving model files."""

import json
import re
from dataclasses import fields, replace

import h5py
import numpy as np
import pytest

import mfc_np
from benchmarks.seeded import make_seeded_model, make_seeded_trunk_weights
from mfc_np import MfcError, backbones, models
from mfc_np.runtime import storage
from tests.support.helpers import PHOTOS, ROOT, SMALL, assert_close
from tests.support.processes import run_python

CAT = PHOTOS / "cat.jpg"


@pytest.mark.parametrize("name", models.DETECTOR_REGISTRY)
def test_registry_entry_resolves(name):
    spec = models.DETECTOR_REGISTRY[name]
    assert spec.model_class.detector_type == name and callable(spec.train)
    assert set(spec.options) <= {field.name for field in fields(spec.recipe)}
    if spec.needs_backbone:
        spec.recipe.check_backbone(backbones.architecture(spec.backbone))


@pytest.mark.parametrize("name", models.DETECTOR_REGISTRY)
def test_load_imports_only_the_inference_code_of_its_detector(name):
    spec = models.DETECTOR_REGISTRY[name]
    path = models.list_pretrained_models()["resnet18" if name == "multifc" else name]
    script = """
import sys, mfc_np
from mfc_np import backbones, models
def stop_loading(*args, **kwargs):
    print(*sys.modules)
    sys.exit()
backbones.load = stop_loading  # all imports are done by then, and the test needs no download
stop_loading(mfc_np.load(sys.argv[1]))
"""
    modules = set(run_python("-c", script, path).stdout.split())
    base_packages = {"oquab": {"mfc_np.multifc"}, "faster-rcnn": {"mfc_np.baselines.fast_rcnn"}}.get(name, set())
    detector_packages = {other.package for other in models.DETECTOR_REGISTRY.values()}
    assert modules & detector_packages == {spec.package} | base_packages
    training_modules = [module for module in modules if re.match(r"mfc_np\..*(trainer|training\.loop)", module)]
    assert training_modules == []


def test_saved_model_keeps_its_attributes(tiny, tmp_path):
    expected = make_seeded_model(tiny, replace(SMALL, shapes=[(3, 6), (6, 3)], levels=1), class_count=2)
    expected.thresholds, expected.training = {"class 0": 0.001, "class 1": 1}, {"seed": 3}
    expected.tile_size, expected.object_sizes = 300, (12.0, 40.0)
    mfc_np.save(expected, tmp_path / "m.h5")
    actual = mfc_np.load(tmp_path / "m.h5")
    for name in ("classes", "settings", "thresholds", "training", "tile_size", "object_sizes"):
        assert getattr(actual, name) == getattr(expected, name)


def test_save_accepts_numpy_scalars(tiny, tmp_path):
    model = make_seeded_model(tiny, replace(SMALL, levels=np.int64(2)), class_count=1)
    model.thresholds, model.training = {"class 0": np.float32(0.25)}, {"seed": np.int64(1)}
    model.tile_size = np.int32(300)
    mfc_np.save(model, tmp_path / "m.h5")
    loaded = mfc_np.load(tmp_path / "m.h5")
    actual = loaded.settings.levels, loaded.thresholds, loaded.training, loaded.tile_size
    assert actual == (2, {"class 0": 0.25}, {"seed": 1}, 300)


def test_saving_a_loaded_model_keeps_its_results(model_file, tmp_path):
    model = mfc_np.load(model_file)
    mfc_np.save(model, tmp_path / "again.h5")
    assert mfc_np.load(tmp_path / "again.h5")(CAT, conf=0).to_dict() == model(CAT, conf=0).to_dict()


def test_save_keeps_values_that_overflow_float16(model_file):
    model = mfc_np.load(model_file)
    model.weights["fcB/bias"] = model.weights["fcB/bias"] + 1e6
    mfc_np.save(model, model_file)
    assert np.array_equal(mfc_np.load(model_file).weights["fcB/bias"], model.weights["fcB/bias"])


@pytest.mark.parametrize(
    ("edit_model", "message"),
    [
        (lambda model: model.weights.update({"fcB/bias": model.weights["fcB/bias"] * np.nan}), "fcB/bias holds NaN"),
        (lambda model: setattr(model, "tile_size", 7), "tile_size must be"),
        (lambda model: setattr(model, "object_sizes", ("large",)), "object_sizes must be"),
    ],
)
def test_model_that_would_not_load_does_not_replace_a_file(model_file, edit_model, message):
    model, expected = mfc_np.load(model_file), model_file.read_bytes()
    edit_model(model)
    with pytest.raises(MfcError, match=message):
        mfc_np.save(model, model_file)
    assert model_file.read_bytes() == expected


@pytest.mark.parametrize("name", ["notes.txt", "notes.h5", "notes", "home/backbones/tiny.h5"])
def test_save_does_not_replace_another_file_type(model_file, tmp_path, name):
    model, path = mfc_np.load(model_file), tmp_path / name
    if not path.exists():
        path.write_text("notes")
    expected = path.read_bytes()
    with pytest.raises(MfcError, match=path.name):
        mfc_np.save(model, path)
    assert path.read_bytes() == expected


@pytest.mark.parametrize("name", ["model.onnx", "model.pt", "model.npz"])
def test_save_rejects_the_suffix_of_another_format(model_file, tmp_path, name):
    with pytest.raises(MfcError, match=r"suffix must be \.h5"):
        mfc_np.save(mfc_np.load(model_file), tmp_path / name)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("name", ["empty.h5", "new/m.HDF5", "model"])
def test_save_accepts_a_new_or_empty_file(model_file, tmp_path, name):
    (tmp_path / "empty.h5").touch()
    mfc_np.save(mfc_np.load(model_file), tmp_path / name)
    assert storage.has_file_type(tmp_path / name, "model")


@pytest.mark.parametrize("version", [1, 2])
def test_files_of_a_released_format_give_their_recorded_result(tiny, version):
    directory = ROOT / "tests" / "fixtures" / "released"
    backbones.get_backbone_path("tiny").write_bytes((directory / f"tiny-trunk-{version}.h5").read_bytes())
    model, expected = (
        mfc_np.load(directory / f"model-{version}.h5"),
        json.loads((directory / "result.json").read_text()),
    )
    actual = model(CAT, conf=0)
    assert_close(actual.class_scores, [entry["score"] for entry in expected["classes"].values()], 1e-3)
    assert_close(actual.boxes[0], expected["detections"][0]["box"], 1e-3)
    assert (model.thresholds, model.object_sizes) == ({} if version == 1 else {"class 0": 0.25}, None)


def create_hdf5_editor(edit_file):
    def edit_path(path):
        with h5py.File(path, "r+") as file:
            edit_file(file)

    return edit_path


def create_metadata_editor(**changes):
    def edit_path(path):
        metadata, arrays = storage.read_hdf5(path, "model")
        storage.write_hdf5(path, "model", metadata | changes, arrays)

    return edit_path


def flip_one_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


CORRUPTIONS = {
    "empty": (lambda path: path.write_bytes(b""), "damaged"),
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged"),
    "one bit": (flip_one_bit, "damaged"),
    "renamed class": (lambda path: path.write_bytes(path.read_bytes().replace(b"class 1", b"class 7")), "damaged"),
    "missing array": (create_hdf5_editor(lambda file: file.pop("fcA/bias")), "damaged.*fcA/bias"),
    "not hdf5": (lambda path: path.write_bytes(CAT.read_bytes()), "not an mfc_np model"),
    "foreign": (create_hdf5_editor(lambda file: file.attrs.pop("mfc_np")), "another program"),
    "backbone": (lambda path: path.write_bytes(backbones.get_backbone_path("tiny").read_bytes()), "holds a backbone"),
    "newer format": (create_hdf5_editor(lambda file: file.attrs.modify("format_version", 99)), "upgrade mfc_np"),
    "newer detector": (create_metadata_editor(detector="detr"), "'detr'; upgrade mfc_np"),
    "unregistered backbone": (create_metadata_editor(backbone="mine"), "'mine'.*register_architecture"),
    "invalid object_sizes": (create_metadata_editor(object_sizes=12), "damaged.*object_sizes"),
    "invalid layer_probe": (create_metadata_editor(layer_probe="text"), "damaged"),
    "missing file": (lambda path: path.unlink(), "no such file"),
}


@pytest.mark.parametrize(("corrupt_file", "message"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_load_names_the_fault_of_a_file(model_file, corrupt_file, message):
    corrupt_file(model_file)
    with pytest.raises(MfcError, match=rf"seeded\.h5: .*{message}"):
        mfc_np.load(model_file)


def test_load_accepts_a_trunk_with_rounded_weights(model_file, tiny):
    expected = {name: array * np.float32(1.05) for name, array in make_seeded_trunk_weights(tiny).items()}
    backbones.save("tiny", expected, "rounded")
    assert np.array_equal(mfc_np.load(model_file).trunk.weights["conv1/weight"], expected["conv1/weight"])


def test_load_rejects_a_trunk_with_other_weights(model_file, tiny):
    backbones.save("tiny", make_seeded_trunk_weights(tiny, seed=5), "other")
    with pytest.raises(MfcError, match="trained on other tiny weights"):
        mfc_np.load(model_file)


def test_load_rejects_other_layers_under_the_same_backbone_name(model_file, tiny, monkeypatch):
    convolution, pool = tiny.top
    monkeypatch.setitem(backbones.ARCHITECTURES, "tiny", replace(tiny, top=(replace(convolution, relu=False), pool)))
    with pytest.raises(MfcError, match=r"seeded\.h5: trained on other layers .* registered as 'tiny'"):
        mfc_np.load(model_file)
