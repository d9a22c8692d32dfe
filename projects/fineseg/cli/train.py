"""Train a model, on its config's data or on your own dataset.

A run stores its options. To resume one, pass MODEL, --data or --work-dir, and --resume.
"""

import argparse
import shlex

from fineseg.cli import options
from fineseg.utils.concurrency import is_main_rank

_LEADING_METRICS = ("IoU", "Dice", "mIoU", "mDice")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    options.add_run_arguments(parser)
    parser.add_argument("--resume", action="store_true", help="continue from the last checkpoint")
    parser.add_argument(
        "--amp", action="store_true", help="mixed precision on a GPU, even if amp=False"
    )
    parser.add_argument(
        "--compile",
        action="store_true",
        help="compile the training step: takes minutes, then trains faster on a GPU",
    )
    parser.add_argument(
        "--from", dest="load_from", metavar="WEIGHTS", help="fine-tune these weights"
    )
    options.add_data_root_arguments(parser)
    options.add_training_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from fineseg.apis.train import train_model
    from fineseg.catalog import find_config

    result = train_model(**options.get_keywords(args))
    if not is_main_rank(args.launcher):
        return
    print(
        f"The run is complete after {result.steps} steps. To extend it, pass --resume with more "
        "--steps."
    )
    for path, step, scores in (
        (result.best_weights, result.best_step, result.best_scores),
        (result.final_weights, result.steps, result.final_scores),
    ):
        if path:
            suffix = f", from step {step}: {_format_scores(scores)}" if scores else ""
            print(f"Wrote {path}{suffix}")
    if weights := result.best_weights or result.final_weights:
        data_root = result.data_root
        test_arguments = (
            [weights, "--data", data_root] if data_root else [find_config(args.model), weights]
        )
        print("Next:")
        print(f"  fineseg test {shlex.join(map(str, test_arguments))} --report report.html")
        print(f"  fineseg predict {shlex.quote(str(weights))} IMAGES -o results")


def _format_scores(scores: dict[str, float]) -> str:
    names = sorted(scores.keys() - {"val_cross_entropy"}, key=[*_LEADING_METRICS, *scores].index)
    return ", ".join(f"{name} {scores[name]:.{3 if scores[name] <= 1 else 1}f}" for name in names)
