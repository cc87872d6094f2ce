"""The table that ends a run."""

from typing import Any

from chexds.data.labels import is_finding

METHOD_TITLES = {"mean": "plain mean", "weighted": "weighted mean"}


def results_table(results: dict[str, Any]) -> str:
    """Test AUROC per class for each member and ensemble, from the contents of metrics.json."""
    methods = [(METHOD_TITLES[method], scores) for method, scores in results["ensembles"].items()]
    titles, scores = zip(*results["members"].items(), *methods, strict=True)
    images, positives = results["images"], results["positives"]

    def row(title: str, values: list[float | None], count: str = "") -> list[str]:
        return [title, count, *("n/a" if value is None else f"{value:.4f}" for value in values)]

    def mean(split: str, key: str, classes: list[str], noun: str) -> list[str]:
        count = sum(scores[0][split]["auroc"][name] is not None for name in classes)
        return row(f"{split} mean, {count} {noun}", [score[split][key] for score in scores])

    classes = results["classes"]
    findings = list(filter(is_finding, classes))
    body = [row(name, [s["test"]["auroc"][name] for s in scores], f"{positives['test'][name]:,}") for name in classes]
    foot = [mean("test", "mean_auroc", findings, "findings")]
    if findings != classes:
        foot.append(mean("test", "mean_auroc_with_no_finding", classes, "classes"))
    foot.append(mean("val", "mean_auroc", findings, "findings"))
    foot.append(["weight", "", *(f"{weight:.3f}" for weight in results["weights"].values()), *[""] * len(methods)])

    lines = [f"AUROC on the {images['test']:,} test images of the split {results['split']}", ""]
    lines += _aligned([["", "positives", *titles]], body, foot)
    for split, consequence in [("test", "the test means"), ("val", "the validation mean and the fit of the weights")]:
        if unscored := [name for name in classes if scores[0][split]["auroc"][name] is None]:
            lines += [
                "",
                f"No AUROC for {', '.join(unscored)}: a single label value in {split}. Left out of {consequence}.",
            ]
    return "\n".join(lines)


def _aligned(*blocks: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*(row for block in blocks for row in block), strict=True)]
    lines = []
    for block in blocks:
        for title, *cells in block:
            lines.append("  ".join([title.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip())
        lines.append("-" * (sum(widths) + 2 * len(widths) - 2))
    return lines[:-1]
