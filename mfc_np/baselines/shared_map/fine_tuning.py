"""Backpropagation into the last block of a convolutional trunk."""

from collections.abc import Callable, Mapping

from mfc_np.arrays import Array, Arrays
from mfc_np.backbones import Architecture, ConvNet, Trunk, fast
from mfc_np.backbones.backprop import backward, trace_forward
from mfc_np.backbones.layers import Layer, Pool, iter_convolutions
from mfc_np.errors import MfcError
from mfc_np.nn.padding import crop_padded

type Layers = tuple[Layer, ...]


def split_layers(backbone: Architecture) -> tuple[Layers, Layers, Layers]:
    """The layers that stay frozen, the layers of the body that are fine-tuned, and the top, which always is.

    The body is fine-tuned only if the top has no weights, as in VGG16. Then it is the part after its last pooling.
    """
    if not isinstance(backbone, ConvNet):
        raise MfcError(
            f"{backbone.name} has no backward pass, so it cannot be fine-tuned; use a convolutional backbone"
        )
    if any(iter_convolutions(backbone.top)):
        return backbone.body, (), backbone.top
    start = max(index for index, layer in enumerate(backbone.body) if isinstance(layer, Pool)) + 1
    return backbone.body[:start], backbone.body[start:], backbone.top


def get_last_block(backbone: Architecture) -> Layers:
    """The layers that can be fine-tuned."""
    _, body, top = split_layers(backbone)
    return body + top


def fine_map_backward(grad: Array, backbone: Architecture) -> tuple[Array, Array]:
    """The gradients for the final map and for the intermediate map, given the gradient for a `to_fine_map`.

    Each cell of the final map was copied to 2 x 2 positions, so it gets the sum of their gradients.
    """
    _, rows, columns, _ = grad.shape
    channel_count = backbone.count_channels()
    copies = grad[..., :channel_count].reshape(1, rows // 2, 2, columns // 2, 2, channel_count)
    return copies.sum(axis=(2, 4)), grad[..., channel_count:]


def compute_tunable_map(
    trunk: Trunk, weights: Mapping[str, Array], canvas: Array
) -> tuple[Array, Callable[[Array], Arrays]]:
    """The fine map of (H, W, 3) bytes with these weights in the last block, and its backward pass.

    The backward pass is a function from the map's gradient to the gradients of the block's weights.
    """
    backbone = trunk.architecture
    frozen, body, top = split_layers(backbone)
    image = trunk.preprocess(trunk.xp.asarray(canvas[None]))
    (x,) = fast.forward(frozen, trunk.prepared_weights, [image])
    body_trace = trace_forward(body, weights, x)
    intermediate_map = body_trace[-1]
    top_trace = trace_forward(top, weights, intermediate_map)
    final_map = top_trace[-1]

    def backpropagate(grad: Array) -> Arrays:
        grad_final, grad_intermediate = fine_map_backward(grad, backbone)
        grad_from_top, top_grads = backward(top, weights, top_trace, grad_final)
        # The fine map omits an odd last row or column.
        grad_intermediate = crop_padded(grad_intermediate, 0, 0, *intermediate_map.shape[1:3])
        _, body_grads = backward(body, weights, body_trace, grad_from_top + grad_intermediate)
        return top_grads | body_grads

    return backbone.to_fine_map(backbone.passthrough(final_map, intermediate_map)), backpropagate
