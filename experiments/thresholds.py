"""Give a trained model its thresholds, chosen on images that it was not trained on. Its arrays stay as they are."""

from collections.abc import Sequence
from pathlib import Path

import mfc_np
from experiments.common import parse_positive_integer
from mfc_np.cli import arguments
from mfc_np.cli.runner import run_command
from mfc_np.data import splits
from mfc_np.evaluation import evaluate
from mfc_np.metrics import training_digests


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.create_parser("experiments.thresholds", __doc__)
    parser.add_argument("model", type=Path, metavar="FILE", help="the model file, which is rewritten")
    parser.add_argument("--data", action="append", required=True, metavar="PATH")
    parser.add_argument("--split", metavar="NAME")
    parser.add_argument("--subset", type=parse_positive_integer, metavar="N", help="only N images, always the same")
    args = parser.parse_args(argv)

    model = mfc_np.load(args.model)
    dataset, _ = splits.read_evaluation_split(args.data, args.split, args.subset)
    digests = (sample.digest for sample in dataset.samples)
    if trained_on_count := training_digests.count_known_digests(model.training.get("seen", ""), digests):
        raise mfc_np.MfcError(f"{args.model}: it was trained on {trained_on_count} of these images; choose others")
    print(evaluate(model, dataset, choose_thresholds=True))
    mfc_np.save(model, args.model)
    return 0


if __name__ == "__main__":
    run_command(main)
