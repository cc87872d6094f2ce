"""What a run can answer of CLAIM, the Checklist for Artificial Intelligence in Medical Imaging, and what it cannot.

The topics are in our own words, and have no item numbers, which differ between the checklist's editions.
"""

from collections.abc import Sequence

from chexds.manuscript.blocks import Study
from chexds.manuscript.cohort import exclusions
from chexds.wording import listed

FOR_THE_AUTHOR = {
    "Title and abstract": [
        "That the study is of deep learning, with a summary of its design, data, results and conclusion"
    ],
    "Introduction": ["The clinical problem, and the model's intended use and role", "The aims and hypotheses"],
    "Design and data": [
        "Whether the study was prospective or retrospective, and its goal",
        "Where, when and from whom the images came, with the criteria for inclusion and exclusion",
        "Why this subset was chosen, if it is one",
        "How the images were de-identified, and the ethical approval",
        "The equipment and protocols of acquisition",
        "Why this many test patients are enough",
    ],
    "Reference standard": [
        "How each finding was defined and labelled, and why in that way",
        "Who or what labelled the images, and with which qualifications and tools",
        "How far the labellers agreed, and how disagreements were settled",
    ],
    "Model": ["Which other settings and models were tried, and how often the test set was scored"],
    "Evaluation": [
        "Testing at another institution, or why there was none: `chexds evaluate RUN --images`",
        "How explanations such as heat maps were made and checked: `chexds evaluate RUN --boxes`",
        "What the misclassified cases have in common: `chexds review RUN`",
        "The trial's registration, if it was one",
    ],
    "Discussion and other": [
        "The study's limits, and what it means for practice",
        "Where the protocol, the code, the model and the data can be had",
        "The funding, and the funders' role",
    ],
}


def checklist(studies: Sequence[Study]) -> str:
    main = studies[0]
    record, (left_out, known) = main.results.run.record(), exclusions(main.results)
    excluded = listed([f"{count:,} {reason}" for reason, count in left_out.items()]) or "none"
    ignored = int((main.results.data.labels.targets < 0).sum())
    audit, described = (
        main.scores["shortcuts"],
        [name for name in ("age", "sex", "view", "site") if name in main.results.data.labels.metadata],
    )
    answers = {
        "Preprocessing of the images": "Methods, first paragraph",
        "Missing data": f"{ignored:,} uncertain or blank label(s) counted in no loss and no score",
        "How the sets were formed, and their sizes": "Methods, first paragraph, and the flow diagram",
        "The level at which the sets are disjoint": "by image only"
        if record.get("without_patient_ids")
        else "by patient",
        "The model's structure, input and output": "Methods, on each member",
        "Software and its versions": "Methods; the run's `config.yaml` has every library",
        "How the weights were initialised": "Methods, on each member",
        "Training: loss, optimizer, augmentation and schedule": "Methods",
        "How the final model was selected": "Methods: the epoch that was kept, by validation data alone",
        "Ensembling": "Methods" if len(main.results.metrics["weights"]) * len(main.results.runs) > 1 else "none",
        "Metrics of performance": "Methods, last paragraph",
        "Uncertainty and tests of significance": "Methods, last paragraph",
        "Robustness": f"in part, by the shortcut audit. {audit['verdict']}",
        "Testing on internal data": f"Results, on {main.scores['images']:,} held-out images",
        "Numbers included and excluded": f"the flow diagram. Images excluded: {excluded}" if known else "",
        "Demographics of each set": f"the cohort table, by {listed(described)}" if described else "",
        "Performance with its precision": "the tables of scores and of operating points",
    }
    lines = [
        "# CLAIM checklist",
        "",
        "The topics of the Checklist for Artificial Intelligence in Medical Imaging, in the words of chexds. Copy the",
        "answers into the edition that your journal asks for.",
        "",
        "## Answered by the run",
        "",
        *(f"- [x] **{topic}:** {answer}" for topic, answer in answers.items() if answer),
        "",
        "## Left for the author",
    ]
    unanswered = {"Not in the run's records": [topic for topic, answer in answers.items() if not answer]}
    for heading, topics in (FOR_THE_AUTHOR | unanswered).items():
        lines += ["", f"### {heading}", "", *(f"- [ ] {topic}" for topic in topics)] if topics else []
    return "\n".join([*lines, ""])
