"""Multi-head attention (Vaswani et al., 2017)."""

import math

from mfc_np.arrays import Array, module_of
from mfc_np.nn.activations import softmax


def attention(query: Array, key: Array, value: Array, heads: int = 1) -> Array:
    """(T, C): for each of T queries, a weighted mean of the values. `query`, `key` and `value` are (T, C).

    A value's weight grows with the dot product of its key and the query. Each head does this separately, with its own
    `C / heads` channels.
    """
    head_size = query.shape[1] // heads
    outputs = []
    for head in range(heads):
        channels = slice(head * head_size, (head + 1) * head_size)
        scores = query[:, channels] @ key[:, channels].T / math.sqrt(head_size)
        outputs.append(softmax(scores) @ value[:, channels])
    return module_of(query).concatenate(outputs, axis=1)
