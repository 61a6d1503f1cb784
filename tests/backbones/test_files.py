"""Backbone files: imported weights against other runtimes, shared files, and downloads."""

import hashlib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import onnx
import pytest
from huggingface_hub.utils import hf_raise_for_status
from PIL import Image
from safetensors.numpy import save, save_file

from benchmarks.seeded import make_seeded_arrays, make_seeded_trunk_weights
from mfc_np import MfcError, backbones, convert, nn
from mfc_np.backbones import ConvNet, layers
from mfc_np.backbones.alexnet import ALEXNET
from mfc_np.backbones.dinov2 import DINOV2
from mfc_np.backbones.layers import Conv, Pool
from mfc_np.backbones.resnet import RESNET18, RESNET18_LAYER3
from mfc_np.multifc.neck import neck
from mfc_np.runtime import storage
from tests.support.helpers import PHOTOS, assert_close, get_shared_path, import_or_skip, skip_or_fail
from tests.support.trunks import compute_plain_maps

DATA = Path(__file__).parents[1] / "fixtures" / "backbone_files"


def load_cat_pixels(size):
    return np.asarray(Image.open(PHOTOS / "cat.jpg").resize((size, size)))[None]


@pytest.mark.parametrize("name", list(backbones.ARCHITECTURES))
def test_each_file_of_a_built_in_backbone_has_a_download(name):
    for file_name in backbones.architecture(name).file_names:
        assert len(backbones.architecture(file_name).pretrained.sha256) == 64


def test_dinov2_gives_the_values_that_hugging_faces_implementation_recorded():
    try:
        trunk = backbones.load("dinov2")
    except MfcError as error:
        skip_or_fail(str(error))
    recorded = np.load(DATA / "dinov2_transformers.npz")
    (maps,) = trunk([recorded["image"]], with_passthrough=True)
    assert_close(maps[..., ::8], recorded["maps"], 5e-4)
    assert_close(compute_plain_maps(DINOV2, trunk.weights, recorded["image"]), maps)


def test_a_backbone_file_of_version_0_1_gives_its_recorded_features(home, monkeypatch):
    body, top = (Conv("conv1", 3, 4, 4, 4), Pool(4, 4)), (Conv("conv2", 4, 6, 3, pad=1), Pool(2, 2))
    backbone = ConvNet("released", body, top, blob=1, input_size=32, mean=(120, 110, 100), fc_widths=(5, 4, 3))
    monkeypatch.setitem(backbones.ARCHITECTURES, "released", backbone)
    monkeypatch.setenv("MFC_BACKBONES", str(DATA))
    trunk, recorded = backbones.load("released", fc=True), np.load(DATA / "released_features.npz")
    assert set(trunk.weights) == set(backbone.get_weight_shapes(fc=True))
    assert trunk.weights_digest == storage.read_hdf5(DATA / "released.h5", "backbone")[0]["digest"]
    assert_close(trunk([recorded["image"]], with_passthrough=True)[0], recorded["maps"])


def test_shared_backbones_have_priority(tiny, home, tmp_path, monkeypatch):
    digest, shared_directory = backbones.load("tiny").digest, tmp_path / "class"
    (home / "backbones").rename(shared_directory)
    cached_path = backbones.save("tiny", make_seeded_trunk_weights(tiny, seed=1), "another seed")
    monkeypatch.setenv("MFC_BACKBONES", str(shared_directory))
    assert backbones.load("tiny").digest == digest
    assert backbones.get_backbone_path("resnet18").parent == cached_path.parent
    with pytest.raises(MfcError, match="unset MFC_BACKBONES"):
        backbones.save("tiny", make_seeded_trunk_weights(tiny, seed=2), "a third seed")


