"""`chexds run auto`: a config that is chosen from the data, the hardware and the budget, with its reasons."""

import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from chexds.auto import survey
from chexds.auto.catalogue import BACKBONES
from chexds.auto.choices import Choices
from chexds.auto.rules import choose
from chexds.cluster.budget import training_time
from chexds.cluster.experiment import run_experiment
from chexds.cluster.planning import Demands
from chexds.cluster.resources import Resources
from chexds.config_files import Overrides, changes_in, load_config
from chexds.data.sharding import ShardRequest
from chexds.errors import ChexdsError
from chexds.ownership import RESULT
from chexds.runs.experiment import Experiment, shard_request
from chexds.runs.run_folder import runs_in
from chexds.storage import load_yaml, write_text

FILE, USUAL_BUDGET = "auto.yaml", "1h"
UNSEEN_NODE = 2.5
"""How much slower than the cost model's a cluster's devices are taken to be. Members measure them when they start."""


def run_automatically(overrides: Overrides, experiment: Experiment, demands: Demands) -> str:
    return run_experiment(plan_automatically(experiment, overrides, False, demands), demands)


def plan_automatically(
    experiment: Experiment, overrides: Overrides, dry_run: bool, where: Demands | Resources
) -> Experiment:
    """The `experiment`, whose config is blank, with the one that is chosen. A run that has begun keeps its own."""
    file = experiment.out / FILE
    if any(folder.has_results() for run in runs_in(experiment.out) for folder in run.members()):
        if not file.exists():
            raise ChexdsError(f"{experiment.out} holds a run that auto did not plan. Choose another --out.")
        print(f"Continuing with the plan in {file}.", flush=True)
        return _with_config(experiment, file, overrides)
    RESULT.claim([file])
    text = _choose(experiment, [key for key, _ in changes_in(overrides)], where).text()
    chosen = _with_config(experiment, load_yaml(text, FILE), overrides)
    print(text, flush=True)
    if not dry_run:
        chosen.repeats.claim()
        experiment.out.mkdir(parents=True, exist_ok=True)
        write_text(file, text)
        print(f"That config is {file}.\n", flush=True)
    return chosen


def _with_config(experiment: Experiment, source: object, overrides: Overrides) -> Experiment:
    config, request = load_config(source, overrides), experiment.source  # type: ignore[arg-type]
    if isinstance(request, ShardRequest):
        options = request.options, request.label_options
        request = shard_request(config, experiment.out, request.images, request.labels, *options)
    return replace(experiment, config=config, source=request)


def _choose(experiment: Experiment, given: Sequence[str], where: Demands | Resources) -> Choices:
    config, on_cluster = experiment.config, isinstance(where, Resources)
    data = survey.of_data(experiment)
    if "data.size" in given:
        data = replace(data, side=config.data.size, fixed_size=True)
    machine, slowness = (where.machine(), UNSEEN_NODE) if isinstance(where, Resources) else survey.of_this_machine()
    budget = config.budget or USUAL_BUDGET
    spent = 0 if on_cluster else time.time() - experiment.started + data.sharding_seconds
    means = survey.Means(machine, slowness, budget, training_time(budget, [data.counts], spent), experiment.seeds)
    folds = config.folds if "folds" in given else None
    missing, checked = set[str](), set[str]()
    while wanted := set((choices := choose(data, means, folds, missing)).backbones) - checked:
        checked |= wanted
        missing |= {name for name in wanted if not survey.can_get(BACKBONES[name].weights)}
    if missing:
        names = ", ".join(sorted({BACKBONES[name].weights for name in missing}))
        print(f"warning: auto cannot get the weights of {names}, and does without them.", file=sys.stderr)
    return choices
