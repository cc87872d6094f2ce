"""Say whether two models differ by more than noise. One run compares its ensemble with simpler choices."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from chexds import command
from chexds.errors import ChexdsError

MODEL_HELP = "a run, RUN:MEMBER, RUN:mean, RUN:best, or a prediction file"


def compare_models(args: argparse.Namespace) -> None:
    from chexds.evaluation.comparison import compare
    from chexds.evaluation.operands import check_label_flags, line_up
    from chexds.evaluation.page import usual_comparisons
    from chexds.evaluation.scored import Scored
    from chexds.evaluation.wording import comparison_text
    from chexds.experiment.run_folder import RunFolder
    from chexds.storage import json_text

    results = []
    if args.second:
        labels, scores = line_up([args.first, args.second], args.labels, command.reading(args))
        results = [compare(labels, scores, args.resamples)]
    elif (run := Path(args.first)).is_dir():
        check_label_flags(False, args.labels, command.reading(args))
        results = usual_comparisons(Scored(RunFolder(run)), args.resamples)
    if not results:
        raise ChexdsError("Give two models, or one run that has several members.")
    print(
        json_text(results[0] if args.second else results).rstrip()
        if args.json
        else "\n\n\n".join(map(comparison_text, results))
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="chexds compare", description=__doc__)
    parser.add_argument("first", metavar="A", help=MODEL_HELP)
    parser.add_argument("second", metavar="B", nargs="?")
    parser.add_argument("--labels", type=Path, metavar="FILE", help="for prediction files")
    command.add_resampling(parser, 2000)
    command.add_reading(parser)
    command.execute(parser, compare_models, argv)
