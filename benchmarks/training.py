"""Time a training step of the `resnet18` experts against the same step in PyTorch, on one seeded batch."""

from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.seeded import CASES, compute_relative_error, make_seeded_arrays
from benchmarks.timing import describe_machine, measure_median_seconds
from mfc_np import nn
from mfc_np.arrays import Array, get_backend, to_device, to_host
from mfc_np.multifc.blobs import scatter_add
from mfc_np.multifc.fast.blobs import PADDING, compute_blob_indices, gather_backward
from mfc_np.multifc.model import MultiFC
from mfc_np.multifc.recipes import DEFAULT, WEIGHT_DECAY
from mfc_np.multifc.training.backprop import Batch, loss_and_gradients
from mfc_np.multifc.training.samplers import MapSampler
from mfc_np.multifc.windows import sub_windows
from mfc_np.runtime import parallel
from mfc_np.training.loop import sum_gradients
from mfc_np.training.losses import BOX_LOSS_WEIGHT

MAP_SIZE = (10, 13)
CLASS_COUNT = 20
LEARNING_RATE = 1e-4
BACKBONE, SETTINGS = CASES["resnet18"]

type Inputs = tuple[Array, Array, Batch]
"""The cells, the blobs' cell indices and the targets."""


def make_seeded_inputs(item_count: int, rng: np.random.Generator, xp: ModuleType = np) -> Inputs:
    """Random windows on `item_count` maps. The dropout masks are all ones."""
    map_sizes, per_item = [MAP_SIZE] * item_count, MapSampler.windows_per_item
    windows = sub_windows(map_sizes, BACKBONE.blob)
    sampled = [rng.permutation(np.flatnonzero(windows.level == item))[:per_item] for item in range(item_count)]
    windows = windows[np.sort(np.concatenate(sampled))]
    indices = compute_blob_indices(windows, map_sizes, BACKBONE.blob)
    used_indices = np.unique(indices[indices != PADDING])
    indices = np.where(indices == PADDING, PADDING, np.searchsorted(used_indices, indices))
    cells = rng.standard_normal((len(used_indices), BACKBONE.count_channels(True)), np.float32)
    logits, offsets = (rng.standard_normal((len(indices), width), np.float32) for width in (CLASS_COUNT + 1, 4))
    masks = np.ones((len(indices), SETTINGS.fc6 + SETTINGS.fc_a), np.float32)
    counts = np.bincount(windows.shape, minlength=9).tolist()
    batch = Batch(counts, *map(xp.asarray, (nn.softmax(logits), offsets, masks)), MapSampler.items_per_step * per_item)
    return xp.asarray(cells), xp.asarray(indices), batch


def make_seeded_weights() -> dict[str, Array]:
    settings = replace(SETTINGS, context=False, refine=False)
    return make_seeded_arrays(MultiFC.get_weight_shapes(BACKBONE, settings, CLASS_COUNT))


def build_step(xp: ModuleType, scatter_add: Callable[[Array, Array, int], Array]) -> Callable[[], object]:
    """Our step. It ends by reading one updated weight, which waits for the device."""
    shard_count, rng = get_backend(xp).count_shards(MapSampler.shards_per_step), np.random.default_rng(0)
    shards = [make_seeded_inputs(MapSampler.items_per_step // shard_count, rng, xp) for _ in range(shard_count)]
    weights, optimizer = to_device(make_seeded_weights(), xp), nn.AdamW(WEIGHT_DECAY)

    def compute_shard_gradients(shard: Inputs) -> tuple[Array, dict[str, Array]]:
        cells, indices, batch = shard
        masks = nn.sample_dropout_mask(batch.masks.shape, DEFAULT.dropout, np.random.default_rng(0), xp)
        return loss_and_gradients(cells, indices, replace(batch, masks=masks), weights, scatter_add=scatter_add)

    def run_step() -> Array:
        with parallel.lock_device(xp):
            _, grads = sum_gradients(parallel.parallel_map(compute_shard_gradients, shards))
            optimizer.step(weights, grads, LEARNING_RATE, parallel.parallel_map)
            return to_host(weights["fc6/bias"][:1])

    return run_step


def build_torch_step(device: str, use_float16: bool = False) -> Callable[[], object]:
    """PyTorch's step, after checking that its float32 gradients agree with ours."""
    import torch
    from torch.nn import functional

    inputs = make_seeded_inputs(MapSampler.items_per_step, np.random.default_rng(0))
    host_weights, batch = make_seeded_weights(), inputs[2]
    weights = {name: torch.tensor(x, device=device, requires_grad=True) for name, x in host_weights.items()}
    host_arrays = *inputs[:2], batch.targets, batch.offsets
    cells, indices, targets, offsets = (torch.tensor(x, device=device) for x in host_arrays)

    def compute_loss(dropout: float) -> Any:
        projected = torch.addmm(weights["projection/bias"], cells, weights["projection/weight"])
        projected = functional.pad(projected, (0, 0, 0, 1))
        blobs = projected.index_select(0, indices.flatten() % len(projected)).reshape(len(indices), -1)
        fc6 = functional.dropout(torch.addmm(weights["fc6/bias"], blobs, weights["fc6/weight"]).relu(), dropout)
        layers = (weights[name].unbind() for name in ("fcA/weight", "fcA/bias", "fcB/weight", "fcB/bias"))
        outputs = torch.cat(
            [
                torch.addmm(b_bias, functional.dropout(torch.addmm(a_bias, x, a).relu(), dropout), b)
                for x, a, a_bias, b, b_bias in zip(fc6.split(batch.counts), *layers, strict=True)
            ]
        )
        box_losses = functional.smooth_l1_loss(outputs[:, -4:], offsets, reduction="none") * (1 - targets[:, -1:])
        return functional.cross_entropy(outputs[:, :-4], targets) + BOX_LOSS_WEIGHT * box_losses.sum() / len(targets)

    compute_loss(0).backward()
    for name, grad in loss_and_gradients(*inputs, host_weights)[1].items():
        assert compute_relative_error(grad, weights[name].grad.cpu().numpy()) < 1e-2, (
            f"the gradients of {name} disagree"
        )
    optimizer = torch.optim.AdamW(weights.values(), LEARNING_RATE, fused=True)

    def run_step() -> float:
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16, enabled=use_float16):
            loss = compute_loss(DEFAULT.dropout)
        loss.backward()
        optimizer.step()
        return float(weights["fc6/bias"][0].item())

    return run_step


def build_steps(xp: ModuleType = np, torch_device: str | None = "cpu") -> dict[str, Callable[[], object]]:
    """Each implementation's step. With `torch_device=None`, PyTorch is not imported."""
    steps = {"mfc_np": build_step(xp, gather_backward)}
    if not get_backend(xp).is_gpu:  # a GPU has only the plain form
        steps["mfc_np, plain"] = build_step(xp, scatter_add)
    if torch_device is not None:
        steps["torch"] = build_torch_step(torch_device)
    if torch_device == "cuda":
        steps["torch, float16"] = build_torch_step(torch_device, use_float16=True)
    return steps


def main() -> None:
    import torch

    from mfc_np.visualization.tables import format_table

    torch.set_num_threads(parallel.get_thread_count())
    rows = [[name, f"{1000 * seconds:.0f}"] for name, seconds in measure_median_seconds(build_steps(), 15).items()]
    print(format_table([[describe_machine(), "ms a step"], *rows]))


if __name__ == "__main__":
    main()
