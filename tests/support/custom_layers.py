"""A user's layer type, as docs/backbones.md defines it."""

from dataclasses import dataclass

from mfc_np.nn.conv import patches


@dataclass(frozen=True)
class AveragePool:
    kernel: int
    stride: int

    def forward(self, x):
        return patches(x, (self.kernel, self.kernel), self.stride).mean(axis=(3, 4))
