"""A backbone with its weights: canvases in, feature maps out."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from mfc_np import nn
from mfc_np.arrays import Array, Arrays, get_backend, get_device_module, to_host, upload
from mfc_np.backbones import architectures
from mfc_np.backbones.base import SIGNATURE_WIDTH, Architecture
from mfc_np.backbones.files import compute_weights_digest, read_weights
from mfc_np.errors import MfcError
from mfc_np.nn.weights import Weights
from mfc_np.runtime.fingerprint import compute_fingerprint
from mfc_np.runtime.parallel import parallel_map


class Trunk:
    """An architecture and its pretrained weights on one device."""

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Array], digest: str | None = None, xp: ModuleType = np
    ) -> None:
        """`digest` identifies `weights`. Leave it out, and it is computed from them when it is first needed."""
        self.xp = xp
        self._weights = Weights(weights, xp)
        self.architecture = architecture
        if digest is not None:
            self._weights.get_derived("digest", lambda: digest)

    @property
    def architecture(self) -> Architecture:
        """The layers. Assigning another architecture runs the same weights through it."""
        return self._architecture

    @architecture.setter
    def architecture(self, architecture: Architecture) -> None:
        arrays = self._weights.on_device
        for name, shape in architecture.get_weight_shapes(fc=False).items():
            if name not in arrays or arrays[name].shape != shape:
                raise MfcError(f"{architecture.name} needs {name} of shape {shape}, which the weights do not have")
        self._architecture = architecture
        self._mean = self.xp.asarray(np.array(architecture.mean, np.float32))
        self._weights.clear_derived()

    @property
    def weights(self) -> Weights:
        """The named arrays. Replace one with `trunk.weights[name] = array`, or all with `trunk.weights = {...}`."""
        return self._weights

    @weights.setter
    def weights(self, arrays: Mapping[str, Array]) -> None:
        missing_names = [name for name in self._weights if name not in arrays]
        if missing_names:
            raise MfcError(f"the new weights have no {missing_names[0]}; to replace only some, use weights.update(...)")
        replacement = copy.copy(self._weights)
        replacement.update(arrays)
        self._weights = replacement

    @property
    def weights_digest(self) -> str:
        """The SHA-256 of the weights that the feature maps depend on."""
        return self.weights.get_derived("digest", lambda: compute_weights_digest(self.architecture, self.weights))

    @property
    def digest(self) -> str:
        """A hash of all that the feature maps depend on. It is part of the keys of cached features and checkpoints.

        It is computed at each access, in some milliseconds, because a user's layer can read a global variable.
        """
        return compute_fingerprint((self.weights_digest, compute_architecture_fingerprint(self.architecture)))

    @property
    def prepared_weights(self) -> Arrays:
        """The weights in the form that `architecture.fast_forward` uses."""
        weights = self.weights
        return weights.get_derived("prepared", lambda: self.architecture.prepare_weights(dict(weights.on_device)))

    def get_signature(self) -> Array:
        """(layers, 64) on the host: the first weights of each layer.

        A model file stores them, because heads on other weights would give wrong results without any error.
        """
        arrays = self.weights.on_device
        rows = [arrays[name].ravel()[:SIGNATURE_WIDTH] for name in self.architecture.get_signature_names()]
        return to_host(self.xp.stack(rows))

    def estimate_peak_bytes(self, pixel_count: int) -> int:
        """An upper estimate of the device memory for one image whose largest canvas has `pixel_count` pixels."""
        return self.architecture.estimate_peak_bytes(pixel_count, get_backend(self.xp).is_gpu)

    def preprocess(self, canvases: Array) -> Array:
        """(N, H, W, 3) RGB bytes as the first layer's float32 input."""
        batch_size, height, width, _ = canvases.shape
        rows = canvases.reshape(batch_size, height, width * 3)  # NumPy is slow along an axis of length 3
        return (rows - self.xp.tile(self._mean, width)).reshape(canvases.shape)

    def __call__(
        self, canvases: Sequence[Array], with_passthrough: bool = False, tuned_weights: Arrays | None = None
    ) -> list[Array]:
        """The (N, rows, columns, C) feature maps of each (N, H, W, 3) stack of RGB bytes on the host.

        The stacks may differ in size. They go to the device in one copy and through each layer together.
        `tuned_weights` replaces some layers' weights, and must be the result of `fast.prepare_weights`.
        """
        weights = self.prepared_weights | (tuned_weights or {})
        inputs = parallel_map(self.preprocess, upload(canvases, self.xp))
        map_pairs = self.architecture.fast_forward(weights, inputs)
        if with_passthrough:
            return [self.architecture.passthrough(*pair) for pair in map_pairs]
        return [final_map for final_map, _ in map_pairs]

    def __copy__(self) -> "Trunk":
        """A trunk whose weights and architecture can be replaced without changing this one's."""
        trunk = object.__new__(type(self))
        vars(trunk).update(vars(self), _weights=copy.copy(self._weights))
        return trunk

    def __deepcopy__(self, memo: dict[int, Any]) -> "Trunk":
        return self.__copy__()

    def require_reloadable(self) -> None:
        """Raise an error unless `load(architecture.name)` gives this trunk. A model file stores only that name."""
        if self.weights.edited:
            raise MfcError("a model file does not hold the trunk, so the edits to the trunk would be lost")
        name = self.architecture.name
        registered = architectures.architecture(name)
        actual = replace(self.architecture, weights_from=registered.weights_from)  # registering fills in that field
        if compute_fingerprint(actual) != compute_fingerprint(registered):
            raise MfcError(
                f"the trunk's architecture is not the one that is registered as {name!r}, which the model file would "
                "load; give it a new name, and call backbones.register_architecture(model.trunk.architecture)"
            )

    def check_unedited(self) -> None:
        """Raise an error if another process, which loads the backbone's file, would get other weights."""
        if self.weights.edited:
            raise MfcError("a trunk with edited weights cannot be sent to another process; run it without a cluster")

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster's workers are sent the architecture. Each reads the weights from the file on its machine."""
        self.check_unedited()
        device, fc = get_backend(self.xp).device, "fc6/weight" in self.weights
        return _load_on_worker, (self.architecture, device, fc, self.weights_digest)


