"""Dividing a run's time among its members. Each then sizes its own schedule, on the device that trains it."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from chexds.cluster.planning import Counts, Plan, is_timed
from chexds.cluster.scheduler import length
from chexds.config import Config, seconds_of
from chexds.errors import ChexdsError
from chexds.runs.experiment import Experiment
from chexds.runs.repeats import Repeats
from chexds.runs.run_data import read_config

MARGIN = 0.02
"""Of the budget, for processes to start and to end."""


def training_time(budget: str, counts: Sequence[Counts], spent: float) -> float:
    """The seconds that are left for the members, once the ensemble, the report and MLflow have theirs."""
    predictions = sum((images["val"] + images["test"]) * images["classes"] for images in counts)
    return (1 - MARGIN) * seconds_of(budget) - spent - 8 - 2 * len(counts) - 4e-5 * predictions


def _begun_config(repeats: Repeats) -> Config | None:
    begun = (repeat.run for repeat in repeats if any(folder.has_results() for folder in repeat.run.members()))
    return next(map(read_config, begun), None)


def with_kept_plan(experiment: Experiment) -> Experiment:
    """With the budget and the minutes that its run began with, if it began with any."""
    config, stored = experiment.config, _begun_config(experiment.repeats)
    if not stored or not (config.budget or stored.budget):
        return experiment
    if config.budget and seconds_of(config.budget) != seconds_of(stored.budget or ""):
        began = f"a budget of {stored.budget}" if stored.budget else "no budget"
        raise ChexdsError(
            f"{experiment.out} began with {began}, and keeps its plan. Leave --budget out, or choose another --out."
        )
    kept = {name: member.minutes for name, member in stored.networks.items() if name in config.networks}
    return replace(experiment, config=_with_minutes(replace(config, budget=stored.budget), kept))


def budgeted(
    experiment: Experiment, plan_of: Callable[[Repeats], Plan], counts: Sequence[Counts], clock: bool = True
) -> tuple[Experiment, Plan]:
    """With a new budget divided. On the `clock`, the time since the experiment started is taken off."""
    config = experiment.config
    if not config.budget or _begun_config(experiment.repeats):
        return experiment, plan_of(experiment.repeats)
    config = _with_minutes(config, dict.fromkeys(config.networks))
    plan = plan_of(replace(experiment, config=config).repeats)
    seconds = training_time(config.budget or "", counts, clock * (time.time() - experiment.started))
    experiment = replace(experiment, config=divide_budget(config, plan, seconds))
    return experiment, plan.of(experiment.repeats)


def divide_budget(config: Config, plan: Plan, seconds: float) -> Config:
    """The config with each network's `minutes`, so that the `plan`, in its order and widths, takes these `seconds`.

    All are scaled alike. Then each in turn grows into the time for which its devices would stand idle.
    """
    usual = {plan.jobs[job.task.name].member: job.task.seconds[job.width] for job in plan.placed}
    times = {name: own for name, own in usual.items() if is_timed(config.members[name])}

    def fits(times: Mapping[str, float]) -> bool:
        return length(plan.with_times(times)) <= seconds

    def grown(names: Sequence[str], least: float) -> dict[str, float]:
        def scaled(factor: float) -> dict[str, float]:
            return times | {name: times[name] * factor for name in names}

        return scaled(_largest(lambda factor: fits(scaled(factor)), least, seconds / min(times.values())))

    if not fits(dict.fromkeys(times, 1.0)):
        fixed = "sharding, probes, trees and the report" if len(times) < len(usual) else "sharding and the report"
        raise ChexdsError(f"A budget of {config.budget} is not enough for {fixed}. Give more time.")
    if times:
        times = grown(list(times), 0.0)
    for name in times:
        times = grown([name], 1.0)
    return _with_minutes(config, {name: max(0.01, math.floor(own / 0.6) / 100) for name, own in times.items()})


def _largest(holds: Callable[[float], bool], low: float, high: float) -> float:
    for _ in range(30):
        low, high = (middle, high) if holds(middle := (low + high) / 2) else (low, middle)
    return low


def _with_minutes(config: Config, minutes: Mapping[str, float | None]) -> Config:
    timed = {name: replace(config.networks[name], minutes=own) for name, own in minutes.items()}
    return replace(config, members=config.members | timed)
