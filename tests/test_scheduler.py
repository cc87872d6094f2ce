"""Plans, with a fixed table of step costs and no GPU."""

import itertools
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chexds.cluster.machine import Gpu, Machine, given_cores, given_memory
from chexds.cluster.planning import Demands, Plan
from chexds.cluster.scheduler import Capacity, Task, length, make_plan
from chexds.config_files import load_config
from chexds.errors import ChexdsError
from chexds.runs.repeats import Repeats
from chexds.training import costs
from chexds.training.costs import Work

NIH = {"train": 78_484, "val": 11_212, "test": 22_424}
# Made up, in the right proportions: millions of parameters, and milliseconds for each image and for the host's floor.
STEPS = {
    "densenet121": (7, 0.2, 8),
    "swin_b": (87, 0.7, 12),
    "coatnet": (73, 0.8, 10),
    "convnext_v2": (196, 1.7, 14),
    "maxvit": (115, 1.4, 25),
    "swin_v2": (49, 0.6, 20),
    "volo": (58, 0.75, 11),
}
WORKS = {name: Work(1, 1, 1, 5 * 10**7, row[0] * 10**6) for name, row in STEPS.items()}


@pytest.fixture(autouse=True)
def table(monkeypatch):
    def step_seconds(work, device, images, width=1):
        millions, each, floor = next(row for row in STEPS.values() if row[0] * 10**6 == work.parameters)
        return (max(floor, images / width * each) + (width > 1) * millions / 50) / 1000

    monkeypatch.setattr(costs, "step_seconds", step_seconds)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def plan_of(folder, config, gpus, *overrides, folds=1, demands=Demands(), gpu_memory=8e10, cores=64, memory=1e12):  # noqa: B008
    repeats = Repeats(folder, replace(load_config(config, overrides), folds=folds))
    machine = Machine(cores, memory, tuple(Gpu(str(number), "card", gpu_memory) for number in range(gpus)))
    return Plan(repeats, [NIH] * folds, WORKS, machine, demands)


def widths_of(plan):
    return {job.task.name: job.width for job in plan.placed}


def assert_valid(jobs, capacity):
    ends = {job.task.name: job.end for job in jobs}
    assert len(ends) == len(jobs) and len({(job.task.family, job.width) for job in jobs}) == len(
        {job.task.family for job in jobs}
    )
    for job in jobs:
        together = [other for other in jobs if other.start <= job.start < other.end]
        used = [device for other in together for device in other.devices]
        assert len(set(used)) == len(used) and max(used) < capacity.devices and len(together) <= capacity.jobs
        assert len(together) == 1 or sum(other.memory for other in together) <= capacity.memory
        assert job.start >= ends.get(job.task.after, 0)


def shortest(tasks, devices, known):
    """By trying every width and every order, apart from those that cannot beat the `known` length.

    Any schedule is matched by taking its jobs in the order of their starts, each as soon as it can.
    """

    def extend(free, left):
        nonlocal known
        area = sum(free) + sum(seconds * width for seconds, width in left)
        if max(free[-1], area / devices, *(free[width - 1] + seconds for seconds, width in left)) >= known:
            return
        if not left:
            known = free[-1]
        for job in set(left):
            (rest := list(left)).remove(job)
            seconds, width = job
            extend(sorted([free[width - 1] + seconds] * width + free[width:]), rest)

    families = {task.family: list(task.seconds) for task in tasks}
    for widths in itertools.product(*families.values()):
        chosen = dict(zip(families, widths, strict=True))
        extend([0.0] * devices, [(task.seconds[chosen[task.family]], chosen[task.family]) for task in tasks])
    return known


def test_the_exhaustive_search_finds_what_longest_first_misses():
    tasks = [Task(str(number), {1: seconds}, str(number)) for number, seconds in enumerate([3, 3, 2, 2, 2])]
    assert shortest(tasks, 2, math.inf) == length(make_plan(tasks, Capacity(2))) == 6


