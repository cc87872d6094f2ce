"""Whether two models differ by more than the choice of test patients would make them."""

from typing import Any

import numpy as np

from chexds.data.labels import Labels, is_finding
from chexds.evaluation.assessment import few_cases
from chexds.evaluation.bootstrap import PatientBootstrap, estimate, filled, interval, mean_over

RESAMPLES = 2000


def paired_comparison(labels: Labels, scores: dict[str, np.ndarray], resamples: int = RESAMPLES) -> dict[str, Any]:
    """The first model's AUROC less the second's, on the same resamples. `scores` holds two of (images, classes)."""
    bootstrap = PatientBootstrap(labels.patients, resamples)
    first, second = (
        dict(zip(labels.classes, bootstrap.aurocs(labels.targets, predicted, labels.sources()), strict=True))
        for predicted in scores.values()
    )
    gaps = {name: filled(first[name] - second[name]) for name in first if np.isfinite(first[name][0])}
    few = few_cases(labels, bootstrap)
    errors = {name: gap[1:].std() for name, gap in gaps.items() if name not in few}
    # The largest standardised deviation over classes gives intervals that hold for all of them together.
    deviations = [np.abs(gaps[name][1:] - gaps[name][0]) / error for name, error in errors.items() if error]
    reach = np.quantile(np.max(deviations, axis=0), 0.95) if deviations else 0
    bounds = {name: (gaps[name][0] + np.array([-reach, reach]) * error).tolist() for name, error in errors.items()}
    findings = list(filter(is_finding, gaps))
    mean = mean_over([gaps[name] for name in findings])
    result = {
        "models": list(scores),
        "images": len(labels.images),
        "patients": int(bootstrap.patient_of.max()) + 1,
        "resamples": resamples,
        "findings": len(findings),
        "auroc": {name: [estimate(first[name]), estimate(second[name])] for name in first},
        "difference": {name: estimate(gaps[name]) if name in gaps else None for name in first},
        "difference_ci": {name: bounds.get(name) for name in first},
        "differing": [name for name, bound in bounds.items() if _excludes_zero(bound)],
        "mean_auroc": [estimate(mean_over([aurocs[name] for name in findings])) for aurocs in (first, second)],
        "mean_difference": estimate(mean),
        "mean_difference_ci": interval(mean),
        "mean_difference_p": _p_value(mean),
        "significant": bool(set(findings) - set(few)) and _excludes_zero(interval(mean)),
    }
    return {**result, "verdict": _verdict(result, judged=bool(set(findings) - set(few)))}


def _p_value(gaps: np.ndarray) -> float | None:
    """Two-sided: the level at which the bootstrap's interval would just reach 0."""
    beyond = min((gaps[1:] <= 0).sum(), (gaps[1:] >= 0).sum())
    return min(1.0, float(2 * (beyond + 1) / len(gaps))) if np.isfinite(gaps[0]) else None


def _excludes_zero(bounds: list[float] | None) -> bool:
    return bounds is not None and (bounds[0] > 0 or bounds[1] < 0)


def _verdict(result: dict[str, Any], judged: bool) -> str:
    first, second = result["models"]
    if not judged:
        return f"No finding has enough cases to tell {first} from {second}."
    gap, (low, high) = result["mean_difference"], result["mean_difference_ci"]
    figures = f"mean AUROC {gap:+.4f}, 95% interval {low:+.4f} to {high:+.4f}"
    if result["significant"]:
        sentence = f"{first} is {'better' if gap > 0 else 'worse'} than {second}, by more than noise ({figures})."
    else:
        sentence = f"The difference between {first} and {second} is within noise ({figures})."
    if result["differing"]:
        classes = ", ".join(f"{name} ({result['difference'][name]:+.3f})" for name in result["differing"])
        return f"{sentence} After correction for multiple comparisons, they differ significantly in {classes}."
    return f"{sentence} No single finding differs significantly after correction for multiple comparisons."
