"""The commands that put a finished ensemble to work."""

from pathlib import Path

from chexds.cli.execution import show
from chexds.cli.parser import Parser, positive
from chexds.data.options import RESIZES
from chexds.errors import ChexdsError


def predict(parser: Parser) -> None:
    """Give calibrated probabilities for image files, folders and archives, DICOM included."""
    parser.add("run", type=Path, metavar="RUN")
    parser.add("paths", type=Path, nargs="+", metavar="PATH")
    parser.add("--out", type=Path, required=True, metavar="FILE.csv")
    parser.add("--raw", action="store_true", help="give the uncalibrated scores, as in the run's test.csv")
    parser.add("--heatmaps", type=Path, metavar="DIR", help="draw heat maps over the images there")
    about = "those to draw (default: each image's likeliest three)"
    parser.add("--findings", nargs="+", default=[], metavar="NAME", help=about)
    about = "default: as in training, where possible"
    parser.add("--precision", choices=["auto", "bf16", "fp32"], default="auto", help=about)
    parser.add("--skip-bad", action="store_true", help="list the files that cannot be read, and do not fail for them")
    parser.add_trust()
    args = parser.parse()
    if args.findings and not args.heatmaps:
        raise ChexdsError("--findings chooses what to draw, and needs --heatmaps DIR.")
    from chexds.inference.outputs import predict_to_file

    predict_to_file(**vars(args), show=show)


def embed(parser: Parser) -> None:
    """Write the features of a backbone, or of each network of a run, to Parquet: a row per image."""
    parser.add("model", metavar="RUN_OR_BACKBONE", help="a run folder, or a backbone's name as in a config")
    parser.add("paths", type=Path, nargs="+", metavar="PATH")
    parser.add("--out", type=Path, required=True, metavar="FILE.parquet")
    parser.add("--precision", choices=["auto", "bf16", "fp32"], default="auto", help="default: as in training")
    parser.add("--skip-bad", action="store_true", help="list the files that cannot be read, and do not fail for them")
    parser.add_trust()
    add = parser.add_argument_group("for a backbone").add_argument
    add("--size", type=positive, help="side in pixels (default: 224)")
    add("--resize", choices=RESIZES, help="how an image that is not square becomes so (default: stretch)")
    add("--pretrained", metavar="FILE", help="its weights (default: the published ones)")
    arguments = vars(parser.parse())
    backbone = {name: value for name in ("size", "resize", "pretrained") if (value := arguments.pop(name))}
    from chexds.inference.embedding import embed_to_file

    embed_to_file(**arguments, backbone=backbone, show=show)


def export(parser: Parser) -> None:
    """Write the whole ensemble, with its normalisation and calibration, as an ONNX file or an MLflow model."""
    parser.add("run", type=Path, metavar="RUN")
    parser.add("--out", dest="onnx", type=Path, metavar="FILE.onnx")
    parser.add("--mlflow", type=Path, metavar="DIR", help="a folder for `mlflow models serve`")
    parser.add_trust()
    args = parser.parse()
    if not (args.onnx or args.mlflow) or (args.onnx and args.onnx.suffix != ".onnx"):
        raise ChexdsError("Give --out FILE.onnx, --mlflow DIR, or both.")
    from chexds.inference.outputs import export_run

    export_run(**vars(args), show=show)


def distill(parser: Parser) -> None:
    """Train one small network to give a finished ensemble's scores, in a run of its own with the same split."""
    parser.add("run", type=Path, metavar="RUN", help="the finished run that teaches")
    parser.add("--out", type=Path, required=True, metavar="RUN", help="the student's run folder")
    parser.add_shards("those of the teacher (default: where it trained from, or nearby)")
    parser.add("--backbone", default="resnet18.a1_in1k", help="the student's (default: %(default)s)")
    parser.add_overrides()
    parser.add_other_patients()
    parser.add_trust()
    args = parser.parse()
    from chexds.distillation import distill_run

    show(distill_run(**vars(args)))
