"""A model's accuracy when the trunk's weights differ a little from those that it was trained on."""

from collections.abc import Sequence

import numpy as np

import mfc_np
from experiments.common import METRIC_NAMES, add_evaluation_arguments, format_markdown_table, load_multifc
from mfc_np.backbones import Trunk
from mfc_np.cli import arguments
from mfc_np.cli.runner import run_command
from mfc_np.evaluation import evaluate


def add_weight_noise(trunk: Trunk, fraction: float) -> Trunk:
    """A copy of the trunk with normal noise on each kernel. Its root mean square is this fraction of the kernel's."""
    rng = np.random.default_rng(0)
    weights = dict(trunk.weights)
    for name, kernel in weights.items():
        if name.endswith("weight"):
            root_mean_square = np.sqrt((kernel**2).mean())
            weights[name] = kernel + fraction * root_mean_square * rng.standard_normal(kernel.shape, np.float32)
    return Trunk(trunk.architecture, weights, f"{trunk.digest} with noise {fraction}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.create_parser("experiments.trunk_noise", __doc__)
    add_evaluation_arguments(parser, default_model="alexnet")
    parser.add_argument("--noise", nargs="+", type=float, default=[0, 0.05], metavar="FRACTION")
    args = parser.parse_args(argv)
    model = load_multifc(args.model)
    dataset = mfc_np.read_dataset(args.data).subset(args.subset)

    original_trunk = model.trunk
    rows = []
    for fraction in args.noise:
        model.trunk = add_weight_noise(original_trunk, fraction)
        mean = evaluate(model, dataset).mean
        rows.append([f"{fraction:.1%}", *(mean[key] for key in METRIC_NAMES)])
    print(format_markdown_table(["noise in every layer", *METRIC_NAMES], rows))
    return 0


if __name__ == "__main__":
    run_command(main)