def compute_architecture_fingerprint(architecture: Architecture) -> str:
    """A hash of the architecture's fields, its layers' code, and the `nn` functions and constants that it uses."""
    return compute_fingerprint((architecture, *(getattr(nn, name) for name in sorted(architecture.operation_names))))


def load(name: str, xp: ModuleType = np, fc: bool = False) -> Trunk:
    """The named trunk, downloaded and converted on first use. With `fc` it has its pretrained fc6, fc7 and fc8."""
    architecture = architectures.architecture(name)
    if fc and not architecture.fc_widths:
        choices = " or ".join(other.name for other in architectures.ARCHITECTURES.values() if other.fc_widths)
        raise MfcError(f"{name} has no fc6 and fc7 to transfer; use {choices}")
    return Trunk(architecture, read_weights(architecture, fc), xp=xp)


_worker_trunks: dict[tuple[str, str, bool, str], Trunk] = {}
"""The trunk that this process unpickled last, so that each task does not read and prepare the weights again."""


def _load_on_worker(architecture: Architecture, device: str, fc: bool, weights_digest: str) -> Trunk:
    key = compute_architecture_fingerprint(architecture), device, fc, weights_digest
    if (trunk := _worker_trunks.get(key)) is None or trunk.weights.edited:
        trunk = Trunk(architecture, read_weights(architecture, fc), xp=get_device_module(device))
        if trunk.weights_digest != weights_digest:
            raise MfcError(f"a worker has other {architecture.name} weights; give all machines the same MFC_HOME")
        _worker_trunks.clear()
        _worker_trunks[key] = trunk
    return trunk
