"""Score a run, a run on new images, or anyone's prediction file, with 95% intervals from resampling patients."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chexds import command
from chexds.errors import ChexdsError


def evaluate(args: argparse.Namespace) -> None:
    if not args.labels if args.images else args.class_map or args.skip_bad:
        raise ChexdsError("Give --images and --labels together. --class-map and --skip-bad need both.")
    if not args.source.exists():
        raise ChexdsError(f"{args.source} does not exist. Give a run folder or a prediction file.")
    title, result = _of_run(args) if args.source.is_dir() else _of_file(args)

    from chexds.evaluation.wording import assessment_text
    from chexds.storage import json_text

    print(json_text(result).rstrip() if args.json else assessment_text(result, title))


def _of_file(args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    if not args.labels or args.images or args.sensitivity:
        raise ChexdsError("A prediction file needs --labels, and takes neither --images nor --sensitivity.")

    from chexds.data.label_files import read_label_file
    from chexds.data.panel import read_scored
    from chexds.evaluation.assessment import assess

    panel = read_scored(read_label_file(args.labels, command.reading(args)), {"test": [args.source]})["test"]
    return str(args.source), assess(panel.labels, panel.scores[0], None, args.by, args.resamples)


def _of_run(args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    if not args.images and (args.labels or command.flags(command.reading(args))):
        raise ChexdsError(f"A run has its own labels. Add --images, or score {args.source}/ensemble/test.csv.")

    from chexds.evaluation.assessment import assess
    from chexds.evaluation.page import assess_run
    from chexds.evaluation.scored import Scored
    from chexds.experiment.run_folder import RunFolder

    scored = Scored(RunFolder(args.source))
    if not args.images:
        result = assess_run(scored, args.by, args.sensitivity, resamples=args.resamples)
        return f"{args.source}, calibrated, on the test set of the split {result['split']}", result

    from chexds.inference.external import score_external

    options = command.sharding(args), command.reading(args)
    labels, raw, left_out = score_external(scored, args.images, args.labels, args.class_map, args.by, *options)
    calibration, classes = scored.calibration(args.sensitivity), scored.results["classes"]
    scores = calibration.apply(raw)[:, [classes.index(name) for name in labels.classes]]
    result = assess(labels, scores, dict(zip(classes, calibration.thresholds, strict=True)), args.by, args.resamples)
    unlabelled = [name for name in classes if name not in labels.classes]
    if unlabelled:
        print(f"warning: the labels have no class for {', '.join(unlabelled)}. See --class-map.", file=sys.stderr)
    if left_out:
        print(f"warning: {len(left_out):,} bad image(s) were left out. --json lists them.", file=sys.stderr)
    result |= {"threshold_rule": calibration.rule(), "left_out": left_out, "unlabelled": unlabelled}
    return f"{args.source}, calibrated, on {args.labels}", result


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="chexds evaluate", description=__doc__)
    add = parser.add_argument
    add("source", type=Path, metavar="RUN_OR_CSV")
    add("--labels", type=Path, metavar="FILE", help="for a prediction file, or for --images")
    add("--by", action="extend", nargs="+", default=[], metavar="COLUMN", help="such as sex, age or view")
    add("--sensitivity", type=command.share, metavar="SHARE", help="choose thresholds for this, on the validation set")
    command.add_resampling(parser, 1000)
    command.add_images(parser, required=False)
    add("--class-map", type=Path, metavar="FILE", help="two columns: a class of the labels, and the run's name for it")
    command.add_reading(parser)
    command.execute(parser, evaluate, argv)
