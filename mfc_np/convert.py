"""Convert a pretrained backbone to HDF5 in the cache (MFC_HOME), from its published download or from a local file."""

from collections.abc import Sequence
from pathlib import Path

from mfc_np import backbones
from mfc_np.cli import arguments
from mfc_np.cli.runner import run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.create_parser("mfc_np.convert", __doc__)
    parser.add_argument("backbone", choices=backbones.ARCHITECTURES)
    parser.add_argument("file", nargs="?", type=Path, help="a .onnx, .safetensors or .npz file (default: download)")
    args = parser.parse_args(argv)
    print(backbones.convert(args.backbone, args.file))
    return 0


if __name__ == "__main__":
    run_command(main)
