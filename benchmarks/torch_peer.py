"""The same network in PyTorch, as a competent user would write it, and through it in ONNX Runtime."""

import io
import warnings
from functools import lru_cache, partial
from itertools import product

import numpy as np
import torch
from torch import nn

from benchmarks.torch_layers import (
    ConvTrunk,
    RuntimeAttention,
    TransformerBlock,
    TransformerTrunk,
    attention,
    build_linear,
    to_tensor,
)
from mfc_np.detector import Options
from mfc_np.features.resampling import build_grids
from mfc_np.multifc.fast.blobs import compute_blob_indices
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.pyramid import level_cells_to_map
from mfc_np.multifc.windows import sub_windows


@lru_cache(1)
def build_head_layers(model: MultiFC, device: str, dtype):
    """fc7, if there is one, and the nine experts. They are large, so a model's networks of one dtype share them."""
    neck, weights = model.neck_weights, model.weights
    fc7 = nn.Identity()
    if "fc7/weight" in neck:
        fc7 = nn.Sequential(build_linear(neck["fc7/weight"], neck["fc7/bias"]), nn.ReLU(inplace=True))
    experts = nn.ModuleList()
    for expert_index in range(9):
        fc_a, fc_b = (
            build_linear(weights[f"{name}/weight"][expert_index], weights[f"{name}/bias"][expert_index])
            for name in ("fcA", "fcB")
        )
        experts.append(nn.Sequential(fc_a, nn.ReLU(inplace=True), fc_b))
    return fc7, experts


class Head(nn.Module):
    """From (N, cells, C) to (N, windows, outputs). Blobs are gathered by one index, or fc6 is `nested` like ours."""

    def __init__(self, model: MultiFC, map_sizes, nested: bool, device: str, dtype):
        super().__init__()
        blob, neck = model.trunk.architecture.blob, model.neck_weights
        windows = sub_windows(map_sizes, blob)
        index = compute_blob_indices(windows, map_sizes, blob) % (
            sum(rows * columns for rows, columns in map_sizes) + 1
        )
        self.nested, self.counts = nested, np.bincount(windows.shape).tolist()

        self.fc7, self.experts = build_head_layers(model, device, dtype)
        if not nested:
            self.fc6 = build_linear(neck["fc6/weight"], neck["fc6/bias"])
            self.register_buffer("index", to_tensor(index.ravel()))
            return
        kernel, bias = neck["fc6/weight"].reshape(blob, blob, -1, len(neck["fc6/bias"])), neck["fc6/bias"]
        self.parts, core_cells = nn.ModuleList(), []
        for shape, (y, x) in enumerate(product((slice(1, -1), slice(0, 1), slice(-1, None)), repeat=2)):
            shape_indices = index[windows.shape == shape]
            core_cells.append(shape_indices[:, 1, 1])  # nested windows share the first cell of their core
            self.parts.append(build_linear(kernel[y, x].reshape(-1, len(bias)), bias * (shape == 0)))
            self.register_buffer(f"cells{shape}", to_tensor(shape_indices[:, y, x].ravel()))
            for name, smaller in (("narrower", shape - 1 if shape % 3 else -1), ("shorter", shape - 3)):
                if smaller >= 0:
                    self.register_buffer(
                        f"{name}{shape}", to_tensor(np.searchsorted(core_cells[smaller], core_cells[shape]))
                    )

    def forward(self, cells):
        cells = nn.functional.pad(cells, (0, 0, 0, 1))
        if self.nested:
            fc6 = [
                part(cells.index_select(1, getattr(self, f"cells{shape}")).reshape(len(cells), self.counts[shape], -1))
                for shape, part in enumerate(self.parts)
            ]
            for name, step, shapes in (("narrower", 1, (1, 2, 4, 5, 7, 8)), ("shorter", 3, range(3, 9))):
                for shape in shapes:
                    fc6[shape] = fc6[shape] + fc6[shape - step].index_select(1, getattr(self, f"{name}{shape}"))
            shared = torch.cat(fc6, 1)
        else:
            shared = self.fc6(cells.index_select(1, self.index).reshape(len(cells), sum(self.counts), -1))
        by_shape = self.fc7(shared.relu_()).split(self.counts, 1)
        return torch.cat([expert(x) for expert, x in zip(self.experts, by_shape, strict=True)], 1)


