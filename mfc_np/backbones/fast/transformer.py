"""A faster `Transformer.forward` with the same result.

`prepare` moves into the weights everything that is linear: the layer norms' centring, gains and biases, the scale of
the attention scores, and GELU's constants. On the CPU, the cores divide each image's tokens.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise

import numpy as np
from numpy.lib.introspect import opt_func_info

from mfc_np import nn
from mfc_np.arrays import Array, Arrays, module_of, with_gpu_form
from mfc_np.backbones.fast.scratch import get_scratch
from mfc_np.nn.activations import GELU_COEFFICIENTS, GELU_MAX_SQUARE
from mfc_np.nn.conv import patches
from mfc_np.nn.fast import panels
from mfc_np.nn.norms import LAYER_NORM_EPSILON
from mfc_np.runtime.parallel import parallel_map

MAX_SHARD_TOKENS = 400
"""The maximum number of tokens that go through a block together. Each shard reads all the block's weights again."""

GELU_CHUNK_TOKENS = 80
"""GELU takes this many tokens at a time, so that its steps stay in the cache."""

MAX_GROUP_SCORES = 300_000
"""Attention takes as many heads at a time as have this many scores. With fewer calls, threads wait less for the GIL."""

MAX_SAFE_SCORE = 60
"""If each query's largest score is between this and its negative, the softmax need not subtract that score first."""

# With z = GELU_SCALE * x, the polynomial in `nn.gelu` is z * (GELU_PEAK - (z * z - GELU_SHIFT) ** 2).
GELU_SCALE = (-GELU_COEFFICIENTS[2]) ** (1 / 5)
GELU_SHIFT = GELU_COEFFICIENTS[1] / GELU_SCALE**3 / 2
GELU_PEAK = GELU_COEFFICIENTS[0] / GELU_SCALE + GELU_SHIFT**2


def prepare_weights(weights: Arrays, block_count: int, head_count: int) -> Arrays:
    """The weights for `forward`. Every vector that is added to a token has mean 0, so the tokens have too."""
    kernel = weights["patches/weight"]
    prepared = {
        "patches/panels": panels.pack_weight(_center(kernel.reshape(-1, kernel.shape[3]))),
        "positions": _center(weights["positions"] + weights["patches/bias"]),
        "class_token": _center(weights["class_token"]),
    }
    names = [f"block{block_number}" for block_number in range(1, block_count + 1)]
    for block in parallel_map(partial(_prepare_block, weights, head_count), names):
        prepared |= block
    return weights | prepared


@with_gpu_form(lambda qkv, head_size: qkv)
def _split_by_head(qkv: Array, head_size: int) -> Array:
    """The weight as a matrix for each head, so that a head's outputs are contiguous. A GPU keeps one matrix."""
    return qkv.reshape(len(qkv), -1, head_size).swapaxes(0, 1)


def _prepare_block(weights: Arrays, head_count: int, name: str) -> Arrays:
    xp = module_of(weights["positions"])

    def fold_norm(norm: str, layer: str, scale: float = 1) -> Array:
        """The layer's (width + 1, outputs) weight for the result of `_normalize`. The last row is the bias."""
        weight = weights[f"{name}.{layer}/weight"]
        bias = weights[f"{name}.{norm}/bias"] @ weight + weights[f"{name}.{layer}/bias"]
        gain = weights[f"{name}.{norm}/gain"] * scale
        return xp.concatenate([gain[:, None] * weight, bias[None] * scale])

    head_size = weights["positions"].shape[2] // head_count
    query = fold_norm("norm1", "query", 1 / math.sqrt(head_size))
    qkv = xp.concatenate([query, fold_norm("norm1", "key"), fold_norm("norm1", "value")], axis=1)
    return {
        f"{name}.qkv/panels": panels.pack_weight(_split_by_head(qkv, head_size)),
        f"{name}.output/panels": panels.pack_weight(_center(weights[f"{name}.output/weight"])),
        f"{name}.output/bias": _center(weights[f"{name}.output/bias"]),
        f"{name}.fc1/panels": panels.pack_weight(fold_norm("norm2", "fc1", GELU_SCALE)),
        f"{name}.fc2/panels": panels.pack_weight(_center(weights[f"{name}.fc2/weight"]) * (0.5 / GELU_SCALE)),
        f"{name}.fc2/bias": _center(weights[f"{name}.fc2/bias"]),
    }


