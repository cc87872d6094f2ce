"""The commands that ensemble, score and report."""

import argparse
import signal
from pathlib import Path

import chexds
from chexds.cli.execution import show
from chexds.cli.parser import Parser, given, positive
from chexds.data.options import LabelOptions
from chexds.errors import ChexdsError
from chexds.storage import json_text


def ensemble(parser: Parser) -> None:
    """Fit ensemble weights on validation predictions by differential evolution, and score them on the test set."""
    parser.add("run", nargs="?", type=Path, metavar="RUN", help="a run folder")
    parser.add("--members", nargs="+", metavar="NAME", help="the run's members to use (default: all)")
    about = "the ensemble to write (default: the config's, or weighted); best chooses by cross-validation"
    parser.add("--method", choices=["weighted", "mean", "stacking", "best"], help=about)
    parser.add("--compare", action="store_true", help="fit all three methods, and cross-validate them")
    about = "move the weights from equal only as far as held-out patients support (default: the run's, or yes)"
    parser.add("--shrink", action=argparse.BooleanOptionalAction, help=about)
    parser.add("--per-class", action="store_true", help="give each class its own weights, near the shared ones")
    add = parser.add_argument_group("instead of a run, anyone's predictions").add_argument
    add("--labels", type=Path, metavar="FILE")
    add("--val", nargs="+", type=Path, metavar="CSV", help="a file per member")
    add("--test", nargs="+", type=Path, metavar="CSV", help="a file per member, in the same order")
    add("--out", type=Path, metavar="DIR")
    parser.add_label_options(scores=True)
    args = parser.parse()
    for_files, options = [args.labels, args.val, args.test, args.out], given(LabelOptions, args)
    if any(for_files) or options if args.run else args.members or not all(for_files):
        raise ChexdsError("Give either a run folder, or all of --labels, --val, --test and --out.")
    from chexds.ensembling.fitting import Ensemble, ensemble_files, ensemble_repeats

    changes = given(Ensemble, args) | ({} if args.shrink is None else {"shrink": args.shrink})
    if args.run:
        return ensemble_repeats(args.run, args.members, changes, show)
    show(ensemble_files(args.labels, LabelOptions(**options), args.val, args.test, args.out, Ensemble(**changes)))


def evaluate(parser: Parser) -> None:
    """Score a run, a run on new images, or anyone's prediction file, with patient-level bootstrap intervals."""
    parser.add("source", type=Path, metavar="RUN_OR_CSV")
    parser.add("--labels", type=Path, metavar="FILE", help="for a prediction file, or for --images")
    parser.add("--by", action="extend", nargs="+", default=[], metavar="COLUMN", help="such as sex, age or view")
    parser.add("--sensitivity", type=float, metavar="SHARE", help="choose thresholds for this, on the validation set")
    parser.add_per()
    parser.add_bootstrap(1000)
    parser.add_images(required=False)
    about = "two columns: a class of the labels, and the run's name for it"
    parser.add("--class-map", type=Path, metavar="FILE", help=about)
    parser.add(
        "--boxes", type=Path, metavar="FILE", help="score the heat maps against these, on --images or the test set"
    )
    about = "the side, or WIDTHxHEIGHT, in which the boxes are measured (default: each image's own)"
    parser.add("--box-size", metavar="SIZE", help=about)
    parser.add_shards("for --boxes on the test set, if the run's shards have moved")
    parser.add_trust()
    parser.add_same_patients()
    parser.add_label_options(scores=True)
    as_json = (arguments := vars(parser.parse())).pop("json")
    result = chexds.evaluate(**arguments)
    show(json_text(result.to_dict()).rstrip() if as_json else result)


def compare(parser: Parser) -> None:
    """Say whether two models differ by more than noise. One run compares its ensemble with simpler choices."""
    parser.add("first", metavar="A", help="a run, RUN:MEMBER, RUN:mean, RUN:best, or a prediction file")
    parser.add("second", metavar="B", nargs="?")
    parser.add("--labels", type=Path, metavar="FILE", help="for prediction files")
    parser.add_per()
    parser.add_bootstrap(2000)
    parser.add_label_options(scores=True)
    as_json = (arguments := vars(parser.parse())).pop("json")
    result = chexds.compare(**arguments)
    if isinstance(result, list):
        show(json_text([pair.to_dict() for pair in result]).rstrip() if as_json else "\n\n\n".join(map(str, result)))
    else:
        show(json_text(result.to_dict()).rstrip() if as_json else result)


def report(parser: Parser) -> None:
    """Write a run's report.html, tables (CSV, Markdown, LaTeX) and figures (PNG, PDF) again."""
    parser.add("run", type=Path, metavar="RUN")
    parser.add("--beside", nargs="+", type=Path, default=[], metavar="RUN", help="other runs to show in the tables")
    args = parser.parse()
    from chexds.reporting.report import report_repeats

    report_repeats(args.run, args.beside, show)


def review(parser: Parser) -> None:
    """Look at a run's worst misses and false alarms, with their images and heat maps, and mark doubtful labels.

    The page is on loopback, and needs the token in its address. Marks are kept in RUN/review/marks.csv.
    """
    parser.add("run", type=Path, metavar="RUN")
    parser.add_shards("the run's, if they have moved")
    parser.add("--port", type=positive, help="default: any that is free")
    parser.add_trust()
    args = parser.parse()
    from chexds.review.server import serve

    serve(args.run, args.shards, args.port or 0, args.trust_code, show)


def paper(parser: Parser) -> None:
    """Write a paper's results section for one run or several, as LaTeX and Word, with figures and a CLAIM checklist.

    The first run is the main model, and the others are compared with it.
    """
    parser.add("runs", type=Path, nargs="+", metavar="RUN")
    parser.add("--out", type=Path, required=True, metavar="DIR")
    parser.add(
        "--names", nargs="+", metavar="NAME", help="what the paper calls the runs (default: their folders' names)"
    )
    args = parser.parse()
    from chexds.manuscript import write_manuscript

    show(write_manuscript(args.runs, args.out, args.names))


def track(parser: Parser) -> None:
    """Bring MLflow up to date with a run folder. MLFLOW_TRACKING_URI selects a server."""
    parser.add("run", type=Path, metavar="RUN")
    args = parser.parse()
    from chexds.reporting.mlflow_follower import track_repeats

    show(track_repeats(args.run))


def ui(parser: Parser) -> None:
    """Open MLflow on run folders, wherever they now are. It listens on loopback, and follows runs that go on."""
    parser.add("runs", type=Path, nargs="+", metavar="RUN")
    parser.add("--port", type=positive, default=5000, help="default: %(default)s")
    args = parser.parse()
    from chexds.reporting.mlflow_ui import serve

    signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))  # The server ends with its terminal.
    serve(args.runs, args.port, show)
