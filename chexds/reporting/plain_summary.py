"""The report's opening, in sentences for a reader who knows radiographs and need not know machine learning."""

from typing import Any

from chexds.data.labels import is_finding
from chexds.data.public_sets import contamination_notes
from chexds.evaluation.assessment import FEW
from chexds.runs.results import RunResults
from chexds.runs.run_data import read_config
from chexds.wording import listed, plural

NAMED = 6
"""Findings in one sentence."""


def plain_summary(results: RunResults, test: dict[str, Any], counts: dict[str, Any]) -> dict[str, list[str]]:
    """Paragraphs by heading. `test` is what `evaluate` gives, and `counts` is of each split."""
    return {
        "What was tested": [_tested(results, test, counts)],
        "How good it is": _quality(test),
        "What to distrust": _doubts(results, test),
    }


def _tested(results: RunResults, test: dict[str, Any], counts: dict[str, Any]) -> str:
    findings, record = list(filter(is_finding, test["auroc"])) or list(test["auroc"]), results.run.record()
    models = len(results.metrics["weights"]) * len(results.runs)
    subject = "One model" if models == 1 else f"An ensemble of {models} models, whose answers are combined,"
    sought = findings[0] if len(findings) == 1 else plural(len(findings), "finding")
    learned = "other images" if record.get("without_patient_ids") else "images of other patients"
    return (
        f"{subject} looked for {sought} in {plural(test['images'], 'image')} of {plural(test['patients'], 'patient')}, "
        f"at {read_config(results.run).data.size} pixels a side. It had been trained and tuned on "
        f"{counts['train']['images'] + counts['val']['images']:,} {learned}. Its answers were checked against the data "
        "set's labels."
    )


def _quality(test: dict[str, Any]) -> list[str]:
    if (mean := test["mean_auroc"]) is None:
        return ["That cannot be said: no finding has both cases and controls in the test set."]
    share, low, high = (f"{100 * value:.{int(mean > 0.95)}f}" for value in (mean, *test["mean_auroc_ci"]))
    text = (
        f"Given one image with a finding and one without, it ranks them rightly {share} times in 100"
        f"{', averaged over the findings' * (test['findings'] > 1)}. That share is the AUROC, and guessing gets 50. "
        f"Among all patients like these it likely lies between {low} and {high}, which is its 95% interval."
    )
    solid = sorted((name for name in test["means_over"] if name not in test["few_cases"]), key=test["auroc"].get)
    if len(solid) > 1:
        worst, best = (f"{name} ({100 * test['auroc'][name]:.0f})" for name in (solid[0], solid[-1]))
        text += f" It does best on {best}, and worst on {worst}."
    return [text]


def _doubts(results: RunResults, test: dict[str, Any]) -> list[str]:
    few = [name for name in test["few_cases"] if is_finding(name)]
    chance = [name for name in test["means_over"] if name not in few and test["auroc_ci"][name][0] <= 0.5]
    ppvs = [ppv for name in test["means_over"] if (ppv := test["ppv"][name]) is not None]
    wrong = sum(ppv < 0.5 for ppv in ppvs)
    among = f" for {'all' if wrong == len(ppvs) else f'{wrong} of the'} {len(ppvs)} findings" * (len(ppvs) > 1)
    doubts = {
        test["shortcuts"]["verdict"]: True,
        f"Too few patients to judge by: {listed(few, NAMED)}, with under {FEW} cases or controls.": few,
        f"Not shown to beat guessing: {listed(chance, NAMED)}.": chance,
        f"Most alarms are false{among}, at the thresholds below.": wrong,
        "The data have no patient IDs, so one person may be in both the training and the test set, which would flatter "
        "every score.": results.run.record().get("without_patient_ids"),
        "Labels can be wrong, above all those mined from reports, and scores often fall at another hospital. The model "
        "has not been compared with radiologists, and must not be used for care.": True,
    }
    return [*contamination_notes(test), *(text for text, applies in doubts.items() if applies)]