def forward(
    weights: Arrays, inputs: Sequence[Array], block_count: int, head_count: int, intermediate_block: int
) -> list[tuple[Array, Array]]:
    """The final and the intermediate map of each (N, H, W, 3) input."""
    results = []
    for x in inputs:
        tokens, shape = _embed(weights, x)
        maps = []
        for block_numbers in (range(1, intermediate_block + 1), range(intermediate_block + 1, block_count + 1)):
            names = [f"block{block_number}" for block_number in block_numbers]
            _run_blocks(tokens, weights, names, head_count)
            maps.append(_to_feature_map(weights, tokens).reshape(shape))
        intermediate_map, final_map = maps
        results.append((final_map, intermediate_map))
    return results


def _embed(weights: Arrays, x: Array) -> tuple[Array, tuple[int, ...]]:
    """The (N, T, width) tokens of the images, and the shape of their maps."""
    xp = module_of(x)
    patch_size, _, _, width = weights["patches/weight"].shape
    view = patches(x, (patch_size, patch_size), patch_size)
    batch_size, rows, columns = view.shape[:3]
    embedded = xp.empty((batch_size * rows * columns, width), x.dtype)
    tasks = [
        partial(panels.matmul_packed, view.reshape(len(embedded), -1), weights["patches/panels"], embedded),
        partial(nn.resize_bicubic, weights["positions"], rows, columns),
    ]
    _, positions = parallel_map(lambda task: task(), tasks)
    tokens = xp.empty((batch_size, 1 + rows * columns, width), x.dtype)
    tokens[:, :1] = weights["class_token"]
    xp.add(embedded.reshape(batch_size, -1, width), positions.reshape(-1, width), out=tokens[:, 1:])
    return tokens, (batch_size, rows, columns, width)


def _to_feature_map(weights: Arrays, tokens: Array) -> Array:
    """The patches' tokens after the final layer norm."""
    out = tokens[:, 1:] / _compute_deviation(tokens[:, 1:])
    out *= weights["norm/gain"]
    out += weights["norm/bias"]
    return out


def _run_blocks_on_gpu(tokens: Array, weights: Arrays, names: Sequence[str], head_count: int) -> None:
    """Take (N, T, width) tokens through these blocks, in place. All the images and heads share each operation."""
    xp = module_of(tokens)
    batch_size, token_count, width = tokens.shape
    flat = tokens.reshape(-1, width)
    normalized = xp.ones((len(flat), width + 1), flat.dtype)
    temporary = xp.empty_like(flat)
    for name in names:
        qkv = _normalize(flat, normalized) @ weights[f"{name}.qkv/panels"][0, 0]
        query, key, value = qkv.reshape(batch_size, token_count, 3, head_count, -1).transpose(2, 0, 3, 1, 4)
        scores = query @ key.transpose(0, 1, 3, 2)
        scores -= scores.max(axis=3, keepdims=True)
        xp.exp(scores, out=scores)
        by_head = temporary.reshape(batch_size, token_count, head_count, -1).transpose(0, 2, 1, 3)
        xp.divide(scores @ value, scores.sum(axis=3, keepdims=True), out=by_head)
        _add_linear(weights, f"{name}.output", temporary, flat, xp.empty_like(flat))
        hidden = _normalize(flat, normalized) @ weights[f"{name}.fc1/panels"][0, 0]
        _gelu_in_place(hidden, xp.empty_like(hidden))
        _add_linear(weights, f"{name}.fc2", hidden, flat, temporary)