class Resampling(nn.Module):
    """From a one-pass backbone's (N, cells, C) to the cells of one level. The grids are made before any timing."""

    def __init__(self, level, backbone, map_size):
        super().__init__()
        rows, columns = level.map_size(backbone)
        grids = build_grids(
            level_cells_to_map(np.array([[0, 0, columns, rows]]), level, backbone, map_size), (rows, columns), map_size
        )
        self.register_buffer("y_weights", to_tensor(grids.y_weights[0]))
        self.register_buffer("x_weights", to_tensor(grids.x_weights[0]))

    def forward(self, cells):
        batch_size, _, channels = cells.shape
        rows = self.y_weights @ cells.reshape(batch_size, self.y_weights.shape[1], -1)
        return (self.x_weights @ rows.reshape(batch_size, len(self.y_weights), -1, channels)).flatten(1, 2)


class Network(nn.Module):
    """From each canvas's (N, H, W, 3) bytes to (N, windows, outputs)."""

    def __init__(self, model: MultiFC, canvases, nested: bool, layout, device: str = "cpu", dtype=torch.float32):
        super().__init__()
        backbone, weights, passthrough = model.trunk.architecture, model.trunk.weights, model.settings.uses_passthrough
        sizes = [tuple(map(backbone.count_cells, canvas.shape[1:3])) for canvas in canvases]
        self.resampling = nn.ModuleList()
        if backbone.one_pass:
            self.trunk = TransformerTrunk(backbone, weights, passthrough, sizes[0])
            levels = model.plan_levels(canvases[0].shape[2:0:-1], Options())
            self.resampling.extend(Resampling(level, backbone, sizes[0]) for level in levels)
            sizes = [level.map_size(backbone) for level in levels]
        else:
            self.trunk = ConvTrunk(backbone, weights, passthrough)
        self.projection = nn.Identity()
        if model.settings.uses_projection:
            self.projection = build_linear(model.weights["projection/weight"], model.weights["projection/bias"])
        self.head, self.layout = Head(model, sizes, nested, device, dtype), layout
        self.register_buffer("mean", torch.tensor(backbone.mean))
        self.to(device, dtype, memory_format=layout).eval().requires_grad_(False)

    def forward(self, *canvases):
        images = [(canvas.to(self.mean.dtype) - self.mean).permute(0, 3, 1, 2) for canvas in canvases]
        cells = torch.cat([self.trunk(x.contiguous(memory_format=self.layout)) for x in images], 1)
        cells = self.projection(cells)
        if self.resampling:
            cells = torch.cat([resample(cells) for resample in self.resampling], 1)
        return self.head(cells)


def build_torch_runners(
    model: MultiFC, canvases, nested: bool, device: str = "cpu", compiled: bool = False, dtype=torch.float32
):
    """Functions that run the network in PyTorch on canvases of these sizes, from host to host. The fastest is the peer.

    With `compiled`, one of them is `torch.compile` with frozen weights. Its first call takes some tens of seconds.
    """

    def build_runner(network):
        @torch.inference_mode()
        def run(canvases):
            return network(*(to_tensor(canvas).to(device) for canvas in canvases)).float().cpu().numpy()

        return run

    build_network = partial(Network, model, canvases, nested, device=device, dtype=dtype)
    runners = {
        "channels first": build_runner(build_network(torch.contiguous_format)),
        "channels last": build_runner(build_network(torch.channels_last)),
    }
    if compiled:
        torch.compiler.reset()  # it compiles one class only a few times, and then silently stops compiling
        network = torch.compile(build_network(torch.channels_last), dynamic=False, options={"freezing": True})
        runners["compiled"] = build_runner(network)
    return runners


def build_onnx_runners(model: MultiFC, canvases, nested: bool, thread_count: int):
    """Functions that run the network in ONNX Runtime, with all its graph optimisations. The fastest is the peer."""
    network = Network(model, canvases, nested, torch.contiguous_format)
    forms = {"as exported": attention}
    if model.trunk.architecture.one_pass:
        forms["fused attention"] = RuntimeAttention.apply
    runners = {}
    for name, form in forms.items():
        for block in network.modules():
            if isinstance(block, TransformerBlock):
                block.attention = form
        runners[name] = _build_session_runner(network, canvases, thread_count)
    return runners


def _build_session_runner(network: Network, canvases, thread_count: int):
    import onnxruntime

    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, tuple(map(to_tensor, canvases)), file, opset_version=20, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 3
    session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    return lambda canvases: session.run(None, dict(zip(names, canvases, strict=True)))[0]
