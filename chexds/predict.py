"""Give calibrated probabilities for image files, folders and archives, DICOM included."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from chexds import command
from chexds.errors import ChexdsError, refuse, suggestion


def predict(args: argparse.Namespace) -> None:
    from chexds.data.predictions import write_predictions
    from chexds.data.sources import Sources
    from chexds.data.tables import plain
    from chexds.evaluation.scored import Scored
    from chexds.experiment.run_folder import RunFolder
    from chexds.inference.card import card_of

    card = card_of(Scored(RunFolder(args.run)))
    Sources.require(args.paths)
    _prepare(args.out, args.run, card.classes)
    known = [plain(name) for name in card.classes]
    unknown = [f'"{name}".{suggestion(name, card.classes)}' for name in args.findings if plain(name) not in known]
    refuse("--findings names classes that the run does not have", unknown)
    if args.heatmaps:
        args.heatmaps.mkdir(parents=True, exist_ok=True)

    from chexds.inference.model import Model
    from chexds.training import hardware

    model = Model(card, precision=args.precision)
    hardware.tune(model.device)
    result = model.predict(args.paths, args.raw)
    if result.images:
        write_predictions(args.out, result)
        print(
            f"Wrote {'raw scores' if args.raw else 'probabilities'} for {len(result.images):,} image(s) to {args.out}."
        )
    elif not result.failed:
        raise ChexdsError(f"There is no image in {', '.join(map(str, args.paths))}.")
    if args.heatmaps and result.images:
        from chexds.inference.heatmaps import write_heatmaps

        shown = replace(result, scores=card.calibration.apply(result.scores)) if args.raw else result
        write_heatmaps(model, args.paths, shown, args.heatmaps, [known.index(plain(name)) for name in args.findings])
        print(f"Drew their heat maps in {args.heatmaps}.")
    if result.failed:
        lines = "".join(f"\n  {path}: {fault}" for path, fault in sorted(result.failed.items()))
        raise ChexdsError(f"{len(result.failed):,} file(s) could not be read:{lines}")


def _prepare(out: Path, run: Path, classes: list[str]) -> None:
    """Refuse to replace anything but earlier predictions, and find an unwritable place before the work is done."""
    from chexds.data.tables import csv_text
    from chexds.storage import partial

    header = csv_text({name: [] for name in ["image", *classes]}).encode()
    if out.is_file() and out.stat().st_size:
        with out.open("rb") as file:
            own = any(out.resolve().is_relative_to(run.resolve() / name) for name in ("ensemble", "members"))
            if own or file.read(len(header)) != header:
                raise ChexdsError(f"{out} holds something else than earlier predictions. Choose another --out.")
    elif out.exists() and not out.is_file():
        raise ChexdsError(f"{out} is no file. --out names the CSV file to write.")
    out.parent.mkdir(parents=True, exist_ok=True)
    partial(out).touch()
    partial(out).unlink()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="chexds predict", description=__doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN")
    add("paths", type=Path, nargs="+", metavar="PATH")
    add("--out", type=Path, required=True, metavar="FILE.csv")
    add("--raw", action="store_true", help="give the uncalibrated scores, as in the run's test.csv")
    add("--heatmaps", type=Path, metavar="DIR", help="draw Grad-CAM overlays there")
    add(
        "--findings",
        nargs="+",
        default=[],
        metavar="NAME",
        help="those to draw (default: each image's likeliest three)",
    )
    add("--precision", choices=["auto", "bf16", "fp32"], default="auto", help="default: as in training, where possible")
    command.execute(parser, predict, argv)