@with_gpu_form(_run_blocks_on_gpu)
def _run_blocks(tokens: Array, weights: Arrays, names: Sequence[str], head_count: int) -> None:
    """Take (N, T, width) tokens through these blocks, in place, one image at a time."""
    parallel_map(partial(_run_blocks_on_image, weights, names, head_count), tokens)


def _run_blocks_on_image(weights: Arrays, names: Sequence[str], head_count: int, tokens: Array) -> None:
    """Take one image's (T, width) tokens through these blocks, in place.

    Attention needs all the keys and values, so the shards synchronise once in each block. One shard may write
    the next block's while another still reads this block's, so there are two of each array.
    """
    token_count, width = tokens.shape
    shard_count = 2 * math.ceil(token_count / MAX_SHARD_TOKENS / 2)  # even, and the same on every machine
    edges = np.linspace(0, token_count, min(shard_count, token_count) + 1).astype(int).tolist()
    shards = [slice(start, stop) for start, stop in pairwise(edges)]
    qkv = get_scratch("qkv", (2, 3, head_count, token_count, width // head_count), tokens.dtype)
    transposed_keys = get_scratch(
        "keys", (2, head_count, width // head_count, _align_length(token_count)), tokens.dtype
    )
    transposed_keys[..., token_count:] = 0

    def run_step(index: int, shard: slice) -> None:
        """Finish the block before this index, and start the block with this index."""
        shard_tokens = tokens[shard]
        normalized = get_scratch("normalized", (len(shard_tokens), _align_length(width + 1)), shard_tokens.dtype)[
            :, : width + 1
        ]
        normalized[:, -1] = 1
        if index > 0:
            query, _, value = qkv[(index - 1) % 2]
            attended = _attend(query[:, shard], transposed_keys[(index - 1) % 2], value)
            _finish_block(weights, names[index - 1], attended, shard_tokens, normalized)
        if index < len(names):
            out = qkv[index % 2].reshape(3 * head_count, token_count, -1)[:, shard]
            panels.matmul_packed(_normalize(shard_tokens, normalized), weights[f"{names[index]}.qkv/panels"], out)
            transposed_keys[index % 2, :, :, shard] = qkv[index % 2, 1, :, shard].swapaxes(1, 2)

    for index in range(len(names) + 1):
        parallel_map(partial(run_step, index), shards)


def _finish_block(weights: Arrays, name: str, attended: Array, tokens: Array, normalized: Array) -> None:
    """Add to the tokens the block's output for the result of its attention, and then that of its fc layers."""
    temporary = get_scratch("temporary", tokens.shape, tokens.dtype)
    hidden = get_scratch("hidden", (len(tokens), 4 * tokens.shape[1]), tokens.dtype)
    _add_linear(weights, f"{name}.output", attended, tokens, temporary)
    panels.matmul_packed(_normalize(tokens, normalized), weights[f"{name}.fc1/panels"], hidden)
    for rows in np.array_split(hidden, math.ceil(len(hidden) / GELU_CHUNK_TOKENS)):
        _gelu_in_place(rows, get_scratch("scores", rows.shape, tokens.dtype))
    _add_linear(weights, f"{name}.fc2", hidden, tokens, temporary)


def _align_length(length: int) -> int:
    """`length`, rounded up so that every row of float32 values starts at the start of a cache line."""
    return math.ceil(length / 16) * 16


def _attend(query: Array, key: Array, value: Array) -> Array:
    """(M, width) for (heads, M, D) queries, (heads, D, T or more) keys and (heads, T, D) values.

    It takes a group of heads at a time, whose scores stay in the cache. The softmax's division comes last.
    """
    head_count, rows, head_size = query.shape
    token_count = value.shape[1]
    group_size = min(head_count, max(1, MAX_GROUP_SCORES // (rows * key.shape[2])))
    buffer = get_scratch("scores", (group_size, rows, key.shape[2]), query.dtype)
    out = get_scratch("attended", (rows, head_count, head_size), query.dtype)
    ones = np.ones(token_count, query.dtype)
    sums = np.empty((head_count, rows), query.dtype)
    for start in range(0, head_count, group_size):
        heads, padded = slice(start, start + group_size), buffer[: head_count - start]
        scores = panels.matmul_packed(query[heads], key[heads, None, None], padded)[..., :token_count]
        if _has_unsafe_scores(padded):
            for head_scores in filter(_has_unsafe_scores, scores):
                head_scores -= head_scores.max(axis=1, keepdims=True)
        np.exp(padded, out=padded)
        np.matmul(scores, ones, out=sums[heads])
        panels.matmul_packed(scores, value[heads, None, None], out.swapaxes(0, 1)[heads])
    out /= sums.T[:, :, None]
    return out.reshape(rows, head_count * head_size)


def _has_unsafe_scores(scores: Array) -> bool:
    """Whether a query's largest score may be beyond `MAX_SAFE_SCORE`. Its first score is a lower bound for it."""
    return bool(scores.max() > MAX_SAFE_SCORE or scores[..., 0].min() < -MAX_SAFE_SCORE)


def _add_linear(weights: Arrays, layer: str, x: Array, tokens: Array, temporary: Array) -> None:
    """Add the layer's output for `x` to the tokens."""
    tokens += panels.matmul_packed(x, weights[f"{layer}/panels"], temporary)
    tokens += weights[f"{layer}/bias"]


def _normalize(tokens: Array, out: Array) -> Array:
    """`out`, whose last column stays 1, after its others are set to the tokens divided by their deviation."""
    module_of(tokens).divide(tokens, _compute_deviation(tokens), out=out[:, :-1])
    return out


@with_gpu_form(lambda tokens: (tokens * tokens).mean(axis=-1, keepdims=True))
def _compute_variance(tokens: Array) -> Array:
    """(..., 1): the variance of each token, whose mean is already 0. CuPy has no `vecdot`."""
    return np.vecdot(tokens, tokens)[..., None] / tokens.shape[-1]


def _compute_deviation(tokens: Array) -> Array:
    """(..., 1): the standard deviation of each token."""
    return module_of(tokens).sqrt(_compute_variance(tokens) + LAYER_NORM_EPSILON)


def _gelu_in_place(z: Array, temporary: Array) -> None:
    """Turn `z = GELU_SCALE * x` into `2 * GELU_SCALE * gelu(x)`."""
    xp = module_of(z)
    y = xp.multiply(z, z, out=temporary)
    y.clip(0, GELU_MAX_SQUARE * GELU_SCALE**2, out=y)
    y -= GELU_SHIFT
    y *= y
    xp.subtract(GELU_PEAK, y, out=y)
    y *= z
    _apply_shifted_tanh(y)
    z *= y


def _apply_tanh_plus_one(y: Array) -> None:
    module_of(y).tanh(y, out=y)
    y += 1


@with_gpu_form(_apply_tanh_plus_one)
def _apply_shifted_tanh(y: Array) -> None:
    """Set `y` to `1 + tanh(y)`, which is `2 / (1 + exp(-2 y))`."""
    if not is_tanh_slow():
        _apply_tanh_plus_one(y)
        return
    y *= -2
    with np.errstate(over="ignore"):  # an infinite divisor gives the right result, 0
        np.exp(y, out=y)
    y += 1
    np.divide(2, y, out=y)


@cache
def is_tanh_slow() -> bool:
    """Whether NumPy uses its AVX2 code for `tanh`, which takes twice as long as that for `exp`."""
    forms = opt_func_info("^tanh$", "float32").get("tanh", {})
    return any(form["current"] == "X86_V3" for form in forms.values())


def _center(x: Array) -> Array:
    return x - x.mean(axis=-1, keepdims=True)