def test_a_missing_shared_directory_is_an_error(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MFC_BACKBONES", str(tmp_path / "misspelt"))
    with pytest.raises(MfcError, match=r"misspelt.*MFC_BACKBONES"):
        backbones.load("tiny")


@pytest.fixture(scope="module")
def alexnet_onnx_path(tmp_path_factory):
    """The ONNX Model Zoo's AlexNet graph, with the real convolutions and seeded fc layers, for 227 pixels."""
    real_weights = np.load(get_shared_path("alexnet/bvlc_alexnet_conv.npz"))
    model = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_bvlc_alexnet.onnx")
    graph, rng = model.graph, np.random.default_rng(0)
    shapes = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in list(graph.node):
        if node.op_type == "ConstantOfShape":
            name = node.output[0]
            value = (
                real_weights[name[:-2]]
                if name[:-2] in real_weights
                else (rng.random(shapes[node.input[0]], np.float32) - 0.5) / 50
            )
            graph.initializer.append(onnx.numpy_helper.from_array(value, name))
            graph.node.remove(node)
        for attribute in node.attribute:
            if node.op_type == "MaxPool" and attribute.name == "pads":
                attribute.ints[:] = [0] * 4
    (image,) = [value for value in graph.input if value.name not in shapes]
    image.type.tensor_type.shape.dim[2].dim_value = image.type.tensor_type.shape.dim[3].dim_value = 227
    model.ir_version = 4
    path = tmp_path_factory.mktemp("onnx") / "alexnet.onnx"
    onnx.save(model, path)
    yield path
    path.unlink()


def test_alexnet_from_onnx_agrees_with_onnx_runtime(home, alexnet_onnx_path):
    session = import_or_skip("onnxruntime").InferenceSession(alexnet_onnx_path)
    bgr = (load_cat_pixels(227)[..., ::-1] - np.float32([104.007, 116.669, 122.679])).transpose(0, 3, 1, 2)
    (expected,) = session.run(None, {session.get_inputs()[0].name: bgr})
    convert.main(["alexnet", str(alexnet_onnx_path)])
    trunk = backbones.load("alexnet", fc=True)
    (maps,) = trunk([load_cat_pixels(227)])
    logits = nn.linear(neck(maps, trunk.weights), trunk.weights["fc8/weight"], trunk.weights["fc8/bias"])
    assert expected.max() > 10 * expected.min()
    assert_close(nn.softmax(logits), expected)


def test_alexnets_convolutions_from_an_npz_file_equal_those_from_onnx(home, alexnet_onnx_path):
    convert.main(["alexnet", str(alexnet_onnx_path)])
    expected = backbones.load("alexnet").digest
    convert.main(["alexnet", str(get_shared_path("alexnet/bvlc_alexnet_conv.npz"))])
    assert backbones.load("alexnet").digest == expected


def test_fc_layers_that_the_file_lacks_are_refused(tiny):
    backbones.save("tiny", make_seeded_trunk_weights(tiny), "seeded")
    with pytest.raises(MfcError, match="no fc6 and fc7"):
        backbones.load("tiny", fc=True)


def test_the_papers_recipe_trains_on_the_full_alexnet_file(home, alexnet_onnx_path, tmp_path):
    from mfc_np import load, train
    from tests.support.helpers import draw_scenes

    convert.main(["alexnet", str(alexnet_onnx_path)])
    options = ["--recipe", "paper", "--scales", "3", "--steps", "2", "--holdout", "0", "--out", str(tmp_path / "m.h5")]
    assert train.main(["--data", str(draw_scenes(tmp_path / "data", 2)), *options]) == 0
    model = load(tmp_path / "m.h5")
    assert {name: x.shape for name, x in model.weights.items() if "weight" in name} == {
        "fcA/weight": (9, 4096, 2048),
        "fcB/weight": (9, 2048, 3),
    }
    assert model(PHOTOS / "cat.jpg", levels=1).points.shape == (2, 2)
    (tmp_path / "m.h5").unlink()


@pytest.fixture(scope="module")
def timm_tensors():
    """Seeded ResNet-18 tensors under timm's names, with their batch norms."""
    tensors = {}
    for seed, conv in enumerate(layers.iter_convolutions(RESNET18.layers)):
        norm = conv.name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        tensors[f"{conv.name}.weight"] = (
            make_seeded_arrays({"weight": conv.weight_shape}, seed)["weight"].transpose(3, 2, 0, 1).copy()
        )
        noise = np.random.default_rng(seed).random((4, conv.out_channels), np.float32)
        parts = {
            "weight": noise[0] + 0.5,
            "bias": noise[1] - 0.5,
            "running_mean": noise[2] - 0.5,
            "running_var": noise[3] + 0.5,
        }
        tensors |= {f"{norm}.{part}": value for part, value in parts.items()}
    return tensors


def test_resnet_with_folded_batch_norms_agrees_with_pytorch(home, tmp_path, timm_tensors):
    torch = import_or_skip("torch")
    functional, tensors = torch.nn.functional, {name: torch.from_numpy(x) for name, x in timm_tensors.items()}

    def apply_conv_and_norm(x, conv, norm, stride):
        weight = tensors[f"{conv}.weight"]
        x = functional.conv2d(x, weight, None, stride, weight.shape[2] // 2)
        return functional.batch_norm(
            x, *(tensors[f"{norm}.{p}"] for p in ("running_mean", "running_var", "weight", "bias"))
        )

    x = torch.from_numpy(
        np.float32((load_cat_pixels(96) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    ).permute(0, 3, 1, 2)
    x = functional.max_pool2d(apply_conv_and_norm(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, index in np.ndindex(4, 2):
        block, stride = f"layer{stage + 1}.{index}", 2 if stage and not index else 1
        y = apply_conv_and_norm(
            apply_conv_and_norm(x, f"{block}.conv1", f"{block}.bn1", stride).relu(), f"{block}.conv2", f"{block}.bn2", 1
        )
        x = (
            y + (x if stride == 1 else apply_conv_and_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2))
        ).relu()

    save_file(timm_tensors, tmp_path / "model.safetensors")
    backbones.convert("resnet18", tmp_path / "model.safetensors")
    assert_close(backbones.load("resnet18")([load_cat_pixels(96)])[0], x.permute(0, 2, 3, 1))


@pytest.fixture
def hub(monkeypatch, timm_tensors):
    """A hub that serves the seeded ResNet-18, and the list of requests that it got."""
    requests = []

    def serve(repository, file, local_dir, **options):
        requests.append((repository, options["revision"]))
        local_dir.mkdir()
        save_file(timm_tensors, Path(local_dir, file))
        return Path(local_dir, file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", serve)
    return requests


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """An empty Hugging Face cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def seeded_download(monkeypatch, timm_tensors):
    """ResNet-18's expected checksum is that of the seeded file."""
    pretrained = replace(RESNET18.pretrained, sha256=hashlib.sha256(save(timm_tensors)).hexdigest())
    monkeypatch.setitem(backbones.ARCHITECTURES, "resnet18", replace(RESNET18, pretrained=pretrained))


def test_the_weights_are_downloaded_once(home, hub, seeded_download):
    backbones.load("resnet18-layer3")
    backbones.load("resnet18")
    assert hub == [("timm/resnet18.a1_in1k", RESNET18.pretrained.revision)]


def test_a_download_leaves_only_the_converted_file(home, hub, seeded_download):
    backbones.load("resnet18")
    assert list((home / "backbones").iterdir()) == [home / "backbones/resnet18.h5"]


def test_a_download_with_the_wrong_checksum_is_discarded(home, hub):
    with pytest.raises(MfcError, match="wrong checksum"):
        backbones.load("resnet18")
    assert list((home / "backbones").iterdir()) == []


def test_a_refused_download_reports_the_status_with_the_remedy(home, monkeypatch):
    def raise_forbidden(*args, **options):
        http = huggingface_hub.utils.httpx
        hf_raise_for_status(http.Response(403, request=http.Request("GET", "http://localhost/file")))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_forbidden)
    expected = (
        r"localhost answered with HTTP 403 Forbidden\nGet https://.* mfc_np\.convert alexnet bvlcalexnet-12\.onnx"
    )
    with pytest.raises(MfcError, match=expected):
        backbones.load("alexnet")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.onnx", "not a readable"),
        ("a.npz", "not a readable"),
        ("a.safetensors", "not a readable"),
        ("a.pth", "expected a"),
    ],
)
def test_a_file_that_is_not_weights_is_refused(home, tmp_path, name, cause):
    (tmp_path / name).write_text("<html>Sign in</html>")
    with pytest.raises(MfcError, match=f"{name}: {cause}"):
        backbones.convert("alexnet", tmp_path / name)


def test_the_wrong_network_does_not_replace_the_installed_one(home, tmp_path, timm_tensors):
    path = backbones.save("alexnet", make_seeded_trunk_weights(ALEXNET), "seeded")
    before = path.read_bytes()
    save_file(timm_tensors, tmp_path / "model.safetensors")
    for name in ("alexnet", "resnet50"):
        with pytest.raises(MfcError, match=f"does not contain {name}"):
            backbones.convert(name, tmp_path / "model.safetensors")
    assert path.read_bytes() == before


def test_a_damaged_backbone_says_how_to_replace_it(tiny):
    path = backbones.get_backbone_path("tiny")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(MfcError, match=r"damaged.*\n.*mfc_np\.convert tiny"):
        backbones.load("tiny")


def test_converting_a_derived_backbone_writes_the_file_that_it_reads(home, tmp_path, timm_tensors):
    save_file(timm_tensors, tmp_path / "model.safetensors")
    backbones.convert("resnet18-layer3", tmp_path / "model.safetensors")
    assert [path.name for path in (home / "backbones").iterdir()] == ["resnet18.h5"]
    assert backbones.load("resnet18").weights.keys() == RESNET18.get_weight_shapes(fc=False).keys()


def test_a_derived_backbone_loads_only_its_arrays_from_each_file(tiny, tiny_vit, monkeypatch):
    stages = tiny.body[:1], tiny.body[1:2], tiny.body[2:]
    joint = replace(backbones.architecture("resnet18-dinov2"), name="joint", stages=stages, transformer=tiny_vit)
    monkeypatch.setitem(backbones.ARCHITECTURES, "joint", replace(joint, weights_from=("tiny", "tiny-vit")))
    expected = dict(backbones.load("tiny").weights) | dict(backbones.load("tiny-vit").weights)
    del expected["conv3/weight"], expected["conv3/bias"]
    np.testing.assert_equal(dict(backbones.load("joint").weights), expected)


def test_saving_a_derived_backbone_is_refused(home):
    with pytest.raises(MfcError, match="reads the weights of resnet18"):
        backbones.save("resnet18-layer3", make_seeded_trunk_weights(RESNET18_LAYER3), "seeded")
    assert not backbones.get_backbone_path("resnet18").exists()


def test_one_file_is_refused_for_a_backbone_that_reads_two(home, tmp_path):
    with pytest.raises(MfcError, match="convert resnet18 and dinov2 separately"):
        backbones.convert("resnet18-dinov2", tmp_path / "model.safetensors")


def test_saving_incomplete_weights_keeps_the_installed_file(tiny):
    expected = backbones.get_backbone_path("tiny").read_bytes()
    with pytest.raises(MfcError, match="conv1/weight"):
        backbones.save("tiny", {}, "empty")
    assert backbones.get_backbone_path("tiny").read_bytes() == expected


@pytest.mark.parametrize("is_intact", [True, False])
def test_an_intact_file_in_the_hub_cache_needs_no_download(
    home, hub, hub_cache, seeded_download, timm_tensors, is_intact
):
    path = hub_cache / "models--timm--resnet18.a1_in1k/snapshots" / RESNET18.pretrained.revision / "model.safetensors"
    path.parent.mkdir(parents=True)
    path.write_bytes(save(timm_tensors) if is_intact else b"truncated")
    backbones.load("resnet18")
    assert len(hub) == (0 if is_intact else 1)
    assert path.exists()


@pytest.mark.parametrize(("endpoint", "expected"), [("", False), ("http://localhost", None)])
def test_only_a_mirror_is_sent_the_users_token(home, monkeypatch, endpoint, expected):
    download = mock.Mock(side_effect=OSError)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    with pytest.raises(MfcError):
        backbones.load("resnet18")
    assert download.call_args.kwargs["token"] is expected