@pytest.mark.parametrize("gpus", [1, 2, 8, 16])
@pytest.mark.parametrize("folds", [1, 5])
@pytest.mark.parametrize("paper", ["chexds", "synthensemble"])
def test_the_papers_plans_are_within_a_tenth_of_the_best(tmp_path, paper, folds, gpus):
    plan = plan_of(tmp_path, paper, gpus, folds=folds)
    assert_valid(plan.placed, plan.capacity)
    assert len(plan.placed) == folds * len(load_config(paper).members)
    assert all(getattr(plan.jobs[job.task.name].settings, "batch_size", 8) >= 8 * job.width for job in plan.placed)
    tasks = [job.task for job in plan.placed]
    networks = [task for task in tasks if not task.after]
    if len(networks) <= 10:
        ours = length(make_plan(networks, plan.capacity))
        assert ours <= 1.1 * shortest(networks, gpus, ours)
    else:  # too many to search, so against a length that no plan can beat
        assert length(plan.placed) <= 1.15 * sum(task.seconds[1] for task in tasks) / gpus


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    jobs=st.lists(st.tuples(st.integers(1, 100), st.floats(0.3, 1), st.integers(1, 2)), min_size=1, max_size=4),
    devices=st.integers(1, 8),
    at_once=st.sampled_from([1, 2, math.inf]),
    memory=st.sampled_from([1, 150, math.inf]),
)
def test_any_plan_keeps_to_its_capacity_and_is_near_the_best(jobs, devices, at_once, memory):
    widths = [width for width in (1, 2, 4) if width <= devices]
    tasks = [
        Task(f"{family}/{seed}", {w: seconds / w**power for w in widths}, str(family), {w: seconds * w for w in widths})
        for family, (seconds, power, seeds) in enumerate(jobs)
        for seed in range(seeds)
    ]
    ours = length(make_plan(tasks, Capacity(devices)))
    assert ours <= 1.1 * shortest(tasks, devices, ours)
    capacity, trees = Capacity(devices, memory, at_once), Task("trees", {1: 5}, "trees", after=tasks[0].name)
    assert_valid(plan := make_plan([trees, *tasks], capacity), capacity)
    assert len(plan) == len(tasks) + 1


def test_groups_are_narrow_while_jobs_are_many_and_widen_when_they_run_short(tmp_path):
    assert set(widths_of(plan_of(tmp_path, "chexds", 2, folds=5)).values()) == {1}
    assert widths_of(plan_of(tmp_path, "chexds", 8))["swin_b"] == 4


def test_a_group_is_as_wide_as_memory_requires(tmp_path):
    widths = widths_of(plan_of(tmp_path, "chexds", 4, folds=5, gpu_memory=8e9))
    assert min(widths.values()) == 2


def test_explicit_settings_win(tmp_path, monkeypatch):
    assert set(widths_of(plan_of(tmp_path, "synthensemble", 8, demands=Demands(ranks=8))).values()) == {8}
    assert min(widths_of(plan_of(tmp_path, "chexds", 2, "job.zero=2", folds=5)).values()) == 2
    first, second = plan_of(tmp_path, "chexds", 16, demands=Demands(at_once=1)).placed
    assert second.start == first.end
    with pytest.raises(ChexdsError, match="has 2 GPU"):
        plan_of(tmp_path, "chexds", 2, demands=Demands(ranks=4))
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert set(widths_of(plan_of(tmp_path, "chexds", 0)).values()) == {3}


def test_jobs_wait_for_the_hosts_memory(tmp_path):
    plan = plan_of(tmp_path, "synthensemble", 8, memory=2e10)
    assert_valid(plan.placed, replace(plan.capacity, memory=2e10))
    assert length(plan.placed) > 1.5 * length(plan_of(tmp_path, "synthensemble", 8).placed)


def test_the_last_fold_keeps_the_batch_per_gpu_of_the_others(tmp_path):
    assert widths_of(plan_of(tmp_path, "chexds", 8, "members.densenet121=null"))["swin_b"] >= 4
    for fold in (1, 2):
        folder = Repeats(tmp_path, load_config("chexds", ["folds=3"]))[fold].run.member("swin_b")
        folder.path.mkdir(parents=True)
        folder.note(state="finished", settings={}, setup={"images_at_once": 32})
        for path in (folder.weights, folder.predictions("val"), folder.predictions("test")):
            path.touch()
    assert widths_of(plan_of(tmp_path, "chexds", 8, "members.densenet121=null", folds=3)) == {"seed0-fold1/swin_b": 2}


def test_the_limits_of_an_allocation_and_of_a_cgroup_hold(tmp_path, monkeypatch):
    (tmp_path / "slurm/job/step").mkdir(parents=True)
    (tmp_path / "slurm/job/step/memory.max").write_text("max\n")
    (tmp_path / "slurm/job/memory.max").write_text("300000000\n")
    (tmp_path / "self").write_text("0::/slurm/job/step\n")
    assert given_memory(tmp_path, tmp_path / "self") == 3e8
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    assert (given_cores(), given_memory(tmp_path, tmp_path / "self")) == (1, 100 * 2**20)
